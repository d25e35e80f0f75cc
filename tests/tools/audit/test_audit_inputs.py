"""Models and data as people have them: each form reads like the clean one, or says why not."""

import argparse
import io
import shlex
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file, save_model
from torch import nn

import stablib
from stablib.display import plots
from stablib.tools.audit import figures
from stablib.tools.audit.case import open_case
from stablib.tools.audit.findings import examine, per_class
from stablib.tools.readers.options import read_options

FACTORIES = """
from torch import nn
def cnn():
    return nn.Sequential(
        nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(200, 3))
def flat(): return nn.Linear(432, 3)
def grey(): return nn.Sequential(nn.Conv2d(1, 3, 16), nn.Flatten())
class Lenet(nn.Conv2d):
    def __init__(self): super().__init__(1, 3, 16)
    def forward(self, x): return super().forward(x).view(-1, 3)
def normed(): return nn.Sequential(nn.Flatten(), nn.utils.weight_norm(nn.Linear(432, 3)))
def lazy(): return nn.Sequential(nn.Flatten(), nn.LazyLinear(3))
def tied():
    model = nn.Sequential(nn.Flatten(), nn.Linear(432, 3), nn.Linear(3, 3), nn.Linear(3, 3))
    model[3].weight = model[2].weight
    return model
def small(): return nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
def counts(): return nn.Linear(400, 3)
def tabular(): return nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1))
"""
RANDOM = np.random.default_rng(0)
PIXELS = (
    RANDOM.integers(60, 200, (6, 1, 1, 1))
    + np.arange(12)[:, None] * 4
    + RANDOM.integers(3, size=(6, 3, 12, 12))
).astype(np.uint8)
X, Y = torch.from_numpy(PIXELS) / 255, np.repeat([0, 1, 2], 2)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "mes données").mkdir()
    monkeypatch.chdir(tmp_path / "mes données")
    (tmp_path / "mes données" / "nets.py").write_text(FACTORIES)
    np.savez("clean.npz", x=X, y=Y)
    return tmp_path / "mes données"


def case(**values):
    return open_case(
        read_options({"model": "nets.py:cnn", "data": "clean.npz", "device": "cpu"} | values)
    )


@pytest.fixture
def trained():
    exec(FACTORIES, names := {})
    torch.manual_seed(1)
    model = names["cnn"]()
    model(X)
    return model.eval()


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


CHECKPOINTS = {
    "plain.pt": lambda s: s,
    "parallel.pth": lambda s: prefixed(s, "module."),
    "compiled.pt": lambda s: prefixed(s, "module._orig_mod."),
    "lightning.ckpt": lambda s: {
        "state_dict": prefixed(s, "net.") | {"loss.weight": torch.ones(3)},
        "args": argparse.Namespace(a=1),
        "best": np.float64(0.5),
        "torch": torch.__version__,
    },
    "nested.pt": lambda s: {
        "ema": {k: 0 * v for k, v in s.items()},
        "model": {"state_dict": s},
        "rng": torch.ones(2),
    },
    "bookkeeping.pt": lambda s: {"model": s, "rng": np.random.get_state(), "log": Path("runs")},
    "criterion.ckpt": lambda s: {"state_dict": s | {"criterion.weight": torch.ones(3)}},
    "weights.safetensors": lambda s: prefixed(s, "_orig_mod."),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoints(name, trained):
    (save_file if name.endswith("safetensors") else torch.save)(
        CHECKPOINTS[name](trained.state_dict()), name
    )
    assert torch.equal(case(weights=name).subjects[0].model.eval()(X), trained(X))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"4.bias": None}, "lacks 4.bias"),
        ({"4.bias": torch.ones(9)}, r"wrong shape for 4.bias \(\(9,\)"),
        ({"7.weight": torch.ones(1)}, "no place for 7.weight"),
        ({"head.weight": torch.ones(3, 3)}, "no place for head.weight"),
        ({"mu": torch.ones(3)}, "no place for mu"),
        ({"metric_fc.weight": torch.ones(3, 3)}, "no place for metric_fc"),
    ],
)
def test_weights_that_do_not_fit_name_the_key(trained, change, message):
    torch.save({k: v for k, v in (trained.state_dict() | change).items() if v is not None}, "w.pt")
    with pytest.raises(ValueError, match=message):
        case(weights="w.pt")


