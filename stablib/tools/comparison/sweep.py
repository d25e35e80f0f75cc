"""`compare`: from variants and data to stored runs and their measurements."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from numbers import Real
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from stablib.bounds.norms import model_norms
from stablib.engine.attacks.efforts import EFFORTS
from stablib.engine.attacks.within_radius import DoubtfulResult, Threat, robust_error
from stablib.engine.certificates.error import certified_error
from stablib.engine.certificates.lipschitz import lipschitz_bound
from stablib.engine.certificates.radius import check_method
from stablib.engine.files import digest
from stablib.engine.network.inputs import as_tensor, checked_box
from stablib.engine.network.tracing import UnsupportedModel
from stablib.engine.network.units import checked_units
from stablib.engine.progress import say
from stablib.engine.schedule import CutShort, check_seconds
from stablib.engine.stability import measure_stability
from stablib.experiments.dispatch import device_of, perform_all
from stablib.experiments.fingerprint import fingerprint
from stablib.experiments.jobs import Job, Measurement, Rows
from stablib.experiments.settings import Settings, overridden
from stablib.experiments.store import chosen_folder, open_store
from stablib.tools.comparison.result import UNFINISHED, Comparison
from stablib.tools.readers.options import WARNING
from stablib.tools.readers.splits import in_keywords, own_data, repeats
from stablib.training.data import DATASETS, Data, load_data
from stablib.training.loop import accuracy
from stablib.training.runs import VariantRun
from stablib.training.variant import Variant

MEASURED = (
    *("lower", "upper", "test_accuracy", "train_accuracy"),
    *("co_stability", "log10_norm_product"),
)
_ERRORS = ("robust_error", "certified_error")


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
    norm: str | None = None,
    method: str = "auto",
    measure: Callable[[nn.Module, Data], Any] | None = None,
    fit: float = 0.9,
    tolerance: float = 0.02,
    reading: Mapping[str, Any] | None = None,
    store: str | Path | None = None,
    data_dir: str | Path | None = None,
    float64: bool = False,
    seconds: float | None = None,
    epsilon: float | None = None,
    effort: str = "default",
    scale: Any = None,
    **where: Any,
) -> Comparison:
    """Train every variant at every width and seed, and set each against the first.

    Args:
        variants: by name. A plain function stands for `Variant(function)`.
        data: a data set's name, a path that the audit reads, a Dataset or (x, y); or a pair of
            those, for training and test. Without a test part, a fifth of each class becomes one.
        lr: of Adam, for the variants that bring no optimiser.
        points: test points to bracket.
        box, method, effort, scale: as in `measure_stability`. "std" is that of the training part.
        epsilon: also bracket the robust error at this radius.
        norm: "l2" or "linf". Without it, distances are in l2 and epsilon is in l-infinity.
        measure: `measure(model, data)` returns a number, or a dict of them, for further columns.
        fit: the training accuracy that a run must reach to count, unless it has its own target.
        tolerance: the most that mean test accuracies may differ and still count as equal.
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
    if effort not in EFFORTS:
        raise ValueError(f"effort must be one of {', '.join(EFFORTS)}, not {effort!r}")
    Threat(epsilon if epsilon is not None else 0, norm or "linf")  # checks them
    check_method(method)
    check_seconds(seconds)
    settings, notes = overridden(Settings(), where), list[str]()
    device_of(settings)  # an absent device fails here, before any work
    folder = chosen_folder(data_dir, "STABLIB_DATA", "data")
    is_named = isinstance(data, str) and data in DATASETS and not Path(data).is_file()
    loaded = load_data(data, folder) if is_named else own_data(data, reading or {}, notes)
    checked_box(box, loaded.test.x)
    units = _units(scale, loaded, notes)
    shared: dict[str, Any] = {"epochs": epochs, "batch_size": batch_size, "lr": lr}
    shared |= {"float64": float64, "mixed_precision": bool(settings.mixed_precision)}
    shared["dataset"] = data if is_named else ""
    codes = {name: _code(recipe) for name, recipe in recipes.items()}
    runs = [
        VariantRun(name=name, variant=recipes[name], code=codes[name], width=w, seed=s, **shared)
        for w, s, name in product(widths, seeds, recipes)
    ]
    limits = None if box is None else [as_tensor(each, torch.float64).tolist() for each in box]
    setting = {"points": points, "box": limits, "norm": norm or "l2", "method": method}
    further: dict[str, Any] = {"scale": units, "effort": None if effort == "default" else effort}
    further |= {"seconds": seconds and seconds / len(runs)}
    further |= {"threat": None if epsilon is None else [epsilon, norm or "linf"]}
    further = {name: value for name, value in further.items() if value is not None}
    taken = Measurement(bracket_with if further else bracket, setting | further)
    own = (Measurement(measure),) if measure else ()
    place, given = open_store(store), None if is_named else loaded
    jobs = [Job(run, place, folder, taken, further=own, given=given) for run in runs]
    notes = [in_keywords(note) if note.startswith(WARNING) else note for note in notes]
    for note in (note for note in notes if note.startswith(WARNING)):
        say(note)
    perform_all(jobs, settings)
    table = pd.DataFrame(_row(run, job, fit) for run, job in zip(runs, jobs, strict=True))
    for column in _ERRORS if epsilon is not None else ():
        table[column] = table.get(column, math.nan)
    # Always naming the commonest class gets this far.
    constant = int(loaded.test.y.bincount().max()) / len(loaded.test)
    table["beats_constant"] = table["test_accuracy"] > constant
    table["unseen"] = is_named or not repeats(loaded.train.x, loaded.test.x).any().item()
    title = DATASETS[data].title if is_named else loaded.name
    errors = "" if epsilon is None else f", and attacked within {epsilon:g} in {norm or 'linf'}"
    described = (
        f"{title}: {len(loaded.train):,} training samples, and {min(points, len(loaded.test))} of "
        f"{len(loaded.test):,} test samples bracketed in {norm or 'l2'}{errors}; at most {epochs} "
        f"epochs; seeds {'/'.join(map(str, seeds))}."
    )
    return Comparison(table, tolerance, described, tuple(dict.fromkeys(notes)), tuple(jobs))


