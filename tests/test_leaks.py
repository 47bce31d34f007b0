"""Splits stay apart, changed data is seen as changed, and outputs neither replace nor become data."""

import io
import json
import os
import shutil
import signal
from contextlib import redirect_stderr

import datasets
import pytest
from accelerate import PartialState
from processes import on_ranks
from samples import (
    colour_folders,
    encoded,
    jpeg,
    noisy,
    train,
    tree,
    understood,
    write_files,
    write_tar,
)
from test_faults import fill_disk, terminate, train_with_fault

import maekit
from maekit import MaekitError
from maekit.common.errors import Stopped
from maekit.data.shards.packer import Packer
from maekit.data.sources.files import Files
from maekit.data.sources.options import SourceOptions
from maekit.data.sources.sources import Sources
from maekit.pretrain.masked import MaskedPretraining
from maekit.report.page import Report


def sides(data, val=None, share=0.25, **options):
    """The paths that are trained on, and those that are validated on."""
    found = Sources(SourceOptions(**options)).labelled(str(data), val and str(val), share)
    return [{path for shard in source.shards for path in shard.open().paths} for source in found]


def test_copies_stay_on_one_side(tmp_path):
    images = colour_folders(tmp_path)
    for file in list(images.glob("*/*")):
        shutil.copy(file, file.with_name(f"copy of {file.name}"))
    kept, held = ({path.replace("copy of ", "") for path in side} for side in sides(images))
    assert (len(kept), len(held)) == (36, 12) and not kept & held


def test_a_folder_its_tar_and_its_shards_hold_out_the_same_images(colours, tmp_path):
    tar = write_tar(
        tmp_path / "all.tar", {str(file.relative_to(colours)): file.read_bytes() for file in colours.glob("*/*")}
    )
    shards = [
        maekit.shard(data=colours, out=tmp_path / str(side), max_side=side, shard_size=7, workers=1)
        for side in (None, 12)
    ]
    shutil.copytree(shards[1], tmp_path / "bare", ignore=shutil.ignore_patterns("index", "_info.json"))
    assert all(sides(source) == sides(colours) for source in (tar, *shards, tmp_path / "bare"))


