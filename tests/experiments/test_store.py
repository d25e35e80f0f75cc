import errno
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import wait_until

from stablib import measurements
from stablib.cli import main
from stablib.engine.attacks import within_radius
from stablib.engine.files import read_json, write_json
from stablib.experiments import jobs as experiments
from stablib.experiments.jobs import Job, Measurement
from stablib.experiments.store import open_store
from stablib.experiments.workers import run_locally, worker_devices
from stablib.lab import open_lab
from stablib.training.data import Split
from stablib.training.runs import MLPRun, VGGRun

CPU = torch.device("cpu")
MLP = MLPRun(
    dataset="noisy_sphere", n=400, depth=3, width=8, epochs=2, batch_size=50, target_accuracy=1
)
ACCURACIES = Measurement(measurements.accuracies)
SWEEP = """import pickle, signal, sys, torch
from stablib.experiments.workers import run_locally
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
torch.set_num_threads(1)
run_locally(pickle.load(sys.stdin.buffer), [torch.device("cpu")])"""


@pytest.fixture
def job(tmp_path):
    return Job(MLP, open_store(tmp_path / "store"), tmp_path, ACCURACIES, checkpoint_seconds=0)


def start(jobs):
    process = subprocess.Popen(
        [sys.executable, "-c", SWEEP], stdin=subprocess.PIPE, stderr=subprocess.PIPE
    )
    process.stdin.write(pickle.dumps(jobs))
    process.stdin.flush()
    return process


def work(capfd, *jobs):
    capfd.readouterr()
    run_locally(jobs, [CPU])
    return capfd.readouterr().err


def test_a_rerun_does_nothing_and_a_new_measurement_does_not_retrain(job, capfd):
    assert "training" in work(capfd, job) and work(capfd, job) == ""
    for points in (4, 5):
        log = work(
            capfd,
            replace(job, measurement=Measurement(measurements.accuracy_curves, {"points": points})),
        )
        assert "measuring" in log and "training" not in log


def test_everything_that_affects_training_is_in_the_key(job):
    changes = {
        "n": 200,
        "seed": 1,
        "depth": 2,
        "width": 9,
        "epochs": 3,
        "batch_size": 40,
        "lr": 0.1,
    }
    changes |= {
        "mixed_precision": True,
        "draw_subset": True,
        "float64": True,
        "target_accuracy": 0.9,
        "batch_norm": False,
        "sharpness": "sam",
        "rho": 1,
        "network": "step",
        "to_the_cap": True,
        "exact_statistics": True,
        "architecture": lambda *_: None,
    }
    assert changes.keys() == vars(MLP).keys() - {"dataset"}
    keys = {replace(job, run=replace(MLP, **{k: v})).entry.key for k, v in changes.items()}
    x = job.data.train.x.clone()
    x[7, 3] += 1e-3
    keys.add(job.store.entry(MLP, replace(job.data, train=Split(x, job.data.train.y))).key)
    assert len(keys | {job.entry.key}) == len(changes) + 2
    assert replace(job, run=replace(MLP, target_accuracy=1.0)).entry == job.entry


@pytest.mark.slow
def test_real_kills_resume_to_the_same_weights(job, tmp_path):
    runs = {
        "muon": (replace(MLP, epochs=40), signal.SIGKILL),
        "sam": (replace(MLP, epochs=30, sharpness="sam", rho=0.05), signal.SIGINT),
        "sgd": (
            VGGRun(
                dataset="mnist5k",
                n=40,
                width=1 / 16,
                epochs=8,
                batch_size=10,
                lr=0.01,
                augment=True,
                epsilon=0.1,
                step_size=0.05,
                attack_steps=1,
            ),
            signal.SIGKILL,
        ),
    }
    jobs = [replace(job, run=run, measurement=None) for run, _ in runs.values()]
    unbroken = [replace(each, store=open_store(tmp_path / "unbroken")) for each in jobs]
    reference_run, log = start(unbroken), ""
    for each, (_, kill) in zip(jobs, runs.values(), strict=True):
        process = start(jobs)
        wait_until(each.entry.checkpoint_file.exists)
        process.send_signal(kill)
        log += process.communicate()[1].decode()
        assert process.returncode != 0 and each.entry.status() == "unfinished"
    log += start(jobs).communicate()[1].decode()
    reference_run.communicate()
    assert log.count("resuming after epoch") == 3
    for resumed, whole in zip(jobs, unbroken, strict=True):
        assert resumed.entry.record()["weights_sha256"] == whole.entry.record()["weights_sha256"]
        assert not resumed.entry.checkpoint_file.exists()


