"""Resuming and the teacher cache rely on a step's batch never changing. If it must, raise the cache's version."""

import hashlib
from pathlib import Path

import torch

from maekit.common.rng import purpose, uniform
from maekit.data.augment.augmenter import AugmentConfig, Augmenter, Normaliser
from maekit.data.images.preprocessing import Preprocessing
from maekit.data.loading.loader import TrainLoader
from maekit.data.loading.sampler import Sampler
from maekit.data.loading.views import CropConfig
from maekit.data.sources.sources import Sources

SEED = 8


def checksum(*tensors):
    return hashlib.sha256(repr([tensor.long().tolist() for tensor in tensors]).encode()).hexdigest()[:16]


def test_an_augmented_batch_is_the_released_one():
    source = Sources().open(str(Path(__file__).parent / "formats/1/shards"))
    sampler = Sampler(source, 32, SEED, {"blue": 0, "red": 1}, repeats=2)
    batch = TrainLoader([sampler], Preprocessing((8, 8)), CropConfig(), 2, SEED).build((5, slice(0, 32)))
    mask = uniform(batch.seeds, 16, purpose("mask")).argsort(dim=1)
    loaded = checksum(batch.images, batch.targets, batch.seeds, mask)

    normaliser = Normaliser([0.4, 0.5, 0.6], [0.2, 0.25, 0.3], torch.device("cpu"))
    batch = Augmenter(AugmentConfig(operations=4, erase=0.25, mixup=0.8, cutmix=1.0), normaliser)(batch)
    # Rounded, as processors differ in the last bits. With this seed, no value is within 1e-4 of a tie.
    values = torch.cat([batch.images.flatten() * 3, batch.targets.flatten() * 97]) + 0.123
    assert (loaded, checksum(values.round())) == ("c88b07d8d67c90ad", "cb7268dfa6812b65")
