"""One resumable training loop, for both papers and for every other `Variant`."""

import functools
import inspect
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.swa_utils import update_bn

from stablib.engine.attacks.within_radius import Threat, ascend
from stablib.engine.network.fast_layers import tuned_for_gradients
from stablib.engine.network.inputs import Box, assumed_box, batches, checked_box
from stablib.engine.network.isolation import flushing_denormals, seeded
from stablib.engine.network.layers import Conv, Dense
from stablib.engine.network.outputs import Logits, scores_in
from stablib.engine.network.tracing import UnsupportedModel, read_chain
from stablib.training.data import Data, Split, crop_and_flip
from stablib.training.optim import sam_backward
from stablib.training.penalty import scores_and_log_product
from stablib.training.runs import MLPRun, Run, VariantRun, VGGRun, batch_starts
from stablib.training.variant import Variant

__all__ = ["accuracy", "start_training"]

RECIPE_VERSION = 1  # part of every run's key: raise it when a change here alters trained weights
NUMBER = ":number"  # marks a slot of a checkpoint that was not a tensor

History = list[dict[str, float]]


@dataclass(frozen=True)
class Trainer:
    """A model part-way through a run.

    The schedule and the random state are functions of the seed and the epoch, so the tensors of
    `state` and the history are all that is needed to carry on exactly.
    """

    run: Run
    train: Split
    model: nn.Module
    optimisers: list[torch.optim.Optimizer]
    compiled: bool = False
    history: History = field(default_factory=list)
    box: Box = None  # of the attack

    @property
    def diverged(self) -> bool:
        return bool(self.history) and not math.isfinite(self.history[-1]["loss"])

    @property
    def finished(self) -> bool:
        if self.diverged or len(self.history) >= self.run.epochs:
            return True
        if isinstance(self.run, MLPRun) and self.run.to_the_cap:
            return False
        target = self.recipe.target_accuracy
        return bool(target and self.history and self.history[-1]["accuracy"] >= target)

    @functools.cached_property
    def recipe(self) -> Variant:
        return self.run.recipe

    @functools.cached_property
    def criterion(self) -> Any:
        """The objective or the loss, on the data's device."""
        given = self.recipe.objective or self.recipe.loss or F.cross_entropy
        x = self.train.x
        return given.to(x.device, x.dtype) if isinstance(given, nn.Module) else given

    def epochs(self) -> Iterator[dict[str, float]]:
        """Train to the end, pausing after each epoch with its line of the history."""
        while not self.finished:
            self.history.append(self._epoch(len(self.history)))
            yield self.history[-1]

    def _epoch(self, epoch: int) -> dict[str, float]:
        started, x, y = time.perf_counter(), self.train.x, self.train.y
        generator = torch.Generator(x.device).manual_seed(seed := self.run.seed * 1_000_003 + epoch)
        if schedule := self.recipe.schedule:
            for group in (group for each in self.optimisers for group in each.param_groups):
                first = group.setdefault("initial_lr", group["lr"])
                group["lr"] = first * schedule(epoch, self.run.epochs)
        order = torch.randperm(len(x), generator=generator, device=x.device)
        total = x.new_zeros(())
        with seeded(seed + 1), autotuning(), flushing_denormals():  # the seed is for dropout
            for rows in order.tensor_split(list(batch_starts(len(x), self.run.batch_size)[1:])):
                total += self.step(x[rows], y[rows], generator) * len(rows)
        if isinstance(self.run, MLPRun) and self.run.exact_statistics:
            with self._precision():  # training never reads them, so the weights stay on their path
                update_bn((x[rows] for rows in batches(x)), self.model)
        line = self._summary(epoch + 1, float(total) / len(x))
        return line | {"seconds": time.perf_counter() - started}

    def _summary(self, epoch: int, loss: float) -> dict[str, float]:
        line = {"epoch": epoch, "loss": loss}
        if self.recipe.target_accuracy:
            line["accuracy"] = accuracy(self.model, self.train)
        elif isinstance(self.run, VGGRun) and epoch in norm_epochs(self.run.epochs):
            line |= layer_norms(self.model, self.train.x[:2])
        elif epoch < self.run.epochs:
            return line
        # A last step can leave NaN in the weights and not in its loss.
        line["loss"] += 0 * float(sum(t.sum() for t in self.model.state_dict().values()))
        return line

    @torch.enable_grad()
    def step(self, x: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
        """Make one update on one batch. Returns the loss without waiting for the device."""
        recipe = self.recipe
        x = crop_and_flip(x, generator) if recipe.augment else x
        x = x.contiguous(memory_format=torch.channels_last) if recipe.channels_last else x
        if isinstance(self.run, VGGRun):
            with torch.no_grad(), self._precision():
                for _ in range(self.run.clean_passes):
                    self.model.train()(x)
        x = self._attacked(x, y, generator) if recipe.epsilon else x
        self.model.train()

        def loss() -> Tensor:
            with self._precision():
                if recipe.objective:  # it may switch the model's mode, or write into x
                    return self.criterion(self.model.train(), x.clone(), y).mean()
                if isinstance(self.run, VGGRun) and self.run.penalty:
                    scores, log_product = scores_and_log_product(self.model, x)
                    share = min(1, 2 * (len(self.history) + 1) / self.run.epochs)
                    return self.criterion(scores, y) + share * self.run.penalty * log_product
                return self.criterion(scores_in(self.model(x)), y).mean()

        if recipe.sam is not None:
            value = sam_backward(self.model, loss, recipe.sam, recipe.adaptive)
        else:
            value = loss()
            self.model.zero_grad()  # afterwards, since an objective's own attack may fill them
            value.backward()
        for optimiser in self.optimisers:
            optimiser.step()
        return value.detach()

    def _attacked(self, x: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
        """PGD against the model in evaluation mode, where a chain's BatchNorm folds away."""
        recipe, chain = self.recipe, None
        with suppress(UnsupportedModel):
            chain = read_chain(self.model.eval(), x[:2], x.dtype)
        size, steps = recipe.step_size, recipe.attack_steps
        size = 2.5 * recipe.epsilon / max(steps, 1) if size is None else size
        with self._precision():
            # Autocast would convert a chain's weights again at every step.
            dtype = torch.bfloat16 if self.run.mixed_precision else x.dtype
            scores = tuned_for_gradients(chain).to(dtype) if chain else Logits(self.model)
            threat = Threat(recipe.epsilon, box=self.box)
            return ascend(
                scores,
                x,
                y,
                threat,
                step_size=size,
                steps=steps,
                generator=generator,
                compiled=self.compiled,
            )

    def _precision(self) -> torch.autocast:
        device = self.train.x.device.type
        return torch.autocast(device, torch.bfloat16, enabled=self.run.mixed_precision)

    def state(self) -> dict[str, Tensor]:
        tensors = {f"model/{name}": value for name, value in self.model.state_dict().items()}
        if isinstance(self.criterion, nn.Module):
            tensors |= {f"loss/{k}": v for k, v in self.criterion.state_dict().items()}
        for i, optimiser in enumerate(self.optimisers):
            for index, slots in optimiser.state_dict()["state"].items():
                for slot, value in slots.items():  # a user's optimiser may count in plain numbers
                    if isinstance(value, int | float):
                        slot, value = slot + NUMBER, torch.from_numpy(np.array(value))
                    tensors |= {} if value is None else {f"optimiser{i}/{index}/{slot}": value}
        return tensors

    def restore(self, tensors: dict[str, Tensor], history: History) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

        self.model.load_state_dict(under("model/"))
        if under("loss/"):
            self.criterion.load_state_dict(under("loss/"))
        for i, optimiser in enumerate(self.optimisers):
            parameters = [p for group in optimiser.param_groups for p in group["params"]]
            state = {
                index: {
                    k.removesuffix(NUMBER): v.item()
                    if k.endswith(NUMBER)
                    else _laid_out_like(parameter, v)
                    for k, v in slots.items()
                }
                for index, parameter in enumerate(parameters)
                if (slots := under(f"optimiser{i}/{index}/"))
            }
            optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
        self.history[:] = history


def start_training(run: Run, data: Data, compiled: bool = False) -> Trainer:
    """Return a fresh trainer, on the device that holds the data."""
    device = data.train.x.device
    train = data.train.to(device, run.dtype)
    model = run.build(tuple(train.x.shape[1:]), data.classes).to(device)
    if (recipe := run.recipe).channels_last:
        model = model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if compiled:  # PyTorch compiles a function for eight models at most, and then stops
        torch.compiler.reset()
    made = (
        recipe.optimiser(model)
        if recipe.optimiser
        else torch.optim.Adam(model.parameters(), run.lr)
    )
    optimisers = list(made) if isinstance(made, Sequence) else [made]
    for optimiser in optimisers:
        _check_optimiser(optimiser, model)
    box = None
    if recipe.epsilon:
        box = checked_box(run.box, train.x) if isinstance(run, VariantRun) else attack_box(train.x)
    return Trainer(run, train, model, optimisers, compiled, box=box)


def attack_box(x: Tensor) -> Box:
    """Return the box that "auto" stands for. Images that were normalised have none."""
    return assumed_box(x) if x.min() >= 0 and x.max() <= 1 else None


@contextmanager
def autotuning() -> Iterator[None]:
    """Let cuDNN time its kernels and take the fastest, unless the caller wants runs to repeat."""
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark
    cudnn.benchmark = not (cudnn.deterministic or torch.are_deterministic_algorithms_enabled())
    try:
        yield
    finally:
        cudnn.benchmark = before


def _check_optimiser(optimiser: Any, model: nn.Module) -> None:
    name = type(optimiser).__name__
    if not hasattr(optimiser, "param_groups"):
        raise TypeError(
            f"optimiser must return optimisers only, and {name} is none. To change the rate, pass "
            "schedule=lambda epoch, epochs: factor."
        )
    if {p for group in optimiser.param_groups for p in group["params"]} - set(model.parameters()):
        raise ValueError("the optimiser may hold only parameters of the model that it is given")
    closure = inspect.signature(optimiser.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise TypeError(f"optimisers that need a closure, as {name} does, are not supported")


def norm_epochs(epochs: int) -> set[int]:
    """Pick the epochs that note the norms: enough for a curve, and dense at its steep start."""
    return {1, 2, 4, 8} | {math.ceil(epochs * k / 20) for k in range(1, 21)}


def layer_norms(model: nn.Module, probe: Tensor) -> dict[str, float]:
    """Return the Frobenius norm of each weight, with BatchNorm folded in; none unless a chain."""
    try:
        layers = read_chain(model.eval(), probe).layers
    except UnsupportedModel:
        return {}
    weights = [layer.weight for layer in layers if isinstance(layer, Dense | Conv)]
    return {f"norm_{i}": weight.norm().item() for i, weight in enumerate(weights, 1)}


@torch.no_grad()
def accuracy(model: nn.Module, split: Split) -> float:
    """Return the share of a split that the model gets right, and leave it in evaluation mode."""
    model.eval()
    hits = [(scores_in(model(split.x[i])).argmax(1) == split.y[i]).sum() for i in batches(split.x)]
    return int(torch.stack(hits).sum()) / len(split)


def _laid_out_like(parameter: Tensor, value: Tensor) -> Tensor:
    """Files hold contiguous tensors, while channels-last weights have channels-last momenta."""
    return torch.empty_like(parameter).copy_(value) if value.shape == parameter.shape else value
