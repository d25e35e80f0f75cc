"""Samples as they lie in a user's files, before they are made to fit a model."""

import math
import zipfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stablib.experiments.store import chosen_folder
from stablib.tools.readers.images import image_files, read_images
from stablib.tools.readers.options import Options, check_size
from stablib.tools.readers.spreadsheet import Fits, read_spreadsheet
from stablib.tools.readers.weights import PickledCode, load_without_code
from stablib.training.data import DATASETS, load_data

INPUT_KEYS = ("x", "images", "image", "data", "inputs", "features", "arr_0")
LABEL_KEYS = ("y", "labels", "label", "targets", "target", "arr_1")
# What files and folders call each part, in the order in which the names are looked for.
_PART_NAMES = {
    "train": ["train", "training", ""],
    "test": ["test", "testing", "", "val", "valid", "validation", "eval", "dev", "train"],
}
TABLES = (".csv", ".tsv", ".txt", ".dat", ".data", ".xlsx", ".parquet")
SMALLER = "Save a part of it in a smaller file."


@dataclass(frozen=True)
class Source:
    """The drawn `rows` of a data set, in x. The labels y cover every row."""

    x: np.ndarray
    y: np.ndarray | None
    rows: np.ndarray
    total: int
    files: list[str] | None = None
    columns: list[str] | None = None


def read_source(name: str, split: str, options: Options, fits: Fits, notes: list[str]) -> Source:
    """Read a file or data set. `split` ("train" or "test") chooses, where it has both."""
    path = Path(name).expanduser()
    if name in DATASETS and not path.is_file():
        folder = chosen_folder(options.data_dir, "STABLIB_DATA", "data")
        data = load_data(name, folder).splits[split]
        notes.append(f"The samples come from the {split} split of {DATASETS[name].title}.")
        return _drawn(name, data.x.numpy(), data.y.numpy(), options)
    if path.is_dir():
        if has_parts(path):
            path = _part_folder(path, split) or path
            notes.append(f"The {split} samples are those in the folder {path.name}.")
        files = image_files(path, options, notes)
        rows = draw(len(files), options.limit)
        x = read_images([path / files[row] for row in rows], options, notes)
        y = np.array([file.parts[0] for file in files]) if len(files[0].parts) > 1 else None
        return Source(x, y, rows, len(files), [files[row].as_posix() for row in rows])
    if not path.is_file():
        raise ValueError(f"{name} is not a file, a folder or a data set ({', '.join(DATASETS)})")
    suffix = path.suffix.lower()
    if suffix in TABLES:
        features, labels, columns = read_spreadsheet(path, options, fits, notes)
        return replace(_drawn(name, features, labels, options), columns=columns)
    if suffix in (".npz", ".npy"):
        return _drawn(name, *_read_arrays(path, split, options, notes), options)
    if suffix in (".pt", ".pth", ".safetensors"):
        return _drawn(name, *_read_tensors(path, split, options, notes), options)
    raise ValueError(f"{path} is of a kind that is not read; save it as .npz, .pt or .csv")


def has_parts(folder: Path) -> bool:
    """Say whether a folder has one for training and another for testing."""
    return _part_folder(folder, "train") not in (None, _part_folder(folder, "test"))


def _part_folder(folder: Path, split: str) -> Path | None:
    inner = {path.name.lower(): path for path in folder.iterdir() if path.is_dir()}
    return next((inner[name] for name in _PART_NAMES[split] if name in inner), None)


def draw(total: int, limit: int) -> np.ndarray:
    """At random, since files are often sorted by class."""
    return np.sort(np.random.default_rng(0).permutation(total)[:limit])


