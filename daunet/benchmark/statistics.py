"""The leaderboard and the other tables of a benchmark. documentation/benchmark.md defines each statistic."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from daunet.benchmark.records import BASELINE, UPPER_BOUND, Benchmark, BenchmarkResult
from daunet.evaluation import Metrics, compute_mean_score

SIGNIFICANCE_LEVEL = 0.05
RESAMPLE_COUNT = 10_000
TIE_DECIMALS = 10  # values that agree to this many decimals differ only by floating-point summation order

PAIR_LEVELS = ["source", "target"]
SCAN_LEVELS = [*PAIR_LEVELS, "subject", "case"]
STATISTIC_COLUMNS = ["mean", "sd", "mean_low", "mean_high", "seed_sd", "gain", "gain_low", "gain_high"]
STATISTIC_COLUMNS += ["improvement_percent", "gap_closed_percent", "p", "p_holm", "improvement_by_pair_percent"]


@dataclass(frozen=True)
class Metric:
    """A metric by which methods are compared."""

    key: str  # a field of `Metrics`
    title: str
    sign: int  # 1 if higher is better, else -1
    decimals: int
    best_value: float  # given to a correctly empty mask, so that a false positive on that scan is a loss

    def compute_mean(self, cases: Iterable[dict[str, Metrics]]) -> float:
        """Return `compute_mean_score` of this metric over `cases`, each of which maps structures to metrics."""
        return compute_mean_score({name: getattr(value, self.key) for name, value in case.items()} for case in cases)


DICE, HD95 = METRICS = Metric("dice", "Dice", 1, 3, 1.0), Metric("hd95_mm", "HD95 (mm)", -1, 1, 0.0)


@dataclass(frozen=True, eq=False)
class Comparison:
    """All methods of `benchmark` on one `metric`. Gains are signed so that positive is better."""

    benchmark: Benchmark
    metric: Metric

    @cached_property
    def scan_scores(self) -> pd.DataFrame:
        """Each scan's mean over structures and seeds, with `SCAN_LEVELS` as rows and methods as columns."""
        rows = [
            (result.method, result.seed, *result.pair, self.benchmark.subjects[name], name, self._score_scan(case))
            for result in self.benchmark.cells
            for name, case in result.case_scores.items()
        ]
        table = pd.DataFrame(rows, columns=["method", "seed", *SCAN_LEVELS, "score"])
        by_seed = table.groupby(["method", "seed", *SCAN_LEVELS], dropna=False)["score"].mean()
        by_scan = by_seed.groupby(["method", *SCAN_LEVELS]).mean()
        return by_scan.unstack("method").reindex(columns=self.benchmark.methods)

    @cached_property
    def target_scan_scores(self) -> pd.DataFrame:
        """`scan_scores` without the rows of the source domains."""
        return self.scan_scores.query("source != target")

    @cached_property
    def pair_means(self) -> pd.DataFrame:
        """The mean score, with pairs as rows, (source, source) included, and methods as columns."""
        rows = [(result.method, *result.pair, result) for result in self.benchmark.cells if result.scores]
        groups = pd.DataFrame(rows, columns=["method", *PAIR_LEVELS, "result"]).groupby(["method", *PAIR_LEVELS])
        return groups["result"].apply(self._compute_mean).unstack("method").reindex(columns=self.benchmark.methods)

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """The rank of each method (column) in each pair (row). Tied methods get the lower rank number."""
        means = self.pair_means.drop(columns=UPPER_BOUND, errors="ignore").query("source != target")
        return (self.metric.sign * means).round(TIE_DECIMALS).rank(axis="columns", method="min", ascending=False)

    @cached_property
    def rank_counts(self) -> pd.DataFrame:
        """The number of pairs in which each method (row) has each rank (column)."""
        counts = {rank: (self.ranks == rank).sum() for rank in range(1, self.ranks.shape[1] + 1)}
        return pd.DataFrame(counts).sort_values(list(counts), ascending=False)

    @cached_property
    def leaderboard(self) -> pd.DataFrame:
        """One row per method, the best first. Incomplete methods follow the others, and the upper bound is last."""
        rows = {name: self._summarize_runs(name) | self._summarize_scores(name) for name in self.benchmark.methods}
        table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")
        table = table.reindex(columns=[*table.columns.drop(STATISTIC_COLUMNS, errors="ignore"), *STATISTIC_COLUMNS])
        p_values = table["p"].dropna().drop(UPPER_BOUND, errors="ignore")
        table["p_holm"] = pd.Series(apply_holm_correction(p_values), p_values.index)
        order = np.lexsort([-self.metric.sign * table["mean"], ~table["complete"], table.index == UPPER_BOUND])
        return table.iloc[order]

    def _summarize_runs(self, method: str) -> dict[str, float]:
        results = [result for result in self.benchmark.target_results if result.method == method]
        label_counts = pd.Series([result.target_labels for result in results], dtype=float)
        scan_scores, pairs = self.target_scan_scores[method].dropna(), {result.pair for result in results}
        return {
            "complete": all(result.scores for result in results) and pairs == set(self.benchmark.pairs),
            "scans": len(scan_scores),
            "subjects": len(scan_scores.index.unique("subject")),
            "target_labels_min": label_counts.min(),
            "target_labels_max": label_counts.max(),
            "minutes": pd.Series([result.seconds for result in results], dtype=float).mean() / 60,
        }

    def _summarize_scores(self, method: str) -> dict[str, float]:
        (results,) = self._select_common_results(method)
        if np.isnan(mean := self._compute_mean(results)):
            return {}
        low, high = self._compute_interval(results)
        seeds = {result.seed for result in results}
        seed_means = [self._compute_mean(result for result in results if result.seed == seed) for seed in seeds]
        summary = {"mean": mean, "sd": self.target_scan_scores[method].std(), "mean_low": low, "mean_high": high}
        summary["seed_sd"] = pd.Series(seed_means).std()
        return summary if method == BASELINE else summary | self._compare_with_baseline(method)

    def _compare_with_baseline(self, method: str) -> dict[str, float]:
        results, baseline_results = self._select_common_results(method, BASELINE)
        baseline_mean, sign = self._compute_mean(baseline_results), self.metric.sign
        if np.isnan(gain := sign * (self._compute_mean(results) - baseline_mean)):
            return {}
        low, high = self._compute_interval(results, baseline_results)
        means = self.pair_means[[method, BASELINE]].query("source != target").dropna()
        gains_by_pair = sign * (means[method] - means[BASELINE]) / means[BASELINE]
        adapted, lower, upper = map(self._compute_mean, self._select_common_results(method, BASELINE, UPPER_BOUND))
        differences = self._compute_subject_means(results) - self._compute_subject_means(baseline_results)
        return {
            "gain": gain,
            "gain_low": low,
            "gain_high": high,
            "improvement_percent": 100 * gain / baseline_mean if baseline_mean else np.nan,
            "improvement_by_pair_percent": 100 * gains_by_pair.mean() if means[BASELINE].all() else np.nan,
            "gap_closed_percent": compute_gap_closed_percent(adapted, lower, upper, sign),
            "p": compute_wilcoxon_p_value(differences),
        }

    def _select_common_results(self, *methods: str) -> list[list[BenchmarkResult]]:
        """Return each method's results on the pairs and seeds that all finished. A submission matches every seed."""
        results = [result for result in self.benchmark.target_results if result.scores]
        keys = {(result.method, result.pair, result.seed) for result in results}
        common_keys = {
            (pair, seed)
            for _, pair, seed in keys
            if all((method, pair, seed) in keys or (method, pair, None) in keys for method in methods)
        }
        common_keys |= {(pair, None) for pair, _ in common_keys}
        results = [result for result in results if (result.pair, result.seed) in common_keys]
        return [[result for result in results if result.method == method] for method in methods]

    def _score_scan(self, case: dict[str, Metrics]) -> float:
        return self.metric.compute_mean([case]) if case else self.metric.best_value

    def _compute_mean(self, results: Iterable[BenchmarkResult]) -> float:
        return self.metric.compute_mean(case for result in results for case in result.case_scores.values())

    def _compute_subject_means(self, results: Sequence[BenchmarkResult]) -> pd.Series:
        """Return one score per subject, over its scans, pairs and seeds."""
        rows = [item for result in results for item in result.case_scores.items()]
        table = pd.DataFrame(rows, columns=["name", "case"])
        groups = table["case"].groupby(table["name"].map(self.benchmark.subjects))
        return groups.apply(self.metric.compute_mean).fillna(self.metric.best_value)

    def _compute_interval(
        self, results: Sequence[BenchmarkResult], baseline_results: Sequence[BenchmarkResult] = ()
    ) -> tuple[float, float]:
        """Return the 95% percentile bootstrap interval of the mean, or of the gain over `baseline_results`.

        Subjects are resampled with all their scans. The interval is NaN for a single subject.
        """
        subjects = sorted({self.benchmark.subjects[name] for result in results for name in result.case_scores})
        if len(subjects) < 2:
            return np.nan, np.nan
        samples = self._bootstrap_mean(results, subjects)
        if baseline_results:
            samples = self.metric.sign * (samples - self._bootstrap_mean(baseline_results, subjects))
        # A resample is NaN if all its masks are correctly empty. SciPy's own interval would then be NaN too.
        low, high = np.nanquantile(samples, [SIGNIFICANCE_LEVEL / 2, 1 - SIGNIFICANCE_LEVEL / 2])
        return float(low), float(high)

    def _bootstrap_mean(self, results: Sequence[BenchmarkResult], subjects: Sequence[str]) -> np.ndarray:
        """Return the bootstrap distribution of the mean. Equal `subjects` give equal resamples, which pairs them."""
        groups = build_score_table(self.benchmark, results).groupby(["subject", "structure"])[self.metric.key]
        table = groups.agg(["sum", "size"]).unstack(fill_value=0).reindex(subjects, fill_value=0)
        totals, counts = table["sum"].to_numpy(), table["size"].to_numpy()  # (subjects, structures)

        def compute_resampled_mean(indices: np.ndarray, axis: int) -> np.ndarray:
            """`compute_mean_score`, vectorized over subject `indices` of shape (resamples, subjects)."""
            return np.nanmean(totals[indices].sum(axis - 1) / counts[indices].sum(axis - 1), axis=-1)

        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a resample may lack a structure
            options = {"n_resamples": RESAMPLE_COUNT, "batch": 200, "method": "percentile", "rng": 0}
            return stats.bootstrap([np.arange(len(subjects))], compute_resampled_mean, **options).bootstrap_distribution


