"""What `add` and the constructor take, what they refuse, and that a refusal changes nothing."""

import gymnasium
import numpy as np
import pytest

import replaysvc
from replaysvc import Buffer, ReplayError, SpecError, views
from replaysvc.buffer import column_storage, store
from tests.buffer.playing import play

STEP = {
    "observation": {"state": np.zeros(3, np.float32)},
    "action": 1,
    "reward": 0,
    "next_observation": {"state": np.ones(3, np.float32)},
    "terminated": False,
    "truncated": False,
    "extras": {"log_prob": 0.5},
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observation": {"state": np.zeros(4)}}, r"^observation\['state'\] has shape \(4,\)"),
        ({"next_observation": {"stat": np.zeros(3)}}, "^next_observation lacks 'state'"),
        ({"reward": np.nan}, "^reward holds nan"),
        ({"reward": 1e39}, "^reward .* overflows float32"),
        ({"action": 0.5}, "^action holds 0.5, which is not a whole number"),
        ({"terminated": [True, False]}, "^terminated has shape"),
        ({"truncated": 2}, "^truncated holds 2"),
        ({"extras": ()}, "^extras is empty"),
    ],
)
def test_a_bad_step_names_its_field_and_changes_nothing(change, message):
    buffer = Buffer(10)
    buffer.add(**STEP)
    with pytest.raises(SpecError, match=message):
        buffer.add(**STEP | change)
    buffer.add(**STEP | {"observation": STEP["next_observation"], "reward": 0.5})
    assert [episode[1:] for episode in buffer.episodes()] == [(2, 0.5, "open", True)]


def test_a_refused_first_step_decides_no_type():
    buffer = Buffer(10)
    with pytest.raises(SpecError, match="reward"):
        buffer.add(**STEP | {"reward": np.inf})
    assert len(play(buffer, [3])) == 3


def test_python_values_make_arrays_that_later_values_fit():
    buffer = Buffer(10)
    buffer.add([0.0, 1], 0, 0, [1.0, 2], 0, 0, extras={"time": 1.7e9, "task": "go"})
    buffer.add((1.0, 2), 2**40, 0.5, [0.1, 3], 1, 0, extras={"time": 1.7e9 + 0.25, "task": "é"})
    data = next(buffer.scan(10)).data
    assert data.reward.tolist() == [0, 0.5] and data.reward.dtype == np.float32
    assert data.next_observation.tolist() == [[1, 2], [0.1, 3]] and data.action[1] == 2**40
    assert data.extras["time"][1] == 1.7e9 + 0.25 and data.extras["task"][1] == "é".encode()
    assert data.discount.tolist() == [1, 0]


@pytest.mark.parametrize("envs", [None, 2])
def test_it_copies_what_it_is_given_and_what_it_gives(envs):
    buffer, shape = Buffer(10, num_envs=envs, autoreset_mode="disabled"), (envs,) if envs else ()
    seen, after = np.zeros((*shape, 300), np.float32), np.ones((*shape, 300), np.float32)
    ends, mask = np.zeros(shape, bool), np.ones(shape, bool)
    buffer.add(seen, np.zeros(shape), np.zeros(shape), after, ends, ends, mask=mask)
    seen[...], after[...], ends[...], mask[...] = 5, 5, True, False
    first = buffer.sample(2).data
    first.observation[...] = 7
    assert (buffer.sample(2).data.observation == 0).all() and (first.observation == 7).all()
    assert (first.next_observation == 1).all() and (first.discount == 1).all()


@pytest.mark.parametrize("priorities", [[-1.0], [np.nan], [np.inf], [1.0, 2.0]])
def test_a_bad_priority_changes_none(priorities):
    buffer = play(Buffer(10, priority_exponent=0.6), [4])
    keys = buffer.episodes()[0].keys
    with pytest.raises(SpecError, match="priorities"):
        buffer.update_priorities(keys[:2], [9.0, *priorities])
    assert (buffer.sample(50).info.priority == 1).all()


def test_a_bad_update_changes_nothing():
    buffer = Buffer(10)
    buffer.add(**STEP)
    keys = buffer.sample(2).info.key
    with pytest.raises(SpecError, match="did you mean 'log_prob'"):
        buffer.update(keys, reward=[1, 1], extras={"logprob": [1, 1]})
    with pytest.raises(SpecError, match="discount holds nan"):
        buffer.update(keys, reward=[1, 1], discount=[np.nan, 1])
    with pytest.raises(SpecError, match="samples uniformly"):
        buffer.update_priorities(keys, [1, 1])
    with pytest.raises(SpecError, match="lost some of their 64 bits"):
        buffer.delete(keys.astype(np.float32))
    assert buffer.episodes()[0][1:3] == (1, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_size": 0}, "max_size must be at least 1"),
        ({"max_size": 10**10}, "max_size must be at most"),
        ({"priority_exponent": -1}, "priority_exponent must be"),
        ({"num_envs": 0}, "num_envs is 0"),
        ({"autoreset_mode": "later"}, "autoreset_mode is 'later'"),
        ({"seed": 0.5}, "seed is 0.5"),
        ({"extras": {"x": {"dtype": "flaot32"}}}, "extras.x.dtype"),
        ({"environment": gymnasium.make("CartPole-v1"), "frame_stack_axis": 3}, "not an axis"),
    ],
)
def test_a_bad_setting_is_named(options, message):
    with pytest.raises(SpecError, match=message):
        Buffer(**{"max_size": 1e3} | options)