@pytest.mark.slow
def test_two_processes_share_the_work(job):
    jobs = [replace(job, run=replace(MLP, seed=seed, epochs=30)) for seed in range(4)]
    log = "".join(process.communicate()[1].decode() for process in [start(jobs), start(jobs)])
    assert log.count(": training") == log.count(": measuring") == 4
    assert not any(each.problem() for each in jobs)


def test_workers(job, capfd, monkeypatch):
    jobs = [replace(job, run=replace(MLP, seed=seed)) for seed in range(3)]
    run_locally(jobs, worker_devices(CPU, 2))
    assert capfd.readouterr().err.count(": training") == 3 and not any(
        each.problem() for each in jobs
    )
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [d.index for d in worker_devices(torch.device("cuda"))] == [0, 1]
    assert [d.index for d in worker_devices(torch.device("cuda:1"), 2)] == [1, 1]


@pytest.mark.parametrize(
    ("pattern", "retrains"), [("weights.*", True), ("run.json", True), ("measurements/*", False)]
)
def test_a_truncated_file_is_redone(job, capfd, pattern, retrains):
    work(capfd, job)
    rows, (path,) = job.stored_rows(), job.entry.folder.glob(pattern)
    path.write_bytes(path.read_bytes()[:-20])
    assert job.problem()
    assert ("training" in work(capfd, job)) == retrains and job.stored_rows() == rows


def test_a_flipped_bit_and_a_damaged_checkpoint_are_noticed(job, capfd):
    work(capfd, job)
    content = bytearray(job.entry.weights_file.read_bytes())
    content[-5] ^= 1
    job.entry.weights_file.write_bytes(content)
    job.entry.checkpoint_file.write_bytes(content[:100])
    assert (
        job.entry.status() == "damaged" and ": training" in work(capfd, job) and not job.problem()
    )


