"""What the loader hands to the trainer, and the trainer to an objective."""

from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

import torch
from torch import Tensor


class Undecoded(Protocol):
    """The rows of a batch that were left for the device to decode."""

    data: Tensor

    def __call__(self, images: Tensor) -> None: ...


@dataclass(frozen=True)
class Batch:
    """Some rows of a step's global batch, or the next images of a source in inference."""

    images: Tensor  # (B, C, H, W): 0 to 255 from the loader, and normalised by the time an objective sees it
    targets: Tensor  # (B, classes): the weight of each class, all zero for an image without a label
    seeds: Tensor  # (B,) int64, kept on the host: the root of a sample's random choices. In inference, its position
    paths: list[str] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)  # path to reason
    step: int = 0  # the step whose views these are
    first_row: int = 0  # where this microbatch starts in the global batch
    positions: list[int] = field(default_factory=list)  # in training: counted through the samplers' sources
    teacher_logits: Tensor | None = None
    teacher_features: Tensor | None = None  # (B, width)
    undecoded: Undecoded | None = None

    def __len__(self) -> int:
        return len(self.images)

    def to(self, device: torch.device) -> Self:
        images, targets = (part.to(device, non_blocking=True) for part in (self.images, self.targets))
        if self.undecoded:
            self.undecoded(images)
        return replace(self, images=images, targets=targets, undecoded=None)

    def share_memory(self) -> Self:
        for part in (self.images, self.targets, self.seeds):
            part.share_memory_()
        if self.undecoded:
            self.undecoded.data.share_memory_()
        return self

    def pin_memory(self) -> Self:
        return replace(self, images=self.images.pin_memory(), targets=self.targets.pin_memory())

    def device_seeds(self) -> Tensor:
        return self.seeds.to(self.images.device, non_blocking=True)


Batches = Generator[Batch, None, None]  # closing it stops its workers
