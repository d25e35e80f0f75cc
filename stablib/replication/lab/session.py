"""What a notebook works with: its checked parameters, the run store and its result tables."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from stablib.engine.files import digest, read_json, write_json
from stablib.engine.progress import repeating
from stablib.experiments.dispatch import device_of, perform_all
from stablib.experiments.jobs import Job, Measurement, Rows, machine
from stablib.experiments.settings import Settings, injected_names, reject_unknown
from stablib.experiments.store import Store, chosen_folder, open_store
from stablib.experiments.workers import choose_device, shared_workers
from stablib.replication.lab.ledger import Ledger, open_ledger, traces
from stablib.replication.lab.parameters import parameter_names, resolve
from stablib.replication.study.datasets import own_part
from stablib.replication.study.grids import DataGrid, Grid, VGGGrid
from stablib.replication.study.parts import wanted_runs
from stablib.replication.study.sweeps import Sweep, history, planned
from stablib.replication.study.tables import (
    SETTLED,
    describe_scale,
    finished,
    known_results,
    read_table,
    rows_with,
    set_aside_displaced,
    write_table,
)
from stablib.training.data import needs_download
from stablib.training.optim import has_bfloat16
from stablib.training.runs import Run

SAVE_SECONDS = 60.0  # between two writings of the tables of a sweep that is under way
# Not every release wrote these, so a report can be redrawn without them.
LATER_TABLES: tuple[str, ...] = ("vgg_norms", "radius_grid_full", "high_effort", "weight_norms")
LATER_TABLES += ("co_stability", "steps_high_effort", "proof")


@dataclass(frozen=True)
class Lab:
    """A notebook's checked parameters, and its way to the store and the result tables."""

    notebook: str
    settings: Settings
    grid: Grid

    @property
    def data_dir(self) -> Path:
        return chosen_folder(self.settings.data_dir, "STABLIB_DATA", "data")

    @property
    def out_dir(self) -> Path:
        default = f"reports/{self.settings.profile}"
        return chosen_folder(self.settings.out_dir, "STABLIB_OUT", default)

    @property
    def device(self) -> torch.device:
        return device_of(self.settings)

    @property
    def local_device(self) -> torch.device:
        """For work that a notebook does itself."""
        on_cluster = self.settings.executor == "slurm" and self.device.type == "cuda"
        return choose_device("auto") if on_cluster else self.device

    @property
    def settings_file(self) -> Path:
        return self.out_dir / "settings" / f"{self.notebook}.json"

    @property
    def hardware(self) -> str:
        """The machine that made the tables."""
        return (read_json(self.settings_file) or {})["hardware"]

    def as_trained(self, run: Run) -> Run:
        """Return the run in the precision that it gets here.

        docs/parameters.md has the defaults.
        """
        settings, device = self.settings, self.device
        mixed, float64 = settings.mixed_precision, settings.float64 or run.float64
        if mixed is None:
            long_on_a_cpu = settings.profile != "quick" and isinstance(self.grid, VGGGrid)
            long_on_a_cpu &= settings.float64 is None
            pays = isinstance(self.grid, DataGrid) if device.type == "cuda" else long_on_a_cpu
            mixed = pays and has_bfloat16(device) and not float64
        if settings.float64 is None:
            float64 = float64 or (settings.profile == "quick" and not mixed)
        return replace(run, mixed_precision=mixed, float64=float64)

    def job(self, run: Run, store: Store, measurement: Measurement | None = None) -> Job:
        trained, compiled = self.as_trained(run), self.settings.compiled
        return Job(trained, store, self.data_dir, measurement, compiled, given=own_part(run))

    def table(self, name: str, make: Callable[[], pd.DataFrame]) -> pd.DataFrame:
        """Save a result table and read it back. With `redraw`, only read it."""
        if not self.settings.redraw:
            self._save(name, make())
        return self._read(name)

    def results(self) -> dict[str, pd.DataFrame]:
        """Return this notebook's tables, as `study.sweeps` plans them, less unfinished runs."""
        sweeps = planned(self.notebook, self.grid)
        for name in LATER_TABLES if self.settings.redraw else ():
            if not self._path(name).exists():
                sweeps.pop(name, None)
        workers = self.settings.workers
        if workers is None and self.device.type == "cpu" and self.settings.profile == "quick":
            workers = min(4, torch.get_num_threads())  # its small networks gain little from threads
        elif workers is None and self.settings.executor == "local" and not self.settings.redraw:
            workers = shared_workers(self.device)
        runs = wanted_runs(self.notebook, self.grid, self.settings.only)
        lab = replace(self, settings=replace(self.settings, workers=workers))
        tables = {
            name: rows_with(table, SETTLED) for name, table in lab.measure_all(sweeps, runs).items()
        }
        return {name: table for name, table in tables.items() if (table["status"] == "done").any()}

    def borrowed(self, notebook: str, *names: str) -> dict[str, pd.DataFrame]:
        """Read the finished rows of another notebook's tables, made now if it has not run."""
        has_run = replace(self, notebook=notebook).settings_file.exists()
        if not (has_run or self.settings.redraw):
            open_lab(notebook, asdict(self.settings))[0].results()
        tables = {name: finished(self.out_dir / "tables", name) for name in names}
        return {name: table for name, table in tables.items() if table is not None}

    def measure(
        self, name: str, runs: Sequence[Run], function: Callable[..., Rows], **settings: Any
    ) -> pd.DataFrame:
        """Tabulate `function(model, data, **settings)` over the runs, training where needed."""
        return self.measure_all({name: Sweep(runs, Measurement(function, settings))})[name]

    def histories(self, name: str, runs: Sequence[Run]) -> pd.DataFrame:
        """Return a row for each epoch of each run."""
        return self.measure_all({name: Sweep(runs, history)})[name]

    def measure_all(
        self, sweeps: Mapping[str, Sweep], runs: Sequence[Run] | None = None
    ) -> dict[str, pd.DataFrame]:
        """Several tables at once. A run is measured for all of them as soon as it is trained.

        Given `runs`, only those are worked on, in that order.
        """
        if not self.settings.redraw:
            self._fill(sweeps, runs or [run for sweep in sweeps.values() for run in sweep.runs])
        tables = {}
        missing: dict[str, str] = {}
        for name, sweep in sweeps.items():
            if sweep.kind == "bonus" and not self._path(name).exists():
                continue
            table = tables[name] = self._read(name)
            table["status"] = table.get("status", "done")  # a history may have none
            missing |= dict(table.loc[table["status"] != "done", ["run", "status"]].to_numpy())
        new = [run for run, status in missing.items() if status == "new"]
        if new:
            print(f"Missing from the figures: {len(new)} runs that have not been trained yet.")
        for run in (run for run in missing if run not in new):
            print(f"Missing from the figures: run {run} ({missing[run]}).")
        return tables

    def complete(self, runs: Sequence[Run], measurement: Measurement | None = None) -> list[Job]:
        """Train and measure whatever the store lacks."""
        store = open_store(self.settings.store_dir)
        jobs = [self.job(run, store, measurement) for run in runs]
        self.perform(jobs)
        if all(job.problem() for job in jobs):
            raise _no_result(jobs[0])
        return jobs

    def ledger(
        self, sweeps: Mapping[str, Sweep], store: Store, wanted: Collection[Run] | None = None
    ) -> Ledger:
        """Find each run's rows. That takes its data, so unwanted runs with no trace are spared."""
        known, runs = (
            known_results(self.out_dir / "tables"),
            [r for s in sweeps.values() for r in s.runs],
        )
        if wanted is not None:
            has_trace = traces(known, store)
            runs = [
                run
                for run in runs
                if run in wanted
                or (has_trace(run) and not needs_download(run.dataset, self.data_dir))
            ]
        jobs = {run: self.job(run, store) for run in runs}
        return open_ledger(sweeps, jobs, known, self.settings.mixed_precision is None)

    def _fill(self, sweeps: Mapping[str, Sweep], runs: Sequence[Run]) -> None:
        store = open_store(self.settings.store_dir)
        ledger = self.ledger(sweeps, store, set(runs))
        for name, table in ledger.tables().items():
            set_aside_displaced(self._path(name), table, store)

        def save() -> None:
            for name, table in ledger.tables().items():
                if len(table):
                    self._save(name, table)

        left = ledger.jobs.keys() - ledger.tabled
        try:
            with repeating(save, SAVE_SECONDS):
                self.perform([ledger.jobs[run] for run in dict.fromkeys(runs) if run in left])
        finally:
            save()
        for name, table in ledger.tables().items():
            if sweeps[name].kind == "bonus":
                continue
            if table.empty:
                raise RuntimeError(f"the measurement for {name!r} returned no rows for any run")
            tried = [run for run in sweeps[name].runs if run in runs]
            if tried and not (table["status"] == "done").any():
                raise _no_result(ledger.jobs[tried[0]])

    def perform(self, jobs: Sequence[Job]) -> None:
        perform_all(jobs, self.settings)

    def _path(self, name: str) -> Path:
        return self.out_dir / "tables" / f"{name}.csv"

    def _read(self, name: str) -> pd.DataFrame:
        if not (path := self._path(name)).exists():
            raise ValueError(f"there is no table {path} to redraw; run once without redraw")
        return read_table(path)

    def _save(self, name: str, table: pd.DataFrame) -> None:
        write_table(self._path(name), table)
        record = read_json(self.settings_file) or {}
        names = sorted({*record.get("tables", []), name})
        write_json(self.settings_file, record | {"tables": names})

    def in_force(self, names: Iterable[str]) -> str:
        """Say which profile this is, and what values these parameters have under it."""
        given = {name: getattr(self.grid, name) for name in names}
        values = [
            f"{name} = {value:.3g}" if isinstance(value, float) else f"{name} = {json.dumps(value)}"
            for name, value in given.items()
        ]
        return f"This run has the {self.settings.profile} profile: {'; '.join(values)}."

    def scale(self, table: pd.DataFrame) -> str:
        """Return the data, sizes and seeds behind a table, for the caption of its figure."""
        return f"{describe_scale(table)}; {self.settings.profile} profile"


