"""Weights from the checkpoints that people have, without running any pickled code."""

import argparse
import pickle
import re
import shlex
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any, cast

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.torch_version import TorchVersion

from stablib.tools.readers.options import first_few

_TRAINING_STATE = re.compile(
    r"(\w+_)?(loss(es)?|criterion|metrics?|acc|accuracy)(_fn|_func|_function|_module|_?\d+)?"
    r"|(class|pos)_weights?"
)
_AVERAGE = re.compile(r"(?i)(?<![a-z])(ema|swa|avg|averaged?)(?![a-z])")  # of the weights proper
SCALAR, ARRAY = (cast(Any, each.__reduce__()[0]) for each in (np.float64(0), np.zeros(0)))
# Plain data that training scripts save beside their weights. None of it can run code.
HARMLESS: list[Any] = [
    *(argparse.Namespace, TorchVersion, np.dtype, np.ndarray),
    *{type(np.dtype(code)) for code in "?BbHhIiLlQqefdSU"},
    *(
        (f, f"numpy.{core}.multiarray.{f.__name__}")
        for f in (SCALAR, ARRAY)
        for core in ("core", "_core")
    ),
    *(
        (PurePath, f"pathlib{sub}.{kind}Path")
        for sub in ("", "._local")
        for kind in ("Posix", "Windows")
    ),
]


class PickledCode(ValueError):
    pass


def load_without_code(path: Path) -> Any:
    """Return the contents of a .safetensors file, or of anything that `torch.save` wrote."""
    if not path.is_file():
        raise ValueError(f"there is no file {path}; check the path")
    with path.open("rb") as file:
        start = file.read(2)
    if path.suffix.lower() == ".onnx":
        raise ValueError(f"{path} holds a whole ONNX model. Pass it as --model, without --weights.")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(HARMLESS), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (start[0] == 0x80 or start == b"PK"):
            raise PickledCode(
                f"{path} holds pickled Python objects, which could run code"
            ) from None
        cause = str(error).splitlines()[0][:120] if str(error) else type(error).__name__
        raise ValueError(
            f"{path} is damaged, or was not written by torch.save or safetensors ({cause}). "
            "Save or copy it again."
        ) from None


def archive_holds(path: Path, ending: str) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(ending) for name in archive.namelist())


def read_checkpoint(path: Path) -> Any:
    loader = "torch.load(sys.argv[1], 'cpu', weights_only=False)"
    try:
        if archive_holds(path, "/constants.pkl"):
            loader = "torch.jit.load(sys.argv[1], 'cpu')"
            raise PickledCode(f"{path} is a TorchScript program, which could run code")
        return load_without_code(path)
    except PickledCode as error:
        script = (
            f"import sys, torch; m = {loader}; "
            "f = lambda v: {k: f(w) for k, w in v.items()} if isinstance(v, dict) else "
            "v.state_dict() if isinstance(v, torch.nn.Module) else v if torch.is_tensor(v) else 0; "
            "torch.save(f(m), sys.argv[2])"
        )
        files = shlex.join([str(path), str(path.with_name(f"{path.stem}_weights.pt"))])
        raise ValueError(
            f"{error}, so it is refused. If you trust it, convert it to plain weights, in the "
            f'folder of its code, and pass the new file:\npython -c "{script}" {files}'
        ) from None


def load_weights(
    model: nn.Module, checkpoint: Any, source: str, key: str | None = None
) -> list[str]:
    """Find the model's weights in a checkpoint and load them. Returns notes on where they were."""
    refusals = []
    for name, part in model.named_modules():
        if not name or _only_normalises(model, part):
            try:
                notes = _load(part, checkpoint, source, key, is_part=bool(name))
            except ValueError as refusal:
                refusals.append(refusal)
            else:
                return notes + [f"{source} was loaded into the model's {name!r}."] * bool(name)
    raise next((each for each in refusals if "--weights-key chooses" in str(each)), refusals[0])


def _only_normalises(model: nn.Module, part: nn.Module) -> bool:
    """Say whether the model has nothing outside this part that training would have set."""
    inside = {id(tensor) for tensor in part.state_dict(keep_vars=True).values()}
    return bool(inside) and not any(
        re.search(r"(weight|bias|running_)[^.]*$", name)
        or (tensor.requires_grad and not name.endswith(("mean", "std")))
        for name, tensor in model.state_dict(keep_vars=True).items()
        if id(tensor) not in inside
    )


