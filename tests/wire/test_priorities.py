"""Priorities of new items, updates, weights and mixtures."""

import subprocess
import sys

import dm_env
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import replaysvc
from replaysvc import SpecError
from replaysvc.adders import BlockPriority, NStepTransitionAdder
from replaysvc.datasets import importance_weights
from replaysvc.datasets.item_tables.sources import Apportioner
from replaysvc.wire.generated.control_pb2 import Request
from replaysvc.wire.priorities import PRIORITY_FLOOR
from replaysvc.wire.rpc import retry
from replaysvc.wire.rpc.connection import Connection
from replaysvc.wire.rpc.watcher import Watcher
from tests.harness import eventually
from tests.model import NUMBERED, ONE_STEP, drain, fill, leaf, queue, step_to

PRIORITIZED = {**ONE_STEP, "max_size": 1000, "sampler": {"prioritized": 0.5}}
TABLES = {
    "online": PRIORITIZED,
    "demos": PRIORITIZED,
    "largest": PRIORITIZED,
    **{
        f"exponent_{exponent}": {**PRIORITIZED, "sampler": {"prioritized": exponent}}
        for exponent in (0.6, 1, 2)
    },
    "other": {**PRIORITIZED, "environment": {**NUMBERED, "action": leaf(2)}},
    "best_first": {**ONE_STEP, "max_size": 100, "sampler": "max_heap", "max_times_sampled": 1},
    "twice": {**ONE_STEP, "max_size": 100, "sampler": "fifo", "max_times_sampled": 2},
    "windows": queue(sequence={"length": 3, "period": 3, "end_of_episode": "truncate"}),
}
CONFIG = {"environment": NUMBERED, "tables": TABLES}


@pytest.fixture
def replay(address):
    with replaysvc.connect(address, 30) as client:
        yield client
        for name in TABLES:
            client.clear(name)


def sample(replay, table, size=2000):
    with replay.batches(table, size, read_ahead=0) as batches:
        return next(batches)


def by_number(batch, field):
    return dict(
        zip(batch.data.observation.tolist(), getattr(batch.info, field).tolist(), strict=True)
    )


def test_each_table_gets_its_own_functions_priority(replay):
    functions = {"online": lambda item: item.next_observation**2, "demos": None}
    with NStepTransitionAdder(replay, 1, 1.0, priority_fns=functions) as adder:
        adder.add_priority_table("best_first", lambda item: -item.observation)
        adder.add_first(dm_env.restart(0))
        for number in range(3):
            adder.add(*step_to(number))
    assert by_number(sample(replay, "online"), "priority") == {0: 1, 1: 4, 2: 9}
    assert by_number(sample(replay, "demos"), "priority") == {0: 1, 1: 1, 2: 1}
    assert [s.info.priority for s in drain(replay, "best_first")] == [0, -1, -2]


def test_a_function_runs_in_the_add_that_finishes_its_unpadded_item(replay):
    current = 0
    with replay.adder("windows", priority=lambda item: 10 * current + len(item.reward)) as adder:
        adder.add_first(dm_env.restart(0))
        for current in range(1, 5):
            adder.add(0, (dm_env.termination if current == 4 else dm_env.transition)(0, current))
    assert [s.info.priority for s in drain(replay, "windows")] == [33, 42]


@pytest.mark.parametrize("bad", [np.nan, -1.0, np.inf, 1e250, "high", [1.0, 2.0]])
def test_a_bad_priority_refuses_the_step(replay, bad):
    answers = iter([bad, 3.0])
    with replay.adder("online", priority=lambda item: next(answers)) as adder:
        adder.add_first(dm_env.restart(0))
        with pytest.raises(SpecError, match=r"table 'online': the priority"):
            adder.add(*step_to(0))
        adder.add(*step_to(0))
    assert by_number(sample(replay, "online"), "priority") == {0: 3}


def test_a_block_function_sees_many_items_at_once(replay):
    sizes = []

    def priorities(block):
        sizes.append(len(block.observation))
        return block.observation + 1

    with replay.vector_adder(
        "online", 4, priority=BlockPriority(priorities), max_delay=99
    ) as adder:
        adder.add_first(np.arange(4))
        for start in (4, 8):
            adder.add(np.zeros(4), np.arange(4) + start, *np.zeros((3, 4)))
    assert sizes == [8]
    assert by_number(sample(replay, "online"), "priority") == {n: n + 1 for n in range(8)}


def test_a_failed_block_function_is_raised_and_its_items_are_kept(replay):
    with replay.adder("online", priority=BlockPriority(lambda b: b.reward * np.nan)) as adder:
        adder.add_first(dm_env.restart(0))
        adder.add(*step_to(0))
        with pytest.raises(SpecError, match="is nan"):
            adder.flush()
    assert np.isfinite(by_number(sample(replay, "online"), "priority")[0])


