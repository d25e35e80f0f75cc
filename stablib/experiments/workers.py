"""Many jobs on this machine: in this process, or in workers that share the devices."""

import multiprocessing
import os
import threading
from collections.abc import Sequence

import torch

from stablib.experiments.jobs import Job, perform
from stablib.progress import say


def choose_device(name: str = "auto") -> torch.device:
    """The device of that name; "auto" is CUDA where there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdigit():
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device {name!r} was asked for, but PyTorch sees {torch.cuda.device_count()} CUDA "
            "devices. Use device 'cpu' or 'auto', or install a CUDA build of PyTorch."
        )
    return torch.device(name)


def worker_devices(device: torch.device, workers: int | None = None) -> list[torch.device]:
    """One entry per worker. Plain "cuda" means every GPU, by default with a worker each."""
    devices = [device]
    if device.type == "cuda" and device.index is None:
        devices = [torch.device("cuda", i) for i in range(torch.cuda.device_count())]
    return [devices[i % len(devices)] for i in range(workers or len(devices))]


def run_locally(jobs: Sequence[Job], devices: Sequence[torch.device]) -> None:
    """The store's locks share the jobs out, among these workers and any other process."""
    devices = devices[: len(jobs)]
    if len(devices) <= 1:
        for device in devices:
            _work(jobs, device)
        return
    # More threads than cores would make every worker many times slower.
    threads = max(1, torch.get_num_threads() // len(devices))
    spawn = multiprocessing.get_context("spawn")
    workers = [spawn.Process(target=_worker, args=(jobs, device, threads)) for device in devices]
    for worker in workers:
        worker.start()
    try:
        for worker in workers:
            worker.join()
            if worker.exitcode:
                say(f"a worker died with exit code {worker.exitcode}; a rerun resumes its job")
    finally:
        for worker in workers:
            worker.kill()


def _work(jobs: Sequence[Job], device: torch.device) -> None:
    taken = []
    for number, job in enumerate(jobs, 1):
        if job.is_settled():
            continue
        if perform(job, device, wait=False):
            say(f"job {number} of {len(jobs)} is over")
        else:
            taken.append(job)
    for job in taken:
        if not job.is_settled():
            say(f"{job.run}: waiting for the process that is working on it")
            perform(job, device)


def _worker(jobs: Sequence[Job], device: torch.device, threads: int) -> None:
    torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _work(jobs, device)


def _exit_with_parent() -> None:
    """An orphan would keep its lock, and its share of the cores, after the sweep was killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
