"""A figure over several data sets must not suggest runs that one of them lacks."""

import pandas as pd

from stablib.display import plots
from stablib.lab.tables import describe_scale


def runs(dataset, depths, widths):
    cells = pd.MultiIndex.from_product([depths, widths, [0, 1]], names=["depth", "width", "seed"])
    return cells.to_frame(index=False).assign(dataset=dataset, n=1000)


def test_each_data_set_is_credited_with_its_own_networks_only():
    table = pd.concat([runs("A", [4, 8], [8, 16]), runs("B", [4], [8])])
    assert describe_scale(table) == (
        "A, n = 1,000, MLPs of depth 4/8, width 8/16; "
        "B, n = 1,000, MLPs of depth 4, width 8; seeds 0/1"
    )


def test_each_depth_is_credited_with_its_own_widths_only():
    table = pd.concat([runs("A", [2, 4], [8, 16]), runs("A", [8], [8])])
    expected = "A, n = 1,000, MLPs of depth 2/4, width 8/16, and of depth 8, width 8; seeds 0/1"
    assert describe_scale(table) == expected


def test_a_level_keeps_its_colour_in_a_panel_that_lacks_the_others():
    figure, axes = plots.panels(2)
    for ax, depths in zip(axes, ([4, 8], [8]), strict=True):
        plots.lines(ax, runs("A", depths, [8, 16]), "width", "seed", "depth", hue_order=[4, 8])
    plots.finish(figure)
    both, alone = ([line.get_color() for line in ax.lines if len(line.get_xdata())] for ax in axes)
    assert both[0] != both[1]
    assert alone == both[1:]


def test_a_table_of_means_is_exported_as_numbers(tmp_path, monkeypatch):
    monkeypatch.setenv("STABLIB_EXPORTS", str(tmp_path))
    table = pd.DataFrame({"name": ["=a", "=a", "b"], "x": [1, 3, None]})
    plots.tabulate(plots.over_seeds(table, ["name"], {"x": "error"}), name="errors")
    lines = (tmp_path / "errors.csv").read_text().splitlines()
    assert lines[1:] == [f"'=a,2.0,{2**0.5},2", "b,,,0"]