def test_sampling_follows_priority_to_the_exponent(replay):
    fill(replay, "online", range(5))
    keys = by_number(sample(replay, "online"), "key")
    replay.update_priorities("online", [keys[n] for n in range(5)], [1, 4, 9, 16, 100])
    replay.flush()
    batch, shares = sample(replay, "online", 20_000), np.array([1, 2, 3, 4, 10]) / 20
    counts = np.bincount(batch.data.observation)
    # Chi-squared with four degrees of freedom passes 45 about once in 250 million runs.
    assert np.sum((counts - 20_000 * shares) ** 2 / (20_000 * shares)) < 45
    np.testing.assert_allclose(batch.info.probability, shares[batch.data.observation])
    weights = importance_weights(batch.info, beta=1.0)
    assert weights.dtype == np.float32
    np.testing.assert_allclose(weights, 0.05 / shares[batch.data.observation], rtol=1e-6)


@pytest.mark.parametrize("bad", [np.nan, -0.5, np.inf])
def test_an_update_is_checked_whole_before_any_of_it_is_sent(replay, bad):
    fill(replay, "online", range(2))
    keys = list(by_number(sample(replay, "online"), "key").values())
    with pytest.raises(SpecError, match="priority 1 of 2 is"):
        replay.update_priorities("online", keys, [5.0, bad])
    with pytest.raises(SpecError, match="2 keys, but priorities has shape"):
        replay.update_priorities("online", keys, [5.0])
    with pytest.raises(SpecError, match="keys are float64"):
        replay.update_priorities("online", np.array(keys, float), [5.0, 5.0])
    replay.flush()
    assert by_number(sample(replay, "online"), "priority") == {0: 1, 1: 1}


def test_repeated_and_unknown_keys_are_harmless_and_zero_gets_a_floor(replay):
    fill(replay, "online", range(20))
    keys = list(by_number(sample(replay, "online"), "key").values())
    replay.update_priorities("online", [keys[0], 12345, *keys], [7, 7] + [0] * 20)
    replay.flush()
    assert by_number(sample(replay, "online"), "priority") == dict.fromkeys(
        range(20), PRIORITY_FLOOR
    )


@pytest.mark.parametrize(
    "exponent, least, most", [(0.6, 1e-8, 4.6416e8), (1, 1e-5, 1e5), (2, 0.0031623, 316.23)]
)
def test_draws_are_right_after_huge_priorities_have_come_and_gone(
    replay, caplog, exponent, least, most
):
    table = f"exponent_{exponent}"
    fill(replay, table, range(3))
    keys = np.unique(sample(replay, table).info.key)
    for priorities in ([0, 0, 0], [1e8, 0, 0], [0, 0, 0], [1e30, 1e11, 1e30]):
        replay.update_priorities(table, keys, priorities)
    replay.flush()
    np.testing.assert_allclose(sample(replay, table).info.priority, most, rtol=1e-4)
    for priorities in 10 ** np.random.default_rng(0).uniform(-10, 12, (200, 3)):
        replay.update_priorities(table, keys, priorities)
    replay.update_priorities(table, keys, [0, 0, 0])
    replay.flush()
    batch = sample(replay, table, 6000)
    np.testing.assert_allclose(batch.info.priority, least, rtol=1e-4)
    np.testing.assert_allclose(batch.info.probability, 1 / 3, rtol=1e-4)
    assert np.abs(np.bincount(batch.data.observation) - 2000).max() < 220  # six deviations
    assert caplog.text.count("are clipped") == 1


def priority_of_a_new_item(replay, table):
    with replay.adder(table, priority="max") as adder:
        adder.add_first(dm_env.restart(999))
        adder.add(*step_to(999))
    batch = sample(replay, table)
    replay.delete(table, batch.info.key[batch.data.observation == 999])
    return by_number(batch, "priority")[999]


@pytest.mark.parametrize("is_by_another_process", [False, True])
def test_clearing_a_table_resets_its_largest_priority(replay, address, is_by_another_process):
    replay.update_priorities("largest", [1], [40.0])
    replay.flush()
    assert priority_of_a_new_item(replay, "largest") == 40
    if is_by_another_process:
        code = f"import replaysvc; replaysvc.connect({address!r}).clear('largest')"
        subprocess.run([sys.executable, "-c", code], check=True)
    else:
        replay.update_priorities("largest", [1], [50.0])
        replay.clear("largest")
    eventually(lambda: priority_of_a_new_item(replay, "largest") == 1, seconds=5)
    replay.update_priorities("largest", [1], [3.0])
    replay.flush()
    eventually(lambda: priority_of_a_new_item(replay, "largest") == 3, seconds=5)


