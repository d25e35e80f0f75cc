"""An estimator's trees, read as leaves: a box in the caller's columns, and a score for each class.

Libraries differ in < against ≤ and in their precision, and a scaler rounds. So no threshold is
converted. Each is found by bisection over the floats, through the caller's own pipeline.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from stablib.engine.network.oracle import Oracle
from stablib.engine.network.pipelines import SCALERS, dense, kind_of, only_meets, parts_of
from stablib.engine.network.setup import Setup
from stablib.engine.network.tracing import UnsupportedModel
from stablib.engine.trees.reading import KINDS, Trees, read_trees

_FAR = 1e30  # no threshold lies beyond, but those that only part missing values from the rest
_PROBES, _LEAST_PROBES = 4, 64  # of the check against the estimator: for each row, and in all


@dataclass(frozen=True)
class Leaves:
    """Leaves that one row can reach. Each limit keeps one column of one leaf within [low, high]."""

    tree: np.ndarray  # of each leaf, in rising order
    scores: np.ndarray  # by leaf and class
    leaf: np.ndarray  # of each limit
    column: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def among(self, is_kept: np.ndarray) -> "Leaves":
        number, i = np.cumsum(is_kept) - 1, is_kept[self.leaf]
        limits = number[self.leaf[i]], self.column[i], self.low[i], self.high[i]
        return Leaves(self.tree[is_kept], self.scores[is_kept], *limits)


@dataclass(frozen=True)
class Ensemble:
    """The trees in front of a setup's rows.

    Attributes:
        inputs: the rows as the trees are given them.
        column: for each split, the column that can move it; -1 if there is none.
        left, right: the last value of that column that goes left, and the first that goes right.
    """

    trees: Trees
    inputs: np.ndarray
    is_missing: np.ndarray
    column: np.ndarray
    left: np.ndarray
    right: np.ndarray

    def leaves(self, row: int, floor: np.ndarray, ceiling: np.ndarray) -> Leaves:
        """Return the leaves that the row can reach within these limits."""
        trees = self.trees
        leaf, split, is_left = trees.paths
        is_fixed = ((self.column < 0) | self.is_missing[row, self.column])[split]
        is_barred = is_fixed & (trees.go_left(self.inputs[row])[split] != is_left)
        is_open = np.bincount(leaf[is_barred], minlength=len(trees.tree)) == 0
        leaf, split, is_left = leaf[~is_fixed], split[~is_fixed], is_left[~is_fixed]
        keys, limit = np.unique(leaf * len(floor) + self.column[split], return_inverse=True)
        leaf, column = np.divmod(keys, len(floor))
        low, high = floor[column], ceiling[column]
        np.maximum.at(low, limit[~is_left], self.right[split[~is_left]])
        np.minimum.at(high, limit[is_left], self.left[split[is_left]])
        is_open[leaf[(low > high) | (low == math.inf) | (high == -math.inf)]] = False
        return Leaves(trees.tree, trees.scores, leaf, column, low, high).among(is_open)


def has_trees(setup: Setup) -> bool:
    return isinstance(setup.model, Oracle) and kind_of(parts_of(setup.model.function).last) in KINDS


def ensemble_of(setup: Setup) -> Ensemble:
    """Read the trees, and check them against the estimator.

    Raises:
        UnsupportedModel: if they, or the steps before them, cannot be read.
    """
    oracle, table, x = setup.model, setup.table, setup.x.numpy()
    assert isinstance(oracle, Oracle)
    front, last = parts_of(oracle.function)
    names = tuple(table.rows) if table else setup.columns or range(x.shape[1])
    is_free = np.ones(x.shape[1], bool) if setup.units is None else setup.units.numpy() > 0
    if x.ndim != 2 or not only_meets(front, SCALERS, is_free, names):
        raise UnsupportedModel("between a column that moves and the trees, only scalers are read")
    if oracle.threshold not in (None, 0) or np.abs(x).max() >= _FAR:
        raise UnsupportedModel("trees are read without a threshold, and for values under 1e30")

    def prepared(points: np.ndarray, in_full: bool = False) -> Any:
        batch = oracle.as_batch(points.astype(x.dtype), in_full)
        return front.transform(batch) if front else batch

    def snapped(points: np.ndarray) -> np.ndarray:
        points = points.astype(x.dtype).astype(float)
        return table.snapped(torch.from_numpy(points)).numpy() if table else points

    def inputs(points: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return trees.as_read(_numbers(prepared(points, in_full=True)))

    trees = read_trees(last, is_sparse=hasattr(prepared(x[:1]), "toarray"))
    source = np.where(is_free, np.arange(len(is_free)), -1)
    column = (_sources(inputs, x[0], is_free) if front else source)[trees.feature]
    if (column[list(trees.categories)] >= 0).any():
        raise UnsupportedModel("the trees take as a category a column that moves; give it unit 0")
    left, right = _cuts(trees, column, x[0], snapped, inputs)
    is_missing = np.zeros(x.shape, bool)
    if table:
        is_missing[:, : table.width] = table.is_missing.numpy()
    ensemble = Ensemble(
        trees, trees.as_read(_numbers(prepared(x))), is_missing, column, left, right
    )
    probes = _probes(ensemble, x, is_free)
    trees.check(last, batch := prepared(probes), _numbers(batch))
    return ensemble


def _numbers(batch: Any) -> np.ndarray:
    """Return what the trees are given as floats. pandas' categories arrive as their codes."""
    if isinstance(batch, pd.DataFrame):
        coded = batch.select_dtypes("category").apply(lambda c: c.cat.codes.where(c.notna()))
        batch = batch.copy()
        batch[coded.columns] = coded
        if any(kind.kind not in "biuf" for kind in batch.dtypes):
            raise UnsupportedModel("the trees are given text; encode it in the pipeline")
        return batch.to_numpy(float, na_value=math.nan)
    return dense(batch).astype(float)


