import argparse
import json
import os
from dataclasses import replace

import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file
from samples import SWIN, VIT, train, weights

from maekit import MaekitError, classify
from maekit.data.images.preprocessing import Preprocessing
from maekit.models.adapt import transfer
from maekit.models.convert.keys import to_transformers
from maekit.models.load import load_model
from maekit.models.spec import Model, ModelSpec, build
from maekit.objectives.pretrained import masked_objective

SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "image_size": 16,
    "patch_size": 4,
}
SMALL_DECODER = {
    "decoder_hidden_size": 16,
    "decoder_num_hidden_layers": 1,
    "decoder_num_attention_heads": 2,
    "decoder_intermediate_size": 32,
}


def model_of(spec):
    return Model(spec, build(spec).eval())


@pytest.mark.parametrize(
    ("recipe", "millions"),
    [
        ("vit_base", 86.6),
        ("vit_large", 304.3),
        ("vit_huge", 632.0),
        ("swin_tiny", 28.3),
        ("swin_small", 49.6),
        ("swin_base", 87.8),
    ],
)
def test_published_parameter_counts(recipe, millions):
    """The papers round these to 86, 307 (304 in MAE's), 632, 29, 50 and 88 M."""
    spec = ModelSpec(
        classify.configure({"config": recipe}).backbone, Preprocessing((224, 224)), classes=tuple(map(str, range(1000)))
    )
    with torch.device("meta"):
        assert round(model_of(spec).parameter_count / 1e6, 1) == millions


CLASSIFIERS = {
    "vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**SMALL, num_labels=3)),
    "deit": lambda: transformers.DeiTForImageClassification(transformers.DeiTConfig(**SMALL, num_labels=3)),
    "distilled": lambda: transformers.DeiTForImageClassificationWithTeacher(
        transformers.DeiTConfig(**SMALL, num_labels=3)
    ),
    "swin": lambda: transformers.SwinForImageClassification(
        transformers.SwinConfig(image_size=16, patch_size=2, window_size=4, num_labels=3, **SWIN["backbone_args"])
    ),
}


@pytest.mark.parametrize("layout", ["saved", "modules"])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_transformers_classifiers_give_the_same_logits(tmp_path, name, layout):
    torch.manual_seed(0)
    theirs, images = CLASSIFIERS[name]().eval(), torch.randn(2, 3, 16, 16)
    for parameter in theirs.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    theirs.save_pretrained(tmp_path)
    if layout == "modules":
        save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    torch.testing.assert_close(load_model(str(tmp_path)).network(images), theirs(images).logits, atol=1e-5, rtol=0)


@pytest.fixture
def vit_mae(tmp_path):
    theirs = transformers.ViTMAEForPreTraining(transformers.ViTMAEConfig(**SMALL, **SMALL_DECODER, norm_pix_loss=False))
    theirs.save_pretrained(tmp_path / "vit_mae")
    return theirs, tmp_path / "vit_mae"


def test_vit_mae_loads_alike_in_all_three_layouts(vit_mae):
    theirs, folder = vit_mae
    saved = load_model(str(folder))
    as_on_the_hub = to_transformers(
        saved.network.state_dict() | {f"decoder.{n}": t for n, t in saved.decoder.items()}, "vit."
    )
    assert "decoder.decoder_layers.0.attention.attention.query.weight" in as_on_the_hub
    for layout in (theirs.state_dict(), as_on_the_hub):
        save_file(layout, folder / "other")
        (folder / "other").replace(folder / "model.safetensors")
        loaded = load_model(str(folder))
        torch.testing.assert_close(
            (loaded.network.state_dict(), loaded.decoder), (saved.network.state_dict(), saved.decoder)
        )


def test_pretraining_continues_with_the_checkpoints_decoder_and_pixel_target(vit_mae, colours, tmp_path):
    changes = {"decoder": {"kind": "cross"}, "image_size": [16, 24], "optim": {"lr": 0.0}}
    before = load_model(str(vit_mae[1]))
    after = load_model(str(train("mae", colours, tmp_path / "run", init=vit_mae[1], **changes).path))
    assert after.spec.pretraining["decoder"] == before.spec.pretraining["decoder"]
    assert after.spec.pretraining["norm_pix_loss"] is False
    assert torch.equal(after.decoder["pred.weight"], before.decoder["pred.weight"])
    assert after.decoder["pos_embed"].shape[1] == 1 + 4 * 6


def test_mae_weights_into_a_classifier_leave_only_the_head_and_pooling_norm_new(trained, colours, tmp_path, capsys):
    run = train("classify", colours, tmp_path, init=trained("mae"), optim={"lr": 0.0})
    assert "; new: fc_norm, head\n" in capsys.readouterr().err
    before, after = weights(trained("mae").path), weights(run.path)
    assert all(torch.equal(after[name], tensor) for name, tensor in before.items() if not name.startswith("norm."))


