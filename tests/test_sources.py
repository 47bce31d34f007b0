import json

import datasets
import pytest
from samples import encoded, jpeg, labels_of, listing, noisy, read_csv, train, tree, write_files

import maekit
from maekit import MaekitError
from maekit.data.sources.sources import Sources


def test_awkward_names_stay_distinct_through_packing_training_and_prediction(tmp_path):
    names = ["cat/a.1.jpg", "cat/a.2.jpg", "v1.0/b c.jpg", "cat/1.jpg", "cat/1.png", "猫/é.JPEG", "x#1?/1.jpg"]
    images = tree(tmp_path / "x#1?", *names)
    shards = maekit.shard(data=images, out=tmp_path / "shards#?")
    assert labels_of(images) == labels_of(shards) == {name: (name.split("/")[0],) for name in names}
    run = train("classify", shards, tmp_path / "run", steps=2)
    for source in (images, shards):
        rows = read_csv(maekit.predict(model=run, data=source, out=tmp_path / "out.csv"))
        assert sorted(row["path"] for row in rows) == sorted(names)


@pytest.mark.parametrize(
    "expected",
    [
        {"1.jpg": (), "2.jpg": ()},
        {"cat/in/1.jpg": ("cat",), "cat/out/1.jpg": ("cat",), "dog/1.jpg": ("dog",)},
        {"images/cat/1.jpg": ("cat",), "images/dog/1.jpg": ("dog",)},
        {"test_tube/1.jpg": ("test_tube",), "train/1.jpg": ("train",), "car/1.jpg": ("car",)},
        {"loose.jpg": (), "cat/1.jpg": ("cat",)},
        {"images/1.jpg": (), "images/2.jpg": ()},
    ],
)
def test_folders_mean_what_a_person_would_take_them_to(tmp_path, expected):
    litter = [".DS_Store", "._1.jpg", "Thumbs.db", ".ipynb_checkpoints/1.jpg", "README.md", "__MACOSX/1.jpg", "old.tar"]
    shards = maekit.shard(data=tree(tmp_path / "images", *expected, *litter), out=tmp_path / "shards")
    assert labels_of(tmp_path / "images") == labels_of(shards) == expected


@pytest.mark.parametrize(
    ("folders", "splits"),
    [
        (("train", "val"), {"train", "validation"}),
        (("Training", "eval", "extra"), {"train", "validation", "extra"}),
        (("train", "test", "extra"), {"train", "test", "extra"}),
        (("seg_train", "seg_test"), {"train", "test"}),
    ],
)
@pytest.mark.parametrize("with_table", [False, True])
def test_split_folders_are_not_classes(tmp_path, folders, splits, with_table):
    names = [f"{folder}/{label}/1.jpg" for folder in folders for label in "ab"]
    write_files(tree(tmp_path, *names), {"annotations/notes.txt": b""})
    if with_table:
        (tmp_path / "labels.csv").write_text("file_name,label\n" + "".join(f"{name},{name[-7]}\n" for name in names))
    assert Sources().splits(str(tmp_path)).keys() == splits
    assert labels_of(tmp_path) == {name: (name[-7],) for name in names[:2]}


def test_a_split_column_keeps_test_images_out_of_training(tmp_path):
    table = b"file_name,label,split\na.jpg,x,train\nb.jpg,y,train\nc.jpg,x,val\nd.jpg,x,test\n"
    write_files(tree(tmp_path, "a.jpg", "b.jpg", "c.jpg", "d.jpg"), {"t.csv": table})
    assert [source.count for source in Sources().labelled(str(tmp_path / "t.csv"))] == [2, 1]
    assert list(labels_of(f"{tmp_path}/t.csv:test")) == ["d.jpg"]


def test_pretraining_takes_an_unlabeled_split_too(tmp_path, capsys):
    images = tree(tmp_path / "images", "train/a/1.jpg", "test/a/1.jpg", "unlabeled/1.jpg", "unlabeled/2.jpg")
    train("mae", images, tmp_path / "run", steps=1)
    assert "unlabeled and the train split, 3 images" in capsys.readouterr().err


def test_a_link_back_to_the_top_is_not_followed_for_ever(tmp_path):
    (tree(tmp_path, "a/1.jpg") / "a" / "top").symlink_to(tmp_path)
    assert labels_of(tmp_path) == {"a/1.jpg": ("a",)}


def test_class_ids_never_shift(tmp_path):
    images = tree(tmp_path / "train", *(f"{name}/{n}.jpg" for name in ("1", "2", "10") for n in range(2)))
    run = train("classify", images, tmp_path / "run", steps=2, val=tree(tmp_path / "lacking", "10/1.jpg"))
    assert json.loads((run.model / "config.json").read_text())["label_names"] == ["1", "2", "10"]
    counts = {row.name: row.count for row in maekit.evaluate(model=run, data=tmp_path / "lacking").per_class}
    assert counts == {"1": 0, "2": 0, "10": 1}
    with pytest.raises(MaekitError, match="does not know: '0'"):
        train("classify", images, tmp_path / "other", val=tree(tmp_path / "unknown", "0/1.jpg", "1/1.jpg"))


