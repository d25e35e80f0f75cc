"""What the owner of a GPU runs first, as far as that can be tried without one."""

import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from notebook_cells import run_cells

from stablib.cli import _parser, main
from stablib.engine import progress
from stablib.experiments import workers
from stablib.experiments.jobs import Job, Measurement
from stablib.experiments.store import open_store
from stablib.report import checkup, runner
from stablib.training.runs import MLPRun

ROOT = Path(__file__).parents[2]


def readmes_command():
    text = (ROOT / "README.md").read_text().replace("\\\n", "")
    plain, hosted = (
        re.search(p, text, re.M)[1] for p in (r"^stablib (run 05.*)", r"&& stablib (run.*)")
    )
    assert shlex.split(hosted) == shlex.split(plain)
    return shlex.split(plain)


def test_the_readmes_command_lists_the_full_pair():
    options = vars(_parser().parse_args(readmes_command()))
    (given,) = runner.plan(options["steps"], dict(options["parameters"])).notebooks.values()
    runs = run_cells("05", "experiment", **given, dry_run=True, only_checks=True)["runs"]
    recipes = {(run.width, run.n, run.epochs, run.attack_steps, run.step_size) for run in runs}
    assert recipes == {(1, 10_000, 200, 0, 0), (1, 10_000, 200, 20, 2 / 255)} and len(runs) == 6


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_readmes_command_stops_at_once_without_a_gpu(tmp_path, capsys):
    assert main([*readmes_command(), "--out", f"{tmp_path}/out"]) == 1
    assert "'cuda' was asked for" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_the_check_fails_on_a_card_that_pytorch_cannot_use(capsys, monkeypatch):
    monkeypatch.setattr(checkup, "gpu_fault", lambda: "no kernel image is available")
    checks = checkup._checks
    monkeypatch.setattr(checkup, "_checks", lambda device: {"the GPU": checks(device)["the GPU"]})
    assert main(["check"]) == 1
    said = capsys.readouterr().out
    assert "FAILED  the GPU: no kernel image" in said and "Every check passed" not in said


@pytest.mark.slow
def test_the_check_passes_in_cp1252_and_under_colabs_configuration(tmp_path):
    (tmp_path / "profile_default").mkdir()
    (tmp_path / "profile_default" / "ipython_config.py").write_text(
        'c.IPKernelApp.kernel_class = "google.colab._kernel.Kernel"\n'
        'c.InteractiveShellApp.extensions = ["google.colab"]\n'
        "c.InteractiveShellApp.reraise_ipython_extension_failures = True\n"
    )
    environment = os.environ | {"PYTHONIOENCODING": "cp1252", "IPYTHONDIR": str(tmp_path)}
    command = [sys.executable, "-m", "stablib", "check", "--device", "cpu"]
    report = subprocess.run(command, env=environment, capture_output=True, check=True).stdout
    assert report.count(b"\nok ") == 6 and b"gives 42" in report and b"Every check passed" in report


def test_the_check_reports_a_wrong_number_and_an_error(capsys, monkeypatch):
    true = checkup.measure_stability
    monkeypatch.setattr(
        checkup, "measure_stability", lambda model, x, **k: true(model, 1.05 * x, **k)
    )
    monkeypatch.setattr(checkup, "start_training", lambda *_: 1 / 0)
    monkeypatch.setattr(checkup, "_kernel", lambda: (True, ""))
    assert main(["check", "--device", "cpu"]) == 1
    said = capsys.readouterr()
    assert "FAILED  a distance and a certificate" in said.out and "ZeroDivisionError" in said.out
    assert "4 checks failed" in said.err


def test_a_workers_failure_reaches_a_cell_that_does_not_copy_the_descriptor(tmp_path, monkeypatch):
    cell = io.StringIO()
    monkeypatch.setattr(
        progress, "sys", SimpleNamespace(stderr=SimpleNamespace(write=cell.write, pub_thread=1))
    )
    run = MLPRun(dataset="noisy_sphere", n=20, depth=1, width=2, epochs=1)
    job = Job(run, open_store(tmp_path), tmp_path, Measurement(lambda *_: 1 / 0))
    workers.run_locally([job, job], [torch.device("cpu")] * 2)
    assert ": training" in cell.getvalue() and "failed: ZeroDivisionError" in cell.getvalue()
