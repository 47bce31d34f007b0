"""224-pixel random crops from shards on one core, against webdataset with Pillow. Both read the same shards."""

import io
import itertools
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import tifffile
import torch

import maekit
from benchmarks.race import Round, race
from maekit.data.augment.augmenter import AugmentConfig, Augmenter, Normaliser
from maekit.data.images.preprocessing import Preprocessing
from maekit.data.loading.loader import TrainLoader
from maekit.data.loading.pixels import PixelConfig, with_values_of_data
from maekit.data.loading.profile import Profile
from maekit.data.loading.sampler import Sampler
from maekit.data.loading.views import CropConfig
from maekit.data.sources.sources import Sources

_BATCH, _BATCHES_PER_ROUND = 48, 8
_PACKINGS = {
    "as they are": {},
    "--max_side 500 --quality 90": {"max_side": 500, "quality": 90},
    "--max_side 320": {"max_side": 320},
}


def main(photos: Path, rounds: int = 5) -> None:
    """Time the loader on photos as they are, packed smaller, and with heavy augmentation."""
    with tempfile.TemporaryDirectory() as scratch:
        packed = {
            name: maekit.shard(data=photos, out=tempfile.mkdtemp(dir=scratch), **flags)
            for name, flags in _PACKINGS.items()
        }
        for name, shards in packed.items():
            contenders = {
                "maekit": partial(ours, shards),
                "webdataset, float transforms": partial(peer, shards, "floats"),
                "webdataset, left as uint8": partial(peer, shards, "uint8"),
            }
            race(name, contenders, rounds)
        shards = packed["as they are"]
        contenders = {
            "maekit's worker": partial(ours, shards, min_scale=0.08),
            "maekit's worker, 3 repeats": partial(ours, shards, min_scale=0.08, repeats=3),
            "maekit, with the device's part on that core too": partial(ours, shards, min_scale=0.08, augmented=True),
            "webdataset and timm's RandAugment, left as uint8": partial(peer, shards, "heavy"),
        }
        race("heavy augmentation", contenders, rounds)


def ours(shards: Path, min_scale: float = 0.2, repeats: int = 1, augmented: bool = False) -> Round:
    torch.set_num_threads(1)
    sampler = Sampler(Sources().open(str(shards)), _BATCH, 0, repeats=repeats)
    batches: Any = TrainLoader([sampler], Preprocessing((224, 224)), CropConfig(min_scale), 0, 0).load(
        range(10**9), [slice(0, _BATCH)], 0
    )
    if augmented:
        batches = map(Augmenter(AugmentConfig(2, 9), Normaliser([0.45] * 3, [0.22] * 3, torch.device("cpu"))), batches)
    return lambda: sum(map(len, itertools.islice(batches, _BATCHES_PER_ROUND)))


def peer(shards: Path, kind: str) -> Round:
    import webdataset
    from PIL import Image
    from timm.data import create_transform
    from torchvision import transforms

    torch.set_num_threads(1)
    crop = transforms.RandomResizedCrop(224, (0.2, 1), interpolation=transforms.InterpolationMode.BICUBIC)
    finish = (
        [transforms.ToTensor(), transforms.Normalize(0.45, 0.22)] if kind == "floats" else [transforms.PILToTensor()]
    )
    transform = transforms.Compose([crop, transforms.RandomHorizontalFlip(), *finish])
    if kind == "heavy":
        policy = "rand-m9-mstd0.5-inc1"
        transform = create_transform(224, True, auto_augment=policy, interpolation="bicubic", use_prefetcher=True)
    samples = webdataset.WebDataset([str(tar) for tar in shards.glob("*.tar")], shardshuffle=False).repeat()
    images = iter(samples.map(lambda sample: transform(Image.open(io.BytesIO(sample["jpg"])).convert("RGB"))))
    collate = torch.utils.data.default_collate
    return lambda: sum(len(collate(list(itertools.islice(images, _BATCH)))) for _ in range(_BATCHES_PER_ROUND))


def bands(tiffs: Path, size: int = 64, rounds: int = 5) -> None:
    """Time random crops of a folder of many-band TIFFs on one core, against tifffile and torchvision."""
    contenders = {
        "maekit": partial(_our_bands, tiffs, size),
        "tifffile and torchvision": partial(_peer_bands, tiffs, size),
    }
    race(f"{size} px", contenders, rounds)


def _our_bands(tiffs: Path, size: int) -> Round:
    torch.set_num_threads(1)
    source = Sources().open(str(tiffs))
    preprocessing = with_values_of_data(Preprocessing((size, size)), Profile(source), PixelConfig())
    loader = TrainLoader([Sampler(source, _BATCH, 0)], preprocessing, CropConfig(), 0, 0)
    batches = loader.load(range(10**9), [slice(0, _BATCH)], 0)
    return lambda: sum(map(len, itertools.islice(batches, _BATCHES_PER_ROUND)))


def _peer_bands(tiffs: Path, size: int) -> Round:
    """Like ours, it crops before it converts to floats, and leaves the normalisation to the device."""
    from torchvision.transforms import v2

    torch.set_num_threads(1)
    files = itertools.cycle(sorted(tiffs.rglob("*.tif")))
    flip = v2.RandomHorizontalFlip()

    def load(file: Path) -> torch.Tensor:
        image = torch.from_numpy(tifffile.imread(file)).permute(2, 0, 1)
        box = v2.RandomResizedCrop.get_params(image, [0.2, 1], [3 / 4, 4 / 3])
        crop = v2.functional.crop(image, *box).float().div_(10_000).clamp_(0, 1)
        return flip(v2.functional.resize(crop, [size, size], v2.InterpolationMode.BICUBIC))

    return lambda: sum(len(torch.stack([load(next(files)) for _ in range(_BATCH)])) for _ in range(_BATCHES_PER_ROUND))
