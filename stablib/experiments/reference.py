"""Trained networks with known figures, for tests and benchmarks. They are not part of stablib."""

import os
import runpy
from pathlib import Path

from torch import nn

from stablib.experiments.store import chosen_folder
from stablib.training.data import Split, load_data, needs_download

__all__ = ["hard_rows", "network", "test_images", "unavailable"]

VARIABLE = "STABLIB_REFERENCE"


def unavailable() -> str | None:
    """Say why the reference networks and their data cannot be used, or None if they can."""
    if not os.environ.get(VARIABLE) or not _loader().exists():
        return f"{VARIABLE} does not name a folder with reference_nets.py"
    if any(needs_download(name, _data_dir()) for name in ("mnist", "cifar10")):
        return "STABLIB_DATA does not name a folder with MNIST and CIFAR-10"
    return None


def network(name: str) -> nn.Module:
    """Load a reference network by its name."""
    return runpy.run_path(str(_loader()))["load"](name)


def hard_rows() -> list[int]:
    """Return the test images that mnist_cnn_hard gets wrong within 0.3, though attacks miss it."""
    return runpy.run_path(str(_loader()))["HARD_ROWS"]


def test_images(name: str, count: int | None = None) -> Split:
    """Return the first test images of the network's data set, in the shape that it takes."""
    test = load_data(name.split("_")[0], _data_dir()).test.head(count)
    return Split(test.x.flatten(1), test.y) if "mlp" in name else test


def _loader() -> Path:
    return Path(os.environ[VARIABLE]) / "reference_nets.py"


def _data_dir() -> Path:
    return chosen_folder(None, "STABLIB_DATA", "data")
