"""The settings of every command that runs a model over images."""

from dataclasses import dataclass, field

import numpy as np

from maekit.common.errors import require, require_positive
from maekit.common.settings import EXECUTION, LOCATION, MAIN, Given
from maekit.data.loading.pixels import PixelConfig
from maekit.data.sources.options import SourceOptions
from maekit.runtime.config import DeviceConfig


@dataclass(frozen=True, kw_only=True)
class InferenceConfig(DeviceConfig):
    model: Given = field(metadata=MAIN | LOCATION)
    """A run folder, a model folder, a checkpoint file or a Hub id."""
    data: Given = field(metadata=MAIN | LOCATION)
    """Shards, an image folder, one image, a label table, a URL or a Hugging Face data set."""
    batch_size: int | None = field(default=None, metadata=EXECUTION)
    """Images per device at a time. By default, what suits the device."""
    image_size: int | tuple[int, int] | None = None
    """Run the model at another size: one side, or [height,width]."""
    pixels: PixelConfig = field(default_factory=PixelConfig)
    source: SourceOptions = field(default_factory=SourceOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "batch_size")
        require(not self.image_size or np.min(self.image_size) > 0, "--image_size must be positive.")
