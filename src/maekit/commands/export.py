"""The `export` command."""

from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import torch

from maekit.cli.command import Command
from maekit.common.console import say
from maekit.common.errors import require
from maekit.common.files import atomic
from maekit.common.outputs import empty_folder, output_file
from maekit.common.settings import MAIN
from maekit.models.convert.checks import require_same, trial_images
from maekit.models.convert.to_onnx import write_onnx
from maekit.models.convert.to_transformers import write_transformers
from maekit.models.load import load_model
from maekit.models.spec import Model
from maekit.objectives.masking import gather, patchify
from maekit.objectives.pretrained import masked_objective

_NEEDS = {"onnx": ("onnx", "onnxscript", "onnxruntime"), "transformers": ("transformers",)}


@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    """Convert a model for another runtime, and check the result against it."""

    model: str = field(metadata=MAIN)
    """A run folder, a model folder, a checkpoint file or a Hub id."""
    format: Literal["onnx", "transformers"] = field(metadata=MAIN)
    """The runtime to convert for."""
    out: str = field(metadata=MAIN)
    """A .onnx file, or a new folder for transformers."""


def run(config: ExportConfig) -> Path:
    require(
        all(map(find_spec, _NEEDS[config.format])),
        "Exporting needs maekit's `export` extra. In a checkout: pip install '.[export]'",
    )
    out = output_file(config.out, ".onnx") if config.format == "onnx" else empty_folder(config.out)
    model = load_model(config.model)
    with atomic(out.absolute()) as scratch:
        if config.format == "onnx":
            write_onnx(model, scratch)
        else:
            _check_transformers(model, scratch, write_transformers(model, scratch))
    say(f"Wrote {out}. Its outputs match the model's.")
    return out


@torch.no_grad()
def _check_transformers(model: Model, folder: Path, class_name: str) -> None:
    copy = _load_quietly(folder, class_name)
    images = trial_images(model.spec, 2)
    if class_name == "ViTMAEForPreTraining":
        ours = masked_objective(model).eval()
        patches = patchify(images, ours.patch)
        noise = torch.rand(patches.shape[:2], generator=torch.Generator().manual_seed(0))
        visible, hidden = noise.argsort(dim=1).tensor_split([ours.visible_count(patches.shape[1])], dim=1)
        outputs = gather(copy(images, noise=noise).logits, hidden), ours.predict(images, patches, visible, hidden)
    elif class_name == "ViTModel":
        outputs = copy(images).last_hidden_state, model.network.forward_features(images)
    else:
        outputs = copy(images).logits if model.spec.classes else copy(images).pooler_output, model.network(images)
    require_same(*outputs, "The transformers model")


def _load_quietly(folder: Path, class_name: str) -> Any:
    import transformers

    showed_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        options = {"add_pooling_layer": False} if class_name == "ViTModel" else {}
        return getattr(transformers, class_name).from_pretrained(folder, **options)
    finally:
        if showed_bars:
            transformers.logging.enable_progress_bar()


export = Command("export", ExportConfig, run)
