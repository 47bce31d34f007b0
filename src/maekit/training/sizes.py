"""A default recipe's image and patch size, fitted to the images. Enlarging them costs time and shows nothing new."""

import re
from statistics import median_high

from maekit.common.console import say
from maekit.common.settings import Settings
from maekit.data.loading.profile import Profile
from maekit.data.sources.source import Source
from maekit.training.inputs import THUMBNAIL_SIDE

_SIDES = (32, 48, 64, 96, 128, 160, 192, 224)
_MOST_ENLARGED = 1.05
_FEWEST_PATCHES = 8  # along a side
_OF_MODEL = ("backbone", "patch_size", "window_size")


def typical_side(source: Source) -> int | None:
    """The side of a square as large as the median image."""
    areas = [height * width for _, (height, width), _ in Profile(source).headers]
    return round(median_high(areas) ** 0.5) if areas else None


def sizes_for(side: int | None, recipe: Settings) -> Settings:
    """The settings that should differ from the recipe's. Thumbnails keep their own size, in as many patches."""
    if side is None or "backbone" not in recipe:
        return {}
    own = recipe.get("image_size", _SIDES[-1])
    size = max(each for each in _SIDES if each <= max(_SIDES[0], side * _MOST_ENLARGED))
    size = min(size, own) if own >= THUMBNAIL_SIDE else min(max(size, own), THUMBNAIL_SIDE)
    if size == own:
        return {}
    if not (patch := _patch_size(recipe)):
        return {"image_size": size}
    keeps_grid = patch * size % own == 0
    return {
        "image_size": size,
        "patch_size": patch * size // own if keeps_grid else min(patch, size // _FEWEST_PATCHES),
    }


def fitted_to(source: Source, recipe: Settings, flags: Settings) -> Settings:
    """The recipe for these images, unless the flags say what the model is."""
    if flags.get("image_size") or flags.get("init") or recipe.get("init"):
        return recipe
    side = typical_side(source)
    sizes = sizes_for(side, recipe)
    if any(flags.get(name) for name in _OF_MODEL):
        if sizes:
            say(f"The images are about {side} px, but the model is not fitted to them. See --image_size.")
        return _in_whole_patches(recipe, _patch_size(flags))
    if sizes:
        say(f"The images are about {side} px, so the model's are {sizes['image_size']}. See --image_size.")
    return recipe | sizes


def _in_whole_patches(recipe: Settings, patch: int | None) -> Settings:
    if not patch or recipe.get("image_size", 0) <= THUMBNAIL_SIDE:
        return recipe
    return recipe | {"image_size": max(1, round(recipe["image_size"] / patch)) * patch}


def _patch_size(settings: Settings) -> int | None:
    named = re.search(r"patch(\d+)", settings.get("backbone") or "")
    return settings.get("patch_size") or (int(named[1]) if named else None)
