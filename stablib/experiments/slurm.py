"""Many jobs on a Slurm cluster, as one job array."""

import subprocess
import time
from collections.abc import Sequence
from typing import Any

import submitit

from stablib.engine.progress import say, throttled
from stablib.experiments.jobs import Job, perform
from stablib.experiments.workers import choose_device

# submitit's own default limit is five minutes, and three requeues.
DEFAULTS = {"time": 240, "cpus_per_task": 4, "signal_delay_s": 60, "job_name": "stablib"}
MOST_REQUEUES = 100


class _Task(submitit.helpers.Checkpointable):
    """Requeued as it is on a time-out: the run resumes from its checkpoint in the store."""

    def __call__(self, job: Job, device: str) -> None:
        perform(job, choose_device(device))


def run_on_slurm(jobs: Sequence[Job], device: str, options: dict[str, Any]) -> None:
    """Submit the jobs and wait for them. `options` are those of `submitit.SlurmExecutor`."""
    logs = jobs[0].store.folder / "slurm"
    try:
        executor = submitit.SlurmExecutor(logs, max_num_timeout=MOST_REQUEUES)
    except RuntimeError as error:
        raise ValueError(
            "executor 'slurm' needs srun and sbatch on the PATH. Start the run on the cluster's "
            "login node, or use executor 'local'."
        ) from error
    gpu = (
        {} if device == "cpu" or {"gres", "gpus_per_task"} & set(options) else {"gpus_per_node": 1}
    )
    executor.update_parameters(**(DEFAULTS | gpu | options))
    tasks = executor.map_array(_Task(), [job.identified() for job in jobs], [device] * len(jobs))
    array = tasks[0].job_id.split("_")[0]
    say(f"submitted {len(tasks)} jobs as Slurm array {array}; their logs are in {logs}")
    report = throttled(60)
    try:
        while not all(task.paths.result_pickle.exists() for task in tasks) and _is_queued(array):
            ended = sum(task.paths.result_pickle.exists() for task in tasks)
            report(f"Slurm array {array}: {ended} of {len(tasks)} jobs have ended")
            time.sleep(5)
    except KeyboardInterrupt:
        subprocess.run(["scancel", array], check=False)
        raise
    for job, task in zip(jobs, tasks, strict=True):
        if job.entry.status() == "new":  # it never got as far as recording a failure of its own
            say(f"{job.run}: its job failed before it began: {(cause := _last_words(task))}")
            if all(each.entry.status() == "new" for each in jobs):
                raise RuntimeError(f"no Slurm job began its work. The first ended with: {cause}")


def _last_words(task: submitit.Job) -> str:
    """Return the end of its error log, where submitit prints any exception."""
    lines = (task.stderr() or "").strip().splitlines()
    return f"{' | '.join(lines[-3:]) or 'no output'} (see {task.paths.stderr})"


def _is_queued(array: str) -> bool:
    """Asks squeue, since submitit's own job states need accounting, which not every site has."""
    command = ["squeue", "--noheader", "--jobs", array]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    if answer.returncode:  # a controller that is briefly unreachable has not lost the jobs
        return "Invalid job id" not in answer.stderr
    return bool(answer.stdout.strip())
