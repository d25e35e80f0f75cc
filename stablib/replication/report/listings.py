"""Two tables for the terminal: what a command would train, and what the store holds."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import torch

from stablib.engine.progress import say
from stablib.experiments.jobs import Measurement
from stablib.experiments.store import Store, open_store
from stablib.replication.lab.session import Lab
from stablib.replication.study.datasets import facts_of
from stablib.replication.study.parts import PARTS, obstacles, parts_of, wanted_runs
from stablib.replication.study.sweeps import planned
from stablib.replication.study.tables import SETTLED
from stablib.training.data import DATASETS, Data, Split, needs_download
from stablib.training.loop import autotuning, start_training
from stablib.training.runs import MLPRun, Run, VGGRun, run_from

_GPU_BURST = 4  # steps
# Roughly the passes there and back that each measurement makes for one point of a split.
PASSES: dict[str, Callable[[dict[str, Any]], float]] = {
    "gaps_and_norms": lambda given: 2 * given["steps"],
    "complexity_bounds": lambda given: given["steps"],
    "attack_comparison": lambda given: given["steps"] + 300,
    "margin_brackets": lambda given: 1e5,
    "stability": lambda given: 2 * 120,
    "two_measures": lambda given: 120,
    "high_effort": lambda given: 2000,
    "accuracy_curves": lambda given: 120,
    "l2_distances": lambda given: 2 * 120,
    "linf_distances": lambda given: 2 * 400,
    "tightest_distances": lambda given: 2000 if given["side"] == "upper" else 1e5,
    "radius_grid_protocol": lambda given: 2 * 300,
}


def dry_run(labs: Sequence[Lab]) -> str:
    """List these notebooks' runs, their state in the store, and the time that each part needs."""
    store = open_store(labs[0].settings.store_dir, create=False)
    device, trained, rows = labs[0].local_device, set[Run](), []
    for lab in sorted(labs, key=lambda lab: lab.notebook == "03"):  # notebook 4 has its runs
        sweeps = planned(lab.notebook, lab.grid)
        wanted = set(wanted_runs(lab.notebook, lab.grid, lab.settings.only))
        ledger = lab.ledger(sweeps, store, {run for run in wanted if _has_data(run, lab)})
        for part, runs in parts_of(lab.notebook, lab.grid).items():
            for run in (run for run in runs if run in wanted):
                status = ledger.status(run) if run in ledger.jobs else "new (needs download)"
                timed = lab.as_trained(run) if device.type == lab.device.type else run
                sources = [s.source_of(run) for s in sweeps.values() if run in s.runs]
                left = ledger.jobs[run].missing() if run in ledger.jobs else sources
                left = [] if status in ("in tables", "diverged") else left
                is_new = status not in (*SETTLED, "in tables") and run not in trained
                row = {"part": part, "run": run, "status": "stored" if status == "done" else status}
                row["training"] = training_seconds(timed, device) if is_new else 0
                row["measuring"] = sum(
                    measuring_seconds(timed, each, device)
                    for each in left
                    if isinstance(each, Measurement)
                )
                rows += [row] if run not in trained or row["measuring"] else []
                trained.add(run)
    if not rows:
        return "These notebooks train nothing in the store."
    table = pd.DataFrame(rows).sort_values(
        "part", key=lambda p: p.map(list(PARTS).index), kind="stable"
    )
    times, runs = ["training", "measuring"], table.drop_duplicates("run")
    parts = table.groupby("part", sort=False).agg({"run": "nunique"} | dict.fromkeys(times, "sum"))
    parts = parts.rename(columns={"run": "runs"}).assign(
        settles=[PARTS[p].settles for p in parts.index]
    )
    lines = [
        each.assign(**each[times].map(duration)).to_string(index=False) + "\n"
        for each in (table, parts.reset_index())
    ]
    lines.append(
        f"{len(runs)} runs, {runs['status'].isin(['stored', 'in tables']).sum()} stored. Estimated "
        f"time on one {device.type} device: {duration(table[times].sum().sum())}.\nThis assumes "
        "that every MLP runs to its epoch cap. The time of a measurement is scaled from that of a "
        "training step, and is rough. --only PART runs one part."
    )
    lines += [
        f"Warning: in notebook {lab.notebook}, {text}."
        for lab in labs
        for text in obstacles(lab.notebook, lab.grid)
    ]
    return "\n".join(lines)


def measuring_seconds(run: Run, measurement: Measurement, device: torch.device) -> float:
    given, facts = measurement.settings, facts_of(run.dataset)
    points = min(given.get("points") or math.inf, run.n or facts.size)
    passes = points * PASSES.get(measurement.name, lambda _: 1)(given) + (run.n or facts.size)
    # A local certificate multiplies a few matrices of the layer's size, where a pass has a vector.
    local = points if measurement.name == "accuracy_curves" else 2 * given.get("local_points", 0)
    passes += 3 * run.width * local
    plain: dict[str, Any] = (
        {"sharpness": "none", "rho": 0}
        if isinstance(run, MLPRun)
        else {"epsilon": 0, "step_size": 0, "attack_steps": 0}
    )
    one_step = replace(run, n=run.batch_size, epochs=1, mixed_precision=False, **plain)
    return 0.6 * passes * training_seconds(one_step, device) / run.batch_size


def _has_data(run: Run, lab: Lab) -> bool:
    return not needs_download(run.dataset, lab.data_dir)


def training_seconds(run: Run, device: torch.device) -> float:
    facts = facts_of(run.dataset)
    steps = run.epochs * math.ceil((run.n or facts.size) / run.batch_size)
    # Settings that leave the cost of a step alone are blanked, so that runs share a timing.
    probe = replace(run, n=None, seed=0, epochs=1, dataset=_first_alike(run.dataset))
    if not isinstance(probe, VGGRun):
        return steps * _step_seconds(probe, device)
    probe = replace(probe, weight_decay=5e-4, lr=0.1, draw_subset=False)
    if device.type == "cuda" or probe.attack_steps <= 3:  # else a whole step is too long to time
        return steps * _step_seconds(probe, device)
    one, three = (_step_seconds(replace(probe, attack_steps=k), device) for k in (1, 3))
    return steps * (one + max(three - one, 0) * (probe.attack_steps - 1) / 2)


def _first_alike(dataset: str) -> str:
    shape = facts_of(dataset).shape
    return next((name for name, facts in DATASETS.items() if facts.shape == shape), dataset)


@functools.cache
def _step_seconds(run: Run, device: torch.device) -> float:
    """Real training steps on random pixels, so that nothing need be downloaded first."""
    say(f"timing {run}")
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


def stored_runs(store: Store) -> str:
    rows = []
    for entry in store.entries():
        record = entry.record()
        rows.append(
            {
                "key": entry.key,
                "run": record.get("own")
                or (str(run_from(record["settings"])) if "settings" in record else "?"),
                "status": entry.status(),
                "epochs": len(record.get("history", [])) or "",
                "measurements": len(list(entry.folder.glob("measurements/*.json"))),
                "error": " ".join(record.get("error", "").split())[:80],
            }
        )
    if not rows:
        return f"The store in {store.folder} holds no runs."
    return pd.DataFrame(rows).sort_values("run").to_string(index=False)
