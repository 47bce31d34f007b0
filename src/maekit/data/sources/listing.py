"""The files below a folder, less what systems and maekit itself leave there."""

import os
from collections import Counter, defaultdict
from pathlib import Path

from maekit.common.outputs import own_outputs
from maekit.data.images.files import IMAGE_EXTENSIONS, extension, is_litter

_KINDS_NAMED = 3


class Listing:
    """Paths are relative to the root, and sorted. Links are followed, except back to a folder above."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.images: list[str] = []
        self.images_in: Counter[str] = Counter()  # by folder
        self.others: dict[str, list[str]] = defaultdict(list)  # by extension
        self._walk(str(root), "", frozenset())
        arrays = [path for path in self.images if path.endswith((".npy", ".NPY"))]
        if 0 < 2 * len(arrays) <= len(self.images):  # beside as many pictures, they are features or labels
            self.others["npy"] = arrays
            self.images = [path for path in self.images if not path.endswith((".npy", ".NPY"))]
            self.images_in -= Counter(path[: path.rfind("/") + 1] for path in arrays)

    def with_extension(self, *extensions: str) -> list[str]:
        return sorted(path for ending in extensions for path in self.others.get(ending, ()))

    def passed_over(self, used: set[str]) -> list[str]:
        """The commonest kinds of file that are neither images nor used."""
        kinds = {ending: [path for path in paths if path not in used] for ending, paths in self.others.items()}
        kinds = dict(sorted(((k, paths) for k, paths in kinds.items() if paths), key=lambda kind: -len(kind[1])))
        named = [f"{len(paths):,} like {paths[0]!r}" for paths in list(kinds.values())[:_KINDS_NAMED]]
        total = sum(map(len, kinds.values()))
        return [f"{total:,} file(s) that are not images of a known format or their labels: {', '.join(named)}"] * bool(
            total
        )

    def _walk(self, folder: str, prefix: str, above: frozenset[str]) -> None:
        real = os.path.realpath(folder)
        if real in above:
            return
        with os.scandir(folder) as found:
            is_folder = {entry.name: entry.is_dir() for entry in found}
        for name in sorted(is_folder.keys() - own_outputs(Path(folder), is_folder)):
            if is_litter(name):
                continue
            if is_folder[name]:
                self._walk(os.path.join(folder, name), f"{prefix}{name}/", above | {real})
            elif (ending := extension(name)) in IMAGE_EXTENSIONS:
                self.images.append(prefix + name)
                self.images_in[prefix] += 1
            else:
                self.others[ending].append(prefix + name)