def test_a_full_disk_leaves_earlier_results_whole(job, capfd, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    work(capfd, job)
    before, later = job.entry.record(), replace(job, run=replace(MLP, seed=1))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "No space left" in work(capfd, later)
        with pytest.raises(OSError):
            write_json(job.entry.record_file, {})
    assert (
        job.entry.record() == before
        and not job.problem()
        and not list(job.store.folder.rglob("*.tmp"))
    )
    work(capfd, later)
    assert not later.problem()


def test_diverged_and_failed_runs_are_recorded_and_the_sweep_goes_on(tmp_path, monkeypatch, capsys):
    def out_of_memory(run, *rest):
        if run.seed == 1:
            raise MemoryError("too wide")
        return start_training(run, *rest)

    start_training, store = experiments.start_training, str(tmp_path / "store")
    values = {"store_dir": store, "out_dir": str(tmp_path), "device": "cpu", "float64": False}
    lab = open_lab("03", values)
    runs = [replace(MLP, lr=1e30, batch_norm=False), replace(MLP, seed=1), MLP]
    with monkeypatch.context() as patch:
        patch.setattr(experiments, "start_training", out_of_memory)
        assert lab.measure("t", runs, measurements.accuracies)["seed"].tolist() == [0]
        with pytest.raises(RuntimeError, match="too wide"):
            lab.measure("t", runs[1:2], measurements.accuracies)
    assert capsys.readouterr().out.count("Missing from the figures") == 2
    assert (
        main(["runs", "--store", store]) == 0 and "MemoryError: too wide" in capsys.readouterr().out
    )
    assert lab.measure("t", runs, measurements.accuracies)["seed"].tolist() == [1, 0]
    saved = pd.read_csv(tmp_path / "tables" / "t.csv")
    assert saved["status"].tolist() == ["diverged", "done", "done"]


def test_files_are_strict_json(tmp_path):
    write_json(tmp_path / "a.json", {"values": [1.5, float("inf")]})
    json.loads((tmp_path / "a.json").read_text(), parse_constant=pytest.fail)
    assert read_json(tmp_path / "a.json") == {"values": [1.5, float("inf")]}


def test_a_newer_format_is_refused(tmp_path):
    write_json(tmp_path / "store.json", {"format": 99})
    with pytest.raises(ValueError, match="format 99"):
        open_store(tmp_path)


def test_a_store_of_format_1_still_opens(tmp_path, capfd):
    """tests/stores/1 was written by the release that introduced the format. Never rewrite it."""
    store = open_store(
        shutil.copytree(Path(__file__).parents[1] / "stores" / "1", tmp_path / "store")
    )
    runs = [
        MLPRun(dataset="mnist5k", n=100, depth=2, width=2, epochs=2),
        VGGRun(
            dataset="mnist5k",
            n=20,
            width=0.004,
            epochs=1,
            epsilon=0.1,
            step_size=0.1,
            attack_steps=1,
        ),
    ]
    for job in (Job(run, store, tmp_path, ACCURACIES) for run in runs):
        assert work(capfd, job) == ""
        assert job.stored_rows() == measurements.accuracies(job.entry.model(), job.data)


def test_an_edited_number_is_measured_again(job, capfd):
    work(capfd, job)
    rows, (path,) = job.stored_rows(), job.entry.folder.glob("measurements/*.json")
    write_json(path, read_json(path) | {"rows": [rows[0] | {"test_accuracy": 0.999}]})
    assert "measuring" in work(capfd, job) and job.stored_rows() == rows


def test_a_long_measurement_goes_on_where_it_was_stopped(job, capfd, monkeypatch):
    run = VGGRun(dataset="mnist5k", n=20, width=1 / 32, epochs=1)
    attack = Measurement(measurements.gaps_and_norms, {"epsilon": 0.1, "steps": 1, "points": 12})
    whole, stopped = (
        replace(job, run=run, measurement=attack, store=open_store(job.data_dir / name))
        for name in "ab"
    )
    monkeypatch.setattr(within_radius, "batches", lambda x: (slice(i, i + 3) for i in (0, 3, 6, 9)))
    work(capfd, whole)
    true, calls = within_radius.ascend, []

    def limited(*given, **named):
        calls.append(1)
        if len(calls) % 4 == 0:  # so no attempt gets through all eight parts
            raise KeyboardInterrupt
        return true(*given, **named)

    monkeypatch.setattr(within_radius, "ascend", limited)
    monkeypatch.setattr(
        measurements.vggs, "_attacks", lambda *_: []
    )  # a new process remembers none
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            work(capfd, stopped)
    work(capfd, stopped)
    assert stopped.stored_rows() == whole.stored_rows() is not None and len(calls) == 8 + 2
    assert [path.suffix for path in (stopped.entry.folder / "measurements").iterdir()] == [".json"]


def test_a_subclass_has_a_key_of_its_own(job, capfd):
    def subclass(activation):
        class Mine(MLPRun):
            def _architecture(self, sample_shape, classes):
                return torch.nn.Sequential(
                    super()._architecture(sample_shape, classes), activation()
                )

        return replace(job, run=Mine(**vars(MLP)))

    mine = subclass(torch.nn.Tanh)
    work(capfd, mine)
    assert mine.problem() is None and job.entry.status() == "new"
    assert subclass(torch.nn.Tanh).entry == mine.entry != subclass(torch.nn.ELU).entry
    with pytest.raises(ValueError, match="your own code"):
        mine.entry.model()