def _drawn(name: str, x: np.ndarray, y: np.ndarray | None, options: Options) -> Source:
    if x.ndim == 0 or x.size == 0 or x.dtype.kind not in "buif":
        raise ValueError(f"{name} must hold rows of numbers, not {x.dtype} of shape {x.shape}")
    if y is not None and y.shape[:1] != x.shape[:1]:
        if y.shape != (1, len(x)):
            raise ValueError(
                f"{name} has {len(x)} samples but labels of shape {y.shape}; save one each"
            )
        y = y[0]
    rows = draw(len(x), options.limit)
    check_size(4 * len(rows) * x[0].size, f"{len(rows)} samples of {name}", "Lower --limit.")
    drawn = x[rows].reshape(len(rows), *x.shape[1:] or (1,))
    if len(bad := rows[~np.isfinite(drawn.reshape(len(rows), -1)).all(1)]):
        raise ValueError(f"row {bad[0]} of {name} holds NaN or infinity; drop or repair that row")
    return Source(drawn, y, rows, len(x))


def _choose_keys(
    path: Path, keys: Collection[str], split: str, options: Options, notes: list[str]
) -> list[str]:
    """Return the key of the inputs, then that of the labels if there is one."""
    if options.keys and set(options.keys) <= set(keys):
        return list(options.keys)
    lowered = {key.lower(): key for key in keys}
    for part in () if options.keys else _PART_NAMES[split]:
        stems = {key: key.removeprefix(f"{part}_").removesuffix(f"_{part}") for key in lowered}
        own = [key for key in lowered if (stems[key] != key) == bool(part)]
        inputs, labels = (
            [lowered[k] for k in own if stems[k] in s] for s in (INPUT_KEYS, LABEL_KEYS)
        )
        if len(inputs) == 1 and len(labels) <= 1:
            notes.append(f"{path.name} was read from the keys {', '.join(inputs + labels)}.")
            return inputs + labels
        if inputs:
            break
    if len(keys) == 1 and not options.keys:
        return list(keys)
    raise ValueError(
        f"{path} has the keys {sorted(keys)}; name those of the inputs and the labels with --keys"
    )


def _read_arrays(path: Path, split: str, options: Options, notes: list[str]) -> tuple[Any, Any]:
    try:
        if not zipfile.is_zipfile(path):
            return np.lib.format.open_memmap(path, "r"), None
        with np.load(path) as archive:
            keys = _choose_keys(path, archive.files, split, options, notes)
            for key in keys:  # the header says how large it will be
                with archive.zip.open(f"{key}.npy") as file:
                    version = np.lib.format.read_magic(file)[0]
                    shape, _, dtype = getattr(
                        np.lib.format, f"read_array_header_{min(version, 2)}_0"
                    )(file)
                check_size(math.prod(shape) * dtype.itemsize, f"{key} in {path}", SMALLER)
                if dtype.hasobject:
                    raise ValueError(f"{key} in {path} is pickled; save it as numbers or str")
            return archive[keys[0]], archive[keys[1]] if len(keys) > 1 else None
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
        if str(path) in str(error):
            raise
        raise ValueError(
            f"{path} is damaged or pickled ({error}); save plain arrays again"
        ) from None


def _read_tensors(path: Path, split: str, options: Options, notes: list[str]) -> tuple[Any, Any]:
    check_size(path.stat().st_size, f"reading {path}", SMALLER)
    try:
        content = load_without_code(path)
    except PickledCode as error:
        raise ValueError(
            f"{error}. Save plain tensors: torch.save({{'x': x, 'y': y}}, FILE)"
        ) from None
    if isinstance(content, Mapping):
        named = {str(key): value for key, value in content.items()}
        content = [named[key] for key in _choose_keys(path, named, split, options, notes)]
    values = list(content) if isinstance(content, list | tuple) else [content]
    if len(values) not in (1, 2):
        raise ValueError(f"{path} holds {len(values)} items; save the pair (x, y) instead")
    arrays: list[Any] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            check_size(value.numel() * value.element_size(), f"a tensor in {path}", SMALLER)
            value = (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()
        arrays.append(np.asarray(value))
    return arrays[0], arrays[1] if len(arrays) > 1 else None
