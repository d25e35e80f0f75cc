"""The empirical claims of paper B, each with what its runs must meet."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from stablib.study.verdicts import Claim, Question, Requirement, judge, seed_interval, slope

LEAST_TAU = 4  # the paper's main runs have 4.2 to 20.6
PAPER_DECAY, PAPER_DECAY_LIMIT = 5e-4, 1e-2
COLLAPSE = 0.8  # a clean training error above this is next to chance
# The primary claims, on CIFAR-10: VGG-11's product and W are larger after adversarial training,
# and across depths W goes with the robust gap.
PRIMARY_DATA, PRIMARY_DEPTH, PRIMARY_COUNT = "CIFAR-10", 11, 3
# log10 of the ratio of Frobenius products, read off the plot in the authors' repository.
PLOTTED = {
    "CIFAR-10": {11: 1.1, 13: 1.5, 16: 1.8, 19: 1.9},
    "CIFAR-100": {11: 0.4, 13: 1.1, 16: 2.8, 19: 6.5},
}

ACTS = Requirement(f"τ ≥ {LEAST_TAU}", lambda rows: rows["tau"] >= LEAST_TAU)
ACTS_IF_ANY = Requirement(
    f"τ ≥ {LEAST_TAU} (or no decay)",
    lambda rows: (rows["tau"] >= LEAST_TAU) | (rows["weight_decay"] == 0),
)
# Where a given decay breaks training depends on how long it acts.
AS_LONG = Requirement(
    "a schedule as long as the paper's shortest",
    lambda rows: rows["tau"] >= LEAST_TAU / PAPER_DECAY * rows["weight_decay"],
)
FITS = Requirement("a fit to the training set (γ > 0)", lambda rows: rows["gamma"] > 0)
# A network that has learned nothing has no gap, and that is not what the paper means by narrow.
LEARNS = Requirement(
    f"a clean training error of at most {COLLAPSE:.0%}",
    lambda rows: rows["clean_train_error"] <= COLLAPSE,
)
FAILS = Requirement(
    f"a failure of adversarial training (over {COLLAPSE:.0%} clean training error)",
    lambda rows: (rows["training"] == "standard") | ~LEARNS.is_met(rows),
)


def with_weight_factors(table: pd.DataFrame) -> pd.DataFrame:
    """Adds γ, clean or robust as the training was, and log10 W, which is NaN unless γ > 0.

    The columns that end in `_clean` take the clean margin for both, as the authors' code does.
    """
    adversarial, clean = table["training"] == "adversarial", table["clean_margin_5"]
    gamma = table["robust_margin_5"].where(adversarial, clean)
    log_gamma, log_clean = (np.log10(margin.where(margin > 0)) for margin in (gamma, clean))
    return table.assign(
        gamma=gamma,
        log10_gamma=log_gamma,
        log10_gamma_clean=log_clean,
        log10_W_frobenius=table["log10_frobenius"] - log_gamma,
        log10_W_clean=table["log10_frobenius"] - log_clean,
        log10_W_one_inf=table["log10_one_inf"] - log_gamma,
    )


def plotted_ratio(dataset: str, depth: int) -> float:
    return PLOTTED.get(dataset.removesuffix(" subset"), {}).get(depth, math.nan)


def paired(rows: pd.DataFrame, column: str) -> pd.Series:
    """Adversarial less standard, between runs that are otherwise alike."""
    cell = ["dataset", "depth", "n", "weight_decay", "seed"]
    wide = rows.pivot(index=cell, columns="training", values=column)
    wide = wide.reindex(columns=["adversarial", "standard"])
    return wide["adversarial"] - wide["standard"]


def ratios(table: pd.DataFrame) -> pd.DataFrame:
    """A row for each finished pair of runs: adversarial less standard, in logarithms."""
    cell = ["dataset", "depth", "n", "width", "lr", "tau", "epochs", "seed"]
    columns = ["log10_frobenius", "log10_gamma", "log10_W_frobenius", "log10_W_clean"]
    runs = with_weight_factors(table).set_index(cell)
    adversarial = runs["training"] == "adversarial"
    robust, plain = runs.loc[adversarial, columns].align(runs.loc[~adversarial, columns], "inner")
    return (robust - plain).astype(float).reset_index()


def map_cells(pairs: pd.DataFrame) -> pd.DataFrame:
    """The map's pairs without the short recipe, whose size has no other recipe."""
    pairs = pairs.assign(τ=[float(f"{tau:.2g}") for tau in pairs["tau"]])  # the decay was rounded
    return pairs[pairs.groupby("n")["tau"].transform("nunique") > 1]


