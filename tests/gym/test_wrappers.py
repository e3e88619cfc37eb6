"""`record` around and inside each of Gymnasium's wrappers, and around native vector environments.

The oracle is what the actor gave and got, copied at the time, and a `Spy` at the bottom of the
stack, which knows whether a step played or only reset.
"""

import contextlib
import copy
import functools
import tempfile
import warnings

import gymnasium
import numpy as np
import pytest
import tree
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

import replaysvc
from replaysvc import SpecError
from replaysvc.gym import record, spec_from_space
from replaysvc.specs.arrays import as_array
from tests.harness import running_server

REALS = spaces.Box(-1, 1, (4,), np.float32)
IMAGE = spaces.Box(0, 255, (8, 8, 3), np.uint8)
NAMED = spaces.Dict(kept=REALS, dropped=spaces.Discrete(5))
MEMBERS = 3


class Noise(gymnasium.Env):
    """Random observations and rewards, in episodes of random length that end in either way."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1000}  # noqa: RUF012
    render_mode = "rgb_array"
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, space=REALS):
        self.observation_space = copy.deepcopy(space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample(), {}

    def step(self, action):
        reward, *ends = self.np_random.random(3)
        ends = [bool(end < 0.1) for end in ends]
        return self.observation_space.sample(), float(reward), *ends, {}

    def render(self):
        return self.np_random.integers(256, size=IMAGE.shape, dtype=np.uint8)


class Spy(gymnasium.Wrapper):
    """Logs the true transitions, and changes its action in place as some environments do."""

    def __init__(self, env):
        super().__init__(env)
        self.transitions, self.resets = [], 0

    def reset(self, **options):
        self.resets += 1
        observation, info = self.env.reset(**options)
        self.seen = plain(observation)
        return observation, info

    def step(self, action):
        outcome = observation, reward, terminated, *_ = self.env.step(action)
        self.transitions.append(transition(self.seen, action, reward, terminated, observation))
        self.seen = plain(observation)
        if isinstance(action, np.ndarray) and action.flags.writeable:
            action *= -1
        return outcome


def plain(nest):
    return tree.map_structure(lambda leaf: as_array(leaf, "").copy(), nest)


def member(nest, index):
    return tree.map_structure(lambda leaf: leaf[index], nest)


def transition(observation, action, reward, terminated, next_observation):
    """As bytes that sort and compare."""
    fields = plain((observation, action, reward, 1 - bool(terminated), next_observation))
    return b"".join(leaf.astype(np.float32).tobytes() for leaf in tree.flatten(fields))


def halved(value):
    return value / 2


def breakout():
    gymnasium.register_envs(pytest.importorskip("ale_py"))
    return gymnasium.make("ALE/Breakout-v5", frameskip=1, max_num_frames_per_episode=40)


def filming(module):
    def wrap(env):
        folder = tempfile.TemporaryDirectory()
        wrapper = module.RecordVideo(env, folder.name, episode_trigger=lambda count: count == 0)
        wrapper.folder = folder
        return wrapper

    return wrap


def from_jax(name):
    """These need an environment that is written in JAX."""

    def wrap(env):
        module = wrappers.vector if isinstance(env, VectorEnv) else wrappers
        jnp = pytest.importorskip("jax.numpy")
        if not hasattr(jnp, "__array_api_version__"):
            pytest.skip("this JAX is too old for Gymnasium")
        return getattr(module, name)(module.ArrayConversion(env, np, jnp))

    return wrap


class Case:
    """How to make a wrapper: its arguments, or `wrap`, and the environment that it needs."""

    def __init__(self, *arguments, space=REALS, base=None, wrap=None, needs="numpy", **keywords):
        self.arguments, self.keywords, self.wrap, self.needs = arguments, keywords, wrap, needs
        self.base = base or functools.partial(Noise, space)


SHARED = {
    "ArrayConversion": Case(np, np),
    "ClipAction": Case(),
    "ClipReward": Case(0.2, 0.8),
    "DtypeObservation": Case(np.float64),
    "FilterObservation": Case(["kept"], space=NAMED),
    "FlattenObservation": Case(space=NAMED),
    "GrayscaleObservation": Case(space=IMAGE),
    "HumanRendering": Case(needs="pygame"),
    "JaxToNumpy": Case(wrap=from_jax("JaxToNumpy")),
    "JaxToTorch": Case(wrap=from_jax("JaxToTorch")),
    "NormalizeObservation": Case(),
    "NormalizeReward": Case(),
    "NumpyToTorch": Case(),
    "RecordEpisodeStatistics": Case(),
    "RescaleAction": Case(np.float32(0), np.float32(5)),
    "RescaleObservation": Case(np.float32(0), np.float32(5)),
    "ReshapeObservation": Case((2, 2)),
    "ResizeObservation": Case((4, 4), space=IMAGE),
    "TransformAction": Case(halved, None),
    "TransformObservation": Case(halved, None),
    "TransformReward": Case(halved),
}
SINGLE = SHARED | {
    "AddRenderObservation": Case(render_only=False),
    "AddWhiteNoise": Case(0.5),
    "AtariPreprocessing": Case(noop_max=3, screen_size=8, base=breakout),
    "Autoreset": Case(),
    "DelayObservation": Case(2),
    "DiscretizeAction": Case(3),
    "DiscretizeObservation": Case(3),
    "FrameStackObservation": Case(3),
    "MaxAndSkipObservation": Case(2),
    "ObstructView": Case(0.5, 2),
    "OrderEnforcing": Case(),
    "PassiveEnvChecker": Case(),
    "RecordVideo": Case(wrap=filming(wrappers)),
    "RenderCollection": Case(),
    "RepeatAction": Case(2),
    "StickyAction": Case(0.5),
    "TimeAwareObservation": Case(base=lambda: wrappers.TimeLimit(Noise(), 99)),
    "TimeLimit": Case(3),
}
VECTOR = SHARED | {
    "DictInfoToList": Case(),
    "RecordVideo": Case(wrap=filming(wrappers.vector)),
    "VectorizeTransformAction": Case(wrappers.ClipAction),
    "VectorizeTransformObservation": Case(wrappers.FlattenObservation, space=NAMED),
    "VectorizeTransformReward": Case(wrappers.TransformReward, func=halved),
}


def wrapped(name, env):
    module, cases = (wrappers.vector, VECTOR) if isinstance(env, VectorEnv) else (wrappers, SINGLE)
    case = cases[name]
    if name not in module.__all__:
        pytest.skip(f"Gymnasium {gymnasium.__version__} has no {name}")
    pytest.importorskip(case.needs)  # where the wrapper only finds out once it plays
    try:
        if case.wrap:
            return case.wrap(env)
        return getattr(module, name)(env, *case.arguments, **case.keywords)
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        pytest.skip(str(error))


def spied(case, mode=None):
    """An environment, or with a mode a vector of them, and the spies in it."""
    spies = [Spy(case.base()) for _ in range(MEMBERS if mode else 1)]
    if mode is None:
        return spies[0], spies
    return SyncVectorEnv([lambda spy=spy: spy for spy in spies], autoreset_mode=mode), spies


def ale(mode=AutoresetMode.NEXT_STEP, **options):
    vector_env = pytest.importorskip("ale_py.vector_env")
    options |= {"img_height": 16, "img_width": 16, "stack_num": 2}
    return vector_env.AtariVectorEnv("breakout", MEMBERS, autoreset_mode=mode, **options)


def types_of(env):
    prefix = "single_" if isinstance(env, VectorEnv) else ""
    return {
        field: spec_from_space(getattr(env, f"{prefix}{field}_space"))
        for field in ("observation", "action")
    }


def table_for(env):
    """Environments of the same shapes and dtypes share a table."""
    leaves = tree.flatten_with_path(types_of(env))
    return " ".join(f"{path[1:]}{spec.dtype}{spec.shape}" for path, spec in leaves)


@pytest.fixture(scope="module")
def client():
    makers = [lambda: gymnasium.make_vec("CartPole-v1", 2), ale]
    for cases, mode in ((SINGLE, None), (VECTOR, AutoresetMode.NEXT_STEP)):
        for name, case in cases.items():
            makers.append(case.base)
            makers.append(lambda n=name, c=case, m=mode: wrapped(n, spied(c, m)[0]))
    tables, steps = {}, {"n_step": {"steps": 1, "discount": 1}, "max_size": 9999, "queue": True}
    for make in makers:
        with contextlib.suppress(pytest.skip.Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            env = make()
            tables[table_for(env)] = {"environment": types_of(env), **steps}
    with (
        running_server(replaysvc.Config(tables=tables)) as server,
        replaysvc.connect(server.address, timeout=60) as client,
    ):
        yield client


@pytest.fixture
def recording(client, monkeypatch):
    """Wraps an environment in `record`. The wrapper's `stored()` gives what the server then has."""
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")

    def recording(env):
        table = table_for(env)
        client.clear(table)
        recorder = record(env, client, table)

        def stored():
            recorder.close()
            count = client.tables()[table].size
            with client.batches(table, count) as batches:
                data = next(batches).data
            rows = (member(data[:5], index) for index in range(count))
            return sorted(transition(o, a, r, not discount, n) for o, a, r, discount, n in rows)

        recorder.stored = stored
        return recorder

    return recording


