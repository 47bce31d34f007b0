"""Loose files as a source."""

import os
from collections.abc import Sequence
from pathlib import Path

from maekit.common.files import digest
from maekit.data.images.files import read_file
from maekit.data.sources.source import Contents, Labels, Shard, Source, spot_check


class Files(Shard):
    def __init__(
        self, root: Path, paths: Sequence[str], labels: Sequence[Labels], groups: Sequence[str] | None = None
    ) -> None:
        self.root = str(root.absolute())
        self.paths = paths
        self.labels = labels
        self.groups = groups
        self.count = len(paths)

    def open(self) -> Contents:
        return Contents(self.paths, self.labels, self._read, groups=self.groups, root=self.root)

    def _read(self, index: int) -> bytes:
        return read_file(os.path.join(self.root, self.paths[index]))


def files_source(name: str, files: Files, base: str = "") -> Source:
    """The fingerprint takes paths from `base`, the folder of their table, as stored runs expect."""
    sizes, times = [], []
    prefix = os.path.join(files.root, "")
    for path in files.paths:
        try:
            status = os.stat(path if path.startswith("/") else prefix + path)
        except OSError:  # named when it is read, like any other bad file
            continue
        sizes.append(status.st_size)
        times.append(status.st_mtime_ns ^ status.st_ctime_ns << 1)  # a copy can keep the first, but not the second
    paths = [path.removeprefix(base) for path in files.paths] if base else files.paths
    return Source(name, [files], digest(paths, files.labels, sizes, spot_check(files)), digest(times))
