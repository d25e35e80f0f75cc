"""Filling one table: from the store, from tables that hold its rows, and else by training."""

import functools
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from stablib.engine.files import digest, read_json, write_json
from stablib.engine.progress import repeating, say
from stablib.experiments.dispatch import device_of, perform_all
from stablib.experiments.jobs import Job, Measurement, Rows
from stablib.experiments.settings import Settings
from stablib.experiments.store import Store, run_key
from stablib.lab import estimates
from stablib.lab.datasets import own_part
from stablib.lab.rows import Source, asking_for, history, stored_rows
from stablib.lab.tables import PUBLISHED, are_alike, known_results, set_aside, write_table
from stablib.training.data import is_own, needs_download
from stablib.training.runs import Run

SAVE_SECONDS = 60.0  # between two writings of the table of a sweep that is under way
FORESEEN: dict[Any, float] = {}  # the seconds of a dry run's work, so that none counts twice
_FINGERPRINTS = "data.json"  # beside the tables, so that their rows are found without the data


@functools.cache
def _published() -> dict[str, Rows]:
    return known_results(PUBLISHED / "tables")


@dataclass(frozen=True)
class Sweep:
    """The runs of one table, in the precision that they get here, and what each is asked.

    Attributes:
        labels: fields of the run that become columns, besides the usual ones.
        flexible: the runs whose rows count with or without mixed precision.
    """

    path: Path
    sources: Mapping[Run, Source]
    labels: Sequence[str]
    flexible: set[Run]
    settings: Settings
    store: Store
    data_dir: Path
    rows: dict[Run, Rows] = field(default_factory=dict)

    def find(self) -> None:
        """Take the rows that exist already. The store comes first, and the published ones last."""
        known = known_results(self.path.parent)
        if self.settings.retrain:
            known = {k: rows for k, rows in known.items() if not _is_published(rows)}
        else:
            known = _published() | known
        for run in self.sources:
            twins = [run]
            if run in self.flexible:
                twins.append(replace(run, mixed_precision=not run.mixed_precision))
            results = [self._result(twin, self.sources[run]) for twin in twins]
            tabled = next((known[result] for result in results if result in known), None)
            if rows := (self._has_data(run) and self._stored(run)) or tabled:
                self.rows[run] = rows

    @property
    def missing(self) -> list[Run]:
        return [run for run in self.sources if run not in self.rows]

    @property
    def read(self) -> int:
        """How many runs have the published rows."""
        return sum(map(_is_published, self.rows.values()))

    def outlook(self) -> str:
        """Say how many runs are missing, and about how long they will take."""
        text = f"{self.path.stem}: {len(self.missing)} of {len(self.sources)} runs are missing"
        if not self.missing or self.settings.executor == "slurm":
            return text
        device, costs = device_of(self.settings), dict[Any, float]()
        for run in self.missing:
            if not (self._has_data(run) and self._job(run).entry.status() == "done"):
                costs[run] = estimates.training_seconds(run, device)
            if isinstance(source := self.sources[run], Measurement):
                costs[run, self.path] = estimates.measuring_seconds(run, source, device)
        seconds = sum(cost for work, cost in costs.items() if work not in FORESEEN)
        FORESEEN.update(costs if self.settings.dry_run else {})
        return f"{text}, which takes about {estimates.duration(seconds)} on one {device.type}"

    def fill(self) -> None:
        """Train and measure what is missing. The table is written as the runs finish."""
        if self.missing and not self.settings.rehearsal:
            say(self.outlook())
        jobs = {run: self._job(run).identified() for run in self.missing}
        for job in () if self.settings.retrain else jobs.values():
            kept = PUBLISHED / "store" / "runs" / job.entry.key
            if kept.exists() and job.entry.status() == "new":
                shutil.copytree(kept, job.entry.folder, dirs_exist_ok=True)
        wanted = [self._result(run, self.sources[run]) for run in jobs]
        set_aside(self.path, wanted + [rows[0]["result"] for rows in self.rows.values()])
        try:
            with repeating(self._save, SAVE_SECONDS):
                perform_all(list(jobs.values()), self.settings)
        finally:
            self._save()
        for run, job in jobs.items():
            if run not in self.rows and len(self.rows) == 0:
                raise RuntimeError(f"no run gave a result. The first, {run}: {job.problem()}")
            if run not in self.rows:
                print(f"Missing from the figures: {run} ({job.problem() or 'it gave no rows'}).")

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(
            row | {name: run.settings().get(name, getattr(run, name)) for name in self.labels}
            for run in self.sources
            for row in self.rows.get(run, ())
        )

    def _save(self) -> None:
        self.rows.update({run: rows for run in self.missing if (rows := self._stored(run))})
        if self.rows:
            write_table(self.path, self.table())
            file = self.path.with_name(_FINGERPRINTS)
            own = {_part(run): self._fingerprints(run) for run in self.rows}
            write_json(file, dict(sorted(((read_json(file) or {}) | own).items())))

    def _job(self, run: Run) -> Job:
        job = Job(run, self.store, self.data_dir, None, self.settings.compiled, given=own_part(run))
        return asking_for(job, self.sources.get(run, history))

    def _has_data(self, run: Run) -> bool:
        return not needs_download(run.dataset, self.data_dir)

    def _stored(self, run: Run) -> Rows | None:
        source = self.sources[run]
        return stored_rows(self._job(run), source, self._result(run, source))

    def _fingerprints(self, run: Run) -> list | None:
        if self._has_data(run):
            data = self._job(run).data
            return [data.train.fingerprint, data.classes, data.test.fingerprint]
        files = (self.path.with_name(_FINGERPRINTS), PUBLISHED / "tables" / _FINGERPRINTS)
        return next(filter(None, ((read_json(f) or {}).get(_part(run)) for f in files)), None)

    def _result(self, run: Run, source: Source) -> str:
        """Hash the run's key and the measurement, but not the weights, which differ by machine."""
        train, classes, test = self._fingerprints(run) or ("", 0, "")
        method = source.method if isinstance(source, Measurement) else source.__name__
        return f"#{digest([run_key(run, train, classes), method, test])}"


def _part(run: Run) -> str:
    """Name the part of a data set that a run takes."""
    name = Path(run.dataset).name if is_own(run.dataset) else run.dataset
    return f"{name} n={run.n} side={run.side} seed={run.seed if run.draw_subset else None}"


def _is_published(rows: Rows) -> bool:
    return are_alike(rows, _published().get(rows[0]["result"], [{"result": ""}]))
