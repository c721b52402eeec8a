"""Line plots: the training curves of one run or of a benchmark, and intensity histograms."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter

from daunet.storage import write_atomically
from daunet.visualization.figures import COLORS, add_legend, create_panel_grid, figure_style

PANEL_INCHES = (2.5, 2.0)
MAX_COLUMNS = 4
HISTOGRAM_BINS = 60
MAX_LINEAR_RATIO = 20  # of the widest to the narrowest histogram; above it the x axis is logarithmic

Curves = Mapping[str, Sequence[tuple[float, float]]]  # metric name -> (x, value) points


def plot_curves(runs: Sequence[tuple[str, Curves]], x_label: str, colors: Mapping[str, str]) -> Figure:
    """Plot one panel per metric and one line per run. Call this inside `figure_style()`.

    Args:
        runs: The label and the curves of each run, with at least one curve in total. Labels may repeat.
        x_label: The label of the shared x axis.
        colors: The line color of each label. The legend omits an empty label.
    """
    metric_names = list(dict.fromkeys(name for _, curves in runs for name in curves))
    figure, panels = create_panel_grid(len(metric_names), MAX_COLUMNS, PANEL_INCHES)
    for axes, name in zip(panels, metric_names, strict=True):
        for label, curves in runs:
            if points := curves.get(name):
                axes.plot(*zip(*points, strict=True), ".-", color=colors[label], linewidth=1, markersize=2, alpha=0.85)
        axes.set(title=name.replace("_", " "), xlabel=x_label)
        axes.sharex(panels[0])
        axes.locator_params(nbins=4)
        axes.grid()
    if legend_colors := {label: colors[label] for label, _ in runs if label}:
        add_legend(figure, legend_colors, min(len(metric_names), MAX_COLUMNS))
    return figure


def save_curves(curves: Curves, path: Path) -> None:
    """Write a PNG file of a single run's `curves`, whose x values are steps."""
    with figure_style(), write_atomically(path) as partial_path:
        plot_curves([("", curves)], "step", {"": COLORS[0]}).savefig(partial_path, dpi=120)


def plot_histograms(samples: Mapping[str, Mapping[str, np.ndarray]]) -> Figure:
    """Plot one panel of histograms per x label. Call this inside `figure_style()`.

    Args:
        samples: The voxel intensities by x label and then by legend label. All panels have the same legend labels.
    """
    figure = Figure((10, 3.2), layout="constrained")
    for index, (x_label, intensities_by_label) in enumerate(samples.items(), start=1):
        axes = figure.add_subplot(1, len(samples), index, xlabel=x_label, ylabel="fraction of voxels")
        for intensities in intensities_by_label.values():
            low, high = np.quantile(intensities, (0.001, 0.999))
            counts, edges = np.histogram(intensities, HISTOGRAM_BINS, (low, high))
            axes.plot((edges[:-1] + edges[1:]) / 2, counts / len(intensities))
        _set_histogram_scales(axes)
    figure.legend(list(axes.lines), list(intensities_by_label), loc="outside right upper")
    return figure


def _set_histogram_scales(axes: Axes) -> None:
    """The formatters are explicit because a logarithmic axis defaults to math text, which `figure_style` disables."""
    axes.set_yscale("log")
    widths = [float(np.ptp(np.asarray(line.get_xdata()))) for line in axes.lines]
    if max(widths) > MAX_LINEAR_RATIO * min(widths):
        linear_threshold = 10 ** np.floor(np.log10(min(widths)))
        axes.set_xscale("symlog", linthresh=linear_threshold)
        axes.autoscale(axis="x")  # the margins of the linear axis would span decades
        axes.set_xticks([tick for tick in axes.get_xticks() if tick == 0 or abs(tick) > linear_threshold / 2])
        axes.set_xlabel(f"{axes.get_xlabel()}, logarithmic")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter("{x:g}")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_minor_formatter(NullFormatter())
