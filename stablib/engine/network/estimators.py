"""scikit-learn's linear classifiers and `MLPClassifier`, copied into networks that can be read."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from stablib.engine.network.oracle import Oracle
from stablib.engine.network.pipelines import SCALERS, dense, kind_of, only_meets, parts_of

_LINEAR = {"LinearSVC", "Perceptron", "PassiveAggressiveClassifier", "SGDClassifier"}
_LINEAR |= {"RidgeClassifier", "RidgeClassifierCV"}
# The probabilities of these rise with their scores. An SGDClassifier's may be clipped.
_WITH_PROBABILITIES = {"LogisticRegression", "LogisticRegressionCV", "LinearDiscriminantAnalysis"}
_WITH_PROBABILITIES |= {"MLPClassifier"}
_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "logistic": nn.Sigmoid, "identity": nn.Identity}
_MOST_FEATURES = 4096  # of a pipeline, whose first steps are read as a square matrix
_STRIDE = 2.0**40  # for reading that matrix: so long that a step's offset cannot blur its slopes


def network_of(
    oracle: Oracle, x: np.ndarray, names: Sequence[Any]
) -> tuple[nn.Module, np.ndarray] | None:
    """Return a float64 module with a score for each of `classes_`, and x as that takes it.

    What the columns that stay still add to the first layer follows each row, as further values.
    """
    (front, last), table = parts_of(oracle.function), oracle.table
    is_free = np.ones(len(names), bool) if table is None else ~table.is_held.numpy()
    is_proba = "proba" in getattr(oracle.function, "__name__", "")
    if kind_of(last) not in _WITH_PROBABILITIES | (set() if is_proba else _LINEAR):
        return None
    settings = front.get_params() if front else {}
    if any(value is True for name, value in settings.items() if name.endswith("__clip")):
        return None
    if not only_meets(front, SCALERS | {"PCA"}, is_free, names):
        return None
    if kind_of(last) == "MLPClassifier":
        if last.out_activation_ == "logistic" and last.n_outputs_ > 1:  # several labels at once
            return None
        layers = [(w.T, b) for w, b in zip(last.coefs_, last.intercepts_, strict=True)]
    else:
        layers = [(np.atleast_2d(dense(last.coef_)), last.intercept_)]
    layers = [(w.astype(float), b + np.zeros(len(w))) for w, b in layers]
    if front or table:
        if x.shape[1] > _MOST_FEATURES:
            return None

        def prepared(rows: np.ndarray, in_full: bool = False) -> np.ndarray:
            batch = oracle.as_batch(rows, in_full)
            return dense(front.transform(batch) if front else batch).astype(float)

        probes = _STRIDE * np.eye(x.shape[1] + 1, x.shape[1])
        probes[:, len(names) :] = 0  # the rest of each probe is the first row's
        *moved, offset = prepared(probes, in_full=True)
        weight, bias = layers[0]
        slopes = weight @ (np.array(moved) - offset).T / _STRIDE
        layers[0] = slopes, weight @ offset + bias
        if table:
            layers[0] = np.hstack([slopes, np.eye(len(slopes))]), bias
            x = np.hstack([x, prepared(x) @ weight.T - x @ slopes.T])
    if len(layers[-1][1]) == 1:  # one score, for the second class
        layers[-1] = np.pad(layers[-1][0], ((1, 0), (0, 0))), np.pad(layers[-1][1], (1, 0))
    activation = _ACTIVATIONS[getattr(last, "activation", "identity")]
    modules = [m for layer in layers for m in (_linear(*layer), activation())]
    return nn.Sequential(*modules[:-1]), x


def _linear(weight: np.ndarray, bias: np.ndarray) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), dtype=torch.float64, device="cpu")
    layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    return layer
