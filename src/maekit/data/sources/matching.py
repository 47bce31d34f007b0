"""From a table's cell to the image that it names."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from maekit.data.images.files import IMAGE_EXTENSIONS, extension
from maekit.data.sources.listing import Listing


class ImageFinder:
    """Finds the images whose paths end most like a cell, with or without an extension and in any letter case."""

    def __init__(self, root: Path, listing: Callable[[], Listing]) -> None:
        self.root = root
        self._listing = listing  # called only if a path does not exist as it stands
        self._prefix = _parts(f"{root.absolute()}/")[:-1]
        self._narrowed: dict[tuple[str, ...], dict[str, list[str]]] = {}

    def matches(self, cell: str) -> tuple[Sequence[str], int]:
        """The best matches, and how many folders of the cell they share."""
        *folders, name = _parts(cell)
        stem = _stem(name)
        found = self._by_stem.get(stem, [])
        ending: tuple[str, ...] = (stem,)
        for folder in reversed(folders):
            if not found or not (closer := self._by_folder(ending, found).get(folder)):
                break
            found, ending = closer, (folder, *ending)
        if len(found) > 1 and name != stem:
            found = [path for path in found if extension(path) == extension(name)] or found
        return found, len(ending) - 1

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        by_stem = defaultdict(list)
        for path in self._listing().images:
            by_stem[_plain(path[path.rfind("/") + 1 : path.rfind(".")])].append(path)
        return by_stem

    def _by_folder(self, ending: tuple[str, ...], paths: Sequence[str]) -> dict[str, list[str]]:
        """Paths that share an ending, by the folder before it. It is kept, as all files may have one name."""
        if ending in self._narrowed:
            return self._narrowed[ending]
        by_folder = defaultdict(list)
        for path in paths:
            parts = self._prefix + _parts(path)
            if len(parts) > len(ending):
                by_folder[parts[-len(ending) - 1]].append(path)
        if len(paths) > 1:
            self._narrowed[ending] = by_folder
        return by_folder


def as_path(cell: object) -> str:
    text = str(cell).strip().replace("\\", "/")
    return os.path.normpath(text) if "./" in text or "//" in text else text


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()  # macOS spells accents in names differently


def _parts(path: str) -> list[str]:
    return _plain(path).split("/")


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if extension(name) in IMAGE_EXTENSIONS else name
