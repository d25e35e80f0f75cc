from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from stablib.experiments.intervals import seed_interval
from stablib.replication.study.claims import checks_table, claims_table
from stablib.replication.study.predictors import PREDICTORS, correlations, weakest_within

SHARED = {"dataset": "toy", "status": "done", "n": 10, "result": "#0"}
MLP = {"depth": 4, "width": 128, "split": "test", "sharpness": "none", "fit": 0.995}
VGG = {"dataset": "CIFAR-10", "depth": 11, "width": 1, "weight_decay": 5e-4, "lr": 0.1, "tau": 4.2}
VGG |= {"log10_frobenius": 5, "log10_one_inf": 6, "clean_margin_5": 10, "robust_margin_5": 0.1}
VGG |= {"clean_gap": 0.1, "robust_gap": 0.3, "clean_train_error": 0, "robust_train_error": 0}
VGG |= {"clean_test_error": 0.1, "robust_test_error": 0.3}
W, PRODUCT = "W_adv > W_std", "Adversarial training gives a larger norm product"


def judged(tmp_path, name, rows):
    pd.DataFrame([SHARED | row for row in rows]).to_csv(tmp_path / f"{name}.csv", index=False)
    return pd.concat([claims_table(tmp_path), checks_table(tmp_path)]).set_index("claim")


def pairs(adversarial=lambda seed: {}, **both):
    return [
        VGG | both | {"seed": seed, "training": training} | own
        for seed in range(3)
        for training, own in (("standard", {}), ("adversarial", adversarial(seed)))
    ]


def widths(powers, **changes):
    return [
        MLP
        | {"bound": bound, "seed": seed, "width": width, "test_accuracy": 1 - 1 / width}
        | {"mean": np.log2(width / 64) ** power + 1, **changes}
        for bound, (seed, power), width in product(
            ("attack", "co-stability"), enumerate(powers), (128, 256, 512, 1024, 2048)
        )
    ]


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
    claims = judged(tmp_path, "stability", widths(powers))
    verdicts = claims["verdict"]
    assert not (claims.loc["S(f) rises with test accuracy", ["low", "high"]].abs() > 1).any()
    assert verdicts["S(f) rises with width"] == verdicts["S(f) rises with test accuracy"] == verdict
    assert (verdicts["S(f) saturates"] == "supported") == (verdict == "supported")


def test_a_correlations_interval_is_fishers(tmp_path):
    rows = widths([0.5, 1, 2])
    table = pd.DataFrame(rows).query("bound == 'attack'").groupby("seed")
    z = [np.arctanh(np.corrcoef(np.log(t["mean"]), t["test_accuracy"])[0, 1]) for _, t in table]
    half = 4.302653 * np.std(z, ddof=1) / np.sqrt(3)
    claim = judged(tmp_path, "stability", rows).loc["S(f) rises with test accuracy"]
    assert list(claim[["low", "high"]]) == approx(np.tanh(np.mean(z) + np.array([-half, half])))


@pytest.mark.parametrize(("unresolved", "verdict"), [(0.1, "agrees"), (0.9, "not tested")])
def test_the_protocol_tests_nothing_if_it_mostly_reports_its_cap(tmp_path, unresolved, verdict):
    rows = [row | {"capped": row["mean"]} for row in widths([1, 1.1], unresolved=unresolved)]
    for table, radii in (("radius_grid", "short"), ("radius_grid_full", "full")):
        verdicts = judged(tmp_path, table, rows)["verdict"]
        assert verdicts[f"S(f) on the {radii} version's radii rises with width"] == verdict


def test_saturation_is_the_bend_of_a_parabola_through_all_five_widths(tmp_path):
    def bent(row):
        x = np.log2(row["width"] / 128)
        return row | {"mean": np.exp((20 * x - (1 + row["seed"]) * x**2) / 100)}

    rows = list(map(bent, widths([1, 1, 1])))
    claim = judged(tmp_path, "stability", rows).loc["S(f) saturates"]
    assert [claim["ours"], claim["low"]] == approx([4, 4 - 2 * 2.484138])
    fewer = judged(tmp_path, "stability", [row for row in rows if row["width"] < 2048])
    assert "needs 5 values of width" in fewer.loc["S(f) saturates", "reason"]


