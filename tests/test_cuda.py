import copy
from dataclasses import replace

import pytest
import torch
from helpers import RUNS, Forward, nine_samples, with_statistics
from pytest import approx
from torch import nn

import stablib
from stablib.training import models
from stablib.training.loop import start_training

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CUDA = torch.device("cuda")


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
