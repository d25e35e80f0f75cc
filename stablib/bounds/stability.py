"""Paper A: stable classes have small Rademacher complexity, so fitting noise costs stability.

Throughout, n is the sample size, d the dimension and c the isoperimetric constant. The paper's
absolute constant K is unknown: leave it as None and the result is marked as a shape, with K = 1.
With `classes` above 2 the multi-class forms of its Appendix A.4 apply.
"""

import math
from dataclasses import dataclass, replace

from scipy.optimize import brentq

from stablib.bounds.result import Bound, log, not_negative, positive, probability, unmet

__all__ = [
    "ScoreClass",
    "balanced_ceiling",
    "corollary_6",
    "corollary_7",
    "explicit_ceiling",
    "explicit_finite",
    "explicit_infinite",
    "parameters_needed",
    "theorem_4",
    "theorem_5",
]


@dataclass(frozen=True)
class ScoreClass:
    """The class of Theorem 5: scores g with p parameters.

    Attributes:
        co_stability: S*, a lower bound on the mean of |g|, or of the gap between the top scores.
        lipschitz: L, an upper bound on the Lipschitz constant in the input.
        diameter: W, of the parameter set.
        parameter_lipschitz: J, the Lipschitz constant in the parameters.
    """

    p: float
    co_stability: float
    lipschitz: float
    diameter: float
    parameter_lipschitz: float

    def __post_init__(self) -> None:
        positive(**vars(self))

    def one_against_all(self, classes: int) -> "ScoreClass":
        """The gap between two scores moves √2 times as fast in x, and twice as fast in w."""
        if _copies(classes) == 1:
            return self
        lipschitz, in_parameters = math.sqrt(2) * self.lipschitz, 2 * self.parameter_lipschitz
        return replace(self, lipschitz=lipschitz, parameter_lipschitz=in_parameters)

    def log_net_size(self, eta: float) -> float:
        return self.p * math.log1p(60 * self.diameter * self.parameter_lipschitz / eta)


def theorem_4(
    *, n: int, d: int, c: float, log_size: float, stability: float,
    K: float | None = None, classes: int = 2,
) -> Bound:  # fmt: skip
    """Rademacher complexity of a finite class, of size e^log_size, with every S(f) >= stability."""
    terms = _shared_terms(n, d, c, log_size, stability)
    return _largest("Theorem 4", terms, K, classes, {"ln|F| >= n": log_size >= n})


def theorem_5(
    scores: ScoreClass, *, n: int, d: int, c: float, eta: float,
    K: float | None = None, classes: int = 2,
) -> Bound:  # fmt: skip
    """Rademacher complexity of the signs of a class of scores, through a net of precision eta."""
    positive(eta=eta)
    g = scores.one_against_all(classes)
    terms = _shared_terms(n, d, c, g.log_net_size(eta), g.co_stability / g.lipschitz)
    terms["net"] = g.parameter_lipschitz * eta / g.co_stability
    return _largest("Theorem 5", terms, K, classes, {"p >= n": g.p >= n})


def explicit_finite(
    *, n: int, d: int, c: float, log_size: float, stability: float,
    convex: bool = True, classes: int = 2,
) -> Bound:  # fmt: skip
    """Theorem 4 with no unknown constant. It assumes the sub-Gaussian (MGF) form of Eq. 5.

    Split f into the ramp of its signed distance, at γ = S/2, and a residual. Each centred part is
    a maximum of 2|F| sub-Gaussian means; the ramp's mean costs 1/√n and the residual's mean is a
    one-sided tail. Off a convex domain the ramp is twice as steep.
    """
    not_negative(log_size=log_size)
    shared = _shared_terms(n, d, c, math.log(2) + log_size, stability)
    terms = {
        "sample": shared["sample"],
        "capacity": (4 if convex else 6) * math.sqrt(2) * shared["capacity"],
        "boundary": shared["boundary"] / 2,
    }
    return _total("Explicit bound, finite class", terms, classes)


def explicit_infinite(
    scores: ScoreClass, *, n: int, d: int, c: float, eta: float, classes: int = 2
) -> Bound:
    """Theorem 5 with no unknown constant: `explicit_finite` on a net, plus the move to the net."""
    positive(eta=eta)
    g = scores.one_against_all(classes)
    log_size, stability = g.p * math.log1p(2 * g.diameter / eta), g.co_stability / g.lipschitz
    terms = explicit_finite(n=n, d=d, c=c, log_size=log_size, stability=stability).terms
    terms["net"] = 4 * g.parameter_lipschitz * eta / g.co_stability
    return _total("Explicit bound, infinite class", terms, classes)


def corollary_6(
    *, n: int, d: int, c: float, log_size: float, epsilon: float, delta: float, noise: float,
    K: float | None = None, classes: int = 2,
) -> Bound:  # fmt: skip
    """A ceiling on S(f) for any f whose training error is `epsilon` below `noise`.

    `noise` is σ², the lowest population risk in the class; injected label noise bounds it from
    below. The ceiling holds with probability 1 - delta.
    """
    positive(n=n, d=d, c=c)
    not_negative(log_size=log_size, noise=noise)
    probability(epsilon=epsilon, delta=delta)
    k = _constant(K) * _copies(classes)
    terms = {
        "capacity": 3 * k / epsilon * math.sqrt(c * log_size / (n * d)),
        "boundary": math.sqrt(8 * c / d * max(0, math.log(6 * k / epsilon))),
    }
    conditions = {
        "ln|F| >= n": log_size >= n,
        "ε <= σ²": epsilon <= noise,
        "K/√n < ε/3": k / math.sqrt(n) < epsilon / 3,
        "√(2 ln(2/δ)/n) < ε/2": math.sqrt(2 * math.log(2 / delta) / n) < epsilon / 2,
    }
    ceiling = log(max(terms.values()))
    return Bound("Corollary 6", ceiling, math.inf, K is None, unmet(conditions), terms)


