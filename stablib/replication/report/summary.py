"""The table that opens a report, and the published result with which a notebook ends."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from stablib.display import plots
from stablib.engine.files import read_json
from stablib.replication.report import figure
from stablib.replication.study import paper_b
from stablib.replication.study.claims import all_claims
from stablib.replication.study.regime_b import PAPER_DECAY
from stablib.replication.study.tables import describe_scale, finished

COLUMNS = ["Claim", "The paper", "Ours [interval]", "Verdict", "Caveat"]


@dataclass(frozen=True)
class _Main:
    notebook: str
    table: str
    begins: str  # as the claim does in claims.csv
    words: str
    paper: str
    caveat: str


_RISES = "a rising curve"
_ATTACK_ALONE = "An attack alone shows it, and no certificate"
_READ_FIRST = "We chose which runs count after seeing these, so new seeds must confirm it"
_MAIN = (
    _Main(
        "04",
        "stability",
        "S(f) rises with width",
        "Wider networks are more stable",
        _RISES,
        _ATTACK_ALONE,
    ),
    _Main(
        "04",
        "proof",
        "S(f) is proven",
        "The rise holds against every possible attack",
        "not claimed",
        "The number is the ℓ2 distance by which a wide network's lower bound exceeds the "
        "narrowest one's upper bound",
    ),
    _Main(
        "04",
        "co_stability",
        "Normalised co-stability",
        "Co-stability rises with width",
        _RISES,
        "The Lipschitz constant has a high and a low estimate, and the interval covers both",
    ),
    _Main(
        "05",
        "vgg_runs",
        "Adversarial training gives a larger norm",
        "Adversarial training enlarges the weights",
        "larger",
        "With a short schedule the order turns round",
    ),
    _Main(
        "05",
        "vgg_runs",
        "W_adv > W_std",
        "It also enlarges them relative to the margin",
        "larger",
        "A margin under attack is only estimated",
    ),
    _Main(
        "06",
        "decay_runs",
        "Across decays",
        "Smaller weights go with a smaller robust gap",
        "a positive correlation",
        "The number is in points of gap per tenfold norm product",
    ),
)
_PANELS = {
    "04": [figure.width_panel],
    "05": [figure.norm_panel],
    "06": [figure.decay_panel, figure.error_panel],
}


def main_claims(claims: pd.DataFrame, notebook: str | None = None) -> pd.DataFrame:
    """Return a row for each main claim and data set: the `COLUMNS`, and then its claim's own."""
    rows = []
    for main in (main for main in _MAIN if notebook in (None, main.notebook)):
        own = claims[(claims["table"] == main.table) & claims["claim"].str.startswith(main.begins)]
        for dataset, each in own.groupby("dataset", sort=False):
            each = each[each["architecture"] == each["architecture"].iloc[0]]
            if main.table == "vgg_runs":  # the checks on these claims begin as they do
                each = each[each["role"] != "check"]
            # A primary claim comes first. While it is not tested, an exploratory one stands in.
            tested = each[each["reason"] == ""]
            claim = tested.iloc[0] if len(tested) else each.iloc[-1]
            if len(tested) or claim["role"] != "check":
                words = f"{claim['paper']}: {main.words} ({dataset})"
                shown = words, *_cells(main, claim, each.drop(claim.name), claims)
                rows.append(dict(zip(COLUMNS, shown, strict=True)) | dict(claim))
    return pd.DataFrame(rows, columns=[*COLUMNS, *claims.columns])