def actions_for(env, name):
    env.action_space.seed(0)
    for _ in range(40):
        action = env.action_space.sample()
        yield pytest.importorskip("torch").tensor(action) if name.endswith("Torch") else action


def play(env, spy, name="", resets=True):
    """The transitions that the actor saw."""
    observation, seen = plain(env.reset(seed=0)[0]), []
    for action in actions_for(env, name):
        given, resets_before = plain(action), spy.resets
        after, reward, terminated, truncated, _ = env.step(action)
        if spy.resets == resets_before:
            seen.append(transition(observation, given, reward, terminated, after))
        observation = plain(env.reset()[0] if resets and (terminated or truncated) else after)
    assert spy.resets > 3
    return sorted(seen)


def play_vector(envs, spies, mode, name=""):
    """The transitions that the actor saw."""
    observations, seen = plain(envs.reset(seed=0)[0]), []
    for actions in actions_for(envs, name):
        given, before = plain(actions), [(len(spy.transitions), spy.resets) for spy in spies]
        after, rewards, terminated, truncated, info = envs.step(actions)
        for index, (spy, (steps, resets)) in enumerate(zip(spies, before, strict=True)):
            if len(spy.transitions) > steps:
                was_reset = spy.resets > resets
                last = final_observation(info, index) if was_reset else member(after, index)
                own = member((observations, given, rewards, terminated), index)
                seen.append(transition(*own, last))
        ended = plain(terminated | truncated)
        if mode == AutoresetMode.DISABLED and ended.any():
            after, _ = envs.reset(options={"reset_mask": ended})
        observations = plain(after)
    return sorted(seen)


