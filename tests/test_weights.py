"""Weights from a learner to actors."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import os
import pickle
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import replaysvc
from replaysvc import ReplayTimeout, SpecError
from replaysvc.specs import nests
from replaysvc.wire.codec import weights as codec
from tests.harness import PATIENCE, ServerProcess, eventually, numbers, running_server
from tests.interrupts import Interrupter
from tests.relay import Relay

CONFIG = {"weights": ["policy", "critic"], "tables": {"t": numbers()}}
Moments = collections.namedtuple("Moments", "mean count")


@pytest.fixture
def address():
    with running_server(CONFIG) as server:
        yield server.address


@pytest.fixture
def shards(tmp_path):
    servers = []
    for name in "ab":
        (tmp_path / name).mkdir()
        servers.append(start(ServerProcess(tmp_path / name)))
    yield servers
    for server in servers:
        server.kill()


def start(server, config=CONFIG):
    server.file.write_text(yaml.safe_dump(config))
    return server.start(None, "--no-journal")


def policy(address, timeout=PATIENCE):
    return replaysvc.connect(address, timeout).weights("policy")


def filled(number, size=3):
    return {"a": np.full(size, number), "b": [np.full(size, number, "float32")]}


def number_in(found):
    """The number that every array of `filled` weights holds."""
    (number,) = np.unique(np.concatenate(nests.leaves(found[1])))
    return number


def assert_same(ours, theirs):
    assert type(ours).__name__ == type(theirs).__name__
    if isinstance(ours, np.ndarray):
        assert (ours.dtype, ours.shape, ours.tobytes()) == (
            theirs.dtype,
            theirs.shape,
            theirs.tobytes(),
        )
    elif isinstance(ours, dict):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()))
    elif ours is not None:
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)


ARRAYS = st.sampled_from([x for x in nests.DTYPE_NAMES if x != "bfloat16"]).flatmap(
    lambda dtype: hnp.arrays(dtype, hnp.array_shapes(min_dims=0, min_side=0, max_side=4))
)
NESTS = st.recursive(
    ARRAYS | ARRAYS.map(np.transpose) | st.none(),
    lambda parts: (
        st.lists(parts, max_size=3)
        | st.tuples(parts, parts)
        | st.builds(Moments, parts, parts)
        | st.dictionaries(st.text(max_size=3) | st.integers(0, 3), parts, max_size=3)
    ),
    max_leaves=4,
)


@given(NESTS)
def test_any_nest_comes_back_as_it_was(nest):
    nest = [nest, np.ones(1)]
    assert_same(codec.decode(np.concatenate(codec.encode(nest))), nest)


def test_versions_count_from_one_and_only_the_newest_is_given(address):
    learner, actor = policy(address), policy(address)
    assert actor.latest() is None
    assert [learner.publish(filled(n)) for n in range(1, 9)] == list(range(1, 9))
    for newer_than in (None, 0, 3, 7):
        found = actor.latest(newer_than)
        assert (found[0], number_in(found)) == (8, 8)
    assert actor.latest(newer_than=8) is None
    assert replaysvc.connect(address).weights("critic").latest() is None
    assert pickle.loads(pickle.dumps(learner)).publish(filled(9)) == 9
    found[1]["a"] += 1  # they are the caller's own
    assert list(replaysvc.connect(address).tables()) == ["t"]


def test_values_are_copied_and_may_come_from_any_framework(address):
    torch = pytest.importorskip("torch")
    jax = pytest.importorskip("jax")

    @dataclasses.dataclass
    class State:
        step: int
        params: object

    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    half = torch.tensor([1.5, -2.0], dtype=torch.bfloat16)
    swapped = np.arange(3, dtype=">i4")
    weights = policy(address)
    weights.publish((model.state_dict(), half, State(7, {"w": jax.numpy.ones(2)}), swapped))
    expected = model[0].weight.detach().clone()
    torch.nn.init.zeros_(model[0].weight)
    state, halves, trained, swapped = weights.latest()[1]
    model.load_state_dict({name: torch.from_numpy(array) for name, array in state.items()})
    assert torch.equal(model[0].weight, expected)
    assert (halves.dtype.name, halves.tolist()) == ("bfloat16", [1.5, -2.0])
    assert (trained["step"], trained["params"]["w"].tolist()) == (7, [1, 1])
    assert swapped.tolist() == [0, 1, 2]
    with pytest.raises(SpecError, match=r"Sequential: publish its state_dict\(\)"):
        weights.publish(model)


def looped():
    nest = []
    nest.append(nest)
    return nest


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"w": object()}, r"weights\['w'\] is a object"),
        ({"w": "text"}, r"weights\['w'\] is a str"),
        ({(1, 2): 1.0}, r"has the key \(1, 2\)"),
        ({}, "holds no array"),
        (looped(), "more than 32 levels"),
        ([0.0] * 100_001, "more than 100,000 parts"),
        ({"w": np.broadcast_to(np.uint8(0), 2**30 + 1)}, r"over the limit of 1 GiB.*\['w'\]"),
    ],
)
def test_what_cannot_be_published_is_refused_by_name(values, message):
    with pytest.raises(SpecError, match=message):
        policy("localhost:1", 0).publish(values)


def test_an_undeclared_name_is_refused(address, server):
    with pytest.raises(SpecError, match="no weights 'polcy': did you mean 'policy'"):
        replaysvc.connect(address).weights("polcy").latest()
    with pytest.raises(SpecError, match=r"add `weights: \[policy\]`"):
        policy(server.start({"t": numbers()}).address).publish(1.0)


def test_a_wait_ends_with_new_weights_or_says_why_not(address):
    learner, actor = policy(address), policy(address)
    with pytest.raises(ReplayTimeout, match=r"in 0\.1 s: none has been published"):
        actor.wait(timeout=0.1)
    learner.publish(filled(1))
    with pytest.raises(ReplayTimeout, match="the newest is version 1"):
        actor.wait(newer_than=1, timeout=0)
    threading.Timer(0.2, learner.publish, [filled(2)]).start()
    assert number_in(actor.wait(newer_than=1)) == 2


def test_readers_get_whole_versions_in_order_from_publishers_that_race(address):
    published = {}

    def publish(numbers):
        weights = policy(address)
        for number in numbers:
            version = weights.publish(filled(number, 300_000))
            assert published.setdefault(version, number) == number

    def read(weights):
        seen = [(0, None)]
        while not all(future.done() for future in publishers):
            if found := weights.latest(newer_than=seen[-1][0]):
                seen.append((found[0], number_in(found)))
        return seen[1:]

    with concurrent.futures.ThreadPoolExecutor(5) as pool:
        publishers = [pool.submit(publish, range(n, 30, 3)) for n in range(3)]
        readers = list(pool.map(read, [policy(address)] * 2))
    assert [future.result() for future in publishers] == [None] * 3
    assert len(published) == 30
    for seen in readers:
        assert seen and seen == sorted(seen)
        assert all(published[version] == number for version, number in seen)


def test_weights_are_in_checkpoints_and_versions_outlive_a_crash(server):
    learner, actor = policy(start(server).address), policy(server.address)
    learner.publish(filled(1))
    server.stop()
    start(server, {**CONFIG, "tables": {"t": numbers(), "u": numbers()}})
    assert number_in(actor.latest()) == 1
    assert server.view().status.weights["policy"].version == 1
    assert [learner.publish(filled(n)) for n in (2, 3)] == [2, 3]
    assert actor.latest()[0] == 3
    server.crash_engine()
    assert policy(server.address).latest()[0] == 1
    assert actor.latest() is None
    assert learner.publish(filled(4)) == 4
    assert number_in(actor.latest(newer_than=3)) == 4


def test_a_checkpoint_of_format_1_opens(server):
    shutil.copytree(Path(__file__).parent / "checkpoints" / "format_1_weights", server.data)
    version, values = policy(start(server).address).latest()
    assert version == 2
    assert_same(values, {"w": np.eye(2, dtype="float32"), 0: Moments([np.array(1)], (None,))})


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_weights_reach_every_shard_and_outlast_the_loss_of_one(shards, fault):
    both = [server.address for server in shards]
    learner, actor = policy(both), policy(both)
    learner.publish(filled(1))
    assert [number_in(policy(address).latest()) for address in both] == [1, 1]
    lost = shards[0]
    os.kill(lost.process.pid, fault)
    with contextlib.suppress(ProcessLookupError):
        os.kill(lost.engine_pid, fault)
    assert number_in(actor.latest()) == 1
    assert learner.publish(filled(2)) == 2
    assert number_in(actor.latest(newer_than=1)) == 2
    lost.kill()
    lost.start()
    assert number_in(policy(both).latest()) == 2  # though the first shard came back empty
    eventually(lambda: learner.publish(filled(3)) and policy(lost.address).latest())
    assert len({policy(address).latest()[0] for address in both}) == 1


def test_ctrl_c_leaves_both_ends_working(address):
    learner, actor = policy(address), policy(address)
    with Interrupter(seed=0, within=0.05) as interrupter:
        for number in range(40):
            interrupter.survives(learner.publish, filled(number, 50_000))
            interrupter.survives(actor.latest)
    assert interrupter.count > 20
    version = learner.publish(filled(99))
    found = actor.latest()
    assert (found[0], number_in(found)) == (version, 99)


def test_asking_moves_no_weights_and_a_slow_link_gets_them_through(server):
    with Relay(start(server).port, 1_000_000) as relay:
        learner, actor = policy(relay.address, None), policy(relay.address, None)
        learner.publish(np.ones(3_000_000, "uint8"))
        with pytest.raises(ReplayTimeout, match="the link is slow"):
            actor.wait(timeout=1)
        assert actor.latest()[1].sum() == 3_000_000
        before = relay.bytes_moved
        assert [actor.latest(newer_than=1) for _ in range(20)] == [None] * 20
        assert relay.bytes_moved - before < 20_000


@pytest.mark.slow
def test_a_gibibyte_goes_through(address):
    values = np.arange(2**27, dtype="int64")
    policy(address, None).publish(values)
    assert np.array_equal(policy(address, None).latest()[1], values)
