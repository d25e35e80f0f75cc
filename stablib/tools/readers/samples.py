"""Make a user's samples fit their model. Every conversion is noted, and no ambiguity is guessed."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stablib.engine.network.classifier import prepare
from stablib.engine.network.inputs import are_images
from stablib.engine.network.isolation import frozen_copy
from stablib.engine.network.outputs import scores_in
from stablib.tools.readers.options import Options, first_few
from stablib.tools.readers.sources import read_source
from stablib.training.data import DATASETS, class_name

Shape = tuple[int, ...]
SMALLEST_FLAT_IMAGE = 256  # fewer columns than this are taken for features, not pixels
_PIXEL_NAME = re.compile(r"(?i)(pixel|pix|px)[\W_\d]*|\d+x\d+")


@dataclass(frozen=True)
class Samples:
    """x is as the model takes it. If it holds images, `picture` is their shape, channels first."""

    x: Tensor
    y: Tensor | None
    rows: np.ndarray
    total: int
    files: list[str] | None
    class_names: list[str]
    picture: Shape | None
    columns: list[str] | None = None  # of a table whose rows the model takes as they are
    table: Any = None  # what an estimator is given, in place of x


def load_samples(
    name: str, split: str, model: nn.Module, *, shape: Shape, options: Options, notes: list[str]
) -> Samples:
    """Read samples to fit the model. `shape` is that of one, where the model's source has it."""
    model, shape = frozen_copy(model), options.shape or shape

    def fits(features: int) -> int:
        forms = [(features,), shape or _square(features) or ()]
        if math.prod(shape or (features,)) != features:
            return 0
        return max(_tried(model, torch.zeros(1, *form))[0] for form in forms if form)

    source = read_source(name, split, options, fits, notes)
    picture = _picture(source.x, replace(options, shape=shape), source.columns)
    if not picture and source.x.ndim == 2 and not _tried(model, torch.zeros(source.x[:1].shape))[0]:
        picture = _square(source.x.shape[1])  # the model takes no flat rows
    x = scaled(source.x, options, notes, source.columns, is_image=bool(picture))
    x = channels_first(x, options.layout, notes)
    picture = _picture(x, options, None) if x.ndim > 2 else picture
    x, picture = _as_the_model_takes_it(x, model, picture, shape, options.layout, notes)
    classes = prepare(model, x, labelled=False)[0].classes
    labels, names = _class_indices(None if options.no_labels else source.y, classes, options, notes)
    if name in DATASETS and not options.classes and classes == DATASETS[name].classes:
        names = [class_name(DATASETS[name].title, k) for k in range(classes)]
    if len(source.rows) < source.total:
        notes.append(
            f"{len(source.rows)} of the {source.total} {split} samples were drawn at random."
        )
    y = None if labels is None else torch.from_numpy(labels[source.rows])
    # A series of rows has the shape of a grey image. Bytes, a channel or --layout tell them apart.
    were_bytes = source.x.max() > 1 and x.min() >= 0 and x.max() <= 1
    is_series = source.x.ndim == 3 and not (were_bytes or x.ndim == 4 or options.layout)
    if picture and (is_series or not are_images(x.new_empty(0, *picture))):
        picture = None
    columns = source.columns if x.ndim == 2 and not picture else None
    return Samples(x, y, source.rows, source.total, source.files, names, picture, columns)


