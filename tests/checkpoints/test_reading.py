"""Reading checkpoints, whole and damaged. format_1 was written by version 0.1: never remake it."""

import contextlib
import errno
import itertools
import json
import math
import os
import re
import shutil
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replaysvc.checkpoints import reading, tfrecords
from replaysvc.checkpoints.item_index import index_items
from replaysvc.checkpoints.reading import Checkpoint, newest_checkpoint
from replaysvc.checkpoints.recovery import open_newest
from replaysvc.errors import ReplayError, SpecError
from replaysvc.steps.disk import DamagedFile
from replaysvc.wire.generated.reverb_pb2 import Item

FORMAT_1 = Path(__file__).parent / "format_1/generation-00000001"
seeded = settings(derandomize=True, deadline=None, database=None)


def test_format_1_is_read():
    checkpoint = newest_checkpoint(FORMAT_1.parent)
    checkpoint.verify()
    assert checkpoint.manifest.config.tables["steps"].sequence.length == 1
    assert checkpoint.tables()["queue"].rate_limiter.sample_count == 2
    assert [item.key for item in checkpoint.items() if item.table == "queue"] == [3, 4, 5]


@seeded
@given(st.lists(st.tuples(st.binary(max_size=30), st.sampled_from([1, 20_000]), st.booleans())))
def test_the_selected_records_come_back(drawn):
    contents, keep = [x * times for x, times, _ in drawn], np.array([x[2] for x in drawn], bool)
    with tempfile.TemporaryDirectory() as folder:
        every, some = Path(folder, "every"), Path(folder, "some")
        tfrecords.write_frames(every, [tfrecords.Frames.of(contents)], compress=False)
        tfrecords.write_frames(some, tfrecords.select_frames(tfrecords.read_frames(every), keep))
        expected = list(itertools.compress(contents, keep))
        assert [x for frames in tfrecords.read_frames(some) for x in frames.contents] == expected
        assert zlib.decompress(some.read_bytes()) == tfrecords.Frames.of(expected).data


@seeded
@given(
    st.lists(
        st.builds(
            Item,
            table=st.sampled_from("ab"),
            key=st.sampled_from([0, 1, 2**64 - 1]),
            priority=st.sampled_from([0.0, -0.0, 2.5, -math.inf]),
            times_sampled=st.integers(0, 2),
        )
    )
)
def test_the_index_has_each_items_fields_even_where_they_are_zero(items):
    index = index_items([item.SerializeToString() for item in items], 5)
    found = [(*row, name) for name, own in index.items() for row in zip(*own, strict=True)]
    expected = [(i, x.key, x.priority, x.times_sampled, x.table) for i, x in enumerate(items, 5)]
    assert sorted(found) == expected


@pytest.mark.parametrize("call", ["stat", "listdir", "open"])
def test_one_io_error_anywhere_is_named_and_taken_neither_for_damage_nor_for_no_data(
    call, monkeypatch
):
    folder, owner = FORMAT_1.parents[1] / "journal_format_1", Path if call == "open" else os
    real, calls_left = getattr(owner, call), 0

    def failing_once(path, *arguments, **options):
        nonlocal calls_left
        calls_left -= str(folder) in str(path)
        if calls_left == 0 and str(folder) in str(path):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), str(path))
        return real(path, *arguments, **options)

    monkeypatch.setattr(owner, call, failing_once)
    for count in itertools.count(1):
        calls_left = count
        try:
            with contextlib.ExitStack() as stack:
                checkpoint, losses = open_newest(folder, stack)
                sizes = len(list(checkpoint.items())), len(list(checkpoint.chunks()))
        except ReplayError as error:
            assert type(error) is ReplayError
            assert re.match(f"{re.escape(str(folder))}.* cannot be read: Stale", str(error))
        else:
            assert (calls_left > 0, count > 1, sizes[0], losses) == (True, True, 4, [])
            break


@seeded
@given(st.sampled_from([*reading.DATA_FILES, reading.MANIFEST]), st.booleans(), st.data())
def test_a_cut_or_a_flipped_bit_is_found_and_the_file_named(name, is_stock, data):
    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copytree(FORMAT_1, Path(folder, "copy"))
        if is_stock and name != reading.MANIFEST:
            (path / reading.MANIFEST).unlink()
        content = bytearray((path / name).read_bytes())
        place = data.draw(st.integers(0, len(content) - 2))
        if data.draw(st.booleans()):
            del content[place:]
        else:
            content[place] ^= 0x40
        (path / name).write_bytes(content)
        try:
            Checkpoint(path).verify()
        except DamagedFile as error:
            assert error.path == path / name
        else:  # a compressed stream has bits that mean nothing
            assert list(Checkpoint(path).frames(name)) == list(Checkpoint(FORMAT_1).frames(name))
            assert is_stock


def test_a_newer_format_is_not_taken_for_damage(tmp_path):
    path = shutil.copytree(FORMAT_1, tmp_path / "copy")
    manifest = json.loads((path / reading.MANIFEST).read_text())
    (path / reading.MANIFEST).write_text(json.dumps(manifest | {"version": 3}))
    with pytest.raises(ReplayError, match="upgrade replaysvc") as raised:
        Checkpoint(path).verify()
    assert not isinstance(raised.value, DamagedFile)


def test_the_newest_checkpoint_is_found(tmp_path):
    with pytest.raises(SpecError, match="holds none"):
        open_newest(tmp_path, contextlib.ExitStack())
    for name in ("2030-01-01T00:00:00", "2030-01-02T00:00:00", "2030-01-03T00:00:00"):
        shutil.copytree(FORMAT_1, tmp_path / name, ignore=lambda *_: [reading.MANIFEST])
    (tmp_path / name / reading.DONE).unlink()
    assert newest_checkpoint(tmp_path).path.name == "2030-01-02T00:00:00"
    for name in ("generation-99999999", "generation-100000000", "generation-100000001.damaged"):
        shutil.copytree(FORMAT_1, tmp_path / name)
    assert newest_checkpoint(tmp_path).path.name == "generation-100000000"