def test_what_is_left_out_of_a_checkpoint_is_noted(trained):
    torch.save(CHECKPOINTS["criterion.ckpt"](trained.state_dict()), "w.pt")
    assert "also holds criterion.weight" in " ".join(case(weights="w.pt").notes)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("factory", ["normed", "lazy", "tied"])
def test_layers_whose_weights_are_made_late_or_shared(factory):
    exec(FACTORIES, names := {})
    torch.manual_seed(1)
    scores = (model := names[factory]())(X)
    save_model(model, "w.safetensors")
    opened = case(model=f"nets.py:{factory}", weights="w.safetensors")
    found = examine(opened, opened.subjects[0]).stability
    assert torch.equal(opened.subjects[0].model(X), scores)
    assert found.lower == pytest.approx(stablib.measure_stability(model, X).lower, rel=0.1)


def run_its_last_line(refusal):
    python, flag, script, *files = shlex.split(str(refusal.value).splitlines()[-1])
    assert (python, flag) == ("python", "-c")
    with mock.patch("sys.argv", [flag, *files]):
        exec(script, {})


def test_a_pickled_model_is_refused_with_a_line_that_converts_it(trained, folder):
    torch.save(trained, "whole model.pt")
    with pytest.raises(ValueError, match="refused") as refusal:
        case(weights="whole model.pt")
    run_its_last_line(refusal)
    assert torch.equal(
        case(weights="whole model_weights.pt").subjects[0].model.eval()(X), trained(X)
    )


def test_pickled_code_never_runs(folder):
    class Trap:
        def __reduce__(self):
            return open, ("sprung", "w")

    torch.save({"x": Trap()}, "trap.pt")
    np.savez("trap.npz", x=np.array([Trap()]))
    for values in (
        {"weights": "trap.pt"},
        {"model": "trap.pt"},
        {"data": "trap.pt"},
        {"data": "trap.npz"},
    ):
        with pytest.raises(ValueError, match="pickled"):
            case(**values)
    assert not (folder / "sprung").exists()


@pytest.mark.parametrize("dynamic", [None, ({0: torch.export.Dim("batch")},)])
def test_exported_programs_are_certified_like_the_original(trained, dynamic):
    torch.export.save(torch.export.export(trained, (X[:2],), dynamic_shapes=dynamic), "model.pt2")
    model = case(model="model.pt2").subjects[0].model
    assert torch.allclose(stablib.certified_radius(model, X), stablib.certified_radius(trained, X))


def test_an_export_with_its_batch_size_built_in(trained):
    class Fixed(nn.Linear):
        def forward(self, x):
            return super().forward(x.view(len(x), -1))

    original = Fixed(432, 3)
    torch.export.save(torch.export.export(original, (X[:4],)), "model.pt2")
    upper = stablib.measure_stability(case(model="model.pt2").subjects[0].model, X).upper
    assert upper == pytest.approx(stablib.measure_stability(original, X).upper, rel=1e-3)


NHWC = PIXELS.transpose(0, 2, 3, 1)
ARRAYS = {
    "uint8": {"X": PIXELS, "Y": Y[:, None]},
    "channels last": {"images": NHWC, "labels": np.eye(3)[Y]},
    "float pixels": {
        "x_test": NHWC.astype(float),
        "y_test": Y.astype(float),
        "x_train": NHWC[:2],
        "y_train": Y[:2],
    },
    "flat": {"x": X.flatten(1).numpy(), "y": Y[None]},
    "text labels": {"x": PIXELS.astype(int), "y": np.array(["ant", "bee", "cat"])[Y]},
}


@pytest.mark.parametrize("factory", ["cnn", "flat"])
@pytest.mark.parametrize("name", ARRAYS)
def test_arrays(name, factory):
    np.savez("data.npz", **ARRAYS[name])
    opened = case(model=f"nets.py:{factory}", data="data.npz")
    assert opened.box == (None if (name, factory) == ("flat", "flat") else (0, 1))
    assert torch.equal(opened.test.x.view(X.shape), X) and opened.test.y.tolist() == Y.tolist()
    assert any("divided by 255" in note for note in opened.notes) == (name != "flat")


