"""Two tables for the terminal: what a command would train, and what the store holds."""

import functools
import math
import time
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd
import torch

from stablib.experiments.store import Store, open_store
from stablib.lab.session import Lab
from stablib.progress import say
from stablib.study.sweeps import planned, planned_runs
from stablib.study.tables import SETTLED
from stablib.training.data import DATASETS, Data, Split, needs_download
from stablib.training.loop import start_training
from stablib.training.runs import Run, VGGRun, run_from


def dry_run(labs: Sequence[Lab]) -> str:
    """The runs of these notebooks, their state in the store, and the training time that is left."""
    store = open_store(labs[0].settings.store_dir, create=False)
    device = labs[0].local_device
    rows: dict[Run, dict] = {}
    for lab in labs:
        sweeps = {
            name: replace(sweep, runs=[r for r in sweep.runs if _has_data(r, lab)])
            for name, sweep in planned(lab.notebook, lab.grid).items()
        }
        ledger = lab.ledger(sweeps, store)
        for run in planned_runs(lab.notebook, lab.grid):
            if run not in rows:
                status = ledger.status(run) if run in ledger.jobs else "new (needs download)"
                timed = lab.as_trained(run) if device.type == lab.device.type else run
                left = 0 if status in (*SETTLED, "in tables") else training_seconds(timed, device)
                status = "stored" if status == "done" else status
                rows[run] = {"notebook": lab.notebook, "run": run, "status": status, "time": left}
    if not rows:
        return "These notebooks train nothing in the store."
    table = pd.DataFrame(rows.values())
    total, stored = table["time"].sum(), table["status"].isin(["stored", "in tables"]).sum()
    return (
        f"{table.assign(time=table['time'].map(_duration)).to_string(index=False)}\n\n"
        f"{len(table)} runs, {stored} stored. Estimated training time on one {device.type} device: "
        f"{_duration(total)}.\nThis assumes that every MLP runs to its epoch cap, and leaves out "
        "the measurements."
    )


def _has_data(run: Run, lab: Lab) -> bool:
    return not needs_download(run.dataset, lab.data_dir)


def training_seconds(run: Run, device: torch.device) -> float:
    facts = DATASETS[run.dataset]
    steps = run.epochs * math.ceil((run.n or facts.size) / run.batch_size)
    # Settings that leave the cost of a step alone are blanked, so that runs share a timing.
    probe = replace(run, n=None, seed=0, epochs=1, dataset=_first_alike(run.dataset))
    if not isinstance(probe, VGGRun):
        return steps * _step_seconds(probe, device)
    probe = replace(probe, weight_decay=5e-4, lr=0.1, draw_subset=False)
    plain = _step_seconds(replace(probe, epsilon=0, step_size=0, attack_steps=0), device)
    timed = min(probe.attack_steps, 2)
    attack = _step_seconds(replace(probe, attack_steps=timed), device) - plain if timed else 0
    return steps * (plain + max(attack, 0) * probe.attack_steps / max(timed, 1))


def _first_alike(dataset: str) -> str:
    return next(name for name, facts in DATASETS.items() if facts.shape == DATASETS[dataset].shape)


@functools.cache
def _step_seconds(run: Run, device: torch.device) -> float:
    """Real training steps on random pixels, so that nothing need be downloaded first."""
    say(f"timing {run}")
    facts, generator = DATASETS[run.dataset], torch.Generator(device).manual_seed(0)
    shape = (facts.shape[0], run.side, run.side) if run.side else facts.shape
    x = torch.rand(run.batch_size, *shape, generator=generator, device=device, dtype=run.dtype)
    batch = Split(x, torch.arange(run.batch_size, device=device) % facts.classes)
    trainer = start_training(run, Data(run.dataset, batch, batch, facts.classes))
    times: list[float] = []
    while len(times) < 5 and (device.type == "cuda" or sum(times) < 2):
        started = time.perf_counter()
        float(trainer.step(batch.x, batch.y, generator))  # reading the loss waits for the device
        times.append(time.perf_counter() - started)
    return min(times)


def _duration(seconds: float) -> str:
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
                "run": str(run_from(record["settings"])) if "settings" in record else "?",
                "status": entry.status(),
                "epochs": len(record.get("history", [])) or "",
                "measurements": len(list(entry.folder.glob("measurements/*.json"))),
                "error": " ".join(record.get("error", "").split())[:80],
            }
        )
    if not rows:
        return f"The store in {store.folder} holds no runs."
    return pd.DataFrame(rows).sort_values("run").to_string(index=False)
