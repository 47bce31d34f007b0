"""Folders for transformers: its own classes for MAE encoders, and timm's format, which it reads, for the rest."""

import json
from pathlib import Path
from typing import Any

from maekit.models.convert.keys import VIT_SHAPE, to_transformers
from maekit.models.folder import CONFIG, PREPROCESSOR, WEIGHTS, save_model, save_weights
from maekit.models.spec import Model, vit_shape

_PILLOW_BICUBIC = 3


def write_transformers(model: Model, folder: Path) -> str:
    """Returns the name of the class that loads the folder."""
    spec = model.spec
    if spec.classes or not spec.is_plain_vit:
        save_model(model, folder)
        return "AutoModelForImageClassification" if spec.classes else "AutoModel"
    with_decoder = spec.decoder_kind == "self" and spec.image_size[0] == spec.image_size[1]  # ViTMAE must be square
    _write_vit(model, folder, with_decoder)
    return "ViTMAEForPreTraining" if with_decoder else "ViTModel"


def _write_vit(model: Model, folder: Path, with_decoder: bool) -> None:
    spec, vit = model.spec, model.network
    (height, width), weights = spec.image_size, dict(vit.state_dict())
    config: dict[str, Any] = dict(zip(VIT_SHAPE, vit_shape(vit), strict=True)) | {
        "architectures": ["ViTModel"],
        "model_type": "vit",
        "image_size": height if height == width else [height, width],
        "layer_norm_eps": vit.blocks[0].norm1.eps,
        "qkv_bias": vit.blocks[0].attn.qkv.bias is not None,
        "num_channels": spec.preprocessing.channels,
        "hidden_act": "gelu",
    }
    if with_decoder and (settings := spec.pretraining):
        decoder = settings["decoder"]
        weights |= {f"decoder.{name}": tensor for name, tensor in model.decoder.items()}
        config |= {
            "architectures": ["ViTMAEForPreTraining"],
            "model_type": "vit_mae",
            "decoder_hidden_size": decoder["width"],
            "decoder_num_hidden_layers": decoder["depth"],
            "decoder_num_attention_heads": decoder["heads"],
            "decoder_intermediate_size": int(decoder["width"] * decoder["mlp_ratio"]),
            "mask_ratio": settings["mask_ratio"],
            "norm_pix_loss": settings["norm_pix_loss"],
        }
    preprocessing = {
        "image_processor_type": "ViTImageProcessor",
        "size": {"height": height, "width": width},
        "resample": _PILLOW_BICUBIC,
        "image_mean": spec.preprocessing.mean,
        "image_std": spec.preprocessing.std,
    }
    if value_range := spec.preprocessing.value_range:  # its image processor cannot scale each band on its own
        preprocessing |= {"do_rescale": False, "value_range": value_range}
    folder.mkdir()
    (folder / CONFIG).write_text(json.dumps(config, indent=2))
    (folder / PREPROCESSOR).write_text(json.dumps(preprocessing, indent=2))
    save_weights(to_transformers(weights, "vit." if with_decoder else ""), folder / WEIGHTS)
