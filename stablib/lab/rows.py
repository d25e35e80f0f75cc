"""The rows that a run gives to a table: its labels, and what was recorded or measured of it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from stablib.experiments.fingerprint import is_from_the_library
from stablib.experiments.jobs import Job, Measurement, Rows
from stablib.lab.datasets import facts_of
from stablib.lab.tables import SETTLED
from stablib.measurements import accuracies
from stablib.training.runs import NETWORKS, Run, VGGRun

Source = Measurement | Callable[[Job], Rows]
_ACCURACIES = Measurement(accuracies)


def history(job: Job) -> Rows:
    return job.entry.record().get("history", [])


def norm_curves(job: Job) -> Rows:
    start = job.entry.record().get("start", {})
    lines = [line for line in (start, *history(job)) if "norm_1" in line]
    rows = [{k: v for k, v in line.items() if k not in ("loss", "seconds")} for line in lines]
    return rows or [{"epoch": None}]  # a run that was stored without them


def asking_for(job: Job, source: Source) -> Job:
    """A user's measure comes with the accuracies, since other tables may be of other weights."""
    if not isinstance(source, Measurement):
        return job
    further = () if is_from_the_library(source.function) or source.over_epochs else (_ACCURACIES,)
    return replace(job, measurement=source, further=further)


def stored_rows(job: Job, source: Source, result: str) -> Rows | None:
    """Return the store's rows under their labels; None unless the job is settled."""
    status, record = job.entry.status(), job.entry.record()
    if status not in SETTLED or (status == "done" and job.missing()):
        return None
    if isinstance(source, Measurement):
        beside = [row for each in job.further for row in job.stored(each).get("rows", [])]
        rows = [dict(*beside) | row for row in job.stored(source).get("rows", [{}])]
    else:
        rows = source(job)
    train, test, lines = job.data.train, job.data.test, history(job)
    facts = {"run": f"#{job.entry.key[:8]}"} | _labels(job.run, len(train))
    facts["d"] = train.x[0].numel()
    if job.given:  # a user's classes need not be balanced
        facts["constant_error"] = 1 - int(test.y.bincount().max()) / len(test)
    facts |= {"p": record.get("parameters"), "epochs": len(lines), "status": status}
    if not isinstance(job.run, VGGRun):
        facts["fit"] = lines[-1]["accuracy"] if status == "done" else math.nan
    facts["hardware"] = record.get("hardware", record.get("device"))
    facts |= {"precision": job.run.precision, "result": result}
    return [facts | row for row in rows]


def telling_apart(runs: Sequence[Run]) -> list[str]:
    """Name the settings in which runs differ that would otherwise have the same labels."""
    settings = pd.DataFrame([run.settings() for run in runs]).astype(str)
    alike = settings.groupby([str(_labels(run, run.n)) for run in runs])
    return [name for name in settings if alike[name].nunique(dropna=False).max() > 1]


def _labels(run: Run, n: int | None) -> dict[str, Any]:
    labels: dict[str, Any] = {"dataset": facts_of(run.dataset).title, "n": n, "depth": run.depth}
    labels |= {"width": run.width, "seed": run.seed}
    if isinstance(run, VGGRun):
        labels |= {"training": run.training, "weight_decay": run.weight_decay}
        return labels | {"lr": run.lr, "tau": run.tau}
    settings = run.settings()
    labels["sharpness"] = settings["sharpness"]
    return labels | ({"network": NETWORKS[settings["network"]]} if "network" in settings else {})
