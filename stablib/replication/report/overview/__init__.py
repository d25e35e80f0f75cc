"""The findings that open a report, each with sentences and a figure made from the tables."""

import base64
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd

from stablib.display import exports, plots
from stablib.replication.report.overview import full_version, norms, stability

TOPICS = {
    "stability-and-width": stability.against_width,
    "co-stability": stability.co_stability,
    "steps-and-convolutions": full_version.other_networks,
    "stability-or-norms": full_version.norms_as_predictors,
    "larger-weights": norms.larger_weights,
    "the-sign": norms.the_sign,
    "depth": norms.across_depths,
    "weight-decay": norms.weight_decay,
    "the-bounds": norms.the_bounds,
}


def findings(folder: Path, claims: pd.DataFrame) -> list[dict[str, Any]]:
    """Return those that the folder's tables allow, and write each figure as a PDF."""
    found = []
    with plt.rc_context():  # the caller's own figures keep their look
        plots.use_theme()
        for name, make in TOPICS.items():
            pdf = folder / "exports" / "overview" / f"{name}.pdf"
            if (finding := make(folder / "tables", claims)) is None:
                pdf.unlink(missing_ok=True)
                continue
            plots.finish(finding.figure)
            png = plots.as_output(finding.figure, "", "")[0]["image/png"]
            plots.caption(finding.figure, "", finding.note)
            exports.write_pdf(pdf, finding.figure)
            own = {"name": name, "note": finding.note, "png": base64.b64encode(png).decode()}
            found.append(vars(finding) | own)
    return found
