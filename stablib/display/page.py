"""A page that stands alone: no scripts, no fonts and no requests."""

from pathlib import Path
from typing import Any

import jinja2
from pygments.formatters import HtmlFormatter

from stablib.display.notebooks import rendered
from stablib.engine.files import write_atomically

PAGES = jinja2.Environment(loader=jinja2.PackageLoader("stablib.display"), autoescape=True)


def write_page(path: Path, notebook: Any, title: str, code: bool = True, **context: Any) -> None:
    """Write one notebook by itself. Its files are those in `exports`, beside the page."""
    body = rendered(notebook, path.parent, "exports", code=code)
    render(path, PAGES.get_template("page.html"), title=title, body=body, **context)


def render(path: Path, template: jinja2.Template, **context: Any) -> None:
    light, dark = (
        "\n".join(HtmlFormatter(style=style).get_token_style_defs(".highlight"))
        for style in ("default", "github-dark")
    )
    text = template.render(light=light, dark=dark, **context)
    write_atomically(path, text.encode())
