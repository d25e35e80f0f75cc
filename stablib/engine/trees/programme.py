"""Can one rival class win within a radius of one row? After Kantchelian, Tygar and Joseph (2016).

Within the radius, each tree gives the rival at least its worst leaf, so only the leaves that gain
on that matter. A nearest point in some of them has each column at home, where the row has it, or at
the near end of one of their limits. Those values are the column's *stops*.

The programme has a binary z for each stop, which says that the column has moved that far or
farther, and a y in [0, 1] for each leaf. A tree's y sum to at most 1. Those of its leaves that lie
at or beyond a stop sum to at most z, and those short of it to at most 1 - z. The gains must reach
what the rival needs. The squared l2 distance is linear in z.
"""

import functools
import math
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import LinearConstraint, milp

from stablib.engine.schedule import check_time, time_left
from stablib.engine.trees.ensemble import Leaves

GAP = 1e-4  # a bracket this narrow, as a share of its upper end, is closed
_TOLERANCE = 2e-6  # of the solver, given up from its bound on the squared share of the radius
_INFEASIBLE = 2
_MOST_MOVES = 400  # of a greedy search
_RETRIES = 6  # of the search, each with one of the costliest columns kept nearer to home
_SCALE = 1e3  # of the cost, so that the solver's tolerances do not swallow short steps
# Cuts and the search for a first solution take most of HiGHS's time, and gain little here.
_HIGHS = {
    "mip_heuristic_effort": 0.0,
    "mip_heuristic_run_feasibility_jump": False,
    "mip_heuristic_run_rens": False,
    "mip_heuristic_run_rins": False,
    "mip_heuristic_run_root_reduced_cost": False,
    "mip_lp_age_limit": 1,
    "mip_pool_soft_limit": 1,
    "mip_pscost_minreliable": 0,
}


class Answer(NamedTuple):
    """No point nearer than `bound` lets the rival win. Infinite if none in the radius does."""

    bound: float
    stops: np.ndarray | None  # the solver's best choice, or its relaxation's as shares


