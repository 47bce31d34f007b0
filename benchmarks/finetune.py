"""Fine-tuning from JPEG files to the optimiser step, with heavy augmentation and EMA, against a timm loop."""

import itertools
from functools import partial
from pathlib import Path

import torch

from benchmarks.race import DEVICE, ON_GPU, Round, compile_layers, lasting_runtime, race
from benchmarks.step import Step, new_model
from maekit.data.augment.augmenter import AugmentConfig, Augmenter, Normaliser
from maekit.data.images.preprocessing import Preprocessing
from maekit.data.loading.loader import TrainLoader
from maekit.data.loading.sampler import Sampler
from maekit.data.loading.views import CropConfig
from maekit.data.sources.sources import Sources
from maekit.models.spec import ModelSpec, build
from maekit.objectives.classification import Classification, LabelLoss

_CLASSES = tuple(map(str, range(1000)))
_VIT_SMALL = ModelSpec("vit_small_patch16_224", Preprocessing((224, 224)), classes=_CLASSES)
_VIT_32 = ModelSpec(
    "vit_tiny_patch16_224",
    Preprocessing((32, 32)),
    {"patch_size": 4, "embed_dim": 128, "depth": 6, "num_heads": 4},
    classes=_CLASSES[:10],
)
_ROUNDS = ((128, 10), (1024, 10)) if ON_GPU else ((32, 1), (128, 8))  # each case's batch and steps


def main(photos: Path, thumbnails: Path, rounds: int = 5) -> None:
    """Time fine-tuning against timm's create_loader, Mixup and ModelEmaV3.

    Args:
        photos: A folder of labelled full-size JPEGs.
        thumbnails: Up to ten class folders of 32-pixel JPEGs.
    """
    cases = {
        "ViT-S, 224 px": (_VIT_SMALL, photos, *_ROUNDS[0]),
        "ViT of width 128, 32 px": (_VIT_32, thumbnails, *_ROUNDS[1]),
    }
    for title, case in cases.items():
        contenders = {"maekit": partial(ours, *case)}
        for fused, compiled, workers in ((True, False, 0), (True, True, 0), (False, True, 0), (False, True, 1)):
            workers = 15 if ON_GPU else workers
            name = f"timm, {'fused' if fused else 'matmul'} attention, {workers} worker(s)" + ", compiled" * compiled
            contenders[name] = partial(peer, *case, fused, compiled, workers)
        race(title, contenders, rounds)


def ours(spec: ModelSpec, folder: Path, batch_size: int, steps: int) -> Round:
    runtime, source = lasting_runtime(), Sources().open(str(folder))
    objective = Classification(new_model(spec, drop_path_rate=0.1), LabelLoss(smoothing=0.1))
    step = Step(objective, runtime, compiled=True, ema=0.9998)
    sampler = Sampler(source, batch_size, 0, {name: index for index, name in enumerate(source.label_counts.classes)})
    batches = TrainLoader([sampler], spec.preprocessing, CropConfig(0.08), len(spec.classes), 0)
    loaded = batches.load(range(10**9), [slice(0, batch_size)], runtime.workers, ON_GPU)
    augment = Augmenter(
        AugmentConfig(2, 9, 0.25, 0.8, 1.0), Normaliser(spec.preprocessing.mean, spec.preprocessing.std, DEVICE)
    )

    def run() -> int:
        for batch in itertools.islice(loaded, steps):
            step(augment(batch.to(DEVICE)))
        return steps * batch_size

    return run


def peer(
    spec: ModelSpec, folder: Path, batch_size: int, steps: int, fused: bool, compiled: bool, workers: int
) -> Round:
    from timm.data import FastCollateMixup, ImageDataset, create_loader
    from timm.layers import set_fused_attn
    from timm.loss import SoftTargetCrossEntropy
    from timm.utils import ModelEmaV3

    set_fused_attn(fused)
    model = build(spec, drop_path_rate=0.1).to(DEVICE)
    average, optimiser = ModelEmaV3(model, 0.9998), torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    if compiled:
        compile_layers(model)
    loader = create_loader(
        ImageDataset(str(folder)),
        (3, *spec.image_size),
        batch_size,
        is_training=True,
        re_prob=0.25,
        re_mode="pixel",
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        collate_fn=FastCollateMixup(0.8, 1.0, label_smoothing=0.1, num_classes=len(spec.classes)),
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=ON_GPU,
        device=DEVICE,
    )
    loaded, criterion = enumerate(batch for _ in itertools.count() for batch in loader), SoftTargetCrossEntropy()

    def run() -> int:
        for step, (images, targets) in itertools.islice(loaded, steps):
            with torch.autocast(DEVICE.type, torch.bfloat16):
                loss = criterion(model(images), targets)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            average.update(model, step)
        return steps * batch_size

    return run
