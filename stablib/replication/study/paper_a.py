"""The empirical claims of paper A, each with what its runs must meet."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import stats

from stablib.experiments.intervals import GROWTH, UNDEFINED, Claim, Interval, seed_interval, slope
from stablib.measurements.distances import crossed_interval, unpacked
from stablib.replication.study.verdicts import NOT_CLAIMED, Question, Requirement, judge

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
    "co-stability": ("Co-stability by ECLipsE", "with BatchNorm folded: a certificate"),
}


def stability_claims(table: pd.DataFrame) -> Iterator[Claim]:
    """Judge the table `stability`: S(f) against width and accuracy, and its checks."""
    for runs in _families(table):
        attacked = _logged(_test_rows(runs, "attack"))
        rises = replace(_rises(*MEASURES["attack"]), family=_primary_count(runs))
        yield judge(rises, attacked)
        if runs["depth"].iloc[0] == PRIMARY_DEPTH:
            yield judge(_FOLLOWS_ACCURACY, attacked)
            widths = PAPER_WIDTHS.get(runs["dataset"].iloc[0], 5)
            yield judge(replace(_SATURATES, varies=("width", widths)), attacked)
        yield judge(_check(*MEASURES["co-stability"]), _logged(_test_rows(runs, "co-stability")))
        if (runs["bound"] == "local").any():
            method = "by the local certificate. A rising lower bound does not prove a rising S(f)"
            yield judge(_check("Certified S(f)", method), _logged(_test_rows(runs, "local")))


def co_stability_claims(table: pd.DataFrame) -> Iterator[Claim]:
    """The Lipschitz constant is only bracketed, so a verdict needs both ends to agree."""
    method = "with L by ECLipsE; the interval also covers that with the largest Jacobian found"
    rises = replace(_rises("Normalised co-stability", method), interval=_at_both_ends)
    by_jacobian = _check("Co-stability by the largest Jacobian", "which is an upper bound on it")
    for runs in _families(table):
        yield judge(replace(rises, family=_primary_count(runs)), _logged(runs))
        yield judge(by_jacobian, _logged(runs[runs["end"] != "ECLipsE"]))


def proof_claims(table: pd.DataFrame) -> Iterator[Claim]:
    """No attack can undo a rise from a narrow network's upper bound to a wide one's lower bound."""
    for runs in _families(table):
        narrow = runs["width"].min()
        wider = sorted(set(runs["width"]) - {narrow})
        for width in wider:
            question = Question(
                paper="A",
                claim=f"S(f) is proven larger at width {width} than at {narrow}",
                paper_value=NOT_CLAIMED,
                effect="the wide network's certified mean less the narrow one's attacked mean, "
                "with an interval over seeds and points. A negative value proves nothing",
                of_seed=None,
                requires=REGIME,
                varies=("width", 2),
                family=len(wider),  # any one of them would be the proof
                interval=_lower_less_upper,
                is_check=True,
            )
            yield judge(question, runs[runs["width"].isin([narrow, width])])


def protocol_claims(table: pd.DataFrame, full: bool = False) -> Iterator[Claim]:
    name = "S(f) on the full version's radii" if full else "S(f) on the short version's radii"
    question = _check(name, f"with failed attacks at the largest radius, {2 if full else 0.1}")
    for runs in _families(table[table["split"] != "train"]):
        yield judge(replace(question, requires=(*REGIME, RESOLVES)), _logged(runs, "capped"))


def effort_claims(table: pd.DataFrame) -> Iterator[Claim]:
    question = _check("S(f) at high effort", "by a more thorough search of fewer points")
    for runs in _families(table):
        yield judge(question, _logged(runs, "high"))


def step_claims(table: pd.DataFrame) -> Iterator[Claim]:
    """On a network of steps the default search ends far from the nearest boundary."""
    question = _rises("S(f)", "by the search at high effort on every point")
    for runs in _families(table):
        yield judge(replace(question, paper_value=FULL_VERSION), _logged(runs, "high"))


def batch_norm_claims(table: pd.DataFrame) -> Iterator[Claim]:
    question = _check("Co-stability without BatchNorm in L", "which is no certificate")
    for runs in _families(table[table["reading"] != "folded"]):
        yield judge(question, _logged(runs))


def control_claims(table: pd.DataFrame, when: str = "") -> Iterator[Claim]:
    """Judge the two rises in a further experiment. The paper claims only S(f), for CNNs."""
    for runs in _families(table):
        is_cnn = "network" in runs and runs["network"].iloc[0] == "CNN"
        for bound, (name, method) in MEASURES.items():
            question = _check(name + when, method)
            if when:  # a control that stops early is meant not to fit
                question = replace(question, requires=REGIME[:1])
            if is_cnn and bound == "attack":
                question = replace(question, paper_value=FULL_VERSION, is_check=False)
            if bound == "attack" or (runs["bound"] == bound).any():
                yield judge(question, _logged(_test_rows(runs, bound)))


def norm_claims(table: pd.DataFrame) -> Iterator[Claim]:
    for runs in _families(table):
        if runs["depth"].iloc[0] == PRIMARY_DEPTH:
            yield judge(_NORMS_SAY_LITTLE, runs.assign(y=log10_w(runs)))
            yield judge(_SPECTRAL_SAYS_LITTLE, runs.assign(y=runs["log10_spectral"]))


def log10_w(rows: pd.DataFrame) -> pd.Series:
    """Paper B's Frobenius product over its margin γ. Undefined unless γ is positive."""
    return rows["log10_frobenius"] - np.log10(rows["gamma"].where(rows["gamma"] > 0))


