"""Proposals for the multipliers of the backward bound over an l2 ball."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional as F

from stablib.engine.certificates.core.backward import Points
from stablib.engine.certificates.core.energy import rise_of
from stablib.engine.certificates.core.sectors import Region
from stablib.engine.certificates.tuning.adam import adam
from stablib.engine.certificates.tuning.multipliers import lanczos, signs

RATE = 0.1  # Adam's: a tenth of the range of a ReLU's slopes
STRIDE = 3  # where each neuron has a μ of its own, their logarithms move this much faster
_FROM_BELOW = 0.3  # the pull of a negative coefficient, which needs only the line below the curve
_OFF_THE_CHORD = 1 - 1e-7  # on it two maxima tie, and rounding would pick the way to descend
_DAMPING = 0.7  # the bound grows faster than the radius, so a full step on the radius overshoots
_POWER_STEPS, _POWER_PROBES = 8, 8  # a smooth stand-in for an eigenvalue needs no more


@dataclass(frozen=True)
class Choices:
    """For each layer, the slopes b / c and ln(μ / λ). Those that are missing are made up."""

    aim: Tensor  # the radii that they should suit, (points, objectives)
    each_neuron: bool = False  # gets a μ of its own, in the layers that kept their overlap
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def at_layer(self, i: int, region: Region, c: Tensor) -> tuple[Tensor, Tensor]:
        is_own = self.each_neuron and region.overlap is not None
        stride = STRIDE if is_own else 1
        if i not in self.layers:
            slopes, scale = self._first_guess(region, c)
            self.layers[i] = slopes, (scale.expand_as(c) if is_own else scale).log() / stride
        slopes, logs = self.layers[i]
        return c * slopes, (stride * logs).exp()

    def at_input(self, g: Tensor, room: tuple[Tensor, Tensor]) -> Tensor:
        """Find a ν at which the worst move about fills the ball."""
        aim, tiny = self.aim[:, :, None], torch.finfo(g.dtype).tiny
        nu = g.norm(dim=2, keepdim=True) / (2 * aim) + tiny
        for _ in range(2):
            nu = nu * (g / (2 * nu)).clamp_(*room).norm(dim=2, keepdim=True) / aim + tiny
        return nu

    def top_eigenvalue(self, gram: Tensor) -> Tensor:
        return lanczos(gram)

    def _first_guess(self, region: Region, c: Tensor) -> tuple[Tensor, Tensor]:
        """Take the μ that is best for the sectors alone, and the chord over the moves it allows."""
        assert region.weights is not None
        weights, tiny = region.weights[:, None], torch.finfo(c.dtype).tiny
        freedom = (region.spread[:, None] / weights.sqrt()).nan_to_num(0, 0, 0)
        scale = (c * freedom).norm(dim=2, keepdim=True) / (2 * self.aim[:, :, None]) + tiny
        typical = (c.maximum(-_FROM_BELOW * c) / (4 * scale * weights)).nan_to_num(0)
        return region.chord(typical) * _OFF_THE_CHORD, scale


def tuned_choices(
    points: Points,
    regions: dict[int, Region],
    rows: Tensor,
    gaps: Tensor,
    *,
    aim: Tensor,
    steps: int,
) -> Choices:
    """Tune the bounds on rows over the scores to reach `gaps` as late as they can.

    `gaps` and `aim`, a first guess of those radii, are (points, objectives).
    """
    fast, radius = points.for_tuning, aim.to(points.graph.tuning)
    regions = {i: region.rows(slice(None), radius.dtype) for i, region in regions.items()}
    rows, layers = rows.to(radius), dict[int, tuple[Tensor, Tensor]]()

    def loss() -> Tensor:
        nonlocal radius
        choices = Choices(radius, each_neuron=True, layers=layers)
        rise = rise_of(fast, regions, fast.output, rows, choices, unchecked_top=smooth_top)
        risen = rise.at(radius)
        radius = (radius * (gaps / risen.detach()) ** _DAMPING).fmin(2 * aim).to(radius)
        return risen.log().sum()

    loss()  # makes up the first choices
    for _ in adam(loss, [each for pair in layers.values() for each in pair], steps, RATE):
        for i, (slopes, _) in layers.items():
            slopes.clamp_(*regions[i].layer.slopes)
    tuned = {i: (slopes.to(aim), logs.to(aim)) for i, (slopes, logs) in layers.items()}
    return Choices(radius.to(aim), each_neuron=True, layers=tuned)


def smooth_top(overlap: Tensor, root: Tensor) -> Tensor:
    """Estimate the top eigenvalue of diag(root) · overlap · diag(root), by power iteration."""

    def times(probes: Tensor) -> Tensor:
        product = (probes * root[:, :, None]).flatten(1, 2) @ overlap
        return product.view(probes.shape) * root[:, :, None]

    with torch.no_grad():
        probes = signs(root, _POWER_PROBES, root.shape[2]).expand(*root.shape[:2], -1, -1)
        for _ in range(_POWER_STEPS):
            probes = F.normalize(times(probes), dim=(2, 3), eps=1e-30)  # type: ignore[arg-type]
    return (probes * times(probes)).sum((2, 3))
