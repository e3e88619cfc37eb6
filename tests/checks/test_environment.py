import dm_env
import numpy as np
import pytest
import yaml
from dm_env import specs

from replaysvc.checks.environment import check_environment
from replaysvc.config.model import Config
from tests.checks.environments import FILE, AgentsWalk, Walk, doubles, observing

TABLES = Config(**yaml.safe_load(FILE)).tables
POSITION = "observation['position']"


def messages(env, severity="error", table="transitions", max_steps=100, seed=0):
    findings = check_environment(TABLES, env, episodes=2, max_steps=max_steps, seed=seed)
    return [x.message for x in findings if x.severity == severity and x.table in (table, None)]


def test_a_sound_environment_passes_and_is_played_by_the_seed():
    envs = Walk(), Walk(), Walk()
    assert messages(envs[0]) == messages(envs[1], table="rollouts") == []
    assert messages(envs[2], "note", seed=1) == ["played 12 steps in 2 episodes, seed 1"]
    assert envs[0].taken == envs[1].taken != envs[2].taken
    assert set(envs[0].taken) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (observing(position=np.zeros(2)), f"{POSITION} is float64[2], expected float32[2]"),
        (observing(position=np.zeros(3, "f4")), f"{POSITION} is float32[3], expected float32[2]"),
        (observing(position=np.float32([0, 5])), f"{POSITION} is 5 at [1], expected at most 0.1"),
        (observing(position=np.float32([np.nan, 0])), f"{POSITION} is nan at [0], expected a fin"),
        (observing(position="far"), f"{POSITION} is a str, expected float32[2]"),
        (observing(speed=1), "observation['speed'] is present, expected absent"),
        (observing(frames=np.uint8([9, 9, 9])), "the adder refused a step: observation['frames']"),
        (lambda step: step._replace(observation=3), "observation is a int, expected a mapping"),
        (lambda step: step._replace(reward=np.inf), "reward is inf, expected a finite number"),
        (lambda step: step._replace(reward=None), "reward is None, expected float32[]"),
        (lambda step: step._replace(discount=1.5), "discount is 1.5, expected at most 1"),
        (lambda step: step._replace(discount=-1), "discount is -1, expected at least 0"),
        (lambda step: dm_env.restart(step.observation), "step() gave FIRST, expected MID or LAST"),
        (lambda step: tuple(step), "step() gave a tuple in place of a TimeStep"),
        (lambda step: 1 / 0, "step() raised ZeroDivisionError"),
    ],
)
def test_a_fault_in_one_step_is_reported_once(spoil, message):
    [found] = messages(Walk(spoil))
    assert found.startswith(message)
    assert "(episode 1, step 2" in found


def test_every_fault_is_reported():
    def spoil(timestep):
        return observing(position=np.float64([7, np.nan]))(timestep)._replace(discount=2)

    found = messages(Walk(spoil, length=9, actions=5), table="rollouts")
    assert [message.split(",")[0] for message in found] == [
        "action.maximum is 4",
        f"{POSITION} is float64[2]",
        f"{POSITION} is nan at [1]",
        f"{POSITION} is 7 at [0]",
        "discount is 2",
        found[-1].split(",")[0],
    ]
    assert "max_length" in found[-1]
    assert messages(Walk(length=9)) == [], "only the table of episodes minds their length"


def test_a_difference_in_the_specs_is_not_repeated_for_the_steps():
    assert messages(doubles()) == [f"{POSITION} is float64[2], expected float32[2]"]
    wider = Walk(position=specs.BoundedArray((2,), np.float32, -1, 0.1))
    assert messages(wider) == [f"{POSITION}.minimum is -1, expected -0.1"]


def test_what_may_be_harmless_is_a_warning():
    assert messages(Walk(actions=2), "warning") == ["action.maximum is 1, expected 3"]
    assert "no episode ended within 3 steps" in messages(Walk(), "warning", max_steps=3)[0]
    assert messages(Walk(actions=2), max_steps=3) == []


def test_the_timesteps_of_tf_agents_are_checked_like_any():
    assert messages(AgentsWalk()) == []
    [found] = messages(AgentsWalk(lambda step: step._replace(discount=1.5)))
    assert found.startswith("discount is 1.5")