def test_a_measure_that_ends_below_its_start_does_not_saturate(tmp_path):
    def falling(row):
        x = np.log2(row["width"] / 128)
        return row | {"mean": np.exp((3 * x - (4 + row["seed"] / 10) * x**2) / 100)}

    claim = judged(tmp_path, "stability", list(map(falling, widths([1, 1, 1]))))
    assert claim.loc["S(f) saturates", "verdict"] == "inconclusive"
    assert np.isnan(claim.loc["S(f) saturates", "ours"])


def test_each_further_experiment_has_its_own_rows(tmp_path):
    rising, falling = [0.5, 0.51, 0.52], [-0.5, -0.51, -0.52]
    steps = [row for row in widths(rising, network="Heaviside MLP") if row["bound"] == "attack"]
    judged(tmp_path, "networks", steps + widths(falling, network="CNN"))
    judged(tmp_path, "high_effort", [row | {"high": 1 / row["mean"]} for row in widths(rising)])
    judged(tmp_path, "steps_high_effort", [row | {"high": 1 / row["mean"]} for row in steps])
    claims = judged(tmp_path, "fixed_epochs", widths(rising))
    mlp, step, cnn = (f"{name} of depth 4" for name in ("MLP", "Heaviside MLP", "CNN"))
    assert {*zip(claims.index, claims["architecture"], claims["verdict"], strict=True)} == {
        ("S(f) rises with width", step, "contradicted"),
        ("S(f) rises with width", cnn, "contradicted"),
        ("S(f) rises with width", step, "agrees"),
        ("S(f) at high effort rises with width", mlp, "disagrees"),
        ("S(f) at fixed epochs rises with width", mlp, "agrees"),
        ("Co-stability by ECLipsE at fixed epochs rises with width", mlp, "agrees"),
        ("Co-stability by ECLipsE rises with width", cnn, "disagrees"),
    }
    assert len(claims_table(tmp_path)) == 2


@pytest.mark.parametrize(
    ("eclipse", "jacobian", "verdict"),
    [
        (1, 1, "supported"),
        (-1, -1, "contradicted"),
        (-1, 1, "inconclusive"),
        (1, -1, "inconclusive"),
    ],
)
def test_co_stability_has_a_verdict_only_where_both_ends_agree(
    tmp_path, eclipse, jacobian, verdict
):
    rows = [
        row
        for end, sign in (("ECLipsE", eclipse), ("Jacobian", jacobian))
        for row in widths(sign * np.array([0.5, 0.51, 0.52]), end=end, dataset="MNIST")
    ]
    claim = judged(tmp_path, "co_stability", rows).loc["Normalised co-stability rises with width"]
    assert (claim["role"], claim["verdict"], np.sign(claim["ours"])) == (
        "primary",
        verdict,
        eclipse,
    )


@pytest.mark.parametrize(("lower", "verdict"), [(0.5, "agrees"), (0.21, "inconclusive")])
def test_a_proof_sets_the_wide_lower_bounds_against_the_narrow_upper_ones(tmp_path, lower, verdict):
    def bounds(mean, seed):
        return str(mean + np.random.default_rng(seed).normal(size=10) / 20).replace("\n", "")

    rows = [
        MLP | {"seed": seed, "width": width, "side": side, side: bounds(mean, seed + width)}
        for seed in range(3)
        for width, side, mean in ((128, "upper", 0.2), (512, "lower", lower))
    ]
    (claim,) = judged(tmp_path, "proof", rows).itertuples()
    assert claim.verdict == verdict and claim.ours == approx(lower - 0.2, abs=0.03)


def test_a_seed_that_is_under_way_does_not_bend_a_trend(tmp_path):
    whole = widths([0.5, 0.55, 0.6])
    begun = [row | {"seed": 3} for row in widths([9]) if row["width"] <= 256]
    before, after = (judged(tmp_path, "stability", rows) for rows in (whole, whole + begun))
    assert after["ours"].tolist() == approx(before["ours"].tolist())