def is_proven(runs: pd.DataFrame) -> bool:
    """Say whether all the widest networks' lower bounds clear all the narrowest ones' upper bounds.

    Few points are certified, so the attack is taken on those same points.
    """
    local = runs[(runs["split"] == "test") & (runs["bound"] == "local")]
    ends = local.assign(upper=local["mean"] * local["looseness"]).groupby("width")
    return bool(ends["mean"].min().iloc[-1] > ends["upper"].max().iloc[0])


def _families(table: pd.DataFrame) -> list[pd.DataFrame]:
    """Return the runs that differ only in width and seed, or in what a table sets side by side."""
    keys = [name for name in ("dataset", "depth", "network") if name in table]
    return [runs for _, runs in table.groupby(keys, sort=False)]


def _primary_count(runs: pd.DataFrame) -> int:
    dataset, depth = runs[["dataset", "depth"]].iloc[0]
    return PRIMARY_COUNT if depth == PRIMARY_DEPTH and dataset in PRIMARY_DATA else 0


def _rises(name: str, method: str) -> Question:
    return Question(
        paper="A",
        claim=f"{name} rises with width",
        paper_value=FIGURE,
        effect=f"growth for each doubling of the width, {method}",
        unit=GROWTH,
        of_seed=_growth,
        requires=REGIME,
        varies=("width", 2),
    )


def _check(name: str, method: str) -> Question:
    return replace(_rises(name, method), paper_value=NOT_CLAIMED, is_check=True)


def _growth(seed: pd.DataFrame) -> float:
    return slope(seed["x"], seed["y"])


def _at_both_ends(rows: pd.DataFrame, level: float) -> Interval:
    eclipse, jacobian = (
        seed_interval(rows[rows["end"] == end].groupby("seed").apply(_growth), level)
        for end in ("ECLipsE", "Jacobian")
    )
    return eclipse[0], np.minimum(eclipse[1], jacobian[1]), np.maximum(eclipse[2], jacobian[2])


def _lower_less_upper(rows: pd.DataFrame, level: float) -> Interval:
    rows = rows.sort_values("seed")
    lower, upper = (
        np.array([unpacked(text) for text in rows.loc[rows["side"] == side, side]])
        for side in ("lower", "upper")
    )
    return crossed_interval(lower - upper, level)


def _logged(rows: pd.DataFrame, column: str = "mean") -> pd.DataFrame:
    return rows.assign(y=100 * np.log(rows[column]), x=np.log2(rows["width"]))


def sam_claims(table: pd.DataFrame) -> Iterator[Claim]:
    question = Question(
        paper="A",
        claim="SAM lowers the variance of normalised co-stability",
        paper_value="§A.5, without numbers",
        effect="ln of the variance over seeds without SAM, over that with it, with L by ECLipsE",
        of_seed=None,
        requires=REGIME,
        varies=("sharpness", 2),
        interval=_variance_ratio,
    )
    for runs in _families(table):
        yield judge(question, _test_rows(runs, "co-stability"))


def _test_rows(runs: pd.DataFrame, bound: str) -> pd.DataFrame:
    """Pick one bound's, and the one row of each run that has no result, as if it diverged."""
    chosen = (runs["split"] == "test") & (runs["bound"] == bound)
    return runs[chosen | (runs["status"] != "done")]


def correlation(rows: pd.DataFrame, level: float = 0.95) -> Interval:
    """Correlate `y` with test accuracy. Correlations crowd against ±1, so they average in z."""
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


_FOLLOWS_ACCURACY = Question(
    paper="A",
    claim="S(f) rises with test accuracy",
    paper_value="“correlate strongly” (Experiments, and Figure 1)",
    effect="correlation across widths, averaged in Fisher's z",
    of_seed=None,
    requires=REGIME,
    varies=("width", 3),
    interval=correlation,
)
_SATURATES = replace(
    _FOLLOWS_ACCURACY,
    claim="S(f) saturates",
    paper_value="§A.5 and Figure A.1, without numbers",
    effect="fall in the growth (%) from one doubling to the next, by a parabola through all "
    "widths; undefined without growth",
    interval=_saturation,
)
_NORMS_SAY_LITTLE = replace(
    _FOLLOWS_ACCURACY,
    claim="Larger weight norms do not mean a lower test accuracy",
    paper_value="The full version's abstract: norms say little",
    effect="correlation of log W with test accuracy across widths; paper B's bound suggests a "
    "negative one",
)
_SPECTRAL_SAYS_LITTLE = replace(
    _FOLLOWS_ACCURACY,
    claim="A larger spectral product does not mean a lower test accuracy",
    paper_value=NOT_CLAIMED,
    effect="correlation of its logarithm with test accuracy across widths",
    is_check=True,
)
