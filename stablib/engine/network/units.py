"""Features with units of their own. A move d then has the length of d / units."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from stablib.engine.network.inputs import as_tensor

REMEDY = "Pass scale='std' or each feature's unit, or scale=1 if that is meant"
_UNEVEN = 100  # times, between the widest and the narrowest range of a feature
_FEWEST_ROWS = 4  # from which the ranges say something
_MOST_FEATURES = 256  # of a table without column names. More are probably pixels.


class MixedUnits(UserWarning):
    """The features' spreads differ so much that a distance in their raw units means little."""


class InUnits(nn.Module):
    """A model whose inputs are given as multiples of their units."""

    units: Tensor

    def __init__(self, model: nn.Module, units: Tensor) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("units", units)

    def forward(self, x: Tensor) -> Any:
        return self.model(x * self.units)


def checked_units(scale: Any, x: Tensor, columns: Sequence[Any] | None) -> Tensor | None:
    """Return a float64 unit for each value of a sample, or None for the features' own."""
    if scale is None:
        _warn_if_uneven(x, columns)
        return None
    if isinstance(scale, str):
        if scale != "std" or len(x) < 2:
            raise ValueError(f"scale={scale!r}: the only name is 'std', which needs several rows")
        scale = x.double().std(0) * (x.amax(0) > x.amin(0))
    elif isinstance(scale, Mapping) or (columns and isinstance(scale, pd.Series)):
        scale = _by_name(dict(scale), columns)
    try:
        units = as_tensor(scale, torch.float64).to(x.device).broadcast_to(x[:1].shape)[0].clone()
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"scale must be 'std', numbers that fit a sample of shape {tuple(x.shape[1:])}, or a "
            "dict by column name"
        ) from error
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


def _warn_if_uneven(x: Tensor, columns: Sequence[Any] | None) -> None:
    if x.ndim != 2 or len(x) < _FEWEST_ROWS or (x.shape[1] > _MOST_FEATURES and not columns):
        return
    ranges, names = x.amax(0) - x.amin(0), columns or range(x.shape[1])
    widest, narrowest = int(ranges.argmax()), int(ranges.where(ranges > 0, torch.inf).argmin())
    are_pixels = x.shape[1] > _MOST_FEATURES and ranges[widest] <= 255
    if ranges[widest] > _UNEVEN * ranges[narrowest] > 0 and not are_pixels:
        warnings.warn(
            f"feature {names[widest]!r} ranges {float(ranges[widest] / ranges[narrowest]):,.0f} "
            f"times as widely as feature {names[narrowest]!r}, and a distance treats one unit of "
            f"each alike. {REMEDY}",
            MixedUnits,
            stacklevel=6,
        )
