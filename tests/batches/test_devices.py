"""Batches on TensorFlow's, JAX's and PyTorch's devices."""

import concurrent.futures
import os
import socket
import sys

import numpy as np
import pytest

import replaysvc
from replaysvc import ReplayTimeout, SpecError
from replaysvc.batches.images import map_images
from replaysvc.specs.samples import ReplaySample, Step
from tests.batches import device_tables
from tests.batches.device_tables import (
    SIZE,
    check_keys_reach_their_items,
    check_scaled,
    in_new_process,
    numbered,
)
from tests.harness import eventually

left_alive = []  # until the interpreter exits
CONFIG = device_tables.CONFIG


@pytest.fixture
def replay(address):
    with replaysvc.connect(address, timeout=60) as client:
        device_tables.refill(client)
        yield client


def as_floats(array):
    return np.asarray(array).astype(np.float32)


def torch_floats(tensor):
    return tensor.float().cpu().numpy()


def test_time_is_no_dimension_of_an_image():
    observation = {"ram": np.ones((1, 5, 2), np.uint8), "pixels": np.ones((1, 5, 2, 2), np.uint8)}
    sample = ReplaySample(None, Step(observation, (), (), (), np.ones((1, 5), bool)))
    scaled = map_images(np.float16, sample, np.uint8).data.observation
    assert (scaled["ram"].dtype, scaled["pixels"].dtype) == (np.uint8, np.float16)
    del observation["pixels"]
    with pytest.raises(SpecError, match="no image to scale"):
        map_images(np.float16, sample, np.uint8)


def use_tensorflow(address, kind):
    import tensorflow as tf

    first = tf.config.list_physical_devices(kind)[0]
    part = tf.config.LogicalDeviceConfiguration(memory_limit=512 if kind == "GPU" else None)
    tf.config.set_logical_device_configuration(first, [part, part])
    tf.keras.mixed_precision.set_global_policy("mixed_float16")
    strategy = tf.distribute.MirroredStrategy([f"{kind}:0", f"{kind}:1"])
    replay = replaysvc.connect(address)

    sample = next(iter(replay.dataset("items", 4, device=f"{kind}:1", scale_images=True)))
    check_scaled(sample, tf.float16, as_floats)
    assert sample.data.observation["pixels"].backing_device.endswith(f"{kind}:1")
    assert sample.info.probability.dtype == tf.float64

    samples = iter(replay.distributed_dataset(strategy, "items", 8, scale_images=True))
    for index, part in enumerate(strategy.experimental_local_results(next(samples))):
        check_scaled(part, tf.float16, as_floats)
        assert part.data.action.shape == (4,)
        assert part.data.observation["pixels"].backing_device.endswith(f"{kind}:{index}")

    @tf.function
    def gathered(samples):
        parts = strategy.run(lambda sample: (sample.info.key, sample.data.action), (next(samples),))
        return [tf.concat(strategy.experimental_local_results(part), 0) for part in parts]

    keys, actions = gathered(samples)
    check_keys_reach_their_items(replay, keys, actions.numpy())

    # Each iterator takes four items of the queue, and no more.
    taken = []
    for scale_images in (False, True):
        staged = iter(replay.dataset("queue", 4, device=f"{kind}:1", scale_images=scale_images))
        taken += list(next(staged).data.action.numpy())
        spread = iter(replay.distributed_dataset(strategy, "queue", 4, scale_images=scale_images))
        taken += sorted(gathered(spread)[1].numpy())
        left_alive.extend([staged, spread])
        assert taken == list(range(len(taken)))
        assert replay.tables()["queue"].size == SIZE - len(taken)

    with pytest.raises(SpecError, match="7 does not split evenly over 2 replicas"):
        replay.distributed_dataset(strategy, "items", 7)
    for device in ("GPU:7", "cuda"):
        with pytest.raises(SpecError, match=f"no device '{device}'"):
            replay.dataset("items", 4, device=device)

    hasty = replaysvc.connect(address, timeout=2)
    samples = iter(hasty.dataset("empty", 2, device=f"{kind}:1", read_ahead=0))
    with pytest.raises(tf.errors.DeadlineExceededError):
        next(samples)
    replay.insert("empty", numbered([5]))
    assert next(samples).data.action.numpy().tolist() == [5, 5]

    # Each has had its only batch, and is waiting for the next as the process exits.
    sources = {
        "queue": replay.distributed_dataset(strategy, "queue", 2, read_ahead=1),
        "other_queue": replay.dataset("other_queue", 2, device=f"{kind}:1", read_ahead=1),
    }
    for table, dataset in sources.items():
        replay.insert(table, numbered(range(2)))
        left_alive.append(iter(dataset))
        next(left_alive[-1])


