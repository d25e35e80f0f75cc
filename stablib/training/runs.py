"""Everything that decides a trained model, as frozen values that key the run store."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, ClassVar

import torch
from torch import nn

from stablib.engine.network.inputs import Box
from stablib.engine.network.isolation import copied, seeded
from stablib.engine.network.outputs import scores_in
from stablib.training import models
from stablib.training.data import DATASETS, is_own, padding
from stablib.training.optim import adam_and_muon
from stablib.training.variant import Variant

__all__ = ["MLPRun", "VGGRun"]

# Left out of a run's key at these values, so that stored runs without them keep their keys.
OPTIONAL_SETTINGS: dict[str, Any] = {
    "draw_subset": False,
    "float64": False,
    "network": "mlp",
    "to_the_cap": False,
}
OPTIONAL_SETTINGS |= {"exact_statistics": False, "xavier": False, "clean_passes": 0}
OPTIONAL_SETTINGS |= {"penalty": 0, "snapshots": (), "architecture": None}
NETWORKS = {"mlp": "MLP", "step": "Heaviside MLP", "cnn": "CNN"}


@dataclass(frozen=True, kw_only=True)
class Run:
    kind: ClassVar[str]
    side: ClassVar[int | None] = None
    redraws_weights: ClassVar[bool] = True

    dataset: str
    n: int | None = None  # training samples; None for all
    seed: int = 0
    depth: int
    width: float
    epochs: int
    batch_size: int
    lr: float
    mixed_precision: bool = False  # bfloat16 in the forward passes of training
    float64: bool = False  # slower, but then every CPU trains the same weights to many digits
    draw_subset: bool = False  # the seed chooses the n samples too, instead of taking the first
    # `architecture(width, sample_shape, classes)` builds the model, in place of the recipe's own.
    architecture: Callable[[Any, tuple[int, ...], int], nn.Module] | None = None

    def __post_init__(self) -> None:
        if not (self.dataset in DATASETS or is_own(self.dataset) or isinstance(self, VariantRun)):
            raise ValueError(f"there is no data set {self.dataset!r}; choose from {list(DATASETS)}")
        self._require(depth=1, epochs=1, batch_size=2, seed=0)
        if self.architecture is not None:
            Variant(self.architecture)  # refuses what is no function
        if self.float64 and self.mixed_precision:
            raise ValueError("float64 and mixed_precision exclude each other; turn one of them off")
        for name in ("width", "lr"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be a positive number, not {getattr(self, name)}")

    def _require(self, **least: float) -> None:
        for name, bound in least.items():
            if not getattr(self, name) >= bound:
                raise ValueError(f"{name} must be at least {bound}, not {getattr(self, name)}")

    @property
    def dtype(self) -> torch.dtype:
        """Of the weights and the data."""
        return torch.float64 if self.float64 else torch.float32

    @property
    def precision(self) -> str:
        return "bfloat16" if self.mixed_precision else "float64" if self.float64 else "float32"

    def settings(self) -> dict[str, Any]:
        given = {k: v for k, v in asdict(self).items() if (k, v) not in OPTIONAL_SETTINGS.items()}
        named = {} if self.architecture is None else {"architecture": self._own_name}
        return {"kind": self.kind, **given, **named}

    @property
    def _own_name(self) -> str:
        function = getattr(self.architecture, "func", self.architecture)  # of a partial
        return "" if function is None else getattr(function, "__name__", type(function).__name__)

    def build(self, sample_shape: tuple[int, ...], classes: int) -> nn.Module:
        """Return the untrained model for this seed. The global random state is left as it was."""
        with seeded(self.seed), torch.device("cpu"):
            if self.architecture is not None:
                with _default_dtype(self.dtype):  # redrawing would undo its own initialisation
                    return _checked_model(self.architecture, self, sample_shape, classes)
            model = self._architecture(sample_shape, classes).to(self.dtype)
            for layer in model.modules() if self.float64 and self.redraws_weights else ():
                if isinstance(layer, nn.Linear | nn.Conv2d):
                    layer.reset_parameters()  # drawn in float32, the last bit depends on the CPU
            return model

    @property
    def recipe(self) -> Variant:
        """What the training loop follows. It can be given to `compare` as it is."""
        return Variant(self._at_width)

    def _at_width(self, width: float, sample_shape: tuple[int, ...], classes: int) -> nn.Module:
        if self.architecture is not None:
            return self.architecture(width, sample_shape, classes)
        return replace(self, width=width)._architecture(sample_shape, classes)

    def _architecture(self, sample_shape: tuple[int, ...], classes: int) -> nn.Module:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class MLPRun(Run):
    """Paper A's recipe. Training stops at `target_accuracy`, or after `epochs` at the latest."""

    kind: ClassVar[str] = "mlp"

    depth: int = 4
    width: int = 256
    epochs: int = 100
    batch_size: int = 256
    lr: float = 1e-3
    target_accuracy: float = 0.99
    batch_norm: bool = True
    sharpness: str = "none"  # or "sam", "asam"
    rho: float = 0.0  # the radius of SAM or ASAM
    network: str = "mlp"  # or one that the paper's full version adds: "step", "cnn"
    to_the_cap: bool = False  # train for all the epochs, though the target is reached
    exact_statistics: bool = False  # BatchNorm's are taken afresh after each epoch, not left to lag

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(rho=0)
        if self.sharpness not in ("none", "sam", "asam"):
            raise ValueError(f"sharpness must be none, sam or asam, not {self.sharpness!r}")
        if self.network not in NETWORKS:
            raise ValueError(f"network must be one of {', '.join(NETWORKS)}, not {self.network!r}")
        if self.network != "mlp" and self.architecture is not None:
            raise ValueError("architecture takes the place of network; give only one of them")
        if self.network == "cnn" and not self.batch_norm:
            raise ValueError("the CNN always has BatchNorm; leave batch_norm on")
        if not 0 < self.target_accuracy <= 1:
            raise ValueError(f"target_accuracy is a share in (0, 1], not {self.target_accuracy}")

    def __str__(self) -> str:
        extra = "" if self.sharpness == "none" else f" {self.sharpness.upper()}"
        if self.to_the_cap:
            extra += f" for {self.epochs} epochs"
        name = f"{self._own_name} " if self._own_name else f"{NETWORKS[self.network]} {self.depth}"
        return f"{name}x{self.width}{extra} {self.dataset} seed {self.seed}"

    @property
    def recipe(self) -> Variant:
        return Variant(
            self._at_width,
            optimiser=functools.partial(adam_and_muon, lr=self.lr),
            sam=None if self.sharpness == "none" else self.rho,
            adaptive=self.sharpness == "asam",
            target_accuracy=self.target_accuracy,
            channels_last=self.network == "cnn",
        )

    def _architecture(self, sample_shape: tuple[int, ...], classes: int) -> nn.Module:
        sizes = self.width, self.depth, classes
        if self.network == "cnn":
            return models.cnn(sample_shape, *sizes)
        activation = models.Heaviside if self.network == "step" else nn.ReLU
        return models.mlp(
            math.prod(sample_shape), *sizes, batch_norm=self.batch_norm, activation=activation
        )


