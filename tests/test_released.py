"""What users stored with a release still opens. Never rewrite the files in tests/released."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from notebook_cells import run_cells

import stablib
from stablib import measurements
from stablib.display import plots
from stablib.experiments.fingerprint import fingerprint
from stablib.measurements import distances
from stablib.training.models import mlp

RELEASED = Path(__file__).parent / "released"


def test_a_users_function_keeps_the_fingerprint_that_its_results_are_stored_under():
    # Code differs between releases of Python, so these are the things that code may read.
    assert fingerprint([measurements, measurements.accuracies, mlp]) == "763ca2954da5b3e2"
    read = [stablib, stablib.pgd, stablib.measure_stability, stablib.model_norms, plots]
    read += [stablib.certified_radius, measurements.weight_norms, measurements.gaps_and_norms]
    assert fingerprint([*read, distances.unpacked, distances]) == "baf94dc618d40aa2"


def redrawn(folder, steps, tmp_path):
    """Run every cell on a copy of a released report, which must stay as it is."""
    out = shutil.copytree(RELEASED / folder, tmp_path / "report")
    found = {step: run_cells(step, "all", out_dir=str(out), redraw=True) for step in steps}
    for path in (RELEASED / folder).rglob("*.*"):
        assert (out / path.relative_to(RELEASED / folder)).read_bytes() == path.read_bytes()
    return found


@pytest.mark.slow
def test_tables_of_format_1_are_redrawn(tmp_path):
    found = redrawn("1/report", ["03", "05", "06", "11", "13"], tmp_path)
    lab = found["03"]["lab"]
    assert [len(lab.read(name)) for name in ("mlp_runs", "vgg_runs", "decay_runs")] == [45, 42, 24]
    assert lab.read("decay_runs")["tau"].max() == pytest.approx(0.05 / 0.1 * 5 * 0.05 * 105.5)
    assert set(found["05"]["claims"]["verdict"]) == {"not tested"}  # their τ is far too small


@pytest.mark.slow
def test_the_tables_of_e4e1fbe_give_the_intervals_that_it_published(tmp_path):
    found = redrawn("e4e1fbe", ["04", "05", "06", "09", "10"], tmp_path)
    now = pd.concat(names["claims"] for names in found.values())
    then = pd.concat(pd.read_csv(RELEASED / "e4e1fbe" / f"{n}.csv") for n in ("claims", "checks"))
    both = now.merge(then, on=["claim", "dataset", "architecture", "role"], suffixes=("", "_then"))
    corrected = both["claim"].str.match("W_adv > W_std$|Normalised co-stability|The robust gap of")
    assert len(same := both[~corrected]) == 25 and (same["verdict"] == same["verdict_then"]).all()
    for end in ("ours", "low", "high"):
        assert list(same[end]) == pytest.approx(list(same[f"{end}_then"]), rel=1e-4)
