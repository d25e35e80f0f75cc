"""What `compare` returns: the runs, and each variant against the first."""

import functools
import html
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from stablib.experiments.fingerprint import fingerprint
from stablib.experiments.intervals import UNDEFINED, Interval, seed_interval, verdict_of
from stablib.experiments.jobs import Job

__all__ = ["Comparison"]

VERDICT_COLUMNS = [
    *("variant", "baseline", "width", "verdict", "evidence", "difference", "low", "high"),
    *("accuracy_difference", "fair", "note"),
]
_SUMMARISED = ["test_accuracy", "lower", "upper", "robust_error", "certified_error"]
UNFINISHED = "the search was cut short, so allow more seconds"
SHARED = (
    "training changed a value that later runs read; keep it on the model, or on a module that is "
    "itself the loss or objective"
)
CLAIM = "The claim is that the variant has a larger class stability than the baseline."


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """docs/compare.md explains the columns and the rules."""

    runs: pd.DataFrame
    tolerance: float
    scale: str  # the data, sizes and seeds
    notes: tuple[str, ...] = ()  # how the data was read
    jobs: tuple[Job, ...] = field(default=())
    # For each variant, a trained run and the `model_code` that it had then.
    built: Mapping[str, tuple[Job, str]] = field(default_factory=dict)

    @functools.cached_property
    def verdicts(self) -> pd.DataFrame:
        """A row for each later variant and width. Together they have a 5% chance of error."""
        pairs = self._pairs()
        rows = [_judged(*pair, 1 - 0.05 / len(pairs), self.tolerance) for pair in pairs]
        return pd.DataFrame(rows, columns=VERDICT_COLUMNS)

    @functools.cached_property
    def means(self) -> pd.DataFrame:
        """Each variant's accuracy and brackets, as means over the seeds."""
        columns = [name for name in _SUMMARISED if name in self.runs]
        cells = self.runs.groupby(["variant", "width"], sort=False)[columns]
        return cells.agg(lambda values: values.mean(skipna=False)).reset_index()

    @functools.cached_property
    def differences(self) -> pd.DataFrame:
        """Of every measure from the baseline's, with uncorrected 95% intervals."""
        measures = self.runs.select_dtypes("number").columns.drop(["width", "seed"])
        rows = [
            (
                mine["variant"].iloc[0],
                mine["width"].iloc[0],
                name,
                *_interval(mine[name] - base[name]),
            )
            for base, mine in self._pairs()
            for name in measures
        ]
        return pd.DataFrame(
            rows, columns=["variant", "width", "measure", "difference", "low", "high"]
        )

    def model(self, variant: str, width: float | None = None, seed: int | None = None) -> nn.Module:
        """Return a trained model, on the CPU. The first width and seed, unless they are given."""
        if variant in self.built and model_code(self.built[variant][0]) != self.built[variant][1]:
            raise ValueError(
                f"the code of {variant!r}, or a value that it reads, has changed since these "
                "weights were trained. Undo the change, or call compare again."
            )
        for job, row in zip(self.jobs, self.runs.itertuples(), strict=True):
            if row.variant == variant and width in (None, row.width) and seed in (None, row.seed):
                return job.entry.model(job.run)
        raise ValueError(
            f"no run has variant {variant!r}, width {width} and seed {seed}; see .runs"
        )

    def plot(self) -> Any:
        """Return the brackets, and stability against accuracy, as a Matplotlib figure."""
        from stablib.tools.comparison.figure import drawn

        return drawn(self.runs, self.scale)

    def _pairs(self) -> list[tuple[pd.DataFrame, pd.DataFrame]]:
        cells = dict(list(self.runs.set_index("seed").groupby(["variant", "width"], sort=False)))
        first = self.runs["variant"].iloc[0]
        return [(cells[first, w], rows) for (name, w), rows in cells.items() if name != first]

    def _shown(self) -> tuple[list[pd.DataFrame], list[str]]:
        failed = self.runs[self.runs["problem"] != ""].drop_duplicates(["variant", "problem"])
        lines = [self.scale, *self.notes]
        lines += [f"{row.variant}: {row.problem}" for row in failed.itertuples()]
        if len(self.verdicts):
            return [self.verdicts, self.means], [CLAIM, *lines]
        return [self.runs], lines

    def __repr__(self) -> str:
        tables, lines = self._shown()
        texts = [table.to_string(index=False, float_format="{:#.3g}".format) for table in tables]
        return "\n\n".join([*texts, "\n".join(lines)])

    def _repr_html_(self) -> str:
        tables, lines = self._shown()
        with pd.option_context("display.max_colwidth", None):
            parts = [
                t.to_html(index=False, float_format="{:#.3g}".format, border=0) for t in tables
            ]
        return "".join([*parts, *(f"<p>{html.escape(line)}</p>" for line in lines)])