def _load(
    model: nn.Module, checkpoint: Any, source: str, asked: str | None, is_part: bool
) -> list[str]:
    wanted = {_plain(name): name for name in model.state_dict()}
    found = [
        (sum(prefix + name in tensors for name in wanted), where, prefix, tensors)
        for where, tensors in _tensor_dictionaries(checkpoint)
        for prefix in _prefixes(tensors, wanted)
    ]
    if not found:
        raise ValueError(f"{source} holds no named tensors; save model.state_dict() in it")
    most = max(count for count, *_ in found)
    fitting = {f"{w}/{p}".strip("/.") or "/": (p, t) for count, w, p, t in found if count == most}
    proper = [key for key in fitting if not _AVERAGE.search(key)] or list(fitting)
    if (key := asked or proper[0]) not in fitting:
        raise ValueError(f"{source} has no weights at {key!r}; --weights-key takes {list(fitting)}")
    prefix, tensors = fitting.pop(key)
    # A part must take them all, or a layer that the model lacks would go unnoticed.
    given = {
        n.removeprefix(prefix): t for n, t in tensors.items() if is_part or n.startswith(prefix)
    }
    state = model.state_dict(keep_vars=True)
    # safetensors saves a weight that two layers share under one of its names.
    shared = {id(state[wanted[name]]): t for name, t in given.items() if name in wanted}
    for name in wanted.keys() - given.keys():
        if (twin := shared.get(id(state[wanted[name]]))) is not None:
            given[name] = twin
    missing = [n for n in wanted if n not in given and not n.endswith("num_batches_tracked")]
    extra = [n for n in given if n not in wanted and not n.endswith("num_batches_tracked")]
    left_out = [name for name in extra if _is_training_state(name, wanted)]
    extra = [name for name in extra if name not in left_out]
    misshapen = [
        f"{n} ({tuple(given[n].shape)}, not {tuple(own.shape)})"
        for n in wanted
        if n in given and not is_lazy(own := state[wanted[n]]) and given[n].shape != own.shape
    ]
    problems = {"lacks": missing, "has the wrong shape for": misshapen, "has no place for": extra}
    if missing or misshapen or extra:
        listed = [f"{kind} {first_few(names, 5)}" for kind, names in problems.items() if names]
        raise ValueError(
            f"{source} does not fit the model: it {', and '.join(listed)}. Check that --model "
            "builds the architecture that was trained."
        )
    if len(proper) > 1 and not asked:
        raise ValueError(
            f"{source} has weights that fit at each of {proper}; --weights-key chooses"
        )
    model.load_state_dict(state | {wanted[n]: t for n, t in given.items() if n in wanted})
    others = f", and not those at {list(fitting)}; --weights-key chooses" if fitting else ""
    notes = []
    if key != "/" or others:
        notes.append(f"The weights of {source} are those at {key!r}{others}.")
    if left_out:
        notes.append(
            f"{source} also holds {first_few(left_out, 5)}, which the model lacks; left out."
        )
    return notes


def _is_training_state(name: str, wanted: Mapping[str, str]) -> bool:
    """Tell a loss's or a metric's tensors from those of a layer that the model ought to have."""
    owner = name.split(".")[0]
    is_in_the_model = any(key.split(".")[0] == owner for key in wanted)
    return bool(_TRAINING_STATE.fullmatch(owner)) and not is_in_the_model


def _plain(name: str) -> str:
    return name.replace("_orig_mod.", "")  # torch.compile inserts this at any depth


def _tensor_dictionaries(value: Any, where: str = "") -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Return every dictionary of tensors in a checkpoint, and where it lies."""
    if isinstance(value, Mapping):
        if tensors := {_plain(str(k)): v for k, v in value.items() if isinstance(v, Tensor)}:
            yield where, tensors
        for key in value:
            yield from _tensor_dictionaries(value[key], f"{where}/{key}".lstrip("/"))


def _prefixes(tensors: Mapping[str, Tensor], wanted: Mapping[str, str]) -> list[str]:
    starts = Counter(
        name[:cut]
        for name in tensors
        for cut in range(1, len(name))
        if name[cut - 1] == "." and name[cut:] in wanted
    )
    return ["", *(prefix for prefix, _ in starts.most_common(3))]
