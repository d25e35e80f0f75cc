import foolbox
import pytest
import torch
from helpers import lin, linear, with_statistics
from pytest import approx
from torch import nn

from stablib import pgd, robust_error
from stablib.training import models


@pytest.mark.parametrize(("norm", "step"), [("linf", [-0.2, 0.2]), ("l2", [-0.12, 0.16])])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_pgd_finds_the_worst_case_of_a_linear_model(norm, step, scale):
    model, x, y = (
        linear([[3 * scale, -4 * scale], [0, 0]]),
        torch.tensor([[0.7, 0.3]]),
        torch.tensor([0]),
    )
    point = pgd(model, x, y, epsilon=0.2, step_size=0.1, steps=40, norm=norm, box=(0, 1))
    assert (point - x)[0].tolist() == approx(step, abs=1e-4)


@pytest.mark.parametrize(("norm", "order"), [("linf", torch.inf), ("l2", 2)])
def test_pgd_stays_in_the_ball_and_the_box(norm, order):
    x, y = torch.rand(20, 9).round(), torch.randint(3, (20,))
    points = pgd(nn.Linear(9, 3), x, y, epsilon=0.3, step_size=0.2, steps=5, norm=norm, box=(0, 1))
    assert 0.29 < (points - x).norm(order, dim=1).max() <= 0.3 + 1e-6
    assert points.min() >= 0 and points.max() <= 1


def test_pgd_takes_foolboxs_steps():
    model, x = with_statistics(models.vgg(11, 1 / 8)).eval(), torch.rand(4, 3, 32, 32)
    model[-1].weight.data /= model(x).std().item()  # or Foolbox's cross-entropy underflows
    y, peer = (
        model(x).argmax(1),
        foolbox.attacks.LinfPGD(abs_stepsize=0.01, steps=2, random_start=False),
    )
    theirs = peer.run(foolbox.PyTorchModel(model, (0, 1), device="cpu"), x, y, epsilon=0.03)
    ours = pgd(model, x, y, epsilon=0.03, step_size=0.01, steps=2, random_start=False)
    assert (ours - theirs).abs().lt(1e-6).float().mean() > 0.99


def test_compiled_steps_agree(monkeypatch):
    compile_with = torch.compile  # the graph is captured as usual, but no C compiler is needed
    monkeypatch.setattr(
        torch, "compile", lambda f, mode: compile_with(f, backend="aot_eager", fullgraph=True)
    )
    model, x, y = with_statistics(models.vgg(11, 1 / 16)), torch.rand(4, 3, 32, 32), torch.arange(4)
    plain, compiled = (
        pgd(model, x, y, epsilon=0.03, step_size=0.01, steps=2, compiled=c) for c in (False, True)
    )
    assert torch.equal(plain, compiled)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("model", [lin(1e-3), lin(1e3), nn.Sequential(lin(50), nn.Softmax(1))])
def test_robust_error_ignores_the_scale_of_the_scores(model, norm):
    x, y = torch.tensor([[1.0, 0]]), torch.tensor([0])
    assert [robust_error(model, x, y, epsilon=e, norm=norm, box=None) for e in (0.9, 1.2)] == [0, 1]


def test_robust_error_counts_mistakes_and_tries_every_rival():
    assert robust_error(lin(), torch.ones(4, 2), [0, 0, 0, 1], epsilon=0, box=None) == 0.25
    model = linear([[0, 0], [0, 0.1], [100, 0]], [0, -1, -50])
    assert robust_error(model, torch.zeros(1, 2), torch.tensor([0]), epsilon=0.6, box=(0, 1)) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [({"norm": "l1"}, "linf"), ({"epsilon": -1}, "epsilon"), ({"steps": -1}, "steps")],
)
def test_bad_settings_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        pgd(lin(), torch.ones(1, 2), [0], **{"epsilon": 1, "step_size": 1, "steps": 1} | change)


@pytest.mark.slow
def test_close_below_the_exact_robust_error(reference):
    model, test = (
        reference.network("mnist_mlp_certified"),
        reference.test_images("mnist_mlp_certified"),
    )
    assert 0.1425 <= robust_error(model, test.x, test.y, epsilon=0.1, box=(0, 1)) <= 0.1445
