"""A folder of executed notebooks and tables as the pages of a report."""

import base64
import json
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.pyplot as plt
import nbformat
import pandas as pd

from stablib.display import exports, plots
from stablib.display.notebooks import Body, rendered
from stablib.display.page import LOADER, PAGES, render
from stablib.engine.files import digest, read_json, write_atomically
from stablib.replication.report import figure, latex, summary
from stablib.replication.report.explorer import explorers
from stablib.replication.study.claims import all_claims
from stablib.replication.study.profiles import default_grid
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
    "vgg_runs": ("05", "standard-against-adversarial-training"),
    "vgg_map": ("05", "what-decides-the-sign"),
    "vgg_bounds": ("05", "every-bound-beside-the-measured-gap"),
    "decay_runs": ("06", "the-sweep"),
}
# Claims that another section than their table's shows, by some of their words.
_ELSEWHERE = {"with n": "depth-size-and-data", "Across decays": "does-the-gap-go-with-the-norms"}
# What each table's runs are for, in the order in which missing runs are put down to them.
_PURPOSES = {
    "vgg_runs": "paper B's further pairs of VGGs",
    "decay_runs": "paper B's sweep of weight decay",
    "vgg_radii": "other radii of attack",
    "vgg_map": "other recipes",
    "stability": "paper A's further widths and depths",
    "mlp_runs": "paper A's networks with and without SAM",
    "co_stability": "the bracket on co-stability",
    "proof": "the proof at further widths",
    "fixed_epochs": "the control at equal epochs",
    "networks": "Heaviside MLPs and CNNs",
    "steps_high_effort": "Heaviside MLPs at high effort",
    "law": "the law of robustness",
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
    links = {path.stem[:2].lstrip("0"): f"{path.stem}.html" for path in paths}
    pages = [_page(path, links) for path in paths]
    records = {p.stem: r for p in sorted(folder.glob("settings/*.json")) if (r := read_json(p))}
    profiles = sorted({record["profile"] for record in records.values()})
    shared = {"pages": pages, "profiles": profiles, "commands": _commands(records)}
    for page, following in zip(pages, [*pages[1:], None], strict=False):
        own = {"title": page.title, "body": page.body, "current": page, "following": following}
        render(folder / f"{page.name}.html", TEMPLATES.get_template("page.html"), **own, **shared)
    judged = all_claims(folder / "tables")
    claims, checks = judged.query("role != 'check'"), judged.query("role == 'check'")
    main = summary.main_claims(judged)
    for name, table in (("claims.csv", claims), ("checks.csv", checks)):
        write_atomically(folder / name, table.to_csv(index=False, float_format="%.6g").encode())
    write_atomically(folder / "claims.tex", latex.claims_table(claims).encode())
    render(folder / "references.bib", TEMPLATES.get_template("references.bib"))
    render(
        folder / "index.html",
        TEMPLATES.get_template("index.html"),
        title="Robustness: two papers put to the test",
        figure=_figure(folder),
        main=main.to_dict("records"),
        columns=summary.COLUMNS,
        differences=summary.differences(folder).to_dict("records"),
        discussion=(discussion := _discussion(folder, main)),
        prose=discussion.get("prose", ""),
        explorers=explorers(folder / "tables"),
        claims=claims.to_dict("records"),
        checks=checks.to_dict("records"),
        evidence=lambda claim: _evidence(pages, claim),
        rule=RULE,
        missing=_missing(folder / "tables"),
        machines=sorted({f"{r['hardware']}, with PyTorch {r['torch']}" for r in records.values()}),
        trained_on=sorted(
            {rows[0]["hardware"] for rows in known_results(folder / "tables").values()}
        ),
        tables=[path.name for path in sorted(folder.glob("tables/*.csv"))],
        has_versions=(folder / "versions.txt").exists(),
        **shared,
    )
    return folder / "index.html"


def _figure(folder: Path) -> dict[str, str] | None:
    """Draw the opening figure, wide and for a phone, and export the first."""
    stem, images = folder / "exports" / "overview" / "findings", {}
    with plt.rc_context():  # the caller's own figures keep their look
        plots.use_theme()
        for name in ("stacked", "png"):
            if not (found := figure.drawn(folder / "tables", is_stacked=name == "stacked")):
                return None
            drawing, caption = found
            plots.finish(drawing)
            images[name] = plots.as_output(drawing, "", "")[0]["image/png"]
        write_atomically(stem.with_suffix(".png"), images["png"])
        plots.caption(drawing, "", caption)
        exports.write_pdf(stem.with_suffix(".pdf"), drawing)
    return {k: base64.b64encode(image).decode() for k, image in images.items()} | {
        "caption": caption
    }


def _discussion(folder: Path, main: pd.DataFrame) -> dict[str, Any]:
    """Render the folder's discussion.md, whose first line names the findings that it discusses."""
    if not (path := folder / "discussion.md").exists():
        return {"headings": []}
    stamp, _, text = path.read_text("utf-8").partition("\n")
    # The page has a title and an opening of its own.
    cell = nbformat.v4.new_markdown_cell(text[text.index("\n## ") :])
    body = rendered(nbformat.v4.new_notebook(cells=[cell]), folder, "exports")
    return vars(body) | {"is_stale": findings_stamp(main) not in stamp}


def findings_stamp(main: pd.DataFrame) -> str:
    return digest(main[summary.COLUMNS].to_numpy().tolist())


def _commands(records: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Return the commands that run these notebooks again, with the parameters that they had."""
    steps: dict[str, list[str]] = {}
    for step, record in records.items():
        usual = json.loads(json.dumps(asdict(default_grid(step, record["profile"]))))
        words = ["--profile", record["profile"], "--out", "again"]
        for name, value in record["grid"].items():
            words += ["-p", name, json.dumps(value)] if value != usual.get(name) else []
        steps.setdefault(shlex.join(words), []).append(step)
    # Notebook 9 reads the others' tables, so its command comes last.
    ordered = sorted(steps.items(), key=lambda item: "09" in item[1])
    return [f"stablib run {' '.join(names)} {words}" for words, names in ordered]


def _evidence(pages: list[Page], claim: Mapping[str, Any]) -> tuple[str, str] | None:
    """Return the address and the name of the figure that shows a claim, if there is one."""
    step, section = EVIDENCE[claim["table"]]
    section = next((s for words, s in _ELSEWHERE.items() if words in claim["claim"]), section)
    dataset, network = claim["dataset"], claim["architecture"].removeprefix("MLP of ")
    for page in (page for page in pages if page.name.startswith(step)):
        shown = [
            each for each in (page.body.figures if page.body else ()) if each.section == section
        ]
        own = [f for f in shown if f.title.startswith((f"{dataset}, {network}:", f"{dataset}:"))]
        # A figure that names no data set shows them all.
        for each in own or [f for f in shown if ":" not in f.title and not claim["reason"]]:
            return f"{page.name}.html#{each.anchor}", f"Figure {each.number}"
    return None


def _missing(tables: Path) -> list[tuple[str, str]]:
    """Return what the tables are still waiting for. They share runs, so each is listed once."""
    lines, seen = [], set[str]()
    for name, purpose in _PURPOSES.items():
        if (path := tables / f"{name}.csv").exists() and "status" in (table := pd.read_csv(path)):
            left = table[~table["status"].isin(SETTLED) & ~table["run"].isin(seen)]
            seen.update(left["run"])
            for _, runs in left.drop_duplicates("run").groupby("dataset", sort=False):
                lines.append((purpose, f"{len(runs)} of the runs on {describe_scale(runs)}"))
    return lines


def _page(path: Path, links: Mapping[str, str]) -> Page:
    """A notebook opens with its title, then its question in bold."""
    notebook, step = nbformat.read(path, as_version=4), path.stem.split("_")[0]
    prose = [cell.source for cell in notebook.cells if cell.source.startswith("# ")]
    title, _, rest = str(prose[0] if prose else path.stem).partition("\n\n")
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    errors = any(output.output_type == "error" for cell in code for output in cell.outputs)
    failed = errors or any(cell.execution_count is None for cell in code)
    chapter = step.lstrip("0") if step.isdigit() else step[:1].upper()
    body = rendered(notebook, path.parent, f"exports/{step}", f"{chapter}.", links=links)
    return Page(path.stem, title.lstrip("# "), rest.partition("\n\n")[0].strip("*"), failed, body)
