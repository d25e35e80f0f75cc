"""Everything keeps its tensors on one device. This shows placement only, and is no GPU test."""

import copy

import numpy as np
import pytest
import torch
from helpers import RUNS, Forward, nine_samples, relu_net, with_statistics
from pytest import approx
from second_device import DEVICE, Generator, SecondDevice
from torch import nn

import stablib
from stablib import measurements
from stablib.display import plots
from stablib.engine.certificates.proof import Proof
from stablib.engine.certificates.radius import certificates
from stablib.engine.certificates.tuning.ball import ball_work
from stablib.engine.network.classifier import prepare
from stablib.measurements import controls, distances
from stablib.tools.audit import figures, tables
from stablib.tools.audit.case import open_case
from stablib.tools.audit.findings import examine, sample_table
from stablib.tools.readers.options import read_options
from stablib.training import models
from stablib.training.data import Data, Split
from stablib.training.loop import start_training


@pytest.fixture
def card(monkeypatch):
    mode = SecondDevice()
    mode.free = 80 * 2**30
    monkeypatch.setattr(torch, "Generator", Generator)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (mode.free, mode.free))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 0)
    with mode:
        yield mode


def test_the_emulation_refuses_and_counts(card):
    here, there = torch.ones(3), torch.ones(3).to(DEVICE)
    for mistake in (
        lambda: here + there,
        lambda: here[there.long()],
        lambda: there * torch.arange(3),
        lambda: there.uniform_(generator=torch.Generator()),
        lambda: nn.Linear(3, 1)(there),
        there.numpy,
    ):
        with pytest.raises((RuntimeError, TypeError), match="device"):
            mistake()
    assert (there[here.long()] * here[0]).device == DEVICE and not card.transfers
    assert float(there.sum()) == there.cpu().numpy().sum() and card.transfers.total() == 2


def residual():
    def forward(self, x):
        z = self.first(x).relu()
        return self.last(nn.functional.max_pool2d(z + self.second(z).relu(), 2).flatten(1))

    layers = nn.Conv2d(1, 2, 3, padding=1), nn.Conv2d(2, 2, 3, padding=1), nn.Linear(8, 3)
    return Forward(forward, **dict(zip(("first", "second", "last"), layers, strict=True)))


MODELS = {
    "mlp": lambda: with_statistics(models.mlp(16, 8, 2, 3)),
    "tanh": lambda: nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 3)),
    "residual": residual,
}
BOX, UNITS = (-3 * np.ones((1, 4, 4)), 3), np.arange(16.0).reshape(4, 4)
CALLS = {
    "l2": lambda m, x, y: stablib.measure_stability(m, x, y).lower,
    "linf": lambda m, x, y: stablib.measure_stability(m, x, norm="linf", box=BOX).lower,
    "units": lambda m, x, y: stablib.measure_stability(m, x, scale=UNITS, effort="low").lower,
    "tuned": lambda m, x, y: stablib.lipschitz_bound(m, x.shape[1:], method="tuned"),
    "pgd": lambda m, x, y: stablib.pgd(m, x, y, epsilon=0.1, step_size=0.1, steps=2, box=BOX).sum(),
    "attacked": lambda m, x, y: stablib.robust_error(m, x, y, epsilon=0.3, box=BOX, steps=3),
    "proven": lambda m, x, y: stablib.certified_error(m, x, y, epsilon=0.3, box=BOX),
    "outcomes": lambda m, x, y: stablib.measure_robustness(m, x, y, epsilon=0.3, box=BOX).upper,
    "margins": lambda m, x, y: stablib.certified_margins(m, x, y, epsilon=0.1, box=None).sum(),
}


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_measurements(call, build, request):
    model, x = build().eval(), torch.randn(3, 1, 4, 4).clamp(-3, 3)
    expected = call(model, x, y := model(x).argmax(1))
    request.getfixturevalue("card")
    assert float(call(model.to(DEVICE), x, y)) == approx(float(expected), rel=0.05)


@pytest.mark.slow
def test_the_semidefinite_bound_a_limit_and_a_search_by_labels(card):
    model, x = relu_net((6, 8, 8, 3)).to(DEVICE), torch.randn(2, 6).to(DEVICE)
    lower = stablib.certified_radius(model, x, method="semidefinite")
    found = stablib.measure_stability(model, x, norm="linf", seconds=1)
    assert lower.device == found.points.device == DEVICE and 0 < found.lower <= found.upper
    stepped = Forward(lambda self, z: self.inner((4 * z).round()), inner=model)
    assert stablib.boundary_distance(stepped, x, effort="low").found.all()


