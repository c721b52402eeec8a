from daunet.visualization.curves import plot_curves, save_curves
from daunet.visualization.figures import figure_style

POINTS = [(0, 1.0), (1, 0.5)]


def test_plot_has_one_panel_per_metric_and_one_line_per_run():
    runs = [("A", {"loss": POINTS}), ("A", {"loss": POINTS}), ("B", {"loss": POINTS, "domain_loss": POINTS})]
    with figure_style():
        figure = plot_curves(runs, "step", {"A": "red", "B": "blue"})
    assert {axes.get_title(): len(axes.lines) for axes in figure.axes} == {"loss": 3, "domain loss": 1}
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["A", "B"]


def test_save_curves_accepts_math_text_names(tmp_path):
    save_curves({r"$\invalid{$": POINTS}, tmp_path / "curves.png")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
