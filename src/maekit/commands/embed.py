"""The `embed` command."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet

from maekit.cli.command import Command
from maekit.commands.config import InferenceConfig
from maekit.commands.fitting import model_for
from maekit.common.console import say
from maekit.common.files import atomic
from maekit.common.outputs import EMBEDDING_COLUMNS, output_file
from maekit.common.settings import MAIN, Given
from maekit.data.batch import Batch
from maekit.data.sources.source import Source
from maekit.data.sources.sources import Sources
from maekit.inference.predictor import Predictor
from maekit.runtime.devices import single_process

_ROW_GROUP_BYTES = 32 * 2**20


@dataclass(frozen=True, kw_only=True)
class EmbedConfig(InferenceConfig):
    """Write each image's features to a Parquet file with the columns path and embedding."""

    out: Given | None = field(default=None, metadata=MAIN)
    """A .parquet file. In Python, without it, an array is returned, with NaN for an image that cannot be read."""
    pool: Literal["model", "mean", "none"] = "model"
    """`model` is what the model's own head would read, `mean` averages the patch tokens, and `none` keeps them all."""


def run(config: EmbedConfig) -> Any:
    sources = Sources(config.source)
    source = sources.everything(config.data)
    out = None if config.out is None else output_file(config.out, ".parquet", sources.files)
    with single_process(config, "embed") as runtime:
        predictor = Predictor(model_for(source, config, as_classifier=False), runtime, config.batch_size)
        if out is None:
            return _array(predictor, source, config)
        groups = _row_groups(predictor, source, config)
        first = next(groups)  # its schema is the file's
        with atomic(out) as scratch, parquet.ParquetWriter(scratch, first.schema, use_dictionary=False) as writer:
            for group in chain([first], groups):
                writer.write_table(group)
    say(f"Wrote {out}.")
    return out


def _features(predictor: Predictor, source: Source, config: EmbedConfig) -> Iterator[tuple[Batch, np.ndarray]]:
    for batch in predictor.batches(source, "embed"):
        images = batch.images
        features = predictor.patch_tokens(images) if config.pool == "none" else predictor.pooled(images, config.pool)
        yield batch, features.cpu().numpy()


def _array(predictor: Predictor, source: Source, config: EmbedConfig) -> np.ndarray:
    rows = np.empty(0)
    for batch, features in _features(predictor, source, config):
        rows = rows if rows.size else np.full((source.count, *features.shape[1:]), np.nan, np.float32)
        rows[batch.seeds.numpy()] = features
    return rows


def _row_groups(predictor: Predictor, source: Source, config: EmbedConfig) -> Iterator[pa.Table]:
    waiting = []
    for batch, features in _features(predictor, source, config):
        waiting.append(_table(batch.paths, features))
        if len(waiting) * features.nbytes > _ROW_GROUP_BYTES:
            yield pa.concat_tables(waiting)
            waiting = []
    if waiting:
        yield pa.concat_tables(waiting)


def _table(paths: list[str], features: np.ndarray) -> pa.Table:
    column = pa.array(features.ravel())
    for length in reversed(features.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, length)
    return pa.table([[path.encode(errors="backslashreplace").decode() for path in paths], column], EMBEDDING_COLUMNS)


embed = Command("embed", EmbedConfig, run, needs_out=True)
