"""Model folders in timm's format, which transformers reads too."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import timm
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from maekit.common.errors import MaekitError, first_line, require_known_version
from maekit.common.files import atomic
from maekit.data.images.preprocessing import Preprocessing, Range
from maekit.models.spec import FORMAT_VERSION, Model, ModelSpec, as_tuples, require_architecture, unnamed_classes

CONFIG, WEIGHTS, DECODER, HISTORY = "config.json", "model.safetensors", "decoder.safetensors", "history.json"
CARD, PICKLED_WEIGHTS, PREPROCESSOR = "README.md", "pytorch_model.bin", "preprocessor_config.json"
_TRAINED_ON, _HELD_OUT = "trained_on.u64", "held_out.scores"


def save_model(model: Model, folder: Path, history: list[dict[str, Any]] | None = None) -> None:
    """`history` holds the points of the training curves."""
    with atomic(folder) as scratch:
        scratch.mkdir()
        (scratch / CONFIG).write_text(json.dumps(_config(model), indent=2) + "\n")
        save_weights(model.network.state_dict(), scratch / WEIGHTS)
        if model.decoder:
            save_weights(model.decoder, scratch / DECODER)
        if len(model.trained_on):
            model.trained_on.astype("<u8").tofile(scratch / _TRAINED_ON)
        if model.held_out:
            save_weights(model.held_out, scratch / _HELD_OUT)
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
    spec, preprocessing, default = model.spec, model.spec.preprocessing, model.network.pretrained_cfg
    for_timm = {
        "input_size": spec.input_shape,
        "fixed_input_size": "img_size" in spec.timm_args,
        "interpolation": preprocessing.interpolation,
        "crop_pct": preprocessing.crop_pct,
        "crop_mode": "squash" if preprocessing.squash else "center",
        "mean": preprocessing.mean,
        "std": preprocessing.std,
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
        "pretrained_cfg": {name: value for name, value in for_timm.items() if value is not None},
        "maekit": {
            "format_version": spec.format_version,
            "value_range": preprocessing.value_range,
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
    names = config.get("label_names")
    if isinstance(names, dict):
        names = [names.get(str(index), str(index)) for index in range(network.num_classes)]
    args = config.get("model_args", {})
    spec = ModelSpec(
        architecture=config["architecture"],
        preprocessing=_preprocessing(network.pretrained_cfg, args.get("in_chans"), as_tuples(ours.get("value_range"))),
        args={name: value for name, value in args.items() if name not in ("img_size", "num_classes", "in_chans")},
        classes=tuple(names or unnamed_classes(network.num_classes)),
        multi_label=config.get("problem_type") == "multi_label_classification",
        license=config.get("pretrained_cfg", {}).get("license"),
        base_model=ours.get("base_model"),
        lineage=tuple(ours.get("lineage", ())),
        pretraining=ours.get("pretraining"),
    )
    model = Model(spec, network, load_file(folder / DECODER) if (folder / DECODER).exists() else {})
    if (folder / _TRAINED_ON).exists():
        model = replace(model, trained_on=np.fromfile(folder / _TRAINED_ON, "<u8"))
    return replace(model, held_out=load_file(folder / _HELD_OUT)) if (folder / _HELD_OUT).exists() else model


def _preprocessing(
    stated: dict[str, Any], channels: int | None, value_range: tuple[Range, ...] | None
) -> Preprocessing:
    preprocessing = Preprocessing(
        tuple(stated["input_size"][1:]),
        tuple(stated["mean"]),
        tuple(stated["std"]),
        crop_pct=stated["crop_pct"],
        squash=stated["crop_mode"] == "squash",
        interpolation=stated["interpolation"],
    )
    return replace(preprocessing.with_channels(channels or stated["input_size"][0]), value_range=value_range)


def read_history(folder: Path) -> list[dict[str, Any]]:
    return json.loads((folder / HISTORY).read_text()) if (folder / HISTORY).exists() else []
