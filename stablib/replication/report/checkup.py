"""`stablib check`: whether this machine computes what it should, and how fast."""

import copy
import math
import os
import platform
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.metadata import version

import pandas as pd
import torch
from torch import nn

from stablib.engine.attacks.within_radius import robust_error
from stablib.engine.certificates.error import certified_error
from stablib.engine.network.isolation import seeded
from stablib.engine.progress import muted
from stablib.engine.stability import measure_stability
from stablib.experiments.jobs import Measurement, machine
from stablib.experiments.workers import choose_device, gpu_fault
from stablib.replication.lab.session import checked_lab
from stablib.replication.report.listings import measuring_seconds, training_seconds
from stablib.replication.study.parts import PARTS, parts_of
from stablib.replication.study.sweeps import planned
from stablib.training.data import Data, Split
from stablib.training.loop import start_training
from stablib.training.optim import has_bfloat16
from stablib.training.runs import MLPRun, Run, VGGRun

_ATTACK = {"epsilon": 8 / 255, "step_size": 2 / 255, "attack_steps": 20}
_STEPS = 12  # on one batch, which every recipe then fits far better
_AGREEMENT = 0.05  # between two searches or tunings that round differently
# The most that an MLP of depth 4 took in the published runs. The profile's cap is far higher.
_USUAL_EPOCHS = {"mnist": 4, "cifar10": 84}
# A CPU would take minutes to time the largest networks, so it times smaller ones and scales.
_TIMED_BATCH, _TIMED_WIDTH = 16, 256
_WIDTH_POWER = 2.3  # between that of an MLP's layers and that of Muon


def checkup(device_name: str = "auto") -> Iterator[str]:
    """Yield the lines of the report. A failed check is listed, and raises only at the end."""
    device, failures = choose_device(device_name), 0
    yield from _surroundings(device)
    for name, check in _checks(device).items():
        try:
            with seeded(0), muted():
                is_met, text = check()
        except Exception:  # whatever it is, the report is for finding it
            is_met, text = False, traceback.format_exc()
        failures += not is_met
        yield f"{'ok    ' if is_met else 'FAILED'}  {name}: {text}"
    if failures:
        raise RuntimeError(f"{failures} checks failed; a bug report needs the lines above")
    with muted():
        yield from _speed(device)


def _surroundings(device: torch.device) -> Iterator[str]:
    packages = [f"{name} {version(name)}" for name in ("stablib", "torch", "numpy", "pandas")]
    yield f"{', '.join(packages)}, Python {platform.python_version()}, {platform.platform()}"
    precision = "with" if has_bfloat16(device) else "without"
    yield f"Device {device}: {machine(device)}, {precision} native bfloat16"
    yield f"Threads: {torch.get_num_threads()} of {os.cpu_count()} cores"
    if device.type == "cuda":
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info(device))
        yield (
            f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, "
            f"{torch.cuda.device_count()} cards; this one has {free:.0f} of {total:.0f} GiB free"
        )
    elif fault := gpu_fault():
        yield f"No GPU is used, since {fault}"


def _checks(device: torch.device) -> dict[str, Callable[[], tuple[bool, str]]]:
    shared = {"dataset": "cifar10", "mixed_precision": has_bfloat16(device)}
    vgg = VGGRun(width=1 / 8, lr=0.02, **shared)  # type: ignore[arg-type]
    runs = {
        "paper A's training, with Muon and SAM": MLPRun(sharpness="sam", rho=0.05, **shared),  # type: ignore[arg-type]
        "paper B's standard training": vgg,
        "paper B's adversarial training": replace(vgg, **_ATTACK | {"attack_steps": 4}),  # type: ignore[arg-type]
    }
    return {name: partial(_trains, run, device) for name, run in runs.items()} | {
        "a distance and a certificate, against the closed form": partial(_diamond, device),
        "a CNN's bracket, against the CPU in float64": partial(_against_the_cpu, device),
    }


def _trains(run: Run, device: torch.device) -> tuple[bool, str]:
    pictures = torch.rand(16, 3, 4, 4).repeat_interleave(8, 2).repeat_interleave(8, 3)
    batch = Split(pictures, torch.arange(16) % 4).to(device)
    trainer = start_training(run, Data("random", batch, batch, 4))
    generator = torch.Generator(device).manual_seed(0)
    first, *_, last = (float(trainer.step(batch.x, batch.y, generator)) for _ in range(_STEPS))
    return last < 0.8 * first, f"the loss goes from {first:.3g} to {last:.3g} in {_STEPS} steps"


