"""`stablib run`: the notebooks in turn, and then the report."""

import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import nbformat
import yaml

from stablib.display.execution import NOTEBOOKS, NotebookFailed, execute, notebook_path
from stablib.engine.files import read_json, write_atomically, write_json
from stablib.experiments.dispatch import device_of
from stablib.experiments.settings import Settings, assigned, names_of, overridden, reject_unknown
from stablib.experiments.store import chosen_folder
from stablib.experiments.workers import gpu_fault
from stablib.lab import PUBLISHED, parameters
from stablib.lab.estimates import duration
from stablib.lab.session import DRAFT
from stablib.lab.sweep import FORESEEN
from stablib.report import pages

# Notebook 7 runs as `stablib audit`, and notebook 8 is for copying.
_APART = ("00", "07", "08")
_SHARED = names_of(Settings)
# Folders travel in the environment, so that no page shows a path of this machine.
_FOLDERS = {"data_dir": "STABLIB_DATA", "out_dir": "STABLIB_OUT", "store_dir": "STABLIB_STORE"}


@dataclass(frozen=True)
class Plan:
    notebooks: dict[Path, dict[str, Any]]  # each with its own parameters
    shared: dict[str, Any]  # those that every notebook takes
    out: Path
    is_whole: bool = False


def plan(steps: Sequence[str], values: Mapping[str, Any], profile: str = "cpu") -> Plan:
    """Check every step and parameter. Each parameter goes to the notebooks that have it."""
    chain = [path for path in sorted(NOTEBOOKS.glob("[0-9]*.ipynb")) if path.name[:2] not in _APART]
    paths = [_source(step, chain) for step in steps] or chain
    own = [path.stem for path in paths if path.parent != NOTEBOOKS]
    default = f"reports/{own[0] if own else 'local' if profile == 'cpu' else profile}"
    out = chosen_folder(values.get("out_dir"), _FOLDERS["out_dir"], default)
    settings = overridden(Settings(), values)
    if settings.redraw:
        records = {path.stem: read_json(path) or {} for path in out.glob("settings/*.json")}
        if not records:
            raise ValueError(f"{out} has no results to redraw; name a report's folder with --out")
        tables = {path.stem for path in out.glob("tables/*.csv")}
        is_older = any("grid" in record for record in records.values())  # than the appendices
        drawn = [
            p for p in paths if pages.step_of(p) in records or (is_older and _reads(p, tables))
        ]
        paths = paths if steps else drawn
    elif not settings.dry_run:
        device_of(settings)  # an absent device fails here, before any work
        if profile == "paper" and settings.device == "auto" and (fault := gpu_fault()):
            raise ValueError(f"{fault}. A CPU takes months over this; --device cpu accepts that.")
    defaults = {path: assigned(_cells(path, "parameters")) for path in paths}
    reject_unknown(values, [*{name: 0 for own in defaults.values() for name in own}, *_SHARED])
    notebooks = {}
    for path, known in defaults.items():
        file = NOTEBOOKS / "profiles" / profile / f"{_number_of(path)}.yaml"
        given = yaml.safe_load(file.read_text("utf-8")) if file.exists() else {}
        given |= {name: values[name] for name in known.keys() & values.keys() - {*_SHARED}}
        notebooks[path] = given | parameters.checked(given, known)
    shared = {name: values[name] for name in _SHARED if name in values}
    planned = Plan(notebooks, shared, out, is_whole=not steps)
    for path, given in notebooks.items():
        if given and path.parent == NOTEBOOKS and not (settings.redraw or settings.dry_run):
            _list_runs(planned, path, only_checks=True)
    return planned


def dry_run(plan: Plan) -> str:
    """Run only the cells that list the runs. They print what is missing, and how long it takes."""
    FORESEEN.clear()
    for path in plan.notebooks:
        print(path.name)
        _list_runs(plan, path)
    total = duration(sum(FORESEEN.values()))
    return f"About {total} in all. That is scaled from a few training steps, and is rough."


