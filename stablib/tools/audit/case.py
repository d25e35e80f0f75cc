"""Everything that an audit reads, checked against each other before any measuring starts."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from stablib.engine.network.classifier import prepare
from stablib.engine.network.columns import table_of
from stablib.engine.network.inputs import Box
from stablib.engine.network.isolation import moved
from stablib.engine.network.setup import set_up
from stablib.engine.network.units import checked_units
from stablib.experiments.dispatch import perform_all
from stablib.experiments.jobs import Job
from stablib.experiments.settings import Settings
from stablib.experiments.store import chosen_folder, open_store
from stablib.experiments.workers import choose_device
from stablib.tools.audit.estimators import is_estimator, load_rows
from stablib.tools.audit.models import Normalised, Subject, load_subjects
from stablib.tools.audit.order import ask_for_classes
from stablib.tools.readers.options import Options, first_few
from stablib.tools.readers.samples import Samples, load_samples
from stablib.training.runs import MLPRun

__all__ = ["open_case"]


@dataclass(frozen=True)
class Case:
    options: Options
    subjects: list[Subject]
    test: Samples
    train: Samples | None
    box: Box
    notes: list[str]
    units: Tensor | None = None  # of each feature
    asked: Options | None = None  # before the data decided any of them

    @property
    def out_dir(self) -> Path:
        return chosen_folder(self.options.out_dir, "STABLIB_OUT", "reports/audit")

    @property
    def has_estimator(self) -> bool:
        return self.test.table is not None

    @property
    def reading(self) -> dict[str, Any]:
        """What every measurement is told, so that the engine assumes nothing."""
        scale: Any = 1 if self.units is None else self.units
        if self.units is not None and isinstance(self.test.table, pd.DataFrame):
            scale = dict(zip(self.test.table, self.units.tolist(), strict=True))
        return {"box": self.box, "scale": scale, "threshold": self.options.threshold}

    @property
    def threat(self) -> dict[str, Any] | None:
        """The settings of every attack of fixed radius; None if there is no radius."""
        options = self.options
        if options.epsilon is None or math.isnan(options.epsilon):
            return None
        return self.reading | {"epsilon": options.epsilon, "norm": options.norm}

    @property
    def scale(self) -> str:
        """The caption of every figure."""
        return (
            f"{Path(self.options.data or '').name}: {len(self.test.x)} of {self.test.total} "
            "samples; seed 0."
        )


def open_case(options: Options) -> Case:
    """Read the model and the data that the options name, and check that they fit."""
    if options.model is None and options.data is None:
        options = _demonstration(options)
    if options.model is None or options.data is None:
        raise ValueError("an audit needs both a model and data; leave out both for a demonstration")
    device, subjects, asked = choose_device(options.device), load_subjects(options), options
    notes = [note for subject in subjects for note in subject.notes]
    if is_estimator(subjects[0].model):
        return _estimator_case(options, subjects[0])
    model, shape = moved(subjects[0].model, device), subjects[0].shape
    reading: dict[str, Any] = {"shape": shape, "options": options, "notes": notes}
    test, train = load_samples(options.data, "test", model, **reading), None
    if options.train_data is not None:
        train = load_samples(options.train_data, "train", model, **reading)
        if train.y is None or test.y is None or train.x.shape[1:] != test.x.shape[1:]:
            raise ValueError("the gaps need labels and one shape in both --data and --train-data")
        if train.class_names != test.class_names:
            raise ValueError(
                "--data and --train-data name different classes; list them with --classes"
            )
        if train.columns != test.columns and sorted(train.columns or ()) == sorted(
            test.columns or ()
        ):
            raise ValueError(
                "--data and --train-data have their columns in different orders; save both in the "
                "order that the model takes"
            )
    parts = [test, train] if train else [test]
    box = _box(options, parts, notes)
    if options.epsilon is None:  # 8/255 means something for pixels only
        options = replace(options, epsilon=8 / 255 if _are_pixels(parts) else math.nan)
    if options.mean or options.std:
        mean, std = _per_value(options.mean or (0,), test), _per_value(options.std or (1,), test)
        subjects = [replace(s, model=Normalised(s.model, mean, std)) for s in subjects]
        notes.append(
            f"The model sees (x − {list(options.mean)}) / {list(options.std)}. Distances are in "
            "the units of x, before that step."
        )
    predictions = []
    for subject in subjects:
        model = moved(subject.model, device)
        (classifier, x), *_ = (prepare(model, part.x, box, options.threshold) for part in parts)
        with torch.no_grad():
            predictions.append(classifier.labels(x).cpu().numpy())
    if test.y is not None and not options.classes:
        ask_for_classes(test.y.numpy(), predictions, test.class_names)
    units = _units(options, train or test, notes)
    return Case(options, subjects, test, train, box, list(dict.fromkeys(notes)), units, asked)


def _estimator_case(options: Options, subject: Subject) -> Case:
    assert options.data
    model, notes, train = subject.model, list[str](), None
    test = load_rows(options.data, "test", model, options, notes)
    if options.train_data is not None:
        train = load_rows(options.train_data, "train", model, options, notes)
        if train.y is None or test.y is None:
            raise ValueError("the gaps need labels in both --data and --train-data")
    box, scale = _box(options, [test, train] if train else [test], notes), options.units
    given: Any = scale or (options.scale and 1)
    if isinstance(scale, dict) and not isinstance(test.table, pd.DataFrame):
        given = checked_units(scale, test.x, test.columns)
    try:
        setup = set_up(model, (train or test).table, box, None, given)
    except ValueError as error:
        raise _in_flags(error) if " Pass scale=" in str(error) else error from None
    names, units = test.columns or [], setup.units
    if units is not None:
        units = units[: len(names)]
        listed = [f"{name} = {unit:.3g}" for name, unit in zip(names, units, strict=True)]
        notes.append(
            f"Distances and the attack's radius are in these units: {first_few(listed, 30)}. A "
            "column whose unit is 0 stays where it is."
        )
    known = replace(options, epsilon=options.epsilon or math.nan)
    return Case(known, [subject], test, train, box, notes, units, options)


def _in_flags(error: ValueError) -> ValueError:
    return ValueError(
        f"{str(error).partition(' Pass ')[0]} Pass --scale std, --scale NAME=UNIT for each "
        "column, or --scale 1 if that is meant."
    )


def _units(options: Options, samples: Samples, notes: list[str]) -> Tensor | None:
    names = samples.columns or [str(k + 1) for k in range(samples.x[0].numel())]
    rows = pd.DataFrame(samples.x.numpy(), columns=names) if samples.columns else None
    table = table_of(torch.nn.Identity(), rows, options.units)
    is_held = table.is_held if table else None  # dummies and truth values
    is_asked = options.units is None and options.scale is None and not samples.picture
    try:
        scale = options.units or (None if is_asked else 1)
        units = checked_units(
            scale, samples.x, names if options.units else samples.columns, is_held
        )
    except ValueError as error:
        raise _in_flags(error) if is_asked else error from None
    if units is None or (options.units is None and units.all()):
        return None
    listed = [f"{name} = {unit:.3g}" for name, unit in zip(names, units.flatten(), strict=True)]
    notes.append(
        f"Distances and the attack's radius are in these units: {first_few(listed, 30)}. A feature "
        "whose unit is 0 stays where it is."
    )
    return units


def _demonstration(options: Options) -> Options:
    """Return the first network of notebook 3's quick profile, trained now if need be."""
    run = MLPRun(dataset="mnist5k", width=32, epochs=40, float64=True)
    job = Job(run, open_store(options.store_dir), chosen_folder(None, "STABLIB_DATA", "data"))
    perform_all([job], Settings(device=options.device))
    if problem := job.problem():
        raise RuntimeError(f"the example, {run}, gave no result: {problem}")
    example = {"model": f"run:{job.entry.key}", "data": "mnist5k", "train_data": "mnist5k"}
    return replace(options, limit=min(options.limit, 300), **example)  # type: ignore[arg-type]


