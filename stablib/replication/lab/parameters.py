"""A notebook's parameters, checked and laid over its profile."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from stablib.engine.progress import say
from stablib.experiments.settings import Settings, names_of, overridden, reject_unknown
from stablib.replication.study.datasets import facts_of
from stablib.replication.study.grids import (
    ComplexityGrid,
    DataGrid,
    Grid,
    LawGrid,
    MLPGrid,
    VGGGrid,
)
from stablib.replication.study.parts import PARTS
from stablib.replication.study.profiles import default_grid
from stablib.replication.study.sweeps import planned_runs
from stablib.training.data import DATASETS, is_own
from stablib.training.runs import MLPRun, VGGRun

# These hold for every data set alike, since one table measures them all.
UNIFORM = {
    *("datasets", "per_dataset", "per_depth", "epsilon", "test_steps", "target_accuracy"),
    *("points", "protocol_points", "local_points", "strong_points", "other_points", "train_share"),
    *("certified_points", "check_points", "proof_points", "distance_points"),
    *("map_sizes", "map_taus", "map_rates", "map_steps", "map_short_recipe"),
    *("confirmation_seeds", "confirmation", "radii"),
}
MOST_VALUES = 10**9  # weights of a network, or numbers in one draw of samples


def parameter_names(notebook: str) -> list[str]:
    return names_of(Settings, default_grid(notebook, "quick"))


def resolve(notebook: str, values: Mapping[str, Any]) -> tuple[Settings, Grid]:
    """Check the values and lay them over the profile. None leaves the profile's value."""
    settings = overridden(Settings(), values)
    reject_unknown(settings.only, list(PARTS), "part")
    default = default_grid(notebook, settings.profile)
    grid = overridden(default, values)
    if isinstance(grid, VGGGrid):
        grid = _with_own_paths(_step_following(grid, default, values))
    if isinstance(grid, DataGrid):
        grid = replace(grid, per_dataset=_exceptions(grid, "per_dataset", values))
    if isinstance(grid, MLPGrid) and values.get("widths") is not None:
        grid = _proof_within_widths(grid) if values.get("proof_widths") is None else grid
    if isinstance(grid, ComplexityGrid):
        grid = replace(grid, per_depth=_exceptions(grid, "per_depth", values))
        if values.get("weight_decay") is not None and values.get("least_tau") is None:
            grid = replace(grid, least_tau=0)  # a decay that the user chose is not raised
    images = [name for name, facts in DATASETS.items() if len(facts.shape) == 3]
    for name in (*getattr(grid, "datasets", ()), *getattr(grid, "per_dataset", ())):
        if name not in images and not (is_own(name) and isinstance(grid, VGGGrid)):
            raise ValueError(
                f"there is no image data set {name!r}; choose from {images}. Notebooks 5 and 6 "
                "also take the path of your own."
            )
    if isinstance(grid, LawGrid) and grid.draws * max(grid.dimensions) > MOST_VALUES:
        raise ValueError(f"draws × dimensions may be at most {MOST_VALUES:,}; lower one of them")
    if isinstance(grid, ComplexityGrid):
        grid = _with_confirmation(grid, default, values)
    runs = planned_runs(notebook, grid)  # building the runs checks each one
    if any(
        isinstance(r, VGGRun) and r.attack_steps * r.step_size < 0.999 * r.epsilon for r in runs
    ):
        say("Warning: attack_steps × step_size is under epsilon, so training meets a weaker attack")
    for run in runs:
        if isinstance(run, MLPRun) and (run.depth - 1) * run.width**2 > MOST_VALUES:
            raise ValueError(f"{run} has over {MOST_VALUES:,} weights; lower widths or depths")
        size = math.inf if settings.redraw else facts_of(run.dataset).size
        if run.n is not None and not 2 <= run.n <= size:
            raise ValueError(f"{run.dataset} allows 2 to {size} training samples, not {run.n}")
    return settings, grid


def _step_following(grid: VGGGrid, default: Any, values: Mapping[str, Any]) -> VGGGrid:
    """The profile's step would fall short of a larger ε, and train against a part of it."""
    if values.get("step_size") is not None:
        return grid
    return replace(grid, step_size=default.step_size * (grid.epsilon / default.epsilon))


def _with_confirmation(grid: ComplexityGrid, default: Any, values: Mapping[str, Any]) -> Grid:
    """The profile confirms its own first pair. Another pair has no confirmation unless asked."""
    is_asked = any(values.get(name) is not None for name in ("confirmation_seeds", "confirmation"))
    if not is_asked and grid.headline_runs() != default.headline_runs():
        return replace(grid, confirmation_seeds=(), confirmation={})
    if repeated := set(grid.confirmation_seeds) & set(grid.seeds):
        raise ValueError(f"confirmation_seeds must be new, but seeds has {sorted(repeated)} too")
    return replace(grid, confirmation=_changes(grid, grid.confirmation))


def _with_own_paths(grid: VGGGrid) -> VGGGrid:
    def marked(name: str) -> str:
        is_folder = name not in DATASETS and not is_own(name) and Path(name).is_dir()
        return f"./{name}" if is_folder else name

    per_dataset = {marked(name): own for name, own in grid.per_dataset.items()}
    return replace(grid, datasets=tuple(map(marked, grid.datasets)), per_dataset=per_dataset)


def _proof_within_widths(grid: MLPGrid) -> MLPGrid:
    """The profile's proof must not train widths that the user has left out."""
    per_dataset = {name: dict(own) for name, own in grid.per_dataset.items()}
    for own in per_dataset.values():
        if not set(own.get("proof_widths", ())) <= set(own.get("widths", grid.widths)):
            del own["proof_widths"]
    return replace(grid, per_dataset=per_dataset)


def _exceptions(grid: Grid, kind: str, values: Mapping[str, Any]) -> dict[Any, dict[str, Any]]:
    """Checked and parsed. The profile's own give way to a value that the user set for all."""
    own, exceptions = values.get(kind) is not None, {}
    for case, given in getattr(grid, kind).items():
        changes = _changes(grid, given)
        exceptions[case] = {k: v for k, v in changes.items() if own or values.get(k) is None}
    return exceptions


def _changes(grid: Grid, given: Mapping[str, Any]) -> dict[str, Any]:
    reject_unknown(given, [name for name in names_of(grid) if name not in UNIFORM])
    return {key: getattr(overridden(grid, given), key) for key in given}