def test_tensor_files_and_flat_images_with_channels_last():
    for content in ((torch.from_numpy(NHWC).flatten(1), torch.tensor(Y)), {"x": X}, X):
        torch.save(content, "data.pt")
        test = case(data="data.pt").test
        assert torch.equal(test.x, X) and (test.y is None) != isinstance(content, tuple)


@pytest.mark.parametrize(
    "values", [{"model": "nets.py:Lenet"}, {"model": "nets.py:grey", "shape": ["1", "16", "16"]}]
)
def test_grey_images_in_every_shape(values):
    grey = RANDOM.integers(256, size=(4, 16, 16), dtype=np.uint8)
    for x in (
        grey,
        grey[:, None],
        grey[..., None],
        grey.reshape(4, -1),
        grey[..., None].repeat(3, 3),
    ):
        np.savez("data.npz", x=x)
        assert torch.equal(
            case(data="data.npz", **values).test.x,
            torch.from_numpy(grey[:, None]) / 255,
        )


@pytest.mark.parametrize(
    ("arrays", "message", "remedy"),
    [
        ({"x": PIXELS + 0.5}, "--scale", {"scale": "255"}),
        ({"x": RANDOM.random((6, 432))}, "--layout", {"layout": "nchw"}),
        ({"a": PIXELS, "b": Y}, "--keys", {"keys": ["a", "b"]}),
        ({"x": PIXELS, "y": Y + 1}, "--classes", {"classes": ["1", "2", "3"]}),
        ({"x": PIXELS, "y": RANDOM.random((6, 3))}, "--no-labels", {"no_labels": True}),
    ],
)
def test_an_ambiguity_names_the_flag_that_settles_it(arrays, message, remedy):
    np.savez("data.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        case(data="data.npz")
    assert case(data="data.npz", **remedy).test.x.shape == X.shape


def test_a_folder_of_images(folder):
    for i, (image, label) in enumerate(zip(NHWC, Y, strict=True)):
        (folder / "images" / f"é {label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).convert("RGBA" if i else "RGB").save(f"images/é {label}/{i}.PNG")
    (folder / "images" / "é 0" / "._0.png").write_text("left by macOS")
    test = case(data="images").test
    assert torch.equal(test.x, X) and test.y.tolist() == Y.tolist() and test.files[0] == "é 0/0.PNG"
    Image.new("L", (30, 20)).save("images/é 2/9.jpg")
    with pytest.raises(ValueError, match="--resize"):
        case(data="images")
    assert case(data="images", resize=12).test.x.shape == (7, 3, 12, 12)


CLEAN = "a,b,c,label\n1.5,-2,1234.25,0\n0.25,3,4,1\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SPREADSHEETS = {
    "clean": CLEAN.encode(),
    "excel": ("\ufeffMesures 2024;;;\r\n;;;\r\n" + EUROPEAN.replace("\n", "\r\n\r\n")).encode(),
    "thousands": ("sep=;\n" + EUROPEAN.replace("1234", "1.234")).encode(),
    "quoted": b'a,b,c,Label,\n"1,5",-2,"1234,25",0,\n"0,25",3,4,1,\n',
    "tabs": CLEAN.replace(",", "\t").encode(),
    "no header": b"0,1.5,-2,1234.25\n1,0.25,3,0.4e1\n",
    "pandas": b",0,1,2,target\n0,1.5,-2,1234.25,0\n1,0.25,3,4,1\n",
    "spaces": b"  a   b  c label\n1.5  -2 1234.25   0\n0.25  3  4 1\n",
    "a preamble with numbers": b"Rows:,2\nExported 2024\n" + CLEAN.encode(),
    "a repeated header": CLEAN.replace("\n0.25", "\na,b,c,label\n0.25").encode(),
    "a class called target": b"a,b,c,label\n1.5,-2,1234.25,digit\n0.25,3,4,target\n",
    "named classes": b"kind,a,b,c\nbenign,1.5,-2,1234.25\nmalign,0.25,3,4\n",
}


@pytest.mark.parametrize("name", SPREADSHEETS)
def test_spreadsheets(name, folder):
    (folder / "data.csv").write_bytes(SPREADSHEETS[name])
    test = case(model="nets.py:tabular", data="data.csv", scale=1).test
    assert test.x.tolist() == [[1.5, -2, 1234.25], [0.25, 3, 4]] and test.y.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("-2", ""), "line 2 .* column 'b'"),
        (CLEAN + "Total,1,2,3\n", "line 4 .* 'Total'"),
        ("a;b;c;label\n1,234;2;3;0\n", "line 2 .*--decimal"),
        ("a,b,c,d\n0,1,2,1\n1,5,6,0\n", "--label-column"),
        ("a,b,c,label\n", "no rows"),
        (CLEAN.replace("1.5,-2,1234.25", "NA,NA,NA"), "line 2 .*'NA' in column 'a'.*column 'c'"),
        (CLEAN.replace("1.5,-2,1234.25", ",,"), "line 2 .* column 'a'"),
        ("?,?,?,cat\n1,5,3,dog\n2,2,7,cat\n", "line 1 .*'\\?' in column '1'"),
    ],
)
def test_spreadsheets_that_cannot_be_read(text, message, folder):
    (folder / "data.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        case(model="nets.py:tabular", data="data.csv")


def test_data_too_large_for_memory_is_refused_unread():
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (10**6, 3, 224, 224)}
    )
    with zipfile.ZipFile("huge.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(ValueError, match="limit of 4 GiB"):
        case(data="huge.npz")


def test_normalisation_is_part_of_the_model(trained):
    torch.save(trained.state_dict(), "w.pt")
    opened = case(weights="w.pt", mean=["0.1", "0.2", "0.3"], std=["0.5"] * 3, limit=4)
    x, model = opened.test.x, opened.subjects[0].model.eval()
    assert torch.equal(x, X[opened.test.rows]) and len(x) == 4 and opened.box == (0, 1)
    assert torch.allclose(
        model(x), trained((x - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / 0.5)
    )
    assert stablib.lipschitz_bound(model, x.shape[1:]) == pytest.approx(
        2 * stablib.lipschitz_bound(trained, x.shape[1:])
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": "nets.py:resnet"}, "no 'resnet' among"),
        ({"model": "nets.py"}, "FILE.py:FACTORY"),
        ({"model": "run:abc", "store_dir": "store"}, "stablib runs"),
        ({"weights": "nets.py"}, "damaged"),
        ({"data": "absent.npz"}, "not a file"),
        ({"model": "nets.py:tabular"}, "does not take samples of shape"),
        ({"box": ["0.5", "1"]}, "outside the box"),
        ({"epsilon": "8/0"}, "'epsilon' cannot be"),
    ],
)
def test_mistakes_are_named(values, message):
    with pytest.raises(ValueError, match=message):
        case(**values)


ROWS = "0.1,0.5,0.2\n0.7,0.3,0.9\n0.4,0.8,0.6\n"


@pytest.mark.parametrize("first", ["400,410,420", "1,2,3", "401.5,407,422.25"])
def test_a_header_of_numbers_is_never_taken_for_a_sample(first):
    Path("data.csv").write_text(f"{first}\n{ROWS}")
    with pytest.raises(ValueError, match="--header"):
        case(model="nets.py:tabular", data="data.csv")
    for answer, count in (("yes", 3), ("no", 4)):
        assert (
            case(model="nets.py:tabular", data="data.csv", header=answer, scale=1).test.total
            == count
        )


def test_lines_that_are_left_out_are_counted():
    Path("data.csv").write_bytes(SPREADSHEETS["a preamble with numbers"])
    notes = " ".join(case(model="nets.py:tabular", data="data.csv", scale=1).notes)
    assert "2 title lines" in notes and "Exported 2024" in notes


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "npy"])
def test_other_tables(suffix):
    table = pd.read_csv(io.StringIO(CLEAN))
    save = {"xlsx": table.to_excel, "parquet": table.to_parquet}
    save.get(suffix, lambda name: np.save(name, table.iloc[:, :3]))(f"data.{suffix}")
    test = case(model="nets.py:tabular", data=f"data.{suffix}", scale=1).test
    assert test.x.tolist() == [[1.5, -2, 1234.25], [0.25, 3, 4]]
    assert test.y is None if suffix == "npy" else test.y.tolist() == [0, 1]


