"""Reading settings from flags, keywords and YAML files, all checked against one config class."""

import argparse
import dataclasses
import difflib
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser, set_parsing_settings

from maekit.common.errors import MaekitError, require
from maekit.common.files import read_text
from maekit.common.settings import MAIN, Settings, flat_fields, names_of


class Parser:
    """Each `from_` method returns only the settings that were given, and `build` fills in the defaults."""

    def __init__(self, command: str, config_type: Any, epilog: str = "") -> None:
        set_parsing_settings(docstring_parse_attribute_docstrings=True)
        self.config_type = config_type
        self.implied: set[str] = set()  # defaults that came with a group's dataclass, which nobody chose
        self._parser = ArgumentParser(
            prog=f"maekit {command}",
            usage="%(prog)s [FLAGS]",
            description=config_type.__doc__,
            epilog=epilog,
            exit_on_error=False,
        )
        self._add_flags()

    def from_flags(self, argv: Sequence[str]) -> Settings:
        """A bare `--dry_run` stands for `--dry_run true`."""
        switches = {f"--{name}" for name, field in flat_fields(self.config_type) if field.type in (bool, bool | None)}
        flags = [
            f"{flag}=true" if flag in switches and following.startswith("--") else flag
            for flag, following in zip(argv, [*argv[1:], "--"], strict=False)
        ]
        return self._parse(self._parser.parse_args, flags)

    def from_keywords(self, keywords: Mapping[str, Any]) -> Settings:
        for name, group in keywords.items():
            if dataclasses.is_dataclass(group) and not isinstance(group, os.PathLike):
                untouched = (f.name for f in dataclasses.fields(group) if getattr(group, f.name) == f.default)
                self.implied |= {f"{name}.{setting}" for setting in untouched}
        return self._parse(self._parser.parse_object, _as_yaml_values(keywords))

    def from_file(self, file: Path) -> Settings:
        read_text(file)  # for its plain message
        return self._parse(self._parser.parse_path, str(file))

    def build(self, settings: Settings) -> Any:
        values = self._parser.get_defaults()
        for name, value in settings.items():
            numbers = value if isinstance(value, tuple | list) else [value]
            finite = all(math.isfinite(number) for number in numbers if isinstance(number, float))
            require(finite, f"--{name} must be a finite number.")
            values[name] = value
        return self.config_type(**vars(self._parser.instantiate(values)))

    def _add_flags(self) -> None:
        main = self._parser.add_argument_group("Main flags")
        first_of_class = len(self._parser._action_groups)
        self._parser.add_class_arguments(self.config_type)
        others = self._parser._action_groups[first_of_class]
        others.title = "More flags"
        for name in names_of(self.config_type, MAIN):
            action = self._parser._option_string_actions[f"--{name}"]
            others._group_actions.remove(action)
            main._group_actions.append(action)

    def _parse(self, read: Callable[..., Any], given: Any) -> Settings:
        try:
            return dict(read(given, defaults=False).items())
        except (argparse.ArgumentError, TypeError) as error:
            lines = [line.strip() for line in str(error).splitlines()]
            message = "; ".join(line.rstrip(":") for line in lines if line)
        if message.startswith("unrecognized arguments: "):
            flag = message.split()[2].partition("=")[0]
            close = difflib.get_close_matches(flag, list(self._parser._option_string_actions), 1)
            message = f"unknown argument {flag}. " + (f"Did you mean {close[0]}?" if close else "See --help.")
        raise MaekitError(message)


def _as_yaml_values(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    if isinstance(value, Mapping):
        return {name: _as_yaml_values(item) for name, item in value.items()}
    return value
