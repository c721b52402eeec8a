"""Benchmark comparisons from given Dice scores, without training."""

from daunet.benchmark.records import Benchmark, BenchmarkResult, Pair
from daunet.benchmark.statistics import DICE, Comparison
from daunet.evaluation import Metrics, Scores

LOW_DICE = [0.5, 0.52, 0.54, 0.56, 0.58, 0.6, 0.62]
HIGH_DICE = [0.6, 0.63, 0.66, 0.69, 0.72, 0.75, 0.78]


def build_comparison(*rows, metric=DICE):
    """Each row is (method, "source:target", an error or each scan's Dice, [seed, [target label count]]).

    A scan's Dice is a number, a dict by structure, or None for a correctly empty mask. HD95 is 10 * (1 - Dice).
    """
    results = [_build_result(*row) for row in rows]
    pairs = tuple(dict.fromkeys(result.pair for result in results if result.pair.source != result.pair.target))
    subjects = {name: name for result in results for name in result.case_scores}
    return Comparison(Benchmark(dataset="D", pairs=pairs, subjects=subjects, cells=results), metric)


def _build_result(method, pair_spec, scores, seed=0, label_count=0):
    pair = Pair(*pair_spec.split(":"))
    if isinstance(scores, str):
        return BenchmarkResult(method=method, pair=pair, seed=seed, error=scores)
    cases = {f"{pair.target}{index}": _build_case(dice) for index, dice in enumerate(scores)}
    return BenchmarkResult(method=method, pair=pair, seed=seed, scores=Scores(cases=cases), target_labels=label_count)


def _build_case(dice):
    structures = dice if isinstance(dice, dict) else {} if dice is None else {"organ": dice}
    ones = dict.fromkeys(Metrics.model_fields, 1.0)
    return {name: Metrics(**ones | {"dice": value, "hd95_mm": 10 * (1 - value)}) for name, value in structures.items()}
