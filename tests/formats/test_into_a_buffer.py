"""Imports with no server."""

import gymnasium
import numpy as np
import pytest

import replaysvc
from replaysvc import Buffer, SpecError
from replaysvc.formats import Report, import_dataset
from replaysvc.views import Window
from tests.formats import test_lerobot as lerobot
from tests.formats import test_minari as minari

pytestmark = minari.pytestmark
DATASET = "minari:d-v0"


def held(buffer):
    (sample,) = buffer.scan(len(buffer))
    return sample.data


def test_lerobot_gives_action_chunks_beside_their_frames(tmp_path):
    buffer, steps = Buffer(sum(lerobot.LENGTHS), seed=0), sum(lerobot.LENGTHS)
    assert import_dataset(lerobot.create_v3(tmp_path), buffer) == Report(5, steps)
    chunks = buffer.sample(500, view=Window(16, first_row_only=["observation"])).data
    first = np.array(lerobot.numbers_in(chunks.observation["images.top"]))
    assert set(first) == set(range(steps))
    episode = np.searchsorted(lerobot.STARTS, first, "right") - 1
    frames = first[:, None] + np.arange(16)
    is_inside = frames < np.take(lerobot.STARTS, episode + 1)[:, None]
    assert np.array_equal(chunks.extras["mask"], is_inside)
    assert np.array_equal(chunks.action[..., 0], -frames * is_inside)
    assert chunks.extras["task"][:, 0].tolist() == [lerobot.TASKS[x % 2].encode() for x in episode]


def test_every_field_comes_as_the_dataset_has_it():
    dataset = minari.create("d-v0", [3, 1, 5], minari.RICH, minari.RICH_ACTION, minari.with_infos)
    buffer = Buffer(9)
    report = import_dataset(DATASET, buffer)
    assert report.notes == ("reward is rounded from float64[] to float32[]",)
    assert [x.ending for x in buffer.episodes()] == ["terminated", "truncated", "terminated"]
    observations = [minari.as_arrays(x.observations) for x in dataset]
    minari.assert_same(held(buffer).observation, minari.joined(observations, slice(-1)))
    minari.assert_same(held(buffer).next_observation, minari.joined(observations, slice(1, None)))
    assert held(buffer).extras["said"][:3].tolist() == [f"é{t}".encode() for t in (1, 2, 3)]


def test_demonstrations_mix_with_what_an_agent_adds():
    minari.create("d-v0", [4, 6], change=minari.with_infos)
    demos, online = Buffer(10, extras=()), Buffer(10)
    assert "left out: extras['arm']['grip']" in import_dataset(DATASET, demos).notes[-1]
    online.add(np.zeros(3, np.float32), 0, -1, np.ones(3, np.float32), False, False)
    rewards = replaysvc.mix({demos: 0.5, online: 0.5}).sample(8).data.reward
    assert np.sum(rewards == -1) == 4


def test_declared_types_and_frame_stacks_hold():
    stacks = np.float32(np.arange(5)[:, None] + np.arange(3))
    minari.create("d-v0", [4], change=lambda *_: {"observations": stacks})
    buffer = Buffer(10, frame_stack_axis=0)
    import_dataset(DATASET, buffer)
    assert np.array_equal(held(buffer).next_observation, stacks[1:])
    with pytest.raises(SpecError, match="is not a stack"):
        buffer.add(stacks[0], 0, 0, stacks[2], False, False)
    with pytest.raises(SpecError, match=r"does not fit the buffer: its observation is float32\[3"):
        import_dataset(DATASET, Buffer(10, environment=gymnasium.make("CartPole-v1")))


def test_nothing_is_evicted_unless_that_is_forced():
    minari.create("d-v0", [4, 6])
    with pytest.raises(SpecError, match="max_size is at least 10"):
        import_dataset(DATASET, Buffer(9))
    buffer = Buffer(16)
    import_dataset(DATASET, buffer)
    first, second = buffer.episodes()
    buffer.delete(second.keys)  # that leaves a gap behind the oldest episode, and no room
    with pytest.raises(SpecError, match=r"has it for 6, .* at least 20\. .* force=True"):
        import_dataset(DATASET, buffer)
    assert [x.keys.tolist() for x in buffer.episodes()] == [first.keys.tolist()]
    assert "would be evicted" in import_dataset(DATASET, buffer, force=True).notes[-2]
    assert import_dataset(DATASET, buffer, force=True).steps == 10
    assert len(buffer) == 16


def test_a_refusal_leaves_a_buffer_with_no_steps_and_no_types():
    minari.create("d-v0", [2, 3], change=lambda n, _: {"rewards": [1, 2, np.nan]} if n else {})
    buffer = Buffer(10)
    with pytest.raises(SpecError, match=r"skip_bad=True\nepisode 1: step 2: reward"):
        import_dataset(DATASET, buffer)
    buffer.add(0, 0, 0, 1, False, False)
    assert len(buffer) == 1
    buffer = Buffer(2)
    assert import_dataset(DATASET, buffer, skip_bad=True).bad_episodes == (1,)
    assert len(buffer) == 2


def test_sizes_that_a_dataset_leaves_open_are_measured(tmp_path):
    from tests.formats import test_rlds as rlds

    step = rlds.PLAIN | {"words": rlds.features.Sequence(np.int32)}
    words = [np.arange(count, dtype=np.int32) for count in (1, 3, 2)]
    buffer = Buffer(10)
    import_dataset(rlds.create(tmp_path, step, [rlds.episode(3, True, words=words)]), buffer)
    assert [x.tolist() for x in held(buffer).extras["words"]] == [[[0, 0, 0], [0, 1, 2]], [1, 3]]


def test_only_a_client_takes_a_table(serve):
    with pytest.raises(SpecError, match="a buffer has no tables"):
        import_dataset(DATASET, Buffer(1), "demos")
    with pytest.raises(SpecError, match="needs a table's name"):
        import_dataset(DATASET, serve(environment=minari.PLAIN, tables={"t": minari.steps()}))
