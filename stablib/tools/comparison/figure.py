"""The figure of a comparison."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure

from stablib.display import plots

TITLE = "Each variant's stability, and its price in accuracy"
_MARKS = "osD^vP*X"  # one for each width


class Shown(Figure):
    """Jupyter shows it as a cell's value, whichever backend Matplotlib has."""

    def _repr_mimebundle_(self, **_: object) -> tuple[dict, dict]:
        return plots.as_output(self, TITLE, self.get_supxlabel())


def drawn(runs: pd.DataFrame, scale: str) -> Figure:
    runs = runs.replace(np.inf, np.nan)
    brackets = {"bracket on $S(f)$": runs[["lower", "upper"]]}
    if "robust_error" in runs:
        brackets["robust accuracy (%)"] = 100 * (1 - runs[["certified_error", "robust_error"]])
    widths, groups = sorted(runs["width"].unique()), runs.groupby("variant", sort=False)
    with plt.rc_context():
        plots.use_theme()
        figure, (*bars, trade) = plots.panels(len(brackets) + 1, FigureClass=Shown)
        colours = sns.color_palette("colorblind", len(groups))
        for k, (name, rows) in enumerate(groups):
            place = np.searchsorted(widths, rows["width"])
            at = place + 0.7 * ((k + 0.5) / len(groups) - 0.5)
            label = " " + plots.legible(str(name), f"variant {k + 1}")  # a leading _ would hide it
            style = {"color": colours[k], "alpha": 0.45, "label": label.replace("$", r"\$")}
            for ax, both in zip(bars, brackets.values(), strict=True):
                ends = both.loc[rows.index].set_axis(["low", "high"], axis=1)
                means = ends.groupby(at).agg(lambda values: values.mean(skipna=False))
                ax.bar(
                    means.index, means.eval("high - low"), 0.6 / len(groups), means["low"], **style
                )
                ax.scatter(at, ends["low"], 18, color=colours[k], marker="^")
                ax.scatter(at, ends["high"], 18, color=colours[k], marker="v")
            for i, own in rows.groupby(place):
                mark = {"color": colours[k], "marker": _MARKS[i % len(_MARKS)]}
                trade.scatter(100 * own["test_accuracy"], own["upper"], 24, **mark)
        for ax, label in zip(bars, brackets, strict=True):
            ax.set(xlabel="width", ylabel=label, xlim=(-0.5, len(widths) - 0.5))
            ax.set_xticks(range(len(widths)), [f"{width:g}" for width in widths])
            ax.use_sticky_edges = False
            ax.set_ylim(bottom=0)
        for width, shape in zip(widths, _MARKS, strict=False):
            trade.scatter([], [], 24, color="0.4", marker=shape, label=f"width {width:g}")
        trade.set(xlabel="test accuracy (%)", ylabel="$S(f)$, attacked")
        bars[0].legend()
        trade.legend()
        marks_note = "A mark for each seed. Bars run from the mean proven to the mean attacked."
        plots.caption(figure, TITLE, f"{scale} {marks_note}")
    return figure
