"""`stablib run`: the notebooks in turn, and then the report."""

from collections.abc import Mapping, Sequence
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from stablib.display.execution import NotebookFailed, execute, notebook_path
from stablib.engine.files import write_atomically
from stablib.engine.progress import say
from stablib.experiments.settings import Settings, overridden, reject_unknown
from stablib.experiments.store import chosen_folder
from stablib.replication.lab.parameters import parameter_names
from stablib.replication.lab.session import Lab, checked_lab
from stablib.replication.report.pages import write_report
from stablib.replication.study.grids import DecayGrid, Grid
from stablib.replication.study.parts import PARTS, parts_of
from stablib.replication.study.sweeps import planned
from stablib.replication.study.tables import finished, read_table

CHAIN = ("01", "02", "03", "04", "05", "06", "09")
# Folders travel in the environment, so that no published page shows a path of this machine.
FOLDERS = {"data_dir": "STABLIB_DATA", "out_dir": "STABLIB_OUT", "store_dir": "STABLIB_STORE"}

UNDER_WAY = ("new", "unfinished", "not measured")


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
    """Say whether every table has the runs of the notebook's first part, which come first in it."""
    if isinstance(lab.grid, DecayGrid):  # its one part takes hours, and any of it makes a curve
        return finished(lab.out_dir / "tables", "decay_runs") is not None
    first = next(iter(parts_of(lab.notebook, lab.grid).values()), [])
    for name, sweep in planned(lab.notebook, lab.grid).items():
        path = lab.out_dir / "tables" / f"{name}.csv"
        if sweep.kind == "joined" and path.exists():
            statuses = read_table(path).drop_duplicates("run").get("status", [])
            pairs = zip(dict.fromkeys(sweep.runs), statuses, strict=False)
            if any(run in first and status in UNDER_WAY for run, status in pairs):
                return False
    return True
