"""Everything that decides a trained model, as frozen values that key the run store."""

import math
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import torch
from torch import nn

from stablib.training import models
from stablib.training.data import DATASETS

# Left out of a run's key while they are off, so that stored runs without them keep their keys.
OPTIONAL_SETTINGS = {"draw_subset", "float64"}


@dataclass(frozen=True, kw_only=True)
class Run:
    kind: ClassVar[str]
    side: ClassVar[int | None] = None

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

    def __post_init__(self) -> None:
        if self.dataset not in DATASETS:
            raise ValueError(f"there is no data set {self.dataset!r}; choose from {list(DATASETS)}")
        self._require(depth=1, epochs=1, batch_size=2, seed=0)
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
        given = {k: v for k, v in asdict(self).items() if v or k not in OPTIONAL_SETTINGS}
        return {"kind": self.kind, **given}

    def build(self, sample_shape: tuple[int, ...], classes: int) -> nn.Module:
        """The untrained model for this seed. The global random state is left as it was."""
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(self.seed)
            model = self._architecture(sample_shape, classes).to(self.dtype)
            for layer in model.modules() if self.float64 else ():
                if isinstance(layer, nn.Linear | nn.Conv2d):
                    layer.reset_parameters()  # drawn in float32, the last bit depends on the CPU
            return model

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

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(rho=0)
        if self.sharpness not in ("none", "sam", "asam"):
            raise ValueError(f"sharpness must be none, sam or asam, not {self.sharpness!r}")
        if not 0 < self.target_accuracy <= 1:
            raise ValueError(f"target_accuracy is a share in (0, 1], not {self.target_accuracy}")

    def __str__(self) -> str:
        extra = "" if self.sharpness == "none" else f" {self.sharpness.upper()}"
        return f"MLP {self.depth}x{self.width}{extra} {self.dataset} seed {self.seed}"

    def _architecture(self, sample_shape: tuple[int, ...], classes: int) -> nn.Module:
        return models.mlp(math.prod(sample_shape), self.width, self.depth, classes, self.batch_norm)


@dataclass(frozen=True, kw_only=True)
class VGGRun(Run):
    """Paper B's recipe. The rate drops tenfold after half, and three quarters, of the epochs."""

    kind: ClassVar[str] = "vgg"
    side: ClassVar[int | None] = 32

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

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(weight_decay=0, epsilon=0, step_size=0, attack_steps=0)
        if self.depth not in models.VGG_REPEATS:
            raise ValueError(f"a VGG has depth 11, 13, 16 or 19, not {self.depth}")

    def __str__(self) -> str:
        return (
            f"VGG-{self.depth} x{self.width:g} {self.training} {self.dataset} n={self.n or 'all'} "
            f"decay {self.weight_decay:g} seed {self.seed}"
        )

    @property
    def training(self) -> str:
        return "adversarial" if self.epsilon else "standard"

    def rate(self, epoch: int) -> float:
        return self.lr * 0.1 ** ((epoch >= self.epochs / 2) + (epoch >= self.epochs * 3 / 4))

    @property
    def tau(self) -> float:
        """How far decay acts: a weight that the loss does not defend shrinks by about exp(-τ)."""
        steps = len(batch_starts(self.n or DATASETS[self.dataset].size, self.batch_size))
        rates = steps * sum(map(self.rate, range(self.epochs)))
        return self.weight_decay / (1 - self.momentum) * rates

    def _architecture(self, sample_shape: tuple[int, ...], classes: int) -> nn.Module:
        return models.vgg(self.depth, self.width, sample_shape[0], classes)


def batch_starts(samples: int, batch_size: int) -> range:
    """BatchNorm cannot train on one sample, so a last batch of one joins the batch before it."""
    return range(0, samples - 1, batch_size)


def run_from(settings: dict[str, Any]) -> Run:
    """The inverse of `Run.settings`."""
    kinds: dict[str, type[Run]] = {"mlp": MLPRun, "vgg": VGGRun}
    return kinds[settings["kind"]](**{k: v for k, v in settings.items() if k != "kind"})
