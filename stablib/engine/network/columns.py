"""Tables whose columns are not all continuous: which stay still, and which take whole numbers."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from stablib.engine.network.inputs import Box, checked_box
from stablib.engine.network.pipelines import categories

_ROW_STEP = 2.0**-40  # between the numbers of two rows: too small to count in any distance
_MOST_WHOLE = 2.0**62


@dataclass(frozen=True)
class Table:
    """The caller's rows. A search sees their numbers, and then the number of the row.

    That last value never moves, and `decoded` looks up by it whatever else does not.

    Attributes:
        values: the rows as floats, with NaN for text and for missing values.
        reasons: why each column stays still; empty if it moves.
        is_flag: a column of truth values that the caller has set free.
    """

    rows: pd.DataFrame
    values: Tensor
    reasons: tuple[str, ...]
    is_whole: Tensor
    is_flag: Tensor

    @property
    def width(self) -> int:
        return len(self.reasons)

    @functools.cached_property
    def is_held(self) -> Tensor:
        return torch.tensor([bool(reason) for reason in self.reasons], device="cpu")

    @functools.cached_property
    def is_missing(self) -> Tensor:
        return self.values.isnan() & ~self.is_held

    @property
    def has_gaps(self) -> bool:
        """Whether a step along a gradient may end at a point that is no possible row."""
        return bool(self.is_whole.any() or self.is_missing.any())

    @property
    def held(self) -> dict[Any, str]:
        reasons = zip(self.rows, self.reasons, self.is_missing.any(0), strict=True)
        return {name: why or "where missing" for name, why, gaps in reasons if why or gaps}

    def filled(self, box: Box) -> Tensor:
        """Return the values with a stand-in for each NaN, which no model ever sees."""
        usual = self.values.nanmedian(0).values.nan_to_num(0)
        limits = checked_box(box, self.values[:1] * math.nan)
        return self.values.where(~self.values.isnan(), usual.clamp(*limits) if limits else usual)

    def numbered(self, x: Tensor) -> Tensor:
        return torch.cat([x, _ROW_STEP * torch.arange(len(x)).to(x)[:, None]], 1)

    def limits(self) -> tuple[Tensor, Tensor]:
        """Return those of a witness, whose whole numbers keep their column's sign."""
        has_negative, has_positive = (self.values < 0).any(0), (self.values > 0).any(0)
        far = torch.full_like(self.values[0], math.inf)
        high = far.masked_fill(self.is_whole & has_negative & ~has_positive, 0)
        return -far.masked_fill(self.is_whole & ~has_negative, 0), high.masked_fill(self.is_flag, 1)

    def snapped(self, points: Tensor) -> Tensor:
        """Round each value to one that its column can hold."""
        own, rest = points[..., : self.width], points[..., self.width :]
        is_single = torch.tensor([str(kind).lower() == "float32" for kind in self.rows.dtypes])
        own = own.float().to(own).where(is_single.to(own.device), own)
        return torch.cat([own.round().where(self.is_whole.to(own.device), own), rest], -1)

    def decoded(self, points: np.ndarray, in_full: bool = False) -> pd.DataFrame:
        """Return the points as rows of the caller's table, with its types.

        With `in_full`, a column that moves takes the point's value even where the row has none.
        """
        rows = (points[:, self.width] / _ROW_STEP).clip(0, len(self.rows) - 1).astype(int)
        table = self.rows.iloc[rows].reset_index(drop=True)
        is_missing = self.is_missing.numpy()[rows] & (not in_full)
        values = np.where(is_missing, math.nan, points[:, : self.width])
        for k in np.flatnonzero(~self.is_held.numpy()):
            column, kind = pd.Series(values[:, k], dtype=float), self.rows.dtypes.iloc[k]
            if kind.kind in "iub":  # a narrow type would wrap around
                kind = "int64" if isinstance(kind, np.dtype) else "Int64"
            column = column.round() if self.is_whole[k] else column
            is_too_large = self.is_whole[k] and column.abs().max() > _MOST_WHOLE
            table.isetitem(k, column if is_too_large else column.astype(kind))
        return table


def table_of(model: Any, x: Any, scale: Any) -> Table | None:
    """Return None unless x has a column that must stay still or whole, or a missing value."""
    is_named, is_module = isinstance(x, pd.DataFrame), isinstance(model, nn.Module)
    is_estimator = hasattr(getattr(model, "__self__", None), "fit")
    if not (is_named or (is_estimator and isinstance(x, np.ndarray) and x.ndim == 2)) or not x.size:
        return None
    rows = pd.DataFrame(x).infer_objects()
    is_text = [kind.kind not in "biuf" for kind in rows.dtypes]
    if is_module and any(is_text):
        raise ValueError(
            f"the columns {list(rows.columns[is_text])} of x hold no numbers, which a module "
            "cannot take. Encode them as in training; dummies are held still."
        )
    values = np.full(rows.shape, math.nan)
    is_number = ~np.array(is_text)
    values[:, is_number] = rows.loc[:, is_number].to_numpy(float, na_value=math.nan)
    encoded = set() if is_module else categories(model, list(rows))
    is_flag = _flags(rows, values) & is_named
    is_named_in_scale = [isinstance(scale, Mapping) and bool(scale.get(name)) for name in rows]
    reasons = tuple(
        "a category" if k in encoded or kind == "category"
        else "no number" if is_text[k]
        else "0 or 1" if is_flag[k] and not is_named_in_scale[k]
        else ""
        for k, kind in enumerate(rows.dtypes)
    )  # fmt: skip
    moves = np.array([not reason for reason in reasons])
    if not moves.any():
        raise ValueError(
            "every column of x is text, a category or a truth value, so none can move. To let a "
            "column of 0 and 1 flip, give it a unit by name: scale={name: 1}."
        )
    is_whole = (is_flag | [is_named and kind.kind in "iu" for kind in rows.dtypes]) & moves
    if moves.all() and not is_whole.any() and not np.isnan(values).any():
        return None
    masks = torch.from_numpy(is_whole), torch.from_numpy(is_flag & moves)
    return Table(rows, torch.from_numpy(values), reasons, *masks)


def _flags(rows: pd.DataFrame, values: np.ndarray) -> np.ndarray:
    """Mark truth values and dummies, whatever their type."""
    is_one, is_zero = values == 1, values == 0
    is_binary = (is_one | is_zero | np.isnan(values)).all(0) & (is_one | is_zero).any(0)
    is_flag = is_binary & is_one.any(0) & is_zero.any(0)
    # A few rows need not show both values. `get_dummies` gives a category's columns one prefix.
    prefixes = np.array([str(name).partition("_")[0] for name in rows])
    for prefix in set(prefixes[is_binary]):
        group = is_binary & (prefixes == prefix)
        is_alone = group.sum() == (prefixes == prefix).sum()
        if group.sum() > 1 and (is_alone or is_one[:, group].any()):
            is_flag |= group
    return is_flag | [kind.kind == "b" for kind in rows.dtypes]
