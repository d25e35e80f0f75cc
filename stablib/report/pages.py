"""Executed notebooks as self-contained HTML: no scripts, no fonts and no requests."""

import copy
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import mistune
import nbformat
import pandas as pd
from latex2mathml.converter import convert
from nbconvert import HTMLExporter
from pygments.formatters import HtmlFormatter

from stablib.files import read_json, write_atomically
from stablib.progress import without_progress
from stablib.study.claims import claims_table
from stablib.study.tables import SETTLED, describe_scale, known_results
from stablib.study.verdicts import RULE

TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("stablib.report"), autoescape=True)
# nbconvert's plain cells, with the parameters and the code for figures and tables folded away.
CELLS = """{% extends "base.html.j2" %}
{% block input_group %}
{% set summary = {"parameters": "Default parameters", "folded": "Code for the figure or table",
    "injected-parameters": "Parameters of this run"} %}
{% for tag in cell.metadata.tags if tag in summary %}
<details><summary>{{ summary[tag] }}</summary>{{ super() }}</details>
{% else %}{{ super() }}{% endfor %}{% endblock %}"""


@dataclass(frozen=True)
class Page:
    name: str
    title: str
    question: str
    failed: bool

    @property
    def label(self) -> str:
        return self.title.split(":")[0]


def write_report(folder: Path) -> Path:
    """A page for each executed notebook in the folder, the claims table and the index."""
    paths = sorted(folder.glob("*.ipynb"))
    if not (paths or any(folder.glob("tables/*.csv"))):
        raise ValueError(f"{folder} holds no executed notebook; `stablib run` makes them")
    notebooks = [nbformat.read(path, as_version=4) for path in paths]
    pages = [_page(path.stem, notebook) for path, notebook in zip(paths, notebooks, strict=True)]
    for page, following, notebook in zip(pages, [*pages[1:], None], notebooks, strict=False):
        context: dict[str, Any] = {"pages": pages, "current": page, "following": following}
        write_page(folder / f"{page.name}.html", notebook, page.title, **context)
    claims = claims_table(folder / "tables")
    write_atomically(
        folder / "claims.csv", claims.to_csv(index=False, float_format="%.6g").encode()
    )
    records = [r for path in sorted(folder.glob("settings/*.json")) if (r := read_json(path))]
    _render(
        folder / "index.html",
        "index.html",
        title="Robustness, measured: two papers put to the test",
        pages=pages,
        claims=claims.to_dict("records"),
        rule=RULE,
        missing=_missing(folder / "tables"),
        profiles=sorted({record["profile"] for record in records}),
        machines=sorted({f"{r['hardware']}, with PyTorch {r['torch']}" for r in records}),
        trained_on=sorted(
            {rows[0]["hardware"] for rows in known_results(folder / "tables").values()}
        ),
        tables=[path.name for path in sorted(folder.glob("tables/*.csv"))],
    )
    return folder / "index.html"


def _missing(tables: Path) -> list[str]:
    """The runs that a table is still waiting for."""
    lines = []
    for path in sorted(tables.glob("*.csv")):
        table = pd.read_csv(path)
        if {"run", "status", "dataset"} <= set(table):
            runs = table.drop_duplicates("run")
            if len(left := runs[~runs["status"].isin(SETTLED)]):
                lines.append(
                    f"{path.name} lacks {len(left)} of {len(runs)} runs: {describe_scale(left)}."
                )
    return lines


def write_page(path: Path, notebook: Any, title: str, code: bool = True, **context: Any) -> None:
    exporter = HTMLExporter(template_name="basic", raw_template=CELLS, exclude_input=not code)
    exporter.exclude_input_prompt = exporter.exclude_output_prompt = True
    exporter.register_filter("markdown2html", markdown_to_html)
    exporter.markdown2html = markdown_to_html  # type: ignore[method-assign,assignment]
    notebook = tidied(notebook)
    if not code:
        hidden = {"template", "parameters", "injected-parameters"}
        for cell in (cell for cell in notebook.cells if "outputs" in cell):  # warnings hold paths
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        notebook.cells = [
            c for c in notebook.cells if hidden.isdisjoint(c.metadata.get("tags", []))
        ]
    _render(
        path, "page.html", title=title, body=exporter.from_notebook_node(notebook)[0], **context
    )


def markdown_to_html(source: str) -> str:
    """Mathematics becomes MathML, which browsers draw by themselves."""
    markdown = mistune.create_markdown(escape=False, plugins=["table", "math"])
    assert markdown.renderer is not None
    markdown.renderer.register("inline_math", lambda _, text: _mathml(text, "inline"))
    markdown.renderer.register("block_math", lambda _, text: _mathml(text, "block"))
    return str(markdown(source))


def _mathml(latex: str, display: str) -> str:
    """With TeX's spacing: room around a function's name, and none around / | ‖ and ∞."""
    markup = convert(latex, display=display)
    markup = re.sub(r"<mi>(ln|exp)</mi>", r'<mo lspace="0.17em" rspace="0.17em">\1</mo>', markup)
    tight = r"<mo([^>]*>&#x0(?:002F|007C|2016|221E);)"
    return re.sub(tight, r'<mo lspace="0" rspace="0"\1', markup)


def tidied(notebook: Any) -> Any:
    """A copy without progress lines, timestamps or the paths of the machine that ran it."""
    notebook = copy.deepcopy(notebook)
    notebook.metadata.pop("papermill", None)
    for cell in notebook.cells:
        for key in ("papermill", "execution"):
            cell.metadata.pop(key, None)
        for output in cell.get("outputs", []):
            if output.output_type == "stream":
                output.text = without_progress(output.text)
        if "outputs" in cell:
            cell.outputs = [output for output in cell.outputs if output.get("text") != ""]
    return notebook


def _page(name: str, notebook: Any) -> Page:
    """A notebook opens with its title, then its question in bold."""
    prose = [cell.source for cell in notebook.cells if cell.source.startswith("# ")]
    title, _, rest = str(prose[0] if prose else name).partition("\n\n")
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    errors = any(output.output_type == "error" for cell in code for output in cell.outputs)
    failed = errors or any(cell.execution_count is None for cell in code)
    return Page(name, title.lstrip("# "), rest.partition("\n\n")[0].strip("*"), failed)


def _render(path: Path, template: str, **context: Any) -> None:
    highlighting = HtmlFormatter(nobackground=True).get_style_defs(".highlight")
    text = TEMPLATES.get_template(template).render(highlighting=highlighting, **context)
    write_atomically(path, text.encode())
