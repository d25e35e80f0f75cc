"""The run store: trained models and their measurements on disk. docs/store.md has the format."""

import os
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch import Tensor, nn

from stablib.engine.files import digest, read_json, read_tensors, write_json
from stablib.experiments.fingerprint import fingerprint
from stablib.training.data import Data
from stablib.training.loop import RECIPE_VERSION
from stablib.training.runs import MLPRun, Run, VariantRun, VGGRun, run_from

__all__ = ["open_store"]

FORMAT = 1


def workspace() -> Path:
    """Find the checkout around the working folder, so that all ways of running share a store."""
    here = Path.cwd()
    checkouts = (p for p in (here, *here.parents) if (p / "stablib" / "cli.py").exists())
    return next(checkouts, here)


def chosen_folder(given: str | Path | None, variable: str, default: str) -> Path:
    """Take the given folder, else the one in the environment, else one in the workspace."""
    return Path(given or os.environ.get(variable) or workspace() / default).expanduser().resolve()


@dataclass(frozen=True)
class Entry:
    """The folder of one run."""

    folder: Path

    @property
    def key(self) -> str:
        return self.folder.name

    @property
    def record_file(self) -> Path:
        return self.folder / "run.json"

    @property
    def weights_file(self) -> Path:
        return self.folder / "weights.safetensors"

    @property
    def checkpoint_file(self) -> Path:
        return self.folder / "checkpoint.safetensors"

    def snapshot_file(self, epoch: int) -> Path:
        return self.folder / f"epoch-{epoch}.safetensors"

    def measurement_file(self, name: str, identity: Any) -> Path:
        path = self.folder / "measurements" / f"{name}-{digest(identity)}.json"
        # Windows allows no <lambda> in a name, but a store from elsewhere may have one.
        return path if os.path.exists(path) else path.with_name(re.sub("[<>]", "", path.name))

    def lock(self) -> FileLock:
        """Held while writing. The system releases it when its holder dies."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / "lock")

    def record(self) -> dict[str, Any]:
        return read_json(self.record_file) or {}

    def weights(self) -> dict[str, Tensor] | None:
        stored = read_tensors(self.weights_file) if self.record().get("status") == "done" else None
        return stored[0] if stored else None

    def status(self) -> str:
        """Return one of done, diverged, failed, unfinished, damaged and new."""
        status = self.record().get("status", "damaged" if self.record_file.exists() else "new")
        return "damaged" if status == "done" and self.weights() is None else status

    def model(self, run: Run | None = None, epoch: int | None = None) -> nn.Module:
        """Return the trained model, on the CPU and in evaluation mode.

        A user's own needs its `run`. `epoch` picks one of the run's `snapshots`.
        """
        record, weights = self.record(), self.weights()
        if weights is None:
            raise ValueError(f"run {self.key} is {self.status()}; rerun its notebook to train it")
        if run is None and "own" in record:
            raise ValueError(
                f"run {self.key} was built by your own code, which the store does not keep. Use "
                f"`result.model(...)` of its comparison, or load {self.weights_file} yourself."
            )
        if epoch is not None:
            if not (snapshot := read_tensors(self.snapshot_file(epoch))):
                raise ValueError(f"run {self.key} has no weights of epoch {epoch} in {self.folder}")
            weights = snapshot[0]
        run = run or run_from(record["settings"])
        model = run.build(tuple(record["sample_shape"]), record["classes"])
        model.load_state_dict(weights)
        return model.eval()


@dataclass(frozen=True)
class Store:
    folder: Path

    def entry(self, run: Run, data: Data) -> Entry:
        return Entry(self.folder / "runs" / run_key(run, data.train.fingerprint, data.classes))

    def entries(self) -> list[Entry]:
        return [Entry(path.parent) for path in sorted(self.folder.glob("runs/*/run.json"))]

    def find(self, key: str) -> Entry:
        """Return the run whose key starts with `key`."""
        matches = [entry for entry in self.entries() if entry.key.startswith(key.lstrip("#"))]
        if len(matches) != 1:
            raise ValueError(
                f"{len(matches)} runs in {self.folder} have a key that starts with {key!r}; "
                "`stablib runs` lists the keys"
            )
        return matches[0]


def run_key(run: Run, train_data: str, classes: int) -> str:
    """Hash all that decides a run's weights. `train_data` is the fingerprint of its samples."""
    # A subclass has its parent's settings, so only its code tells it apart.
    is_subclass = type(run) not in (MLPRun, VGGRun, VariantRun)
    settings: Any = fingerprint(run) if is_subclass else run.settings()
    if run.architecture is not None:
        settings = [settings, fingerprint(run.architecture)]
    return digest([RECIPE_VERSION, settings, train_data, classes])


def open_store(folder: str | Path | None = None, create: bool = True) -> Store:
    """Open the run store in this folder, or else in `$STABLIB_STORE` or `runs`."""
    folder = chosen_folder(folder, "STABLIB_STORE", "runs")
    marker = read_json(folder / "store.json")
    if create:
        _check_locks(folder)
    if marker is None and create:
        write_json(folder / "store.json", {"format": FORMAT})
    elif marker is not None and marker.get("format") != FORMAT:
        raise ValueError(
            f"the store in {folder} has format {marker.get('format')}, and this stablib reads "
            f"format {FORMAT}. Upgrade stablib, or choose another folder with --store."
        )
    return Store(folder)


def _check_locks(folder: Path) -> None:
    """Without flock, filelock leaves a marker instead, which a killed job never takes away."""
    if sys.platform == "win32":
        return
    import fcntl

    folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        with tempfile.TemporaryFile(dir=folder) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                raise ValueError(
                    f"the file system of {folder} cannot lock files ({error.strerror}), so runs "
                    "could not be shared out or resumed. Choose another folder with --store, or "
                    "have it mounted with flock."
                ) from None
