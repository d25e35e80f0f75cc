"""The result tables of each notebook: which runs, and what is measured on them.

They are planned together so that a run gets all its measurements while its weights are at hand.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from stablib import measurements
from stablib.experiments.jobs import Job, Measurement, Rows
from stablib.measurements import controls, distances
from stablib.replication.study.grids import (
    ComplexityGrid,
    DecayGrid,
    Grid,
    LawGrid,
    MLPGrid,
    VGGGrid,
)
from stablib.replication.study.tables import Source
from stablib.training.runs import Run


@dataclass(frozen=True)
class Sweep:
    """The rows of one table: a measurement of each run, or a reading of its training record.

    Attributes:
        kind: "joined" tables are read side by side, so a run's rows in all of them come from one
            training. A "separate" table is read alone, and a run may be trained again for it. A
            "bonus" table is separate too, but gets only the runs whose weights are at hand.
        settings: fields of the run that become columns, besides the usual ones.
    """

    runs: Sequence[Run]
    source: Source
    exceptions: Mapping[Run, Source] = field(default_factory=dict)
    kind: Literal["joined", "separate", "bonus"] = "joined"
    settings: tuple[str, ...] = ()

    def source_of(self, run: Run) -> Source:
        return self.exceptions.get(run, self.source)


def history(job: Job) -> Rows:
    """Return a row for each epoch."""
    return job.entry.record().get("history", [])


def norm_curves(job: Job) -> Rows:
    """Return each layer's folded norm, before training and at the epochs that noted it."""
    start = job.entry.record().get("start", {})
    lines = [line for line in (start, *history(job)) if "norm_1" in line]
    rows = [{k: v for k, v in line.items() if k not in ("loss", "seconds")} for line in lines]
    return rows or [{"epoch": None}]  # a run that was stored without them


def planned(notebook: str, grid: Grid) -> dict[str, Sweep]:
    """Return each table's sweep. Runs are trained in the order in which they first appear."""
    match grid:
        case LawGrid():
            sweeps = {
                "law_fits": _of(grid.runs(), measurements.accuracies),
                "law": _of(grid.runs(), measurements.stability, points=128, local_points=128),
            }
        case MLPGrid() if notebook == "03":
            sweeps = {
                "mlp_history": Sweep(grid.main_runs(), history),
                "mlp_runs": _of(grid.runs(), measurements.accuracies),
            }
        case MLPGrid():
            sweeps = _stability(grid)
        case DecayGrid():
            sweeps = {
                "decay_runs": _of(grid.runs(), measurements.gaps_and_norms, **_attack(grid)),
                "decay_distances": _vgg_distances(grid.runs(), grid),
            }
        case ComplexityGrid():
            sweeps = _complexity(grid)
        case _:
            sweeps = {}
    return {name: sweep for name, sweep in sweeps.items() if sweep.runs}


def planned_runs(notebook: str, grid: Grid) -> list[Run]:
    return list(dict.fromkeys(r for sweep in planned(notebook, grid).values() for r in sweep.runs))


