"""What adders accept, what they refuse, and that a refusal changes nothing."""

import collections
import pickle

import dm_env
import ml_dtypes
import numpy as np
import pytest

import replaysvc
from replaysvc import SpecError
from replaysvc.adders import EndBehavior, EpisodeAdder, NStepTransitionAdder, SequenceAdder
from replaysvc.specs.nests import DTYPE_NAMES
from tests.harness import running_server
from tests.model import drain, leaf, queue

ONE_STEP = {"n_step": {"steps": 1, "discount": 1}}
THREE_STEP = {"n_step": {"steps": 3, "discount": 0.5}}
SCALARS = {"observation": leaf(), "action": leaf(dtype="int8")}
AGENTS = {"red": leaf(), "blue": leaf()}
STATE = {"namedtuple": "LSTMState", "fields": {"hidden": leaf(2), "cell": leaf(2)}}
TABLES = {
    "nested": queue(
        **ONE_STEP,
        environment={
            "observation": {"pixels": leaf(2, 2, dtype="uint8"), "pose": [leaf(2), leaf()]},
            "action": leaf(dtype="int8", minimum=0, maximum=3),
        },
        extras={"state": STATE},
    ),
    "dtypes": queue(
        **ONE_STEP,
        environment={"observation": {n: leaf(2, dtype=n) for n in DTYPE_NAMES}, "action": leaf(0)},
    ),
    "returns": queue(**THREE_STEP),
    "integer_rewards": queue(**THREE_STEP, environment={**SCALARS, "reward": leaf(dtype="int32")}),
    "wide_discount": queue(
        **THREE_STEP, environment={**SCALARS, "discount": leaf(dtype="float64")}
    ),
    "vector_rewards": queue(
        n_step={"steps": 3, "discount": [0.5, 1]}, environment={**SCALARS, "reward": leaf(2)}
    ),
    "agents": queue(
        n_step={"steps": 3, "discount": {"red": 0.5, "blue": 1}},
        environment={"observation": AGENTS, "action": AGENTS, "reward": AGENTS, "discount": AGENTS},
    ),
    "stacks": queue(
        **ONE_STEP, environment={**SCALARS, "observation": leaf(2, 3, frame_stack_axis=1)}
    ),
    "episodes": queue(episode={"max_length": 3}),
    "continuing": queue(sequence={"length": 3, "period": 3, "end_of_episode": "continue"}),
    "whole_windows": queue(sequence={"length": 4, "period": 2, "end_of_episode": "write"}),
    "padded": queue(sequence={"length": 3, "period": 2}),
    "unchecked": queue(signature="unchecked"),
}
Swapped = collections.namedtuple("Swapped", "cell hidden")


@pytest.fixture(scope="module")
def client():
    with running_server({"environment": SCALARS, "tables": TABLES}) as server:
        yield replaysvc.connect(server.address, 30)


@pytest.fixture
def replay(client):
    yield client
    for name, table in client.tables().items():
        if table.size:
            client.clear(name)


def items(replay, table):
    return [sample.data for sample in drain(replay, table)]


def play(adder, rewards, first=0, end=dm_env.termination):
    adder.add_first(dm_env.restart(first))
    for t, reward in enumerate(rewards, 1):
        adder.add(1, (end if t == len(rewards) else dm_env.transition)(reward, first + t))


def observation(**changes):
    return {"pixels": [[1, 2], [3, 4]], "pose": (np.array([0.1, 0.2]), 3), **changes}


GOOD = {
    "action": 2.0,
    "reward": 1,
    "discount": 0.5,
    "observation": observation(),
    "extras": {"state": Swapped(cell=[1, 1], hidden=[2, 2])},
}


