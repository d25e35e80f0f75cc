"""What was written against a release keeps working. Never rewrite the files in tests/released."""

import importlib
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

RELEASED = Path(__file__).parent / "released" / "1"
NAMES = json.loads((RELEASED / "names.json").read_text())


@pytest.mark.parametrize("path", NAMES)
def test_every_released_name_imports(path):
    module, starred = importlib.import_module(path), {}
    exec(f"from {path} import *", starred)
    assert [name for name in NAMES[path].split() if not hasattr(module, name)] == []
    assert set(NAMES[path].split()) <= starred.keys()
    assert not hasattr(module, "no_such_name")


def test_old_paths_lead_to_the_same_objects():
    program = """import stablib
assert stablib.tracing.UnsupportedModel is stablib.UnsupportedModel
from stablib.lab import open_lab
from stablib import specs, training
import stablib.store
assert specs is stablib.training.runs and training.Trainer is training.loop.Trainer
assert stablib.store.__name__ == stablib.store.__spec__.name == "stablib.experiments.store"
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert pickle.loads(b"cstablib.specs\nMLPRun\n.").kind == "mlp"
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("stablib.no_such_module")
