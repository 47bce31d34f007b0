"""The `embed` command."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet

from maekit.cli.command import Command
from maekit.commands.config import InferenceConfig, model_for
from maekit.common.console import say
from maekit.common.files import atomic
from maekit.common.outputs import EMBEDDING_COLUMNS, output_file
from maekit.common.settings import MAIN
from maekit.data.sources.source import Source
from maekit.data.sources.sources import Sources
from maekit.inference.predictor import Predictor
from maekit.runtime.devices import single_process

_ROW_GROUP_BYTES = 32 * 2**20


@dataclass(frozen=True, kw_only=True)
class EmbedConfig(InferenceConfig):
    """Write each image's features to a Parquet file with the columns path and embedding."""

    out: str = field(metadata=MAIN)
    """A .parquet file."""
    pool: Literal["model", "mean", "none"] = "model"
    """`model` is what the model's own head would read, `mean` averages the patch tokens, and `none` keeps them all."""


def run(config: EmbedConfig) -> Path:
    sources = Sources(config.source)
    source = sources.everything(config.data)
    out = output_file(config.out, ".parquet", sources.files)
    with single_process(config, "embed") as runtime:
        predictor = Predictor(model_for(source, config, as_classifier=False), runtime, config.batch_size)
        groups = _row_groups(predictor, source, config)
        first = next(groups)  # its schema is the file's
        with atomic(out) as scratch, parquet.ParquetWriter(scratch, first.schema, use_dictionary=False) as writer:
            for group in chain([first], groups):
                writer.write_table(group)
    say(f"Wrote {out}.")
    return out


def _row_groups(predictor: Predictor, source: Source, config: EmbedConfig) -> Iterator[pa.Table]:
    waiting = []
    for batch in predictor.batches(source, "embed"):
        images = batch.images
        features = predictor.patch_tokens(images) if config.pool == "none" else predictor.pooled(images, config.pool)
        waiting.append(_table(batch.paths, features.cpu().numpy()))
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


embed = Command("embed", EmbedConfig, run)
