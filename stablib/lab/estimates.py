"""About how long a run will take on this machine, from a few real steps of it."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pandas as pd
import torch

from stablib.experiments.jobs import Measurement
from stablib.lab.datasets import facts_of
from stablib.lab.tables import PUBLISHED
from stablib.training.data import DATASETS, Data, Split
from stablib.training.loop import autotuning, start_training
from stablib.training.runs import MLPRun, Run, VGGRun

_GPU_BURST = 4  # steps
# Roughly the passes there and back that each measurement makes for one point of a split.
PASSES: dict[str, Callable[[dict[str, Any]], float]] = {
    "gaps_and_norms": lambda given: 2 * given["steps"],
    "complexity_bounds": lambda given: given["steps"],
    "attack_comparison": lambda given: given["steps"] + 300,
    "strongest_gaps": lambda given: 1000,
    "both_targets": lambda given: 4 * 20,
    "stability": lambda given: 2 * 120,
    "two_measures": lambda given: 120,
    "high_effort": lambda given: 2000,
    "accuracy_curves": lambda given: 120,
    "l2_distances": lambda given: 2 * 120,
    "linf_distances": lambda given: 2 * 400,
    "tightest_distances": lambda given: 2000 if given["side"] == "upper" else 1e5,
    "radius_grid_protocol": lambda given: 2 * 300,
}


def measuring_seconds(run: Run, measurement: Measurement, device: torch.device) -> float:
    given, facts = measurement.settings, facts_of(run.dataset)
    points = min(given.get("points") or given.get("train_points") or math.inf, run.n or facts.size)
    passes = points * PASSES.get(measurement.name, lambda _: 1)(given) + (run.n or facts.size)
    # A local certificate multiplies a few matrices of the layer's size, where a pass has a vector.
    local = points if measurement.name == "accuracy_curves" else 2 * given.get("local_points", 0)
    passes += 3 * run.width * local
    passes *= len(getattr(run, "snapshots", ())) if measurement.over_epochs else 1
    plain: dict[str, Any] = (
        {"sharpness": "none", "rho": 0}
        if isinstance(run, MLPRun)
        else {"epsilon": 0, "step_size": 0, "attack_steps": 0}
    )
    one_step = replace(_one_epoch(run), n=run.batch_size, mixed_precision=False, **plain)
    return 0.6 * passes * training_seconds(one_step, device) / run.batch_size


def training_seconds(run: Run, device: torch.device) -> float:
    facts = facts_of(run.dataset)
    steps = _usual_epochs(run) * math.ceil((run.n or facts.size) / run.batch_size)
    # Settings that leave the cost of a step alone are blanked, so that runs share a timing.
    probe = replace(_one_epoch(run), n=None, seed=0, dataset=_first_alike(run.dataset))
    if not isinstance(probe, VGGRun):
        return steps * _step_seconds(probe, device)
    probe = replace(probe, weight_decay=5e-4, lr=0.1, draw_subset=False)
    if device.type == "cuda" or probe.attack_steps <= 3:  # else a whole step is too long to time
        return steps * _step_seconds(probe, device)
    one, three = (_step_seconds(replace(probe, attack_steps=k), device) for k in (1, 3))
    return steps * (one + max(three - one, 0) * (probe.attack_steps - 1) / 2)


def _one_epoch(run: Run) -> Run:
    return replace(replace(run, snapshots=()) if isinstance(run, VGGRun) else run, epochs=1)


def _usual_epochs(run: Run) -> float:
    """An MLP stops at its target, long before the cap: when the nearest published one did."""
    if not isinstance(run, MLPRun) or run.to_the_cap or run.n or run.epochs == 1:
        return run.epochs
    known = pd.read_csv(PUBLISHED / "tables" / "mlp_runs.csv")
    known = known[known["dataset"] == facts_of(run.dataset).title]
    nearest = known.loc[(known["width"] - run.width).abs().nsmallest(1).index, "epochs"]
    return min([run.epochs, *nearest])


def _first_alike(dataset: str) -> str:
    shape = facts_of(dataset).shape
    return next((name for name, facts in DATASETS.items() if facts.shape == shape), dataset)


@functools.cache
def _step_seconds(run: Run, device: torch.device) -> float:
    """Real training steps on random pixels, so that nothing need be downloaded first."""
    facts, generator = facts_of(run.dataset), torch.Generator(device).manual_seed(0)
    shape = (facts.shape[0], *(max(size, run.side or 0) for size in facts.shape[1:]))
    x = torch.rand(run.batch_size, *shape, generator=generator, device=device, dtype=run.dtype)
    batch = Split(x, torch.arange(run.batch_size, device=device) % facts.classes)
    trainer = start_training(run, Data(run.dataset, batch, batch, facts.classes))
    times: list[float] = []
    # A GPU's first steps choose its kernels. After them it works while the host goes on, as in
    # training, so only the last step of a burst is waited for.
    burst = _GPU_BURST if x.is_cuda else 1
    with autotuning():
        while len(times) < 3 and (x.is_cuda or sum(times) < 1):
            started = time.perf_counter()
            float([trainer.step(batch.x, batch.y, generator) for _ in range(burst)][-1])
            times.append((time.perf_counter() - started) / burst)
    return min(times)


def duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} s"
