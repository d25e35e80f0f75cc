"""Running the notebooks headlessly, with papermill, in this environment's Python."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import nbformat
import papermill
from nbclient.exceptions import DeadKernelError

from stablib.experiments.store import chosen_folder
from stablib.files import write_atomically
from stablib.lab import exports
from stablib.lab.parameters import Settings, overridden, parameter_names, reject_unknown
from stablib.lab.session import Lab, checked_lab
from stablib.progress import say
from stablib.report.notebooks import tidied
from stablib.report.pages import write_report
from stablib.study.grids import Grid
from stablib.study.parts import PARTS, parts_of
from stablib.study.sweeps import planned
from stablib.study.tables import read_table

CHAIN = ("01", "02", "03", "04", "05", "06", "09")
# Folders travel in the environment, so that no published page shows a path of this machine.
FOLDERS = {"data_dir": "STABLIB_DATA", "out_dir": "STABLIB_OUT", "store_dir": "STABLIB_STORE"}

UNDER_WAY = ("new", "unfinished", "not measured")


class NotebookFailed(RuntimeError):
    pass


def notebook_path(step: str) -> Path:
    """A wheel carries the notebooks inside the package; a checkout has them beside it."""
    package = Path(__file__).parents[1]
    folder = (
        package / "notebooks" if (package / "notebooks").exists() else package.parent / "notebooks"
    )
    return next(folder.glob(f"{step}*.ipynb"))


def plan(steps: Sequence[str], values: Mapping[str, Any]) -> list[Lab]:
    """Check every step and parameter. Each parameter goes to the notebooks that have it."""
    only = overridden(Settings(), values).only
    reject_unknown(only, list(PARTS), "part")
    steps = [step.split("_")[0].zfill(2) for step in steps]
    steps = steps or sorted({PARTS[name].notebook for name in only}) or CHAIN
    for step in steps:
        if step not in (*CHAIN, "benchmark"):
            raise ValueError(
                f"there is no step {step!r}; choose from {', '.join(CHAIN)} and benchmark "
                "(notebook 07 runs as `stablib audit`, and 08 is for copying: `make lab` opens it)"
            )
    if values.get("redraw") and steps is CHAIN:  # the notebooks that have got anywhere
        out = Lab("", overridden(Settings(), values), Grid()).out_dir
        steps = [step for step in CHAIN if (out / "settings" / f"{step}.json").exists()] or CHAIN
    known = [name for step in steps for name in parameter_names(step)]
    reject_unknown(values, list(dict.fromkeys(known)))
    return [checked_lab(step, values) for step in dict.fromkeys(steps)]


def run_chain(labs: Sequence[Lab], values: Mapping[str, Any]) -> Path:
    """Execute the notebooks in turn and write the report, also if one of them fails."""
    out = labs[0].out_dir
    out.mkdir(parents=True, exist_ok=True)
    environment = {FOLDERS["out_dir"]: str(out), FOLDERS["data_dir"]: str(labs[0].data_dir)}
    store = chosen_folder(labs[0].settings.store_dir, FOLDERS["store_dir"], "runs")
    environment[FOLDERS["store_dir"]] = str(store)
    for lab, only in _stages(labs):
        names = [name for name in parameter_names(lab.notebook) if name not in FOLDERS]
        parameters = {name: values[name] for name in names if name in values}
        parameters |= {"profile": lab.settings.profile} | ({"only": [only]} if only else {})
        source = notebook_path(lab.notebook)
        if lab.settings.redraw and not _can_be_drawn(lab):
            say(f"{source.name} is not drawn, since the first part of its runs is unfinished")
            continue
        try:
            files = out / "exports" / lab.notebook
            execute(source, out / source.name, parameters, environment, files)
        except NotebookFailed:
            write_report(out)
            raise
        if only:
            say(f"the report now has the part {only}: {write_report(out)}")
    if not labs[0].settings.redraw:
        versions = sorted(
            {f"{each.name}=={each.version}\n" for each in distributions()}, key=str.lower
        )
        write_atomically(out / "versions.txt", "".join(versions).encode())
    return write_report(out)


def _stages(labs: Sequence[Lab]) -> list[tuple[Lab, str | None]]:
    """The `paper` profile takes days, so it goes by parts, and each updates the report."""
    settings, whole = labs[0].settings, [(lab, None) for lab in labs]
    if settings.profile != "paper" or settings.redraw or settings.only:
        return list(whole)
    steps = {lab.notebook: lab for lab in labs}
    stages = [
        (lab, name)
        for name, part in PARTS.items()
        if (lab := steps.get(part.notebook)) and name in parts_of(lab.notebook, lab.grid)
    ]
    return [*stages, *(stage for stage in whole if stage[0] not in [lab for lab, _ in stages])]


def _can_be_drawn(lab: Lab) -> bool:
    """Whether every table has the runs of the notebook's first part, which come first in it."""
    first = next(iter(parts_of(lab.notebook, lab.grid).values()), [])
    for name, sweep in planned(lab.notebook, lab.grid).items():
        if (path := lab.out_dir / "tables" / f"{name}.csv").exists():
            statuses = read_table(path).drop_duplicates("run").get("status", [])
            pairs = zip(dict.fromkeys(sweep.runs), statuses, strict=False)
            if any(run in first and status in UNDER_WAY for run, status in pairs):
                return False
    return True


