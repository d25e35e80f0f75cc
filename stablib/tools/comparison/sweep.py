"""`compare`: from variants and data to stored runs and their measurements."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import product
from numbers import Real
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader

from stablib.bounds.norms import model_norms
from stablib.engine.attacks.efforts import check_effort
from stablib.engine.attacks.threat import Threat
from stablib.engine.certificates.lipschitz import lipschitz_bound
from stablib.engine.certificates.radius import check_method
from stablib.engine.files import digest
from stablib.engine.network.inputs import (
    Box,
    BoxOrAuto,
    as_tensor,
    box_in_words,
    checked_box,
)
from stablib.engine.network.isolation import seeded
from stablib.engine.network.tracing import UnsupportedModel
from stablib.engine.network.units import checked_units
from stablib.engine.progress import say
from stablib.engine.robustness import measure_robustness
from stablib.engine.schedule import check_seconds
from stablib.engine.stability import measure_stability
from stablib.experiments.dispatch import device_of, perform_all
from stablib.experiments.fingerprint import fingerprint
from stablib.experiments.jobs import Job, Measurement, Rows
from stablib.experiments.settings import Settings, overridden
from stablib.experiments.store import chosen_folder, open_store
from stablib.tools.comparison.result import SHARED, UNFINISHED, Comparison, model_code
from stablib.tools.readers.options import WARNING
from stablib.tools.readers.splits import in_keywords, own_data, repeats
from stablib.training.data import DATASETS, Data, load_data
from stablib.training.loop import accuracy, attack_box
from stablib.training.runs import Run, VariantRun
from stablib.training.variant import Variant

MEASURED = (
    *("lower", "upper", "test_accuracy", "train_accuracy"),
    *("co_stability", "log10_norm_product"),
)
_ERRORS = ("robust_error", "certified_error")
_BATCH_SIZE = 128
# Settings of the papers' runs that their `recipe` does not carry.
_BEYOND_A_VARIANT = ("to_the_cap", "exact_statistics", "xavier", "clean_passes", "penalty")


def compare(
    variants: Mapping[str, Variant | Callable[..., nn.Module]],
    data: Any,
    *,
    widths: Sequence[float] = (64,),
    seeds: Sequence[int] = (0, 1, 2),
    epochs: int = 20,
    batch_size: int | None = None,
    lr: float = 1e-3,
    points: int = 100,
    box: BoxOrAuto = "auto",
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
        batch_size: by default that of the training DataLoader, or else 128.
        lr: of Adam, for the variants that bring no optimiser.
        points: test points to bracket.
        box: the limits of every attack and distance, in training too. "auto" is as in
            `robust_error` for the attacks, and leaves the distances without limits.
        method, effort, scale: as in `measure_stability`. "std" is that of the training part.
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
    check_effort(effort)
    Threat(epsilon if epsilon is not None else 0, norm or "linf")  # checks them
    check_method(method)
    check_seconds(seconds)
    settings, notes = overridden(Settings(), where), list[str]()
    device_of(settings)  # an absent device fails here, before any work
    folder = chosen_folder(data_dir, "STABLIB_DATA", "data")
    is_named = isinstance(data, str) and data in DATASETS and not Path(data).is_file()
    loaded = load_data(data, folder) if is_named else own_data(data, reading or {}, notes)
    units = checked_units(scale, loaded.train.x, loaded.columns)
    trains_attacked = any(recipe.epsilon for recipe in recipes.values())
    limits, attacks = _boxes(box, loaded, trains_attacked, epsilon is not None)
    batch_size = _batch_size_of(data) if batch_size is None else batch_size
    shared: dict[str, Any] = {"epochs": epochs, "batch_size": batch_size, "lr": lr, "box": attacks}
    shared |= {"float64": float64, "mixed_precision": bool(settings.mixed_precision)}
    shared["dataset"] = data if is_named else ""
    codes = {name: _code(recipe, widths[0], attacks, loaded) for name, recipe in recipes.items()}
    runs = [
        VariantRun(name=name, variant=recipes[name], code=codes[name], width=w, seed=s, **shared)
        for w, s, name in product(widths, seeds, recipes)
    ]
    setting = {"points": points, "box": limits, "norm": norm or "l2", "method": method}
    further: dict[str, Any] = {"seconds": seconds and seconds / len(runs)}
    further |= {"scale": None if units is None else units.tolist()}
    further |= {"effort": None if effort == "default" else effort}
    if epsilon is not None:
        further["threat"] = [epsilon, norm or "linf", *([attacks] if attacks != limits else [])]
    further = {name: value for name, value in further.items() if value is not None}
    taken = Measurement(bracket_with if further else bracket, setting | further)
    own = (Measurement(measure),) if measure else ()
    place, given = open_store(store), None if is_named else loaded
    jobs = [Job(run, place, folder, taken, further=own, given=given) for run in runs]
    notes = [in_keywords(note) for note in notes]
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
    within, around = (box_in_words(checked_box(each, loaded.test.x)) for each in (limits, attacks))
    attacked = f"; attacks in training {around}" if trains_attacked else ""
    if epsilon is not None:
        attacked = f", and attacked within {epsilon:g} in {norm or 'linf'} {around}{attacked}"
    described = (
        f"{title}: {len(loaded.train):,} training samples, and {min(points, len(loaded.test))} of "
        f"{len(loaded.test):,} test samples bracketed in {norm or 'l2'} {within}{attacked}; "
        f"at most {epochs} epochs in batches of {batch_size}; seeds {'/'.join(map(str, seeds))}."
    )
    done = {runs[i].name: jobs[i] for i in table.index[table["status"] == "done"]}
    built = {name: (job, model_code(job)) for name, job in done.items()}
    return Comparison(table, tolerance, described, tuple(dict.fromkeys(notes)), tuple(jobs), built)


def bracket(model: nn.Module, data: Data, *, points: int, box: Any, norm: str, method: str) -> Rows:
    """Call `bracket_with`. Stored results are known by this name and these arguments."""
    return bracket_with(model, data, points, box=box, norm=norm, method=method)


def bracket_with(
    model: nn.Module, data: Data, points: int, threat: Any = None, **setting: Any
) -> Rows:
    """Take `compare`'s measurements. `threat` is a radius, a norm and any box of its own."""
    x, y, seconds = data.test.x[:points], data.test.y[:points], setting.get("seconds")
    setting.setdefault("scale", 1)  # `compare` has asked already, of more rows than these
    if threat and seconds:
        setting["seconds"] = seconds / 2
    found = measure_stability(model, x, **setting)
    row: dict[str, Any] = {"lower": found.lower, "upper": found.upper}
    remarks = [*found.doubts, found.note, found.reason and f"not certified: {found.reason}"]
    if threat:
        given = {key: value for key, value in setting.items() if key not in ("norm", "method")}
        given |= {"box": threat[2]} if threat[2:] else {}
        errors = measure_robustness(model, x, y, epsilon=threat[0], norm=threat[1], **given)
        row |= {"robust_error": errors.lower, "certified_error": errors.upper}
        if not (errors.reason or errors.samples["tried"].all()):
            remarks.append("the certified error may be far too high: some rows got no proof")
        told = [*errors.doubts, *[errors.cut_short] * errors.is_unfinished]
        remarks += [f"the robust error may be too low: {each}" for each in told]
    row |= {f"{name}_accuracy": accuracy(model, split) for name, split in data.splits.items()}
    with suppress(UnsupportedModel, ZeroDivisionError):
        gap = float(found.samples["margin"].mean())
        row["co_stability"] = gap / lipschitz_bound(model, x.shape[1:])
        row["log10_norm_product"] = model_norms(model, x).log_product() / math.log(10)
    if found.search and found.search.is_unfinished:
        remarks.append(UNFINISHED)
    if found.not_found:
        remarks.append(f"no boundary point was found for {found.not_found} samples")
    return [row | {"remarks": "; ".join(filter(None, remarks))}]


