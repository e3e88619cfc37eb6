"""The page's tables give R2D2's and D4PG's learners what Acme's StructuredAdder gives them.

dm-acme 0.4.0 has no StructuredAdder, so its patterns are spelt out here for Reverb's own writer.
"""

import collections
import types

import numpy as np
import pytest
import reverb
import tensorflow as tf
import tree
import yaml
from acme.adders.reverb import Step
from acme.types import Transition
from dm_env.specs import Array
from hypothesis import example, given, settings
from hypothesis import strategies as st
from reverb import structured_writer as sw

import replaysvc
from replaysvc.datasets import make_reverb_dataset
from tests.acme import page, stock
from tests.harness import running_server

pytestmark = pytest.mark.reverb

LENGTH, PERIOD, STEPS, DISCOUNT = 6, 4, 3, 0.99
SPEC = stock.SPEC._replace(observations=Array((3,), np.float32))
LSTMState = collections.namedtuple("LSTMState", ["hidden", "cell"])
CORE = {"core_state": LSTMState(Array((2,), np.float32), Array((2,), np.float32))}
LENGTHS = st.lists(st.integers(1, 16), min_size=1, max_size=3)
ROW, AT_END = sw.Condition.step_index(), sw.Condition.is_end_episode()


def row_spec(extras):
    return Step(*SPEC, Array((), bool), extras)


def r2d2_configs(table):
    def window(rows, *conditions):
        last = sw.create_reference_step(row_spec(CORE))
        pattern = tree.map_structure(lambda column: column[-rows:], last)
        state = tree.map_structure(lambda column: column[-rows], last.extras)
        return sw.create_config(pattern._replace(extras=state), table, conditions)

    def ends_window(rows):
        return (rows - 1) % PERIOD == ROW % PERIOD

    tails = range(LENGTH - PERIOD + 1, LENGTH)
    return [
        window(LENGTH, ends_window(LENGTH)),
        *(window(rows, AT_END, ends_window(rows), ROW >= LENGTH) for rows in tails),
        *(window(rows, AT_END, rows - 1 == ROW) for rows in range(1, LENGTH)),
    ]


def r2d2_postprocess(sample):
    def pad(column):
        missing = tf.zeros([LENGTH - tf.shape(column)[0], *column.shape[1:]], column.dtype)
        return tf.ensure_shape(tf.concat([column, missing], 0), [LENGTH, *column.shape[1:]])

    return sample._replace(data=Step(*tree.map_structure(pad, sample.data[:5]), sample.data.extras))


def d4pg_configs(table):
    def span(steps, *conditions):
        last, start = sw.create_reference_step(row_spec(())), -steps - 1
        pattern = Step(
            last.observation[start::steps],
            last.action[start:-steps],
            last.reward[start:-1],
            last.discount[start:-1],
            last.start_of_episode[start:-steps],
        )
        return sw.create_config(pattern, table, conditions)

    return [
        *(span(steps, steps == ROW) for steps in range(1, STEPS)),
        span(STEPS),
        *(span(steps, AT_END, steps != ROW) for steps in reversed(range(1, STEPS))),
    ]


def d4pg_postprocess(sample):
    (first, last), item = tf.unstack(sample.data.observation, 2), sample.data
    weights = tf.math.cumprod(DISCOUNT * item.discount, exclusive=True)
    reward, discount = tf.reduce_sum(weights * item.reward), weights[-1] * item.discount[-1]
    return sample._replace(data=Transition(first, item.action[0], reward, discount, last))


AGENTS = {
    "r2d2": (r2d2_configs, r2d2_postprocess, CORE),
    "d4pg": (d4pg_configs, d4pg_postprocess, ()),
}


def write_structured(address, configs, played):
    writer = reverb.Client(address).structured_writer(configs)
    for timestep, steps in played:
        for action, following, extras in steps:
            outcome = (action, following.reward, following.discount)
            writer.append(Step(timestep.observation, *outcome, timestep.first(), extras))
            # Reverb reads a strided slice within one chunk as consecutive rows. Keep them apart.
            writer.flush()
            timestep = following
        *outcome, extras = tree.map_structure(np.zeros_like, (*outcome, extras))
        writer.append(Step(timestep.observation, *outcome, False, extras))
        writer.end_episode(clear_buffers=True)
    writer.flush()


