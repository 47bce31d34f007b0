"""The `export` stage."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from maekit.console import say
from maekit.errors import require
from maekit.files import atomic
from maekit.hub.to_onnx import write_onnx
from maekit.hub.to_transformers import write_transformers
from maekit.models.load import load_model
from maekit.stage import Stage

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
    out = Path(config.out).expanduser()
    require(
        all(map(find_spec, _NEEDS[config.format])),
        "Exporting needs maekit's `export` extra. In a checkout: pip install '.[export]'",
    )
    if config.format == "onnx":
        require(out.suffix == ".onnx" and not out.is_dir(), f"--out {out} must name a .onnx file.")
    else:
        require(
            not out.exists() or (out.is_dir() and not any(out.iterdir())), f"{out} is not empty. Choose a new --out."
        )
    model = load_model(config.model)
    with atomic(out.absolute()) as scratch:
        (write_onnx if config.format == "onnx" else write_transformers)(model, scratch)
    say(f"Wrote {out}. Its outputs match the model's.")
    return out


export = Stage("export", ExportConfig, run)
