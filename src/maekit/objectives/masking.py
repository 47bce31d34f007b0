"""What masked pretraining shares: cutting images into patches, choosing which to hide, and the pixel targets."""

from abc import abstractmethod
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from maekit.common.rng import purpose, uniform
from maekit.data.batch import Batch
from maekit.data.images.geometry import Size
from maekit.models.spec import Model, load_strictly
from maekit.objectives.objective import Objective

_MASK = purpose("mask")


def patchify(images: Tensor, patch: Size) -> Tensor:
    """(B, C, H, W) to (B, patches, patch height * patch width * C), patches in reading order."""
    squares = images.unflatten(3, (-1, patch[1])).unflatten(2, (-1, patch[0]))
    return squares.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)


def unpatchify(patches: Tensor, patch: Size, size: Size) -> Tensor:
    squares = patches.reshape(len(patches), size[0] // patch[0], size[1] // patch[1], *patch, -1)
    return squares.permute(0, 5, 1, 3, 2, 4).reshape(len(patches), -1, *size)


def gather(tokens: Tensor, indices: Tensor) -> Tensor:
    """(B, N, D) tokens at (B, K) indices to (B, K, D)."""
    return tokens.gather(1, indices[..., None].expand(-1, -1, tokens.shape[-1]))


def scatter(tokens: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    return tokens.scatter(1, indices[..., None].expand_as(values), values)


def patch_statistics(patches: Tensor) -> tuple[Tensor, Tensor]:
    """Each patch's own mean and standard deviation."""
    mean = patches.mean(dim=-1, keepdim=True)
    # Spelled out, as `Tensor.var` is several times slower on a CPU.
    variance = (patches - mean).square().sum(dim=-1, keepdim=True) / (patches.shape[-1] - 1)
    return mean, (variance + 1e-6).sqrt()


class MaskedObjective(Objective):
    """Hides a random part of the patches and predicts their pixels from the rest."""

    method: ClassVar[str]  # its name in a model folder
    decoder: nn.Module
    patch: Size
    normalise_targets: bool

    @classmethod
    @abstractmethod
    def from_spec(cls, model: Model, mask_ratio: float) -> Self:
        """With a new decoder, of the shape that the model's spec describes."""

    @abstractmethod
    def visible_count(self, patch_count: int) -> int:
        """How many of an image's patches the encoder sees."""

    @abstractmethod
    def predict(self, images: Tensor, patches: Tensor, visible: Tensor, hidden: Tensor) -> Tensor:
        """The (B, hidden, pixels) predictions, from the patches at the `visible` indices alone."""

    def extra_weights(self) -> dict[str, Tensor]:
        return self.decoder.state_dict()

    def load_decoder(self, weights: dict[str, Tensor]) -> None:
        load_strictly(self.decoder, weights, "The stored decoder")

    def draw_mask(self, batch: Batch, patch_count: int) -> tuple[Tensor, Tensor]:
        """Indices of the visible and of the hidden patches, both in random order."""
        order = uniform(batch.device_seeds(), patch_count, _MASK).argsort(dim=1, stable=True)
        visible = self.visible_count(patch_count)
        return order[:, :visible], order[:, visible:]

    def targets(self, patches: Tensor, hidden: Tensor) -> Tensor:
        pixels = gather(patches, hidden)
        if not self.normalise_targets:
            return pixels
        mean, deviation = patch_statistics(pixels)
        return (pixels - mean) / deviation

    @torch.no_grad()
    def reconstruct(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The images with their hidden patches as NaN, and with those patches predicted."""
        patches = patchify(batch.images, self.patch)
        visible, hidden = self.draw_mask(batch, patches.shape[1])
        predicted = self.predict(batch.images, patches, visible, hidden).float()
        if self.normalise_targets:  # the model never learns a patch's brightness and contrast, so borrow the true ones
            mean, deviation = patch_statistics(gather(patches, hidden))
            predicted = predicted * deviation + mean
        size = (batch.images.shape[2], batch.images.shape[3])
        masked = scatter(patches, hidden, torch.full_like(predicted, torch.nan))
        return unpatchify(masked, self.patch, size), unpatchify(scatter(patches, hidden, predicted), self.patch, size)
