"""Our buffer beside Stable-Baselines3's own, under its models and by hand."""

import copy
import functools
import pickle
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import tree
from gymnasium import spaces

import replaysvc
from replaysvc import ReplayError, SpecError

sb3 = pytest.importorskip("stable_baselines3")

from stable_baselines3.common import buffers, vec_env  # noqa: E402
from stable_baselines3.common.callbacks import ConvertCallback  # noqa: E402
from stable_baselines3.common.env_util import make_vec_env  # noqa: E402

from replaysvc.sb3 import ReplayBuffer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:`n_steps=")
VECTOR, TORQUE, CHOICE = spaces.Box(-9, 9, (3,)), spaces.Box(-2, 4, (2,)), spaces.Discrete(3)
GREY, COLOUR = (spaces.Box(0, 255, (20, 24, channels), np.uint8) for channels in (1, 3))
SAMPLE = Path(__file__).with_name("format_1.pkl")


class Noise(gymnasium.Env):
    """Its episodes have 1 to 7 steps, and terminate, are truncated, or both."""

    def __init__(self, seed=0, observation=VECTOR, action=TORQUE):
        self.observation_space, self.action_space = copy.deepcopy(observation), action
        self.observation_space.seed(seed)
        self._random = np.random.default_rng(seed)

    def reset(self, *, seed=None, options=None):
        self._left = self._random.integers(1, 8)
        return self.observation_space.sample(), {}

    def step(self, action):
        self._left -= 1
        ending = 0 if self._left else self._random.integers(1, 4)
        reward = 5 * self._random.normal()
        return self.observation_space.sample(), reward, bool(ending & 1), bool(ending & 2), {}


def noise(count=1, observation=VECTOR, action=TORQUE):
    makers = [functools.partial(Noise, seed, observation, action) for seed in range(count)]
    return vec_env.DummyVecEnv(makers)


def model_of(env, kind=sb3.SAC, buffer=ReplayBuffer, own=None, **options):
    """It acts at random unless `learning_starts` is given."""
    is_dict = isinstance(env.observation_space, spaces.Dict)
    policy = {"net_arch": [4], "normalize_images": False}
    if is_dict:
        policy["features_extractor_class"] = FlatParts
    options = {"learning_starts": 10**6, "buffer_size": 999, "seed": 0, "batch_size": 8} | options
    return kind(
        "MultiInputPolicy" if is_dict else "MlpPolicy",
        env,
        replay_buffer_class=buffer,
        replay_buffer_kwargs=own,
        policy_kwargs=policy,
        device="cpu",
        **options,
    )


class FlatParts(sb3.common.torch_layers.BaseFeaturesExtractor):
    """SB3's own would need larger images."""

    def __init__(self, space):
        super().__init__(space, 1)

    def forward(self, parts):
        return sum(x.flatten(1).mean(1, keepdim=True) for x in parts.values())


def transitions(buffer, env=None):
    """All the different ones, by their rewards, which differ."""
    batch = buffer.sample(1500, env)
    if batch.discounts is not None:  # it does not count after a termination
        batch = batch._replace(discounts=batch.discounts * (1 - batch.dones))
    _, rows = np.unique(batch.rewards.numpy(), return_index=True)
    return tree.map_structure(lambda x: x if x is None else x.numpy()[rows], batch)


def assert_same(ours, theirs, tolerance=0):
    assert type(ours) is type(theirs)
    for (path, a), b in zip(tree.flatten_with_path(ours), tree.flatten(theirs), strict=True):
        assert (a is None and b is None) or (a.shape, a.dtype) == (b.shape, b.dtype), path
        if a is not None:
            np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=str(path))


def both(make_env, steps=48, own=None, **options):
    """Our transitions and SB3's, from the same steps."""
    found = []
    for buffer, kwargs in ((ReplayBuffer, own), (None, None)):
        model = model_of(make_env(), buffer=buffer, own=kwargs, **options).learn(steps)
        found.append(transitions(model.replay_buffer, model.get_vec_normalize_env()))
    return found


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("observation", "action"),
    [
        (VECTOR, TORQUE),
        (spaces.Box(-1, 1, (2, 2), np.float64), spaces.Box(-1, 1, (1,), np.float64)),
        (spaces.Discrete(5), CHOICE),
        (spaces.MultiDiscrete([2, 3]), CHOICE),
        (spaces.MultiBinary([2, 3]), CHOICE),
        (COLOUR, CHOICE),
        (spaces.Dict(state=VECTOR, room=spaces.Discrete(5), image=GREY), TORQUE),
    ],
    ids=["box", "float64", "discrete", "multi-discrete", "binary", "image", "dict"],
)
def test_the_newest_steps_give_sb3s_transitions(observation, action, count):
    kind = sb3.DQN if action is CHOICE else sb3.SAC
    ours, theirs = both(lambda: noise(count, observation, action), kind=kind, buffer_size=31)
    assert len(ours.rewards) == 31 // count * count
    assert 0 < ours.dones.sum() < len(ours.dones)
    assert_same(ours, theirs)


@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize(("count", "steps"), [(1, 1), (1, 3), (3, 2), (3, 5)])
def test_returns_are_sb3s_with_the_models_n_steps_and_gamma(count, steps, normalizes):
    def make():
        return vec_env.VecNormalize(noise(count), clip_reward=0.5) if normalizes else noise(count)

    found = []
    for buffer in (ReplayBuffer, None):
        model = model_of(make(), buffer=buffer, n_steps=steps, gamma=0.9).learn(48)
        batch = model.replay_buffer.sample(1500, model.get_vec_normalize_env())
        _, rows = np.unique(batch.actions[:, 0], return_index=True)
        goes_on = (1 - batch.dones) * (0.9 if batch.discounts is None else batch.discounts)
        found.append(np.hstack([batch.actions, batch[0], *batch[2:5], goes_on])[rows])
    # SB3 also draws the newest steps, with shorter returns. We wait until theirs are whole.
    ours, theirs = found
    assert 48 - count * steps <= len(ours) <= len(theirs) == 48
    np.testing.assert_allclose(ours, theirs[np.isin(theirs[:, 0], ours[:, 0])], 1e-5, 1e-5)
    assert np.isclose(ours[:, -1], 0.9**steps).any()


def test_n_steps_is_never_lost(tmp_path):
    def settings(model):
        return model.replay_buffer.n_steps, model.replay_buffer.gamma

    assert settings(model_of(noise(), own={"n_steps": 4}, gamma=0.5)) == (4, 0.5)
    with pytest.raises(SpecError, match="n_steps is 3 on the model, and 1 in replay_buffer_kwargs"):
        model_of(noise(), own={"n_steps": 1}, n_steps=3)
    model_of(noise()).learn(30).save_replay_buffer(tmp_path / "steps")
    model_of(noise(), n_steps=3, gamma=0.5).save(tmp_path / "model")
    model = sb3.SAC.load(tmp_path / "model")
    assert settings(model) == (3, 0.5)
    model.load_replay_buffer(tmp_path / "steps")
    assert 0.125 in model.replay_buffer.sample(200).discounts


@pytest.mark.parametrize("normalizes", [False, True])
def test_training_may_start_before_any_return_is_whole(normalizes):
    env = make_vec_env("Pendulum-v1", 4)
    env = vec_env.VecNormalize(env) if normalizes else env
    model = model_of(env, n_steps=3, gamma=0.5, learning_starts=0).learn(8)
    assert model.replay_buffer.sample(9).discounts.unique().tolist() == [0.25]
    model.learn(8, reset_num_timesteps=False)
    assert model.replay_buffer.sample(9, model.get_vec_normalize_env()).discounts.max() == 0.125


@pytest.mark.parametrize(
    ("observation", "order", "stored"),
    [
        (GREY, None, (3, 20, 24)),
        (COLOUR, None, (3, 3, 20, 24)),
        (COLOUR, "first", (3, 3, 20, 24)),
        (spaces.Box(0, 255, (3, 20, 24), np.uint8), None, (3, 3, 20, 24)),
        (spaces.Box(0, 255, (3, 20, 24), np.uint8), "last", (3, 20, 3, 24)),
        (spaces.Dict(state=VECTOR, image=COLOUR), None, (3, 3, 20, 24)),
    ],
    ids=["grey", "colour", "on height", "channels first", "on width", "dict"],
)
@pytest.mark.parametrize("count", [1, 2])
def test_frames_of_a_vec_frame_stack_are_stored_once(observation, order, stored, count):
    def make():
        return vec_env.VecMonitor(vec_env.VecFrameStack(noise(count, observation), 3, order))

    assert_same(*both(make, 24))
    buffer = model_of(make()).learn(2).replay_buffer.buffer
    (image,) = (x for x in tree.flatten(buffer._row().observation) if x.dtype == np.uint8)
    assert (image.shape, image.frame.nbytes * 3) == (stored, image.nbytes)
    assert buffer._store.ring.storage.compress


def test_stacks_that_a_wrapper_changes_are_stored_whole():
    class Mirrored(vec_env.VecTransposeImage):
        def transpose_observations(self, observations):
            return super().transpose_observations(observations[..., ::-1].copy())

    assert_same(*both(lambda: Mirrored(vec_env.VecFrameStack(noise(2, GREY), 3)), 24))


@pytest.mark.parametrize("count", [1, 2])
def test_final_stacks_that_vec_normalize_has_rounded_are_taken(count):
    def make():
        return vec_env.VecNormalize(vec_env.VecFrameStack(noise(count, spaces.Box(0, 1, (1,))), 3))

    assert_same(*both(make, own={"frame_stack_axis": 0}), tolerance=1e-5)


def test_learning_goes_on_after_a_callback_has_stopped_it():
    model = model_of(vec_env.VecFrameStack(noise(2, GREY), 3))
    model.learn(99, ConvertCallback(lambda *_: model.num_timesteps < 8))
    with pytest.warns(UserWarning, match="a step was left out"):
        model.learn(10, reset_num_timesteps=False)
    assert len(model.replay_buffer.buffer) == 6 + 10 - 2
    with pytest.raises(SpecError, match="is not a stack"), pytest.warns(match="left out"):
        model_of(noise(2), own={"frame_stack_axis": 0}).learn(20)


@pytest.mark.parametrize("kind", [sb3.SAC, sb3.TD3, sb3.DQN])
def test_a_model_trains_saves_and_goes_on_with_more_environments(kind, tmp_path):
    def make(count):
        observation = spaces.Dict(state=VECTOR, image=GREY)
        env = noise(count, observation, CHOICE if kind is sb3.DQN else TORQUE)
        env = vec_env.VecTransposeImage(vec_env.VecFrameStack(env, 2))
        return vec_env.VecNormalize(env, norm_obs_keys=["state"])

    def trained():
        options = {"learning_starts": 8, "n_steps": 2, "optimize_memory_usage": True}
        return model_of(make(1), kind, **options).learn(12).learn(12)

    model = trained()
    assert np.array_equal(*(x.policy.parameters_to_vector() for x in (model, trained())))
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "steps")
    loaded = kind.load(tmp_path / "model", make(2))
    loaded.load_replay_buffer(tmp_path / "steps")
    assert_same(transitions(loaded.replay_buffer), transitions(model.replay_buffer))
    loaded.learn(8, reset_num_timesteps=False)
    assert (len(loaded.replay_buffer.buffer), loaded.replay_buffer.size()) == (32, 16)
    assert not np.array_equal(*(x.policy.parameters_to_vector() for x in (model, loaded)))


def test_inference_allocates_nothing(tmp_path):
    model_of(noise(1, COLOUR), buffer_size=2 * 10**9).save(tmp_path / "model")
    model = sb3.SAC.load(tmp_path / "model", noise(1, COLOUR))
    assert model.predict(COLOUR.sample())[0] in TORQUE
    with pytest.raises(SpecError, match="max_size is 2,000,000,000"):
        model.learn(1)


def test_a_model_with_an_address_loads_with_no_server(tmp_path):
    with replaysvc.serve(
        {"environment": Noise(), "tables": {"steps": {"steps": {}, "max_size": 99}}}
    ) as server:
        model = model_of(noise(), own={"address": server.address})
        model.save(tmp_path / "model")
        model.save_replay_buffer(tmp_path / "steps")
    loaded = sb3.SAC.load(tmp_path / "model")
    loaded.load_replay_buffer(tmp_path / "steps")
    assert loaded.predict(VECTOR.sample())[0] in TORQUE
    with pytest.raises(SpecError, match=r"empty it with Client\.clear"):
        loaded.replay_buffer.reset()
    with pytest.raises(SpecError, match="declare frame stacks and priorities in the table"):
        model_of(noise(), own={"address": server.address, "priority_exponent": 1})


def test_a_restarted_learner_finds_its_steps_and_those_of_other_processes():
    with replaysvc.serve(Noise()) as server, replaysvc.connect(server, 30) as replay:
        first = model_of(noise(2), own={"address": server.address}).learn(20)
        first.replay_buffer.buffer.close()
        with replaysvc.gym.record(Noise(), replay, "steps") as env:
            env.reset()
            env.step(np.array([4, -2], np.float32))
        second = model_of(noise(2), own={"address": server.address}, learning_starts=0, n_steps=3)
        actions = second.replay_buffer.sample(500).actions.numpy()
        assert len(np.unique(actions, axis=0)) == 21
        assert [1, -1] in actions.tolist()
        assert second.learn(10)._n_updates == 5
        second.replay_buffer.buffer.close()
        assert replay.tables()["steps"].size == 31


@pytest.mark.parametrize("handles", [False, True])
def test_time_limits_by_hand_and_with_no_leading_axis(handles):
    found = []
    for kind in (ReplayBuffer, buffers.ReplayBuffer):
        buffer = kind(9, VECTOR, CHOICE, "cpu", handle_timeout_termination=handles)
        for t in range(12):
            infos = [{"TimeLimit.truncated": t == 7}]
            done = float(t in (4, 7))
            buffer.add(np.full(3, t), np.full(3, t + 1), np.array(t % 3), t, done, infos)
        found.append(transitions(buffer))
        assert (buffer.pos, buffer.full, buffer.size()) == (3, True, 9)
        buffer.reset()
        assert (buffer.pos, buffer.full, buffer.size()) == (0, False, 0)
    assert_same(*found)
    assert found[0].dones.sum() == 2 - handles


@pytest.mark.parametrize("dtype", [f"{kind}{size}" for kind in "uif" for size in (2, 4, 8)])
def test_observations_keep_their_dtype(dtype):
    space = spaces.Dict(a=spaces.Box(0, 9, (1,), dtype), b=spaces.Box(0, 9, (1,), np.int8))
    buffer = ReplayBuffer(1, space, CHOICE, "cpu")
    buffer.add(space.sample(), space.sample(), [0], [0], [False], [{}])
    assert [x.numpy().dtype for x in buffer.sample(2).observations.values()] == [dtype, np.int8]


def test_a_cleanrl_loop_gives_no_return_across_a_truncation():
    """It passes only terminations, and after one the next episode's first observation."""
    frames = spaces.Box(0, 99, (2, 1))
    options = {"frame_stack_axis": 0, "n_steps": 3, "gamma": 1.0}
    buffer = ReplayBuffer(99, frames, CHOICE, "cpu", 1, True, False, **options)
    for start, terminates in ((10, False), (20, True), (30, False)):
        for t in range(start, start + 2):
            done = terminates and t > start
            after = [30, 31] if done else [t + 1, t + 2]
            buffer.add(np.c_[[t, t + 1]][None], np.c_[after][None], [0], [t], [done], {})
    held = transitions(buffer)
    assert held.rewards[:, 0].tolist() == [11, 21, 41]
    batch = buffer.sample(200)
    found = np.c_[batch.observations[:, 0], batch.rewards, batch.dones]
    assert set(map(tuple, found)) == {(10, 21, 0), (11, 11, 0), (20, 41, 1), (21, 21, 1)}


def test_bad_steps_are_refused_by_name():
    buffer = ReplayBuffer(9, COLOUR, TORQUE, "cpu")
    image, action = COLOUR.sample()[None], TORQUE.sample()[None]
    for step, name in [
        ((image.transpose(0, 3, 1, 2), image, action, [0]), "observation"),
        ((image, {"image": image}, action, [0]), "next_observation"),
        ((image, image, action[:, :1], [0]), "action"),
        ((image, image, action, [np.nan]), "reward"),
    ]:
        with pytest.raises(SpecError, match=f"^{name}"):
            buffer.add(*step, [False], [{}])
    with pytest.raises(ReplayError, match="it is empty"):
        buffer.sample(1)


@pytest.mark.parametrize("normalizes", [False, True])
def test_priorities(normalizes):
    env = vec_env.VecNormalize(noise(2)) if normalizes else noise(2)
    model = model_of(env, own={"priority_exponent": 1}, n_steps=2).learn(20)
    buffer, env = model.replay_buffer, model.get_vec_normalize_env()
    info, batch = buffer.sample_with_info(500, env)
    buffer.buffer.update_priorities(info.key, info.key == info.key[0])
    assert (buffer.sample(20, env).actions == batch.actions[0]).all()


def test_a_pickle_of_format_1_opens():
    buffer = pickle.loads(SAMPLE.read_bytes())
    buffer.add(np.full(3, 3), np.full(3, 4), [0], 3, True, [{}])
    assert transitions(buffer).next_observations[:, 0].tolist() == [1, 2, 3, 4]
    with pytest.raises(ReplayError, match="format 2: upgrade"):
        buffer.__setstate__({"version": 2})
