"""Result tables stand in for the store, so a sweep can move between machines."""

import shutil
from dataclasses import replace
from functools import partial

import pandas as pd
import pytest
from helpers import wait_until
from notebook_cells import run_cells
from torch import nn

from stablib import measurements
from stablib.experiments import jobs
from stablib.lab import PUBLISHED, open_lab, sweep
from stablib.training import models
from stablib.training.runs import MLPRun, VGGRun

RUNS = [MLPRun(dataset="noisy_sphere", n=40, depth=1, width=4, epochs=2, seed=s) for s in range(3)]


@pytest.fixture
def on(tmp_path):
    """A lab on a machine of that name, which has a store of its own."""

    def lab(machine, out="out", **values):
        folders = {"store_dir": f"{tmp_path}/{machine}", "out_dir": f"{tmp_path}/{out}"}
        return open_lab("03", folders | {"device": "cpu"} | values)

    return lab


@pytest.fixture
def no_training(monkeypatch, tmp_path):
    """Returns the runs that were sent to be trained, and folders with no data set in them."""
    sent = []
    monkeypatch.setattr(sweep, "perform_all", lambda jobs, _: sent.extend(j.run for j in jobs))
    return sent, {name: str(tmp_path / name) for name in ("data_dir", "out_dir", "store_dir")}


def accuracies(lab, runs=RUNS):
    return lab.measure("a", runs, measurements.accuracies)


def trained(capfd):
    return capfd.readouterr().err.count(": training")


@pytest.mark.parametrize("step", ["02", "03", "04", "05", "06", "11", "12", "14", "15"])
def test_by_default_a_notebook_finds_the_published_rows_without_any_data(step, no_training):
    sent, folders = no_training
    lab = run_cells(step, "experiment", **folders)["lab"]
    assert not sent and not lab.data_dir.exists()
    for path in lab.out_dir.glob("tables/*.csv"):  # so every key and result id is as published
        assert path.read_text() == (PUBLISHED / "tables" / path.name).read_text(), path.name


def test_a_changed_value_trains_only_what_is_missing_after_saying_so(reference, no_training, capfd):
    sent, folders = no_training
    del folders["data_dir"]
    run_cells("06", "experiment", decays=[0.0, 0.002], seeds=[0], **folders)
    assert {(run.weight_decay, run.seed) for run in sent} == {(0.002, 0)}
    assert "decay_runs: 1 of 2 runs are missing, which takes about" in capfd.readouterr().err


def test_retrain_takes_no_published_row_even_from_an_earlier_copy(no_training):
    sent, folders = no_training
    run_cells("02", "experiment", widths=[8], seeds=[0], **folders)
    with pytest.raises(RuntimeError, match="no run gave a result"):
        run_cells("02", "experiment", widths=[8], seeds=[0], retrain=True, **folders)
    assert len(sent) == 1


def test_a_published_network_is_measured_without_training(reference, on, capfd):
    run = MLPRun(dataset="cifar10", width=128, epochs=300, exact_statistics=True)
    table = on("ours").measure("mine", [run], lambda model, data: {"layers": len(model)})
    published = pd.read_csv(PUBLISHED / "tables" / "mlp_runs.csv").merge(table[["run"]])
    assert trained(capfd) == 0 and table["layers"].item() == 14
    assert table["test_accuracy"].item() == pytest.approx(published["test_accuracy"].item(), 1e-3)


def test_an_interrupted_sweep_goes_on_from_its_table_with_an_empty_store(on, capfd, monkeypatch):
    def interrupted(run, *rest):
        if run.seed == 2:
            raise KeyboardInterrupt
        return start_training(run, *rest)

    start_training = jobs.start_training
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(jobs, "start_training", interrupted)
        accuracies(on("first"))
    capfd.readouterr()
    resumed = accuracies(on("second"))
    assert trained(capfd) == 1
    pd.testing.assert_frame_equal(resumed, accuracies(on("third", out="other")))


