"""Each empirical claim of the two papers as an effect with a sign, and a verdict on it.

An effect is computed once per seed, averaged over the rest of the grid, and signed so that the
paper predicts it to be positive. The verdict follows from its 95% interval over the seeds.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

RULE = (
    "Each effect is signed so that the paper predicts it to be positive. It is computed once per "
    "seed, and a 95% Student-t interval is taken over the seeds (an F interval for a ratio of "
    "variances). An interval above 0 is supported, one below 0 is contradicted, and anything else, "
    "or fewer than two seeds, is inconclusive. No correction is made for the number of claims. "
    "All seeds share their training and test images, so the intervals leave out that sampling."
)
PAPER_DECAY_LIMIT = 1e-2
Interval = tuple[float, float, float]


@dataclass(frozen=True)
class Claim:
    paper: str
    claim: str
    dataset: str
    paper_value: str
    effect: str
    ours: float
    low: float
    high: float
    scale: str

    @property
    def verdict(self) -> str:
        return "supported" if self.low > 0 else "contradicted" if self.high < 0 else "inconclusive"


def seed_interval(effects: pd.Series) -> Interval:
    """The mean and 95% interval of effects, one per seed. Undefined ones are left out."""
    values = effects[np.isfinite(effects)]
    half = stats.t.ppf(0.975, len(values) - 1) * values.sem() if len(values) > 1 else math.nan
    return values.mean(), values.mean() - half, values.mean() + half


def claims_table(tables: Path) -> pd.DataFrame:
    """The claims that the result tables in this folder speak to."""
    sources: dict[str, Callable[[pd.DataFrame], Iterator[Claim]]] = {
        "stability": _paper_a,
        "stability_sam": _sam,
        "vgg_runs": _paper_b,
        "decay_runs": _weight_decay,
    }
    claims: list[Claim] = []
    for name, judge in sources.items():
        if (path := tables / f"{name}.csv").exists():
            table = pd.read_csv(path).query("status == 'done'")
            claims += [c for _, rows in table.groupby("dataset", sort=False) for c in judge(rows)]
    rows = [asdict(claim) | {"verdict": claim.verdict} for claim in claims]
    return pd.DataFrame(rows, columns=[*Claim.__dataclass_fields__, "verdict"])


def _claim(
    paper: str, text: str, value: str, effect: str, rows: pd.DataFrame,
    of_seed: Callable[[pd.DataFrame], float],
) -> Claim:  # fmt: skip
    with np.errstate(all="ignore"):
        effects = pd.Series([of_seed(part) for _, part in rows.groupby("seed")], dtype=float)
    name, scale = rows["dataset"].iloc[0], describe_scale(rows)
    return Claim(paper, text, name, value, effect, *seed_interval(effects), scale)


def _slope(x: pd.Series, y: pd.Series) -> float:
    return x.cov(y) / x.var() if x.nunique() > 1 else math.nan


def _by_depth(rows: pd.DataFrame, effect: Callable[[pd.DataFrame], float]) -> float:
    return pd.Series([effect(part) for _, part in rows.groupby("depth")], dtype=float).mean()


def _paper_a(table: pd.DataFrame) -> Iterator[Claim]:
    for bound, name, method in (
        ("attack", "S(f)", "by the boundary search"),
        ("co-stability", "Normalised co-stability", "with BatchNorm folded; see notebook 4"),
    ):
        rows = table[(table["split"] == "test") & (table["bound"] == bound)]
        rows = rows.assign(y=100 * np.log(rows["mean"]), x=np.log2(rows["width"]))
        yield _claim(
            "A", f"{name} rises with width", "Figure A.1",
            f"growth per doubling of width (%, in logarithms), {method}", rows,
            lambda seed: _by_depth(seed, lambda part: _slope(part["x"], part["y"])),
        )  # fmt: skip
        correlation = _claim(
            "A", f"{name} rises with test accuracy", "“correlate strongly”",
            "correlation across widths, at equal depth; interval cut at ±1", rows, _correlation,
        )  # fmt: skip
        low, high = np.clip([correlation.low, correlation.high], -1, 1)
        yield replace(correlation, low=low, high=high)
        yield _claim(
            "A", f"{name} saturates", "Figure A.1",
            "growth at the first width step less that at the last (%); undefined without growth",
            rows, _saturation,
        )  # fmt: skip


def _correlation(seed: pd.DataFrame) -> float:
    values = seed[["y", "test_accuracy"]]
    centred = values - values.groupby(seed["depth"]).transform("mean")
    return centred["y"].corr(centred["test_accuracy"]) if centred.any().all() else math.nan


def _saturation(seed: pd.DataFrame) -> float:
    curve = seed.groupby("x")["y"].mean()
    growth = np.diff(curve) / np.diff(curve.index)
    return growth[0] - growth[-1] if len(growth) > 1 and growth[0] > 0 else math.nan


def _sam(table: pd.DataFrame) -> Iterator[Claim]:
    rows = table.query("split == 'test' and bound == 'co-stability'")
    pooled = []
    for plain in (True, False):
        cells = rows[(rows["sharpness"] == "none") == plain].groupby(["depth", "width"])["mean"]
        freedom = (cells.count() - 1).sum()
        squares = (cells.var() * (cells.count() - 1)).sum()
        pooled.append((squares / freedom if squares else math.nan, freedom))
    (without, plain_freedom), (with_sam, sam_freedom) = pooled
    quantiles = stats.f.ppf([0.975, 0.025], plain_freedom, sam_freedom)
    interval = np.log(without / with_sam / np.array([1, *quantiles]))
    yield Claim(
        "A", "SAM lowers the variance of normalised co-stability", rows["dataset"].iloc[0], "§A.5",
        "ln of the variance over seeds without SAM, over that with it",
        interval[0], interval[1], interval[2], describe_scale(rows),
    )  # fmt: skip


def with_weight_factors(table: pd.DataFrame) -> pd.DataFrame:
    """Adds γ, clean or robust as the training was, and log10 W, which is NaN unless γ > 0."""
    adversarial = table["training"] == "adversarial"
    gamma = table["robust_margin_5"].where(adversarial, table["clean_margin_5"])
    log_gamma = np.log10(gamma.where(gamma > 0))
    return table.assign(
        gamma=gamma,
        log10_W_frobenius=table["log10_frobenius"] - log_gamma,
        log10_W_one_inf=table["log10_one_inf"] - log_gamma,
    )


def paired(rows: pd.DataFrame, column: str) -> pd.Series:
    """Adversarial less standard, between runs that are otherwise alike."""
    cell = ["dataset", "depth", "n", "weight_decay", "seed"]
    wide = rows.pivot(index=cell, columns="training", values=column)
    wide = wide.reindex(columns=["adversarial", "standard"])
    return wide["adversarial"] - wide["standard"]


def _paper_b(table: pd.DataFrame) -> Iterator[Claim]:
    rows = with_weight_factors(table)
    adversarial = rows.query("training == 'adversarial'")
    hundred = "100" in rows["dataset"].iloc[0]
    plotted = f"{'0.4 to 6.5' if hundred else '1.1 to 1.9'} (read off the authors' plot)"
    for text, value, effect, column, factor in (
        ("W_adv > W_std, Frobenius norm", plotted, "log10 W_adv/W_std", "log10_W_frobenius", 1),
        ("W_adv > W_std, (1,∞) norm", "Figure 5", "log10 W_adv/W_std", "log10_W_one_inf", 1),
        ("Adversarial margins are smaller", "Figure 6", "γ_std − γ_adv", "gamma", -1),
        ("Adversarial training widens the clean gap", "15.89 (Table 2, CIFAR-10)",
         "E(f_adv) − E(f_std), in points", "clean_gap", 100),
    ):  # fmt: skip
        yield _claim("B", text, value, effect, rows, _mean_difference(column, factor))
    yield _claim(
        "B", "The robust gap of f_adv exceeds its clean gap", "32.56 (Table 2, CIFAR-10)",
        "Ẽ(f_adv) − E(f_adv), in points", adversarial,
        lambda seed: 100 * (seed["robust_gap"] - seed["clean_gap"]).mean(),
    )  # fmt: skip
    for part, model, kind, value in (
        (rows.query("training == 'standard'"), "f_std", "clean", "13 to 16"),
        (adversarial, "f_adv", "robust", "3 to 4"),
    ):
        if part["n"].nunique() > 1:
            yield _claim(
                "B", f"{kind.title()} test accuracy of {model} rises with n",
                f"{value} (Table 3, CIFAR-100)", "points per doubling of n", part,
                _trend(lambda t: np.log2(t["n"]), f"{kind}_test_error", -100),
            )  # fmt: skip


def _mean_difference(column: str, factor: float) -> Callable[[pd.DataFrame], float]:
    return lambda seed: factor * paired(seed, column).mean()


def _trend(
    x: Callable[[pd.DataFrame], pd.Series], column: str, factor: float
) -> Callable[[pd.DataFrame], float]:
    return lambda seed: factor * _by_depth(seed, lambda part: _slope(x(part), part[column]))


def _weight_decay(table: pd.DataFrame) -> Iterator[Claim]:
    within = with_weight_factors(table[table["weight_decay"] <= PAPER_DECAY_LIMIT])
    rows = within.query("training == 'adversarial'")
    sweep = rows[rows["n"] == rows["n"].max()]
    for text, value, effect, column, factor in (
        ("lowers the norm product", "Figure 9", "fall in log10 ∏‖W‖", "log10_frobenius", -1),
        ("narrows the robust gap", "Figures 8 and 9", "fall in points", "robust_gap", -100),
        ("raises the training error", "Figure 9", "rise in points", "robust_train_error", 100),
    ):
        trend = _trend(lambda t: 100 * t["weight_decay"], column, factor)
        if len(sweep):
            yield _claim("B", f"Weight decay {text}", value, f"{effect} per 0.01", sweep, trend)
    strongest = within[np.isclose(within["weight_decay"], PAPER_DECAY_LIMIT)]
    if strongest["training"].nunique() == 2:
        yield _claim(
            "B", "At decay 0.01 training fails, so the robust margin is negative", "§6.1",
            "−γ_adv", strongest.query("training == 'adversarial'"),
            lambda seed: -seed["gamma"].mean(),
        )  # fmt: skip
        yield _claim(
            "B", "At decay 0.01 adversarial training still has the larger norms", "§6.1",
            "log10 of the ratio of Frobenius products", strongest,
            _mean_difference("log10_frobenius", 1),
        )  # fmt: skip


def describe_scale(table: pd.DataFrame) -> str:
    def listed(values: pd.Series, form: str = ",") -> str:
        return "/".join(format(value, form) for value in sorted(values.unique()))

    parts = [
        f"{name}, n = {listed(rows['n'])}" for name, rows in table.groupby("dataset", sort=False)
    ]
    if "training" in table:
        parts.append(f"VGG-{listed(table['depth'])} at {listed(table['width'], 'g')}× width")
    else:
        parts.append(f"MLPs of depth {listed(table['depth'])}, width {listed(table['width'], '')}")
    return "; ".join([*parts, f"seeds {listed(table['seed'])}"])