def add(adder, **changes):
    step = {**GOOD, **changes}
    timestep = dm_env.transition(step["reward"], step["observation"], step["discount"])
    adder.add(step["action"], timestep, step["extras"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action": 1.5}, r"action holds 1.5, which is not a whole number"),
        ({"action": 128}, r"action holds 128, which overflows int8"),
        ({"action": 2**70}, r"action overflows"),
        ({"action": np.float32("nan")}, r"action holds nan"),
        ({"action": [1]}, r"action has shape \(1,\), expected \(\)"),
        ({"action": "1"}, r"action is a str, expected numbers"),
        ({"action": 1j}, r"action is complex"),
        ({"reward": None}, r"reward is None"),
        ({"reward": float("nan")}, r"reward holds nan, which is not finite"),
        ({"reward": np.float32("inf")}, r"reward holds inf"),
        ({"reward": 1e39}, r"reward holds 1e\+39, which overflows float32"),
        ({"discount": np.array(np.nan, "f")}, r"discount holds nan"),
        ({"observation": observation(pixels=np.zeros(2, "u1"))}, r"\['pixels'\] has shape \(2,\)"),
        ({"observation": observation(pixels=[[1, 2], [3]])}, r"\['pixels'\] is not an array"),
        ({"observation": observation(pixels=[[1, 2], [3, -1]])}, r"holds -1 at \[1, 1\]"),
        ({"observation": observation(pose=([1, 2],))}, r"\['pose'\] is a tuple of 1, expected"),
        ({"observation": observation(speed=1)}, r"has the undeclared key 'speed'"),
        ({"observation": {"pose": ([1, 2], 3)}}, r"observation lacks 'pixels'"),
        ({"extras": ()}, r"extras is empty, expected the named fields \['state'\]"),
        (
            {"extras": {"state": ([1, 1], [2, 2])}},
            r"expected the named fields \['hidden', 'cell'\]",
        ),
    ],
)
def test_a_refused_step_names_its_field_and_changes_nothing(replay, change, message):
    with replay.adder("nested") as adder:
        adder.add_first(dm_env.restart(observation()))
        with pytest.raises(SpecError, match=f"^table 'nested': .*{message}"):
            add(adder, **change)
        add(adder)
    (item,) = items(replay, "nested")
    assert (item.action, item.reward, item.discount) == (2, 1, 0.5)
    assert item.next_observation["pixels"].tolist() == [[1, 2], [3, 4]]
    state = item.extras["state"]
    assert (type(state).__name__, state._fields) == ("LSTMState", ("hidden", "cell"))
    assert (state.hidden[0], state.cell[0]) == (2, 1)


def test_bounds_and_nan_are_refused_only_in_strict_mode(replay):
    wild = [{"action": 4}, {"observation": observation(pose=([np.nan, 0], 0))}]
    with replay.adder("nested") as lax, replay.adder("nested", strict=True) as strict:
        for adder in (lax, strict):
            adder.add_first(dm_env.restart(observation()))
        for change, message in zip(wild, ["above the maximum 3", "not a number"], strict=True):
            add(lax, **change)
            with pytest.raises(SpecError, match=message):
                add(strict, **change)
    assert len(items(replay, "nested")) == 2


def test_every_dtype_comes_back(replay):
    with replay.adder("dtypes") as adder:
        values = {name: [0, 1] for name in DTYPE_NAMES} | {"uint64": np.array([2**64 - 1, 1], "u8")}
        adder.add_first(dm_env.restart(values))
        adder.add([], dm_env.termination(np.asarray(2, ml_dtypes.bfloat16), values))
    (item,) = items(replay, "dtypes")
    assert (item.reward, item.action.shape) == (2, (0,))
    for name, array in item.observation.items():
        assert (array.dtype.name, array.tolist()) == (name, list(values[name]))


@pytest.mark.parametrize("framework", ["jax.numpy", "tensorflow", "torch"])
def test_arrays_of_other_frameworks_are_taken(replay, framework):
    module = pytest.importorskip(framework)
    make = getattr(module, "convert_to_tensor", None) or module.asarray
    reward = make(2.5).requires_grad_() if framework == "torch" else make(2.5)
    with replay.adder("returns") as adder:
        adder.add_first(dm_env.restart(make(1.0)))
        adder.add(make(3), dm_env.termination(reward, make(2.0)))
    assert items(replay, "returns")[0][:5] == (1, 3, 2.5, 0, 2)


def test_buffers_are_copied(replay):
    buffer = np.zeros((), np.float32)
    with replay.adder("episodes") as adder:
        adder.add_first(dm_env.restart(buffer))
        buffer += 1
        adder.add(0, dm_env.termination(0, buffer))
        buffer += 1
    assert items(replay, "episodes")[0].observation.tolist() == [0, 1]


@pytest.mark.parametrize("table", ["returns", "integer_rewards", "wide_discount"])
def test_the_return_of_1_10_100_is_31(replay, table):
    with replay.adder(table) as adder:
        play(adder, [1, 10, 100], end=dm_env.truncation)
    whole = items(replay, table)[2]
    assert (whole.reward, whole.discount, whole.next_observation) == (31, 0.25, 3)
    assert whole.reward.dtype.kind == "f"


def test_rewards_and_discounts_broadcast(replay):
    with replay.adder("vector_rewards") as adder:
        play(adder, [[1, 1], [10, 10], [100, 100]], end=dm_env.truncation)
    whole = items(replay, "vector_rewards")[2]
    assert (whole.reward.tolist(), whole.discount.tolist()) == ([31, 111], [0.25, 1])


