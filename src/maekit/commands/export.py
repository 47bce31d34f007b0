"""The `export` stage."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from maekit.cli.command import Command
from maekit.common.console import say
from maekit.common.errors import require
from maekit.common.files import atomic, empty_folder, output_file
from maekit.models.convert.to_onnx import write_onnx
from maekit.models.convert.to_transformers import write_transformers
from maekit.models.load import load_model

_NEEDS = {"onnx": ("onnx", "onnxscript", "onnxruntime"), "transformers": ("transformers",)}


@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    """Convert a model for another runtime, and check the result against it."""

    model: str
    """A run folder, a model folder, a checkpoint file or a Hub id."""
    format: Literal["onnx", "transformers"]
    out: str
    """A .onnx file, or a new folder for transformers."""


def run(config: ExportConfig) -> Path:
    require(
        all(map(find_spec, _NEEDS[config.format])),
        "Exporting needs maekit's `export` extra. In a checkout: pip install '.[export]'",
    )
    out = output_file(config.out, ".onnx") if config.format == "onnx" else empty_folder(config.out)
    model = load_model(config.model)
    with atomic(out.absolute()) as scratch:
        (write_onnx if config.format == "onnx" else write_transformers)(model, scratch)
    say(f"Wrote {out}. Its outputs match the model's.")
    return out


export = Command("export", ExportConfig, run)
