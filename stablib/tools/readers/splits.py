"""A user's data as a training and a test part."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler, Subset

from stablib.engine.network.inputs import as_tensor, checked_inputs, gathered
from stablib.engine.network.isolation import seeded
from stablib.experiments.settings import overridden, reject_unknown
from stablib.tools.readers.options import WARNING, Options, first_few
from stablib.tools.readers.samples import as_text, channels_first, scaled
from stablib.tools.readers.sources import has_parts, read_source
from stablib.tools.readers.spreadsheet import counters
from stablib.training.data import Data, Split

TEST_SHARE = 0.2
MOST_REPEATS = 0.5  # share of the test samples that may also be training samples
READING = (
    *("scale", "layout", "shape", "resize", "background", "keys", "label_column"),
    *("ignore_columns", "decimal", "header", "encoding"),
)
_ARCHIVES = (".npz", ".pt", ".pth", ".safetensors")  # these may hold both parts


@dataclass(frozen=True)
class _Part:
    x: np.ndarray
    y: np.ndarray
    columns: list[Any] | None = None  # where the features have names
    classes: dict[int, Any] | None = None  # where the labels stand for names


def own_data(data: Any, reading: Mapping[str, Any], notes: list[str]) -> Data:
    """Read a path, a Dataset or (x, y), or a pair of those for training and test."""
    reject_unknown(reading, READING)
    options = overridden(Options(limit=2**62), reading)
    given = data if isinstance(data, tuple | list) and all(map(_is_whole, data)) else [data]
    is_file = bool(given) and isinstance(given[0], str | PathLike)
    try:
        parts = _parts(given, options, notes)
        x = np.concatenate([part.x for part in parts]) if len(parts) > 1 else parts[0].x
        if is_file or x.dtype.kind != "f" or reading:  # floats in memory are used as they are
            rows = channels_first(
                scaled(x, options, notes, parts[0].columns), options.layout, notes
            )
            rows = rows[:, None] if rows.ndim == 3 and is_file else rows
        else:
            rows = torch.from_numpy(x.astype(np.float32))
    except ValueError as error:
        raise ValueError(in_keywords(str(error))) from None
    rows = checked_inputs(rows.reshape(len(rows), *options.shape or rows.shape[1:]), None)
    labels, classes = _numbered(np.concatenate([part.y for part in parts]), notes)
    order = np.random.RandomState(0).permutation(len(labels))  # files are often sorted by class
    if len(parts) == 2:
        is_test = order >= len(parts[0].x)
    else:
        is_test = _each_fifth(labels[order])
        notes.append(f"{TEST_SHARE:.0%} of each class, drawn with seed 0, became the test part.")
    train, test = (
        Split(rows[i], torch.from_numpy(labels[i]))
        for i in (np.sort(order[~is_test]), order[is_test])
    )
    if len(train) < 2 or len(test) < 1:
        raise ValueError(f"{len(labels)} samples are too few to train and test on; pass more")
    if (is_new := ~torch.isin(test.y, train.y)).any():
        notes.append(
            f"{WARNING} {int(is_new.sum())} test samples have a class that training lacks."
        )
    name = Path(given[0]).name if is_file else "your data"
    columns = tuple(parts[0].columns) if parts[0].columns and rows.ndim == 2 else None
    return Data(name, train, _unseen(train, test, notes), classes, columns)


def in_keywords(text: str) -> str:
    """The readers name the audit's flags, so say what stands for them."""
    flags = [f"{name!r}: ..." for name in READING if f" --{name.replace('_', '-')}" in text]
    return f"{text} In compare, that is reading={{{', '.join(flags)}}}." if flags else text


def repeats(train: torch.Tensor, test: torch.Tensor) -> torch.Tensor:
    """Mark the test samples that are also training samples."""
    return torch.from_numpy(np.isin(_hashes(test), _hashes(train)))


def _hashes(rows: torch.Tensor) -> list[int]:
    return [hash(row.tobytes()) for row in rows.cpu().numpy()]


