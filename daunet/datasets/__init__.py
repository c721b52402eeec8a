"""The read side of raw datasets: cases, domains, labels and splits. `daunet.importing` is the write side."""

from daunet.datasets.dataset import Case, Dataset, Fold, check_annotated_classes, check_dataset
from daunet.datasets.labels import IGNORE_INDEX, Labels
from daunet.datasets.loading import open_dataset
from daunet.datasets.splits import split_fold, split_validation

__all__ = [
    "IGNORE_INDEX",
    "Case",
    "Dataset",
    "Fold",
    "Labels",
    "check_annotated_classes",
    "check_dataset",
    "open_dataset",
    "split_fold",
    "split_validation",
]
