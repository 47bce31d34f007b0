"""Data as it is published or as people keep it, and what it is taken to mean."""

import csv
import io
import json
import tarfile

import datasets
import pytest
from samples import jpeg, labels_of, read_csv, train, tree, understood, write_files, write_tar

import maekit
from maekit import MaekitError
from maekit.data.shards import tar_index

NAMES = ("red", "green", "blue")
ROWS = [(n, NAMES[n % 3]) for n in range(6)]
EVEN = dict.fromkeys(NAMES, 2)
NUMBERED = dict.fromkeys("012", 2)
NONE = {None: 6}


def classes(*prefixes):
    return [f"{prefix}{name}/{n}.jpg" for prefix in prefixes for n, name in ROWS]


def flat(*patterns):
    return [pattern.format(n) for pattern in patterns for n, _ in ROWS]


def one_hot(name):
    return [int(name == other) for other in NAMES]


FOLDERS = {
    "below a wrapper": (classes("pets/train/", "pets/valid/"), {"train": EVEN, "validation": EVEN}),
    "words in names": (
        classes("d/seg_train/seg_train/", "d/seg_test/seg_test/") + flat("d/seg_pred/{}.jpg", "results/x/{}.jpg"),
        {"train": EVEN, "test": EVEN, "seg_pred": NONE, "other": {"x": 6}},
    ),
    "camel case": (classes("TrainSet/", "TestSet/"), {"train": EVEN, "test": EVEN}),
    "unlike names": (classes("training_data/", "test/"), {"train": EVEN, "test": EVEN}),
    "splits inside classes": (
        [
            f"{name}/{split}/{n}.jpg"
            for n, name in ROWS
            for split in ("train", "test")
            if (name, split) != ("red", "test")
        ],
        {"train": EVEN, "test": {"green": 2, "blue": 2}},
    ),
    "loose beside splits": (classes("train/", "test/") + flat("{}.jpg"), {"train": EVEN, "test": EVEN, "other": NONE}),
    "eval beside val": (classes("train/", "val/", "eval/"), {"train": EVEN, "validation": EVEN, "eval": EVEN}),
    "train beside a holdout": (classes("train/", "holdout/"), {"train": EVEN, "holdout": EVEN}),
    "classes in parts": (classes("part1/", "part2/"), {"train": dict.fromkeys(NAMES, 4)}),
    "images in parts": (flat("ham_images_part_1/{}.jpg", "ham_images_part_2/b{}.jpg"), {"train": {None: 12}}),
    "a picture in the docs": (
        [*classes("Dataset/"), *flat("Dataset/red/b{}.jpg"), "doc/a.jpg"],
        {"train": EVEN | {"red": 8, None: 1}},
    ),
    "a cover picture": ([*classes("images/"), "cover.jpg"], {"train": EVEN | {None: 1}}),
    "unlabelled beside classes": (classes("") + flat("unlabeled/{}.jpg"), {"train": EVEN | NONE}),
    "vehicles": (
        flat("train/{}.jpg", "car/{}.jpg", "test_tube/{}.jpg"),
        {"train": {"train": 6, "car": 6, "test_tube": 6}},
    ),
    "places": (
        flat("train_station/in/{}.jpg", "a/{}.jpg", "b/{}.jpg", "c/{}.jpg", "test_site/{}.jpg"),
        {"train": dict.fromkeys(["train_station", "a", "b", "c", "test_site"], 6)},
    ),
}


@pytest.mark.parametrize("form", ["folder", "tar", "shards"])
@pytest.mark.parametrize("case", FOLDERS)
def test_folders(case, form, tmp_path):
    paths, expected = FOLDERS[case]
    source = tree(tmp_path / "data", *paths)
    if form == "tar":
        with tarfile.open(tmp_path / "data.tgz", "w:gz") as tar:
            tar.add(source, "data")
        source = tmp_path / "data.tgz"
    if form == "shards":
        source = maekit.shard(data=source, out=tmp_path / "shards", workers=1)
    assert understood(source) == expected


