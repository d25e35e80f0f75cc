"""Every part of the `paper` profile, with only sizes and epochs cut. Its data is made up."""

import pandas as pd
import pytest
import torch
from test_released import run_cells

from stablib.replication.lab.session import checked_lab
from stablib.replication.report import runner
from stablib.replication.report.pages import write_report
from stablib.replication.study.parts import PARTS, obstacles, parts_of
from stablib.replication.study.profiles import default_grid
from stablib.replication.study.sweeps import planned_runs
from stablib.training import data

MLPS = {"n": 100, "depths": [2, 3], "widths": [8, 12], "epochs": 3, "seeds": [0], "points": 2}
MLPS |= {"protocol_points": 1, "local_points": 1, "check_points": 1}
MLPS |= {"proof_points": 2, "proof_widths": [8, 12]}
VGGS = {"sizes": [8, 12], "width": 1 / 128, "epochs": 1, "seeds": [0], "points": 2}
VGGS |= {"strong_points": 1, "certified_points": 1, "attack_steps": 1, "test_steps": 1}
VGGS |= {"depths": [11, 19], "distance_points": 0}  # the quick profile runs that search
CUTS = {"02": {"widths": [4, 8], "n": 128, "epochs": 2, "seeds": [0], "draws": 200}, "04": MLPS}
CUTS |= {"05": VGGS, "06": VGGS | {"sizes": [8]}}


@pytest.fixture
def made_up(monkeypatch, tmp_path):
    def download(name, folder, train):
        facts, generator = data.DATASETS[name], torch.Generator().manual_seed(int(train))
        y = torch.arange(200) % facts.classes
        x = torch.rand(facts.classes, *facts.shape, generator=generator)[y]
        return data.Split((x + torch.rand(x.shape, generator=generator)) / 2, y)

    monkeypatch.setattr(data, "_download", download)
    folders = {name: str(tmp_path / name) for name in ("data_dir", "out_dir", "store_dir")}
    return {"profile": "paper", "mixed_precision": False, **folders}


def test_the_parts_hold_every_run_once_and_start_with_the_headline():
    labs = runner.plan([], {"profile": "paper", "device": "cpu"})
    stages = [(lab.notebook, part) for lab, part in runner._stages(labs)]
    own = [part for part in PARTS if part not in ("map", "wide-mlps", "confirmation", "radii")]
    assert [part for _, part in stages] == [*own, None, None, None]
    for lab in labs:
        runs = [run for part in parts_of(lab.notebook, lab.grid).values() for run in part]
        assert sorted(map(repr, runs)) == sorted(map(repr, planned_runs(lab.notebook, lab.grid)))
        assert not list(obstacles(lab.notebook, lab.grid))
    headline = parts_of("05", default_grid("05", "paper"))["headline"]
    assert {(run.width, run.n, run.depth) for run in headline} == {(1, 50_000, 11)}
    assert len(headline) == 6 and [lab.notebook for lab in runner.plan([], {"only": "sam"})] == [
        "04"
    ]
    assert "one seed" in next(obstacles("05", checked_lab("05", {"seeds": 0}).grid))


@pytest.mark.slow
@pytest.mark.parametrize("step", CUTS)
def test_every_part_runs_and_a_report_can_be_drawn_on_the_way(step, made_up, tmp_path):
    values, out = made_up | CUTS[step], tmp_path / "out_dir"
    lab = checked_lab(step, values)
    first, *later = parts_of(step, lab.grid)
    run_cells(runner.notebook_path(step), **values, only=[first])
    assert ("some are not" in write_report(out).read_text()) == bool(later)
    assert runner._can_be_drawn(lab)
    if later:
        run_cells(runner.notebook_path(step), **values)
        assert "some are not" not in write_report(out).read_text()
    for path in out.glob("tables/*.csv"):
        assert set(pd.read_csv(path).get("status", [])) <= {"done"}, path.name
