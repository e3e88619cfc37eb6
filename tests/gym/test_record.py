"""Gymnasium: spaces, loading by name, and recording into a real server."""

import functools
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from dm_env import specs
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import replaysvc
from replaysvc import SpecError
from replaysvc.config.model import Config, Environment
from replaysvc.gym import autoreset_mode, record, spec_from_space
from replaysvc.gym.loading import load_environment
from tests.gym.envs import Walk
from tests.harness import running_server

ENVS = "tests.gym.envs"


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Box(-np.inf, np.inf, (3,)), specs.Array((3,), np.float32)),
        (spaces.Box(0, 255, (8, 8), np.uint8), specs.BoundedArray((8, 8), np.uint8, 0, 255)),
        (spaces.Box(0, np.float32([1, 2])), specs.BoundedArray((2,), np.float32, 0, [1, 2])),
        (spaces.Discrete(4), specs.DiscreteArray(4, np.int64)),
        (spaces.Discrete(3, start=-1), specs.BoundedArray((), np.int64, -1, 1)),
        (
            spaces.MultiDiscrete([2, 5], start=[1, 0]),
            specs.BoundedArray((2,), "i8", [1, 0], [2, 4]),
        ),
        (spaces.MultiBinary([2, 3]), specs.BoundedArray((2, 3), np.int8, 0, 1)),
    ],
)
def test_specs_from_spaces(space, expected):
    spec = spec_from_space(spaces.Dict(a=spaces.Tuple([space])))["a"][0]
    assert type(spec) is type(expected)
    assert spec == expected
    spec.validate(space.sample())


@pytest.mark.parametrize(
    "space",
    [
        spaces.Sequence(spaces.Discrete(2)),
        spaces.Graph(spaces.Discrete(2), None),
        spaces.OneOf([spaces.Discrete(2)]),
    ],
)
def test_other_spaces_are_refused_by_name(space):
    with pytest.raises(SpecError, match=rf"action\['a'\]\[0\] is a {type(space).__name__} space"):
        spec_from_space(spaces.Dict(a=spaces.Tuple([space])), "action")


@pytest.mark.parametrize("name", ["CartPole-v1", "gymnasium.envs:CartPole-v1"])
def test_a_seed_fixes_the_episodes_without_repeating_them(name):
    first, second = (load_environment(name, seed=3) for _ in range(2))
    start = first.reset().observation
    assert np.array_equal(start, second.reset().observation)
    assert not np.array_equal(start, first.reset().observation)


def test_a_tabular_environment_takes_the_actions_of_its_spec():
    env = load_environment("FrozenLake-v1")
    env.reset()
    assert env.step(env.action_spec().generate_value()).mid()


def test_termination_and_truncation_stay_distinct():
    env = load_environment(f"{ENVS}:Walk")
    timesteps = [env.step(0) for _ in range(9)]
    assert [timestep.discount for timestep in timesteps if timestep.last()] == [0, 1, 0]


def test_loading_casts_nothing():
    assert load_environment(f"{ENVS}:Sloppy").reset().observation.dtype == np.float64


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("CartPol-v1", "Did you mean: `CartPole`"),
        ("no_such_module:make", "No module named 'no_such_module'"),
        (f"{ENVS}:Wlak", "no attribute 'Wlak'"),
        (f"{ENVS}:np", "name a function or a class"),
        (f"{ENVS}:Talker", r"action\['say'\] is a Sequence space"),
        (f"{ENVS}:many_walks", "vector environment"),
        ("builtins:dict", "got a dict"),
    ],
)
def test_a_name_that_cannot_be_loaded_says_why(name, message):
    with pytest.raises(SpecError, match=message):
        load_environment(name)


