"""Images as loose files: flat folders, class folders, and `train/` beside `val/`."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from maekit.common.errors import UnreadableImage
from maekit.common.files import digest
from maekit.data.images.files import IMAGE_EXTENSIONS, check_bytes, extension, is_litter
from maekit.data.sources.labels import parse_labels
from maekit.data.sources.source import Contents, Labels, Shard, Source, Splits, spot_check
from maekit.data.sources.splits import folders_by_split

_DATA_EXTENSIONS = IMAGE_EXTENSIONS | {"tar", "tgz", "gz", "parquet"}
_NOT_CLASSES = {"images", "image", "imgs", "img", "photos", "pictures", "jpegimages", "data", "unlabeled", "unlabelled"}


class Files(Shard):
    def __init__(self, root: Path, paths: Sequence[str], labels: Sequence[Labels]) -> None:
        self.root, self.paths, self.labels, self.count = str(root.absolute()), paths, labels, len(paths)

    def open(self) -> Contents:
        return Contents(self.paths, self.labels, self._read)

    def _read(self, index: int) -> bytes:
        try:
            with open(os.path.join(self.root, self.paths[index]), "rb", buffering=0) as file:
                check_bytes(os.fstat(file.fileno()).st_size)
                return file.readall()
        except OSError as error:
            raise UnreadableImage(error.strerror) from None


def files_source(
    name: str, root: Path, paths: Sequence[str], labels: Sequence[Labels], has_fields: bool = False
) -> Source:
    sizes, times, folder = [], [], str(root)
    for path in paths:
        try:
            status = os.stat(os.path.join(folder, path))
        except OSError:  # named when it is read, like any other bad file
            continue
        sizes.append(status.st_size)
        times.append(status.st_mtime_ns)
    files = Files(root, paths, labels)
    return Source(name, [files], digest(paths, labels, sizes, spot_check(files)), digest(times), has_fields=has_fields)


def find_files(folder: Path, extensions: frozenset[str] = IMAGE_EXTENSIONS) -> Iterator[str]:
    """Relative paths in sorted order. Links are followed, except back to a folder above."""

    def walk(path: str, prefix: str, above: frozenset[str]) -> Iterator[str]:
        if (real := os.path.realpath(path)) in above:
            return
        with os.scandir(path) as listing:
            entries = sorted((entry for entry in listing if not is_litter(entry.name)), key=lambda entry: entry.name)
        for entry in entries:
            if entry.is_dir():
                yield from walk(entry.path, f"{prefix}{entry.name}/", above | {real})
            elif extension(entry.name) in extensions:
                yield prefix + entry.name

    return walk(str(folder), "", frozenset())


def split_folders(root: Path) -> dict[str, Path]:
    """The folders under `root` by split, or nothing if they are classes. Folders without data do not count."""
    firsts = {
        path.name: next(find_files(path, _DATA_EXTENSIONS), None)
        for path in sorted(root.iterdir())
        if path.is_dir() and not is_litter(path.name)
    }
    nested = [name for name, first in firsts.items() if first and "/" in first]
    found = folders_by_split([name for name, first in firsts.items() if first], nested)
    return {split: root / name for split, name in found.items()}


def open_class_folders(folder: Path, root: Path) -> Source:
    """Each folder is a class, below any that merely wrap them all. Paths are kept relative to `root`."""
    paths = list(find_files(folder))
    parents = {path.rpartition("/")[0] for path in paths}
    wrappers = len(os.path.commonprefix([parent.split("/")[:-1] for parent in parents]))  # noqa: RUF071
    labels = {parent: parse_labels(parent.split("/")[wrappers]) for parent in parents}
    if len(names := set(labels.values()) - {()}) == 1 and names.pop()[0].lower() in _NOT_CLASSES:
        labels = dict.fromkeys(parents, ())
    prefix = "" if folder == root else f"{folder.relative_to(root).as_posix()}/"
    return files_source(
        str(folder), root, [prefix + path for path in paths], [labels[path.rpartition("/")[0]] for path in paths]
    )


def single_image(path: Path) -> Splits:
    return {"train": partial(files_source, str(path), Path(), [str(path)], [()])}
