"""The verdicts that a folder of result tables gives on the two papers."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path

import pandas as pd

from stablib.experiments.intervals import Claim
from stablib.replication.study import paper_a, paper_b
from stablib.replication.study.tables import finished, read_table

JUDGES: dict[str, Callable[[pd.DataFrame], Iterator[Claim]]] = {
    "stability": paper_a.stability_claims,
    "co_stability": paper_a.co_stability_claims,
    "proof": paper_a.proof_claims,
    "radius_grid": paper_a.protocol_claims,
    "radius_grid_full": partial(paper_a.protocol_claims, full=True),
    "high_effort": paper_a.effort_claims,
    "batch_norm": paper_a.batch_norm_claims,
    "fixed_epochs": partial(paper_a.control_claims, when=" at fixed epochs"),
    "weight_norms": paper_a.norm_claims,
    "stability_sam": paper_a.sam_claims,
    "networks": paper_a.control_claims,
    "networks_radius_grid": partial(paper_a.protocol_claims, full=True),
    "networks_high_effort": paper_a.effort_claims,
    "steps_high_effort": paper_a.step_claims,
    "vgg_runs": paper_b.complexity_claims,
    "vgg_radii": paper_b.radius_claims,
    "decay_runs": paper_b.decay_claims,
}


def claims_table(tables: Path) -> pd.DataFrame:
    """Return the papers' claims that the result tables in this folder speak to."""
    return all_claims(tables).query("role != 'check'").reset_index(drop=True)


def checks_table(tables: Path) -> pd.DataFrame:
    """Judge the checks on those claims: bounds, efforts and recipes that no paper speaks of."""
    return all_claims(tables).query("role == 'check'").reset_index(drop=True)


def all_claims(tables: Path) -> pd.DataFrame:
    """Return the claims and the checks together."""
    rows = [
        asdict(claim) | {"verdict": claim.verdict, "table": name, "stated": claim.stated}
        for name, judge in JUDGES.items()
        if finished(tables, name) is not None
        for claim in judge(read_table(tables / f"{name}.csv"))
    ]
    released = [item.name for item in fields(Claim) if item.name != "unit"]
    return pd.DataFrame(rows, columns=[*released, "verdict", "table", "unit", "stated"])