def test_dm_env_factories_need_no_gymnasium():
    script = """
import sys; sys.modules["gymnasium"] = None
from replaysvc.gym.loading import load_environment
boards = [load_environment("replaysvc.demo.catch:Catch", 5).reset().observation for _ in range(9)]
print(len({state.tobytes() for state in boards}))
load_environment("CartPole-v1")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "1\n"
    assert "pip install gymnasium" in done.stderr


@pytest.fixture(scope="module")
def address():
    config = Config(
        environment=Environment.from_specs(load_environment(f"{ENVS}:Walk")),
        extras={"echo": {"shape": [], "dtype": "int64"}},
        tables={
            "steps": {"n_step": {"steps": 1, "discount": 1}, "max_size": 999, "queue": True},
            "episodes": {"episode": {"max_length": 5}, "max_size": 999, "queue": True},
        },
    )
    with running_server(config) as server:
        yield server.address


@pytest.fixture
def replay(address):
    with replaysvc.connect(address, timeout=60) as client:
        client.clear("steps")
        client.clear("episodes")
        yield client


def drain(replay, table):
    with replay.batches(table, replay.tables()[table].size) as batches:
        return next(batches).data


def stored_steps(replay):
    """The table's items or the buffer's steps, in the form of `Walk.log`."""

    def places(observation):
        episode, time = observation["place"]
        return zip(observation["walker"], episode, time[:, 0], strict=True)

    is_buffer = isinstance(replay, replaysvc.Buffer)
    data = next(replay.scan(len(replay))).data if is_buffer else drain(replay, "steps")
    assert np.array_equal(data.extras["echo"], -data.action)
    columns = data.action, data.reward, data.discount
    return sorted(
        zip(places(data.observation), *columns, places(data.next_observation), strict=True)
    )


def step(env, action):
    env.set_extras({"echo": -action})
    return env.step(action)


def check_episodes(replay, log):
    """Exactly the finished episodes are stored, and none is joined to another."""
    ends = [after for *_, after in log if after[2] == 1 + (after[0] + after[1]) % 4]
    observation = drain(replay, "episodes").observation
    episode, time = observation["place"]
    assert (
        sorted(zip(observation["walker"][:, 0], episode[:, 0], time.max((1, 2)), strict=True))
        == ends
    )


def test_a_single_environment(replay):
    env = record(Walk(), replay, ["steps", "episodes"])
    env.reset()
    for count in range(40):
        *_, terminated, truncated, _ = step(env, count % 3)
        if terminated or truncated or count % 7 == 0:
            env.reset()
    env.close()
    assert stored_steps(replay) == env.unwrapped.log
    check_episodes(replay, env.unwrapped.log)


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize(
    "vector",
    [
        SyncVectorEnv,
        functools.partial(SyncVectorEnv, copy=False, observation_mode="different"),
        functools.partial(AsyncVectorEnv, context="spawn"),
        functools.partial(AsyncVectorEnv, context="spawn", shared_memory=False),
        pytest.param(
            functools.partial(AsyncVectorEnv, context="forkserver", copy=False),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            functools.partial(
                AsyncVectorEnv, shared_memory=False, copy=False, observation_mode="different"
            ),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["sync", "sync in place", "async", "async by pipe", "forkserver", "by pipe in place"],
)
def test_vector_environments(replay, vector, mode):
    """Resets of all members and of some come in mid-episode, and just after an end."""
    inner = vector([functools.partial(Walk, walker) for walker in range(2)], autoreset_mode=mode)
    envs, random = record(inner, replay, ["steps", "episodes"]), np.random.default_rng(0)
    envs.reset()
    for count in range(90):
        *_, terminated, truncated, _ = step(envs, random.integers(3, size=2))
        restart = (terminated | truncated) & (mode == AutoresetMode.DISABLED)
        restart[1] |= count % 7 == 0
        if count % 11 == 10:
            envs.reset()
        elif restart.any():
            envs.reset(options={"reset_mask": restart})
    log = [entry for entries in inner.get_attr("log") for entry in entries]
    envs.close()
    assert len(log) > 80
    assert stored_steps(replay) == log
    check_episodes(replay, log)


@pytest.mark.parametrize("is_declared", [False, True])
def test_one_buffer_records_single_and_vector_environments_of_every_mode(is_declared):
    buffer = replaysvc.Buffer(999, environment=Walk() if is_declared else None)
    vectors = [
        record(
            SyncVectorEnv([lambda n=n: Walk(n), lambda n=n: Walk(n + 1)], autoreset_mode=x), buffer
        )
        for n, x in zip((1, 3, 5), AutoresetMode, strict=True)
    ]
    env = record(Walk(), buffer)
    for count in range(40):
        for each in [env, *vectors] * (count % 11 == 0):
            each.reset()
        if any(step(env, count % 3)[2:4]):
            env.reset()
        for envs in vectors:
            ended = np.logical_or(*step(envs, np.array([count % 3, 1]))[2:4])
            if ended.any() and autoreset_mode(envs) == AutoresetMode.DISABLED:
                envs.reset(options={"reset_mask": ended})
    logs = [env.unwrapped.log, *(log for envs in vectors for log in envs.unwrapped.get_attr("log"))]
    for each in [env, *vectors]:
        each.close()
    assert stored_steps(buffer) == sorted(entry for log in logs for entry in log)
    episodes = {before[:2] for log in logs for before, *_ in log}
    assert [x.ending != "open" for x in buffer.episodes()] == [True] * len(episodes)


def test_a_buffer_and_a_client_each_take_their_own_arguments(replay):
    buffer = replaysvc.Buffer(9, environment=Walk())
    for target, arguments, message in [
        (buffer, {"table": "steps"}, "a buffer takes no table"),
        (buffer, {"priority": 2}, "a buffer takes no table or priority"),
        (buffer, {"max_delay": 1}, "no option 'max_delay'"),
        (replay, {}, "needs a table's name"),
    ]:
        with pytest.raises(SpecError, match=message):
            record(Walk(), target, **arguments)
    env = record(Walk(), buffer, strict=True)
    env.reset()
    with pytest.raises(SpecError, match="action"):
        env.step(7)


@pytest.mark.parametrize("is_vector", [False, True])
def test_a_refused_step_is_never_bridged(replay, is_vector):
    inner = SyncVectorEnv([functools.partial(Walk, 3)]) if is_vector else Walk(3)
    env, action = record(inner, replay, "steps"), np.ones(1 if is_vector else (), int)
    env.reset()
    step(env, action)
    with pytest.raises(SpecError, match="extras"):
        env.step(action)  # The extras of the step before are not used again.
    with pytest.raises(SpecError, match=r"call reset\(\)"):
        step(env, action)
    env.reset()
    step(env, action)
    env.close()
    assert [(entry[0], entry[-1]) for entry in stored_steps(replay)] == [
        ((3, 0, 0), (3, 0, 1)),
        ((3, 1, 0), (3, 1, 1)),
    ]


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("is_vector", [False, True])
def test_actions_and_extras_are_copied_when_they_are_given(replay, is_vector, framework):
    def meddle(action):
        played = np.array(action.tolist())
        action *= 100
        return played

    module = gymnasium.wrappers.vector if is_vector else gymnasium.wrappers
    inner = SyncVectorEnv([functools.partial(Walk, 3)]) if is_vector else Walk(3)
    env = record(module.TransformAction(inner, meddle, None), replay, "steps")
    as_tensor = pytest.importorskip(framework).asarray
    action = as_tensor([2] if is_vector else 2)
    extras = {"echo": as_tensor([-2] if is_vector else -2)}
    env.reset()
    env.set_extras(extras)
    extras["echo"] *= 7
    extras.clear()
    env.step(action)
    env.close()
    assert stored_steps(replay) == [((3, 0, 0), 2, 12, 1, (3, 0, 1))]


def test_a_reset_mask_is_copied_before_the_environment_clears_it(replay):
    class Clearing(gymnasium.vector.VectorWrapper):
        def reset(self, *, seed=None, options=None):
            mask = (options or {}).get("reset_mask", np.zeros(2))
            outcome = self.env.reset(seed=seed, options=options)
            mask[:] = False
            return outcome

    inner = SyncVectorEnv([functools.partial(Walk, walker) for walker in (2, 3)])
    envs = record(Clearing(inner), replay, "steps")
    envs.reset()
    step(envs, np.ones(2, int))
    envs.reset(options={"reset_mask": np.array([True, False])})
    step(envs, np.ones(2, int))
    log = [entry for entries in inner.get_attr("log") for entry in entries]
    envs.close()
    assert stored_steps(replay) == log


def test_an_old_gymnasium_is_refused_by_its_version(replay, monkeypatch):
    monkeypatch.delattr(gymnasium.vector, "VectorWrapper")  # as in 0.29
    with pytest.raises(SpecError, match=r"needs Gymnasium 1\.1 or later"):
        record(Walk(), replay, "steps")


@pytest.mark.parametrize("make", [Walk, lambda: SyncVectorEnv([Walk])])
def test_a_mistyped_option_is_refused_at_the_call(replay, make):
    with pytest.raises(SpecError, match="did you mean 'max_delay'"):
        record(make(), replay, "steps", max_dealy=1)


@pytest.mark.parametrize("is_vector", [False, True])
def test_the_priority_reaches_the_adder(replay, is_vector):
    env = record(SyncVectorEnv([Walk]) if is_vector else Walk(), replay, "steps", priority=7)
    env.reset()
    step(env, np.ones(1 if is_vector else (), int))
    env.close()
    with replay.batches("steps", 1) as batches:
        assert next(batches).info.priority == 7


def test_the_mode_is_not_taken_from_shared_metadata():
    envs = SyncVectorEnv([Walk], autoreset_mode=AutoresetMode.SAME_STEP)
    # What making a second vector environment does in Gymnasium 1.1 to 1.3.
    envs.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    assert autoreset_mode(gymnasium.vector.VectorWrapper(envs)) == AutoresetMode.SAME_STEP


def test_the_mode_of_a_native_vector_environment():
    envs = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="vector_entry_point")
    assert autoreset_mode(envs) == AutoresetMode.NEXT_STEP
    envs.metadata = {}
    with pytest.raises(SpecError, match="does not say how it resets"):
        autoreset_mode(envs)