@pytest.mark.slow
def test_tensorflow_on_two_logical_cpus_and_an_exit_while_waiting(replay, address):
    in_new_process(use_tensorflow, address, "CPU")


@pytest.mark.gpu
def test_tensorflow_on_two_logical_gpus(replay, address):
    import tensorflow as tf

    if not tf.config.list_physical_devices("GPU"):
        pytest.skip("no GPU")
    in_new_process(use_tensorflow, address, "GPU")


def use_jax(address, platform):
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    devices = jax.devices(platform)[:2]
    mesh = jax.sharding.Mesh(np.array(devices), "batch")
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("batch"))
    replay = replaysvc.connect(address)
    batches = replay.jax_batches("items", 4, sharding=sharding, image_dtype=jax.numpy.bfloat16)
    sample = next(batches)
    check_scaled(sample, jax.numpy.bfloat16, as_floats)
    for leaf in jax.tree_util.tree_leaves(sample):
        assert [len(shard.data) for shard in leaf.addressable_shards] == [4 // len(devices)] * len(
            devices
        )
    keys = jax.jit(lambda sample: sample.info.key)(sample)
    check_keys_reach_their_items(replay, keys, sample.data.action.tolist())
    assert "tensorflow" not in sys.modules
    replay.clear("items")
    left_alive.append(batches)


def test_jax_over_two_cpus_without_tensorflow(replay, address):
    in_new_process(use_jax, address, "cpu")


@pytest.mark.gpu
def test_jax_on_gpus(replay, address):
    import jax

    if jax.default_backend() != "gpu":
        pytest.skip("no GPU")
    in_new_process(use_jax, address, "gpu")


def use_jax_contexts(address):
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
    import jax

    enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64
    devices = jax.devices("cpu")
    with replaysvc.connect(address).jax_batches("items", 4, read_ahead=3) as batches:
        for index in (1, 1, 1, 0, 1, 0, 0):
            for is_wide in (True, True, False, False):
                with jax.default_device(devices[index]), enable_x64(is_wide):
                    action = next(batches).data.action
                assert action.devices() == {devices[index]}
                assert action.dtype == (np.int64 if is_wide else np.int32)
                eventually(batches._reader.peek)  # so that the next call copies a batch ahead


def test_jax_follows_the_callers_default_device_and_x64_contexts(replay, address):
    in_new_process(use_jax_contexts, address)


