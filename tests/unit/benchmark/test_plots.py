from daunet.benchmark.plots import plot_heat_maps, select_examples
from tests.helpers.comparisons import build_comparison


def test_heat_map_diagonal_shows_own_source_score():
    rows = [("Baseline", "a:a", [0.353]), ("Baseline", "a:b", [0.1]), ("M", "a:a", [0.282]), ("M", "a:b", [0.2])]
    texts = {axes.get_title(): axes.texts[0].get_text() for axes in plot_heat_maps(build_comparison(*rows)).axes}
    assert texts == {"Baseline": "0.353", "M": "0.282"}


def test_examples_exclude_scans_without_contours():
    dice = build_comparison(("Baseline", "a:b", [0.7, None, 0.2, None, 0.5, None]))
    assert select_examples(dice) == {"median": (("a", "b"), "b4"), "worst": (("a", "b"), "b2")}
