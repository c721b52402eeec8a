"""Metrics on arrays, and the scores of many cases."""

from daunet.evaluation.metrics import (
    Metrics,
    compute_dice,
    compute_dice_by_structure,
    compute_mean_score,
    mask_ignored,
    score_case,
)
from daunet.evaluation.scores import Scores

__all__ = [
    "Metrics",
    "Scores",
    "compute_dice",
    "compute_dice_by_structure",
    "compute_mean_score",
    "mask_ignored",
    "score_case",
]
