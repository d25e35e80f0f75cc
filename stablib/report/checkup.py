"""`stablib check`: whether this machine computes what it should, and how fast."""

import copy
import math
import os
import platform
import tempfile
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import nbformat
import torch
from torch import nn

from stablib.display.execution import execute
from stablib.engine.attacks.within_radius import robust_error
from stablib.engine.certificates.error import certified_error
from stablib.engine.network.isolation import seeded
from stablib.engine.progress import muted
from stablib.engine.stability import measure_stability
from stablib.experiments.jobs import machine
from stablib.experiments.workers import choose_device, gpu_fault
from stablib.lab.estimates import training_seconds
from stablib.training.data import Data, Split
from stablib.training.loop import start_training
from stablib.training.optim import has_bfloat16
from stablib.training.runs import MLPRun, Run, VGGRun

_ATTACK = {"epsilon": 8 / 255, "step_size": 2 / 255, "attack_steps": 20}
_STEPS = 12  # on one batch, which every recipe then fits far better
_AGREEMENT = 0.05  # between two searches or tunings that round differently
_TIMED_BATCH = 16  # on a CPU, where a whole batch against PGD-20 takes long


def checkup(device_name: str = "auto") -> Iterator[str]:
    """Yield the lines of the report. A failed check is listed, and raises only at the end."""
    device, failures = choose_device(device_name), 0
    yield from _surroundings(device)
    checks = _checks(device)
    if device_name == "cpu":  # whoever asks for it does not need the GPU to work
        del checks["the GPU"]
    for name, check in checks.items():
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


def _checks(device: torch.device) -> dict[str, Callable[[], tuple[bool, str]]]:
    shared = {"dataset": "cifar10", "mixed_precision": has_bfloat16(device)}
    vgg = VGGRun(width=1 / 8, lr=0.02, **shared)  # type: ignore[arg-type]
    runs = {
        "paper A's training, with Muon and SAM": MLPRun(sharpness="sam", rho=0.05, **shared),  # type: ignore[arg-type]
        "paper B's standard training": vgg,
        "paper B's adversarial training": replace(vgg, **_ATTACK | {"attack_steps": 4}),  # type: ignore[arg-type]
    }
    return (
        {"the GPU": _gpu, "a notebook's kernel": _kernel}
        | {name: partial(_trains, run, device) for name, run in runs.items()}
        | {
            "a distance and a certificate, against the closed form": partial(_diamond, device),
            "a CNN's bracket, against the CPU in float64": partial(_against_the_cpu, device),
        }
    )


def _gpu() -> tuple[bool, str]:
    fault = gpu_fault()
    return not fault, fault or ("it works" if torch.cuda.is_available() else "there is none")


def _kernel() -> tuple[bool, str]:
    with tempfile.TemporaryDirectory() as folder:
        path, cell = Path(folder, "check.ipynb"), nbformat.v4.new_code_cell("6 * 7")
        language = {"language_info": {"name": "python"}}
        nbformat.write(nbformat.v4.new_notebook(cells=[cell], metadata=language), path)
        execute(path, path, {}, {})
        answer = nbformat.read(path, as_version=4).cells[0].outputs[-1]["data"]["text/plain"]
    return answer == "42", f"6 * 7 gives {answer}"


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
    errors = [each(model, x, y, epsilon=0.12, box=None) for each in (robust_error, certified_error)]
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
    plain = VGGRun(dataset="cifar10", n=1024, epochs=1, mixed_precision=has_bfloat16(device))
    plain = replace(plain, batch_size=_TIMED_BATCH) if device.type == "cpu" else plain
    runs = plain, replace(plain, **_ATTACK)  # type: ignore[arg-type]
    standard, robust = (1024 / training_seconds(run, device) for run in runs)
    yield (
        f"\nVGG-11 at full width trains on {standard:,.0f} images a second, and on {robust:,.0f} "
        "against PGD-20. `stablib run --dry-run` estimates the time of any command."
    )
