"""The `shard` command: pack any source into WebDataset shards."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from maekit.cli.command import Command
from maekit.common.console import Bar, say
from maekit.common.errors import MaekitError, require, require_positive
from maekit.common.files import cache_folder, digest, remove_partials, write_json
from maekit.common.outputs import empty_folder
from maekit.common.parallel import parallel_map
from maekit.common.settings import MAIN, Given
from maekit.data.images.unreadable import Unreadable
from maekit.data.shards.encoding import Encoding
from maekit.data.shards.location import Location
from maekit.data.shards.manifest import MANIFEST, UNFINISHED, ListedSplit, is_packed_from, manifest_json
from maekit.data.shards.packer import Packer
from maekit.data.sources.content import content_digest
from maekit.data.sources.discover import discover
from maekit.data.sources.options import SourceOptions
from maekit.data.sources.source import LabelCounts, Labels, Source, natural_order
from maekit.data.sources.sources import Sources


@dataclass(frozen=True, kw_only=True)
class ShardConfig:
    """Pack images into shuffled WebDataset shards."""

    data: Given = field(metadata=MAIN)
    """An image folder, a label table, other shards or a Hugging Face data set."""
    out: Given = field(metadata=MAIN)
    """A new or empty folder."""
    max_side: int | None = field(default=None, metadata=MAIN)
    """Shrink larger images to this many pixels on their longer side: photos as JPEG, and deeper images as TIFF."""
    quality: int | None = None
    """Save each 8-bit photo as a JPEG of this quality, 1 to 100, where that makes it smaller and so quicker."""
    shard_size: int | None = None
    """The most images in a shard. By default about 200 MB of them, and at most 10,000."""
    seed: int = 0
    """Decides the shuffle."""
    workers: int | None = None
    """Packing processes. By default, one for each core."""
    max_unreadable: float | None = None
    """The share of unreadable images at which to stop. By default 1%, or ten files in a small set."""
    source: SourceOptions = field(default_factory=SourceOptions)

    def __post_init__(self) -> None:
        require_positive(self, "max_side", "shard_size")
        require(self.quality is None or 1 <= self.quality <= 100, "--quality must be from 1 to 100.")
        require(self.seed >= 0, "--seed cannot be negative.")


def run(config: ShardConfig) -> Path:
    out = Path(config.out).expanduser()
    sources = {split: open_split() for split, open_split in Sources(config.source).splits(config.data).items()}
    fingerprints = {split: source.fingerprint for split, source in sources.items()}
    origin = digest(fingerprints, config.max_side, config.shard_size, config.seed)
    origin = digest(origin, config.quality) if config.quality else origin
    content = digest([content_digest(source, labelled=False) for source in sources.values()], config.source.group_field)
    try:
        with FileLock(cache_folder("locks") / digest(out.resolve()), timeout=0):
            if (out / UNFINISHED).exists():
                _clear_unfinished(out)
            if is_packed_from(Location(str(out)), origin, content):
                for open_split in discover(str(out), SourceOptions()).splits.values():
                    open_split()  # raises if a shard has since gone missing or changed
                say(f"{out} already holds these shards.")
            else:
                require(
                    not (out / MANIFEST).exists(),
                    f"{out} holds shards of other images, or with another --max_side, --quality, --shard_size or "
                    "--seed. Choose a new --out.",
                )
                _pack(config, sources, empty_folder(config.out), origin, content)
    except Timeout:
        raise MaekitError(f"Another process is packing into {out}. Wait for it, or choose a new --out.") from None
    return out


def _clear_unfinished(out: Path) -> None:
    """Only our own files go."""
    for tar in out.glob("*-" + "[0-9]" * 6 + ".tar"):
        tar.unlink()
    (out / MANIFEST).unlink(missing_ok=True)
    shutil.rmtree(out / "index", ignore_errors=True)
    remove_partials(out)
    (out / UNFINISHED).unlink()


def _pack(config: ShardConfig, sources: dict[str, Source], out: Path, origin: str, content: str) -> None:
    # One list for all splits, so that the index in `.cls` means the same in each.
    stated = dict.fromkeys(name for source in sources.values() for name in source.known_classes)
    found = {name for source in sources.values() for name in source.label_counts.classes}
    classes = [*stated, *sorted(found - stated.keys(), key=natural_order)]
    class_ids = {name: index for index, name in enumerate(classes)}
    total = sum(source.count for source in sources.values())
    unreadable, splits = Unreadable(total, config.max_unreadable), {}
    encoding = Encoding(config.max_side, config.quality)

    out.mkdir(parents=True, exist_ok=True)
    (out / UNFINISHED).touch()
    with Bar("shard", total) as bar:
        for split, source in sources.items():
            packer = Packer(source, split, out, class_ids, config.seed, encoding, config.shard_size)
            shards, labels = [], list[Labels]()
            for written in parallel_map(packer, range(packer.shard_count), config.workers):
                unreadable.add(written.unreadable)
                shards.append(written.shard)
                labels += written.labels
                bar.advance(written.shard.count + len(written.unreadable))
            splits[split] = ListedSplit(shards, LabelCounts.of(labels, classes))
    write_json(out / MANIFEST, manifest_json(splits, origin, content))
    (out / UNFINISHED).unlink()
    unreadable.summarise()
    for split, listed in splits.items():
        count = sum(shard.count for shard in listed.shards)
        say(f"{out}: {count:,} {split} images, {len(classes):,} classes, {len(listed.shards):,} shard(s)")


shard = Command("shard", ShardConfig, run)
