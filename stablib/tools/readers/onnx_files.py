"""An ONNX file as a PyTorch module, by onnx2torch."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

_OPSET = 17  # the latest whose usual operators onnx2torch has


def read_onnx(path: Path) -> tuple[nn.Module, nn.Module, list[int]]:
    """Return the module, a twin that may take any batch, and the input's shape, with 0 if free."""
    try:
        import onnx
        from onnx2torch import convert
    except ImportError as error:
        raise ValueError(
            'reading ONNX needs onnx2torch. Run `pip install ".[onnx]"` in the checkout of stablib.'
        ) from error
    try:
        onnx.checker.check_model(model := onnx.load(path))
    except Exception as error:
        raise ValueError(f"{path} is not a whole ONNX model ({error}). Export it again.") from error
    graph = model.graph
    given = [each for each in graph.input if each.name not in {t.name for t in graph.initializer}]
    if len(given) != 1 or len(graph.output) != 1:
        raise ValueError(
            f"{path} has {len(given)} inputs and {len(graph.output)} outputs. Export it with one "
            "of each: a batch of samples, and their scores."
        )
    shape = [axis.dim_value for axis in given[0].type.tensor_type.shape.dim]
    if any(each.version > _OPSET for each in model.opset_import if not each.domain):
        with suppress(RuntimeError):  # the operator that has no older form is named below
            model = onnx.version_converter.convert_version(model, _OPSET)
    try:
        module = convert(_reshaping(model, 0))
        return module, convert(_reshaping(model, shape[0])) if shape[0] else module, shape
    except Exception as error:
        raise ValueError(
            f"onnx2torch cannot convert {path}: {error}. Export the model without that operator, "
            "or pass its PyTorch code and weights."
        ) from error


def _reshaping(model: Any, batch: int) -> Any:
    """Have each Reshape to this size of batch keep the size that it gets, which 0 stands for."""
    from onnx import numpy_helper

    nodes = model.graph.node
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in nodes if n.op_type == "Constant"}
    for node in nodes:
        if node.op_type == "Reshape":
            del node.attribute[:]  # allowzero, which only matters for empty tensors
            if batch and (tensor := constants.get(node.input[1])) and tensor.dims:
                sizes = numpy_helper.to_array(tensor).copy()
                sizes[0] *= sizes[0] != batch
                tensor.CopyFrom(numpy_helper.from_array(sizes, tensor.name))
    return model
