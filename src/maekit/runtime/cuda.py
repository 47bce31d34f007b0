"""Speed-ups that only a CUDA device has."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from maekit.data.batch import Batch


@dataclass(frozen=True)
class GpuConfig:
    """Speed-ups for CUDA, which a CPU ignores. They are off until they have been measured on a GPU."""

    nvjpeg: bool = False
    """Decode plain JPEGs on the GPU, for machines with few cores. It needs the `nvjpeg` extra."""
    copy_stream: bool = False
    """Copy each batch to the GPU while it still computes the last one."""
    graphs: bool = False
    """Replay the compiled blocks as CUDA graphs, for small models that wait on kernel launches."""


def mover(device: torch.device, config: GpuConfig) -> Callable[[Batch], Batch]:
    if device.type == "cuda" and config.copy_stream:
        return partial(_copied_aside, torch.cuda.Stream(device))
    return lambda batch: batch.to(device)


def _copied_aside(stream: torch.cuda.Stream, batch: Batch) -> Batch:
    """The host runs ahead of the GPU, so this copy starts while the main stream is still on earlier work."""
    with torch.cuda.stream(stream):
        batch = batch.to(stream.device)
    main = torch.cuda.current_stream(stream.device)
    main.wait_stream(stream)
    for tensor in (batch.images, batch.targets):
        tensor.record_stream(main)  # or the next copy could take its memory too soon
    return batch