def _checked(variants: Any) -> dict[str, Variant]:
    if not isinstance(variants, Mapping) or not variants:
        raise ValueError('variants must be a dict, as in {"baseline": ..., "mine": ...}')
    recipes = {str(k): v if isinstance(v, Variant) else Variant(v) for k, v in variants.items()}
    for name, recipe in recipes.items():
        loss, run = recipe.objective or recipe.loss, getattr(recipe.model, "__self__", None)
        if isinstance(loss, nn.Module) and any(p.requires_grad for p in loss.parameters()):
            raise ValueError(
                f"the loss of {name!r} has parameters, and only the model's are trained. Move them "
                "into the model and use an objective, or freeze them with requires_grad_(False)."
            )
        for setting in _BEYOND_A_VARIANT if isinstance(run, Run) else ():
            if getattr(run, setting, None):
                raise ValueError(
                    f"{name!r} is the recipe of a run with {setting}, which a variant cannot "
                    "carry. Leave that out, or train the run itself with lab.measure."
                )
    return recipes


def _distinct(name: str, given: Any) -> list[Any]:
    values = pd.unique(pd.Series([given] if isinstance(given, Real) else list(given))).tolist()
    if not values or not all(isinstance(value, Real) for value in values):
        raise ValueError(f"{name} must be a list of numbers, not {given!r}")
    return values


