"""Notebooks 5 and 6 on other data, and at another radius."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from stablib.replication.lab.session import checked_lab, open_lab
from stablib.replication.report.listings import dry_run
from stablib.replication.study import paper_b, regime_b
from stablib.replication.study.datasets import facts_of
from stablib.training.data import load_data

PIXELS = np.random.default_rng(0).integers(256, size=(40, 28, 28), dtype=np.uint8)
TINY = {"sizes": 8, "epochs": 1, "width": 0.01, "seeds": 0, "decays": 0.01, "test_steps": 1}
TINY |= {"points": 4, "distance_points": 0, "float64": False, "out_dir": "out", "store_dir": "s"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_in_two_classes(root, images):
    for k, image in enumerate(images):
        Path(f"{root}/{k % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"{root}/{k % 2}/{k}.png")


def test_a_users_images_are_trained_judged_and_redrawn_without_their_file():
    np.savez("mine.npz", x=PIXELS[:, :25], y=["cat"] * 30 + ["dog"] * 10)
    values = TINY | {"datasets": "mine.npz"}
    assert "mine.npz n=8" in dry_run([checked_lab("06", values)])
    table = open_lab("06", values)[0].results()["decay_runs"]
    assert set(table["dataset"]) == {"mine.npz"} and set(table["d"]) == {32 * 32}
    assert set(regime_b.constant_error(table)) == {0.25}
    assert {claim.dataset for claim in paper_b.decay_claims(table)} == {"mine.npz"}
    Path("mine.npz").unlink()
    assert open_lab("06", values | {"redraw": True})[0].results()["decay_runs"].equals(table)
    with pytest.raises(ValueError, match="no such file"):
        checked_lab("06", values)


def test_a_folder_is_read_and_other_data_is_refused():
    save_in_two_classes("CIFAR-10", PIXELS)
    table = open_lab("06", TINY | {"datasets": "CIFAR-10"})[0].results()["decay_runs"]
    assert set(table["dataset"]) == {"CIFAR-10/"}
    for x, message in ((PIXELS[:, 0] / 255, "not images"), (PIXELS / 128 - 1, r"in \[0, 1\]")):
        np.savez(name := f"{x.ndim}.npz", x=x, y=np.arange(40) % 2)
        with pytest.raises(ValueError, match=message):
            checked_lab("05", {"datasets": name})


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
    values = TINY | {"datasets": "fashion_mnist", "data_dir": "data", "sizes": 10}
    assert set(open_lab("06", values)[0].results()["decay_runs"]["dataset"]) == {"Fashion-MNIST"}


@pytest.mark.parametrize("step", ["05", "06"])
def test_the_attacks_step_follows_its_radius(step, capfd):
    assert checked_lab(step, {"epsilon": 0.3}).grid.step_size == pytest.approx(0.15)
    grid = checked_lab(step, {"profile": "paper", "device": "cpu", "epsilon": "4/255"}).grid
    assert (grid.epsilon, grid.step_size) == pytest.approx((4 / 255, 1 / 255))
    assert "weaker attack" not in capfd.readouterr().err
    assert checked_lab(step, {"epsilon": 0.3, "step_size": 0.05}).grid.step_size == 0.05
    assert "weaker attack" in capfd.readouterr().err


def test_numbers_are_decimal_and_may_be_fractions():
    assert checked_lab("03", {"widths": "[064, 010]"}).grid.widths == (64, 10)
    assert checked_lab("05", {"radii": "[2/255, 0.1]"}).grid.radii == (2 / 255, 0.1)
    given = checked_lab("05", {"confirmation": "{step_size: 2/255, epochs: 010}"}).grid.confirmation
    assert given == {"step_size": 2 / 255, "epochs": 10}
    assert checked_lab("05", {"slurm": "{time: 1:30:00}"}).settings.slurm == {"time": "1:30:00"}
