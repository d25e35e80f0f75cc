"""Lower bounds on the distance to the decision boundary."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from stablib.engine.attacks.projection import check_norm
from stablib.engine.certificates.core.ball import BallProof
from stablib.engine.certificates.lipschitz import CHEAPEST
from stablib.engine.certificates.lipschitz import METHODS as GLOBAL_METHODS
from stablib.engine.certificates.local import crown, cube_radius, in_balls, proven_by_relaxing
from stablib.engine.certificates.proof import Proof
from stablib.engine.certificates.tuning import ball
from stablib.engine.certificates.tuning.budget import CUBE_TRIALS, HEADROOM, OUT_OF_MEMORY, Costs
from stablib.engine.certificates.tuning.semidefinite import ROUNDS, Round
from stablib.engine.network.classifier import Classifier
from stablib.engine.network.inputs import Box
from stablib.engine.network.isolation import has_float64, isolated
from stablib.engine.network.layers import Activation, Conv
from stablib.engine.network.setup import Setup, set_up
from stablib.engine.network.tracing import UnsupportedModel
from stablib.engine.progress import say
from stablib.engine.schedule import STOPS, Step, scheduled
from stablib.engine.trees.bracket import solved
from stablib.engine.trees.ensemble import has_trees

METHODS = (*GLOBAL_METHODS, "local", "semidefinite")
ROUNDING = 1e-9  # given up from every radius, to cover float64 rounding
_SAMPLE = 4  # rows from which the cost of all is estimated
_NEGLIGIBLE = 1e-15  # of a row's length. No finer global bound would lift such a radius into view.
# A cube proves all or nothing. The first trial is so much larger, and the next aims a little short.
_CUBE_STEP, _CUBE_POWER, _CUBE_MARGIN = 1.25, 0.4, 0.98
_FIRST_PASSES = 2  # times the least work, for the first local bound under a deadline


@isolated
def certified_radius(
    model: Any,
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
            the second short to finish in about ten minutes. Trees have one method, the solver.
        seconds: the time to take. With it, "auto" and "local" go as far as it allows.
        norm, box, threshold, scale: as in `boundary_distance`. The radii hold within the box.

    Returns:
        A float64 tensor on x's device.

    Raises:
        UnsupportedModel: naming an operation for which no sound bound is known.

    Warns:
        CutShort: if `seconds` left some row with less than it would get otherwise.
    """
    with scheduled(seconds) as schedule:
        setup = set_up(model, x, box, threshold, scale)
        if has_trees(setup):
            check_method(method)
            radii = solved(setup, norm, schedule).lower
            schedule.warn_if_cut_short("the radii may be far too small")
            return radii
        _ = setup.classifier  # a function is refused here
        lower = Radii.of(setup, method, norm)
        if seconds is None:
            schedule.run(lower.steps())
        else:
            lower.prove_cheaply()
            # With no upper bound to go by, a larger radius has more to gain.
            schedule.run_to_deadline(
                lower.timed_steps(),
                lower.spare_steps(),
                widths=lambda: 1 + lower.largest.nan_to_num(posinf=-1),
            )
    if lower.refusal:
        raise lower.refusal
    schedule.warn_if_cut_short("the radii may be far too small")
    return lower.largest.to(x.device if isinstance(x, Tensor) and has_float64(x.device) else "cpu")


def check_method(method: str) -> None:
    if method not in ("auto", *METHODS):
        raise ValueError(f"method must be one of auto, {', '.join(METHODS)}, not {method!r}")


def certificates(
    classifier: Classifier, x: Tensor, methods: Sequence[str], *, light_tuning: bool = False
) -> dict[str, Tensor]:
    """Return the l2 radii by each method, in all of space.

    With `light_tuning`, a large network's local bound gets no more tuning than a small one's.
    """
    lower = Radii(Setup(classifier, x, None, classifier), methods, "l2")
    with scheduled() as schedule:
        schedule.run(lower.steps(light_tuning))
    if lower.refusal:
        raise lower.refusal
    return lower.by_method


