import numpy as np
import pytest
import scipy.stats
import torch
from PIL import ImageEnhance, ImageOps
from samples import noisy

from maekit.common.rng import purpose, uniform
from maekit.data.augment import randaugment
from maekit.data.augment.augmenter import AugmentConfig, Augmenter, Normaliser, erase, mix
from maekit.data.batch import Batch

IMAGE = noisy((150, 110, 70), 0, (48, 32))
PIXELS = torch.from_numpy(np.array(IMAGE)).permute(2, 0, 1)[None].float()
PILLOW = {
    "auto_contrast": ImageOps.autocontrast,
    "equalize": ImageOps.equalize,
    "invert": ImageOps.invert,
    "posterize": lambda image: ImageOps.posterize(image, 2),
    "solarize": lambda image: ImageOps.solarize(image, 128),
    "solarize_add": lambda image: image.point(lambda value: value + 55 * (value < 128)),
    "colour": lambda image: ImageEnhance.Color(image).enhance(1.45),
    "contrast": lambda image: ImageEnhance.Contrast(image).enhance(1.45),
    "brightness": lambda image: ImageEnhance.Brightness(image).enhance(1.45),
    "sharpness": lambda image: ImageEnhance.Sharpness(image).enhance(1.45),
}


def as_pixels(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].float()


@pytest.mark.parametrize("operation", randaugment.COLOUR_OPERATIONS, ids=lambda operation: operation.__name__)
def test_colour_operations_match_pillow(operation):
    ours = operation(PIXELS.clone(), torch.full((1, 1, 1, 1), 0.5))
    torch.testing.assert_close(ours, as_pixels(PILLOW[operation.__name__](IMAGE)), atol=1.5, rtol=0)


@pytest.mark.parametrize("operation", randaugment.COLOUR_OPERATIONS)
def test_colour_operations_stay_in_range_so_that_any_can_follow(operation):
    generator = torch.Generator().manual_seed(0)
    images, strength = 255 * torch.rand(200, 3, 4, 4, generator=generator), torch.linspace(-1, 1, 200).view(-1, 1, 1, 1)
    low, high = operation(images, strength).aminmax()
    assert 0 <= low < high <= 255


def test_rotation_of_a_rectangle_matches_pillow():
    ours = randaugment.warp(PIXELS, torch.tensor([0]), torch.tensor([0.5]), torch.zeros(1, 3, 1, 1))
    theirs = as_pixels(IMAGE.rotate(15, resample=2))
    torch.testing.assert_close(ours[..., 8:24, 12:36], theirs[..., 8:24, 12:36], atol=1.5, rtol=0)


def test_draws_are_uniform_and_independent():
    draws = uniform(torch.arange(2000), 10, purpose("a"))
    assert scipy.stats.kstest(draws.flatten(), "uniform").pvalue > 0.01
    both = torch.cat([draws, uniform(torch.arange(2000), 10, purpose("b"))], dim=1)
    assert (both.T.corrcoef() - torch.eye(20)).abs().max() < 0.1


@pytest.mark.parametrize("count", [1, 7, 8])
@pytest.mark.parametrize(("mixup", "cutmix"), [(0.8, 0), (0, 1.0), (0.8, 1.0)])
def test_mixed_targets_are_the_share_of_each_image(count, mixup, cutmix):
    targets = torch.eye(count)
    images, mixed = mix(targets[:, :, None, None].repeat(1, 1, 12, 20), targets, torch.arange(count), mixup, cutmix)
    torch.testing.assert_close(images.mean((2, 3)), mixed)
    assert count == 1 or (mixed.diagonal() < 1).all()


def test_mixup_weights_follow_the_beta_distribution():
    targets = torch.eye(2).repeat(1000, 1)
    _, mixed = mix(torch.zeros(2000, 1, 2, 2), targets, torch.arange(2000), 0.8, 0)
    assert scipy.stats.kstest(mixed[::2, 0], scipy.stats.beta(0.8, 0.8).cdf).pvalue > 0.01


def test_erasing_covers_the_stated_shares():
    images = torch.zeros(800, 3, 40, 40)
    erase(images, torch.arange(800), 0.25)
    covered = (images != 0).float().mean((1, 2, 3))
    assert (covered > 0).float().mean() == pytest.approx(0.25, abs=0.05)
    assert 0.01 < covered[covered > 0].min() < covered.max() < 0.37


def test_augmentation_does_not_depend_on_how_the_batch_is_split():
    augment = Augmenter(AugmentConfig(2, 9, 0.5, 0.8, 1.0), Normaliser([0.5] * 3, [0.2] * 3, torch.device("cpu")))
    images = torch.randint(256, (41, 3, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    whole, *parts = (
        augment(Batch(images[rows], torch.eye(41)[rows], torch.arange(41)[rows]))
        for rows in (slice(41), slice(2), slice(2, 38), slice(38, 41))
    )
    torch.testing.assert_close(torch.cat([part.images for part in parts]), whole.images, atol=1e-3, rtol=0)
    torch.testing.assert_close(torch.cat([part.targets for part in parts]), whole.targets)
