"""`compare`: from variants and data to stored runs and their measurements."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from itertools import product
from numbers import Real
from pathlib import Path
from typing import Any

import pandas as pd
from torch import nn

from stablib.attacks.projection import check_norm
from stablib.certificates.lipschitz import lipschitz_bound
from stablib.certificates.norms import model_norms
from stablib.certificates.radius import check_method
from stablib.experiments.dispatch import device_of, perform_all
from stablib.experiments.fingerprint import fingerprint
from stablib.experiments.jobs import Job, Measurement, Rows
from stablib.experiments.settings import Settings, overridden
from stablib.experiments.store import chosen_folder, open_store
from stablib.files import digest
from stablib.moved import formerly
from stablib.network.inputs import checked_box
from stablib.network.tracing import UnsupportedModel
from stablib.schedule import check_seconds
from stablib.stability import measure_stability
from stablib.tools.comparison.data import own_data
from stablib.tools.comparison.result import UNFINISHED, Comparison
from stablib.training.data import DATASETS, Data, load_data
from stablib.training.loop import accuracy
from stablib.training.runs import VariantRun
from stablib.training.variant import Variant

MEASURED = (
    "lower",
    "upper",
    "test_accuracy",
    "train_accuracy",
    "co_stability",
    "log10_norm_product",
)


def compare(
    variants: Mapping[str, Variant | Callable[..., nn.Module]],
    data: Any,
    *,
    widths: Sequence[float] = (64,),
    seeds: Sequence[int] = (0, 1, 2),
    epochs: int = 20,
    batch_size: int = 128,
    lr: float = 1e-3,
    points: int = 100,
    box: tuple[float, float] | None = None,
    norm: str = "l2",
    method: str = "auto",
    measure: Callable[[nn.Module, Data], Any] | None = None,
    fit: float = 0.9,
    tolerance: float = 0.02,
    reading: Mapping[str, Any] | None = None,
    store: str | Path | None = None,
    data_dir: str | Path | None = None,
    float64: bool = False,
    seconds: float | None = None,
    **where: Any,
) -> Comparison:
    """Train every variant at every width and seed, and set each against the first.

    Args:
        variants: by name. A plain function stands for `Variant(function)`.
        data: a data set's name, a path that the audit reads, a Dataset or (x, y); or a pair of
            those, for training and test. Without a test part, a fifth of each class becomes one.
        lr: of Adam, for the variants that bring no optimiser.
        points: test points to bracket. `box`, `norm` and `method` are as in `measure_stability`.
        measure: `measure(model, data)` returns a number, or a dict of them, for further columns.
        fit: the training accuracy that a run must reach to count, unless it has its own target.
        tolerance: the most that mean test accuracies may differ in a fair comparison.
        reading: the audit's flags for a file, such as {"label_column": "species"}.
        seconds: the time for all the brackets, shared evenly among the runs. Training is extra.
        where: `device`, `workers`, `executor`, `slurm` and `mixed_precision`, as in a notebook.
    """
    recipes = _checked(variants)
    widths, seeds = (
        _distinct(name, given) for name, given in (("widths", widths), ("seeds", seeds))
    )
    if unknown := where.keys() - {"device", "workers", "executor", "slurm", "mixed_precision"}:
        raise TypeError(
            f"compare has no keyword {min(unknown)!r}; help(stablib.compare) lists them"
        )
    if points < 1 or not (0 <= fit <= 1 and 0 <= tolerance <= 1):
        raise ValueError("points must be at least 1, and fit and tolerance shares from 0 to 1")
    check_norm(norm)
    check_method(method)
    check_seconds(seconds)
    settings, notes = overridden(Settings(), where), list[str]()
    device_of(settings)  # an absent device fails here, before any work
    folder = chosen_folder(data_dir, "STABLIB_DATA", "data")
    is_named = isinstance(data, str) and data in DATASETS and not Path(data).is_file()
    loaded = load_data(data, folder) if is_named else own_data(data, reading or {}, notes)
    checked_box(box, loaded.test.x)
    shared: dict[str, Any] = {"epochs": epochs, "batch_size": batch_size, "lr": lr}
    shared |= {"float64": float64, "mixed_precision": bool(settings.mixed_precision)}
    shared["dataset"] = data if is_named else ""
    codes = {name: _code(recipe) for name, recipe in recipes.items()}
    runs = [
        VariantRun(name=name, variant=recipes[name], code=codes[name], width=w, seed=s, **shared)
        for w, s, name in product(widths, seeds, recipes)
    ]
    setting = {
        "points": points,
        "box": box and list(map(float, box)),
        "norm": norm,
        "method": method,
    }
    taken = Measurement(bracket, setting)
    if seconds:
        taken = Measurement(bracket_with, setting | {"seconds": seconds / len(runs)})
    own = (Measurement(measure),) if measure else ()
    place, given = open_store(store), None if is_named else loaded
    jobs = [Job(run, place, folder, taken, further=own, given=given) for run in runs]
    perform_all(jobs, settings)
    table = pd.DataFrame(_row(run, job, fit) for run, job in zip(runs, jobs, strict=True))
    title = DATASETS[data].title if is_named else loaded.name
    scale = (
        f"{title}: {len(loaded.train):,} training samples, and {min(points, len(loaded.test))} of "
        f"{len(loaded.test):,} test samples bracketed in {norm}; at most {epochs} epochs; seeds "
        f"{'/'.join(map(str, seeds))}."
    )
    return Comparison(table, tolerance, scale, tuple(dict.fromkeys(notes)), tuple(jobs))


@formerly(positional=True)
def bracket(model: nn.Module, data: Data, *, points: int, box: Any, norm: str, method: str) -> Rows:
    """Call `bracket_with`. Stored results are known by this name and these arguments."""
    return bracket_with(model, data, points, box=box, norm=norm, method=method)


def bracket_with(model: nn.Module, data: Data, points: int, **setting: Any) -> Rows:
    """Take `compare`'s measurements, with paper A's co-stability and paper B's product."""
    x = data.test.head(points).x
    found = measure_stability(model, x, **setting)
    row: dict[str, Any] = {"lower": found.lower, "upper": found.upper}
    row |= {f"{name}_accuracy": accuracy(model, split) for name, split in data.splits.items()}
    with suppress(UnsupportedModel, ZeroDivisionError):
        gap = float(found.samples["margin"].mean())
        row["co_stability"] = gap / lipschitz_bound(model, x.shape[1:])
        row["log10_norm_product"] = model_norms(model, x).log_product() / math.log(10)
    remarks = [*found.doubts, found.note, found.reason and f"not certified: {found.reason}"]
    if found.search and found.search.is_unfinished:
        remarks.append(UNFINISHED)
    if found.not_found:
        remarks.append(f"no boundary point was found for {found.not_found} samples")
    return [row | {"remarks": "; ".join(filter(None, remarks))}]