class Radii:
    """The lower side of a bracket: the steps of the certificates, and what they have proven.

    `methods` is empty for "auto".
    """

    def __init__(self, setup: Setup, methods: Sequence[str], norm: str) -> None:
        check_norm(norm)
        self.setup, self.methods, self.norm = setup, methods, norm
        self.rows = torch.arange(len(setup.x), device=setup.x.device)
        self.note: str | None = None
        self.refusal: UnsupportedModel | None = None
        self._none = torch.zeros_like(self.rows, dtype=torch.float64)
        self._radii: dict[str, Tensor] = {}
        self._asked = methods or ("tuned", "local")
        self._local = next((name for name in self._asked if name not in GLOBAL_METHODS), None)
        # The radii of the next semidefinite trials.
        self._aims, self._cubes = self._none * math.nan, self._none * math.nan

    @staticmethod
    def of(setup: Setup, method: str, norm: str) -> "Radii":
        check_method(method)
        return Radii(setup, () if method == "auto" else [method], norm)

    @functools.cached_property
    def proof(self) -> Proof:
        setup = self.setup
        if setup.network is None:
            raise UnsupportedModel("the inside of a function cannot be read, as a module's can")
        return Proof.of(setup.network, setup.x, setup.box, units=setup.units)

    @property
    def largest(self) -> Tensor:
        return torch.stack([self._none, *self._radii.values()]).amax(0) * (1 - ROUNDING)

    @property
    def by_method(self) -> dict[str, Tensor]:
        """The radii of the methods that were asked for, or else of those that stood in."""
        asked = [name for name in self._asked if name in self._radii]
        return {name: self._radii[name] * (1 - ROUNDING) for name in asked or self._radii}

    def steps(self, light_tuning: bool = False) -> Iterator[Step]:
        """Yield the global bounds, and then the local ones, which start from ECLipsE's."""
        yield from self._global_steps({*self._asked, *(["eclipse"] if self._local else [])})
        with self._noting_refusal():
            if not (costs := self._costs):
                return
            plan = costs.plan(len(self._open), self.norm, at_any_cost=bool(self.methods))
            if note := plan.note:
                self.note = note
                say(note)
            is_semidefinite = self._local == "semidefinite"
            if plan.ball is not None:
                yield self._in_balls("the local bound", plan.ball, light_tuning or is_semidefinite)
            if plan.crown:
                yield self._by_crown()
            if is_semidefinite and costs.can_relax:
                yield self._relaxed(ROUNDS[0])

    def prove_cheaply(self) -> None:
        """Give every row a radius, for about the work of a few passes. No deadline stops this."""
        with self._noting_refusal():
            self._radii[CHEAPEST] = self._global(CHEAPEST)

    def timed_steps(self) -> Iterator[Step]:
        """Yield what gives every row a local bound soonest."""
        yield from self._global_steps({"spectral", "eclipse", *self.methods})
        with self._noting_refusal():
            if not (costs := self._costs):
                return
            work = max(costs.in_full, _FIRST_PASSES * costs.least)
            steps = [(work, self._in_balls("the first local bound", work, light_tuning=True))]
            if self.norm == "linf":
                steps.append((CUBE_TRIALS * costs.crown, self._by_crown()))
            steps.sort(key=lambda pair: pair[0])
            yield from (step for cost, step in steps if cost <= costs.most)
            if costs.least == math.inf and self._local not in self._radii:
                self.note = OUT_OF_MEMORY
            elif self._local == "semidefinite" and costs.can_relax and costs.least < math.inf:
                yield self._relaxed(ROUNDS[0])

    def spare_steps(self) -> Iterator[Step]:
        """Yield what follows `timed_steps`."""
        if self.refusal or not (costs := self._costs):
            return
        if self._local not in self._radii:
            yield from self._global_steps({"tuned"})
        if costs.least == math.inf:
            return
        # Where it is within reach, the semidefinite bound gains far more than further tuning does.
        if not (costs.can_relax and ball.RELAXED_PASSES * costs.usual <= costs.most):
            work = max(costs.most, HEADROOM * costs.least)
            yield self._in_balls("the local bound", work, light_tuning=False)
        for effort in ROUNDS if costs.can_relax else ():
            yield self._relaxed(effort)
            if self.norm == "linf" and CUBE_TRIALS * costs.crown <= costs.most:
                yield self._relaxed_cubes(effort, costs.most)

    @contextmanager
    def _noting_refusal(self) -> Iterator[None]:
        """Keep it for the caller, since the other side of a bracket must go on."""
        try:
            yield
        except UnsupportedModel as refusal:
            self.refusal = refusal

    def _global_steps(self, methods: set[str]) -> Iterator[Step]:
        for method in GLOBAL_METHODS:
            if method in methods and not self.refusal:
                yield self._global_step(method)

    def _global_step(self, method: str) -> Step:
        @functools.cache
        def radii() -> Tensor:
            with self._noting_refusal():
                return self._negligible if self._negligible is not None else self._global(method)
            return self._none

        def keep(rows: Tensor, found: Tensor) -> None:
            self._radii.setdefault(method, self._none.clone())[rows] = found

        return Step(f"the {method} bound", self.rows, len(self.rows), lambda i: radii()[i], keep)

    def _global(self, method: str) -> Tensor:
        ratios = (self.proof.gaps - self.proof.stray) / self.proof.constants(method, self.norm)
        # A gap of 0 that nothing can change gives 0 / 0. The label then rests on a tie.
        return ratios.nan_to_num_(0, math.inf, 0).amin(1).clamp_(min=0)

    @functools.cached_property
    def _negligible(self) -> Tensor | None:
        """Rough radii that stand in for the global ones, where those could not matter."""
        is_asked_for = set(self.methods) & set(GLOBAL_METHODS)
        if is_asked_for or not any(isinstance(layer, Conv) for layer in self.proof.graph.layers):
            return None
        radii, moves = self._global("rough"), self.proof.x.flatten(1)
        units = 1 if self.proof.units is None else self.proof.units.max()
        return radii if (radii * units < _NEGLIGIBLE * moves.norm(dim=1)).all() else None

    @functools.cached_property
    def _open(self) -> Tensor:
        """The rows whose radius a local bound can raise."""
        return self.rows[(self._known > 0) & self._known.isfinite()]

    @functools.cached_property
    def _costs(self) -> Costs | None:
        """Those of the local bound; None if it has nothing to do."""
        if self.refusal or not self._local:
            return None
        if len(self._open) == 0:
            self._radii[self._local] = self._known
            return None
        costs = Costs.of(self.proof.points(self._open[:_SAMPLE]))
        is_curved = any(isinstance(layer, Activation) for layer in self.proof.graph.layers)
        if self._local == "semidefinite" and is_curved and not costs.can_relax:
            raise UnsupportedModel("the semidefinite bound is for ReLUs alone; use method='local'")
        return costs

    def _in_balls(self, name: str, budget: float, light_tuning: bool) -> Step:
        def search(proof: BallProof, _: Tensor, known: Tensor) -> None:
            ball.search(proof, known, budget, light_tuning)

        return self._ball_step(name, search)

    def _by_crown(self) -> Step:
        def work(i: Tensor) -> Tensor:
            return cube_radius(self.proof.points(i), self._known[i])

        return Step("CROWN", self._open, self.proof.backward_size, work, self._keep_local)

    def _relaxed(self, effort: Round) -> Step:
        def relax(proof: BallProof, i: Tensor, known: Tensor) -> None:
            self._aims[i] = ball.relax(proof, known, self._aims[i], effort)

        return self._ball_step(f"the semidefinite bound ({effort.steps} steps)", relax)

    def _relaxed_cubes(self, effort: Round, budget: float) -> Step:
        def work(i: Tensor) -> Tensor:
            points, known = self.proof.points(i), self._known[i]
            aims = (_CUBE_STEP * known).where(self._cubes[i].isnan(), self._cubes[i]).fmax(known)
            holds, share = proven_by_relaxing(crown(points, aims), points.gaps, effort, budget)
            self._cubes[i] = _CUBE_MARGIN * aims * share.clamp(min=0.25) ** -_CUBE_POWER
            return aims.where(holds, 0)

        name = f"the semidefinite bound on cubes ({effort.steps} steps)"
        return Step(name, self._open, self.proof.ball_size, work, self._keep_local)

    def _ball_step(self, name: str, tune: Callable[[BallProof, Tensor, Tensor], None]) -> Step:
        around = self.proof.ball_around(self.norm)

        def work(i: Tensor) -> Tensor:
            proof = BallProof.of(self.proof.points(i), self.proof.first)
            known = self._known[i] * around
            try:
                in_balls(proof, lambda opened: tune(opened, i, known), known)
            except STOPS:  # the earlier trials still count
                self._keep_local(i, proof.radius / around)
                raise
            return proof.radius / around

        return Step(name, self._open, self.proof.ball_size, work, self._keep_local)

    @property
    def _known(self) -> Tensor:
        assert self._local
        return self._radii.get(self._local, self._radii.get("eclipse", self._none))

    def _keep_local(self, rows: Tensor, radii: Tensor) -> None:
        assert self._local
        self._radii[self._local] = self._known.index_put((rows,), self._known[rows].fmax(radii))
