"""Packing, against webdataset, and the time and memory of very large data sets."""

import itertools
import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import maekit
from benchmarks.race import command_seconds, own_process, peak_memory
from maekit.common.console import show_table
from maekit.data.images.preprocessing import Preprocessing
from maekit.data.loading.loader import TrainLoader
from maekit.data.loading.sampler import Sampler
from maekit.data.loading.views import CropConfig
from maekit.data.shards.manifest import MANIFEST
from maekit.data.shards.tar_shard import index_name
from maekit.data.sources.listing import Listing
from maekit.data.sources.sources import Sources
from maekit.models.folder import save_model
from maekit.models.spec import Model, ModelSpec, build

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
    batches = TrainLoader([Sampler(source, 256, 0)], Preprocessing((32, 32)), CropConfig(), 0, 0).load(
        range(_BATCHES), [slice(0, 256)], 0
    )
    next(batches)
    seconds = time.perf_counter() - started
    peak = max(psutil.Process().memory_info().rss for _ in batches)
    return f"{source.count:,}", f"{seconds:.2f}", f"{(peak - memory) / 1e6:.0f}"


def opening(files: int = 10**6, rows: int = 2 * 10**6) -> None:
    """Time the opening of class folders of so many files, and of a table of so many rows. Each has its own process."""
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        paths = [f"{'folders' if n < files else 'more'}/class{n % 1000}/{n:07}.jpg" for n in range(rows)]
        for folder in {os.path.dirname(path) for path in paths}:
            Path(scratch, folder).mkdir(parents=True)
        for path in paths:
            os.mknod(os.path.join(scratch, path))
        table = Path(scratch, "table.csv")
        table.write_text("file_name,label\n" + "".join(f"{path},{path.split('/')[1]}\n" for path in paths))
        for source in (Path(scratch, "folders"), table):
            with own_process() as process:
                results.append((source.name, *process.submit(_open, source).result()))
    show_table(["source", "images", "seconds", "peak MB"], results)


def _open(source: Path) -> tuple[str, str, str]:
    started = time.perf_counter()
    count = Sources().open(str(source)).count
    return f"{count:,}", f"{time.perf_counter() - started:.1f}", f"{peak_memory():,.0f}"


def many_classes(images: int = 80_000, classes: int = 20_000) -> None:
    """Measure the peak memory of `evaluate` and `probe` with a very small model and very many classes."""
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        names, generator = tuple(f"c{n}" for n in range(classes)), np.random.default_rng(0)
        for n in range(images):
            file = Path(scratch, "images", names[n % classes], f"{n}.png")
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(generator.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(file)
        small = {"patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 1}
        for command, multi_label in (("evaluate", False), ("evaluate", True), ("probe", False)):
            spec = ModelSpec(
                "vit_tiny_patch16_224", Preprocessing((8, 8)), small, classes=names, multi_label=multi_label
            )
            save_model(Model(spec, build(spec)), Path(scratch, "model"))
            with own_process() as process:
                peak = process.submit(_peak_of, command, Path(scratch)).result()
            rows.append((command + ", multi-label" * multi_label, f"{peak:,.0f}"))
    show_table(["command", "peak MB"], rows)


def _peak_of(command: str, folder: Path) -> float:
    probing = {"val": folder / "images", "l2": 1e4} if command == "probe" else {}  # a penalty that ends the fit soon
    getattr(maekit, command)(model=folder / "model", data=folder / "images", **probing)
    return peak_memory()
