"""One unit of work: train a run unless it is stored, then measure it unless that is stored."""

import functools
import inspect
import json
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from filelock import Timeout

from stablib.engine.files import digest, read_json, read_tensors, write_json, write_tensors
from stablib.engine.network.isolation import processor, put_back, without_tf32
from stablib.engine.progress import say, throttled
from stablib.engine.resuming import checkpointed
from stablib.experiments.fingerprint import Imports, fingerprint, is_from_the_library
from stablib.experiments.store import Entry, Store
from stablib.progress import working
from stablib.training.data import Data, load_data
from stablib.training.loop import RECIPE_VERSION, layer_norms, start_training
from stablib.training.models import count_parameters
from stablib.training.runs import MLPRun, Run, VariantRun, VGGRun

Rows = list[dict[str, Any]]
_SAVING = 0.01  # the most of its time that training spends on checkpoints
# Shared between jobs, so that each subset is cut and fingerprinted once.
_shared_data = functools.lru_cache(maxsize=6)(load_data)


@dataclass(frozen=True)
class Measurement:
    """`function(model, data, **settings)`, which returns the rows of a table.

    A user's function is known by its code, and one of the library by its name. After a change
    that this misses, raise the function's `revision` attribute (1 if absent).
    """

    function: Callable[..., Rows]
    settings: dict[str, Any] = field(default_factory=dict)
    over_epochs: bool = False  # on each of the run's `snapshots`, and not on its final weights

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    @functools.cached_property
    def method(self) -> dict[str, Any]:
        """What is measured, whatever the model."""
        arguments = inspect.signature(self.function).bind_partial(**self.settings)
        arguments.apply_defaults()
        revision = getattr(self.function, "revision", 1)
        code = {} if is_from_the_library(self.function) else {"code": fingerprint(self.function)}
        code |= {"over": "epochs"} if self.over_epochs else {}
        return {"name": self.name, "revision": revision, "settings": arguments.arguments, **code}

    def identity(self, entry: Entry, data: Data) -> dict[str, Any]:
        weights = entry.record().get("weights_sha256")
        return self.method | {"weights": weights, "test_data": data.test.fingerprint}


@dataclass(frozen=True)
class Job:
    run: Run
    store: Store
    data_dir: Path
    measurement: Measurement | None = None
    compiled: bool = False
    checkpoint_seconds: float = 5.0  # the least time between two checkpoints; 0 saves every epoch
    further: tuple[Measurement, ...] = ()  # taken straight after `measurement`
    given: Data | None = None  # a user's own data, in place of the data set that the run names

    @property
    def data(self) -> Data:
        if self.given:
            return self.given
        run, seed = self.run, self.run.seed if self.run.draw_subset else None
        return _shared_data(run.dataset, self.data_dir, run.n, run.side, seed)

    @functools.cached_property
    def entry(self) -> Entry:
        return self.store.entry(self.run, self.data)

    @functools.cached_property
    def imports(self) -> Imports:
        return Imports.of([self.run, *(each.function for each in self.measurements())])

    def identified(self) -> "Job":
        """Take its hashes now, since code that is sent to a worker reads differently."""
        _ = self.entry, self.imports, [each.method for each in self.measurements()]
        return self

    def measurements(self) -> list[Measurement]:
        return [each for each in (self.measurement, *self.further) if each]

    def stored(self, measurement: Measurement | None) -> dict[str, Any]:
        """Return the measurement's file, with its `rows` or its `error`; empty if there is none."""
        if measurement is None:
            return {"rows": []}
        identity = measurement.identity(self.entry, self.data)
        found = read_json(self.entry.measurement_file(measurement.name, identity)) or {}
        is_edited = "sha256" in found and found["sha256"] != digest(found.get("rows"))
        return {} if is_edited else found

    def stored_rows(self) -> Rows | None:
        """Return the rows of `measurement`, or None if they have yet to be computed."""
        return self.stored(self.measurement).get("rows")

    def missing(self) -> list[Measurement]:
        return [each for each in self.measurements() if "rows" not in self.stored(each)]

    def problem(self) -> str | None:
        """Say why there is no whole result, as "status: cause"; None if there is one."""
        if (status := self.entry.status()) != "done":
            return f"{status}: {self.entry.record().get('error', 'see the progress lines')}"
        if missing := self.missing():
            return f"not measured: {self.stored(missing[0]).get('error', 'see the progress lines')}"
        return None

    def is_settled(self) -> bool:
        """Say whether running it would change nothing. A failed run is worth another try."""
        status = self.entry.status()
        return status == "diverged" or (status == "done" and not self.missing())


def perform(job: Job, device: torch.device, wait: bool = True) -> bool:
    """Bring a job up to date. Returns False if another process has it and `wait` is off.

    A failure is reported and recorded instead of raised, so that a sweep goes on.
    """
    entry = job.entry
    try:
        with entry.lock().acquire(blocking=wait):
            for draft in entry.folder.rglob(".*.tmp"):  # left by a process that was killed
                draft.unlink()
            if entry.status() not in ("done", "diverged"):
                _train(job, device)
            for measurement in job.missing() if entry.status() == "done" else ():
                _measure(job, measurement, device)
    except Timeout:
        return False
    except Exception as error:
        say(f"{job.run}: failed: {_described(error)}")
    return True


