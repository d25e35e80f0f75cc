"""scikit-learn's linear classifiers and `MLPClassifier`, copied into networks that can be read."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

# Classes are known by name, and never their subclasses, which may compute something else.
_LINEAR = {"LinearSVC", "Perceptron", "PassiveAggressiveClassifier", "SGDClassifier"}
_LINEAR |= {"RidgeClassifier", "RidgeClassifierCV"}
# The probabilities of these rise with their scores. An SGDClassifier's may be clipped.
_WITH_PROBABILITIES = {"LogisticRegression", "LogisticRegressionCV", "LinearDiscriminantAnalysis"}
_WITH_PROBABILITIES |= {"MLPClassifier"}
_AFFINE = {"StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler", "PCA", "SimpleImputer"}
_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "logistic": nn.Sigmoid, "identity": nn.Identity}
_MOST_FEATURES = 4096  # of a pipeline, whose first steps are read as a square matrix
_STRIDE = 2.0**40  # for reading that matrix: so long that a step's offset cannot blur its slopes


def network_of(method: Any, features: int, as_batch: Callable[[np.ndarray], Any]) -> Any:
    """Return a float64 module with a score for each of `classes_`, or None if there is none.

    `method` is a fitted estimator's `predict`, or its like. `as_batch` makes what that takes.
    """
    whole: Any = getattr(method, "__self__", None)
    name = getattr(method, "__name__", "")
    *earlier, last = [step for _, step in whole.steps] if _kind(whole) == "Pipeline" else [whole]
    known = _WITH_PROBABILITIES | (set() if "proba" in name else _LINEAR)
    if name not in ("predict", "predict_proba", "predict_log_proba", "decision_function"):
        return None
    if _kind(last) not in known or not all(map(_is_affine, earlier)):
        return None
    if _kind(last) == "MLPClassifier":
        if last.out_activation_ == "logistic" and last.n_outputs_ > 1:  # several labels at once
            return None
        layers = [(w.T, b) for w, b in zip(last.coefs_, last.intercepts_, strict=True)]
    else:
        layers = [(np.atleast_2d(_dense(last.coef_)), last.intercept_)]
    layers = [(w.astype(float), b + np.zeros(len(w))) for w, b in layers]
    if earlier:
        if features > _MOST_FEATURES:
            return None
        probes = _STRIDE * np.eye(features + 1, features)
        *moved, offset = _dense(whole[:-1].transform(as_batch(probes)))
        weight, bias = layers[0]
        layers[0] = weight @ (np.array(moved) - offset).T / _STRIDE, weight @ offset + bias
    if len(layers[-1][1]) == 1:  # one score, for the second class
        layers[-1] = np.pad(layers[-1][0], ((1, 0), (0, 0))), np.pad(layers[-1][1], (1, 0))
    activation = _ACTIVATIONS[getattr(last, "activation", "identity")]
    return nn.Sequential(*[m for layer in layers for m in (_linear(*layer), activation())][:-1])


def _kind(estimator: Any) -> str:
    kind = type(estimator)
    return kind.__name__ if kind.__module__.startswith("sklearn.") else ""


def _is_affine(step: Any) -> bool:
    if step is None or isinstance(step, str):  # "passthrough" or "drop"
        return True
    match _kind(step):
        case "Pipeline":
            return all(_is_affine(each) for _, each in step.steps)
        case "ColumnTransformer":
            return all(_is_affine(each) for _, each, _ in step.transformers_)
        case "FunctionTransformer":
            return step.func is None
        case "SimpleImputer":  # it changes only the value that stands for a missing one
            return str(step.missing_values) == "nan"
    return _kind(step) in _AFFINE and not getattr(step, "clip", False)


def _dense(matrix: Any) -> np.ndarray:
    return np.asarray(matrix.toarray() if hasattr(matrix, "toarray") else matrix)


def _linear(weight: np.ndarray, bias: np.ndarray) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), dtype=torch.float64, device="cpu")
    layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    return layer