def map_effects(pairs: pd.DataFrame) -> pd.DataFrame:
    """Each factor's highest level less its lowest, in log10 of the ratio of norm products.

    A map with holes has none, since its factors would be confounded.
    """
    cells, rows = map_cells(pairs), []
    if len(cells) == cells[["τ", "lr", "n", "seed"]].nunique().prod():
        for column, name in (("τ", "τ"), ("lr", "the rate"), ("n", "n")):
            if cells[column].nunique() > 1:
                levels = cells.pivot_table("log10_frobenius", "seed", column)
                change = seed_interval(levels.iloc[:, -1] - levels.iloc[:, 0])
                rows.append((name, levels.columns[0], levels.columns[-1], *change))
    return pd.DataFrame(rows, columns=["factor", "least", "most", "change", "low", "high"])


def at_every_depth(runs: pd.DataFrame) -> pd.DataFrame:
    """The adversarial runs at the n with most depths. The bound puts the effect of n into C."""
    robust = runs[runs["training"] == "adversarial"]
    depths = robust.groupby("n")["depth"].nunique()
    return robust[robust["n"] == depths[::-1].idxmax()] if len(depths) else robust


def complexity_claims(table: pd.DataFrame) -> Iterator[Claim]:
    for dataset, runs in with_weight_factors(table).groupby("dataset", sort=False):
        family = PRIMARY_COUNT if dataset == PRIMARY_DATA else 0
        for depth, rows in runs.groupby("depth"):
            largest = rows[rows["n"] == rows["n"].max()]
            yield from _pair(largest, family if depth == PRIMARY_DEPTH else 0)
            yield from _sizes(rows)
        if len(rows := at_every_depth(runs)) and (family or rows["depth"].nunique() > 1):
            yield judge(_w_and_the_gap("depths", ("depth", 2), family), rows)


def _pair(rows: pd.DataFrame, family: int) -> Iterator[Claim]:
    plotted = plotted_ratio(*rows[["dataset", "depth"]].iloc[0])
    sign, table_2 = "the sign only", "(Table 2: VGG-19, CIFAR-10)"
    for text, value, effect, column, factor, primary in (
        ("Adversarial training gives a larger norm product",
         f"{plotted} (the authors' plot)" if plotted > 0 else "none for this data set",
         "log₁₀ of the ratio of Frobenius products", "log10_frobenius", 1, family),
        ("W_adv > W_std", f"{sign}; the plot probably omits γ",
         "log₁₀ W_adv/W_std, Frobenius norm, γ_adv under attack", "log10_W_frobenius", 1, family),
        ("W_adv > W_std, with clean margins", f"{sign}; the authors' code saves these margins",
         "log₁₀ W_adv/W_std, Frobenius norm, both γ clean", "log10_W_clean", 1, 0),
        ("W_adv > W_std, (1,∞) norm", f"{sign} (Figure 5)",
         "log₁₀ W_adv/W_std, γ_adv under attack", "log10_W_one_inf", 1, 0),
        ("Adversarial margins are smaller", f"{sign} (Figure 6)",
         "log₁₀ γ_std/γ_adv, γ_adv under attack", "log10_gamma", -1, 0),
        ("Adversarial margins are smaller, on clean images", f"{sign} (Figure 6)",
         "log₁₀ γ_std/γ_adv, both clean", "log10_gamma_clean", -1, 0),
        ("Adversarial training widens the clean gap", f"15.89 {table_2}",
         "E(f_adv) − E(f_std), in points", "clean_gap", 100, 0),
    ):  # fmt: skip
        of_seed, both = _difference(column, factor), ("training", 2)
        yield judge(Question("B", text, value, effect, of_seed, (ACTS, FITS), both, primary), rows)
    if len(robust := rows[rows["training"] == "adversarial"]):
        yield judge(Question(
            "B", "The robust gap of f_adv exceeds its clean gap", f"32.56 {table_2}",
            "Ẽ(f_adv) − E(f_adv), in points. Nearly automatic: once training fits, each gap is "
            "about a test error, and an attack can only raise that",
            lambda seed: 100 * (seed["robust_gap"] - seed["clean_gap"]).mean(), (ACTS, FITS),
        ), robust)  # fmt: skip


