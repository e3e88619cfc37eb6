"""Old data under new settings."""

import math
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replaysvc.checkpoints import migration, reading, tfrecords
from replaysvc.checkpoints.reading import Checkpoint
from replaysvc.config.model import Config
from replaysvc.steps.disk import DamagedFile
from replaysvc.wire.generated.reverb_pb2 import Chunk, Item, TableCheckpoint


def migrated(priorities, *, times_sampled=None, inserts=None, samples=0, chunk_key=1, **table):
    """The limiter and items that result. An item's key is its place among the `priorities`."""
    inserts = inserts or len(priorities)
    counts = {"insert_count": inserts, "delete_count": inserts - len(priorities)}
    trajectory = {"columns": [{"chunk_slices": [{"chunk_key": 1, "length": 1}]}]}
    files = {
        reading.TABLES: [
            TableCheckpoint(table_name="t", rate_limiter={"sample_count": samples, **counts})
        ],
        reading.ITEMS: [
            Item(key=key, table="t", priority=priority, flat_trajectory=trajectory)
            for key, priority in enumerate(priorities)
        ],
        reading.CHUNKS: [Chunk(chunk_key=key) for key in (7, chunk_key, chunk_key)],
    }
    for item, count in zip(files[reading.ITEMS], times_sampled or (), strict=False):
        item.times_sampled = count
    config = Config(tables={"t": {"signature": "unchecked", "max_size": 100, **table}})
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as target:
        for name, messages in files.items():
            frames = tfrecords.Frames.of([each.SerializeToString() for each in messages])
            tfrecords.write_frames(Path(source, name), [frames])
        migration.migrate(Checkpoint(Path(source)), Path(target), config)
        result = Checkpoint(Path(target))
        assert [chunk.chunk_key for chunk in result.chunks()] == [1]
        return result.tables()["t"].rate_limiter, list(result.items())


@pytest.mark.parametrize(
    ("remover", "kept"),
    [
        ("fifo", [2, 3]),
        ("lifo", [0, 1]),
        ("min_heap", [0, 2]),
        ("max_heap", [1, 3]),
        ({"prioritized": 1}, [1, 3]),
    ],
)
def test_the_remover_chooses_what_a_smaller_table_keeps(remover, kept):
    limiter, items = migrated([5, 0, 9, 0], max_size=2, remover=remover)
    assert [item.key for item in items] == kept
    assert limiter.insert_count - limiter.delete_count == 2


def test_items_past_a_new_limit_of_uses_go():
    _, items = migrated([1, 1, 1], times_sampled=[3, 1, 2], max_times_sampled=2)
    assert [item.key for item in items] == [1]


def test_bad_priorities_are_mended_only_where_they_harm():
    priorities = [2, -1, math.inf, 0, 1e200, math.nan]
    _, items = migrated(priorities, sampler={"prioritized": 2})
    assert [item.priority for item in items] == [2, 2, 2, 0, 2, 2]
    _, items = migrated(priorities[:-1], sampler="min_heap")
    assert [item.priority for item in items] == priorities[:-1]


def test_a_missing_chunk_is_damage():
    with pytest.raises(DamagedFile, match=r"chunks\.tfrecord lacks 1 chunks"):
        migrated([1], chunk_key=2)


@settings(derandomize=True, deadline=None, database=None)
@given(
    size=st.integers(1, 20),
    evicted=st.integers(0, 10**9),
    samples=st.integers(0, 10**10),
    min_size=st.integers(1, 40),
    ratio=st.sampled_from([0.1, 1, 2.5, 64]),
)
def test_a_new_ratio_leaves_no_debt_on_either_side(size, evicted, samples, min_size, ratio):
    rate_limit = {"min_size": min_size, "samples_per_insert": ratio}
    limiter, _ = migrated(
        [1] * size, inserts=size + evicted, samples=samples, rate_limit=rate_limit
    )
    inserts_at_first_sample = limiter.insert_count + max(0, min_size - size)
    balance = inserts_at_first_sample * ratio - limiter.sample_count
    assert limiter.min_diff + 1 <= balance <= limiter.max_diff - ratio
