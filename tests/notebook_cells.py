"""A notebook's cells in this process, which spares the start of a kernel and most of the toys."""

import nbformat
import pandas as pd
import pytest
import yaml

from stablib.display import plots
from stablib.display.execution import NOTEBOOKS, notebook_path


def profile(name, step):
    return yaml.safe_load((NOTEBOOKS / "profiles" / name / f"{step}.yaml").read_text())


def run_cells(step, cells="study", /, **parameters):
    """Run "all" the cells, the "experiment" ones, or the "study": those and what follows them.

    Returns the variables, with the recorded claims under "claims".
    """
    code = [c for c in nbformat.read(notebook_path(step), 4).cells if c.cell_type == "code"]
    first, setup, *rest = code
    listing = [cell for cell in rest if "experiment" in cell.metadata.tags]
    if cells == "experiment":
        rest = listing
    elif cells == "study":
        rest = rest[rest.index(listing[0]) :]
        rest = [cell for cell in rest if not {"folded", "answer"} & set(cell.metadata.tags)]
    claims, names = [], {"__name__": "__main__"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plots, "display", lambda *_, **__: None)
        patch.setattr(plots, "show", lambda figure, *_: plots.plt.close(figure))
        patch.setattr(plots, "verdict", claims.append)
        exec(first.source, names)
        names |= {"device": "cpu", **parameters}
        for cell in (setup, *rest):
            exec(cell.source, names)
    return names | {"claims": pd.DataFrame(claims)}
