"""A folder of executed notebooks as the pages of a report, and the claims that they record."""

import shutil
from pathlib import Path

import nbformat
import pandas as pd

from stablib.display.execution import NOTEBOOKS
from stablib.display.exports import slug
from stablib.display.notebooks import our_metadata, rendered
from stablib.display.page import PAGES, render
from stablib.engine.files import write_atomically
from stablib.lab.claims import COLUMNS, read_claims
from stablib.lab.tables import PUBLISHED
from stablib.report import latex

FILES = ("claims.csv", "checks.csv", "claims.tex", "references.bib", "versions.txt")


def step_of(path: Path) -> str:
    """Return the number of one of our notebooks, and the name of any other."""
    return path.stem.split("_")[0] if (NOTEBOOKS / path.name).exists() else path.stem


def page_name(path: Path) -> str:
    return "index.html" if step_of(path) == "00" else f"{path.stem}.html"


def is_ours(page: Path) -> bool:
    return b"was made by stablib" in page.read_bytes()


def exports_of(path: Path) -> list[str]:
    """List the files that an executed notebook wrote. Their folder may hold a user's too."""
    found = our_metadata(nbformat.read(path, as_version=4))
    return [f"exports/{step_of(path)}/{Path(own['file']).name}" for own in found if "file" in own]


def write_claims(draft: Path, out: Path) -> None:
    """Gather the claims of a draft's notebooks. If they record none, the report keeps its own."""
    rows = [row for path in sorted(draft.glob("*.ipynb")) for row in _claims_of(path)]
    table = pd.DataFrame(rows, columns=COLUMNS)
    is_check = table["role"] == "check"
    for name, part in (("claims.csv", table[~is_check]), ("checks.csv", table[is_check])):
        if not rows and (out / name).exists():
            shutil.copy(out / name, draft)
        else:
            write_atomically(draft / name, part.to_csv(index=False, float_format="%.6g").encode())
    claims = read_claims(draft).query("role != 'check'")
    write_atomically(draft / "claims.tex", latex.claims_table(claims).encode())


def write_pages(draft: Path, out: Path) -> None:
    """Write a page for each notebook of a draft, which is to join the files in `out`."""
    paths = sorted(draft.glob("*.ipynb"))
    links = {step_of(path).lstrip("0"): page_name(path) for path in paths}
    published, pages = read_claims(PUBLISHED), []
    for path in paths:
        notebook, step = nbformat.read(path, as_version=4), step_of(path)
        # A conclusion is written for the published results, and for no others.
        stated = {row["stated"] for row in _claims_of(path)}
        is_same = out == PUBLISHED or stated <= set(published["stated"])
        if not (is_same and all(own.get("is_published", True) for own in our_metadata(notebook))):
            notebook.cells = [
                c for c in notebook.cells if "conclusion" not in c.metadata.get("tags", ())
            ]
        titles = (cell.source.split("\n")[0] for cell in notebook.cells if cell.source[:2] == "# ")
        title = next(titles, path.stem).lstrip("# ")
        prefix = f"{step.lstrip('0') or 0}." if step.isdigit() else ""
        root = draft if (draft / "exports" / step).exists() else out
        body = rendered(notebook, root, f"exports/{step}", prefix, links=links)
        pages.append({"file": page_name(path), "source": path.name, "title": title, "body": body})
    tables = [path.name for path in sorted(out.glob("tables/*.csv"))]
    for page, following in zip(pages, [*pages[1:], None], strict=True):
        place = {"pages": pages, "current": page, "following": following, "tables": tables}
        render(draft / str(page["file"]), PAGES.get_template("page.html"), **page, **place)
    render(draft / "references.bib", PAGES.get_template("references.bib"))


def _claims_of(path: Path) -> list[dict]:
    """Each links to the figure before it."""
    rows, link = [], page_name(path)
    for own in our_metadata(nbformat.read(path, as_version=4)):
        if "title" in own:
            link = f"{page_name(path)}#{slug('figure ' + own['title'])}"
        elif "claim" in own:
            rows.append(own["claim"] | {"link": link})
    return rows
