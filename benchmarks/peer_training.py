"""The pipeline that a competent user writes without maekit: transformers' ViTMAE, then a timm loop with AdamW.

It has every speed-up that we found for it: bf16, the device's quicker attention, compiled blocks, fused AdamW, and
images decoded once and held in memory. maekit only renames the encoder's tensors and supplies the position table.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, Mixup, create_transform
from timm.data.random_erasing import RandomErasing
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from torch import Tensor

from benchmarks.race import DEVICE, ON_GPU, compile_layers
from benchmarks.step import SMALL_VIT, SMALL_VIT_MAE
from maekit.models.load import load_model
from maekit.objectives.mae.positions import sincos_table

PRETRAINING_BATCH, FINETUNING_BATCH = 256, 128
_MEAN, _STD = (255 * torch.tensor(values).view(3, 1, 1) for values in (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD))


@dataclass(frozen=True)
class Augmentation:
    rand_augment: str | None = None
    mix_and_erase: bool = False
    drop_path: float = 0.0


AUGMENTATIONS = {
    "crops": Augmentation(),
    "randaugment": Augmentation("rand-m7-mstd0.5-inc1", drop_path=0.1),
    "heavy": Augmentation("rand-m9-mstd0.5-inc1", mix_and_erase=True, drop_path=0.1),
}


def pretraining(images: Path, lr: float, steps: int) -> tuple[Any, Iterator[None]]:
    """The model, and an iterator that takes one step at a time."""
    torch.manual_seed(0)
    attention = "sdpa" if ON_GPU else "eager"
    config = transformers.ViTMAEConfig(norm_pix_loss=True, attn_implementation=attention, **SMALL_VIT_MAE)
    model = transformers.ViTMAEForPreTraining(config)
    for table in (model.vit.embeddings.position_embeddings, model.decoder.decoder_pos_embed):
        table.data.copy_(sincos_table((8, 8), table.shape[-1]))  # transformers leaves them at zero
    optimiser = create_optimizer_v2(model.to(DEVICE), "adamw", lr, 0.05, betas=(0.9, 0.95), fused=True)
    batches = _batches(images, PRETRAINING_BATCH, None)
    return model, _steps(model, optimiser, steps, lambda: model(pixel_values=next(batches)[0]).loss)


def finetuning(
    images: Path, encoder: Path | None, lr: float, layer_decay: float, augmentation: str, steps: int
) -> tuple[Any, Iterator[None]]:
    torch.manual_seed(0)
    timm.layers.set_fused_attn(ON_GPU)
    augment = AUGMENTATIONS[augmentation]
    model = classifier(drop_path_rate=augment.drop_path)
    if encoder:  # mean pooling has a norm of its own, and the head is new
        model.load_state_dict(load_model(str(encoder)).network.state_dict(), strict=False)
    optimiser = create_optimizer_v2(model, "adamw", lr, 0.05, layer_decay=layer_decay, fused=True)
    batches = _batches(images, FINETUNING_BATCH, augment.rand_augment)
    erase, mix = RandomErasing(0.25, mode="pixel", device=DEVICE), Mixup(0.8, 1.0, label_smoothing=0, num_classes=10)

    def loss() -> Tensor:
        pixels, labels = next(batches)
        if augment.mix_and_erase:
            pixels, labels = mix(erase(pixels), labels)
        return torch.nn.functional.cross_entropy(model(pixels), labels, label_smoothing=0.1)

    return model, _steps(model, optimiser, steps, loss)


def classifier(**arguments: Any) -> Any:
    shape = {"img_size": 32, "num_classes": 10, "global_pool": "avg", **SMALL_VIT}
    return timm.create_model("vit_tiny_patch16_224", **shape, **arguments).to(DEVICE)


@torch.no_grad()
def top1(model: Any, images: Path) -> float:
    pictures, labels = _read(images)
    transform = create_transform(32, crop_pct=1.0, use_prefetcher=True)
    pixels = _normalised([transform(picture) for picture in pictures])
    with torch.autocast(DEVICE.type, torch.bfloat16), torch.compiler.set_stance("force_eager"):
        guesses = torch.cat([model.eval()(part).argmax(dim=1).cpu() for part in pixels.split(100)])
    return 100 * (guesses == labels).double().mean().item()


def _steps(model: Any, optimiser: Any, steps: int, loss: Callable[[], Tensor]) -> Iterator[None]:
    compile_layers(model.train())
    schedule = CosineLRScheduler(optimiser, steps, warmup_t=steps // 10, warmup_lr_init=1e-6, t_in_epochs=False)
    for step in range(steps):
        schedule.step_update(step)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            value = loss()
        value.backward()
        optimiser.step()
        optimiser.zero_grad()
        yield


def _batches(images: Path, size: int, rand_augment: str | None) -> Iterator[tuple[Tensor, Tensor]]:
    pictures, labels = _read(images)
    transform = create_transform(
        32,
        is_training=True,
        scale=(0.6, 1),
        color_jitter=0,
        auto_augment=rand_augment,
        interpolation="bicubic",
        use_prefetcher=True,
    )
    for _ in itertools.count():
        for rows in torch.randperm(len(labels)).split(size):
            if len(rows) == size:
                yield _normalised([transform(pictures[row]) for row in rows.tolist()]), labels[rows].to(DEVICE)


def _read(images: Path) -> tuple[list[Image.Image], Tensor]:
    files, classes = sorted(images.glob("*/*")), sorted(folder.name for folder in images.iterdir())
    labels = torch.tensor([classes.index(file.parent.name) for file in files])
    return [Image.open(file).convert("RGB") for file in files], labels


def _normalised(pixels: list[Any]) -> Tensor:
    return ((torch.utils.data.default_collate(pixels) - _MEAN) / _STD).to(DEVICE)
