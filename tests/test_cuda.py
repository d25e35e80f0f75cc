import copy
from dataclasses import replace

import pytest
import torch
from helpers import RUNS, Forward, nine_samples, with_statistics
from pytest import approx
from torch import nn

import stablib
from stablib.experiments.jobs import Job, Measurement
from stablib.experiments.store import open_store
from stablib.experiments.workers import run_locally
from stablib.study import measurements
from stablib.training import loop, models
from stablib.training.data import Data, Split
from stablib.training.loop import start_training

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CUDA = torch.device("cuda")


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


def test_the_bracket_agrees_with_the_cpu():
    model, x = with_statistics(models.mlp(20, 32, 3, 4)), torch.rand(50, 20)
    on_cpu, on_gpu = stablib.measure_stability(model, x), stablib.measure_stability(model.cuda(), x)
    assert (on_gpu.lower, on_gpu.upper) == approx((on_cpu.lower, on_cpu.upper), rel=0.02)


@pytest.mark.parametrize("how", ["default", "fp32_precision", "allow_tf32"])
def test_witnesses_hold_in_float32_whatever_the_callers_tf32(how, monkeypatch):
    if how != "default":
        monkeypatch.setattr(torch.backends.cuda.matmul, how, how == "allow_tf32" or "tf32")
    layers = nn.Conv2d(16, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten()
    model, x = nn.Sequential(*layers, nn.Linear(64 * 64, 1)), torch.rand(150, 16, 12, 12)
    result = stablib.boundary_distance(copy.deepcopy(model).cuda(), x)
    assert result.found.all() and ((model(result.points) > 0) != (model(x) > 0)).all()
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"
    assert (torch.backends.cuda.matmul.fp32_precision == "tf32") == (how != "default")


def test_a_recurrent_model_is_searched():
    lstm, head = nn.LSTM(4, 16, 2, batch_first=True, dropout=0.5), nn.Linear(16, 2, bias=False)
    model = Forward(lambda m, x: m.head(m.lstm(x)[0][:, -1]), lstm=lstm, head=head).eval()
    x = torch.randn(20, 5, 4)
    model.head.weight.data *= 10
    on_cpu, on_gpu = stablib.boundary_distance(model, x), stablib.boundary_distance(model.cuda(), x)
    assert on_gpu.found.all() and not model.lstm.training and model.lstm.dropout == 0.5
    assert float(on_gpu.distance.median()) == approx(float(on_cpu.distance.median()), rel=0.05)


@pytest.mark.parametrize("compiled", [False, True])
def test_pgd_raises_the_loss(compiled):
    model, x = with_statistics(models.vgg(11, 0.25)).cuda().eval(), torch.rand(16, 3, 32, 32).cuda()
    y = model(x).argmax(1)
    points = stablib.pgd(model, x, y, epsilon=0.03, step_size=0.01, steps=5, compiled=compiled)
    before, after = (torch.nn.functional.cross_entropy(model(z), y) for z in (x, points))
    assert after > before and (points - x).abs().max() <= 0.03 + 1e-6


@pytest.mark.parametrize("run", RUNS, ids=str)
def test_mixed_precision_steps_do_not_synchronise(run):
    data = nine_samples().to(CUDA)
    trainer = start_training(replace(run, mixed_precision=True), data)
    assert len(list(trainer.epochs())) == 2 and not trainer.diverged
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.step(data.train.x, data.train.y, torch.Generator("cuda"))
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("run", RUNS, ids=str)
def test_replayed_and_resumed_steps_train_the_same_weights(run, monkeypatch, deterministic):
    """Over two sizes of batch, both drops of the rate, and a resumption."""
    split = Split(torch.rand(28, 1, 32, 32), torch.arange(28) % 3)
    run, data = replace(run, epochs=4), Data("toy", split, split, 3).to(CUDA)
    first, replayed, plain = (start_training(run, data) for _ in range(3))
    next(first.epochs())
    replayed.restore({name: t.cpu() for name, t in first.state().items()}, first.history)
    list(replayed.epochs())
    monkeypatch.setattr(loop, "replayed", lambda step, *rest: step)
    list(plain.epochs())
    torch.testing.assert_close(replayed.state(), plain.state())


def test_runs_on_shared_streams_equal_runs_alone(tmp_path, deterministic):
    runs = [replace(run, n=60, epochs=3, seed=seed) for run in RUNS for seed in range(2)]
    checksums = []
    for streams in (1, 6):
        store, measurement = (
            open_store(tmp_path / str(streams)),
            Measurement(measurements.accuracies),
        )
        jobs = [Job(run, store, tmp_path, measurement) for run in runs]
        run_locally(jobs, [CUDA] * streams)
        assert [job.problem() for job in jobs] == [None] * len(jobs)
        checksums.append([job.entry.record()["weights_sha256"] for job in jobs])
    assert checksums[0] == checksums[1]
