"""The journal's files, and what is made of them, with no server."""

import contextlib
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import replaysvc
from replaysvc.checkpoints import journal, tfrecords
from replaysvc.checkpoints.item_index import index_items
from replaysvc.checkpoints.recovery import Recovery
from replaysvc.checkpoints.table_history import Source, TableHistory
from replaysvc.config.model import Config, Table
from replaysvc.wire.generated.journal_pb2 import JournalCommit
from replaysvc.wire.generated.reverb_pb2 import Item
from tests.harness import numbers

FIXTURE = Path(__file__).with_name("journal_format_1")
CONFIG = Config(tables={"numbers": numbers()})


def test_a_journal_of_format_1_opens():
    with replaysvc.open_checkpoint(FIXTURE) as saved:
        found = {name: next(saved.batches(name, 10)).data.tolist() for name in saved.tables}
        assert found == {"numbers": [2, 4, 5], "cleared": [8]}
        assert (saved.journal_entries, saved.journal_losses) == (5, ())


def test_a_journal_of_format_2_opens():
    with replaysvc.open_checkpoint(FIXTURE.with_name("journal_format_2")) as saved:
        found = {name: next(saved.batches(name, 10)).data.tolist() for name in saved.tables}
        # In parts; less those that their reader reported; less those that the server counted.
        assert found == {"numbers": list(range(8)), "stack": [0, 1, 2], "queue": [3, 4]}


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    path = journal.segments(shutil.copytree(FIXTURE, tmp_path / "copy"))[-1].path
    path.write_bytes(path.read_bytes().replace(b"journal 1\n", b"journal 3\n"))
    with pytest.raises(replaysvc.ReplayError, match=r"format version 3.*upgrade replaysvc"):
        replaysvc.open_checkpoint(tmp_path / "copy")


def test_the_checksum_of_a_record_is_tfrecords():
    assert tfrecords.Frames.of([b"123456789"]).data[-4:] == (0xC78AB0E5).to_bytes(4, "little")


def write_segment(folder, commits, previous_bytes=0):
    """Returns the size after the header, and after each commit."""
    with contextlib.closing(journal.start_segment(folder, 0, CONFIG, previous_bytes)) as writer:
        ends = [writer.size]
        for position in range(commits):
            writer.append(JournalCommit(position=position, entries=[b"\0"]).SerializeToString())
            ends.append(writer.size)
    return ends


def read(folder):
    with contextlib.ExitStack() as stack:
        recovery = Recovery(folder, None, 0, stack)
        return recovery.entry_count, recovery.losses


def test_a_torn_end_is_normal_and_any_earlier_flip_is_named(tmp_path):
    ends = write_segment(tmp_path, 3)
    path = journal.segments(tmp_path)[0].path
    whole = path.read_bytes()
    for size in range(ends[0], ends[3]):
        for padding in (b"", bytes(100)):
            path.write_bytes(whole[:size] + padding)
            count = sum(whole[:end] == (whole[:size] + padding)[:end] for end in ends[1:])
            assert read(tmp_path) == (count, [])
    for offset in range(whole.index(b"\n") + 1, ends[2]):
        path.write_bytes(whole[:offset] + bytes([whole[offset] ^ 16]) + whole[offset + 1 :])
        count, losses = read(tmp_path)
        assert count == (3 if offset < ends[0] else 2)
        assert str(path) in losses[0]


def test_a_short_or_missing_segment_before_another_is_named(tmp_path):
    size = 0
    for _ in range(3):
        *_, before_last, size = write_segment(tmp_path, 2, size)
    middle = journal.segments(tmp_path)[1].path
    middle.write_bytes(middle.read_bytes()[:before_last])
    assert f"{middle} is damaged or cut short" in read(tmp_path)[1][0]
    middle.unlink()
    assert "lacks the segment after 00000001" in read(tmp_path)[1][0]


def add(history, source, keys, priority=1):
    items = [Item(key=key, table="t", priority=priority).SerializeToString() for key in keys]
    history.add(index_items(items, 0)["t"], source)


def kept(history, max_size, saved_inserts=0, **table):
    return history.outcome(Table(**numbers(max_size, **table)), saved_inserts)[0].keys.tolist()


