import copy
from dataclasses import replace

import pytest
import torch
from helpers import MLP, RUNS, nine_samples
from pytest import approx
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

import stablib
from stablib.engine.network.fast_layers import tuned_for_gradients
from stablib.engine.network.gradients import input_gradient
from stablib.engine.network.isolation import flushing_denormals
from stablib.engine.network.tracing import operation_name, read_chain
from stablib.training import models, optim
from stablib.training.data import Data, Split, balanced_rows, crop_and_flip
from stablib.training.loop import start_training
from stablib.training.penalty import scores_and_log_product
from stablib.training.runs import VGGRun


@pytest.mark.parametrize("shape", [(32, 32), (48, 16), (16, 48)])
def test_muon_agrees_with_pytorch(shape):
    ours, theirs = ([nn.Parameter(torch.zeros(shape)) for _ in range(2)] for _ in range(2))
    optimisers = optim.Muon(ours, lr=0.1), torch.optim.Muon(theirs, lr=0.1, weight_decay=0)
    for _ in range(4):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn(shape)
            b.grad = a.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    for a, b in zip(ours, theirs, strict=True):
        assert (a - b).norm() < 8 * torch.finfo(torch.bfloat16).eps * b.norm()


@pytest.mark.parametrize("rank", [0, 10, 256])
def test_one_thread_orthogonalises_as_many_do(rank, monkeypatch):
    monkeypatch.setattr(optim, "cpu_has_bfloat16", lambda: False)
    gradient = torch.randn(2, 256, rank) / torch.arange(1, rank + 1) @ torch.randn(2, rank, 300)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    exact = optim.orthogonalise(gradient.double())
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    error = (optim.orthogonalise(gradient) - exact).norm()
    assert error <= 2 * torch.finfo(torch.bfloat16).eps * exact.norm()
    assert optim.orthogonalise(gradient * torch.nan).isnan().all()  # divergence is no exception


@pytest.mark.parametrize(
    ("model", "hidden"), [(models.mlp(5, 4, 4, 3), 3), (models.vgg(11, 1 / 16), 7)]
)
def test_each_parameter_has_exactly_one_optimiser(model, hidden):
    adam, muon = (o.param_groups[0]["params"] for o in optim.adam_and_muon(model, 1e-3))
    assert (
        sorted(map(id, adam + muon)) == sorted(map(id, model.parameters())) and len(muon) == hidden
    )


@pytest.mark.parametrize("adaptive", [False, True])
def test_sam_takes_the_gradient_uphill(adaptive):
    model = nn.Linear(2, 1, bias=False)
    w = model.weight.data = torch.tensor([[3.0, 4.0]])
    optim.sam_backward(model, lambda: (model.weight**2).sum() / 2, 0.5, adaptive)
    scale = w + 0.01 if adaptive else 1
    assert torch.allclose(model.weight.grad, w + 0.5 * scale**2 * w / (scale * w).norm())
    assert model.weight.tolist() == [[3, 4]]


def test_sam_updates_the_running_statistics_once():
    model, x, y = models.mlp(5, 4, 2, 3), torch.rand(8, 5), torch.arange(8) % 3
    once = copy.deepcopy(model)
    once(x)
    optim.sam_backward(model, lambda: F.cross_entropy(model(x), y), 0.05)
    assert all(map(torch.equal, model.buffers(), once.buffers()))


@pytest.mark.parametrize("run", RUNS, ids=str)
def test_nine_samples_in_batches_of_eight_on_the_right_device(run):
    data = nine_samples()
    with torch.device("meta"):
        trainer = start_training(run, data)
        history = list(trainer.epochs())
    assert len(history) == 2 and not trainer.diverged
    assert (
        len(
            stablib.measure_stability(
                trainer.model, data.train.x, effort="low", method="spectral"
            ).samples
        )
        == 9
    )


@pytest.mark.parametrize("run", RUNS, ids=str)
def test_a_step_never_waits_for_the_device(run):
    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.add(operation_name(func))
            return func(*args, **(kwargs or {}))

    data, seen = nine_samples(), set()
    trainer = start_training(run, data)
    with Watch():
        trainer.step(data.train.x, data.train.y, torch.Generator())
    assert "linear" in seen and not seen & {
        "item",
        "bool",
        "tolist",
        "nonzero",
        "cpu",
        "numpy",
        "float",
        "int",
    }