def _sizes(rows: pd.DataFrame) -> Iterator[Claim]:
    for training, model, kind, value in (
        ("standard", "f_std", "clean", "13 to 16"),
        ("adversarial", "f_adv", "robust", "3 to 4"),
    ):
        part = rows[rows["training"] == training]
        if part["n"].nunique() > 1:
            yield judge(Question(
                "B", f"{kind.title()} test accuracy of {model} rises with n",
                f"{value} (Table 3: VGG-16 and 19, CIFAR-100)", "points per doubling of n",
                _trend("log2_n", f"{kind}_test_error", -100), (ACTS, FITS), ("n", 2),
            ), part.assign(log2_n=np.log2(part["n"])))  # fmt: skip


def _w_and_the_gap(across: str, varies: tuple[str, int], family: int = 0) -> Question:
    return Question(
        "B", f"Across {across}, W goes with the robust gap", "“positively correlated”",
        "points of robust gap per tenfold W, among adversarial networks at equal n",
        _trend("log10_W_frobenius", "robust_gap", 100), (ACTS_IF_ANY, FITS), varies, family,
    )  # fmt: skip


def decay_claims(table: pd.DataFrame) -> Iterator[Claim]:
    within = with_weight_factors(table[table["weight_decay"] <= PAPER_DECAY_LIMIT])
    for _, runs in within.groupby(["dataset", "depth"], sort=False):
        runs = runs[runs["n"] == runs["n"].max()]
        robust = runs[runs["training"] == "adversarial"]
        if len(robust):
            yield from _decay_trends(robust)
            yield from _decay_thresholds(runs)


def _decay_trends(robust: pd.DataFrame) -> Iterator[Claim]:
    for text, value, effect, column, factor in (
        ("lowers the norm product", "Figure 9", "fall in log₁₀ ∏‖W‖", "log10_frobenius", -0.01),
        ("narrows the robust gap", "Figures 8 and 9", "fall in points", "robust_gap", -1),
        ("raises the training error", "Figure 9", "rise in points", "robust_train_error", 1),
    ):
        requires = (ACTS_IF_ANY,) if "training error" in text else (ACTS_IF_ANY, LEARNS)
        yield judge(Question(
            "B", f"Weight decay {text}", f"the sign only ({value})", f"{effect} per 0.01 of decay",
            _trend("weight_decay", column, factor), requires, ("weight_decay", 2),
        ), robust)  # fmt: skip
    yield judge(_w_and_the_gap("decays", ("weight_decay", 2)), robust)
    ranges = np.where(robust["weight_decay"].between(3e-3, 7e-3), "within", "outside")
    yield judge(Question(
        "B", "The robust gap is narrowest at decays from 0.003 to 0.007", "§C.4",
        "the least gap outside that range less the least within it, in points",
        _narrowest, (ACTS_IF_ANY, LEARNS), ("decay range", 2),
    ), robust.assign(**{"decay range": ranges}))  # fmt: skip


def _decay_thresholds(runs: pd.DataFrame) -> Iterator[Claim]:
    robust = runs[runs["training"] == "adversarial"]
    if len(rows := robust[robust["weight_decay"] >= 6e-3]):
        yield judge(Question(
            "B", "From decay 0.006 the robust margin is negative", "the sign only (§C.4)",
            "−γ_adv, where it is least", lambda seed: -seed["gamma"].max(), (ACTS, AS_LONG),
        ), rows)  # fmt: skip
    if len(rows := robust[robust["weight_decay"] >= 9e-3]):
        yield judge(Question(
            "B", "From decay 0.009 adversarial training collapses", "10 (§C.4)",
            f"clean training error less {COLLAPSE:.0%}, in points, where it is least",
            lambda seed: 100 * (seed["clean_train_error"].fillna(1).min() - COLLAPSE),
            (ACTS, AS_LONG),
        ), rows)  # fmt: skip
    if len(rows := runs[np.isclose(runs["weight_decay"], PAPER_DECAY_LIMIT)]):
        yield judge(Question(
            "B", "Failed at decay 0.01, adversarial training still has the larger norms",
            "the sign only (§6.1)", "log₁₀ of the ratio of Frobenius products",
            _difference("log10_frobenius", 1), (ACTS, FAILS), ("training", 2),
        ), rows)  # fmt: skip


def _narrowest(seed: pd.DataFrame) -> float:
    within, gap = seed["decay range"] == "within", 100 * seed["robust_gap"]
    return gap[~within].min() - gap[within].min()


def _difference(column: str, factor: float) -> Callable[[pd.DataFrame], float]:
    return lambda seed: factor * paired(seed, column).mean()


def _trend(x: str, y: str, factor: float) -> Callable[[pd.DataFrame], float]:
    return lambda seed: factor * slope(seed[x], seed[y])
