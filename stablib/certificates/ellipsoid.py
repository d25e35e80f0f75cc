"""A local certificate for ReLU networks: push an ellipsoid through the layers.

Let the input move by at most r. The changes t of a layer's pre-activations z then lie in an
ellipsoid tᵀF⁻¹t ≤ r², so neuron j moves by at most ρ = r√F_jj. If |z| ≥ ρ it keeps its state and
is linear. If not, its output changes by a·t + w, with |w| ≤ s|t|, where s = (1 - |z|/ρ)/2 and the
slope a is 1 - s for an active neuron and s for an inactive one. Adding the inequalities
λ_j (w_j²/s_j² - t_j²) ≤ 0 to the ellipsoid's shows that the layer's outputs lie in the ellipsoid of

    P = diag(a) (F⁻¹ - Λ)⁻¹ diag(a) + diag(s²/λ),

for any Λ ≥ 0 that leaves F⁻¹ - Λ positive definite, and the next F is W P Wᵀ. This is the ECLipsE
recursion with each neuron's own sector in place of [0, 1].

The last F gives a slope for each score gap that holds for all moves up to r. So every trial radius
r proves the radius min(r, gap / slope), and the search for the best r cannot make it unsound.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from stablib.network.inputs import batches
from stablib.network.layers import Dense

SEARCH_STEPS = 4
LEAST_SLOPE = 1e-50  # more than underflow can take from a slope, within eclipse.RANGE
SHARE = 0.42  # of the largest valid Λ. Any value below 1 is sound; this one was tight in trials.


def local_radius(layers: list[Dense], x: Tensor, labels: Tensor, known: Tensor) -> Tensor:
    """Certified radii for flat rows x. `known` holds positive radii to start the search from."""
    exact = _Network.of(layers, x.dtype)
    rough = _Network.of(layers, torch.float32)
    radius = torch.empty_like(known)
    for i in batches(x, per_row=max(len(layer.bias) for layer in layers[:-1]) ** 2):
        trial = _search(rough, x[i].float(), labels[i], known[i].float()).to(x.dtype)
        radius[i] = torch.minimum(trial, exact.proven(x[i], labels[i], trial))
    return radius


def cost_per_point(layers: list[Dense]) -> float:
    """Roughly the multiplications of one pass."""
    return sum(layer.weight.numel() * sum(layer.weight.shape) for layer in layers[1:])


def _search(network: "_Network", x: Tensor, labels: Tensor, start: Tensor) -> Tensor:
    """Secant steps, in logarithms, towards the radius that proves exactly itself."""
    at = start.log() + math.log(3)
    best, best_at = torch.full_like(at, -math.inf), at
    before = None
    for _ in range(SEARCH_STEPS):
        proven = network.proven(x, labels, at.exp()).log().clamp(at - 10, at + 10)
        value, excess = torch.minimum(at, proven), at - proven
        best, best_at = torch.maximum(best, value), torch.where(value > best, at, best_at)
        rate = 2.5 if before is None else (excess - before[1]) / (at - before[0])
        before = at, excess
        at = at - excess / torch.as_tensor(rate, device=at.device).nan_to_num(2.5).clamp(1, 20)
    return torch.where(at > best, at, best_at).exp()


@dataclass(frozen=True)
class _Network:
    layers: list[Dense]
    first_gram: Tensor

    @staticmethod
    def of(layers: list[Dense], dtype: torch.dtype) -> "_Network":
        layers = [Dense(layer.weight.to(dtype), layer.bias.to(dtype)) for layer in layers]
        return _Network(layers, layers[0].weight @ layers[0].weight.T)

    def proven(self, x: Tensor, labels: Tensor, radius: Tensor) -> Tensor:
        """The least gap / slope over the rivals, with slopes that hold up to `radius`."""
        z, gram = self.layers[0](x), self.first_gram.expand(len(x), -1, -1)
        valid = torch.ones_like(labels, dtype=torch.bool)
        for layer in self.layers[1:]:
            shape, sound = _through_relu(gram, z, radius, layer.weight.norm(dim=0))
            z, valid = layer(z.relu()), valid & sound
            if layer is not self.layers[-1]:
                gram = (shape @ layer.weight.T).mT @ layer.weight.T
        rows = self.layers[-1].weight[labels, None] - self.layers[-1].weight
        slopes = ((rows @ shape) * rows).sum(2).clamp_(min=0).sqrt_() + LEAST_SLOPE
        ratios = (z.gather(1, labels[:, None]) - z) / slopes
        least = ratios.scatter_(1, labels[:, None], math.inf).amin(1)
        return torch.where(valid & (least > 0), least, 0)


def _through_relu(gram: Tensor, z: Tensor, radius: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """P from F, and whether its Cholesky check passed. `weight` is each neuron's influence."""
    spread = gram.diagonal(dim1=1, dim2=2).clamp(min=0).sqrt()
    reach = radius[:, None] * spread
    sector = torch.where(reach > z.abs(), (1 - z.abs() / reach) / 2, 0)
    slope = torch.where(z > 0, 1 - sector, sector)
    # Only the undecided neurons need a multiplier, so the factorisation is over those alone.
    count = max(1, int((sector > 0).sum(1).max()))
    sector, index = sector.topk(count, sorted=False)
    influence = weight[index] + 1e-6 * weight.max() + torch.finfo(z.dtype).eps
    root = torch.where(sector > 0, sector * influence / spread.gather(1, index), 0).sqrt()
    rows = gram.gather(1, index[:, :, None].expand(-1, -1, z.shape[1])).mul_(root[:, :, None])
    block = rows.gather(2, index[:, None].expand(-1, count, -1)).mul_(root[:, None])
    ceiling = _top_eigenvalue(block) / SHARE  # Λ = root² / ceiling
    block.neg_().diagonal(dim1=1, dim2=2).add_(ceiling)
    factor, failed = torch.linalg.cholesky_ex(block)
    whitened = torch.linalg.solve_triangular(factor, rows, upper=False)
    shape = torch.baddbmm(gram, whitened.mT, whitened)  # (F⁻¹ - Λ)⁻¹ by Woodbury's identity
    shape.mul_(slope[:, :, None]).mul_(slope[:, None])
    own = torch.where(sector > 0, (sector / root) ** 2 * ceiling, 0)
    shape.diagonal(dim1=1, dim2=2).scatter_add_(1, index, own)
    return shape, (failed == 0) & reach.isfinite().all(1)


def _top_eigenvalue(matrices: Tensor) -> Tensor:
    """An estimate is enough here: a Λ that is too large fails the Cholesky check."""
    vectors = matrices[:, :, :8] + matrices.sum(2, keepdim=True) / matrices.shape[1]
    tiny = torch.finfo(matrices.dtype).eps ** 2
    for _ in range(8):
        vectors = matrices @ (vectors / vectors.norm(dim=1, keepdim=True).clamp_(min=tiny))
    lengths = torch.cat([vectors.norm(dim=1), matrices.diagonal(dim1=1, dim2=2)], 1)
    return lengths.amax(1, keepdim=True).clamp_(min=tiny)
