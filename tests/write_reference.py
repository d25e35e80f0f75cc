"""Write docs/reference.md and the README's findings: `python tests/write_reference.py`."""

import importlib
import inspect
import re
from pathlib import Path

from stablib.public import PUBLIC
from stablib.replication.report.summary import COLUMNS, main_claims, published_folder
from stablib.replication.study.claims import all_claims

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
README = PAGE.parents[1] / "README.md"
HEAD = """# Reference

These are the names that a release promises; [the API](api.md) says how the main ones fit together.
`make reference` writes this page from their docstrings.
"""


def call(name, value):
    """The signature without its types, and without what only released programs pass."""
    if isinstance(value, type) and issubclass(value, BaseException):
        return name
    signature = inspect.signature(getattr(value, "undecorated", value))
    parameters = [p for p in signature.parameters.values() if p.name != "self"]
    text = str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
    return name + re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", text)


def entry(name, value):
    takes_calls = inspect.isfunction(value) or "__init__" in vars(value)
    lines = [call(name, value) if takes_calls else name]
    lines += [f"    {line}".rstrip() for line in inspect.getdoc(value).splitlines()]
    for key, member in vars(value).items() if isinstance(value, type) else ():
        if key[0] != "_" and inspect.isfunction(member) and member.__doc__:
            lines += ["", f"    .{call(key, member)}", f"        {member.__doc__.splitlines()[0]}"]
    return "\n".join(lines)


def reference():
    parts = [HEAD]
    for path, names in PUBLIC.items():
        values = {name: getattr(importlib.import_module(path), name) for name in names.split()}
        entries = "\n\n".join(entry(k, v) for k, v in values.items() if callable(v))
        parts.append(f"## {path}\n\n```text\n{entries}\n```\n")
        if constants := [f"`{k}`" for k, v in values.items() if not callable(v)]:
            parts.append(f"Constants: {', '.join(constants)}.\n")
    return "\n".join(parts)


def readme():
    """The README, with the table of findings that the published tables give."""
    table = main_claims(all_claims(published_folder() / "tables"))[COLUMNS]
    lines = [
        " | ".join(["", *row, ""]).strip() for row in [COLUMNS, ["---"] * 5, *table.to_numpy()]
    ]
    before, _, rest = README.read_text("utf-8").partition("<!-- findings -->\n")
    return "\n".join([f"{before}<!-- findings -->", *lines, rest[rest.index("<!-- end -->") :]])


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
    README.write_text(readme(), "utf-8")
