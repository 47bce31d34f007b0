"""Weights from elsewhere: transformers' ViTMAE, ViT, DeiT and Swin, and the official MAE and DeiT files."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from timm.layers import to_2tuple
from torch import nn

from maekit.common.errors import require
from maekit.models.convert.keys import VIT_SHAPE, Weights, from_transformers, split_qkv, under
from maekit.models.folder import PREPROCESSOR
from maekit.models.spec import (
    VIT_SIZES,
    Model,
    ModelSpec,
    Pretraining,
    build,
    distilled_architecture,
    load_strictly,
    unnamed_classes,
    vit_architecture,
)

_SWIN_NAMES = {128: "base", 192: "large"}
_OFFICIAL_DECODER_HEADS = 16
_OFFICIAL_HUGE_HEADS = 16
_PILLOW_BILINEAR = 2


def read_transformers(folder: Path, config: dict[str, Any], stored: Weights, origin: str) -> Model:
    kind = config.get("model_type")
    require(
        kind in ("vit", "vit_mae", "deit", "swin") and config.get("hidden_act", "gelu") == "gelu",
        f"{origin} is a transformers {kind!r} model. Only standard ViT, ViTMAE, DeiT and Swin are read; "
        "for others, use timm's copy of the weights.",
    )
    weights = from_transformers(stored, swin=kind == "swin")
    if kind == "swin":
        size = _SWIN_NAMES.get(config["embed_dim"], "small" if 18 in config["depths"] else "tiny")
        architecture = f"swin_{size}_patch4_window7_224"
        args = {
            name: config[name]
            for name in ("embed_dim", "depths", "num_heads", "window_size", "patch_size", "mlp_ratio")
        }
    else:
        architecture, args = vit_architecture(*(config[name] for name in VIT_SHAPE))
    if not config.get("qkv_bias", True):
        args["qkv_bias"] = False
    head = weights.get("head.weight", weights.get("head.fc.weight", ()))
    names = config.get("id2label", {})
    spec = ModelSpec(
        distilled_architecture(args["embed_dim"]) if kind == "deit" else architecture,
        to_2tuple(config["image_size"]),
        args,
        classes=tuple(names.get(str(index), f"LABEL_{index}") for index in range(len(head))),
        multi_label=config.get("problem_type") == "multi_label_classification",
    )
    if kind == "vit_mae":
        heads, normalised = config["decoder_num_attention_heads"], config["norm_pix_loss"]
        spec = replace(spec, pretraining=_mae_settings(weights, heads, config["mask_ratio"], normalised))
    model = _assemble(_with_preprocessing(spec, folder), weights, origin)
    for layer in model.network.modules():  # exact as it stands; training builds a new network with timm's value
        if isinstance(layer, nn.LayerNorm):
            layer.eps = config["layer_norm_eps"]
    return model


def _with_preprocessing(spec: ModelSpec, folder: Path) -> ModelSpec:
    file = folder / PREPROCESSOR
    if not file.exists():  # the defaults of the model's image processor
        spec = replace(spec, crop_pct=1.0, squash=True)
        return spec if spec.is_swin or spec.pretraining else replace(spec, mean=(0.5,) * 3, std=(0.5,) * 3)
    stored = json.loads(file.read_text())
    size = stored.get("size", spec.image_size[0])
    height = size if isinstance(size, int) else size.get("height") or size["shortest_edge"]
    normalised = stored.get("do_normalize", True)
    return replace(
        spec,
        mean=tuple(stored.get("image_mean", (0.5,) * 3)) if normalised else (0.0,) * 3,
        std=tuple(stored.get("image_std", (0.5,) * 3)) if normalised else (1.0,) * 3,
        crop_pct=spec.image_size[0] / height if stored.get("do_center_crop") else 1.0,
        squash=isinstance(size, int) or not size.get("shortest_edge"),
        interpolation="bilinear" if stored.get("resample", _PILLOW_BILINEAR) == _PILLOW_BILINEAR else "bicubic",
    )


def read_official(stored: dict[str, Any], file: Path) -> Model:
    """These files state no architecture, so it is read off the shapes."""
    weights = stored.get("model", stored)
    needed = ("pos_embed", "patch_embed.proj.weight", "blocks.0.mlp.fc1.weight")
    require(all(name in weights for name in needed), f"{file} is not a maekit checkpoint, nor MAE or DeiT weights.")
    decoder = {
        re.sub(r"^(decoder_)?", "decoder.", name): tensor
        for name, tensor in weights.items()
        if name.startswith("decoder_") or name == "mask_token"
    }
    weights = {name: t for name, t in weights.items() if not name.startswith(("decoder_", "mask_token"))}
    weights |= split_qkv(decoder)

    width, _, patch, _ = weights["patch_embed.proj.weight"].shape
    require(width in (*VIT_SIZES, 1280), f"{file} has the unusual width {width}, so its number of heads is unknown.")
    heads = VIT_SIZES[width][2] if width in VIT_SIZES else _OFFICIAL_HUGE_HEADS
    architecture, args = vit_architecture(width, _depth(weights), heads, patch, len(weights["blocks.0.mlp.fc1.weight"]))
    if "fc_norm.weight" in weights:
        args["global_pool"] = "avg"
    side = math.isqrt(weights["pos_embed"].shape[1] - 1) * patch
    # Of the released files with a decoder, only the `mae_visualize` ones predict raw pixels.
    normalised = getattr(stored.get("args"), "norm_pix_loss", "visualize" not in file.name)
    spec = ModelSpec(
        distilled_architecture(args["embed_dim"]) if "dist_token" in weights else architecture,
        (side, side),
        args,
        classes=unnamed_classes(len(weights.get("head.weight", ()))),
        pretraining=_mae_settings(weights, _OFFICIAL_DECODER_HEADS, 0.75, normalised),
    )
    return _assemble(spec, weights, str(file))


def _depth(weights: Weights) -> int:
    return 1 + max(int(name.split(".")[1]) for name in weights if name.startswith("blocks."))


def _mae_settings(weights: Weights, heads: int, mask_ratio: float, normalised: bool) -> Pretraining | None:
    decoder = under("decoder.", weights)
    if "blocks.0.mlp.fc1.weight" not in decoder:
        return None
    hidden, width = decoder["blocks.0.mlp.fc1.weight"].shape
    shape = {"kind": "self", "width": width, "depth": _depth(decoder), "heads": heads, "mlp_ratio": hidden / width}
    return {"method": "mae", "decoder": shape, "mask_ratio": mask_ratio, "norm_pix_loss": normalised}


def _assemble(spec: ModelSpec, weights: Weights, origin: str) -> Model:
    decoder = under("decoder.", weights) if spec.pretraining else {}
    encoder = {name: tensor for name, tensor in weights.items() if not (decoder and name.startswith("decoder."))}
    network = build(spec, weight_init="skip")
    if spec.is_distilled and spec.classes and "head_dist.weight" not in encoder:
        # `DeiTForImageClassification` reads the class token alone. Averaged with a zero head, a doubled one does too.
        for part in ("weight", "bias"):
            encoder[f"head_dist.{part}"] = encoder[f"head.{part}"] * 0
            encoder[f"head.{part}"] = encoder[f"head.{part}"] * 2
    load_strictly(network, encoder, origin)
    return Model(spec, network, decoder)
