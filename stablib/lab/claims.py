"""Claims as a notebook records them. They travel in its outputs, so none outlives its run."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from stablib.experiments.intervals import Interval
from stablib.lab.tables import describe_scale, network_of

UNITS = {"": "", "growth": "100 ln of the factor for a doubling", "ratio": "log10 of the ratio"}
# Of claims.csv. docs/report.md explains them.
COLUMNS = ["paper", "claim", "dataset", "paper_value", "effect", "ours", "low", "high", "scale"]
COLUMNS += ["architecture", "role", "level", "requires", "reason", "verdict", "table", "unit"]
COLUMNS += ["stated", "link"]
# Runs that agree in these, where a table has them, differ only in their seed and kind of training.
_SETTING = ["dataset", "depth", "width", "n", "weight_decay", "lr", "sharpness"]
Runs: TypeAlias = pd.DataFrame | dict[str, str] | None


def stated(interval: Interval, unit: str) -> str:
    """Word an effect and its interval, with any logarithm undone."""
    values, form, words = np.array(interval), "#.3g", ""
    if unit == "growth":
        values, form, words = 100 * np.expm1(values / 100), "+.0f", "% a doubling"
    elif unit == "ratio":
        values, words = 10**values, " times"
    ours, low, high = (format(value, form).rstrip(".") for value in values)
    text = f"{ours}{words} [{low}, {high}]" if values[1] <= values[2] else ours + words
    return "undefined" if math.isnan(values[0]) else text.replace("-", "−")


def obstacle(effects: pd.Series | Interval, runs: Runs, requires: str) -> str:
    """Say why these runs can give no verdict; empty if they can."""
    # A mean over just the seeds that have an effect would select on the outcome.
    values = effects if isinstance(effects, pd.Series) else effects[:1]
    if len(values) == 0 or not np.isfinite(np.array(values, dtype=float)).all():
        return f"too few runs have {requires}" if requires else "its effect is undefined"
    if isinstance(runs, pd.DataFrame) and runs.groupby("seed")["run"].nunique().nunique() > 1:
        return "some of its runs are missing"
    return ""


def described(runs: Runs) -> dict[str, Any]:
    """Return the columns of a claim that its runs decide."""
    blank = dict.fromkeys(("dataset", "scale", "architecture", "table"), "")
    if not isinstance(runs, pd.DataFrame):
        return blank | (runs or {})
    if runs.empty:
        return runs.attrs.get("among", blank)
    depths = "/".join(str(depth) for depth in sorted(runs["depth"].unique()))
    kind = "VGG-" if "training" in runs else f"{network_of(runs)} of depth "
    about = {"dataset": ", ".join(runs["dataset"].unique()), "scale": describe_scale(runs)}
    return about | {"architecture": kind + depths, "table": runs.attrs.get("table", "")}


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
    table = table.reindex(columns=COLUMNS)
    texts = table.columns.drop(["ours", "low", "high", "level"])
    return table.astype(dict.fromkeys(texts, object)).fillna(dict.fromkeys(texts, ""))
