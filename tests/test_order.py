from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import colour_folders, global_batches, jpeg, write_files, write_tar

import maekit
from maekit.data.loading.order import Order
from maekit.data.loading.sampler import Sampler
from maekit.data.sources.source import Shard, Source
from maekit.training.microbatches import split_batch

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


class Counted(Shard):
    def __init__(self, count):
        self.count = count

    def open(self):
        raise AssertionError("the order needs only counts")


@seeded
@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=30), st.integers(1, 40), st.integers(0, 9), st.integers(0, 10**6)
)
def test_each_sample_comes_once_in_any_epoch(counts, lanes, seed, epoch):
    total = sum(counts)
    found = Order(counts, seed, lanes).samples(np.arange(epoch * total, (epoch + 1) * total))
    assert sorted(found) == [(shard, index) for shard, count in enumerate(counts) for index in range(count)]


@seeded
@given(
    st.lists(st.integers(1, 20), min_size=1, max_size=20),
    st.integers(5, 33),
    st.integers(1, 5),
    st.integers(1, 9),
    st.booleans(),
)
def test_ranks_and_parts_share_out_the_same_stream(counts, batch_size, ranks, limit, shuffled):
    source = Source("made up", [Counted(count) for count in counts], "", shuffled=shuffled)
    whole, seen = Sampler(source, batch_size, 0), Counter()
    parts = [part for rank in range(ranks) for part in split_batch(batch_size, rank, ranks, limit)]
    for step in range(min(source.count, 40)):
        rows = whole.samples(step, slice(0, batch_size))
        assert [sample for part in parts for sample in Sampler(source, batch_size, 0).samples(step, part)] == rows
        seen.update(rows)
    assert max(seen.values()) - min(seen.values()) <= 1
    assert max(part.stop - part.start for part in parts) <= limit + 1


def test_a_machine_reads_about_its_share_of_the_shards():
    sampler = Sampler(Source("made up", [Counted(64)] * 256, "", shuffled=True), 128, 0)
    for machine in range(4):
        rows = slice(32 * machine, 32 * machine + 32)
        assert len({shard for step in range(128) for shard, _ in sampler.samples(step, rows)}) == 64


def test_repeated_augmentation_gives_each_image_three_rows_apart():
    rows = Sampler(Source("made up", [Counted(100)], ""), 12, 0, repeats=3).samples(0, slice(0, 12))
    assert set(Counter(rows).values()) == {3}
    assert all(rows[i] != rows[i + 1] for i in range(11))


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    root = tmp_path_factory.mktemp("numbered")
    images = write_files(root / "images", {f"{number}.jpg": jpeg(number) for number in range(48)})
    return maekit.shard(data=images, out=root / "shards", shard_size=10, workers=1)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(("ranks", "workers"), [(1, 1), (1, 3), (2, 0), (2, 1), (2, 3)])
def test_every_set_up_gets_the_same_batches(numbered, ranks, workers):
    assert global_batches(numbered, 8, 12, ranks, workers, limit=2) == global_batches(numbered, 8, 12)


def test_each_epoch_and_seed_has_its_own_order(numbered):
    paths, other_seed = (
        [p for batch, _ in global_batches(numbered, 8, 12, seed=seed) for p in batch] for seed in (0, 1)
    )
    assert sorted(paths[:48]) == sorted(paths[48:]) == sorted(f"{number}.jpg" for number in range(48))
    assert paths[:48] != paths[48:]
    assert paths != other_seed


def test_packed_classes_are_mixed_in_every_shard_and_nearly_every_batch(tmp_path):
    images = colour_folders(tmp_path / "images", 100, dict.fromkeys("abcd", (9, 9, 9)))
    shards = maekit.shard(data=images, out=tmp_path / "shards", shard_size=50, workers=1)
    for index in (shards / "index").iterdir():
        assert all(f'["{name}"]' in index.read_text() for name in "abcd")
    assert sum(len({path[0] for path in paths}) == 4 for paths, _ in global_batches(shards, 25, 16)) >= 15


def test_foreign_shards_of_one_class_each_are_mixed_in_every_batch(tmp_path):
    for name in "abcdef":
        write_tar(tmp_path / f"{name}.tar", {f"{name}{number}.jpg": jpeg() for number in range(10)})
    assert all(len({path[0] for path in paths}) == 6 for paths, _ in global_batches(tmp_path, 12, 5))
