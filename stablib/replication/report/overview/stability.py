"""What the tables say about paper A."""

from pathlib import Path

import numpy as np
import pandas as pd

from stablib.display import plots
from stablib.replication.report.overview.finding import Finding, answer, growth, listed
from stablib.replication.study.paper_a import is_proven
from stablib.replication.study.tables import describe_scale, finished

OTHER_WAYS = {
    "S(f) at high effort": "At high effort, on fewer points, a doubling",
    "S(f) on the full version's radii": "On the radii of the paper's full version, a doubling",
}


def against_width(tables: Path, claims: pd.DataFrame) -> Finding | None:
    if (table := finished(tables, "stability")) is None or table["width"].nunique() < 2:
        return None
    depth = table["depth"].iloc[0]
    rows = table.query("split == 'test' and depth == @depth and bound in ['attack', 'local']")
    alike = claims[claims["architecture"] == f"MLP of depth {depth}"]
    own = alike[alike["claim"] == "S(f) rises with width"]
    sentences = growth(
        own, f"At depth {depth}, each doubling of the width", "the attacked distance"
    )
    ways = dict(OTHER_WAYS)
    if (fixed := finished(tables, "fixed_epochs")) is not None:  # it may stop at a smaller width
        same = f"When the widths up to {fixed['width'].max()} train equally long"
        ways["S(f) at fixed epochs"] = f"{same}, a doubling"
    for claim, subject in ways.items():
        sentences += growth(alike[alike["claim"] == f"{claim} rises with width"], subject, "it")
    if (effort := finished(tables, "high_effort")) is not None:
        # Its trend can differ through its fewer points alone, so compare on the same ones.
        gain = (1 - effort["high"] / effort["default"]).max()
        sentences.append(
            f"On equal points, the most that high effort lowers a network's mean is {gain:.1%}."
        )
    figure, axes = plots.panels(rows["dataset"].nunique(), height=2.6)
    proven = []
    by_proof = set(claims.query("table == 'proof' and verdict == 'agrees'")["dataset"])
    for ax, (dataset, part) in zip(axes, rows.groupby("dataset", sort=False), strict=True):
        named = part.replace({"bound": {"attack": "attacked", "local": "certified"}})
        plots.lines(ax, named, "width", "mean", "bound", title=str(dataset), log="x")
        ax.set(ylabel="distance to the boundary", ylim=(0, None))
        proven += [str(dataset)] if is_proven(part) or dataset in by_proof else []
    sentences.append(
        f"On {listed(proven)} a rise is proven, for the certified points: the widest networks' "
        "lower bounds clear the narrowest ones' upper bounds."
        if proven
        else "No rise is proven, since the widest networks' certificates do not clear the "
        "narrowest ones' attacks."
    )
    if (grid := finished(tables, "radius_grid")) is not None:
        unresolved = grid.loc[grid["split"] == "test", "unresolved"].mean()
        sentences.append(
            "The short version of the paper searches no farther than 0.1, which leaves "
            f"{unresolved:.0%} of our test points unresolved."
        )
    sentences += _in_spreads(tables, rows[rows["bound"] == "attack"])
    return Finding(
        paper="A",
        topic="Stability and width",
        headline=answer(
            own,
            "wider networks are more stable under attack",
            "wider networks are less stable under attack",
        ),
        sentences=sentences,
        figure=figure,
        title="Class stability lies between the two curves",
        table="stability",
        scale=describe_scale(rows),
        reading=f"{rows['points'].max()} test points are attacked, and {rows['points'].min()} "
        "certified. Mean ± deviation over seeds.",
    )


def co_stability(tables: Path, claims: pd.DataFrame) -> Finding | None:
    if (table := finished(tables, "co_stability")) is None or table["width"].nunique() < 2:
        return None
    own = claims[claims["table"] == "co_stability"]
    both, by_jacobian = own[own["role"] != "check"], own[own["role"] == "check"]
    sentences = [
        "The paper's second measure is the lead of the top score over a Lipschitz constant. That "
        "constant lies between the largest Jacobian norm that we find and ECLipsE's bound.",
        *growth(both.assign(low=np.nan), "With ECLipsE, a doubling of the width", "the measure"),
        *growth(by_jacobian.assign(low=np.nan), "With the Jacobian, a doubling", "it"),
        "Only where the two agree is the trend the network's, and not the estimator's.",
    ]
    return Finding(
        paper="A",
        topic="Co-stability",
        headline=answer(
            both,
            "normalised co-stability rises with width",
            "normalised co-stability falls with width",
        ),
        sentences=list(dict.fromkeys(sentences)),
        figure=plots.by_dataset(table, "mean", "end", ylabel="co-stability", log="xy"),
        title="Co-stability lies between the two curves",
        table="co_stability",
        scale=describe_scale(table),
        reading=f"{table['points'].max()} test points. Mean ± deviation over seeds.",
    )


def _in_spreads(tables: Path, attacked: pd.DataFrame) -> list[str]:
    """S/√(c/d) does not depend on the scale of the pixels. Notebook 2 bounds c from below."""
    if not (path := tables / "isoperimetry.csv").exists():
        return []
    spread = pd.read_csv(path).set_index("dataset")["spread √(c/d)"]
    largest = attacked.groupby(["dataset", "width"])["mean"].mean().groupby("dataset").max()
    ratios = [f"{ratio:.2f} on {name}" for name, ratio in (largest / spread).dropna().items()]
    said = "In units of the data's own spread √(c/d), S(f) is at most {}."
    return [said.format(listed(ratios))] if ratios else []
