"""Figures that need a model: reconstructions, attention maps and the worst mistakes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from PIL import Image

from maekit.common.errors import abridged, require
from maekit.data.sources.source import Source
from maekit.inference.estimates import Score
from maekit.inference.predictor import Predictor
from maekit.objectives.masking import MaskedObjective
from maekit.report.attention import attention_maps
from maekit.report.page import Report
from maekit.report.pictures import side_by_side, spotlight, to_picture

_ATTENTION_MAPS = 12


def reconstructions(
    objective: MaskedObjective, predictor: Predictor, source: Source, count: int, seed: int
) -> Image.Image:
    batch = predictor.pick(source, source.spread(count))
    require(len(batch), f"None of the chosen images can be read: {abridged(batch.unreadable.items(), 2)}.")
    masked, rebuilt = objective.eval().reconstruct(replace(batch, seeds=batch.seeds + seed * source.count))
    return side_by_side([predictor.shown(images) for images in (batch.images, masked, rebuilt)])


def attention_picture(predictor: Predictor, source: Source) -> Mapping[str, Image.Image]:
    batch = predictor.pick(source, source.spread(_ATTENTION_MAPS))
    if not len(batch) or not (found := attention_maps(predictor.network, batch.images)):
        return {}
    pixels = predictor.shown(batch.images)
    return {found[0]: side_by_side([pixels, spotlight(pixels, found[1])])}


def classifier_report(predictor: Predictor, trained_on: Source, scores: Sequence[Score]) -> Report:
    """The details are those of the first score."""
    pictures = attention_picture(predictor, scores[0].source if scores else trained_on)
    if not scores:
        return Report(pictures=pictures)
    source, metrics = scores[0].source, scores[0].metrics
    mistakes = []
    for mistake in sorted(metrics.mistakes, key=lambda mistake: mistake.position):  # so each shard is opened once
        batch = predictor.pick(source, [mistake.position])
        mistakes.append((to_picture(predictor.shown(batch.images)[0]), batch.paths[0], mistake))
    mistakes.sort(key=lambda shown: metrics.mistakes.index(shown[2]))
    return Report(pictures=pictures, metrics=metrics, mistakes=mistakes)
