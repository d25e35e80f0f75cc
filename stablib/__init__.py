"""Class stability and adversarial Rademacher complexity, measured and certified."""

from stablib.attacks import pgd, robust_error
from stablib.bounds.arc import arc_bound
from stablib.certificates import certified_radius
from stablib.distance import BoundaryDistance, boundary_distance
from stablib.lipschitz import lipschitz_bound
from stablib.norms import model_norms
from stablib.stability import Stability, measure_stability
from stablib.tracing import UnsupportedModel

__all__ = [
    "BoundaryDistance",
    "Stability",
    "UnsupportedModel",
    "arc_bound",
    "boundary_distance",
    "certified_radius",
    "lipschitz_bound",
    "measure_stability",
    "model_norms",
    "pgd",
    "robust_error",
]
