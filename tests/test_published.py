"""Parity with published weights in their own libraries. MAEKIT_TEST_PHOTOS names a folder with `labels.csv`."""

import os
from pathlib import Path

import pytest
import timm
import torch
import transformers
from PIL import Image
from samples import read_csv

import maekit
from maekit.data.batch import Batch
from maekit.models.load import load_model
from maekit.objectives.pretrained import masked_objective

pytestmark = pytest.mark.published
CLASSIFIERS = ["google/vit-base-patch16-224", "microsoft/swin-tiny-patch4-window7-224", "timm/resnet18.a1_in1k"]


def own_library(name):
    """Functions from pixels to logits, and from a picture to pixels."""
    if name.startswith("timm/"):
        model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
        return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    return lambda pixels: model(pixels).logits, lambda image: processor(image, return_tensors="pt").pixel_values[0]


@pytest.mark.parametrize("name", [*CLASSIFIERS, "timm/swin_tiny_patch4_window7_224.ms_in1k"])
@torch.no_grad()
def test_logits(name):
    images = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(load_model(name).network(images), own_library(name)[0](images), atol=1e-4, rtol=0)


@pytest.mark.skipif("MAEKIT_TEST_PHOTOS" not in os.environ, reason="needs labelled ImageNet photos")
@pytest.mark.parametrize("name", CLASSIFIERS)
@torch.no_grad()
def test_accuracy_is_within_one_image(name):
    folder, (model, transform) = Path(os.environ["MAEKIT_TEST_PHOTOS"]), own_library(name)
    theirs = sum(
        int(model(transform(Image.open(folder / row["file_name"]).convert("RGB"))[None]).argmax()) == int(row["label"])
        for row in read_csv(folder / "labels.csv")
    )
    metrics = maekit.evaluate(model=name, data=folder / "labels.csv")
    ours = round(metrics.top1 * metrics.count / 100)
    print(f"{name}: {ours} right, and {theirs} in its own library")
    assert abs(ours - theirs) <= 1


@torch.no_grad()
def test_dinov2():
    images = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    theirs = transformers.AutoModel.from_pretrained("facebook/dinov2-small")(images).pooler_output
    torch.testing.assert_close(load_model("facebook/dinov2-small").network(images), theirs, atol=1e-3, rtol=0)


@torch.no_grad()
def test_mae_loss():
    ours, theirs = (
        masked_objective(load_model("facebook/vit-mae-base")),
        transformers.ViTMAEForPreTraining.from_pretrained("facebook/vit-mae-base"),
    )
    batch = Batch(
        torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0)), torch.zeros(2, 0), torch.arange(2)
    )
    noise = torch.cat(ours.draw_mask(batch, 196), dim=1).argsort(dim=1).float()
    torch.testing.assert_close(ours(batch)["loss"], theirs(batch.images, noise=noise).loss, atol=1e-5, rtol=0)
