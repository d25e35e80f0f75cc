"""What the notebooks measure on a trained network. Each function returns the rows of a table.

A stored result is known by its function's name, revision and settings, defaults included. Changing
any of those makes the published rows stop counting as done.
"""

from stablib.measurements.controls import (
    co_stability_bracket,
    high_effort,
    two_measures,
    weight_norms,
)
from stablib.measurements.distances import (
    l2_distances,
    linf_distances,
    robust_radii,
    tightest_distances,
    unpacked,
)
from stablib.measurements.mlps import (
    FULL_RADII,
    PAPER_RADII,
    accuracies,
    accuracy_curves,
    batch_norm_readings,
    boundary_images,
    radius_grid_protocol,
    stability,
)
from stablib.measurements.vggs import (
    attack_comparison,
    both_targets,
    complexity_bounds,
    gaps_and_norms,
    strongest_gaps,
    unused_error,
)

__all__ = [
    "FULL_RADII",
    "PAPER_RADII",
    "accuracies",
    "accuracy_curves",
    "attack_comparison",
    "batch_norm_readings",
    "both_targets",
    "boundary_images",
    "co_stability_bracket",
    "complexity_bounds",
    "gaps_and_norms",
    "high_effort",
    "l2_distances",
    "linf_distances",
    "radius_grid_protocol",
    "robust_radii",
    "stability",
    "strongest_gaps",
    "tightest_distances",
    "two_measures",
    "unpacked",
    "unused_error",
    "weight_norms",
]
