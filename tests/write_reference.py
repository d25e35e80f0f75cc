"""Write docs/reference.md and the README's findings: `python tests/write_reference.py`."""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import nbformat

import stablib
from stablib.display.execution import notebook_path
from stablib.lab import PUBLISHED
from stablib.lab.claims import read_claims

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
README = PAGE.parents[1] / "README.md"
HEAD = """# Reference

These are the names that a release promises; [the API](api.md) says how the main ones fit together.
`help(name)` has the whole docstring of each.
"""


def public():
    """Each module that declares public names, with those names."""
    paths = [
        "stablib",
        *(each.name for each in pkgutil.walk_packages(stablib.__path__, "stablib.")),
    ]
    modules = (importlib.import_module(path) for path in paths if "__main__" not in path)
    return {each.__name__: each.__all__ for each in modules if "__all__" in vars(each)}


def call(name, value):
    """The signature without its types."""
    if isinstance(value, type) and issubclass(value, BaseException):
        return name
    signature = inspect.signature(value)
    parameters = [p for p in signature.parameters.values() if p.name != "self"]
    text = str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
    return name + re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", text)


def entry(name, value):
    takes_calls = inspect.isfunction(value) or "__init__" in vars(value)
    lines = [call(name, value) if takes_calls else name]
    lines.append(f"    {inspect.getdoc(value).splitlines()[0]}")
    for key, member in vars(value).items() if isinstance(value, type) else ():
        if key[0] != "_" and inspect.isfunction(member) and member.__doc__:
            lines += ["", f"    .{call(key, member)}", f"        {member.__doc__.splitlines()[0]}"]
    return "\n".join(lines)


def reference():
    parts = [HEAD]
    for path, names in public().items():
        values = {name: getattr(importlib.import_module(path), name) for name in names}
        entries = "\n\n".join(entry(k, v) for k, v in values.items() if callable(v))
        parts.append(f"## {path}\n\n```text\n{entries}\n```\n")
        if constants := [f"`{k}`" for k, v in values.items() if not callable(v)]:
            parts.append(f"Constants: {', '.join(constants)}.\n")
    return "\n".join(parts)


def readme():
    """The README, with the first sentences of the findings, and their main claims."""
    cells = nbformat.read(notebook_path("00"), 4).cells
    answer = next(cell.source for cell in cells if "conclusion" in cell.metadata.get("tags", []))
    rows = [["Claim", "Ours [interval]", "Verdict"], ["---"] * 3]
    for row in read_claims(PUBLISHED).query("role == 'primary'").itertuples():
        rows.append(
            [f"{row.paper}: {row.claim} ({row.dataset})", row.reason or row.stated, row.verdict]
        )
    lines = [" | ".join(["", *row, ""]).strip() for row in rows]
    before, _, rest = README.read_text("utf-8").partition("<!-- findings -->\n")
    parts = [f"{before}<!-- findings -->", answer, "", *lines, rest[rest.index("<!-- end -->") :]]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
    README.write_text(readme(), "utf-8")