def machine(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{processor()}, {os.cpu_count()} cores"


def _train(job: Job, device: torch.device) -> None:
    entry, data = job.entry, job.data
    is_built_in = type(job.run) in (MLPRun, VGGRun) and job.run.architecture is None
    record = {
        "status": "unfinished",
        "settings": json.loads(json.dumps(job.run.settings(), default=repr)),
        **({} if is_built_in else {"own": str(job.run)}),
        "recipe_version": RECIPE_VERSION,
        "train_data": data.train.fingerprint,
        "samples": len(data.train),
        "sample_shape": list(data.train.x.shape[1:]),
        "classes": data.classes,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "hardware": machine(device),
        "torch": str(torch.__version__),
    }
    write_json(entry.record_file, record)
    try:
        job.imports.check()
        code, recipe = _users_code(job.run), job.run.recipe
        with put_back(recipe.objective or recipe.loss):  # or the next run would inherit its state
            record |= _train_to_the_end(job, device)
        record |= {"shares_state": True} if _users_code(job.run) != code else {}
    except Exception as error:
        with suppress(OSError):  # the disk may be what failed
            write_json(entry.record_file, record | {"status": "failed", "error": _described(error)})
        raise
    write_json(entry.record_file, record)
    entry.checkpoint_file.unlink(missing_ok=True)


def _train_to_the_end(job: Job, device: torch.device) -> dict[str, Any]:
    entry, run, data = job.entry, job.run, job.data
    trainer = start_training(run, replace(data, train=data.train.to(device)), job.compiled)
    norms = layer_norms(trainer.model, trainer.train.x[:2]) if isinstance(run, VGGRun) else {}
    if checkpoint := read_tensors(entry.checkpoint_file):
        trainer.restore(*checkpoint)
    say(f"{run}: " + (f"resuming after epoch {len(trainer.history)}" if checkpoint else "training"))
    report, due = throttled(), time.monotonic() + job.checkpoint_seconds
    for line in trainer.epochs():
        report(f"{run}: epoch {line['epoch']} of at most {run.epochs}, loss {line['loss']:.3g}")
        if isinstance(run, VGGRun) and (epoch := len(trainer.history)) in run.snapshots:
            write_tensors(entry.snapshot_file(epoch), trainer.model.state_dict())
        if (started := time.monotonic()) >= due:
            write_tensors(entry.checkpoint_file, trainer.state(), trainer.history)
            took = time.monotonic() - started
            due = started + (job.checkpoint_seconds and max(job.checkpoint_seconds, took / _SAVING))
    outcome = {"parameters": count_parameters(trainer.model), "history": trainer.history}
    outcome |= {"start": {"epoch": 0, **norms}} if norms else {}
    if trainer.diverged:
        say(f"{run}: diverged in epoch {len(trainer.history)}")
        return outcome | {"status": "diverged"}
    checksum = write_tensors(entry.weights_file, trainer.model.state_dict())
    return outcome | {"status": "done", "weights_sha256": checksum}


def _users_code(run: Run) -> list[str]:
    """These change in training if a variant keeps state where the next run will find it."""
    parts = run.variant.parts.values() if isinstance(run, VariantRun) else [run.architecture]
    return [fingerprint(part) for part in parts]


def _measure(job: Job, measurement: Measurement, device: torch.device) -> None:
    identity = measurement.identity(job.entry, job.data)
    path = job.entry.measurement_file(measurement.name, identity)
    try:
        job.imports.check()
        data, rows = job.data.to(device, job.run.dtype), Rows()
        # A user's function may make other calls each time, so its parts cannot be known again.
        parts = path.with_suffix("") if is_from_the_library(measurement.function) else None
        with (
            working(f"{job.run}: measuring {measurement.name}"),
            without_tf32(),
            checkpointed(parts, job.checkpoint_seconds),
        ):
            for epoch in getattr(job.run, "snapshots", ()) if measurement.over_epochs else [None]:
                model = job.entry.model(job.run, epoch).to(device)
                found = measurement.function(model, data, **measurement.settings)
                when = {"epoch": epoch} if epoch else {}
                rows += [when | row for row in _plain(found, measurement.name)]
        write_json(path, identity | {"rows": rows, "sha256": digest(rows)})
    except Exception as error:  # the run's other measurements may still succeed
        say(f"{job.run}: failed: {_described(error)}")
        write_json(path, identity | {"error": _described(error)})


def _plain(result: Any, name: str) -> Rows:
    """Make rows of Python's own values from rows, from one row, or from one number."""
    rows = result if isinstance(result, list) else [result]
    rows = [row if isinstance(row, Mapping) else {name.strip("<>"): row} for row in rows]
    return json.loads(json.dumps(rows, default=lambda value: value.tolist()))


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
