"""What was written against a release keeps working. Never rewrite the files in tests/released."""

import importlib
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from stablib.report.runner import notebook_path
from stablib.study.claims import claims_table

RELEASED = Path(__file__).parent / "released" / "1"
NAMES = json.loads((RELEASED / "names.json").read_text())


@pytest.mark.parametrize("path", NAMES)
def test_every_released_name_imports(path):
    module, starred = importlib.import_module(path), {}
    exec(f"from {path} import *", starred)
    assert [name for name in NAMES[path].split() if not hasattr(module, name)] == []
    assert set(NAMES[path].split()) <= starred.keys()
    assert not hasattr(module, "no_such_name")


def test_old_paths_lead_to_the_same_objects():
    program = """import stablib
assert stablib.tracing.UnsupportedModel is stablib.UnsupportedModel
from stablib.lab import open_lab
from stablib import specs, training
import stablib.store
assert specs is stablib.training.runs and training.Trainer is training.loop.Trainer
assert stablib.store.__name__ == stablib.store.__spec__.name == "stablib.experiments.store"
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert pickle.loads(b"cstablib.specs\nMLPRun\n.").kind == "mlp"
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("stablib.no_such_module")


def run_cells(path, **parameters):
    """As papermill would, but in this process, which spares the start of a kernel."""
    first, *rest = (c.source for c in nbformat.read(path, 4).cells if c.cell_type == "code")
    exec(first, names := {})
    names |= {"device": "cpu", **parameters}
    for source in rest:
        exec(source, names)
    return names


def test_released_notebooks_run_and_find_their_stored_runs(tmp_path, capfd):
    store = shutil.copytree(RELEASED.parents[1] / "stores" / "1", tmp_path / "store")
    shared = {"store_dir": str(store), "out_dir": str(tmp_path), "seeds": 0, "points": 4}
    mlps = {
        "n": 100,
        "depths": 2,
        "widths": 2,
        "epochs": 2,
        "local_points": 1,
        "protocol_points": 1,
    }
    run_cells(next(RELEASED.glob("notebooks/03*")), **shared, **mlps)
    assert ": training" not in capfd.readouterr().err
    mlps |= {"widths": 16, "epochs": 30}  # the stored network has no boundary to draw
    assert len(run_cells(next(RELEASED.glob("notebooks/04*")), **shared, **mlps)["stability"])
    vggs = {"sizes": 20, "width": 0.004, "epochs": 1, "batch_size": 128, "lr": 0.1, "test_steps": 1}
    vggs |= {"step_size": 0.1, "attack_steps": 1, "strong_points": 1, "decays": 0.01}
    for step in ("05", "06"):
        names = run_cells(next(RELEASED.glob(f"notebooks/{step}*")), **shared, **vggs)
        assert "#160a9f7f" in set(names["table"]["run"])
    today = {"float64": False, "draw_subsets": False, "map_sizes": []}
    assert "#160a9f7f" in set(
        run_cells(notebook_path("05"), **shared, **vggs, **today)["table"]["run"]
    )
    assert "adversarial mnist5k n=20 decay 0.0005 seed 0: training" not in capfd.readouterr().err


def test_released_tables_are_redrawn_and_judged(tmp_path):
    out = shutil.copytree(RELEASED / "report", tmp_path / "report")
    for step, rows in (("03", 45), ("05", 42), ("06", 24)):
        names = run_cells(notebook_path(step), out_dir=str(out), redraw=True)
        assert len(names["table"]) == rows
    assert names["table"]["tau"].max() == pytest.approx(0.05 / 0.1 * 5 * 0.05 * 105.5)
    assert set(claims_table(out / "tables")["verdict"]) == {"not tested"}
    for path in (RELEASED / "report").rglob("*.*"):
        assert (out / path.relative_to(RELEASED / "report")).read_bytes() == path.read_bytes()
