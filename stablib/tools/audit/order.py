"""Whether the labels are numbered as the model's scores are."""

import math

import numpy as np
from scipy.optimize import linear_sum_assignment

from stablib.tools.readers.options import first_few

_FAR_MORE = 0.3  # gain in accuracy, on the samples whose class would get another number


def _better_order(y: np.ndarray, predicted: np.ndarray, names: list[str]) -> list[str] | None:
    """Return the classes in an order that makes the model far more accurate, if there is one."""
    as_text = np.argsort(np.argsort(names))  # ImageFolder's numbers: 0, 1, 10, 11, 2, ...
    present = np.unique([y, predicted])
    rows, columns = np.searchsorted(present, [y, predicted])
    counts = np.eye(len(present)) / 2  # so that in a tie a class keeps its number
    np.add.at(counts, (rows, columns), 1)
    fitted = np.arange(len(names))
    fitted[present] = present[linear_sum_assignment(counts, maximize=True)[1]]
    for numbers in (as_text, fitted):
        moved = numbers[y] != y
        gain = (numbers[y] == predicted).sum() - (y == predicted).sum()
        if numbers is fitted:  # it can match one sample of each class, whatever the model does
            gain -= len(np.unique(y[moved]))
        if gain > max(_FAR_MORE * moved.sum(), 2 * math.sqrt(moved.sum())):
            return [names[k] for k in np.argsort(numbers)]
    return None


def ask_for_classes(y: np.ndarray, predictions: list[np.ndarray], names: list[str]) -> None:
    """Refuse to go on if every model would gain from another order."""
    orders = [_better_order(y, predicted, names) for predicted in predictions]
    if all(orders) and orders[0]:
        raise ValueError(
            f"the model is right on {(y == predictions[0]).mean():.1%} of the samples with the "
            f"classes in the order {first_few(names, 20)}, and on far more in the order "
            f"{first_few(orders[0], 20)}. List them with --classes, in the order of the model's "
            "scores."
        )
