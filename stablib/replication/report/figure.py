"""The figure that opens a report: a panel for each paper, and one for what joins them."""

from collections.abc import Callable, Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stablib.display import plots
from stablib.replication.study import distances, paper_b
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
        _label(ax, str(name), (end.index[0], end.iloc[0]), (0, -13))
    for name in ("attacked", "certified"):
        ax.plot([], [], color=plots.COLOURS[name], label=name)
    caption = (
        "Class stability lies between what an attack finds and what a certificate proves; each "
        f"data set has its own kind of line ({describe_scale(rows)})."
    )
    if (proof := finished(tables, "proof")) is not None:
        for k, (width, own) in enumerate(proof[proof["side"] == "lower"].groupby("width")):
            mean = np.mean([distances.unpacked(text) for text in own["lower"]])
            label = None if k else "certified, at length"
            ax.plot(width, mean, "*", color=plots.BLUE, markersize=12, label=label)
            caption += (
                "" if k else f" A star is our slowest certificate, on {own['dataset'].max()}."
            )
    ax.legend(loc="lower right", fontsize=8)
    return caption


def norm_panel(ax: Axes, tables: Path) -> str | None:
    """Draw the norm product after each kind of training."""
    if (table := finished(tables, "vgg_runs")) is None:
        return None
    rows = paper_b.main_pair(table)
    pairs = rows.pivot_table("log10_frobenius", "training", "seed").reindex(paper_b.TRAININGS)
    ax.plot(pairs.index, 10**pairs, color="0.6", zorder=1)
    for name, values in pairs.iterrows():
        ax.scatter([name] * len(values), 10**values, color=plots.COLOURS[str(name)])
    caption = "A line joins the two networks of one seed"
    if (theirs := paper_b.plotted_ratio(*rows[["dataset", "depth"]].iloc[0])) > 0:
        start = pairs.iloc[0].mean()
        ax.plot(
            pairs.index, 10 ** np.array([start, start + theirs]), "k:", label="the paper's ratio"
        )
        ax.legend(loc="upper left", fontsize=8)
    ax.set(title="B: does robust training enlarge weights?", xlabel="training", xmargin=0.25)
    ax.set(yscale="log", ylabel="product of the layers' norms")
    return f"{caption} ({describe_scale(rows)})."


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
        "The area under a curve is paper A's stability, with errors counted as 0, and the space "
        f"between the two is paper B's robust gap ({describe_scale(rows)})."
    )


def decay_panel(ax: Axes, tables: Path) -> str | None:
    """Draw the robust gap against the norm product, across weight decays."""
    if (table := finished(tables, "decay_runs")) is None:
        return None
    rows = table.query("training == 'adversarial' and dataset == dataset.iloc[0]")
    rows = rows.query("depth == depth.iloc[0] and n == n.max()")
    for decay, own in rows.groupby("weight_decay"):
        ax.scatter(10 ** own["log10_frobenius"], 100 * own["robust_gap"], label=f"decay {decay:g}")
    ax.set(title="B: do smaller weights narrow the gap?", ylabel="robust gap (points)")
    ax.set(xscale="log", xlabel="product of the layers' norms", ylim=(0, 100))
    ax.legend(loc="lower right", fontsize=8)
    return (
        "The robust gap is test error less training error, both under attack. A dot is an "
        f"adversarially trained network ({describe_scale(rows)})."
    )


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


def _label(ax: Axes, text: str, at: tuple[float, float], by: tuple[int, int]) -> None:
    ax.annotate(text, at, by, textcoords="offset points", color=plots.RED, fontsize=8)
