"""What `compare` returns: the runs, and each variant against the first."""

import functools
import html
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from stablib.experiments.intervals import seed_interval, verdict_of
from stablib.experiments.jobs import Job

VERDICT_COLUMNS = [
    *("variant", "baseline", "width", "verdict", "evidence", "difference", "low", "high"),
    *("accuracy_difference", "fair", "note"),
]
UNFINISHED = "the search was cut short, so allow more seconds"
CLAIM = "The claim is that the variant has a larger class stability than the baseline."


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """docs/compare.md explains the columns and the rules."""

    runs: pd.DataFrame
    tolerance: float
    scale: str  # the data, sizes and seeds
    notes: tuple[str, ...] = ()  # how the data was read
    jobs: tuple[Job, ...] = field(default=())

    @functools.cached_property
    def verdicts(self) -> pd.DataFrame:
        """A row for each later variant and width. Together they have a 5% chance of error."""
        pairs = self._pairs()
        rows = [_judged(*pair, 1 - 0.05 / len(pairs), self.tolerance) for pair in pairs]
        return pd.DataFrame(rows, columns=VERDICT_COLUMNS)

    @functools.cached_property
    def differences(self) -> pd.DataFrame:
        """Of every measure from the baseline's, with uncorrected 95% intervals."""
        measures = self.runs.select_dtypes("number").columns.drop(["width", "seed"])
        rows = [
            (
                mine["variant"].iloc[0],
                mine["width"].iloc[0],
                name,
                *seed_interval(mine[name] - base[name]),
            )
            for base, mine in self._pairs()
            for name in measures
        ]
        return pd.DataFrame(
            rows, columns=["variant", "width", "measure", "difference", "low", "high"]
        )

    def model(self, variant: str, width: float | None = None, seed: int | None = None) -> nn.Module:
        """Return a trained model, on the CPU. The first width and seed, unless they are given."""
        for job, row in zip(self.jobs, self.runs.itertuples(), strict=True):
            if row.variant == variant and width in (None, row.width) and seed in (None, row.seed):
                return job.entry.model(job.run)
        raise ValueError(
            f"no run has variant {variant!r}, width {width} and seed {seed}; see .runs"
        )

    def plot(self) -> Any:
        """Return the brackets, the accuracy and the co-stability, as a Matplotlib figure."""
        from stablib.tools.comparison.figure import drawn

        return drawn(self.runs, self.scale)

    def _pairs(self) -> list[tuple[pd.DataFrame, pd.DataFrame]]:
        cells = dict(list(self.runs.set_index("seed").groupby(["variant", "width"], sort=False)))
        first = self.runs["variant"].iloc[0]
        return [(cells[first, w], rows) for (name, w), rows in cells.items() if name != first]

    def _shown(self) -> tuple[pd.DataFrame, list[str]]:
        failed = self.runs[self.runs["problem"] != ""].drop_duplicates(["variant", "problem"])
        lines = [CLAIM, self.scale, *self.notes]
        lines += [f"{row.variant}: {row.problem}" for row in failed.itertuples()]
        return (self.verdicts, lines) if len(self.verdicts) else (self.runs, lines[1:])

    def __repr__(self) -> str:
        table, lines = self._shown()
        return "\n".join([table.to_string(index=False, float_format="{:#.3g}".format), *lines])

    def _repr_html_(self) -> str:
        table, lines = self._shown()
        with pd.option_context("display.max_colwidth", None):
            markup = table.to_html(index=False, float_format="{:#.3g}".format, border=0)
        return markup + "".join(f"<p>{html.escape(line)}</p>" for line in lines)


def _judged(base: pd.DataFrame, mine: pd.DataFrame, level: float, tolerance: float) -> list[Any]:
    difference, low, high = seed_interval(mine["upper"] - base["upper"], level)
    accuracy = (mine["test_accuracy"] - base["test_accuracy"]).mean()
    reasons = [reason for rows in (base, mine) if (reason := _shortfall(rows))]
    if abs(accuracy) > tolerance + 1e-12:
        reasons.append(f"unfair: the test accuracies differ by {100 * abs(accuracy):.1f} points")
    verdict, evidence = "not tested" if reasons else verdict_of(low, high), ""
    if verdict in ("supported", "contradicted"):
        larger, smaller = (mine, base) if verdict == "supported" else (base, mine)
        parted = seed_interval(larger["lower"] - smaller["upper"], level)[1] > 0
        evidence = "proven" if parted else "witnessed"
    remarks = [
        f"{r.variant}: {r.remarks}" for r in pd.concat([base, mine]).itertuples() if r.remarks
    ]
    remarks = list({text.partition(": ")[0]: text for text in remarks}.values())
    if len(mine) < 2:
        remarks.insert(0, "one seed gives no interval")
    note = "; ".join([*reasons, *remarks])
    names = mine["variant"].iloc[0], base["variant"].iloc[0], mine["width"].iloc[0]
    fair = not math.isnan(accuracy) and abs(accuracy) <= tolerance + 1e-12
    return [*names, verdict, evidence, difference, low, high, accuracy, fair, note]


def _shortfall(rows: pd.DataFrame) -> str:
    """One seed is enough, since keeping only the others would select on the outcome."""
    for lacking, what in (
        (rows["status"] == "diverged", "diverged"),
        (rows["upper"].isna(), "failed"),
        (
            ~rows["fitted"],
            f"did not fit (training accuracy from {rows['train_accuracy'].min():.1%})",
        ),
        (rows["remarks"].str.contains(UNFINISHED), "had too little time for the search"),
        (np.isinf(rows["upper"]), "have samples without a boundary point"),
    ):
        if lacking.any():
            return f"{lacking.sum()} of {len(rows)} runs of {rows['variant'].iloc[0]} {what}"
    return ""
