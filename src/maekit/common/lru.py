"""A small cache that travels to worker processes."""

from collections.abc import Callable
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class LruCache(Generic[K, V]):
    """The results of a function for the keys used last. Unlike `lru_cache`, it can be sent to a worker."""

    def __init__(self, compute: Callable[[K], V], capacity: int) -> None:
        self._compute, self._capacity = compute, capacity
        self._values: dict[K, V] = {}

    def __getitem__(self, key: K) -> V:
        value = self._values.pop(key) if key in self._values else self._compute(key)
        self._values[key] = value  # now the newest
        if len(self._values) > self._capacity:
            del self._values[next(iter(self._values))]
        return value