def model_code(job: Job) -> str:
    """Fingerprint what builds the model. Building it first resets whatever its hooks note down."""
    model = job.run.build(tuple(job.data.train.x.shape[1:]), job.data.classes)
    return fingerprint(job.run.recipe.model, [model])


def _interval(effects: pd.Series, level: float = 0.95) -> Interval:
    """Of all the seeds or of none, since the others alone would be chosen by their outcome."""
    return seed_interval(effects, level) if np.isfinite(effects).all() else UNDEFINED


def _judged(base: pd.DataFrame, mine: pd.DataFrame, level: float, tolerance: float) -> list[Any]:
    difference, low, high = _interval(mine["upper"] - base["upper"], level)
    accuracy = (mine["test_accuracy"] - base["test_accuracy"]).mean(skipna=False)
    is_fair = bool(abs(accuracy) <= tolerance + 1e-12)
    notes = list(dict.fromkeys(filter(None, map(_shortfall, (base, mine)))))
    verdict, evidence = "not tested" if notes else verdict_of(low, high), ""
    if verdict in ("supported", "contradicted"):
        larger, smaller = (mine, base) if verdict == "supported" else (base, mine)
        parted = seed_interval(larger["lower"] - smaller["upper"], level)[1] > 0
        evidence = "proven" if parted else "witnessed"
        if not is_fair and difference * accuracy < 0:
            verdict = "trade-off"
    if verdict != "not tested":
        if not is_fair:
            notes.append(
                f"stability {difference:+#.3g}, test accuracy {100 * accuracy:+.1f} points"
            )
        notes += _on_the_robust_error(base, mine, difference, level)
    if len(mine) < 2:
        notes.append("one seed gives no interval")
    remarked = pd.concat([base, mine]).query("remarks != ''").drop_duplicates("variant")
    notes += [f"{row.variant}: {row.remarks}" for row in remarked.itertuples()]
    names = mine["variant"].iloc[0], base["variant"].iloc[0], mine["width"].iloc[0]
    return [*names, verdict, evidence, difference, low, high, accuracy, is_fair, "; ".join(notes)]


def _on_the_robust_error(
    base: pd.DataFrame, mine: pd.DataFrame, gain: float, level: float
) -> list[str]:
    """Stability ignores the labels and counts far samples in full, so the two can disagree."""
    if "robust_error" not in mine:
        return []
    change, low, high = seed_interval(100 * (mine["robust_error"] - base["robust_error"]), level)
    text = f"robust error {change:+.1f} points" + (
        f" [{low:+.1f}, {high:+.1f}]" if low < high else ""
    )
    return [f"{text}, which ranks them the other way" if change * gain > 0 else text]


def _shortfall(rows: pd.DataFrame) -> str:
    """One seed is enough, since keeping only the others would select on the outcome."""
    met = pd.Series(True, rows.index)  # for a table of runs that lacks a column
    if not rows.get("unseen", met).all():
        return "most test samples are also training samples"
    lowest = rows["train_accuracy"].min()
    for lacking, what in (
        (rows["status"] == "diverged", "diverged"),
        (rows["upper"].isna(), "failed"),
        (~rows["fitted"], f"did not fit (training accuracy from {lowest:.1%}; `fit` sets the bar)"),
        (~rows.get("beats_constant", met), "do no better than a model that predicts one class"),
        (rows["remarks"].str.contains(UNFINISHED), "had too little time for the search"),
        (rows["remarks"].str.contains(SHARED), "share state"),
        (np.isinf(rows["upper"]), "have samples without a boundary point"),
    ):
        if lacking.any():
            return f"{lacking.sum()} of {len(rows)} runs of {rows['variant'].iloc[0]} {what}"
    return ""
