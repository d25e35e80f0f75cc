"""Where an audit came from, so that someone else can check it or run it again."""

import datetime
import hashlib
import platform
import shlex
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from stablib.experiments.jobs import machine
from stablib.experiments.workers import choose_device
from stablib.tools.audit.case import Case
from stablib.tools.audit.folder import inputs, sha256
from stablib.tools.readers.options import Options

__all__ = ["origin"]

_FLAGS = {"store_dir": "store", "units": "scale"}  # the others are named as their options are


def origin(case: Case) -> pd.DataFrame:
    """List the model, the files with their hashes, the versions, the date and the command."""
    options, rows = case.asked or case.options, {}
    rows["model"] = str(options.model)
    rows |= {f"SHA-256 of {name}": sha256(path) for name, path in inputs(options).items()}
    # A folder or a named data set has no one file to hash.
    rows["SHA-256 of the samples as read"] = hashlib.sha256(
        case.test.x.numpy().tobytes()
    ).hexdigest()
    packages = [f"{name} {version(name)}" for name in ("stablib", "torch", "numpy")]
    rows["versions"] = ", ".join([*packages, f"Python {platform.python_version()}"])
    rows["hardware"] = machine(choose_device(options.device))
    rows["date"] = datetime.date.today().isoformat()
    rows["command"] = command(options)
    return pd.DataFrame({"what": list(rows), "value": list(rows.values())})


def command(options: Options) -> str:
    """Return the command that repeats an audit, in the folder where it was run."""
    words = ["stablib", "audit"]
    for name, value in vars(options).items():
        flag = "--" + _FLAGS.get(name, name).replace("_", "-")
        if value == getattr(Options, name) or name == "out_dir":
            continue
        if name == "no_labels":
            words.append(flag)
        elif isinstance(value, dict):
            words += [flag, *(f"{column}={_word(unit)}" for column, unit in value.items())]
        elif isinstance(value, tuple):
            words += [flag, *map(_word, value)]
        else:
            words += [f"{flag}={value}"] if _word(value).startswith("-") else [flag, _word(value)]
    return shlex.join([*words, "--out", "audit-again"])


def _word(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return np.format_float_positional(value, trim="-") if isinstance(value, float) else str(value)
