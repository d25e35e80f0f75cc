"""Result tables on disk. Each row says which result it is, so a table can stand in for a store."""

import io
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from stablib.engine.files import digest, read_json, write_atomically
from stablib.engine.progress import say
from stablib.experiments.jobs import Job, Measurement, Rows
from stablib.experiments.store import Store
from stablib.replication.study.datasets import facts_of
from stablib.training.data import DATASETS
from stablib.training.runs import NETWORKS, Run, VGGRun

Source = Measurement | Callable[[Job], Rows]
SETTLED = ("done", "diverged")


def write_table(path: Path, table: pd.DataFrame) -> None:
    write_atomically(path, table.to_csv(index=False, float_format="%.8g").encode())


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


def finished(folder: Path, name: str) -> pd.DataFrame | None:
    """Return the rows of a table's trained and measured runs; None if there are none."""
    if not (path := folder / f"{name}.csv").exists():
        return None
    table = rows_with(read_table(path), ["done"])
    return table if len(table) else None


def rows_with(table: pd.DataFrame, statuses: Sequence[str]) -> pd.DataFrame:
    """Pick rows, with the types that they would have without the others, whose gaps make floats."""
    kept = table[table["status"].isin(statuses)]
    if len(kept) == len(table):
        return table
    return pd.read_csv(io.StringIO(kept.to_csv(index=False, float_format="%.8g")))


def _regime(row: dict[str, Any], dataset: str, grid: dict[str, Any]) -> dict[str, float]:
    if "training" not in row:  # an MLP that stopped before the cap had reached its target
        stopped = row["epochs"] < grid.get("epochs", 0)
        return {"fit": grid.get("target_accuracy", 1.0) if stopped else math.nan}
    if not grid:
        return {"lr": math.nan, "tau": math.nan}
    schedule = {name: grid[name] for name in ("epochs", "batch_size", "lr")}
    run = VGGRun(dataset=dataset, n=row["n"], weight_decay=row["weight_decay"], **schedule)
    return {"lr": run.lr, "tau": run.tau}


def result_id(job: Job, source: Source) -> str:
    """Hash the run's key and the measurement, but not the weights, which differ by machine."""
    method = source.method if isinstance(source, Measurement) else source.__name__
    return f"#{digest([job.entry.key, method, job.data.test.fingerprint])}"


def known_results(folder: Path) -> dict[str, Rows]:
    """Return the finished rows of every table in or below a folder.

    The nearest copy of a result wins.
    """
    known: dict[str, Rows] = {}
    for path in sorted(folder.rglob("*.csv"), key=lambda path: (len(path.parts), path)):
        try:
            table = pd.read_csv(path)
        except ValueError as error:
            say(f"{path} is not a table, so its runs do not count as done: {error}")
            continue
        if {"result", "status", "hardware"} <= set(table):
            finished = table[table["status"].isin(SETTLED)]
            for (result, _), rows in finished.groupby(["result", "hardware"], sort=False):
                known.setdefault(result, rows.to_dict("records"))
    return known


def set_aside_displaced(path: Path, table: pd.DataFrame, store: Store) -> None:
    """Before a table is overwritten, save the finished rows that would then exist nowhere."""
    try:
        old = pd.read_csv(path)
    except (FileNotFoundError, ValueError):
        return
    if {"result", "status", "run"} <= set(old) and len(table):
        # Runs that have not started have no `result`, and a table may hold only those.
        kept = table[table["status"].isin(SETTLED)].get("result", [])
        stored = [f"#{entry.key[:8]}" for entry in store.entries()]
        lost = old[
            old["status"].isin(SETTLED) & ~old["result"].isin(kept) & ~old["run"].isin(stored)
        ]
        if len(lost):
            write_table(path.parent / f"rows-{digest(list(lost['result']))[:8]}" / path.name, lost)


def stored_result(job: Job, source: Source) -> Rows:
    """Return the store's rows under their labels, or one row that says why there are none."""
    status, rows = job.entry.status(), None
    if not isinstance(source, Measurement):
        rows = source(job) if status in SETTLED else None
    elif status == "done":
        rows = job.stored(source).get("rows")
        status = "not measured" if rows is None else status
    record = job.entry.record()
    lines = record.get("history", [])
    facts = _labels(job) | {"p": record.get("parameters"), "epochs": len(lines), "status": status}
    if not isinstance(job.run, VGGRun):
        facts["fit"] = lines[-1]["accuracy"] if lines and status != "diverged" else math.nan
    origin = {"hardware": record.get("hardware", record.get("device"))}
    origin |= {"precision": job.run.precision, "result": result_id(job, source)}
    return [facts | origin | row for row in ([{}] if rows is None else rows)]


def unstarted(run: Run) -> dict[str, Any]:
    """Return the row of a run whose data has not been read, so that it has no key yet."""
    size = run.n or facts_of(run.dataset).size
    return _described(run, digest(run.settings()), size) | {"epochs": 0, "status": "new"}


def _labels(job: Job) -> dict[str, Any]:
    train, test = job.data.train, job.data.test
    labels = _described(job.run, job.entry.key, len(train)) | {"d": train.x[0].numel()}
    if job.given:  # a user's classes need not be balanced
        labels["constant_error"] = 1 - int(test.y.bincount().max()) / len(test)
    return labels


def _described(run: Run, key: str, n: int) -> dict[str, Any]:
    labels = {"run": f"#{key[:8]}", "dataset": facts_of(run.dataset).title}
    sizes = {"n": n, "depth": run.depth, "width": run.width, "seed": run.seed}
    if isinstance(run, VGGRun):
        recipe = {"training": run.training, "weight_decay": run.weight_decay, "lr": run.lr}
        recipe["tau"] = run.tau
    else:
        settings = run.settings()
        recipe = {"sharpness": settings["sharpness"]}
        recipe |= {"network": NETWORKS[settings["network"]]} if "network" in settings else {}
    return labels | sizes | recipe


def network_of(table: pd.DataFrame) -> str:
    return "s and ".join(table["network"].unique()) if "network" in table else "MLP"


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

    on = {
        f"{name}, n = {listed(rows['n'])}": networks(rows)
        for name, rows in table.groupby("dataset", sort=False)
    }
    parts = [*on, networks(table)]
    if len(set(on.values())) > 1:  # one list would credit each data set with the others' networks
        parts = [f"{data}, {kind}" for data, kind in on.items()]
    seeds = "seeds" if table["seed"].nunique() > 1 else "seed"
    return "; ".join([*parts, f"{seeds} {listed(table['seed'])}"])
