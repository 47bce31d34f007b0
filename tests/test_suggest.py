import csv
import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from samples import COLOURS, labels_of, read_csv, write_files

import maekit
from maekit import MaekitError


def fill_in(table, label_of):
    rows = read_csv(table)
    with table.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(row | {"label": label_of(table.parent / row["path"].removeprefix("'"))} for row in rows)


def colour_of(file):
    return ["red", "green", "blue"][np.array(Image.open(file)).mean((0, 1)).argmax()]


@pytest.fixture
def photos(colours, tmp_path):
    """No labels, and only two red images."""
    files = [file for file in sorted(colours.glob("*/*")) if file.parent.name != "red" or file.stem < "02"]
    return write_files(tmp_path / "photos", {f"={n}.jpg": file.read_bytes() for n, file in enumerate(files)})


@pytest.mark.parametrize("packed", [False, True])
def test_from_no_labels_to_a_table_that_trains(trained, photos, tmp_path, packed):
    data = maekit.shard(data=photos, out=tmp_path / "shards", workers=1) if packed else photos
    table = maekit.suggest(model=trained("vit"), data=data, count=3, out=tmp_path / "out/first.csv")
    rows = read_csv(table)
    assert list(rows[0]) == ["path", "reason", "label", "score"]
    assert {(row["reason"], row["label"]) for row in rows} == {("unlabelled", "")}
    assert table.with_suffix(".html").read_text().count("<img") == 3
    fill_in(table, colour_of)
    assert sorted(labels_of(table).values()) == [(name,) for name in COLOURS]

    second = maekit.suggest(model=trained("vit"), data=table, unlabeled=data, count=99, out=tmp_path / "out/second.csv")
    assert len(read_csv(second)) == 34 - 3
    assert not {row["path"] for row in read_csv(second)} & {row["path"] for row in rows}


def test_a_filled_table_is_never_replaced_and_an_empty_one_is_not_data(trained, photos):
    for _ in range(2):
        table = maekit.suggest(model=trained("vit"), data=photos, count=3, out=photos / "labels.csv")
    assert set(labels_of(photos).values()) == {()}
    fill_in(table, colour_of)
    assert Counter(map(bool, labels_of(photos).values())) == {True: 3, False: 31}
    with pytest.raises(MaekitError, match="one of the inputs"):
        maekit.suggest(model=trained("vit"), data=photos, out=table)
    with pytest.raises(MaekitError, match="other than untouched suggestions"):
        maekit.suggest(model=trained("vit"), data=photos / "=0.jpg", out=table)


def test_wrong_labels_are_found(trained, colours, tmp_path):
    data = shutil.copytree(colours, tmp_path / "data")
    (data / "red/03.jpg").rename(data / "blue/<b>.jpg")
    (data / "green/05.jpg").rename(data / "red/wrong.jpg")
    table = maekit.suggest(model=trained("mae"), data=data, count=2, out=tmp_path / "s.csv")
    assert {(row["path"], row["reason"], row["label"]) for row in read_csv(table)} == {
        ("data/blue/<b>.jpg", "doubtful", "blue"),
        ("data/red/wrong.jpg", "doubtful", "red"),
    }
    page = table.with_suffix(".html").read_text()
    assert "looks like green" in page and "&lt;b&gt;.jpg" in page


def test_a_resaved_copy_in_another_split_is_found(trained, tmp_path):
    generator = np.random.default_rng(0)
    names = [f"data/{split}/{n}.png" for split in ("train", "test") for n in range(12)]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize((64, 64)).save(tmp_path / name)
    Image.open(tmp_path / "data/train/7.png").resize((48, 48)).save(tmp_path / "data/test/copy.jpg", quality=90)
    rows = read_csv(maekit.suggest(model=trained("mae"), data=tmp_path / "data", count=5, out=tmp_path / "s.csv"))
    assert [row["path"] for row in rows if row["reason"] == "duplicate"] == ["data/train/7.png"]
    assert all("train" in row["path"] for row in rows)
