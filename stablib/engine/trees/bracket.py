"""Both bounds on each row's distance, narrowed until they meet."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stablib.engine.network.inputs import Box, clipped
from stablib.engine.network.setup import Setup
from stablib.engine.schedule import Schedule, Step, check_time, in_turn
from stablib.engine.trees.ensemble import Ensemble, Leaves, ensemble_of
from stablib.engine.trees.programme import GAP, Programme


class _Work(NamedTuple):
    name: str
    nodes: int  # of the solver's search; 0 for the linear relaxation
    leaves: float  # the most in a programme. Beyond that, a smaller radius is proven
    slack: float = 1  # in l2, the ratio of the two bounds at which it stops


# SciPy withholds the dual bound until it has a solution. So the solver first proves radii on the
# way to the witness, which cost far less, and a deadline finds those done.
_STAGES = {
    "low": [_Work("the linear relaxation", 0, 5_000)],
    "default": [
        _Work("the solver's first pass", 300, 5_000, slack=1.2),
        _Work("the solver's second pass", 1_000, 5_000, slack=1.04),
        _Work("the solver", 5_000, 5_000),
    ],
    "high": [
        _Work("the solver at high effort", 10**9, math.inf, slack=1.04),
        _Work("the solver's last pass", 10**9, math.inf),
    ],
}
_ROUNDING = 1e-9  # given up from every radius, so that it holds at its very end too
_GROWTH = 1.5  # of the radius, until it holds a witness
_MOST_TIES = 30  # in one programme, which the estimator may decide in favour of the label
_EXACT = 2.0**-10  # sums of multiples of this have no rounding
_VOTE = 2e-5  # a lead that counts for a win where sums do round; above the solver's tolerance


class Bracket:
    """For each row, no point nearer than `lower` has another label, and `points` has at `upper`.

    With an `epsilon`, a row is left as soon as the two say on which side of that it lies.
    """

    def __init__(
        self, setup: Setup, ensemble: Ensemble, box: Box, norm: str, epsilon: float | None
    ) -> None:
        self.setup, self.ensemble, self.epsilon = setup, ensemble, epsilon
        self.norm, self.x = 2 if norm == "l2" else math.inf, setup.x.double().numpy()
        far = torch.full_like(setup.x[0], math.inf)
        self.floor, self.ceiling = (clipped(end, box).double().numpy() for end in (-far, far))
        units = np.ones(len(far)) if setup.units is None else setup.units.numpy()
        self.units, self.rounding = np.where(units > 0, units, 1), ensemble.trees.rounding
        self.labels = self._labels(self.x)
        self.upper, self.points = np.full(len(self.x), math.inf), self.x * math.nan
        self.by_rival = np.zeros((len(self.x), len(ensemble.trees.base)))
        self.by_rival[np.arange(len(self.x)), self.labels] = math.inf

    @property
    def lower(self) -> np.ndarray:
        return self.by_rival.min(1)

    def steps(self, efforts: list[str], begins: bool = True) -> Iterator[Step]:
        if begins:
            yield self._step("the greedy search", None)
        for work in (work for effort in efforts for work in _STAGES[effort]):
            if self.norm == 2 or work.slack == 1:
                yield self._step(work.name, work)

    def widths(self) -> np.ndarray:
        is_open = (self.lower <= self.aims()) & (self.lower < math.inf)
        return np.subtract(self.upper, self.lower, where=is_open, out=np.zeros(len(is_open)))

    def aims(self) -> np.ndarray:
        """The radius within which no rival must win, for a row to be settled."""
        if self.epsilon is not None:
            return np.where(self.upper > self.epsilon, self.epsilon, -1)
        return self.upper * (1 - GAP)

    def _step(self, name: str, work: _Work | None) -> Step:
        def narrow(rows: Tensor) -> Tensor:
            for row in rows.tolist():
                self._narrow(row, work)
            i = rows.numpy()
            return torch.from_numpy(np.c_[self.upper[i], self.by_rival[i], self.points[i]])

        def keep(rows: Tensor, state: Tensor) -> None:
            parts = np.split(state.numpy(), [1, 1 + self.by_rival.shape[1]], axis=1)
            self.upper[rows.numpy(), None], self.by_rival[rows.numpy()] = parts[:2]
            self.points[rows.numpy()] = parts[2]

        return Step(name, torch.from_numpy(np.flatnonzero(self.widths())), 1, narrow, keep)

    def _narrow(self, row: int, work: _Work | None) -> None:
        check_time()
        for duel in sorted(self._duels(row), key=lambda duel: duel.lower):
            duel.search() if work is None else duel.solve(work)

    def prove_cheaply(self) -> None:
        """Give every row a radius, for the work of one pass. No deadline stops this."""
        for row in range(len(self.x)):
            for duel in self._duels(row):
                duel.prove(duel.tree_by_tree())

    def _duels(self, row: int) -> list["_Duel"]:
        leaves = self.ensemble.leaves(row, self.floor, self.ceiling)
        home = self.x[row, leaves.column]
        moves = np.abs(home.clip(leaves.low, leaves.high) - home) / self.units[leaves.column]
        away = np.zeros(len(leaves.tree))
        (np.hypot if self.norm == 2 else np.maximum).at(away, leaves.leaf, moves)
        rivals = np.flatnonzero(np.isfinite(self.by_rival[row]))
        return [_Duel(self, row, rival, leaves, away) for rival in rivals.tolist()]

    def _labels(self, points: np.ndarray) -> np.ndarray:
        oracle: Any = self.setup.model
        said = oracle.predictions(torch.from_numpy(points).to(self.setup.x))
        return (said[:, None] == oracle.names).argmax(1)

    def offer(self, row: int, point: np.ndarray) -> bool:
        """Say whether the estimator labels the point differently, and keep it if it is nearest."""
        if self._labels(point[None])[0] == self.labels[row]:
            return False
        distance = np.linalg.norm((point - self.x[row]) / self.units, self.norm)
        if distance < self.upper[row]:
            self.upper[row], self.points[row] = distance, point
        return True


class _Duel:
    """One row's label against one rival class. `away` is the distance to each leaf."""

    def __init__(
        self, bracket: Bracket, row: int, rival: int, leaves: Leaves, away: np.ndarray
    ) -> None:
        self.bracket, self.row, self.rival, self.leaves, self.away = (
            bracket,
            row,
            rival,
            leaves,
            away,
        )
        label, trees = bracket.labels[row], bracket.ensemble.trees
        self.lead = leaves.scores[:, rival] - leaves.scores[:, label]
        self.need = trees.base[label] - trees.base[rival] - bracket.rounding
        if trees.votes and rival > label:  # it loses a tie, unless rounding has a say in that
            is_rounded = (leaves.scores[:, [rival, label]] % _EXACT).any(1)
            win = _VOTE if is_rounded.any() else _EXACT / 2
            self.lead, self.need = self.lead + win * is_rounded, self.need + win

    @property
    def lower(self) -> float:
        return self.bracket.by_rival[self.row, self.rival]

    @property
    def aim(self) -> float:
        return self.bracket.aims()[self.row]

    @property
    def is_open(self) -> bool:
        return self.lower <= self.aim and self.lower < math.inf

    def prove(self, radius: float) -> None:
        self.bracket.by_rival[self.row, self.rival] = max(self.lower, radius)

    def tree_by_tree(self) -> float:
        """Return the least radius at which the rival wins, if every tree may have its own point."""
        order = np.lexsort((self.away, self.leaves.tree))
        tree, values = self.leaves.tree[order], np.unique(self.lead[order], return_inverse=True)
        ranks = np.maximum.accumulate(tree * len(values[0]) + values[1]) % len(values[0])
        best, is_first = values[0][ranks], np.diff(tree, prepend=-1) > 0
        rises = np.where(is_first, 0, np.diff(best, prepend=0))
        outward = np.argsort(self.away[order], kind="stable")
        wins = best[is_first].sum() + rises[outward].cumsum() >= self.need
        return self.away[order][outward][wins.argmax()] if wins.any() else math.inf

    def within(self, radius: float) -> Programme:
        bracket, is_near = self.bracket, self.away <= radius
        return Programme.of(
            self.leaves.among(is_near), self.lead[is_near], self.need, bracket.x[self.row],
            bracket.units, radius, bracket.norm,
        )  # fmt: skip

    def offer(self, programme: Programme, choice: np.ndarray | None) -> bool:
        return choice is not None and self.bracket.offer(self.row, programme.value[choice])

    def search(self) -> None:
        """Look for a witness in ever larger balls, and then in smaller ones again."""
        radius, failed = self.lower, 0.0
        while self.is_open:
            check_time()
            programme = self.within(min(radius, self.aim))
            is_found = self.offer(programme, programme.searched())
            if radius >= min(self.aim, self.away.max()) or (is_found and programme.norm != 2):
                break
            wider = max(_GROWTH * radius, self._next_leaf(radius))
            failed, radius = radius, self.aim if is_found else wider
        while self.bracket.norm != 2 and len(radii := self._radii(np.nextafter(failed, math.inf))):
            programme = self.within(radii[len(radii) // 2])
            self.offer(programme, programme.searched())
            if programme.radius <= self.aim:
                failed = programme.radius

    def solve(self, work: _Work) -> None:
        fits = np.sort(self.away)[int(work.leaves)] if len(self.away) > work.leaves else math.inf
        if self.bracket.norm == 2:
            while self.is_open and work.slack * self.lower <= (top := min(self.aim, fits)):
                is_last = work.slack == 1 or top == math.inf or self.lower == 0
                radius = top if is_last else math.sqrt(self.lower * top)
                self._decide(radius, work)
                if is_last or self.lower <= radius <= self.aim:  # it was left undecided
                    break
            return
        # The distance is that of some leaf. A good witness is often the best, so try just below it.
        undecided, tries = fits, 0
        while len(radii := (radii := self._radii(self.lower))[radii < undecided]):
            is_hopeful = tries % 2 == 0 and (work.nodes or self.bracket.epsilon is not None)
            radius, tries = radii[-1 if is_hopeful else len(radii) // 2], tries + 1
            self._decide(radius, work)
            if self.lower <= radius <= self.aim:
                undecided = radius

    def _radii(self, least: float) -> np.ndarray:
        return np.unique(self.away[(self.away >= least) & (self.away <= self.aim)])

    def _next_leaf(self, radius: float) -> float:
        return self.away[self.away > radius].min(initial=math.inf)

    def _decide(self, radius: float, work: _Work) -> None:
        """Find a witness within the radius, or prove that there is none, if the work allows."""
        programme, rejected = self.within(radius), list[np.ndarray]()
        beyond = np.nextafter(radius, math.inf) if programme.norm == 2 else self._next_leaf(radius)
        while len(rejected) <= _MOST_TIES:
            bound, stops = programme.solved(work.nodes, rejected)
            self.prove(min(bound, beyond))
            if stops is None or bound == math.inf:
                return
            if not work.nodes:
                for share in (0.2, 0.5):
                    self.offer(programme, programme.searched(programme.rounded(stops, share)))
                return
            if self.offer(programme, choice := programme.rounded(stops)):
                self.offer(programme, programme.searched(choice))
                return
            rejected.append(choice)


class Solution(NamedTuple):
    lower: Tensor
    upper: Tensor
    points: Tensor
    labels: Tensor  # of the rows, as places among the estimator's classes
    is_finished: bool  # every row got the effort that was asked for


def solved(
    setup: Setup,
    norm: str,
    schedule: Schedule,
    effort: str = "default",
    epsilon: float | None = None,
) -> Solution:
    """Bracket each row's distance, or with `epsilon` only as far as to compare the two.

    Raises:
        UnsupportedModel: if the trees cannot be read.
    """
    if norm not in ("l2", "linf") or effort not in _STAGES:
        raise ValueError(f"norm must be l2 or linf, and effort one of {', '.join(_STAGES)}")
    ensemble = ensemble_of(setup)
    bracket = functools.partial(Bracket, setup, ensemble, norm=norm, epsilon=epsilon)
    above, below = bracket(setup.witness_box), bracket(setup.box)
    # A witness keeps the sign of its whole numbers. If a split lies past 0, a proof may not.
    k, moves = ensemble.column, ensemble.column >= 0
    is_past = (ensemble.left < above.floor[k]) & (ensemble.left >= below.floor[k])
    is_past |= (ensemble.right > above.ceiling[k]) & (ensemble.right <= below.ceiling[k])
    sides = [above, below] if (is_past & moves).any() else [above]
    for side in sides:
        side.prove_cheaply()
    after = list(_STAGES).index(effort) + 1
    is_finished = False

    def steps() -> Iterator[Step]:
        nonlocal is_finished
        yield from in_turn(*(side.steps(list(_STAGES)[:after]) for side in sides))
        is_finished = True

    if schedule.seconds is None:
        schedule.run(steps())
    else:
        spare = in_turn(*(side.steps(list(_STAGES)[after:], begins=False) for side in sides))
        schedule.run_to_deadline(
            steps(), spare, lambda: torch.from_numpy(sum(side.widths() for side in sides))
        )
    lower = sides[-1].lower * (1 if epsilon is not None else 1 - _ROUNDING)
    found = lower, above.upper, above.points.astype(setup.x.numpy().dtype), above.labels
    least, most, points, labels = map(torch.from_numpy, found)
    return Solution(least, most, points, labels, is_finished)