@dataclass(frozen=True)
class Programme:
    """Stops are sorted by column and value. A *choice* holds one stop for each column.

    Attributes:
        first, last: the stops within each limit of the leaves.
        length: of the move to each stop, in units.
    """

    leaves: Leaves
    gain: np.ndarray
    need: float
    column: np.ndarray
    value: np.ndarray
    length: np.ndarray
    home: np.ndarray
    first: np.ndarray
    last: np.ndarray
    radius: float
    norm: float

    @staticmethod
    def of(
        leaves: Leaves,
        lead: np.ndarray,
        need: float,
        row: np.ndarray,
        units: np.ndarray,
        radius: float,
        norm: float,
    ) -> "Programme":
        """Set it up for the leaves within the radius, whose `lead`s must sum to `need`."""
        worst = np.minimum.reduceat(lead, np.flatnonzero(np.diff(leaves.tree, prepend=-1)))
        gain = lead - worst[leaves.tree]
        leaves, gain = leaves.among(gain > 0), gain[gain > 0]
        # Complex numbers sort by their real part, and then by the other.
        homes, k = np.arange(len(row)) + 1j * row, leaves.column
        stops = np.unique(np.r_[homes, k + 1j * row[k].clip(leaves.low, leaves.high)])
        column, value, ends = stops.real.astype(int), stops.imag, np.zeros((2, len(k)), complex)
        ends.real, ends.imag = k, [leaves.low, leaves.high]
        return Programme(
            leaves, gain, need - worst.sum(), column, value,
            length=np.abs(value - row[column]) / units[column],
            home=np.searchsorted(stops, homes),
            first=np.searchsorted(stops, ends[0]),
            last=np.searchsorted(stops, ends[1], "right") - 1,
            radius=radius, norm=norm,
        )  # fmt: skip

    def distance(self, choice: np.ndarray) -> float:
        return float(np.linalg.norm(self.length[choice], self.norm))

    def holds(self, choice: np.ndarray) -> np.ndarray:
        """Mark the leaves that a choice lies in."""
        return self._strays(choice)[1] == 0

    def _strays(self, choice: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        at = choice[self.leaves.column]
        is_out = (at < self.first) | (at > self.last)
        return is_out, np.bincount(self.leaves.leaf, is_out, len(self.gain))

    def _surplus(self, choice: np.ndarray, softness: float = 0) -> tuple[float, np.ndarray]:
        """Return the gain beyond the need, and how it changes if one column goes to each stop.

        With `softness`, a leaf counts by that factor for each limit that it is still away.
        """
        is_out, strays = self._strays(choice)
        leaf, size = self.leaves.leaf, len(self.value) + 1
        others = strays[leaf] - is_out
        weight = self.gain[leaf] * (softness**others if softness else others == 0)
        steps = np.bincount(self.first, weight, size) - np.bincount(self.last + 1, weight, size)
        within = steps.cumsum()[:-1]
        return self.gain[strays == 0].sum() - self.need, within - within[choice[self.column]]

    def searched(self, start: np.ndarray | None = None) -> np.ndarray | None:
        """Return a near choice that meets the need, by greedy moves of one column at a time."""
        is_allowed = np.ones(len(self.value), bool)
        best = self._climbed(self.home if start is None else start, is_allowed)
        if best is None or self.norm != 2:
            return best
        for k in np.argsort(-self.length[best], kind="stable")[:_RETRIES]:
            if best[k] != self.home[k]:
                start = np.where(np.arange(len(best)) == k, self.home, best)
                is_allowed = (self.column != k) | (self.length < self.length[best[k]])
                other = self._climbed(start, is_allowed)
                if other is not None and self.distance(other) < self.distance(best):
                    best = other
        return best

    def _climbed(self, choice: np.ndarray, is_allowed: np.ndarray) -> np.ndarray | None:
        choice, cost, tiny = choice.copy(), self.length**2, 1e-9 * self.gain.max(initial=0)
        is_priced = self.norm == 2 or self.radius == math.inf
        soft_moves = len(choice)
        for _ in range(_MOST_MOVES):
            surplus, change = self._surplus(choice)
            extra = cost - cost[choice[self.column]]
            if surplus >= 0:  # take back what can be spared
                saving = np.where((surplus + change >= 0) & (extra < 0), -extra, 0)
                if not saving.any():
                    return choice
                stop = (saving / (np.maximum(-change, 0) + tiny + 1e-300)).argmax()
            else:
                if not (change * is_allowed > tiny).any() and (soft_moves := soft_moves - 1) >= 0:
                    change = self._surplus(choice, softness=0.3)[1]
                if not (is_useful := change * is_allowed > tiny).any():
                    return None
                price = np.maximum(extra, 0) + 1e-12 * cost.max() + 1e-300 if is_priced else 1
                stop = (is_useful * np.minimum(change, tiny - surplus) / price).argmax()
            choice[self.column[stop]] = stop
        return None

    def rounded(self, stops: np.ndarray, share: float = 0.5) -> np.ndarray:
        """Return the choice that moves each column to its farthest stop with a z above `share`."""
        taken, choice = np.flatnonzero(stops > share), self.home.copy()
        taken = taken[np.argsort(self.length[taken], kind="stable")]
        choice[self.column[taken]] = taken
        return choice

    def solved(self, nodes: int, rejected: list[np.ndarray]) -> Answer:
        """Solve it in so many nodes of the search, or with 0 its linear relaxation.

        In l-infinity any solution will do. `rejected` holds choices on which the estimator kept
        its label, as it may in a tie. No choice with just the same leaves counts.
        """
        check_time()
        stops, count = len(self.value), len(self.gain)
        is_z = np.r_[np.ones(stops), np.zeros(count)]
        top = np.ones(stops + count)
        top[self.home] = 0
        size = self.gain.max(initial=0) or 1.0
        rows, most = [np.r_[np.zeros(stops), -self.gain / size]], [-self.need / size]
        for inside in map(self.holds, rejected):
            rows, most = [*rows, np.r_[np.zeros(stops), 2 * inside - 1]], [*most, inside.sum() - 1]
        options: dict[str, Any] = {"time_limit": time_left(), "node_limit": nodes or 1, **_HIGHS}
        if self.norm == 2:
            unit = min(self.radius, math.sqrt(stops) * self.length.max()) or 1
            squares = _SCALE * (self.length / unit) ** 2
            cost = np.r_[squares - squares[self._inward], np.zeros(count)]
            cutoff = _SCALE * (1 + _TOLERANCE)
            options |= {"mip_rel_gap": GAP} | ({"objective_bound": cutoff} if nodes else {})
        else:  # the gain guides the search, which ends at the first solution
            cost, options["mip_rel_gap"] = rows[0], math.inf
        limits = [self._structure, LinearConstraint(np.array(rows), ub=most)]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Unrecognized options")  # SciPy passes them on
            found = milp(
                cost, integrality=is_z * bool(nodes), bounds=(0, top), constraints=limits,
                options=options,
            )  # fmt: skip
        if found.status == _INFEASIBLE:
            return Answer(math.inf, None)
        chosen = None if found.x is None else found.x[:stops]
        least = found.mip_dual_bound if nodes else found.fun if found.success else None
        if self.norm != 2 or least is None or not least > _SCALE * _TOLERANCE:
            return Answer(0, chosen)
        bound = math.inf if least > cutoff else unit * math.sqrt(least / _SCALE - _TOLERANCE)
        return Answer(bound, chosen)

    @functools.cached_property
    def _inward(self) -> np.ndarray:
        """The next stop on the way home."""
        stops = np.arange(len(self.value))
        return stops - np.sign(stops - self.home[self.column])

    @functools.cached_property
    def _structure(self) -> LinearConstraint:
        """What makes z one point, and y leaves that hold it."""
        leaves, stops, count = self.leaves, len(self.value), len(self.gain)
        width, blocks, most = stops + count, [], []

        def ones(places: np.ndarray, size: int = width) -> Any:
            index = np.arange(len(places))
            return sparse.csr_array((np.ones(len(places)), (index, places)), (len(places), size))

        outer = np.flatnonzero(self._inward != self.home[self.column])
        blocks.append(ones(outer) - ones(self._inward[outer]))
        most.append(np.zeros(len(outer)))
        beside = np.r_[self.column, -1]  # so that neither end has a neighbour
        both = self.home[beside[self.home - 1] == beside[self.home + 1]]
        both = both[beside[both - 1] == beside[both]]
        blocks.append(ones(both - 1) + ones(both + 1))
        most.append(np.ones(len(both)))
        trees = leaves.tree.max(initial=0) + 1
        blocks.append(ones(leaves.tree, trees).T @ ones(stops + np.arange(count)))
        most.append(np.ones(trees))
        for end, way in ((self.first, 1), (self.last, -1)):
            binds = beside[end - way] == leaves.column  # some stop lies outside this end
            leaf, end = leaves.leaf[binds], end[binds]
            tree, stop = np.divmod(np.unique(leaves.tree[leaf] * stops + end), stops)
            # A row is a tree and a stop, and sums that tree's leaves that end there or farther in.
            columns, size = len(self.home), trees * len(self.home)
            own = ones(leaves.tree[leaf] * columns + self.column[end], size)
            i, j = (ones(tree * columns + self.column[stop], size) @ own.T).nonzero()
            i, j = (each[way * end[j] >= way * stop[i]] for each in (i, j))
            sums = sparse.csr_array((np.ones(len(i)), (i, stops + leaf[j])), (len(stop), width))
            is_away = way * stop > way * self.home[self.column[stop]]
            z = ones(np.where(is_away, stop, stop - way)) * np.where(is_away, -1, 1)[:, None]
            blocks.append(sums + z)
            most.append(1.0 - is_away)
        return LinearConstraint(sparse.vstack(blocks), ub=np.concatenate(most))
