"""Choosing the few whole cases that style transfer and model selection process outside the training steps."""

import math
from collections.abc import Sequence

from daunet.inference.style import SegmentedScans
from daunet.preprocessing.cache import PreprocessedCase
from daunet.training.trainer import BaseTrainer

MAX_SAMPLE_VOXELS = 6_000_000  # in total, but a sample may always have two cases
MAX_LABELLED_CASES, MAX_SEGMENTED_CASES = 6, 4
REFERENCE_BUDGET = (2000, 240)  # steps or seconds


def load_labelled_sample(cases: Sequence[PreprocessedCase]) -> SegmentedScans:
    """Return the (image, label) arrays of up to MAX_LABELLED_CASES of the labelled `cases`."""
    return [
        (case.load_image(), case.load_label())
        for case in select_evenly(cases, _limit_by_voxels(cases, MAX_LABELLED_CASES))
    ]


def segment_target_sample(trainer: BaseTrainer) -> SegmentedScans:
    """Return the (image, predicted classes) arrays of up to MAX_SEGMENTED_CASES target cases, by `trainer.network`."""
    cases = sample_cases(trainer, trainer.cohort.target, MAX_SEGMENTED_CASES)
    return [(case.load_image(), trainer.segment(case.load_image(), [trainer.network])) for case in cases]


def sample_cases(trainer: BaseTrainer, cases: Sequence[PreprocessedCase], max_count: int) -> list[PreprocessedCase]:
    """Return up to `max_count` of `cases` to segment: fewer if they are large, or if the run's budget is short."""
    return select_evenly(cases, scale_by_budget(trainer, _limit_by_voxels(cases, max_count)))


def scale_by_budget(trainer: BaseTrainer, count: int) -> int:
    """Return `count` times min(sqrt(budget / REFERENCE_BUDGET), 1), rounded up, to leave short runs time to train."""
    return math.ceil(count / max(trainer.network.plan.budget.get_progress(*REFERENCE_BUDGET), 1) ** 0.5)


def select_evenly(cases: Sequence[PreprocessedCase], max_count: int) -> list[PreprocessedCase]:
    """Return up to `max_count` of `cases`, at evenly spaced indices."""
    count = min(max_count, len(cases))
    return [cases[index * len(cases) // count] for index in range(count)]


def _limit_by_voxels(cases: Sequence[PreprocessedCase], max_count: int) -> int:
    return min(max(MAX_SAMPLE_VOXELS // cases[0].load_image()[0].size, 2), max_count)