def test_each_agent_gets_its_own_return(replay):
    both = {"red": 0, "blue": 0}
    with replay.adder("agents") as adder:
        adder.add_first(dm_env.restart(both))
        for reward, blue_discount in [(1, 1), (10, 0), (100, 1)]:
            rewards, discounts = {"red": reward, "blue": -reward}, {"red": 1, "blue": blue_discount}
            adder.add(both, dm_env.transition(rewards, both, discounts))
    whole = items(replay, "agents")[2]
    assert whole.reward == {"red": 31, "blue": -11}
    assert whole.discount == {"red": 0.25, "blue": 0}


def test_what_is_no_frame_stack_is_refused(replay):
    with replay.adder("stacks") as adder:
        adder.add_first(dm_env.restart([[1, np.nan, 3], [4, 5, 6]]))
        with pytest.raises(SpecError, match="observation is not a stack of the last 3 frames"):
            adder.add(0, dm_env.transition(0, [[np.nan, 3, 7], [5, 0, 8]]))
        adder.add(0, dm_env.transition(0, [[np.nan, 3, 7], [5, 6, 8]]))
    (item,) = items(replay, "stacks")
    np.testing.assert_equal(item.next_observation, [[np.nan, 3, 7], [5, 6, 8]])


def test_calls_out_of_order_are_refused_at_once(replay):
    first, mid = dm_env.restart(0), dm_env.transition(0, 1)
    with replay.adder("episodes") as adder:
        for misuse in (lambda: adder.add(0, mid), lambda: adder.add_first(mid)):
            with pytest.raises(SpecError, match="add_first"):
                misuse()
        adder.add_first(first)
        for misuse in (lambda: adder.add(0, first), lambda: adder.add_first(first)):
            with pytest.raises(SpecError, match="add_first"):
                misuse()
        adder.add(0, dm_env.termination(0, 5))
        with pytest.raises(SpecError, match="outside an episode"):
            adder.add(0, mid)
        with pytest.raises(SpecError, match="extras is a nest"):
            adder.add_first(first)
            adder.add(0, mid, {"undeclared": 1})
    with pytest.raises(replaysvc.ReplayError, match="closed"):
        adder.add(0, mid)
    assert [item.observation.tolist() for item in items(replay, "episodes")] == [[0, 5]]


def test_an_episode_past_max_length_raises_and_the_next_works(replay):
    with replay.adder("episodes") as adder:
        with pytest.raises(SpecError, match="longer than max_length"):
            play(adder, [1, 1, 1])
        play(adder, [1, 1], first=10)
    assert [item.observation.tolist() for item in items(replay, "episodes")] == [[10, 11, 12]]
    assert adder.stats().episodes_abandoned == 1


def test_a_vector_episode_past_max_length_spares_the_others(replay):
    zeros = np.zeros(2)
    with replay.vector_adder("episodes", 2, autoreset_mode="disabled") as adder:
        adder.add_first([0, 10])
        adder.add(zeros, [1, 11], zeros, [False, True], zeros)
        with pytest.raises(SpecError, match=r"environments \[1\]: add came outside"):
            adder.add(zeros, [2, 12], zeros, zeros, zeros)
        adder.add_first([0, 20], mask=[False, True])
        adder.add(zeros, [2, 21], zeros, zeros, zeros)
        with pytest.raises(SpecError, match=r"environments \[0\]: .*max_length"):
            adder.add(zeros, [3, 22], zeros, zeros, [False, True])
        adder.add_first([0, 0], mask=[True, False])
        adder.add(zeros, [1, 22], zeros, zeros, [False, True])
    stored = [(i.observation.tolist(), i.discount.tolist()) for i in items(replay, "episodes")]
    assert stored == [([10, 11], [0, 0]), ([20, 21, 22], [1, 1, 0])]


def test_reset_in_mid_episode_starts_afresh_and_is_counted(replay):
    with replay.adder("continuing") as adder:
        play(adder, [1], end=dm_env.transition)
        adder.reset()
        play(adder, [1], first=10)
        adder.reset()  # between episodes there is nothing to give up
        play(adder, [1], first=20)
        assert adder.stats().episodes_abandoned == 1
    assert [item.observation.tolist() for item in items(replay, "continuing")] == [[10, 11, 20]]


def test_episodes_shorter_than_a_window_are_counted(replay, caplog):
    with replay.adder(["continuing", "whole_windows"], max_delay=np.float32(0.1)) as adder:
        play(adder, [1, 1])
    assert [message.partition(":")[0] for message in caplog.messages] == ["table 'whole_windows'"]
    assert (adder.stats().episodes_too_short, items(replay, "whole_windows")) == (1, [])


