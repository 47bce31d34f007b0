"""Speed-ups that only a CUDA device has."""

from dataclasses import dataclass, field

import torch

from maekit.common.settings import EXECUTION
from maekit.data.batch import Batch


@dataclass(frozen=True)
class GpuConfig:
    """Speed-ups for CUDA. They are off until they have been measured on a GPU."""

    nvjpeg: bool = field(default=False, metadata=EXECUTION)
    """Decode plain JPEGs on the GPU, for machines with few cores. It needs the `nvjpeg` extra."""
    copy_stream: bool = field(default=False, metadata=EXECUTION)
    """Copy each batch to the GPU while it still computes the last one."""
    graphs: bool = field(default=False, metadata=EXECUTION)
    """Replay the compiled blocks as CUDA graphs, for small models that wait on kernel launches."""


def to_device(batch: Batch, device: torch.device, stream: torch.cuda.Stream | None) -> Batch:
    """The host runs ahead of the GPU, so a copy on its own stream starts while the main one is on earlier work."""
    if stream is None:
        return batch.to(device)
    with torch.cuda.stream(stream):
        batch = batch.to(device)
    main = torch.cuda.current_stream(device)
    main.wait_stream(stream)
    for tensor in (batch.images, batch.targets):
        tensor.record_stream(main)  # or the next copy could take its memory too soon
    return batch