GREY = np.linspace(0, 1, 256).reshape(16, 16)
WIDE = (65535 * GREY).round()


@pytest.mark.parametrize(
    ("name", "values", "flags"),
    [
        ("a.pgm", WIDE.astype("<u2"), {}),
        ("a.png", WIDE.astype("<u2"), {"resize": 16}),
        ("a.tif", WIDE.astype(">u2"), {}),
        ("a.tif", GREY.astype("f4"), {}),
        ("a.tif", WIDE.astype("i4"), {"scale": 65535}),
        (
            "a.png",
            np.dstack([0 * GREY, 255 * (1 - GREY)]).round().astype("u1"),
            {"background": "white"},
        ),
    ],
)
def test_deep_and_transparent_images(name, values, flags):
    Path("images").mkdir()
    Image.fromarray(values).save(f"images/{name}")
    for flag in flags.keys() - {"resize"}:
        with pytest.raises(ValueError, match=f"--{flag}"):
            case(model="nets.py:grey", data="images")
    x = case(model="nets.py:grey", data="images", **flags).test.x
    assert np.allclose(x[0, 0], GREY, atol=1e-4)


def test_nothing_in_a_folder_vanishes_uncounted(folder):
    for name in ("images/0/a.png", "images/0/b.jfif", "images/1/c.avif", "elsewhere/d.png"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(NHWC[0]).save(name)
    Path("images/2").symlink_to(folder / "elsewhere")
    Path("images/empty").mkdir()
    Path("images/1/e.heic").touch()
    opened = case(data="images")
    assert opened.test.y.tolist() == [0, 0, 1, 2]
    assert all(name in " ".join(opened.notes) for name in ("1/e.heic", "empty"))
    Path("elsewhere/up").symlink_to(folder / "images")
    with pytest.raises(ValueError, match="links back"):
        case(data="images")


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, change(name, content))


