"""Whatever leaves maekit is first run beside the model that it came from."""

import torch
from torch import Tensor

from maekit.common.errors import require
from maekit.models.spec import ModelSpec

_TOLERANCE = 1e-4


def trial_images(spec: ModelSpec, count: int) -> Tensor:
    return torch.randn(count, *spec.input_shape, generator=torch.Generator().manual_seed(count))


def require_same(copy: Tensor, source: Tensor, what: str) -> None:
    require(source.isfinite().all(), "The model's outputs are not finite. Its training must have diverged.")
    require(copy.shape == source.shape, f"{what} gives outputs of another shape than the model. Nothing was written.")
    gap = float((copy - source).abs().max() / source.abs().max().clamp_min(1))
    require(gap <= _TOLERANCE, f"{what} differs from the model by {gap:.1e}. Nothing was written.")