@pytest.mark.parametrize(
    "build",
    [
        lambda: NStepTransitionAdder("localhost:1", 0, 0.9),
        lambda: NStepTransitionAdder("localhost:1", 1, 1.5),
        lambda: SequenceAdder("localhost:1", 3, 0),
        lambda: SequenceAdder("localhost:1", 3, 1, end_of_episode_behavior="pad"),
        lambda: SequenceAdder(
            "localhost:1", 3, 1, pad_end_of_episode=True, break_end_of_episode=False
        ),
        lambda: SequenceAdder("localhost:1", 3, 1, max_in_flight_items=-1),
        lambda: SequenceAdder("localhost:1", 3, 1, max_in_flight_bytes=None),
        lambda: SequenceAdder("localhost:1", 3, 1, max_inflight=3),
        lambda: SequenceAdder("localhost:1", 3, 1, max_delay=float("nan")),
        lambda: SequenceAdder("localhost:1", 3, 1, priority_fns={"table": "highest"}),
        lambda: replaysvc.connect("localhost:1").adder("table", priority=1, priority_fns=2),
        lambda: EpisodeAdder("localhost", 10),
        lambda: EpisodeAdder(None, 10),
    ],
)
def test_bad_arguments_are_refused_when_built(build):
    with pytest.raises(SpecError):
        build()


def test_pad_end_of_episode_alone_means_zero_pad(replay):
    with SequenceAdder(
        replay, 3, 2, pad_end_of_episode=True, priority_fns={"padded": None}
    ) as adder:
        play(adder, [1], first=5)
    assert items(replay, "padded")[0].observation.tolist() == [5, 6, 0]


@pytest.mark.parametrize(
    ("cls", "arguments", "table", "message"),
    [
        (NStepTransitionAdder, {"n_step": 2, "discount": 0.5}, "returns", "declares steps as 3"),
        (NStepTransitionAdder, {"n_step": 3, "discount": 0.9}, "returns", "discount as 0.5"),
        (NStepTransitionAdder, {"n_step": 3, "discount": 0.5}, "padded", "holds Sequence"),
        (NStepTransitionAdder, {"n_step": 3, "discount": 0.5}, "return", "did you mean 'returns'"),
        (
            SequenceAdder,
            {"sequence_length": 3, "period": 2, "end_of_episode_behavior": EndBehavior.WRITE},
            "padded",
            "end_of_episode as 'zero_pad'",
        ),
    ],
)
def test_an_adder_that_disagrees_with_its_table_is_refused(replay, cls, arguments, table, message):
    adder = cls(replay.server_address, priority_fns={table: None}, **arguments)
    with pytest.raises(SpecError, match=message):
        adder.add_first(dm_env.restart(0))


def test_tables_of_different_environments_cannot_share_an_adder(replay):
    with pytest.raises(SpecError, match="observation is"):
        replay.adder(["returns", "stacks"]).add_first(dm_env.restart(0))


def test_without_a_signature_the_first_step_fixes_the_spec(replay):
    with NStepTransitionAdder(replay, 1, 1.0, priority_fns={"unchecked": None}) as adder:
        adder.add_first(dm_env.restart(np.float32(1)))
        with pytest.raises(SpecError, match="reward holds nan"):
            adder.add([0, 0], dm_env.transition(np.nan, 2))
        adder.add(7, dm_env.transition(0, 2))
        with pytest.raises(SpecError, match="action has shape"):
            adder.add([0, 0], dm_env.transition(0, 3))
        adder.add(8, dm_env.transition(0.5, 3))
    with pytest.raises(SpecError, match="no signature"):
        replay.batches("unchecked", 2)
    types = [dm_env.specs.Array((), dtype) for dtype in ("f4", "i8", "f8", "f8", "f4")]
    data = next(replay.batches("unchecked", 2, expect=replaysvc.Transition(*types))).data
    assert (data.action.tolist(), data.reward.tolist()) == ([7, 8], [0, 0.5])


def test_clients_and_unused_adders_pickle(replay):
    shipped = pickle.loads(pickle.dumps(replay)).adder("returns")
    assert type(shipped) is NStepTransitionAdder
    with pickle.loads(pickle.dumps(shipped)) as adder:
        play(adder, [4])
        with pytest.raises(replaysvc.ReplayError, match="before its first step"):
            pickle.dumps(adder)
    assert items(replay, "returns")[0].reward == 4
