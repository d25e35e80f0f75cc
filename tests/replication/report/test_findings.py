"""The README and the discussion say what the published tables say."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from write_reference import README, readme

from stablib.replication.report.pages import findings_stamp
from stablib.replication.report.summary import main_claims, published_folder
from stablib.replication.study import distances, paper_a, paper_b
from stablib.replication.study.claims import all_claims
from stablib.replication.study.tables import finished
from stablib.tools.audit.summary import down, up

TABLES = published_folder() / "tables"
STAMP, _, TEXT = (published_folder() / "discussion.md").read_text("utf-8").partition("\n")
# Names and settings, which are no results.
GIVEN = r"CIFAR-10|VGG-11|Theorem 9|[Ww]idth 128( to 1024)?|[Ww]idth 512|9[59]% of|10,000"
GIVEN += r"|200 epochs|5 steps of PGD, or 3|and not 20|exceed 1|counted as 0|8/255|ℓ2|from 0 to 1"


@pytest.fixture(scope="module")
def claims():
    return all_claims(TABLES)


def of_paper_a(claim):
    mlps = finished(TABLES, "stability").query("dataset == 'CIFAR-10'")
    mlps = mlps.groupby("width")[["epochs", "test_accuracy"]].mean()
    fixed = finished(TABLES, "fixed_epochs").query("dataset == 'CIFAR-10' and width == 128")
    proof = finished(TABLES, "proof")
    lower, upper = (
        proof[side].map(distances.unpacked).explode().mean() for side in ("lower", "upper")
    )
    areas = distances.areas(finished(TABLES, "mlp_distances")).query("dataset == 'CIFAR-10'")
    gain = areas.groupby("width")[["train", "test"]].mean().loc[[128, 1024]].diff().iloc[1]
    right = finished(TABLES, "mlp_distances").query("dataset == 'CIFAR-10' and split == 'test'")
    right = right.assign(
        radius=[distances.robust_radii(row, "upper") for _, row in right.iterrows()]
    )
    right = right.explode("radius").query("radius > 0").groupby("width")["radius"].mean()
    spread = pd.read_csv(TABLES / "isoperimetry.csv").set_index("dataset")["spread √(c/d)"]
    attacked = finished(TABLES, "stability").query("split == 'test' and bound == 'attack'")
    means = attacked.query("depth == 4").groupby(["dataset", "width"])["mean"].mean()
    spreads = means.groupby("dataset").max() / spread
    unresolved = finished(TABLES, "radius_grid").query("split == 'test'")["unresolved"].mean()
    narrow = attacked.query("dataset == 'CIFAR-10' and width <= 512")
    controlled = next(paper_a.stability_claims(narrow))
    assert claim("S(f) saturates").verdict == "supported"
    assert claim("S(f) saturates", "MNIST").verdict == "inconclusive"
    return [
        f"at most {spreads['MNIST']:.2f} on MNIST and {spreads['CIFAR-10']:.2f}",
        f"leave {unresolved:.0%} of",
        f"{claim('S(f) rises with w', 'MNIST').stated} on MNIST",
        f"{claim('S(f) rises with w').stated} on CIFAR-10",
        f"CNNs, by {claim('S(f) rises with w', table='networks').stated}",
        f"at least {down(lower)}, and width 128 lets an attack within {up(upper)}",
        "doublings add {:.0%}, {:.0%} and {:.0%}".format(*means["CIFAR-10"].pct_change().dropna()),
        f"about {mlps['epochs'][128]:.0f} epochs and width 512 about {mlps['epochs'][512]:.0f}",
        f"distance grows by {controlled.stated.partition(' [')[0]}.",
        f"all train for {fixed['epochs'].max()} epochs",
        f"the growth is only {claim('S(f) at fixed').stated}",
        f"fits just {fixed['fit'].mean():.0%}",
        f"{fixed['test_accuracy'].mean():.1%} against {mlps['test_accuracy'][128]:.1%}",
        f"with stability at {claim('S(f) rises with test').ours:.3f}",
        f"spectral norms at {claim('A larger spectral').ours:.3f}".replace("-", "−"),
        f"measure W at {claim('Larger weight norms').ours:.3f}",
        f"right, it adds {right[1024] - right[128]:.2f}",
        f"adds {gain['train']:.2f} to the area on training images and only {gain['test']:.2f}",
    ]


def of_co_stability(claim):
    ends = [
        claim(c, "MNIST").stated.partition(" [")[0] for c in ("Normalised", "Co-stability by the")
    ]
    rows = finished(TABLES, "co_stability").query("dataset == 'CIFAR-10'")
    curves = rows.pivot_table("mean", "width", ["end", "seed"])
    growth = np.log(curves).apply(lambda curve: np.polyfit(np.log2(curve.index), curve, 1)[0])
    rises = claim("Normalised")
    assert rises.verdict == "inconclusive" and (growth > 0).all()
    assert curves["ECLipsE"].mean(axis=1).pct_change()[1024] < 0.02
    return [
        f"by {ends[0]} with one end and by {ends[1]} with the other",
        f"includes no change: {rises.stated}",
        "{} seeds would decide it, with a chance of {:.0%}".format(
            *max(seeds_to_decide(own, rises.level) for _, own in growth.groupby("end"))
        ),
    ]


def seeds_to_decide(effects, level):
    """Return the fewest seeds whose interval leaves out 0 four times in five, and that chance."""
    for n in range(2, 100):
        shift = effects.mean() / effects.std() * n**0.5
        chance = stats.nct.sf(stats.t.ppf((1 + level) / 2, n - 1), n - 1, shift)
        if chance >= 0.8:
            return n, chance


def of_paper_b(claim):
    pair = paper_b.main_pair(finished(TABLES, "vgg_runs"))
    robust = pair.query("training == 'adversarial'")
    errors = robust[["robust_train_error", "robust_test_error"]].mean()
    ratios = paper_b.ratios(finished(TABLES, "vgg_map")).groupby(["lr", "tau", "n"])
    ratios = 10 ** ratios["log10_frobenius"].mean()
    assert ratios.idxmin()[0] == 0.01 and ratios.idxmin()[1] < 0.1
    bounds, attacks = (
        finished(TABLES, f"vgg_{t}").merge(pair["run"]) for t in ("bounds", "attacks")
    )
    bound = bounds.loc[bounds["bound"] == "Theorem 9", "log10_gap_bound"]
    product, effects = claim("Adversarial training gives"), paper_b.paired(pair, "log10_frobenius")
    assert product.verdict == "inconclusive" and (effects > 0).all()
    norms = finished(TABLES, "vgg_norms").merge(pair["run"]).query("epoch == epochs")
    layers = norms.groupby("training").mean(numeric_only=True).filter(like="norm_").dropna(axis=1)
    assert (layers.loc["adversarial"] > layers.loc["standard"]).tolist() == [False] * 5 + [True] * 4
    assert claim("Adversarial margins are smaller, on clean").verdict == "disagrees"
    assert (pair["precision"] == "float32").sum() == (robust["precision"] == "float32").sum() == 2
    return [
        "get {:.1%} of their training images wrong and {:.1%}".format(*errors),
        f"W is {claim('W_adv > W_std').stated} as large",
        f"the first is {10 ** claim('Adversarial margins are smaller').ours:.1f} times smaller",
        f"W is only {claim('W_adv > W_std, with').stated} as large",
        f"product is {product.stated} that",
        f"plot has {product.paper_value.partition(' (')[0]}",
        "{} seeds would decide it, with a chance of {:.0%}".format(
            *seeds_to_decide(effects, product.level)
        ),
        f"gave {claim('Adversarial training gives', role='exploratory').stated}",
        f"ratio is only {claim('Adversarial training gives a larger (1,∞)').stated}",
        f"product is {ratios.min():.2f} times",
        f"{bound.mean():.0f} orders of magnitude",
        f"on {attacks['points'].max()} of the test images",
        f"{attacks['strong'].mean():.1%} robust error, against PGD's {attacks['pgd'].mean():.1%}",
    ]


def of_the_decays(claim):
    runs = finished(TABLES, "decay_runs").groupby("weight_decay").mean(numeric_only=True)
    none, mild, strong, most = runs.loc[0], runs.loc[0.003], runs.loc[0.006], runs.iloc[-1]
    assert mild["robust_train_error"] < 0.1
    searched = finished(TABLES, "decay_distances")
    areas = distances.areas(searched).groupby("weight_decay")[["train", "test"]].mean()
    fall = 1 - areas.loc[most.name] / areas.loc[0]
    broken = {
        split: np.mean([distances.robust_radii(r, "upper") <= 8 / 255 for _, r in own.iterrows()])
        for split, own in searched[searched["weight_decay"] == most.name].groupby("split")
    }
    assert broken["test"] >= 0.9
    assert areas["test"][strong.name] <= areas["test"][0]
    return [
        f"A decay of {most.name:g} makes",
        f"product {10 ** (none - most)['log10_frobenius']:.0f} times smaller",
        f"from {100 * none['robust_gap']:.1f} to {100 * most['robust_gap']:.1f} points",
        f"that is {claim('Across decays').stated} points",
        f"rises from {none['robust_train_error']:.1%} to {most['robust_train_error']:.1%}",
        f"goes from {none['robust_test_error']:.1%} to {most['robust_test_error']:.1%}",
        f"falls by {fall['train']:.0%} on training images, and by {fall['test']:.0%} on",
        f"A decay of {mild.name:g} leaves",
        f"product {10 ** (none - mild)['log10_frobenius']:.1f} times smaller",
        f"adds {areas['test'][mild.name] / areas['test'][0] - 1:.0%} to the mean radius",
        f"still {100 * mild['robust_gap']:.1f} points",
        f"At {strong.name:g} the gap has begun to close, at {100 * strong['robust_gap']:.1f}",
        f"already {strong['robust_train_error']:.1%}",
        f"test error is {strong['robust_test_error']:.1%}",
        f"breaks {broken['train']:.1%} of the training images and {broken['test']:.1%}",
        f"the first {searched['points'].max()} of each",
    ]


def test_every_number_of_the_discussion_is_in_the_tables(claims):
    def claim(start, dataset="CIFAR-10", **columns):
        own = claims[claims["claim"].str.startswith(start) & (claims["dataset"] == dataset)]
        own = own[own[list(columns)].eq(pd.Series(columns)).all(axis=1)]
        return next(r for r in own.itertuples() if not r.reason)

    text = " ".join(TEXT.split())
    parts = of_paper_a, of_co_stability, of_paper_b, of_the_decays
    for phrase in (phrase for part in parts for phrase in part(claim)):
        assert phrase in text
        text = text.replace(phrase, "")
    assert re.findall(r".{20}\d.{20}", re.sub(GIVEN, "", text)) == []


def test_the_discussion_and_the_readme_are_about_todays_findings(claims):
    stamp = findings_stamp(main_claims(claims))
    assert stamp in STAMP, f"read both against the new table, and then put {stamp} in line 1"
    assert README.read_text("utf-8") == readme(), "run `make reference`"


def test_a_row_follows_its_claim(claims):
    def rows(table):
        return main_claims(table).set_index("Claim")

    wider = "A: Wider networks are more stable (CIFAR-10)"
    assert "At equal epochs, over widths 128/256/512, it" in rows(claims)["Caveat"][wider]
    assert len(rows(claims)) == 8
    unproven = rows(claims.replace({"verdict": {"agrees": "inconclusive"}}))
    assert "An attack alone" in unproven["Caveat"][wider] and "not proven" in set(
        unproven["Verdict"]
    )
    untested = rows(claims.assign(reason="2 of 6 runs lack a fit"))
    assert set(untested["Verdict"]) == {"not tested"} and set(untested["Ours [interval]"]) == {""}


def test_the_row_on_decay_says_which_error_moved(claims):
    def caveat(table):
        return main_claims(table, "06")["Caveat"].item()

    stated = claims[claims["table"] == "decay_runs"].set_index("claim")["stated"]
    train, test = "raises the training error", "lowers the robust test error"
    assert f"training error rises by {stated[f'Weight decay {train}']} points" in caveat(claims)
    assert f"test error falls by {stated[f'Weight decay {test}']}" in caveat(claims)
    assert "A gap also closes" in caveat(claims[claims["claim"] != f"Weight decay {test}"])


def test_an_undecided_row_gives_the_earlier_seeds_only_if_there_are_some(claims):
    def caveat(table):
        return main_claims(table, "05")["Caveat"].iloc[0]

    product = claims[claims["claim"] == "Adversarial training gives a larger norm product"]
    product = product.assign(verdict="inconclusive")
    assert f"Earlier seeds gave {product['stated'].iloc[1]}" in caveat(product)
    assert "Earlier" not in caveat(product.query("role == 'primary'"))