def _stability(grid: MLPGrid) -> dict[str, Sweep]:
    runs, others = grid.main_runs(), grid.network_runs()
    shown = [  # the first seed of the first depth
        run
        for name, g in grid.parts()
        for run in runs
        if (run.dataset, run.depth, run.seed) == (name, g.depths[0], g.seeds[0])
    ]
    widest = {name: max(g.small_widths()) for name, g in grid.parts()}
    curves = [run for run in shown if run.width == widest[run.dataset]]
    compared = {(run.dataset, run.depth, run.width) for run in grid.control_runs()}
    twins = [run for run in grid.runs() if (run.dataset, run.depth, run.width) in compared]
    share = {"train_share": grid.train_share}
    budget = {"points": grid.points, "local_points": grid.local_points} | share
    short = Measurement(measurements.radius_grid_protocol, {"points": grid.protocol_points} | share)
    full = Measurement(short.function, short.settings | {"radii": measurements.FULL_RADII})
    both = Measurement(controls.two_measures, {"points": grid.points})
    check = Measurement(controls.high_effort, {"points": grid.check_points})
    own = dict(grid.parts())
    first_depth = [run for run in runs if run.depth == own[run.dataset].depths[0]]
    bracket = Measurement(controls.co_stability_bracket, {"points": grid.points})
    counts = {"points": grid.points, "local_points": grid.local_points}
    each_point = Measurement(distances.l2_distances, counts)
    steps = [run for run in others if run.network == "step"]
    throughout = Measurement(controls.high_effort, {"points": grid.protocol_points})
    return {
        "stability": _of(runs, measurements.stability, **budget),
        "stability_sam": Sweep(twins, both),
        "radius_grid": Sweep(runs, short),
        "radius_grid_full": Sweep(runs, full),
        "high_effort": Sweep(runs, check),
        "batch_norm": _of(runs, measurements.batch_norm_readings, points=grid.points),
        "weight_norms": _of(runs, controls.weight_norms),
        "boundary_images": _of(shown, measurements.boundary_images, count=8),
        "accuracy_curves": _of(curves, measurements.accuracy_curves, points=2 * grid.local_points),
        "fixed_epochs": Sweep(grid.fixed_runs(), both),
        # On the protocol's points, so that the two can be set side by side.
        "networks": _of(others, controls.two_measures, points=grid.protocol_points),
        "networks_radius_grid": Sweep(others, full),
        "networks_high_effort": Sweep(others, check),
        "co_stability": Sweep(first_depth, bracket, kind="separate"),
        "mlp_distances": Sweep(runs, each_point, kind="bonus"),
        "fixed_distances": Sweep(grid.fixed_runs(), each_point, kind="bonus"),
        "steps_high_effort": Sweep(steps, throughout, kind="separate"),
        "proof": _proof(grid),
    }


def _proof(grid: MLPGrid) -> Sweep:
    def side(name: str) -> Measurement:
        settings = {"points": grid.proof_points, "side": name}
        return Measurement(distances.tightest_distances, settings)

    runs, own = grid.proof_runs(), dict(grid.parts())
    narrow = [run for run in runs if run.width == own[run.dataset].proof_widths[0]]
    return Sweep(runs, side("lower"), dict.fromkeys(narrow, side("upper")), kind="separate")


def _complexity(grid: ComplexityGrid) -> dict[str, Sweep]:
    runs, attack = grid.runs(), _attack(grid)
    largest = [run for run in grid.largest_runs() if run.training == "adversarial"]
    strong = attack | {"steps": 40, "points": grid.strong_points}
    fewer = attack | {"points": grid.other_points or grid.points}

    headline, radii = grid.headline_runs(), grid.radius_runs()
    exceptions = {run: attack for run in runs if run.n == headline[0].n}
    exceptions |= {run: attack | {"epsilon": run.epsilon} for run in radii}
    # γ is a percentile of all the training images, and after standard training it needs no attack.
    exceptions |= {r: attack | {"points": None} for r in grid.confirmation_runs() if r.epsilon}

    def attacked(runs: Sequence[Run], function: Callable[..., Rows]) -> Sweep:
        own: dict[Run, Source] = {run: Measurement(function, s) for run, s in exceptions.items()}
        return Sweep(runs, Measurement(function, fewer), own)

    return {
        "vgg_norms": Sweep(headline + grid.confirmation_runs() + grid.map_runs(), norm_curves),
        "vgg_runs": attacked(runs, measurements.gaps_and_norms),
        "vgg_radii": replace(attacked(radii, measurements.gaps_and_norms), settings=("epsilon",)),
        "vgg_distances": _vgg_distances(runs + radii, grid),
        "vgg_map": attacked(grid.map_runs(), measurements.gaps_and_norms),
        "vgg_attacks": _of(largest, measurements.attack_comparison, **strong),
        "vgg_bounds": attacked(largest, measurements.complexity_bounds),
    }


def _vgg_distances(runs: Sequence[Run], grid: VGGGrid) -> Sweep:
    search = Measurement(distances.linf_distances, {"points": grid.distance_points})
    return Sweep(runs if grid.distance_points else [], search, kind="bonus", settings=("epsilon",))


def _attack(grid: VGGGrid) -> dict[str, Any]:
    return {"epsilon": grid.epsilon, "steps": grid.test_steps, "points": grid.points}


def _of(runs: Sequence[Run], function: Callable[..., Rows], **settings: Any) -> Sweep:
    return Sweep(runs, Measurement(function, settings))