def final_observation(info, index):
    return info[index]["final_obs"] if isinstance(info, list) else info["final_obs"][index]


def logged(spies):
    return sorted(entry for spy in spies for entry in spy.transitions)


def vector_case(name, mode):
    """Skips what Gymnasium itself cannot do, which is found by playing it without `record`."""
    envs, spies = spied(VECTOR[name], mode)
    if mode == AutoresetMode.NEXT_STEP:  # which every wrapper supports
        return envs, spies
    try:
        with contextlib.closing(wrapped(name, envs)) as unrecorded:
            play_vector(unrecorded, spies, mode, name)
    except Exception as error:
        pytest.skip(f"Gymnasium's {name} fails under {mode.name}: {error}")
    return spied(VECTOR[name], mode)


in_each_mode = pytest.mark.parametrize(
    "mode",
    [
        AutoresetMode.NEXT_STEP,
        pytest.param(AutoresetMode.SAME_STEP, marks=pytest.mark.slow),
        pytest.param(AutoresetMode.DISABLED, marks=pytest.mark.slow),
    ],
)


def test_every_wrapper_has_a_case():
    assert set(wrappers.__all__) - {"vector"} <= set(SINGLE)
    assert set(wrappers.vector.__all__) <= set(VECTOR)


@pytest.mark.parametrize("name", SINGLE)
def test_around_a_wrapper_what_the_actor_saw_is_stored(recording, name):
    env, [spy] = spied(SINGLE[name])
    env = recording(wrapped(name, env))
    assert play(env, spy, name, resets=name != "Autoreset") == env.stored()


