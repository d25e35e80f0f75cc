"""One unit of work: train a run unless it is stored, then measure it unless that is stored."""

import functools
import inspect
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from filelock import Timeout

from stablib.experiments.store import Entry, Store
from stablib.files import read_json, read_tensors, write_json, write_tensors
from stablib.progress import say, throttled, working
from stablib.training.data import Data, load_data
from stablib.training.loop import RECIPE_VERSION, start_training
from stablib.training.models import count_parameters
from stablib.training.runs import Run

Rows = list[dict[str, Any]]
# Shared between jobs, so that each subset is cut and fingerprinted once.
_shared_data = functools.lru_cache(maxsize=6)(load_data)


@dataclass(frozen=True)
class Measurement:
    """`function(model, data, **settings)`, which returns the rows of a table.

    After changing what a function computes, raise its `revision` attribute (1 if absent).
    """

    function: Callable[..., Rows]
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.function.__name__

    def identity(self, entry: Entry, data: Data) -> dict[str, Any]:
        arguments = inspect.signature(self.function).bind_partial(**self.settings)
        arguments.apply_defaults()
        return {
            "name": self.name,
            "revision": getattr(self.function, "revision", 1),
            "settings": arguments.arguments,
            "weights": entry.record().get("weights_sha256"),
            "test_data": data.test.fingerprint,
        }


@dataclass(frozen=True)
class Job:
    run: Run
    store: Store
    data_dir: Path
    measurement: Measurement | None = None
    compiled: bool = False
    checkpoint_seconds: float = 5.0  # the least time between two checkpoints

    @property
    def data(self) -> Data:
        run, seed = self.run, self.run.seed if self.run.draw_subset else None
        return _shared_data(run.dataset, self.data_dir, run.n, run.side, seed)

    @property
    def entry(self) -> Entry:
        return self.store.entry(self.run, self.data)

    def stored_rows(self) -> Rows | None:
        """The measurement's rows, or None if they have yet to be computed."""
        return self._stored().get("rows")

    def _stored(self) -> dict[str, Any]:
        if self.measurement is None:
            return {"rows": []}
        identity = self.measurement.identity(self.entry, self.data)
        return read_json(self.entry.measurement_file(self.measurement.name, identity)) or {}

    def problem(self) -> str | None:
        """Why there is no result, as "status: cause"; None if there is one."""
        if (status := self.entry.status()) != "done":
            return f"{status}: {self.entry.record().get('error', 'see the progress lines')}"
        if self.stored_rows() is None:
            return f"not measured: {self._stored().get('error', 'see the progress lines')}"
        return None

    def is_settled(self) -> bool:
        """Whether running it would change nothing. A failed run is worth another try."""
        status = self.entry.status()
        return status == "diverged" or (status == "done" and self.stored_rows() is not None)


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
            if not job.is_settled():
                _measure(job, device)
    except Timeout:
        return False
    except Exception as error:
        say(f"{job.run}: failed: {type(error).__name__}: {error}")
    return True


def _train(job: Job, device: torch.device) -> None:
    entry, data = job.entry, job.data
    record = {
        "status": "unfinished",
        "settings": job.run.settings(),
        "recipe_version": RECIPE_VERSION,
        "train_data": data.train.fingerprint,
        "samples": len(data.train),
        "sample_shape": list(data.train.x.shape[1:]),
        "classes": data.classes,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "torch": str(torch.__version__),
    }
    write_json(entry.record_file, record)
    try:
        record |= _train_to_the_end(job, device)
    except Exception as error:
        with suppress(OSError):  # the disk may be what failed
            failure = {"status": "failed", "error": f"{type(error).__name__}: {error}"}
            write_json(entry.record_file, record | failure)
        raise
    write_json(entry.record_file, record)
    entry.checkpoint_file.unlink(missing_ok=True)


def _train_to_the_end(job: Job, device: torch.device) -> dict[str, Any]:
    entry, run = job.entry, job.run
    trainer = start_training(run, job.data.to(device), job.compiled)
    if checkpoint := read_tensors(entry.checkpoint_file):
        trainer.restore(*checkpoint)
    say(f"{run}: " + (f"resuming after epoch {len(trainer.history)}" if checkpoint else "training"))
    report, saved = throttled(), time.monotonic()
    for line in trainer.epochs():
        report(f"{run}: epoch {line['epoch']} of at most {run.epochs}, loss {line['loss']:.3g}")
        if time.monotonic() - saved >= job.checkpoint_seconds:
            write_tensors(entry.checkpoint_file, trainer.state(), trainer.history)
            saved = time.monotonic()
    outcome = {"parameters": count_parameters(trainer.model), "history": trainer.history}
    if trainer.diverged:
        say(f"{run}: diverged in epoch {len(trainer.history)}")
        return outcome | {"status": "diverged"}
    checksum = write_tensors(entry.weights_file, trainer.model.state_dict())
    return outcome | {"status": "done", "weights_sha256": checksum}


def _measure(job: Job, device: torch.device) -> None:
    entry, measurement = job.entry, job.measurement
    assert measurement is not None
    identity = measurement.identity(entry, job.data)
    path = entry.measurement_file(measurement.name, identity)
    try:
        model, data = entry.model().to(device), job.data.to(device)
        with working(f"{job.run}: measuring {measurement.name}"):
            rows = measurement.function(model, data, **measurement.settings)
    except Exception as error:
        write_json(path, identity | {"error": f"{type(error).__name__}: {error}"})
        raise
    write_json(path, identity | {"rows": rows})
