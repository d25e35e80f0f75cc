"""What the tables say about paper B."""

from pathlib import Path

import numpy as np
import pandas as pd
import seaborn as sns

from stablib.display import plots
from stablib.display.plots import bracketed
from stablib.replication.report.overview.finding import Finding, answer, listed, untested
from stablib.replication.study import paper_b
from stablib.replication.study.tables import describe_scale, finished

PRODUCT = "log10_frobenius"
RATIO = "log₁₀ of the ratio of products"


def larger_weights(tables: Path, claims: pd.DataFrame) -> Finding | None:
    if (table := finished(tables, "vgg_runs")) is None or (pairs := paper_b.ratios(table)).empty:
        return None
    cell = ["dataset", "depth", "n"]
    dataset, depth = table[cell[:2]].iloc[0]
    main = pairs.query("dataset == @dataset and depth == @depth")
    if (main := main[main["n"] == main["n"].max()]).empty:
        return None
    own = claims[claims["claim"] == "Adversarial training gives a larger norm product"]
    times, theirs = 10 ** main[PRODUCT], 10 ** paper_b.plotted_ratio(dataset, depth)
    sentences = [
        f"For VGG-{depth} on {main['n'].max():,} images of {dataset}, the product of the layers' "
        f"norms after adversarial training is {listed(map(plots.digits, times))} times that after "
        "standard training, seed by seed."
    ]
    if theirs > 0:
        sentences.append(f"The authors' plot has about {theirs:.0f}.")
    sentences += untested(own[own["role"] == "primary"])
    others = [
        f"{verdict} for {listed(f'{r.architecture} on {r.dataset}' for r in rows.itertuples())}"
        for verdict, rows in own[own["role"] != "primary"].groupby("verdict")
    ]
    sentences += [f"As an exploratory claim it is {'; '.join(others)}."] if others else []
    pairs["network"] = [f"{r.dataset}, VGG-{r.depth}, n = {r.n:,}" for r in pairs.itertuples()]
    pairs["fit"] = np.where(pairs["log10_gamma"].isna(), "ours, γ ≤ 0", "ours")
    figure, (ax,) = plots.panels(1, height=1.1 + 0.24 * pairs["network"].nunique())
    figure.set_figwidth(9.6)
    shades = {"ours": plots.RED, "ours, γ ≤ 0": plots.GREY}
    sns.stripplot(pairs, x=PRODUCT, y="network", hue="fit", palette=shades, jitter=False, ax=ax)
    largest = pairs.sort_values("n").drop_duplicates(cell[:2], keep="last")
    plotted = [paper_b.plotted_ratio(row.dataset, row.depth) for row in largest.itertuples()]
    if np.isfinite(plotted).any():
        ax.scatter(plotted, largest["network"], marker="D", color="0.2", label="the authors'")
    ax.axvline(0, color="black", linestyle=":")
    ax.set(xlabel=f"{RATIO}, adversarial over standard", ylabel="")
    ax.legend()
    return Finding(
        paper="B",
        topic="Larger weights",
        headline=answer(
            own,
            "adversarial training gives larger weights",
            "adversarial training gives smaller weights",
        ),
        sentences=sentences,
        figure=figure,
        title="To the right of the line, adversarial training has the larger norms",
        table="vgg_runs",
        scale=describe_scale(table),
        reading="A dot is a seed. The authors' values are for full width and far more images.",
    )


