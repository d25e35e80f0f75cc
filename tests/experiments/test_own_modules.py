"""Only installed packages are taken as fixed: an edit to any other file changes a fingerprint."""

import importlib
import sys
from dataclasses import replace

import pytest

from stablib.experiments.fingerprint import Imports, fingerprint

FILES = {
    "my_net": """
import enum, functools, torch
from my_parts.base import Base, halved
SLOPE, UNUSED = 0.1, "unused"
class Net(Base):
    def forward(self, x):
        from my_parts import late
        return late.shifted(helper(x))
@torch.no_grad()
@halved
def helper(x):
    return x.relu() * SLOPE
class Options:
    def __init__(self):
        self._depth = 3
class Kind(enum.Enum):
    A = 1
    def build(self):
        return "built"
OPTIONS, KIND, LOG = Options(), Kind.A, []
def log(value):
    LOG.append(value)
""",
    "my_parts/base": """
import functools, torch
class Base(torch.nn.Module):
    gain = 7
def halved(function):
    return functools.wraps(function)(lambda x: function(x) / 2)
""",
    "my_parts/late": "def shifted(x):\n    from .deep import SHIFT\n    return x + SHIFT",
    "my_parts/deep": "SHIFT = 11",
}
EDITS = [("relu", "sigmoid"), ("0.1", "0.2"), ("= 7", "= 8"), ("/ 2", "/ 3"), ("11", "12")]
EDITS += [("= 3", "= 4"), ("built", "made")]
CELLS = [
    "from my_net import *\nmine = lambda: (Net(), OPTIONS, KIND)",
    "import my_net\nmine = lambda: (my_net.Net(), my_net.OPTIONS, my_net.KIND)",
    "import my_net\nmine = lambda name: getattr(my_net, name)",
    "def mine():\n    from my_net import KIND, OPTIONS, Net",
    "def mine():\n    import my_net as m\n    return m.Net, m.OPTIONS, m.KIND",
]
NOTEBOOK = """
import dataclasses, enum, functools, math, typing
import numpy as np, stablib, torch
from numpy.random import normal
from scipy.special import expit
from stablib.training.runs import MLPRun, VGGRun
from torch import nn
class Sizes(typing.NamedTuple):
    depth: int
class Kind(enum.Enum):
    A = 1
class Net(nn.Module):
    def forward(self, x):
        import os.path
        from torch.nn import functional
        return x * SIZES.depth * KIND.value + normal() + expit(RANDOM.random())
@dataclasses.dataclass(frozen=True, kw_only=True)
class Slower(VGGRun):
    factor: float = 0.5
class Plain(MLPRun):
    pass
SIZES, KIND, RANDOM = Sizes(2), Kind.A, np.random.default_rng(0)
def build(width, shape, classes):
    class Local(Net):
        depth = 2
    return nn.Sequential(Local(), nn.Linear(math.prod(shape), classes))
mine = [functools.partial(build, classes=2), nn.CrossEntropyLoss(torch.ones(2))]
mine += [Slower(dataset="mnist"), Plain(dataset="mnist"), VGGRun(dataset="mnist").recipe.optimiser]
"""


@pytest.fixture
def defined(tmp_path, monkeypatch):
    """Write the files with one edit, and run the cell as a new session would."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in [name for name in sys.modules if name.startswith(("my_net", "my_parts"))]:
            del sys.modules[name]

    def run(cell, old="", new="", folder="project"):
        for name, text in FILES.items():
            (path := tmp_path / folder / f"{name}.py").parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text.replace(old, new))
        monkeypatch.syspath_prepend(tmp_path / folder)
        importlib.invalidate_caches()
        forget()
        exec(cell.replace(old, new), names := {"__name__": "__main__"})
        return names["mine"]

    yield run
    forget()


@pytest.mark.parametrize("cell", CELLS)
def test_an_edit_in_any_of_the_users_files_is_noticed(defined, cell):
    first = fingerprint(defined(cell))
    assert fingerprint(defined(cell, "\nclass Net", "\n# why\n\nclass Net", "moved")) == first
    for edit in EDITS:
        assert fingerprint(defined(cell, *edit)) != first, edit


def test_an_installed_package_is_fixed_and_so_is_what_nothing_reads(defined):
    cell = "from my_net import Net\nmine = lambda: Net()"
    edits = [("", ""), EDITS[0]]
    assert len({fingerprint(defined(cell, *edit, "site-packages")) for edit in edits}) == 1
    assert fingerprint(defined(CELLS[1], "unused", "other")) == fingerprint(defined(CELLS[1]))
    before = fingerprint(logging := defined("import my_net\nmine = lambda: my_net.log(1)"))
    logging()
    assert fingerprint(logging) == before


@pytest.mark.parametrize(
    "cell",
    [
        "K = 1\ndef mine():\n class Net:\n  k = K",
        "layers = 1\ndef mine(self):\n for _ in range(layers): self.layers.append(0)",
        "from torchvision.transforms import Lambda\nt = Lambda(lambda x: 1)\nmine = lambda: t",
        "import torch\nmine = torch.nn.ReLU()\nmine.register_forward_hook(lambda *_: 1)",
        "class C(dict):\n def k(s): return 1\nc = C()\nmine = lambda: c.k()",
    ],
)
def test_code_in_the_corners_of_a_cell(defined, cell):
    assert fingerprint(defined(cell)) == fingerprint(defined(cell))
    assert fingerprint(defined(cell)) != fingerprint(defined(cell, "1", "2"))


def test_each_helper_is_read_once_however_many_paths_lead_to_it(defined):
    chain = "".join(f"def f{k}(): return f{k + 1}() + f{k + 2}()\n" for k in range(60))
    cell = "from my_net import f0\nmine = lambda: f0()"
    codes = {
        fingerprint(defined(cell, "class Kind", f"{chain}f61 = {k}\nclass Kind")) for k in "12"
    }
    assert len(codes) == 2


def test_a_worker_refuses_a_file_that_was_edited_after_its_import(defined):
    imports = replace(Imports.of(defined(CELLS[0])), process=-1)
    imports.check()
    defined(CELLS[0], *EDITS[0])
    Imports.check.cache_clear()
    with pytest.raises(ValueError, match=r"my_net.* on disk is not what this session imported"):
        imports.check()


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="other releases compile other code")
def test_code_in_one_notebook_keeps_its_released_fingerprint(defined):
    found = [fingerprint(each) for each in defined(NOTEBOOK)]
    assert found == [
        "fbfa44367b7f225b",
        "9cc7f7e150151425",
        "de2071bccc3111e1",
        "3c6866df8aefe9cf",
        "f6992ac9af1ec802",
    ]
