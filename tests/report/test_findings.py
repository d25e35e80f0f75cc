"""What is written about the published runs is what their tables give."""

import re
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from output_check import visible
from write_reference import README, readme

from stablib.display.execution import NOTEBOOKS
from stablib.experiments.store import open_store
from stablib.lab import PUBLISHED
from stablib.lab.claims import read_claims
from stablib.report import pages

PATHS = sorted(NOTEBOOKS.glob("[0-9]*.ipynb"))
INTERVAL = r"[+−]?[\d.]+(?:% a doubling| times)? \[[+−]?[\d.]+, [+−]?[\d.]+\]"


def outputs_of(*paths):
    cells = (cell for path in paths for cell in nbformat.read(path, 4).cells)
    return " ".join(visible(cell.get("outputs", [])) for cell in cells)


def conclusions(path):
    cells = nbformat.read(path, 4).cells
    return " ".join(cell.source for cell in cells if "conclusion" in cell.metadata.get("tags", []))


def unfounded(prose, outputs):
    """The intervals that no claim states, and the decimals that no output shows."""
    intervals = set(re.findall(INTERVAL, prose)) - set(read_claims(PUBLISHED)["stated"])
    decimals = set(re.findall(r"\d+\.\d+", re.sub(rf"{INTERVAL}|\(http.*?\)", "", prose)))
    return intervals | decimals - set(re.findall(r"\d+\.\d+", outputs))


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_a_conclusions_numbers_are_in_its_outputs(path):
    assert not unfounded(conclusions(path), outputs_of(*PATHS if path is PATHS[0] else [path]))


def test_the_readme_has_the_published_findings():
    text = README.read_text("utf-8")
    assert text == readme(), "run `make reference`"
    findings = text[text.index("<!-- findings") : text.index("## What it needs")]
    assert not unfounded(findings, outputs_of(*PATHS))
    assert unfounded(f"{findings} 19.5 [19.2, 19.8] and 12.345", outputs_of(*PATHS)) == {
        "19.5 [19.2, 19.8]",
        "12.345",
    }


def test_the_published_claims_are_those_of_the_notebooks(tmp_path):
    for path in PATHS:
        (tmp_path / path.name).write_bytes(path.read_bytes())
    pages.write_claims(tmp_path, tmp_path / "none")
    for name in ("claims.csv", "checks.csv", "claims.tex"):
        assert (tmp_path / name).read_bytes() == (PUBLISHED / name).read_bytes()


def test_one_effect_has_one_interval_and_a_table():
    claims = read_claims(PUBLISHED)
    assert not claims.duplicated(["claim", "dataset", "architecture"]).any()
    assert all((PUBLISHED / "tables" / f"{name}.csv").exists() for name in claims["table"])


def test_the_withdrawn_verdicts_stay_withdrawn():
    claims = (
        read_claims(PUBLISHED).query("role == 'primary'").set_index(["claim", "dataset"])["verdict"]
    )
    assert claims["W_adv > W_std", "CIFAR-10"] == "not tested"
    assert (
        claims["At equal fit, the norm product goes with the robust gap", "CIFAR-10"]
        == "inconclusive"
    )
    assert claims["Normalised co-stability rises with width", "MNIST"] == "contradicted"


def test_every_row_of_a_kept_network_is_of_its_training():
    entries = open_store(PUBLISHED / "store", create=False).entries()
    tables = [pd.read_csv(path) for path in Path(PUBLISHED, "tables").glob("*.csv")]
    rows = pd.concat(table for table in tables if "result" in table and len(table))
    assert len(entries) >= 2
    for entry in entries:
        own, history = rows[rows["run"] == f"#{entry.key[:8]}"], entry.record()["history"]
        assert entry.status() == "done" and set(own["epochs"]) == {len(history)}
        assert "accuracy" not in history[-1] or set(own["fit"]) == {history[-1]["accuracy"]}
