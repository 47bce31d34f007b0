"""The settings of the commands that run a model over images."""

from dataclasses import dataclass, field

from maekit.common.errors import require_positive
from maekit.common.settings import MAIN
from maekit.data.sources.options import SourceOptions
from maekit.runtime.devices import DeviceConfig


@dataclass(frozen=True, kw_only=True)
class InferenceConfig(DeviceConfig):
    model: str = field(metadata=MAIN)
    """A run folder, a model folder, a checkpoint file or a Hub id."""
    data: str = field(metadata=MAIN)
    """Shards, an image folder, one image, a label table, a URL or a Hugging Face data set."""
    batch_size: int | None = None
    """Images per device at a time. By default, what suits the device."""
    source: SourceOptions = field(default_factory=SourceOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "batch_size")
