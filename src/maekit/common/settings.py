"""A command's settings are the fields of its config. A field's metadata says what kind of setting it is."""

from collections.abc import Iterator
from dataclasses import Field, fields, is_dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

Settings = dict[str, Any]  # by dotted name, as in `optim.lr`

# A path or a name. From Python it may also be a run, or data in memory, which a command turns into text.
if TYPE_CHECKING:
    Given: TypeAlias = Any
else:
    Given = str

MAIN = {"main": True}  # nearly everyone needs it, so --help starts with it
LOCATION = {"location": True}  # names data or weights, which are compared by content and so may move
EXECUTION = {"execution": True}  # says only how a run is carried out, and may change when it is resumed


def flat_fields(config_type: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any]]]:
    """Each setting by its dotted name, through groups such as `optim`."""
    for field in fields(config_type):
        if is_dataclass(field.type):
            yield from flat_fields(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


def names_of(config_type: Any, kind: dict[str, bool]) -> list[str]:
    return [name for name, field in flat_fields(config_type) if kind.items() <= field.metadata.items()]
