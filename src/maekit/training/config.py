"""The settings that every training stage shares."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from maekit.common.errors import UnreadableImage, require, require_positive
from maekit.data.images.decode import read_header
from maekit.data.loading.views import CropConfig
from maekit.data.sources.source import Source, SourceOptions, a_few_files
from maekit.training.trainer import LoopConfig

SMALL_SIDE = 64  # pixels; images up to this size count as thumbnails
_LARGEST_SIDE = 4096


@dataclass(frozen=True, kw_only=True)
class TrainConfig(LoopConfig):
    config: str | None = None
    """A shipped recipe's name, or a YAML file. Flags beat it. By default, a recipe that suits the data."""
    data: str | None = None
    """Shards, an image folder, a label table, a URL or a Hugging Face data set."""
    val: str | None = None
    """Images to validate on. By default the validation split of --data, if it has one."""
    out: str | None = None
    """The run folder; runs/STAGE by default. The same command resumes it."""
    backbone: str | None = None
    """A timm architecture."""
    backbone_args: dict[str, Any] = field(default_factory=dict)
    """Arguments for timm, as in --backbone_args.depth 6."""
    init: str | None = None
    """Weights to start from: a run folder, a model folder, a checkpoint file or a Hub id."""
    image_size: int | tuple[int, int] | None = None
    """One side, or [height,width]."""
    patch_size: int | None = None
    window_size: int | None = None
    """Swin's attention window."""
    drop_path: float = 0.0
    skip_dropped_paths: bool = False
    """In a ViT, drop a fixed share of each batch from each path, and do not compute it."""
    epochs: float | None = None
    steps: int | None = None
    """The length of the run in optimiser steps, instead of epochs."""
    batch_size: int = 256
    """The global batch, over all devices and accumulation."""
    device_batch_size: int | None = None
    """The most images on a device at once. By default, what fits."""
    early_sizes: tuple[int, ...] = ()
    """Progressive resolution for a ViT: image heights for equal parts of the run, before a last part at full size."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass: far less memory for about a third more time."""
    compile: bool | None = None
    """Compile the transformer blocks. By default, when the run is long enough to repay it."""
    validate_every: int | None = None
    """Steps between validations. By default ten in all, and at most one per epoch."""
    max_unreadable: float | None = None
    """The share of unreadable images at which to stop. By default 1%, or ten files in a small set."""
    crop: CropConfig = field(default_factory=CropConfig)
    source: SourceOptions = field(default_factory=SourceOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "patch_size", "window_size", "epochs", "steps", "batch_size")
        require_positive(self, "device_batch_size", "validate_every")
        require(0 <= self.drop_path < 1, "--drop_path must be at least 0 and below 1.")
        sides = self.image_size if isinstance(self.image_size, tuple) else (self.image_size,)
        require(
            all(side is None or 0 < side <= _LARGEST_SIDE for side in (*sides, *self.early_sizes)),
            f"Image sizes must be from 1 to {_LARGEST_SIDE} pixels.",
        )


def has_small_images(source: Source) -> bool:
    """Whether the source's first images are thumbnails, which the `tiny32` recipes suit."""
    sides = []
    for data in a_few_files(source.shards[0], 16):
        with suppress(UnreadableImage):
            sides.append(max(read_header(data).size))
    return bool(sides) and sorted(sides)[len(sides) // 2] <= SMALL_SIDE