def test_a_checkpoint_from_numpy_1(trained):
    torch.save({"model": trained.state_dict(), "best": np.float32(1), "all": np.ones(2)}, "w.pt")
    rewritten("w.pt", lambda _, content: content.replace(b"numpy._core.", b"numpy.core."))
    assert torch.equal(case(weights="w.pt").subjects[0].model.eval()(X), trained(X))


def test_a_newer_pickle_protocol_gets_the_line_that_converts_it(trained):
    torch.save({"weights": trained.state_dict(), "epoch": 3}, "w.pt", pickle_protocol=4)
    with pytest.raises(ValueError, match="convert") as refusal:
        case(weights="w.pt")
    run_its_last_line(refusal)
    assert torch.equal(case(weights="w_weights.pt").subjects[0].model.eval()(X), trained(X))


def test_a_flag_chooses_between_two_sets_of_weights(trained):
    state = trained.state_dict()
    torch.save(
        {"state_dict": {k: 0 * v for k, v in state.items()}, "state_dict_ema": state}, "w.pt"
    )
    assert "'state_dict', and not those at ['state_dict_ema']" in case(weights="w.pt").notes[0]
    chosen = case(weights="w.pt", weights_key="state_dict_ema").subjects[0].model
    assert torch.equal(chosen.eval()(X), trained(X))


def test_models_that_cannot_be_loaded_get_the_real_cause(trained):
    Path("model.onnx").write_bytes(b"\x08\x07\x12\x07pytorch")
    with pytest.raises(ValueError, match="not a whole ONNX model"):
        case(model="model.onnx")
    if not torch.cuda.is_available():
        torch.export.save(torch.export.export(trained, (X,)), "m.pt2")
        rewritten("m.pt2", lambda n, c: c.replace(b'"cpu"', b'"cuda"') if "json" in n else c)
        with pytest.raises(ValueError, match="exported on a GPU"):
            case(model="m.pt2")


@pytest.mark.filterwarnings("error")
def test_names_that_the_font_lacks_become_numbers():
    opened = case(classes=["犬", "猫", "bird"])
    found = examine(opened, opened.subjects[0])
    brackets = figures.class_brackets(table := per_class(opened, found))
    labels = {label.get_text() for label in brackets.axes[0].get_yticklabels()}
    assert labels == {"class 0", "class 1", "bird"} and "犬" in set(table["class"])
    for figure in (brackets, figures.least_stable(opened, found)):
        plots.show(figure, "模型.pt", "データ.npz")