def bracket(model: nn.Module, data: Data, *, points: int, box: Any, norm: str, method: str) -> Rows:
    """Call `bracket_with`. Stored results are known by this name and these arguments."""
    return bracket_with(model, data, points, box=box, norm=norm, method=method)


def bracket_with(
    model: nn.Module, data: Data, points: int, threat: Any = None, **setting: Any
) -> Rows:
    """Take `compare`'s measurements. `threat` is the radius and the norm of the robust error."""
    x, y, seconds = data.test.x[:points], data.test.y[:points], setting.get("seconds")
    if threat and seconds:
        setting["seconds"] = seconds / 2
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = measure_stability(model, x, **setting)
        row: dict[str, Any] = {"lower": found.lower, "upper": found.upper}
        if threat:
            given = {"epsilon": threat[0], "norm": threat[1], "seconds": seconds and seconds / 4}
            given |= {"box": setting["box"], "scale": setting.get("scale")}
            row |= {"robust_error": robust_error(model, x, y, **given), "certified_error": 1.0}
            with suppress(UnsupportedModel):
                effort = setting.get("effort", "default")
                row["certified_error"] = certified_error(model, x, y, effort=effort, **given)
    row |= {f"{name}_accuracy": accuracy(model, split) for name, split in data.splits.items()}
    with suppress(UnsupportedModel, ZeroDivisionError):
        gap = float(found.samples["margin"].mean())
        row["co_stability"] = gap / lipschitz_bound(model, x.shape[1:])
        row["log10_norm_product"] = model_norms(model, x).log_product() / math.log(10)
    remarks = [*found.doubts, found.note, found.reason and f"not certified: {found.reason}"]
    remarks += [str(each.message) for each in caught if each.category in (DoubtfulResult, CutShort)]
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
    return digest({name: fingerprint(part) for name, part in variant.parts.items()})


def _units(scale: Any, data: Data, notes: list[str]) -> list[Any] | None:
    units = checked_units(scale, data.train.x, data.columns)
    return None if units is None else units.tolist()


def _caveats(variant: Variant, record: dict[str, Any]) -> Iterator[str]:
    """Say where a variant's own objects do not behave as their author may expect."""
    loss = variant.objective or variant.loss
    if isinstance(loss, nn.Module) and any(p.requires_grad for p in loss.parameters()):
        yield "the loss's parameters are not trained; put them in the model, and use an objective"
    if record.get("shares_state"):
        yield (
            "training changed a value that it reads, so its runs may share state. A module's "
            "buffers are reset for each run, if the module itself is the loss or objective"
        )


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
    caveats = _caveats(run.variant, job.entry.record())
    row["remarks"] = "; ".join(filter(None, [row["remarks"], *caveats]))
    row |= {"epochs": len(job.entry.record().get("history", [])), "status": status}
    return row | {"problem": problem or "", "run": job.entry.key}