def _square(features: int) -> Shape | None:
    """Return the square grey or colour image with that many values."""
    sides = ((channels, math.isqrt(features // channels)) for channels in (1, 3))
    return next(
        ((c, side, side) for c, side in sides if c * side**2 == features and side > 1), None
    )


def flat_image(features: int) -> Shape | None:
    return _square(features) if features >= SMALLEST_FLAT_IMAGE else None


def _picture(x: Any, options: Options, columns: Sequence[Any] | None) -> Shape | None:
    """Return the image that each sample is, channels first. Flat rows must say that they are."""
    if len(given := tuple(x.shape[1:])) > 1:
        return {2: (1, *given), 3: given}.get(len(given))
    if len(options.shape) == 3 and math.prod(options.shape) == given[0]:
        return options.shape
    names = [str(name) for name in columns or () if not str(name).isdigit()]
    if options.layout or (names and all(map(_PIXEL_NAME.fullmatch, names))):
        return _square(given[0])
    if not names and x.min() >= 0 and x.max() == 255 and (x == np.round(x)).all():
        return flat_image(given[0])  # counts have no reason to end exactly at white
    return flat_image(given[0]) if options.scale == 255 else None


def scaled(
    x: np.ndarray,
    options: Options,
    notes: list[str],
    columns: Sequence[Any] | None = None,
    is_image: bool = False,
) -> Tensor:
    """Divide by `options.scale`, or images by their white. `columns` names flat features."""
    scale, top = options.scale, x.max()
    are_bytes, could_be_bytes = x.dtype == np.uint8 and top > 1, x.min() >= 0 and 32 < top <= 255
    if scale is None and (is_image or x.ndim > 2 or _picture(x, options, columns)):
        if x.dtype == np.uint16 and top > 255:
            scale = 65535
        elif are_bytes or (could_be_bytes and top > 127 and (x == np.round(x)).all()):
            scale = 255
        is_unsure = could_be_bytes
    else:
        is_named = columns and not all(str(name).isdigit() for name in columns)
        is_square = could_be_bytes and flat_image(x.shape[1]) and (top == 255 or not is_named)
        is_unsure = (are_bytes or is_square) and not options.units
    if scale is None and is_unsure:
        raise ValueError(
            f"the values range up to {top:g}, so they may or may not be 8-bit pixels. Pass "
            "--scale 255 to divide them, or --scale 1 to keep them."
        )
    values = torch.from_numpy(np.ascontiguousarray(x, dtype=np.float32))
    if scale not in (None, 1):
        notes.append(
            f"The values ({x.dtype}, up to {top:g}) were divided by {scale:g}; --scale sets this."
        )
    return values / (scale or 1)


def channels_first(x: Tensor, layout: str | None, notes: list[str]) -> Tensor:
    if x.ndim == 2 and layout == "nhwc" and (image := _square(x.shape[1])):
        x = x.reshape(len(x), *image[1:], image[0])
    if x.ndim != 4:
        return x
    first, last = (x.shape[axis] in (1, 3, 4) for axis in (1, 3))
    if layout is None and first and last and x.shape[1] * x.shape[3] > 1:
        raise ValueError(
            f"in samples of shape {tuple(x.shape[1:])} the channels could be first or last. "
            "Pass --layout nchw or --layout nhwc."
        )
    if layout == "nhwc" or (layout is None and last and not first):
        notes.append("The channels were moved from last to first; --layout sets this.")
        return x.permute(0, 3, 1, 2).contiguous()
    return x


def _as_the_model_takes_it(
    x: Tensor,
    model: nn.Module,
    picture: Shape | None,
    shape: Shape,
    layout: str | None,
    notes: list[str],
) -> tuple[Tensor, Shape | None]:
    """Try the data as it is, then each other arrangement of the same images."""
    given = tuple(x.shape[1:])
    forms = [(x, "")]
    if picture:
        image = x.reshape(len(x), *picture)
        forms += [(image, "reshaped")]
        if image.shape[1] == 1:
            forms += [
                (image.repeat(1, 3, 1, 1), "repeated over three channels"),
                (image[:, 0], "reshaped"),
            ]
        elif image.eq(image[:, :1]).all():
            forms += [(image[:, :1], "reduced to one of its equal channels")]
        if shape[1:] == (32, 32) and picture[1:] == (28, 28):
            forms += [(F.pad(image, [2] * 4), "padded with zeros")]
        forms += [(image.permute(0, 2, 3, 1), "given with channels last")]
    failures = []
    for form, change in forms:
        size = math.prod(shape or form.shape[1:])
        for target in [shape or tuple(form.shape[1:]), (size,)] if size == form[0].numel() else []:
            if len(target) == 3 == form.ndim - 1 and target != form.shape[1:]:
                continue  # a reshape would scramble the pixels
            fitted = form.reshape(len(x), *target)
            classes, failure = _tried(model, fitted)
            failures.append(failure)
            if classes:
                if len(given) == 1 and target == picture and target[0] == 3 and layout is None:
                    fitted = _unflattened(fitted, notes)
                if target != given:
                    notes.append(
                        f"Each sample of shape {given} was {change or 'reshaped'} to {target}."
                    )
                if form.ndim == 4 and form.shape[1] in (1, 3):
                    return fitted, tuple(form.shape[1:])
                return fitted, None if change else picture
    cause = failures[0] if failures else f"it takes the shape {shape}"
    raise ValueError(
        f"the model does not take samples of shape {given}: {cause}. Check the data, or set "
        "--shape, --layout, --resize, --label-column or --ignore-columns."
    )


def _tried(model: nn.Module, x: Tensor) -> tuple[int, str]:
    """Return the model's number of classes, or 0 and why it fails on samples like x."""
    try:  # on two rows, since a convolution would take one grey image for an unbatched one
        with torch.no_grad():
            output = scores_in(model(x[[0, 0]].to(next(model.parameters(), x))))
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        return 0, str(error).partition("\n")[0]
    if isinstance(output, Tensor) and (output.ndim > 2 or output.shape[:1] != (2,)):
        return 0, f"its output for two samples has shape {tuple(output.shape)}"
    return max(2, output[0].numel() if isinstance(output, Tensor) else 0), ""


def _unflattened(planar: Tensor, notes: list[str]) -> Tensor:
    """Flat colour images may have had their channels first or last. Real ones are smooth."""
    mixed = planar.reshape(len(planar), *planar.shape[2:], 3).permute(0, 3, 1, 2).contiguous()
    roughness = [sum(float(x.diff(dim=k).abs().mean()) for k in (1, 2, 3)) for x in (planar, mixed)]
    if max(roughness) < 1.3 * min(roughness):
        raise ValueError(
            "the colour images are flat, and their channels could have been first or last. "
            "Pass --layout nchw or --layout nhwc."
        )
    order = "first" if roughness[0] <= roughness[1] else "last"
    notes.append(f"The flat images are smoothest with channels {order}; --layout sets this.")
    return planar if order == "first" else mixed


def _class_indices(
    y: np.ndarray | None, classes: int, options: Options, notes: list[str]
) -> tuple[np.ndarray | None, list[str]]:
    """Return each label as an index into the model's scores, and the name of each class."""
    names = _given_names(options, classes)
    numbered = names or [str(k) for k in range(classes)]
    if y is None:
        notes.append(
            "There are no labels, so accuracy is replaced by agreement with the prediction."
        )
        return None, numbered
    if y.ndim == 2 and y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        notes.append("One-hot labels were turned into class numbers.")
        y = y.argmax(1)
    if y.size != len(y):
        raise ValueError(
            f"labels of shape {y.shape} are not one class a row; fix them, or pass --no-labels"
        )
    text = [as_text(label) for label in y.ravel().tolist()]
    spelled = {name.casefold(): name for name in names}
    text = [label if label in names else spelled.get(label.casefold(), label) for label in text]
    seen = sorted(set(text))
    if not set(seen) <= set(numbered) and all(label.isdecimal() for label in seen):
        text = [str(int(label)) for label in text]  # such as folders named 007
    readings = [names, [str(k) for k in range(classes)]]
    if classes == 2 and "-1" in seen:
        readings.append(["-1", "1"])
    if not names and len(seen) == classes and not all(label.isdecimal() for label in seen):
        readings.append(seen)
    order = next((reading for reading in readings if set(text) <= set(reading)), None)
    if order is None:
        raise ValueError(
            f"the labels ({first_few(seen)}) do not say which of "
            f"the model's {classes} classes they are. List all class names in the model's order "
            "with --classes, use the numbers from 0 as labels, or pass --no-labels."
        )
    if order not in readings[:2]:
        notes.append(
            f"Classes were numbered in sorted order ({', '.join(order[:8])}); --classes sets this."
        )
    index = {name: k for k, name in enumerate(order)}
    return np.array([index[label] for label in text]), names or order


def as_text(label: object) -> str:
    if isinstance(label, bytes):
        return label.decode(errors="replace")
    whole = isinstance(label, int) or (isinstance(label, float) and label.is_integer())
    return str(int(label)) if whole else str(label)  # type: ignore[call-overload]


def _given_names(options: Options, classes: int) -> list[str]:
    names = list(options.classes)
    if len(names) == 1 and Path(names[0]).is_file():
        try:
            lines = Path(names[0]).read_text("utf-8-sig").splitlines()
        except UnicodeError:
            raise ValueError(f"{names[0]} is not in UTF-8; save it so") from None
        names = [line.strip() for line in lines if line.strip()]
    if names and len(names) != classes:
        raise ValueError(f"--classes gives {len(names)} names, but the model has {classes} classes")
    return names
