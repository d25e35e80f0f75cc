"""Features with units of their own. A move d then has the length of d / units."""

import math
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from stablib.engine.network.inputs import as_tensor

_UNEVEN = 10  # times, between the largest and the least spread of a feature
_ODDS = 1000  # against the spreads of a few rows differing so much by chance
_LEAST_SIDE = 8  # of a flattened image


class InUnits(nn.Module):
    """A model whose inputs are given as multiples of their units."""

    units: Tensor

    def __init__(self, model: nn.Module, units: Tensor) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("units", units)

    def forward(self, x: Tensor) -> Any:
        return self.model(x * self.units)


def checked_units(
    scale: Any, x: Tensor, columns: Sequence[Any] | None, is_held: Tensor | None = None
) -> Tensor | None:
    """Return a float64 unit for each value of a sample, or None for the features' own.

    The columns that `is_held` marks get 0, whatever the scale.

    Raises:
        ValueError: without a `scale`, if the features seem to have different units.
    """
    x = x if is_held is None else x.masked_fill(is_held, 0)
    if scale is None:
        _refuse_if_uneven(x, columns)
        return None if is_held is None else (~is_held).double()
    if isinstance(scale, str):
        if scale != "std" or len(x) < 2:
            raise ValueError(f"scale={scale!r}: the only name is 'std', which needs several rows")
        scale = _spreads(x)
    elif isinstance(scale, Mapping) or (columns and isinstance(scale, pd.Series)):
        held = [] if is_held is None or not columns else compress(columns, is_held)
        scale = _by_name(dict(scale) | dict.fromkeys(held, 0), columns)
    try:
        units = as_tensor(scale, torch.float64).to(x.device).broadcast_to(x[:1].shape)[0].clone()
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"scale must be 'std', numbers that fit a sample of shape {tuple(x.shape[1:])}, or a "
            "dict by column name"
        ) from error
    units = units if is_held is None else units.masked_fill(is_held, 0)
    if not (units.isfinite().all() and (units >= 0).all() and units.any()):
        raise ValueError(
            "scale must be finite and not negative, and above 0 for some feature. A unit of 0 "
            "holds its feature still, and 'std' gives that to a feature that never varies."
        )
    return units


def _by_name(scale: dict[Any, Any], columns: Sequence[Any] | None) -> list[Any]:
    if columns is None:
        raise ValueError("scale names its features, so x must be a DataFrame with those columns")
    if unknown := [name for name in scale if name not in columns]:
        raise ValueError(f"scale names {unknown}, but the columns are {list(columns)}")
    if missing := [name for name in columns if name not in scale]:
        raise ValueError(f"scale has no unit for {missing}; give each one, or 0 to hold it still")
    return [scale[name] for name in columns]


def _refuse_if_uneven(x: Tensor, columns: Sequence[Any] | None) -> None:
    if x.ndim > 3 or _are_pixels((x := x.flatten(1)).nan_to_num()):
        return
    limit: float = _UNEVEN
    if not columns:  # a few rows of an array may differ by chance, and the more features the more
        limit = max(limit, 3 * (_ODDS * x.shape[1]) ** (1 / max(1, len(x) - 1)))
    # One row has no spread, so the size of its values stands in.
    spreads = _spreads(x) if len(x) > 1 else x[0].abs().nan_to_num()
    most, least = int(spreads.argmax()), int(spreads.where(spreads > 0, math.inf).argmin())
    if spreads[most] > limit * spreads[least] > 0:
        names, ratio = columns or range(x.shape[1]), float(spreads[most] / spreads[least])
        raise ValueError(
            f"feature {names[most]!r} spreads {ratio:,.0f} times as widely as feature "
            f"{names[least]!r}, and a distance treats one unit of each alike. Pass scale='std' or "
            "each feature's unit, or scale=1 if that is meant."
        )


def _spreads(x: Tensor) -> Tensor:
    """Return each feature's standard deviation, and exactly 0 where it never varies."""
    if x.isnan().any():
        table = pd.DataFrame(x.numpy())
        return as_tensor(table.std().where(table.max() > table.min(), 0))
    return x.double().std(0) * (x.amax(0) > x.amin(0))


def _are_pixels(x: Tensor) -> bool:
    """Recognise flattened square images on a plain background, whose edges hardly vary."""
    sides = (math.sqrt(x.shape[1] / channels) for channels in (1, 3))
    if not any(side.is_integer() and side >= _LEAST_SIDE for side in sides):
        return False
    low, high = x.aminmax(dim=0)
    ranges = (high - low)[high > low]
    return bool(low.median() == low.min() and ranges.median() >= (high.max() - low.min()) / 2)
