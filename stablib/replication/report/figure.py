"""The figure that opens a report: a panel for each paper, and one for what joins them."""

from collections.abc import Callable, Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stablib.display import plots
from stablib.measurements import distances
from stablib.replication.study import paper_b
from stablib.replication.study.regime_b import constant_error
from stablib.replication.study.tables import describe_scale, finished

_SIDE = 3.3  # inches, of a panel


def width_panel(ax: Axes, tables: Path) -> str | None:
    """Draw the bracket on S(f) against the width. Like the others, it returns its caption."""
    if (table := finished(tables, "stability")) is None:
        return None
    table = table.query("split == 'test' and depth == depth.iloc[0]")
    rows = table[table["bound"].isin(["attack", "local"])]
    rows = rows.replace({"bound": {"attack": "attacked", "local": "certified"}})
    plots.lines(ax, rows, "width", "mean", "bound", style="dataset", log="xy", legend=False)
    ax.set(title="A: are wider networks more stable?", ylabel="mean ℓ2 distance to the boundary")
    plots.plain_ticks(ax.yaxis)
    for name, own in rows[rows["bound"] == "attacked"].groupby("dataset"):
        end = own.groupby("width")["mean"].mean()
        ax.text(
            end.index[0],
            1.2 * end.iloc[0],
            name,
            color=plots.RED,
            rotation=15,
            size=8,
            clip_on=True,
        )
    for name in ("attacked", "certified"):
        ax.plot([], [], color=plots.COLOURS[name], label=name)
    caption = (
        "A: class stability lies between what an attack finds and what a certificate proves, and "
        f"each data set has its own kind of line ({describe_scale(rows)})."
    )
    if (proof := finished(tables, "proof")) is not None and proof["side"].nunique() == 2:
        proof = proof[proof["dataset"] == proof["dataset"].iloc[0]]
        means = [distances.unpacked(row[row["side"]]).mean() for _, row in proof.iterrows()]
        narrow, *wide = pd.Series(means, proof["width"]).groupby("width").mean().items()
        for k, end in enumerate(wide):
            ax.plot(
                *end, "*", color=plots.BLUE, markersize=12, label=None if k else "best certificate"
            )
            ax.plot([narrow[0], end[0]], [narrow[1]] * 2, "k:", linewidth=1)
        caption += (
            f" A star above the dotted line proves a rise on {proof['dataset'].iloc[0]}, on "
            f"{proof['points'].max()} test images."
        )
    ax.legend(loc="lower right", fontsize=8)
    return caption


def norm_panel(ax: Axes, tables: Path) -> str | None:
    """Draw the norm product after each kind of training."""
    if (table := finished(tables, "vgg_runs")) is None:
        return None
    rows = paper_b.main_pair(table)
    pairs = rows.pivot_table("log10_frobenius", "training", "seed").reindex(paper_b.TRAININGS)
    times = 10 ** (pairs - pairs.iloc[0])
    ax.plot(times.index, times, color="0.6", zorder=1)
    for name, values in times.iterrows():
        ax.scatter([name] * len(values), values, color=plots.COLOURS[str(name)])
    if (theirs := paper_b.plotted_ratio(*rows[["dataset", "depth"]].iloc[0])) > 0:
        ax.plot(times.index, [1, 10**theirs], "k:", label="the paper's")
        ax.legend(loc="upper left", fontsize=8)
    ax.set(title="B: does robust training enlarge weights?", xlabel="training", xmargin=0.25)
    ax.set(yscale="log", ylabel="norm product, relative to standard")
    plots.plain_ticks(ax.yaxis)
    return (
        "B: the product of the layers' norms, where a line joins the two networks of one seed "
        f"({describe_scale(rows)})."
    )


