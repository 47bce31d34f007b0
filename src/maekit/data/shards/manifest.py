"""`_info.json`: timm's list of shards and counts, with our additions under the key `maekit`."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Self

from maekit.common.errors import MaekitError, require_known_version
from maekit.data.shards.location import Location
from maekit.data.shards.tar_shard import Packed
from maekit.data.sources.source import LabelCounts
from maekit.data.sources.splits import usual_names

MANIFEST = "_info.json"
UNFINISHED = "PACKING_UNFINISHED"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class ListedShard:
    name: str
    count: int
    packed: Packed | None = None


@dataclass(frozen=True)
class ListedSplit:
    shards: list[ListedShard]
    label_counts: LabelCounts | None = None

    def to_json(self, name: str) -> dict[str, Any]:
        assert self.label_counts is not None
        return {
            "name": name,
            "num_samples": sum(shard.count for shard in self.shards),
            "filenames": [shard.name for shard in self.shards],
            "shard_lengths": [shard.count for shard in self.shards],
            "maekit": {**asdict(self.label_counts), "shards": [asdict(s.packed) for s in self.shards if s.packed]},
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        ours = stored.get("maekit")
        packed = [Packed(**entry) for entry in ours["shards"]] if ours else [None] * len(stored["filenames"])
        rows = zip(stored["filenames"], stored["shard_lengths"], packed, strict=True)
        label_counts = LabelCounts(ours["classes"], ours["labelled"], ours["multi_label"]) if ours else None
        return cls([ListedShard(*row) for row in rows], label_counts)


def manifest_json(splits: dict[str, ListedSplit], origin: str, content: str) -> dict[str, Any]:
    return {
        "maekit": {"format_version": FORMAT_VERSION, "packed_from": origin, "content": content},
        "splits": {name: split.to_json(name) for name, split in splits.items()},
    }


def read_manifest(folder: Location) -> dict[str, ListedSplit]:
    """Empty if the folder has none."""
    file = folder.child(MANIFEST)
    if (data := file.read_if_present()) is None:
        return {}
    try:
        stored = json.loads(data)
        require_known_version(str(file), stored.get("maekit", {}).get("format_version", 0), FORMAT_VERSION)
        names = usual_names(stored["splits"])
        return {names[name]: ListedSplit.from_json(split) for name, split in stored["splits"].items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise MaekitError(f"{file} is damaged. Restore it, or remove it to have the shards scanned.") from None


def is_packed_from(folder: Location, origin: str, content: str) -> bool:
    """Whether we packed a folder's shards from data and settings with these digests."""
    if not read_manifest(folder):
        return False
    ours = json.loads(folder.child(MANIFEST).read()).get("maekit", {})
    return ours.get("packed_from") == origin and ours.get("content", content) == content