def _cells(main: _Main, claim: pd.Series, others: pd.DataFrame, claims: pd.DataFrame) -> list[str]:
    """Word a claim's row. `others` judge the same question on other runs."""
    paper = (
        claim["paper_value"].partition(" (")[0] if "times" in claim["paper_value"] else main.paper
    )
    if reason := claim["reason"]:
        is_waiting = reason.startswith(("it needs", "none of"))
        caveat = (
            "The runs that it needs have not been made yet"
            if is_waiting
            else reason[0].upper() + reason[1:]
        )
        return [paper, "", "not tested", caveat]
    verdict, caveat = claim["verdict"], main.caveat
    earlier = others.loc[others["reason"] == "", "stated"]
    if claim["role"] == "exploratory" and "primary" in set(others["role"]):
        verdict, caveat = f"{verdict}, to be confirmed", _READ_FIRST
    elif claim["role"] == "primary" and verdict == "inconclusive" and len(earlier):
        caveat = f"Earlier seeds gave {earlier.iloc[0]}, but we chose the rules after seeing those"
    if main.table == "proof":
        verdict = "proven" if verdict == "agrees" else "not proven"
    alike = claims[(claims["dataset"] == claim["dataset"]) & (claims["reason"] == "")]
    is_proven = "agrees" in set(alike.loc[alike["table"] == "proof", "verdict"])
    if main.table == "stability" and is_proven:
        caveat = "The narrow networks trained for longer" + _at_equal_epochs(alike)
    if main.table == "decay_runs":
        caveat += _sides_of_the_gap(alike[alike["architecture"] == claim["architecture"]])
    return [paper, claim["stated"], verdict, caveat]


def _at_equal_epochs(tested: pd.DataFrame) -> str:
    """Name the control's widths too, since it may have fewer than the claim that it checks."""
    control = tested[tested["table"] == "fixed_epochs"]
    if control.empty:
        return ""
    stated, scale = control[["stated", "scale"]].iloc[0]
    widths = scale.partition(", width ")[2].partition(";")[0]
    return f". At equal epochs, over widths {widths}, it is {stated}"


def _sides_of_the_gap(tested: pd.DataFrame) -> str:
    """Say which error moved, since a gap also closes when training gets worse."""
    train, test = (
        tested.loc[tested["claim"] == f"Weight decay {effect}", "stated"]
        for effect in ("raises the training error", "lowers the robust test error")
    )
    if train.empty or test.empty:
        return ". A gap also closes when the training error rises"
    return (
        f". Per 0.01 of decay, the training error rises by {train.iloc[0]} points, and the test "
        f"error falls by {test.iloc[0]}"
    )


def differences(folder: Path) -> pd.DataFrame:
    """Set the runs behind the main claims beside the papers' own."""
    rows, tables = [], folder / "tables"
    if (mlps := finished(tables, "stability")) is not None:
        theirs = "MLPs of width 128 to 2048 on MNIST, and to 1024 on CIFAR-10; five seeds"
        rows.append(("A", theirs, describe_scale(mlps.query("depth == depth.iloc[0]"))))
    if (vggs := finished(tables, "vgg_runs")) is not None:
        pair = paper_b.main_pair(vggs)
        grid: Any = (read_json(folder / "settings" / "05.json") or {}).get("grid", {})
        if pair["seed"].iloc[0] in grid.get("confirmation_seeds", ()):
            grid |= grid["confirmation"]
        decay = pair["weight_decay"].max()
        ours = describe_scale(pair)
        ours += f"; {grid['attack_steps']} steps of PGD in training" if grid else ""
        ours += f"; decay {'raised to ' if decay > PAPER_DECAY else ''}{decay:g}"
        theirs = "VGGs at full width on up to 50,000 images; 20 steps of PGD in training"
        rows.append(("B", f"{theirs}; decay {PAPER_DECAY:g}", ours))
    return pd.DataFrame(rows, columns=["Paper", "Its runs", "Ours"])


def published_folder() -> Path:
    """A wheel carries the published tables inside the package; a checkout has them in reports."""
    package = Path(__file__).parents[2]
    return own if (own := package / "published").exists() else package.parent / "reports" / "cpu"


def show_published(notebook: str) -> None:
    """Display what the published runs say on the question of notebook "04", "05" or "06"."""
    tables = published_folder() / "tables"
    if found := figure.drawn(tables, _PANELS[notebook]):
        plots.show(found[0], "The published runs", found[1])
    rows = main_claims(all_claims(tables), notebook)
    plots.tabulate(rows[COLUMNS], name="the published verdicts")