def test_a_table_is_written_while_its_sweep_runs(on, monkeypatch):
    def waiting(run, *rest):
        if run.seed == 2:
            wait_until(lambda: path.exists() and path.read_text().count(",done,") == 2, 20)
        return start_training(run, *rest)

    start_training, path = jobs.start_training, on("first").out_dir / "tables" / "a.csv"
    monkeypatch.setattr(jobs, "start_training", waiting)
    monkeypatch.setattr(sweep, "SAVE_SECONDS", 0.05)
    assert len(accuracies(on("first"))) == 3


def test_another_key_or_measurement_does_not_count(on, capfd):
    on("first").measure("b", RUNS[:1], measurements.accuracy_curves, points=2)
    capfd.readouterr()
    on("second").measure("b", RUNS[:1], measurements.accuracy_curves, points=3)
    assert trained(capfd) == 1
    on("third").measure("b", [replace(RUNS[0], lr=0.01)], measurements.accuracy_curves, points=3)
    assert trained(capfd) == 1


def test_rows_from_elsewhere_merge_and_keep_their_hardware(on, capfd, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(jobs, "machine", lambda device: "A card, 2 of them")
        accuracies(on("theirs", out="theirs_out", mixed_precision=True), RUNS[1:])
    shutil.copytree(tmp_path / "theirs_out" / "tables", tmp_path / "out" / "tables" / "theirs")
    (tmp_path / "out" / "tables" / "empty.csv").touch()
    capfd.readouterr()
    table = accuracies(on("ours"))
    assert trained(capfd) == 1
    assert table["precision"].tolist() == ["float32", "bfloat16", "bfloat16"]
    assert (table["hardware"] == "A card, 2 of them").tolist() == [False, True, True]
    accuracies(on("ours", mixed_precision=False))
    assert trained(capfd) == 2  # a precision that was asked for is not traded for another


def test_rows_survive_being_displaced_again_and_again(on, capfd):
    for k, machine in enumerate("abc"):
        assert accuracies(on(machine), RUNS[k : k + 1])["seed"].tolist() == [k]
    capfd.readouterr()
    assert accuracies(on("d"))["seed"].tolist() == [0, 1, 2] and trained(capfd) == 0


def test_runs_that_differ_unseen_get_a_column_and_repeats_count_once(on):
    runs = [RUNS[0], RUNS[0], replace(RUNS[0], batch_size=8)]
    assert accuracies(on("a"), runs)["batch_size"].tolist() == [256, 8]
    assert "batch_size" not in accuracies(on("a"))


def test_a_setting_may_depend_on_the_run(on):
    table = on("a").measure("b", RUNS[:2], measurements.high_effort, points=lambda r: r.seed + 1)
    assert table["points"].tolist() == [1, 2]


def usual(width, sample_shape, classes, activation=nn.ReLU, edit=None):
    model = models.mlp(sample_shape[0], width, 1, classes, activation=activation)
    if edit:
        edit(model)
    return model


@pytest.mark.parametrize(
    ("change", "is_the_same"),
    [
        ({}, True),
        ({"activation": nn.Tanh}, False),
        ({"edit": lambda model: nn.init.zeros_(model[1].bias)}, False),
        ({"edit": lambda model: model[1].requires_grad_(False)}, False),
        ({"edit": lambda model: setattr(model[2], "momentum", 0.5)}, False),
        ({"edit": lambda model: model[3].register_forward_hook(lambda *io: 2 * io[2])}, False),
    ],
)
def test_an_architecture_in_a_cell_keeps_the_rows_only_of_the_same_network(on, change, is_the_same):
    runs = [RUNS[0], replace(RUNS[0], architecture=partial(usual, **change))]
    keys = {accuracies(on("a"), [run])["run"].item() for run in runs}
    assert (len(keys) == 1) == is_the_same


def test_snapshots_are_measured_as_the_weights_of_their_epochs(on):
    run = VGGRun(dataset="mnist5k", n=20, width=0.01, epochs=3, lr=0.01, snapshots=(1, 3))
    lab = on("a", mixed_precision=False)
    table = lab.measure("e", [run], measurements.weight_norms, over_epochs=True)
    curves = lab.norm_curves("n", [run]).set_index("epoch").filter(like="norm_").prod(axis=1)
    assert table["epoch"].tolist() == [1, 3]
    assert list(10 ** table["log10_frobenius"]) == pytest.approx(list(curves[[1, 3]]), rel=1e-4)
