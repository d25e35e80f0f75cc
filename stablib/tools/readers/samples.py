"""Make a user's samples fit their model. Every conversion is noted, and no ambiguity is guessed."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stablib.engine.network.classifier import prepare
from stablib.engine.network.isolation import frozen_copy
from stablib.engine.network.outputs import scores_in
from stablib.tools.readers.options import Options, first_few
from stablib.tools.readers.sources import read_source
from stablib.training.data import DATASETS, class_name

Shape = tuple[int, ...]
SMALLEST_FLAT_IMAGE = 256  # fewer columns than this are taken for features, not pixels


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


def load_samples(
    name: str, split: str, model: nn.Module, *, shape: Shape, options: Options, notes: list[str]
) -> Samples:
    """Read samples to fit the model. `shape` is that of one, where the model's source has it."""
    model, shape = frozen_copy(model), options.shape or shape

    def fits(features: int) -> bool:
        if shape:
            return features == math.prod(shape)
        forms = [(features,), *filter(None, [_square(features)])]
        return any(_failure(model, torch.zeros(1, *form)) is None for form in forms)

    source = read_source(name, split, options, fits, notes)
    x = channels_first(scaled(source.x, options, notes), options.layout, notes)
    x, picture = _as_the_model_takes_it(x, model, shape, options.layout, notes)
    classes = prepare(model, x, labelled=False)[0].classes
    labels, names = _class_indices(None if options.no_labels else source.y, classes, options, notes)
    if name in DATASETS and not options.classes and classes == DATASETS[name].classes:
        names = [class_name(DATASETS[name].title, k) for k in range(classes)]
    if source.files and labels is not None and len(names) > 10 and names[10] == "10":
        notes.append(
            "Folder names were read as class numbers. torchvision's ImageFolder orders them as "
            "text (0, 1, 10, 11, 2, ...); if the model was trained so, list them with --classes."
        )
    if len(source.rows) < source.total:
        notes.append(
            f"{len(source.rows)} of the {source.total} {split} samples were drawn at random."
        )
    y = None if labels is None else torch.from_numpy(labels[source.rows])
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


def scaled(x: np.ndarray, options: Options, notes: list[str]) -> Tensor:
    scale, top = options.scale, x.max()
    if scale is None and (x.ndim > 2 or flat_image(x.shape[1])) and x.min() >= 0:
        whole = (x == np.round(x)).all() if x.dtype.kind == "f" else True
        if x.dtype == np.uint16 and top > 255:
            scale = 65535
        elif (x.dtype == np.uint8 and top > 1) or (whole and 127 < top <= 255):
            scale = 255
        elif 32 < top <= 255:
            raise ValueError(
                f"the images range up to {top:g}, so they may be 8-bit pixels or may be scaled "
                "already. Pass --scale 255 to divide them, or --scale 1 to keep them."
            )
    elif scale is None and x.dtype == np.uint8 and top > 1:
        raise ValueError(
            f"the {x.shape[1]} columns are 8-bit integers, which may be pixels or plain features. "
            "Pass --scale 255 to divide them, or --scale 1 to keep them."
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
    x: Tensor, model: nn.Module, shape: Shape, layout: str | None, notes: list[str]
) -> tuple[Tensor, Shape | None]:
    """Try the data as it is, then each other arrangement of the same images."""
    given = tuple(x.shape[1:])
    picture = {1: flat_image(given[0]), 2: (1, *given), 3: given}.get(len(given))
    forms = [(x, "")]
    if len(shape) == 3 and len(given) == 1 and math.prod(shape) == given[0]:
        picture = shape
    if arranged := picture or (_square(given[0]) if len(given) == 1 else None):
        image = x.reshape(len(x), *arranged)
        forms += [(image, "reshaped")]
        if image.shape[1] == 1:
            forms += [
                (image.repeat(1, 3, 1, 1), "repeated over three channels"),
                (image[:, 0], "reshaped"),
            ]
        elif image.eq(image[:, :1]).all():
            forms += [(image[:, :1], "reduced to one of its equal channels")]
        if shape[1:] == (32, 32) and arranged[1:] == (28, 28):
            forms += [(F.pad(image, [2] * 4), "padded with zeros")]
        forms += [(image.permute(0, 2, 3, 1), "given with channels last")]
    failures = []
    for form, change in forms:
        targets = [shape] if shape else dict.fromkeys([tuple(form.shape[1:]), (form[0].numel(),)])
        for target in (target for target in targets if math.prod(target) == form[0].numel()):
            if len(target) == 3 == form.ndim - 1 and target != form.shape[1:]:
                continue  # a reshape would scramble the pixels
            fitted = form.reshape(len(x), *target)
            failures.append(_failure(model, fitted))
            if failures[-1] is None:
                if len(given) == 1 and len(target) == 3 and form.shape[1] == 3 and layout is None:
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


def _failure(model: nn.Module, x: Tensor) -> str | None:
    """Tries two rows, since a convolution would take one grey image for an unbatched one."""
    try:
        with torch.no_grad():
            output = scores_in(model(x[[0, 0]].to(next(model.parameters(), x))))
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        return str(error).splitlines()[0]
    if isinstance(output, Tensor) and (output.ndim > 2 or output.shape[:1] != (2,)):
        return f"its output for two samples has shape {tuple(output.shape)}"
    return None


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
        lines = Path(names[0]).read_text(encoding="utf-8-sig").splitlines()
        names = [line.strip() for line in lines if line.strip()]
    if names and len(names) != classes:
        raise ValueError(f"--classes gives {len(names)} names, but the model has {classes} classes")
    return names
