import pytest
import torch
from notebook_cells import profile, run_cells

from stablib.cli import main
from stablib.display.execution import NOTEBOOKS
from stablib.lab import open_lab
from stablib.report import runner

DEFAULTS = 'widths = [1]\nlr = 0.1\nxavier = True\nnames = ["a"]\nchanges = {}\nper = {"a": [1]}'


def opened(cell, tmp_path):
    namespace = {"In": ["", DEFAULTS, f"# Parameters\n{cell}"], "out_dir": str(tmp_path)}
    exec(f"{DEFAULTS}\n{cell}", namespace)
    return open_lab("03", namespace), namespace


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("widths", "[064, 010]", [64, 10]),
        ("widths", "3", [3]),
        ("lr", "1e-3", 0.001),
        ("lr", "4/255", 4 / 255),
        ("xavier", "false", False),
        ("names", "cifar10", ["cifar10"]),
        ("per", "{b: [2, 3]}", {"b": [2, 3]}),
        (
            "changes",
            "{lr: 1e-3, n: 010, sharpness: asam}",
            {"lr": 1e-3, "n": 10, "sharpness": "asam"},
        ),
    ],
)
def test_text_from_papermill_gets_the_type_of_its_default(name, text, value, tmp_path):
    assert opened(f"{name} = {text!r}", tmp_path)[1][name] == value


def test_shared_parameters_need_no_line_in_the_notebook(tmp_path):
    lab, _ = opened('slurm = "{time: 1:30:00}"\nexecutor = "slurm"', tmp_path)
    assert lab.settings.slurm == {"time": "1:30:00"}
    assert lab.local_device.type == ("cuda" if torch.cuda.is_available() else "cpu")
    with pytest.raises(ValueError, match="papermill -f"):
        opened('profile = "paper"', tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-p", "epohcs", "1"], "Did you mean 'epochs'"),
        (["-p", "epochs", "1.5"], "'epochs' cannot be '1.5'"),
        (["-p", "epochs", "true"], "'epochs' cannot be"),
        (["-p", "widths", "[]"], "'widths' cannot be"),
        (["-p", "lr", "-1"], "greater than or equal to 0"),
        (["-p", "xavier", "maybe"], "'xavier' cannot be"),
        (["05", "-p", "depths", "12"], "11, 13, 16 or 19"),
        (["05", "-p", "sizes", "99999"], "2 to 50000"),
        (["03", "-p", "datasets", "imagenet"], "choose from"),
        (["03", "-p", "changes", "{widht: 3}"], "'widht'"),
        (["03", "-p", "widths", "1000000"], "at most 32,768"),
        (["03", "-p", "widths", "30000"], "over 1,000,000,000 weights"),
        (["02", "-p", "draws", "1000000000000"], "at most 10,000,000"),
        (["-p", "workers", "100000"], "at most 512"),
        (["77"], "no step '77'"),
        (["mine.ipynb"], "no notebook mine.ipynb"),
        (["--device", f"cuda:{torch.cuda.device_count()}"], "Use device 'cpu'"),
        (["--redraw"], "no results"),
    ],
)
def test_bad_commands_fail_before_any_work(arguments, message, tmp_path, capsys):
    folders = ["--out", f"{tmp_path}/out", "--store", f"{tmp_path}/store"]
    assert main(["run", *arguments, *folders]) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["quick", "paper"])
def test_every_profile_fits_its_notebooks(name):
    plan = runner.plan([], {"device": "cpu"}, name)
    files = sorted(path.stem for path in (NOTEBOOKS / "profiles" / name).iterdir())
    assert [path.name[:2] for path, given in plan.notebooks.items() if given] == files
    assert name == "paper" or all(given["rehearsal"] for given in plan.notebooks.values())


def test_the_paper_profile_is_the_papers_protocol():
    listing = {"dry_run": True, "only_checks": True}
    mlps, vggs = (
        run_cells(s, "experiment", **profile("paper", s), **listing)["runs"] for s in ("03", "05")
    )
    assert len(mlps) == (5 + 4) * 2 * 5 and len(vggs) == 2 * 4 * 5 * 2 * 3
    assert {(run.dataset, run.sharpness) for run in mlps} == {("mnist", "sam"), ("cifar10", "none")}
    assert {(r.epochs, r.lr, r.weight_decay, r.width) for r in vggs} == {(200, 0.1, 5e-4, 1)}
    attacks = {(run.epsilon, run.step_size, run.attack_steps) for run in vggs}
    assert attacks == {(0, 0, 0), (8 / 255, 2 / 255, 20)}


def test_a_dry_run_needs_no_data_and_writes_nothing(tmp_path, capsys):
    folders = [
        word
        for name in ("out", "store", "data-dir")
        for word in (f"--{name}", f"{tmp_path}/{name}")
    ]
    assert main(["run", "06", "--dry-run", "-p", "decays", "[0, 0.002]", *folders]) == 0
    listing = capsys.readouterr().out
    assert "decay_runs: 3 of 6 runs are missing, which takes about" in listing
    assert "in all" in listing and "decay 0.002 seed 2" in listing and not list(tmp_path.iterdir())
