"""replaysvc init"""

import collections
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from dm_env import specs

from replaysvc import SpecError
from replaysvc.checks.running import Play, run_checks
from replaysvc.config import loading, memory
from replaysvc.config.model import Environment
from replaysvc.demo.catch import Catch
from replaysvc.gym.loading import load_environment
from replaysvc.gym.starter import starter_file
from replaysvc.specs import nests


class Awkward(Catch):
    def observation_spec(self):
        pair = collections.namedtuple("Pair", ["z", "a"])
        tiny = specs.BoundedArray((2,), np.float64, [-np.inf, 1e-30], 1e30)
        return {"dtype": pair(tiny, (specs.Array((), bool),)), "on: #": specs.DiscreteArray(2)}

    def reward_spec(self):
        return specs.Array((2,), np.float64)


class Wide(Catch):
    def observation_spec(self):
        return specs.BoundedArray((100,), np.int32, -np.arange(100), np.arange(100))


def loaded(text, folder):
    (folder / "replay.yaml").write_text(text)
    return loading.load(folder / "replay.yaml")


@pytest.mark.parametrize(
    "name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "ALE/Pong-v5", f"{__name__}:Awkward"]
)
def test_the_file_declares_the_environment(name, tmp_path):
    config = loaded(starter_file(name), tmp_path)
    expected = Environment.from_specs(load_environment(name))
    assert (config.environment.observation, config.environment.action) == (
        expected.observation,
        expected.action,
    )
    assert config.environment.reward == expected.reward
    assert memory.estimate_bytes(config.tables["steps"]) <= 8 * 2**30


@pytest.mark.parametrize(
    ("name", "rewards"),
    [
        ("TwoGoals", {"": "float32[2]"}),
        ("summed_goals", {"": "float32[]"}),
        ("Race", {"['hare']": "float32[]", "['tortoise']": "float32[]"}),
    ],
)
def test_several_objectives_or_agents_give_a_file_that_passes_its_check(name, rewards, tmp_path):
    name = f"tests.gym.envs:{name}"
    reward = loaded(starter_file(name), tmp_path).environment.reward
    assert {label: str(leaf) for label, leaf in nests.labelled_leaves(reward)} == rewards
    report = run_checks(str(tmp_path / "replay.yaml"), play=Play(name, 3, 100, 0))
    *warnings, played = (x for outcome in report.outcomes for x in outcome.findings)
    assert (report.passed, played.severity) == (True, "note")
    leaves_early = ["the agents ['hare'] do not play in every step"] * name.endswith("Race")
    assert [x.message.partition(",")[0] for x in warnings] == leaves_early


def test_an_agent_that_has_left_keeps_its_observation_and_earns_nothing():
    env = load_environment("tests.gym.envs:Race")
    env.reset()
    first, last = (env.step({"hare": 0, "tortoise": 0}) for _ in range(2))
    assert (first.mid(), last.last()) == (True, True)
    assert first.discount == last.discount == last.reward == {"hare": 0, "tortoise": 1}
    assert (last.observation["hare"][0], last.observation["tortoise"][0]) == (2, 3)


def test_agents_that_take_turns_are_refused():
    with pytest.raises(SpecError, match="parallel_env"):
        starter_file("tests.gym.envs:RaceInTurns")


def test_long_lists_of_bounds_become_the_widest(tmp_path):
    leaf = loaded(starter_file(f"{__name__}:Wide"), tmp_path).environment.observation
    assert (leaf.minimum, leaf.maximum) == (-99, 99)


def test_the_commented_settings_work(tmp_path):
    text = re.sub(r"(?m)^( *)# ( *[a-z_]+:)", r"\1\2", starter_file("CartPole-v1"))
    tables = loaded(text, tmp_path).tables
    assert list(tables) == ["steps", "transitions", "sequences", "rollouts"]
    assert tables["steps"].rate_limit.samples_per_insert == 32
    assert "log_prob" in tables["rollouts"].extras


def test_the_command_finds_a_module_in_the_folder_and_keeps_an_existing_file(tmp_path):
    def init(*arguments):
        # The script, unlike `python -m`, does not put the current folder on the path itself.
        script = Path(sysconfig.get_path("scripts"), "replaysvc")
        command = [sys.executable, script, "init", "--env", "mine:Catch", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    missing = init()
    assert (missing.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "No module named 'mine'" in missing.stderr
    assert "Traceback" not in missing.stderr

    (tmp_path / "mine.py").write_text("from replaysvc.demo.catch import Catch; print('hello')")
    file = tmp_path / "replay.yaml"
    file.write_text("mine")
    refused = init()
    assert (refused.returncode, file.read_text()) == (2, "mine")
    assert "--force" in refused.stderr

    assert init("--force").returncode == 0
    assert loading.load(file).environment.observation.shape == (10, 9)
    assert init("--output", "-").stdout == file.read_text()
