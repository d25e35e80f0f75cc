"""A user's data for training: matched by name, unseen in the test part, and as it was given."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from stablib.tools.readers.splits import own_data, repeats

Y = np.arange(60) % 2
X = np.random.default_rng(0).normal(size=(60, 3)).round(3).astype("f4")
TABLE = pd.DataFrame(X.astype(float).round(3), columns=list("abc")).assign(label=Y)
ROWS = TensorDataset(torch.tensor(X), torch.tensor(Y))
CSV = TABLE.to_csv(index=False)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(data, **reading):
    """Return the data, and the warnings about it."""
    found = own_data(data, reading, notes := [])
    return found, " ".join(note for note in notes if note.startswith("Warning"))


def same(one, other):
    return all(one.splits[k].fingerprint == other.splits[k].fingerprint for k in one.splits)


def images(*folders):
    for k, name in enumerate(folders * 2):
        Path(name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (5, 5), (k, 0, 0)).save(f"{name}/{k}.png")


def test_no_row_is_in_both_parts():
    data, warnings = read([(X[:40], Y[:40]), (X[30:], Y[30:])])
    assert len(data.test) == 20 and "10 of the 30 test samples are repeats" in warnings
    data, warnings = read((X[np.arange(70) % 60], Y[np.arange(70) % 60]))
    assert not repeats(data.train.x, data.test.x).any() and "repeats" in warnings


def test_features_with_few_values_keep_their_test_part():
    data, warnings = read((np.sign(X), Y))
    assert len(data.test) == 12 and "no verdict can be given" in warnings


def test_a_loader_that_gives_the_same_rows_in_each_epoch_is_read_whole():
    batches = BatchSampler(range(50), 8, False)
    for loader in (
        DataLoader(ROWS, batch_sampler=batches),
        DataLoader(ROWS, None, sampler=batches),
    ):
        assert same(read(loader)[0], read((X[:50], Y[:50]))[0])
    shuffled = [read(DataLoader(ROWS, 7, True, drop_last=drop))[0] for drop in (True, False)]
    assert same(*shuffled) and len(shuffled[0].train) + len(shuffled[0].test) == 60


def test_what_only_looks_like_an_id_a_label_or_a_sample():
    def saved(text):
        Path("d.csv").write_text(text)
        return read("d.csv")[0]

    assert saved(TABLE.assign(price_index=Y + np.arange(60) ** 2).to_csv(index=False)).columns[3:]
    assert saved(TABLE.assign(label=np.array(["none", "1"])[Y]).to_csv(index=False)).classes == 2
    for text, message in (
        (TABLE[list("abc")].assign(ill=Y == 1, age=20 + Y).to_csv(index=False), "--label-column"),
        (CSV + "# 9,9,9,0\n", "line 62"),
    ):
        with pytest.raises(ValueError, match=message):
            saved(text)


def test_classes_are_matched_by_name():
    images("a/ash", "a/elm", "a/oak", "b/elm", "b/oak")
    train, test = (ImageFolder(name, ToTensor()) for name in "ab")
    for pair in ([train, test], [DataLoader(train, 4), Subset(test, range(4))], ["a", "b"]):
        assert sorted(read(pair)[0].test.y.tolist()) == [1, 1, 2, 2]
    assert "2 test samples have a class that training lacks" in read([test, train])[1]


class Noisy(Dataset):
    """Only its last row is drawn afresh, by a generator that no seed of ours reaches."""

    random = np.random.default_rng(0)

    def __len__(self):
        return 60

    def __getitem__(self, i):
        return X[i] + (i == 59) * self.random.random(3), Y[i]


class Stream(IterableDataset):
    def __iter__(self):
        return ((x + torch.randn(3), y) for x, y in ROWS)


def mixed(rows):
    x, y = default_collate(rows)
    return x.lerp(x.flip(0), torch.rand(())), y


VARYING = {
    "weights": DataLoader(ROWS, 8, sampler=WeightedRandomSampler(1 + 9 * Y, 60)),
    "a part": DataLoader(ROWS, 8, sampler=WeightedRandomSampler([1] * 60, 30, replacement=False)),
    "a transform": Noisy(),
    "a stream": Stream(),
    "a collate function": DataLoader(ROWS, 8, collate_fn=mixed),
}


@pytest.mark.parametrize("name", VARYING)
def test_training_data_that_varies_between_epochs_is_refused(name):
    for data in (VARYING[name], [VARYING[name], (X + 9, Y)]):
        with pytest.raises(
            ValueError, match=r"other rows on each pass.*CrossEntropyLoss.*objective"
        ):
            read(data)
    assert len(read([(X + 9, Y), VARYING[name]])[0].test) >= 30  # a test part is read once anyway


def test_batches_of_the_loaders_own_making_are_refused():
    by_class = [range(0, 60, 2), range(1, 60, 2)]
    with pytest.raises(ValueError, match="its own batches"):
        read(DataLoader(ROWS, batch_sampler=by_class))


@pytest.mark.parametrize(("train", "test"), [("train", "valid"), ("Training", "Test"), ("p", "q")])
def test_a_folder_with_two_parts(train, test):
    images(*(f"d/{part}/{name}" for part in (train, test) for name in ("ash", "elm", "oak")))
    if train == "p":
        with pytest.raises(ValueError, match="could be p, q, or the folders ash, elm, oak"):
            read("d")
    else:
        data, warnings = read("d")
        assert (data.classes, len(data.train), len(data.test), warnings) == (3, 6, 6, "")


def test_the_second_of_two_archives_gives_its_test_part():
    train, test = {"x_train": X[:40], "y_train": Y[:40]}, {"x_test": X[40:], "y_test": Y[40:]}
    np.savez("train.npz", **train)
    np.savez("test.npz", **test)
    np.savez("both.npz", **train, **test)
    for pair in (("train.npz", "test.npz"), ("both.npz", "both.npz")):
        assert same(read(pair)[0], read("both.npz")[0])


def test_columns_are_matched_by_name():
    TABLE[:40].to_csv("train.csv", index=False)
    TABLE[40:][["c", "label", "b", "a"]].to_csv("test.csv", index=False)
    frames = [(TABLE[:40][list("abc")], Y[:40]), (TABLE[40:][list("cba")], Y[40:])]
    for pair in (("train.csv", "test.csv"), frames):
        assert same(read(pair)[0], read([(X[:40], Y[:40]), (X[40:], Y[40:])])[0])
    TABLE[40:].rename(columns={"c": "d"}).to_csv("test.csv", index=False)
    with pytest.raises(ValueError, match=r"the test part \['a', 'b', 'd'\]"):
        read(("train.csv", "test.csv"))


def test_pandas_objects_are_paired_by_position_only_where_nothing_else_can_be_meant():
    x, y = TABLE[list("abc")], TABLE["label"]
    for pair in ((x[::-1], y), (x, y[::-1].to_frame()), (x[10:50], y[20:])):
        with pytest.raises(ValueError, match=r"different indexes. Pass y.loc\[x.index\]"):
            read(pair)
    assert same(read((x[20:].reset_index(drop=True), y[20:]))[0], read((X[20:], Y[20:]))[0])


def test_numbers_that_are_held_as_objects_keep_their_order():
    y = np.arange(60) % 12
    assert same(read((X, pd.Series(y, dtype=object)))[0], read((X, y))[0])


def test_columns_match_in_any_case_and_by_position_where_they_have_no_names():
    clean = read([(X[:40], Y[:40]), (X[40:], Y[40:])])[0]
    for test in (TABLE[40:][list("cba")].rename(columns=str.upper), pd.DataFrame(X[40:])):
        assert same(read([(TABLE[:40][list("abc")], Y[:40]), (test, Y[40:])])[0], clean)


def test_a_column_whose_name_begins_with_a_hash_can_be_chosen():
    Path("d.csv").write_text(CSV.replace("label", "# visits"))
    for name in ("# visits", "visits"):
        assert same(read("d.csv", label_column=name)[0], read((X, Y))[0])


@pytest.mark.parametrize("separator", ["\u2009", "."])
def test_millions_grouped_in_threes(separator):
    table = pd.DataFrame({"a": 1_000_000 + 1001 * np.arange(60) ** 2, "b": 1000 + Y, "label": Y})
    table.to_csv("plain.csv", index=False)
    table.map(lambda cell: f"{cell:,}".replace(",", separator)).to_csv("d.csv", index=False)
    assert same(read("d.csv")[0], read("plain.csv")[0])


@pytest.mark.parametrize("gap", [None, np.nan, pd.NA])
def test_a_missing_label_is_refused(gap):
    for names in (["p", "q"], [0, 1]):
        y = [gap if k in (3, 8, 9) else names[k % 2] for k in range(60)]
        for form in (y, pd.Series(y)):
            with pytest.raises(ValueError, match="3 labels are missing, the first in row 3"):
                read((X, form))
    Path("d.csv").write_text(CSV + "1,2,3,NA\n")
    with pytest.raises(ValueError, match=r"line 62 .* 'NA' in column 'label'"):
        read("d.csv")


SAVED = {
    "an id": TABLE.rename(lambda k: k + 1001).to_csv(index_label="sample_id"),
    "an id in words": TABLE.assign(PatientId=[f"p{k}" for k in range(60)]).to_csv(index=False),
    "savetxt": "# label,a,b,c\n" + TABLE[["label", *"abc"]].to_csv(index=False, header=False),
    "savetxt with spaces": "# " + CSV.replace(",", " "),
    "a title in column B": ",Field survey,,\n" + CSV,
    "a year above the header": ",2024,,\n" + CSV,
    "signs in the labels": TABLE.assign(label=np.array([">50K", "≤50K"])[Y]).to_csv(index=False),
    "truths as labels": TABLE[list("abc")].assign(ill=Y == 1).to_csv(index=False),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it(name):
    Path("d.csv").write_text(SAVED[name], "utf-8")
    data = own_data("d.csv", {}, notes := [])
    assert same(data, read((X, Y))[0]) and data.columns == tuple("abc")
    assert ("≤50K" in " ".join(notes)) == ("≤" in SAVED[name])
