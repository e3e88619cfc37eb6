"""Padding, masks, and tf.data."""

import gc
import importlib
import os
import subprocess
import sys

import dm_env
import numpy as np
import pytest

import replaysvc
from replaysvc import SpecError
from replaysvc.datasets import importance_weights, make_reverb_dataset
from tests.harness import eventually
from tests.model import NUMBERED, ONE_STEP, fill, leaf, queue

tf = pytest.importorskip("tensorflow")
bridge = importlib.import_module("replaysvc.batches.tf.dataset")  # which imports TensorFlow

TABLES = {
    "priority_table": {**ONE_STEP, "max_size": 100, "sampler": {"prioritized": 1}},
    "queue": queue(**ONE_STEP),
    "episodes": queue(episode={"max_length": 6}),
    "windows": {
        "sequence": {"length": 4, "period": 4, "mask": True},
        "max_size": 9,
        "extras": {"state": leaf(2, dtype="bfloat16")},
    },
}
CONFIG = {"environment": NUMBERED, "tables": TABLES}


@pytest.fixture
def replay(address):
    with replaysvc.connect(address, 30) as client:
        yield client
        for name in TABLES:
            client.clear(name)


def play(replay, table, *lengths, extras=()):
    with replay.adder(table) as adder:
        for length in lengths:
            adder.add_first(dm_env.restart(1))
            for t in range(2, length + 1):
                adder.add(
                    0, (dm_env.termination if t == length else dm_env.transition)(1, t), extras
                )


@pytest.mark.parametrize(("pad_to", "width"), [(None, 4), (6, 6)])
@pytest.mark.parametrize("reader", ["batches", "dataset"])
def test_open_items_are_padded_and_masked(replay, reader, pad_to, width):
    play(replay, "episodes", 2, 4)
    data = next(iter(getattr(replay, reader)("episodes", 2, pad_to=pad_to, mask=True))).data
    expected = np.array([[1, 2, 0, 0, 0, 0], [1, 2, 3, 4, 0, 0]])[:, :width]
    np.testing.assert_array_equal(data.observation, expected)
    np.testing.assert_array_equal(data.extras["mask"], expected > 0)


def test_padding_that_cannot_work_is_refused_at_once(replay):
    for table, options, message in [
        ("episodes", {"pad_to": 5}, "would lose it"),
        ("queue", {"pad_to": 5}, "open length"),
        ("queue", {"mask": True}, "mask: true"),
        ("queue", {"read_ahead": -1}, "read_ahead is -1"),
    ]:
        with pytest.raises(SpecError, match=message):
            replay.batches(table, 2, **options)


def test_batches_are_writable_and_typed_as_reverbs(replay):
    fill(replay, "queue", range(2))
    info, data = next(replay.batches("queue", 2))
    assert [a.dtype.name for a in info] == ["uint64", "float64", "int64", "float64", "int32"]
    assert data.observation.flags.writeable and data.observation.flags.aligned


def test_element_spec_is_static_wherever_the_table_fixes_it(replay):
    spec = replay.dataset("windows", 8).element_spec
    assert spec.info.key == tf.TensorSpec([8], tf.uint64)
    assert spec.data.extras["state"] == tf.TensorSpec([8, 4, 2], tf.bfloat16)
    assert spec.data.extras["mask"] == tf.TensorSpec([8, 4], tf.bool)
    assert replay.dataset("episodes", 8).element_spec.data.reward.shape.as_list() == [8, None]
    assert replay.dataset("episodes", 8, pad_to=7).element_spec.data.reward.shape == [8, 7]
    play(replay, "windows", 2, extras={"state": [0.5, 3]})
    state = next(iter(replay.dataset("windows", 1))).data.extras["state"]
    assert tf.cast(state, tf.float32).numpy().tolist() == [[[0.5, 3], [0, 0], [0, 0], [0, 0]]]


def test_a_tf_function_samples_weighs_and_updates(replay):
    fill(replay, "priority_table", range(1))
    iterator = iter(replay.dataset("priority_table", 4))

    @tf.function
    def step(priority):
        info, _ = next(iterator)
        weights = importance_weights(info, 0.5)
        replay.update_priorities("priority_table", info.key, priority * weights)
        return weights

    assert step(tf.constant(7.0)).numpy().tolist() == [1] * 4
    replay.flush()
    assert next(replay.batches("priority_table", 1)).info.priority == 7
    with pytest.raises(tf.errors.InvalidArgumentError, match="priority 0 of 4 is nan"):
        step(tf.constant(np.nan))


