"""Class stability and adversarial Rademacher complexity, measured and certified."""

import sys

from stablib import moved
from stablib.attacks.distance import BoundaryDistance, boundary_distance
from stablib.attacks.within_radius import DoubtfulResult, pgd, robust_error
from stablib.bounds.arc import arc_bound
from stablib.certificates.error import certified_error, certified_margins
from stablib.certificates.lipschitz import lipschitz_bound
from stablib.certificates.norms import model_norms
from stablib.certificates.radius import certified_radius
from stablib.network.tracing import UnsupportedModel
from stablib.stability import Stability, measure_stability

__all__ = [
    "BoundaryDistance",
    "DoubtfulResult",
    "Stability",
    "UnsupportedModel",
    "arc_bound",
    "boundary_distance",
    "certified_error",
    "certified_margins",
    "certified_radius",
    "lipschitz_bound",
    "measure_stability",
    "model_norms",
    "pgd",
    "robust_error",
]

__getattr__ = moved.released_module
sys.meta_path.append(moved.ReleasedPaths())
