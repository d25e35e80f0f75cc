"""Samples as they lie in a user's files, before they are made to fit a model."""

import math
import zipfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from stablib.audit.options import Options, check_size
from stablib.audit.spreadsheet import read_spreadsheet
from stablib.audit.weights import PickledCode, load_without_code
from stablib.experiments.store import chosen_folder
from stablib.training.data import DATASETS, load_data

INPUT_KEYS = ("x", "images", "image", "data", "inputs", "features", "arr_0")
LABEL_KEYS = ("y", "labels", "label", "targets", "target", "arr_1")
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
SMALLER = "Save a part of it in a smaller file."


@dataclass(frozen=True)
class Source:
    """The drawn `rows` of a data set, in x. The labels y cover every row."""

    x: np.ndarray
    y: np.ndarray | None
    rows: np.ndarray
    total: int
    files: list[str] | None = None


def read_source(
    name: str, split: str, options: Options, fits: Callable[[int], bool], notes: list[str]
) -> Source:
    """`split` ("train" or "test") chooses among the parts of a file or data set that has both."""
    path = Path(name).expanduser()
    if name in DATASETS and not path.is_file():
        data = load_data(name, chosen_folder(options.data_dir, "STABLIB_DATA", "data")).splits[
            split
        ]
        notes.append(f"The samples come from the {split} split of {DATASETS[name].title}.")
        return _drawn(name, data.x.numpy(), data.y.numpy(), options)
    if path.is_dir():
        return _read_folder(path, options, notes)
    if not path.is_file():
        raise ValueError(f"{name} is not a file, a folder or a data set ({', '.join(DATASETS)})")
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv", ".txt"):
        return _drawn(name, *read_spreadsheet(path, options, fits, notes), options)
    if suffix == ".npz":
        return _drawn(name, *_read_npz(path, split, options, notes), options)
    if suffix in (".pt", ".pth", ".safetensors"):
        return _drawn(name, *_read_tensors(path, split, options, notes), options)
    raise ValueError(f"{path} is of a kind that is not read; save it as .npz, .pt or .csv")


def _draw(total: int, limit: int) -> np.ndarray:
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
    rows = _draw(len(x), options.limit)
    check_size(4 * len(rows) * x[0].size, f"{len(rows)} samples of {name}", "Lower --limit.")
    drawn = x[rows].reshape(len(rows), *x.shape[1:] or (1,))
    if len(bad := rows[~np.isfinite(drawn.reshape(len(rows), -1)).all(1)]):
        raise ValueError(f"row {bad[0]} of {name} holds NaN or infinity; drop or repair that row")
    return Source(drawn, y, rows, len(x))


def _choose_keys(
    path: Path, keys: Collection[str], split: str, options: Options, notes: list[str]
) -> list[str]:
    """The key of the inputs, then that of the labels if there is one."""
    if options.keys and set(options.keys) <= set(keys):
        return list(options.keys)
    lowered = {key.lower(): key for key in keys}
    parts = (
        ("test", "", "val", "valid", "validation", "train") if split == "test" else ("train", "")
    )
    for part in () if options.keys else parts:
        inputs, labels = (
            [
                lowered[k]
                for s in stems
                for k in sorted({f"{s}_{part}".strip("_"), f"{part}_{s}".strip("_")})
                if k in lowered
            ]
            for stems in (INPUT_KEYS, LABEL_KEYS)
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


def _read_npz(path: Path, split: str, options: Options, notes: list[str]) -> tuple[Any, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.removesuffix(".npy"): name for name in archive.namelist()}
            arrays: list[Any] = []
            for key in _choose_keys(path, members, split, options, notes):
                with archive.open(members[key]) as file:  # the header says how large it will be
                    old = np.lib.format.read_magic(file) == (1, 0)
                    header = (
                        np.lib.format.read_array_header_1_0
                        if old
                        else np.lib.format.read_array_header_2_0
                    )
                    shape, _, dtype = header(file)
                    check_size(math.prod(shape) * dtype.itemsize, f"{key} in {path}", SMALLER)
                    if dtype.hasobject:
                        raise ValueError(f"{key} in {path} is pickled; save it as numbers or str")
                    file.seek(0)
                    arrays.append(np.lib.format.read_array(file))
    except (zipfile.BadZipFile, EOFError) as error:
        raise ValueError(f"{path} is damaged or is no .npz file ({error}); save it again") from None
    return arrays[0], arrays[1] if len(arrays) > 1 else None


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


def _read_folder(folder: Path, options: Options, notes: list[str]) -> Source:
    """Images in a subfolder for each class, or all in the folder itself and without labels."""
    files = sorted(
        path.relative_to(folder)
        for path in folder.rglob("*")
        if path.suffix.lower() in IMAGE_SUFFIXES and path.is_file()
    )
    files = [f for f in files if not any(part.startswith((".", "__MACOSX")) for part in f.parts)]
    loose = [file for file in files if len(file.parts) == 1]
    if not files or 0 < len(loose) < len(files):
        problem = f"has {loose[0]} outside its class folders" if files else "holds no images"
        raise ValueError(f"{folder} {problem}; put the images in one subfolder for each class")
    rows, images = _draw(len(files), options.limit), []
    for file in (files[row] for row in rows):
        images.append(_read_image(folder / file, options.resize, len(rows)))
        if images[-1].shape[1:] != images[0].shape[1:]:
            raise ValueError(
                f"{file} has size {images[-1].shape[1:]} but {files[rows[0]]} has "
                f"{images[0].shape[1:]}. Give the model's size with --resize."
            )
    if len({image.dtype for image in images}) > 1:
        raise ValueError(f"{folder} mixes 8-bit and 16-bit images; save them all at one depth")
    notes += [f"Images were resized and cropped to {options.resize} pixels."] * bool(options.resize)
    labels = None if loose else np.array([file.parts[0] for file in files])
    x = np.stack(np.broadcast_arrays(*images))  # grey images among colour ones get three channels
    return Source(x, labels, rows, len(files), [files[row].as_posix() for row in rows])


def _read_image(path: Path, side: int | None, count: int) -> np.ndarray:
    """Channels first, upright, and without transparency."""
    try:
        with Image.open(path) as file:
            pixels = side**2 if side else math.prod(file.size)
            check_size(
                12 * count * pixels, f"{count} images like {path}", "Lower --limit, or --resize."
            )
            image = ImageOps.exif_transpose(file)
        if image.mode != "I;16":
            image = image.convert("L" if image.mode in ("1", "L", "LA") else "RGB")
        if side:
            image = ImageOps.fit(image, (side, side))
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(
            f"{path} cannot be read as an image ({error}); repair or remove it"
        ) from None
    return np.moveaxis(np.atleast_3d(np.asarray(image)), 2, 0)
