"""The empirical claims of paper A, each with what its runs must meet."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import stats

from stablib.study.verdicts import (
    UNDEFINED,
    Claim,
    Interval,
    Question,
    Requirement,
    judge,
    seed_interval,
    slope,
)

# The primary claims: both measures rise with width, on both data sets, at the appendix's depth.
PRIMARY_DEPTH, PRIMARY_DATA, PRIMARY_COUNT = 4, ("MNIST", "CIFAR-10"), 4
REGIME = (
    Requirement("a width of at least 128", lambda rows: rows["width"] >= 128),
    Requirement("99% training accuracy", lambda rows: rows["fit"] >= 0.99),
)
# Otherwise the protocol measures its own largest radius.
RESOLVES = Requirement("a radius that reaches most points", lambda rows: rows["unresolved"] <= 0.5)
PAPER_WIDTHS = {"CIFAR-10": 4}  # how many it has; five on MNIST
FIGURE, FULL_VERSION = "Figure A.1, without numbers", "The full version, at second hand"
MEASURES = {
    "attack": ("S(f)", "by the boundary search, which only witnesses it"),
    "co-stability": ("Normalised co-stability", "with BatchNorm folded: a certificate"),
}


def stability_claims(table: pd.DataFrame) -> Iterator[Claim]:
    for runs in _families(table):
        dataset, depth = runs[["dataset", "depth"]].iloc[0]
        family = PRIMARY_COUNT if depth == PRIMARY_DEPTH and dataset in PRIMARY_DATA else 0
        for bound, (name, method) in MEASURES.items():
            yield from _trends(name, _rises(name, method, family), _test_rows(runs, bound))
        if (runs["bound"] == "local").any():
            name = "Certified S(f)"
            method = "by the local certificate. A rising lower bound does not prove a rising S(f)"
            yield from _trends(name, _rises(name, method), _test_rows(runs, "local"))


def protocol_claims(table: pd.DataFrame, full: bool = False) -> Iterator[Claim]:
    name = "S(f) on the full version's radii" if full else "S(f) on the short version's radii"
    question = _rises(name, f"with failed attacks at the largest radius, {2 if full else 0.1}")
    question = replace(question, requires=(*REGIME, RESOLVES))
    question = replace(question, paper_value=FULL_VERSION) if full else question
    for runs in _families(table[table["split"] != "train"]):
        yield from _trends(name, question, runs.assign(mean=runs["capped"]))


def effort_claims(table: pd.DataFrame) -> Iterator[Claim]:
    question = _rises("S(f) at high effort", "by a more thorough search of fewer points")
    for runs in _families(table):
        yield judge(question, _logged(runs, "high"))


def batch_norm_claims(table: pd.DataFrame) -> Iterator[Claim]:
    question = _rises("Co-stability without BatchNorm in L", "which is no certificate")
    for runs in _families(table[table["reading"] != "folded"]):
        yield judge(question, _logged(runs))


def control_claims(table: pd.DataFrame, when: str = "") -> Iterator[Claim]:
    """The two rises, in an experiment that the full version adds."""
    for runs in _families(table):
        for bound, (name, method) in MEASURES.items():
            if bound == "attack" or (runs["bound"] == bound).any():
                question = replace(_rises(name + when, method), paper_value=FULL_VERSION)
                yield judge(question, _logged(_test_rows(runs, bound)))


def norm_claims(table: pd.DataFrame) -> Iterator[Claim]:
    question = Question(
        "A", "Larger weight norms do not mean a lower test accuracy",
        "The full version's abstract: norms say little",
        "correlation of log W with test accuracy across widths; paper B's bound suggests a "
        "negative one", None, REGIME, ("width", 3), interval=correlation,
    )  # fmt: skip
    for runs in _families(table):
        yield judge(question, runs.assign(y=log10_w(runs)))


def log10_w(rows: pd.DataFrame) -> pd.Series:
    """Paper B's Frobenius product over its margin γ. Undefined unless γ is positive."""
    return rows["log10_frobenius"] - np.log10(rows["gamma"].where(rows["gamma"] > 0))


def is_proven(runs: pd.DataFrame) -> bool:
    """Whether all the widest networks' lower bounds clear all the narrowest ones' upper bounds.

    Few points are certified, so the attack is taken on those same points.
    """
    local = runs[(runs["split"] == "test") & (runs["bound"] == "local")]
    ends = local.assign(upper=local["mean"] * local["looseness"]).groupby("width")
    return bool(ends["mean"].min().iloc[-1] > ends["upper"].max().iloc[0])


