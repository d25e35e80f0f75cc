"""What the tables say about the claims that paper A's full version adds."""

from pathlib import Path

import pandas as pd

from stablib.display import plots
from stablib.replication.report.overview.finding import Finding, answer, growth, listed
from stablib.replication.study.predictors import correlations, predictors, weakest_within
from stablib.replication.study.tables import describe_scale, finished


def other_networks(tables: Path, claims: pd.DataFrame) -> Finding | None:
    table, grid = (finished(tables, name) for name in ("networks", "networks_radius_grid"))
    if table is None or grid is None or table["width"].nunique() < 2:
        return None
    own = claims[claims["table"].isin(["networks", "steps_high_effort"])]
    own = own[(own["role"] != "check") & (own["claim"] == "S(f) rises with width")]
    found, capped = table.query("bound == 'attack'"), grid.query("split == 'test'")
    effort = finished(tables, "networks_high_effort")
    sentences = ["We know these experiments at second hand, so the networks' details are ours."]
    for network, rows in found.groupby("network", sort=False):
        alike = own[own["architecture"].str.startswith(str(network))]
        sentences += growth(
            alike, f"For {network}s, a doubling of the width", "the attacked distance"
        )
        theirs = capped.loc[capped["network"] == network, "capped"].mean()
        sentences.append(
            f"Over all widths, radii up to 2 report {theirs:.2f} for them, and our search finds "
            f"{rows['mean'].mean():.2f} on the same points, in all of space."
        )
        if effort is not None and len(again := effort[effort["network"] == network]):
            gain = (1 - again["high"] / again["default"]).groupby(again["width"]).mean()
            sentences.append(
                f"High effort comes {gain.min():.1%} to {gain.max():.1%} nearer still, "
                "depending on the width."
            )
    rows = pd.concat(
        [
            capped.assign(mean=capped["capped"], method="radii to 2"),
            found.assign(method="our search"),
        ]
    )
    judged = own.loc[own["reason"] == "", "architecture"].str.partition(" of ").get(0, [])
    networks = listed(f"{name}s" for name in dict.fromkeys([*judged] or found["network"]))
    return Finding(
        paper="A",
        topic="Steps and convolutions",
        headline=answer(
            own,
            f"wider {networks} are more stable under attack",
            f"wider {networks} are less stable under attack",
        ),
        sentences=sentences,
        figure=plots.by_network(rows.reset_index()),
        title="Two upper bounds on class stability",
        table="networks",
        scale=describe_scale(found),
        reading=f"{found['points'].max()} test points. Mean ± deviation over seeds.",
    )


def norms_as_predictors(tables: Path, claims: pd.DataFrame) -> Finding | None:
    stability, norms = (finished(tables, name) for name in ("stability", "weight_norms"))
    if stability is None or norms is None or norms["width"].nunique() < 3:
        return None
    runs, depth = predictors(stability, norms), norms["depth"].iloc[0]
    sentences = [
        "Paper A expects test accuracy to rise with stability, and paper B's bound suggests that "
        "it falls with W, the norm product over the margin."
    ]
    for dataset, rows in runs[runs["depth"] == depth].groupby("dataset", sort=False):
        found = (
            correlations(rows)
            .set_index("predictor")
            .map(lambda r: plots.bracketed(r[0], r[1], r[2], ".2f"))
        )
        across, within = (
            f"{found.at['S(f)', kind]} with S(f) and {found.at['W', kind]} with W" for kind in found
        )
        sentences.append(
            f"On {dataset} at depth {depth}, its correlation across widths is {across}. Between "
            f"the seeds of one width it is {within}. Without the one network that does most for "
            f"that, W has {plots.bracketed(*weakest_within(rows, 'W'), '.2f')}. The spectral "
            f"product has {found.at['spectral product', 'across']} across widths."
        )
    shown = runs[runs["dataset"] == runs["dataset"].iloc[0]]
    return Finding(
        paper="A",
        topic="Stability or norms",
        headline=answer(
            claims.query("table == 'weight_norms' and role != 'check'"),
            "across widths, test accuracy rises in spite of larger weight norms",
            "across widths, larger weight norms go with a lower test accuracy",
        ),
        sentences=sentences,
        figure=plots.against_accuracy(shown, ["S(f)", "S*/L", "W"]),
        title="Three predictors of test accuracy",
        table="weight_norms",
        scale=describe_scale(shown),
        reading="One mark a network; larger marks are wider.",
    )
