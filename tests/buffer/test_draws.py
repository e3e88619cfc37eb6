"""Which steps are drawn, how often, and what `info` says of that."""

import numpy as np
import pytest
import tree

import replaysvc
from replaysvc import Buffer, ReplayError, SpecError, views
from replaysvc.datasets import importance_weights
from tests.buffer.playing import play

DRAWS = 60_000


def assert_drawn_as(buffer, weights, view=None, batch=DRAWS):
    """`weights` are by the action of a sample's first step."""
    samples = [buffer.sample(batch, view=view) for _ in range(DRAWS // batch)]
    actions = np.concatenate([x.data.action.reshape(batch, -1)[:, 0] for x in samples])
    chances = np.asarray(weights, float) / np.sum(weights)
    assert np.allclose(np.concatenate([x.info.probability for x in samples]), chances[actions])
    counts, expected = np.bincount(actions, minlength=len(chances)), chances * len(actions)
    assert not counts[chances == 0].any()
    chi_squared = np.sum((counts - expected)[chances > 0] ** 2 / expected[chances > 0])
    freedom = np.count_nonzero(chances) - 1
    assert abs(chi_squared - freedom) < 4.5 * np.sqrt(2 * freedom)


def keys_by_action(buffer):
    return np.concatenate([episode.keys[:-1] for episode in buffer.episodes()])


@pytest.mark.parametrize("exponent", [None, 0.7])
@pytest.mark.parametrize("batch", [DRAWS, 50])
def test_every_step_that_a_view_can_serve_is_equally_likely(exponent, batch):
    lengths = [1, 1, 90, 2, 7, 30]
    buffer = play(Buffer(120, seed=0, priority_exponent=exponent), lengths, last_is_open=True)
    left = np.concatenate([np.arange(length, 0, -1) for length in lengths])
    is_held, is_open = np.arange(131) >= 11, np.arange(131) > 100
    assert_drawn_as(buffer, is_held, None, batch)
    assert_drawn_as(buffer, is_held & (~is_open | (left >= 3)), views.NStep(3, 1.0), batch)
    assert_drawn_as(buffer, is_held & (left >= 7 + is_open), views.Window(8, "skip"), batch)


def test_priorities_hold_in_a_deep_tree_and_after_a_huge_one_is_taken_back():
    buffer = play(Buffer(50_000, seed=0, priority_exponent=0.6), [100] * 30)
    keys, priorities = keys_by_action(buffer), np.random.default_rng(0).uniform(0, 1e-6, 3000)
    priorities[::7] = 0
    buffer.update_priorities(keys, priorities)
    assert_drawn_as(buffer, priorities**0.6)
    buffer.update_priorities(keys[5:6], [1e30])
    assert set(buffer.sample(100).data.action) == {5}
    buffer.update_priorities(keys[5:6], priorities[5:6])
    assert_drawn_as(buffer, priorities**0.6)
    info, data = buffer.sample(64)
    assert np.array_equal(info.priority, priorities[data.action])
    unbiased = importance_weights(info, 1.0, normalize=False) * info.probability
    assert np.allclose(unbiased, 1 / 3000)


def test_a_new_step_gets_the_largest_priority_so_far():
    buffer = play(Buffer(100, seed=0, priority_exponent=1), [10])
    buffer.update_priorities(keys_by_action(buffer), np.arange(10.0))
    buffer.update_priorities(keys_by_action(buffer)[9:], [2])
    assert_drawn_as(play(buffer, [5], 10), [*range(9), 2, *[9] * 5])


def test_one_priority_for_a_window_goes_to_all_its_rows():
    buffer, view = play(Buffer(100, seed=0, priority_exponent=1), [10, 10]), views.Window(4)
    info, data = next(x for x in buffer.scan(1, view=view) if x.data.action[0, 0] == 8)
    assert np.count_nonzero(info.key) == 3 and data.extras["mask"].tolist() == [[1, 1, 1, 0]]
    buffer.update_priorities(info.key, [5.0])
    assert_drawn_as(buffer, [1] * 8 + [5, 5] + [1] * 10, view)
    buffer.update_priorities(info.key, [[2.0, 3.0, 100.0, 100.0]])
    assert_drawn_as(buffer, [1] * 8 + [2, 3] + [1] * 10)


def test_keys_are_never_reused_and_those_of_others_are_skipped():
    buffer, other = (play(Buffer(10, seed=0, priority_exponent=1), [10]) for _ in range(2))
    old = keys_by_action(buffer)
    play(buffer, [10], 10)
    strangers = np.concatenate([old, keys_by_action(other), np.zeros(1, np.uint64)])
    assert len({*strangers, *keys_by_action(buffer)}) == 31
    buffer.update_priorities(strangers, np.full(21, 50.0))
    buffer.update(strangers, reward=np.full(21, 9))
    buffer.delete(strangers)
    assert not buffer.get(strangers).extras["mask"].any()
    assert_drawn_as(buffer, [0] * 10 + [1] * 10)
    assert buffer.episodes()[0].total_reward == 10


def test_the_same_seed_and_calls_give_the_same_batches():
    def run(seed):
        buffer, batches = Buffer(50, seed=seed, priority_exponent=0.5), []
        for turn in range(20):
            info, data = play(buffer, [7], 7 * turn).sample(8, view=views.NStep(2, 0.9))
            buffer.update_priorities(info.key, data.observation)
            batches += tree.flatten((info[1:], data))
        return np.concatenate(batches)

    assert np.array_equal(run(1), run(1)) and not np.array_equal(run(1), run(2))


def test_nothing_to_draw_is_an_error_that_says_why():
    buffer, view = Buffer(100, priority_exponent=1), views.Window(32, "skip")
    assert not buffer.can_sample() and len(buffer) == 0 and buffer.episodes() == []
    with pytest.raises(ReplayError, match="it is empty"):
        buffer.sample(1)
    play(buffer, [10, 10])
    assert not buffer.can_sample(view=view)
    with pytest.raises(ReplayError, match=r"none of its 20 steps .* 31 in one that has ended"):
        buffer.sample(1, view=view)
    buffer.update_priorities(keys_by_action(buffer), np.zeros(20))
    with pytest.raises(ReplayError, match="a priority of 0"):
        buffer.sample(1)


def test_an_action_chunk_never_holds_an_episodes_last_row():
    buffer = Buffer(100, seed=0)
    for t in range(100):
        buffer.add([t % 10], 7, 0.0, [t % 10 + 1], t % 10 == 9, False)
    chunks = buffer.sample(500, view=views.Window(8, "skip", ["observation"])).data
    assert (chunks.action == 7).all() and set(chunks.observation[:, 0]) == {0, 1, 2}
    info, chunks = buffer.sample(500, view=views.Window(8, first_row_only=["observation"]))
    assert np.array_equal(chunks.extras["mask"], chunks.action == 7)
    assert np.array_equal(chunks.extras["mask"], info.key != 0)


def goal_buffer(envs, length):
    """Each environment achieves 1,000 times its index plus the time, and is never terminated."""
    buffer = Buffer(envs * length, num_envs=envs, autoreset_mode="disabled", seed=0)

    def seen(t):
        return {"achieved_goal": 1000.0 * np.arange(envs) + t, "desired_goal": np.full(envs, 3.0)}

    for t in range(length):
        flags = np.zeros(envs, bool), np.full(envs, t == length - 1)
        buffer.add(seen(t), np.full(envs, t), np.zeros(envs), seen(t + 1), *flags)
    return buffer


@pytest.mark.parametrize(("envs", "length"), [(1, 50), (3, 200), (40, 50)])
def test_hindsight_draws_goals_evenly_from_the_whole_rest_of_the_episode(envs, length):
    view = views.Hindsight(lambda achieved, goal: 1.0 * (achieved == goal), share=1)
    data = goal_buffer(envs, length).sample(DRAWS, view=view).data
    ahead, left = (
        data.observation["desired_goal"] - data.observation["achieved_goal"],
        length - data.action,
    )
    assert ((ahead >= 1) & (ahead <= left)).all() and ahead.max() > 0.95 * length
    assert np.array_equal(data.reward, ahead == 1)
    assert np.array_equal(data.observation["desired_goal"], data.next_observation["desired_goal"])
    evened = (ahead - np.random.default_rng(1).random(DRAWS)) / left
    assert np.allclose(np.histogram(evened, 10, (0, 1))[0], DRAWS / 10, rtol=0.06)
    assert np.mean(ahead == left) == pytest.approx(np.mean(1 / left), rel=0.1)


def test_a_relabelled_transition_ends_at_its_new_goal_and_not_at_its_old_one():
    buffer, reached = Buffer(10, seed=0), np.equal
    for t, achieved in enumerate([1.0, 2.0, 3.0]):
        seen = [{"achieved_goal": x, "desired_goal": 3.0} for x in (float(t), achieved)]
        buffer.add(seen[0], t, 0.0, seen[1], achieved == 3, False)
    view = views.Hindsight(lambda *x: 1.0 * reached(*x), share=0.5, compute_terminated=reached)
    data = buffer.sample(500, view=view).data
    assert np.array_equal(data.discount == 0, reached(*data.next_observation.values()))
    assert {*data.discount[data.action == 0]} == {0, 1}


def test_a_step_that_ended_only_at_its_old_goal_goes_on_towards_a_new_one():
    buffer = Buffer(10, seed=0)
    seen = [{"achieved_goal": x, "desired_goal": 3.0} for x in (0.0, 3.5)]
    buffer.add(seen[0], 0, 0.0, seen[1], True, False)
    is_past = views.Hindsight(np.subtract, share=1, compute_terminated=np.greater)
    assert buffer.sample(1, view=is_past).data.discount == 1
    assert buffer.sample(1, view=views.Hindsight(np.subtract, share=1)).data.discount == 0


def test_a_mixture_has_its_shares_and_describes_the_whole():
    demos = play(Buffer(100, seed=0), [10])
    online = play(Buffer(100, seed=0, priority_exponent=1), [30], 10)
    mixture = replaysvc.mix({demos: 1, online: 3})
    info, data = mixture.sample(16, view=views.Window(4))
    assert (data.action[:, 0] < 10).reshape(4, 4).sum(1).tolist() == [1] * 4
    assert (info.table_size == len(mixture)).all() and len(mixture) == 40
    mixture.update_priorities(keys_by_action(online), np.arange(30.0))
    assert_drawn_as(mixture, [*[0.25 / 10] * 10, *(0.75 * np.arange(30) / 435)])
    assert sum(next(mixture.batches(1)).data.action[0] < 10 for _ in range(40)) == 10


def test_buffers_of_other_types_do_not_mix_until_their_extras_are_chosen():
    demos, online = play(Buffer(10), [3]), Buffer(10)
    mixture = replaysvc.mix({demos: 0.5, online: 0.5})
    assert not mixture.can_sample()
    online.add(np.float32(0), 0, 0.0, np.float32(1), False, False, extras={"log_prob": 0.5})
    with pytest.raises(SpecError, match=r"extras=\[\] chooses"):
        mixture.sample(2)
    assert mixture.sample(2, extras=[]).data.extras == ()
