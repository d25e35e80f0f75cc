"""Result tables stand in for the store, so a sweep can move between machines."""

import shutil
from dataclasses import replace

import pandas as pd
import pytest
from helpers import wait_until

from stablib import measurements
from stablib.experiments import jobs
from stablib.experiments.jobs import Measurement
from stablib.replication.lab import session
from stablib.replication.lab.session import checked_lab, open_lab
from stablib.replication.report.listings import dry_run
from stablib.replication.study.sweeps import Sweep, history
from stablib.training.runs import MLPRun

RUNS = [MLPRun(dataset="noisy_sphere", n=40, depth=1, width=4, epochs=2, seed=s) for s in range(3)]
ACCURACIES = Measurement(measurements.accuracies)


def sweeps(runs=RUNS, points=2):
    curves = Measurement(measurements.accuracy_curves, {"points": points})
    return {"a": Sweep(runs, ACCURACIES), "b": Sweep(runs, curves), "c": Sweep(runs, history)}


@pytest.fixture
def on(tmp_path):
    """A lab on a machine of that name, which has a store of its own."""

    def lab(machine, out="out", **values):
        folders = {"store_dir": f"{tmp_path}/{machine}", "out_dir": f"{tmp_path}/{out}"}
        return checked_lab("03", folders | {"device": "cpu", "float64": False} | values)

    return lab


def trained(capfd):
    return capfd.readouterr().err.count(": training")


def test_an_interrupted_sweep_goes_on_from_its_tables_with_an_empty_store(on, capfd, monkeypatch):
    def interrupted(run, *rest):
        if run.seed == 2:
            raise KeyboardInterrupt
        return start_training(run, *rest)

    start_training = jobs.start_training
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(jobs, "start_training", interrupted)
        on("first").measure_all(sweeps())
    capfd.readouterr()
    resumed = on("second").measure_all(sweeps())
    assert trained(capfd) == 1
    for name, whole in on("third", out="other").measure_all(sweeps()).items():
        same = whole.columns.drop("seconds", errors="ignore")
        pd.testing.assert_frame_equal(resumed[name][same], whole[same])


def test_tables_are_written_while_the_sweep_runs(on, monkeypatch):
    def waiting(run, *rest):
        if run.seed == 2:
            wait_until(lambda: path.exists() and path.read_text().count(",done,") == 2, 20)
        return start_training(run, *rest)

    start_training, path = jobs.start_training, on("first").out_dir / "tables" / "a.csv"
    monkeypatch.setattr(jobs, "start_training", waiting)
    monkeypatch.setattr(session, "SAVE_SECONDS", 0.05)
    assert set(on("first").measure_all(sweeps())["a"]["status"]) == {"done"}


def test_another_key_or_measurement_does_not_count(on, capfd):
    on("first").measure_all(sweeps(RUNS[:1]))
    capfd.readouterr()
    on("second").measure_all(sweeps(RUNS[:1], points=3))
    assert trained(capfd) == 1
    on("third").measure_all(sweeps([replace(RUNS[0], lr=0.01)], points=3))
    assert trained(capfd) == 1


def test_rows_from_elsewhere_merge_and_keep_their_hardware(on, capfd, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(jobs, "machine", lambda device: "A card, 2 of them")
        on("theirs", out="theirs_out", mixed_precision=True).measure_all(sweeps(RUNS[1:]))
    shutil.copytree(tmp_path / "theirs_out" / "tables", tmp_path / "out" / "tables" / "theirs")
    (tmp_path / "out" / "tables" / "empty.csv").touch()
    capfd.readouterr()
    table = on("ours").measure_all(sweeps())["a"]
    assert trained(capfd) == 1
    assert table["precision"].tolist() == ["float32", "bfloat16", "bfloat16"]
    assert (table["hardware"] == "A card, 2 of them").tolist() == [False, True, True]
    on("ours", mixed_precision=False).measure_all(sweeps())
    assert trained(capfd) == 2  # a precision that was asked for is not traded for another


def test_rows_that_exist_nowhere_else_survive_being_displaced(on, capfd):
    on("first").measure_all(sweeps(RUNS[:1]))
    on("second").measure_all(sweeps(RUNS[1:2]))
    capfd.readouterr()
    assert on("third").measure_all(sweeps(RUNS[:2]))["a"]["seed"].tolist() == [0, 1]
    assert trained(capfd) == 0


def test_a_changed_grid_keeps_the_rows_that_it_shares(tmp_path, capfd):
    values = {"out_dir": str(tmp_path), "device": "cpu", "workers": 1, "n": 20, "epochs": 1}
    values |= {"depths": 1, "seeds": 0, "float64": None}
    for step, widths in enumerate(([2, 3], [3, 4], [2, 3, 4])):
        lab = open_lab("03", values | {"widths": widths, "store_dir": f"{tmp_path}/{step}"})[0]
        assert dry_run([lab]).count("in tables") == (0, 1, 3)[step]
        assert lab.results()["mlp_runs"]["width"].tolist() == widths
        assert trained(capfd) == (2, 1, 0)[step]


def test_a_separate_table_trains_a_run_again_and_leaves_its_other_rows(on, capfd):
    first = on("first").measure_all(sweeps(RUNS[:1]))
    extra = Measurement(measurements.accuracy_curves, {"points": 3})
    capfd.readouterr()
    with_bonus = sweeps(RUNS[:2]) | {"d": Sweep(RUNS[:2], extra, kind="bonus")}
    assert set(on("second").measure_all(with_bonus)["d"]["seed"]) == {1} and trained(capfd) == 1
    with_separate = sweeps(RUNS[:2]) | {"d": Sweep(RUNS[:2], extra, kind="separate")}
    tables = on("third").measure_all(with_separate)
    progress = capfd.readouterr().err
    assert set(tables["d"]["seed"]) == {0, 1} and progress.count(": training") == 1
    assert progress.count(": measuring") == 1
    pd.testing.assert_frame_equal(tables["c"].query("seed == 0"), first["c"])


def test_a_part_can_be_run_while_a_table_holds_only_runs_that_have_not_started(tmp_path):
    folders = {"out_dir": str(tmp_path), "store_dir": f"{tmp_path}/store"}
    lab = open_lab("03", folders | {"device": "cpu"})[0]
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables" / "later.csv").write_text("run,status,result\n#0,new,#1\n")
    planned = {"a": Sweep(RUNS[:1], ACCURACIES), "later": Sweep(RUNS[1:], ACCURACIES)}
    tables = lab.measure_all(planned, RUNS[:1])
    assert [set(table["status"]) for table in tables.values()] == [{"done"}, {"new"}]