def _families(table: pd.DataFrame) -> list[pd.DataFrame]:
    """The runs that differ only in width and seed, or in what a table sets side by side."""
    keys = [name for name in ("dataset", "depth", "network") if name in table]
    return [runs for _, runs in table.groupby(keys, sort=False)]


def _trends(name: str, rises: Question, runs: pd.DataFrame) -> Iterator[Claim]:
    """The three things that the paper says of a measure."""
    rows, other = _logged(runs), replace(rises, family=0, of_seed=None)
    yield judge(rises, rows)
    if "test_accuracy" in rows:
        yield judge(replace(
            other, claim=f"{name} rises with test accuracy", paper_value="“correlate strongly”",
            effect="correlation across widths, averaged in Fisher's z",
            varies=("width", 3), interval=correlation,
        ), rows)  # fmt: skip
    if "network" not in rows:
        yield judge(replace(
            other, claim=f"{name} saturates",
            effect="fall in the growth (%) from one doubling to the next, by a parabola through "
            "all widths; undefined without growth",
            varies=("width", PAPER_WIDTHS.get(rows["dataset"].iloc[0], 5)), interval=_saturation,
        ), rows)  # fmt: skip


def _rises(name: str, method: str, family: int = 0) -> Question:
    return Question(
        "A", f"{name} rises with width", FIGURE,
        f"growth per doubling of width (%, in logarithms), {method}",
        lambda seed: slope(seed["x"], seed["y"]), REGIME, ("width", 2), family,
    )  # fmt: skip


def _logged(rows: pd.DataFrame, column: str = "mean") -> pd.DataFrame:
    return rows.assign(y=100 * np.log(rows[column]), x=np.log2(rows["width"]))


def sam_claims(table: pd.DataFrame) -> Iterator[Claim]:
    question = Question(
        "A", "SAM lowers the variance of normalised co-stability", "§A.5, without numbers",
        "ln of the variance over seeds without SAM, over that with it",
        None, REGIME, ("sharpness", 2), interval=_variance_ratio,
    )  # fmt: skip
    for runs in _families(table):
        yield judge(question, _test_rows(runs, "co-stability"))


def _test_rows(runs: pd.DataFrame, bound: str) -> pd.DataFrame:
    """With the one row of each run that has no result. One that diverged did not fit."""
    chosen = (runs["split"] == "test") & (runs["bound"] == bound)
    return runs[chosen | (runs["status"] != "done")]


def correlation(rows: pd.DataFrame, level: float = 0.95) -> Interval:
    """Of `y` with test accuracy. Correlations crowd against ±1, so they are averaged in z."""
    found = [seed["y"].corr(seed["test_accuracy"]) for _, seed in rows.groupby("seed")]
    z = np.arctanh(np.clip(found, -1 + 1e-9, 1 - 1e-9))
    ours, low, high = np.tanh(seed_interval(pd.Series(z), level))
    return ours, low, high


def _saturation(rows: pd.DataFrame, level: float) -> Interval:
    curves = rows.pivot_table("y", "x", "seed").dropna(axis=1)  # the seeds that have every width
    x = curves.index.to_numpy(float)
    if curves.empty or not np.isfinite(curves.to_numpy()).all():
        return UNDEFINED
    bend, first_growth, _ = np.polyfit(x - x[0], curves.to_numpy(), 2)
    # A curve that starts level and then falls has the same bend, and no rise to level off.
    grows = first_growth.mean() > 0 and curves.iloc[-1].mean() > curves.iloc[0].mean()
    return seed_interval(pd.Series(-2 * bend), level) if grows else UNDEFINED


def _variance_ratio(rows: pd.DataFrame, level: float) -> Interval:
    # The variance changes with the width, so only widths that have both kinds of run count.
    pooled, shared = [], rows[rows.groupby("width")["sharpness"].transform("nunique") > 1]
    for plain in (True, False):
        cells = shared[(shared["sharpness"] == "none") == plain].groupby("width")["mean"]
        freedom = (cells.count() - 1).sum()
        squares = (cells.var() * (cells.count() - 1)).sum()
        pooled.append((squares / freedom if squares else math.nan, freedom))
    (without, plain_freedom), (with_sam, sam_freedom) = pooled
    quantiles = stats.f.ppf([(1 + level) / 2, (1 - level) / 2], plain_freedom, sam_freedom)
    ours, low, high = np.log(without / with_sam / np.array([1, *quantiles]))
    return ours, low, high
