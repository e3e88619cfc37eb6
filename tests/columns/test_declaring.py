"""Text, lists and JPEG in replay.yaml, from Gymnasium, and in `check` and `inspect`."""

import json
from pathlib import Path

import dm_env
import gymnasium
import numpy as np
import pytest
import yaml
from gymnasium import spaces

import replaysvc
from replaysvc import Config, SpecError
from replaysvc.checks.environment import check_environment
from replaysvc.config import changes, memory
from replaysvc.gym.starter import starter_file
from replaysvc.gym.timesteps import DmEnvironment
from tests.columns import story
from tests.harness import cli, running_server
from tests.model import leaf

STEPS = {"t": {"steps": {}, "max_size": 1_000_000}}


def observing(observation, **environment):
    return Config(
        environment={"observation": observation, "action": leaf(), **environment}, tables=STEPS
    )


def image(*shape, codec="jpeg", **more):
    return leaf(*shape, dtype="uint8", codec=codec, **more)


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (leaf(4, None), "add a `max_length`"),
        (leaf(4, max_length=9), "exactly one null"),
        (leaf("None", max_length=9), "write null"),
        (leaf(None, None, max_length=9), "exactly one null"),
        (leaf(None, max_length=0), "max_length: must be at least 1"),
        (leaf(None, 0, max_length=9), "a size of 0"),
        (leaf(8, None, max_length=10**8), "over the limit of 1 GiB"),
        (leaf(None, max_lenght=9), "did you mean 'max_length'"),
        (leaf(2, dtype="string", frame_stack_axis=0), "cannot be a frame stack"),
        (image(2, 8, 8, 3, frame_stack_axis=0), "cannot be a frame stack"),
        (leaf(8, 8, 3, codec="jpeg"), r"uint8 images of one size, not float32\[8, 8, 3\]"),
        (image(None, 8, 3, max_length=9), "images of one size"),
        (image(84, 84, 4), "with C 1 or 3"),
        (image(84), "with C 1 or 3"),
        (image(70_000, 8), "from 1 to 65,500"),
        (image(8, 8, codec="jpg"), "did you mean 'jpeg'"),
        (image(8, 8, codec={"jpeg": 101}), "at most 100"),
        (image(8, 8, codec={"jpeg": 0.9}), "at least 1"),
    ],
)
def test_a_mistake_is_named(observation, message):
    with pytest.raises(SpecError, match=message):
        observing(observation)


def test_a_list_without_a_max_length_is_refused_with_its_line(tmp_path):
    text = "tables:\n t:\n  max_size: 9\n  signature:\n   x: {shape: [4, null], dtype: int32}\n"
    (tmp_path / "replay.yaml").write_text(text)
    with pytest.raises(SpecError, match=r"yaml:5: tables.t.signature.x: .* needs a `max_length`"):
        replaysvc.load_config(tmp_path / "replay.yaml")
    with pytest.raises(SpecError, match="needs a `max_length`"):
        replaysvc.serve(yaml.safe_load(text))


def test_the_file_loads_as_the_same_configuration(tmp_path):
    config = Config(environment=story.ENVIRONMENT, extras=story.EXTRAS, tables=STEPS)
    (tmp_path / "replay.yaml").write_text(replaysvc.dump_config(config))
    assert replaysvc.load_config(tmp_path / "replay.yaml") == config


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        (leaf(None, max_length=8), leaf(None, max_length=9), "breaks actors, learners"),
        (
            leaf(None, max_length=9),
            leaf(None, max_length=8),
            "breaks actors, learners, stored data",
        ),
        (image(8, 8), image(8, 8, codec={"jpeg": 50}), "safe"),
        (image(8, 8), image(8, 8, codec=None), "breaks actors, learners, stored data"),
    ],
)
def test_changes_are_judged(old, new, verdict):
    assert [x.verdict for x in changes.compare(observing(old), observing(new))] == [verdict]


def test_the_memory_estimate_counts_jpeg_as_smaller():
    raw, encoded = (
        memory.estimate_bytes(observing(image(224, 224, 3, codec=codec)).tables["t"])
        for codec in (None, "jpeg")
    )
    assert 7 < raw / encoded < 11


class Missions(spaces.Space):
    """As MiniGrid's, which is not a `Text`."""

    def __init__(self):
        super().__init__(dtype=str)

    def __eq__(self, other):
        return isinstance(other, Missions)

    def contains(self, x):
        return isinstance(x, str)


class Echo(gymnasium.Env):
    observation_space = spaces.Dict(mission=Missions(), heard=spaces.Text(9, min_length=0))
    action_space = spaces.Text(9)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return {"mission": "répète", "heard": ""}, {}

    def step(self, action):
        assert isinstance(action, str)
        self.steps += 1
        return {"mission": "répète", "heard": action}, 0.0, self.steps == 3, False, {}


def test_an_environment_of_text_is_declared_checked_and_recorded():
    document = yaml.safe_load(starter_file(f"{__name__}:Echo"))
    document["tables"]["steps"]["rate_limit"] = None
    config = Config(**document)
    findings = check_environment(config.tables, DmEnvironment(Echo()), 2, 10, 0)
    assert [finding.severity for finding in findings] == ["note"]
    with running_server(config) as server:
        replay = replaysvc.connect(server.address, 30)
        for env in (
            Echo(),
            *(
                gymnasium.vector.SyncVectorEnv([Echo] * 2, autoreset_mode=mode)
                for mode in ("NextStep", "SameStep")
            ),
        ):
            replay.clear("steps")
            env = replaysvc.gym.record(env, replay, "steps")
            env.reset()
            for _ in range(3 if isinstance(env, gymnasium.Env) else 9):
                env.step(env.action_space.sample())
            env.close()
            with replay.batches("steps", 16) as batches:
                data = next(batches).data
            assert all(data.action) and np.array_equal(data.action, data.next_observation["heard"])
            assert set(data.observation["mission"]) == {"répète".encode()}


class Growing(dm_env.Environment):
    def reset(self):
        self.tokens = []
        return dm_env.restart(self.tokens)

    def step(self, action):
        self.tokens = [*self.tokens, 1]
        return (dm_env.termination if len(self.tokens) == 4 else dm_env.transition)(0, self.tokens)

    def observation_spec(self):
        return dm_env.specs.Array((0,), np.int32)

    def action_spec(self):
        return dm_env.specs.Array((), np.float32)


def test_check_plays_lists_against_their_max_length():
    def errors(max_length):
        tables = observing(leaf(None, dtype="int32", max_length=max_length)).tables
        found = check_environment(tables, Growing(), 1, 10, 0)
        return [finding.message for finding in found if finding.severity == "error"]

    assert errors(4) == []
    (error,) = errors(3)
    assert "observation" in error and "has 4 entries, but max_length is 3" in error


def test_inspect_shows_each_field():
    result = cli("inspect", Path(__file__).parent / "format_1", "--json")
    fields = json.loads(result.stdout)["tables"]["steps"]["fields"]
    tokens, camera, mission = (
        fields[f"observation['{x}']"] for x in ("tokens", "camera", "mission")
    )
    assert (tokens["type"], tokens["minimum"], tokens["maximum"]) == ("int32[up to 8]", 1, 5)
    assert camera["maximum"] > 200 and mission["mean"] is None