def curve_panel(ax: Axes, tables: Path) -> str | None:
    """Draw the accuracy under attack on both splits, for the last data set's widest network."""
    if (table := finished(tables, "mlp_distances")) is None:
        return None
    rows = table.query("dataset == dataset.iloc[-1] and depth == depth.iloc[0]")
    rows = rows[rows["width"] == rows["width"].max()]
    found = {
        split: np.concatenate([distances.robust_radii(row, "upper") for _, row in own.iterrows()])
        for split, own in rows.groupby("split")
    }
    radii = np.linspace(0, np.percentile(found["train"], 99, method="lower").clip(max=1e3), 200)
    curves = {split: 100 * (each[:, None] > radii).mean(0) for split, each in found.items()}
    for split, name in (("train", "training images"), ("test", "test images")):
        ax.plot(radii, curves[split], color=plots.COLOURS[split], label=name)
    ax.fill_between(radii, curves["test"], curves["train"], color="0.88", label="robust gap")
    ax.set(title="Both: is that stability memorised?", xlabel="ℓ2 radius of the attack", xmargin=0)
    ax.set(ylabel="accuracy under attack (%)", ylim=(0, 102))
    ax.legend(loc="upper right", fontsize=8)
    return (
        "Both: the area under a curve is paper A's stability, with errors counted as 0, and the "
        f"space between the two is paper B's robust gap ({describe_scale(rows)})."
    )


def decay_panel(ax: Axes, tables: Path) -> str | None:
    """Draw the robust gap against the norm product, across weight decays."""
    if (rows := _decay_sweep(tables)) is None:
        return None
    for decay, own in rows.groupby("weight_decay"):
        ax.scatter(own["log10_frobenius"], 100 * own["robust_gap"], label=f"decay {decay:g}")
    ax.set(title="B: do smaller weights narrow the gap?", ylabel="robust gap (points)")
    ax.set(xlabel="log₁₀ of the product of the layers' norms", ylim=(0, 100))
    ax.legend(loc="lower right", fontsize=8)
    return (
        "The robust gap is test error less training error, both under attack. A dot is an "
        f"adversarially trained network ({describe_scale(rows)})."
    )


def error_panel(ax: Axes, tables: Path) -> str | None:
    """Draw the two errors that make the robust gap, against the weight decay."""
    if (rows := _decay_sweep(tables)) is None:
        return None
    errors = 100 * rows.groupby("weight_decay")[["robust_train_error", "robust_test_error"]].mean()
    decays = [f"{decay:g}" for decay in errors.index]
    train, test = errors["robust_train_error"], errors["robust_test_error"]
    ax.plot(decays, test, marker="o", color=plots.COLOURS["test"], label="test images")
    ax.plot(decays, train, marker="o", color=plots.COLOURS["train"], label="training images")
    ax.fill_between(decays, train, test, color="0.88")
    ax.axhline(100 * constant_error(rows).max(), color="black", linestyle=":")
    ax.set(title="From which side does it close?", xlabel="weight decay")
    ax.set(ylabel="error under attack (%)", ylim=(0, 100))
    ax.legend(loc="center left", fontsize=8)
    return (
        "The errors are means over seeds, with the gap shaded. Always naming one class gives the "
        "dotted line."
    )


def _decay_sweep(tables: Path) -> pd.DataFrame | None:
    """Return the first network's adversarial runs, on the most images."""
    if (table := finished(tables, "decay_runs")) is None:
        return None
    rows = table.query("training == 'adversarial' and dataset == dataset.iloc[0]")
    return rows.query("depth == depth.iloc[0] and n == n.max()")


Panel = Callable[[Axes, Path], str | None]
OVERVIEW: tuple[Panel, ...] = (width_panel, norm_panel, curve_panel)


def drawn(
    tables: Path, panels: Sequence[Panel] = OVERVIEW, is_stacked: bool = False
) -> tuple[Figure, str] | None:
    """Return a figure of the panels that these tables allow, and its caption."""
    trial = Figure()
    if not (panels := [panel for panel in panels if panel(trial.add_subplot(), tables)]):
        return None
    rows, columns = (len(panels), 1) if is_stacked else (1, len(panels))
    size = (1.1 if columns > 1 else 1.3) * _SIDE * columns, _SIDE * rows
    figure, axes = plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False)
    captions = [str(panel(ax, tables)) for panel, ax in zip(panels, axes.flat, strict=True)]
    for ax in axes.flat:
        if legend := ax.get_legend():  # as a plain artist it stays in its own panel
            ax.add_artist(legend)
            ax.legend_ = None
    return figure, " ".join(captions)
