"""A profile's runs in named parts, in the order of the claims that they settle."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from stablib.replication.study.grids import ComplexityGrid, Grid, MLPGrid, VGGGrid
from stablib.replication.study.regime_b import LEAST_TAU
from stablib.replication.study.sweeps import planned_runs
from stablib.training.runs import Run, VGGRun


@dataclass(frozen=True)
class Part:
    notebook: str
    settles: str


# Each notebook's first part is the least that it can be drawn from.
PARTS = {
    "headline": Part("05", "B, primary: a larger norm product and W after adversarial training"),
    "widths": Part("04", "A, primary: stability and co-stability rise with width"),
    "decay": Part("06", "B, primary: across decays, the norm product goes with the robust gap"),
    "confirmation": Part("05", "B, primary: the first pair again, on new seeds"),
    "radii": Part("05", "B: the norm product against the attack's radius"),
    "depths": Part("05", "B: the same at the other depths"),
    "sizes": Part("05", "B: the gaps and W against the sample size"),
    "map": Part("05", "what turns the sign of B's result"),
    "deep-mlps": Part("04", "A: the same at the other depths"),
    "sam": Part("04", "A: SAM steadies the co-stability"),
    "fixed-epochs": Part("04", "A: the trends, when every width trains equally long"),
    "networks": Part("04", "A, full version: Heaviside MLPs and CNNs"),
    "wide-mlps": Part("04", "A: the widths that take a CPU longest, and saturation"),
    "other-data": Part("05", "B: the same on CIFAR-100, for its Table 3"),
    "law": Part("02", "A: the law of robustness"),
}


def parts_of(notebook: str, grid: Grid) -> dict[str, list[Run]]:
    """Put each of the notebook's runs in one part. Notebook 3 has those of notebook 4."""
    names = [name for name, part in PARTS.items() if part.notebook == notebook.replace("3", "4")]
    chosen: dict[str, Collection[Run]] = {}
    if isinstance(grid, ComplexityGrid):
        first = [run for run in grid.runs() if run.dataset == grid.datasets[0]]
        largest = [run for run in grid.largest_runs() if run in first]
        # The claim on depths is judged at the one size that all of them have.
        shared = [run for run in first if run.n == largest[-1].n]
        chosen = {"headline": grid.headline_runs(), "depths": largest + shared, "sizes": first}
        chosen |= {"map": grid.map_runs(), "radii": grid.radius_runs()}
        chosen |= {"confirmation": grid.confirmation_runs()}
    elif isinstance(grid, MLPGrid):
        own = dict(grid.parts())
        small = [run for run in grid.runs() if run.width in own[run.dataset].small_widths()]
        main = [run for run in grid.main_runs() if run in small]
        chosen = {"widths": [run for run in main if run.depth == own[run.dataset].depths[0]]}
        chosen |= {"deep-mlps": main, "sam": small}
        chosen |= {"fixed-epochs": grid.fixed_runs(), "networks": grid.network_runs()}
    parts: dict[str, list[Run]] = {name: [] for name in names}
    for run in planned_runs(notebook, grid):
        parts[next(name for name in names if run in chosen.get(name, [run]))].append(run)
    return {name: runs for name, runs in parts.items() if runs}


def wanted_runs(notebook: str, grid: Grid, only: Collection[str]) -> list[Run]:
    """Return those of these parts, or of all, and always those of the first part."""
    parts = list(parts_of(notebook, grid).items())
    return [
        r for k, (name, runs) in enumerate(parts) if not k or not only or name in only for r in runs
    ]


def obstacles(notebook: str, grid: Grid) -> Iterator[str]:
    """Yield what will keep the grid from a verdict, however its runs turn out."""
    if notebook not in ("04", "05", "06") or not isinstance(grid, MLPGrid | VGGGrid):
        return
    runs = grid.runs()
    if len({run.seed for run in runs}) < 2:
        yield "one seed gives no interval, so every verdict would be inconclusive; add seeds"
    if isinstance(grid, MLPGrid):
        if len({run.width for run in runs if run.width >= 128}) < 2:
            yield "its claims need two widths of at least 128, so they would not be tested"
        if grid.target_accuracy < 0.99:
            yield "its claims need 99% training accuracy, and target_accuracy stops short of that"
    elif short := [r for r in runs if isinstance(r, VGGRun) and 0 < r.tau < LEAST_TAU]:
        yield f"{len(short)} of {len(runs)} runs have τ < {LEAST_TAU}, and would test nothing"
