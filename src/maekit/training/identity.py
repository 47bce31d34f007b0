"""What makes a run the run that it is, and what it writes down about its settings."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import yaml

from maekit.data.shards.location import without_secrets
from maekit.training.backbone import weights_checksum
from maekit.training.config import TrainConfig
from maekit.training.method import Plan

# These say how a run is carried out, and may change when it is resumed.
_FREE_TO_CHANGE = {
    *("config", "out", "precision", "workers", "threads", "device_batch_size", "activation_checkpointing", "compile"),
    *("log_every", "save_every", "save_minutes", "keep_checkpoints", "tracker", "max_unreadable", "source.cache_gb"),
    *("gpu.nvjpeg", "gpu.copy_stream", "gpu.graphs"),
}
# These are compared by content, so data and weights may move.
_LOCATIONS = {"data", "val", "init", "teacher", "unlabeled", "source.class_names", "cache.folder"}


def flattened(settings: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        is_group = isinstance(value, dict) and name != "backbone_args"
        flat |= {f"{name}.{key}": inner for key, inner in value.items()} if is_group else {name: value}
    return flat


def shareable_settings(config: TrainConfig) -> dict[str, Any]:
    """The settings that decide the result. None of them is a path."""
    return {
        name: value for name, value in flattened(asdict(config)).items() if name not in _FREE_TO_CHANGE | _LOCATIONS
    }


def settings_yaml(config: TrainConfig) -> str:
    settings = json.loads(json.dumps(asdict(config)))  # tuples become lists
    del settings["config"]
    safe = {name: without_secrets(value) if isinstance(value, str) else value for name, value in settings.items()}
    return yaml.safe_dump(safe, sort_keys=False, allow_unicode=True)


def run_identity(config: TrainConfig, plan: Plan) -> dict[str, Any]:
    init = plan.start.init
    return {
        "stage": plan.stage,
        "the data": "+".join(f"{s.source.count} images ({s.source.fingerprint[:12]})" for s in plan.samplers),
        "the validation data": plan.val and f"{plan.val.count} images ({plan.val.fingerprint[:12]})",
        "the starting weights": init and weights_checksum(init.network),
        **plan.identity,
        **shareable_settings(config),
    }
