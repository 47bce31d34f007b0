"""The table that `suggest` writes for a person to fill in, and the page of pictures beside it."""

import csv
import io
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

from maekit.common.files import atomic, write_text
from maekit.common.lru import LruCache
from maekit.common.outputs import mark_output
from maekit.data.images.centre import centre_view, open_picture
from maekit.data.images.files import IMAGE_EXTENSIONS, checksum, extension
from maekit.data.images.preprocessing import Preprocessing
from maekit.data.sources.source import Contents, Shard, Source
from maekit.data.sources.table_file import as_text_cell
from maekit.report.page import page_template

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


def as_rows(suggestions: Sequence[Suggestion], table: Path | None = None) -> list[dict[str, Any]]:
    """With paths from the table's folder. A guess is never put in `label`, where it would pass for a person's."""
    samples, rows = _Samples(), []
    for each in suggestions:
        contents, index = samples.at(each.source, each.position)
        labels = () if each.reason == "unlabelled" else contents.labels[index]
        is_list = labels and each.source.label_counts.multi_label
        label = json.dumps(labels, ensure_ascii=False) if is_list else "".join(labels)
        path = _path_from(table, contents, index) if table else contents.paths[index]
        rows.append({"path": path, "reason": each.reason, "label": label, "score": round(each.score, 4)})
    return rows


def write_suggestions(suggestions: Sequence[Suggestion], preprocessing: Preprocessing, table: Path, page: Path) -> None:
    text, samples, figures = io.StringIO(), _Samples(), []
    writer = csv.DictWriter(text, ["path", "reason", "label", "score"], lineterminator="\n")
    writer.writeheader()
    for line, (each, row) in enumerate(zip(suggestions, as_rows(suggestions, table), strict=True), 2):
        writer.writerow(row | {name: as_text_cell(row[name]) for name in ("path", "label")})
        images = filter(None, [(each.source, each.position), each.twin])
        pictures = [_picture(*samples.at(*image), preprocessing) for image in images]
        figures.append(row | {"line": line, "note": each.note, "pictures": pictures})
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


class _Samples:
    """Keeps the last few shards open."""

    def __init__(self) -> None:
        self._open: LruCache[Shard, Contents] = LruCache(lambda shard: shard.open(), 4)

    def at(self, source: Source, position: int) -> tuple[Contents, int]:
        shard, index = source.locate([position])[0]
        return self._open[source.shards[shard]], index


def _picture(contents: Contents, index: int, preprocessing: Preprocessing) -> tuple[Image.Image, str]:
    """The whole image, in the model's range and bands, and its path."""
    picture = open_picture(contents.read(index), preprocessing)
    zoom = _SIDE / max(picture.height, picture.width)
    size = max(1, round(picture.height * zoom)), max(1, round(picture.width * zoom))
    pixels = centre_view(picture, replace(preprocessing, size=size, squash=True, crop_pct=1.0))
    bands = list(preprocessing.shown_bands) if preprocessing.value_range else [0, 1, 2]
    return Image.fromarray(pixels[..., bands].round().astype("uint8")), contents.paths[index]
