"""Size the tolerances of the notebook check: `python tests/measure_drift.py [NN ...]`.

The notebooks run from empty stores under each variant, and are compared with the committed
outputs. A tolerance is SAFETY times the largest drift among the numbers of its form.
"""

import json
import sys
import tempfile
from pathlib import Path

import nbformat
from output_check import NUMBER, differences, form, visible, words

from stablib.report.runner import CHAIN, execute, notebook_path

SAFETY = 3
VARIANTS = (
    {"OMP_NUM_THREADS": "2"},
    {
        "ATEN_CPU_CAPABILITY": "default",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    },
)
TOLERANCES = Path(__file__).with_name("tolerances.json")


def drifts(committed, rerun):
    """The form and the drift of each number in the cells that depend on training."""
    cells = zip(*(nbformat.read(path, 4).cells for path in (committed, rerun)), strict=True)
    for old, new in cells:
        before, after = visible(old.get("outputs", [])), visible(new.get("outputs", []))
        if "trained" in old.metadata.get("tags", []) and words(before) == words(after):
            for a, b in zip(NUMBER.findall(before), NUMBER.findall(after), strict=True):
                yield form(a), abs(float(a) - float(b))
        elif problems := differences(before, after):
            print(f"{committed.name}, {old.id}: no tolerance covers this.", *problems, sep="\n")


def record(reruns):
    """`reruns` maps each notebook's number to its executed copies."""
    tolerances = json.loads(TOLERANCES.read_text())
    for step, paths in reruns.items():
        largest = {}
        for path in paths:
            for key, drift in drifts(notebook_path(step), path):
                largest[key] = max(largest.get(key, 0), drift)
        tolerances[step] = {k: float(f"{SAFETY * v:.2g}") for k, v in sorted(largest.items()) if v}
    TOLERANCES.write_text(json.dumps(tolerances, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    reruns = {step: [] for step in sys.argv[1:] or CHAIN}
    with tempfile.TemporaryDirectory() as scratch:
        for number, variant in enumerate(VARIANTS):
            folders = {"STABLIB_STORE": f"{scratch}/{number}", "STABLIB_OUT": f"{scratch}/out"}
            for step, paths in reruns.items():
                paths.append(Path(scratch, f"{number}-{step}.ipynb"))
                execute(
                    notebook_path(step),
                    paths[-1],
                    {},
                    variant | folders | {"STABLIB_DEVICE": "cpu"},
                )
        record(reruns)
