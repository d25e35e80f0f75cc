"""Result tables on disk. Each row says which result it is, so a table can stand in for a store."""

import io
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pandas as pd

from stablib.engine.files import read_json, write_atomically
from stablib.engine.progress import say
from stablib.experiments.jobs import Rows
from stablib.training.data import DATASETS
from stablib.training.runs import VGGRun

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the published report inside the package, and a checkout has it beside it.
PUBLISHED = _PACKAGE / "published"
PUBLISHED = PUBLISHED if PUBLISHED.exists() else _PACKAGE.parent / "reports" / "cpu"
SETTLED = ("done", "diverged")


def write_table(path: Path, table: pd.DataFrame) -> None:
    write_atomically(path, _as_text(table).encode())


def read_table(path: Path) -> pd.DataFrame:
    """Tables without a `result` column lack `tau` and `fit` too, which their settings give."""
    table = pd.read_csv(path)
    if "result" in table or not {"dataset", "epochs", "n", "status"} <= set(table):
        return table
    records = (read_json(file) or {} for file in path.parents[1].glob("settings/*.json"))
    grids = (record["grid"] for record in records if path.stem in record.get("tables", ()))
    grid: dict[str, Any] = next(grids, {})
    names = {facts.title: name for name, facts in DATASETS.items()}
    added = []
    for row in table.to_dict("records"):
        name = names.get(row["dataset"], "")
        added.append(_regime(row, name, grid | grid.get("per_dataset", {}).get(name, {})))
    return table.join(pd.DataFrame(added).drop(columns=table.columns, errors="ignore"))


def _regime(row: dict[str, Any], dataset: str, grid: dict[str, Any]) -> dict[str, float]:
    if "training" not in row:  # an MLP that stopped before the cap had reached its target
        stopped = row["epochs"] < grid.get("epochs", 0)
        return {"fit": grid.get("target_accuracy", 1.0) if stopped else math.nan}
    if not grid:
        return {"lr": math.nan, "tau": math.nan}
    schedule = {name: grid[name] for name in ("epochs", "batch_size", "lr")}
    run = VGGRun(dataset=dataset, n=row["n"], weight_decay=row["weight_decay"], **schedule)
    return {"lr": run.lr, "tau": run.tau}


def finished(table: pd.DataFrame, name: str) -> pd.DataFrame:
    """Keep the runs that are done, with the digits and types that their own file would give."""
    table = table[table["status"] == "done"] if "status" in table else table
    table = pd.read_csv(io.StringIO(_as_text(table))) if len(table) else table
    table.attrs["table"] = name  # for the claims that are made from it
    return table


def known_results(folder: Path) -> dict[str, Rows]:
    """Return the finished rows of every table in or below a folder. The nearest copy wins."""
    known: dict[str, Rows] = {}
    for path in sorted(folder.rglob("*.csv"), key=lambda path: (len(path.parts), path)):
        try:
            table = pd.read_csv(path)
        except ValueError as error:
            say(f"{path} is not a table, so its runs do not count as done: {error}")
            continue
        if {"result", "status", "hardware"} <= set(table):
            own: dict[tuple[str, str], Rows] = {}
            for row in table[table["status"].isin(SETTLED)].to_dict("records"):
                own.setdefault((row["result"], row["hardware"]), []).append(row)
            known = {result: rows for (result, _), rows in own.items()} | known
    return known


def are_alike(rows: Rows, others: Rows) -> bool:
    """Say whether two results hold the same values, whatever else their tables have."""
    one, other = (pd.DataFrame(each).dropna(axis=1, how="all") for each in (rows, others))
    shared = one.columns.intersection(other.columns)
    return _as_text(one[shared]) == _as_text(other[shared])


def set_aside(path: Path, wanted: Collection[str]) -> None:
    """Before a table is overwritten, move its other finished rows to where they still count."""
    try:
        old = read_table(path)
    except (FileNotFoundError, ValueError):
        return
    facts = old.reindex(columns=["status", "result"]).fillna({"status": "done"})
    lost = old[facts["status"].isin(SETTLED) & ~facts["result"].isin(list(wanted))]
    if len(lost):
        if (aside := path.parent / "earlier" / path.name).exists():
            before = pd.read_csv(aside)
            is_back = before.reindex(columns=["result"])["result"].isin(lost.get("result", []))
            lost = pd.concat([before[~is_back], lost])
        write_table(aside, lost)


def _as_text(table: pd.DataFrame) -> str:
    return table.to_csv(index=False, float_format="%.8g")


def describe_scale(table: pd.DataFrame) -> str:
    def listed(values: pd.Series, form: str = ",") -> str:
        return "/".join(format(value, form) for value in sorted(values.unique()))

    def networks(rows: pd.DataFrame) -> str:
        if "training" in rows:
            return f"VGG-{listed(rows['depth'])} at {listed(rows['width'], 'g')}× width"
        widths = rows.groupby("depth")["width"].transform(listed, "")
        sizes = [
            f"depth {listed(depths)}, width {shared}"
            for shared, depths in rows["depth"].groupby(widths.to_numpy(), sort=False)
        ]
        return f"{network_of(rows)}s of {', and of '.join(sizes)}"

    parts = [
        f"{name}, n = {listed(rows['n'])}, {networks(rows)}"
        for name, rows in table.groupby("dataset", sort=False)
    ]
    seeds = "seeds" if table["seed"].nunique() > 1 else "seed"
    return "; ".join([*parts, f"{seeds} {listed(table['seed'])}"])


def network_of(table: pd.DataFrame) -> str:
    return "s and ".join(table["network"].fillna("MLP").unique()) if "network" in table else "MLP"
