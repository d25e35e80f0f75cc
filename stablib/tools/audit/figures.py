"""The figures of an audit. Users' names are never read as mathematics."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from stablib.display import plots
from stablib.tools.audit.case import Case
from stablib.tools.audit.findings import Findings
from stablib.tools.audit.summary import up

__all__ = ["accuracy_bands", "class_brackets", "least_stable"]


def class_brackets(table: pd.DataFrame) -> Figure:
    """Draw the bracket of each class, from the table of `per_class`."""
    figure, (axes,) = plots.panels(1, height=0.9 + 0.22 * len(table))
    position, upper = np.arange(len(table)), table["upper"].replace(np.inf, np.nan)
    axes.hlines(position, table["lower"], upper, color="0.8", linewidth=4)
    for side, name, colour in (
        ("lower", "proven", plots.BLUE),
        ("upper", "attacked", plots.RED),
    ):
        values, errors = (table[c].replace(np.inf, np.nan) for c in (side, f"± {side}"))
        axes.errorbar(values, position, xerr=errors, fmt="o", color=colour, label=name)
    axes.set_yticks(
        position,
        [
            _short(name, f"class {k}", 24)
            for name, k in zip(table["class"], table["number"], strict=True)
        ],
        parse_math=False,
    )
    axes.set(
        xlabel="mean ℓ2 distance to the boundary", xlim=(0, None), ylim=(len(table) - 0.5, -0.5)
    )
    axes.legend()
    return figure


def accuracy_bands(case: Case, findings: Sequence[Findings]) -> Figure:
    """Draw each model's proven and attacked accuracy against the radius."""
    upper = np.concatenate([each.stability.samples["upper"] for each in findings])
    farthest = np.percentile(upper[np.isfinite(upper)], 99) if np.isfinite(upper).any() else 1.0
    columns = min(len(findings), 3)
    figure, axes = plots.panels(columns, rows=-(-len(findings) // columns), sharey=True)
    for ax, each in zip(axes, findings, strict=False):
        curves = each.stability.accuracy_curves(np.linspace(0, 1.05 * farthest, 300))
        share = "unchanged predictions" if case.test.y is None else "accuracy"
        plots.accuracy_band(ax, curves, _short(each.name, most=40), share, proven="proven")
        if case.threat and case.options.norm == "l2":
            ax.axvline(case.threat["epsilon"], color="black", linestyle=":", label="ε")
            ax.legend()
    for ax in axes[len(findings) :]:
        ax.set_visible(False)
    return figure


def least_stable(case: Case, findings: Findings, count: int = 6) -> Figure | None:
    """Return the samples nearest to the boundary, beside their boundary points.

    None if there is none.
    """
    nearest = findings.stability.samples.query("found").nsmallest(count, "upper")
    if nearest.empty:
        return None
    rows = nearest.index.tolist()
    names = [_short(name, f"class {k}") for k, name in enumerate(case.test.class_names)]
    x, points = case.test.x[rows].numpy(), findings.stability.points[rows].float().cpu().numpy()
    titles = [
        (
            f"sample {case.test.rows[i]}\n{names[predicted]}",
            f"{names[beyond]}\nat {up(distance)} in ℓ2",
        )
        for i, predicted, beyond, distance in nearest[
            ["predicted", "boundary_class", "upper"]
        ].itertuples()
    ]
    if (picture := case.test.picture) and picture[0] in (1, 3):
        low, span = min(0, x.min()), max(1, x.max()) - min(0, x.min())
        images, moved = (((v - low) / span).reshape(-1, *picture) for v in (x, points))
        return plots.boundary_pairs(images, moved, titles)
    figure, axes = plots.panels(max(len(rows), 2), rows=2, height=1.6, sharex=True, sharey="row")
    for column, (sample, point, title) in enumerate(zip(x, points, titles, strict=True)):
        top, bottom = axes.reshape(2, -1)[:, column]
        top.plot(sample.ravel(), ".", color=plots.BLUE, label="sample")
        top.plot(point.ravel(), "o", color=plots.RED, fillstyle="none", label="boundary point")
        bottom.vlines(range(sample.size), 0, (point - sample).ravel(), color=plots.RED)
        top.set_title(title[0], fontsize=8, parse_math=False)
        bottom.set_title(title[1], fontsize=8, parse_math=False)
        bottom.set_xlabel("feature")
    axes[0].set_ylabel("value")
    axes[len(axes) // 2].set_ylabel("change")
    axes[0].legend()
    return figure


def _short(name: str, otherwise: str | None = None, most: int = 16) -> str:
    name = plots.legible(name, otherwise)
    return name if len(name) <= most else name[: most - 1] + "…"
