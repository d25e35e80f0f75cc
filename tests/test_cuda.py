from dataclasses import replace

import pytest
import torch
from helpers import RUNS, nine_samples, with_statistics
from pytest import approx

import stablib
from stablib.training import models
from stablib.training.loop import start_training

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_the_bracket_agrees_with_the_cpu():
    model, x = with_statistics(models.mlp(20, 32, 3, 4)), torch.rand(50, 20)
    on_cpu, on_gpu = stablib.measure_stability(model, x), stablib.measure_stability(model.cuda(), x)
    assert (on_gpu.lower, on_gpu.upper) == approx((on_cpu.lower, on_cpu.upper), rel=0.02)


@pytest.mark.parametrize("compiled", [False, True])
def test_pgd_raises_the_loss(compiled):
    model, x = with_statistics(models.vgg(11, 0.25)).cuda().eval(), torch.rand(16, 3, 32, 32).cuda()
    y = model(x).argmax(1)
    points = stablib.pgd(model, x, y, epsilon=0.03, step_size=0.01, steps=5, compiled=compiled)
    before, after = (torch.nn.functional.cross_entropy(model(z), y) for z in (x, points))
    assert after > before and (points - x).abs().max() <= 0.03 + 1e-6


@pytest.mark.parametrize("run", RUNS, ids=str)
def test_mixed_precision_steps_do_not_synchronise(run):
    data = nine_samples().to(torch.device("cuda"))
    trainer = start_training(replace(run, mixed_precision=True), data)
    assert len(list(trainer.epochs())) == 2 and not trainer.diverged
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.step(data.train.x, data.train.y, torch.Generator("cuda"))
    finally:
        torch.cuda.set_sync_debug_mode("default")
