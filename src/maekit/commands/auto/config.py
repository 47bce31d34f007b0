"""The settings of `auto`."""

from dataclasses import dataclass, field
from typing import Literal

from maekit.common.errors import require, require_positive
from maekit.common.settings import EXECUTION, LOCATION, MAIN, Given
from maekit.data.sources.options import SourceOptions
from maekit.runtime.config import DeviceConfig


@dataclass(frozen=True, kw_only=True)
class AutoConfig(DeviceConfig):
    """Make the most accurate small classifier that fits in the time, from a few labels and any unlabelled images."""

    data: Given = field(metadata=MAIN | LOCATION)
    """The labelled images."""
    unlabeled: Given | None = field(default=None, metadata=MAIN | LOCATION)
    """Images without labels. By default, those of --data that have none."""
    minutes: float = field(default=10.0, metadata=MAIN)
    """The wall time of the whole command, downloads aside."""
    out: Given = field(default="runs/auto", metadata=MAIN | EXECUTION)
    """The folder for the model, the report and the runs behind them. The same command resumes it."""
    student: Given | None = field(default=None, metadata=MAIN | LOCATION)
    """The weights that the classifier starts from: a Hub id, or a run or model folder. By default ViT-Ti."""
    teacher: Given | None = field(default=None, metadata=LOCATION)
    """The encoder whose frozen features may teach it, such as a `mae` run of your own. By default DINOv2-S."""
    from_scratch: bool = field(default=False, metadata=MAIN)
    """Use no outside weights: pretrain on your images. Those of more than three bands get this by default."""
    backbone: Literal["vit", "swin"] = "vit"
    """The kind of model to train from scratch."""
    val: Given | None = field(default=None, metadata=LOCATION)
    """Images to compare the routes and score the model on. By default, cross-validation does that."""
    source: SourceOptions = field(default_factory=SourceOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "minutes")
        require(not (self.from_scratch and self.names_weights), "--from_scratch takes no --student or --teacher.")

    @property
    def names_weights(self) -> bool:
        return bool(self.student or self.teacher)
