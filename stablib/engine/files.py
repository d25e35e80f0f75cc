"""Writes that leave either the old file or the whole new one, and reads that notice damage."""

import hashlib
import json
import math
import os
import uuid
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def digest(value: Any) -> str:
    """Return a short hash of a JSON value. Key order does not matter, and 1 is the same as 1.0."""
    text = json.dumps(json.loads(json.dumps(value), parse_int=float), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def write_json(path: Path, value: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(_spelled_out(value), indent=1, allow_nan=False).encode())


def read_json(path: Path) -> dict[str, Any] | None:
    """Return the object in the file, or None if the file is missing or damaged."""
    try:
        value = json.loads(path.read_bytes(), object_hook=_read_back)
    except (FileNotFoundError, ValueError):
        return None
    return value if isinstance(value, dict) else None


def _spelled_out(value: Any) -> Any:
    """JSON has no NaN or infinity, so they travel as {"float": "inf"}."""
    if isinstance(value, dict):
        return {key: _spelled_out(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spelled_out(item) for item in value]
    return {"float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _read_back(value: dict[str, Any]) -> Any:
    return float(value["float"]) if value.keys() == {"float"} else value


def write_tensors(path: Path, tensors: dict[str, Tensor], note: Any = None) -> str:
    """Save tensors and a JSON note, and return the checksum that is stored with them."""
    # Copies, since safetensors refuses tied weights.
    tensors = {
        name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()
    }
    metadata = {"note": json.dumps(note)}
    metadata["sha256"] = _checksum(tensors, metadata["note"])
    write_atomically(path, safetensors.torch.save(tensors, metadata))
    return metadata["sha256"]


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any] | None:
    """Return the tensors and their note, or None if the file is missing or damaged."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except (FileNotFoundError, SafetensorError):
        return None
    if metadata.get("sha256") != _checksum(tensors, metadata.get("note", "")):
        return None
    return tensors, json.loads(metadata["note"])


def _checksum(tensors: dict[str, Tensor], note: str) -> str:
    total = hashlib.sha256(note.encode())
    for name in sorted(tensors):
        total.update(name.encode() + tensors[name].numpy().tobytes())
    return total.hexdigest()
