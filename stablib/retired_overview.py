"""The released overview's findings, which no report uses any more. `moved.py` hands them out.

Each still has its headline. Its sentences are now its claims, and its figure is the report's one.
"""

import base64
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from stablib.display import exports, plots
from stablib.replication.report.figure import drawn
from stablib.replication.study.tables import describe_scale, finished

PRODUCT, RATIO = "log10_frobenius", "log₁₀ of the ratio of products"
OTHER_WAYS = {
    "S(f) at high effort": "At high effort, on fewer points, a doubling",
    "S(f) on the full version's radii": "On the radii of the paper's full version, a doubling",
}


@dataclass(frozen=True, kw_only=True)
class Finding:
    paper: str
    topic: str
    headline: str
    sentences: list[str]
    figure: Figure
    title: str
    table: str
    scale: str
    reading: str

    @property
    def note(self) -> str:
        return f"{self.scale}. {self.reading}"


def answer(claims: pd.DataFrame, yes: str, no: str) -> str:
    verdicts = set(claims["verdict"]) - {"not tested"}
    if not verdicts:
        return f"These runs do not test whether {yes}"
    if verdicts in ({"supported"}, {"contradicted"}):
        text = yes if "supported" in verdicts else no
        return text[0].upper() + text[1:]
    if "supported" in verdicts:
        return f"Only some of the runs show that {yes}"
    return f"The runs do not show that {yes}"


def listed(phrases: Iterable[str]) -> str:
    *first, last = phrases
    return f"{', '.join(first)} and {last}" if first else last


def growth(claims: pd.DataFrame, subject: str, measure: str) -> list[str]:
    times = np.exp(claims.set_index("dataset")[["ours", "low", "high"]] / 100).dropna(how="all")
    factors = [
        f"{plots.bracketed(r.ours, r.low, r.high, '.2f')} on {r.Index}" for r in times.itertuples()
    ]
    said = [f"{subject} multiplies {measure} by {listed(factors)}."] if factors else []
    return said + untested(claims)


def untested(claims: pd.DataFrame) -> list[str]:
    return [
        f"The claim is not tested for {row.dataset}, {row.architecture}: {row.reason}."
        for row in claims[claims["reason"] != ""].itertuples()
    ]


def _topic(paper: str, table: str, claim: str, yes: str, no: str) -> Callable[..., Finding | None]:
    def finding(tables: Path, claims: pd.DataFrame) -> Finding | None:
        if (rows := finished(tables, table)) is None:
            return None
        own = claims[(claims["table"] == table) & (claims["claim"] == claim)]
        figure, reading = drawn(tables) or (Figure(), "")
        tested = own[own["reason"] == ""].itertuples()
        return Finding(
            paper=paper,
            topic=yes,
            headline=answer(own, yes, no) if claim else yes.capitalize(),
            sentences=[
                f"{r.dataset}, {r.architecture}: {plots.bracketed(r.ours, r.low, r.high)}."
                for r in tested
            ]
            + untested(own),
            figure=figure,
            title="The main results",
            table=table,
            scale=describe_scale(rows),
            reading=reading,
        )

    return finding


def _either(paper: str, table: str, claim: str, text: str, yes: str, no: str) -> Any:
    return _topic(paper, table, claim, text.format(yes), text.format(no))


_RISES, _WIDER = "S(f) rises with width", "wider networks are {} stable under attack"
against_width = _either("A", "stability", _RISES, _WIDER, "more", "less")
other_networks = _either("A", "networks", _RISES, _WIDER, "more", "less")
co_stability = _either(
    *("A", "co_stability", "Normalised co-stability rises with width"),
    *("normalised co-stability {} with width", "rises", "falls"),
)
norms_as_predictors = _either(
    *("A", "weight_norms", "Larger weight norms do not mean a lower test accuracy"),
    *("across widths, test accuracy {} larger weight norms", "rises in spite of", "falls with"),
)
larger_weights = _either(
    *("B", "vgg_runs", "Adversarial training gives a larger norm product"),
    *("adversarial training gives {} weights", "larger", "smaller"),
)
weight_decay = _either(
    *("B", "decay_runs", "Weight decay narrows the robust gap"),
    *("weight decay {} the robust gap", "narrows", "widens"),
)
the_sign = _topic("B", "vgg_map", "", "the ratio of the norms, under other recipes", "")
across_depths = _topic("B", "vgg_runs", "", "the norms and the gap, across depths", "")
the_bounds = _topic("B", "vgg_bounds", "", "the bounds, as numbers", "")
TOPICS = {"stability-and-width": against_width, "co-stability": co_stability}
TOPICS |= {"steps-and-convolutions": other_networks, "stability-or-norms": norms_as_predictors}
TOPICS |= {"larger-weights": larger_weights, "the-sign": the_sign, "depth": across_depths}
TOPICS |= {"weight-decay": weight_decay, "the-bounds": the_bounds}


# The three modules that held those functions are all this one now.
full_version = norms = stability = sys.modules[__name__]


def findings(folder: Path, claims: pd.DataFrame) -> list[dict[str, Any]]:
    found = []
    for name, make in TOPICS.items():
        if finding := make(folder / "tables", claims):
            plots.finish(finding.figure)
            png = base64.b64encode(plots.as_output(finding.figure, "", "")[0]["image/png"]).decode()
            exports.write_pdf(folder / "exports" / "overview" / f"{name}.pdf", finding.figure)
            found.append(vars(finding) | {"name": name, "note": finding.note, "png": png})
    return found