@given(
    remover=st.sampled_from(["fifo", "lifo", "min_heap", "max_heap"]),
    max_size=st.integers(1, 6),
    actions=st.lists(st.sampled_from(["add"] * 6 + ["delete", "delete", "again", "clear"])),
    rng=st.randoms(),
)
def test_replaying_gives_what_the_table_held(remover, max_size, actions, rng):
    history, held, items = TableHistory(), [], []
    first_to_go = {
        "fifo": lambda item: item.key,
        "lifo": lambda item: -item.key,
        "min_heap": lambda item: item.priority,
        "max_heap": lambda item: -item.priority,
    }[remover]
    for entry, action in enumerate(actions, 1):
        if action == "add":
            items.append(Item(key=len(items), priority=rng.random()))
            add(history, Source(entry), [items[-1].key], items[-1].priority)
            held.append(items[-1])
            if len(held) > max_size:
                held.remove(min(held, key=first_to_go))
        elif action == "again" and held:
            add(history, Source(entry), [rng.choice(held).key])
        elif action == "delete" and items:
            key = rng.choice(items).key
            history.delete([key], entry)
            held = [item for item in held if item.key != key]
        elif action == "clear":
            history.clear()
            held = []
    assert kept(history, max_size, remover=remover) == [item.key for item in held]


def test_what_had_gone_before_the_checkpoint_is_not_put_after_it():
    history = TableHistory()
    add(history, Source(), [3, 4])
    add(history, Source(1, writer=7), [1, 2, 3, 4, 5])
    items, inserts = history.outcome(Table(**numbers(10)))
    assert (items.keys.tolist(), inserts) == ([3, 4, 5], 1)


def test_items_that_were_journaled_after_the_clear_that_removed_them_stay_gone():
    history = TableHistory()
    history.clear()
    add(history, Source(2, writer=7), [1, 2, 3, 4, 5])
    history.last_counts = JournalCommit.Counts(size=2, inserts=2)
    items, inserts = history.outcome(Table(**numbers(10)))
    assert (items.keys.tolist(), inserts) == ([4, 5], 2)


def test_counts_from_before_the_checkpoint_drop_none_of_its_unread_items():
    history = TableHistory()
    add(history, Source(), [3, 4, 5, 6])
    history.last_counts = JournalCommit.Counts(size=1, inserts=3, reads=2)
    assert kept(history, 10, saved_inserts=6, queue=True) == [3, 4, 5, 6]


@pytest.mark.parametrize("writers", [1, 2, 5])
@pytest.mark.parametrize("seed", range(10))
def test_a_queue_keeps_every_unread_item_however_its_writers_overtake(writers, seed):
    rng, history, max_size = np.random.default_rng(seed), TableHistory(), 6
    queue, unsynced, synced, entries, inserts = [], [[] for _ in range(writers)], set(), 0, 0
    for key in range(300):
        own = unsynced[writer := int(rng.integers(writers))]
        if rng.random() < 0.25:
            del queue[:1]
        elif rng.random() < 0.7 and len(queue) < max_size:
            queue.append(key)
            own.append((key, entries))
            inserts += 1
        elif own:
            entries += 1
            add(history, Source(entries, writer, sent_after=own[0][1]), dict(own))
            synced.update(dict(own))
            own.clear()
        size = len(queue)
        history.last_counts = JournalCommit.Counts(size=size, inserts=inserts, reads=inserts - size)
        found = kept(history, max_size, queue=True)
        assert synced.intersection(queue) <= set(found)
        assert len(found) <= writers * size


@given(st.lists(st.sampled_from(["add", "add", "read", "report", "sync"])), st.randoms())
def test_used_up_items_push_out_no_unread_one_however_late_they_are_reported(actions, rng):
    history, held, unsynced, read, entries = TableHistory(), [], [], [], 0
    for key, action in enumerate([*actions, "sync", "report"]):
        if action == "add" and len(held) < 3:
            held.append(key)
            unsynced.append(key)
        elif action == "read" and held:
            read.append((held.pop(rng.randrange(len(held))), entries))
        elif action == "report" and read:
            history.delete(dict(read), read[0][1] + 1, used_up=True)
            read, entries = [], entries + 1
        elif action == "sync" and unsynced:
            add(history, Source(entries := entries + 1), unsynced)
            unsynced = []
    assert kept(history, 3, max_times_sampled=1) == held
    assert not history.may_lack_unread


def test_a_stack_that_overflowed_says_that_it_may_lack_items():
    history = TableHistory()
    for key in range(5):
        add(history, Source(key + 1), [key])
    assert kept(history, 3, sampler="lifo", remover="lifo", max_times_sampled=1) == [2, 3, 4]
    assert history.may_lack_unread
