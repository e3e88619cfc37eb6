"""Weights from a learner to actors."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import gc
import os
import pickle
import shutil
import signal
import threading
import tracemalloc
from pathlib import Path

import dm_env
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
SLOW = pytest.mark.slow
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


def test_pytorch_gets_its_own_tensors_back_bit_for_bit(address):
    torch = pytest.importorskip("torch")

    def make(dtype, first=None):
        return torch.nn.Sequential(first or torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)).to(
            dtype
        )

    model, weights = make(torch.bfloat16), policy(address)
    weights.publish(model.state_dict())
    for other in make(torch.bfloat16), make(torch.float32, torch.nn.LazyLinear(3)):
        example = other.state_dict()
        values = weights.wait(like=example)[1]
        assert type(values) is type(example) and values._metadata == example._metadata
        assert [x.dtype for x in values.values()] == [x.dtype for x in example.values()]
        other.load_state_dict(values)
        assert torch.equal(other[0].weight.bfloat16(), model[0].weight)
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int16).reshape(256, 256).T  # NaNs too
    weights.publish(bits.view(torch.bfloat16))
    assert torch.equal(weights.latest(like=bits.view(torch.bfloat16))[1].view(torch.int16), bits)


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_jax_gets_its_random_keys_and_its_arrays_back(address, generator):
    jax = pytest.importorskip("jax")
    keys = jax.random.split(jax.random.key(7, impl=generator))
    state, weights = {"w": jax.numpy.ones(2, "bfloat16"), "keys": keys}, policy(address)
    weights.publish(state)
    for like in None, state, jax.eval_shape(lambda: state):
        values = weights.latest(like=like)[1]
        assert values["keys"].dtype == keys.dtype
        assert jax.random.uniform(values["keys"][1]) == jax.random.uniform(keys[1])
        assert isinstance(values["w"], jax.Array if like else np.ndarray)
        assert (values["w"].dtype.name, values["w"].tolist()) == ("bfloat16", [1, 1])


def test_a_flax_nnx_model_with_dropout_makes_the_round_trip(address):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def make(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(2, 64, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    model, plain, typed, weights = make(0), make(1), make(2), policy(address)
    weights.publish(nnx.to_pure_dict(nnx.state(model)))
    nnx.update(plain, weights.latest()[1])
    weights.publish(nnx.state(model))
    graph, example = nnx.split(typed)
    typed = nnx.merge(graph, weights.latest(like=example)[1])
    expected = model(np.ones(2)).tolist()
    assert 0 < expected.count(0) < 64
    assert plain(np.ones(2)).tolist() == typed(np.ones(2)).tolist() == expected


def test_like_gives_the_examples_containers_or_names_what_differs(address):
    tf = pytest.importorskip("tensorflow")

    @dataclasses.dataclass(frozen=True)
    class State:
        step: int
        moments: Moments
        layers: list

    weights = policy(address)
    weights.publish(State(7, Moments(0.5, np.int8(2)), [tf.Variable([1.0]), None]))
    example = State(0, Moments(0.0, np.int8(0)), [tf.zeros(1, tf.half), None])
    found = weights.latest(like=example)[1]
    assert (type(found), type(found.step), found.step, example.step) == (State, int, 7, 0)
    assert (type(found.moments), found.moments) == (Moments, (0.5, 2))
    assert (found.layers[0].dtype, found.layers[0].numpy().tolist()) == (tf.half, [1])
    weights.publish(variables := [tf.keras.layers.Dense(1).add_weight(name="w", shape=(2,))])
    assert weights.latest(like=variables)[1][0].numpy().tolist() == variables[0].numpy().tolist()
    weights.publish(found)
    for change, message in [
        ({"step": np.zeros(2)}, r"\['step'\] is int64\[\], .* float64\[2\] in `like`"),
        ({"moments": Moments(0, 0)}, r"\['moments'\]\.mean is float64.* int64"),
        ({"layers": [np.zeros(1)]}, r"\['layers'\]\[1\] is in the weights, not `like`"),
        ({"layers": [np.zeros(1), None, 0]}, r"\[2\] is in `like`, but was not published"),
        ({"layers": 0}, r"\['layers'\] is a list, but `like` has a int"),
        ({"step": "text"}, r"`like` for weights\['step'\] is a str"),
    ]:
        with pytest.raises(SpecError, match=message):
            weights.latest(like=dataclasses.replace(example, **change))


def test_tensors_with_no_values_to_store_are_refused_with_their_key_and_type():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    donated = jax.numpy.ones(2)
    donated.delete()
    for value, kind in [
        (torch.ones(2).to(torch.float8_e4m3fn), "Tensor of torch.float8_e4m3fn"),
        (torch.ones(2, device="meta"), "Tensor of torch.float32.* meta"),
        (torch.ones(2, device="meta", dtype=torch.bfloat16), "Tensor of torch.bfloat16.* meta"),
        (torch.nn.LazyLinear(2).state_dict()["weight"], "UninitializedParameter of"),
        (torch.ones(2).to_sparse(), "Tensor of .*[sS]parse"),
        (jax.numpy.ones(2, "float8_e4m3fn"), "float8_e4m3fn"),
        (np.ones(2, "float8_e5m2"), "ndarray of float8_e5m2"),
        (jax.ShapeDtypeStruct((2,), "float32"), "ShapeDtypeStruct of float32"),
        (donated, "deleted"),
    ]:
        with pytest.raises(SpecError, match=rf"weights\['w'\], a .*{kind}"):
            policy("localhost:1", 0).publish({"w": value})


@pytest.mark.parametrize("journal", [pytest.param(False, marks=SLOW), True])
def test_weights_are_freed_without_the_cycle_collector(tmp_path, journal):
    size = 8_000_000
    with running_server(CONFIG, data_dir=tmp_path, journal=journal) as server:
        weights, values = policy(server.address), {"w": np.ones(size, "uint8")}
        gc.disable()
        tracemalloc.start()
        try:
            for _ in range(3):
                weights.publish(values)
                weights.latest()
                weights.wait(like=values)
                with contextlib.suppress(SpecError):
                    weights.latest(like={"w": 0})
                with contextlib.suppress(ReplayTimeout):
                    policy("localhost:1", 0).publish(values)
            eventually(lambda: tracemalloc.get_traced_memory()[0] < size, seconds=10)
        finally:
            tracemalloc.stop()
            gc.enable()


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
    restored = server.view().status
    assert restored.weights["policy"].version == 1
    assert restored.weights["policy"].published_at < restored.restored_from  # its age goes on
    assert [learner.publish(filled(n)) for n in (2, 3)] == [2, 3]
    assert actor.latest()[0] == 3
    server.crash_engine()
    assert policy(server.address).latest()[0] == 1
    assert actor.latest() is None
    assert learner.publish(filled(4)) == 4
    assert number_in(actor.latest(newer_than=3)) == 4


SCALAR = {"shape": [], "dtype": "float32"}
ONE_STEP = {"n_step": {"steps": 1, "discount": 1.0}, "max_size": 1000, "origin": "policy"}
RUN = {
    "weights": ["policy"],
    "environment": {"observation": SCALAR, "action": SCALAR},
    "tables": {"t": ONE_STEP},
}


def act(adder, action):
    adder.add_first(dm_env.restart(0.0))
    adder.add(action, dm_env.termination(0.0, 0.0))


def fresh_actions(client, max_lag):
    with client.batches("t", 200, max_policy_lag=max_lag) as batches:
        return set(next(batches).data.action.tolist())


def start_run(server, keep=True):
    server.file.write_text(yaml.safe_dump(RUN))
    return server.start(keep=keep, env=os.environ | {"REPLAYSVC_JOURNAL": "false"})


@pytest.mark.parametrize(
    ("saved", "lost", "head_start"),
    [
        (2, 6, 1),
        (None, 1, 1),
        *(pytest.param(*x, marks=SLOW) for x in [(10, 50, 0), (None, 50, 1), (2, 4, 3), (2, 4, 2)]),
    ],
)
def test_lost_weights_give_way_to_new_ones_and_their_steps_are_too_old(
    server, saved, lost, head_start
):
    """The new learner publishes `head_start` versions before the actor is back."""
    address = start_run(server, keep=bool(saved)).address
    learner, actor = (replaysvc.connect(address, PATIENCE) for _ in range(2))
    for number in range(1, lost + 1):
        learner.weights("policy").publish(-1.0)
        if number == saved:
            learner.checkpoint()
    version, old = actor.weights("policy").latest()
    server.kill()
    start_run(server, keep=bool(saved))
    learner = replaysvc.connect(address, PATIENCE)
    for _ in range(head_start):
        learner.weights("policy").publish(1.0)
    with actor.adder("t") as adder:
        act(adder, old)
        adder.flush()
        if not head_start:
            assert learner.weights("policy").publish(1.0) == lost + 1
        for _ in range(3):
            version, new = actor.weights("policy").latest(newer_than=version)
            assert actor.weights("policy").latest(newer_than=version) is None
            act(adder, new)
            adder.flush()
            assert fresh_actions(learner, 0) == fresh_actions(learner, 100) == {1}
            assert learner.weights("policy").publish(1.0) > max(lost, version)
    if saved:
        with replaysvc.open_checkpoint(learner.checkpoint()) as checkpoint:
            (batch,) = checkpoint.batches("t", 99, max_policy_lag=100)
        assert set(batch.data.action) == {1}


@pytest.mark.parametrize("number", [1, pytest.param(3, marks=SLOW)])
def test_an_actor_that_adds_nothing_gets_the_first_weights_after_a_loss(server, number):
    learner, actor = policy(start_run(server, keep=False).address), policy(server.address)
    assert [learner.publish(-1.0) for _ in range(number)][-1] == actor.latest()[0] == number
    server.crash_engine()
    assert actor.latest(newer_than=number) is None
    assert policy(server.address).publish(1.0) == 1
    assert actor.wait(newer_than=number) == (1, 1.0)
    assert actor.latest(newer_than=1) is None


@pytest.mark.parametrize("is_clean", [False, pytest.param(True, marks=SLOW)])
def test_a_restart_makes_no_step_too_old_if_the_weights_go_on(server, is_clean):
    """After a clean stop any learner goes on from them; after a crash, the one that lived."""
    start_run(server)
    learner, actor = (replaysvc.connect(server.address, PATIENCE) for _ in range(2))
    with actor.adder("t") as adder:
        for _ in range(3):
            learner.weights("policy").publish(0.0)
        actor.weights("policy").latest()
        act(adder, 3)
        adder.flush()
        server.stop() if is_clean else server.kill()
        start_run(server)
        act(adder, 3)
    other = replaysvc.connect(server.address, PATIENCE)
    assert fresh_actions(other, 0) == {3}
    assert (other if is_clean else learner).weights("policy").publish(0.0) == 4
    assert fresh_actions(other, 1) == {3}


@SLOW
def test_shards_that_both_lose_their_weights_agree_on_what_is_too_old(shards):
    for server in shards:
        server.kill()
        shutil.rmtree(server.data)
        start_run(server, keep=False)
    both = [server.address for server in shards]
    actor = replaysvc.connect(both, PATIENCE)
    version = [actor.weights("policy").publish(-1.0) for _ in range(3)][-1]
    for server in shards:
        server.crash_engine()
    learner = replaysvc.connect(both, PATIENCE)
    assert learner.weights("policy").publish(1.0) == 1
    adders = [actor.adder("t") for _ in shards]  # one for each
    for adder in adders:
        act(adder, -1)
    for expected in (4, 5):
        version, new = actor.weights("policy").wait(newer_than=version)
        for adder in adders:
            act(adder, new)
            adder.flush()
        assert fresh_actions(learner, 100) == {1}
        assert learner.weights("policy").publish(1.0) == expected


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
