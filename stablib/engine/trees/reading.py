"""The trees of scikit-learn, XGBoost and LightGBM, in one form, by way of treelite."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from stablib.engine.network.pipelines import kind_of
from stablib.engine.network.tracing import UnsupportedModel

_SINGLE = {"DecisionTreeClassifier", "ExtraTreeClassifier"}
_VOTING = _SINGLE | {"RandomForestClassifier", "ExtraTreesClassifier"}
_XGBOOST = {"XGBClassifier", "XGBRFClassifier"}
_IN_FLOAT64 = {"HistGradientBoostingClassifier", "LGBMClassifier"}
KINDS = _VOTING | _XGBOOST | _IN_FLOAT64 | {"GradientBoostingClassifier"}
_LIGHTGBM_ZERO = float(np.float32(1e-35))  # it reads anything so small as 0
_LESS, _CATEGORICAL = 2, 2  # in treelite's lists of comparisons and of kinds of node
_AGREEMENT = 1e-4  # with the estimator's scores, as a share of the largest


@dataclass(frozen=True)
class Trees:
    """Splits and leaves. The class with the highest `base` plus sum of `scores` wins.

    Attributes:
        feature, threshold, missing_left: of each split. Values up to its threshold go left.
        categories: by split, the codes that it lists and whether those go left.
        tree, scores: of each leaf.
        paths: a leaf, a split above it, and whether it lies to the left, for each such pair.
    """

    kind: str
    feature: np.ndarray
    threshold: np.ndarray
    missing_left: np.ndarray
    categories: dict[int, tuple[np.ndarray, bool]]
    tree: np.ndarray
    scores: np.ndarray
    paths: tuple[np.ndarray, np.ndarray, np.ndarray]
    base: np.ndarray

    @property
    def votes(self) -> bool:
        """Whether the leaves hold shares of a vote, where a tie goes to the first class."""
        return self.kind in _VOTING

    @property
    def rounding(self) -> float:
        """The most by which the estimator's own sums can shift a gap between two scores."""
        starts = np.flatnonzero(np.diff(self.tree, prepend=-1))
        sizes = np.maximum.reduceat(np.abs(self.scores), starts)
        most = ((sizes > 0).sum(0) + 2) * (sizes.sum(0) + np.abs(self.base) + 1)
        return float(most.max() * np.finfo("f4" if self.kind in _XGBOOST else "f8").eps)

    def as_read(self, inputs: np.ndarray) -> np.ndarray:
        if self.kind == "LGBMClassifier":
            return np.where(np.abs(inputs) <= _LIGHTGBM_ZERO, 0, inputs)
        return inputs if self.kind in _IN_FLOAT64 else inputs.astype(np.float32).astype(float)

    def go_left(self, inputs: np.ndarray) -> np.ndarray:
        """Say which way each split sends one row."""
        values = inputs[self.feature]
        is_left = values <= self.threshold
        for split, (codes, go_left) in self.categories.items():
            is_left[split] = (values[split] in codes) == go_left
        return np.where(np.isnan(values), self.missing_left, is_left)

    def check(self, estimator: Any, batch: Any, inputs: np.ndarray) -> None:
        """Refuse unless these trees give the estimator's own scores."""
        leaf, split, is_left = self.paths
        own = []
        for row in self.as_read(inputs):
            strays = leaf[self.go_left(row)[split] != is_left]
            own.append(self.scores[np.bincount(strays, minlength=len(self.tree)) == 0].sum(0))
        if self.votes:
            said = estimator.predict_proba(batch) * (self.tree[-1] + 1)
        elif self.kind in _XGBOOST:
            said = estimator.predict(batch, output_margin=True)
        elif self.kind == "LGBMClassifier":
            said = estimator.predict(batch, raw_score=True)
        else:
            said = estimator.decision_function(batch)
        said = np.c_[0 * said, said] if said.ndim == 1 else said
        if not np.abs(said - self.base - own).max() <= _AGREEMENT * np.abs(said).max():
            raise UnsupportedModel("the trees that were read do not give the estimator's scores")


