"""What a notebook runs. Every field is a notebook parameter; `profiles` gives the values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from decimal import ROUND_CEILING, Context, Decimal
from itertools import product
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from stablib.training.runs import MLPRun, Run, VGGRun, batch_starts

Counts = Annotated[tuple[PositiveInt, ...], Field(min_length=1)]
Names = Annotated[tuple[str, ...], Field(min_length=1)]
Amounts = Annotated[tuple[PositiveFloat, ...], Field(min_length=1)]
SAM_RADIUS = {"none": 0.0, "sam": 0.05, "asam": 0.5}  # the defaults of the SAM and ASAM papers
# The map's starting point: a recipe that fits quickly, and in which decay hardly acts.
SHORT_RECIPE: dict[str, Any] = {"sizes": (800,), "epochs": 50, "batch_size": 50, "lr": 0.01}


@dataclass(frozen=True, kw_only=True)
class Grid:
    drops_repeats: ClassVar[bool] = True  # a repeated width or seed would count a run twice

    seeds: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] = (0,)

    def runs(self) -> Sequence[Run]:
        return []


@dataclass(frozen=True, kw_only=True)
class ToyGrid(Grid):
    resolution: Annotated[int, Field(ge=50)] = 600  # grid points along each axis


@dataclass(frozen=True, kw_only=True)
class LawGrid(Grid):
    """Notebook 2: concentration, and one-hidden-layer networks that interpolate noisy labels."""

    datasets: Names
    dimensions: Counts = (4, 16, 64, 256)
    draws: PositiveInt = 20_000
    n: PositiveInt = 256
    widths: Counts = (8, 16, 32, 64, 128, 256)
    epochs: PositiveInt = 1000

    def runs(self) -> list[Run]:
        plain = MLPRun(dataset="noisy_sphere", depth=1, batch_norm=False, target_accuracy=1.0)
        base = replace(plain, n=self.n, batch_size=self.n, lr=0.03, epochs=self.epochs)
        return [replace(base, width=w, seed=seed) for w, seed in product(self.widths, self.seeds)]


@dataclass(frozen=True, kw_only=True)
class DataGrid(Grid):
    datasets: Names
    per_dataset: dict[str, dict[str, Any]] = field(default_factory=dict)  # exceptions to the fields
    draw_subsets: bool = False  # each seed trains on a subset of its own

    def parts(self) -> list[tuple[str, Self]]:
        """Return each data set with the grid that applies to it."""
        return [(name, replace(self, **self.per_dataset.get(name, {}))) for name in self.datasets]


@dataclass(frozen=True, kw_only=True)
class MLPGrid(DataGrid):
    """Notebooks 3 and 4."""

    depths: Counts = (4, 8)
    widths: Counts
    n: PositiveInt | None = None
    epochs: PositiveInt
    batch_size: PositiveInt = 256
    lr: PositiveFloat = 1e-3
    target_accuracy: PositiveFloat = 0.99
    exact_statistics: bool = False  # for BatchNorm, in place of its running averages
    sam: bool = False
    asam: bool = False
    compare_sam: bool = False  # also train the first depth with SAM switched the other way
    fixed_epochs: NonNegativeInt = 0  # of a control that does not stop at the target; 0 for none
    networks: tuple[Literal["step", "cnn"], ...] = ()  # also train these, at the first depth
    cnn_samples: PositiveInt | None = None  # replaces `n` for the CNNs
    other_seeds: PositiveInt | None = None  # how many seeds these and the later depths get
    other_max_width: PositiveInt | None = None  # of that control and those networks
    points: PositiveInt | None = None  # attacked per split; None for all
    protocol_points: PositiveInt | None = None  # the same for the paper's slower protocol
    local_points: PositiveInt = 100  # certified locally per split, which costs far more
    train_share: Annotated[float, Field(gt=0, le=1)] = 1.0  # of those, on the training split
    check_points: PositiveInt = 50  # test points that are searched again at high effort
    # The first is attacked and the others are certified, to prove that they are more stable.
    proof_widths: tuple[PositiveInt, ...] = ()
    proof_points: PositiveInt = 1000

    @property
    def sharpness(self) -> str:
        return "asam" if self.asam else "sam" if self.sam else "none"

    def runs(self) -> list[Run]:
        return self.main_runs() + self.control_runs()

    def main_runs(self) -> list[Run]:
        return [r for name, g in self.parts() for r in g._runs(name, g.depths, g.sharpness)]

    def control_runs(self) -> list[Run]:
        return [
            run
            for name, g in self.parts()
            if g.compare_sam
            for run in g._runs(name, g.depths[:1], "sam" if g.sharpness == "none" else "none")
        ]

    def fixed_runs(self) -> list[MLPRun]:
        return [
            replace(run, epochs=g.fixed_epochs, to_the_cap=True)
            for name, g in self.parts()
            if g.fixed_epochs
            for run in g._reduced()._runs(name, g.depths, g.sharpness)
        ]

    def network_runs(self) -> list[MLPRun]:
        runs = []
        for name, g in self.parts():
            for network in g.networks:
                own = replace(g._reduced(), n=g.cnn_samples or g.n if network == "cnn" else g.n)
                runs += [replace(r, network=network) for r in own._runs(name, g.depths[:1], "none")]
        return runs

    def proof_runs(self) -> list[MLPRun]:
        return [
            run
            for name, g in self.parts()
            for run in g._reduced(g.proof_widths)._runs(name, g.depths[:1], g.sharpness)
        ]

    def small_widths(self) -> tuple[int, ...]:
        most = max(self.other_max_width or math.inf, min(self.widths))
        return tuple(width for width in self.widths if width <= most)

    def _reduced(self, widths: tuple[int, ...] | None = None) -> Self:
        widths = self.small_widths() if widths is None else widths
        return replace(self, widths=widths, seeds=self.seeds[: self.other_seeds])

    def _runs(self, dataset: str, depths: tuple[int, ...], sharpness: str) -> list[MLPRun]:
        shared = _fields(self, "n", "epochs", "batch_size", "lr", "target_accuracy")
        shared |= {"dataset": dataset, "sharpness": sharpness, "rho": SAM_RADIUS[sharpness]}
        shared["draw_subset"] = self.draw_subsets and self.n is not None
        shared["exact_statistics"] = self.exact_statistics
        return [
            MLPRun(depth=depth, width=width, seed=seed, **shared)
            for depth, width in product(depths, self.widths)
            for seed in self.seeds[: None if depth == self.depths[0] else self.other_seeds]
        ]


@dataclass(frozen=True, kw_only=True)
class VGGGrid(DataGrid):
    """Notebooks 5 and 6. The defaults are paper B's protocol."""

    depths: Counts = (11, 13, 16, 19)
    width: PositiveFloat = 1.0
    sizes: Counts = (10_000, 20_000, 30_000, 40_000, 50_000)
    epochs: PositiveInt = 200
    batch_size: PositiveInt = 128
    lr: PositiveFloat = 0.1
    weight_decay: NonNegativeFloat = 5e-4
    augment: bool = False
    epsilon: PositiveFloat = 8 / 255
    step_size: PositiveFloat = 2 / 255  # in training; testing steps by epsilon / 4
    attack_steps: PositiveInt = 20
    test_steps: PositiveInt = 40
    points: PositiveInt | None = None  # attacked per split; None for all
    strong_points: PositiveInt = 1000  # test points given to `robust_error`
    distance_points: NonNegativeInt = 500  # per split, whose distance to the boundary is searched
    xavier: bool = False
    clean_passes: NonNegativeInt = 0

    def runs(self) -> list[VGGRun]:
        return [r for name, g in self.parts() for d in g.depths for r in g._pairs(name, d, g.sizes)]

    def run(
        self, name: str, depth: int, n: int, seed: int, *, adversarial: bool, decay: float
    ) -> VGGRun:
        shared = _fields(self, "width", "epochs", "batch_size", "lr", "augment", "xavier")
        shared["draw_subset"] = self.draw_subsets
        if adversarial:
            shared |= _fields(self, "epsilon", "step_size", "attack_steps", "clean_passes")
        return VGGRun(dataset=name, depth=depth, n=n, seed=seed, weight_decay=decay, **shared)

    def _pairs(self, name: str, depth: int, sizes: Sequence[int]) -> list[VGGRun]:
        return [
            self.run(name, depth, n, seed, adversarial=adversarial, decay=self.weight_decay)
            for n, seed, adversarial in product(sizes, self.seeds, (False, True))
        ]


