"""The self-contained HTML report."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from PIL import Image

from maekit.inference.metrics import MEASURES, SCORED_ON, Metrics, Mistake
from maekit.report.plots import Records, confusion_picture, curves, thinned

_LARGEST_TABLE = 20  # classes; a larger confusion matrix becomes a picture
_CONFUSIONS_LISTED = 15


@dataclass(frozen=True)
class Report:
    """What a method has to show beyond its curves."""

    results: Mapping[str, float] = field(default_factory=dict)
    tables: Mapping[str, Sequence[Sequence[str]]] = field(default_factory=dict)  # by title; the first row is the header
    pictures: Mapping[str, Image.Image] = field(default_factory=dict)  # by title
    estimates: Mapping[str, Mapping[str, float]] = field(
        default_factory=dict
    )  # a classifier's, as its lineage has them
    metrics: Metrics | None = None  # shown class by class
    mistakes: Sequence[tuple[Image.Image, str, Mistake]] = ()  # each with its picture and path


def render(
    title: str, summary: Mapping[str, str], records: Records, report: Report, unreadable: Mapping[str, str]
) -> str:
    metrics = report.metrics
    matrix = np.array((metrics and metrics.confusion) or [[0]])
    errors = matrix - np.diag(matrix.diagonal())
    commonest = zip(*np.unravel_index(np.argsort(-errors, axis=None)[:_CONFUSIONS_LISTED], errors.shape), strict=True)
    return page_template("report.html.jinja").render(
        title=title,
        summary=summary,
        curves=records and curves(thinned(records)),
        report=report,
        metrics=metrics,
        measures=MEASURES,
        scored_on=SCORED_ON,
        confusion_picture=confusion_picture(matrix) if len(matrix) > _LARGEST_TABLE else None,
        confusions=[(row, column, errors[row, column]) for row, column in commonest if errors[row, column]],
        classes=sorted(
            (row for row in (metrics.per_class if metrics else ()) if row.count), key=lambda row: row.recall or 0
        ),
        unreadable=list(unreadable.items()),
    )


def page_template(name: str) -> Template:
    environment = Environment(loader=PackageLoader("maekit.report", "."), autoescape=True, undefined=StrictUndefined)
    environment.filters["embedded"] = _embedded
    return environment.get_template(name)


def _embedded(picture: Image.Image, kind: str = "png") -> str:
    buffer = io.BytesIO()
    picture.save(buffer, kind, quality=90)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
