"""Claims as a notebook records them. They travel in its outputs, so none outlives its run."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import pandas as pd

from stablib.experiments.intervals import Interval
from stablib.lab.tables import describe_scale, network_of

GROWTH, LOG_RATIO = "100 ln of the factor for a doubling", "log10 of the ratio"
UNITS = {"": "", "growth": GROWTH, "ratio": LOG_RATIO}
# Runs that agree in these, where a table has them, differ only in their seed and kind of training.
_SETTING = ["dataset", "depth", "width", "n", "weight_decay", "lr", "sharpness"]


@dataclass(frozen=True)
class Claim:
    """A row of claims.csv. docs/report.md explains the columns."""

    paper: str
    claim: str
    dataset: str
    paper_value: str
    effect: str
    ours: float
    low: float
    high: float
    scale: str
    architecture: str
    role: str
    level: float
    requires: str
    reason: str
    verdict: str
    table: str
    unit: str
    stated: str


def stated(interval: Interval, unit: str) -> str:
    """Word an effect and its interval, with any logarithm undone."""
    values, form, words = np.array(interval), "#.3g", ""
    if unit == GROWTH:
        values, form, words = 100 * np.expm1(values / 100), "+.0f", "% a doubling"
    elif unit == LOG_RATIO:
        values, words = 10**values, " times"
    ours, low, high = (format(value, form).rstrip(".") for value in values)
    text = f"{ours}{words} [{low}, {high}]" if values[1] <= values[2] else ours + words
    return "undefined" if math.isnan(values[0]) else text.replace("-", "−")


def obstacle(effects: pd.Series | Interval, runs: pd.DataFrame | None, requires: str) -> str:
    """Say why these runs can give no verdict; empty if they can."""
    # A mean over just the seeds that have an effect would select on the outcome.
    values = effects if isinstance(effects, pd.Series) else effects[:1]
    if len(values) == 0 or not np.isfinite(np.array(values, dtype=float)).all():
        return f"too few runs have {requires}" if requires else "its effect is undefined"
    if runs is not None and runs.groupby("seed")["run"].nunique().nunique() > 1:
        return "some of its runs are missing"
    return ""


def described(runs: pd.DataFrame | None) -> tuple[str, str, str]:
    """Return the data set, the scale and the architecture."""
    if runs is None or runs.empty:
        return ("", "", "") if runs is None else runs.attrs.get("among", ("", "", ""))
    depths = "/".join(str(depth) for depth in sorted(runs["depth"].unique()))
    kind = "VGG-" if "training" in runs else f"{network_of(runs)} of depth "
    return ", ".join(runs["dataset"].unique()), describe_scale(runs), kind + depths


def per_seed(rows: pd.DataFrame, effect: Callable[[pd.DataFrame], float]) -> pd.Series:
    """Compute an effect from the rows of each seed."""
    with np.errstate(all="ignore"):
        return pd.Series({seed: effect(own) for seed, own in rows.groupby("seed")}, dtype=float)


def whole_settings(rows: pd.DataFrame, is_met: pd.Series) -> pd.DataFrame:
    """Keep the settings at which every seed meets a condition.

    Keeping just the seeds that meet it would select on the outcome.
    """
    settings = [rows[name] for name in _SETTING if name in rows]
    kept = rows[is_met.astype(bool).groupby(settings, dropna=False).transform("all").astype(bool)]
    kept.attrs["among"] = described(rows)  # which names a claim whose runs all fall short
    return kept


def read_claims(folder: Path) -> pd.DataFrame:
    """Return a report's claims and checks together."""
    files = [file for name in ("claims", "checks") if (file := folder / f"{name}.csv").exists()]
    table = pd.concat(map(pd.read_csv, files), ignore_index=True)
    table = table.reindex(columns=[*(item.name for item in fields(Claim)), "link"])
    texts = table.columns.drop(["ours", "low", "high", "level"])
    return table.astype(dict.fromkeys(texts, object)).fillna(dict.fromkeys(texts, ""))