@pytest.mark.parametrize("name", SINGLE)
def test_inside_a_wrapper_what_the_environment_did_is_stored(recording, name):
    env, spies = spied(SINGLE[name])
    env = recording(env)
    with contextlib.closing(wrapped(name, env)) as outer:
        play(outer, *spies, name, resets=name != "Autoreset")
    assert logged(spies) == env.stored()


@in_each_mode
@pytest.mark.parametrize("name", VECTOR)
def test_around_a_vector_wrapper_what_the_actor_saw_is_stored(recording, name, mode):
    envs, spies = vector_case(name, mode)
    envs = recording(wrapped(name, envs))
    assert play_vector(envs, spies, mode, name) == envs.stored()


@in_each_mode
@pytest.mark.parametrize("name", VECTOR)
def test_inside_a_vector_wrapper_what_the_environments_did_is_stored(recording, name, mode):
    envs, spies = vector_case(name, mode)
    envs = recording(envs)
    with contextlib.closing(wrapped(name, envs)) as outer:
        play_vector(outer, spies, mode, name)
    assert logged(spies) == envs.stored()


@pytest.mark.parametrize("mode", AutoresetMode)
def test_members_of_a_vector_environment_may_each_record(recording, mode):
    spies = [Spy(Noise()) for _ in range(MEMBERS)]
    members = [recording(spy) for spy in spies]
    envs = SyncVectorEnv([lambda env=env: env for env in members], autoreset_mode=mode)
    play_vector(envs, spies, mode)
    envs.close()
    assert logged(spies) == members[0].stored()


@pytest.mark.parametrize("resets", [False, True])
@pytest.mark.parametrize("name", ["FrameStackObservation", "TransformReward", "Autoreset"])
def test_autoreset_is_found_below_other_wrappers(recording, name, resets):
    spy = Spy(Noise())
    env = recording(wrapped(name, wrappers.Autoreset(spy)))
    assert play(env, spy, resets=resets) == env.stored()


@pytest.mark.parametrize(
    ("name", "message"),
    [("MaxAndSkipObservation", "put Autoreset outside it"), ("TimeLimit", r"call reset\(\)")],
)
def test_a_step_that_autoreset_would_not_make_a_reset_is_refused(recording, name, message):
    spy = Spy(Noise())
    with (
        recording(wrapped(name, wrappers.Autoreset(spy))) as env,
        pytest.raises(SpecError, match=message),
    ):
        play(env, spy, resets=False)


def test_final_observations_that_a_wrapper_would_miss_are_refused(recording):
    envs, _ = spied(Case(), AutoresetMode.SAME_STEP)
    # What making a second vector environment does in Gymnasium 1.1 to 1.3.
    envs.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    with pytest.raises(SpecError, match="under SAME_STEP, NormalizeObservation"):
        recording(wrappers.vector.NormalizeObservation(envs))


