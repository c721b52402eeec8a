"""The figures of a benchmark report. Call the `plot_*` functions inside `figure_style()`."""

import textwrap
from collections.abc import Sequence
from itertools import cycle, product
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import cbook, colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from daunet.benchmark.records import BASELINE, UPPER_BOUND, Benchmark, Pair
from daunet.benchmark.statistics import DICE, PAIR_LEVELS, Comparison
from daunet.datasets import Dataset
from daunet.imaging import align_to_reference, read_mask
from daunet.runs.records import PREDICTIONS_DIRECTORY, RUN_FILE, RunManifest
from daunet.runs.scoring import read_reference
from daunet.training.metrics_logger import METRICS_FILE
from daunet.visualization.curves import Curves, plot_curves
from daunet.visualization.figures import COLORS, add_legend, create_panel_grid
from daunet.visualization.overlays import COMPARISON_COLORS, draw_comparison, find_largest_foreground_slice

FIGURE_WIDTH_INCHES = 10.0
BOUND_COLORS = {BASELINE: "#8c959f", UPPER_BOUND: "#3d444d"}
LUMA_WEIGHTS = (0.3, 0.59, 0.11)  # of red, green and blue


def plot_heat_maps(comparison: Comparison) -> Figure:
    """Plot a source x target heat map of the mean score for each method, all on one color scale."""
    benchmark, metric, means = comparison.benchmark, comparison.metric, comparison.pair_means
    deviations = comparison.scan_scores.groupby(PAIR_LEVELS).std()
    domains, methods = sorted({domain for pair in benchmark.pairs for domain in pair}), list(comparison.ranks)
    side_inches = max(0.7 * len(domains) + 0.45, 2.5)
    figure, panels = create_panel_grid(len(methods), max(1, int(10.5 // side_inches)), (side_inches, side_inches + 0.1))
    figure.supxlabel("target", fontsize="large")
    figure.supylabel("source", fontsize="large")
    normalize = Normalize(means[methods].min(axis=None), means[methods].max(axis=None))
    colormap = colormaps["YlGnBu" if metric.sign > 0 else "YlGnBu_r"]
    failures = {(result.method, result.pair) for result in benchmark.failures}
    for axes, method in zip(panels, methods, strict=True):
        _configure_heat_map_axes(axes, _wrap_title(method), domains)
        for (row, source), (column, target) in product(enumerate(domains), repeat=2):
            pair = source, target
            if np.isnan(mean := means[method].get(pair, np.nan)):
                axes.text(column, row, "failed" if (method, pair) in failures else "", ha="center", va="center")
                continue
            is_improved = metric.sign * (mean - means.get(BASELINE, {}).get(pair, np.nan)) > 0
            text = f"{mean:.{metric.decimals}f}{'▲' if is_improved else ''}"
            if not np.isnan(deviation := deviations.at[pair, method]):
                text += f"\n± {deviation:.{metric.decimals}f}"
            is_best = comparison.ranks[method].get(pair) == 1
            _draw_heat_map_cell(axes, column, row, text, colormap(normalize(mean)), is_best)
    return figure


def plot_score_distributions(comparisons: Sequence[Comparison]) -> Figure:
    """Plot one panel of box plots per comparison, over the scans of all pairs, in the first leaderboard's order."""
    methods, colors = list(comparisons[0].leaderboard.index), _assign_colors(comparisons[0].benchmark)
    figure = Figure((FIGURE_WIDTH_INCHES, 0.42 * len(methods) + 0.8), layout="constrained")
    box_style = {"widths": 0.6, "showfliers": False, "manage_ticks": False, "medianprops": {"color": "black"}}
    for axes, comparison in zip(figure.subplots(1, len(comparisons), sharey=True), comparisons, strict=True):
        for row, method in enumerate(methods):
            values = comparison.target_scan_scores[method].dropna()
            jitter = np.random.default_rng(0).uniform(-0.2, 0.2, len(values))
            axes.plot(values, row + jitter, "o", color=colors[method], markersize=3.5, alpha=0.6, markeredgewidth=0)
            axes.bxp(cbook.boxplot_stats(values), [row], orientation="horizontal", **box_style)
        axes.set(xlabel=comparison.metric.title, ylim=(len(methods) - 0.5, -0.5))
        axes.set_yticks(range(len(methods)), map(_wrap_title, methods))
        axes.grid(axis="x")
    return figure


def plot_training_curves(benchmark: Benchmark, results_directory: Path) -> Figure | None:
    """Plot every logged metric of every run against the percentage of its budget. None if no run has a log."""
    methods: dict[Path, str] = {}
    for result in benchmark.target_results:
        if result.folder and (results_directory / result.folder / METRICS_FILE).exists():
            methods.setdefault(results_directory / result.folder, result.method)  # a Baseline precedes its bound
    runs = [(method, _read_curves(directory)) for directory, method in methods.items()]
    if not any(curves for _, curves in runs):
        return None
    figure = plot_curves(runs, "% of the budget", _assign_colors(benchmark))
    figure.axes[0].set(xlim=(0, 100), xticks=(0, 50, 100))  # the panels share the x axis
    return figure


def select_examples(dice: Comparison) -> dict[str, tuple[Pair, str]]:
    """Return the pair and the case name of the "median" and the "worst" scan, by the mean Dice of all methods."""
    means = dice.target_scan_scores.drop(columns=UPPER_BOUND, errors="ignore").mean(axis="columns").dropna()
    nonempty_cases = {name for result in dice.benchmark.cells for name, case in result.case_scores.items() if case}
    scans = [(Pair(*key[:2]), key[-1]) for key in means.sort_values().index if key[-1] in nonempty_cases]
    return {"median": scans[len(scans) // 2], "worst": scans[0]} if scans else {}


def plot_example(
    benchmark: Benchmark, pair: Pair, case_name: str, dataset: Dataset, results_directory: Path
) -> Figure | None:
    """Plot each method's contours, from its first seed, on one axial slice. None if the case or all masks are gone."""
    mask_paths, scores = {}, {}
    for result in benchmark.cells:
        if result.pair == pair and result.folder and (case_scores := result.case_scores.get(case_name)):
            path = results_directory / result.folder / PREDICTIONS_DIRECTORY / f"{case_name}.nii.gz"
            if result.method not in mask_paths and path.exists():
                mask_paths[result.method], scores[result.method] = path, DICE.compute_mean([case_scores])
    case = next((case for case in dataset.cases if case.name == case_name and case.label), None)
    if not (mask_paths and case):
        return None
    scan = dataset.read_images(case)[0]
    predictions = {method: align_to_reference(read_mask(path), scan, path) for method, path in mask_paths.items()}
    first_prediction, reference = read_reference(next(iter(predictions.values())), dataset, case, scan)
    slice_index = find_largest_foreground_slice(reference if reference.any() else first_prediction)
    side_inches = FIGURE_WIDTH_INCHES / (3 if len(predictions) < 4 else 4)
    figure, panels = create_panel_grid(len(predictions), 4, (side_inches, side_inches + 0.6))
    for axes, (method, prediction) in zip(panels, predictions.items(), strict=True):
        draw_comparison(axes, scan, reference, prediction, slice_index)
        axes.set_title(f"{_wrap_title(method)}\nDice {scores[method]:.3f}")
    add_legend(figure, COMPARISON_COLORS, column_count=2)
    if benchmark.note:
        figure.suptitle(textwrap.fill(benchmark.note, int(15 * figure.get_figwidth())), size=8, color="#59636e")
    return figure


def _wrap_title(method: str) -> str:
    return textwrap.fill(method, 26)


def _assign_colors(benchmark: Benchmark) -> dict[str, str]:
    return dict(zip([name for name in benchmark.methods if name not in BOUND_COLORS], cycle(COLORS))) | BOUND_COLORS


def _read_curves(run_directory: Path) -> Curves:
    """Read a run's metrics by percentage of its total budget, which begins with its source model's fraction."""
    table = pd.read_csv(run_directory / METRICS_FILE)
    start = RunManifest.load(run_directory / RUN_FILE).settings["source_share"]
    table = table.set_index(100 * (start + (1 - start) * table.pop("progress"))).drop(columns=["step", "seconds"])
    return {name: list(table[name].dropna().items()) for name in table}


def _configure_heat_map_axes(axes: Axes, title: str, domains: Sequence[str]) -> None:
    limits, labels = (-0.5, len(domains) - 0.5), [textwrap.fill(domain, 10) for domain in domains]
    axes.set(title=title, xlim=limits, ylim=limits[::-1], facecolor="#f6f8fa")
    axes.set_xticks(range(len(domains)), labels)
    axes.set_yticks(range(len(domains)), labels, rotation=90, va="center")
    axes.tick_params(length=0, labelsize=8)
    axes.spines[:].set_visible(False)


def _draw_heat_map_cell(axes: Axes, x: int, y: int, text: str, color: tuple[float, ...], is_best: bool) -> None:
    line_width, weight = (2.5, "bold") if is_best else (0, "normal")
    axes.add_patch(Rectangle((x - 0.47, y - 0.47), 0.94, 0.94, facecolor=color, edgecolor="#d55e00", lw=line_width))
    text_color = "white" if np.dot(color[:3], LUMA_WEIGHTS) < 0.5 else "black"
    axes.text(x, y, text, ha="center", va="center", color=text_color, size=8, weight=weight, in_layout=False)