def execute(
    source: Path,
    target: Path,
    parameters: dict[str, Any],
    environment: Mapping[str, str],
    files: Path | None = None,
) -> None:
    """Run one notebook. However it ends, `target` keeps the cells that did run.

    Its figures and tables replace those that its last run left in the folder `files`.
    """
    if files:
        for name in _exported_by(target):
            (files / Path(name).name).unlink(missing_ok=True)
        environment = {**environment, exports.FOLDER: str(files)}
    say(f"running {source.name}")
    started = time.monotonic()
    try:
        with _own_kernel(environment):
            # papermill reads its paths as templates
            paths = (str(path).replace("{", "{{").replace("}", "}}") for path in (source, target))
            papermill.execute_notebook(
                *paths, parameters, kernel_name="python3", progress_bar=False
            )
    except papermill.PapermillExecutionError as error:
        raise NotebookFailed(
            f"{source.name} failed in cell [{error.exec_count}], which begins "
            f"`{error.source.splitlines()[0]}`:\n{error.ename}: {error.evalue}\n"
            f"The partial notebook is {target}"
        ) from None
    except DeadKernelError:
        raise NotebookFailed(
            f"the kernel of {source.name} was interrupted, or ran out of memory. The partial "
            f"notebook is {target}; the same command resumes from the store."
        ) from None
    notebook = tidied(nbformat.read(target, as_version=4))
    write_atomically(target, (nbformat.writes(notebook) + "\n").encode())
    say(f"finished {source.name} in {time.monotonic() - started:.0f} s")


def _exported_by(notebook: Path) -> list[str]:
    """Only these are deleted, since the folder may hold a user's files too."""
    try:
        cells = nbformat.read(notebook, as_version=4).cells
    except (OSError, ValueError):
        return []
    outputs = (output for cell in cells for output in cell.get("outputs", []))
    return [f for each in outputs if (f := each.get("metadata", {}).get("stablib", {}).get("file"))]


@contextmanager
def _own_kernel(environment: Mapping[str, str]) -> Iterator[None]:
    """Put this Python first under the name python3, ahead of any that the user has installed."""
    launch = [sys.executable, "-Xfrozen_modules=off", "-m", "ipykernel_launcher"]
    launch += ["--IPKernelApp.log_level=CRITICAL"]  # on Ctrl-C it would log its closed sockets
    launch += ["-f", "{connection_file}"]
    spec = {"argv": launch, "language": "python", "display_name": "Python 3"}
    before = dict(os.environ)
    with tempfile.TemporaryDirectory() as folder:
        write_atomically(Path(folder, "kernels/python3/kernel.json"), json.dumps(spec).encode())
        os.environ.update(environment, JUPYTER_PATH=folder)
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(before)