def test_float64_gradients_ignore_how_a_pooling_tie_is_rounded():
    model = nn.Sequential(nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
    chain = tuned_for_gradients(read_chain(model, torch.rand(3, 1, 2, 2)))
    for scale in (1, 1e-60):
        x = scale * torch.tensor([[[[1, 1 + 2e-16], [0, 0]]], [[[1, 1.001], [0, 0]]]], dtype=float)
        values, gradient = input_gradient(chain, x)
        assert gradient.flatten(1).tolist() == [[1, 0, 0, 0], [0, 1, 0, 0]]
        assert torch.equal(values[:, 0], x[:, 0, 0, 1])


def test_training_stops_at_the_target_and_the_rate_follows_the_paper():
    history = list(start_training(replace(MLP, epochs=500, lr=0.01), nine_samples()).epochs())
    assert [line["accuracy"] == 1 for line in history] == [False] * (len(history) - 1) + [True]
    rates = [VGGRun(dataset="cifar10").rate(epoch) for epoch in (0, 99, 100, 149, 150, 199)]
    assert rates == approx([0.1, 0.1, 0.01, 0.01, 0.001, 0.001])


@pytest.mark.parametrize(
    ("depth", "parameters"), [(11, 9_231_114), (13, 9_416_010), (16, 14_728_266), (19, 20_040_522)]
)
def test_vgg_sizes(depth, parameters):
    assert models.count_parameters(models.vgg(depth)) == parameters


def test_exact_statistics_and_a_fixed_length_leave_the_weights_on_their_path():
    data, run = nine_samples(), replace(MLP, epochs=3, target_accuracy=0.01, to_the_cap=True)
    lagging, exact = (start_training(replace(run, exact_statistics=e), data) for e in (False, True))
    assert len(list(lagging.epochs())) == len(list(exact.epochs())) == 3
    assert all(map(torch.equal, lagging.model.parameters(), exact.model.parameters()))
    for trainer in (lagging, exact):
        mean = trainer.model[:2](data.train.x).mean(0)
        assert torch.allclose(trainer.model[2].running_mean, mean, atol=1e-6) == (trainer is exact)


def test_half_of_each_symmetric_product_gives_the_same_update(monkeypatch):
    matrices = torch.randn(2, 70, 90, generator=torch.Generator().manual_seed(0))
    whole = optim.orthogonalise(matrices.double())
    monkeypatch.setattr(optim, "BLOCK", 16)
    monkeypatch.setattr(optim, "has_bfloat16", lambda device: True)
    assert (optim.orthogonalise(matrices) - whole).norm() < 0.05 * whole.norm()
    start = matrices[0].double() / matrices[0].double().norm()
    assert torch.allclose(optim._by_symmetry(start, 5), whole[0])


def test_subsets_are_balanced_and_nested():
    labels = torch.randint(4, (200,))
    small, large = balanced_rows(labels, 20), balanced_rows(labels, 80)
    assert labels[large].bincount().tolist() == [20] * 4 and torch.equal(small, large[:20])
    with pytest.raises(ValueError, match="class-balanced"):
        balanced_rows(labels, 201)


def test_augmentation_shifts_and_mirrors():
    x = torch.rand(1, 3, 6, 6)
    padded = F.pad(x[0], [1] * 4)
    crops = [padded[:, i : i + 6, j : j + 6] for i in range(3) for j in range(3)]
    crops = torch.stack(crops + [crop.flip(2) for crop in crops])
    drawn = crop_and_flip(x.expand(300, -1, -1, -1), torch.Generator().manual_seed(0), border=1)
    matches = (drawn[:, None] == crops).flatten(2).all(2)
    assert matches.any(1).all() and matches.any(0).all()


def test_the_authors_start_and_their_clean_passes():
    run = VGGRun(dataset="mnist5k", width=0.25, epsilon=0.1, step_size=0.1, attack_steps=1)
    own = replace(run, xavier=True, clean_passes=2)
    assert not {"xavier", "clean_passes"} & run.settings().keys()  # stored runs keep their keys
    batch = Split(torch.rand(4, 1, 32, 32), torch.arange(4))
    trainer = start_training(own, Data("noise", batch, batch, 10))
    kernel = [layer for layer in trainer.model if isinstance(layer, nn.Conv2d)][-1].weight
    assert kernel.var().item() == approx(2 * 2 / (2 * 128 * 9), rel=0.02)
    trainer.step(batch.x, batch.y, torch.Generator())
    assert trainer.model[1].num_batches_tracked == 3


def test_the_penalty_is_the_log_of_the_product_that_is_measured():
    model, x = models.vgg(11, 0.125).double(), torch.rand(256, 3, 32, 32).double()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0  # so the running statistics are this batch's
            nn.init.uniform_(layer.weight, 0.5, 2)
    scores, log_product = scores_and_log_product(model.train(), x)
    assert torch.equal(scores, model(x))
    # The running variance is the unbiased one, which is larger by a thousandth in the last layers.
    assert log_product.item() == pytest.approx(
        stablib.model_norms(model, x).log_product(), abs=3e-3
    )
    (gradient,) = torch.autograd.grad(log_product, model[0].weight)
    assert abs((gradient * model[0].weight).sum()) < 0.01  # rescaling a kernel gains nothing


@pytest.mark.skipif(not torch.set_flush_denormal(False), reason="this CPU cannot flush them")
def test_denormals_are_flushed_only_for_a_while():
    tiny = torch.tensor(1e-30)
    with flushing_denormals():
        with flushing_denormals():
            assert tiny * 1e-10 == 0
        assert tiny * 1e-10 == 0
    assert tiny * 1e-10 > 0