@dataclass(frozen=True, kw_only=True)
class ComplexityGrid(VGGGrid):
    """Notebook 5: the pairs, and a map that varies n, τ and the rate at a fixed number of steps."""

    per_depth: dict[int, dict[str, Any]] = field(default_factory=dict)  # as `per_dataset`
    least_tau: NonNegativeFloat = 0.0  # a run too short for its decay to act this far gets more
    other_points: PositiveInt | None = None  # replaces `points` on all but the headline pair
    certified_points: NonNegativeInt = 0  # training points of the headline pair, for Corollary 8
    map_sizes: tuple[PositiveInt, ...] = ()  # empty for no map
    map_taus: Amounts = (0.02, 1, 4)
    map_rates: Amounts = (0.01, 0.1)
    map_steps: PositiveInt = 3200
    map_short_recipe: bool = False
    confirmation_seeds: tuple[NonNegativeInt, ...] = ()  # repeat the first pair on these
    confirmation: dict[str, Any] = field(default_factory=dict)  # with these changes to its recipe
    radii: tuple[PositiveFloat, ...] = ()  # also train its adversarial network against these

    def runs(self) -> list[VGGRun]:
        runs = [run for name, depth, g in self._cells() for run in g._pairs(name, depth, g.sizes)]
        return runs + self.confirmation_runs()

    def largest_runs(self) -> list[VGGRun]:
        runs = [r for name, d, g in self._cells() for r in g._pairs(name, d, [max(g.sizes)])]
        return runs + self.confirmation_runs()

    def confirmation_runs(self) -> list[VGGRun]:
        name, depth, g = self._cells()[0]
        g = replace(replace(g, **self.confirmation), seeds=self.confirmation_seeds)
        return g._pairs(name, depth, [max(g.sizes)])

    def radius_runs(self) -> list[VGGRun]:
        """The attack's steps shrink with its radius."""
        return [
            replace(run, epsilon=radius, step_size=run.step_size * radius / run.epsilon)
            for run in self.headline_runs()
            if run.epsilon
            for radius in self.radii
        ]

    def headline_runs(self) -> list[VGGRun]:
        name, depth, g = self._cells()[0]
        return g._pairs(name, depth, [max(g.sizes)])

    def map_runs(self) -> list[VGGRun]:
        name, depth, g = self._cells()[0]
        g, runs = replace(g, least_tau=0), []
        if self.map_sizes and self.map_short_recipe:
            short = replace(g, **SHORT_RECIPE)
            runs += short._pairs(name, depth, short.sizes)
        for n, rate, tau in product(self.map_sizes, self.map_rates, self.map_taus):
            epochs = math.ceil(self.map_steps / max(1, len(batch_starts(n, g.batch_size))))
            pairs = replace(g, epochs=epochs, lr=rate)._pairs(name, depth, [n])
            runs += [_with_tau(run, tau) for run in pairs]
        return runs

    def _cells(self) -> list[tuple[str, int, Self]]:
        """Return each data set and depth, with the grid that applies to them."""
        return [
            (name, depth, replace(g, **g.per_depth.get(depth, {})))
            for name, g in self.parts()
            for depth in g.depths
        ]

    def _pairs(self, name: str, depth: int, sizes: Sequence[int]) -> list[VGGRun]:
        runs = super()._pairs(name, depth, sizes)
        return [_with_tau(r, self.least_tau) if r.tau < self.least_tau else r for r in runs]


