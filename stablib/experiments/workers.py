"""Many jobs on this machine: in this process, or in workers that share the devices."""

import functools
import os
import shutil
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress

import cloudpickle
import torch

from stablib.engine.network import memory
from stablib.engine.progress import counted, say, write
from stablib.experiments.jobs import Job, perform

WORKER = "from stablib.experiments.workers import _worker; _worker()"
_WORKER_BYTES = 10 * 2**30  # for a full-width VGG, its data, and the batches of its measurements
_MOST_SHARERS = 4  # of one card, since each also holds the data in the host's memory


def choose_device(name: str = "auto") -> torch.device:
    """Return the device of that name; "auto" is CUDA where it works."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() and not gpu_fault() else "cpu")
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdigit():
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if (
        kind == "cuda"
        and int(index or 0) < max(1, torch.cuda.device_count())
        and (fault := gpu_fault(name))
    ):
        raise ValueError(f"device {name!r} was asked for, but {fault}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device {name!r} was asked for, but PyTorch sees {torch.cuda.device_count()} CUDA "
            "devices. Use device 'cpu' or 'auto', or install a CUDA build of PyTorch."
        )
    return torch.device(name)


@functools.cache
def gpu_fault(name: str = "cuda") -> str | None:
    """Say why a GPU that is there cannot be used.

    PyTorch only warns, or fails at the first kernel.
    """
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            if not (torch.cuda.is_available() or caught or shutil.which("nvidia-smi")):
                return None
            is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
            # A kernel would open the card, and keep its worker from doing so.
            if not is_hidden and not (torch.cuda.is_available() and is_exclusive()):
                (torch.ones(2, 2, device=name) @ torch.ones(2, 2, device=name)).sum().item()
            return None
        except (RuntimeError, AssertionError) as error:
            return (
                f"PyTorch {torch.__version__} cannot use this GPU ({str(error).splitlines()[0]}). "
                "Update the driver, or install a build of PyTorch for this driver and card"
            )


@functools.cache
def is_exclusive() -> bool:
    """Say whether a GPU admits only one process, as on many clusters. Asking does not open it."""
    command = ["nvidia-smi", "--query-gpu=compute_mode", "--format=csv,noheader"]
    with suppress(OSError):
        return "Exclusive" in subprocess.run(command, capture_output=True, text=True).stdout
    return False


def shared_workers(device: torch.device) -> int | None:
    """Return how many workers the GPUs have room for. One run leaves a large card idle."""
    if device.type != "cuda" or is_exclusive():
        return None
    cards = worker_devices(device)
    by_memory = min(torch.cuda.mem_get_info(card)[0] for card in cards) // _WORKER_BYTES
    by_cores = torch.get_num_threads() // len(cards)
    return len(cards) * max(1, min(by_memory, by_cores, _MOST_SHARERS))


def worker_devices(device: torch.device, workers: int | None = None) -> list[torch.device]:
    """List each worker's device. Plain "cuda" means every GPU, by default with a worker each."""
    devices = [device]
    if device.type == "cuda" and device.index is None:
        devices = [torch.device("cuda", i) for i in range(torch.cuda.device_count())]
    return [devices[i % len(devices)] for i in range(workers or len(devices))]


def run_locally(jobs: Sequence[Job], devices: Sequence[torch.device]) -> None:
    """Do the jobs. The store's locks share them out, among these workers and any others."""
    devices = devices[: len(jobs)]
    if len(devices) <= 1:
        for device in devices:
            _work(jobs, device)
        return
    # More threads than cores would make every worker many times slower.
    threads = max(1, torch.get_num_threads() // len(devices))
    # multiprocessing would run a user's script again in each worker, and cannot send a lambda.
    command = [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}; {WORKER}"]
    parcel = cloudpickle.dumps([job.identified() for job in jobs])
    with ExitStack() as stack:
        workers = []
        for device in devices:
            # A session of its own keeps Ctrl-C for the parent, which stops it and says so.
            own = [*command, str(device), str(threads), str(devices.count(device))]
            pipe = subprocess.PIPE
            worker = subprocess.Popen(own, stdin=pipe, stderr=pipe, start_new_session=True)
            relay = threading.Thread(target=_relay, args=[worker.stderr], daemon=True)
            relay.start()
            stack.callback(_close, worker, relay)
            stack.callback(worker.kill)
            workers.append(worker)
        for worker in workers:
            assert worker.stdin
            with suppress(BrokenPipeError):  # it has died, and that is reported below
                worker.stdin.write(parcel)
                worker.stdin.flush()
        for worker in workers:
            if worker.wait():
                say(f"a worker died with exit code {worker.returncode}; a rerun resumes its job")


def _relay(lines: Iterable[bytes]) -> None:
    """What a worker writes would not reach a notebook's cell everywhere."""
    for line in lines:
        write(line.decode(errors="replace"))


def _close(worker: subprocess.Popen, relay: threading.Thread) -> None:
    worker.wait()
    relay.join(timeout=5)  # a child of the worker may hold the pipe open
    with suppress(BrokenPipeError):
        assert worker.stdin
        worker.stdin.close()


def _work(jobs: Sequence[Job], device: torch.device) -> None:
    taken = []
    for job in counted("runs", [job for job in jobs if not job.is_settled()], seconds=5):
        if not (job.is_settled() or perform(job, device, wait=False)):
            taken.append(job)
    for job in taken:
        if not job.is_settled():
            say(f"{job.run}: waiting for the process that is working on it")
            perform(job, device)


def _worker() -> None:
    device, jobs = torch.device(sys.argv[1]), cloudpickle.load(sys.stdin.buffer)
    torch.set_num_threads(int(sys.argv[2]))
    memory.sharers = int(sys.argv[3])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _work(jobs, device)


def _exit_with_parent() -> None:
    """An orphan would keep its lock, and its share of the cores, after the sweep was killed."""
    os.read(0, 1)
    os._exit(1)