def the_sign(tables: Path, claims: pd.DataFrame) -> Finding | None:
    if (table := finished(tables, "vgg_map")) is None:
        return None
    pairs = paper_b.ratios(table)
    if (effects := paper_b.map_effects(pairs)).empty:
        return None
    inner, clear = paper_b.map_cells(pairs), effects[effects["low"] * effects["high"] > 0]
    means = 10 ** inner.groupby(["τ", "lr", "n"])[PRODUCT].mean()
    ends = [
        f"{plots.digits(means[at])} (τ = {at[0]:g}, rate {at[1]:g}, n = {at[2]:,})"
        for at in (means.idxmin(), means.idxmax())
    ]
    changes = [
        f"raising {row.factor} from {row.least:g} to {row.most:g} multiplies it by "
        + bracketed(10**row.change, 10**row.low, 10**row.high, ".2f")
        for row in effects.itertuples()
    ]
    rows = inner.assign(rate="rate " + inner["lr"].astype(str))
    figure, (ax,) = plots.panels(1, height=2.8)
    plots.lines(ax, rows, "τ", PRODUCT, "rate", style="n", log="x", ylabel=RATIO)
    ax.axhline(0, color="black", linestyle=":")
    return Finding(
        paper="B",
        topic="The recipe",
        headline=f"The ratio of the norms depends on {listed(clear['factor'])}"
        if len(clear)
        else "No single part of the recipe clearly moves the ratio of the norms",
        sentences=[
            "We varied the recipe at a fixed number of steps. Its τ says how far weight decay has "
            "acted, and the paper's runs have 4 to 21.",
            f"The ratio of adversarial to standard ranges from {ends[0]} to {ends[1]}.",
            f"On average, {listed(changes)}.",
        ],
        figure=figure,
        title="Above the line, the result has the paper's sign",
        table="vgg_map",
        scale=describe_scale(table[table["n"].isin(inner["n"])]),
        reading="Mean ± deviation over seeds. The intervals in the text are uncorrected, at 95%.",
    )


def across_depths(tables: Path, claims: pd.DataFrame) -> Finding | None:
    own = claims[claims["claim"] == "Across depths, W goes with the robust gap"].head(1)
    if own.empty or own["reason"].iloc[0] or (table := finished(tables, "vgg_runs")) is None:
        return None
    claim = own.iloc[0]
    table = paper_b.with_weight_factors(table[table["dataset"] == claim["dataset"]])
    if (rows := paper_b.at_every_depth(table))["depth"].nunique() < 2:
        return None
    rows = rows.assign(gap=100 * rows["robust_gap"], model="VGG-" + rows["depth"].astype(str))
    figure, axes = plots.panels(2, height=2.6, sharey=True)
    for ax, (x, label) in zip(
        axes, {PRODUCT: "norm product", "log10_W_frobenius": "W"}.items(), strict=True
    ):
        order = sorted(rows["model"].unique())
        sns.scatterplot(rows, x=x, y="gap", hue="model", hue_order=order, palette="crest", ax=ax)
        ax.set(xlabel=f"log₁₀ {label}", ylabel="robust gap (points)")
    sentences = ["The paper claims no trend across depths, so this is only a check."]
    if np.isfinite(claim["ours"]):
        slope = bracketed(*claim[["ours", "low", "high"]])
        sentences.append(
            f"Across the depths that fit, a tenfold W goes with {slope} points more robust gap."
        )
    if unfit := int((rows["gamma"] <= 0).sum()):
        sentences.append(f"W is undefined for {unfit} of the {len(rows)} networks, since γ ≤ 0.")
    if len(gaps := rows.loc[rows["gamma"] > 0, "gap"]):
        sentences.append(
            f"The networks that fit have gaps of {gaps.min():.0f} to {gaps.max():.0f} points, and "
            "no gap can pass 100."
        )
    return Finding(
        paper="B",
        topic="Norms and the gap",
        headline="The norms and the gap, across depths",
        sentences=sentences + untested(own),
        figure=figure,
        title="The robust gap against the norms, across depths",
        table="vgg_runs",
        scale=describe_scale(rows),
        reading="A dot is an adversarially trained network.",
    )


