"""A buffer under threads and Ctrl-C, with each framework, and what it loads and holds on to."""

import concurrent.futures
import gc
import subprocess
import sys
import weakref

import dm_env
import numpy as np
import pytest

from replaysvc import Buffer, SpecError, views
from tests.buffer.playing import play
from tests.interrupts import Interrupter


def assert_counts_up(buffer):
    """For episodes that `play` could have made."""
    data = buffer.sample(64, view=views.NStep(3, 1.0)).data
    assert np.array_equal(data.observation, data.action)
    assert np.array_equal(data.next_observation - data.observation, data.reward)


@pytest.mark.parametrize("exponent", [None, 0.5])
def test_threads_add_while_others_sample_and_save(tmp_path, exponent):
    buffer = play(Buffer(500, priority_exponent=exponent), [10])

    def add_by_adder():
        with buffer.adder() as adder:
            adder.add_first(dm_env.restart(10**6))
            for n in range(10**6, 10**6 + 4000):
                adder.add(n, dm_env.transition(1.0, n + 1))

    with concurrent.futures.ThreadPoolExecutor() as pool:
        writers = [pool.submit(play, buffer, [37] * 150, 10), pool.submit(add_by_adder)]
        saved = pool.submit(buffer.save, tmp_path)
        while not all(writer.done() for writer in writers):
            assert_counts_up(buffer)
        for each in (*writers, saved):
            each.result()
    assert len(buffer) == 500
    assert_counts_up(Buffer.load(tmp_path))


@pytest.mark.parametrize("envs", [None, 3])
@pytest.mark.parametrize("exponent", [None, 0.5])
def test_ctrl_c_leaves_a_step_whole_or_absent(envs, exponent):
    shape, count = (envs,) if envs else (), envs or 1
    buffer = Buffer(200, num_envs=envs, autoreset_mode="disabled", priority_exponent=exponent)

    def add(n):
        own, ends = np.full(shape, n), np.full(shape, n % 9 == 8)
        buffer.add(own, own, np.ones(shape), own + 1, ends, np.zeros(shape, bool))

    def learn():
        info, _ = buffer.sample(4, view=views.NStep(3, 1.0))
        buffer.update(info.key, discount=np.ones(4))
        if exponent:
            buffer.update_priorities(info.key, np.arange(1.0, 5))

    for n in range(5):
        add(n)
    with Interrupter(0, within=0.0006) as interrupter:
        while n < 900:
            if interrupter.survives(add, n + 1):
                n += 1
            else:
                n = int(buffer.get(buffer.episodes()[-1].keys).observation[-1]) - 1
            if n % 3:
                interrupter.survives(learn)
    assert interrupter.count > 100
    actions = np.concatenate([sample.data.action for sample in buffer.scan(50)])
    assert sorted(actions) == np.arange(n + 1).repeat(count)[-200:].tolist()
    assert all(each.length == 9 for each in buffer.episodes()[count:-count])
    assert_counts_up(buffer)
    whole = 200 - count * min(2, (n + 1) % 9)
    assert exponent or buffer.sample(1, view=views.NStep(3, 1.0)).info.probability == 1 / whole


def test_an_adder_that_is_dropped_leaves_a_truncated_episode():
    buffer = Buffer(10)
    adder = buffer.adder()
    adder.add_first(dm_env.restart(0.0))
    adder.add(0, dm_env.transition(0, 1.0))
    assert buffer.episodes()[0].ending == "open" and adder.stats().steps == 1
    del adder
    assert buffer.episodes()[0].ending == "truncated"


def test_a_buffer_goes_with_its_last_user_and_needs_no_collector():
    gc.disable()
    try:
        buffer = play(Buffer(100, priority_exponent=1), [50])
        with buffer.adder() as adder, buffer.batches(4, view=views.Window(3)) as batches:
            adder.add_first(dm_env.restart(0))
            next(batches)
        ring = weakref.ref(buffer._store.ring)
        del buffer, adder, batches
        assert ring() is None
    finally:
        gc.enable()


def test_it_imports_no_grpc_and_no_framework():
    code = """
import sys, replaysvc
buffer = replaysvc.Buffer(10, priority_exponent=1)
buffer.add([0.0], 0, 0, [1.0], False, False)
replaysvc.datasets.importance_weights(next(replaysvc.mix({buffer: 1}).batches(2)).info, 0.4)
buffer.adder()
print({"grpc", "tensorflow", "torch", "jax", "gymnasium"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.fixture
def filled():
    buffer, frame = Buffer(100, seed=0, priority_exponent=1), np.full((4, 4), 51, np.uint8)
    for t in range(20):
        buffer.add(frame, t, 1.0, frame, t % 10 == 9, False, extras={"task": "go"})
    return buffer


def assert_only_those_are_drawn(buffer, actions):
    assert set(buffer.sample(100).data.action) <= set(np.ravel(actions))


# As long as an image is high, which must not make a first row's image look like a window.
CHUNKS = views.Window(4, "skip", ["observation"])


def test_pytorch(filled):
    torch = pytest.importorskip("torch")
    dataset = filled.torch_dataset(2, view=CHUNKS, image_dtype=torch.float32)
    info, data = next(iter(torch.utils.data.DataLoader(dataset, batch_size=None)))
    assert torch.allclose(data.observation, torch.tensor(0.2)) and data.action.shape == (2, 4)
    filled.update_priorities(info.key, torch.full((2, 1), 1e12, requires_grad=True))
    assert_only_those_are_drawn(filled, data.action)
    loader = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=1)
    with pytest.raises(SpecError, match="num_workers=0"):
        next(iter(loader))


def test_jax(filled):
    jax = pytest.importorskip("jax")
    info, data = next(filled.jax_batches(2, view=CHUNKS, image_dtype="float32", extras=[]))
    assert isinstance(data.observation, jax.Array) and info.key.shape == (2, 4, 2)
    filled.update_priorities(info.key, jax.jit(lambda x: x.reward.sum(1) * 1e12)(data))
    assert_only_those_are_drawn(filled, data.action)


def test_tensorflow(filled):
    tf = pytest.importorskip("tensorflow")
    dataset = filled.dataset(2, view=CHUNKS, scale_images=True)
    assert dataset.element_spec.info.key == tf.TensorSpec([2, 4], tf.uint64)
    assert dataset.element_spec.data.observation == tf.TensorSpec([2, 4, 4], tf.float32)

    @tf.function
    def learn(samples):
        info, data = next(samples)
        filled.update_priorities(info.key, tf.reduce_sum(data.reward, 1) * 1e12)
        return data.action

    assert_only_those_are_drawn(filled, learn(iter(dataset)))


def test_an_iterator_has_its_own_seed_and_may_be_made_before_the_first_step():
    buffer = Buffer(100)
    first, second = buffer.batches(8, seed=1), buffer.batches(8, seed=1)
    play(buffer, [100])
    assert np.array_equal(next(first).data.action, next(second).data.action)
    assert first.spec.data.action.shape == (8,)
    first.close()
    assert next(first, None) is None
