"""The empirical claims of paper B, each with what its runs must meet."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from stablib.experiments.intervals import LOG_RATIO, Claim, seed_interval, slope
from stablib.replication.study.regime_b import (
    ACTS,
    ACTS_IF_ANY,
    AS_LONG,
    BEATS_A_CONSTANT,
    COLLAPSE,
    FAILS,
    FOR_A_GAP,
    FOR_A_MARGIN,
    FOR_A_PRODUCT,
    GENERALISES,
    LEARNS,
    PAPER_DECAY,
    PAPER_DECAY_LIMIT,
)
from stablib.replication.study.verdicts import NOT_CLAIMED, Question, Requirement, judge

# The primary claims, on CIFAR-10: VGG-11's product and W are larger after adversarial training,
# and across decays the product goes with the robust gap.
PRIMARY_DATA, PRIMARY_DEPTH, PRIMARY_COUNT = "CIFAR-10", 11, 3
TRAININGS = ("standard", "adversarial")
# log10 of the ratio of Frobenius products, read off the plot in the authors' repository.
PLOTTED = {
    "CIFAR-10": {11: 1.1, 13: 1.5, 16: 1.8, 19: 1.9},
    "CIFAR-100": {11: 0.4, 13: 1.1, 16: 2.8, 19: 6.5},
}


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
    """Return log₁₀ of the authors' ratio of norm products, or NaN if they plot none."""
    return PLOTTED.get(dataset.removesuffix(" subset"), {}).get(depth, math.nan)


def paired(rows: pd.DataFrame, column: str) -> pd.Series:
    """Adversarial less standard, between runs that are otherwise alike."""
    cell = ["dataset", "depth", "n", "weight_decay", "seed"]
    wide = rows.pivot(index=cell, columns="training", values=column)
    wide = wide.reindex(columns=["adversarial", "standard"])
    return wide["adversarial"] - wide["standard"]


