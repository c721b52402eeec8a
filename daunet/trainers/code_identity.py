"""The identity of a trainer's code, so that a run is never resumed or reused with other code.

A built-in trainer is identified by its `revision`. An external trainer is identified by its source files, the local
modules that they import, and code that exists only in memory: notebook cells, closures and changes since the import.
"""

import ast
import importlib.util
import inspect
import pkgutil
import sys
import sysconfig
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from itertools import accumulate
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from daunet.storage import hash_file, hash_json
from daunet.training.trainer import BaseTrainer

LIBRARY_DIRECTORIES = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
SCALAR_TYPES = (bool, int, float, str)


def get_revisions(trainer: type[BaseTrainer]) -> dict[str, int]:
    """Return the `revision` of each class of `trainer` that declares one above 1, by class name."""
    revisions = {cls.__name__: vars(cls).get("revision", 1) for cls in trainer.__mro__}
    return {name: revision for name, revision in revisions.items() if revision > 1}


def compute_code_digest(trainer: type[BaseTrainer]) -> str | None:
    """Return a digest of an external trainer's code, or None for a built-in trainer."""
    classes = [c for c in trainer.__mro__ if issubclass(c, BaseTrainer) and not c.__module__.startswith("daunet.")]
    modules = [sys.modules[cls.__module__] for cls in classes]
    files = [getattr(module, "__file__", None) for module in modules]
    helpers = {name: file for module in modules for name, file in find_local_imports(module).items()}
    helper_files = set(helpers.values()) - {Path(file) for file in files if file}
    in_memory = [
        _serialize(cls, set(), include_code=not file)
        for cls, file in zip(classes, files, strict=True)
        if not file or "<locals>" in cls.__qualname__
    ]
    in_memory += [_list_changes_since_import(module) for module in (*modules, *map(sys.modules.get, helpers)) if module]
    digests = [hash_file(Path(file)) for file in files if file] + sorted(map(hash_file, helper_files))
    return hash_json(digests + list(filter(None, in_memory))) if classes else None


def _serialize(value: Any, visited: set[int], include_code: bool = True) -> Any:
    """Return JSON for a class or function, with the constants that it holds. Other objects give None.

    With `include_code`, it also covers the bytecode, and the globals and same-module definitions that it uses.
    """
    value = getattr(value, "__func__", value)  # of a staticmethod or classmethod
    if isinstance(value, SCALAR_TYPES):
        return repr(value)
    if id(value) in visited:
        return None
    if isinstance(value, CodeType):
        parts = [value.co_code.hex(), *value.co_names, *value.co_consts]
    elif isinstance(value, tuple) or (isinstance(value, dict) and include_code):
        parts = list(value.items() if isinstance(value, dict) else value)
    elif isinstance(value, type):
        parts = [member for name, member in vars(value).items() if not name.startswith("_") or callable(member)]
    elif inspect.isfunction(value):
        variables = inspect.getclosurevars(value)
        used_globals = [
            v for v in variables.globals.values() if getattr(v, "__module__", value.__module__) == value.__module__
        ]
        parts = [
            *variables.nonlocals.values(),
            *([value.__code__, value.__defaults__, *used_globals] if include_code else ()),
        ]
    else:
        return None
    visited = visited | {id(value)}
    return list(filter(None, (_serialize(part, visited, include_code) for part in parts)))


def _list_changes_since_import(module: ModuleType) -> list[Any]:
    """Return the module's functions and constants that differ from its file, as after an edit without a reload."""
    if not isinstance(getattr(module, "__loader__", None), SourceFileLoader) or not module.__file__:
        return []
    tree = ast.parse(Path(module.__file__).read_bytes())
    file_code = [compile(tree, module.__file__, "exec", dont_inherit=True)]
    for code in file_code:
        file_code += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    namespaces = [vars(module), *(vars(value) for value in vars(module).values() if isinstance(value, type))]
    loaded_code = [f.__code__ for namespace in namespaces for f in namespace.values() if inspect.isfunction(f)]
    changed = [code for code in loaded_code if code.co_filename == module.__file__ and code not in file_code]
    for node in tree.body:
        match node:
            case ast.Assign([ast.Name(name)], ast.Constant(value)) if vars(module).get(name, value) != value:
                changed.append(vars(module)[name])
    return list(filter(None, (_serialize(item, set()) for item in changed)))


def find_local_imports(module: ModuleType) -> dict[str, Path]:
    """Return, by name, the source files that `module` imports at any depth, also inside functions.

    Installed libraries and daunet are excluded, but not the package of `module` itself.
    """
    file = getattr(module, "__file__", None)
    pending = [(Path(file), module.__package__ or "")] if file else []
    search_path = [*([str(Path(file).parent)] if file and not module.__package__ else []), *sys.path]
    own_package, files = module.__name__.partition(".")[0], dict[str, Path]()
    while pending:
        for name in _list_imports(*pending.pop()):
            spec = None if name in files or name.partition(".")[0] == "daunet" else _find_spec(name, search_path)
            if spec and spec.origin and spec.origin.endswith(".py"):
                is_library = any(map(Path(spec.origin).is_relative_to, LIBRARY_DIRECTORIES))
                if name.partition(".")[0] == own_package or not (is_library or "site-packages" in spec.origin):
                    files[name] = Path(spec.origin)
                    pending.append((files[name], spec.parent or ""))
    return files


def _list_imports(file: Path, package: str) -> list[str]:
    """Return every absolute name in the file's import statements that may be a module, parent packages included."""
    names = []
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package.split(".")) * bool(package):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{base}.{alias.name}" for alias in node.names]
    return [parent for name in names for parent in accumulate(name.split("."), "{}.{}".format)]


def _find_spec(name: str, search_path: list[str]) -> ModuleSpec | None:
    """Locate a module without importing it or its parent packages."""
    parent, _, _ = name.rpartition(".")
    if not parent:
        return PathFinder.find_spec(name, search_path) or getattr(sys.modules.get(name), "__spec__", None)
    parent_spec = _find_spec(parent, search_path)
    locations = (parent_spec.submodule_search_locations or ()) if parent_spec else ()
    finders = filter(None, map(pkgutil.get_importer, locations))  # PathFinder would need the parent to be imported
    return next(filter(None, (finder.find_spec(name) for finder in finders)), None)