@pytest.mark.parametrize("run", RUNS, ids=str)
def test_a_training_step_waits_for_nothing_and_a_run_resumes(run, card):
    data = nine_samples().to(DEVICE)
    trainer = start_training(run, data)
    next(trainer.epochs())
    resumed = start_training(run, data)
    resumed.restore({k: v.cpu() for k, v in trainer.state().items()}, trainer.history)
    card.transfers.clear()
    loss = trainer.step(data.train.x, data.train.y, torch.Generator(DEVICE))
    assert loss.device == DEVICE and not card.transfers
    assert resumed.model.state_dict().popitem()[1].device == DEVICE


@pytest.mark.slow
def test_the_notebooks_measurements(card):
    split = Split(torch.rand(6, 1, 4, 4), torch.arange(6) % 3)
    data, model = Data("toy", split, split, 3).to(DEVICE), MODELS["mlp"]().eval().to(DEVICE)
    attack = {"epsilon": 0.1, "steps": 2, "points": 2}
    for function, settings in (
        (measurements.stability, {"points": 2, "local_points": 1}),
        (measurements.batch_norm_readings, {"points": 2}),
        (measurements.boundary_images, {"count": 2}),
        (measurements.gaps_and_norms, attack),
        (measurements.complexity_bounds, attack),
        (measurements.attack_comparison, attack),
        (controls.co_stability_bracket, {"points": 2}),
        (distances.l2_distances, {"points": 2, "local_points": 1}),
        (distances.linf_distances, {"points": 2}),
    ):
        assert isinstance(function(model, data, **settings), list)


def test_compare(card, tmp_path):
    def build(width, shape, classes):
        return nn.Sequential(nn.Linear(3, width), nn.ReLU(), nn.Linear(width, classes))

    variants = {"weighted": stablib.Variant(build, nn.CrossEntropyLoss(torch.tensor([1.0, 2.0])))}
    variants["attacked"] = stablib.Variant(build, epsilon=0.1, attack_steps=1)
    x, small = torch.randn(20, 3), {"widths": 4, "seeds": 0, "epochs": 1, "points": 2}
    given = {"epsilon": 0.1, "scale": "std", "store": tmp_path, "device": str(DEVICE)}
    runs = stablib.compare(variants, (x, x[:, 0] > 0), **small, **given).runs
    assert runs["problem"].tolist() == ["", ""] and card.transfers and (runs["lower"] > 0).all()


def test_an_audit_of_a_model_with_plain_tensors(card, tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self):\n"
        "        super().__init__(3, 2)\n"
        "        self.mean, self.more = torch.ones(3), {'std': [torch.ones(3)]}\n"
        "    def forward(self, x):\n"
        "        return super().forward((x.cuda() - self.mean) / self.more['std'][0])\n"
    )
    np.savez(tmp_path / "d.npz", x=np.random.default_rng(0).normal(size=(4, 3)), y=[0, 1, 0, 1])
    given = dict.fromkeys(("data", "train_data"), f"{tmp_path}/d.npz") | {"epsilon": 0.1}
    case = open_case(read_options(given | {"model": f"{tmp_path}/net.py:Net", "device": "cpu:1"}))
    found = examine(case, case.subjects[0])
    assert found.stability.points.device == DEVICE and len(sample_table(case, found)) == 4
    assert found.stability.lower == approx(found.stability.upper, rel=1e-3)
    assert tables.norms([found]).size and tables.nearest_samples(case, found).size
    plots.finish(figures.least_stable(case, found))


def test_data_parallel_keeps_its_certificate(card):
    model, x = relu_net((6, 8, 3)).to(DEVICE), torch.randn(3, 6)
    wrapped = nn.DataParallel(copy.deepcopy(model))
    wrapped.device_ids, wrapped.src_device_obj = [0, 1], DEVICE  # as where there are two cards
    assert stablib.measure_stability(wrapped, x).lower == stablib.measure_stability(model, x).lower


def test_more_rows_cost_no_more_waits(card):
    """On a CPU, a network of this size is certified a row at a time."""
    model, counts = relu_net((1024, 1024, 8, 3)).to(DEVICE), []
    for rows in (1, 4):
        card.transfers.clear()
        certificates(*prepare(model, torch.rand(rows, 1024)), ["local"], light_tuning=True)
        counts.append(card.transfers.total())
    assert 0 < counts[1] < 1.5 * counts[0], counts


def test_the_limit_on_memory_follows_the_card(card):
    model, x = relu_net((64, 64, 64, 3)).to(DEVICE), torch.rand(2, 64)
    sizes = []
    for card.free in (80 * 2**30, 2**22, 2**10):
        proof = Proof.of(*prepare(model, x), None)
        sizes.append((proof.ball_size, ball_work(proof.points(slice(1)))[0] < np.inf))
    assert sizes == [(2**16, True), (2, True), (1, False)]
    assert "what a GPU has free" in stablib.measure_stability(model, x).note