# The images, the tables, what to name as the data, and the result.
TABLES = {
    "images in parts": (
        flat("images_part_1/S_{}.jpg")[:3] + flat("images_part_2/S_{}.jpg")[3:],
        {"skin_metadata.csv": [("image_id", "dx"), *((f"S_{n}", name) for n, name in ROWS)]},
        ["", "skin_metadata.csv"],
        {"train": EVEN},
    ),
    "deep in a repository": (
        [*flat("src/pkg/data/images/{}.jpg"), *flat("src/pkg/data/images/b{}.jpg"), "doc/images/a.jpg"],
        {"src/pkg/data/labels.csv": [(f"images/{n}.jpg", name, "mono") for n, name in ROWS]},
        [""],
        {"train": EVEN | {None: 7}},
    ),
    "splits in paths": (
        flat("images/train/{}.jpg", "images/test/{}.jpg"),
        {
            "t.csv": [
                ("path", "label"),
                *((f"{{root}}/images/{s}/{n}.jpg", name) for s in ("train", "test") for n, name in ROWS),
            ]
        },
        ["", "t.csv"],
        {"train": EVEN, "test": EVEN},
    ),
    "is_valid": (
        flat("a{}.jpg", "b{}.jpg"),
        {
            "t.csv": [
                ("path", "label", "is_valid"),
                *((f"{s}{n}.jpg", name, s == "b") for s in "ab" for n, name in ROWS),
            ]
        },
        ["", "t.csv"],
        {"train": EVEN, "validation": EVEN},
    ),
    "a column of splits": (
        flat("a{}.jpg", "b{}.jpg"),
        {
            "t.csv": [
                ("name", "Usage", "kind"),
                *((f"{s}{n}", use, name) for s, use in [("a", "Training"), ("b", "PublicTest")] for n, name in ROWS),
            ]
        },
        ["", "t.csv"],
        {"train": EVEN, "test": EVEN},
    ),
    "ids without extension": (
        flat("train_images/a{}.png", "test_images/a{}.png"),
        {"train.csv": [("id_code", "diagnosis"), *((f"a{n}", n % 3) for n, _ in ROWS)]},
        ["train.csv"],
        {"train": NUMBERED},
    ),
    "a competition": (
        flat("train_images/{}.jpg", "test_images/b{}.jpg"),
        {
            "train.csv": [("image_id", "label"), *((f"{n}.jpg", n % 3) for n, _ in ROWS)],
            "sample_submission.csv": [("image_id", "label"), *((f"b{n}.jpg", 0) for n, _ in ROWS)],
        },
        [""],
        {"train": NUMBERED, "test": NONE},
    ),
    "numbers for ids and labels": (
        flat("train/{}.jpg"),
        {"labels.csv": [("id", "breed"), *((n, n % 3) for n, _ in ROWS)]},
        ["", "labels.csv"],
        {"train": NUMBERED},
    ),
    "one-hot columns": (
        flat("train/{}_jpg.rf.ab.jpg", "valid/{}_jpg.rf.ab.jpg"),
        {
            f"{split}/_classes.csv": [
                ("filename", *NAMES),
                *((f"{n}_jpg.rf.ab.jpg", *one_hot(name)) for n, name in ROWS),
            ]
            for split in ("train", "valid")
        },
        [""],
        {"train": EVEN, "validation": EVEN},
    ),
    "a prefix too many": (
        flat("Chest/train/p{}/view.jpg"),
        {"Chest/train.csv": [("Path", "Edema"), *((f"Chest/train/p{n}/view.jpg", n % 2) for n, _ in ROWS)]},
        ["", "Chest/train.csv"],
        {"train": {"0": 3, "1": 3}},
    ),
    "another machine's paths": (
        flat("upload/1/{}.jpg", "upload/2/{}.jpg"),
        {"export.csv": [("choice", "image"), *((name, f"C:\\data\\Upload\\1\\{n}.JPG") for n, name in ROWS)]},
        ["export.csv"],
        {"train": EVEN},
    ),
    "ImageNet's boxes": (
        classes("train/") + flat("val/V_{}.JPEG"),
        {
            "LOC_val_solution.csv": [
                ("ImageId", "PredictionString"),
                *((f"V_{n}", f"{name} 1 2 20 20 " * (1 + n % 2)) for n, name in ROWS),
            ],
            "val/val_annotations.txt": [(f"V_{n}.JPEG", name, 0, n, 9, 9) for n, name in ROWS],
        },
        [""],
        {"train": EVEN, "validation": EVEN},
    ),
    "boxes inside class folders": (
        classes(""),
        {f"{name}/boxes.txt": [(f"{n}.jpg", n, 3, 9, 9) for n, own in ROWS if own == name] for name in NAMES},
        [""],
        {"train": EVEN},
    ),
    "no header": (
        flat("img/my {}.jpg"),
        {"train.txt": [(f"img/my {n}.jpg", n % 3) for n, _ in ROWS]},
        ["", "train.txt"],
        {"train": NUMBERED},
    ),
    "lists of splits": (
        classes("images/") + [path.replace(".jpg", "b.jpg") for path in classes("images/")],
        {
            f"meta/{split}.txt": [(f"{name}/{n}{end}",) for n, name in ROWS]
            for split, end in (("train", ""), ("test", "b"))
        },
        [""],
        {"train": EVEN, "test": EVEN},
    ),
    "a log and notes": (
        classes(""),
        {
            "logs/log.csv": [("epoch", "lr"), *((n, n % 2) for n, _ in ROWS)],
            "notes.txt": [("red/0.jpg", "is blurry"), *(("and more", "words", "here") for _ in ROWS)],
        },
        [""],
        {"train": EVEN},
    ),
    "captions": (
        classes(""),
        {"metadata.csv": [("file_name", "text"), *((f"{name}/{n}.jpg", f"thing {n % 2}") for n, name in ROWS)]},
        [""],
        {"train": EVEN},
    ),
    "a table of class names": (
        classes(""),
        {"labels.csv": [("ClassId", "Name"), *((name, "x") for name in NAMES)]},
        [""],
        {"train": EVEN},
    ),
    "a total": (
        flat("{}.jpg"),
        {"t.csv": [("file", "label"), *((f"{n}.jpg", name) for n, name in ROWS), ("Total", 6)]},
        ["", "t.csv"],
        {"train": EVEN},
    ),
    "minus one": (
        flat("{}.jpg"),
        {"t.csv": [("file", "label"), *((f"{n}.jpg", n % 3 - 1) for n, _ in ROWS)]},
        ["t.csv"],
        {"train": {None: 2, "0": 2, "1": 2}},
    ),
    "minus and plus one": (
        flat("{}.jpg"),
        {"t.csv": [("file", "label"), *((f"{n}.jpg", (-1) ** n) for n, _ in ROWS)]},
        ["t.csv"],
        {"train": {"1": 3, "-1": 3}},
    ),
    **{
        f"lists as {style}": (
            flat("{}.jpg"),
            {"t.csv": [("file_name", "labels"), *((f"{n}.jpg", write(["a b", "c"][: 1 + n % 2])) for n, _ in ROWS)]},
            ["t.csv"],
            {"train": {"a b": 3, "a b+c": 3}},
        )
        for style, write in {
            "JSON": json.dumps,
            "Python": str,
            "NumPy": lambda names: str(names).replace(",", ""),
        }.items()
    },
    "multi-hot cells": (
        flat("{}.jpg"),
        {"t.csv": [("file", "labels"), *((f"{n}.jpg", [n % 2, 0, 1]) for n, _ in ROWS)]},
        ["t.csv"],
        {"train": {"2": 3, "0+2": 3}},
    ),
}


