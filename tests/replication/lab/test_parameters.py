import ast

import nbformat
import pandas as pd
import pytest
import torch

from stablib.cli import main
from stablib.display.execution import notebook_path
from stablib.experiments.settings import names_of
from stablib.replication.lab.parameters import parameter_names, resolve
from stablib.replication.lab.session import checked_lab, open_lab
from stablib.replication.report.runner import CHAIN
from stablib.replication.study.profiles import GRIDS
from stablib.tools.readers.options import Options


def test_command_line_text_is_parsed():
    settings, grid = resolve(
        "03", {"widths": "[8, 16]", "lr": "1e-3", "sam": "false", "seeds": "3", "out_dir": 2024}
    )
    assert (grid.widths, grid.lr, grid.sam, grid.seeds, settings.out_dir) == (
        (8, 16),
        0.001,
        False,
        (3,),
        "2024",
    )
    assert resolve("03", {"widths": "[8, 8]"})[1].widths == (8,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-p", "epohcs", "1"], "Did you mean 'epochs'"),
        (["-p", "epochs", "1.5"], "'epochs' cannot be '1.5'"),
        (["-p", "epochs", "true"], "'epochs' cannot be"),
        (["-p", "widths", "[]"], "'widths' cannot be"),
        (["-p", "lr", "-1"], "greater than 0"),
        (["-p", "sam", "maybe"], "'sam' cannot be"),
        (["05", "-p", "depths", "12"], "11, 13, 16 or 19"),
        (["05", "-p", "sizes", "9999"], "2 to 4000"),
        (["-p", "datasets", "imagenet"], "choose from"),
        (["03", "-p", "per_dataset", "{mnist: {widht: 3}}"], "Did you mean 'widths'"),
        (["03", "-p", "widths", "1000000"], "at most 32,768"),
        (["03", "-p", "per_dataset", "{mnist5k: {depths: 1000000}}"], "at most 1,000"),
        (["03", "-p", "widths", "30000"], "over 1,000,000,000 weights"),
        (["02", "-p", "draws", "1000000000000"], "at most 10,000,000"),
        (["-p", "workers", "100000"], "at most 512"),
        (["--only", "headlines"], "Did you mean 'headline'"),
        (["10"], "no step '10'"),
        (["--device", f"cuda:{torch.cuda.device_count()}"], "Use device 'cpu'"),
        (["--redraw"], "no results"),
    ],
)
def test_bad_commands_fail_before_any_work(arguments, message, tmp_path, capsys):
    assert (
        main(["run", *arguments, "--out", f"{tmp_path}/out", "--store", f"{tmp_path}/store"]) == 1
    )
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_the_paper_profile_is_the_papers_protocol():
    mlps, vggs = GRIDS["paper"]["03"].main_runs(), GRIDS["paper"]["05"].runs()
    assert len(mlps) == (5 + 4) * 2 * 5 and len(vggs) == 2 * 4 * 5 * 2 * 3
    assert {(run.dataset, run.sharpness) for run in mlps} == {("mnist", "sam"), ("cifar10", "none")}
    assert {(run.epochs, run.lr, run.weight_decay, run.width) for run in vggs} == {
        (200, 0.1, 5e-4, 1)
    }
    assert {(run.epsilon, run.step_size, run.attack_steps) for run in vggs} == {
        (0, 0, 0),
        (8 / 255, 2 / 255, 20),
    }


def test_a_users_value_overrides_the_profiles_exceptions():
    grid = resolve("03", {"profile": "paper", "widths": "8", "sam": "false"})[1]
    assert {(run.width, run.sharpness) for run in grid.main_runs()} == {(8, "none")}


def test_a_cluster_needs_no_gpu_on_its_login_node():
    lab = checked_lab("05", {"executor": "slurm"})
    assert lab.as_trained(lab.grid.runs()[0]).mixed_precision
    assert torch.ones(1, device=lab.local_device) == 1


def test_tables_of_another_grid_are_not_kept(tmp_path):
    lab = open_lab("04", {"out_dir": str(tmp_path)})[0]
    lab.table("old", lambda: pd.DataFrame({"a": [1]}))
    for widths, kept in ((None, True), ("8", False)):
        open_lab("04", {"out_dir": str(tmp_path), "widths": widths})
        assert (tmp_path / "tables" / "old.csv").exists() == kept


def test_dry_run_needs_no_data_and_writes_nothing(tmp_path, capsys):
    folders = ["--out", f"{tmp_path}/o", "--store", f"{tmp_path}/s", "--data-dir", f"{tmp_path}/d"]
    assert (
        main(
            [
                "run",
                "05",
                "--profile",
                "paper",
                "--dry-run",
                "-p",
                "width",
                "0.05",
                "-p",
                "depths",
                "11",
                "-p",
                "seeds",
                "0",
                *folders,
            ]
        )
        == 0
    )
    listing = capsys.readouterr().out
    assert listing.count("needs download") == 20 and "20 runs, 0 stored" in listing
    assert listing.split()[5] == "headline" and "measuring" in listing
    assert "Warning: in notebook 05, one seed gives no interval" in listing
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("step", [*CHAIN, "07", "benchmark"])
def test_each_notebook_declares_its_parameters_and_leaves_them_alone(step):
    def assigned(cell):
        statements = [s for s in ast.parse(cell.source).body if not isinstance(s, ast.FunctionDef)]
        names = (
            node
            for statement in statements
            for node in ast.walk(statement)
            if isinstance(node, ast.Name)
        )
        return {name.id for name in names if isinstance(name.ctx, ast.Store)}

    first, *rest = (
        cell for cell in nbformat.read(notebook_path(step), 4).cells if cell.cell_type == "code"
    )
    assert first.metadata.tags == ["parameters"]
    audits = set(names_of(Options)) - {"units"}  # which are given as scale
    assert assigned(first) == set(audits if step == "07" else parameter_names(step))
    assert not assigned(first) & set().union(*map(assigned, rest))


@pytest.mark.parametrize("step", ["03", "04", "05", "06"])
def test_the_settings_in_view_are_the_quick_profiles(step):
    cells = nbformat.read(notebook_path(step), 4).cells
    source = next(cell.source for cell in cells if cell.source.startswith("quick = "))
    shown = ast.literal_eval(ast.parse(source).body[0].value)
    assert 3 <= len(shown) <= 6 and resolve(step, shown)[1] == resolve(step, {})[1]


def test_the_settings_in_view_give_way_to_a_parameter_and_to_another_profile(tmp_path):
    def epochs(**parameters):
        given = {"out_dir": str(tmp_path), "float64": None} | parameters
        return open_lab("03", given, {"epochs": 7})[1].epochs

    assert [epochs(), epochs(epochs=9), epochs(profile="cpu")] == [7, 9, 300]
    with pytest.raises(ValueError, match="Did you mean 'epochs'"):
        open_lab("03", {}, {"epohcs": 7})
