"""transformers' folders of ViT, ViTMAE, DeiT, DINOv2 and Swin."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from timm.layers import resample_abs_pos_embed, to_2tuple
from torch import nn

from maekit.common.errors import require
from maekit.data.images.geometry import Size
from maekit.data.images.preprocessing import Preprocessing
from maekit.models.convert.assemble import assemble, mae_settings
from maekit.models.convert.keys import VIT_SHAPE, Weights, from_transformers
from maekit.models.folder import PREPROCESSOR
from maekit.models.spec import VIT_SIZES, Model, ModelSpec, as_tuples, distilled_architecture, vit_architecture

_SWIN_NAMES = {128: "base", 192: "large"}
_SWIN_SHAPE = ("embed_dim", "depths", "num_heads", "window_size", "patch_size", "mlp_ratio")
_PILLOW_BILINEAR = 2


def read_transformers(folder: Path, config: dict[str, Any], stored: Weights, origin: str, asked: Size | None) -> Model:
    kind = config.get("model_type")
    require(
        kind in ("vit", "vit_mae", "deit", "dinov2", "swin") and config.get("hidden_act", "gelu") == "gelu",
        f"{origin} is a transformers {kind!r} model. Only standard ViT, ViTMAE, DeiT, DINOv2 and Swin are read; "
        "for others, use timm's copy of the weights.",
    )
    weights = from_transformers(stored, swin=kind == "swin")
    head = weights.get("head.weight", weights.get("head.fc.weight", ()))
    names = config.get("id2label", {})
    architecture, args = _architecture(config)
    spec = ModelSpec(
        architecture,
        _preprocessing(folder, config, asked),
        args,
        classes=tuple(names.get(str(index), f"LABEL_{index}") for index in range(len(head))),
        multi_label=config.get("problem_type") == "multi_label_classification",
    )
    if kind == "vit_mae":
        heads, normalised = config["decoder_num_attention_heads"], config["norm_pix_loss"]
        spec = replace(spec, pretraining=mae_settings(weights, heads, config["mask_ratio"], normalised))
    elif "decoder.0.weight" in weights:
        spec, weights = _with_simmim_head(spec, weights, stored)
    if kind == "dinov2":  # it resamples its positions on every call, in this way
        grid = [side // config["patch_size"] for side in spec.image_size]
        weights["pos_embed"] = resample_abs_pos_embed(weights["pos_embed"], grid, antialias=False)
    model = assemble(spec, weights, origin)
    for layer in model.network.modules():  # exact as it stands; training builds a new network with timm's value
        if isinstance(layer, nn.LayerNorm):
            layer.eps = config["layer_norm_eps"]
    return model


def _architecture(config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The nearest timm name, and the arguments that make it exact."""
    kind = config["model_type"]
    if kind == "swin":
        size = _SWIN_NAMES.get(config["embed_dim"], "small" if 18 in config["depths"] else "tiny")
        name, args = f"swin_{size}_patch4_window7_224", {key: config[key] for key in _SWIN_SHAPE}
    else:
        hidden = {"intermediate_size": int(config["hidden_size"] * config["mlp_ratio"])} if kind == "dinov2" else {}
        name, args = vit_architecture(*((config | hidden)[key] for key in VIT_SHAPE))
    if kind == "deit":
        name = distilled_architecture(args["embed_dim"])
    if kind == "dinov2":
        name = f"vit_{VIT_SIZES.get(max(384, args['embed_dim']), VIT_SIZES[768])[0]}_patch14_dinov2"
    return name, args if config.get("qkv_bias", True) else args | {"qkv_bias": False}


def _with_simmim_head(spec: ModelSpec, weights: Weights, stored: Weights) -> tuple[ModelSpec, Weights]:
    """A Swin keeps it, with its pixels reordered from (channel, row, column). A ViT has no use for it."""
    encoder = {name: tensor for name, tensor in weights.items() if not name.startswith("decoder.")}
    if not spec.is_swin:
        return spec, encoder
    decoder = {"decoder.mask_token": stored["swin.embeddings.mask_token"][None]}
    for part in ("weight", "bias"):
        reordered = weights[f"decoder.0.{part}"].unflatten(0, (spec.preprocessing.channels, -1)).transpose(0, 1)
        decoder[f"decoder.pred.{part}"] = (
            reordered.flatten(0, 1).flatten(1) if part == "weight" else reordered.flatten()
        )
    return replace(spec, pretraining={"method": "simmim", "mask_ratio": 0.6}), encoder | decoder


def _preprocessing(folder: Path, config: dict[str, Any], asked: Size | None) -> Preprocessing:
    file, size, channels = folder / PREPROCESSOR, to_2tuple(config["image_size"]), config.get("num_channels", 3)
    takes_any_size = config["model_type"] == "dinov2"
    if not file.exists():  # the defaults of the model's image processor
        usual = Preprocessing((asked or size) if takes_any_size else size, crop_pct=1.0, squash=True)
        if config["model_type"] in ("vit", "deit"):
            usual = replace(usual, mean=(0.5,) * 3, std=(0.5,) * 3)
        return usual.with_channels(channels)
    stored = json.loads(file.read_text())
    resized = stored.get("size", size[0])
    height = resized if isinstance(resized, int) else resized.get("height") or resized["shortest_edge"]
    if takes_any_size and isinstance(crop := stored.get("crop_size"), dict):
        size = crop["height"], crop["width"]
    normalised = stored.get("do_normalize", True)
    preprocessing = Preprocessing(
        (asked or size) if takes_any_size else size,
        mean=tuple(stored.get("image_mean", (0.5,) * 3)) if normalised else (0.0,) * 3,
        std=tuple(stored.get("image_std", (0.5,) * 3)) if normalised else (1.0,) * 3,
        crop_pct=size[0] / height if stored.get("do_center_crop") else 1.0,
        squash=isinstance(resized, int) or not resized.get("shortest_edge"),
        interpolation="bilinear" if stored.get("resample", _PILLOW_BILINEAR) == _PILLOW_BILINEAR else "bicubic",
    )
    return replace(preprocessing.with_channels(channels), value_range=as_tuples(stored.get("value_range")))