def write_tables(root, tables, delimiter=",", line_end="\n", header_case=str):
    for name, rows in tables.items():
        if not any("." in str(cell) or "/" in str(cell) for cell in rows[0]):
            rows = [[cell if cell in NAMES else header_case(cell) for cell in rows[0]], *rows[1:]]
        text = io.StringIO()
        rows = [[str(cell).replace("{root}", str(root)) for cell in row] for row in rows]
        csv.writer(text, delimiter=delimiter, lineterminator=line_end).writerows(rows)
        write_files(root, {name: text.getvalue().encode("utf-8-sig" if line_end == "\r\n" else "utf-8")})


@pytest.mark.parametrize(
    "style",
    [(",", "\n", str), (";", "\r\n", str.upper), ("\t", "\r", str.title), ("|", "\n", str.lower)],
    ids=lambda style: repr(style[0]),
)
@pytest.mark.parametrize("case", TABLES)
def test_tables(case, style, tmp_path):
    paths, tables, sources, expected = TABLES[case]
    write_tables(tree(tmp_path, *paths), tables, *style)
    for source in sources:
        assert understood(tmp_path / source) == expected


def test_a_table_with_spaces_between_its_cells(tmp_path):
    rows = "".join(f"img/my {n}.jpg  {n % 3}.0 {' ' * n} mono\r\n" for n, _ in ROWS)
    write_files(tree(tmp_path, *flat("img/my {}.jpg")), {"labels.csv": rows.encode()})
    assert understood(tmp_path) == {"train": NUMBERED}
    assert understood(tmp_path, label_field="3") == {"train": {"mono": 6}}


