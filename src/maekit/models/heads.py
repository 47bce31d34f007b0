"""The classification layers of a timm network."""

from typing import Any


def heads(network: Any) -> tuple[Any, ...]:
    """Two in a distilled DeiT, and otherwise one."""
    found = network.get_classifier()
    return found if isinstance(found, tuple) else (found,)