def build_score_table(benchmark: Benchmark, results: Sequence[BenchmarkResult]) -> pd.DataFrame:
    """Return the rows of scores.csv for `results`: one per method, pair, seed, case and structure."""
    return pd.DataFrame(
        {"method": result.method, **result.pair._asdict(), "seed": result.seed, "target_labels": result.target_labels}
        | {"subject": benchmark.subjects[case], "case": case, "structure": structure, **metrics.model_dump()}
        | {"adapted_to": result.adapted_to}
        for result in results
        for case, structures in result.case_scores.items()
        for structure, metrics in structures.items()
    ).astype({"seed": "Int64", "target_labels": "Int64"})


def compute_gap_closed_percent(score: float, lower_bound: float, upper_bound: float, sign: int) -> float:
    """Return the position of `score` between the bounds in percent. NaN unless `upper_bound` is the better one."""
    gap = upper_bound - lower_bound
    return 100 * (score - lower_bound) / gap if sign * gap > 0 else np.nan


def compute_wilcoxon_p_value(differences: ArrayLike) -> float:
    """Return the two-sided p-value of the signed-rank test. Zero differences are dropped."""
    rounded = np.round(np.asarray(differences, float), TIE_DECIMALS)
    return float(stats.wilcoxon(rounded[rounded != 0]).pvalue) if rounded.any() else 1.0


def apply_holm_correction(p_values: ArrayLike) -> np.ndarray:
    """Return `p_values` after Holm's step-down adjustment, in their original order."""
    values = np.asarray(p_values, float)
    order = np.argsort(values)
    adjusted = np.maximum.accumulate(values[order] * np.arange(len(values), 0, -1))
    return np.minimum(adjusted, 1)[np.argsort(order)]