def test_a_reset_mask_that_is_ignored_is_refused(recording):
    envs = recording(gymnasium.make_vec("CartPole-v1", 8))
    envs.reset(seed=0)
    envs.step(np.ones(8, int))
    with pytest.raises(SpecError, match="ignores reset_mask"):
        envs.reset(options={"reset_mask": np.arange(8) == 0})
    with pytest.raises(SpecError, match=r"call reset\(\)"):
        envs.step(np.ones(8, int))
    envs.reset(options={"reset_mask": np.ones(8, bool)})
    envs.step(np.ones(8, int))
    assert len(envs.stored()) == 16


def jax_vector():
    """Of CartPole's types."""
    jnp = pytest.importorskip("jax.numpy")
    module = pytest.importorskip("gymnasium.envs.functional_jax_env", exc_type=ImportError)

    class Count(module.FuncEnv):
        def initial(self, rng):
            return jnp.zeros(4)

        def transition(self, state, action, rng):
            return state + 1

        def observation(self, state, rng):
            return state

        def reward(self, state, action, next_state, rng):
            return state[0]

        def terminal(self, state, rng):
            return state[0] < 0

    count = Count()
    count.observation_space, count.action_space = REALS, spaces.Discrete(2)
    return module.FunctionalJaxVectorEnv(count, MEMBERS, max_episode_steps=2)


@pytest.mark.parametrize(
    "make", [jax_vector, lambda: gymnasium.make_vec("CartPole-v1", MEMBERS, max_episode_steps=2)]
)
def test_a_reset_just_after_an_end_is_followed_by_no_second_one(recording, make):
    inner = make()
    envs, seen = recording(inner), []
    for seed in range(3):
        observations = plain(envs.reset(seed=seed)[0])
        for count in (1, 2):
            after, rewards, terminated, _, _ = plain(envs.step(np.ones(MEMBERS, np.int32)))
            assert inner.steps.tolist() == [count] * MEMBERS  # the members' own count
            outcome = observations, np.ones(MEMBERS), rewards, terminated, after
            seen += [transition(*member(outcome, index)) for index in range(MEMBERS)]
            observations = after
    assert sorted(seen) == envs.stored()


@pytest.mark.parametrize(
    "mode", [AutoresetMode.NEXT_STEP, pytest.param(AutoresetMode.SAME_STEP, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    ("lives", "wrap"),
    [
        ({}, VectorWrapper),
        ({"episodic_life": True}, VectorWrapper),
        ({"life_loss_info": True}, VectorWrapper),
        ({"life_loss_info": True}, wrappers.vector.DictInfoToList),
    ],
)
def test_ale_stores_each_step_that_was_played(recording, mode, lives, wrap):
    inner = ale(mode, **lives)
    envs, seen, ends = recording(wrap(inner)), [], 0
    # Read below any wrapper. A game's frame count goes down only when it resets.
    step, infos = inner.step, []
    inner.step = lambda actions: (outcome := step(actions), infos.append(outcome[-1]))[0]
    observations, frames = plain(envs.reset(seed=0)[0]), np.zeros(MEMBERS)
    for count in range(150):
        after, rewards, terminated, _, _ = envs.step(np.ones(MEMBERS, np.int64))
        frames_before, frames = frames, infos[-1]["episode_frame_number"].copy()
        was_reset = frames < frames_before
        for index in range(MEMBERS):
            if not was_reset[index] or mode == AutoresetMode.SAME_STEP:
                last = (infos[-1]["final_obs"] if was_reset[index] else after)[index]
                seen.append(
                    transition(observations[index], 1, rewards[index], terminated[index], last)
                )
        ends += terminated.sum()
        is_first_end = terminated.any() and ends == terminated.sum()
        if count == 20 or is_first_end:
            mask = terminated if is_first_end else np.arange(MEMBERS) == 1
            after, _ = envs.reset(options={"reset_mask": mask})
            frames[mask] = 0
        observations = plain(after)
    assert ends >= MEMBERS
    assert sorted(seen) == envs.stored()


def test_ale_with_part_of_its_members_in_each_step_is_refused(recording):
    with pytest.raises(SpecError, match="batch_size"):
        recording(ale(batch_size=2))
