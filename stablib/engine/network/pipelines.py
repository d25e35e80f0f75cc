"""What a scikit-learn pipeline does with each of the caller's columns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# Each of these maps every column to itself, by a rising function.
SCALERS = {"StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler", "SimpleImputer"}
_ENCODERS = {"OneHotEncoder", "OrdinalEncoder", "TargetEncoder", "CategoricalNB"}
_SEARCHES = {"GridSearchCV", "RandomizedSearchCV"}
_METHODS = ("predict", "predict_proba", "predict_log_proba", "decision_function")

_Origins = list[set[int]]  # for each value that a step is given, the columns that it comes from


class Parts(NamedTuple):
    """An estimator, as the steps that prepare a row and the one that labels it."""

    front: Any  # a pipeline, or None
    last: Any


def kind_of(estimator: Any) -> str:
    """Classes are known by name, and never their subclasses, which may compute something else."""
    kind = type(estimator)
    is_known = kind.__module__.partition(".")[0] in ("sklearn", "xgboost", "lightgbm")
    return kind.__name__ if is_known else ""


def parts_of(method: Any) -> Parts:
    """Take apart the estimator whose `predict`, or its like, this is."""
    whole: Any = method.__self__ if getattr(method, "__name__", "") in _METHODS else None
    whole = whole.best_estimator_ if kind_of(whole) in _SEARCHES else whole
    if kind_of(whole) != "Pipeline":
        return Parts(None, whole)
    return Parts(whole[:-1] if len(whole) > 1 else None, whole[-1])


def categories(method: Any, names: Sequence[Any]) -> set[int]:
    """Return the columns that some step of the estimator reads as categories."""
    found: set[int] = set()
    for step, origins in _visits(getattr(method, "__self__", None), names):
        marks = _category_marks(step, len(origins))
        found = found.union(*(each for each, mark in zip(origins, marks, strict=True) if mark))
    return found


def only_meets(front: Any, kinds: set[str], is_free: np.ndarray, names: Sequence[Any]) -> bool:
    """Say whether the columns that may move pass through no other kinds of step than these."""
    return all(
        # An imputer changes only the value that stands for a missing one.
        (kind_of(step) in kinds and str(getattr(step, "missing_values", "nan")) == "nan")
        or not any(is_free[k] for each in origins for k in each)
        for step, origins in _visits(front, names)
    )


def dense(matrix: Any) -> np.ndarray:
    return np.asarray(matrix.toarray() if hasattr(matrix, "toarray") else matrix)


def _visits(estimator: Any, names: Sequence[Any]) -> list[tuple[Any, _Origins]]:
    """List the steps that do something, each with the origins of its input."""
    visits, places = [], {name: k for k, name in enumerate(names)}

    def through(step: Any, origins: _Origins) -> _Origins:
        kind = kind_of(step)
        if (
            step is None
            or isinstance(step, str)
            or (kind == "FunctionTransformer" and not step.func)
        ):
            return origins
        if kind == "Pipeline":
            for _, each in step.steps:
                origins = through(each, origins)
            return origins
        origins = _widened(origins, getattr(step, "n_features_in_", len(origins)))
        # A column that still has its name is known by it, whatever came before.
        for k, name in enumerate(getattr(step, "feature_names_in_", ())):
            origins[k] = {places[name]} if places.get(name) in origins[k] else origins[k]
        if kind == "ColumnTransformer":
            outputs: _Origins = []
            for name, each, _ in step.transformers_:
                if width := step.output_indices_[name].stop - step.output_indices_[name].start:
                    own = [origins[k] for k in step._transformer_to_input_indices[name]]
                    outputs += _widened(through(each, own), width)
            return outputs
        visits.append((step, origins))
        for member in _members(step):
            through(member, origins)
        is_one_to_one = kind in SCALERS and not getattr(step, "add_indicator", False)
        return origins if is_one_to_one else [set().union(*origins)]

    through(estimator, [{k} for k in range(len(names))])
    return visits


def _widened(origins: _Origins, width: int) -> _Origins:
    """Where the number of values has changed, each may come from any column."""
    return list(origins) if len(origins) == width else [set().union(*origins)] * width


def _members(step: Any) -> list[Any]:
    """Return the fitted estimators to which this one hands its whole input."""
    match kind_of(step):
        case "FeatureUnion":
            return [each for _, each in step.transformer_list]
        case "VotingClassifier" | "StackingClassifier" | "OneVsRestClassifier":
            return step.estimators_
        case "CalibratedClassifierCV":
            return [each.estimator for each in step.calibrated_classifiers_]
        case "TunedThresholdClassifierCV" | "FixedThresholdClassifier" | "FrozenEstimator":
            return [getattr(step, "estimator_", step.estimator)]
    return [step.best_estimator_] if hasattr(step, "best_estimator_") else []


def _category_marks(step: Any, width: int) -> Sequence[Any]:
    match kind_of(step):
        case "HistGradientBoostingClassifier" if step.is_categorical_ is not None:
            return step.is_categorical_
        case "XGBClassifier" | "XGBRFClassifier" if step.get_booster().feature_types:
            return [kind == "c" for kind in step.get_booster().feature_types]
        case "LGBMClassifier":
            facts = step.booster_.dump_model(num_iteration=1)["feature_infos"]
            return [facts.get(name, {}).get("values") for name in step.booster_.feature_name()]
    return [type(step).__name__ in _ENCODERS] * width
