"""What happens to a batch on the device: RandAugment, normalisation, erasing, then mixup or CutMix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from scipy.special import betaincinv
from torch import Tensor

from maekit.common.errors import require
from maekit.common.rng import normal, purpose, uniform
from maekit.data.augment.randaugment import rand_augment
from maekit.data.batch import Batch

_ERASE, _NOISE, _MIX = purpose("erase"), purpose("noise"), purpose("mix")
_NOISE_TILE = 32


@dataclass(frozen=True)
class AugmentConfig:
    """Augmentation beyond the crop. Zero turns each kind off."""

    operations: int = 0
    """RandAugment operations per image."""
    magnitude: float = 9.0
    """RandAugment strength, from 0 to 10."""
    erase: float = 0.0
    """The share of images with a random patch erased."""
    mixup: float = 0.0
    """Mixup's alpha."""
    cutmix: float = 0.0
    """CutMix's alpha. With mixup on too, each pair of images gets one or the other."""
    repeats: int = 1
    """How many differently augmented views of each image a batch holds."""

    def __post_init__(self) -> None:
        require(min(self.operations, self.mixup, self.cutmix) >= 0, "--augment settings cannot be negative.")
        require(0 <= self.magnitude <= 10, "--augment.magnitude must be from 0 to 10.")
        require(0 <= self.erase <= 1, "--augment.erase must be from 0 to 1.")
        require(self.repeats >= 1, "--augment.repeats must be at least 1.")


class Normaliser:
    """Between pixels from 0 to 255 and a model's inputs."""

    def __init__(self, mean: Sequence[float], std: Sequence[float], device: torch.device) -> None:
        self.mean, self.std = (255 * torch.tensor(values, device=device).view(1, -1, 1, 1) for values in (mean, std))

    def __call__(self, pixels: Tensor) -> Tensor:
        return (_as_floats(pixels) - self.mean).div_(self.std)

    def undo(self, images: Tensor) -> Tensor:
        return images * self.std + self.mean


@dataclass(frozen=True)
class Augmenter:
    """From a batch of pixels to a model's inputs. Each row's seed decides what happens to it."""

    config: AugmentConfig
    normaliser: Normaliser

    def __call__(self, batch: Batch) -> Batch:
        config = self.config
        images = _as_floats(batch.images)  # which RandAugment changes in place
        targets = batch.targets.float()
        if config.operations:
            rand_augment(images, batch.seeds, config.operations, config.magnitude, self.normaliser.mean)
        images = self.normaliser(images)
        if config.erase:
            erase(images, batch.seeds, config.erase)
        if config.mixup or config.cutmix:
            images, targets = mix(images, targets, batch.seeds, config.mixup, config.cutmix)
        return replace(batch, images=images, targets=targets)


def erase(images: Tensor, seeds: Tensor, share: float) -> None:
    """Random erasing (Zhong et al., 2017), in place: noise over 2% to a third of the image."""
    draws = uniform(seeds, 5, _ERASE)
    chosen = (draws[:, 0] < share).nonzero()[:, 0]
    _, area, aspect, y, x = draws[chosen].unbind(1)
    channels, height, width = images.shape[1:]
    side, stretch = (height * width * (0.02 + area * (1 / 3 - 0.02))).sqrt(), 0.3 ** (aspect - 0.5)
    tall, wide = (side * stretch).clamp_max(height), (side / stretch).clamp_max(width)
    top, left = y * (height - tall), x * (width - wide)
    inside = _inside(torch.stack([top, top + tall, left, left + wide], dim=1).round(), images)
    rows, tile = chosen.to(images.device, non_blocking=True), _NOISE_TILE
    noise = normal(uniform(seeds[chosen].to(images.device, non_blocking=True), channels * tile**2, _NOISE))
    noise = noise.view(-1, channels, tile, tile).repeat(1, 1, -(-height // tile), -(-width // tile))
    images[rows] = torch.where(inside, noise[..., :height, :width], images[rows])


def mix(images: Tensor, targets: Tensor, seeds: Tensor, mixup: float, cutmix: float) -> tuple[Tensor, Tensor]:
    """Mix each row with its neighbour, so the result does not depend on how the batch is split among devices.

    The last row of an odd batch takes from the row before it.
    """
    count, (height, width) = len(images), images.shape[2:]
    rows = torch.arange(count)
    partners = torch.where(rows ^ 1 < count, rows ^ 1, (rows - 1).clamp_min(0)).to(images.device, non_blocking=True)
    kind, amount, y, x = uniform(seeds, 4, _MIX)[rows - rows % 2].unbind(1)  # a pair shares its draws
    cuts = kind < (0.5 if mixup and cutmix else float(cutmix > 0))
    alpha = torch.where(cuts, cutmix, mixup).double().numpy()
    taken = torch.from_numpy(betaincinv(alpha, alpha, amount.double().numpy())).float()

    half = taken.sqrt() * cuts / 2
    box = torch.stack([y - half, y + half, x - half, x + half], dim=1).clamp(0, 1)
    box = (box * torch.tensor([height, height, width, width])).round()
    box_share = (box[:, 1] - box[:, 0]) * (box[:, 3] - box[:, 2]) / (height * width)
    blend, share = torch.stack([taken * ~cuts, torch.where(cuts, box_share, taken)]).to(
        images.device, non_blocking=True
    )
    weights = _inside(box, images) + blend.view(-1, 1, 1, 1)
    return images.lerp(images[partners], weights), targets.lerp(targets[partners], share[:, None])


def _inside(boxes: Tensor, images: Tensor) -> Tensor:
    """(B, 4) boxes of top, bottom, left and right on the host, to a (B, 1, H, W) mask on the images' device."""
    top, bottom, left, right = boxes.to(images.device, non_blocking=True).view(-1, 4, 1, 1).split(1, dim=1)
    rows, columns = (torch.arange(side, device=images.device) for side in images.shape[2:])
    return ((rows[:, None] >= top) & (rows[:, None] < bottom)) & ((columns >= left) & (columns < right))


def _as_floats(pixels: Tensor) -> Tensor:
    return pixels.contiguous().float()