def test_a_timeout_is_deadline_exceeded_and_the_iterator_works_afterwards(replay, address):
    iterator = iter(replaysvc.connect(address, 0.5).dataset("queue", 1))
    in_graph = tf.function(lambda: next(iterator))
    with pytest.raises(tf.errors.DeadlineExceededError, match="it holds 0 items"):
        next(iterator)
    with pytest.raises(tf.errors.DeadlineExceededError):
        in_graph()
    fill(replay, "queue", range(2))
    assert [int(take().data.observation[0]) for take in (in_graph, iterator.__next__)] == [0, 1]


@pytest.mark.parametrize("maker", ["dataset", "acme"])
def test_new_iterators_over_a_queue_lose_nothing(replay, maker):
    fill(replay, "queue", range(20))
    if maker == "dataset":
        dataset = replay.dataset("queue", 2).map(lambda sample: sample.data.observation)
    else:
        dataset = make_reverb_dataset(
            replay, 2, table="queue", postprocess=lambda s: s.data.observation
        )
    seen = []
    for _ in range(3):
        seen += next(iter(dataset)).numpy().tolist()
        gc.collect()
    assert (seen, replay.tables()["queue"].size) == (list(range(6)), 14)


def test_postprocess_sees_each_item_unpadded(replay, address):
    play(replay, "episodes", 2, 5, 3)

    def postprocess(sample):
        return {"rows": tf.size(sample.data.reward), "ends": sample.data.observation[-2:]}

    dataset = make_reverb_dataset(address, 2, table="episodes", postprocess=postprocess)
    batch = next(dataset.as_numpy_iterator())
    assert (batch["rows"].tolist(), batch["ends"].tolist()) == ([2, 5], [[1, 2], [4, 5]])
    single = next(iter(make_reverb_dataset(address, table="episodes")))
    assert (single.info.key.shape, single.data.observation.numpy().tolist()) == ([], [1, 2, 3])


def test_make_reverb_dataset_takes_acmes_arguments(replay, address):
    fill(replay, "priority_table", range(1))
    fill(replay, "queue", range(5, 7))
    dataset = make_reverb_dataset(address, 4, 2, max_in_flight_samples_per_worker=8)
    assert next(iter(dataset)).data.observation.numpy().tolist() == [0] * 4
    mixed = make_reverb_dataset(address, 4, table={"priority_table": 1, "queue": 1, "episodes": 0})
    assert next(iter(mixed)).data.observation.numpy().tolist() == [0, 5, 0, 6]


def test_the_process_exits_with_iterators_alive_and_waiting(replay, address):
    fill(replay, "priority_table", range(1))
    code = f"""if True:
        import replaysvc, threading, time
        # As on a busy machine, TensorFlow's thread is slow to leave Python once its wait is ended.
        from replaysvc.batches.iterator import Batches
        def slow_to_end(batches, take=Batches.__next__):
            try:
                return take(batches)
            except StopIteration:
                time.sleep(0.5)
                raise
        Batches.__next__ = slow_to_end
        replay = replaysvc.connect({address!r})
        busy = iter(replay.dataset("priority_table", 2).prefetch(2))
        next(busy)
        with replay.adder("queue") as adder:
            import dm_env
            adder.add_first(dm_env.restart(0)); adder.add(0, dm_env.termination(0, 1))
        waiting = iter(replay.dataset("queue", 1).prefetch(2))
        next(waiting)
        threading.Thread(target=list, args=(replay.dataset('episodes', 1),), daemon=True).start()
        time.sleep(1)
    """
    result = subprocess.run(
        [sys.executable, "-c", code],
        capture_output=True,
        text=True,
        timeout=90,
        env={**os.environ, "TF_CPP_MIN_LOG_LEVEL": "0"},
    )
    assert result.returncode == 0
    assert "Traceback" not in result.stderr
    assert "Error occurred" not in result.stderr


def test_a_dropped_iterator_lets_go_of_its_batches(replay):
    fill(replay, "priority_table", range(1))
    before = set(bridge._open_iterators)
    iterator = iter(replay.dataset("priority_table", 2))
    for _ in range(3):
        next(iterator)
    (token,) = set(bridge._open_iterators) - before
    del iterator
    eventually(lambda: tf.constant(np.zeros(2)) is not None and token not in bridge._open_iterators)


def test_batches_that_cross_in_groups_keep_their_type_and_outlive_a_timeout(replay, address):
    dataset = replaysvc.connect(address, 1).dataset("priority_table", 3)
    assert dataset.element_spec == replay.dataset("priority_table", 3, read_ahead=0).element_spec
    iterator = iter(dataset)
    with pytest.raises(tf.errors.DeadlineExceededError, match="it holds 0 items"):
        next(iterator)
    fill(replay, "priority_table", range(50))
    for _ in range(20):
        data = next(iterator).data
        assert (data.next_observation - data.observation).numpy().tolist() == [1] * 3
