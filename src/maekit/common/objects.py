"""Data that a Python caller holds in memory. Settings are text, so each object goes by a name during the call."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_DATA_SETTINGS = ("data", "val", "unlabeled", "test")
_objects: ContextVar[Mapping[str, Any]] = ContextVar("objects")


@contextmanager
def named_objects(keywords: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The keywords, with a name in place of each such object."""
    held = {
        setting: value
        for setting, value in keywords.items()
        if setting in _DATA_SETTINGS and not isinstance(value, str | os.PathLike | None)
    }
    names = {setting: f"<{setting}, a {type(value).__name__}>" for setting, value in held.items()}
    token = _objects.set({**_objects.get({}), **{names[setting]: value for setting, value in held.items()}})
    try:
        yield {**keywords, **names}
    finally:
        _objects.reset(token)


def object_named(name: str) -> Any:
    return _objects.get({}).get(name)
