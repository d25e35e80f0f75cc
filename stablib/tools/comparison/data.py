"""A user's data as a training and a test part."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from stablib.experiments.settings import overridden, reject_unknown
from stablib.network.inputs import as_tensor, checked_inputs, gathered
from stablib.tools.readers.options import Options
from stablib.tools.readers.samples import as_text, channels_first, scaled
from stablib.tools.readers.sources import read_source
from stablib.training.data import Data, Split

TEST_SHARE = 0.2
READING = (
    *("scale", "layout", "shape", "resize", "background", "keys", "label_column"),
    *("ignore_columns", "decimal", "header", "encoding"),
)
Part = tuple[np.ndarray, np.ndarray]


def own_data(data: Any, reading: Mapping[str, Any], notes: list[str]) -> Data:
    """Read a path, a Dataset or (x, y), or a pair of those for training and test."""
    reject_unknown(reading, READING)
    options = overridden(Options(limit=2**62), reading)
    given = data if isinstance(data, tuple | list) and all(map(_is_whole, data)) else [data]
    try:
        parts = [p for each in given for p in _parts(each, len(given) == 1, options, notes)]
        if not 1 <= len(parts) <= 2 or len({x.shape[1:] for x, _ in parts}) > 1:
            raise ValueError("data must have one or two parts, with samples of one shape")
        x = np.concatenate([x for x, _ in parts]) if len(parts) > 1 else parts[0][0]
        is_file = isinstance(given[0], str | PathLike)
        if is_file or x.dtype.kind != "f" or reading:  # floats in memory are used as they are
            rows = channels_first(scaled(x, options, notes), options.layout, notes)
            rows = rows[:, None] if rows.ndim == 3 and is_file else rows
        else:
            rows = torch.from_numpy(x.astype(np.float32))
    except ValueError as error:
        hint = " In compare, a flag such as --label-column is reading={'label_column': ...}."
        raise ValueError(f"{error}{hint}" if " --" in str(error) else str(error)) from None
    rows = checked_inputs(rows.reshape(len(rows), *options.shape or rows.shape[1:]), None)
    labels, classes = _numbered(np.concatenate([y for _, y in parts]), notes)
    order = np.random.RandomState(0).permutation(len(labels))  # files are often sorted by class
    if len(parts) == 2:
        is_test = order >= len(parts[0][0])
    else:
        is_test = _each_fifth(labels[order])
        notes.append(f"{TEST_SHARE:.0%} of each class, drawn with seed 0, became the test part.")
    train, test = (
        Split(rows[i], torch.from_numpy(labels[i]))
        for i in (np.sort(order[~is_test]), order[is_test])
    )
    if len(train) < 2 or len(test) < 1:
        raise ValueError(f"{len(labels)} samples are too few to train and test on; pass more")
    return Data(Path(given[0]).name if is_file else "your data", train, test, classes)


def _is_whole(data: Any) -> bool:
    is_pair = isinstance(data, tuple) and len(data) == 2
    return is_pair or isinstance(data, str | PathLike | Dataset | DataLoader)


def _parts(data: Any, alone: bool, options: Options, notes: list[str]) -> list[Part]:
    if isinstance(data, str | PathLike):
        folders = [
            Path(data, name) for name in ("train", "test", "val") if Path(data, name).is_dir()
        ]
        if alone and len(folders) > 1 and folders[0].name == "train":
            notes.append(f"The parts are the folders train and {folders[1].name}.")
            return [_parts(folder, False, options, notes)[0] for folder in folders[:2]]
        splits = (
            ("train", "test")
            if alone and Path(data).suffix.lower() in (".npz", ".pt", ".pth", ".safetensors")
            else ("train",)
        )
        sources = [read_source(str(data), s, options, lambda _: False, notes) for s in splits]
        parts = [(source.x, source.y) for source in sources]
        parts = parts[:1] if np.array_equal(parts[0][0], parts[-1][0]) else parts
    elif isinstance(data, Dataset | DataLoader):
        with torch.random.fork_rng(devices=[]):  # a shuffle or a transform must repeat
            torch.manual_seed(0)
            parts = [gathered(data)]
    elif isinstance(data, tuple | list) and len(data) == 2:
        parts = [(data[0], data[1])]
    else:
        raise ValueError(
            "data must be a name, a path, a Dataset or (x, y), or a pair of those for training and "
            f"test, and not a {type(data).__name__}"
        )
    return [_checked(x, y) for x, y in parts]


def _checked(x: Any, y: Any) -> Part:
    if y is None:
        raise ValueError("the data has no labels, and training needs them; save x and y together")
    x, y = as_tensor(x).cpu().numpy(), np.asarray(y.cpu() if isinstance(y, torch.Tensor) else y)
    if y.ndim == 2 and y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)
    if x.ndim < 2 or y.size != len(x):
        raise ValueError(f"x has shape {x.shape} and y {y.shape}; pass one label for each row")
    if y.dtype.kind == "f" and (y != y.round()).any():
        raise ValueError("the labels are not whole numbers or names; compare trains classifiers")
    return x, y.ravel()


def _numbered(y: np.ndarray, notes: list[str]) -> tuple[np.ndarray, int]:
    names, labels = np.unique(y.astype(str) if y.dtype == object else y, return_inverse=True)
    if len(names) < 2:
        raise ValueError("the labels have only one class; a classifier needs two")
    if (text := [as_text(name) for name in names.tolist()]) != list(map(str, range(len(names)))):
        notes.append(f"Classes were numbered from 0 in sorted order ({', '.join(text[:8])}).")
    return labels.astype(np.int64), len(names)


def _each_fifth(labels: np.ndarray) -> np.ndarray:
    is_test = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        is_test[rows[: round(TEST_SHARE * len(rows))]] = True
    return is_test
