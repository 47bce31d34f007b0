"""Sets of tars as sources. Counts come from a manifest, from img2dataset's statistics, or from one cached scan."""

import glob
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from braceexpand import braceexpand

from maekit.common.console import track
from maekit.common.errors import MaekitError, require
from maekit.common.files import digest
from maekit.common.parallel import parallel_map
from maekit.data.images.files import is_litter
from maekit.data.shards.location import Location, is_url, without_secrets
from maekit.data.shards.manifest import MANIFEST, UNFINISHED, ListedShard, ListedSplit, read_manifest
from maekit.data.shards.tar_shard import TarShard
from maekit.data.sources.source import LabelCounts, Source, SourceOptions, Splits
from maekit.data.sources.splits import split_of_file

_REMOTE_CHECKS = 256  # shards looked up before the start; the rest are checked as they are fetched
_THREADS = 16


def is_tar(name: str) -> bool:
    return name.lower().endswith((".tar", ".tar.gz", ".tgz"))


def open_tar_folder(folder: Location, options: SourceOptions) -> Splits:
    """Empty if the folder holds no shards."""
    _refuse_unfinished(folder)
    if manifest := read_manifest(folder):
        return {
            split: partial(
                _listed_source, f"{folder}:{split}" if len(manifest) > 1 else str(folder), folder, listed, options
            )
            for split, listed in manifest.items()
        }
    found = (
        folder.children("*") if folder.remote else [folder.child(name) for name in sorted(os.listdir(folder.address))]
    )
    by_split: dict[str, list[Location]] = {}
    for tar in found:
        if is_tar(tar.name) and not is_litter(tar.name):
            by_split.setdefault(split_of_file(tar.name), []).append(tar)
    return {split: partial(_tar_source, str(folder), tars, options) for split, tars in by_split.items()}


def open_tar_pattern(pattern: str, options: SourceOptions) -> Splits:
    """One tar, a brace pattern or a glob."""
    name, tars = without_secrets(pattern), []
    try:
        addresses = [pattern] if os.path.exists(pattern) else list(braceexpand(pattern))
    except ValueError:
        raise MaekitError(f"The braces in {name} do not match.") from None
    for address in addresses:
        location = Location(address if is_url(address) else os.path.abspath(address))
        if location.remote and "*" in location.name:
            tars += location.parent.children(location.name)
        elif not location.remote and glob.has_magic(address) and not os.path.exists(address):
            tars += [Location(os.path.abspath(path)) for path in sorted(glob.glob(address, recursive=True))]
        else:
            tars.append(location)
    tars = [tar for tar in dict.fromkeys(tars) if is_tar(tar.name)]
    require(tars, f"No tar matches {name}.")
    return {"train": partial(_tar_source, name, tars, options)}


def _refuse_unfinished(folder: Location) -> None:
    require(
        folder.child(UNFINISHED).read_if_present() is None,
        f"Packing of {folder} did not finish. Run the same `maekit shard` command again.",
    )


def _listed_source(name: str, folder: Location, listed: ListedSplit, options: SourceOptions) -> Source:
    shards = [TarShard(folder.child(shard.name), options, shard.count, shard.packed) for shard in listed.shards]
    return _checked_source(name, shards, listed.label_counts)


def _tar_source(name: str, tars: Sequence[Location], options: SourceOptions) -> Source:
    listed: dict[Location, ListedShard] = {}
    label_counts = None
    for folder in dict.fromkeys(tar.parent for tar in tars):
        _refuse_unfinished(folder)
        for split in read_manifest(folder).values():
            entries = {folder.child(shard.name): shard for shard in split.shards}
            listed |= entries
            label_counts = split.label_counts if entries.keys() == set(tars) else label_counts
    shards = [
        TarShard(tar, options, listed[tar].count, listed[tar].packed) if tar in listed else TarShard(tar, options)
        for tar in tars
    ]
    return _checked_source(name, shards, label_counts)


def _checked_source(name: str, shards: list[TarShard], label_counts: LabelCounts | None) -> Source:
    if not shards:
        return Source(name, [], "")
    first = shards[0]
    checked = shards[:: -(-len(shards) // _REMOTE_CHECKS)] if first.location.remote else shards
    packed_at = 0 if first.cached or not first.packed else int(first.location.parent.child(MANIFEST).stat()[1])
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(lambda group: [shard.check(packed_at) for shard in group], _deal(checked)))
        if not first.counted and _img2dataset_count(first) is not None:
            for shard, count in zip(shards, pool.map(_img2dataset_count, shards), strict=True):
                shard.count = shard.count if count is None else count
    if unknown := [shard for shard in shards if not shard.counted]:
        counts = track(parallel_map(TarShard.scanned_count, unknown), "index", len(unknown))
        for shard, count in zip(unknown, counts, strict=True):
            shard.count = count

    largest = max(shard.status[0] or 0 for shard in checked)
    for shard in shards:
        shard.cache_share = largest / (shard.options.cache_gb * 1e9) if shard.cached else 0.0
    foreign = [shard for shard in checked if not shard.packed]
    return Source(
        name,
        [shard for shard in shards if shard.count],
        digest(
            [(shard.location.name, shard.count, shard.packed and shard.packed.crc) for shard in shards],
            [(shard.status[0], shard.options.fields) for shard in foreign],
        ),
        digest([shard.status[1] for shard in foreign]),
        shuffled=not foreign,
        known_counts=label_counts,
        has_fields=bool(foreign),
    )


def _deal(shards: list[TarShard]) -> list[list[TarShard]]:
    return [shards[start::_THREADS] for start in range(_THREADS)]


def _img2dataset_count(shard: TarShard) -> int | None:
    stats = shard.location.parent.child(f"{shard.location.name.removesuffix('.tar')}_stats.json")
    try:
        return int(json.loads(data)["successes"]) if (data := stats.read_if_present()) else None
    except (ValueError, KeyError, TypeError):
        raise MaekitError(f"{stats} is damaged. Restore it, or remove it to have the shard scanned.") from None
