"""Sets of tars as sources. Counts come from a manifest, from img2dataset's statistics, or from one cached scan."""

import glob
import json
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
from braceexpand import braceexpand

from maekit.common.console import track
from maekit.common.errors import MaekitError, require
from maekit.common.files import digest
from maekit.common.parallel import parallel_map
from maekit.data.images.files import is_litter
from maekit.data.shards.location import Location, is_url, without_secrets
from maekit.data.shards.manifest import MANIFEST, UNFINISHED, ListedShard, ListedSplit, read_manifest
from maekit.data.shards.tar_shard import TarShard
from maekit.data.sources.classes import folder_labels
from maekit.data.sources.options import SourceOptions
from maekit.data.sources.source import Dataset, LabelCounts, Labels, Relabelled, Source
from maekit.data.sources.splits import files_by_split, find_splits, folder_of

_REMOTE_CHECKS = 256  # shards looked up before the start; the rest are checked as they are fetched
_THREADS = 16


def is_tar(name: str) -> bool:
    return name.lower().endswith((".tar", ".tar.gz", ".tgz"))


def open_tar_folder(folder: Location, options: SourceOptions) -> Dataset:
    """A local folder with a manifest, or any remote one."""
    _refuse_unfinished(folder)
    if not (manifest := read_manifest(folder)):
        tars = [tar for tar in folder.children("*") if is_tar(tar.name) and not is_litter(tar.name)]
        require(tars, f"{folder} lists no shards. Name them, as in .../train-{{000..099}}.tar.")
        return open_tars(str(folder), tars, options)
    if not options.splits and len(manifest) > 1:
        tars = [folder.child(shard.name) for listed in manifest.values() for shard in listed.shards]
        return open_tars(str(folder), tars, options)
    names = {split: f"{folder}:{split}" if len(manifest) > 1 else str(folder) for split in manifest}
    return Dataset(
        {split: partial(_listed_source, names[split], folder, listed, options) for split, listed in manifest.items()},
        {split: sum(shard.count for shard in listed.shards) for split, listed in manifest.items()},
    )


def open_tars(name: str, tars: Sequence[Location], options: SourceOptions) -> Dataset:
    """Splits come from the tars' folders, or else their names, or else the folders inside them."""
    by_split = files_by_split([str(tar) for tar in tars]) if options.splits else {}
    if len(by_split) < 2:
        source, folders = _tar_source(name, tars, options)
        return _split_by_members(source, folders, options)

    def open_split(split: str) -> Source:
        source, folders = _tar_source(f"{name}:{split}", [tars[index] for index in by_split[split]], options)
        return _split_by_members(source, folders, replace(options, splits=False)).splits["train"]()

    return Dataset({split: partial(open_split, split) for split in by_split})


def _split_by_members(source: Source, folders: Counter[str], options: SourceOptions) -> Dataset:
    """Read an archive of folders as if it were unpacked. Labels beside the images still beat the folders' names."""
    if not any(folders):
        return Dataset({"train": lambda: source}, {"train": source.count})
    try:
        layout = find_splits(folders, source.name) if options.splits else {}
    except MaekitError as error:
        source = replace(source, label_problem=str(error))
        return Dataset({"train": lambda: source}, {"train": source.count})
    by_split: dict[str, Counter[str]] = defaultdict(Counter)
    for folder, count in folders.items():
        by_split[layout.get(folder, ("train",))[0]][folder] = count

    def open_split(split: str) -> Source:
        part = source
        if len(by_split) > 1:
            inside = [folder_of(path) in by_split[split] for shard in source.shards for path in shard.open().paths]
            part = replace(source.select(np.array(inside)), name=f"{source.name}:{split}")
        if part.label_counts.labelled:
            return part
        try:
            classes = folder_labels(by_split[split], layout, part.name, options)
        except MaekitError as error:
            return replace(part, label_problem=str(error))
        shards = [Relabelled(shard, partial(_label_of_folder, classes)) for shard in part.shards]
        return replace(part, shards=shards, label_origin="folder names")

    return Dataset(
        {split: partial(open_split, split) for split in by_split},
        {split: found.total() for split, found in by_split.items()},
    )


def _label_of_folder(classes: Mapping[str, Labels], path: str, _: Labels) -> Labels:
    return classes[folder_of(path)]


def open_tar_pattern(pattern: str, options: SourceOptions) -> Dataset:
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
    return open_tars(name, tars, options)


def _refuse_unfinished(folder: Location) -> None:
    require(
        folder.child(UNFINISHED).read_if_present() is None,
        f"Packing of {folder} did not finish. Run the same `maekit shard` command again.",
    )


def _listed_source(name: str, folder: Location, listed: ListedSplit, options: SourceOptions) -> Source:
    shards = [TarShard(folder.child(shard.name), options, shard.count, shard.packed) for shard in listed.shards]
    return _checked_source(name, shards, listed.label_counts)[0]


def _tar_source(name: str, tars: Sequence[Location], options: SourceOptions) -> tuple[Source, Counter[str]]:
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


def _checked_source(name: str, shards: list[TarShard], label_counts: LabelCounts | None) -> tuple[Source, Counter[str]]:
    """Also the images in each folder inside the tars, if all of them had to be scanned."""
    if not shards:
        return Source(name, [], ""), Counter()
    first = shards[0]
    checked = shards[:: -(-len(shards) // _REMOTE_CHECKS)] if first.location.remote else shards
    packed_at = 0 if first.cached or not first.packed else int(first.location.parent.child(MANIFEST).stat()[1])
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(lambda group: [shard.check(packed_at) for shard in group], _deal(checked)))
        if not first.counted and _img2dataset_count(first) is not None:
            for shard, count in zip(shards, pool.map(_img2dataset_count, shards), strict=True):
                shard.count = shard.count if count is None else count
    unknown = [shard for shard in shards if not shard.counted]
    folders: Counter[str] = Counter()
    for shard, found in zip(
        unknown, track(parallel_map(_images_by_folder, unknown), "index", len(unknown)), strict=True
    ):
        shard.count = found.total()
        folders.update(found if len(unknown) == len(shards) else ())

    largest = max(shard.status[0] or 0 for shard in checked)
    for shard in shards:
        shard.cache_share = largest / (shard.options.cache_gb * 1e9) if shard.cached else 0.0
    foreign = [shard for shard in checked if not shard.packed]
    source = Source(
        name,
        [shard for shard in shards if shard.count],
        digest(
            [(shard.location.name, shard.count, shard.packed and shard.packed.crc) for shard in shards],
            [(shard.status[0], shard.options.fields) for shard in foreign],
        ),
        digest([shard.status[1] for shard in foreign]),
        shuffled=not foreign,
        known_counts=label_counts,
        label_origin="the tars' members" if foreign else "the shards",
        has_fields=bool(foreign),
    )
    return source, folders


def _images_by_folder(shard: TarShard) -> Counter[str]:
    return Counter(map(folder_of, shard.scanned_index().paths))


def _deal(shards: list[TarShard]) -> list[list[TarShard]]:
    return [shards[start::_THREADS] for start in range(_THREADS)]


def _img2dataset_count(shard: TarShard) -> int | None:
    stats = shard.location.parent.child(f"{shard.location.name.removesuffix('.tar')}_stats.json")
    try:
        return int(json.loads(data)["successes"]) if (data := stats.read_if_present()) else None
    except (ValueError, KeyError, TypeError):
        raise MaekitError(f"{stats} is damaged. Restore it, or remove it to have the shard scanned.") from None