def _unseen(train: Split, test: Split, notes: list[str]) -> Split:
    """Leave out the repeats, unless they are so many that the rest would be a rare kind."""
    is_repeat = repeats(train.x, test.x)
    are_few = is_repeat.float().mean() <= MOST_REPEATS
    if count := int(is_repeat.sum()):
        notes.append(
            f"{WARNING} {count} of the {len(test)} test samples are repeats of training samples"
            + (", and were left out." if are_few else ", so no verdict can be given.")
        )
    return Split(test.x[~is_repeat], test.y[~is_repeat]) if count and are_few else test


def _is_whole(data: Any) -> bool:
    is_pair = isinstance(data, tuple) and len(data) == 2
    return is_pair or isinstance(data, str | PathLike | Dataset | DataLoader)


def _parts(given: Any, options: Options, notes: list[str]) -> list[_Part]:
    if not 1 <= len(given) <= 2:
        raise ValueError("data must have one part, or one for training and one for testing")
    path = Path(given[0]).expanduser() if isinstance(given[0], str | PathLike) else None
    may_hold_both = path and (
        has_parts(path) if path.is_dir() else path.suffix.lower() in _ARCHIVES
    )
    sources = [given[0]] * 2 if len(given) == 1 and may_hold_both else given
    parts = [
        _part(source, split, options, notes)
        for source, split in zip(sources, ("train", "test"), strict=False)
    ]
    if len(given) == 1 and np.array_equal(parts[0].x, parts[-1].x):
        return parts[:1]
    return _matched(parts[0], parts[1], notes)


def _matched(train: _Part, test: _Part, notes: list[str]) -> list[_Part]:
    """Bring the test part's columns and classes into line, by their names."""
    first, second = ([str(name).lower() for name in part.columns or ()] for part in (train, test))
    if first and second and first != second:
        if sorted(first) != sorted(set(second)):
            raise ValueError(
                f"the training part has the columns {train.columns}, and the test part "
                f"{test.columns}. Give both the same, or leave some out with --ignore-columns."
            )
        test = replace(test, x=test.x[:, [second.index(name) for name in first]])
        notes.append("The test part's columns were put in the order of the training part's.")
    if train.x.shape[1:] != test.x.shape[1:]:
        raise ValueError(
            f"the two parts have samples of the shapes {train.x.shape[1:]} and {test.x.shape[1:]}; "
            "give both one shape"
        )
    if train.classes and test.classes and train.classes != test.classes:
        notes.append("The two parts number their classes differently, so those go by name.")
        return [
            replace(part, y=pd.Series(part.y).map(part.classes).to_numpy())
            for part in (train, test)
        ]
    return [train, test]


def _part(data: Any, split: str, options: Options, notes: list[str]) -> _Part:
    if isinstance(data, str | PathLike):
        source = read_source(str(data), split, options, lambda _: False, notes)
        is_numbered = source.columns == [str(k + 1) for k in range(source.x.shape[1])]
        return _Part(*_checked(source.x, source.y), None if is_numbered else source.columns)
    if isinstance(data, Dataset | DataLoader):
        return _read_once(data, is_trained_on=split == "train")
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise ValueError(
            "data must be a name, a path, a Dataset or (x, y), or a pair of those for training and "
            f"test, and not a {type(data).__name__}"
        )
    x, y = data
    if not isinstance(x, pd.DataFrame):
        return _Part(*_checked(x, y))
    if isinstance(y, pd.Series | pd.DataFrame):
        _check_indexes(x.index, y.index)
    try:
        values = x.to_numpy() if x.to_numpy().dtype.kind in "uif" else x.to_numpy(float)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"x must hold numbers ({error}); encode or drop the other columns"
        ) from None
    part = _Part(*_checked(values, y), None if isinstance(x.columns, pd.RangeIndex) else [*x])
    if part.columns and split == "train":
        ids, suspects = counters(x.rename(columns=str), part.x.astype(float))
        if names := [part.columns[k] for k in sorted({*ids, *suspects})]:
            raise ValueError(
                f"{names} of x seem to count or group the rows, which can give the labels away. "
                f"Pass x.drop(columns={names}), or x.to_numpy() if they are features."
            )
    return part


