"""The rules by which runs support a claim, contradict it, or fail to test it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from stablib.experiments.intervals import UNDEFINED, Claim, Interval, seed_interval
from stablib.replication.study.tables import SETTLED, describe_scale, network_of

RULE = (
    "Each claim states what its runs must meet. Settings at which any seed falls short are left "
    "out, and if too few remain the claim is not tested. Otherwise its effect, signed so that the "
    "paper predicts it to be positive, is computed once per seed, and a Student-t interval is "
    "taken over the seeds (in Fisher's z for a correlation, and an F interval for a ratio of "
    "variances). An interval above 0 is supported, one below 0 is contradicted, and anything else, "
    "or fewer than two seeds, is inconclusive. A paper's primary claims share a 5% chance of "
    "error, by Bonferroni's correction. The rest are exploratory, with uncorrected 95% intervals. "
    "A check asks something that the paper does not claim, so it only agrees or disagrees with the "
    "claim that it bears on. "
    "The rows share runs, so a count of verdicts means nothing. All seeds share their test images."
)
NOT_CLAIMED = "Not claimed"  # a check's value in the paper
# Runs that agree in these, where a table has them, differ only in their seed and kind of training.
SETTING = ["dataset", "depth", "width", "n", "weight_decay", "lr", "sharpness"]


class Requirement(NamedTuple):
    text: str
    is_met: Callable[[pd.DataFrame], pd.Series]  # by each row


@dataclass(frozen=True)
class Question:
    """A claim before any run is seen."""

    paper: str
    claim: str
    paper_value: str
    effect: str
    of_seed: Callable[[pd.DataFrame], float] | None
    requires: tuple[Requirement, ...]
    varies: tuple[str, int] | None = None  # a trend's column, and the values that it needs
    family: int = 0  # for a primary claim, how many its paper has
    # For an effect that is not a mean over seeds: its interval, from the rows and the level.
    interval: Callable[[pd.DataFrame, float], Interval] | None = None
    is_check: bool = False  # on a claim, and not one that the paper makes
    unit: str = ""


def judge(question: Question, rows: pd.DataFrame) -> Claim:
    """Return the verdict of one data set's runs."""
    kept, reason = _eligible(question, rows)
    level = 1 - 0.05 / max(question.family, 1)
    with np.errstate(all="ignore"):
        interval = UNDEFINED
        if question.interval and not reason:
            interval = question.interval(kept, level)
        elif question.of_seed and not reason:
            effects = [question.of_seed(part) for _, part in kept.groupby("seed")]
            interval = seed_interval(pd.Series(effects, dtype=float), level)
    shown = rows if reason else kept
    scale = describe_scale(shown)
    if question.varies and question.varies[0] == "weight_decay":  # a sweep may be under way
        scale += "; decays " + "/".join(f"{d:g}" for d in sorted(shown["weight_decay"].unique()))
    depths = "/".join(str(depth) for depth in sorted(rows["depth"].unique()))
    name = "VGG-" if "training" in rows else f"{network_of(rows)} of depth "
    return Claim(
        question.paper,
        question.claim,
        rows["dataset"].iloc[0],
        question.paper_value,
        question.effect,
        *interval,
        scale,
        architecture=name + depths,
        role="check" if question.is_check else "primary" if question.family else "exploratory",
        level=level,
        requires="; ".join(each.text for each in question.requires),
        reason=reason,
        unit=question.unit,
    )


def _eligible(question: Question, rows: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """Whole settings go or stay. Keeping just the seeds that fit would select on the outcome."""
    rows = rows[rows["status"].isin(SETTLED)]
    if rows.empty:
        return rows, "none of its runs is finished"
    column, needed = question.varies or ("dataset", 1)
    name, rows = column.replace("_", " "), _complete(rows, column)
    if rows[column].nunique() < needed:
        return rows, f"it needs {needed} values of {name}, and the runs have fewer"
    for requirement in question.requires:
        met, total = requirement.is_met(rows), len(rows)
        rows = rows[met.groupby(_settings(rows)).transform("all")]
        if rows[column].nunique() < needed:
            short = f"{(~met).sum()} of {total} runs lack {requirement.text}"
            if len(rows):
                short += f", which leaves too few values of {name}"
            return rows, short
    return rows, ""


def _complete(rows: pd.DataFrame, column: str) -> pd.DataFrame:
    """Keep the largest block of runs in which every seed has the same values of a column.

    A trend through other values would be another effect. One seed gives no interval, so it is
    taken alone only if no two seeds share a trend.
    """
    values = sorted(rows.groupby("seed")[column].agg(set).items(), key=lambda own: -len(own[1]))
    blocks = []
    for count in range(1, len(values) + 1):
        seeds, sets = zip(*values[:count], strict=True)
        shared = set.intersection(*sets)
        blocks.append(((count > 1 and len(shared) > 1, count * len(shared)), seeds, shared))
    _, seeds, shared = max(blocks, key=lambda block: block[0])
    return rows[rows["seed"].isin(seeds) & rows[column].isin(shared)]


def _settings(rows: pd.DataFrame) -> pd.Series:
    return rows.groupby([name for name in SETTING if name in rows], dropna=False).ngroup()