def labelled(*cells, header=("file", "label")):
    return {"t.csv": [header, *((f"{n}.jpg", *cell.split("/")) for n, cell in enumerate(cells))]}


# The images, the tables, the message, and flags that settle it with their result.
TWO_READINGS = {
    "spaces": (
        flat("{}.jpg"),
        labelled("a", "b", "c", "a b", "b c", "a c"),
        "line 5: 'a b' may be.*label_separator ' '",
        {"label_separator": " "},
        {"a", "b", "c", "a+b", "b+c", "a+c"},
    ),
    "pipes": (
        flat("{}.jpg")[:2],
        labelled("a", "a|b"),
        r"label_separator '\|'.*none",
        {"label_separator": "none"},
        {"a", "a|b"},
    ),
    "two columns": (
        flat("{}.jpg")[:3],
        labelled("a/x", "a/y", "b/y", header=("file", "dx", "sex")),
        "'dx', 'sex'.*label_field",
        {"label_field": "sex"},
        {"x", "y"},
    ),
    "flags beside a column": (
        flat("{}.jpg")[:3],
        labelled("a/1/0", "a/0/1", "b/0/1", header=("file", "dx", "p", "q")),
        "'dx', 'p,q'",
        {"label_field": "p,q"},
        {"p", "q"},
    ),
    "folders or a table": (
        classes(""),
        {"t.csv": [("id", "dx"), *((n, "xy"[n % 2]) for n, _ in ROWS)]},
        "folders 'blue'.*t.csv.*--source.labels",
        {"labels": "t.csv"},
        {"x", "y"},
    ),
    "a table for each folder": (
        flat("a/{}.jpg", "b/x{}.jpg"),
        {"a/t.csv": labelled(*"pqpqpq")["t.csv"]},
        "folders 'a', 'b', or be in",
        {"labels": "folders"},
        {"a", "b"},
    ),
    "two tables": (
        flat("{}.jpg")[:2],
        labelled("a", "b") | {"u.csv": labelled("b", "a")["t.csv"]},
        "t.csv.*u.csv.*different labels",
        {"labels": "u.csv"},
        {"a", "b"},
    ),
    "uneven folders": (
        classes("data/") + flat("mine/{}.jpg"),
        {},
        "'data', 'mine', or lie inside 'data'",
        {"labels": "folders"},
        {"data", "mine"},
    ),
    "a few stray splits": (
        [*classes(""), "x/y/train/1.jpg", "x/y/test/1.jpg"],
        {},
        "--source.splits false",
        {"splits": False},
        {*NAMES, "x"},
    ),
    "spelling": (
        flat("{}.jpg")[:3],
        labelled("dog", "cat", "Dog"),
        "line 4: the class 'Dog' is also spelled 'dog'",
        None,
        None,
    ),
    "spelling of folders": (["dog/1.jpg", "Dog/2.jpg"], {}, "also spelled", None, None),
    "one name twice": (
        flat("{}.jpg")[:2],
        labelled("a/b", "b/a", header=("file", "label", "Label")),
        "line 1: several columns are called 'label'",
        None,
        None,
    ),
    "in two splits": (
        ["0.jpg"],
        {"t.csv": [("file", "label", "split"), ("0.jpg", "a", "train"), ("0.jpg", "a", "test")]},
        "line 3.*another split",
        None,
        None,
    ),
    "two images alike": (
        flat("a1/{}.jpg", "a2/{}.jpg"),
        labelled(*"aabbcc"),
        "line 2: '0.jpg' may be 'a1/0.jpg', 'a2/0.jpg'",
        None,
        None,
    ),
}


