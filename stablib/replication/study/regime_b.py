"""What runs must meet before they can test a claim of paper B."""

import pandas as pd

from stablib.replication.study.verdicts import Requirement
from stablib.training.data import DATASETS

LEAST_TAU = 4  # the paper's main runs have 4.2 to 20.6
_FULL_TAU = 20  # its 20.6 is on all 50,000 images
PAPER_DECAY, PAPER_DECAY_LIMIT = 5e-4, 1e-2
COLLAPSE = 0.8  # a clean training error above this is next to chance

ACTS = Requirement(f"τ ≥ {LEAST_TAU}", lambda rows: rows["tau"] >= LEAST_TAU)
ACTS_IF_ANY = Requirement(
    f"τ ≥ {LEAST_TAU} (or no decay)",
    lambda rows: (rows["tau"] >= LEAST_TAU) | (rows["weight_decay"] == 0),
)
# Where a given decay breaks training depends on how long it acts.
AS_LONG = Requirement(
    "as many steps as the paper takes on 50,000 images",
    lambda rows: rows["tau"] >= _FULL_TAU / PAPER_DECAY * rows["weight_decay"],
)
FITS = Requirement("a positive margin γ on the training set", lambda rows: rows["gamma"] > 0)
# A network that has learned nothing has no gap, and that is not what the paper means by narrow.
LEARNS = Requirement(
    f"a clean training error of at most {COLLAPSE:.0%}",
    lambda rows: rows["clean_train_error"] <= COLLAPSE,
)
FAILS = Requirement(
    f"a failure of adversarial training (over {COLLAPSE:.0%} clean training error)",
    lambda rows: (rows["training"] == "standard") | ~LEARNS.is_met(rows),
)
_MOST_TRAINING_ERROR = 0.1  # twice what γ > 0 allows
_LEAST_ACCURACY = 0.25  # the paper's worst standard network has 26% (Table 3)
_CLASSES = {facts.title: facts.classes for facts in DATASETS.values()}


def _has_trained(rows: pd.DataFrame) -> pd.Series:
    is_adversarial = rows["training"] == "adversarial"
    error = rows["robust_train_error"].where(is_adversarial, rows["clean_train_error"])
    return error < _MOST_TRAINING_ERROR


def _any_generalises(rows: pd.DataFrame) -> pd.Series:
    return pd.Series((1 - rows["clean_test_error"] >= _LEAST_ACCURACY).any(), rows.index)


def constant_error(rows: pd.DataFrame) -> pd.Series:
    """Return the error of always naming the commonest class of the test set."""
    if_balanced = 1 - 1 / rows["dataset"].map(_CLASSES)  # as the known data sets are, or nearly
    return if_balanced.fillna(rows.get("constant_error", 0))


def _any_beats_a_constant(rows: pd.DataFrame) -> pd.Series:
    return pd.Series((rows["robust_test_error"] < constant_error(rows)).any(), rows.index)


# Each quantity has only what it needs. W needs γ > 0, while a norm product or a gap needs only
# that training worked. If every network is wrong on most attacked test images, gaps cannot differ.
_TRAINED = Requirement(
    f"a training error under {_MOST_TRAINING_ERROR:.0%}, under attack if trained so", _has_trained
)
GENERALISES = Requirement(
    f"a network among them with {_LEAST_ACCURACY:.0%} clean test accuracy", _any_generalises
)
BEATS_A_CONSTANT = Requirement(
    "a network among them that beats a constant classifier under attack", _any_beats_a_constant
)
FOR_A_PRODUCT = (ACTS, _TRAINED, GENERALISES)
FOR_A_MARGIN = (ACTS, FITS, GENERALISES)
FOR_A_GAP = (*FOR_A_PRODUCT, BEATS_A_CONSTANT)
