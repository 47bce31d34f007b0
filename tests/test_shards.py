import io
import json
import os
import pickle
import tarfile

import pytest
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from samples import encoded, jpeg, labels_of, listing, noisy, write_files, write_tar

import maekit
from maekit import MaekitError
from maekit.data.shards.packer import Packer
from maekit.data.shards.tar_index import scan_tar
from maekit.data.sources.discover import discover
from maekit.data.sources.options import SourceOptions
from maekit.data.sources.sources import Sources

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)
PNG = encoded(noisy((9, 9, 9), 0), "PNG")


def pack(data, out, **flags):
    return maekit.shard(data=data, out=out, **{"shard_size": 10, "workers": 1} | flags)


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_stock_webdataset_reads_our_shards_whole(colours, tmp_path):
    shards = pack(colours, tmp_path / "shards")
    manifest = json.loads((shards / "_info.json").read_text())["splits"]["train"]
    samples = list(webdataset.WebDataset([str(shards / name) for name in manifest["filenames"]], shardshuffle=False))
    classes = list(manifest["maekit"]["classes"])
    found = {json.loads(s["json"])["original_path"]: (classes[int(s["cls"])], s["jpg"]) for s in samples}
    assert len(samples) == manifest["num_samples"] == 48
    assert found == {path: (path.split("/")[0], data) for path, data in contents(colours).items()}


def test_packing_is_reproducible_on_any_number_of_workers(colours, tmp_path):
    one, two = pack(colours, tmp_path / "one"), pack(colours, tmp_path / "two", workers=2)
    assert contents(one) == contents(two) != contents(pack(colours, tmp_path / "other", seed=1))


def test_tars_without_their_manifest_keep_paths_and_class_names(colours, tmp_path):
    shards = pack(colours, tmp_path / "shards")
    (shards / "_info.json").unlink()
    assert (
        listing(shards)
        == listing(shards / "train-{000000..000004}.tar")
        == listing(shards / "*.tar")
        == listing(colours)
    )


def test_splits_share_one_class_list(tmp_path):
    files = {"train/a/1.jpg": jpeg(), "train/b/1.jpg": jpeg(), "val/b/2.jpg": jpeg()}
    shards = pack(write_files(tmp_path / "images", files), tmp_path / "shards")
    assert list(Sources().splits(str(shards))) == ["train", "validation"]
    assert labels_of(f"{shards}:val") == {"val/b/2.jpg": ("b",)}
    assert next(iter(webdataset.WebDataset(str(shards / "validation-000000.tar"), shardshuffle=False)))["cls"] == b"1"


def test_max_side_shrinks_only_larger_images(tmp_path):
    images = write_files(
        tmp_path / "images", {"big.png": encoded(noisy((9, 9, 9), 0, (300, 150)), "PNG"), "small.png": PNG}
    )
    packed = listing(pack(images, tmp_path / "shards", max_side=100))
    assert Image.open(io.BytesIO(packed["big.png"][1])).size == (100, 50)
    assert packed["small.png"][1] == PNG


def test_quality_saves_images_again_only_where_that_makes_them_smaller(tmp_path):
    image = noisy((90, 120, 150), 0, (120, 80))
    files = {"fine.jpg": encoded(image, quality=100), "coarse.jpg": encoded(image, quality=30)}
    images = write_files(tmp_path / "images", files)
    packed = listing(pack(images, tmp_path / "shards", quality=80))
    expected = encoded(Image.open(images / "fine.jpg").convert("RGB"), quality=80, restart_marker_blocks=2)
    assert packed["fine.jpg"][1] == expected
    assert packed["coarse.jpg"][1] == files["coarse.jpg"]
    with pytest.raises(MaekitError, match="--quality"):
        pack(images, tmp_path / "shards")


def test_an_interrupted_pack_is_refused_and_can_be_finished(colours, tmp_path, monkeypatch):
    write = Packer.__call__
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Packer, "__call__", lambda self, number: write(self, number) if number < 2 else 1 / 0)
        pack(colours, tmp_path / "shards")
    for source in (tmp_path / "shards", tmp_path / "shards" / "*.tar"):
        with pytest.raises(MaekitError, match="did not finish"):
            listing(source)
    assert contents(pack(colours, tmp_path / "shards")) == contents(pack(colours, tmp_path / "unbroken"))


def test_packing_never_overwrites_other_files(colours, tmp_path):
    before = contents(pack(colours, tmp_path))
    assert contents(pack(colours, tmp_path)) == before
    with pytest.raises(MaekitError, match="holds shards of other images"):
        pack(colours, tmp_path, seed=1)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("fault", "message"), [("missing", "is missing"), ("cut", "cut short"), ("changed", "has changed")]
)
def test_a_faulty_shard_is_named_on_opening(colours, tmp_path, fault, message):
    shard = pack(colours, tmp_path) / "train-000002.tar"
    data = shard.read_bytes()
    shard.unlink()
    if fault != "missing":
        shard.write_bytes(data[:2048] if fault == "cut" else data[:700] + b"!" + data[701:])
        os.utime(shard, (2**32, 2**32))
    with pytest.raises(MaekitError, match=f"train-000002.tar.*{message}"):
        Sources().open(str(tmp_path))


def test_a_foreign_tar_is_indexed_outside_its_folder_and_again_when_it_changes(tmp_path):
    tar = write_tar(tmp_path / "0.tar", {"a.jpg": jpeg(), "a.cls": b"1"})
    assert labels_of(tmp_path) == {"a.jpg": ("1",)}
    write_tar(tar, {"b.jpg": jpeg(), "b.cls": b"2"})
    os.utime(tar, (1, 1))
    assert labels_of(tmp_path) == {"b.jpg": ("2",)}
    assert list(tmp_path.iterdir()) == [tar]