def test_a_group_stays_on_one_side_in_tables_tars_and_shards(tmp_path):
    rows = {f"{n}.jpg": {"label": "ab"[n % 2], "patient": n // 6} for n in range(48)}
    lines = "".join(json.dumps({"file_name": path, **row}) + "\n" for path, row in rows.items())
    folder = write_files(tree(tmp_path / "d", *rows), {"metadata.jsonl": lines.encode()})
    members = {path: (folder / path).read_bytes() for path in rows}
    tar = write_tar(
        tmp_path / "t.tar", members | {path[:-3] + "json": json.dumps(row).encode() for path, row in rows.items()}
    )
    shards = maekit.shard(data=folder, out=tmp_path / "s", source={"group_field": "patient"})
    kept, held = ({rows[path]["patient"] for path in side} for side in sides(folder, group_field="patient"))
    assert (len(kept), len(held)) == (6, 2)
    assert sides(folder, group_field="patient") == sides(tar, group_field="patient") == sides(shards)
    with pytest.raises(MaekitError, match="has no 'patient'"):
        sides(maekit.shard(data=folder, out=tmp_path / "plain"), group_field="patient")


def test_an_overlap_is_named_and_taken_out_where_it_can_be(colours, tmp_path, capsys):
    few = colour_folders(tmp_path / "few", 4)
    assert [len(side) for side in sides(colours, few)] == [36, 12]
    assert (
        f"12 images of {colours}, or their groups, are also in {few}. They are left out of training"
        in capsys.readouterr().err
    )
    assert [len(side) for side in sides(few, colours)] == [12, 36]
    assert [len(side) for side in sides(few, few)] == [12, 12]
    assert "Scores on those say nothing about new images" in capsys.readouterr().err
    for split, each in (("train", 12), ("test", 4)):
        colour_folders(tmp_path / "splits" / split, each)
    assert len(set.union(*sides(tmp_path / "splits"))) == 24


def test_a_tar_relabelled_at_the_same_size_is_other_data(tmp_path):
    def write(shift):
        members = {f"{n}.jpg": jpeg(n) for n in range(8)} | {f"{n}.cls": b"%d" % ((n + shift) % 2) for n in range(8)}
        return write_tar(tmp_path / "0.tar", members)

    train("classify", write(0), tmp_path / "run", steps=1)
    with pytest.raises(MaekitError, match="holds a different run: the data"):
        train("classify", write(1), tmp_path / "run", steps=1)


@pytest.mark.parametrize("stage", ["mae", "classify", "shard"])
def test_a_file_replaced_at_the_same_size_and_time_is_seen_without_reading_all_at_each_start(
    stage, tmp_path, monkeypatch
):
    images = write_files(
        tmp_path / "d", {f"{n % 2}/{n:02}.bmp": encoded(noisy((99, 99, 99), n), "BMP") for n in range(300)}
    )

    def run():
        return (
            maekit.shard(data=images, out=tmp_path / "out")
            if stage == "shard"
            else train(stage, images, tmp_path / "out", steps=1)
        )

    run()
    reads, read = [], Files._read
    monkeypatch.setattr(Files, "_read", lambda self, index: reads.append(index) or read(self, index))
    run()
    assert len(reads) <= 40  # a fixed sample, for their sizes and bands
    before = (file := images / "0/02.bmp").stat()
    file.write_bytes(encoded(noisy((9, 9, 9), 0), "BMP"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(MaekitError, match="the data|other images"):
        run()


def test_no_output_replaces_an_input_or_another_tools_file(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(colour_folders(tmp_path, 2))
    datasets.Dataset.from_dict({"image": [jpeg()]}).to_parquet("set/train.parquet")
    write_files(tmp_path, {"red/photo.png": encoded(noisy((9, 9, 9), 0), "PNG"), "theirs.onnx": b"theirs"})
    maekit.predict(model=trained("vit"), data=".", out="p.csv")
    os.symlink("set", "link")
    os.link("p.csv", "same.csv")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    for command, data, out in [
        (maekit.embed, "set", "link/../set/train.parquet"),
        (maekit.embed, "set/train.parquet:train", "link/train.parquet"),
        (maekit.embed, "red", "set/train.parquet"),
        (maekit.reconstruct, ".", "red/photo.png"),
        (maekit.predict, "p.csv:train", "same.csv"),
    ]:
        with pytest.raises(MaekitError, match="one of the inputs|holds something other"):
            command(model=trained("vit" if command is maekit.predict else "mae"), data=data, out=out)
    with pytest.raises(MaekitError, match="holds something other"):
        maekit.export(model=trained("vit"), format="onnx", out="theirs.onnx")
    assert before == {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}


def test_our_own_outputs_are_replaced_but_are_never_data(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(colour_folders(tmp_path))
    expected = understood(".")
    for _ in range(2):
        encoder = train("mae", ".", "runs/mae")
        run = train("classify", ".", "red", steps=1)
        maekit.reconstruct(model=encoder, data=".", out="blue/rebuilt.png")
        maekit.predict(model=run, data=".", out="labels.csv")
        maekit.embed(model=run, data=".", out="features.parquet")
        maekit.shard(data=".", out="shards")
    maekit.publish(model=run, repo="me/x", dry_run=True, out="preview")
    assert capsys.readouterr().err.count("already") == 3
    assert understood(".") == expected
    assert sum(understood("labels.csv")["train"].values()) == 48  # when asked for


def test_embeddings_in_a_parquet_folder_are_not_data(trained, tmp_path):
    datasets.Dataset.from_dict({"image": [jpeg()], "label": ["a"]}).to_parquet(tmp_path / "train.parquet")
    maekit.embed(model=trained("vit"), data=tmp_path, out=tmp_path / "features.parquet")
    assert understood(tmp_path) == {"train": {"a": 1}}


@pytest.mark.parametrize("record", [b'{"experiment": 3}', b'{"stage": "ma', b"[]", b"\xff"])
def test_another_tools_or_a_damaged_run_record_is_refused(record, colours, tmp_path):
    files = {"run.json": record, "config.yaml": b"theirs"}
    with pytest.raises(
        MaekitError, match="already holds run.json, config.yaml from elsewhere, or its run.json is damaged"
    ):
        train("mae", colours, write_files(tmp_path, files))
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == files


def test_a_finished_model_is_left_alone(trained, colours, tmp_path, capsys):
    run = shutil.copytree(trained("mae").path, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints", "*.html"))
    before = (run / "model/model.safetensors").stat().st_ino
    train("mae", colours, run)
    assert "already finished" in capsys.readouterr().err and (run / "model/model.safetensors").stat().st_ino == before
    for out in (run / "model", run / "model/inner", shutil.copytree(run / "model", tmp_path / "bare")):
        with pytest.raises(MaekitError, match="lies in a model"):
            train("mae", colours, out, init=run / "model")


def test_a_moved_run_with_damaged_metrics_resumes_where_it_is(colours, tmp_path, capsys):
    with pytest.raises(Stopped):
        train_with_fault(2, terminate, "mae", colours, tmp_path / "old")
    moved = (tmp_path / "old").rename(tmp_path / "new")
    (moved / "metrics.jsonl").write_bytes(b'\xff\x00\n3\n{"loss": 1}\n{"step": "x"}\n')
    run = maekit.mae(config=moved / "config.yaml")
    assert run.path == moved and [record["step"] for record in run.metrics()] == [4, 5, 6]
    assert not (tmp_path / "old").exists()
    shutil.rmtree(run.model)
    (moved / "metrics.jsonl").unlink()
    assert maekit.mae(config=moved / "config.yaml").model.exists()


def as_command(name, *flags, full_disk=False):
    """The lines that it prints as it fails."""
    if full_disk:
        fill_disk(0, None)
    with redirect_stderr(io.StringIO()) as said, pytest.raises(SystemExit):
        getattr(maekit, name).main(list(map(str, flags)))
    PartialState(cpu=True)
    return said.getvalue().splitlines()[-1]


@pytest.mark.parametrize(("kind", "out"), [("transformers", "out"), ("onnx", "m.onnx")])
def test_a_full_disk_in_an_export_is_one_line(kind, out, trained, tmp_path):
    flags = "--model", trained("vit").path, "--format", kind, "--out", tmp_path / out
    (said,) = on_ranks(1, as_command, "export", *flags, full_disk=True)
    assert said.startswith("maekit export: ") and "too large" in said and not any(tmp_path.iterdir())


def test_a_full_disk_at_the_model_is_one_line(trained, tmp_path):
    run = shutil.copytree(trained("mae").path, tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    (said,) = on_ranks(1, without_pictures, "mae", "--config", run / "config.yaml", full_disk=True)
    assert "Could not write model.safetensors" in said and not (run / "model").exists()


def without_pictures(*args, **kwargs):
    MaskedPretraining.report = lambda *_: Report()
    maekit.training.run.render = lambda *_: ""
    return as_command(*args, **kwargs)


def test_a_killed_packing_worker_is_one_line(colours, tmp_path, monkeypatch):
    monkeypatch.setattr(Packer, "__call__", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(MaekitError, match="A worker process died"):
        maekit.shard(data=colours, out=tmp_path, shard_size=9, workers=2)


def test_a_signal_that_also_ends_the_compiler_is_one_line(colours, tmp_path):
    def compiler_is_terminated(since, patch):
        terminate(since, patch)
        raise RuntimeError("C++ compile error")

    with pytest.raises(Stopped, match="Stopped by SIGTERM inside a step"):
        train_with_fault(0, compiler_is_terminated, "mae", colours, tmp_path)
