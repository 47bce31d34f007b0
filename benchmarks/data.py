"""Packing, against webdataset, and starting on very large data sets."""

import itertools
import json
import os
import tempfile
import time
from pathlib import Path

import psutil

import maekit
from benchmarks.race import command_seconds, own_process
from maekit.common.console import show_table
from maekit.data.loading.loader import TrainLoader
from maekit.data.loading.sampler import Sampler
from maekit.data.loading.views import CropConfig
from maekit.data.shards.manifest import MANIFEST
from maekit.data.shards.tar_shard import index_name
from maekit.data.sources.listing import Listing
from maekit.data.sources.sources import Sources

_SHARD_COUNTS, _BATCHES = (100, 1000, 10_000), 100
_SHARD_WRITER_LOOP = """
import pathlib, random, sys, webdataset
files = sorted(pathlib.Path(sys.argv[1]).glob("*/*"))
random.Random(0).shuffle(files)
classes = {name: index for index, name in enumerate(sorted({file.parent.name for file in files}))}
with webdataset.ShardWriter(sys.argv[2] + "/%06d.tar", maxcount=10000, verbose=0) as sink:
    for key, file in enumerate(files):
        sink.write({"__key__": f"{key:09}", "jpg": file.read_bytes(), "cls": classes[file.parent.name]})
"""


def pack(thumbnails: Path, times: int = 10) -> None:
    """Time whole packing commands on some class folders, and on that many times as many images."""
    files, rows = list(Listing(thumbnails).images), []
    with tempfile.TemporaryDirectory(dir=thumbnails.parent) as scratch:
        for copies in (1, times):
            tree = Path(scratch) / f"images{copies}"
            for folder in {Path(file).parent for file in files}:
                (tree / folder).mkdir(parents=True)
            for copy, file in itertools.product(range(copies), files):
                os.link(thumbnails / file, tree / file.replace("/", f"/{copy}-"))
            ours, theirs = (tempfile.mkdtemp(dir=scratch) for _ in range(2))
            seconds = (
                command_seconds("-m", "maekit", "shard", "--data", tree, "--out", ours),
                command_seconds("-c", _SHARD_WRITER_LOOP, tree, theirs),
            )
            rows.append(
                (
                    f"{copies * len(files):,}",
                    f"{seconds[0]:.1f}",
                    f"{seconds[1]:.1f}",
                    f"{seconds[1] / seconds[0]:.2f}x",
                )
            )
    show_table(["images", "maekit, s", "ShardWriter, s", "ratio"], rows)


def manifest(thumbnails: Path) -> None:
    """Time the first batch and watch memory, on made-up data sets whose shards are links to one real shard."""
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        real = maekit.shard(data=str(thumbnails), out=f"{scratch}/real", shard_size=10_000)
        for shards in _SHARD_COUNTS:
            with own_process() as process:
                rows.append(
                    process.submit(_start_loading, _made_up(real, Path(scratch) / str(shards), shards)).result()
                )
    show_table(["samples", "first batch, s", f"MB added after {_BATCHES} batches"], rows)


def _made_up(real: Path, folder: Path, count: int) -> Path:
    stored = json.loads((real / MANIFEST).read_text())
    split = stored["splits"]["train"]
    first, names = split["filenames"][0], [f"train-{number:06}.tar" for number in range(count)]
    (folder / "index").mkdir(parents=True)
    for name in names:
        (folder / name).symlink_to(real / first)
        (folder / index_name(name)).symlink_to(real / index_name(first))
    split |= {"filenames": names, "shard_lengths": split["shard_lengths"][:1] * count}
    split["maekit"]["shards"] = split["maekit"]["shards"][:1] * count
    (folder / MANIFEST).write_text(json.dumps(stored))
    return folder


def _start_loading(folder: Path) -> tuple[str, str, str]:
    memory, started = psutil.Process().memory_info().rss, time.perf_counter()
    source = Sources().open(str(folder))
    batches = TrainLoader([Sampler(source, 256, 0)], (32, 32), CropConfig(), 0, 0).load(
        range(_BATCHES), [slice(0, 256)], 0
    )
    next(batches)
    seconds = time.perf_counter() - started
    peak = max(psutil.Process().memory_info().rss for _ in batches)
    return f"{source.count:,}", f"{seconds:.2f}", f"{(peak - memory) / 1e6:.0f}"
