"""A run of either paper's recipe, on a model that a function in a cell builds."""

from dataclasses import replace

import pytest
import torch
from helpers import MLP, VGG, Forward, nine_samples
from torch import nn

from stablib.experiments.jobs import Job
from stablib.experiments.store import open_store
from stablib.experiments.workers import run_locally

CPU = torch.device("cpu")


def gated(activation):
    def build(width, shape, classes):
        first, last = nn.Conv2d(shape[0], 2, 8, 8), nn.Linear(32, classes)
        nn.init.zeros_(last.bias)
        return Forward(
            lambda m, x: m.b((activation(m.a(x)) * m.a(x)).view(len(x), -1)), a=first, b=last
        )

    return build


def test_a_model_that_is_no_chain_trains_in_workers_under_its_own_key(tmp_path):
    store, data = open_store(tmp_path), nine_samples()
    runs = [replace(run, architecture=gated(torch.tanh)) for run in (MLP, VGG)]
    jobs = [Job(run, store, tmp_path, given=data) for run in runs]
    run_locally(jobs, [CPU, CPU])
    for job in jobs:
        assert job.problem() is None and job.entry.record()["own"] == str(job.run)
        assert str(job.run).startswith("build x") and isinstance(job.entry.model(job.run), Forward)
        others = (replace(job.run, architecture=f) for f in (gated(torch.tanh), gated(abs), None))
        assert [store.entry(run, data) == job.entry for run in others] == [True, False, False]


def test_double_precision_keeps_its_own_initialisation():
    model = replace(MLP, architecture=gated(abs), float64=True).build((1, 32, 32), 3)
    assert not model.b.bias.any() and (model.b.weight != model.b.weight.float()).any()
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(("run", "setting"), [(VGG, {"penalty": 1}), (MLP, {"network": "cnn"})])
def test_settings_of_the_built_in_networks_are_refused(run, setting):
    with pytest.raises(ValueError, match="architecture"):
        replace(run, architecture=gated(abs), **setting)