def _diamond(device: torch.device) -> tuple[bool, str]:
    """Class 0 is |x₁| + |x₂| < 1. From within, that boundary is (1 - |x₁| - |x₂|) / √2 away."""
    model = nn.Sequential(nn.Linear(2, 4, bias=False), nn.ReLU(), nn.Linear(4, 2))
    model[0].weight.data = torch.cat([torch.eye(2), -torch.eye(2)])
    model[2].weight.data = torch.tensor([[0.0] * 4, [1.0] * 4])
    model[2].bias.data = torch.tensor([1.0, 0.0])
    x, y = 0.3 + 0.15 * torch.rand(20, 2), torch.zeros(20)
    slack, model = 1 - x.sum(1), model.to(device)
    found, exact = measure_stability(model, x), float(slack.mean()) / math.sqrt(2)
    errors = [each(model, x, y, epsilon=0.12) for each in (robust_error, certified_error)]
    is_met = (
        0.9 * exact < found.lower <= exact * (1 + 1e-6) <= found.upper * (1 + 2e-6) < 1.01 * exact
    )
    is_met &= errors == [int((slack < 2 * 0.12).sum()) / len(x)] * 2
    return is_met, f"{found.lower:.5f} ≤ {exact:.5f} ≤ {found.upper:.5f}; robust error in {errors}"


def _against_the_cpu(device: torch.device) -> tuple[bool, str]:
    layers = nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3, 2), nn.ReLU(), nn.Flatten()
    model, x = nn.Sequential(*layers, nn.Linear(36, 3, bias=False)), torch.randn(16, 1, 9, 9)
    on_cpu = measure_stability(copy.deepcopy(model).double(), x)
    here = measure_stability(model.to(device), x)
    pairs = (here.lower, on_cpu.lower), (here.upper, on_cpu.upper)
    is_met = here.lower > 0 and all(math.isclose(*pair, rel_tol=_AGREEMENT) for pair in pairs)
    return is_met, "[{:.4f}, {:.4f}] and [{:.4f}, {:.4f}]".format(
        *(p[k] for k in (0, 1) for p in pairs)
    )


def _speed(device: torch.device) -> Iterator[str]:
    rows = []
    for notebook in ("05", "04", "06", "02"):
        lab = checked_lab(notebook, {"profile": "paper", "device": str(device)})
        sweeps = planned(notebook, lab.grid).values()
        for part, runs in parts_of(notebook, lab.grid).items():
            for run in runs:
                timed, factor = _stand_in(lab.as_trained(run), device)
                sources = [sweep.source_of(run) for sweep in sweeps if run in sweep.runs]
                taken = [each for each in sources if isinstance(each, Measurement)]
                seconds = training_seconds(timed, device)
                rate = (run.n or math.nan) * timed.epochs / (factor * seconds)
                seconds += sum(measuring_seconds(timed, each, device) for each in taken)
                rows.append((part, getattr(run, "training", ""), rate, factor * seconds / 3600))
    table = pd.DataFrame(rows, columns=["part", "training", "rate", "hours"])
    rates = table[table["part"] == "headline"].groupby("training")["rate"].mean()
    yield (
        f"\nVGG-11 at full width trains on {rates['standard']:,.0f} images a second, and on "
        f"{rates['adversarial']:,.0f} against PGD-20. So one worker would need roughly:\n"
    )
    parts = table.groupby("part").agg(runs=("hours", "size"), hours=("hours", "sum"))
    parts = parts.reindex([name for name in PARTS if name in parts.index])
    parts.loc["the whole paper profile"] = parts.sum()
    yield parts.rename_axis(None).to_string(
        formatters={"runs": "{:.0f}".format, "hours": "{:,.1f}".format}
    )


def _stand_in(run: Run, device: torch.device) -> tuple[Run, float]:
    """Return a run that is quick to time, and how many times as long the given one takes."""
    if isinstance(run, VGGRun):
        return replace(run, batch_size=_TIMED_BATCH) if device.type == "cpu" else run, 1
    if isinstance(run, MLPRun) and not run.to_the_cap:
        run = replace(run, epochs=min(run.epochs, _USUAL_EPOCHS.get(run.dataset, run.epochs)))
    width = min(run.width, _TIMED_WIDTH) if device.type == "cpu" else run.width
    return replace(run, width=width), (run.width / width) ** _WIDTH_POWER
