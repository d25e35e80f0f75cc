"""Keeping a measurement and its caller from changing each other."""

import copy
import functools
import platform
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

P = ParamSpec("P")
T = TypeVar("T")


@contextmanager
def without_tf32() -> Iterator[None]:
    """A GPU convolves with 10-bit mantissas by default, and a witness may hold only in those."""
    backends: Any = torch.backends
    matmul, cudnn = backends.cuda.matmul, backends.cudnn
    with ExitStack() as restore:

        def switch(holder: Any, name: str, value: Any) -> None:
            restore.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, value)

        # PyTorch has two sets of switches, and reading the older raises once the two disagree.
        # So the older are used for as long as the caller has kept them in step.
        with suppress(RuntimeError):
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                cpu = backends.mkldnn.matmul
                switch(cpu, "fp32_precision", cpu.fp32_precision)
                restore.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            if cudnn.allow_tf32:
                switch(cudnn, "allow_tf32", False)
        for operation in (matmul, cudnn.conv, cudnn.rnn):
            if operation.fp32_precision == "tf32":
                switch(operation, "fp32_precision", "ieee")
        yield


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """Take numbers under 10⁻³⁸ for 0 on this thread. A CPU is many times slower on them.

    Channels that have died in training are full of them. No proof may run inside this.
    """
    # Enough of them to start the pool of threads now, which would otherwise inherit the setting.
    was_flushing = not (torch.full((2**17,), 1e-30, device="cpu").float() * 1e-10).any()
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


def isolated(function: Callable[P, T]) -> Callable[P, T]:
    """Run without gradients, autocast or TF32, and leave the caller's random state as it was."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        with torch.inference_mode(False), torch.no_grad(), without_tf32(), ExitStack() as stack:
            for device in ("cpu", "cuda"):
                if torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, enabled=False))
            stack.enter_context(_random_state_kept())
            stack.enter_context(compiling("force_eager"))
            # A closure in the private copy may still call the original's layers.
            models = [a for a in (*args, *kwargs.values()) if isinstance(a, nn.Module)]
            for module in (module for model in models for module in model.modules()):
                if getattr(module, "training", False):
                    stack.callback(setattr, module, "training", True)
                    module.training = False
            return function(*args, **kwargs)

    return wrapper


@contextmanager
def compiling(stance: Literal["default", "force_eager"]) -> Iterator[None]:
    """Call `torch.compiler.set_stance`, but spare its slow import if nothing was compiled."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance(stance))
        yield


@contextmanager
def _random_state_kept() -> Iterator[None]:
    cards = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(cards), ExitStack() as restore:
        restore.callback(np.random.set_state, np.random.get_state())
        restore.callback(random.setstate, random.getstate())
        yield


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for a while. Afterwards they are as they were."""
    with _random_state_kept():
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        yield


class _WithoutHistory(TorchFunctionMode):
    """deepcopy refuses tensors with a history, such as activations that a model has kept."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copied(value: T) -> T:
    with _WithoutHistory():
        return copy.deepcopy(value)


@contextmanager
def put_back(value: Any) -> Iterator[None]:
    """Afterwards, give an object its attributes again, and a module its tensors' values.

    A copy would not do for a loss, since a model's hooks may hand their values to the original.
    """
    holders, tensors = [getattr(value, "__dict__", {})], []
    if isinstance(value, nn.Module):
        holders = [own for each in value.modules() for own in (vars(each), each._buffers)]
        tensors = [(t, t.data.clone()) for t in (*value.parameters(), *value.buffers())]
    before = [dict(holder) for holder in holders]
    try:
        yield
    finally:
        for holder, own in zip(holders, before, strict=True):
            holder.clear()
            holder.update(own)
        for tensor, data in tensors:
            tensor.grad, tensor.data = None, data


def moved(model: nn.Module, device: torch.device) -> nn.Module:
    """Do as `model.to` does, also for tensors that are plain attributes or in lists of them."""
    for module in model.to(device).modules():
        for name, value in vars(module).items():
            if name not in ("_parameters", "_buffers") and any(
                map(torch.is_tensor, tree_leaves(value))
            ):
                vars(module)[name] = tree_map_only(torch.Tensor, lambda t: t.to(device), value)
    return model


@functools.cache
def processor() -> str:
    with suppress(OSError, IndexError):
        return Path("/proc/cpuinfo").read_text().split("model name")[1].split("\n")[0].strip("\t :")
    return platform.processor() or platform.machine()


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"


def frozen_copy(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"the model must be a torch.nn.Module, not {type(model).__name__}. Only "
            "boundary_distance and measure_stability take other functions."
        )
    model = copied(model)
    if any(map(is_lazy, model.parameters())):
        raise ValueError("a lazy layer of the model has no weights yet; load or train them first")
    if not all(has_float64(t.device) for t in (*model.parameters(), *model.buffers())):
        model = model.cpu()  # proofs need float64, and so do the checks of a witness
    with suppress(NotImplementedError):  # an exported graph has its mode built in
        model.eval()
    for name, module in model.named_modules():
        if isinstance(module, _BatchNorm) and module.running_mean is None:
            raise ValueError(
                f"the {type(module).__name__} {name!r} has track_running_stats=False, so a "
                "sample's label depends on the rest of its batch. Give it running statistics."
            )
        if isinstance(module, nn.DataParallel):  # its scattering and threads cannot be read
            module.device_ids = []
        if isinstance(module, nn.RNNBase):  # cuDNN has a backward pass in training mode only
            module.train().dropout = 0.0
            module.flatten_parameters()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(False)
        if not parameter.sum().isfinite() and not parameter.isfinite().all():
            raise ValueError(f"the weight {name} holds NaN or infinity; did training diverge?")
    return model
