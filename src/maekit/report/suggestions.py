"""The table that `suggest` writes for a person to fill in, and the page of pictures beside it."""

import csv
import io
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image

from maekit.common.files import atomic, write_text
from maekit.common.lru import LruCache
from maekit.common.outputs import mark_output
from maekit.data.images.files import IMAGE_EXTENSIONS, checksum, extension
from maekit.data.images.preprocessing import Preprocessing
from maekit.data.loading.views import centre_view, open_picture
from maekit.data.sources.source import Contents, Shard, Source
from maekit.data.sources.table_file import as_text_cell
from maekit.inference.predictor import Predictor
from maekit.report.page import page_template
from maekit.report.pictures import to_picture

REASONS = {
    "unlabelled": "Label these next",
    "doubtful": "These labels look wrong",
    "duplicate": "These are also in another split",
}
_SIDE = 160  # pixels


@dataclass(frozen=True)
class Suggestion:
    reason: str  # a key of REASONS
    source: Source
    position: int
    score: float
    note: str  # for the page
    twin: tuple[Source, int] | None = None


def write_suggestions(suggestions: Sequence[Suggestion], predictor: Predictor, table: Path, page: Path) -> None:
    """A model's guess is never put in the label column, where it would pass for a person's."""
    viewer = _Viewer(predictor.model.spec.preprocessing)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["path", "reason", "label", "score"])
    figures = []
    for line, row in enumerate(suggestions, 2):
        contents, index = viewer.sample(row.source, row.position)
        path = _path_from(table, contents, index)
        labels = () if row.reason == "unlabelled" else contents.labels[index]
        label = (
            json.dumps(labels, ensure_ascii=False)
            if row.source.label_counts.multi_label and labels
            else "".join(labels)
        )
        writer.writerow([as_text_cell(path), row.reason, as_text_cell(label), f"{row.score:.4f}"])
        shown = [viewer.picture(*image) for image in ((row.source, row.position), row.twin) if image]
        figures.append({"reason": row.reason, "line": line, "label": label, "note": row.note, "pictures": shown})
    write_text(page, page_template("suggestions.html.jinja").render(title=table.name, reasons=REASONS, figures=figures))
    write_text(table, text.getvalue())
    mark_output(page)
    mark_output(table)


def _path_from(table: Path, contents: Contents, index: int) -> str:
    """An image inside a tar or a Parquet file has no path of its own, so it is copied out beside the table."""
    if contents.root is not None:
        file = Path(contents.root, contents.paths[index])
    else:
        data, name = contents.read(index), Path(contents.paths[index])
        ending = name.suffix if extension(name.name) in IMAGE_EXTENSIONS else ".jpg"  # formats are told by content
        file = table.with_name(f"{table.stem}_images") / f"{checksum(data):016x}{ending}"
        with atomic(file) as scratch:
            scratch.write_bytes(data)
        mark_output(file)
    return os.path.relpath(file.parent.resolve() / file.name, table.parent.resolve())


class _Viewer:
    """Whole images, in the model's range and bands."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing
        self._open: LruCache[int, Contents] = LruCache(lambda key: self._shards[key].open(), 4)
        self._shards: dict[int, Shard] = {}

    def sample(self, source: Source, position: int) -> tuple[Contents, int]:
        shard, index = source.locate([position])[0]
        self._shards[key := id(source.shards[shard])] = source.shards[shard]
        return self._open[key], index

    def picture(self, source: Source, position: int) -> tuple[Image.Image, str]:
        contents, index = self.sample(source, position)
        picture = open_picture(contents.read(index), self.preprocessing)
        zoom = _SIDE / max(picture.height, picture.width)
        size = max(1, round(picture.height * zoom)), max(1, round(picture.width * zoom))
        pixels = centre_view(picture, replace(self.preprocessing, size=size, squash=True, crop_pct=1.0))
        bands = list(self.preprocessing.shown_bands) if self.preprocessing.value_range else [0, 1, 2]
        return to_picture(pixels.permute(2, 0, 1)[bands].float()), contents.paths[index]