def run(plan: Plan) -> Path:
    """Make the report beside its folder, and move it in once it is whole."""
    out, findings = plan.out, notebook_path("00")
    names = [path.name for path in (*plan.notebooks, findings)]
    earlier = [path for path in _executed(out) if path.name not in names]
    _check_free(out, [*plan.notebooks, findings], earlier)
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=out) as folder:
        draft = Path(folder)
        for path in earlier:
            shutil.copy(path, draft)
        for path, given in plan.notebooks.items():
            _execute(plan, path, given, draft)
        pages.write_claims(draft, out)
        # A redraw takes no published table in place of a missing one, and repeats no proof.
        _execute(plan, findings, {} if plan.is_whole else {"redraw": True}, draft)
        pages.write_pages(draft, out)
        if not plan.shared.get("redraw"):
            versions = {f"{each.name}=={each.version}\n" for each in distributions()}
            write_atomically(
                draft / "versions.txt", "".join(sorted(versions, key=str.lower)).encode()
            )
        for path in _executed(out):
            for file in pages.exports_of(path) if path.name in names else ():
                (out / file).unlink(missing_ok=True)
        for path in sorted(path for path in draft.rglob("*") if path.is_file()):
            (target := out / path.relative_to(draft)).parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)
    return out / "index.html"


def _list_runs(plan: Plan, path: Path, only_checks: bool = False) -> None:
    names = assigned(_cells(path, "parameters")) | plan.notebooks[path] | plan.shared
    names |= {"dry_run": True, "only_checks": only_checks, "out_dir": str(plan.out)}
    try:
        exec(_cells(path, "experiment"), names | {"__name__": "__main__"})
    except (AssertionError, LookupError, TypeError) as error:
        raise ValueError(f"{path.name} cannot list its runs with these values: {error!r}") from None


def _execute(plan: Plan, source: Path, given: dict[str, Any], draft: Path) -> None:
    step, failed = pages.step_of(source), plan.out / f"{source.stem}.failed.ipynb"
    folders = {
        _FOLDERS[k]: os.path.abspath(os.path.expanduser(v))
        for k, v in plan.shared.items()
        if k in _FOLDERS
    }
    folders |= {_FOLDERS["out_dir"]: str(plan.out), DRAFT: str(draft)}
    shared = {name: value for name, value in plan.shared.items() if name not in _FOLDERS}
    if not (record := plan.out / "settings" / f"{step}.json").exists():
        write_json(record, {})  # which marks the notebook of this name as the report's own
    try:
        execute(source, draft / source.name, given | shared, folders, draft / "exports" / step)
    except NotebookFailed as error:
        (draft / source.name).replace(failed)
        raise NotebookFailed(str(error).replace(str(draft / source.name), str(failed))) from None
    failed.unlink(missing_ok=True)


def _executed(out: Path) -> list[Path]:
    """List a report's notebooks. Those of the published report are the project's own."""
    paths = [*(NOTEBOOKS.glob("*.ipynb") if out == PUBLISHED else ()), *out.glob("*.ipynb")]
    ours = (p for p in paths if (out / "settings" / f"{pages.step_of(p)}.json").exists())
    return list({path.name: path for path in ours}.values())


def _check_free(out: Path, sources: Sequence[Path], earlier: Sequence[Path]) -> None:
    """Refuse to replace an input, or a file that is not a report's."""
    is_report, ours = any(out.glob("settings/[0-9][0-9].json")), _executed(out)
    foreign = [out / p.name for p in sources if out / p.name not in ours or out == p.parent]
    foreign += [] if is_report else [out / name for name in (*pages.FILES, "exports")]
    for path in (out / pages.page_name(path) for path in (*sources, *earlier)):
        foreign += [path] if path.exists() and not (is_report and pages.is_ours(path)) else []
    for path in foreign:
        if path.exists():
            raise ValueError(
                f"{path} is not part of a report, and would be lost; choose another --out"
            )


def _source(step: str, chain: Sequence[Path]) -> Path:
    if step.endswith(".ipynb"):
        if not Path(step).is_file():
            raise ValueError(f"there is no notebook {step}")
        return Path(step).resolve()
    known = {pages.step_of(path): path for path in (*chain, notebook_path("benchmark"))}
    if (name := step.split("_")[0].zfill(2)) not in known:
        raise ValueError(
            f"there is no step {step!r}; choose from {', '.join(known)}, or name a notebook's file "
            "(notebook 07 runs as `stablib audit`, and 08 is for copying: `make lab` opens it)"
        )
    return known[name]


def _cells(path: Path, tag: str) -> str:
    cells = nbformat.read(path, as_version=4).cells
    return "\n".join(cell.source for cell in cells if tag in cell.metadata.get("tags", ()))


def _reads(path: Path, tables: set[str]) -> bool:
    code = "\n".join(cell.source for cell in nbformat.read(path, as_version=4).cells)
    return not tables.isdisjoint(re.findall(r'lab\.\w+\(\s*"(\w+)"', code))


def _number_of(path: Path) -> str:
    """A copy takes the profiles of the notebook whose lab it opens."""
    found = re.search(r'open_lab\("(\w+)"', _cells(path, "experiment"))
    return found[1] if found else ""
