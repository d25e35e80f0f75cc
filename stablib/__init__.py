"""Class stability and adversarial Rademacher complexity, measured and certified."""

import os
from importlib import import_module
from typing import Any

from stablib.bounds.arc import arc_bound
from stablib.bounds.norms import model_norms
from stablib.engine.attacks.distance import BoundaryDistance, boundary_distance
from stablib.engine.attacks.within_radius import DoubtfulResult, pgd, robust_error
from stablib.engine.certificates.error import certified_error, certified_margins
from stablib.engine.certificates.lipschitz import lipschitz_bound
from stablib.engine.certificates.radius import certified_radius
from stablib.engine.network.tracing import UnsupportedModel
from stablib.engine.robustness import Robustness, measure_robustness
from stablib.engine.schedule import CutShort
from stablib.engine.stability import Stability, measure_stability

__all__ = [
    "BoundaryDistance",
    "CutShort",
    "DoubtfulResult",
    "Robustness",
    "Stability",
    "UnsupportedModel",
    "Variant",
    "arc_bound",
    "boundary_distance",
    "certified_error",
    "certified_margins",
    "certified_radius",
    "compare",
    "lipschitz_bound",
    "measure_robustness",
    "measure_stability",
    "model_norms",
    "pgd",
    "robust_error",
]


def __getattr__(name: str) -> Any:
    if name == "compare":  # it needs the store and the readers of files, which are slow to import
        return import_module("stablib.tools.comparison.sweep").compare
    if name == "Variant":
        return import_module("stablib.training.variant").Variant
    raise AttributeError(f"module 'stablib' has no attribute {name!r}")


os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")  # or Foolbox fails to import without git