@pytest.mark.parametrize("case", TWO_READINGS)
def test_two_readings_are_refused_only_where_labels_are_needed(case, trained, tmp_path):
    paths, tables, message, flags, expected = TWO_READINGS[case]
    write_tables(data := tree(tmp_path / "data", *paths), tables)
    with pytest.raises(MaekitError, match=message):
        train("classify", data, tmp_path / "run")
    assert len(read_csv(maekit.predict(model=trained("vit"), data=data, out=tmp_path / "p.csv"))) == len(paths)
    assert flags is None or understood(data, **flags)["train"].keys() == expected


def test_a_missing_file_never_takes_another_images_place(tmp_path):
    write_tables(
        tree(tmp_path, "img/dog/1.jpg", "img/dog/2.jpg"),
        {"t.csv": [("file", "label"), ("cat/1.jpg", "cat"), ("dog/1.jpg", "dog")]},
    )
    assert labels_of(tmp_path / "t.csv") == {"img/dog/1.jpg": ("dog",)}


def test_a_table_elsewhere_labels_only_the_folders_own_images(tmp_path):
    write_tables(
        tree(tmp_path, "a/1.jpg", "b/1.jpg"), {"notes/t.csv": [("file", "label"), ("a/1.jpg", "x"), ("b/1.jpg", "y")]}
    )
    assert labels_of(tmp_path / "b", labels=str(tmp_path / "notes/t.csv")) == {"1.jpg": ("y",)}


def test_what_was_understood_is_shown(tmp_path, capsys):
    names = [f"train/c{n}/{copy}.jpg" for n in range(9) for copy in range(1 + n)] + ["val/c1/0.jpg"]
    write_files(tree(tmp_path / "d", *names), {f"train/lost/{n}.jp2": b"" for n in range(18)})
    train("mae", tmp_path / "d", tmp_path / "run", steps=1)
    said = capsys.readouterr().err
    assert "images by split: train 45, validation 1." in said and "18 like 'train/lost/0.jp2'" in said
    assert "9 classes, from folder names: c0, c1, c2, ..., c6, c7, c8. Smallest: c0 (1). Largest: c8 (9)." in said


def test_a_pattern_over_shards_keeps_their_splits(tmp_path):
    shards = maekit.shard(data=tree(tmp_path / "d", *classes("train/", "val/", "test/")), out=tmp_path / "s", workers=1)
    assert understood(shards / "*.tar") == dict.fromkeys(["train", "validation", "test"], EVEN)
    assert understood(shards / "test-*.tar") == {"train": EVEN}
    assert understood(shards, splits=False) == {"train": dict.fromkeys(NAMES, 6)}


