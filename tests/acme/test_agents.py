"""dm-acme's own agents, with nothing changed but the replay layer."""

import itertools
import subprocess
import sys

import acme
import cloudpickle
import dm_env
import numpy as np
import pytest
import reverb
import sonnet as snt
import tensorflow as tf
from acme.agents.tf import dqn, impala, r2d2
from acme.tf import networks
from acme.utils import loggers

import replaysvc
from tests.acme import page, stock

pytestmark = pytest.mark.reverb


class Cue(dm_env.Environment):
    """Shows one of two cues, then `delay` blanks, and pays for naming the cue on the last step."""

    def __init__(self, delay):
        self._delay, self._random = delay, np.random.default_rng(0)

    def reset(self):
        self._cue, self._left = self._random.integers(2), self._delay
        return dm_env.restart(np.eye(3, dtype=np.float32)[self._cue])

    def step(self, action):
        blank = np.eye(3, dtype=np.float32)[2]
        self._left -= 1
        if self._left >= 0:
            return dm_env.transition(np.float32(0), blank)
        return dm_env.termination(np.float32(action == self._cue), blank)

    def observation_spec(self):
        return dm_env.specs.Array((3,), np.float32)

    def action_spec(self):
        return dm_env.specs.DiscreteArray(2)

    def reward_spec(self):
        return dm_env.specs.Array((), np.float32)

    def discount_spec(self):
        return dm_env.specs.Array((), np.float32)


class Recurrent(networks.RNNCore):
    def __init__(self, head):
        super().__init__()
        self._core = snt.DeepRNN([snt.LSTM(16), head])

    def __call__(self, observation, state):
        return self._core(observation, state)

    def initial_state(self, batch_size, **_):
        return self._core.initial_state(batch_size)

    def unroll(self, observations, state, sequence_length):
        return snt.static_unroll(self._core, observations, state, sequence_length)


def train_until_solved(make_agent, delay, most_episodes):
    """Gives a client of the agent's server to the caller once 45 of 50 episodes were won."""
    tf.random.set_seed(0)
    environment = Cue(delay)
    agent = make_agent(acme.make_environment_spec(environment), logger=loggers.NoOpLogger())
    assert isinstance(agent._actor._adder, replaysvc.adders.Adder)
    loop = acme.EnvironmentLoop(environment, agent, logger=loggers.NoOpLogger())
    returns = []
    while sum(returns[-50:]) < 45:
        assert len(returns) < most_episodes, f"won only {sum(returns[-50:])} of the last 50"
        returns.append(float(loop.run_episode()["episode_return"]))
    return replaysvc.connect(f"localhost:{agent._server.port}")


def assert_learner_set_priorities(replay):
    replay.flush()
    # The newest items still have their first priority, 1, and are drawn far more often.
    batches = itertools.islice(replay.batches("priority_table", 1024), 100)
    assert any((sample.info.priority != 1).any() for sample in batches)


def test_dqn_learns():
    def make(spec, logger):
        network = snt.nets.MLP([16, 2])
        options = {"batch_size": 16, "samples_per_insert": 16, "min_replay_size": 16}
        return dqn.DQN(
            spec, network, learning_rate=0.01, logger=logger, checkpoint=False, **options
        )

    with page.on_replaysvc():
        assert_learner_set_priorities(train_until_solved(make, 0, 2000))


@pytest.mark.slow
@pytest.mark.parametrize("tf_client", [reverb.TFClient, replaysvc.connect])
def test_r2d2_learns_to_remember(tf_client, monkeypatch, tmp_path):
    def make(spec, logger):
        return r2d2.R2D2(
            spec,
            Recurrent(snt.Linear(2)),
            burn_in_length=0,
            trace_length=7,
            replay_period=8,
            logger=logger,
            batch_size=16,
            target_update_period=20,
            epsilon=0.1,
            learning_rate=0.01,
            min_replay_size=16,
            checkpoint=False,
        )

    monkeypatch.setenv("HOME", str(tmp_path))  # R2D2 saves a snapshot there
    monkeypatch.setattr(reverb, "TFClient", tf_client)
    with page.on_replaysvc():
        assert_learner_set_priorities(train_until_solved(make, 2, 3000))


@pytest.mark.slow
def test_impala_learns_to_remember_from_a_queue(monkeypatch, tmp_path):
    def make(spec, logger):
        network = Recurrent(networks.PolicyValueHead(2))
        return impala.IMPALA(spec, network, 4, 4, logger=logger, batch_size=8, learning_rate=0.02)

    monkeypatch.setenv("HOME", str(tmp_path))
    with page.on_replaysvc():
        replay = train_until_solved(make, 2, 5000)
        table = replay.tables()["priority_table"]
        # Whole batches only: nothing was read ahead of the learner.
        assert table.samples > 0
        assert table.samples % 8 == 0


def test_one_extra_may_come_unnamed_as_acmes_recurrent_actor_gives_it():
    state = stock.EXTRAS["core_state"]
    signature = replaysvc.adders.SequenceAdder.signature(stock.SPEC, {"core_state": state}, 3)
    with stock.stock_server(stock.queue("priority_table", signature)) as address:
        stored = []
        for extras in ({"core_state": state}, (state,), ((state,),)):
            adder = replaysvc.adders.SequenceAdder(address, 3, 3)
            stock.play(adder, stock.episodes([2], extras=extras))
            stored.append(stock.drain(address, "priority_table"))
    assert len(stored[0]) == 1
    stock.assert_same(stored[1:], [stored[0]] * 2)


def test_a_launcher_can_ship_the_client_to_an_actor():
    def actor(replay):
        import dm_env

        adder = replaysvc.adders.NStepTransitionAdder(replay, 1, 0.5)
        adder.add_first(dm_env.restart(3.0))
        adder.add(1, dm_env.termination(5.0, 4.0))

    node = "import pickle, sys; run, replay = pickle.load(sys.stdin.buffer); run(replay)"
    with stock.stock_server(stock.queue("priority_table")) as address:
        shipped = cloudpickle.dumps((actor, replaysvc.connect(address)))
        subprocess.run([sys.executable, "-c", node], input=shipped, check=True)
        assert stock.drain(address, "priority_table") == [(1.0, [3.0, 1, 5.0, 0.0, 4.0])]