def _batch_size_of(data: Any) -> int:
    train = data[0] if isinstance(data, tuple | list) else data
    batches = train.batch_sampler if isinstance(train, DataLoader) else None
    return getattr(batches, "batch_size", _BATCH_SIZE)


def _boxes(box: BoxOrAuto, data: Data, in_training: bool, in_testing: bool) -> tuple[Any, Any]:
    """Return the limits of the distances, and those of the attacks within a radius."""
    x = torch.cat([data.train.x, data.test.x]) if in_training else data.test.x
    if isinstance(box, str) and box == "auto":
        assumed = attack_box(x) if in_training or in_testing else None
        return None, assumed and list(assumed)
    checked_box(box, x)
    limits = None if box is None else [as_tensor(each, torch.float64).tolist() for each in box]
    return limits, limits


def _code(variant: Variant, width: float, box: Box, data: Data) -> str:
    """Hash each part by itself, since each may come from another file."""
    parts = {name: fingerprint(part) for name, part in variant.parts.items()}
    with suppress(Exception), seeded(0):  # its runs will report a failure
        model = variant.model(width, tuple(data.train.x.shape[1:]), data.classes)
        parts["model"] = fingerprint(variant.model, [model])
    # Stored keys name no box, and stand for [0, 1] wherever the training data lies within it.
    unnamed = [0, 1] if data.train.x.min() >= 0 and data.train.x.max() <= 1 else None
    return digest(parts | ({"box": box} if variant.epsilon and box != unnamed else {}))


def _row(run: VariantRun, job: Job, fit: float) -> dict[str, Any]:
    row: dict[str, Any] = {"variant": run.name, "width": run.width, "seed": run.seed}
    row |= dict.fromkeys(MEASURED, math.nan) | {"remarks": ""}
    status, record = job.entry.status(), job.entry.record()
    problem = "the loss or a weight stopped being finite" if status == "diverged" else job.problem()
    row |= (job.stored_rows() or [{}])[0] if status == "done" else {}
    for own in job.further if status == "done" else ():
        if len(extra := job.stored(own).get("rows") or [{}]) > 1:
            problem = f"measure returned {len(extra)} rows; return one number, or one dict of them"
        else:
            row |= {f"own_{key}" if key in row else key: value for key, value in extra[0].items()}
    row["fitted"] = row["train_accuracy"] >= (run.variant.target_accuracy or fit)
    row["remarks"] = "; ".join(
        filter(None, [row["remarks"], record.get("shares_state") and SHARED])
    )
    row |= {"epochs": len(record.get("history", [])), "status": status}
    return row | {"problem": problem or "", "run": job.entry.key}
