"""Tables and images as people save them: each reads as the clean one does, or asks."""

import struct
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder

from stablib.tools.readers.options import Options
from stablib.tools.readers.sources import read_source
from stablib.tools.readers.splits import own_data

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(40, 2)).round(2), np.repeat([0, 1], 20)
NAMES = np.array(["cat", "dog"])[Y]
FEATURES = pd.DataFrame(X, columns=["a", "b"])
TABLE = FEATURES.assign(label=NAMES)
CSV = TABLE.to_csv(index=False)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content, features=None, **options):
    """Read a file, text or a table, for a model of two classes and so many features."""
    if isinstance(content, pd.DataFrame):
        content = content.to_csv(index=False)
    if isinstance(content, str):
        Path("d.csv").write_text(content, options.pop("saved_as", "utf-8"))
    name = str(content) if isinstance(content, Path) else "d.csv"
    return read_source(name, "test", Options(**options), lambda k: 2 * (k == features), [])


def is_clean(source):
    return np.array_equal(source.x, X) and source.y.tolist() == NAMES.tolist()


SAVED = {
    "semicolons and commas": CSV.replace(",", ";").replace(".", ","),
    "bars": CSV.replace(",", " | "),
    "a mark and old line ends": "\ufeff" + CSV.replace("\n", "\r"),
    "a title and empty rows": "Survey, May\n\n" + CSV.replace("\n", "\n,,\n"),
    "names of groups": "size,,\n" + CSV,
    "another case": CSV.replace("cat", "Cat", 3).replace("dog", " DOG", 1).replace("lab", "LAB"),
    "slips in the labels": CSV.replace("cat\n", "cat.\n", 1).replace("dog", "ｄｏｇ", 1),
    "typographic signs": CSV.replace("-", "−"),
}


@pytest.mark.parametrize("name", SAVED)
def test_the_form_makes_no_difference(name):
    assert is_clean(read(SAVED[name]))


@pytest.mark.parametrize("encoding", ["cp1250", "utf-16"])
def test_only_utf_8_is_read_unasked(encoding):
    text = CSV.replace("cat", "łoś").replace("dog", "Żubr")
    with pytest.raises(ValueError, match="--encoding"):
        read(text, saved_as=encoding)
    assert set(read(text, saved_as=encoding, encoding=encoding).y) == {"łoś", "Żubr"}


@pytest.mark.parametrize("header", [False, None])
def test_rows_that_are_mostly_words_are_no_titles(header):
    rows = "".join(f"P{k},Rome,{k % 7}.5,1.1,cat\n" for k in range(300))
    assert read(rows, header=header, ignore_columns=("1", "2")).total == 300


def test_a_point_that_could_group_thousands():
    text = "a;b;label\n1.250;3;cat\n980;5;dog\n12.400;4;cat\n"
    with pytest.raises(ValueError, match=r"line 2 .*'1\.250'.*--decimal"):
        read(text)
    assert read(text, decimal=",").x[:, 0].tolist() == [1250, 980, 12400]
    for sure in (text.replace(";", ","), text.replace(";5;", ";0.5;")):
        assert read(sure).x[:, 0].tolist() == [1.25, 980, 12.4]


def test_letters_and_genotypes_keep_their_case():
    for names in (["A", "a"], ["AA", "Aa"]):
        assert set(read(TABLE.assign(label=np.array(names)[Y])).y) == set(names)
    assert set(read(TABLE.assign(label=["m", *np.array(["M", "F"])[Y][1:]])).y) == {"M", "F"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV + "1.5,2.5,Total\n", "line 42 .*'Total'"),
        (CSV + f"{X[:, 0].sum():.2f},{X[:, 1].sum():.2f},Razem\n", "line 42 .*sum of the others"),
        (CSV.replace("label\n", "label\ncm,kg,\n"), "line 2 .*'cm'.*units"),
        (CSV.replace("label\n", "label\ncm,kg,kind\n"), "line 2 .*'cm'.*units"),
        (CSV + "1.5,2.5,n/a\n", "line 42 .*'n/a' in column 'label'"),
        (TABLE.assign(b=Y, label="").to_csv(index=False), "line 2 .*'' in column 'label'"),
        (CSV + "1.5,2,5,cat\n", "line 42 .*4 cells"),
    ],
    ids=["total", "sum", "units", "full units", "no label", "no labels", "a stray cell"],
)
def test_a_line_that_is_no_sample_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize("features", [None, 3])
@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"age": X[:, 0], "sex": [*"MF"] * 20, "chol": X[:, 1], "outcome": Y}),
        pd.DataFrame({"survived": Y, "class": [1, 2, 3, 3] * 10, "age": X[:, 0], "fare": X[:, 1]}),
        pd.DataFrame({"age": X[:, 0], "survived": Y, "class": [1, 2] * 20, "fare": X[:, 1]}),
    ],
)
def test_two_columns_that_could_be_the_label(table, features):
    with pytest.raises(ValueError, match="--label-column"):
        read(table, features)


def test_one_column_that_could_be_the_label():
    ages = RANDOM.integers(20, 80, 40)
    for name in ("outcome", "class"):
        assert read(FEATURES.assign(age=ages, **{name: Y})).y.tolist() == Y.tolist()
    for name in ("label", "y"):
        assert read(FEATURES.assign(smoker=1 - Y, **{name: Y})).y.tolist() == Y.tolist()


