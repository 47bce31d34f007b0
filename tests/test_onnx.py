"""ONNX files with preprocessing and in int8, and using them as models."""

import re
import shutil
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import tifffile
import torch
from PIL import Image
from processes import ROOT, command, succeed
from samples import new_model, read_csv, timm_outputs, train, write_files

import maekit
from maekit import MaekitError
from maekit.commands import export
from maekit.models.convert import onnx_int8
from maekit.models.folder import save_model
from maekit.models.spec import Model, build


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    return {
        on: maekit.export(model=trained("vit"), format="onnx", preprocess=on, out=folder / f"{on}.onnx")
        for on in (False, True)
    }


def smooth(size, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(4, 5, 3), dtype=np.uint8)).resize(size)


@pytest.mark.parametrize(
    ("size", "changes"),
    [
        ((32, 32), {}),
        ((24, 40), {"interpolation": "bilinear"}),
        ((32, 32), {"squash": True, "mean": (0.4,), "std": (0.2,)}),
    ],
)
def test_pixels_of_any_size_give_the_models_own_outputs(size, changes, tmp_path):
    spec = new_model("test_resnet", size).spec
    spec = replace(spec, preprocessing=replace(spec.preprocessing, **changes))
    save_model(Model(spec, build(spec)), tmp_path / "model")
    file = maekit.export(model=tmp_path / "model", format="onnx", preprocess=True, out=tmp_path / "m.onnx")
    session, model = onnxruntime.InferenceSession(file), maekit.load(tmp_path / "model")
    for shape in ((333, 210), (57, 101), (20, 20)):
        images = np.array([smooth(shape, seed) for seed in range(2)])
        expected = model.embed(images)
        assert np.abs(session.run(None, {"image": images})[0] - expected).max() < 0.01 * np.abs(expected).max()


def test_the_snippets_of_the_docs_and_the_card_run(trained, exported, tmp_path, monkeypatch, capsys):
    maekit.publish(model=trained("vit"), repo="me/x", onnx=exported[True], dry_run=True, out=tmp_path / "upload")
    monkeypatch.chdir(tmp_path / "upload")
    smooth((90, 60)).save("photo.jpg")
    expected = maekit.load(trained("vit")).predict("photo.jpg")
    for page in (tmp_path / "upload/README.md", ROOT / "docs/deploy.md"):
        capsys.readouterr()
        exec(re.search(r"```python\n(import json, numpy.*?)```", page.read_text(), re.DOTALL)[1], {})
        label, score = capsys.readouterr().out.split()
        assert (label, float(score)) == (expected.label, pytest.approx(expected.score, abs=0.01))
    with pytest.raises(MaekitError, match="not this model's export"):
        maekit.publish(model=trained("swin"), repo="me/x", onnx=exported[True], dry_run=True)


@pytest.mark.parametrize("preprocess", [False, True])
def test_predict_evaluate_and_load_take_the_file(trained, exported, colours, tmp_path, preprocess):
    data = shutil.copytree(colours, tmp_path / "data")
    write_files(data, {"red/cut.jpg": b"\xff\xd8\xff"})
    (data / "red/00.jpg").rename(data / "blue/wrong.jpg")
    rows = read_csv(maekit.predict(model=exported[preprocess], data=data, out=tmp_path / "p.csv"))
    expected = timm_outputs(trained("vit"), [data / row["path"] for row in rows]).softmax(dim=1).amax(dim=1)
    assert [float(row["score"]) for row in rows] == pytest.approx(expected.tolist(), abs=0.01)
    ours, theirs = (maekit.evaluate(model=model, data=data) for model in (exported[preprocess], trained("vit")))
    assert (ours.confusion, list(ours.unreadable)) == (theirs.confusion, ["red/cut.jpg"]) and ours.top1 < 100
    assert [each.label for each in maekit.load(exported[preprocess]).predict(sorted(data.glob("blue/*"))[-2:])] == [
        "blue",
        "red",
    ]


def test_predicting_with_a_file_imports_no_torch(exported, colours):
    script = f"""
import sys, maekit
maekit.predict.main(["--model", {str(exported[True])!r}, "--data", {str(colours / "red/00.jpg")!r}])
assert "torch" not in sys.modules
"""
    assert "00.jpg,red," in succeed(command("python", "-c", script))


