"""Acme's and Reverb's own clients against our server, and our adder under an Acme actor."""

import acme
import dm_env
import numpy as np
import pytest
import reverb
import sonnet as snt
import tensorflow as tf
import tree
from acme.adders import reverb as acme_adders
from acme.agents.tf import actors
from acme.datasets import make_reverb_dataset as acme_dataset
from acme.testing import fakes
from acme.utils import loggers

import replaysvc
from tests.acme import stock
from tests.acme.stock import EXTRAS, SPEC, assert_same
from tests.acme_setup import acme_client
from tests.harness import running_server

pytestmark = pytest.mark.reverb

PLAYED = stock.episodes([7, 2, 5], extras=EXTRAS)
# A table's declaration, and Acme's adder for it with its arguments.
KINDS = {
    "transitions": (
        {"n_step": {"steps": 3, "discount": 0.5}},
        acme_adders.NStepTransitionAdder,
        {"n_step": 3, "discount": 0.5},
    ),
    "episodes": (
        {"episode": {"max_length": 9}},
        acme_adders.EpisodeAdder,
        {"max_sequence_length": 9},
    ),
    **{
        ending.name.lower(): (
            {"sequence": {"length": 4, "period": 3, "end_of_episode": ending.name}},
            acme_adders.SequenceAdder,
            {"sequence_length": 4, "period": 3, "end_of_episode_behavior": ending},
        )
        for ending in acme_adders.EndBehavior
    },
}
FAKE = fakes.DiscreteEnvironment(num_actions=3, num_observations=5, episode_length=6)
STACKS = {
    "observation": {"shape": [32, 32, 3], "dtype": "uint8", "frame_stack_axis": -1},
    "action": {"shape": [], "dtype": "int32"},
}


@pytest.fixture(scope="module")
def replay():
    tables = {name: declaration for name, (declaration, *_) in KINDS.items()}
    tables["loop"] = {**tables["transitions"], "environment": FAKE, "extras": ()}
    for name in ("transitions", "zero_pad"):
        tables[f"stacked_{name}"] = {**tables[name], "environment": STACKS, "extras": ()}
    tables = {name: {**table, "max_size": 100, "queue": True} for name, table in tables.items()}
    tables["prioritized"] = {**KINDS["transitions"][0], "max_size": 100}
    tables["prioritized"]["sampler"] = {"prioritized": 1.0}
    config = replaysvc.Config(environment=SPEC, extras=EXTRAS, tables=tables)
    with running_server(config) as server, replaysvc.connect(server.address, 60) as client:
        yield client


def acme_adder(address, kind, table):
    _, cls, arguments = KINDS[kind]
    return cls(acme_client(address), **arguments, priority_fns={table: None})


def written_by_acme(kind):
    with stock.stock_server(stock.queue(kind)) as address:
        stock.play(acme_adder(address, kind, kind), PLAYED)
        return [columns for _, columns in stock.drain(address, kind)]


def stock_read(replay, table):
    size = replay.tables()[table].size
    dataset = reverb.TrajectoryDataset.from_table_signature(
        replay.server_address, table, size, max_samples=size
    )
    return [sample.data for sample in dataset.as_numpy_iterator()]


@pytest.mark.parametrize("kind", KINDS)
def test_the_signature_is_acmes(replay, kind):
    _, cls, _ = KINDS[kind]
    length = () if kind in ("transitions", "episodes", "truncate") else (4,)
    served = reverb.Client(replay.server_address).server_info()[kind].signature
    tf.nest.assert_same_structure(served, expected := cls.signature(SPEC, EXTRAS, *length))
    assert stock.types_of(served) == stock.types_of(expected)


@pytest.mark.parametrize("kind", KINDS)
def test_we_read_what_acmes_adders_write(replay, kind):
    stock.play(acme_adder(replay.server_address, kind, kind), PLAYED)
    batches = replay.batches(kind, 1, read_ahead=0)
    items = [stock.unbatched(next(batches).data)[0] for _ in range(replay.tables()[kind].size)]
    batches.close()
    assert_same([tree.flatten(item) for item in items], written_by_acme(kind))


@pytest.mark.parametrize("delta_encoded", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_reverbs_dataset_reads_what_our_adders_write(replay, kind, delta_encoded):
    stock.play(replay.adder(kind, delta_encoded=delta_encoded), PLAYED)
    assert_same([tree.flatten(item) for item in stock_read(replay, kind)], written_by_acme(kind))


def test_acmes_dataset_reads_our_items_and_reverbs_client_updates_them(replay):
    stock.play(replay.adder("prioritized"), PLAYED)
    dataset = acme_dataset(replay.server_address, 8, table="prioritized", num_parallel_calls=2)
    sample = next(dataset.as_numpy_iterator())
    known = {b"".join(c.tobytes() for c in item) for item in written_by_acme("transitions")}
    for item in stock.unbatched(sample.data):
        assert b"".join(column.tobytes() for column in tree.flatten(item)) in known
    key = sample.info.key[0]
    reverb.Client(replay.server_address).mutate_priorities("prioritized", {key: 1e12})
    assert set(next(replay.batches("prioritized", 8)).info.key) == {key}


def play_stacks(adder):
    """Four steps. Frame k is filled with k, and row t stacks frames t+1, t+2 and t+3."""

    def stack(t):
        return np.broadcast_to(np.arange(t + 1, t + 4, dtype=np.uint8), (32, 32, 3))

    steps = [(0, dm_env.transition(0.0, stack(t))) for t in (1, 2, 3)]
    stock.play(adder, [(dm_env.restart(stack(0)), [*steps, (0, dm_env.termination(0, stack(4)))])])


def frame_numbers(frames):
    assert frames.shape[1:] == (32, 32)
    assert (frames == frames[:, :1, :1]).all()
    return frames[:, 0, 0].tolist()


def test_a_stock_reader_gets_a_transitions_frames_oldest_first(replay):
    play_stacks(replay.adder("stacked_transitions"))
    spans = [(0, 1), (0, 2), (0, 3), (1, 4), (2, 4), (3, 4)]
    assert [
        (frame_numbers(item.observation), frame_numbers(item.next_observation))
        for item in stock_read(replay, "stacked_transitions")
    ] == [([a + 1, a + 2, a + 3], [b + 1, b + 2, b + 3]) for a, b in spans]


def test_a_stock_reader_gets_each_frame_of_a_sequence_once(replay):
    play_stacks(replay.adder("stacked_zero_pad"))
    items = stock_read(replay, "stacked_zero_pad")
    assert [frame_numbers(item.observation) for item in items] == [[1, 2, 3, 4, 5, 6], [4, 5, 6, 7]]
    assert [len(item.action) for item in items] == [4, 4]


def test_our_adder_runs_in_acmes_loop_under_an_acme_actor(replay):
    policy = snt.Sequential([lambda observation: tf.fill(tf.shape(observation)[:1], 2)])

    def run(adder):
        actor = actors.FeedForwardActor(policy, adder)
        acme.EnvironmentLoop(FAKE, actor, logger=loggers.NoOpLogger()).run(num_episodes=2)
        stock.play(adder, [])
        return stock_read(replay, "loop")

    ours = run(replay.adder("loop"))
    assert [item.action for item in ours] == [2] * 16
    assert_same(ours, run(acme_adder(replay.server_address, "transitions", "loop")))
