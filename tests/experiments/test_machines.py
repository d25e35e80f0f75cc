"""Machines that we do not have, emulated. Nothing here shows that CUDA, MPS or Slurm works."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import ATTACKED, Forward, lin, nine_samples, wait_until
from torch import nn

import stablib
from stablib import measurements
from stablib.engine.attacks import within_radius
from stablib.engine.progress import counted
from stablib.experiments import jobs, slurm, workers
from stablib.experiments.jobs import Job
from stablib.experiments.store import open_store
from stablib.lab import open_lab
from stablib.measurements import vggs
from stablib.report import runner
from stablib.tools.audit.models import _at_any_batch
from stablib.training.data import Data
from stablib.training.loop import start_training
from stablib.training.optim import has_bfloat16
from stablib.training.runs import MLPRun, VariantRun

RUN = MLPRun(dataset="noisy_sphere", n=20, depth=1, width=2, epochs=1)


def test_foolbox_imports_without_git(tmp_path):
    bare = {k: v for k, v in os.environ.items() if not k.startswith("GIT_")} | {
        "PATH": str(tmp_path)
    }
    subprocess.run([sys.executable, "-c", "import stablib, foolbox"], env=bare, check=True)


@pytest.mark.parametrize(
    "fault", ["The NVIDIA driver on your system is too old", "no kernel image"]
)
def test_a_gpu_that_cannot_be_used(fault, monkeypatch, tmp_path, capfd):
    true = torch.ones

    def is_available():
        if "driver" in fault:
            warnings.warn(f"CUDA initialization: {fault}", stacklevel=1)
        return "driver" not in fault

    def ones(*shape, device=None, **rest):
        if device == "cuda":
            raise RuntimeError(fault)
        return true(*shape, device=device, **rest)

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch, "ones", ones)
    workers.gpu_fault.cache_clear()
    try:
        for values, profile in (({}, "paper"), ({"device": "cuda"}, "cpu")):
            with pytest.raises(ValueError, match=fault):
                runner.plan(["03"], values, profile)
        monkeypatch.undo()  # the answer is kept
        open_lab("03", {"store_dir": str(tmp_path), "out_dir": str(tmp_path)}).model(RUN)
        assert fault in next(x for x in capfd.readouterr().err.splitlines() if "on cpu" in x)
    finally:
        workers.gpu_fault.cache_clear()


@pytest.mark.parametrize(
    ("mode", "gigabytes", "threads", "expected"),
    [
        ("Default", 79, 16, 8),
        ("Default", 24, 16, 4),
        ("Default", 79, 2, 2),
        ("Default", 6, 16, 2),
        ("Exclusive_Process", None, 16, None),
    ],
)
def test_runs_share_a_card_only_where_they_can(mode, gigabytes, threads, expected, monkeypatch):
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=mode))
    monkeypatch.setattr(workers, "is_exclusive", workers.is_exclusive.__wrapped__)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (gigabytes * 2**30, None))
    assert workers.shared_workers(torch.device("cuda")) == expected
    if gigabytes is None:  # either a kernel or a look at the memory would open the card
        monkeypatch.setattr(torch, "ones", None)
        assert workers.gpu_fault.__wrapped__() is None


def test_compare_leaves_cudas_random_state_and_names_its_files_for_windows(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "manual_seed_all", None)
    rows = torch.utils.data.TensorDataset(torch.randn(20, 2), torch.arange(20) % 2)

    def compared():
        variants = {"line": lambda width, shape, classes: nn.Linear(2, 2)}
        small = {"seeds": 0, "epochs": 1, "points": 1, "store": tmp_path, "device": "cpu"}
        return stablib.compare(variants, rows, measure=lambda model, data: 7, **small).runs

    assert compared()["lambda"].tolist() == [7]
    assert not any(set(path.name) & set('<>:"|?*') for path in tmp_path.rglob("*"))
    (path,) = tmp_path.rglob("lambda-*")
    path.rename(path.with_name(path.name.replace("lambda", "<lambda>")))  # as a release named it
    assert compared()["lambda"].tolist() == [7] and not path.exists()


def test_training_tunes_cudnn_and_spends_little_on_checkpoints(tmp_path, monkeypatch):
    now, saved, tuned = [0.0], [], set()

    def loss(scores, y):
        now[0] += 10  # an epoch is one step
        tuned.add(torch.backends.cudnn.benchmark)
        return scores.sum()

    def write(path, tensors, history=None):
        now[0] += 1
        saved.append(len(history or ()))

    monkeypatch.setattr(jobs, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(jobs, "write_tensors", write)
    variant = stablib.Variant(lambda *_: nn.Sequential(nn.Flatten(), nn.Linear(1024, 3)), loss)
    setting = {"name": "", "code": "", "dataset": "", "width": 1, "batch_size": 16, "lr": 0.1}
    run = VariantRun(variant=variant, epochs=25, **setting)
    jobs.perform(
        Job(run, open_store(tmp_path), tmp_path, given=nine_samples()), torch.device("cpu")
    )
    assert saved == [1, 11, 21, 0] and tuned == {True} and not torch.backends.cudnn.benchmark


def test_a_runs_measurements_attack_each_image_once(monkeypatch):
    attacked, true = [], vggs._pgd
    monkeypatch.setattr(
        vggs, "_pgd", lambda m, x, y, **k: attacked.append(len(x)) or true(m, x, y, **k)
    )
    data = Data("toy", nine_samples().train, nine_samples().test, 3)
    model, attack = ATTACKED.build((1, 32, 32), 3).eval(), {"epsilon": 0.1, "steps": 2}
    alone = measurements.complexity_bounds(model, data, **attack, points=9)
    measurements.gaps_and_norms(model, data, **attack, points=9)
    measurements.attack_comparison(model, data, **attack, points=2)
    assert attacked == [9, 9]
    model[-1].bias.data[0] += 1
    assert measurements.complexity_bounds(model, data, **attack, points=9) != alone


def test_an_export_is_checked_without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    model = Forward(lambda _, x: x * len(x) if torch.backends.cudnn.allow_tf32 else x)
    assert not _at_any_batch("net", model, model, torch.ones(2, 3)).notes


def test_a_card_that_only_emulates_bfloat16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation
    )
    assert not has_bfloat16(torch.device("cuda"))


def test_a_recurrent_layer_is_put_in_the_mode_that_cudnn_can_differentiate():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(2, 3, 2, dropout=0.5, batch_first=True)

        def forward(self, x):
            assert self.lstm.training or not x.requires_grad
            return self.lstm(x)[0][:, -1]

    x = torch.randn(3, 4, 2)
    assert (stablib.pgd(Recurrent(), x, [0] * 3, epsilon=0.1, step_size=0.1, steps=1) != x).any()


def test_a_model_on_mps_is_measured_on_the_cpu():
    class OnMPS(nn.Sequential):
        moved = False

        def parameters(self):
            return (
                super().parameters()
                if self.moved
                else [SimpleNamespace(device=torch.device("mps"))]
            )

        def cpu(self):
            self.moved = True
            return self

    model = OnMPS(lin())
    result = stablib.measure_stability(model, torch.tensor([[0.5, 1]]))
    assert result.lower == pytest.approx(0.5) and not model.moved


def test_each_run_is_compiled(monkeypatch):
    graphs = []
    loss = torch.compile(within_radius.log_odds_against, backend=lambda g, _: graphs.append(g) or g)
    monkeypatch.setattr(within_radius, "_compiled_loss", lambda _: loss)
    monkeypatch.setattr(torch._dynamo.config, "recompile_limit", 1)
    data = nine_samples()
    for depth in (11, 13):
        before = len(graphs)
        trainer = start_training(replace(ATTACKED, depth=depth), data, compiled=True)
        trainer.step(data.train.x, data.train.y, torch.Generator())
        assert len(graphs) > before


def test_a_slurm_job_that_fails_before_its_work_gives_its_own_exception(tmp_path, monkeypatch):
    task = SimpleNamespace(
        job_id="7_0",
        paths=SimpleNamespace(result_pickle=tmp_path, stderr="7_0_log.err"),
        stderr=lambda: "Traceback\nModuleNotFoundError: No module named 'torch'\n",
    )
    executor = SimpleNamespace(update_parameters=dict, map_array=lambda *_: [task])
    monkeypatch.setattr(slurm.submitit, "SlurmExecutor", lambda *_, **__: executor)
    with pytest.raises(RuntimeError, match="No module named 'torch'"):
        slurm.run_on_slurm([Job(RUN, open_store(tmp_path), tmp_path)], "cpu", {})


def test_a_file_system_without_flock_is_refused(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(ValueError, match=r"cannot lock.*--store"):
        open_store(tmp_path)


# nbclient looks for its kernel once a second. The pause has it look after the kernel is gone.
SLOW_TO_CLEAN_UP = """
import asyncio, signal, sys
from jupyter_client import AsyncKernelManager
from stablib.cli import main