def structured_queue(agent, name):
    make_configs, _, extras = AGENTS[agent]
    specs = tree.map_structure(lambda s: tf.TensorSpec(s.shape, s.dtype), row_spec(extras))
    return stock.queue(name, sw.infer_signature(make_configs(name), specs))


def acmes_input(agent, played):
    """One batch of everything, written and read by Reverb alone."""
    make_configs, postprocess, _ = AGENTS[agent]
    with stock.stock_server(structured_queue(agent, "t")) as address:
        write_structured(address, make_configs("t"), played)
        size = reverb.Client(address).server_info()["t"].current_size
        dataset = reverb.TrajectoryDataset.from_table_signature(
            address, "t", size, max_samples=size
        )
        return next(dataset.map(postprocess).batch(size).as_numpy_iterator()).data


def assert_same_input(ours, theirs):
    tree.assert_same_structure(ours, theirs)
    for mine, other in zip(tree.flatten(ours), tree.flatten(theirs), strict=True):
        assert (mine.shape, mine.dtype) == (other.shape, other.dtype)
        np.testing.assert_allclose(mine, other, rtol=1e-6)


def read_all(replay, table, postprocess=None):
    size = replay.tables()[table].size
    dataset = make_reverb_dataset(replay, size, table=table, postprocess=postprocess)
    return next(dataset.as_numpy_iterator()).data


@pytest.fixture(scope="module")
def replay():
    """The page's tables as queues, so that items come back in order."""
    document = yaml.safe_load(page.STRUCTURED_TABLES)
    for table in document["tables"].values():
        table.update(queue=True, sampler="fifo")
    tables = [structured_queue(agent, f"structured_{agent}") for agent in AGENTS]
    document["tables"].update(replaysvc.config_from_tables(tables).to_document()["tables"])
    with running_server(document) as server, replaysvc.connect(server.address, 60) as client:
        yield client


@pytest.mark.parametrize("agent", AGENTS)
@settings(max_examples=3)
@given(lengths=LENGTHS)
@example(lengths=list(range(1, 16)))
def test_the_declared_table_gives_the_same_input(replay, agent, lengths):
    played = stock.episodes(lengths, SPEC, AGENTS[agent][2])
    stock.play(replay.adder(agent), played)
    assert_same_input(read_all(replay, agent), acmes_input(agent, played))


@pytest.mark.parametrize("agent", AGENTS)
def test_structured_writers_work_on_our_server_and_datasets(replay, agent):
    make_configs, postprocess, extras = AGENTS[agent]
    played, table = stock.episodes(range(1, 12), SPEC, extras), f"structured_{agent}"
    write_structured(replay.server_address, make_configs(table), played)
    assert_same_input(read_all(replay, table, postprocess), acmes_input(agent, played))


@pytest.mark.parametrize("agent", AGENTS)
def test_the_pages_builders_give_the_same_input(agent):
    class AcmesBuilder:
        _sequence_length = LENGTH
        _config = types.SimpleNamespace(
            sequence_period=PERIOD,
            n_step=STEPS,
            discount=DISCOUNT,
            replay_table_name="priority_table",
        )

        def make_replay_tables(self, environment_spec, policy):
            return [structured_queue(agent, "priority_table")]

    _, postprocess, extras = AGENTS[agent]
    mixin = page.run(page.BUILDERS)[f"{agent.upper()}Replay"]
    builder = type("Builder", (mixin, AcmesBuilder), {})()
    policy = types.SimpleNamespace(init=lambda key: None, get_extras=lambda state: extras)
    played = stock.episodes(range(1, 12), SPEC, extras)
    with stock.stock_server(*builder.make_replay_tables(SPEC, policy)) as address:
        replay = replaysvc.connect(address)
        stock.play(builder.make_adder(replay, SPEC, policy), played)
        ours = read_all(replay, "priority_table", postprocess if agent == "r2d2" else None)
    assert_same_input(ours, acmes_input(agent, played))