def _sources(inputs: Any, row: np.ndarray, is_free: np.ndarray) -> np.ndarray:
    """Return the column that moves each of the trees' inputs, or -1."""
    free = np.flatnonzero(is_free)
    probes = np.tile(np.where(is_free, -_FAR, row), (len(free) + 1, 1))
    probes[np.arange(len(free)), free] = _FAR
    values = inputs(probes)
    rises = values[:-1] > values[-1]
    return np.where(rises.any(0), free[rises.argmax(0)], -1)


def _cuts(
    trees: Trees, column: np.ndarray, row: np.ndarray, snapped: Any, inputs: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Return the two neighbouring values of its column between which each split turns."""
    left, right = np.full((2, len(column)), math.nan)
    if not (moves := column >= 0).any():
        return left, right
    tests = np.stack([column, trees.feature, trees.threshold], 1)[moves]
    tests, test = np.unique(tests, axis=0, return_inverse=True)
    k, feature = tests[:, :2].T.astype(int)
    probe = np.arange(len(k)) - np.searchsorted(k, k)  # a probe tries one test of each column
    points = np.tile(row.astype(float), (probe.max() + 1, 1))

    def tried(ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points[probe, k] = np.sign(ranks) * np.abs(ranks).view(float)  # floats sort as their bits
        rounded = snapped(points)
        return rounded[probe, k], inputs(rounded)[probe, feature] <= tests[:, 2]

    high = np.full(len(k), _FAR).view(np.int64)
    low = -high
    while (high > low + 1).any():
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        goes_left = tried(middle)[1]
        low, high = np.where(goes_left, middle, low), np.where(goes_left, high, middle)
    (below, ever_left), (above, always_left) = tried(low), tried(high)
    ends = np.where(always_left, math.inf, np.where(ever_left, [below, above], -math.inf))
    left[moves], right[moves] = ends[:, test.ravel()]
    return left, right


def _probes(ensemble: Ensemble, x: np.ndarray, is_free: np.ndarray) -> np.ndarray:
    """Return the rows, and copies with many values just either side of a threshold."""
    generator = np.random.default_rng(0)
    probes = np.resize(x, (max(_LEAST_PROBES, _PROBES * len(x)), x.shape[1])).astype(float)
    for k in np.flatnonzero(is_free):
        values = np.r_[ensemble.left[ensemble.column == k], ensemble.right[ensemble.column == k]]
        if len(values := values[np.isfinite(values)]):
            drawn = generator.choice(values, len(probes))
            probes[:, k] = np.where(generator.random(len(probes)) < 0.5, drawn, probes[:, k])
    return np.vstack([x, probes])
