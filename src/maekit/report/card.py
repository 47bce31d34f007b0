"""The model card. It is made from the model folder alone, which holds no path and no image."""

import re
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from maekit import COMMANDS
from maekit.inference.estimates import from_lineage
from maekit.inference.metrics import ESTIMATES, MEASURES, SCORED_ON
from maekit.models.spec import Model

_CLASSES_LISTED = 100
_MARKUP = re.compile(
    r"""[\\`*\[\]|~$#@{}]
    | (?<![^\W_])_ | _(?![^\W_])  # emphasis, which an underscore inside a word is not
    | &(?=\#?\w+;) | :(?=\S) | (?<=www)\.  # entities, links and emoji
    | ^[-+=] | (?<=\d)[.)](?=\s|$)  # lists""",
    re.VERBOSE | re.IGNORECASE,
)


def as_markdown_text(value: object) -> str:
    """Ordinary names stay as they are. Markdown is escaped, and HTML and line breaks become character references."""
    escaped = _MARKUP.sub(r"\\\g<0>", str(value))
    return re.sub(r"[<>]|[^\S ]|^ |[\x00-\x1f]", lambda match: f"&#{ord(match[0])};", escaped)


def render_card(model: Model, repository: str, licence: dict[str, str], has_curves: bool, has_onnx: bool) -> str:
    spec = model.spec
    scores = from_lineage(spec.lineage[-1]) if spec.lineage else {}
    task = "image-classification" if spec.classes else "image-feature-extraction"
    metadata: dict[str, Any] = {
        "library_name": "timm",
        "pipeline_tag": task,
        "tags": ["maekit", "timm", "transformers", *dict.fromkeys(entry["stage"] for entry in spec.lineage)],
        **licence,
        "base_model": spec.base_model if spec.base_model != repository else None,
    }
    if estimate := next((kind for kind in scores if kind in ESTIMATES), None):
        results = scores[estimate]
        scored = {
            "task": {"type": task},
            "dataset": {"type": "custom", "name": f"{results['count']:,} {SCORED_ON[estimate]}", "split": estimate},
            "metrics": [
                {"type": kind, "name": title, "value": round(results[name], 2)}
                for name, (kind, title) in MEASURES.items()
                if name in results
            ],
        }
        metadata["model-index"] = [{"name": repository.partition("/")[2], "results": [scored]}]
    environment = Environment(
        loader=PackageLoader("maekit.report", "."),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["text"] = as_markdown_text
    return environment.get_template("card.md.jinja").render(
        metadata=yaml.safe_dump({name: value for name, value in metadata.items() if value}, sort_keys=False),
        repository=repository,
        spec=spec,
        pixels=spec.preprocessing,
        millions=model.parameter_count / 1e6,
        scores=scores,
        measures=MEASURES,
        scored_on=SCORED_ON,
        stages={name: summary for name, (_, summary) in COMMANDS.items()},
        classes_listed=_CLASSES_LISTED,
        license=licence.get("license_name", licence["license"]),
        has_curves=has_curves,
        has_onnx=has_onnx,
    )