def use_jax_as_one_of_two_hosts(address, coordinator, host):
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    is_recent = hasattr(jax, "make_array_from_process_local_data")
    if is_recent:
        options = {
            "coordinator_bind_address": coordinator,
            "cluster_detection_method": "deactivate",
        }
    else:  # the old JAX that goes with dm-reverb's NumPy
        options = {}
        jax.config.update("jax_cpu_enable_gloo_collectives", True)
    jax.distributed.initialize(coordinator, 2, host, **options)
    mesh, replay = Mesh(np.array(jax.devices()), "batch"), replaysvc.connect(address, 60)
    split, whole = NamedSharding(mesh, PartitionSpec("batch")), NamedSharding(mesh, PartitionSpec())
    with pytest.raises(SpecError, match="split the first dimension evenly over all its hosts"):
        replay.jax_batches("items", 4, sharding=whole)
    with pytest.raises(SpecError, match="a batch of 3 on each host does not fit"):
        replay.jax_batches("items", 3, sharding=split)

    def own(array):
        return np.concatenate([shard.data for shard in array.addressable_shards])

    with replay.jax_batches("items", 6, sharding=split, image_dtype=np.float16) as batches:
        # The old JAX cannot gather from two CPU devices on each host.
        for priorities_sharding in (split, whole if is_recent else split):
            sample = next(batches)
            assert sample.data.observation["pixels"].shape == (12, 2, 2)
            assert sample.data.observation["pixels"].dtype == np.float16
            step = jax.jit(lambda action: action + 100.0, out_shardings=priorities_sharding)
            replay.update_priorities("items", sample.info.key, step(sample.data.action))
            replay.flush()
            after = next(replay.batches("items", 2000))
            stored = dict(zip(after.data.action, after.info.priority, strict=True))
            assert all(stored[action] == action + 100 for action in own(sample.data.action))
            assert all(priority in (1, action + 100) for action, priority in stored.items())
    jax.distributed.shutdown()


def test_jax_over_two_hosts(replay, address):
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"

    def run(host):
        in_new_process(use_jax_as_one_of_two_hosts, address, coordinator, host)

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        hosts = [threads.submit(run, host) for host in range(2)]
    assert not (failures := [str(each.exception()) for each in hosts if each.exception()]), failures


def test_jax_takes_from_a_queue_only_what_it_delivers(replay):
    for start in range(0, SIZE, 4):
        with replay.jax_batches("queue", 4) as batches:
            assert next(batches).data.action.tolist() == list(range(start, start + 4))


def test_jax_refuses_an_integer_that_it_would_cut_short(replay):
    replay.insert("empty", numbered([2**40]))
    with replay.jax_batches("empty", 1) as batches, pytest.raises(SpecError, match=r"action.*x64"):
        next(batches)


@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_an_iterator_works_after_a_timeout(replay, address, framework):
    pytest.importorskip(framework)
    with replaysvc.connect(address, timeout=0.3) as hasty:
        open_source = hasty.jax_batches if framework == "jax" else hasty.torch_dataset
        batches = iter(open_source("empty", 2))
        with pytest.raises(ReplayTimeout):
            next(batches)
        replay.insert("empty", numbered([5]))
        for _ in range(100):  # A loaded machine may need more than one short wait.
            try:
                assert next(batches).data.action.tolist() == [5, 5]
                break
            except ReplayTimeout:
                continue
        else:
            pytest.fail("no batch came after the timeout")
        batches.close()


def use_torch(address, device):
    import torch

    replay = replaysvc.connect(address)
    samples = iter(replay.torch_dataset("items", 4, device=device, image_dtype=torch.bfloat16))
    sample = next(samples)
    check_scaled(sample, torch.bfloat16, torch_floats)
    assert sample.data.observation["speed"].dtype == torch.bfloat16
    assert (sample.info.key.dtype, sample.info.key.device.type) == (torch.int64, device)
    check_keys_reach_their_items(replay, sample.info.key, sample.data.action.tolist())
    assert "tensorflow" not in sys.modules
    left_alive.append(samples)


def test_torch_without_tensorflow(replay, address):
    pytest.importorskip("torch")
    in_new_process(use_torch, address, "cpu")


@pytest.mark.gpu
def test_torch_on_a_gpu(replay, address):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("no GPU")
    in_new_process(use_torch, address, "cuda")


@pytest.mark.slow
def test_torch_in_a_spawned_worker(replay):
    torch = pytest.importorskip("torch")
    dataset = replay.torch_dataset("items", 4, image_dtype=torch.float16)
    loader = torch.utils.data.DataLoader(
        dataset, batch_size=None, num_workers=1, multiprocessing_context="spawn"
    )
    sample = next(iter(loader))
    check_scaled(sample, torch.float16, torch_floats)
    check_keys_reach_their_items(replay, sample.info.key, sample.data.action.tolist())
