"""Earlier bounds that paper B compares with. All but Awasthi's are for plain complexity."""

import math
from collections.abc import Sequence
from dataclasses import replace

from stablib.bounds.arc import NetworkClass
from stablib.bounds.result import Bound, log, log_product, not_negative, positive, unmet

__all__ = ["awasthi", "bartlett", "golowich", "neyshabur"]


def golowich(networks: NetworkClass, *, n: int, input_norm: float) -> Bound:
    """Golowich, Rakhlin and Shamir, for ReLU networks.

    `input_norm` is the largest l2 norm of a sample, or l-infinity for a class in the (1,∞) norm.
    """
    if networks.norm == "frobenius":
        factor = math.sqrt(2 * networks.depth * math.log(2)) + 1
    else:
        factor = 2 * math.sqrt(networks.depth + 1 + math.log(networks.widths[0]))
    return _peeled(f"Golowich ({networks.norm})", math.log(factor), networks, n, input_norm)


def neyshabur(networks: NetworkClass, *, n: int, input_norm: float) -> Bound:
    """Neyshabur, Tomioka and Srebro, for ReLU networks: a factor of two for every layer."""
    needs = {"Frobenius norms": networks.norm == "frobenius"}
    bound = _peeled("Neyshabur", networks.depth * math.log(2), networks, n, input_norm)
    return replace(bound, unmet=unmet(needs) + bound.unmet)


def bartlett(
    spectral_norms: Sequence[float], row_norm_sums: Sequence[float], *, n: int, input_norm: float
) -> Bound:
    """Bartlett, Foster and Telgarsky, without their constants and logarithms."""
    layers = zip(spectral_norms, row_norm_sums, strict=True)
    spread = sum((rows / spectral) ** (2 / 3) for spectral, rows in layers if spectral) ** 1.5
    total = _log_scale(n, input_norm) + log_product([*spectral_norms, spread])
    return Bound("Bartlett", total, shape_only=True)


def awasthi(
    networks: NetworkClass, *, n: int, input_norm: float, epsilon: float, p: float
) -> Bound:
    """Awasthi, Frank and Mohri: the ARC of two-layer networks, without its constant."""
    scale = _log_scale(n, input_norm + epsilon)
    total = scale + log(networks.sizes[0] * math.log(n)) / 2 + networks.log_product
    failing = unmet({"two layers": networks.depth == 2, "p <= 2": p <= 2})
    return Bound("Awasthi", total, shape_only=True, unmet=failing)


def _peeled(
    name: str, log_factor: float, networks: NetworkClass, n: int, input_norm: float
) -> Bound:
    failing = unmet({"a scalar output": networks.widths[-1] == 1})
    total = log_factor + networks.log_product + _log_scale(n, input_norm)
    largest_output = input_norm * math.exp(min(networks.log_product, 690))
    return Bound(name, total, largest_output or math.inf, unmet=failing)


def _log_scale(n: int, input_norm: float) -> float:
    positive(n=n)
    not_negative(input_norm=input_norm)
    return log(input_norm / math.sqrt(n))
