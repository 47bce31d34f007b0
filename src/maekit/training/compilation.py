"""Compiling block by block. Equal blocks share a graph, so this takes seconds where a whole model takes minutes."""

import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from timm.layers import DropPath
from torch import nn

from maekit.common.errors import require
from maekit.objectives.drop_path import SkippingBlock, TensorDropPath
from maekit.runtime.devices import Runtime

_MAX_GRAPHS = 1024  # one for each kind of block, image size and size of microbatch
# Images times parameters, past which a process works long enough to repay compilation.
_WORTH_COMPILING = {"cpu": 2e11, "cuda": 2e13}
WORK_PER_MINUTE = {"cpu": 1e10, "cuda": 4e12}  # roughly


def should_compile(asked: bool | None, work: float, runtime: Runtime) -> bool:
    if asked is None:
        return work > _WORTH_COMPILING[runtime.device.type] and _can_compile(runtime)
    require(not asked or _can_compile(runtime), "--compile needs g++ and Python's headers, and on a GPU Triton.")
    return asked


def transformer_blocks(model: nn.Module) -> list[nn.Module]:
    return [part for part in model.modules() if type(part).__name__.endswith("Block") and hasattr(part, "attn")]


def compile_blocks(model: nn.Module, runtime: Runtime, cuda_graphs: bool = False) -> None:
    settings = torch._dynamo.config.patch(
        recompile_limit=_MAX_GRAPHS,
        accumulated_recompile_limit=_MAX_GRAPHS,
        optimize_ddp=False,  # gradients already cross between blocks, so it would only split each graph
    )
    runtime.exit_stack.enter_context(settings)
    options: dict[str, Any] = {"dynamic": False, "mode": "reduce-overhead" if cuda_graphs else None}
    for block in transformer_blocks(model):
        if isinstance(block, SkippingBlock):
            block.add_paths = torch.compile(block.add_paths, **options)  # type: ignore[method-assign]
            continue
        for name, child in block.named_children():
            if isinstance(child, DropPath):
                setattr(block, name, TensorDropPath(child.drop_prob, runtime.device))
        block.compile(**options)


def _can_compile(runtime: Runtime) -> bool:
    if not (shutil.which("g++") and Path(sysconfig.get_path("include"), "Python.h").exists()):
        return False
    if not runtime.on_gpu:
        return True
    return torch.cuda.get_device_capability(runtime.device)[0] >= 7 and find_spec("triton") is not None
