"""What a stage reads. Choosing a recipe looks at the data and the weights too, so each is kept once it is open."""

from functools import cache, partial
from statistics import median_high

from timm.layers import to_2tuple

from maekit.data.loading.profile import Profile
from maekit.data.sources.options import SourceOptions
from maekit.data.sources.source import Source
from maekit.data.sources.sources import Sources
from maekit.models.load import load_model

THUMBNAIL_SIDE = 64  # pixels


class Inputs:
    def __init__(self, options: SourceOptions, image_size: int | tuple[int, int] | None = None) -> None:
        self.sources = Sources(options)
        self.model = cache(partial(load_model, image_size=to_2tuple(image_size) if image_size else None))

    def are_thumbnails(self, source: Source, init: str | None = None) -> bool:
        """Whether the images are small enough for the `tiny32` recipes, and so is the input of any starting weights."""
        sides = [max(header.size) for header in Profile(source).headers]
        if not sides or median_high(sides) > THUMBNAIL_SIDE:
            return False
        return not init or max(self.model(init).spec.image_size) <= THUMBNAIL_SIDE