def test_lines_longer_than_a_cell_may_be():
    rows = [",".join([f"{k}.{'5' * 300}"] * 500) for k in range(3)]
    assert read("\n".join(rows), 500).x.shape == (3, 500)


@pytest.mark.parametrize("features", [None, 2])
@pytest.mark.parametrize(
    "counter",
    [
        {"No": range(1, 41)},
        {"No": RANDOM.permutation(500)[:40]},
        {"sample_id": 3.0 * np.arange(40)},
        {"Lfd": range(1001, 1041)},
    ],
)
def test_a_column_that_counts_the_rows_is_left_out(counter, features):
    assert is_clean(read(TABLE.assign(**counter), features))
    assert read(TABLE.assign(**counter), 3).x.shape == (40, 3)  # this model was trained with it


@pytest.mark.parametrize(
    "counter",
    [{"patient_id": np.arange(40) // 4}, {"visit": np.arange(40) // 4}, {"t": np.arange(40) / 10}],
)
def test_a_column_that_may_count_the_rows_needs_a_word(counter):
    with pytest.raises(ValueError, match="--ignore-columns"):
        read(table := TABLE.assign(**counter))
    assert is_clean(read(table, ignore_columns=tuple(counter))) and is_clean(read(table, 2))
    assert read(table, ignore_columns=("none",)).x.shape == (40, 3)


def test_training_gets_word_counts_as_they_are():
    counts = RANDOM.integers(141, size=(40, 400))
    pd.DataFrame(counts).add_prefix("word").assign(label=Y).to_csv("d.csv", index=False)
    assert own_data("d.csv", {}, []).train.x.max() == 140
    np.savez("pixels.npz", x=(2 * counts).clip(max=255), y=Y)
    assert own_data("pixels.npz", {}, []).train.x.max() == 1


@pytest.mark.parametrize("suffix", ["parquet", "xlsx"])
def test_typed_cells_keep_their_values(suffix):
    table = TABLE.assign(a=1.125 + Y, b=Y == 1)
    (table.to_excel if suffix == "xlsx" else table.to_parquet)(path := Path(f"d.{suffix}"))
    for decimal in (None, ","):
        assert np.array_equal(read(path, decimal=decimal).x, np.c_[1.125 + Y, Y])


def test_the_only_sheet_that_holds_a_table():
    notes = pd.DataFrame({"About": ["Measured in May", "Version"], "": ["", 2]})
    with pd.ExcelWriter(path := Path("d.xlsx")) as book:
        notes.to_excel(book, sheet_name="Read me", index=False)
        TABLE.to_excel(book, sheet_name="Data", index=False)
    assert is_clean(read(path))
    with pd.ExcelWriter(path, mode="a") as book:
        TABLE[:9].to_excel(book, sheet_name="More", index=False)
    with pytest.raises(ValueError, match="--keys"):
        read(path)
    assert read(path, keys=("More",)).total == 9


def test_memory_goes_with_the_values(monkeypatch):
    def peak(content):
        tracemalloc.start()
        try:
            read(content)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    long = CSV + CSV.partition("\n")[2] * 50
    for stray in ("," * 16383, "1,2,cat" + "," * 16383):
        assert peak(f"{long}{stray}\n") < 3e6
    with pytest.raises(ValueError, match=r"line 2042 .* 16384 cells"):
        read(long + "," * 16383 + "note\n")
    zeros = pd.DataFrame(np.zeros((5000, 50), "u1")).add_prefix("f").assign(label=0)
    zeros.to_parquet(path := Path("d.parquet"))
    assert peak(path) < 32 * zeros.size
    monkeypatch.setattr("stablib.tools.readers.options.MEMORY_LIMIT", 8 * zeros.size)
    with pytest.raises(ValueError, match="over the limit"):
        read(path)


def png(*chunks):
    Path("images/a").mkdir(parents=True)
    Path("images/a/0.png").write_bytes(
        b"\x89PNG\r\n\x1a\n"
        + b"".join(
            struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
            for chunk in (*chunks, b"IEND")
        )
    )
    return Path("images")


def test_a_colour_image_of_16_bits_is_refused():
    head, pixel = struct.pack(">2I5B", 1, 1, 16, 2, 0, 0, 0), struct.pack(">x3H", 4095, 0, 9)
    with pytest.raises(ValueError, match=r"0\.png has 16 bits"):
        read(png(b"IHDR" + head, b"IDAT" + zlib.compress(pixel)))


def test_damaged_exif_does_no_harm():
    head = struct.pack(">2I5B", 1, 1, 8, 2, 0, 0, 0)
    folder = png(b"IHDR" + head, b"eXIfnot a TIFF", b"IDAT" + zlib.compress(b"\0\1\2\3"))
    assert read(folder).x.ravel().tolist() == [1, 2, 3]


def test_photos_are_read_as_torchvision_reads_them():
    Path("images/a").mkdir(parents=True)
    (exif := Image.Exif())[0x0112] = 6  # turned by a quarter
    for k, size in enumerate([(21, 34), (30, 17)]):
        Image.fromarray(RANDOM.integers(256, size=(*size, 3), dtype="u1")).save(
            f"images/a/{k}.jpg", exif=exif
        )
    steps = [transforms.Resize(8), transforms.CenterCrop(8), transforms.PILToTensor()]
    expected = torch.stack([x for x, _ in ImageFolder("images", transforms.Compose(steps))])
    assert np.array_equal(read(Path("images"), resize=8).x, expected)