def read_trees(estimator: Any, is_sparse: bool) -> Trees:
    kind, model = kind_of(estimator), _imported(estimator, is_sparse)
    header, classes = model.get_header_accessor().get_field, len(estimator.classes_)
    is_one_score = header("num_class")[0] == 1 and classes == 2
    splits, trees, scores, paths, categories = [], [], [], [], {}
    first_split = first_leaf = 0
    for number, of_class in enumerate(header("class_id")):
        field = model.get_tree_accessor(number).get_field
        left, right = field("cleft"), field("cright")
        inner, leaves = np.flatnonzero(left >= 0), np.flatnonzero(left < 0)
        threshold = field("threshold")[inner].astype(float)
        is_strict = field("cmp")[inner] == _LESS
        threshold[is_strict] = np.nextafter(threshold[is_strict], -math.inf)
        missing_left = field("default_left")
        if kind in _VOTING:  # treelite does not carry these over
            own = estimator if kind in _SINGLE else estimator.estimators_[number]
            missing_left = own.tree_.missing_go_to_left
        splits.append([field("split_index")[inner], threshold, missing_left[inner]])
        for k in np.flatnonzero(field("node_type")[inner] == _CATEGORICAL):
            begin, end, goes_right = (
                field(f"category_list_{name}")[inner[k]] for name in ("begin", "end", "right_child")
            )
            categories[first_split + int(k)] = (
                field("category_list")[begin:end].copy(),
                not goes_right,
            )
        own = np.zeros((len(leaves), classes))
        if of_class < 0:
            at = field("leaf_vector_begin")[leaves, None].astype(int) + np.arange(classes)
            own[:] = field("leaf_vector")[at]
        else:
            own[:, of_class + is_one_score] = field("leaf_value")[leaves]
        leaf, split, is_left = _paths(left, right)
        paths.append([first_leaf + leaf, first_split + split, is_left])
        trees.append(np.full(len(leaves), number))
        scores.append(own)
        first_split, first_leaf = first_split + len(inner), first_leaf + len(leaves)
    feature, threshold, missing_left = map(np.concatenate, zip(*splits, strict=True))
    leaf, split, is_left = map(np.concatenate, zip(*paths, strict=True))
    base = np.r_[[0] * int(is_one_score), header("base_scores")]
    return Trees(
        kind, feature, threshold, missing_left > 0, categories, np.concatenate(trees),
        np.concatenate(scores), (leaf, split, is_left), base,
    )  # fmt: skip


def _imported(estimator: Any, is_sparse: bool) -> Any:
    import treelite  # it takes a while, and most models have no trees
    from sklearn.ensemble import RandomForestClassifier

    kind, settings = kind_of(estimator), estimator.get_params()
    # Then a single value goes its own way, and no threshold says so.
    is_zero_missing = settings.get("zero_as_missing") or (is_sparse and kind in _XGBOOST)
    if is_zero_missing or not math.isnan(settings.get("missing", math.nan)):
        raise UnsupportedModel("the trees take a number for a missing value, as in sparse input")
    if getattr(estimator, "n_outputs_", 1) > 1 or len(estimator.classes_) < 2:
        raise UnsupportedModel("the trees must choose one label, among two or more")
    try:
        if kind in _XGBOOST:
            booster = estimator.get_booster()
            rounds = getattr(booster, "best_iteration", None)  # where its `predict` stops
            return treelite.frontend.from_xgboost(
                booster if rounds is None else booster[: rounds + 1]
            )
        if kind == "LGBMClassifier":
            return treelite.frontend.from_lightgbm(estimator.booster_)
        if kind in _SINGLE:  # treelite reads it as a forest of one
            tree, estimator = estimator, RandomForestClassifier(1)
            fitted = {name: value for name, value in vars(tree).items() if name.endswith("_")}
            vars(estimator).update(fitted, estimators_=[tree])
        return treelite.sklearn.import_model(estimator)
    except (treelite.TreeliteError, NotImplementedError, ValueError) as error:
        raise UnsupportedModel(
            "treelite cannot read these trees. If they take categories, encode those in a pipeline"
        ) from error


def _paths(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Climb from all leaves of a tree at once. Splits and leaves are numbered apart."""
    inner, parent = np.flatnonzero(left >= 0), np.full(len(left), -1)
    parent[left[inner]] = parent[right[inner]] = inner
    node = np.flatnonzero(left < 0)
    leaf, steps = np.arange(len(node)), []
    while len(node):
        leaf, node = leaf[parent[node] >= 0], node[parent[node] >= 0]
        steps.append([leaf, np.searchsorted(inner, parent[node]), left[parent[node]] == node])
        node = parent[node]
    leaf, split, is_left = map(np.concatenate, zip(*steps, strict=True))
    return leaf, split, is_left
