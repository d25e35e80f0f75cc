"""Notebooks 5 and 6 on other data, and at another radius."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest
from notebook_cells import run_cells
from PIL import Image

from stablib.lab.datasets import facts_of
from stablib.training.data import load_data

PIXELS = np.random.default_rng(0).integers(256, size=(40, 28, 28), dtype=np.uint8)
TINY = {"sizes": [8], "epochs": 1, "width": 0.01, "seeds": [0], "decays": [0.0005], "points": 4}
TINY |= {"float64": False, "out_dir": "out", "store_dir": "s"}


def table_of(name, **values):
    return run_cells("06", **TINY | values, datasets=[name])["table"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_in_two_classes(root, images):
    for k, image in enumerate(images):
        Path(f"{root}/{k % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"{root}/{k % 2}/{k}.png")


def test_a_users_images_are_trained_judged_and_redrawn_without_their_file():
    np.savez("mine.npz", x=PIXELS[:, :25], y=["cat"] * 30 + ["dog"] * 10)
    table = table_of("mine.npz")
    assert set(table["dataset"]) == {"mine.npz"} and set(table["d"]) == {32 * 32}
    assert set(table["constant_error"]) == {0.25}
    Path("mine.npz").unlink()
    assert table_of("mine.npz", redraw=True).equals(table)
    with pytest.raises(ValueError, match="no file or folder"):
        table_of("mine.npz")


def test_a_folder_is_read_and_other_data_is_refused():
    save_in_two_classes("CIFAR-10", PIXELS)
    table = table_of("./CIFAR-10")
    assert set(table["dataset"]) == {"CIFAR-10/"}
    for x, message in ((PIXELS[:, 0] / 255, "not images"), (PIXELS / 128 - 1, r"in \[0, 1\]")):
        np.savez(name := f"{x.ndim}.npz", x=x, y=np.arange(40) % 2)
        with pytest.raises(ValueError, match=message):
            table_of(name)


def test_a_folder_is_read_again_when_its_images_are_replaced():
    for side, saved_at in ((28, 3e9), (14, 4e9)):
        save_in_two_classes("mine", PIXELS[:, :side, :side])
        for path in Path("mine").rglob("*.png"):
            os.utime(path, (saved_at, saved_at))
        assert facts_of("./mine").shape[1:] == (side, side)


def test_fashion_mnist_is_read_as_torchvision_keeps_it():
    (raw := Path("data/FashionMNIST/raw")).mkdir(parents=True)
    for part in ("train", "t10k"):
        header = struct.pack(">4i", 2051, *PIXELS.shape)
        (raw / f"{part}-images-idx3-ubyte").write_bytes(header + PIXELS.tobytes())
        labels = struct.pack(">2i", 2049, 40) + bytes(k % 10 for k in range(40))
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(labels)
    assert np.allclose(
        load_data("fashion_mnist", raw.parents[1].resolve()).test.x[:, 0], PIXELS / 255
    )
    table = table_of("fashion_mnist", data_dir="data", sizes=[10])
    assert set(table["dataset"]) == {"Fashion-MNIST"}


@pytest.mark.parametrize("step", ["05", "06"])
def test_the_attacks_step_follows_its_radius(step):
    names = run_cells(step, "experiment", epsilon=0.3, dry_run=True, only_checks=True)
    assert names["runs"][-1].step_size == pytest.approx(0.15)
