"""The peer for few labels: a plain timm fine-tune, with maekit's choice of precision, attention and allocator.

It is a program of its own, so that it is timed as a whole command: python -m benchmarks.timm_finetune --help
"""

import json
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from jsonargparse import auto_cli
from timm.data import ImageDataset, create_transform, resolve_model_data_config
from timm.models import load_checkpoint
from timm.scheduler import CosineLRScheduler
from torch.utils.data import DataLoader, RandomSampler

from maekit.runtime.host import keeping_freed_memory

BATCH = 32
_HEAD_SCALE = 10
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BF16 = DEVICE == "cuda" or torch.cpu._is_avx512_bf16_supported()


def finetune(weights: str, size: int, data: Path, lr: float, steps: int, out: Path, zero_head: bool = True) -> None:
    """Train on every label with AdamW, crops and flips, and save the last weights."""
    torch.manual_seed(0)
    timm.layers.set_fused_attn(DEVICE == "cuda")
    images = ImageDataset(str(data))
    model, view = _model(weights, size, len(images.reader.class_to_idx))
    images.transform = create_transform(**view, is_training=True, scale=(0.5, 1), color_jitter=None)
    head = set(model.get_classifier().parameters())
    if zero_head:  # as timm's --head-init-scale 0. A random head's gradients can spoil the features
        for parameter in head:
            torch.nn.init.zeros_(parameter)
    for module in model.modules():  # a few images would only disturb the statistics
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eval()
    body = [parameter for parameter in model.parameters() if parameter not in head]
    groups = [{"params": body}, {"params": [p for p in model.parameters() if p in head], "lr": _HEAD_SCALE * lr}]
    optimiser = torch.optim.AdamW(groups, lr, weight_decay=0.05, fused=True)
    schedule = CosineLRScheduler(optimiser, steps, warmup_t=steps // 10, warmup_lr_init=lr / 10)
    sampler = RandomSampler(images, num_samples=steps * BATCH)
    with keeping_freed_memory():
        for step, (pixels, labels) in enumerate(DataLoader(images, BATCH, sampler=sampler), 1):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=BF16):
                loss = F.cross_entropy(model(pixels.to(DEVICE)), labels.to(DEVICE), label_smoothing=0.1)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
            optimiser.zero_grad()
            schedule.step(step)
    out.parent.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), out)


@torch.no_grad()
def top1(weights: str, size: int, trained: Path, data: Path) -> float:
    """The score is kept beside the weights, so that a benchmark can go on where it stopped."""
    stored = trained.with_suffix(f".{data.name}.json")
    if not stored.exists():
        images = ImageDataset(str(data))
        model, view = _model(weights, size, len(images.reader.class_to_idx))
        load_checkpoint(model.eval(), str(trained))
        images.transform = create_transform(**view)
        right = sum(int((model(x.to(DEVICE)).argmax(1).cpu() == y).sum()) for x, y in DataLoader(images, BATCH))
        stored.write_text(json.dumps(100 * right / len(images)))
    return json.loads(stored.read_text())


def timm_name(weights: str) -> str:
    return f"local-dir:{weights}" if Path(weights).exists() else f"hf-hub:{weights}"


def _model(weights: str, size: int, classes: int) -> tuple[torch.nn.Module, dict]:
    name = timm_name(weights)
    sized = {"img_size": size} if timm.create_model(name).pretrained_cfg.get("fixed_input_size") else {}
    model = timm.create_model(name, pretrained=True, num_classes=classes, **sized)
    view = resolve_model_data_config(model) | {"input_size": (3, size, size)}
    return model.to(DEVICE, memory_format=torch.channels_last), view


if __name__ == "__main__":
    auto_cli(finetune, as_positional=False)
