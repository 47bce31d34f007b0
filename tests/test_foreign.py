"""Other people's models give the outputs that they give at home."""

import json

import pytest
import timm
import torch
import transformers
from PIL import Image
from samples import SWIN, read_csv, train, weights

import maekit
from maekit import MaekitError
from maekit.data.batch import Batch
from maekit.inference.predictor import Predictor
from maekit.models.load import load_model
from maekit.objectives.mae.positions import sincos_table
from maekit.objectives.pretrained import masked_objective
from maekit.runtime import devices

SMALL = {"img_size": 32, "patch_size": 8, "embed_dim": 8, "depth": 1, "num_heads": 2}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def timm_folder(folder, architecture, classes, channels=3):
    args = SMALL | {"in_chans": channels}
    network = timm.create_model(architecture, num_classes=classes, **args).eval()
    for parameter in network.parameters():
        parameter.data.normal_(std=0.3)
    network.pretrained_cfg |= {"input_size": [channels, 32, 32], "mean": [0.5] * channels, "std": [0.5] * channels}
    timm.models.save_for_hf(network, folder, model_args=args, safe_serialization=True)
    return network


def test_beits_bias_table_is_resized_as_timm_does(colours, tmp_path):
    table = timm_folder(tmp_path / "m", "beit_base_patch16_224", 3).blocks[0].attn.relative_position_bias_table
    train("classify", colours, tmp_path / "run", init=tmp_path / "m", image_size=48, optim={"lr": 0.0}, steps=1)
    ours = weights(tmp_path / "run")["blocks.0.attn.relative_position_bias_table"]
    torch.testing.assert_close(ours, timm.layers.resize_rel_pos_bias_table(table, (6, 6), ours.shape))
    assert torch.equal(ours[-3:], table[-3:])


@pytest.mark.parametrize(("classes", "channels"), [(1, 3), (3, 1)])
def test_one_logit_and_one_channel(classes, channels, colours, tmp_path):
    network = timm_folder(tmp_path / "m", "vit_tiny_patch16_224", classes, channels)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    rows = read_csv(maekit.predict(model=tmp_path / "m", data=colours, out=tmp_path / "p.csv", precision="fp32"))
    images = [Image.open(colours / row["path"]).convert("L" if channels == 1 else "RGB") for row in rows]
    logits = network(torch.stack(list(map(transform, images))))
    expected = (logits.sigmoid() if classes == 1 else logits.softmax(dim=1)).amax(dim=1)
    assert [float(row["score"]) for row in rows] == pytest.approx(expected.tolist(), abs=0.005)
    train("classify", colours, tmp_path / "run", init=tmp_path / "m", steps=1)
    assert weights(tmp_path / "run")["patch_embed.proj.weight"].shape[1] == channels


@pytest.mark.parametrize(
    "wrap", [lambda state: {"state_dict": state, "epoch": 3}, lambda state: {"model": state}, dict]
)
def test_a_bare_files_grid_comes_from_its_positions_or_the_flag_or_a_question(wrap, tmp_path):
    theirs, images = (
        timm.create_model("vit_tiny_patch16_224", depth=1, img_size=(32, 128)).eval(),
        torch.randn(1, 3, 32, 128),
    )

    def load(size=None):
        torch.save(wrap({f"module.{name}": tensor for name, tensor in theirs.state_dict().items()}), tmp_path / "a.pth")
        return load_model(str(tmp_path / "a.pth"), size)

    torch.testing.assert_close(load((32, 128)).network(images), theirs(images))
    with pytest.raises(MaekitError, match="16 patches.*--image_size"):
        load()
    theirs.pos_embed.data = sincos_table((2, 8), 192)
    assert load().spec.image_size == load((64, 64)).spec.image_size == (32, 128)


def randomised(model):
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def test_transformers_simmim_keeps_its_decoder(tmp_path):
    config = transformers.SwinConfig(
        image_size=16, patch_size=2, window_size=4, encoder_stride=4, **SWIN["backbone_args"]
    )
    theirs = randomised(transformers.SwinForMaskedImageModeling(config))
    theirs.save_pretrained(tmp_path)
    ours, batch = (
        masked_objective(load_model(str(tmp_path))),
        Batch(torch.randn(2, 3, 16, 16), torch.zeros(2, 0), torch.arange(2)),
    )
    hidden = torch.zeros(2, 16, dtype=torch.bool).scatter(1, ours.draw_mask(batch, 16)[1], True).view(2, 4, 4)
    masked = hidden.repeat_interleave(2, 1).repeat_interleave(2, 2).flatten(1)
    torch.testing.assert_close(ours.eval()(batch)["loss"], theirs(batch.images, bool_masked_pos=masked).loss)


@pytest.mark.parametrize("size", [None, (70, 70)])
def test_dinov2_runs_at_its_processors_size_or_the_one_asked_for(size, tmp_path):
    config = transformers.Dinov2Config(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=70)
    theirs = randomised(transformers.Dinov2Model(config))
    theirs.save_pretrained(tmp_path)
    processor = {"size": {"shortest_edge": 48}, "do_center_crop": True, "crop_size": {"height": 42, "width": 42}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    ours, images = load_model(str(tmp_path), size), torch.randn(2, 3, *size or (42, 42))
    torch.testing.assert_close(ours.network(images), theirs(images).pooler_output, atol=1e-4, rtol=0)


def test_pretraining_from_weights_without_a_decoder_says_so(trained, colours, tmp_path, capsys):
    train("mae", colours, tmp_path, init=trained("vit"), steps=1)
    assert "the decoder is new" in capsys.readouterr().err


@pytest.fixture
def fast_bf16(monkeypatch):
    """A machine on which `auto` means bf16."""
    monkeypatch.setattr(devices, "_precision", lambda asked, on_gpu: "bf16" if asked == "auto" else asked)
    return devices.Runtime(devices.DeviceConfig())


def test_by_default_a_cnn_runs_in_fp32(fast_bf16, colours, tmp_path):
    model = load_model(train("classify", colours, tmp_path, backbone="test_efficientnet", patch_size=None, steps=2))
    images = torch.randn(4, 3, 16, 16)
    torch.testing.assert_close(Predictor(model, fast_bf16).logits(images), model.network(images), atol=1e-4, rtol=1e-4)


def test_by_default_a_transformer_gives_the_labels_of_fp32(fast_bf16, trained):
    model, images = load_model(trained("vit")), 0.3 * torch.randn(3000, 3, 16, 16)
    predictor, exact = Predictor(model, fast_bf16), model.network(images)
    assert not torch.equal(predictor.quick_logits(images).argmax(dim=1), exact.argmax(dim=1))
    assert torch.equal(predictor.logits(images).argmax(dim=1), exact.argmax(dim=1))
    torch.testing.assert_close(predictor.logits(images).softmax(dim=1), exact.softmax(dim=1), atol=0.02, rtol=0)


@pytest.mark.parametrize(("backbone", "expected"), [("test_efficientnet", "fp32"), ("test_vit", "bf16")])
def test_on_a_cpu_depthwise_convolutions_train_in_fp32(backbone, expected, fast_bf16, colours, tmp_path, capsys):
    maekit.classify(backbone=backbone, image_size=32, data=colours, out=tmp_path, steps=1, val_share=0)
    assert f"precision  {expected}" in capsys.readouterr().err
