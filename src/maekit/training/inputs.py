"""What a stage reads. Choosing a recipe looks at the data and the weights too, so each is kept once it is open."""

from contextlib import suppress
from functools import cache

from maekit.common.errors import UnreadableImage
from maekit.data.images.decode import read_header
from maekit.data.sources.options import SourceOptions
from maekit.data.sources.source import Source, a_few_files
from maekit.data.sources.sources import Sources
from maekit.models.load import load_model

THUMBNAIL_SIDE = 64  # pixels


class Inputs:
    def __init__(self, options: SourceOptions) -> None:
        self.sources = Sources(options)
        self.model = cache(load_model)

    def are_thumbnails(self, source: Source, init: str | None = None) -> bool:
        """Whether the images are small enough for the `tiny32` recipes, and so is the input of any starting weights."""
        sides = []
        for data in a_few_files(source.shards[0], 16):
            with suppress(UnreadableImage):
                sides.append(max(read_header(data).size))
        if not sides or sorted(sides)[len(sides) // 2] > THUMBNAIL_SIDE:
            return False
        return not init or max(self.model(init).spec.image_size) <= THUMBNAIL_SIDE
