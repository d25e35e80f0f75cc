"""The verdicts that a folder of result tables gives on the two papers."""

from dataclasses import asdict, fields
from pathlib import Path

import pandas as pd

from stablib.study import paper_a, paper_b
from stablib.study.tables import read_table
from stablib.study.verdicts import Claim

JUDGES = {
    "stability": paper_a.stability_claims,
    "stability_sam": paper_a.sam_claims,
    "vgg_runs": paper_b.complexity_claims,
    "decay_runs": paper_b.decay_claims,
}


def claims_table(tables: Path) -> pd.DataFrame:
    """The claims that the result tables in this folder speak to."""
    claims: list[Claim] = []
    for name, judge in JUDGES.items():
        if (path := tables / f"{name}.csv").exists():
            table = read_table(path)
            if (table["status"] == "done").any():
                claims += judge(table)
    rows = [asdict(claim) | {"verdict": claim.verdict} for claim in claims]
    return pd.DataFrame(rows, columns=[*(field.name for field in fields(Claim)), "verdict"])
