"""The models to audit: from a factory and weights, an exported file, or the run store."""

import importlib
import importlib.util
import os
import sys
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.export.passes import move_to_device_pass

from stablib.engine.network.isolation import copied, isolated, seeded
from stablib.experiments.store import open_store
from stablib.experiments.workers import choose_device
from stablib.tools.audit.estimators import check_options, is_estimator
from stablib.tools.readers.onnx_files import read_onnx
from stablib.tools.readers.options import Options
from stablib.tools.readers.weights import archive_holds, load_weights, read_checkpoint
from stablib.training.runs import run_from


@dataclass(frozen=True)
class Subject:
    name: str
    model: Any  # a module or an estimator
    shape: tuple[int, ...] = ()  # of one sample, where the source says
    notes: list[str] = field(default_factory=list)


def load_subjects(options: Options) -> list[Subject]:
    """Return one subject for each file of weights, or the model as it comes if there is none."""
    assert options.model is not None
    base = _load_model(options.model, options)
    if is_estimator(base.model):
        check_options(base.model, options)
        return [replace(base, notes=[])]
    if not options.weights:
        return [base]
    subjects = []
    sources = list(dict.fromkeys(options.weights))
    names = [Path(source).name for source in sources]
    for source, name in zip(sources, names, strict=True):
        name = source if names.count(name) > 1 else name
        if source.startswith("run:"):
            subjects.append(_load_model(source, options))
            continue
        model = copied(base.model)
        inner = model.program if isinstance(model, FixedBatch) else model
        notes = load_weights(
            inner, read_checkpoint(Path(source).expanduser()), name, options.weights_key
        )
        subjects.append(Subject(name, model, base.shape, notes))
    return subjects


def _load_model(source: str, options: Options) -> Subject:
    path = Path(source).expanduser()
    if source.startswith("run:"):
        entry = open_store(options.store_dir, create=False).find(source.removeprefix("run:"))
        model, record = entry.model(), entry.record()
        name = f"{run_from(record['settings'])} ({entry.key[:6]})"
        return Subject(name, model, tuple(record["sample_shape"]))
    if path.is_file() and (path.suffix == ".pt2" or archive_holds(path, "archive_format")):
        return _exported(path, choose_device(options.device))
    if path.is_file() and path.suffix.lower() == ".onnx":
        return _from_onnx(path)
    if path.is_file() and path.suffix in (".pkl", ".pickle", ".joblib", ".sav"):
        raise ValueError(
            f"{path} is pickled, and could run code. If you trust it, and it holds an estimator, "
            "put these two lines into load.py, and pass --model load.py:model\n"
            f"import joblib\nmodel = joblib.load({str(path.resolve())!r})"
        )
    if path.is_file() and path.suffix != ".py":
        read_checkpoint(path)  # a whole pickled model is refused here, with its conversion
    if path.is_file() or ":" not in source:
        raise ValueError(
            f"--model must be FILE.py:FACTORY, MODULE:FACTORY, an existing .pt2 or .onnx file, or "
            f"run:KEY, not {source!r}. A file of weights goes after --weights."
        )
    note = "No weights were given, so the model has those that its factory gave it."
    return Subject(source.rpartition(":")[2], _from_factory(source), notes=[note])


def _from_factory(source: str) -> Any:
    location, _, name = source.rpartition(":")
    try:
        module = _import(location)
        if not hasattr(module, name):
            choices = [k for k, v in vars(module).items() if callable(v) and not k.startswith("_")]
            raise AttributeError(f"there is no {name!r} among {', '.join(choices[-10:])}")
        factory = getattr(module, name)
        with seeded(0):
            model = (
                factory if isinstance(factory, nn.Module) or is_estimator(factory) else factory()
            )
    except (Exception, SystemExit) as error:
        raise ValueError(
            f"{source} could not build a model ({type(error).__name__}: {error}). It must name a "
            "function or class that takes no arguments, in a file that can be imported."
        ) from error
    if not (isinstance(model, nn.Module) or is_estimator(model)):
        raise ValueError(
            f"{source} gave a {type(model).__name__}; it must return an nn.Module or an estimator"
        )
    return model


