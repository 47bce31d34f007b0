"""The network that a run starts from: what the settings say, on top of what `--init` brings."""

from dataclasses import replace
from typing import Any

import timm
import torch
from timm.layers import to_2tuple

from maekit.common.errors import MaekitError, require
from maekit.data.images.preprocessing import Preprocessing
from maekit.models.spec import Model, ModelSpec, build, require_architecture
from maekit.training.config import TrainConfig
from maekit.training.inputs import THUMBNAIL_SIDE


def backbone_spec(config: TrainConfig, init: Model | None) -> ModelSpec:
    """Before it is fitted to the data."""
    if init and config.backbone in (None, init.spec.architecture):
        spec = init.spec
    elif config.backbone is None:
        raise MaekitError("Name a --backbone, weights to start from with --init, or a recipe with --config.")
    else:
        require_architecture(config.backbone)
        if "." in config.backbone:
            raise MaekitError(f"--backbone takes an architecture. For its weights, use --init timm/{config.backbone}.")
        default = timm.get_pretrained_cfg(config.backbone)
        size = default.input_size[1:] if default else (224, 224)
        spec = init.spec if init else ModelSpec(config.backbone, Preprocessing(size))
        spec = replace(spec, architecture=config.backbone, args={})

    require("in_chans" not in config.backbone_args, "The data sets the channels. For grey, use --pixels.channels 1.")
    args = spec.args | config.backbone_args
    if config.patch_size and "patch" in spec.architecture:
        args["patch_size"] = config.patch_size
    if config.window_size and "window" in spec.architecture:
        args["window_size"] = config.window_size
    size = to_2tuple(config.image_size or spec.image_size)
    # Thumbnails have no margin to spare. Training crops keep the picture's shape, so evaluation does too.
    crop_pct = 1.0 if max(size) <= THUMBNAIL_SIDE else spec.preprocessing.crop_pct
    preprocessing = replace(spec.preprocessing, size=size, crop_pct=crop_pct, squash=False, interpolation="bicubic")
    return replace(spec, args=args, preprocessing=preprocessing)


def new_model(spec: ModelSpec, config: TrainConfig) -> Model:
    """With random weights that depend on --seed alone."""
    torch.manual_seed(config.seed)
    args: dict[str, Any] = {}
    # timm's Swins drop paths unless told not to, and some CNNs do not know the argument.
    if config.drop_path or spec.is_swin:
        args["drop_path_rate"] = config.drop_path
    if config.early_sizes and spec.takes_any_size:
        args["dynamic_img_size"] = True
    return Model(spec, build(spec, **args))
