"""A stage is a settings dataclass and a function. The launcher, the command and the Python API all lead here."""

import argparse
import dataclasses
import difflib
import gc
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar

from jsonargparse import ArgumentParser, set_parsing_settings

from maekit.cli.recipes import Settings, combine, find_recipe, recipe_names, without_model_size
from maekit.common.console import printable, say
from maekit.common.errors import MaekitError, require

P = ParamSpec("P")
R = TypeVar("R")
_DEEPEST_RECIPE = 10
_INTERRUPTED = 130


class Command(Generic[P, R]):
    """Call it with the command's flags as keywords. A group of settings, such as `optim`, takes a dict."""

    def __init__(
        self,
        name: str,
        config_type: Callable[P, Any],
        run: Callable[[Any], R],
        show: Callable[[Any, R], None] | None = None,
    ) -> None:
        """`show` prints the result, on the command line only."""
        self.name, self.config_type, self.run, self.show = name, config_type, run, show
        self.__doc__, self.__wrapped__ = config_type.__doc__, config_type  # for `help` and completion in a notebook

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        require(not args, f"Give {self.name} its settings by name, as in data=...")
        return self.run(self.configure(kwargs))

    def configure(self, settings: Mapping[str, Any]) -> Any:
        parser = self._parser()
        return self._resolve(parser, self._parse(parser, parser.parse_object, _plain(settings)))

    def main(self, argv: Sequence[str] | None = None) -> None:
        gc.freeze()  # so that no collection, such as those at exit, visits all that was imported
        try:
            parser = self._parser()
            flags = _with_bare_switches(sys.argv[1:] if argv is None else argv, self.config_type)
            config = self._resolve(parser, self._parse(parser, parser.parse_args, flags))
            result = self.run(config)
            if self.show:
                self.show(config, result)
        except MaekitError as error:
            self._exit(str(error), error.exit_code)
        except OSError as error:
            self._exit(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}.", 1)
        except KeyboardInterrupt:
            self._exit("interrupted.", _INTERRUPTED)

    def _exit(self, message: str, code: int) -> NoReturn:
        print(printable(f"maekit {self.name}: {message}"), file=sys.stderr)
        raise SystemExit(code)

    def _parser(self) -> ArgumentParser:
        set_parsing_settings(docstring_parse_attribute_docstrings=True)
        recipes = ", ".join(recipe_names(self.name))
        parser = ArgumentParser(
            prog=f"maekit {self.name}",
            usage="%(prog)s [FLAGS]",
            epilog=recipes and f"Recipes: {recipes}.",
            exit_on_error=False,
        )
        parser.add_class_arguments(self.config_type)  # type: ignore[arg-type]
        return parser

    def _parse(self, parser: ArgumentParser, read: Callable[..., Any], given: Any) -> Settings:
        """Only the settings that were given."""
        try:
            return dict(read(given, defaults=False).items())
        except (argparse.ArgumentError, TypeError) as error:
            lines = [line.strip() for line in str(error).splitlines()]
            message = "; ".join(line.rstrip(":") for line in lines if line)
            if message.startswith("unrecognized arguments: "):
                flag = message.split()[2].partition("=")[0]
                close = difflib.get_close_matches(flag, list(parser._option_string_actions), 1)
                message = f"unknown argument {flag}. " + (f"Did you mean {close[0]}?" if close else "See --help.")
            raise MaekitError(message) from None

    def _resolve(self, parser: ArgumentParser, flags: Settings) -> Any:
        if flags.get("config") is not None:
            recipe = self._read_recipe(parser, find_recipe(self.name, flags["config"]))
            return self._instantiate(parser, combine(recipe, flags))
        config = self._instantiate(parser, flags)
        if not hasattr(config, "default_recipe"):
            return config
        name = f"{self.name}/{config.default_recipe()}"
        say(f"No --config was given, so the recipe is {name}.")
        recipe = self._read_recipe(parser, find_recipe(self.name, name))
        return self._instantiate(parser, combine(without_model_size(recipe) if config.init else recipe, flags))

    def _read_recipe(self, parser: ArgumentParser, file: Path, depth: int = 0) -> Settings:
        """A recipe may build on another, which its own `config` key names."""
        require(depth < _DEEPEST_RECIPE, f"{file} builds on itself through `config:`.")
        settings = self._parse(parser, parser.parse_path, str(file))
        if (base := settings.pop("config", None)) is None:
            return settings
        return combine(self._read_recipe(parser, find_recipe(self.name, base, file.parent), depth + 1), settings)

    def _instantiate(self, parser: ArgumentParser, settings: Settings) -> Any:
        defaults = parser.get_defaults()
        for name, value in settings.items():
            defaults[name] = value
        return self.config_type(**dict(vars(parser.instantiate(defaults))))  # type: ignore[call-arg]


def _plain(value: Any) -> Any:
    """Python values as a YAML file would hold them."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    return {name: _plain(item) for name, item in value.items()} if isinstance(value, Mapping) else value


def _switches(config_type: Any, prefix: str = "--") -> Iterator[str]:
    for field in dataclasses.fields(config_type):
        if dataclasses.is_dataclass(field.type):
            yield from _switches(field.type, f"{prefix}{field.name}.")
        elif field.type in (bool, bool | None):
            yield prefix + field.name


def _with_bare_switches(argv: Sequence[str], config_type: Any) -> list[str]:
    """Let `--dry_run` stand for `--dry_run true`."""
    switches = set(_switches(config_type))
    following = [*argv[1:], "--"]
    return [
        f"{flag}=true" if flag in switches and after.startswith("--") else flag
        for flag, after in zip(argv, following, strict=False)
    ]