def test_a_largest_priority_that_is_out_of_range_is_clipped(replay, address):
    connection = Connection(address)
    connection.post(Request(max_priority={"table": "largest", "priority": 1e300}))
    eventually(lambda: connection.fetch_info(fresh_status=True).status.max_priorities["largest"])
    priority = priority_of_a_new_item(replaysvc.connect(address, 30), "largest")
    assert priority == pytest.approx(1e12)


def test_items_can_be_deleted_and_tables_cleared(replay):
    fill(replay, "online", range(4))
    keys = by_number(sample(replay, "online"), "key")
    replay.delete("online", [keys[0]])
    replay.mutate_priorities("online", updates={keys[1]: 2.0}, deletes=[keys[2]])
    assert by_number(sample(replay, "online"), "priority") == {1: 2, 3: 1}
    replay.clear("online")
    assert replay.tables()["online"].size == 0


def test_new_items_get_the_largest_priority_that_another_process_set(replay, address):
    with replay.adder("largest", priority="max") as adder:
        adder.add_first(dm_env.restart(0))
        adder.add(*step_to(0))
        key = sample(replay, "largest", 1).info.key[0]
        update = f"update_priorities('largest', [{key}], [40.0])"
        code = f"import replaysvc; replaysvc.connect({address!r}).{update}"
        subprocess.run([sys.executable, "-c", code], check=True)

        def newest_priority():
            adder.add(*step_to(1))
            adder.flush()
            batch = sample(replay, "largest", 200)
            return batch.info.priority[batch.info.key != key].max(initial=0)

        eventually(lambda: newest_priority() == 40)


def test_an_item_is_given_as_often_as_its_table_allows(replay):
    fill(replay, "twice", range(3))
    assert replay.can_sample("twice", 6) and not replay.can_sample("twice", 7)
    assert sample(replay, "twice", 6).data.observation.tolist() == [0, 0, 1, 1, 2, 2]


def test_a_mixture_has_its_shares_in_every_batch_and_updates_find_their_table(replay):
    fill(replay, "demos", range(100, 102))
    fill(replay, "online", range(8))
    mixture = {"demos": 0.25, "online": 0.75}
    with replay.batches(mixture, 10) as batches:
        samples = [next(batches) for _ in range(20)]
    demos = [int((s.data.observation >= 100).sum()) for s in samples]
    assert (set(demos), sum(demos)) == ({2, 3}, 50)
    info, is_demo = samples[0].info, samples[0].data.observation >= 100
    np.testing.assert_allclose(info.probability, np.where(is_demo, 0.25 / 2, 0.75 / 8))
    assert set(info.table_size) == {10}
    np.testing.assert_allclose(importance_weights(info, 1.0), np.where(is_demo, 0.75, 1))
    replay.update_priorities(mixture, info.key, np.where(is_demo, 9.0, 4.0))
    replay.flush()
    assert [sample(replay, name).info.priority.max() for name in mixture] == [9, 4]


def test_an_update_of_nothing_but_padding_is_no_error(replay):
    fill(replay, "online", range(2))
    replay.update_priorities("online", np.zeros(3, np.uint64), [5.0] * 3)
    replay.flush()
    assert sample(replay, "online").info.priority.max() == 1


def test_tables_of_different_specs_do_not_mix(replay):
    with pytest.raises(
        SpecError, match=r"'other' cannot be mixed with 'online': action is float32"
    ):
        replay.batches({"online": 1, "other": 1}, 4)
    with pytest.raises(SpecError, match="positive shares"):
        replay.batches({"online": -1, "demos": 2}, 4)


@given(st.lists(st.integers(0, 100), min_size=1, max_size=6).filter(any), st.integers(1, 50))
def test_round_off_is_spread_fairly(weights, size):
    shares, apportioner = np.array(weights) / sum(weights), Apportioner(len(weights))
    counts = np.array([apportioner.split(size, shares) for _ in range(50)])
    assert (counts.sum(axis=1) == size).all()
    assert (np.abs(counts - size * shares) < 1).all()
    assert (np.abs(counts.sum(axis=0) - 50 * size * shares) < 2).all()


def test_priorities_that_are_no_array_are_refused_by_name(replay):
    with pytest.raises(SpecError, match="priorities is not an array"):
        replay.update_priorities("online", [1, 2], [[1], [1, 2]])


def test_those_who_follow_the_status_share_one_fetch(address, monkeypatch):
    monkeypatch.setattr(retry, "REFRESH_SECONDS", 600)
    watcher = Watcher(connection := Connection(address))
    first = watcher.recent(30)
    assert first.status.declarations.keys() == TABLES.keys()
    assert watcher.recent(30) is first
    monkeypatch.setattr(retry, "REFRESH_SECONDS", 0.2)
    eventually(lambda: watcher.recent(30) not in (None, first))
    connection.close()
