"""A training stage is a command that takes recipes and trains a `Method`."""

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, ParamSpec

from maekit.cli.command import Command
from maekit.cli.parser import Parser
from maekit.cli.recipes import combine, find_recipe, read_recipe, recipe_names, without_model_size
from maekit.common.console import announced, say
from maekit.common.settings import Settings
from maekit.runtime.devices import Runtime
from maekit.training.identity import deciding_settings
from maekit.training.inputs import Inputs
from maekit.training.method import Method
from maekit.training.run import run_method
from maekit.training.run_folder import RunFolder
from maekit.training.sizes import fitted_to

P = ParamSpec("P")


class Stage(Command[P, RunFolder]):
    """Settings come in layers, each beating the one before: the defaults, the recipe, and the flags."""

    def __init__(
        self, name: str, config_type: Callable[P, Any], method_for: Callable[[Any, Inputs, Runtime], Method]
    ) -> None:
        super().__init__(name, config_type, run_method)
        self.method_for = method_for

    def parser(self) -> Parser:
        return Parser(self.name, self.config_type, f"Recipes: {', '.join(recipe_names(self.name))}.")

    def execute(self, parser: Parser, flags: Settings) -> RunFolder:
        with announced("Reading the data."):
            config, given, inputs = self._resolve(parser, flags)
        given = {name: value for name, value in given.items() if name not in parser.implied}
        folder = RunFolder(Path(config.out or f"runs/{self.name}").expanduser())
        config = _as_it_began(config, given, folder)
        inputs.sources.as_version_1 = folder.format_version == 1
        with Runtime(config) as runtime:
            with announced("Checking the data, and loading the model."):
                method = self.method_for(config, inputs, runtime)
            return self.run(self.name, method, folder, given)

    def configure(self, keywords: Mapping[str, Any]) -> Any:
        """The config that a call with these keywords would train with."""
        parser = self.parser()
        return self._resolve(parser, parser.from_keywords(keywords))[0]

    def recipe(self, name: str) -> Settings:
        return read_recipe(self.parser(), self.name, find_recipe(self.name, name))[0]

    def _resolve(self, parser: Parser, flags: Settings) -> tuple[Any, Settings, Inputs]:
        """The config, the settings in it that the user gave, and its inputs."""
        if flags.get("config") is not None:
            recipe, written = read_recipe(parser, self.name, find_recipe(self.name, flags["config"]))
            settings = combine(recipe, flags)
            config = parser.build(settings)
            given = {name: value for name, value in settings.items() if name in written or name in flags}
            return config, given, Inputs(config.source, config.image_size)

        config = parser.build(flags)
        inputs = Inputs(config.source, config.image_size)
        name = f"{self.name}/{config.default_recipe(inputs)}"
        say(f"No --config was given, so the recipe is {name}.")
        recipe = self.recipe(name)
        if source := config.first_source(inputs):
            recipe = fitted_to(source, recipe, flags)
        return parser.build(combine(without_model_size(recipe) if config.init else recipe, flags)), flags, inputs


def _as_it_began(config: Any, given: Settings, folder: RunFolder) -> Any:
    """A recipe may have gained a setting since the run in the folder began. That run keeps the default."""
    if not (stored := folder.stored_identity()):
        return config
    newer = deciding_settings(config).keys() - stored.keys() - given.keys()
    return replace(config, **{field.name: field.default for field in fields(config) if field.name in newer})
