import os

import pandas as pd
import pytest

from stablib.cli import main
from stablib.training.data import load_data
from stablib.training.loop import start_training
from stablib.training.runs import MLPRun


@pytest.mark.skipif(
    not os.environ.get("STABLIB_TEST_SLURM"), reason="opt-in: run it through tests/with_slurm.sh"
)
def test_a_job_array_is_requeued_on_time_out(tmp_path):
    # A network too narrow to reach its target, with enough epochs to outlast its time limit.
    run = MLPRun(dataset="mnist5k", depth=2, width=1, epochs=20, target_accuracy=1)
    trainer = start_training(run, load_data("mnist5k", tmp_path))
    epochs = int(60 / min(line["seconds"] for line in trainer.epochs()))
    parameters = {"depths": "2", "widths": "1", "epochs": str(epochs), "seeds": "[0, 1]"}
    parameters |= {
        "datasets": "mnist5k",
        "changes": "{target_accuracy: 1}",
        "exact_statistics": "false",
    }
    parameters["slurm"] = "{time: 1, signal_delay_s: 20, cpus_per_task: 1}"
    flags = [
        "--executor",
        "slurm",
        "--device",
        "cpu",
        "--store",
        f"{tmp_path}/store",
        "--out",
        str(tmp_path),
    ]
    assert (
        main(["run", "03", *flags, *(w for item in parameters.items() for w in ("-p", *item))]) == 0
    )
    logs = "".join(path.read_text() for path in tmp_path.glob("store/slurm/*_log.*"))
    assert "timed-out" in logs and "Requeued job" in logs and "resuming after epoch" in logs
    table = pd.read_csv(tmp_path / "tables" / "mlp_runs.csv")
    assert table["status"].tolist() == ["done"] * 2 and table["epochs"].tolist() == [epochs] * 2
