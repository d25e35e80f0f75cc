"""The declared surface, and the reference that is written from it."""

import ast
import importlib
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from write_reference import PAGE, public, reference

ROOT = Path(__file__).parents[1]
PUBLIC = public()
DECLARED = {(path, name) for path, names in PUBLIC.items() for name in names}


def used_names(source):
    nodes, modules = list(ast.walk(ast.parse(source))), {"stablib": "stablib"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("stablib"):
            for alias in node.names:
                if f"{node.module}.{alias.name}" in PUBLIC:
                    modules[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                else:
                    yield node.module, alias.name
    for node in nodes:
        if isinstance(node, ast.Attribute) and (path := modules.get(getattr(node.value, "id", ""))):
            yield path, node.attr


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_the_notebooks_use_only_public_names(path):
    cells = [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    used = set(used_names("\n".join(cells)))
    assert used and used - DECLARED == set()


def test_the_docs_use_only_public_names():
    text = "".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    used = set(used_names("\n".join(re.findall(r"```python\n(.*?)```", text, re.S))))
    assert used and used - DECLARED == set()


def test_every_public_name_has_a_docstring_of_its_own():
    for path, name in DECLARED:
        value = getattr(importlib.import_module(path), name)
        assert not callable(value) or not (value.__doc__ or f"{name}(").startswith(f"{name}("), name


def test_the_reference_is_up_to_date():
    assert PAGE.read_text("utf-8") == reference(), "run `make reference`"


def test_compare_loads_neither_the_lab_nor_the_audit():
    program = """import sys, stablib
stablib.compare
unwanted = ("stablib.lab", "stablib.tools.audit", "matplotlib")
assert not [name for name in sys.modules if name.startswith(unwanted)]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_package_imports_no_plotting_and_no_jupyter():
    program = (
        "import sys, stablib; assert not {'matplotlib', 'IPython', 'nbformat'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
