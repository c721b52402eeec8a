"""Self-configuring medical image segmentation that adapts to other scanners.

The public names are listed in `__init__.pyi` and imported lazily, so `import daunet` does not load torch. Functions
log their progress at level INFO; enable it with `logging.basicConfig(level="INFO")`.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