def ratios(table: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each finished pair of runs: adversarial less standard, in logarithms."""
    cell = ["dataset", "depth", "n", "width", "lr", "tau", "epochs", "seed"]
    columns = ["log10_frobenius", "log10_gamma", "log10_W_frobenius", "log10_W_clean"]
    runs = with_weight_factors(table).set_index(cell)
    adversarial = runs["training"] == "adversarial"
    robust, plain = runs.loc[adversarial, columns].align(runs.loc[~adversarial, columns], "inner")
    return (robust - plain).astype(float).reset_index()


def map_cells(pairs: pd.DataFrame) -> pd.DataFrame:
    """Return the map's pairs without the short recipe, whose size has no other recipe."""
    pairs = pairs.assign(τ=[float(f"{tau:.2g}") for tau in pairs["tau"]])  # the decay was rounded
    return pairs[pairs.groupby("n")["tau"].transform("nunique") > 1]


def map_effects(pairs: pd.DataFrame) -> pd.DataFrame:
    """Return each factor's highest level less its lowest, in log10 of the ratio of norm products.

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
    """Return the adversarial runs at the n with most depths.

    The bound puts the effect of n into C.
    """
    robust = runs[runs["training"] == "adversarial"]
    depths = robust.groupby("n")["depth"].nunique()
    return robust[robust["n"] == depths[::-1].idxmax()] if len(depths) else robust


def _were_read_first(rows: pd.DataFrame) -> pd.Series:
    """Return the runs whose results we knew when we set the requirements.

    They can confirm nothing.
    """
    recipe = {"dataset": PRIMARY_DATA, "depth": PRIMARY_DEPTH, "width": 0.25, "n": 10_000}
    recipe |= {"weight_decay": PAPER_DECAY}
    return rows[list(recipe)].eq(pd.Series(recipe)).all(axis=1) & (rows["seed"] <= 2)


def main_pair(table: pd.DataFrame) -> pd.DataFrame:
    """Return the first network's runs on the most images. New seeds replace those read first."""
    rows = table.query("dataset == dataset.iloc[0] and depth == depth.iloc[0]")
    rows = rows[rows["n"] == rows["n"].max()]
    is_new = ~rows["seed"].isin(rows.loc[_were_read_first(rows), "seed"])
    return rows[is_new] if is_new.any() else rows


def complexity_claims(table: pd.DataFrame) -> Iterator[Claim]:
    """Judge the table `vgg_runs`: adversarial against standard training."""
    for dataset, runs in with_weight_factors(table).groupby("dataset", sort=False):
        for depth, rows in runs.groupby("depth"):
            largest = rows[rows["n"] == rows["n"].max()]
            is_primary = (dataset, depth) == (PRIMARY_DATA, PRIMARY_DEPTH)
            yield from _larger_weights(largest, PRIMARY_COUNT if is_primary else 0)
            if depth == runs["depth"].min():
                # The new seeds have a recipe of their own, so they replace the others once done.
                new = largest[~_were_read_first(largest)]
                yield from _pair(new if (new["status"] == "done").any() else largest)
            yield from _sizes(rows)
        if (rows := at_every_depth(runs))["depth"].nunique() > 1:
            question = Question(
                paper="B",
                claim="Across depths, W goes with the robust gap",
                paper_value=NOT_CLAIMED,
                effect="points of robust gap per tenfold W, among adversarial networks at equal n",
                of_seed=_trend("log10_W_frobenius", "robust_gap", 100),
                requires=(*FOR_A_MARGIN, BEATS_A_CONSTANT),
                varies=("depth", 2),
                is_check=True,
            )
            yield judge(question, rows)


def _larger_weights(rows: pd.DataFrame, family: int) -> Iterator[Claim]:
    plotted = plotted_ratio(*rows[["dataset", "depth"]].iloc[0])
    product = _between_trainings(
        "Adversarial training gives a larger norm product",
        f"{10**plotted:,.0f} times (Figure 2, from the authors' plot)"
        if plotted > 0
        else "the sign (Figure 2)",
        "the ratio of Frobenius products",
        _difference("log10_frobenius", 1),
        FOR_A_PRODUCT,
    )
    factor = _between_trainings(
        "W_adv > W_std",
        "the sign (§6.1, Figures 3 and 4)",
        "W_adv/W_std, Frobenius norm, γ_adv under attack",
        _difference("log10_W_frobenius", 1),
        FOR_A_MARGIN,
    )
    read = _were_read_first(rows)
    for question in (product, factor):
        primary = replace(question, family=family)
        if read.all():
            reason = "these seeds were read before the rules were set, and new ones must confirm it"
            unknown = dict.fromkeys(("ours", "low", "high"), math.nan)
            yield replace(judge(primary, rows), **unknown, reason=reason)  # type: ignore[arg-type]
        else:
            yield judge(primary, rows[~read])
        if read.any():
            yield judge(question, rows[read])


def _pair(rows: pd.DataFrame) -> Iterator[Claim]:
    one_inf = _between_trainings(
        "Adversarial training gives a larger (1,∞) norm product",
        "the sign (Figure 5)",
        "the ratio of products",
        _difference("log10_one_inf", 1),
        FOR_A_PRODUCT,
    )
    margins = _between_trainings(
        "Adversarial margins are smaller",
        "the sign (Figure 6)",
        "γ_std/γ_adv, γ_adv under attack",
        _difference("log10_gamma", -1),
        FOR_A_MARGIN,
    )
    clean_gap = _between_trainings(
        "Adversarial training widens the clean gap",
        "15.89 (Table 2: VGG-19, CIFAR-10)",
        "E(f_adv) − E(f_std), in points",
        _difference("clean_gap", 100),
        FOR_A_GAP,
    )
    with_clean_margins = _between_trainings(
        "W_adv > W_std, with clean margins",
        f"{NOT_CLAIMED}; the authors' code saves these margins",
        "W_adv/W_std, Frobenius norm, both γ clean",
        _difference("log10_W_clean", 1),
        FOR_A_PRODUCT,
    )
    clean_margins = replace(
        with_clean_margins,
        claim="Adversarial margins are smaller, on clean images",
        effect="γ_std/γ_adv, both clean",
        of_seed=_difference("log10_gamma_clean", -1),
    )
    for question in (one_inf, margins, replace(clean_gap, unit="")):
        yield judge(question, rows)
    for question in (with_clean_margins, clean_margins):
        yield judge(replace(question, is_check=True), rows)
    if len(robust := rows[rows["training"] == "adversarial"]):
        question = Question(
            paper="B",
            claim="The robust gap of f_adv exceeds its clean gap",
            paper_value="32.56 (Table 2: VGG-19, CIFAR-10)",
            effect="Ẽ(f_adv) − E(f_adv), in points. Nearly automatic: once training fits, each "
            "gap is about a test error, and an attack can only raise that",
            of_seed=lambda seed: 100 * (seed["robust_gap"] - seed["clean_gap"]).mean(),
            requires=FOR_A_GAP,
        )
        yield judge(question, robust)


def _between_trainings(
    claim: str,
    paper_value: str,
    effect: str,
    of_seed: Callable[[pd.DataFrame], float],
    requires: tuple[Requirement, ...],
) -> Question:
    return Question(
        "B", claim, paper_value, effect, of_seed, requires, ("training", 2), unit=LOG_RATIO
    )


def _sizes(rows: pd.DataFrame) -> Iterator[Claim]:
    """The paper tabulates these for CIFAR-100 alone."""
    is_tabulated = rows["dataset"].iloc[0].startswith("CIFAR-100")
    for training, model, kind, value in (
        ("standard", "f_std", "clean", "13 to 16"),
        ("adversarial", "f_adv", "robust", "3 to 4"),
    ):
        part = rows[rows["training"] == training]
        if part["n"].nunique() > 1:
            question = Question(
                paper="B",
                claim=f"{kind.title()} test accuracy of {model} rises with n",
                paper_value=f"{value} (Table 3: VGG-16 and 19)" if is_tabulated else NOT_CLAIMED,
                effect="points per doubling of n",
                of_seed=_trend("log2_n", f"{kind}_test_error", -100),
                requires=FOR_A_PRODUCT,
                varies=("n", 2),
                is_check=not is_tabulated,
            )
            yield judge(question, part.assign(log2_n=np.log2(part["n"])))


def radius_claims(table: pd.DataFrame) -> Iterator[Claim]:
    question = Question(
        paper="B",
        claim="The norm product grows with the attack's radius",
        paper_value=NOT_CLAIMED,
        effect="rise in log₁₀ ∏‖W‖ per doubling of ε",
        of_seed=_trend("log2_epsilon", "log10_frobenius", 1),
        requires=FOR_A_PRODUCT,
        varies=("epsilon", 2),
        is_check=True,
    )
    yield judge(question, table.assign(log2_epsilon=np.log2(table["epsilon"])))


def decay_claims(table: pd.DataFrame) -> Iterator[Claim]:
    """Judge the table `decay_runs`, at the decays within the paper's range."""
    within = with_weight_factors(table[table["weight_decay"] <= PAPER_DECAY_LIMIT])
    for (dataset, depth), runs in within.groupby(["dataset", "depth"], sort=False):
        runs = runs[runs["n"] == runs["n"].max()]
        robust = runs[runs["training"] == "adversarial"]
        if len(robust):
            first = within.loc[within["dataset"] == dataset, "depth"].min()
            is_primary = (dataset, depth) == (PRIMARY_DATA, first)
            yield from _decay_trends(robust, PRIMARY_COUNT if is_primary else 0)
            yield from _decay_thresholds(runs)


def _decay_trends(robust: pd.DataFrame, family: int) -> Iterator[Claim]:
    """These runs are meant not to fit. But a collapsed one has no gap only for want of learning."""
    for_a_gap = (ACTS_IF_ANY, LEARNS, GENERALISES, BEATS_A_CONSTANT)
    goes_with = Question(
        paper="B",
        claim="Across decays, the norm product goes with the robust gap",
        paper_value="“positively correlated” (§1 and Figure 8)",
        effect="points of robust gap per tenfold Frobenius product",
        of_seed=_trend("log10_frobenius", "robust_gap", 100),
        requires=for_a_gap,
        varies=("weight_decay", 2),
    )
    new = robust[~_were_read_first(robust)]
    yield judge(replace(goes_with, family=family), new if len(new) else robust)

    def trend(text: str, source: str, effect: str, column: str, factor: float) -> Question:
        return replace(
            goes_with,
            claim=f"Weight decay {text}",
            paper_value=f"the sign ({source})" if source else NOT_CLAIMED,
            effect=f"{effect} per 0.01 of decay",
            of_seed=_trend("weight_decay", column, factor),
            is_check=not source,
        )

    both, fall = "Figures 8 and 9", "fall in points"
    product = trend("lowers the norm product", both, "fall in log₁₀ ∏‖W‖", "log10_frobenius", -0.01)
    error = trend("raises the training error", "Figure 9", "points", "robust_train_error", 1)
    yield judge(replace(product, requires=(ACTS_IF_ANY, LEARNS, GENERALISES)), robust)
    yield judge(replace(error, requires=(ACTS_IF_ANY, GENERALISES)), robust)
    yield judge(trend("narrows the robust gap", both, fall, "robust_gap", -1), robust)
    # A gap also closes when training fails, and only a fall in the test error is a gain.
    yield judge(trend("lowers the robust test error", "", fall, "robust_test_error", -1), robust)
    narrowest = replace(
        goes_with,
        claim="The robust gap is narrowest at decays from 0.003 to 0.007",
        paper_value="§C.4 and Figure 9",
        effect="the least gap outside that range less the least within it, in points",
        of_seed=_narrowest,
        requires=(*for_a_gap, AS_LONG),
        varies=("decay_range", 2),
    )
    ranges = np.where(robust["weight_decay"].between(3e-3, 7e-3), "within", "outside")
    yield judge(narrowest, robust.assign(decay_range=ranges))


def _decay_thresholds(runs: pd.DataFrame) -> Iterator[Claim]:
    robust = runs[runs["training"] == "adversarial"]
    negative = Question(
        paper="B",
        claim="From decay 0.006 the robust margin is negative",
        paper_value="the sign (§C.4)",
        effect="−γ_adv, where it is least",
        of_seed=lambda seed: -seed["gamma"].max(),
        requires=(ACTS, AS_LONG),
    )
    collapses = replace(
        negative,
        claim="From decay 0.009 adversarial training collapses",
        paper_value="10 (§C.4)",
        effect=f"clean training error less {COLLAPSE:.0%}, in points, where it is least",
        of_seed=lambda seed: 100 * (seed["clean_train_error"].fillna(1).min() - COLLAPSE),
    )
    still_larger = _between_trainings(
        "Failed at decay 0.01, adversarial training still has the larger norms",
        "the sign (§6.1)",
        "the ratio of Frobenius products",
        _difference("log10_frobenius", 1),
        (ACTS, FAILS),
    )
    for question, rows in (
        (negative, robust[robust["weight_decay"] >= 6e-3]),
        (collapses, robust[robust["weight_decay"] >= 9e-3]),
        (still_larger, runs[np.isclose(runs["weight_decay"], PAPER_DECAY_LIMIT)]),
    ):
        if len(rows):
            yield judge(question, rows)


def _narrowest(seed: pd.DataFrame) -> float:
    within, gap = seed["decay_range"] == "within", 100 * seed["robust_gap"]
    return gap[~within].min() - gap[within].min()


def _difference(column: str, factor: float) -> Callable[[pd.DataFrame], float]:
    return lambda seed: factor * paired(seed, column).mean()


def _trend(x: str, y: str, factor: float) -> Callable[[pd.DataFrame], float]:
    return lambda seed: factor * slope(seed[x], seed[y])