def test_tars_in_split_folders_and_beside_images(tmp_path):
    maekit.shard(data=tree(tmp_path / "d", *classes("")), out=tmp_path / "both" / "train", workers=1)
    maekit.shard(data=tmp_path / "d", out=tmp_path / "both" / "val", workers=1)
    assert understood(tmp_path / "both") == {"train": EVEN, "validation": EVEN}
    assert understood(tree(tmp_path / "both", *classes("test/"))) == dict.fromkeys(
        ["train", "validation", "test"], EVEN
    )


def test_members_that_share_a_first_word_are_scanned_in_linear_work(tmp_path, monkeypatch):
    """Listing all the images of a key for each of them, as in a message, would be quadratic."""
    monkeypatch.setattr(tar_index, "abridged", lambda names: pytest.fail("the message was built"))
    assert len(labels_of(write_tar(tmp_path / "0.tar", {f"cat.{n}.jpg": b"x" for n in range(300)}))) == 300


@pytest.mark.parametrize(
    ("feature", "cells", "expected"),
    [
        (datasets.ClassLabel(names=["a", " ", "c"]), [0, 1, 2], {"a", "1", "c"}),
        (datasets.Value("int64"), [0, 1, -1], {"0", "1", None}),
        (datasets.List(datasets.Value("float32")), [[1, 0, 1], [0, 1, 0], [0, 0, 0]], {"0+2", "1", None}),
        (
            datasets.List(datasets.ClassLabel(names=["a", "b", "c"])),
            [[1, 0, 1], [0, 1, 0], [0, 0, 1]],
            {"a+c", "b", "c"},
        ),
        (datasets.List(datasets.ClassLabel(names=["a", "b", "c"])), [[0, 1], [1], [2]], {"a+b", "b", "c"}),
    ],
)
def test_label_columns_of_a_hub_data_set(feature, cells, expected, tmp_path):
    rows = {"image": [{"path": None, "bytes": jpeg(n)} for n in range(3)], "labels": cells}
    datasets.Dataset.from_dict(rows, datasets.Features({"image": datasets.Image(), "labels": feature})).to_parquet(
        tmp_path / "r.parquet"
    )
    assert understood(tmp_path)["train"].keys() == expected


def test_parquet_with_a_split_column_and_one_column_for_each_class(tmp_path):
    rows = {"image": [jpeg(n) for n in range(4)], "split": ["train", "train", "train", "test"], "age": [3, 4, 5, 6]}
    datasets.Dataset.from_dict(rows | {"cat": [1, 0, 1, 1], "dog": [0, 1, 1, 0]}).to_parquet(tmp_path / "r.parquet")
    assert understood(tmp_path) == {"train": {"cat": 1, "dog": 1, "cat+dog": 1}, "test": {"cat": 1}}


@pytest.mark.parametrize(
    ("folders", "name", "text"),
    [
        (["n01", "n02"], "words.txt", "n00\tentity\nn01\tgoldfish, small\nn02\tcat\n"),
        (["n01", "n02"], "mapping.txt", "n01 goldfish, small\r\nn02 cat\r\n"),
        (["7", "3"], "map.csv", 'id;name\n3;cat\n7;"goldfish, small"\n'),
        (["n01", "n02"], "index.json", '{"0": ["n01", "goldfish, small"], "1": ["n02", "cat"]}'),
        (["0", "1"], "names.txt", "Class Name\ngoldfish, small\ncat\n"),
    ],
)
def test_class_names_from_a_list_or_a_map(folders, name, text, tmp_path):
    write_files(tmp_path, {name: text.encode()})
    data = tree(tmp_path / "d", *(f"{folder}/1.jpg" for folder in folders))
    assert list(labels_of(data, class_names=str(tmp_path / name)).items()) == sorted(
        zip((f"{folder}/1.jpg" for folder in folders), [("goldfish, small",), ("cat",)], strict=True)
    )