def weight_decay(tables: Path, claims: pd.DataFrame) -> Finding | None:
    if (table := finished(tables, "decay_runs")) is None:
        return None
    rows = table.merge(table[["dataset", "depth"]].head(1)).query("training == 'adversarial'")
    rows = rows[rows["n"] == rows["n"].max()]
    if rows["weight_decay"].nunique() < 2:
        return None
    own = claims[claims["claim"] == "Weight decay narrows the robust gap"].head(1)
    errors = {"robust_test_error": "test", "robust_train_error": "train"}
    rows = rows.assign(**{name: 100 * rows[column] for column, name in errors.items()})
    means = rows.groupby("weight_decay")[[PRODUCT, *errors.values()]].mean()
    first, last = means.iloc[0], means.iloc[-1]
    sentences = [
        f"From a decay of {first.name:g} to {last.name:g}, the norm product of the adversarial "
        f"networks is multiplied by {plots.digits(10 ** (last[PRODUCT] - first[PRODUCT]))}.",
        f"Their error under attack goes from {first['test']:.1f}% to {last['test']:.1f}% on test "
        f"images, and from {first['train']:.1f}% to {last['train']:.1f}% on training images.",
        "Only a fall in the first is a gain.",
    ]
    figure, (left, right) = plots.panels(2, height=2.6)
    rows = rows.assign(place=rows["weight_decay"].rank(method="dense"))
    plots.lines(left, rows, "place", PRODUCT, color=plots.RED, ylabel="log₁₀ norm product")
    both = rows.melt(["place"], list(errors.values()), "split")
    plots.lines(right, both, "place", "value", "split", ylabel="error under attack (%)")
    for ax in (left, right):
        ax.set_xticks(range(1, len(means) + 1), [f"{decay:g}" for decay in means.index])
        ax.set_xlabel("weight decay")
    return Finding(
        paper="B",
        topic="Weight decay",
        headline=answer(
            own, "weight decay narrows the robust gap", "weight decay widens the robust gap"
        ),
        sentences=sentences + untested(own),
        figure=figure,
        title="The norms and the two ends of the robust gap, against the decay",
        table="decay_runs",
        scale=describe_scale(rows),
        reading="Adversarial training. Mean ± deviation over seeds. The decays are evenly spaced.",
    )


def the_bounds(tables: Path, claims: pd.DataFrame) -> Finding | None:
    if (table := finished(tables, "vgg_bounds")) is None:
        return None
    if (rows := table.dropna(subset="log10_gap_bound")).empty:
        return None
    least, theorem = rows["log10_gap_bound"].min(), rows[rows["bound"] == "Theorem 9"]
    kind = np.where(rows["shape_only"].eq(True) | rows["needs"].notna(), "a size only", "sound")
    figure, (ax,) = plots.panels(1, height=2.6)
    figure.set_figwidth(9.6)
    shades = {"sound": plots.BLUE, "a size only": plots.GREY}
    sns.stripplot(rows, x="log10_gap_bound", y="bound", hue=kind, palette=shades, jitter=0, ax=ax)
    ax.axvline(0, color=plots.RED, label="the largest\npossible gap")
    ax.set(xlabel="log₁₀ of the bound on the robust gap", ylabel="")
    ax.legend()
    low, high = theorem["log10_gap_bound"].agg(["min", "max"]).map("{:.0f}".format)
    return Finding(
        paper="B",
        topic="The bounds",
        headline="As numbers, all the bounds are vacuous"
        if least >= 0
        else "Some bounds are not vacuous",
        sentences=[
            "A gap cannot exceed 1. The paper's Theorem 9 allows one that is larger by "
            f"{low if low == high else f'{low} to {high}'} orders of magnitude.",
            f"The least of the {rows['bound'].nunique()} bounds that we compute allows "
            f"{plots.digits(10**least)}.",
            f"A bound needs γ > 0, which {rows['run'].nunique()} of these "
            f"{table['run'].nunique()} adversarial networks have.",
        ],
        figure=figure,
        title="Each bound on the robust gap, beside the largest that a gap can be",
        table="vgg_bounds",
        scale=describe_scale(rows),
        reading="A dot is a network. A grey bound's conditions do not hold for a VGG.",
    )
