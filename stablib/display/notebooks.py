"""One executed notebook as HTML, with anchors for its headings and numbers for its figures."""

import copy
import html
import itertools
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import mistune
from latex2mathml.converter import convert
from nbconvert import HTMLExporter

from stablib.display.exports import slug
from stablib.progress import without_progress

CELLS = files("stablib.display").joinpath("templates/cells.html.j2").read_text("utf-8")


@dataclass(frozen=True)
class Heading:
    level: int
    anchor: str
    markup: str


@dataclass(frozen=True)
class Body:
    markup: str
    headings: list[Heading]
    has_code: bool


def rendered(
    notebook: Any,
    root: Path,
    exports: str,
    prefix: str = "",
    code: bool = True,
    links: Mapping[str, str] | None = None,
) -> Body:
    """Render a notebook. `exports` is the folder of its files, below the page's folder `root`.

    `links` holds the page of each notebook, by its number.
    """
    notebook, used = tidied(notebook), Counter[str]()
    headings, figures = list[Heading](), itertools.count(1)

    def anchor(text: str) -> str:
        """Make it from the words, so that a link outlives the insertion of another section."""
        used[name := slug(text)] += 1
        return name if used[name] == 1 else f"{name}-{used[name]}"

    def heading(markup: str, level: int, **_: Any) -> str:
        name = anchor(html.unescape(re.sub("<.*?>", "", markup)))
        headings.append(Heading(level, name, markup))
        return f'<h{level} id="{name}"><a href="#{name}">{markup}</a></h{level}>\n'

    if not code:
        hidden = {"template", "parameters", "injected-parameters"}
        notebook.cells = [
            c for c in notebook.cells if hidden.isdisjoint(c.metadata.get("tags", []))
        ]
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.metadata["markup"] = markdown_to_html(_linked(cell.source, links or {}), heading)
        for output in cell.get("outputs", [])[:]:
            own = output.get("metadata", {}).get("stablib", {})
            # The page draws its own captions, and a warning would show a path of this machine.
            if own.get("is_caption") or (not code and output.get("name") == "stderr"):
                cell.outputs.remove(output)
            file = f"{exports}/{own.get('file')}"
            own["link"] = file if (root / file).is_file() else None
            if "image/png" in output.get("data", {}):
                title = output.data.get("text/plain", "").removeprefix("<Figure: ")[:-1]
                place = {"number": f"{prefix}{next(figures)}", "anchor": anchor(f"figure {title}")}
                words = {"title": title, "note": own.get("note", ""), "file": own["link"]}
                output.metadata["caption"] = place | words
    exporter = HTMLExporter(template_name="basic", raw_template=CELLS, exclude_input=not code)
    exporter.exclude_input_prompt = exporter.exclude_output_prompt = True
    return Body(exporter.from_notebook_node(notebook)[0], headings, code)


def our_metadata(notebook: Any) -> list[dict[str, Any]]:
    """Return what `plots` noted beside each output: its file, its title or its claim."""
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
    return [own for output in outputs if (own := output.get("metadata", {}).get("stablib"))]


def _linked(source: str, links: Mapping[str, str]) -> str:
    """Link the numbers in such words as "notebook 4" and "notebooks 5 and 6"."""

    def link(number: re.Match[str]) -> str:
        return f"[{number[0]}]({links[number[0]]})" if number[0] in links else number[0]

    mention = r"[Nn]otebooks? \d+\b((,| and| to) \d+\b)*"
    return re.sub(mention, lambda words: re.sub(r"\d+", link, words[0]), source)


def markdown_to_html(source: str, heading: Callable[..., str] | None = None) -> str:
    """Mathematics becomes MathML, which browsers draw by themselves."""
    markdown = mistune.create_markdown(escape=False, plugins=["table", "math"])
    renderer: Any = markdown.renderer
    renderer.register("inline_math", lambda _, text: _mathml(text, "inline"))
    renderer.register("block_math", lambda _, text: _mathml(text, "block"))
    renderer.heading = heading or renderer.heading
    return str(markdown(source))


def _mathml(latex: str, display: str) -> str:
    """Convert with TeX's spacing: room around a function's name, and none around / | ‖ and ∞."""
    markup = convert(latex, display=display)
    markup = re.sub(r"<mi>(ln|exp)</mi>", r'<mo lspace="0.17em" rspace="0.17em">\1</mo>', markup)
    tight = r"<mo([^>]*>&#x0(?:002F|007C|2016|221E);)"
    markup = re.sub(tight, r'<mo lspace="0" rspace="0"\1', markup)
    return f'<div class="wide">{markup}</div>' if display == "block" else markup


def tidied(notebook: Any) -> Any:
    """Return a copy without progress lines, timestamps or the paths of the machine that ran it."""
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