def corollary_7(
    scores: ScoreClass, *, n: int, d: int, c: float, epsilon: float, delta: float, noise: float,
    K: float | None = None, classes: int = 2,
) -> Bound:  # fmt: skip
    """If S*/L of the class reaches this ceiling, no member has training error noise - epsilon.

    The printed corollary allows any net precision η. That drops Theorem 5's last term, so here η
    is the one that keeps that term at ε/3, and S* and L are fixed in advance.
    """
    probability(epsilon=epsilon)
    g, k = scores.one_against_all(classes), _constant(K) * _copies(classes)
    eta = epsilon * g.co_stability / (3 * k * g.parameter_lipschitz)
    finite = corollary_6(
        n=n, d=d, c=c, log_size=g.log_net_size(eta), epsilon=epsilon, delta=delta, noise=noise,
        K=K, classes=classes,
    )  # fmt: skip
    failing = unmet({"p >= n": g.p >= n}) + tuple(u for u in finite.unmet if u != "ln|F| >= n")
    factor = g.lipschitz / scores.lipschitz  # states the ceiling for the caller's own L
    terms = {name: factor * term for name, term in finite.terms.items()}
    return Bound("Corollary 7", finite.log + log(factor), math.inf, K is None, failing, terms)


def explicit_ceiling(
    *, n: int, d: int, c: float, log_size: float, epsilon: float, delta: float, noise: float,
    convex: bool = True, classes: int = 2,
) -> Bound:  # fmt: skip
    """Corollary 6 with no unknown constant: the S at which the explicit gap bound is epsilon."""
    probability(epsilon=epsilon, delta=delta)
    positive(n=n)
    room = epsilon - math.sqrt(math.log(1 / delta) / (2 * n))

    def excess(log_stability: float) -> float:
        bound = explicit_finite(
            n=n, d=d, c=c, log_size=log_size, stability=math.exp(log_stability),
            convex=convex, classes=classes,
        )  # fmt: skip
        return bound.value - room

    solvable = excess(200) < 0
    conditions = {"ε <= σ²": epsilon <= noise, "ε above the sampling terms": solvable}
    ceiling = brentq(excess, -200, 200, xtol=1e-13) if solvable else math.inf
    return Bound("Explicit ceiling", ceiling, unmet=unmet(conditions))


def parameters_needed(
    *, stability: float, n: int, d: int, c: float, epsilon: float, delta: float, noise: float,
    K: float | None = None, classes: int = 2,
) -> Bound:  # fmt: skip
    """Corollary 6 inverted: the least p = ln|F| that lets a model this stable fit the noise."""
    positive(stability=stability, c=c)
    p = n * d / c * (stability * epsilon / (3 * _constant(K) * _copies(classes))) ** 2
    ceiling = corollary_6(
        n=n, d=d, c=c, log_size=p, epsilon=epsilon, delta=delta, noise=noise, K=K, classes=classes
    )
    floor = ceiling.terms["boundary"]
    failing = ceiling.unmet + unmet({f"a stability of at least {floor:.3g}": stability >= floor})
    return Bound("Parameters needed", log(p), shape_only=K is None, unmet=failing)


def balanced_ceiling(*, d: int, c: float, minority: float) -> Bound:
    """A ceiling on S(f), on a convex domain, if each label has probability at least `minority`.

    It is not in the paper. The signed distance is 1-Lipschitz, so Eq. 5 keeps its standard
    deviation below 2√(c/d), and its mean within √(2c ln(2/minority)/d) of the 0 that it crosses.
    """
    positive(d=d, c=c)
    probability(minority=minority)
    spreads = 2 + math.sqrt(2 * math.log(2 / minority))
    return Bound("Ceiling for balanced classifiers", log(math.sqrt(c / d) * spreads))


def _shared_terms(n: int, d: int, c: float, log_size: float, stability: float) -> dict[str, float]:
    positive(n=n, d=d, c=c, stability=stability)
    not_negative(log_size=log_size)
    return {
        "sample": 1 / math.sqrt(n),
        "capacity": math.sqrt(c * log_size / (n * d)) / stability,
        "boundary": 2 * math.exp(-d * stability**2 / (8 * c)),
    }


def _largest(
    name: str, terms: dict[str, float], K: float | None, classes: int, conditions: dict[str, bool]
) -> Bound:
    value = _constant(K) * _copies(classes) * max(terms.values())
    return Bound(name, log(value), _copies(classes), K is None, unmet(conditions), terms)


def _total(name: str, terms: dict[str, float], classes: int) -> Bound:
    return Bound(name, log(_copies(classes) * sum(terms.values())), _copies(classes), terms=terms)


def _constant(K: float | None) -> float:
    positive(K=1.0 if K is None else K)
    return K or 1.0


def _copies(classes: int) -> int:
    """How many one-against-all problems there are."""
    if classes < 2:
        raise ValueError(f"classes must be at least 2, not {classes}")
    return 1 if classes == 2 else classes
