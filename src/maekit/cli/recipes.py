"""Shipped recipes, and how layers of settings combine: a base recipe, the recipe, then flags."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from maekit.cli.parser import Parser
from maekit.common.errors import require
from maekit.common.outputs import is_run_folder
from maekit.common.settings import Settings

_HERE = Path(__file__).parents[1]
# A wheel holds the recipes inside the package; a checkout has them at its root.
_CONFIGS = _HERE / "configs" if (_HERE / "configs").is_dir() else _HERE.parents[1] / "configs"
_DEEPEST_RECIPE = 10
# Giving one of these makes the recipe's value of the others meaningless.
_DISPLACES = {
    "epochs": ("steps", "minutes"),
    "steps": ("epochs", "minutes"),
    "minutes": ("epochs", "steps"),
    "optim.base_lr": ("optim.lr",),
    "val_share": ("folds",),
    "backbone": ("backbone_args",),
    "init": ("backbone", "backbone_args", "patch_size"),
}


def recipe_names(stage: str) -> list[str]:
    return sorted(file.stem for file in (_CONFIGS / stage).glob("*.yaml"))


def find_recipe(stage: str, name: str, beside: Path = Path()) -> Path:
    """A YAML path, or a shipped recipe as `tiny32` or `mae/tiny32`."""
    own = beside / Path(name).expanduser()
    if own.is_file():
        return own
    short = name.removeprefix(f"{stage}/")
    require(
        short in recipe_names(stage),
        f"--config {name} is neither a file nor a {stage} recipe. The recipes are {', '.join(recipe_names(stage))}.",
    )
    return _CONFIGS / stage / f"{short}.yaml"


def read_recipe(parser: Parser, stage: str, file: Path, depth: int = 0) -> tuple[Settings, set[str]]:
    """A recipe's settings, on top of those that its `config` key names, and which of them the user wrote."""
    require(depth < _DEEPEST_RECIPE, f"{file} builds on itself through `config:`.")
    settings = parser.from_file(file)
    is_of_run = file.name == "config.yaml" and is_run_folder(file.parent)
    if is_of_run:  # wherever the run has been moved to
        settings["out"] = str(file.parent)
    is_shipped = file.resolve().parent == _CONFIGS.resolve() / stage
    written = set() if is_of_run or is_shipped else set(settings)
    if (base := settings.pop("config", None)) is None:
        return settings, written
    lower, written_below = read_recipe(parser, stage, find_recipe(stage, base, file.parent), depth + 1)
    return combine(lower, settings), written | (written_below - settings.keys())


def without_model_size(recipe: Settings) -> Settings:
    """A recipe that nobody asked for must not resize the model of --init."""
    return {name: value for name, value in recipe.items() if name not in ("image_size", "window_size")}


def combine(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> Settings:
    """`upper` wins. Dictionaries, such as `backbone_args`, are merged."""
    displaced = {
        other
        for name, others in _DISPLACES.items()
        if upper.get(name) is not None and not (name == "init" and upper[name] == lower.get(name))
        for other in others
    }
    kept = {name: value for name, value in lower.items() if name not in displaced}
    merged = {name: kept[name] | value for name, value in upper.items() if isinstance(kept.get(name), dict)}
    return kept | dict(upper) | merged
