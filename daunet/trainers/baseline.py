"""Source-only training."""

from daunet.training.trainer import BaseTrainer


class Baseline(BaseTrainer):
    """Supervised training on the source domains, with strong augmentation. It reads no target data."""