@dataclass(frozen=True, kw_only=True)
class VGGRun(Run):
    """Paper B's recipe. The rate drops tenfold after half, and three quarters, of the epochs."""

    kind: ClassVar[str] = "vgg"
    side: ClassVar[int | None] = models.VGG_SIDE

    depth: int = 11
    width: float = 1.0
    epochs: int = 200
    batch_size: int = 128
    lr: float = 0.1
    momentum: float = 0.9
    weight_decay: float = 5e-4
    augment: bool = False
    epsilon: float = 0.0  # of the l-infinity attack in training; 0 is standard training
    step_size: float = 0.0
    attack_steps: int = 0
    # Two details of the authors' code that their text leaves out.
    xavier: bool = False  # start from Xavier's weights with gain √2, in place of PyTorch's
    clean_passes: int = 0  # through BatchNorm's statistics, before each attacked batch
    # The weight of ln ∏‖W‖ in the loss, with BatchNorm folded in. It rises over half the epochs.
    penalty: float = 0.0
    snapshots: tuple[int, ...] = ()  # the store also keeps the weights after these epochs

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(weight_decay=0, epsilon=0, step_size=0, attack_steps=0, clean_passes=0)
        self._require(penalty=0)
        if self.penalty and self.architecture is not None:
            raise ValueError("penalty reads the layers of the built-in VGG; leave architecture out")
        if not all(1 <= epoch <= self.epochs for epoch in self.snapshots):
            raise ValueError(f"snapshots must lie from 1 to {self.epochs}, not {self.snapshots}")
        if self.depth not in models.VGG_REPEATS:
            raise ValueError(f"a VGG has depth 11, 13, 16 or 19, not {self.depth}")

    def __str__(self) -> str:
        penalty = f" penalty {self.penalty:.3g}" if self.penalty else ""
        name = self._own_name or f"VGG-{self.depth}"
        return (
            f"{name} x{self.width:g} {self.training} {self.dataset} n={self.n or 'all'} "
            f"decay {self.weight_decay:g}{penalty} seed {self.seed}"
        )

    @property
    def training(self) -> str:
        return "adversarial" if self.epsilon else "standard"

    def build(self, sample_shape: tuple[int, ...], classes: int) -> nn.Module:
        model = super().build(sample_shape, classes)
        if self.xavier:
            generator = torch.Generator("cpu").manual_seed(self.seed)
            for layer in model.modules():
                if isinstance(layer, nn.Linear | nn.Conv2d):
                    nn.init.xavier_uniform_(layer.weight, math.sqrt(2), generator)
        return model

    def rate(self, epoch: int) -> float:
        return self.lr * two_drops(epoch, self.epochs)

    @property
    def recipe(self) -> Variant:
        return Variant(
            self._at_width,
            optimiser=self._sgd,
            schedule=two_drops if type(self).rate is VGGRun.rate else self._own_schedule,
            epsilon=self.epsilon,
            step_size=self.step_size,
            attack_steps=self.attack_steps,
            augment=self.augment,
            channels_last=self.architecture is None,  # a user's model may call `view`
        )

    def _own_schedule(self, epoch: int, epochs: int) -> float:
        return replace(self, epochs=epochs).rate(epoch) / self.lr

    def _sgd(self, model: nn.Module) -> torch.optim.SGD:
        decay = self.weight_decay
        return torch.optim.SGD(
            model.parameters(), self.lr, self.momentum, weight_decay=decay, foreach=True
        )

    @property
    def tau(self) -> float:
        """How far decay acts: a weight that the loss does not defend shrinks by about exp(-τ)."""
        steps = len(batch_starts(self.n or DATASETS[self.dataset].size, self.batch_size))
        rates = steps * sum(map(self.rate, range(self.epochs)))
        return self.weight_decay / (1 - self.momentum) * rates

    def _architecture(self, sample_shape: tuple[int, ...], classes: int) -> nn.Module:
        if len(sample_shape) != 3:
            raise ValueError(f"a VGG takes (channels, rows, columns), and not {sample_shape}")
        channels, rows, columns = sample_shape
        cells = max(1, rows // models.VGG_SIDE) * max(1, columns // models.VGG_SIDE)
        model = models.vgg(self.depth, self.width, channels, classes, cells=cells)
        if any(border := padding(sample_shape, models.VGG_SIDE)):
            return nn.Sequential(nn.ZeroPad2d(border), *model.children())
        return model


@dataclass(frozen=True, kw_only=True)
class VariantRun(Run):
    """A run of `compare`. `dataset` is empty if the data is the user's own."""

    kind: ClassVar[str] = "variant"
    redraws_weights: ClassVar[bool] = False  # that would undo the user's own initialisation

    name: str  # in the key too, so that variants which differ unseen never share a run
    variant: Variant = field(compare=False)
    code: str  # its fingerprint, which covers the box too
    box: Box = field(default=None, compare=False)  # of its attack
    depth: int = 1

    def __str__(self) -> str:
        return f"{self.name} width {self.width:g} seed {self.seed}"

    def settings(self) -> dict[str, Any]:
        left_out = ("variant", "depth", "architecture", "box")
        kept = (item.name for item in fields(self) if item.name not in left_out)
        return {"kind": self.kind} | {name: getattr(self, name) for name in kept}

    @property
    def recipe(self) -> Variant:
        return self.variant

    def _architecture(self, sample_shape: tuple[int, ...], classes: int) -> nn.Module:
        return _checked_model(self.variant.model, self, sample_shape, classes)


def _checked_model(
    function: Callable[..., nn.Module], run: Run, sample_shape: tuple[int, ...], classes: int
) -> nn.Module:
    model = function(run.width, sample_shape, classes)
    if not isinstance(model, nn.Module):
        raise TypeError(f"the function built a {type(model).__name__}; return an nn.Module")
    # A copy, or layers that the function closes over would carry their training on.
    model = copied(model).to("cpu", run.dtype).eval()
    with torch.no_grad():  # this also gives lazy layers their weights
        scores = scores_in(model(torch.zeros(2, *sample_shape, dtype=run.dtype)))
    if (shape := tuple(getattr(scores, "shape", ()))) != (2, classes):
        raise ValueError(f"for 2 samples the model must return shape (2, {classes}), not {shape}")
    return model.train()


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def two_drops(epoch: int, epochs: int) -> float:
    return 0.1 ** ((epoch >= epochs / 2) + (epoch >= epochs * 3 / 4))


def batch_starts(samples: int, batch_size: int) -> range:
    """BatchNorm cannot train on one sample, so a last batch of one joins the batch before it."""
    return range(0, samples - 1, batch_size)


def run_from(settings: dict[str, Any]) -> Run:
    """Undo `Run.settings`."""
    kinds: dict[str, type[Run]] = {"mlp": MLPRun, "vgg": VGGRun}
    return kinds[settings["kind"]](**{k: v for k, v in settings.items() if k != "kind"})
