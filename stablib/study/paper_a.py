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


def stability_claims(table: pd.DataFrame) -> Iterator[Claim]:
    for (dataset, depth), runs in table.groupby(["dataset", "depth"], sort=False):
        family = PRIMARY_COUNT if depth == PRIMARY_DEPTH and dataset in PRIMARY_DATA else 0
        for bound, name, method in (
            ("attack", "S(f)", "by the boundary search, which only witnesses it"),
            ("co-stability", "Normalised co-stability", "with BatchNorm folded: a certificate"),
        ):
            rows = _logged(_test_rows(runs, bound))
            yield judge(_rises(name, method, family), rows)
            yield judge(Question(
                "A", f"{name} rises with test accuracy", "“correlate strongly”",
                "correlation across widths, averaged in Fisher's z",
                None, REGIME, ("width", 3), interval=_correlation,
            ), rows)  # fmt: skip
            yield judge(Question(
                "A", f"{name} saturates", "Figure A.1, without numbers",
                "growth at the first doubling less that at the last (%); undefined without growth",
                None, REGIME, ("width", 3), interval=_saturation,
            ), rows)  # fmt: skip
        if (runs["bound"] == "local").any():
            method = "by the local certificate. A rising lower bound does not prove a rising S(f)"
            yield judge(_rises("Certified S(f)", method), _logged(_test_rows(runs, "local")))


def protocol_claims(table: pd.DataFrame) -> Iterator[Claim]:
    question = _rises("S(f) on the paper's radii", "with failed attacks at the largest radius")
    for _, runs in table[table["split"] != "train"].groupby(["dataset", "depth"], sort=False):
        yield judge(replace(question, requires=(*REGIME, RESOLVES)), _logged(runs, "capped"))


def batch_norm_claims(table: pd.DataFrame) -> Iterator[Claim]:
    question = _rises("Co-stability without BatchNorm in L", "which is no certificate")
    for _, runs in table[table["reading"] != "folded"].groupby(["dataset", "depth"], sort=False):
        yield judge(question, _logged(runs))


def _rises(name: str, method: str, family: int = 0) -> Question:
    return Question(
        "A", f"{name} rises with width", "Figure A.1, without numbers",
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
    for _, runs in table.groupby(["dataset", "depth"], sort=False):
        yield judge(question, _test_rows(runs, "co-stability"))


def _test_rows(runs: pd.DataFrame, bound: str) -> pd.DataFrame:
    """With the one row of each run that has no result. One that diverged did not fit."""
    chosen = (runs["split"] == "test") & (runs["bound"] == bound)
    return runs[chosen | (runs["status"] != "done")]


def _correlation(rows: pd.DataFrame, level: float) -> Interval:
    """Correlations crowd against ±1, so the interval is taken on their inverse tanh."""
    found = [seed["y"].corr(seed["test_accuracy"]) for _, seed in rows.groupby("seed")]
    z = np.arctanh(np.clip(found, -1 + 1e-9, 1 - 1e-9))
    ours, low, high = np.tanh(seed_interval(pd.Series(z), level))
    return ours, low, high


def _saturation(rows: pd.DataFrame, level: float) -> Interval:
    curves = rows.pivot_table("y", "seed", "x")
    growth = curves.diff(axis=1).iloc[:, 1:] / np.diff(curves.columns)
    first, last = growth.iloc[:, 0], growth.iloc[:, -1]
    return seed_interval(first - last, level) if first.mean() > 0 else UNDEFINED


def _variance_ratio(rows: pd.DataFrame, level: float) -> Interval:
    pooled = []
    for plain in (True, False):
        cells = rows[(rows["sharpness"] == "none") == plain].groupby("width")["mean"]
        freedom = (cells.count() - 1).sum()
        squares = (cells.var() * (cells.count() - 1)).sum()
        pooled.append((squares / freedom if squares else math.nan, freedom))
    (without, plain_freedom), (with_sam, sam_freedom) = pooled
    quantiles = stats.f.ppf([(1 + level) / 2, (1 - level) / 2], plain_freedom, sam_freedom)
    ours, low, high = np.log(without / with_sam / np.array([1, *quantiles]))
    return ours, low, high
