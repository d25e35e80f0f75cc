"""The figure of a comparison."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure

from stablib.display import plots

TITLE = "Is a variant more stable, at the same accuracy?"


class Shown(Figure):
    """Jupyter shows it as a cell's value, whichever backend Matplotlib has."""

    def _repr_mimebundle_(self, **_: object) -> tuple[dict, dict]:
        return plots.as_output(self, TITLE, self.get_supxlabel())


def drawn(runs: pd.DataFrame, scale: str) -> Figure:
    runs = runs.replace(np.inf, np.nan).assign(accuracy=100 * runs["test_accuracy"])
    widths, groups = sorted(runs["width"].unique()), runs.groupby("variant", sort=False)
    with plt.rc_context():
        plots.use_theme()
        figure, (bracket, *others) = plots.panels(3, FigureClass=Shown)
        colours = sns.color_palette("colorblind", len(groups))
        for k, (name, rows) in enumerate(groups):
            at = np.searchsorted(widths, rows["width"]) + 0.7 * ((k + 0.5) / len(groups) - 0.5)
            ends = rows.groupby(at)[["lower", "upper"]].mean()
            label = " " + plots.legible(str(name), f"variant {k + 1}")  # a leading _ would hide it
            style = {"color": colours[k], "alpha": 0.45, "label": label.replace("$", r"\$")}
            bracket.bar(
                ends.index, ends["upper"] - ends["lower"], 0.6 / len(groups), ends["lower"], **style
            )
            marks = [(bracket, "lower", "^"), (bracket, "upper", "v")]
            for ax, column, mark in [
                *marks,
                *zip(others, ("accuracy", "co_stability"), "oo", strict=True),
            ]:
                ax.scatter(at, rows[column], 18, color=colours[k], marker=mark)
        labels = "bracket on $S(f)$", "test accuracy (%)", "co-stability $S^*/L$"
        for ax, label in zip((bracket, *others), labels, strict=True):
            ax.set(xlabel="width", ylabel=label, xlim=(-0.5, len(widths) - 0.5))
            ax.set_xticks(range(len(widths)), [f"{width:g}" for width in widths])
        bracket.use_sticky_edges = False
        bracket.set_ylim(bottom=0)
        bracket.legend()
        marks_note = "A mark for each seed. Bars run from the mean certified to the mean attacked."
        plots.caption(figure, TITLE, f"{scale} {marks_note}")
    return figure
