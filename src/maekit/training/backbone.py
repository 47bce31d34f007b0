"""The model that a run starts from: what the settings say, on top of what `--init` brings."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import timm
import torch
from timm.layers import to_2tuple

from maekit.common.errors import MaekitError, require
from maekit.data.sources.source import Source
from maekit.models.adapt import transfer
from maekit.models.checkpoint import tensor_bytes
from maekit.models.load import load_model
from maekit.models.spec import Model, ModelSpec, build, require_architecture
from maekit.training.config import SMALL_SIDE, TrainConfig, has_small_images


@dataclass(frozen=True)
class StartingModel:
    model: Model
    init: Model | None
    notes: list[str]  # what is new or adapted


def starting_model(
    config: TrainConfig, for_stage: Callable[[ModelSpec, Model | None], ModelSpec], *, keep_head: bool = True
) -> StartingModel:
    """`for_stage` adds the head or decoder settings, and refuses a backbone that the stage cannot train."""
    init = None if config.init is None else load_model(config.init)
    spec = for_stage(_backbone_spec(config, init), init)
    torch.manual_seed(config.seed)
    # timm's Swins drop paths unless told not to, and some CNNs do not know the argument.
    args: dict[str, Any] = {"drop_path_rate": config.drop_path} if config.drop_path or spec.is_swin else {}
    if config.early_sizes:
        require(spec.is_plain_vit or spec.is_distilled, "--early_sizes is for ViT and DeiT.")
        args["dynamic_img_size"] = True
    model = Model(spec, build(spec, **args))
    return StartingModel(model, init, transfer(init, model, str(config.init), keep_head=keep_head) if init else [])


def _backbone_spec(config: TrainConfig, init: Model | None) -> ModelSpec:
    if init and config.backbone in (None, init.spec.architecture):
        spec = init.spec
    elif config.backbone is None:
        raise MaekitError("Name a --backbone, weights to start from with --init, or a recipe with --config.")
    else:
        require_architecture(config.backbone)
        if "." in config.backbone:
            raise MaekitError(f"--backbone takes an architecture. For its weights, use --init timm/{config.backbone}.")
        default = timm.get_pretrained_cfg(config.backbone)
        spec = init.spec if init else ModelSpec(config.backbone, default.input_size[1:] if default else (224, 224))
        spec = replace(spec, architecture=config.backbone, args={})

    args = spec.args | config.backbone_args
    if config.patch_size and "patch" in spec.architecture:
        args["patch_size"] = config.patch_size
    if config.window_size and "window" in spec.architecture:
        args["window_size"] = config.window_size
    size = to_2tuple(config.image_size or spec.image_size)
    # Thumbnails have no margin to spare. Training crops keep the picture's shape, so evaluation does too.
    crop_pct = 1.0 if max(size) <= SMALL_SIDE else spec.crop_pct
    return replace(spec, args=args, image_size=size, crop_pct=crop_pct, squash=False, interpolation="bicubic")


def suits_tiny32(config: TrainConfig, source: Source) -> bool:
    """Whether the images are thumbnails, and so is the input of any starting weights."""
    return has_small_images(source) and (not config.init or max(load_model(config.init).spec.image_size) <= SMALL_SIDE)


def weights_checksum(network: Any) -> str:
    crc = 0
    for tensor in network.state_dict().values():
        crc = zlib.crc32(tensor_bytes(tensor), crc)
    return f"{crc:08x}"
