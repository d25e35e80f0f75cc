"""The parameters of notebook 7, which are also the flags of `stablib audit`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, FiniteFloat, PositiveInt

from stablib.experiments.settings import (
    fraction,
    injected_names,
    names_of,
    overridden,
    reject_unknown,
)

__all__ = ["read_options"]

MEMORY_LIMIT = 4 * 2**30  # bytes of decoded data
WARNING = "Warning:"  # opens a note that must not be overlooked

Positive = Annotated[FiniteFloat, Field(gt=0)]
Unit = Annotated[FiniteFloat, Field(ge=0), BeforeValidator(fraction)]
Text = Annotated[str, BeforeValidator(str)]


@dataclass(frozen=True)
class Options:
    """docs/audit.md explains each."""

    model: str | None = None
    weights: tuple[str, ...] = ()
    data: str | None = None
    train_data: str | None = None
    limit: PositiveInt = 1000
    box: tuple[FiniteFloat, FiniteFloat] | tuple[Literal["none"]] | None = None
    mean: tuple[FiniteFloat, ...] = ()
    std: tuple[Positive, ...] = ()
    epsilon: Positive | None = None
    norm: Literal["linf", "l2"] = "linf"
    effort: Literal["low", "default", "high"] = "default"
    scale: Positive | None = None
    layout: Literal["nchw", "nhwc"] | None = None
    shape: tuple[PositiveInt, ...] = ()
    resize: PositiveInt | None = None
    keys: Annotated[tuple[Text, ...], Field(max_length=2)] = ()
    label_column: Text | None = None
    ignore_columns: tuple[Text, ...] = ()
    decimal: Literal[".", ","] | None = None
    classes: tuple[Text, ...] = ()
    no_labels: bool = False
    device: str = "auto"
    data_dir: str | None = None
    out_dir: str | None = None
    store_dir: str | None = None
    threshold: FiniteFloat | None = None
    header: bool | None = None
    encoding: str | None = None
    background: Literal["white", "black"] | None = None
    weights_key: Text | None = None
    seconds: Positive | None = None
    units: Literal["std"] | dict[Text, Unit] | None = None  # `scale`, where that is no divisor


def read_options(values: Mapping[str, Any]) -> Options:
    """Check the audit's parameters, found among these variables."""
    reject_unknown(injected_names(values), [name for name in names_of(Options) if name != "units"])
    scale = values.get("scale")
    given = [scale] if isinstance(scale, str) else scale
    if isinstance(given, list | tuple) and all("=" in str(each) for each in given):
        scale = {name: unit for name, _, unit in (each.rpartition("=") for each in given)}
    elif isinstance(given, list | tuple) and len(given) == 1:
        scale = given[0]
    key = "units" if scale == "std" or isinstance(scale, Mapping) else "scale"
    return overridden(Options(), {**values, "scale": None, key: scale})


def first_few(names: Sequence[str], most: int = 8) -> str:
    return ", ".join([*names[:most], "..."] if len(names) > most else names)


def check_size(size: float, what: str, remedy: str) -> None:
    if size > MEMORY_LIMIT:
        raise ValueError(
            f"{what} would take {size / 2**30:.1f} GiB of memory, over the limit of "
            f"{MEMORY_LIMIT / 2**30:g} GiB. {remedy}"
        )
