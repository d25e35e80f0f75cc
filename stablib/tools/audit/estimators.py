"""The audit of an estimator, which gets a table as it is: with its text, types and gaps."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from stablib.engine.stability import Stability, measure_stability
from stablib.tools.readers.cells import LABEL_NAMES, read_cells
from stablib.tools.readers.numerals import MISSING, TRUTHS, numbers_in
from stablib.tools.readers.options import Options, first_few
from stablib.tools.readers.samples import Samples, as_text
from stablib.tools.readers.sources import TABLES, Source, draw, read_source

_FOR_NETWORKS = ("weights", "mean", "std", "shape", "layout", "resize", "threshold", "classes")


def is_estimator(model: Any) -> bool:
    return not isinstance(model, type | torch.nn.Module) and hasattr(model, "predict")


def check_options(model: Any, options: Options) -> None:
    if not isinstance(getattr(model, "classes_", None), np.ndarray):
        raise ValueError(f"{options.model} has no classes_; it must be a fitted classifier")
    if given := [f"--{name}" for name in _FOR_NETWORKS if getattr(options, name) not in (None, ())]:
        raise ValueError(f"{first_few(given)} is for networks; leave it out for an estimator")


def load_rows(name: str, split: str, model: Any, options: Options, notes: list[str]) -> Samples:
    """Read an estimator's columns by their names, or else all features in the file's order."""
    path, names = Path(name).expanduser(), [as_text(label) for label in model.classes_.tolist()]
    wanted = list(getattr(model, "feature_names_in_", ()))
    if wanted and path.suffix.lower() in TABLES and path.is_file():
        source = _by_name(path, wanted, options, notes)
    else:
        width = getattr(model, "n_features_in_", None)
        source = read_source(name, split, options, lambda n: len(names) * (n == width), notes)
        values = source.x.reshape(len(source.x), -1).astype(float)
        source = replace(source, x=pd.DataFrame(values, columns=wanted) if wanted else values)
    table: Any = source.x if options.scale in (None, 1) else source.x / options.scale
    y = None
    if source.y is not None and not options.no_labels:
        # True and 1 are one label, however the file and the estimator spell it.
        places = {
            text: k
            for k, label in enumerate(model.classes_.tolist())
            for text in (str(label), names[k])
        }
        labels = [as_text(label) for label in source.y[source.rows].ravel().tolist()]
        if unknown := sorted(set(labels) - set(places)):
            raise ValueError(
                f"{name} has the labels {first_few(unknown)}, but the estimator's classes are "
                f"{first_few(names)}. Write them as it was fitted on them, or pass --no-labels."
            )
        y = torch.tensor([places[label] for label in labels])
    if len(source.rows) < source.total:
        notes.append(
            f"{len(source.rows)} of the {source.total} {split} samples were drawn at random."
        )
    numbers = pd.DataFrame(table).select_dtypes(["number", "bool"])
    x = torch.tensor(numbers.to_numpy(float, na_value=math.nan))
    columns = wanted or source.columns or [str(k + 1) for k in range(table.shape[1])]
    return Samples(x, y, source.rows, source.total, source.files, names, None, columns, table)


def distances_of(model: Any, part: Samples, **settings: Any) -> Stability:
    """Measure the samples, and number their classes as the rest of the audit does."""
    y = None if part.y is None else model.classes_[part.y.numpy()]
    found = measure_stability(model, part.table, y, **settings)
    if "interrupted" in (found.cut_short or ""):
        raise KeyboardInterrupt
    samples, places = found.samples, {name: k for k, name in enumerate(model.classes_.tolist())}
    numbers = {c: samples[c].map(places) for c in ("predicted", "label") if c in samples}
    beyond = samples["boundary_class"].map(places).where(samples["found"], -1).astype(int)
    return replace(found, samples=samples.assign(**numbers, boundary_class=beyond))


def _by_name(path: Path, wanted: list[str], options: Options, notes: list[str]) -> Source:
    cells, has_points = read_cells(path, options, notes)
    if absent := [name for name in wanted if name not in cells]:
        raise ValueError(f"{path} lacks the estimator's columns {first_few(absent)}")
    others = [name for name in cells if name not in (*wanted, *options.ignore_columns)]
    labels = [name for name in others if name.lower() in LABEL_NAMES] or others
    labels = labels if options.label_column is None else [options.label_column]
    labels = [] if options.no_labels or options.label_column == "none" else labels
    if len(labels) > 1 or not set(labels) <= set(others):
        raise ValueError(
            f"it is unclear which column of {path} holds the labels ({first_few(others)}). Name "
            "it with --label-column, or pass none."
        )
    notes += [f"The labels are column {name!r} of {path.name}." for name in labels]
    if path.suffix.lower() == ".parquet":  # which knows its own types
        table = pd.read_parquet(path).rename(columns=str)
    else:
        cells = cells[wanted + labels]
        x = numbers_in(path, cells, options.decimal, has_points, notes)
        table = pd.DataFrame({name: _typed(cells[name], x[:, k]) for k, name in enumerate(cells)})
    rows = draw(len(table), options.limit)
    drawn: Any = table[wanted].iloc[rows].reset_index(drop=True)
    return Source(drawn, table[labels[0]].to_numpy() if labels else None, rows, len(table))


def _typed(cells: pd.Series, values: np.ndarray) -> np.ndarray:
    """Give a column the type that pandas would: text, truth values, integers or floats."""
    text = cells.astype(str).str.strip()
    if np.isnan(values).all() or (np.isnan(values) & ~text.str.lower().isin(MISSING)).any():
        return cells.where(text != "").to_numpy()
    if text.str.lower().isin(TRUTHS).all():
        return values.astype(bool)
    return values.astype(int) if text.str.fullmatch(r"[-+]?\d{1,15}").all() else values