def open_lab(
    notebook: str, namespace: Mapping[str, Any], quick: Mapping[str, Any] | None = None
) -> tuple[Lab, Any]:
    """Check a notebook's parameters, found among its variables. Returns the lab and its grid.

    `quick` holds values for the quick profile alone. A parameter that is set comes before them.
    """
    reject_unknown([*injected_names(namespace), *(quick or ())], parameter_names(notebook))
    if quick and namespace.get("profile") in (None, "quick"):
        unset = {name: value for name, value in quick.items() if namespace.get(name) is None}
        namespace = {**namespace, **unset}
    lab = checked_lab(notebook, namespace)
    if not lab.settings.redraw:
        before, grid = read_json(lab.settings_file) or {}, asdict(lab.grid)
        tables = before.get("tables", [])
        if digest(before.get("grid")) != digest(grid):
            # Left in place, they would be judged and redrawn as results of the new grid.
            aside = lab.out_dir / "tables" / f"grid-{digest(before.get('grid'))[:8]}"
            while tables:
                if (path := lab._path(Path(tables.pop()).name)).exists():
                    aside.mkdir(exist_ok=True)
                    path.replace(aside / path.name)
        hardware = "a Slurm cluster" if lab.settings.executor == "slurm" else machine(lab.device)
        record: dict[str, Any] = {"profile": lab.settings.profile, "grid": grid, "tables": tables}
        write_json(
            lab.settings_file, record | {"hardware": hardware, "torch": str(torch.__version__)}
        )
    return lab, lab.grid


def checked_lab(notebook: str, values: Mapping[str, Any]) -> Lab:
    """Check a notebook's parameters as `open_lab` does, but write nothing."""
    lab = Lab(notebook, *resolve(notebook, values))
    if lab.settings.redraw:  # the tables decide the profile and the grid
        stored = read_json(lab.settings_file)
        if stored is None:
            raise ValueError(f"{lab.out_dir} has no results of notebook {notebook} to redraw")
        kept = {"profile": stored["profile"], "out_dir": str(lab.out_dir)}
        kept |= asdict(type(lab.grid)(**stored["grid"]))  # a field that they lack was off
        lab = Lab(notebook, *resolve(notebook, {**values, **kept}))
    _ = lab.device  # an absent device fails here, before any work
    return lab


def _no_result(job: Job) -> RuntimeError:
    return RuntimeError(f"no run gave a result. The first, {job.run}: {job.problem()}")
