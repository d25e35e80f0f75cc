"""The ideas that `compare` can express, and the wrong answers that it must not give."""

import argparse
import functools
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx
from torch import nn
from torch.nn import functional as F

import stablib
from stablib import Variant
from stablib.engine.files import digest
from stablib.experiments.fingerprint import fingerprint
from stablib.tools.comparison.result import Comparison
from stablib.tools.comparison.sweep import _code
from stablib.tools.readers.splits import own_data
from stablib.training.loop import start_training
from stablib.training.runs import VariantRun, VGGRun

Y = np.arange(60) % 2
X = np.random.default_rng(0).normal(size=(60, 3)).astype("f4") * [0.3, 1, 1] + np.c_[4 * Y - 2] * [
    1,
    0,
    0,
]


def line(width, shape, classes):
    return nn.Linear(shape[0], classes)


@pytest.fixture
def compare(tmp_path):
    small = {"seeds": [0], "epochs": 8, "batch_size": 16, "lr": 0.1, "store": tmp_path / "store"}
    return lambda variants, data=(X, Y), **given: stablib.compare(variants, data, **small | given)


def test_an_objective_stands_for_a_loss_and_can_penalise_the_gradient(compare):
    def plain(model, x, y):
        F.cross_entropy(model.eval()(x.requires_grad_()), y).backward()  # as an attack might
        return F.cross_entropy(model.train()(x), y)

    def penalised(model, x, y):
        (slope,) = torch.autograd.grad(model(x.requires_grad_())[:, 0].sum(), x, create_graph=True)
        return F.cross_entropy(model(x), y) + 10 * slope.square().mean()

    variants = {"loss": line, "same": Variant(line, objective=plain)}
    variants |= {"sam": Variant(line, sam=0.1), "same sam": Variant(line, objective=plain, sam=0.1)}
    result = compare(variants | {"flat": Variant(line, objective=penalised)})
    weights = {name: result.model(name).weight for name in result.runs["variant"]}
    assert weights["loss"].equal(weights["same"]) and weights["sam"].equal(weights["same sam"])
    assert weights["flat"][0].norm() < 0.2 * weights["loss"][0].norm()
    with pytest.raises(ValueError, match="only one"):
        Variant(line, F.nll_loss, objective=plain)


def test_a_variant_without_an_objective_keeps_its_stored_key():
    released = "model loss optimiser schedule epsilon step_size attack_steps sam adaptive"
    released += " target_accuracy augment channels_last revision"
    variant = Variant(line, epsilon=0.1)
    parts = {name: fingerprint(getattr(variant, name)) for name in released.split()}
    assert _code(variant, 1, None, own_data((X, Y), {}, [])) == digest(parts)


@pytest.mark.parametrize(("norm", "dual"), [(None, 1), ("l2", 2)])
def test_the_robust_error_is_bracketed_in_the_given_units(compare, norm, dual):
    table = pd.DataFrame(X, columns=list("abc"))
    units = {"c": 0, "b": 1, "a": 2}
    result = compare({"line": line}, (table, Y), epsilon=0.9, scale=units, effort="low", norm=norm)
    (run,), test, model = result.runs.itertuples(), result.jobs[0].data.test, result.model("line")
    leads = (model(test.x) @ torch.tensor([-1.0, 1]) * (2 * test.y - 1)).detach()
    normal = (model.weight[1] - model.weight[0]).detach() * torch.tensor([2, 1, 0])
    exact = float((leads < 0.9 * normal.norm(dual)).double().mean())
    assert 0 < exact < 1 and run.robust_error == run.certified_error == approx(exact)
    assert (run.lower, run.upper) == approx([float(leads.mean() / normal.norm())] * 2, rel=1e-3)
    assert f"within 0.9 in {norm or 'linf'}" in result.scale and len(result.plot().axes) == 3


def test_a_limit_in_seconds_and_a_box_for_each_feature(compare):
    result = compare({"line": line}, box=(X.min(0) - 1, X.max(0) + 1), seconds=60, epsilon=0.1)
    (run,) = result.runs.itertuples()
    assert run.lower == approx(run.upper, rel=0.01) and run.certified_error == 0


def test_two_measures_that_disagree_are_both_shown():
    shared = {"width": 8, "fitted": True, "status": "done", "remarks": "", "problem": ""}
    shared |= {"train_accuracy": 1, "test_accuracy": 0.9, "certified_error": 1, "lower": 0}
    rows = [
        {"variant": name, "seed": seed, "upper": upper + seed * error / 99, **shared}
        | {"robust_error": error}
        for name, upper, error in (("plain", 1, 0.5), ("adversarial", 0.8, 0.2))
        for seed in range(3)
    ]
    result = Comparison(pd.DataFrame(rows), 0.02, "")
    assert "robust error -30.0 points, which ranks them the other way" in repr(result)
    assert result.means["robust_error"].tolist() == approx([0.5, 0.2])