def _import(location: str) -> Any:
    if not location.endswith(".py"):
        sys.path.append(os.getcwd())
        return importlib.import_module(location)
    path = Path(location).expanduser().resolve()
    spec = importlib.util.spec_from_file_location("audited_model", path)
    assert spec is not None and spec.loader is not None
    sys.path.insert(0, str(path.parent))  # for the file's own imports, as when it is run
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _exported(path: Path, device: torch.device) -> Subject:
    try:
        # torch.export.load would otherwise fall back on full unpickling.
        with (
            mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"),
            path.open("rb") as file,
        ):
            program = torch.export.load(file)
        (name,) = program.graph_signature.user_inputs
    except Exception as error:
        if not torch.cuda.is_available() and _names_a_gpu(path):
            raise ValueError(
                f"{path} was exported on a GPU, and loads only where there is one. Export it again "
                "with the model and its example on the CPU."
            ) from error
        raise ValueError(
            f"{path} is not a torch.export program of one input that this PyTorch can load safely "
            f"({str(error).splitlines()[0][:120]}). Export it again with PyTorch "
            f"{torch.__version__}."
        ) from error
    program = move_to_device_pass(program, device)  # `.to` would miss devices inside the graph
    example = next(node for node in program.graph.nodes if node.name == name).meta["val"]
    batch, *sample = example.shape
    shape = tuple(sample) if all(isinstance(size, int) for size in sample) else ()
    model = program.module(check_guards=False)
    model.validate_inputs = False  # type: ignore[assignment]  # it would insist on the batch size
    if not isinstance(batch, int) or not shape:
        return Subject(path.name, model, shape)
    x = torch.zeros(batch, *shape, dtype=example.dtype, device=device)
    return _at_any_batch(path.name, model, model, x)


def _from_onnx(path: Path) -> Subject:
    model, freed, (batch, *sample) = read_onnx(path)
    if not (batch and all(sample)):
        return Subject(path.name, freed.eval(), tuple(sample) if all(sample) else ())
    dtype = next((t.dtype for t in model.state_dict().values() if t.is_floating_point()), None)
    x = torch.zeros(batch, *sample, dtype=dtype)
    return _at_any_batch(path.name, model.eval(), freed.eval(), x)


@isolated
def _at_any_batch(name: str, model: nn.Module, freed: nn.Module, example: Tensor) -> Subject:
    """Most graphs that were exported at one batch size never use that size."""
    size, *shape = example.shape
    fixed, x = FixedBatch(model, size), example.new_empty(2 * size + 1, *shape).uniform_()
    with suppress(RuntimeError):
        found, expected = freed(x), fixed(x)
        if found.shape == expected.shape and torch.allclose(found, expected, 1e-3, 1e-4):
            return Subject(name, freed, tuple(shape))
    note = f"{name} is fixed to batches of {size}; a dynamic batch axis would allow certificates."
    return Subject(name, fixed, tuple(shape), [note])


def _names_a_gpu(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(b'"cuda"' in archive.read(n) for n in archive.namelist() if n.endswith(".json"))
    return False


class FixedBatch(nn.Module):
    def __init__(self, program: nn.Module, size: int) -> None:
        super().__init__()
        self.program, self.size = program, size

    def forward(self, x: Tensor) -> Tensor:
        padded = torch.cat([x, x.new_zeros(-len(x) % self.size, *x.shape[1:])])
        return torch.cat([self.program(part) for part in padded.split(self.size)])[: len(x)]


class Normalised(nn.Module):
    """Normalisation as part of the model, so that distances stay in the data's own units."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("mean", mean)
        self.register_buffer("std", std)

    def forward(self, x: Tensor) -> Tensor:
        return self.model((x - self.mean) / self.std)