async def slowly(manager, clean_up=AsyncKernelManager.cleanup_resources):
    await asyncio.sleep(2)
    await clean_up(manager)

AsyncKernelManager.cleanup_resources = slowly
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(main())
"""


@pytest.mark.slow
def test_ctrl_c_gives_the_message_alone(tmp_path):
    arguments = "run 03 --profile quick -p widths 1 -p epochs 9999 --workers 2 --out o --store s"
    with subprocess.Popen(
        [sys.executable, "-c", SLOW_TO_CLEAN_UP, *arguments.split()],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        wait_until(lambda: any(tmp_path.glob("s/runs/*/run.json")))
        os.killpg(process.pid, signal.SIGINT)
        lines = process.communicate(timeout=60)[1].splitlines()
    said = [line for line in lines if not line.startswith("[stablib]")]
    assert process.returncode == 130 and said == ["stablib: interrupted; the same command resumes"]


@pytest.mark.parametrize("machine", ["reaches the index", "does not", "has a driver"])
def test_the_cpu_build_is_tried_first_and_never_needed(machine, tmp_path):
    if sys.platform != "linux" or Path("/dev/nvidiactl").exists():
        pytest.skip("the choice is made on Linux without a driver")
    (tools := tmp_path / "bin").mkdir()
    fails = "case $* in *index-url*) exit 1;; esac" * (machine == "does not")
    scripts = {"pip": f'echo "$*" >>{tmp_path}/log\n{fails}', "uname": "echo Linux", "touch": ""}
    for name, body in (scripts | ({"nvidia-smi": ""} if "driver" in machine else {})).items():
        (tools / name).write_text(f"#!/bin/sh\n{body}\n")
        (tools / name).chmod(0o755)
    command = [shutil.which("make"), f"VENV={tmp_path}", "PYTHON=touch", f"{tmp_path}/.installed"]
    subprocess.run(command, cwd=Path(__file__).parents[2], env={"PATH": str(tools)}, check=True)
    *first, last = (tmp_path / "log").read_text().splitlines()
    assert "--editable" in last and len(first) == (machine != "has a driver")


def test_nested_progress_is_in_plain_lines(capfd):
    for _ in counted("outer", range(2), seconds=0):
        list(counted("inner", range(2), seconds=0))
    lines = capfd.readouterr().err.splitlines()
    assert len(lines) > 4 and all(line.endswith(" left") for line in lines)
