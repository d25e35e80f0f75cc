"""Lower bounds on the distance to the decision boundary."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from stablib.engine.attacks.projection import check_norm
from stablib.engine.certificates.core.ball import BallProof
from stablib.engine.certificates.lipschitz import METHODS as GLOBAL_METHODS
from stablib.engine.certificates.local import crown, cube_radius, in_balls, proven_by_relaxing
from stablib.engine.certificates.proof import Proof
from stablib.engine.certificates.tuning import ball, budget
from stablib.engine.certificates.tuning.semidefinite import ROUNDS, Round, is_relaxable
from stablib.engine.network.classifier import Classifier
from stablib.engine.network.inputs import Box
from stablib.engine.network.isolation import has_float64, isolated
from stablib.engine.network.layers import Activation, Conv
from stablib.engine.network.setup import Setup, set_up
from stablib.engine.network.tracing import UnsupportedModel
from stablib.engine.schedule import STOPS, Schedule, Step, scheduled

METHODS = (*GLOBAL_METHODS, "local", "semidefinite")
ROUNDING = 1e-9  # given up from every radius, to cover float64 rounding
_SAMPLE = 4  # rows from which the cost of all is estimated
_NEGLIGIBLE = 1e-15  # of a row's length. No finer global bound would lift such a radius into view.
# A cube proves all or nothing. The first trial is so much larger, and the next aims a little short.
_CUBE_STEP, _CUBE_POWER, _CUBE_MARGIN = 1.25, 0.4, 0.98
_AMPLE = 2.5  # times the time that the semidefinite bound needs
_FIRST_SHARE = 0.2  # of a limited time, for the first local bound


@dataclass(frozen=True)
class Certified:
    radii: dict[str, Tensor]  # by method
    note: str | None = None  # where a cheaper bound stood in for the best, and why


@isolated
def certified_radius(
    model: nn.Module,
    x: Any,
    *,
    method: str = "auto",
    norm: str = "l2",
    box: Box = None,
    threshold: float | None = None,
    seconds: float | None = None,
    scale: Any = None,
) -> Tensor:
    """Prove for each row of x a radius within which the predicted label stays the same.

    Args:
        method: "spectral", "eclipse" or "tuned" divide each score gap by a global Lipschitz bound
            for that pair of classes. "local" bounds the network around each point, in up to a
            minute a row. "semidefinite" goes on from there, for ReLUs, and takes ten times as
            long or more. "auto" takes the larger of "tuned" and "local", and says so if it cuts
            the second short to finish in about ten minutes.
        seconds: the time to take. With it, "auto" and "local" go as far as it allows.
        norm, box, threshold, scale: as in `boundary_distance`. The radii hold within the box.

    Returns:
        A float64 tensor on x's device.

    Raises:
        UnsupportedModel: naming an operation for which no sound bound is known.

    Warns:
        CutShort: if `seconds` left some row with less than it would get otherwise.
    """
    with scheduled(seconds, keeps_partial=False) as schedule:
        setup = set_up(model, x, box, threshold, scale)
        _ = setup.classifier  # a function is refused here
        lower = Radii.of(setup, method, norm)
        schedule.run(lower.steps(schedule), widths=lambda: 1 + lower.largest.nan_to_num(posinf=-1))
    if lower.refusal:
        raise lower.refusal
    schedule.warn_if_cut_short("the radii may be far too small")
    return lower.largest.to(x.device if isinstance(x, Tensor) and has_float64(x.device) else "cpu")


def check_method(method: str) -> None:
    if method not in ("auto", *METHODS):
        raise ValueError(f"method must be one of auto, {', '.join(METHODS)}, not {method!r}")


def certificates(
    classifier: Classifier,
    x: Tensor,
    methods: Sequence[str] | None = None,
    norm: str = "l2",
    box: Box = None,
    *,
    light_tuning: bool = False,
) -> dict[str, Tensor]:
    """Return the radii by each method; by default, by the strongest global one and the local one.

    With `light_tuning`, a large network's local bound gets no more tuning than a small one's.
    """
    return certify(Proof.of(classifier, x, box), methods, norm, light_tuning).radii


def certify(
    proof: Proof, methods: Sequence[str] | None, norm: str, light_tuning: bool = False
) -> Certified:
    """Do the work of `certificates`, and also say where a cheaper bound stood in."""
    with scheduled(keeps_partial=False) as schedule:
        lower = Radii(lambda: proof, proof.x, methods, norm, light_tuning=light_tuning)
        schedule.run(lower.steps(schedule))
    if lower.refusal:
        raise lower.refusal
    return Certified(lower.by_method, lower.note)


class Radii:
    """The lower side of a bracket: the steps of the certificates, and what they have proven.

    `methods` is None for "auto".
    """

    def __init__(
        self,
        read: Callable[[], Proof],
        x: Tensor,
        methods: Sequence[str] | None,
        norm: str,
        *,
        light_tuning: bool = False,
    ) -> None:
        check_norm(norm)
        self._read, self.methods, self.norm, self.light_tuning = read, methods, norm, light_tuning
        self.rows = torch.arange(len(x), device=x.device)
        self.note: str | None = None
        self.refusal: UnsupportedModel | None = None
        self._none = torch.zeros_like(self.rows, dtype=torch.float64)
        self._radii: dict[str, Tensor] = {}
        # The radii of the next semidefinite trials.
        self._aims, self._cubes = self._none * math.nan, self._none * math.nan

    @staticmethod
    def of(setup: Setup, method: str, norm: str) -> "Radii":
        def read() -> Proof:
            if setup.network is None:
                raise UnsupportedModel("the inside of a function cannot be read, as a module's can")
            return Proof.of(setup.network, setup.x, setup.box, units=setup.units)

        check_method(method)
        return Radii(read, setup.x, None if method == "auto" else [method], norm)

    @functools.cached_property
    def proof(self) -> Proof:
        return self._read()

    @property
    def largest(self) -> Tensor:
        return torch.stack([self._none, *self._radii.values()]).amax(0) * (1 - ROUNDING)

    @property
    def by_method(self) -> dict[str, Tensor]:
        """The radii of the methods that were asked for, or else of those that stood in."""
        asked = [name for name in self.methods or ("tuned", "local") if name in self._radii]
        return {name: self._radii[name] * (1 - ROUNDING) for name in asked or self._radii}

    def steps(self, schedule: Schedule) -> Iterator[Step]:
        """Yield the global bounds, and then the local ones, which start from ECLipsE's."""
        asked = self.methods or (("local",) if schedule.is_timed else ("tuned", "local"))
        is_local = any(name not in GLOBAL_METHODS for name in asked)
        for name in GLOBAL_METHODS:
            is_wanted = name in asked or (name == "eclipse" and (is_local or schedule.is_timed))
            if is_wanted and not self.refusal:
                yield self._global_step(name)
        try:
            if is_local and not self.refusal:
                yield from self._local_steps(schedule, "semidefinite" in asked)
        except UnsupportedModel as refusal:
            self.refusal = refusal
        if schedule.is_timed and not (self.methods or self.refusal or "local" in self._radii):
            yield self._global_step("tuned")

    def _keeper(self, method: str, start: Tensor) -> Callable[[Tensor, Tensor], None]:
        def keep(rows: Tensor, radii: Tensor) -> None:
            best = self._radii.setdefault(method, start.clone())
            best[rows] = best[rows].fmax(radii)

        return keep

    def _global_step(self, method: str) -> Step:
        @functools.cache
        def radii() -> Tensor:
            try:
                return self._negligible if self._negligible is not None else self._global(method)
            except UnsupportedModel as refusal:
                self.refusal = refusal
                return self._none

        keep, size = self._keeper(method, self._none), len(self.rows)
        return Step(
            f"the {method} bound", self.rows, size, lambda i: radii()[i], keep, is_whole=True
        )

    def _global(self, method: str) -> Tensor:
        ratios = (self.proof.gaps - self.proof.stray) / self.proof.constants(method, self.norm)
        # A gap of 0 that nothing can change gives 0 / 0. The label then rests on a tie.
        return ratios.nan_to_num_(0, math.inf, 0).amin(1).clamp_(min=0)

    @functools.cached_property
    def _negligible(self) -> Tensor | None:
        """Rough radii that stand in for the global ones, where those could not matter."""
        is_asked_for = self.methods and set(self.methods) & set(GLOBAL_METHODS)
        if is_asked_for or not any(isinstance(layer, Conv) for layer in self.proof.graph.layers):
            return None
        radii, moves = self._global("rough"), self.proof.x.flatten(1)
        units = 1 if self.proof.units is None else self.proof.units.max()
        return radii if (radii * units < _NEGLIGIBLE * moves.norm(dim=1)).all() else None

    def _local_steps(self, schedule: Schedule, is_semidefinite: bool) -> Iterator[Step]:
        known = self._radii.get("eclipse", self._none)
        rows = self.rows[(known > 0) & known.isfinite()]
        name = "semidefinite" if is_semidefinite else "local"
        if len(rows) == 0:
            self._radii[name] = known
            return
        sample = self.proof.points(rows[:_SAMPLE])
        can_relax, keep = is_relaxable(sample), self._keeper(name, known)
        is_curved = any(isinstance(layer, Activation) for layer in self.proof.graph.layers)
        if is_semidefinite and is_curved and not can_relax:
            raise UnsupportedModel("the semidefinite bound is for ReLUs alone; use method='local'")
        costs = budget.Costs.of(sample, schedule.is_timed)

        def plan(share: float, light_tuning: bool) -> budget.LocalPlan:
            seconds = share * schedule.left() if schedule.is_timed or not self.methods else None
            found = costs.plan(len(rows), self.norm, seconds, is_timed=schedule.is_timed)
            return replace(found, light_tuning=light_tuning)

        if not schedule.is_timed:
            first = plan(1, self.light_tuning or is_semidefinite)
            self.note = first.note
            yield from self._planned(first, rows, keep)
            if is_semidefinite and can_relax:
                yield self._relaxed(rows, keep, lambda: math.inf, ROUNDS[0])
            return
        first, each = plan(_FIRST_SHARE, light_tuning=True), schedule.left() / len(rows)
        # Where there is just time for the semidefinite bound, a first one would take that away.
        if (
            not (can_relax and costs.can_relax(each))
            or costs.can_relax(each / _AMPLE)
            or first.crown
        ):
            self.note = first.note
            yield from self._planned(first, rows, keep)
        if can_relax and costs.can_relax(schedule.left()):
            for effort in ROUNDS:
                yield self._relaxed(rows, keep, lambda: costs.speed * schedule.left(), effort)
                if first.crown:
                    yield self._relaxed_cubes(rows, keep, costs.speed * schedule.left(), effort)
        else:
            later = replace(plan(1, light_tuning=False), crown=False)
            yield from (replace(step, is_extra=True) for step in self._planned(later, rows, keep))

    def _planned(self, plan: budget.LocalPlan, rows: Tensor, keep: Any) -> Iterator[Step]:
        if (work := plan.ball) is not None:

            def search(proof: BallProof, _: Tensor, known: Tensor) -> None:
                ball.search(proof, known, work, plan.light_tuning)

            yield self._ball_step("the local bound", rows, keep, search)
        if plan.crown:

            def by_crown(i: Tensor) -> Tensor:
                return cube_radius(self.proof.points(i), self._known(i))

            yield Step("CROWN", rows, self.proof.backward_size, by_crown, keep)

    def _relaxed(self, rows: Tensor, keep: Any, work: Callable[[], float], effort: Round) -> Step:
        def relax(proof: BallProof, i: Tensor, known: Tensor) -> None:
            self._aims[i] = ball.relax(proof, known, self._aims[i], work(), effort)

        step = self._ball_step(f"the semidefinite bound ({effort.steps} steps)", rows, keep, relax)
        return replace(step, is_extra=self.methods != ["semidefinite"])

    def _relaxed_cubes(self, rows: Tensor, keep: Any, budget: float, effort: Round) -> Step:
        def work(i: Tensor) -> Tensor:
            points, known = self.proof.points(i), self._known(i)
            aims = (_CUBE_STEP * known).where(self._cubes[i].isnan(), self._cubes[i]).fmax(known)
            holds, share = proven_by_relaxing(crown(points, aims), points.gaps, effort, budget)
            self._cubes[i] = _CUBE_MARGIN * aims * share.clamp(min=0.25) ** -_CUBE_POWER
            return aims.where(holds, 0)

        name = f"the semidefinite bound on cubes ({effort.steps} steps)"
        return Step(name, rows, self.proof.ball_size, work, keep, is_extra=True)

    def _known(self, rows: Tensor) -> Tensor:
        local = [self._radii[name] for name in METHODS[-2:] if name in self._radii]
        return (local or [self._radii["eclipse"]])[0][rows]

    def _ball_step(self, name: str, rows: Tensor, keep: Any, tune: Callable[..., None]) -> Step:
        around = self.proof.ball_around(self.norm)

        def work(i: Tensor) -> Tensor:
            proof, known = (
                BallProof.of(self.proof.points(i), self.proof.first),
                self._known(i) * around,
            )
            try:
                in_balls(proof, lambda opened: tune(opened, i, known), known)
            except STOPS:  # the earlier trials still count
                keep(i, proof.radius / around)
                raise
            return proof.radius / around

        return Step(name, rows, self.proof.ball_size, work, keep)
