"""What every public measurement owes its caller."""

import copy
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from helpers import Forward, lin, with_statistics
from torch import nn

import stablib

CALLS = {
    "distance": lambda m, x, y: stablib.boundary_distance(m, x, box=(0, 1)).distance,
    "radius": lambda m, x, y: stablib.certified_radius(m, x),
    "lipschitz": lambda m, x, y: stablib.lipschitz_bound(m, x.shape[1:], method="tuned"),
    "stability": lambda m, x, y: stablib.measure_stability(m, x, y, box=(0, 1)).upper,
    "pgd": lambda m, x, y: stablib.pgd(
        m, x, y, epsilon=0.1, step_size=0.1, steps=3, box=(0, 1), random_start=False
    ),
    "robust error": lambda m, x, y: stablib.robust_error(
        m, x, y, epsilon=0.05, box=(0, 1), steps=5
    ),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def mlp():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(16, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3)
    )


def cnn():
    return nn.Sequential(
        nn.Conv2d(1, 2, 3, padding=1),
        nn.BatchNorm2d(2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(8, 3),
    )


@pytest.fixture(params=[mlp, cnn])
def case(request):
    model, x = with_statistics(request.param()), torch.rand(9, 1, 4, 4)
    return model, x, copy.deepcopy(model).eval()(x).argmax(1)


def same(a, b, tolerance=0.0):
    return torch.allclose(*(torch.as_tensor(v).double() for v in (a, b)), rtol=tolerance, atol=0)


@each_call
def test_the_callers_objects_are_untouched(call, case):
    model, x, y = case
    model(x.requires_grad_()).sum().backward()
    model[1].bias.requires_grad_(False)
    model[2].eval()

    def snapshot():
        tensors = [x, y, *model.parameters(), *model.buffers()]
        values = [
            (t.tolist(), t.requires_grad, None if t.grad is None else t.grad.tolist())
            for t in tensors
        ]
        return values, [m.training for m in model.modules()], torch.get_rng_state().tolist()

    expected = call(copy.deepcopy(model).eval(), x, y)
    before = snapshot()
    assert same(call(model, x, y), expected)
    assert snapshot() == before


@contextmanager
def default_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


# Under the default device "meta", a tensor made without naming its device breaks the call.
MODES = [
    torch.no_grad,
    torch.inference_mode,
    default_float64,
    lambda: torch.autocast("cpu"),
    lambda: torch.device("meta"),
]


@pytest.mark.slow
@each_call
def test_the_callers_mode_does_not_matter(call, case):
    model, x, y = case
    expected = call(model, x, y)
    for mode in MODES:
        with mode():
            result = call(copy.deepcopy(model), x.clone(), y.clone())
        assert same(result, expected), mode


@each_call
def test_float_types(call, case):
    model, x, y = case
    expected = call(model, x, y)
    assert same(call(model, x.double(), y), expected, 1e-6)
    assert same(call(copy.deepcopy(model).double(), x, y), expected, 0.02)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_models(dtype):
    model, x = lin().to(dtype), torch.tensor([[0.25, 0.5], [-0.5, 1]], dtype=dtype)
    result = stablib.measure_stability(model, x)
    assert (model(result.points).argmax(1) != model(x).argmax(1)).all()
    assert result.lower <= 0.375 <= result.upper < 0.38


@pytest.mark.parametrize(
    "call", [CALLS[name] for name in ("distance", "stability", "pgd", "robust error")]
)
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.tensor([[-2.0, 2.0]]), r"\[-2, 2\], outside the box"),
        (torch.tensor([[0, 0], [0.5, torch.nan]]), "row 1"),
        (torch.zeros(0, 2), "empty"),
        (torch.zeros(1, 2, dtype=torch.uint8), "uint8"),
        (torch.zeros(1, 5), r"shape \(5,\)"),
    ],
)
def test_bad_inputs_are_named(call, x, message):
    with pytest.raises(ValueError, match=message):
        call(lin(), x, torch.zeros(len(x)))


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (lin(), [0, 2], "2 classes"),
        (lin(), [0], "one class index per row"),
        (lin(torch.nan), [0, 1], "weight holds NaN"),
        (Forward(lambda s, x: {"scores": x}), [0, 1], "returns dict"),
        (Forward(lambda s, x: x + torch.randn_like(x)), [0, 1], "randomness"),
    ],
)
def test_bad_models_and_labels_are_named(model, y, message):
    with pytest.raises(ValueError, match=message):
        stablib.measure_stability(model, torch.rand(2, 2), y)


def test_batches_stay_bounded():
    sizes = []
    model = Forward(lambda s, x: sizes.append(len(x)) or s.a(x + x), a=nn.Linear(1000, 2))
    assert stablib.boundary_distance(model, torch.rand(5000, 1000), effort="low").found.all()
    assert max(sizes) <= 1100


def test_importing_is_light():
    heavy = (
        "{'matplotlib', 'seaborn', 'IPython', 'papermill', 'nbformat', 'foolbox', 'torchvision'}"
    )
    subprocess.run(
        [sys.executable, "-c", f"import sys, stablib; assert not {heavy} & set(sys.modules)"],
        check=True,
    )


@pytest.mark.parametrize(
    "setting",
    [
        "pass",
        "torch.set_float32_matmul_precision('medium')",
        "backends.cuda.matmul.fp32_precision = 'tf32'",
    ],
)
def test_tf32_is_off_while_measuring_and_as_it_was_afterwards(setting):
    """In a process of its own, since PyTorch cannot unset these switches."""
    program = f"""import stablib, torch
from torch import backends
{setting}
def switches():
    each = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
    return [operation.fp32_precision for operation in each]
def look(module, inputs):
    seen.update(switches(), [backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32])
before, seen, model = switches(), set(), torch.nn.Linear(2, 2)
model.register_forward_pre_hook(look)
assert stablib.boundary_distance(model, torch.rand(3, 2)).found.all()
assert seen and seen <= {{"none", "ieee", False}} and switches() == before, (seen, switches())
"""
    subprocess.run([sys.executable, "-c", program], check=True)
