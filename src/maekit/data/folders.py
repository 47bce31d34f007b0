"""Images as loose files: flat folders, class folders, and `train/` beside `val/`."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from maekit.data.labels import parse_labels
from maekit.data.limits import IMAGE_EXTENSIONS, check_bytes, extension, is_litter
from maekit.data.source import Contents, Labels, Shard, Source, Splits, split_name, spot_check
from maekit.errors import UnreadableImage
from maekit.files import digest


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


def files_source(name: str, root: Path, paths: Sequence[str], labels: Sequence[Labels]) -> Source:
    sizes, times, folder = [], [], str(root)
    for path in paths:
        try:
            status = os.stat(os.path.join(folder, path))
        except OSError:  # named when it is read, like any other bad file
            continue
        sizes.append(status.st_size)
        times.append(status.st_mtime_ns)
    files = Files(root, paths, labels)
    return Source(name, [files], digest(paths, labels, sizes, spot_check(files)), digest(times))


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
    """The folders under `root` by split, or nothing if they look like classes, of which `train` may be one."""
    folders = {
        split_name(path.name): path for path in sorted(root.iterdir()) if path.is_dir() and not is_litter(path.name)
    }
    only_splits = folders.keys() <= {"train", "validation", "test", "unlabeled", "unlabelled"}
    return folders if "train" in folders and ("validation" in folders or only_splits) else {}


def open_class_folders(folder: Path, root: Path) -> Source:
    """Each folder is a class, below any that merely wrap them all. Paths are kept relative to `root`."""
    paths = list(find_files(folder))
    parents = {path.rpartition("/")[0] for path in paths}
    wrappers = len(os.path.commonprefix([parent.split("/")[:-1] for parent in parents]))  # noqa: RUF071
    labels = {parent: parse_labels(parent.split("/")[wrappers]) for parent in parents}
    prefix = "" if folder == root else f"{folder.relative_to(root).as_posix()}/"
    return files_source(
        str(folder), root, [prefix + path for path in paths], [labels[path.rpartition("/")[0]] for path in paths]
    )


def single_image(path: Path) -> Splits:
    return {"train": partial(files_source, str(path), Path(), [str(path)], [()])}
