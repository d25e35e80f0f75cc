"""One finding of the overview, and the phrases that findings share."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from stablib.display.plots import bracketed


@dataclass(frozen=True, kw_only=True)
class Finding:
    paper: str
    topic: str  # for the contents
    headline: str
    sentences: list[str]
    figure: Figure
    title: str
    table: str
    scale: str
    reading: str  # how to read the figure

    @property
    def note(self) -> str:
        return f"{self.scale}. {self.reading}"


def answer(claims: pd.DataFrame, yes: str, no: str) -> str:
    """Return a headline that goes no further than the verdicts do.

    Both clauses begin in lower case.
    """
    verdicts = set(claims["verdict"]) - {"not tested"}
    if not verdicts:
        return f"These runs do not test whether {yes}"
    if verdicts == {"supported"}:
        text = yes
    elif verdicts == {"contradicted"}:
        text = no
    elif "supported" in verdicts:
        text = f"only some of the runs show that {yes}"
    else:
        text = f"the runs do not show that {yes}"
    return text[0].upper() + text[1:]


def listed(phrases: Iterable[str]) -> str:
    *first, last = phrases
    return f"{', '.join(first)} and {last}" if first else last


def growth(claims: pd.DataFrame, subject: str, measure: str) -> list[str]:
    """Put into words the claims whose effect is a growth in logarithmic per cent."""
    times = np.exp(claims.set_index("dataset")[["ours", "low", "high"]] / 100).dropna(how="all")
    factors = [
        f"{bracketed(row.ours, row.low, row.high, '.2f')} on {row.Index}"
        for row in times.itertuples()
    ]
    said = [f"{subject} multiplies {measure} by {listed(factors)}."] if factors else []
    return said + untested(claims)


def untested(claims: pd.DataFrame) -> list[str]:
    """Return a sentence for each claim that has no verdict, with its reason."""
    return [
        f"The claim is not tested for {row.dataset}, {row.architecture}: {row.reason}."
        for row in claims[claims["reason"] != ""].itertuples()
    ]
