"""ONNX files, written here node by node."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from pytest import approx

from stablib.experiments import reference
from stablib.tools.audit.case import open_case
from stablib.tools.audit.findings import examine
from stablib.tools.readers.options import read_options

X = np.float32([[0.3, 1], [-2, -1], [1, 0.5], [-0.1, -2]])


def saved(path, batch=1, opset=13, first=None, sizes=None):
    """The scores are (x₁, 0), so the distance is |x₁|."""
    nodes = [first or helper.make_node("Identity", ["x"], ["a"])]
    nodes += [helper.make_node("Reshape", ["a", "sizes"], ["b"])]
    nodes += [helper.make_node("MatMul", ["b", "w"], ["y"])]
    weights = {"w": np.float32([[1, 0], [0, 0]]), "sizes": np.int64(sizes or [-1, 2])}
    x, y = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch, 2])] for name in "xy")
    tensors = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "line", x, y, tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), path)
    np.savez(data := path.with_name("rows.npz"), x=X, y=X[:, 0] < 0)
    return read_options({"model": str(path), "data": str(data), "epsilon": 0.5})


@pytest.mark.parametrize(
    "how", [{}, {"batch": "N"}, {"sizes": [1, -1]}, {"batch": 3, "sizes": [3, 2], "opset": 20}]
)
def test_it_is_audited_and_certified_without_weights(tmp_path, how):
    case = open_case(saved(tmp_path / "Net.ONNX", **how))
    found = examine(case, case.subjects[0])
    assert found.stability.samples["lower"].tolist() == approx(np.abs(X[:, 0]))
    assert found.outcomes.tolist() == ["attacked", "proven", "proven", "attacked"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["Net.ONNX", "rows.npz"]


def test_an_operator_that_does_not_convert_is_named(tmp_path):
    options = saved(tmp_path / "net.onnx", first=helper.make_node("Hardmax", ["x"], ["a"]))
    with pytest.raises(ValueError, match=r"Hardmax.*without that operator"):
        open_case(options)


def test_a_missing_extra_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx2torch", None)
    with pytest.raises(ValueError, match=r"pip install .*\[onnx\]"):
        open_case(saved(tmp_path / "net.onnx"))


@pytest.mark.skipif(bool(reference.unavailable()), reason=reference.unavailable() or "")
def test_a_file_of_the_competition_is_read():
    path = Path(os.environ[reference.VARIABLE], "nets", "mnist_mlp_sigmoid.onnx")
    case = open_case(read_options({"model": str(path), "data": "mnist", "limit": 50}))
    assert (case.subjects[0].model(case.test.x).argmax(1) == case.test.y).double().mean() > 0.9
