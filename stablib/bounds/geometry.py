"""Signed distances in closed form, and by brute force on a grid. Points are rows of an array."""

from itertools import combinations

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial import KDTree

__all__ = [
    "ball_distance",
    "grid_margin",
    "halfspace_distance",
    "linear_margin",
    "polytope_distance",
    "ramp",
    "sign",
]

Array = NDArray[np.float64]


def _rows(x: ArrayLike) -> Array:
    return np.atleast_2d(np.asarray(x, dtype=float))


def halfspace_distance(x: ArrayLike, w: ArrayLike, b: float = 0.0) -> Array:
    """Signed distance when the +1 region is w·x + b >= 0."""
    normal = np.asarray(w, dtype=float)
    return (_rows(x) @ normal + b) / np.linalg.norm(normal)


def ball_distance(x: ArrayLike, centre: ArrayLike, radius: float) -> Array:
    """Signed distance when the +1 region is a ball."""
    return radius - np.linalg.norm(_rows(x) - np.asarray(centre), axis=1)


def polytope_distance(x: ArrayLike, a: ArrayLike, b: ArrayLike) -> Array:
    """Signed distance when the +1 region is a @ x <= b. The cost suits few faces.

    From outside, the nearest point is the projection onto some face, edge or corner, so it is
    the nearest of those projections that lie in the polytope.
    """
    points, lengths = _rows(x), np.linalg.norm(_rows(a), axis=1)
    normals, offsets = _rows(a) / lengths[:, None], np.asarray(b) / lengths
    excess = points @ normals.T - offsets
    outside = np.full(len(points), np.inf)
    for count in range(1, min(normals.shape) + 1):
        for faces in map(list, combinations(range(len(normals)), count)):
            step = excess[:, faces] @ np.linalg.pinv(normals[faces]).T
            lands = ((points - step) @ normals.T <= offsets + 1e-9).all(1)
            outside[lands] = np.minimum(outside, np.linalg.norm(step, axis=1))[lands]
    return np.where(excess.max(1) <= 0, -excess.max(1), -outside)


def linear_margin(x: ArrayLike, weight: ArrayLike, bias: ArrayLike = 0.0) -> Array:
    """Distance to the nearest point where argmax(weight @ x + bias) changes."""
    rows = _rows(weight)
    scores = _rows(x) @ rows.T + np.asarray(bias)
    gaps = scores.max(1, keepdims=True) - scores
    lengths = np.linalg.norm(rows[scores.argmax(1), None] - rows, axis=2)
    return np.divide(gaps, lengths, out=np.full_like(gaps, np.inf), where=lengths > 0).min(1)


def grid_margin(x: ArrayLike, labels: ArrayLike, grid: ArrayLike, grid_labels: ArrayLike) -> Array:
    """Distance from each point to the nearest grid point with another label."""
    points, labels, distance = _rows(x), np.asarray(labels), np.full(len(_rows(x)), np.inf)
    for label in np.unique(labels):
        others = _rows(grid)[np.asarray(grid_labels) != label]
        if len(others):
            distance[labels == label] = KDTree(others).query(points[labels == label])[0]
    return distance


def sign(t: ArrayLike) -> Array:
    """With paper A's convention that the sign of 0 is +1."""
    return np.where(np.asarray(t) >= 0, 1.0, -1.0)


def ramp(t: ArrayLike, gamma: float) -> Array:
    """Paper A's sgn_γ: the sign, with its jump replaced by a slope of 1/γ."""
    if not gamma > 0:
        raise ValueError(f"gamma must be positive, not {gamma}")
    return np.clip(np.asarray(t, dtype=float) / gamma, -1, 1)