def _checked(variants: Any) -> dict[str, Variant]:
    if not isinstance(variants, Mapping) or not variants:
        raise ValueError('variants must be a dict, as in {"baseline": ..., "mine": ...}')
    return {str(k): v if isinstance(v, Variant) else Variant(v) for k, v in variants.items()}


def _distinct(name: str, given: Any) -> list[Any]:
    values = pd.unique(pd.Series([given] if isinstance(given, Real) else list(given))).tolist()
    if not values or not all(isinstance(value, Real) for value in values):
        raise ValueError(f"{name} must be a list of numbers, not {given!r}")
    return values


def _code(variant: Variant) -> str:
    """Hash each part by itself, since each may come from another file."""
    return digest({item.name: fingerprint(getattr(variant, item.name)) for item in fields(variant)})


def _row(run: VariantRun, job: Job, fit: float) -> dict[str, Any]:
    row: dict[str, Any] = {"variant": run.name, "width": run.width, "seed": run.seed}
    row |= dict.fromkeys(MEASURED, math.nan) | {"remarks": ""}
    status = job.entry.status()
    row |= (job.stored_rows() or [{}])[0] if status == "done" else {}
    for own in job.further if status == "done" else ():
        extra = (job.stored(own).get("rows") or [{}])[0]
        row |= {f"own_{key}" if key in row else key: value for key, value in extra.items()}
    problem = "the loss or a weight stopped being finite" if status == "diverged" else job.problem()
    row["fitted"] = row["train_accuracy"] >= (run.variant.target_accuracy or fit)
    row |= {"epochs": len(job.entry.record().get("history", [])), "status": status}
    return row | {"problem": problem or "", "run": job.entry.key}