def test_a_model_that_predicts_one_class_wins_nothing(compare):
    y = np.arange(1000) < 10
    x = np.random.default_rng(0).normal(0, 0.2, size=(1000, 2)) + 1.5 * np.c_[y]

    def decayed(model):
        groups = [{"params": [model.weight], "weight_decay": 0.3}, {"params": [model.bias]}]
        return torch.optim.Adam(groups, 0.1)

    variants = {"base": line, "decayed": Variant(line, optimiser=decayed)}
    result = compare(variants, (x, y), seeds=[0, 1, 2], epochs=25, batch_size=200, points=10)
    (row,) = result.verdicts.itertuples()
    assert result.runs["test_accuracy"].tolist() == [1, 0.99] * 3
    assert row.difference > 0 and (row.verdict, row.evidence) == ("not tested", "")
    assert "decayed do no better than a model that predicts one class" in row.note


def test_a_test_part_that_was_trained_on_gives_no_verdict(compare):
    (row,) = compare({"a": line, "b": line}, [(X, Y), (X[:20], Y[:20])]).verdicts.itertuples()
    assert row.verdict == "not tested" and "also training samples" in row.note


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("batches", torch.zeros(()))

    def forward(self, scores, y):
        self.batches += 1
        return F.cross_entropy(scores, y, label_smoothing=min(0.9, float(self.batches) / 50))


def test_each_run_has_its_own_loss_and_resumes_it(compare, tmp_path):
    alone = compare({"a": Variant(line, Counting())}, seeds=[1], store=tmp_path / "other")
    after = compare({"a": Variant(line, loss := Counting())}, seeds=[0, 1])
    assert alone.runs["upper"][0] == after.runs["upper"][1] and loss.batches == 0
    setting = {"name": "", "code": "", "dataset": "", "width": 1, "batch_size": 16, "lr": 0.1}
    runs = [VariantRun(variant=Variant(line, Counting()), epochs=4, **setting) for _ in range(3)]
    whole, first, second = (start_training(run, own_data((X, Y), {}, [])) for run in runs)
    list(whole.epochs())
    next(first.epochs())
    second.restore(first.state(), first.history)
    list(second.epochs())
    assert whole.model.weight.equal(second.model.weight)


def test_a_loss_still_hears_from_the_models_hooks(compare):
    class Penalty(nn.Module):
        heard = 0

        def forward(self, scores, y):
            return F.cross_entropy(scores, y) + self.heard

    def hooked(*sizes):
        model = line(*sizes)
        model.register_forward_hook(
            lambda m, x, z: setattr(loss, "heard", m.training * z.square().mean())
        )
        return model

    result = compare({"plain": line, "hooked": Variant(hooked, loss := Penalty())}, seeds=[0, 1])
    assert result.model("hooked", seed=1).weight.norm() < result.model("plain").weight.norm() / 2


def test_what_a_variant_cannot_have_is_said(compare):
    class Scaled(nn.Linear):
        def forward(self, scores, y):
            return F.cross_entropy(super().forward(scores), y)

    def scheduled(model):
        sgd = torch.optim.SGD(model.parameters(), 0.1)
        return [sgd, torch.optim.lr_scheduler.StepLR(sgd, 4, 0.1)]

    shared = Counting()
    variants = {
        "plain": line,
        "closure": Variant(line, lambda scores, y: shared(scores, y)),
        "scheduler": Variant(line, optimiser=scheduled),
        "lbfgs": Variant(line, optimiser=lambda model: torch.optim.LBFGS(model.parameters())),
        "other": Variant(line, optimiser=lambda _: torch.optim.SGD(Scaled(2, 2).parameters())),
    }
    runs = (result := compare(variants)).runs.set_index("variant")
    verdict = result.verdicts.iloc[0]
    assert verdict["verdict"] == "not tested" and "closure share state" in verdict["note"]
    assert "only parameters of the model" in runs["problem"]["other"]
    with pytest.raises(ValueError, match="the loss of 'a' has parameters"):
        compare({"a": Variant(line, Scaled(2, 2))})
    with pytest.raises(ValueError, match="a run with penalty"):
        compare({"a": VGGRun(dataset="mnist5k", penalty=0.1).recipe})
    assert "StepLR" in runs["problem"]["scheduler"] and "schedule=" in runs["problem"]["scheduler"]
    assert "need a closure, as LBFGS does, are not supported" in runs["problem"]["lbfgs"]


@pytest.mark.parametrize("holder", [argparse.Namespace, argparse.ArgumentParser])
def test_a_setting_on_a_librarys_object_is_watched(compare, holder):
    args, uppers = holder(), []
    variant = Variant(line, lambda s, y: F.cross_entropy(s, y, label_smoothing=args.smoothing))
    for args.smoothing in (0, 0.4, 0):
        uppers.append(compare({"a": variant}).runs["upper"][0])
    assert uppers[0] == uppers[2] != uppers[1]


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 20, 70)])
def test_paper_bs_recipe_takes_images_of_any_size(compare, shape):
    x, run = torch.rand(10, *shape), VGGRun(dataset="mnist5k")
    recipe = replace(run, epsilon=0.1, step_size=0.1, attack_steps=1).recipe
    small = functools.partial(compare, epochs=1, points=1, method="spectral", effort="low")
    (row,) = small({"vgg": recipe}, (x, Y[:10]), widths=1 / 32).runs.itertuples()
    assert row.problem == "" and math.isfinite(row.log10_norm_product)
