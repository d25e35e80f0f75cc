"""The notebooks' rules, on tables whose answer is known."""

import math
import shutil

import numpy as np
import pandas as pd
import pytest
from notebook_cells import run_cells
from pytest import approx

from stablib.display import plots
from stablib.experiments.intervals import correlation_interval, seed_interval
from stablib.lab import PUBLISHED, open_lab, whole_settings


@pytest.fixture
def judged(tmp_path):
    """The claims of a notebook, on the published tables as these functions change them."""

    def judge(step, **changes):
        shutil.copytree(PUBLISHED / "tables", tmp_path / "tables", dirs_exist_ok=True)
        for name, change in changes.items():
            path = tmp_path / "tables" / f"{name}.csv"
            change(pd.read_csv(path)).to_csv(path, index=False)
        claims = run_cells(step, redraw=True, out_dir=str(tmp_path))["claims"]
        return (
            claims.drop_duplicates("claim", keep="last").set_index("claim")
            if len(claims)
            else claims
        )

    return judge


def test_the_intervals_are_students_and_fishers():
    half = 4.302653 / math.sqrt(3)
    assert seed_interval(pd.Series([1.0, 2, 3])) == approx((2, 2 - half, 2 + half))
    found = correlation_interval(np.tanh(pd.Series([1.0, 2, 3]) / 10))
    assert found == approx(np.tanh(np.array([2, 2 - half, 2 + half]) / 10))


@pytest.mark.parametrize(
    ("effects", "about", "verdict"),
    [
        ([2, 2.5, 3.5], {"source": "§1"}, "supported"),
        ([2, 2.5, 3.5], {"source": "§1", "primary": 4}, "inconclusive"),
        ([-2, -2.5, -3.5], {"source": "§1"}, "contradicted"),
        ([-2, -2.5, -3.5], {}, "disagrees"),
        ([2], {"source": "§1"}, "inconclusive"),
        ([], {"source": "§1"}, "not tested"),
        ([2, 2.5, math.nan, 3], {"source": "§1"}, "not tested"),
        ([2, 2.5, 3.5], {"source": "§1", "reason": "because"}, "not tested"),
    ],
)
def test_a_verdict_follows_from_its_interval(effects, about, verdict, tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "verdict", (claims := []).append)
    open_lab("x", {"out_dir": str(tmp_path)}).claim("A", pd.Series(effects, dtype=float), **about)
    assert claims[0]["verdict"] == verdict


def test_a_setting_goes_whole_if_one_seed_falls_short():
    rows = pd.DataFrame(
        {"dataset": "A", "n": 1, "depth": 1, "width": [1, 1, 2, 2], "seed": [0, 1] * 2}
    )
    assert whole_settings(rows, pd.Series([True, False, True, True]))["width"].tolist() == [2, 2]


def test_a_known_power_of_the_width_is_found(judged):
    claims = judged("04", stability=lambda t: t.assign(mean=(1 + t["seed"]) / t["width"] ** 0.5))
    claim = claims.loc["S(f) rises with width"]
    assert (claim["ours"], claim["verdict"]) == (approx(-50 * math.log(2)), "contradicted")
    assert claims.at["S(f) saturates", "verdict"] == "not tested"  # it never rose


def test_runs_that_do_not_fit_or_are_missing_give_no_verdict(judged):
    def one_less(table):
        return table.query("not (seed == 1 and width == 256)")

    claims = judged("04", stability=one_less, batch_norm=lambda t: t.assign(fit=0.9))
    assert claims.at["S(f) rises with width", "reason"] == "some of its runs are missing"
    assert "99%" in claims.at["Co-stability without BatchNorm in L rises with width", "reason"]


def test_only_the_decays_that_keep_the_fit_are_set_against_the_gap(judged):
    def planted(table):
        fits = table["weight_decay"] <= 0.003
        return table.assign(robust_gap=(0.05 * table["log10_frobenius"]).where(fits, 0))

    claim = judged("06", decay_runs=planted).loc[
        "At equal fit, the norm product goes with the robust gap"
    ]
    assert claim["ours"] == approx(5) and claim["level"] == approx(1 - 0.05 / 3)


def test_w_takes_its_margin_from_the_strongest_attack_and_not_from_pgd(judged, tmp_path):
    assert "W is undefined" in judged("05").at["W_adv > W_std", "reason"]
    runs = pd.read_csv(PUBLISHED / "tables" / "vgg_runs.csv")
    tenth = runs.groupby("seed")["clean_margin_5"].transform("first") / 10
    runs.assign(robust_margin_5=tenth).to_csv(tmp_path / "tables" / "vgg_margins.csv", index=False)
    claims = judged("05")["ours"]
    product = claims["Adversarial training gives a larger norm product"]
    assert claims["W_adv > W_std"] == approx(product + 1)


def penalised(gain, spread, broken=0.0, fall=1.5, seeds=5):
    one = pd.read_csv(PUBLISHED / "tables" / "vgg_runs.csv").iloc[1].to_dict()
    rows = []
    for seed in range(seeds):
        for training, penalty in (("standard", 0), ("adversarial", 0), ("adversarial", 1)):
            error = 0.8 - penalty * (gain + spread * (seed - 2)) / 100
            row = {"run": f"#{len(rows)}", "seed": seed, "training": training, "penalty": penalty}
            row |= {"robust_test_error": error, "pgd_test_error": error, "robust_margin_5": 1}
            row |= {"robust_train_error": broken, "log10_frobenius": 8 - fall * penalty}
            rows.append(one | row)
    return lambda _: pd.DataFrame(rows)


@pytest.mark.parametrize(
    ("table", "verdict"),
    [
        (penalised(5, 0.5), "supported"),
        (penalised(1, 0.1), "real but too small"),
        (penalised(0, 0.5), "contradicted"),
        (penalised(0, 3), "inconclusive"),
        (penalised(5, 0.5, broken=0.02), "not tested"),
        (penalised(5, 0.5, fall=0.9), "not tested"),
    ],
)
def test_the_rule_at_equal_fit(judged, table, verdict):
    assert judged("14", penalty_runs=table)["verdict"].iloc[0] == verdict


def test_an_unfinished_grid_is_not_judged(judged):
    assert judged("14", penalty_runs=penalised(5, 0.5, seeds=4)).empty
