"""Send jobs where the settings say: to this machine's devices, or to a cluster."""

import os
from collections.abc import Sequence

import torch

from stablib.engine.progress import say
from stablib.experiments.jobs import Job, machine
from stablib.experiments.settings import Settings
from stablib.experiments.workers import choose_device, gpu_fault, run_locally, worker_devices


def device_of(settings: Settings) -> torch.device:
    """Say where the runs go. A cluster's GPUs cannot be seen from its login node."""
    name = settings.device
    if name == "auto":
        name = os.environ.get("STABLIB_DEVICE", name)
    if settings.executor == "slurm" and name in ("auto", "cuda"):
        return torch.device("cuda")
    return choose_device(name)


def perform_all(jobs: Sequence[Job], settings: Settings) -> None:
    """Train and measure whatever the jobs lack."""
    pending = [job for job in jobs if not job.identified().is_settled()]  # bad data fails here
    if not pending:
        return
    device = device_of(settings)
    if settings.executor == "slurm":
        from stablib.experiments.slurm import run_on_slurm

        run_on_slurm(pending, device.type, settings.slurm)
        return
    fault = gpu_fault() if settings.device == "auto" else None
    say(f"working on {device}: {machine(device)}" + (f", since {fault}" if fault else ""))
    run_locally(pending, worker_devices(device, settings.workers))
