"""Model folders in timm's format, which transformers reads too."""

import json
from pathlib import Path
from typing import Any

import timm
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from maekit.common.errors import MaekitError, first_line, require_known_version
from maekit.common.files import atomic
from maekit.models.spec import Model, ModelSpec, require_architecture, unnamed_classes

FORMAT_VERSION = 1
CONFIG, WEIGHTS, DECODER, HISTORY = "config.json", "model.safetensors", "decoder.safetensors", "history.json"
CARD, PICKLED_WEIGHTS, PREPROCESSOR = "README.md", "pytorch_model.bin", "preprocessor_config.json"


def save_model(model: Model, folder: Path, history: list[dict[str, Any]] | None = None) -> None:
    """`history` holds the points of the training curves."""
    with atomic(folder) as scratch:
        scratch.mkdir()
        (scratch / CONFIG).write_text(json.dumps(_config(model), indent=2) + "\n")
        save_weights(model.network.state_dict(), scratch / WEIGHTS)
        if model.decoder:
            save_weights(model.decoder, scratch / DECODER)
        if history:
            (scratch / HISTORY).write_text(json.dumps(history) + "\n")


def save_weights(weights: dict[str, Tensor], file: Path) -> None:
    try:
        save_file({name: tensor.cpu().contiguous() for name, tensor in weights.items()}, file, {"format": "pt"})
    except SafetensorError as error:
        raise MaekitError(
            f"Could not write {file.name}: {first_line(error)}. Free some space and run it again."
        ) from None
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors leaves it readable by its owner alone


def _config(model: Model) -> dict[str, Any]:
    spec, default = model.spec, model.network.pretrained_cfg
    preprocessing = {
        "input_size": [3, *spec.image_size],
        "fixed_input_size": "img_size" in spec.timm_args,
        "interpolation": spec.interpolation,
        "crop_pct": spec.crop_pct,
        "crop_mode": "squash" if spec.squash else "center",
        "mean": spec.mean,
        "std": spec.std,
        "num_classes": len(spec.classes),
        "first_conv": default.get("first_conv"),
        "classifier": default.get("classifier"),
        "license": spec.license,
    }
    config = {
        "architecture": spec.architecture,
        "num_classes": len(spec.classes),  # not in `model_args` too, where it would break transformers
        "num_features": model.network.num_features,
        "label_names": list(spec.classes) or None,
        "problem_type": "multi_label_classification" if spec.multi_label else None,
        "model_args": spec.timm_args,
        "pretrained_cfg": {name: value for name, value in preprocessing.items() if value is not None},
        "maekit": {
            "format_version": FORMAT_VERSION,
            "base_model": spec.base_model,
            "lineage": spec.lineage,
            "pretraining": spec.pretraining,
        },
    }
    return {name: value for name, value in config.items() if value is not None}


def read_timm_folder(folder: Path, config: dict[str, Any], origin: str) -> Model:
    ours = config.get("maekit", {})
    require_known_version(origin, ours.get("format_version", 0), FORMAT_VERSION)
    require_architecture(config["architecture"])
    try:
        network = timm.create_model(f"local-dir:{folder}", pretrained=True)
    except RuntimeError as error:
        raise MaekitError(f"{origin} does not fit the model: {' '.join(str(error).split())[:400]}") from None
    preprocessing, names = network.pretrained_cfg, config.get("label_names")
    if isinstance(names, dict):
        names = [names.get(str(index), str(index)) for index in range(network.num_classes)]
    args = config.get("model_args", {})
    spec = ModelSpec(
        architecture=config["architecture"],
        image_size=tuple(preprocessing["input_size"][1:]),
        args={name: value for name, value in args.items() if name not in ("img_size", "num_classes")},
        mean=tuple(preprocessing["mean"]),
        std=tuple(preprocessing["std"]),
        crop_pct=preprocessing["crop_pct"],
        squash=preprocessing["crop_mode"] == "squash",
        interpolation=preprocessing["interpolation"],
        classes=tuple(names or unnamed_classes(network.num_classes)),
        multi_label=config.get("problem_type") == "multi_label_classification",
        license=config.get("pretrained_cfg", {}).get("license"),
        base_model=ours.get("base_model"),
        lineage=tuple(ours.get("lineage", ())),
        pretraining=ours.get("pretraining"),
    )
    return Model(spec, network, load_file(folder / DECODER) if (folder / DECODER).exists() else {})


def read_history(folder: Path) -> list[dict[str, Any]]:
    return json.loads((folder / HISTORY).read_text()) if (folder / HISTORY).exists() else []