def test_a_checkpoint_of_the_network_inside_a_normaliser(trained):
    Path("wrapped.py").write_text(
        FACTORIES + "import torch\n"
        "class Normaliser(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.register_buffer('mean', torch.tensor(0.5))\n"
        "    def forward(self, x): return x - self.mean\n"
        "def wrapped(): return nn.Sequential(Normaliser(), cnn())\n"
        "def with_a_head(): return nn.Sequential(Normaliser(), cnn(), nn.Linear(3, 3))\n"
    )
    torch.save(trained.state_dict(), "w.pt")
    model = case(model="wrapped.py:wrapped", weights="w.pt").subjects[0].model
    assert torch.equal(model.eval()(X), trained(X - 0.5))
    with pytest.raises(ValueError, match="does not fit"):  # its head would stay untrained
        case(model="wrapped.py:with_a_head", weights="w.pt")
    torch.save(prefixed(trained.state_dict(), "1.") | {"2.weight": torch.eye(3)}, "w.pt")
    with pytest.raises(ValueError, match=r"no place for 2\.weight"):
        case(model="wrapped.py:wrapped", weights="w.pt")


def test_two_networks_in_one_checkpoint_need_a_choice(trained):
    state = trained.state_dict()
    torch.save({"student": {k: 0 * v for k, v in state.items()}, "teacher": state}, "w.pt")
    with pytest.raises(ValueError, match="--weights-key"):
        case(weights="w.pt")
    chosen = case(weights="w.pt", weights_key="teacher").subjects[0].model
    assert torch.equal(chosen.eval()(X), trained(X))


@pytest.mark.parametrize("order", [sorted(map(str, range(12))), [*"1023456789", "10", "11"]])
def test_a_model_that_numbers_the_classes_otherwise(order):
    Path("perfect.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return -(255 * x.mean((1, 2, 3))[:, None] - 20 * torch.arange(12)).abs()\n"
    )
    for k, name in enumerate(order):
        Path("images", name).mkdir(parents=True)
        for i in range(1 if order[2] == "10" else 5):
            Image.new("L", (2, 2), 20 * k + i).save(f"images/{name}/{i}.png")
    with pytest.raises(ValueError, match=f"far more in the order {', '.join(order)}.*--classes"):
        case(model="perfect.py:Net", data="images")
    opened = case(model="perfect.py:Net", data="images", classes=order)
    assert torch.equal(opened.subjects[0].model(opened.test.x).argmax(1), opened.test.y)


def test_word_counts_are_no_pixels():
    counts = RANDOM.integers(141, size=(6, 400))
    table = pd.DataFrame(counts).add_prefix("word").assign(label=Y)
    table.to_csv("words.csv", index=False)
    opened = case(model="nets.py:counts", data="words.csv")
    assert opened.test.x.tolist() == counts.tolist() and opened.box is opened.threat is None
    table.rename(columns=lambda name: name.replace("word", "pixel")).to_csv("p.csv", index=False)
    assert torch.equal(case(model="nets.py:counts", data="p.csv").test.x, opened.test.x / 255)
    np.savez("unnamed.npz", x=counts)
    with pytest.raises(ValueError, match="--scale 255"):
        case(model="nets.py:counts", data="unnamed.npz")
    assert case(model="nets.py:counts", data="unnamed.npz", scale=255).box == (0, 1)


def test_rows_of_bytes_with_a_shape_and_first_a_label():
    pixels = PIXELS[..., :8, :8]
    np.savetxt("rows.csv", np.c_[Y, pixels.reshape(6, -1)], "%d", ",")
    opened = case(model="nets.py:small", data="rows.csv", shape=[3, 8, 8])
    assert torch.equal(opened.test.x, X[..., :8, :8]) and opened.test.y.tolist() == Y.tolist()


@pytest.mark.parametrize(("model", "shape"), [("tabular", (3,)), ("small", (64, 3))])
def test_features_within_the_unit_box_must_name_a_box(model, shape):
    np.savez("d.npz", x=RANDOM.random((9, *shape)))
    given = {"model": f"nets.py:{model}", "data": "d.npz"}
    assert case(**given).box is None
    with pytest.raises(ValueError, match=r"--box 0 1 .* --box none"):
        case(**given, epsilon=0.1)
    for answer, box in ((["0", "1"], (0, 1)), (["none"], None)):
        assert case(**given, epsilon=0.1, box=answer).threat["box"] == box
