from collections import Counter
from dataclasses import replace

import pytest
from pytest import approx

from stablib.replication.lab import session
from stablib.replication.lab.parameters import resolve
from stablib.replication.lab.session import checked_lab
from stablib.replication.study.parts import parts_of
from stablib.replication.study.profiles import GRIDS
from stablib.replication.study.sweeps import planned, planned_runs
from stablib.training.data import load_data
from stablib.training.runs import VGGRun


def test_tau_of_the_papers_runs():
    assert [VGGRun(dataset="cifar10", n=n).tau for n in (10_000, None)] == approx(
        [4.2, 20.6], abs=0.05
    )


def test_the_cpu_profile_is_in_the_papers_regime_and_starts_with_its_headline():
    grid = resolve("05", {"profile": "cpu"})[1]
    assert all(4 <= run.tau < 4.2 and (run.lr, run.batch_size) == (0.1, 128) for run in grid.runs())
    first = planned_runs("05", grid)[:6]
    assert {(r.depth, r.n, r.epochs, r.weight_decay) for r in first} == {(11, 10_000, 200, 5e-4)}
    decays = resolve("06", {"profile": "cpu"})[1].runs()
    assert all(run.tau >= 4 for run in decays if run.weight_decay)
    assert {(run.n, run.epochs, run.training) for run in decays} == {(10_000, 200, "adversarial")}
    assert [run.seed for run in decays] == [0] * 6 + [1] * 6 + [2] * 6
    assert {run.step_size / run.epsilon for run in grid.radius_runs()} == {0.5}


def test_new_seeds_get_their_own_recipe_and_a_margin_on_every_image():
    values = {"profile": "cpu", "confirmation_seeds": [3], "confirmation": "{xavier: true}"}
    grid = resolve("05", values)[1]
    standard, adversarial = parts_of("05", grid)["confirmation"]
    assert standard.xavier and adversarial.xavier and adversarial.seed == 3
    assert planned("05", grid)["vgg_runs"].source_of(adversarial).settings["points"] is None
    with pytest.raises(ValueError, match="must be new"):
        resolve("05", values | {"confirmation_seeds": [2]})


@pytest.mark.parametrize("change", [{"seeds": [0, 1, 2, 3, 4]}, {"width": 0.5}, {"epochs": 100}])
def test_the_profile_confirms_only_its_own_pair(change):
    def seeds(values):
        return {run.seed for run in resolve("05", values)[1].confirmation_runs()}

    assert seeds({"profile": "cpu"}) == seeds({"profile": "cpu", "depths": [11]}) == {3, 4, 5}
    assert seeds({"profile": "cpu"} | change) == set()
    assert seeds({"profile": "cpu", "confirmation_seeds": [7]} | change) == {7}


def test_the_profiles_proof_trains_no_width_that_the_user_left_out():
    assert {run.width for run in resolve("04", {"profile": "cpu"})[1].proof_runs()} == {
        128,
        512,
        1024,
    }
    assert resolve("04", {"profile": "cpu", "widths": [128, 256]})[1].proof_runs() == []


def test_the_cpu_profile_has_paper_as_grid_and_its_controls():
    grid = resolve("04", {"profile": "cpu"})[1]
    own = [run for run in GRIDS["paper"]["03"].main_runs() if run.depth == 4 or run.seed < 3]
    assert grid.main_runs() == [replace(run, epochs=grid.epochs) for run in own]
    mnist = [run for run in grid.main_runs() if (run.dataset, run.depth) == ("mnist", 4)]
    assert grid.control_runs() == [replace(run, sharpness="none", rho=0) for run in mnist]
    fixed = {(run.dataset, run.epochs, run.to_the_cap) for run in grid.fixed_runs()}
    assert fixed == {("mnist", 5, True), ("cifar10", 14, True)}
    kinds = Counter((run.network, run.dataset, run.n) for run in grid.network_runs())
    assert kinds == {("step", "mnist", None): 9, ("cnn", "cifar10", 10_000): 9}
    *cheap, wide = ({run.width for run in runs} for runs in parts_of("04", grid).values())
    assert cheap == [{128, 256, 512}] * 5 and wide == {1024, 2048}


def test_the_map_varies_one_thing_at_a_time():
    runs = resolve("05", {"profile": "cpu", "map_short_recipe": False})[1].map_runs()
    assert {run.epochs * -(-run.n // run.batch_size) for run in runs} == {800}
    assert len({(run.n, run.lr, round(run.tau, 2)) for run in runs}) == 2 * 2 * 2


def test_a_users_decay_and_epochs_are_kept():
    grid = resolve("05", {"profile": "cpu", "weight_decay": 2.4e-5, "epochs": 100})[1]
    assert {(run.weight_decay, run.epochs) for run in grid.runs()} == {(2.4e-5, 100)}


def test_each_seed_draws_its_own_balanced_and_nested_subset(tmp_path):
    small, large, other = (
        load_data("mnist5k", tmp_path, n, seed=seed).train
        for n, seed in ((20, 0), (50, 0), (50, 1))
    )
    assert (
        small.fingerprint == large.head(20).fingerprint and large.fingerprint != other.fingerprint
    )
    assert other.y.bincount().tolist() == [5] * 10


def test_the_precision_of_each_profile(monkeypatch):
    def precision(step, **values):
        lab = checked_lab(step, {"device": "cpu", **values})
        return lab.as_trained(lab.grid.runs()[0]).precision

    assert precision("02") == precision("03") == precision("05") == "float64"
    assert precision("05", float64=False) == precision("03", profile="cpu") == "float32"
    assert precision("05", mixed_precision=True) == "bfloat16"
    for native, expected in ((True, "bfloat16"), (False, "float32")):
        monkeypatch.setattr(session, "has_bfloat16", lambda device, native=native: native)
        assert precision("05", profile="cpu") == expected
