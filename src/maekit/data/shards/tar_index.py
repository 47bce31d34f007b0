"""Where each sample lies in a tar. Members are never unpacked to disk, and never unpickled."""

import json
import tarfile
from collections import defaultdict
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple, Self

from maekit.common.errors import MaekitError, abridged, require
from maekit.data.images.files import IMAGE_EXTENSIONS, MAX_BYTES, checksum, extension, is_litter
from maekit.data.sources.labels import LABEL_FIELDS, parse_labels
from maekit.data.sources.options import SourceOptions
from maekit.data.sources.source import Labels

_MAX_LABEL_BYTES = 16 * 2**20
_SAMPLE_PARTS = frozenset(["cls", "pkl", "pickle", "pyd", "pth", "npz"])  # each implies an image beside it
END_OF_TAR = bytes(1024)


class Sample(NamedTuple):
    """What is known of an image beside its bytes. Our own shards store it as the `.json` member."""

    original_path: str
    labels: Labels
    checksum: int | None = None  # of the original file
    group: str = ""


@dataclass(frozen=True)
class TarIndex:
    offsets: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    labels: list[Labels] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    checksums: list[int] = field(default_factory=list)  # of all the images, or else of no use

    def add(self, offset: int, size: int, sample: Sample) -> None:
        self.offsets.append(offset)
        self.sizes.append(size)
        self.paths.append(sample.original_path)
        self.labels.append(sample.labels)
        self.groups.append(sample.group)
        if sample.checksum is not None:
            self.checksums.append(sample.checksum)

    def to_bytes(self) -> bytes:
        return json.dumps(vars(self), separators=(",", ":")).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        stored = json.loads(data)
        shared: dict[Labels, Labels] = {}
        labels = [shared.setdefault(names, names) for names in map(tuple, stored["labels"])]
        checksums = stored.get("checksums", []) if len(stored.get("checksums", [])) == len(labels) else []
        return cls(stored["offsets"], stored["sizes"], stored["paths"], labels, stored.get("groups", []), checksums)


def cut_or_damaged(name: str) -> MaekitError:
    return MaekitError(f"The shard {name} is cut short, damaged or not a tar. Copy it again, or leave it out.")


def scan_tar(file: BinaryIO, name: str, options: SourceOptions, with_checksums: bool = False) -> TarIndex:
    """Every image is a sample. Its label comes from the members that share its name, wherever they lie.

    `with_checksums` reads the images too, which spares a remote tar a second download.
    """
    members = _list_members(file, name)
    wanted = options.image_field and f".{options.image_field.lstrip('.').lower()}"
    images = [
        path for path in members if (path.lower().endswith(wanted) if wanted else extension(path) in IMAGE_EXTENSIONS)
    ]
    pictures = {_key(path) for path in images if extension(path) != "npy"}
    images = [path for path in images if extension(path) != "npy" or _key(path) not in pictures]  # else it is a feature
    images_by_key, beside = defaultdict(list), defaultdict[str, dict[str, tarfile.TarInfo]](dict)
    for path in images:
        images_by_key[_key(path)].append(path)
    for path, member in members.items():
        beside[path.rpartition(".")[0]][extension(path)] = member
        require(
            extension(path) not in _SAMPLE_PARTS or _key(path) in images_by_key,
            f"In the shard {name}, {path!r} has no image beside it. Pickles are never read.",
        )

    index = TarIndex()
    for path in images:
        stem, key = path.rpartition(".")[0], _key(path)
        if len(images_by_key[key]) > 1 and stem[len(key) + 1 :].isalpha():
            raise MaekitError(
                f"In the shard {name}, one sample has several images: {abridged(images_by_key[key])}. "
                "Choose one by its ending, as in --source.image_field jpg."
            )
        try:
            sample = _describe(file, path, beside[key] | beside[stem], options)
        except ValueError:
            raise MaekitError(f"In the shard {name}, the label beside {path!r} is not valid text or JSON.") from None
        member = members[path]
        if with_checksums and sample.checksum is None and member.size <= MAX_BYTES:
            file.seek(member.offset_data)
            sample = sample._replace(checksum=checksum(file.read(member.size)))
        index.add(member.offset_data, member.size, sample)
    return index


def _key(path: str) -> str:
    """WebDataset's name for a sample: the path up to the first dot of the file name."""
    folder, slash, file = path.rpartition("/")
    return folder + slash + file.partition(".")[0]


def _list_members(file: BinaryIO, name: str) -> dict[str, tarfile.TarInfo]:
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            listed, end = tar.getmembers(), tar.offset
    except tarfile.TarError:
        raise cut_or_damaged(name) from None
    # tarfile takes a missing or damaged header for the end, so see that the real end is here.
    file.seek(end)
    tail = file.read(2**22)
    if len(tail) < len(END_OF_TAR) or tail.strip(b"\0") or file.read(1):
        raise cut_or_damaged(name)

    members: dict[str, tarfile.TarInfo] = {}
    for member in listed:
        path = member.name.removeprefix("./")
        if member.isdir() or any(map(is_litter, path.split("/"))):
            continue
        require(path not in members, f"The shard {name} holds {path!r} twice. Give each sample its own name.")
        member = members.get(member.linkname.removeprefix("./"), member) if member.islnk() else member
        if member.isreg() and not member.issparse():
            members[path] = member
        else:
            require(extension(path) not in IMAGE_EXTENSIONS, f"In the shard {name}, {path!r} is not a plain file.")
    return members


def _describe(file: BinaryIO, path: str, beside: dict[str, tarfile.TarInfo], options: SourceOptions) -> Sample:
    def text(ending: str) -> str:
        if beside[ending].size > _MAX_LABEL_BYTES:
            raise ValueError
        file.seek(beside[ending].offset_data)
        return file.read(beside[ending].size).decode("utf-8-sig")

    record = json.loads(text("json")) if "json" in beside else {}
    if not isinstance(record, dict):
        record = {"label": record}
    value: object = None
    if asked := options.label_field:
        value = text(asked) if asked in beside and asked != "json" else record.get(asked)
    elif "original_path" in record:  # our own, whose names say more than the index in `.cls`
        value = record.get("labels")
    elif "cls" in beside:
        value = None if (number := text("cls").strip()) == "-1" else number
    elif found := next((name for name in LABEL_FIELDS if name in record), None):
        value = record[found]
    elif "txt" in beside and "caption" not in record:  # img2dataset keeps captions in `.txt`
        value = text("txt")
    ours = record if "original_path" in record else {}
    group = "".join(parse_labels(record.get(options.group_field) or ours.get("group")))
    return Sample(
        ours.get("original_path") or path, parse_labels(value, options.separator), ours.get("checksum"), group
    )
