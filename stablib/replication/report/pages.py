"""A folder of executed notebooks and tables as the pages of a report."""

from dataclasses import dataclass
from pathlib import Path

import jinja2
import nbformat
import pandas as pd

from stablib.display.notebooks import Body, rendered
from stablib.display.page import LOADER, PAGES, render
from stablib.files import read_json, write_atomically
from stablib.replication.report import latex
from stablib.replication.report.explorer import explorers
from stablib.replication.report.overview import findings
from stablib.replication.study.claims import checks_table, claims_table
from stablib.replication.study.tables import SETTLED, describe_scale, known_results
from stablib.replication.study.verdicts import RULE

_OWN = jinja2.PackageLoader("stablib.replication.report")
TEMPLATES = PAGES.overlay(loader=jinja2.ChoiceLoader([_OWN, LOADER]))
# For each table of results, the notebook and the section that show it.
EVIDENCE = {
    "stability": ("04", "stability-against-width"),
    "radius_grid": ("04", "the-protocol-beside-the-search"),
    "radius_grid_full": ("04", "the-protocol-beside-the-search"),
    "high_effort": ("04", "is-the-search-equally-good-at-every-width"),
    "fixed_epochs": ("04", "is-it-the-width-or-the-length-of-training"),
    "weight_norms": ("04", "stability-or-weight-norms"),
    "networks": ("04", "steps-and-convolutions"),
    "networks_radius_grid": ("04", "steps-and-convolutions"),
    "networks_high_effort": ("04", "steps-and-convolutions"),
    "steps_high_effort": ("04", "steps-and-convolutions"),
    "co_stability": ("04", "does-co-stability-rise-or-only-its-estimate"),
    "proof": ("04", "is-the-rise-proven"),
    "vgg_radii": ("05", "does-the-product-grow-with-the-radius"),
    "batch_norm": ("04", "does-batchnorm-decide-the-trend"),
    "stability_sam": ("04", "does-sam-steady-the-co-stability"),
    "vgg_runs": ("05", "depth-size-and-data"),
    "vgg_map": ("05", "what-decides-the-sign"),
    "vgg_bounds": ("05", "every-bound-beside-the-measured-gap"),
    "decay_runs": ("06", "the-sweep"),
}


@dataclass(frozen=True)
class Page:
    name: str
    title: str
    question: str
    failed: bool
    body: Body | None = None

    @property
    def label(self) -> str:
        return self.title.split(":")[0]


def write_report(folder: Path) -> Path:
    """Write a page for each executed notebook in the folder, the overview, and the claims."""
    paths = sorted(folder.glob("*.ipynb"))
    if not (paths or any(folder.glob("tables/*.csv"))):
        raise ValueError(f"{folder} holds no executed notebook; `stablib run` makes them")
    pages = [_page(path) for path in paths]
    records = [r for path in sorted(folder.glob("settings/*.json")) if (r := read_json(path))]
    shared = {"pages": pages, "profiles": sorted({record["profile"] for record in records})}
    for page, following in zip(pages, [*pages[1:], None], strict=False):
        own = {"title": page.title, "body": page.body, "current": page, "following": following}
        render(folder / f"{page.name}.html", TEMPLATES.get_template("page.html"), **own, **shared)
    claims, checks = claims_table(folder / "tables"), checks_table(folder / "tables")
    for name, table in (("claims.csv", claims), ("checks.csv", checks)):
        write_atomically(folder / name, table.to_csv(index=False, float_format="%.6g").encode())
    write_atomically(folder / "claims.tex", latex.claims_table(claims).encode())
    render(folder / "references.bib", TEMPLATES.get_template("references.bib"))
    render(
        folder / "index.html",
        TEMPLATES.get_template("index.html"),
        title="Robustness: two papers put to the test",
        findings=findings(folder, pd.concat([claims, checks], ignore_index=True)),
        explorers=explorers(folder / "tables"),
        claims=claims.to_dict("records"),
        checks=checks.to_dict("records"),
        evidence=lambda *claim: _evidence(pages, *claim),
        rule=RULE,
        missing=_missing(folder / "tables"),
        machines=sorted({f"{r['hardware']}, with PyTorch {r['torch']}" for r in records}),
        trained_on=sorted(
            {rows[0]["hardware"] for rows in known_results(folder / "tables").values()}
        ),
        tables=[path.name for path in sorted(folder.glob("tables/*.csv"))],
        has_versions=(folder / "versions.txt").exists(),
        **shared,
    )
    return folder / "index.html"


def _evidence(
    pages: list[Page], table: str, dataset: str = "", architecture: str = ""
) -> tuple[str, str] | None:
    """Return the address and the name of a claim's own figure, or else of its section."""
    step, section = EVIDENCE[table]
    for page in pages:
        if page.name.startswith(step) and page.body:
            network = architecture.removeprefix("MLP of ")
            for figure in page.body.figures:
                is_own = figure.title.startswith((f"{dataset}, {network}:", f"{dataset}:"))
                if figure.section == section and is_own:
                    return f"{page.name}.html#{figure.anchor}", f"Figure {figure.number}"
            if any(heading.anchor == section for heading in page.body.headings):
                return f"{page.name}.html#{section}", f"Notebook {int(step)}"
    return None


def _missing(tables: Path) -> list[str]:
    """Return the runs that the tables are still waiting for.

    Tables share runs, so each is listed once.
    """
    lines, seen = [], set[str]()
    # The table with the most runs goes first, so that they are listed together.
    read = {path.name: pd.read_csv(path) for path in sorted(tables.glob("*.csv"))}
    names = [name for name, table in read.items() if {"run", "status", "dataset"} <= set(table)]
    for name in sorted(names, key=lambda name: -read[name]["run"].nunique()):
        table = read[name].drop_duplicates("run")
        left = table[~table["status"].isin(SETTLED) & ~table["run"].isin(seen)]
        seen.update(left["run"])
        for _, runs in left.groupby("dataset", sort=False):
            lines.append(f"{name} lacks {len(runs)} of the runs on {describe_scale(runs)}.")
    return lines


def _page(path: Path) -> Page:
    """A notebook opens with its title, then its question in bold."""
    notebook, step = nbformat.read(path, as_version=4), path.stem.split("_")[0]
    prose = [cell.source for cell in notebook.cells if cell.source.startswith("# ")]
    title, _, rest = str(prose[0] if prose else path.stem).partition("\n\n")
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    errors = any(output.output_type == "error" for cell in code for output in cell.outputs)
    failed = errors or any(cell.execution_count is None for cell in code)
    chapter = step.lstrip("0") if step.isdigit() else step[:1].upper()
    body = rendered(notebook, path.parent, f"exports/{step}", f"{chapter}.")
    return Page(path.stem, title.lstrip("# "), rest.partition("\n\n")[0].strip("*"), failed, body)