@pytest.mark.parametrize(("margin", "verdict"), [(0, "supported"), (9, "contradicted")])
def test_the_norms_predict_through_w_and_not_the_product_alone(tmp_path, margin, verdict):
    rows = [
        row
        | {"log10_frobenius": row["mean"], "gamma": row["width"] ** margin * 1.0}
        | {"log10_spectral": -row["mean"]}
        for row in widths([0.5, 0.51, 0.52])
    ]
    assert list(judged(tmp_path, "weight_norms", rows)["verdict"]) == [verdict, "disagrees"]


def test_a_predictor_can_rise_with_accuracy_across_widths_and_fall_within_them():
    runs = pd.DataFrame(product((1, 2, 3), range(4)), columns=["width", "seed"])
    runs["test_accuracy"] = 10 * runs["width"] + runs["seed"]
    runs[list(PREDICTORS)] = 0.0
    runs["W"] = 10 * runs["width"] ** 2 + runs["seed"].map({0: 3, 1: 1, 2: 2, 3: 0})
    found = correlations(runs).set_index("predictor").loc["W"]
    assert found["across"][0] == approx(np.corrcoef([1, 2, 3], [1, 4, 9])[0, 1])
    half = 1.959964 / np.sqrt(12 - 3 - 2)
    assert found["within"] == approx(np.tanh(np.arctanh(-0.8) + np.array([0, -half, half])))


def test_a_correlation_that_rests_on_one_network_is_shown_without_it():
    runs = pd.DataFrame(product((1, 2, 3), range(3)), columns=["width", "seed"])
    runs["W"], runs["test_accuracy"] = [0, 1, 2] * 2 + [0, 1, 30], [0, 1, 0] * 2 + [0, 0, 30]
    assert correlations(runs, ["W"]).at[0, "within"][1] > 0.9
    assert weakest_within(runs, "W")[0] == approx(0)


def test_the_certificate_and_the_other_reading_of_batch_norm_have_their_own_rows(tmp_path):
    rising, falling = [0.5, 0.51, 0.52], [-0.5, -0.51, -0.52]
    judged(tmp_path, "stability", widths(rising) + widths(falling, bound="local"))
    rows = widths(rising, reading="folded") + widths(falling, reading="left out")
    verdicts = judged(tmp_path, "batch_norm", rows)["verdict"]
    assert verdicts["S(f) rises with width"] == "supported"
    assert verdicts["Certified S(f) rises with width"] == "disagrees"
    assert verdicts["Co-stability without BatchNorm in L rises with width"] == "disagrees"


def test_each_depth_has_its_own_verdict_and_must_fit(tmp_path):
    rising, falling = [0.5, 0.51, 0.52], [-0.5, -0.51, -0.52]
    rows = widths(rising) + widths(falling, depth=8) + widths(rising, depth=2, fit=0.9)
    rows = [row | {"dataset": "MNIST"} for row in rows]
    claims = judged(tmp_path, "stability", rows).loc["S(f) rises with width"]
    assert claims[["architecture", "role", "verdict"]].to_numpy().tolist() == [
        ["MLP of depth 4", "primary", "supported"],
        ["MLP of depth 8", "exploratory", "contradicted"],
        ["MLP of depth 2", "exploratory", "not tested"],
    ]


@pytest.mark.parametrize(
    ("spread", "verdict"), [(0.01, "supported"), (1, "inconclusive"), (100, "contradicted")]
)
def test_sam_and_variance(tmp_path, spread, verdict):
    rows = [
        MLP | {"bound": "co-stability", "seed": seed, "sharpness": name, "mean": seed * scale}
        for seed, (name, scale) in product(range(3), (("none", 1), ("sam", spread)))
    ]
    (claim,) = judged(tmp_path, "stability_sam", rows).itertuples()
    assert claim.verdict == verdict and claim.ours == approx(-2 * np.log(spread), abs=1e-9)


