"""What was written against a release keeps working. Never rewrite the files in tests/released."""

import importlib
import inspect
import json
import operator
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pandas as pd
import pytest
import torch
from helpers import relu_net
from stablib.report.runner import notebook_path
from stablib.study.claims import claims_table

import stablib
from stablib.certificates.proof import Proof
from stablib.certificates.radius import certificates
from stablib.experiments.fingerprint import fingerprint
from stablib.network.classifier import prepare

RELEASED = Path(__file__).parent / "released" / "1"
NAMES = [
    item
    for path in sorted(RELEASED.parent.glob("*/names.json"))
    for item in json.loads(path.read_text()).items()
]
CALLS = json.loads((RELEASED.parent / "2" / "calls.json").read_text())
quietly = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@quietly
@pytest.mark.parametrize(("path", "names"), NAMES, ids=[path for path, _ in NAMES])
def test_every_released_name_imports(path, names):
    module, starred = importlib.import_module(path), {}
    exec(f"from {path} import *", starred)
    assert [name for name in names.split() if not hasattr(module, name)] == []
    assert set(names.split()) <= starred.keys()
    assert not hasattr(module, "no_such_name")


@quietly
def test_every_released_call_is_accepted_by_position_and_by_name():
    for where, listed in CALLS.items():
        path, name = where.split(":")
        value = operator.attrgetter(name)(importlib.import_module(path))
        if listed is not None:
            signature = inspect.signature(value)
            given = [key for key in signature.parameters if key != "self"]
            positional = listed.partition("*")[0].split()
            renamed = [key.replace("brisk", "light_tuning") for key in positional]
            assert given[: len(positional)] == renamed, where
            signature.bind_partial(*positional)
            signature.bind_partial(**dict.fromkeys(listed.replace("*", "").split()))


def test_retired_helpers_warn_and_still_prove():
    model, x = relu_net((5, 12, 12, 3)).double(), torch.rand(3, 5).double()
    classifier, _ = prepare(model, x)
    with pytest.deprecated_call(match="brisk is now called light_tuning"):
        old = certificates(classifier, x, ["local"], brisk=True)["local"]
    with pytest.deprecated_call(match="by keyword"):
        assert torch.equal(certificates(classifier, x, ["local"], "l2", None, True)["local"], old)
    with pytest.deprecated_call():
        from stablib.certificates.branching import proven
        from stablib.certificates.cube import Cube
        from stablib.certificates.ellipsoid import enclose, first_generators
        from stablib.certificates.energy import rise, tuned_radii
        from stablib.certificates.forecast import Forecast

        proof = Proof.of(classifier, x, None)
        points = proof.points(slice(None))
        gradients = Forecast.of(points.rough).gradients
    upper = stablib.boundary_distance(model, x).distance
    found = enclose(
        points, first_generators(proof.points(slice(1))), old, gradients, None, None, True
    )
    rows, aim = points.rivals(torch.arange(2).expand(3, 2)), old[:, None].expand(3, 2)
    untuned = rise(points, found.regions, points.output, rows, aim, {}).reaching(points.gaps)
    for radii in (untuned, tuned_radii(points, found.regions, rows, points.gaps, aim, 6)):
        assert (old / 2 < radii.amin(1)).all() and (radii.amin(1).minimum(old) <= upper).all()
    assert proven(Cube.of(points, old / 10), points.gaps, 8).all()
    assert not proven(Cube.of(points, upper), points.gaps, 8).any()


def test_a_users_function_keeps_the_fingerprint_that_its_results_are_stored_under():
    from stablib.study import measurements

    from stablib.training.models import mlp

    # Code differs between releases of Python, so these are the things that code may read.
    read = [measurements, measurements.accuracies, mlp]
    assert fingerprint(read) == "763ca2954da5b3e2"


def test_old_paths_lead_to_the_same_objects():
    program = """import stablib
assert stablib.tracing.UnsupportedModel is stablib.UnsupportedModel
from stablib.lab import open_lab
from stablib import specs, training
import stablib.store
assert specs is stablib.training.runs and training.Trainer is training.loop.Trainer
assert stablib.store.__name__ == stablib.store.__spec__.name == "stablib.experiments.store"
assert "local" in stablib.certificates.METHODS and "local" not in stablib.lipschitz.METHODS
assert stablib.certificates.ball.ball_work is stablib.certificates.tuning.ball.ball_work
from stablib.lab import plots, session
from stablib.audit import options
import stablib.report.overview.norms
assert plots is stablib.display.plots and session.open_lab is open_lab
assert options.Options.__module__ == "stablib.readers.options"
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_released_tables_are_redrawn_and_judged(tmp_path):
    out = shutil.copytree(RELEASED / "report", tmp_path / "report")
    for step, rows in (("03", 45), ("05", 42), ("06", 24)):
        names = run_cells(notebook_path(step), out_dir=str(out), redraw=True)
        assert len(names["table"]) == rows
    assert names["table"]["tau"].max() == pytest.approx(0.05 / 0.1 * 5 * 0.05 * 105.5)
    assert set(claims_table(out / "tables")["verdict"]) == {"not tested"}
    for path in (RELEASED / "report").rglob("*.*"):
        assert (out / path.relative_to(RELEASED / "report")).read_bytes() == path.read_bytes()


def test_the_released_overview_still_follows_its_tables(tmp_path):
    from stablib.report.overview import TOPICS, findings
    from stablib.report.overview.finding import answer, growth

    (tables := tmp_path / "tables").mkdir()
    table = pd.read_csv(Path(__file__).parents[1] / "reports/cpu/tables/stability.csv")
    table.assign(mean=1 / table["width"]).to_csv(tables / "stability.csv", index=False)
    finding = TOPICS["stability-and-width"](tables, claims := claims_table(tables))
    assert finding.headline == "Wider networks are less stable under attack"
    assert "multiplies S by 0.50" in growth(claims.head(1), "A doubling", "S")[0]
    assert [each["name"] for each in findings(tmp_path, claims)] == ["stability-and-width"]
    mixed = pd.DataFrame({"verdict": ["supported", "contradicted"]})
    assert answer(mixed, "it rises", "it falls") == "Only some of the runs show that it rises"
