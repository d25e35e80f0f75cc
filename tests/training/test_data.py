import socket
import struct

import pytest
import torch
from torchvision import datasets

from stablib.training.data import Data, DataUnavailable, Split, load_data, prepared


@pytest.fixture
def host_is_down(monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))  # bound but not listening, so connections are refused
        address = f"http://127.0.0.1:{unused.getsockname()[1]}/"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(datasets.MNIST, "mirrors", [address])
        monkeypatch.setattr(datasets.CIFAR10, "url", address)
        yield


def test_the_offline_digits(tmp_path):
    data = load_data("mnist5k", tmp_path, side=32)
    assert data.train.x.shape == (4000, 1, 32, 32) and data.test.y.bincount().tolist() == [100] * 10
    assert data.train.x.aminmax() == (0, 1)
    assert len(torch.cat([data.train.x, data.test.x]).flatten(1).sum(1).unique()) > 4500


@pytest.mark.parametrize(
    ("name", "remedy"), [("mnist", "MNIST/raw"), ("cifar10", "cifar-10-batches-py")]
)
def test_a_failed_download_says_what_to_put_where(name, remedy, tmp_path, host_is_down):
    with pytest.raises(DataUnavailable, match=remedy) as error:
        load_data(name, tmp_path)
    assert str(tmp_path) in str(error.value)


def test_truncated_files(tmp_path, host_is_down):
    (tmp_path / "MNIST/raw").mkdir(parents=True)
    for split in ("train", "t10k"):
        for kind in ("images-idx3", "labels-idx1"):
            header = struct.pack(">4i", 2051, 10, 28, 28)
            (tmp_path / f"MNIST/raw/{split}-{kind}-ubyte").write_bytes(header + bytes(100))
    (tmp_path / "cifar100_subset.npz").write_bytes(b"PK\x03\x04 cut short")
    for name in ("mnist", "cifar100_subset"):
        with pytest.raises(DataUnavailable, match="damaged") as error:
            load_data(name, tmp_path)
        assert str(tmp_path) in str(error.value)


@pytest.mark.parametrize(
    ("name", "error"), [("mnist_mlp_4x256", 0.0234), ("cifar10_mlp_4x256", 0.5089)]
)
def test_real_data_gives_the_known_test_errors(reference, name, error):
    test = reference.test_images(name)
    wrong = reference.network(name)(test.x).argmax(1) != test.y
    assert wrong.double().mean().item() == pytest.approx(error, abs=1e-4)


def test_the_unused_images_are_none_of_the_subsets():
    whole = Split(torch.arange(100.0)[:, None], torch.arange(100) % 2)
    part = prepared(Data("toy", whole, whole, 2), 30, None, 1)
    assert sorted(torch.cat([part.train.x, part.unused.x])[:, 0].tolist()) == list(range(100))