def test_a_buffer_is_compressed_if_it_must_be_and_refused_if_that_will_not_do(
    monkeypatch, tmp_path
):
    monkeypatch.setattr(column_storage, "memory_limit", lambda: 10**9)
    frame = np.zeros((100, 100), np.uint8)
    environment = {"observation": frame, "action": np.int32(0)}
    with pytest.raises(SpecError, match=r"takes at least 10 GB.* 1 GB: .*compress=True or path="):
        Buffer(10**6, environment=environment, compress=False)
    with pytest.raises(SpecError, match=r"max_size is 10,000,000.* use path="):
        Buffer(10**7).add(frame, 0, 0, frame, False, False)
    with pytest.raises(SpecError, match="max_size is 1,000,000,000"):
        Buffer(10**9)
    for size, is_compressed in ((10**4, False), (10**5, True)):
        buffer = Buffer(size)
        buffer.add(frame, 0, 0, frame, False, False)
        assert buffer._store.ring.storage.compress == is_compressed
    with pytest.raises(SpecError, match="a larger disk"):
        Buffer(2 * 10**9, environment=environment, path=tmp_path, compress=False)


def test_rows_that_do_not_compress_are_refused_before_the_memory_is_gone(monkeypatch):
    monkeypatch.setattr(store, "memory_limit", lambda: 10**7)
    buffer, noise = Buffer(10**4, compress=True), np.random.default_rng(0)
    with pytest.raises(ReplayError, match="nearly all the memory"):
        for _ in range(5000):
            buffer.add(noise.random(1000), 0, 0, noise.random(1000), True, False)
    assert 1000 < len(buffer) < 3000 and buffer.can_sample()


def test_a_stack_that_is_none_is_refused():
    buffer = Buffer(10, frame_stack_axis={"pixels": 0})
    seen = {"pixels": np.arange(8).reshape(4, 2), "state": np.arange(4.0)}
    with pytest.raises(SpecError, match=r"observation\['pixels'\] is not a stack of the last 4"):
        buffer.add(seen, 0, 0, seen, False, False)
    buffer.add(seen, 0, 0, {**seen, "pixels": seen["pixels"] + 2}, False, False)
    assert buffer.sample(1).data.next_observation["pixels"].ravel().tolist() == [*range(2, 10)]


def test_agents_that_take_turns_give_right_transitions_and_no_longer_view():
    buffer = Buffer(100)
    for t in range(40):
        buffer.add([t % 2, t // 2], t, 0.0, [t % 2, t // 2 + 1], False, False)
    data = buffer.sample(100).data
    assert (data.next_observation - data.observation == [0, 1]).all() and data.discount.all()
    with pytest.raises(ReplayError, match=r"39 of 40.* its own buffer\.adder"):
        buffer.sample(1, view=views.NStep(3, 0.9))


def run_cartpoles(buffer, mode, with_info=False, steps=120):
    """Returns the real transitions, as the members themselves saw them."""
    real = set()

    class Logged(gymnasium.Wrapper):
        def reset(self, **options):
            self.seen, info = super().reset(**options)
            return self.seen, info

        def step(self, action):
            before, result = self.seen, super().step(action)
            self.seen = result[0]
            real.add((before.tobytes(), self.seen.tobytes(), not result[2]))
            return result

    make = [lambda: Logged(gymnasium.make("CartPole-v1"))] * 3
    envs = gymnasium.vector.SyncVectorEnv(make, autoreset_mode=mode)
    buffer = Buffer(1000, environment=envs) if buffer is None else buffer
    observations, _ = envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(steps):
        actions = envs.action_space.sample()
        after, rewards, terminated, truncated, info = envs.step(actions)
        buffer.add(
            observations,
            actions,
            rewards,
            after,
            terminated,
            truncated,
            info if with_info else None,
        )
        observations = after
        if mode == "Disabled" and terminated.any():
            observations, _ = envs.reset(options={"reset_mask": terminated})
    return buffer, real


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_gymnasiums_vector_environments_give_their_real_transitions(mode):
    buffer, real = run_cartpoles(None, mode, with_info=True)
    data = next(buffer.scan(1000)).data
    rows = zip(data.observation, data.next_observation, data.discount, strict=True)
    assert {(a.tobytes(), b.tobytes(), bool(d)) for a, b, d in rows} == real
    assert len(buffer) == len(real) and len(buffer.episodes()) > 10


@pytest.mark.parametrize(
    ("given", "real", "with_info", "message"),
    [
        ("next_step", "SameStep", False, "the reward is not 0"),
        ("next_step", "SameStep", True, "`info` has 'final_obs'"),
        ("next_step", "Disabled", False, "it is another"),
        ("same_step", "SameStep", False, "it was the next episode's first"),
        ("same_step", "NextStep", False, "it was the next episode's first"),
    ],
)
def test_a_loop_that_contradicts_the_mode_is_refused(given, real, with_info, message):
    with pytest.raises(SpecError, match=message):
        run_cartpoles(Buffer(1000, num_envs=3, autoreset_mode=given), real, with_info)


def test_a_vector_step_without_num_envs_says_so():
    with pytest.raises(SpecError, match="num_envs=3"):
        run_cartpoles(Buffer(10), "NextStep")


def test_rewards_may_be_nests():
    buffer, rewards = Buffer(10), {"red": 1, "blue": [2, 4]}
    for t in range(2):
        buffer.add(t, 0, rewards, t + 1, t == 1, False)
    view = views.NStep(2, {"red": 0.5, "blue": 1})
    first = next(buffer.scan(1, view=view)).data
    assert first.reward["red"] == 1.5 and first.reward["blue"].tolist() == [[4, 8]]
    assert buffer.episodes()[0].total_reward == 14


def test_statistics_are_of_each_step_once():
    found = play(Buffer(50), [30, 30]).statistics()
    assert isinstance(found, replaysvc.Transition)
    assert (found.observation.count, found.observation.mean) == (50, 34.5)
