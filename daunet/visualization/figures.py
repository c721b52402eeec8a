"""The style, layout and encoding that all figures share."""

import base64
import io
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Figure  # re-exported for annotations in other packages
from matplotlib.lines import Line2D
from matplotlib.rcsetup import cycler
from matplotlib.typing import ColorType

DPI = 160
# The Okabe-Ito palette, which is safe for color-blind readers.
COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#b8a800", "#000000")


@contextmanager
def figure_style() -> Iterator[None]:
    """Apply daunet's rcParams. Create and save figures in this context, which draws `$` in names literally."""
    style = matplotlib.rc_context(
        {
            "text.parse_math": False,
            "text.usetex": False,
            "font.size": 9,
            "axes.titlesize": 10,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.axisbelow": True,
            "axes.prop_cycle": cycler(color=COLORS),
            "grid.color": "#e3e6ea",
            "legend.frameon": False,
            "pdf.fonttype": 42,  # journals reject matplotlib's default Type 3 fonts
        }
    )
    font_logger = logging.getLogger("fontTools")  # emits about 100 INFO records per PDF
    previous_level = font_logger.level
    font_logger.setLevel(logging.WARNING)
    try:
        with style:
            yield
    finally:
        font_logger.setLevel(previous_level)


def create_panel_grid(
    panel_count: int, max_columns: int, panel_inches: tuple[float, float]
) -> tuple[Figure, list[Axes]]:
    """Create a figure with `panel_count` axes of (width, height) `panel_inches`, spread evenly over the fewest rows."""
    row_count = math.ceil(panel_count / max_columns)
    column_count = math.ceil(panel_count / row_count)
    figure = Figure((panel_inches[0] * column_count, panel_inches[1] * row_count + 0.4), layout="constrained")
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]


def add_legend(figure: Figure, colors: Mapping[str, ColorType], column_count: int) -> None:
    """Add a legend of `colors`, by label, below a figure that has a constrained layout."""
    handles = [Line2D([], [], color=color) for color in colors.values()]
    figure.legend(handles, list(colors), loc="outside lower center", ncols=column_count)


def encode_png(figure: Figure) -> bytes:
    """Render `figure` as PNG at `DPI` dots per inch."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=DPI)
    return buffer.getvalue()


def encode_data_uri(png_bytes: bytes) -> str:
    """Return a data URI for the `src` attribute of an HTML image."""
    return f"data:image/png;base64,{base64.b64encode(png_bytes).decode()}"
