"""The `export` command."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import numpy as np

from maekit.cli.command import Command
from maekit.commands.export_checks import check_transformers, points_lost, require_same_preprocessing
from maekit.commands.misfits import CHECKED_IMAGES, name_misfits
from maekit.common.console import say
from maekit.common.errors import UnreadableImage, require
from maekit.common.files import atomic
from maekit.common.outputs import empty_folder, output_file
from maekit.common.settings import MAIN, Given
from maekit.data.images.centre import open_picture
from maekit.data.images.preprocessing import Preprocessing
from maekit.data.loading.profile import Profile
from maekit.data.sources.labels import class_ids
from maekit.data.sources.options import SourceOptions
from maekit.data.sources.source import Source
from maekit.data.sources.sources import EVALUATION, Sources
from maekit.inference.onnx_model import OnnxModel, normalised
from maekit.inference.predictor import is_transformer
from maekit.models.checkpoint import weights_checksum
from maekit.models.convert.onnx_int8 import quantise
from maekit.models.convert.onnx_preprocessing import add_preprocessing
from maekit.models.convert.to_onnx import write_onnx
from maekit.models.convert.to_transformers import write_transformers
from maekit.models.load import load_model
from maekit.models.spec import Model

_CALIBRATION_IMAGES, _MEASURED_IMAGES = 128, 2000
_NEEDS = {"onnx": ("onnx", "onnxscript", "onnxruntime"), "transformers": ("transformers",)}


@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    """Convert a model for another runtime, and check the result against it."""

    model: Given = field(metadata=MAIN)
    """A run folder, a model folder, a checkpoint file or a Hub id."""
    format: Literal["onnx", "transformers"] = field(metadata=MAIN)
    """The runtime to convert for."""
    out: Given = field(metadata=MAIN)
    """A .onnx file, or a new folder for transformers."""
    preprocess: bool = False
    """Put the preprocessing into the ONNX file, so that uint8 pixels of any size go in and scores come out."""
    int8: bool = False
    """Quantise the ONNX file, and measure it against fp32 on --data."""
    data: Given | None = None
    """Images like those that the model will see, with labels if you have them. Up to 2,000 are used."""
    max_loss: float = 1.0
    """The points of accuracy that --int8 may lose before its file is refused."""
    source: SourceOptions = field(default_factory=SourceOptions)

    def __post_init__(self) -> None:
        require(self.format == "onnx" or not (self.preprocess or self.int8), "--preprocess and --int8 are for ONNX.")
        require(
            self.int8 == (self.data is not None), "--int8 and --data go together: the file is measured on the data."
        )


def run(config: ExportConfig) -> Path:
    require(
        all(map(find_spec, _NEEDS[config.format])),
        "Exporting needs maekit's `export` extra. In a checkout: pip install '.[export]'",
    )
    out = output_file(config.out, ".onnx") if config.format == "onnx" else empty_folder(config.out)
    model = load_model(config.model)
    with atomic(out.absolute()) as scratch:
        if config.int8:
            _write_int8(model, scratch, config)
        elif config.format == "onnx":
            _write_fp32(model, scratch, config)
        else:
            check_transformers(model, scratch, write_transformers(model, scratch))
    say(f"Wrote {out}." if config.int8 else f"Wrote {out}. Its outputs match the model's.")
    return out


def _write_fp32(model: Model, file: Path, config: ExportConfig) -> None:
    write_onnx(model, file)
    if config.preprocess:
        plain = OnnxModel(str(file))
        add_preprocessing(file, model.spec, weights_checksum(model.network))
        require_same_preprocessing(plain, OnnxModel(str(file)))


def _write_int8(model: Model, file: Path, config: ExportConfig) -> None:
    sources, preprocessing = Sources(config.source), model.spec.preprocessing
    source = sources.open(str(config.data), EVALUATION)
    if model.spec.classes and source.label_counts.labelled:
        source = sources.with_labels(source)
        class_ids(source, model.spec.classes, model.spec.label_aliases())  # to refuse unknown classes at once
    name_misfits(source, preprocessing, Profile(source, CHECKED_IMAGES), check_fit=False)
    with tempfile.TemporaryDirectory() as scratch:
        files = fp32, int8 = Path(scratch, "fp32.onnx"), Path(scratch, "int8.onnx")
        write_onnx(model, fp32)
        quantise(fp32, int8, is_transformer(model.network), _inputs(source, preprocessing))
        for each in files if config.preprocess else ():
            add_preprocessing(each, model.spec, weights_checksum(model.network))
        lost = points_lost(fp32, int8, source.sample(_MEASURED_IMAGES), model.spec)
        require(
            lost <= config.max_loss + 1e-9,
            f"The int8 file loses {lost:.1f} points, so nothing was written. To take it, raise --max_loss.",
        )
        shutil.copyfile(int8, file)


def _inputs(source: Source, preprocessing: Preprocessing) -> Iterator[np.ndarray]:
    for data in Profile(source).files(_CALIBRATION_IMAGES):
        with suppress(UnreadableImage):
            yield normalised(open_picture(data, preprocessing), preprocessing)


export = Command("export", ExportConfig, run)
