"""Paper B: bounds on adversarial Rademacher complexity (ARC), and on the robust risk."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from stablib.bounds.result import (
    Bound,
    log,
    log_product,
    log_sum,
    not_negative,
    positive,
    probability,
    unmet,
)

__all__ = [
    "NetworkClass",
    "adversarial_factor",
    "corollary_8",
    "dudley_integral",
    "intermediate_example",
    "kappa",
    "lemma_2",
    "lemma_6",
    "one_scale_bound",
    "proposition_4",
    "risk_bound",
    "standard_factor",
    "theorem_5",
    "theorem_6",
    "theorem_7",
    "theorem_9",
    "weight_factor",
]

TRIVIAL_ARC = 0.5  # no class of losses in [0, 1] has a larger complexity


@dataclass(frozen=True)
class NetworkClass:
    """Bias-free networks with layer sizes `widths` (input first) and weight norms up to `norms`.

    `norm` is "frobenius", or "1,inf" for the largest l1 norm of a row.
    """

    widths: Sequence[int]
    norms: Sequence[float]
    norm: str = "frobenius"
    activation_lipschitz: float = 1.0

    def __post_init__(self) -> None:
        if len(self.norms) < 1 or len(self.widths) != len(self.norms) + 1:
            raise ValueError(
                "widths must list the input and every layer, so it is one longer than norms; "
                f"got {len(self.widths)} widths and {len(self.norms)} norms"
            )
        if self.norm not in ("frobenius", "1,inf"):
            raise ValueError(f"norm must be 'frobenius' or '1,inf', not {self.norm!r}")
        positive(**{f"widths[{j}]": width for j, width in enumerate(self.widths)})
        not_negative(**{f"norms[{j}]": norm for j, norm in enumerate(self.norms)})
        positive(activation_lipschitz=self.activation_lipschitz)

    @property
    def depth(self) -> int:
        return len(self.norms)

    @property
    def sizes(self) -> list[int]:
        return [int(a) * int(b) for a, b in pairwise(self.widths)]

    @property
    def log_product(self) -> float:
        return log_product([*self.norms, *[self.activation_lipschitz] * (self.depth - 1)])

    def kappa(self, p: float) -> float:
        return kappa(self.widths[0], p, r=2 if self.norm == "frobenius" else 1)

    def log_reach(self, input_norm: float, epsilon: float, p: float) -> float:
        """ln of κ(B + ε)Π, the largest output on any attacked sample."""
        not_negative(input_norm=input_norm, epsilon=epsilon)
        return log(self.kappa(p) * (input_norm + epsilon)) + self.log_product


def kappa(d: int, p: float, r: float = 2) -> float:
    """The largest ratio between the dual of the lr norm and the lp norm in d dimensions."""
    if not p >= 1:
        raise ValueError(f"p must be at least 1 (math.inf for l-infinity), not {p}")
    return max(1.0, d ** (1 - 1 / r - 1 / p))


def intermediate_example(first: ArrayLike, second: ArrayLike) -> int:
    """Lemma 1, for two losses listed over the same attack points.

    Returns the point where the loss with the larger maximum attains it. There the losses differ
    by at least as much as their maxima do.
    """
    return int(np.argmax(max(np.asarray(first), np.asarray(second), key=np.max)))


def lemma_6(radius: float, precision: float, dimension: int) -> float:
    """ln of the size of a cover of a ball, in any norm."""
    positive(precision=precision)
    not_negative(radius=radius, dimension=dimension)
    return dimension * math.log1p(2 * radius / precision)


def lemma_2(
    networks: NetworkClass, precisions: Sequence[float], *,
    input_norm: float, epsilon: float, p: float, loss_lipschitz: float = 1.0,
) -> tuple[Bound, float]:  # fmt: skip
    """Covers of the layers cover the adversarial losses: returns the radius, and ln of the size."""
    layers = list(zip(networks.norms, precisions, networks.sizes, strict=True))
    positive(loss_lipschitz=loss_lipschitz, **{"every norm": min(networks.norms)})
    log_size = sum(lemma_6(*layer) for layer in layers)
    share = loss_lipschitz * sum(precision / norm for norm, precision, _ in layers)
    return Bound("Lemma 2", log(share) + networks.log_reach(input_norm, epsilon, p)), log_size


def dudley_integral(depth: int) -> float:
    """The integral of √ln(3l/(2t)) for t from 0 to ½, which the paper bounds by √ln(3l)."""
    positive(depth=depth)
    root = math.sqrt(math.log(3 * depth))
    return (root + 1.5 * depth * math.sqrt(math.pi) * math.erfc(root)) / 2


def chaining_bound(
    name: str, log_reach: float, parameters: int, depth: int, n: int,
    *, loss_lipschitz: float = 1.0, exact_integral: bool = False,
) -> Bound:  # fmt: skip
    """24 L R √(P ln(3l) / n): the form that Theorems 5, 6 and 9 and their extension share.

    It is flagged vacuous where it exceeds L R, which the bound R on the outputs gives at once.
    """
    positive(n=n, loss_lipschitz=loss_lipschitz)
    entropy = dudley_integral(depth) if exact_integral else math.sqrt(math.log(3 * depth))
    factor = 24 * entropy * math.sqrt(parameters / n)
    trivial = loss_lipschitz * math.exp(min(max(log_reach, -700), 690))
    return Bound(name, log(factor * loss_lipschitz) + log_reach, trivial)


def theorem_5(
    networks: NetworkClass, *, n: int, input_norm: float, epsilon: float, p: float,
    loss_lipschitz: float = 1.0, exact_integral: bool = False,
) -> Bound:  # fmt: skip
    """ARC under lp attacks of radius epsilon; `input_norm` is the largest lp norm of a sample.

    For a class in the (1,∞) norm this is Theorem 6, with the loss's constant kept.
    """
    name = "Theorem 5" if networks.norm == "frobenius" else "Theorem 6"
    size = sum(networks.sizes), networks.depth, n
    reach = networks.log_reach(input_norm, epsilon, p)
    return chaining_bound(
        name, reach, *size, loss_lipschitz=loss_lipschitz, exact_integral=exact_integral
    )


def theorem_6(networks: NetworkClass, **setting: float) -> Bound:
    """`theorem_5` with the norms read as (1,∞) norms."""
    return theorem_5(replace(networks, norm="1,inf"), **setting)  # type: ignore[arg-type]


def theorem_9(
    networks: NetworkClass, *, gamma: float, n: int, input_norm: float, epsilon: float, p: float
) -> Bound:
    """ARC of the multi-class ramp loss at margin gamma."""
    bound = theorem_5(networks, n=n, input_norm=input_norm, epsilon=epsilon, p=p)
    return for_ramp_loss(replace(bound, name="Theorem 9"), gamma)


def for_ramp_loss(bound: Bound, gamma: float, lipschitz: float = 2.0) -> Bound:
    """Carry a bound for 1-Lipschitz losses over to the ramp loss, whose constant is 2/γ."""
    if not gamma > 0:
        return Bound(bound.name, math.nan, TRIVIAL_ARC, unmet=("a positive margin γ",))
    return replace(bound, log=bound.log + math.log(lipschitz / gamma), trivial=TRIVIAL_ARC)


def arc_bound(
    widths: Sequence[int], norms: Sequence[float], *,
    n: int, input_norm: float, epsilon: float, p: float, loss_lipschitz: float = 1.0,
) -> float:  # fmt: skip
    """Theorem 5 as a plain number. `theorem_5` also gives its logarithm and its caveats."""
    return theorem_5(
        NetworkClass(widths, norms),
        n=n, input_norm=input_norm, epsilon=epsilon, p=p, loss_lipschitz=loss_lipschitz,
    ).value  # fmt: skip


def one_scale_bound(
    log_reach: float, parameters: int, depth: int, n: int,
    *, loss_lipschitz: float, alpha: float | None = None,
) -> Bound:  # fmt: skip
    """For a loss in [0, 1]: one cover at radius alpha (1/√n by default), then Massart's lemma.

    The norms enter only through a logarithm.
    """
    positive(n=n, loss_lipschitz=loss_lipschitz)
    alpha = 1 / math.sqrt(n) if alpha is None else alpha
    positive(alpha=alpha)
    log_cover = parameters * log_sum(0, math.log(2 * loss_lipschitz * depth / alpha) + log_reach)
    return Bound("One-scale bound", log(alpha + math.sqrt(log_cover / (2 * n))), TRIVIAL_ARC)


def mean_absolute_sum(n: int) -> float:
    """E|σ1 + ... + σn| for random signs."""
    positive(n=n)
    half = (n + 1) // 2
    log_binomial = math.lgamma(n + 1) - math.lgamma(half + 1) - math.lgamma(n - half + 1)
    return half * math.exp(log_binomial - (n - 1) * math.log(2))


def theorem_7(
    networks: NetworkClass, *, n: int, input_norm: float, epsilon: float, p: float
) -> Bound:
    """A lower bound on the ARC of the margins y·f(x), with identity activations.

    It concerns one data set: n copies of the worst direction, all labelled +1. `terms` has the
    simpler and weaker form κ(B + ε)Π / (2√(2n)).
    """
    reach = Bound("", networks.log_reach(input_norm, epsilon, p))
    radius = networks.kappa(p) * max(input_norm, (input_norm + epsilon) / 2)
    return Bound(
        "Theorem 7",
        log(radius * mean_absolute_sum(n) / n) + networks.log_product,
        unmet=unmet({"identity activations": networks.activation_lipschitz == 1}),
        terms={"simple": reach.value / (2 * math.sqrt(2 * n))},
    )


def proposition_4(
    plain: float, *, d: int, norm: float, n: int, epsilon: float, p: float, r: float = 2
) -> Bound:
    """A lower bound on the ARC of linear classifiers with ‖w‖r <= norm, from their `plain` one."""
    positive(n=n)
    not_negative(plain=plain, norm=norm, epsilon=epsilon)
    terms = {"plain": plain, "attack": epsilon * kappa(d, p, r) * norm / (2 * math.sqrt(2 * n))}
    return Bound("Proposition 4", log(max(terms.values())), terms=terms)


def risk_bound(
    empirical_risk: float, complexity: float | Bound, *,
    n: int, delta: float, loss_range: float = 1.0,
) -> Bound:  # fmt: skip
    """Propositions 1 and 2: the risk, plain or robust, from the complexity of that loss class."""
    positive(n=n, loss_range=loss_range)
    probability(delta=delta)
    not_negative(empirical_risk=empirical_risk)
    given = complexity if isinstance(complexity, Bound) else Bound("", log(complexity))
    sampling = 3 * loss_range * math.sqrt(math.log(2 / delta) / (2 * n))
    total = log_sum(log(empirical_risk + sampling), math.log(2) + given.log)
    terms = {"empirical": empirical_risk, "complexity": 2 * given.value, "sampling": sampling}
    return Bound("Propositions 1 and 2", total, loss_range, given.shape_only, given.unmet, terms)


def corollary_8(
    worst_margins: Sequence[float], networks: NetworkClass, *,
    gamma: float, delta: float, input_norm: float, epsilon: float, p: float,
    certified: bool, chosen_afterwards: bool = False,
) -> Bound:  # fmt: skip
    """The robust error, from each training sample's worst margin within the attack ball.

    Args:
        certified: whether the margins are proven lower bounds. An attack's are too large.
        chosen_afterwards: whether gamma and the norms were read off the trained model. They are
            then rounded to powers of two, and delta is shared among all such choices.
    """
    positive(gamma=gamma, **{"the number of margins": len(worst_margins)})
    if chosen_afterwards:
        positive(**{"every norm": min(networks.norms)})
        powers = [math.floor(math.log2(gamma)), *(math.ceil(math.log2(m)) for m in networks.norms)]
        gamma, networks = 2.0 ** powers[0], replace(networks, norms=[2.0**k for k in powers[1:]])
        delta /= math.prod(2 * (abs(k) + 1) * (abs(k) + 2) for k in powers)
    n = len(worst_margins)
    share = sum(not margin > gamma for margin in worst_margins) / n
    arc = theorem_9(networks, gamma=gamma, n=n, input_norm=input_norm, epsilon=epsilon, p=p)
    bound = risk_bound(share, arc, n=n, delta=delta)
    return replace(bound, name="Corollary 8", unmet=unmet({"certified margins": certified}))


def standard_factor(*, input_norm: float, depth: int, n: int) -> float:
    """C_std of §6.1; `input_norm` is the largest l2 norm of a sample."""
    return input_norm * math.sqrt(depth / n)


def adversarial_factor(
    *, input_norm: float, epsilon: float, p: float, d: int, parameters: int, depth: int, n: int
) -> float:
    """C_adv in the form that Theorem 5 supports for every p and depth."""
    return kappa(d, p) * (input_norm + epsilon) * math.sqrt(parameters * math.log(3 * depth) / n)


def printed_adversarial_factor(
    *, input_norm: float, epsilon: float, width: int, depth: int, n: int
) -> float:
    """C_adv as §6.1 prints it, which assumes p <= 2 and vanishes for one layer."""
    return (input_norm + epsilon) * width * math.sqrt(depth * math.log(depth) / n)


def weight_factor(log_norm_product: float, gamma: float) -> Bound:
    """W of §6.1: the product of the norms over the margin. It is undefined unless gamma > 0."""
    return replace(for_ramp_loss(Bound("W", log_norm_product), gamma, 1.0), trivial=math.inf)