@pytest.mark.parametrize("origin", ["ours", "transformers"])
def test_a_renamed_key_is_an_error(origin, trained, vit_mae, tmp_path):
    folder = trained("mae").model if origin == "ours" else vit_mae[1]
    stored = load_file(folder / "model.safetensors")
    stored["stray.weight"] = stored.pop(next(name for name in stored if ".1." in name))
    save_file(stored, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    with pytest.raises(MaekitError, match="does not fit.*blocks.1.*stray.weight"):
        load_model(str(tmp_path))


def test_another_architecture_than_the_weights_is_an_error(trained, colours, tmp_path):
    with pytest.raises(MaekitError, match="does not fit.*lacks 'blocks.2"):
        train("classify", colours, tmp_path, init=trained("mae"), backbone_args={"depth": 3})


@pytest.mark.parametrize(
    ("architecture", "pool"), [("vit_tiny_patch16_224", "avg"), ("deit_tiny_distilled_patch16_224", "token")]
)
def test_official_classifier_files(tmp_path, architecture, pool):
    theirs, images = (
        timm.create_model(architecture, depth=1, img_size=32, global_pool=pool).eval(),
        torch.randn(1, 3, 32, 32),
    )
    torch.save({"model": theirs.state_dict(), "args": argparse.Namespace(lr=0.1)}, tmp_path / "a.pth")
    ours = load_model(str(tmp_path / "a.pth"))
    torch.testing.assert_close(ours.network(images), theirs(images))
    assert ours.spec.label_aliases()["n01443537"] == ours.spec.label_aliases()["goldfish"] == 1


def test_official_mae_files_with_a_decoder(tmp_path):
    encoder = timm.create_model("vit_tiny_patch16_224", depth=1, img_size=32, num_classes=0)
    decoder = {
        "decoder_embed": torch.nn.Linear(192, 32),
        "decoder_blocks.0": timm.models.vision_transformer.Block(32, 16, qkv_bias=True),
        "decoder_norm": torch.nn.LayerNorm(32),
        "decoder_pred": torch.nn.Linear(32, 768),
    }
    stored = {f"{prefix}.{name}": t for prefix, module in decoder.items() for name, t in module.state_dict().items()}
    stored |= encoder.state_dict() | {"mask_token": torch.ones(1, 1, 32), "decoder_pos_embed": torch.ones(1, 5, 32)}
    torch.save({"model": stored}, tmp_path / "mae_visualize.pth")
    objective, tokens = masked_objective(load_model(str(tmp_path / "mae_visualize.pth"))), torch.randn(1, 5, 32)
    torch.testing.assert_close(
        objective.decoder.blocks[0](tokens), decoder["decoder_blocks.0"](tokens), atol=1e-4, rtol=0
    )
    assert not objective.normalise_targets


def test_pickled_code_is_never_run(tmp_path):
    class Makes:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": Makes()}, tmp_path / "a.pth")
    with pytest.raises(MaekitError, match="never runs pickled code"):
        load_model(str(tmp_path / "a.pth"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("before", "after", "patch"), [((32, 32), (48, 64), 4), ((224, 224), (384, 384), 16), ((16, 64), (32, 32), 4)]
)
def test_positions_are_resampled_and_prefix_tokens_untouched(before, after, patch):
    spec = ModelSpec(
        "deit_tiny_distilled_patch16_224",
        Preprocessing(before),
        VIT["backbone_args"] | {"patch_size": patch},
        classes=("a", "b"),
    )
    source, target = model_of(spec), model_of(replace(spec, preprocessing=Preprocessing(after)))
    transfer(source, target, "source")
    grids = [model.network.patch_embed.grid_size for model in (target, source)]
    expected = timm.layers.resample_abs_pos_embed(source.network.pos_embed, *grids, num_prefix_tokens=2)
    torch.testing.assert_close(target.network.pos_embed, expected)
    assert torch.equal(target.network.pos_embed[:, :2], source.network.pos_embed[:, :2])


@pytest.mark.parametrize(("size", "window"), [((224, 224), 7), ((200, 136), 7), ((96, 256), 6)])
def test_swin_moves_to_another_size_and_window(size, window):
    args = {"embed_dim": 8, "depths": [2, 1, 1, 1], "num_heads": [1, 1, 1, 1]}
    source = model_of(ModelSpec(SWIN["backbone"], Preprocessing((192, 192)), args | {"window_size": 6}))
    target = model_of(
        ModelSpec(SWIN["backbone"], Preprocessing(size), args | {"window_size": window}, classes=("a", "b"))
    )
    source.network.layers[0].blocks[0].attn.relative_position_bias_table.data[:, 0] = torch.linspace(-1, 1, 11).repeat(
        11
    )
    assert "bias tables resized" in transfer(source, target, "source")[-1]
    table = target.network.layers[0].blocks[0].attn.relative_position_bias_table.view(2 * window - 1, -1)
    torch.testing.assert_close(table, torch.linspace(-1, 1, len(table)).expand_as(table), atol=0.05, rtol=0)
    assert target.network(torch.randn(1, 3, *size)).isfinite().all()


def test_a_head_is_kept_and_reordered_for_the_same_classes():
    spec, images = ModelSpec("resnet10t", Preprocessing((16, 16)), classes=("a", "b", "c")), torch.randn(1, 3, 16, 16)
    source, target = model_of(spec), model_of(replace(spec, classes=("c", "a", "b")))
    transfer(source, target, "source")
    torch.testing.assert_close(target.network(images), source.network(images)[:, [2, 0, 1]])


def test_timm_loads_our_encoders_and_a_swin_as_a_feature_pyramid(trained):
    images = torch.randn(1, 3, 16, 16)
    vit = timm.create_model(f"local-dir:{trained('mae').model}", pretrained=True)
    torch.testing.assert_close(vit.state_dict(), weights(trained("mae").path))
    assert vit(images).shape == (1, 32)
    pyramid = timm.create_model(f"local-dir:{trained('simmim').model}", pretrained=True, features_only=True)
    assert [tuple(level.shape) for level in pyramid(images)] == [(1, 8, 8, 16), (1, 4, 4, 32)]
    assert json.loads((trained("simmim").model / "config.json").read_text())["pretrained_cfg"]["mean"][0] == 0.485


def test_a_checkpoint_opens_as_a_model(trained):
    run = trained("mae")
    from_checkpoint, from_folder = load_model(str(max(run.checkpoints.iterdir()))), load_model(str(run.path))
    torch.testing.assert_close(from_checkpoint.network.state_dict(), from_folder.network.state_dict())
    torch.testing.assert_close(from_checkpoint.decoder, from_folder.decoder)