@dataclass(frozen=True, kw_only=True)
class DecayGrid(VGGGrid):
    """Notebook 6: with and without decay at every size, and a sweep at the largest."""

    decays: Amounts
    standard_sweep: bool = True  # sweep standard training too

    def runs(self) -> list[VGGRun]:
        """Seed by seed, so that a whole curve exists early."""
        runs = []
        for name, g in self.parts():
            cells = [(n, True, decay) for n in g.sizes for decay in (0.0, g.weight_decay)]
            trainings = (True, False) if g.standard_sweep else (True,)
            cells += product([max(g.sizes)], trainings, g.decays)
            for depth, seed, (n, adversarial, decay) in product(g.depths, g.seeds, cells):
                runs.append(g.run(name, depth, n, seed, adversarial=adversarial, decay=decay))
        return list(dict.fromkeys(runs))


def _with_tau(run: VGGRun, tau: float) -> VGGRun:
    """The decay is rounded up to three digits, so that no key hangs on the last bit of a sum."""
    exact = Decimal(f"{tau / replace(run, weight_decay=1).tau:.9g}")
    return replace(run, weight_decay=float(Context(3, ROUND_CEILING).plus(exact)))


def _fields(grid: Grid, *names: str) -> dict[str, Any]:
    return {name: getattr(grid, name) for name in names}
