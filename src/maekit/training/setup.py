"""What the trainer works out before the first step: the schedule, the loader, and how the model lies on its device."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from maekit.common.errors import MaekitError, require
from maekit.data.images.geometry import Size
from maekit.data.loading.device_decode import require_device_decoder
from maekit.data.loading.loader import TrainLoader
from maekit.objectives.drop_path import skip_dropped_paths
from maekit.objectives.objective import Objective
from maekit.runtime.devices import Runtime
from maekit.runtime.host import tf32_products
from maekit.training.compilation import WORK_PER_MINUTE, should_compile, transformer_blocks
from maekit.training.method import Method
from maekit.training.microbatches import largest_microbatch, split_batch
from maekit.training.optim.schedule import Schedule


@dataclass(frozen=True)
class Placement:
    microbatches: list[slice]  # this process's rows of the global batch
    precision: str
    compiled: bool
    cuda_graphs: bool
    copy_stream: torch.cuda.Stream | None


def make_schedule(method: Method) -> Schedule:
    config = method.config
    steps_per_epoch = method.samplers[-1].steps_per_epoch
    epochs = 1 if config.epochs is None else config.epochs  # --minutes sets its length later
    steps = config.steps or math.ceil(epochs * steps_per_epoch * (1 - 1e-12))
    return Schedule(config.optim, sum(sampler.rows for sampler in method.samplers), steps, steps_per_epoch)


def make_loader(method: Method, steps: int) -> TrainLoader:
    config, spec = method.config, method.objective.spec
    heights = config.early_sizes if spec.takes_any_size else ()
    early_sizes = [
        (steps * phase // (len(heights) + 1), _whole_patches(method.objective, height))
        for phase, height in enumerate(heights, 1)
    ]
    nvjpeg = method.runtime.on_gpu and config.gpu.nvjpeg and spec.preprocessing.is_8_bit_rgb and not config.crop.turn
    if nvjpeg:
        require_device_decoder()
    return TrainLoader(
        method.samplers,
        spec.preprocessing,
        config.crop,
        len(spec.classes),
        config.seed,
        early_sizes,
        method.replayed_steps,
        decode_on_device=nvjpeg,
    )


def place_on_device(method: Method, schedule: Schedule) -> Placement:
    config, runtime = method.config, method.runtime
    objective = method.objective.to(runtime.device).train()
    runtime.choose_kernels(objective, training=True)
    if runtime.on_gpu:
        runtime.exit_stack.enter_context(tf32_products())
    if config.activation_checkpointing:
        _recompute_activations(objective)
    limit = config.device_batch_size or largest_microbatch(objective, runtime)
    microbatches = split_batch(schedule.batch_size, runtime.rank, runtime.world_size, limit)
    if config.skip_dropped_paths:
        skip_dropped_paths(objective.network)

    work = schedule.steps * schedule.batch_size * method.model.parameter_count / runtime.world_size
    if config.is_timed:
        work = (config.minutes or 0) * WORK_PER_MINUTE[runtime.device.type]
    image_sizes = 1 + len(set(config.early_sizes))  # each is compiled on its own
    graphs = runtime.on_gpu and config.gpu.graphs
    compiled = bool(transformer_blocks(objective)) and should_compile(config.compile, work / image_sizes, runtime)
    # A replay would overwrite the gradients that earlier microbatches left.
    require(not graphs or (compiled and len(microbatches) == 1), "--gpu.graphs needs --compile, and no accumulation.")
    stream = torch.cuda.Stream(runtime.device) if runtime.on_gpu and config.gpu.copy_stream else None
    return Placement(microbatches, runtime.training_precision(objective), compiled, graphs, stream)


def share_between_processes(objective: Objective, runtime: Runtime) -> Any:
    if runtime.world_size == 1:
        return objective
    # DDP reorders its buckets after the first step unless it looks for unused parameters. With three processes or
    # more that changes the order of the sums, and a resumed run would differ in its last bits.
    return DistributedDataParallel(
        objective,
        device_ids=[runtime.device] if runtime.on_gpu else None,
        broadcast_buffers=False,
        gradient_as_bucket_view=True,
        find_unused_parameters=not runtime.on_gpu and runtime.world_size > 2,
    )


def _whole_patches(objective: Objective, height: int) -> Size:
    """The model's input, shrunk to about that height."""
    full_height, full_width = objective.spec.image_size
    patch = objective.network.patch_embed.patch_size[0]
    height = min(height, full_height)
    width = full_width * height / full_height
    return max(2, round(height / patch)) * patch, max(2, round(width / patch)) * patch


def _recompute_activations(objective: Objective) -> None:
    modules: list[Any] = [module for module in objective.children() if hasattr(module, "set_grad_checkpointing")]
    try:
        for module in modules:
            module.set_grad_checkpointing(True)
    except AssertionError:
        raise MaekitError("timm has no --activation_checkpointing for this backbone.") from None