def _are_pixels(parts: list[Samples]) -> bool:
    return all(part.picture and _lies_in_the_unit_box(part) for part in parts)


def _lies_in_the_unit_box(samples: Samples) -> bool:
    return bool(samples.x.min() >= 0 and samples.x.max() <= 1)


def _box(options: Options, parts: list[Samples], notes: list[str]) -> Box:
    box = (0.0, 1.0) if _are_pixels(parts) and options.box is None else options.box
    if box is None and options.epsilon and all(_lies_in_the_unit_box(part) for part in parts):
        raise ValueError(
            "the values lie within [0, 1] but are not images, so it is unclear whether an attack "
            "may leave that range. Pass --box 0 1 if it may not, or --box none if it may."
        )
    if box is None or len(box) != 2:
        notes.append("Attacks may move the values without limit; --box sets limits.")
        return None
    notes.append(f"Attacks keep every value within [{box[0]:g}, {box[1]:g}]; --box sets this.")
    return box


def _per_value(values: tuple[float, ...], samples: Samples) -> Tensor:
    """Spread one value for all, for each channel or for each feature over a sample's shape."""
    shape, given = samples.x.shape[1:], torch.tensor(values, dtype=torch.float32)
    channels = (samples.picture or shape)[0]
    if len(given) in (1, channels, math.prod(shape)):
        return given.repeat_interleave(math.prod(shape) // len(given)).view(shape)
    if len(given) == shape[-1] and samples.picture is None:
        return given
    raise ValueError(
        f"--mean and --std take 1 value or {channels} (one a channel or feature), not {len(given)}"
    )