def test_a_file_with_a_value_range_takes_the_stored_values(tmp_path):
    for n in range(8):
        (tmp_path / f"data/{n % 2}").mkdir(parents=True, exist_ok=True)
        values = np.random.default_rng(n).uniform(1000, 2000, (20, 28, 4)).astype("float32") + 500 * (n % 2)
        values[0, 0] = np.nan
        tifffile.imwrite(tmp_path / f"data/{n % 2}/{n}.tif", values, photometric="minisblack", planarconfig="contig")
    run = train("classify", tmp_path / "data", tmp_path / "run", steps=10)
    file = maekit.export(model=run, format="onnx", preprocess=True, out=tmp_path / "m.onnx")
    ours, theirs = ([each.score for each in maekit.predict(model=m, data=tmp_path / "data")] for m in (file, run))
    assert ours == pytest.approx(theirs, abs=0.005)


@pytest.mark.parametrize(
    ("name", "operator"), [("vit", "MatMulInteger"), ("swin", "MatMulInteger"), ("cnn", "QuantizeLinear")]
)
def test_int8_suits_the_backbone_and_is_measured(trained, colours, tmp_path, name, operator, capsys):
    file = maekit.export(
        model=trained(name), format="onnx", int8=True, preprocess=True, data=colours, out=tmp_path / "m.onnx"
    )
    assert re.search(r"int8 +100.0 \(92.6 to 100.0\) +100.0", capsys.readouterr().out)
    assert operator in {node.op_type for node in onnx.load(file).graph.node}
    assert maekit.evaluate(model=file, data=colours).top1 == 100


@pytest.mark.parametrize("labelled", [True, False])
def test_a_file_that_loses_accuracy_is_refused_unless_allowed(
    trained, exported, colours, tmp_path, monkeypatch, labelled
):
    def ruin(source, target, *_):
        proto = onnx.load(source)
        head = next(tensor for tensor in proto.graph.initializer if tensor.name.endswith("head.bias"))
        head.CopyFrom(onnx.numpy_helper.from_array(np.float32([99, 0, 0]), head.name))
        onnx.save(proto, target)

    monkeypatch.setattr(export, "quantise", ruin)
    monkeypatch.setattr(export, "write_onnx", lambda _, file: shutil.copy(exported[False], file))
    data = colours if labelled else sorted(colours.glob("*/*"))
    flags = {"model": trained("vit"), "format": "onnx", "int8": True, "data": data, "out": tmp_path / "m.onnx"}
    with pytest.raises(MaekitError, match=r"loses [3-6]\d\.\d points"):
        maekit.export(**flags)
    assert not list(tmp_path.iterdir()) and maekit.export(**flags, max_loss=70).exists()


def test_what_a_file_cannot_do_is_refused(exported, colours, tmp_path):
    with pytest.raises(MaekitError, match="built in"):
        maekit.predict(model=exported[False], data=colours, image_size=32)
    with pytest.raises(MaekitError, match="only `predict` and `evaluate`"):
        maekit.embed(model=exported[False], data=colours)
    with pytest.raises(MaekitError, match="is damaged"):
        maekit.load(write_files(tmp_path, {"cut.onnx": exported[False].read_bytes()[:999]}) / "cut.onnx")


def test_int8_survives_a_channel_that_dwarfs_the_rest(colours, tmp_path, monkeypatch):
    torch.manual_seed(0)
    model = new_model("vit_tiny_patch16_224", (32, 32), {"embed_dim": 32, "depth": 1, "num_heads": 1})
    mlp = model.network.blocks[0].mlp
    mlp.fc1.bias.data[0], mlp.fc2.weight.data[:, 0] = 300, 0
    save_model(model, tmp_path / "model")
    files = sorted(colours.glob("*/*"))
    expected = maekit.load(tmp_path / "model").embed(files)

    def error(name):
        file = maekit.export(
            model=tmp_path / "model", format="onnx", int8=True, data=files, max_loss=99, out=tmp_path / name
        )
        return np.abs(maekit.load(file).embed(files) - expected).mean()

    tamed = error("tamed.onnx")
    monkeypatch.setattr(onnx_int8, "_OUTLIER", np.inf)
    assert tamed < error("plain.onnx") / 2
