"""Any function from a NumPy batch to scores or labels, such as scikit-learn's `predict`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from stablib.engine.network.columns import Table
from stablib.engine.network.inputs import (
    Box,
    as_tensor,
    batches,
    checked_box,
    checked_inputs,
    checked_labels,
    clipped,
    gathered,
)
from stablib.engine.network.outputs import SETTLE, far_and_near, threshold_from

Function = Callable[[np.ndarray], Any]
_LEAST_AGREEMENT = 0.75  # of scores with `predict`, which may break ties in its own way


@dataclass(frozen=True)
class Oracle:
    function: Function
    shape: torch.Size
    threshold: float | None = None  # set if the function returns a single score
    numbers: dict[Any, int] = field(default_factory=dict)  # of the labels met so far
    calls: list[int] = field(default_factory=list)  # the size of each batch so far
    columns: tuple[Any, ...] | None = None  # set if it is given DataFrames
    units: Tensor | None = None  # by which its inputs are multiplied first
    free: Tensor | None = None  # the features that may move, if some may not
    table: Table | None = None  # which turns its inputs into the caller's rows

    @property
    def names(self) -> np.ndarray | None:
        """The classes of the estimator whose method this is, in the order of its scores."""
        names = getattr(getattr(self.function, "__self__", None), "classes_", None)
        return names if isinstance(names, np.ndarray) else None

    def as_batch(self, rows: np.ndarray, in_full: bool = False) -> Any:
        """Return what the function takes. `in_full` is as in `Table.decoded`."""
        if self.table is None:
            return rows if self.columns is None else pd.DataFrame(rows, columns=list(self.columns))
        table = self.table.decoded(rows, in_full)
        return table.to_numpy() if self.columns is None else table

    def outputs(self, x: Tensor) -> np.ndarray:
        """Return a row of scores, a single score or a label for each row of x."""
        self.calls.append(len(x))
        x = x.reshape(-1, *self.shape) * (1 if self.units is None else self.units)
        output = self.function(self.as_batch(x.numpy()))  # a copy, since it may write into them
        output = np.asarray(output.detach().cpu() if isinstance(output, Tensor) else output)
        if output.ndim not in (1, 2) or len(output) != len(x):
            raise ValueError(
                "the function must return a label or a row of scores for each sample, but for "
                f"{len(x)} samples it returns shape {output.shape}"
            )
        if output.dtype.kind == "f" and np.isnan(output).any():
            raise ValueError("the function returns NaN; pass a box on which it is defined")
        return output[:, 0] if output.shape[1:] == (1,) else output

    def classes(self, x: Tensor) -> np.ndarray:
        """Return the function's own labels, or the places of its highest scores."""
        output = np.concatenate([self.outputs(x[rows]) for rows in batches(x, 2**22)])
        if output.ndim == 2:
            return output.argmax(1)
        if self.threshold is not None:
            return (output > self.threshold).astype(int)
        if _is_score(output):
            raise ValueError(f"the function seemed to return labels, and now a fraction. {SETTLE}")
        return output

    def predictions(self, x: Tensor) -> np.ndarray:
        """Return `classes`, with an estimator's places turned into its labels."""
        classes, names = self.classes(x), self.names
        if names is None or (self.threshold is None and self.outputs(x[:1]).ndim == 1):
            return classes
        return names[classes]

    def true_labels(self, x: Tensor, y: Any) -> np.ndarray:
        """Check that y is comparable with `predictions`, and return it."""
        output, y = self.outputs(x[:1]), np.asarray(y.cpu() if isinstance(y, Tensor) else y)
        numbered = output.ndim == 2 or self.threshold is not None
        if self.names is not None:  # a label that is not among them is one that it gets wrong
            numbered, output = False, self.names
        if _are_numbers(y) != (numbered or _are_numbers(output)):
            raise ValueError("y and the function's labels must both be numbers, or both be names")
        if numbered:
            return checked_labels(y, x, max(2, output[0].size)).numpy()
        if y.shape not in ((len(x),), (len(x), 1)):
            raise ValueError(f"y has shape {y.shape}; pass one label per row: ({len(x)},)")
        return y.ravel()

    def labels(self, x: Tensor) -> Tensor:
        """Return `classes` as numbers, whatever their type."""
        names, index = np.unique(self.classes(x), return_inverse=True)
        numbers = [self.numbers.setdefault(name, len(self.numbers)) for name in names.tolist()]
        return torch.from_numpy(np.array(numbers)[index])


def prepare_function(
    function: Any,
    x: Any,
    box: Box,
    threshold: float | None,
    columns: Any = None,
    table: Table | None = None,
) -> tuple[Oracle, Tensor]:
    """Check x, and find out what the function returns. As `prepare` does for a module."""
    if not callable(function):
        raise TypeError(
            "the model must be a torch.nn.Module or a function, such as an estimator's .predict, "
            f"not {type(function).__name__}"
        )
    x = gathered(x)[0]
    x = as_tensor(np.asarray(x) if isinstance(x, list) else x).cpu()
    x = checked_inputs(x if x.dtype == torch.float32 else x.double(), box)
    oracle = Oracle(function, x.shape[1:], threshold, table=table)
    if hasattr(getattr(function, "__self__", None), "feature_names_in_") or (
        table and any(kind.kind not in "iuf" for kind in table.rows.dtypes)
    ):
        oracle = replace(oracle, columns=columns)
    try:
        first = oracle.outputs(x[:64])
    except Exception:
        if oracle.columns == columns:
            raise
        oracle = replace(oracle, columns=columns)  # it may wrap a pipeline that picks by name
        first = oracle.outputs(x[:64])
    if oracle.names is not None and first.ndim == 2 and not _scores_classes(oracle, x[:64], first):
        raise ValueError("the estimator's scores are not one for each class; pass its predict")
    if first.ndim == 2 and threshold:
        raise ValueError(f"threshold is for one output, and the function has {first.shape[1]}")
    if first.ndim == 1 and first.dtype.kind == "f" and threshold is None:
        tried = clipped(far_and_near(x, 8), checked_box(box, x))
        outputs = np.concatenate([first, oracle.outputs(tried)])
        if _is_score(outputs):
            oracle = replace(oracle, threshold=threshold_from(torch.from_numpy(outputs)))
    if not np.array_equal(oracle.classes(x[:16]), oracle.classes(x[:16].flip(0))[::-1]):
        raise ValueError(
            "the function labels the same samples differently; turn off its randomness"
        )
    return oracle, x


def _scores_classes(oracle: Oracle, x: Tensor, scores: np.ndarray) -> bool:
    """Say whether an estimator's scores are one for each class, and not for each pair of them."""
    method: Any = oracle.function
    estimator, names = method.__self__, oracle.names
    if names is None or scores.shape[1] != len(names):
        return False
    if method.__name__ != "decision_function":
        return True
    # Three classes make three pairs. A search over settings may hide the one that asks for pairs.
    settings = estimator.get_params() if hasattr(estimator, "get_params") else {}
    if any(k.endswith("decision_function_shape") and v == "ovo" for k, v in settings.items()):
        return False
    said = estimator.predict(oracle.as_batch(x.clone().numpy()))
    return bool(np.mean(names[scores.argmax(1)] == said) >= _LEAST_AGREEMENT)


def _are_numbers(labels: np.ndarray) -> bool:
    return np.array(labels.ravel().tolist()).dtype.kind in "biuf"  # also behind the type `object`


def _is_score(outputs: np.ndarray) -> bool:
    return outputs.dtype.kind == "f" and bool((outputs != outputs.round()).any())
