"""What makes a run the run that it is, and what it writes down about its settings."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from operator import attrgetter
from typing import Any

import yaml

from maekit.common.files import digest
from maekit.common.settings import EXECUTION, LOCATION, Settings, flat_fields, names_of
from maekit.data.shards.location import without_secrets
from maekit.data.sources.content import content_digest
from maekit.data.sources.source import Source
from maekit.models.checkpoint import weights_checksum
from maekit.models.spec import Model
from maekit.training.method import Method


def deciding_settings(config: Any) -> Settings:
    """The settings that decide the result. None of them is a path."""
    free = {*names_of(config, EXECUTION), *names_of(config, LOCATION)}
    return {name: attrgetter(name)(config) for name, _ in flat_fields(config) if name not in free}


def settings_yaml(config: Any) -> str:
    settings = json.loads(json.dumps(asdict(config)))  # tuples become lists
    settings.pop("config", None)
    safe = {name: without_secrets(value) if isinstance(value, str) else value for name, value in settings.items()}
    return yaml.safe_dump(safe, sort_keys=False, allow_unicode=True)


def run_identity(stage: str, method: Method) -> dict[str, Any]:
    trained = [(sampler.source, sampler.class_ids is not None) for sampler in method.samplers]
    val = (method.val, bool(method.objective.spec.classes)) if method.val else None
    inputs = inputs_identity(stage, trained, val, [method.init] if method.init else [])
    return inputs | method.identity() | deciding_settings(method.config)


def inputs_identity(
    stage: str, trained: Sequence[tuple[Source, bool]], val: tuple[Source, bool] | None, models: Sequence[Model]
) -> dict[str, Any]:
    """Each source comes with whether its labels are read."""
    return {
        "stage": stage,
        "the data": "+".join(_described(source) for source, _ in trained),
        "the validation data": val and _described(val[0]),
        "the data's content": digest([content_digest(*each) for each in (*trained, val) if each])[:12],
        "the starting weights": "+".join(weights_checksum(model.network) for model in models) or None,
    }


def _described(source: Source) -> str:
    return f"{source.count} images ({source.fingerprint[:12]})"
