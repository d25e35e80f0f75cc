"""Paper B's norm products read off a model, and a sound version of its bound for real networks."""

import math
from dataclasses import dataclass, replace

from torch import Tensor, nn

from stablib.bounds import arc, comparators
from stablib.bounds.result import Bound, log, log_product, log_sum, not_negative, unmet
from stablib.engine.certificates.core.operators import operator_norm, spectral_norm
from stablib.engine.network.classifier import prepare
from stablib.engine.network.graph import Chain
from stablib.engine.network.isolation import isolated
from stablib.engine.network.layers import Activation, Affine, Conv, Dense, Layer, Scale, Take

__all__ = ["ModelNorms"]


@dataclass(frozen=True)
class ModelNorms:
    """A model with BatchNorm folded in, and the largest norms of the samples it was shown."""

    chain: Chain
    d: int
    input_norms: dict[float, float]

    @property
    def matrices(self) -> list[Tensor]:
        """The weights, each kernel flattened to one row per filter, as the paper does."""
        weighted = (layer for layer in self.chain.layers if isinstance(layer, Dense | Conv))
        return [layer.weight.flatten(1) for layer in weighted]

    @property
    def depth(self) -> int:
        return len(self._affine)

    @property
    def parameters(self) -> int:
        return sum(layer.weight.numel() + layer.bias.numel() for layer in self._affine)

    @property
    def _affine(self) -> list[Affine]:
        return [layer for layer in self.chain.layers if isinstance(layer, Affine)]

    def norms(self, norm: str = "frobenius") -> list[float]:
        if norm not in ("frobenius", "1,inf"):
            raise ValueError(f"norm must be 'frobenius' or '1,inf', not {norm!r}")
        frobenius = norm == "frobenius"
        return [float(w.norm() if frobenius else w.abs().sum(1).max()) for w in self.matrices]

    def log_product(self, norm: str = "frobenius") -> float:
        """Return ln of the paper's product. It ignores biases and the reuse of kernels."""
        return log_product(self.norms(norm))

    def log_reach(self, epsilon: float, p: float, q: float = 2) -> float:
        """Return ln of a proven bound on the lq norm of the scores at any lp-attacked sample."""
        not_negative(epsilon=epsilon)
        radius = arc.kappa(self.d, p, r=2 if q == 2 else 1) * (self.input_norms[p] + epsilon)
        reach = log(radius)
        for layer in self.chain.layers:
            reach = log_sum(reach + log(operator_norm(layer, q)), log(_offset(layer, q)))
        return reach

    def theorem_5(self, *, n: int, epsilon: float, p: float) -> Bound:
        """Return the sound form of Theorem 5, for any loss that is 1-Lipschitz in the scores."""
        reach = self.log_reach(epsilon, p)
        bound = arc.chaining_bound("Theorem 5, sound form", reach, self.parameters, self.depth, n)
        return replace(bound, unmet=self._unmet)

    @property
    def _unmet(self) -> tuple[str, ...]:
        zero = self.chain.last.bias.new_zeros(())
        activations = (layer for layer in self.chain.layers if isinstance(layer, Activation))
        return unmet({"activations that fix 0": all(layer(zero) == 0 for layer in activations)})

    def bounds(self, *, n: int, gamma: float, epsilon: float, p: float) -> list[Bound]:
        """Return every bound on the complexity of the ramp loss at margin gamma.

        The class is that of all networks with this model's norms. The first three bounds are
        sound for it; the rest put the paper's products into formulas for plain MLPs.
        """
        size = self.parameters, self.depth, n
        in_l2, in_linf = (self.log_reach(epsilon, p, q) for q in (2, math.inf))
        sound = [
            arc.for_ramp_loss(arc.chaining_bound("Sound, l2", in_l2, *size), gamma, math.sqrt(2)),
            arc.for_ramp_loss(arc.chaining_bound("Sound, l∞", in_linf, *size), gamma),
        ]
        if gamma > 0:
            sound.append(arc.one_scale_bound(in_l2, *size, loss_lipschitz=math.sqrt(2) / gamma))
        else:
            sound.append(replace(sound[0], name="One-scale bound"))
        plain = unmet({"an MLP without biases": self._is_plain_mlp})
        printed = [arc.for_ramp_loss(b, gamma) for b in self._printed_bounds(n, epsilon, p)]
        return [replace(b, unmet=b.unmet + self._unmet) for b in sound] + [
            replace(b, unmet=b.unmet + self._unmet + plain) for b in printed
        ]

    @property
    def _is_plain_mlp(self) -> bool:
        gentle = all(operator_norm(a) <= 1 for a in self.chain.layers if not isinstance(a, Affine))
        return gentle and all(isinstance(a, Dense) and not a.bias.any() for a in self._affine)

    def _printed_bounds(self, n: int, epsilon: float, p: float) -> list[Bound]:
        widths = [self.d, *(len(w) for w in self.matrices)]
        frobenius, rows = (
            arc.NetworkClass(widths, self.norms(k), k) for k in ("frobenius", "1,inf")
        )
        size = sum(w.numel() for w in self.matrices), len(self.matrices), n
        b_p, b_2, b_inf = (self.input_norms[order] for order in (p, 2, math.inf))
        spectral = [spectral_norm(w) for w in self.matrices]
        row_sums = [float(w.norm(dim=1).sum()) for w in self.matrices]
        return [
            arc.chaining_bound("Theorem 9", frobenius.log_reach(b_p, epsilon, p), *size),
            arc.chaining_bound("Theorem 6", rows.log_reach(b_p, epsilon, p), *size),
            comparators.golowich(frobenius, n=n, input_norm=b_2),
            comparators.golowich(rows, n=n, input_norm=b_inf),
            comparators.neyshabur(frobenius, n=n, input_norm=b_2),
            comparators.bartlett(spectral, row_sums, n=n, input_norm=b_2),
            comparators.awasthi(frobenius, n=n, input_norm=b_p, epsilon=epsilon, p=p),
        ]


@isolated
def model_norms(model: nn.Module, x: Tensor, p: float = math.inf) -> ModelNorms:
    """Read a model for attacks in l2, l-infinity or lp; x is its training data.

    Raises:
        UnsupportedModel: if it is not a chain of layers with known norms.
    """
    classifier, x = prepare(model, x, labelled=False)
    flat = x.flatten(1)
    largest = {order: float(flat.norm(order, dim=1).max()) for order in (2, math.inf, p)}
    return ModelNorms(classifier.chain(x), flat.shape[1], largest)


def _offset(layer: Layer, q: float) -> float:
    """Return the lq norm of the layer's output at 0."""
    match layer:
        case Dense():
            return float(layer.bias.norm(q))
        case Conv():
            return float(layer.bias.norm(q)) * math.prod(layer.out_shape[1:]) ** (1 / q)
        case Scale():
            return float(layer.bias.expand(layer.shape).flatten().norm(q))
        case Take():
            return float(layer.bias.flatten().norm(q))
    return 0.0
