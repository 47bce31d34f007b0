"""`maekit.load`, and the functions' data in memory."""

import io
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import datasets
import nbclient
import nbformat
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import webdataset
from PIL import Image
from processes import ROOT, command, succeed
from samples import COLOURS, encoded, noisy, timm_outputs, train
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import pil_to_tensor, to_tensor

import maekit
from maekit import MaekitError


@pytest.fixture(scope="module")
def files(colours):
    return sorted(colours.glob("*/*"))


@pytest.fixture(scope="module")
def model(trained):
    return maekit.load(trained("vit"), precision="fp32", batch_size=4)


def test_every_form_of_an_image_gets_timms_scores(trained, model, tmp_path):
    image = noisy((150, 120, 90), 0, (70, 45))
    image.save(file := tmp_path / "photo.png")
    expected = dict(zip(COLOURS, timm_outputs(trained("vit"), [file])[0].softmax(dim=0).tolist(), strict=True))
    forms = [file, str(file), file.read_bytes(), image, Image.open(file), image.convert("RGBA"), np.array(image)]
    forms += [np.array(image, int), np.array(image) / 255, pil_to_tensor(image), to_tensor(image)]
    for result in [*map(model.predict, forms), *model.predict(forms), *model.predict(np.array([image] * 2))]:
        assert result.scores == pytest.approx(expected, abs=0.005)
        assert (result.label, result.score) == next(iter(result.scores.items()))
    assert model.predict(file).path == str(file)
    assert model.network(model.transform(image)[None]).softmax(1)[0].tolist() == pytest.approx(
        list(expected.values()), abs=0.005
    )


def test_a_pil_image_is_turned_upright_and_left_as_it_was(model):
    upright, exif = Image.linear_gradient("L").resize((30, 50)).convert("RGB"), Image.Exif()
    exif[274] = 6
    turned = Image.open(io.BytesIO(encoded(upright.rotate(90, expand=True), "PNG", exif=exif)))
    assert np.array_equal(model.embed(turned), model.embed(upright)) and turned.size == (50, 30)


def test_a_generator_is_read_as_results_are_taken(model, files):
    taken = []
    endless = (taken.append(file) or file for file in itertools.cycle(files))
    assert [result.label for result in itertools.islice(model.predict(endless), 17)] == ["blue"] * 16 + ["green"]
    assert len(taken) < 30 and model.predict([]) == []


def test_threads_share_a_model(model, files):
    with ThreadPoolExecutor(8) as pool:
        assert np.array_equal(list(pool.map(model.embed, files)), [model.embed(file) for file in files])


def test_bad_input_is_named(trained, model, files):
    with pytest.raises(MaekitError, match="Cannot read image 1: not an image"):
        model.predict([files[0], b"text"])
    with pytest.raises(MaekitError, match="Cannot read missing.jpg: No such file"):
        model.predict("missing.jpg")
    with pytest.raises(MaekitError, match="encoder with no trained head"):
        maekit.load(trained("mae")).predict(files[0])


def test_loading_and_predicting_change_nothing_global(trained, files):
    script = f"""
import torch, warnings, accelerate, maekit
state = lambda: (torch.get_rng_state().tolist(), torch.get_num_threads(), list(warnings.filters))
before = state()
print(maekit.load({str(trained("vit").path)!r}, image_size=24).predict([{str(files[0])!r}] * 2)[0].label)
assert state() == before and not accelerate.PartialState._shared_state
"""
    assert succeed(command("python", "-c", script, WORLD_SIZE="2")).endswith("blue\n")


def hub_rows(files):
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=list(COLOURS))})
    rows = {"image": [Image.open(file) for file in files], "label": [file.parent.name for file in files]}
    return datasets.Dataset.from_dict(rows, features)


def table(files):
    return {"path": list(map(str, files)), "label": [file.parent.name for file in files]}


KINDS = {
    "pairs": lambda files, _: [(file, file.parent.name) for file in files],
    "pictures": lambda files, _: ((Image.open(file), file.parent.name) for file in files),
    "ImageFolder": lambda files, _: ImageFolder(files[0].parents[1]),
    "Subset": lambda files, _: Subset(ImageFolder(files[0].parents[1], transform=torch.neg), range(47, -1, -1)),
    "Dataset": lambda files, _: hub_rows(files * 2).shuffle(seed=0).sort("label").select(range(0, 96, 2)),
    "DatasetDict": lambda files, _: datasets.DatasetDict(train=hub_rows(files)),
    "DataFrame": lambda files, _: pd.DataFrame(table(files)),
    "Table": lambda files, _: pa.table(table(files)),
    "records": lambda files, _: pd.DataFrame(table(files)).to_dict("records"),
    "WebDataset": lambda files, out: webdataset.WebDataset(
        list(map(str, maekit.shard(data=files[0].parents[1], out=out, workers=1).glob("*.tar"))), shardshuffle=False
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_data_in_memory_scores_packs_and_trains(kind, trained, files, tmp_path):
    def data():
        return KINDS[kind](files, tmp_path / "tars")

    metrics = maekit.evaluate(model=trained("vit"), data=data())
    assert (metrics.top1, [row.count for row in metrics.per_class]) == (100, [16] * 3)
    assert (
        maekit.evaluate(model=trained("vit"), data=maekit.shard(data=data(), out=tmp_path / "s", workers=1)).top1 == 100
    )
    run = train("classify", data(), tmp_path / "run", steps=1)
    assert json.loads((run.model / "config.json").read_text())["label_names"] == list(COLOURS)


def test_results_come_back_in_the_order_given(trained, model, files, capsys):
    mixed = [files[40], files[0], "missing.jpg", files[20], files[0]]
    results = maekit.predict(model=trained("vit"), data=mixed)
    assert [(result.path, result.label) for result in results] == [
        (str(f), f.parent.name) for f in mixed if f != "missing.jpg"
    ]
    assert not capsys.readouterr().out
    vectors = maekit.embed(model=trained("vit"), data=mixed, precision="fp32")
    assert np.isnan(vectors[2]).all() and np.allclose(vectors[3], model.embed(files[20]), atol=1e-5)
    assert maekit.predict(model=trained("vit"), data=Image.open(files[20]))[0].label == "green"
    assert maekit.reconstruct(model=trained("mae"), data=files, count=1).mode == "RGB"
    assert {row["path"] for row in maekit.suggest(model=trained("vit"), data=files, count=3)} < set(map(str, files))


def test_a_column_gives_splits_and_changed_pixels_are_other_data(files, tmp_path):
    rows = table(files) | {"split": ["train", "val"] * 24}
    assert "24 validation" in train("classify", rows, tmp_path / "a", steps=1).report.read_text()
    arrays = [np.array(Image.open(file)) for file in files]
    train("mae", arrays, tmp_path / "b", steps=1)
    arrays[5][0, 0] += 1
    with pytest.raises(MaekitError, match="different run"):
        train("mae", arrays, tmp_path / "b", steps=1)


@pytest.mark.parametrize("data", [[], 3, [1, 2], {"a": [1]}])
def test_other_objects_are_refused_in_one_line(trained, data):
    with pytest.raises(MaekitError, match=f"<data, a {type(data).__name__}>"):
        maekit.predict(model=trained("vit"), data=data)


def test_the_notebook_runs_and_shows_progress_and_the_report(tmp_path):
    notebook = nbformat.read(ROOT / "docs/notebook.ipynb", 4)
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    shown = "".join(
        out.get("data", {}).get("text/html", "") for cell in notebook.cells for out in cell.get("outputs", [])
    )
    assert "<progress" in shown and "<iframe" in shown and (tmp_path / "digits.onnx").exists()
