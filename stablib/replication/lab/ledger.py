"""Where the rows of a notebook's tables come from: the store, or tables that hold them already."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import pandas as pd

from stablib.engine.files import digest
from stablib.experiments.jobs import Job, Measurement, Rows
from stablib.experiments.store import Store
from stablib.replication.study.datasets import facts_of
from stablib.replication.study.sweeps import Sweep
from stablib.replication.study.tables import SETTLED, Source, result_id, stored_result, unstarted
from stablib.training.runs import Run


@dataclass(frozen=True)
class Ledger:
    sweeps: Mapping[str, Sweep]
    jobs: dict[Run, Job]  # each with every measurement that a table wants of its run
    tabled: set[Run]  # done elsewhere, so not to be trained
    rows: dict[tuple[str, Run], Rows]  # by table and run, as last read

    def status(self, run: Run) -> str:
        return "in tables" if run in self.tabled else self.jobs[run].entry.status()

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return them as they stand now. A run without a result has one row, with its status."""
        return {
            name: pd.DataFrame([row for run in sweep.runs for row in self._rows(name, run)])
            for name, sweep in self.sweeps.items()
        }

    def _rows(self, name: str, run: Run) -> Rows:
        job, rows = self.jobs.get(run), self.rows.get((name, run))
        final = rows is not None and all(row["status"] in SETTLED for row in rows)
        if job is None:
            rows = [unstarted(run)]
        elif rows is None or (not final and job.entry.record_file.exists()):
            rows = self.rows[name, run] = stored_result(job, self.sweeps[name].source_of(run))
        return [
            row | {key: getattr(run, key) for key in self.sweeps[name].settings} for row in rows
        ]


def open_ledger(
    sweeps: Mapping[str, Sweep], jobs: dict[Run, Job], known: dict[str, Rows], either: bool
) -> Ledger:
    """Tables stand in for results that the store lacks.

    If a run's rows are missing from one of the joined tables, it is trained again and its rows are
    replaced in all of them, since new weights may differ. With `either`, rows count whether or not
    they were trained in mixed precision.
    """
    ledger = Ledger(sweeps, {}, set(), {})
    for run, job in jobs.items():
        sources = {name: each.source_of(run) for name, each in sweeps.items() if run in each.runs}
        joined = {name: sources[name] for name in sources if sweeps[name].kind == "joined"}
        groups = [joined, *({name: sources[name]} for name in sources if name not in joined)]
        is_trained = job.entry.status() in SETTLED
        found: dict[str, Rows] = {}
        for group in groups:
            if not is_trained or _asking_for(job, group).missing():
                found |= _in_tables(job, group, known, either)
        wanted = {name: source for name, source in sources.items() if name not in found}
        if not is_trained and all(sweeps[name].kind == "bonus" for name in wanted):
            ledger.tabled.add(run)
            found |= {name: [] for name in wanted}
        ledger.jobs[run] = _asking_for(job, wanted)
        ledger.rows.update({(name, run): rows for name, rows in found.items()})
    return ledger


def traces(known: dict[str, Rows], store: Store) -> Callable[[Run], bool]:
    """Return a cheap test of whether the tables or the store may hold something of a run."""
    names = "dataset", "depth", "width", "seed"
    rows = [rows[0] for rows in known.values()]
    records = [entry.record().get("settings", {}) for entry in store.entries()]
    seen = {
        (*map(each.get, names), size) for each in rows + records for size in (each.get("n"), None)
    }

    def has_trace(run: Run) -> bool:
        called = run.dataset, facts_of(run.dataset).title
        return any((name, run.depth, run.width, run.seed, run.n) in seen for name in called)

    return has_trace


def _asking_for(job: Job, sources: Mapping[str, Source]) -> Job:
    wanted = [source for source in sources.values() if isinstance(source, Measurement)]
    # Asking for the method fixes it now, before a function can change what it closes over.
    return replace(job, further=tuple({digest(each.method): each for each in wanted}.values()))


def _in_tables(
    job: Job, sources: Mapping[str, Source], known: dict[str, Rows], either: bool
) -> dict[str, Rows]:
    """Return the run's rows for each of these tables, or for none of them."""
    twins = [job]
    if either and not job.run.float64:
        other = replace(job.run, mixed_precision=not job.run.mixed_precision)
        twins.append(replace(job, run=other))
    for twin in twins:
        ids = {name: result_id(twin, source) for name, source in sources.items()}
        if all(result in known for result in ids.values()):
            return {name: known[result] for name, result in ids.items()}
    return {}
