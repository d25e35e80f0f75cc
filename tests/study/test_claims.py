from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from stablib.study.claims import claims_table, seed_interval

SHARED = {
    "dataset": "toy",
    "status": "done",
    "n": 10,
    "depth": 4,
    "split": "test",
    "sharpness": "none",
}


def judged(tmp_path, name, rows):
    pd.DataFrame([SHARED | row for row in rows]).to_csv(tmp_path / f"{name}.csv", index=False)
    return claims_table(tmp_path).set_index("claim")


def test_the_interval_is_students():
    assert seed_interval(pd.Series([1, 2, 3, np.nan])) == approx((2, 2 - 2.484138, 2 + 2.484138))
    assert np.isnan(seed_interval(pd.Series([1.0]))[1])


@pytest.mark.parametrize(
    ("powers", "verdict"),
    [
        ([0.5, 0.55, 0.6], "supported"),
        ([-0.5, -0.55, -0.6], "contradicted"),
        ([0.5, -0.5, 0.6], "inconclusive"),
        ([0.5], "inconclusive"),
    ],
)
def test_trends_with_width(tmp_path, powers, verdict):
    rows = [
        {
            "bound": bound,
            "seed": seed,
            "width": width,
            "mean": np.log2(width) ** power,
            "test_accuracy": 1 - 1 / width,
        }
        for bound, (seed, power), width in product(
            ("attack", "co-stability"), enumerate(powers), (4, 8, 16)
        )
    ]
    claims = judged(tmp_path, "stability", rows)
    verdicts = claims["verdict"]
    assert not (claims.loc["S(f) rises with test accuracy", ["low", "high"]].abs() > 1).any()
    assert verdicts["S(f) rises with width"] == verdicts["S(f) rises with test accuracy"] == verdict
    assert (verdicts["S(f) saturates"] == "supported") == (verdict == "supported")


@pytest.mark.parametrize(
    ("spread", "verdict"), [(0.01, "supported"), (1, "inconclusive"), (100, "contradicted")]
)
def test_sam_and_variance(tmp_path, spread, verdict):
    rows = [
        {"bound": "co-stability", "seed": seed, "width": 4, "sharpness": name, "mean": seed * scale}
        for seed, (name, scale) in product(range(3), (("none", 1), ("sam", spread)))
    ]
    (claim,) = judged(tmp_path, "stability_sam", rows).itertuples()
    assert claim.verdict == verdict and claim.ours == approx(-2 * np.log(spread), abs=1e-9)


@pytest.mark.parametrize(("robust_margin", "verdict"), [(0.1, "supported"), (-0.1, "inconclusive")])
def test_w_uses_each_trainings_own_margin_and_needs_it_positive(tmp_path, robust_margin, verdict):
    alike = {
        "width": 1,
        "weight_decay": 0,
        "log10_frobenius": 5,
        "log10_one_inf": 6,
        "clean_gap": 0.1,
        "robust_gap": 0.3,
    }
    rows = [
        alike
        | {
            "seed": seed,
            "training": training,
            "clean_margin_5": 10 + seed / 100,
            "robust_margin_5": robust_margin,
        }
        for seed, training in product(range(3), ("standard", "adversarial"))
    ]
    claim = judged(tmp_path, "vgg_runs", rows).loc["W_adv > W_std, Frobenius norm"]
    assert claim["verdict"] == verdict and claim["ours"] == approx(
        2 if robust_margin > 0 else np.nan, abs=0.01, nan_ok=True
    )


def test_the_published_claims_follow_from_the_published_tables():
    report = Path(__file__).parents[2] / "reports" / "cpu"
    published, computed = pd.read_csv(report / "claims.csv"), claims_table(report / "tables")
    assert len(published) >= 12
    pd.testing.assert_frame_equal(published, computed, check_dtype=False, rtol=1e-4)
