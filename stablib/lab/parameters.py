"""A notebook's parameters, which papermill and shells deliver as text, and never check."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from stablib.experiments.settings import (
    Settings,
    assigned,
    fraction,
    names_of,
    parse,
    reject_unknown,
)

_NEVER_EMPTY = ("datasets", "depths", "widths", "sizes")


def injected(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that papermill set in this kernel, checked against the cell before them."""
    cells = namespace.get("In", [])
    turns = [k for k, source in enumerate(cells) if source.startswith("# Parameters\n")]
    if not turns:
        return {}
    return checked(assigned(cells[turns[-1]]), assigned(cells[turns[-1] - 1]))


def checked(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Give each value the type of its default. Those that every notebook takes are left out."""
    shared = names_of(Settings)
    if "profile" in values:
        raise ValueError("a profile is a file: pass papermill -f notebooks/profiles/NAME/NN.yaml")
    reject_unknown(values, [*defaults, *shared])
    own = {name: value for name, value in values.items() if name not in shared}
    for name, value in own.items():
        kind = _type_of(defaults[name])
        if name in _NEVER_EMPTY and isinstance(defaults[name], list):
            kind = Annotated[kind, Field(min_length=1)]
        own[name] = None if value is None else parse(name, value, kind)
    return own


def _type_of(default: Any) -> Any:
    match default:
        case bool() | str():
            return type(default)
        case float():
            return Annotated[float, Field(ge=0)]
        case list():
            return list[_type_of(default[0] if default else 0)]  # type: ignore[misc]
        case dict() if default:
            return dict[str, _type_of(next(iter(default.values())))]  # type: ignore[misc]
        case dict():  # changes to a run, whose fields have every type
            return dict[str, Annotated[bool | int | float | str, BeforeValidator(_number)]]
        case _:  # None stands for all of something
            return Annotated[int, Field(ge=0)]


def _number(value: Any) -> Any:
    """YAML leaves 1e-3 and 4/255 as text."""
    with suppress(ValueError):
        return float(fraction(value)) if isinstance(value, str) else value
    return value
