"""The caller's samples, labels and box, checked and turned into tensors."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, SequentialSampler

from stablib.engine.schedule import check_time

Box = tuple[Any, Any] | None  # (low, high): two numbers, or a limit for each feature
BoxOrAuto = Box | Literal["auto"]

_CHANNELS = (1, 3, 4)  # of an image: grey, colour, and colour with opacity
BATCH_VALUES = 2**19  # input values per batch on a CPU, where small batches stay in the cache
JOIN = (
    "For a model with several inputs, join them with torch.cat([a.flatten(1), b.flatten(1)], 1), "
    "and wrap the model in a module that splits them again."
)


def gathered(x: Any, y: Any = None) -> tuple[Any, Any]:
    """Read the rows and labels of a Dataset or DataLoader, once. Anything else passes through."""
    if isinstance(x, pd.DataFrame) and isinstance(y, pd.Series | pd.DataFrame):
        is_reordered = set(x.index) == set(y.index) and x.index.tolist() != y.index.tolist()
        if is_reordered and len(x) == len(y):
            raise ValueError(
                "x and y have the same index in another order. Pass y.loc[x.index] to pair them "
                "by index, or y.to_numpy() to pair them by position."
            )
    if not isinstance(x, Dataset | DataLoader):
        return x, y
    loader = x if isinstance(x, DataLoader) else DataLoader(x, batch_size=256)
    if y is not None and isinstance(x, DataLoader) and not isinstance(x.sampler, SequentialSampler):
        raise ValueError("the loader may reorder its rows, so y cannot be matched; leave y out")
    parts = [part if isinstance(part, list | tuple) else [part] for part in loader]
    if not parts or len(parts[0]) > 2 or any(isinstance(p, Mapping | list) for p in parts[0]):
        raise ValueError(f"the data must yield at least one batch, of x or of (x, y). {JOIN}")
    rows, *labels = (torch.cat([as_tensor(p) for p in each]) for each in zip(*parts, strict=True))
    return rows, labels[0] if labels and y is None else y


def as_tensor(values: Any, dtype: torch.dtype | None = None) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().to_dense().to(dtype)
    values = values.toarray() if hasattr(values, "toarray") else values  # a sparse matrix
    if hasattr(values, "__array__"):
        values = np.array(values)  # the copy straightens negative strides, and reads tables
        if values.dtype == object:  # as pandas' nullable types arrive
            values = np.where(pd.isna(values), math.nan, values).astype(float)
    return torch.tensor(values, dtype=dtype, device="cpu")


def are_images(x: Tensor) -> bool:
    """Say whether x has the shape of a batch of images, with their channels first or last."""
    if x.ndim != 4:
        return False
    _, first, middle, last = x.shape
    return middle > 1 and ((first in _CHANNELS and last > 1) or (last in _CHANNELS and first > 1))


def checked_inputs(x: Any, box: Box, has_embedding: bool = False) -> Tensor:
    if isinstance(x, tuple | list) and len({np.shape(part) for part in x}) > 1:
        raise ValueError(f"the parts of x differ in shape; it must be one array. {JOIN}")
    if isinstance(x, Mapping) or (isinstance(x, tuple | list) and x and isinstance(x[0], Tensor)):
        raise ValueError(f"x must be one tensor, not several; torch.stack joins samples. {JOIN}")
    x = as_tensor(gathered(x)[0])
    if x.ndim < 2 or x.numel() == 0:
        raise ValueError(
            f"x has shape {tuple(x.shape)}, so it is empty or has no rows of features. "
            "Pass at least one sample, with samples along the first axis."
        )
    if has_embedding and not are_images(x) and x.max() > 1 and torch.equal(x, x.long().to(x)):
        raise ValueError(
            "x holds token numbers for an nn.Embedding, and tokens have no distance. Measure after "
            "the embedding: pass its output as x, and the layers that follow it as the model."
        )
    if not x.is_floating_point():
        raise ValueError(f"x holds {x.dtype}. Convert it to floats, scaled as in training.")
    low, high = (float(value) for value in x.aminmax())
    if not (math.isfinite(low) and math.isfinite(high)):
        row = int((~x.flatten(1).isfinite().all(1)).nonzero()[0])
        raise ValueError(f"row {row} of x holds NaN or infinity. Drop or repair that row.")
    checked_box(box, x)
    return x.clone() if x.is_inference() else x


def assumed_box(x: Tensor) -> Box:
    """Return the box that "auto" stands for. One that is too small would give false proofs."""
    if are_images(x):
        return 0.0, 1.0
    if x.min() >= 0 and x.max() <= 1:
        raise ValueError(
            "x lies within [0, 1] but is not shaped as images, so it is not clear whether an "
            "attack may leave that range. Pass box=(0, 1) if it may not, or box=None if it may."
        )
    return None


def box_in_words(box: Box) -> str:
    if box is None:
        return "with no box"
    if isinstance(box[0], Tensor):
        return "in a box with limits for each feature"
    return f"in the box [{box[0]:g}, {box[1]:g}]"


def checked_box(box: Box, x: Tensor) -> Box:
    """Return the limits as two numbers, or as two tensors in the shape of a row of x."""
    if box is None:
        return None
    try:
        low, high = (as_tensor(limit).to(x).broadcast_to(x[:1].shape)[0] for limit in box)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            "box must be None or (low, high), each a number or an array that fits a sample of "
            f"shape {tuple(x.shape[1:])}"
        ) from error
    if not ((low <= high).all() and (low < high).any()):
        raise ValueError(f"box must be (low, high) with low < high, or None, not {box}")
    least, most = (x.amin(0), x.amax(0))  # compared in x's own precision
    if (outside := ((least < low) | (most > high)).flatten()).any():
        at = int(outside.nonzero()[0])
        if all(np.ndim(limit) == 0 for limit in box):
            what, values = "x", [least.min(), most.max(), *box]
        else:
            what, values = f"feature {at}", [t.flatten()[at] for t in (least, most, low, high)]
        raise ValueError(
            "{} ranges over [{:g}, {:g}], outside the box [{:g}, {:g}]. Rescale x, or pass the box "
            "that it lives in (box=None for no limits).".format(what, *map(float, values))
        )
    if all(np.ndim(limit) == 0 for limit in box):
        return float(box[0]), float(box[1])
    return low, high


def flat_box(box: Box, x: Tensor) -> Box:
    """Do as `checked_box` does, for the flattened rows of x."""
    box = checked_box(box, x)
    return (box[0].flatten(), box[1].flatten()) if box and isinstance(box[0], Tensor) else box


def clipped(points: Tensor, box: Box) -> Tensor:
    return points.clamp(*box) if box else points


def held(moves: Tensor, free: Tensor | None) -> Tensor:
    """Take out of flat moves or gradients the features that must stay where they are."""
    return moves if free is None else moves * free


def checked_labels(y: Any, x: Tensor, classes: int) -> Tensor:
    if y is None:
        raise ValueError("y is missing; pass the labels, or a Dataset or DataLoader that has them")
    y = as_tensor(y)
    if y.shape not in ((len(x),), (len(x), 1)):
        raise ValueError(f"y has shape {tuple(y.shape)}; pass one class index per row: ({len(x)},)")
    labels = y.to(x.device, torch.long, copy=True).flatten()
    if classes == 2 and labels.min() == -1 and labels.abs().eq(1).all():
        return labels.clamp(min=0)
    if labels.ne(y.flatten().to(x.device)).any() or labels.min() < 0 or labels.max() >= classes:
        raise ValueError(
            f"y ranges over [{float(y.min()):g}, {float(y.max()):g}], but the model has {classes} "
            f"classes. Use whole numbers from 0 to {classes - 1}."
        )
    return labels


def batches(x: Tensor, values: int = BATCH_VALUES, per_row: int = 0) -> Iterator[slice]:
    """Nearly equal slices of the rows of x, each of bounded size.

    `per_row` is the number of values that a row takes up, where that is not its own size.
    """
    size = math.ceil(len(x) / math.ceil(len(x) / batch_size(x, values, per_row)))
    for start in range(0, len(x), size):
        check_time()
        yield slice(start, start + size)


def batch_size(x: Tensor, values: int = BATCH_VALUES, per_row: int = 0) -> int:
    """Return the most rows in one of those slices."""
    return min(4096, max(1, values * (8 if x.is_cuda else 1) // (per_row or x.shape[1:].numel())))