class Explosive:
    def __reduce__(self):
        return pytest.fail, ("a member was unpickled",)


@pytest.mark.parametrize(("name", "mode"), [("0.tar", "w"), ("x#1?/0.tar.gz", "w:gz")])
def test_other_tools_members_are_read_in_full(tmp_path, name, mode):
    members = {
        "a.jpg": jpeg(1),
        "b.PNG": PNG,
        "d/._c.jpg": b"litter",
        "d/c.jpeg": jpeg(2),
        "e.1.jpg": jpeg(3),
        "e.2.jpg": jpeg(4),
        "a.pkl": pickle.dumps(Explosive()),
        "a.cls": b"3\n",
        "b.txt": b"cat",
        "d/c.json": b'{"label": "dog"}',
        "e.2.cls": b"7",
    }
    expected = {"a.jpg": ("3",), "b.PNG": ("cat",), "d/c.jpeg": ("dog",), "e.1.jpg": (), "e.2.jpg": ("7",)}
    assert listing(write_tar(tmp_path / name, members, mode)) == {k: (v, members[k]) for k, v in expected.items()}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"a.pkl": pickle.dumps(Explosive()), "b.jpg": PNG}, "'a.pkl' has no image"),
        ({"a.jpg": PNG, "a.mask.png": PNG}, "several images"),
        ({"a.jpg": PNG, "a.json": b"{"}, "not valid"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, members, message):
    with pytest.raises(MaekitError, match=f"0.tar.*{message}"):
        listing(write_tar(tmp_path / "0.tar", members))


def test_a_cut_compressed_tar_is_refused(tmp_path):
    tar = write_tar(tmp_path / "0.tar.gz", {f"{n}.jpg": jpeg(n) for n in range(9)}, "w:gz")
    tar.write_bytes(tar.read_bytes()[:-9])
    with pytest.raises(MaekitError, match="cut short"):
        listing(tar)


def test_timm_shards_with_class_names(tmp_path):
    write_tar(tmp_path / "x-train-0.tar", {"a.jpg": PNG, "a.cls": b"1", "b.jpg": PNG, "b.cls": b"0"})
    split = {"name": "train", "num_samples": 2, "filenames": ["x-train-0.tar"], "shard_lengths": [2]}
    write_files(
        tmp_path, {"_info.json": json.dumps({"splits": {"train": split}}).encode(), "names.txt": b"dog\r\ncat\r\n"}
    )
    assert labels_of(tmp_path, class_names=str(tmp_path / "names.txt")) == {"a.jpg": ("cat",), "b.jpg": ("dog",)}


def test_img2dataset_shards_are_counted_from_their_statistics_and_captions_are_not_classes(tmp_path):
    write_tar(
        tmp_path / "00000.tar", {"0.jpg": PNG, "0.txt": b"a cat", "0.json": b'{"caption": "a cat", "kind": "cat"}'}
    )
    write_files(tmp_path, {"00000_stats.json": b'{"count": 5, "successes": 1}', "00000.parquet": b""})
    assert labels_of(tmp_path) == {"0.jpg": ()}
    assert labels_of(tmp_path, label_field="kind") == {"0.jpg": ("cat",)}
    write_files(tmp_path, {"00000_stats.json": b'{"successes": 4}'})
    assert discover(str(tmp_path), SourceOptions()).counts == {"train": 4}
    with pytest.raises(MaekitError, match="counts beside it say 4"):
        listing(tmp_path)


random_samples = st.dictionaries(
    st.text("abé/_ ", min_size=1, max_size=130).map(lambda text: "k" + text.replace("/", "x/x")),
    st.tuples(st.sampled_from(["jpg", "png", "webp"]), st.binary(min_size=1, max_size=1500), st.integers(0, 999)),
    min_size=1,
    max_size=8,
)


def write_random_tar(path, samples, tar_format):
    members = {}
    for key, (ending, data, label) in samples.items():
        members |= {f"{key}.{ending}": data, f"{key}.cls": b"%d" % label}
    return write_tar(path, members, format=tar_format)


@seeded
@given(random_samples, st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]))
def test_the_reader_agrees_with_webdataset(tmp_path_factory, samples, tar_format):
    tar = write_random_tar(tmp_path_factory.mktemp("random") / "0.tar", samples, tar_format)
    expected = {
        f"{sample['__key__']}.{ending}": ((sample["cls"].decode(),), sample[ending])
        for sample in webdataset.WebDataset(str(tar), shardshuffle=False)
        for ending in sample.keys() & {"jpg", "png", "webp"}
    }
    assert listing(tar) == expected


@seeded
@given(random_samples, st.data())
def test_a_cut_or_damaged_tar_never_passes_as_whole(tmp_path_factory, samples, data):
    path = write_random_tar(tmp_path_factory.mktemp("random") / "0.tar", samples, tarfile.PAX_FORMAT)
    whole = path.read_bytes()
    with tarfile.open(path) as tar:
        headers, end = [member.offset_data - 512 for member in tar], tar.offset
    header = data.draw(st.sampled_from(headers))
    place = header + data.draw(st.integers(0, 147))
    faulty = [
        whole[:header],
        whole[: data.draw(st.integers(0, end + 1023))],
        whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :],
        whole[:header] + bytes(512) + whole[header + 512 :],
    ]
    for stored in faulty:
        with pytest.raises(MaekitError):
            scan_tar(io.BytesIO(stored), "0.tar", SourceOptions())
