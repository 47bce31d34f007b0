import json
import re

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
import transformers
from huggingface_hub import ModelCard
from PIL import Image
from samples import noisy, read_csv, train

import maekit
from maekit import MaekitError
from maekit.models.load import load_model


def run_usage(card):
    """Run the card's code as a reader would, and return its variables."""
    variables = {}
    for code in re.findall(r"```python\n(.*?)```", card, re.DOTALL):
        exec(code, variables)
    return variables


@pytest.fixture
def photo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    noisy((150, 120, 90), 0, (90, 61)).save("photo.jpg")
    return "photo.jpg"


@pytest.mark.parametrize("name", ["vit", "deit", "swin"])
def test_a_published_classifier_gives_our_scores_in_timm_and_the_pipeline(trained, hub, photo, name, tmp_path_factory):
    assert maekit.publish(model=trained(name), repo=f"me/{name}") == f"{hub.url}/me/{name}"
    published = hub.repositories[f"me/{name}"]
    assert published["private"] and hub.commits == 1
    assert published["files"].keys() == {
        ".gitattributes",
        "README.md",
        "config.json",
        "curves.png",
        "model.safetensors",
    }
    for secret in (str(tmp_path_factory.getbasetemp()), hub.TOKEN, "00.jpg"):
        assert not any(secret.encode() in data for data in published["files"].values())

    card = published["files"]["README.md"].decode()
    rows = read_csv(maekit.predict(model=trained(name), data=photo, out="p.csv", top_k=3, precision="fp32"))
    ours, theirs = pytest.approx({row["label"]: float(row["score"]) for row in rows}, abs=0.005), run_usage(card)
    assert dict(zip(theirs["model"].pretrained_cfg["label_names"], theirs["scores"].tolist(), strict=True)) == ours
    assert {result["label"]: result["score"] for result in theirs["results"]} == ours
    metadata = ModelCard(card).data
    assert metadata.license is None and metadata.eval_results[0].metric_value == 100


def test_a_published_encoder_works_as_init_and_passes_on_its_licence(trained, hub, colours, photo, tmp_path):
    maekit.publish(model=trained("mae"), repo="me/encoder", license="cc-by-nc-4.0")
    assert run_usage(hub.repositories["me/encoder"]["files"]["README.md"].decode())["features"].shape == (32,)
    assert load_model("me/encoder").decoder
    maekit.publish(model=train("classify", colours, tmp_path / "run", init="me/encoder"), repo="me/tuned")
    card = ModelCard(hub.repositories["me/tuned"]["files"]["README.md"].decode())
    assert (card.data.license, card.data.base_model) == ("cc-by-nc-4.0", "me/encoder")
    assert "| mae: pretrain a ViT as a masked autoencoder | 48 | 6 |" in card.text and "| classify: " in card.text


def test_nothing_is_replaced_or_made_public_unasked(trained, hub):
    maekit.publish(model=trained("mae"), repo="me/x", dry_run=True)
    assert not hub.repositories
    maekit.publish(model=trained("mae"), repo="me/x")
    with pytest.raises(MaekitError, match="--overwrite"):
        maekit.publish(model=trained("vit"), repo="me/x", public=True)
    assert hub.commits == 1 and hub.repositories["me/x"]["private"]
    maekit.publish(model=trained("vit"), repo="me/x", overwrite=True, public=True)
    assert "decoder.safetensors" not in hub.repositories["me/x"]["files"] and not hub.repositories["me/x"]["private"]
    with pytest.raises(MaekitError, match="is public. Add --public"):
        maekit.publish(model=trained("swin"), repo="me/x", overwrite=True)


@pytest.mark.parametrize(
    ("token", "repo", "message"),
    [
        ("", "me/x", "No Hugging Face token"),
        ("hf_wrong", "me/x", "refused the token"),
        (None, "others/x", "may not write to others/x"),
        (None, "me/x y", "must be USER/NAME"),
        (None, "x", "must be USER/NAME"),
    ],
)
def test_publishing_errors_name_the_way_out(trained, hub, monkeypatch, token, repo, message):
    monkeypatch.setenv("HF_TOKEN", hub.TOKEN if token is None else token)
    with pytest.raises(MaekitError, match=message):
        maekit.publish(model=trained("vit"), repo=repo)
    assert not hub.repositories


@pytest.mark.parametrize("fault", ["drop before commit", "drop after commit"])
def test_after_a_dropped_connection_the_same_command_succeeds(trained, hub, fault):
    hub.fault = fault
    with pytest.raises(MaekitError, match="run the same command again"):
        maekit.publish(model=trained("vit"), repo="me/x")
    hub.fault = None
    maekit.publish(model=trained("vit"), repo="me/x")
    assert hub.commits == 1 and "model.safetensors" in hub.repositories["me/x"]["files"]


@pytest.mark.parametrize("name", ["vit", "deit", "swin"])
def test_onnx_matches_at_batch_one_and_three_and_describes_its_input(trained, tmp_path, photo, name):
    file = maekit.export(model=trained(name), format="onnx", out=tmp_path / "out" / "m.onnx")
    assert list(file.parent.iterdir()) == [file] and b"site-packages" not in file.read_bytes()
    session, model = (
        onnxruntime.InferenceSession(file),
        timm.create_model(f"local-dir:{trained(name).model}", pretrained=True),
    )
    for count in (1, 3):
        images = torch.randn(count, 3, 16, 16)
        assert (
            np.abs(session.run(None, {"pixel_values": images.numpy()})[0] - model.eval()(images).detach().numpy()).max()
            < 1e-4
        )

    metadata = {entry.key: entry.value for entry in onnx.load(file).metadata_props}
    stated = json.loads(metadata["preprocessing"])
    del stated["scale"]
    image = timm.data.create_transform((3, *stated.pop("image_size")), **stated)(Image.open(photo))
    scores = torch.tensor(session.run(None, {"pixel_values": image[None].numpy()})[0][0]).softmax(dim=0)
    (row,) = read_csv(maekit.predict(model=trained(name), data=photo, out="p.csv", precision="fp32"))
    assert json.loads(metadata["labels"])[scores.argmax()] == row["label"]
    assert float(scores.max()) == pytest.approx(float(row["score"]), abs=0.005)


@pytest.mark.parametrize(("name", "kind"), [("mae", "ViTMAEForPreTraining"), ("mae_cross", "ViTModel")])
def test_mae_encoders_become_native_transformers_models_and_come_back(trained, tmp_path, name, kind):
    folder = maekit.export(model=trained(name), format="transformers", out=tmp_path / "out")
    _, loading = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True)
    assert not loading["unexpected_keys"] and all("pooler" in key for key in loading["missing_keys"])
    assert tuple(transformers.AutoImageProcessor.from_pretrained(folder).image_mean) == (0.485, 0.456, 0.406)
    torch.testing.assert_close(
        load_model(str(folder)).network.state_dict(), load_model(str(trained(name).path)).network.state_dict()
    )


@pytest.mark.parametrize("name", ["simmim", "deit"])
def test_other_models_export_in_timms_format(trained, tmp_path, name):
    folder = maekit.export(model=trained(name), format="transformers", out=tmp_path / "out")
    assert transformers.AutoConfig.from_pretrained(folder).model_type == "timm_wrapper"
    with pytest.raises(MaekitError, match="not empty"):
        maekit.export(model=trained(name), format="transformers", out=folder)