def test_the_product_and_both_readings_of_the_margin_are_kept_apart(tmp_path):
    rows = pairs(lambda seed: {"log10_frobenius": 5.3 + (seed - 1) / 1000, "clean_margin_5": 100})
    claims = judged(tmp_path, "vgg_runs", rows).loc[[PRODUCT, W, f"{W}, with clean margins"]]
    assert claims["ours"].tolist() == approx([0.3, 2.3, -0.7])
    assert claims["verdict"].tolist() == ["supported", "supported", "disagrees"]
    assert claims["paper_value"].iloc[0].startswith("13 times")


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        (pairs(tau=3.9), "6 of 6 runs lack τ ≥ 4"),
        (pairs(lambda seed: {"robust_margin_5": seed - 0.5}), "1 of 6 runs lack a positive margin"),
        (
            pairs(lambda seed: {} if seed else {"status": "diverged", "robust_margin_5": None}),
            "1 of 6 runs lack a positive margin",
        ),
        (pairs(lambda seed: {"status": "unfinished"}), "2 values of training"),
    ],
)
def test_runs_outside_the_regime_test_nothing(tmp_path, rows, reason):
    claim = judged(tmp_path, "vgg_runs", rows).loc[W]
    assert (
        claim["verdict"] == "not tested" and reason in claim["reason"] and np.isnan(claim["ours"])
    )


@pytest.mark.parametrize(("error", "verdict"), [(0.0545, "supported"), (0.1, "not tested")])
def test_only_w_needs_a_positive_margin(tmp_path, error, verdict):
    def outcome(seed):
        larger = {"log10_frobenius": 5.5 + seed / 100, "clean_gap": 0.3 + seed / 100}
        return larger | {"robust_train_error": error, "robust_margin_5": -0.1}

    verdicts = judged(tmp_path, "vgg_runs", pairs(outcome))["verdict"]
    assert verdicts[PRODUCT] == verdicts["Adversarial training widens the clean gap"] == verdict
    assert verdicts[W] == "not tested"


def test_networks_no_better_than_a_guess_test_nothing(tmp_path):
    claims = judged(tmp_path, "vgg_runs", pairs(robust_test_error=0.9))
    assert "beats a constant" in claims.at["Adversarial training widens the clean gap", "reason"]
    assert claims.at[PRODUCT, "reason"] == ""
    rows = pairs(dataset="CIFAR-100", clean_test_error=0.89)
    assert set(judged(tmp_path, "vgg_runs", rows)["verdict"]) == {"not tested"}


def test_the_seeds_that_were_read_first_confirm_nothing(tmp_path):
    def on_seeds(first, effect):
        rows = pairs(
            lambda seed: {"log10_frobenius": 5 + effect + seed / 100}, width=0.25, n=10_000
        )
        return [row | {"seed": first + row["seed"]} for row in rows]

    def verdicts(rows):
        return (
            judged(tmp_path, "vgg_runs", rows).loc[PRODUCT].set_index("role")["verdict"].to_dict()
        )

    assert verdicts(on_seeds(0, 1)) == {"primary": "not tested", "exploratory": "supported"}
    both = on_seeds(0, 1) + on_seeds(3, -1)
    assert verdicts(both) == {"primary": "contradicted", "exploratory": "supported"}


def test_the_decays_need_not_fit_to_set_the_product_against_the_gap(tmp_path):
    def outcome(k):
        unfit = {"robust_train_error": 0.6, "robust_margin_5": -1}
        return lambda seed: (
            unfit | {"log10_frobenius": 9 - k, "robust_gap": 0.8 - k * (0.2 + seed / 1e3)}
        )

    rows = [row for k in range(3) for row in pairs(outcome(k), weight_decay=3e-3 * k)]
    claim = judged(tmp_path, "decay_runs", rows).query("role == 'primary'").iloc[0]
    assert claim["verdict"] == "supported" and claim["ours"] == approx(20.1)


def test_a_trend_across_decays_names_those_that_it_used(tmp_path):
    rows = pairs(weight_decay=0) + pairs(weight_decay=3e-3) + pairs(weight_decay=9e-3)[:2]
    claim = judged(tmp_path, "decay_runs", rows).query("role == 'primary'").iloc[0]
    assert claim["scale"].endswith("seeds 0/1/2; decays 0/0.003")