def _read_once(data: Any, is_trained_on: bool) -> _Part:
    dataset: Any = data.dataset if isinstance(data, DataLoader) else data
    if isinstance(data, DataLoader) and data.drop_last and isinstance(data.sampler, RandomSampler):
        # Each epoch drops other rows, so all of them belong to the data.
        data = DataLoader(
            dataset, data.batch_size, sampler=data.sampler, collate_fn=data.collate_fn
        )
    with seeded(0):  # a shuffle must repeat
        x, y = gathered(data)
        if is_trained_on and y is not None:
            _check_epochs_are_alike(data, x, y)
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    is_renumbered = getattr(dataset, "target_transform", None)
    numbers = {} if is_renumbered else getattr(dataset, "class_to_idx", {})
    return _Part(*_checked(x, y), classes={number: name for name, number in numbers.items()})


def _check_epochs_are_alike(data: Any, x: torch.Tensor, y: torch.Tensor) -> None:
    """Training shuffles one fixed set of rows, so refuse a source that would do otherwise."""
    if type(batches := getattr(data, "batch_sampler", None)) not in (BatchSampler, type(None)):
        raise ValueError(
            f"the loader's {type(batches).__name__} makes up its own batches, and compare draws "
            "them at random. Pass loader.dataset to accept that."
        )
    first, again = (sorted(zip(*map(_hashes, xy), strict=True)) for xy in ((x, y), gathered(data)))
    if first != again:
        raise ValueError(
            "the training data gives other rows on each pass, and compare trains on fixed rows. "
            "In place of a sampler, pass loader.dataset and weigh the classes in the loss: "
            "Variant(model, nn.CrossEntropyLoss(weights)). Move a random transform or collate_fn "
            "into Variant(model, objective=...), or use augment=True for shifts and mirrors."
        )


def _check_indexes(x: pd.Index, y: pd.Index) -> None:
    """A plain count beside other labels was reset, as a scaler does, and leaves only position."""
    was_reset = any(index.equals(pd.RangeIndex(len(index))) for index in (x, y))
    if not x.equals(y) and not (was_reset and set(x) != set(y)):
        raise ValueError(
            "x and y have different indexes. Pass y.loc[x.index] to pair them by index, or "
            "y.to_numpy() to pair them by position."
        )


def _checked(x: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    if y is None:
        raise ValueError("the data has no labels, and training needs them; save x and y together")
    x, y = as_tensor(x).cpu().numpy(), y.cpu().numpy() if isinstance(y, torch.Tensor) else y
    if len(gaps := np.argwhere(pd.isna(np.asarray(y, dtype=object)))):
        raise ValueError(
            f"{len(gaps)} labels are missing, the first in row {gaps[0, 0]}; drop those rows, or "
            "label them"
        )
    y = np.array(np.asarray(y).tolist())  # numbers that are held as objects sort as numbers
    if y.ndim == 2 and y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)
    if x.ndim < 2 or y.size != len(x):
        raise ValueError(f"x has shape {x.shape} and y {y.shape}; pass one label for each row")
    if y.dtype.kind == "f" and (y != y.round()).any():
        raise ValueError("the labels are not whole numbers or names; compare trains classifiers")
    return x, y.ravel().astype(np.int64) if y.dtype.kind == "f" else y.ravel()


def _numbered(y: np.ndarray, notes: list[str]) -> tuple[np.ndarray, int]:
    names, labels = np.unique(y.astype(str) if y.dtype == object else y, return_inverse=True)
    if len(names) < 2:
        raise ValueError("the labels have only one class; a classifier needs two")
    if (text := [as_text(name) for name in names.tolist()]) != list(map(str, range(len(names)))):
        notes.append(f"Classes were numbered from 0 in sorted order ({first_few(text)}).")
    return labels.astype(np.int64), len(names)


def _each_fifth(labels: np.ndarray) -> np.ndarray:
    is_test = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        is_test[rows[: round(TEST_SHARE * len(rows))]] = True
    return is_test