def test_the_held_out_part_is_stratified_and_apart(tmp_path):
    tree(tmp_path, *(f"{name}/{n}.jpg" for name, count in (("a", 40), ("b", 10), ("c", 2)) for n in range(count)))
    kept, held = Sources().labelled(str(tmp_path))
    assert (kept.label_counts.classes, held.label_counts.classes) == (
        {"a": 36, "b": 9, "c": 2},
        {"a": 4, "b": 1, "c": 0},
    )
    assert not set(kept.shards[0].open().paths) & set(held.shards[0].open().paths)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "file_name,label\nd/a.jpg,cat\nb.jpg,dog\nc.jpg,\n"),
        ("t.csv", "\ufeffFile_Name;LABEL\r\nd\\a.jpg;cat\r\n\r\nb.jpg;dog\r\n;\r\nc.jpg\r\n"),
        ("t.csv", 'My labels\n\n file name , label ,\n ./d/a.jpg , "cat",\nb.jpg,dog ,\nc.jpg,,'),
        ("t.tsv", "id\tpath\tclass\n1\tb.jpg\tdog\n2\td/a.jpg\tcat\n3\tc.jpg\t\n"),
        (
            "t.jsonl",
            '{"file_name":"d/a.jpg","label":"cat"}\n\n{"file_name":"b.jpg","label":["dog"]}\n{"file_name":"c.jpg"}',
        ),
        ("t.csv", 'file_name,caption,label\nd/a.jpg,"two\nlines",cat\nb.jpg,,dog\nc.jpg,,'),
        ("metadata.csv", "file_name,label\nd/a.jpg,cat\nb.jpg,dog\n"),
    ],
)
def test_tables_as_people_save_them(tmp_path, name, text):
    write_files(tree(tmp_path, "d/a.jpg", "b.jpg", "c.jpg"), {name: text.encode()})
    source = tmp_path if name == "metadata.csv" else tmp_path / name
    assert labels_of(source) == {"d/a.jpg": ("cat",), "b.jpg": ("dog",), "c.jpg": ()}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"file_name,label\na.jpg,cat\na.jpg,dog\n", "line 3.*listed again"),
        (b"file_name,label\na.jpg,cat,dog\n", "line 2: more cells"),
        (b'file_name,label\na.jpg,"cat\nb.jpg,dog\n', "never closed"),
        (b'file_name,label,note\na.jpg,cat,"x\n' + b"b.jpg,dog,y\n" * 3, "never closed"),
        pytest.param(b'file_name,label,note\na.jpg,cat,"x\n' + b"b.jpg,dog,y\n" * 20_000, "never closed", id="long"),
        (b"file_name,label\nelsewhere.jpg,cat\n", "None of the files"),
        ("file_name,label\na.jpg,é\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_ambiguous_tables_name_the_cause(tmp_path, data, message):
    with pytest.raises(MaekitError, match=message):
        listing(write_files(tree(tmp_path, "a.jpg"), {"t.csv": data}) / "t.csv")


def test_several_labels_in_a_cell_or_over_rows(tmp_path):
    write_files(tree(tmp_path, "a.jpg", "b.jpg"), {"t.csv": b"file_name,tags\na.jpg,x|y\nb.jpg,x\nb.jpg,z\n"})
    assert labels_of(tmp_path / "t.csv", label_separator="|") == {"a.jpg": ("x", "y"), "b.jpg": ("x", "z")}


IMAGES = {"a.jpg": jpeg(1), "b.png": encoded(noisy((9, 9, 9), 0), "PNG"), "c.jpg": jpeg(2)}
EXPECTED = {path: (labels, IMAGES[path]) for path, labels in zip(IMAGES, [("ant",), ("zebra",), ()], strict=True)}


@pytest.fixture
def dataset():
    features = datasets.Features({"photo": datasets.Image(), "kind": datasets.ClassLabel(names=["zebra", "ant"])})
    rows = {"photo": [{"path": path, "bytes": data} for path, data in IMAGES.items()], "kind": [1, 0, -1]}
    return datasets.Dataset.from_dict(rows, features)


def test_parquet_and_saved_data_sets_keep_names_and_bytes(dataset, tmp_path):
    dataset.to_parquet(tmp_path / "parquet" / "data" / "train-0.parquet")
    dataset.to_parquet(tmp_path / "parquet" / "data" / "my_test_data.parquet")
    datasets.DatasetDict(train=dataset, test=dataset.select([0])).save_to_disk(tmp_path / "saved")
    shards = maekit.shard(data=tmp_path / "saved", out=tmp_path / "shards")
    for source in (tmp_path / "parquet", tmp_path / "parquet" / "data" / "train-0.parquet", tmp_path / "saved", shards):
        assert listing(source) == EXPECTED
        assert list(Sources().open(str(source)).label_counts.classes) == ["zebra", "ant"]
    assert list(listing(f"{tmp_path}/saved:test")) == ["a.jpg"]
    assert train("classify", tmp_path / "saved", tmp_path / "run", steps=2, workers=1).report.exists()
    with pytest.raises(MaekitError, match="no column 'nope'"):
        listing(tmp_path / "saved", label_field="nope")


def test_a_hub_data_set_by_id_and_split(dataset, hub, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)  # which would ask another host
    dataset.to_parquet(tmp_path / "rows.parquet")
    files = dict.fromkeys(["train.parquet", "test.parquet"], (tmp_path / "rows.parquet").read_bytes())
    hub.repositories["me/animals"] = {"private": False, "files": files}
    assert listing("me/animals:test") == EXPECTED
    with pytest.raises(MaekitError, match="neither a path that exists nor a Hub data set"):
        listing("me/nothing")
