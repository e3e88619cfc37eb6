"""Batches and priority updates while the device is still at work on earlier steps."""

import os

import numpy as np
import pytest

import replaysvc
from replaysvc import SpecError
from tests.batches import device_tables
from tests.batches.device_tables import SIZE, fill_screens, in_new_process

# More than the buffers that an iterator keeps for use again.
BATCHES = 60
# Tests ask whether the GPU has finished. This many cycles are far more than any call takes.
A_LONG_TIME = 4 * 10**9
CONFIG = device_tables.CONFIG


@pytest.fixture
def replay(address):
    with replaysvc.connect(address, timeout=60) as client:
        device_tables.refill(client)
        fill_screens(client)
        yield client


def torch_on(device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return torch


def check_screens(samples):
    for _, data in samples:
        assert (data.observation == data.action[:, None, None]).all()


def stored_priorities(replay):
    with replay.batches("items", 1024, read_ahead=0) as batches:
        info, data = next(batches)
    return dict(zip(data.action.tolist(), info.priority.tolist(), strict=True))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torch_batches_outlast_the_reuse_of_memory(replay, device):
    torch = torch_on(device)
    samples = iter(replay.torch_dataset("screens", 16, device=device))
    if device == "cuda":
        torch.cuda._sleep(A_LONG_TIME)
    check_screens([next(samples) for _ in range(BATCHES)])
    samples.close()


def keep_jax_batches(address):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    with replaysvc.connect(address).jax_batches("screens", 16) as samples:
        check_screens([next(samples) for _ in range(BATCHES)])


def test_jax_batches_outlast_the_reuse_of_memory(replay, address):
    in_new_process(keep_jax_batches, address)


@pytest.mark.gpu
@pytest.mark.parametrize("on_side_stream", [False, True])
def test_a_torch_step_waits_neither_for_its_batch_nor_for_its_update(replay, on_side_stream):
    torch = torch_on("cuda")
    samples = iter(replay.torch_dataset("items", 256, device="cuda"))

    def step(offset):
        info, data = next(samples)
        priorities = data.action.float() + offset
        replay.update_priorities("items", info.key, priorities)
        priorities.fill_(-1)

    stream = torch.cuda.Stream() if on_side_stream else torch.cuda.current_stream()
    with torch.cuda.stream(stream):
        step(50)  # CUDA waits for the device when it loads a kernel
        replay.flush()
        torch.cuda._sleep(A_LONG_TIME)
        step(100)
    assert not stream.query()
    replay.flush()
    assert stored_priorities(replay) == {n: n + 100 for n in range(SIZE)}
    samples.close()


@pytest.mark.gpu
def test_what_is_on_the_host_may_change_while_an_update_waits_for_the_gpu(replay):
    torch = torch_on("cuda")
    with replay.batches("items", 1024) as batches:
        info, data = next(batches)
    keys, priorities = torch.from_numpy(info.key.view(np.int64)).cuda(), data.action + 100.0
    torch.cuda._sleep(A_LONG_TIME)
    replay.update_priorities("items", keys, priorities)
    priorities[:] = 1
    replay.flush()
    assert stored_priorities(replay) == {n: n + 100 for n in range(SIZE)}


@pytest.mark.gpu
def test_a_nan_from_the_gpu_surfaces_and_is_not_applied(replay):
    torch = torch_on("cuda")
    key = next(iter(replay.torch_dataset("items", 4, device="cuda"))).info.key
    before = stored_priorities(replay)
    with pytest.raises(SpecError, match="priority 2 of 4 is nan"):
        replay.update_priorities("items", key, torch.tensor([5, 5, np.nan, 5], device="cuda"))
        replay.flush()
    assert stored_priorities(replay) == before


def update_from_a_long_jax_step(address):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    @jax.jit
    def step(action, matrix):
        for _ in range(30):
            matrix = jax.numpy.tanh(matrix @ matrix)
        return action + 100 + matrix[0, 0]

    replay, matrix = replaysvc.connect(address), jax.numpy.zeros((16384, 16384))
    with replay.jax_batches("items", 256) as samples:
        info, data = next(samples)
    priorities = step(data.action, matrix)
    replay.update_priorities("items", info.key, priorities)
    assert not priorities.is_ready()
    replay.flush()
    assert stored_priorities(replay) == {n: n + 100 for n in range(SIZE)}


@pytest.mark.gpu
def test_a_jax_step_does_not_wait_for_its_update(replay, address):
    import jax

    if jax.default_backend() != "gpu":
        pytest.skip("no GPU")
    in_new_process(update_from_a_long_jax_step, address)
