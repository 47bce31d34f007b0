"""The settings that every training stage shares."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Literal

from maekit.common.errors import require, require_positive
from maekit.common.settings import EXECUTION, LOCATION, MAIN, Given
from maekit.data.loading.pixels import PixelConfig
from maekit.data.loading.views import CropConfig
from maekit.data.sources.options import SourceOptions
from maekit.data.sources.source import Source
from maekit.runtime.config import DeviceConfig
from maekit.training.gpu import GpuConfig
from maekit.training.inputs import Inputs
from maekit.training.optim.schedule import OptimConfig

_LARGEST_SIDE = 4096


@dataclass(frozen=True, kw_only=True)
class TrainConfig(DeviceConfig, ABC):
    data: Given | None = field(default=None, metadata=MAIN | LOCATION)
    """Shards, an image folder, a label table, a URL or a Hugging Face data set."""
    out: Given | None = field(default=None, metadata=MAIN | EXECUTION)
    """The run folder; runs/STAGE by default. The same command resumes it."""
    init: Given | None = field(default=None, metadata=MAIN | LOCATION)
    """Weights to start from: a run folder, a model folder, a checkpoint file or a Hub id."""
    config: str | None = field(default=None, metadata=MAIN | EXECUTION)
    """A shipped recipe's name, or a YAML file. Flags beat it. By default, a recipe that suits the data."""
    epochs: float | None = field(default=None, metadata=MAIN)
    """The length of the run, in passes over the data. By default, the recipe's."""
    minutes: float | None = field(default=None, metadata=MAIN)
    """The length of the whole command in wall time, instead of epochs. It is turned into steps once."""

    steps: int | None = None
    """The length of the run in optimiser steps, instead of epochs."""
    batch_size: int = 256
    """The global batch, over all devices and accumulation."""
    val: Given | None = field(default=None, metadata=LOCATION)
    """Images to validate on. By default the validation split of --data, if it has one."""
    validate_every: int | None = None
    """Steps between validations. By default ten in all, and at most one per epoch."""
    seed: int = 0
    """Decides the starting weights, the order of the images, crops, masks and augmentation."""

    backbone: str | None = None
    """A timm architecture."""
    backbone_args: dict[str, Any] = field(default_factory=dict)
    """Arguments for timm, as in --backbone_args.depth 6."""
    image_size: int | tuple[int, int] | None = None
    """The model's input in pixels: one side, or [height,width]."""
    patch_size: int | None = None
    """The side of a ViT's or Swin's patches, in pixels."""
    window_size: int | None = None
    """The side of Swin's attention window, in patches."""
    early_sizes: tuple[int, ...] = ()
    """Progressive resolution for a ViT: image heights for equal parts of the run, before a last part at full size."""
    drop_path: float = 0.0
    """Stochastic depth: how often the last block's paths are dropped. Earlier blocks drop fewer."""
    skip_dropped_paths: bool = False
    """In a ViT, drop a fixed share of each batch from each path, and do not compute it."""
    ema: float | None = None
    """The decay of a moving average of the weights, which is then what is validated and saved."""

    device_batch_size: int | None = field(default=None, metadata=EXECUTION)
    """The most images on a device at once. By default, what fits."""
    activation_checkpointing: bool = field(default=False, metadata=EXECUTION)
    """Recompute activations in the backward pass: far less memory for about a third more time."""
    compile: bool | None = field(default=None, metadata=EXECUTION)
    """Compile the transformer blocks. By default, when the run is long enough to repay it."""
    max_unreadable: float | None = field(default=None, metadata=EXECUTION)
    """The share of unreadable images at which to stop. By default 1%, or ten files in a small set."""
    log_every: int | None = field(default=None, metadata=EXECUTION)
    """Steps between lines of metrics.jsonl. By default at most 50."""
    save_every: int | None = field(default=None, metadata=EXECUTION)
    """Steps between checkpoints."""
    save_minutes: float = field(default=10.0, metadata=EXECUTION)
    """Minutes between checkpoints, whatever the steps."""
    keep_checkpoints: int = field(default=3, metadata=EXECUTION)
    """How many of the newest checkpoints to keep."""
    tracker: Literal["tensorboard", "wandb", "mlflow"] | None = field(default=None, metadata=EXECUTION)
    """Also send the metrics there."""

    optim: OptimConfig = field(default_factory=OptimConfig)
    pixels: PixelConfig = field(default_factory=PixelConfig)
    crop: CropConfig = field(default_factory=CropConfig)
    source: SourceOptions = field(default_factory=SourceOptions)
    gpu: GpuConfig = field(default_factory=GpuConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "patch_size", "window_size", "minutes", "steps", "batch_size", "device_batch_size")
        require_positive(self, "validate_every", "log_every", "save_every", "save_minutes", "keep_checkpoints")
        require(self.epochs is None or self.epochs > 0 or self.takes_no_steps, "--epochs must be positive.")
        require(self.seed >= 0, "--seed cannot be negative.")
        require(self.ema is None or 0 < self.ema < 1, "--ema must be between 0 and 1, or null for none.")
        require(0 <= self.drop_path < 1, "--drop_path must be at least 0 and below 1.")
        sides = self.image_size if isinstance(self.image_size, tuple) else (self.image_size,)
        require(
            all(side is None or 0 < side <= _LARGEST_SIDE for side in (*sides, *self.early_sizes)),
            f"Image sizes must be from 1 to {_LARGEST_SIDE} pixels.",
        )

    @property
    def is_timed(self) -> bool:
        """Whether --minutes sets the length. --steps and --epochs beat it."""
        return self.minutes is not None and self.steps is None and self.epochs is None

    @property
    def takes_no_steps(self) -> bool:
        return False

    @abstractmethod
    def default_recipe(self, inputs: Inputs) -> str:
        """The name of the recipe to use when there is no --config."""

    def first_source(self, inputs: Inputs) -> Source | None:
        """The images that the default recipe is fitted to."""
        return None if self.data is None else inputs.sources.unlabelled(self.data)