def test_primary_claims_are_corrected_for_their_number(tmp_path):
    def larger(seed):
        return {"log10_frobenius": 5.3 + (seed - 1) / 10}

    claims = judged(tmp_path, "vgg_runs", pairs(larger) + pairs(larger, depth=13))
    primary, exploratory = claims.loc[PRODUCT].itertuples()
    assert (claims["role"] == "primary").sum() == 2 and primary.level == approx(1 - 0.05 / 3)
    assert (primary.verdict, exploratory.verdict) == ("inconclusive", "supported")
    assert primary.high - primary.ours == approx(7.648804 * 0.1 / np.sqrt(3))


def test_w_is_set_against_the_gap_at_equal_n(tmp_path):
    def model(k, **sizes):
        return pairs(lambda s: {"log10_frobenius": k, "robust_gap": k * (0.1 + s / 1e3)}, **sizes)

    rows = model(5) + model(7, depth=13) + pairs(lambda seed: {"log10_frobenius": 20}, n=99)
    claim = judged(tmp_path, "vgg_runs", rows).loc["Across depths, W goes with the robust gap"]
    assert claim["verdict"] == "agrees" and claim["ours"] == approx(10.1)


@pytest.mark.parametrize(("error", "verdict"), [(0.9, "supported"), (0.0, "not tested")])
def test_a_claim_about_failed_training_needs_a_failure(tmp_path, error, verdict):
    def outcome(seed):
        return {"clean_train_error": error + seed / 1000, "log10_frobenius": 6 + seed / 100}

    verdicts = judged(tmp_path, "decay_runs", pairs(outcome, weight_decay=0.01, tau=412))["verdict"]
    assert verdicts.filter(like="still has the larger norms").tolist() == [verdict]
    assert verdicts.filter(like="collapses").item() == ("supported" if error else "contradicted")


@pytest.mark.parametrize(("tau", "verdict"), [(84, "not tested"), (412, "contradicted")])
def test_a_threshold_of_decay_needs_the_papers_schedule(tmp_path, tau, verdict):
    """The two τ are those of 200 epochs on 10,000 and on 50,000 images."""
    verdicts = judged(tmp_path, "decay_runs", pairs(weight_decay=0.01, tau=tau))["verdict"]
    assert verdicts["From decay 0.006 the robust margin is negative"] == verdict
    assert verdicts["From decay 0.009 adversarial training collapses"] == verdict


def test_a_collapsed_run_does_not_count_as_a_narrow_gap(tmp_path):
    def outcome(gap, error=0.0):
        return lambda seed: {"robust_gap": gap * (1 + seed / 100), "clean_train_error": error}

    rows = pairs(outcome(0.5), weight_decay=1e-3) + pairs(outcome(0.6), weight_decay=3e-3)
    rows += pairs(outcome(0.0, error=0.9), weight_decay=9e-3)
    claims = judged(tmp_path, "decay_runs", rows)
    assert claims.loc["Weight decay narrows the robust gap", "verdict"] == "contradicted"
    assert claims["verdict"].filter(like="narrowest").item() == "not tested"
    claims = judged(tmp_path, "decay_runs", [row | {"tau": 412} for row in rows])
    assert claims["ours"].filter(like="narrowest").item() == approx(-10.1)


def test_a_smaller_size_does_not_stand_in_for_an_unfinished_headline(tmp_path):
    rows = pairs() + pairs(n=99, status="new")
    assert judged(tmp_path, "vgg_runs", rows).loc[W, "reason"] == "none of its runs is finished"


@pytest.mark.parametrize(("name", "table"), [("claims", claims_table), ("checks", checks_table)])
def test_the_published_verdicts_follow_from_the_published_tables(name, table):
    report = Path(__file__).parents[3] / "reports" / "cpu"
    published, computed = pd.read_csv(report / f"{name}.csv"), table(report / "tables")
    assert len(published) >= 12
    published = published.fillna({"reason": "", "unit": ""})
    pd.testing.assert_frame_equal(published, computed, check_dtype=False, rtol=1e-4)
