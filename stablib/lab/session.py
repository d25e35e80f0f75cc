"""What a notebook works with: its checked parameters, the run store and its result tables."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from stablib.experiments.jobs import Job, Measurement, Rows, machine
from stablib.experiments.store import Store, chosen_folder, open_store
from stablib.experiments.workers import choose_device, run_locally, worker_devices
from stablib.files import digest, read_json, write_atomically, write_json
from stablib.lab.parameters import (
    Settings,
    injected_names,
    parameter_names,
    reject_unknown,
    resolve,
)
from stablib.study.claims import describe_scale
from stablib.study.grids import DataGrid, Grid
from stablib.training.data import DATASETS
from stablib.training.runs import Run, VGGRun


@dataclass(frozen=True)
class Lab:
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
        """Where the runs go. A cluster's GPUs cannot be seen from its login node."""
        name = self.settings.device
        name = os.environ.get("STABLIB_DEVICE", name) if name == "auto" else name
        if self.settings.executor == "slurm" and name in ("auto", "cuda"):
            return torch.device("cuda")
        return choose_device(name)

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
        """The run in the precision that it gets here: mixed on CUDA, unless told otherwise."""
        mixed = self.settings.mixed_precision
        if mixed is None:
            mixed = self.device.type == "cuda" and isinstance(self.grid, DataGrid)
        return replace(run, mixed_precision=mixed)

    def job(self, run: Run, store: Store, measurement: Measurement | None = None) -> Job:
        return Job(self.as_trained(run), store, self.data_dir, measurement, self.settings.compiled)

    def table(self, name: str, make: Callable[[], pd.DataFrame]) -> pd.DataFrame:
        """Save a result table and read it back. With `redraw`, only read it."""
        path = self.out_dir / "tables" / f"{name}.csv"
        if not self.settings.redraw:
            write_atomically(path, make().to_csv(index=False, float_format="%.8g").encode())
            record = read_json(self.settings_file) or {}
            write_json(
                self.settings_file, record | {"tables": sorted({*record.get("tables", []), name})}
            )
        elif not path.exists():
            raise ValueError(f"there is no table {path} to redraw; run once without redraw")
        return pd.read_csv(path)

    def measure(
        self, name: str, runs: Sequence[Run], function: Callable[..., Rows], **settings: Any
    ) -> pd.DataFrame:
        """The table of `function(model, data, **settings)` over the runs, training where needed."""

        def make() -> pd.DataFrame:
            jobs = self.complete(runs, Measurement(function, settings))
            return pd.DataFrame([row for job in jobs for row in _rows(job)])

        table = self.table(name, make)
        for row in table[table["status"] != "done"].itertuples():
            print(f"Missing from the figures: run {row.run} ({row.status}).")
        return table

    def histories(self, name: str, runs: Sequence[Run]) -> pd.DataFrame:
        """A row for each epoch of each run."""

        def make() -> pd.DataFrame:
            jobs = self.complete(runs)
            lines = [(job, job.entry.record().get("history", [])) for job in jobs]
            return pd.DataFrame([_labels(job) | line for job, history in lines for line in history])

        return self.table(name, make)

    def complete(self, runs: Sequence[Run], measurement: Measurement | None = None) -> list[Job]:
        """Train and measure whatever the store lacks."""
        store = open_store(self.settings.store_dir)
        jobs = [self.job(run, store, measurement) for run in runs]
        pending = [job for job in jobs if not job.is_settled()]  # loads the data, or fails early
        if pending and self.settings.executor == "slurm":
            from stablib.experiments.slurm import run_on_slurm

            run_on_slurm(pending, self.device.type, self.settings.slurm)
        elif pending:
            run_locally(pending, worker_devices(self.device, self.settings.workers))
        if all(job.problem() for job in jobs):
            raise RuntimeError(
                f"no run gave a result. The first, {jobs[0].run}: {jobs[0].problem()}"
            )
        return jobs

    def scale(self, table: pd.DataFrame) -> str:
        """The data, sizes and seeds behind a table, for the caption of its figure."""
        return f"{describe_scale(table)}; {self.settings.profile} profile"


def open_lab(notebook: str, namespace: Mapping[str, Any]) -> tuple[Lab, Any]:
    """Check a notebook's parameters, found among its variables. Returns the lab and its grid."""
    reject_unknown(injected_names(namespace), parameter_names(notebook))
    lab = checked_lab(notebook, namespace)
    if not lab.settings.redraw:
        before, grid = read_json(lab.settings_file) or {}, asdict(lab.grid)
        tables = before.get("tables", [])
        if digest(before.get("grid")) != digest(grid):
            while tables:  # they would be judged, and redrawn, as results of the new grid
                (lab.out_dir / "tables" / f"{Path(tables.pop()).name}.csv").unlink(missing_ok=True)
        hardware = "a Slurm cluster" if lab.settings.executor == "slurm" else machine(lab.device)
        record: dict[str, Any] = {"profile": lab.settings.profile, "grid": grid, "tables": tables}
        write_json(
            lab.settings_file, record | {"hardware": hardware, "torch": str(torch.__version__)}
        )
    return lab, lab.grid


def checked_lab(notebook: str, values: Mapping[str, Any]) -> Lab:
    lab = Lab(notebook, *resolve(notebook, values))
    if lab.settings.redraw:  # the tables decide the profile and the grid
        stored = read_json(lab.settings_file)
        if stored is None:
            raise ValueError(f"{lab.out_dir} has no results of notebook {notebook} to redraw")
        kept = {"profile": stored["profile"], "out_dir": str(lab.out_dir), **stored["grid"]}
        lab = Lab(notebook, *resolve(notebook, {**values, **kept}))
    _ = lab.device  # an absent device fails here, before any work
    return lab


def _labels(job: Job) -> dict[str, Any]:
    run, data = job.run, job.data
    labels = {"run": f"#{job.entry.key[:8]}", "dataset": DATASETS[run.dataset].title}
    sizes = {"n": len(data.train), "depth": run.depth, "width": run.width, "seed": run.seed}
    if isinstance(run, VGGRun):
        return labels | sizes | {"training": run.training, "weight_decay": run.weight_decay}
    return labels | sizes | {"sharpness": run.settings()["sharpness"]}


def _rows(job: Job) -> Rows:
    record, problem = job.entry.record(), job.problem()
    facts = _labels(job) | {"d": job.data.train.x[0].numel(), "p": record.get("parameters")}
    facts |= {"epochs": len(record.get("history", [])), "status": (problem or "done").split(":")[0]}
    return [facts | row for row in ([{}] if problem else job.stored_rows() or [])]
