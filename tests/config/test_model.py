import json
import pickle
import types
from typing import Any, NamedTuple

import numpy as np
import pytest
from dm_env import specs

from replaysvc import SpecError
from replaysvc.config.kinds import NStep, Sequence
from replaysvc.config.model import Config, Environment, Table
from replaysvc.config.sampling import RateLimit
from tests.config.samples import edited


class State(NamedTuple):
    hidden: Any
    cell: Any


ENVIRONMENT_SPEC = types.SimpleNamespace(
    observations={"shape": specs.Array((17,), np.float32), "dtype": specs.Array((), bool)},
    actions=specs.DiscreteArray(4),
    rewards=specs.Array((), np.float32),
    discounts=specs.BoundedArray((), np.float32, 0, 1),
)


def test_specs_objects_and_plain_data_build_the_same_config():
    from_objects = Config(
        environment=ENVIRONMENT_SPEC,
        extras={"state": State(specs.Array((2,), np.float32), np.zeros(3, np.int8))},
        tables={"t": Table(n_step=NStep(steps=np.int64(3), discount=0.5), max_size=1e3)},
    )
    state = {"hidden": {"shape": 2, "dtype": np.float32}, "cell": {"shape": (3,), "dtype": "int8"}}
    from_data = Config(
        environment={
            "observation": {"shape": {"shape": 17, "dtype": "float32"}, "dtype": {"dtype": bool}},
            "action": {"dtype": "int32", "minimum": 0, "maximum": 3},
            "discount": {"dtype": "float32", "minimum": 0, "maximum": 1},
        },
        extras={"state": {"namedtuple": "State", "fields": state}},
        tables={"t": {"n_step": {"steps": 3, "discount": 0.5}, "max_size": 1000}},
    )
    assert from_objects == from_data
    assert from_objects.environment == Environment.from_specs(ENVIRONMENT_SPEC)
    assert from_objects.tables["t"].extras["state"]._fields == ("hidden", "cell")
    assert pickle.loads(pickle.dumps(from_objects)) == from_data
    assert Config.model_validate(json.loads(json.dumps(from_objects.to_document()))) == from_data


def test_bounds_that_are_the_same_everywhere_become_one_number():
    pixels = specs.BoundedArray((84, 84), np.uint8, np.zeros((84, 84)), np.full((84, 84), 255))
    free = specs.BoundedArray((2,), np.float32, -np.inf, [1, np.inf])
    environment = Environment(observation=pixels, action=free)
    assert (environment.observation.minimum, environment.observation.maximum) == (0, 255)
    assert (environment.action.minimum, environment.action.maximum) == (None, (1, np.inf))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: NStep(steps=0, discount=1), "steps: must be at least 1, not 0"),
        (lambda: NStep(step=1, discount=1), "step: unknown key: did you mean 'steps'?"),
        (lambda: Sequence(length=3), "needs the key 'period'"),
        (lambda: Table(max_size=1), "needs one of steps, n_step, sequence, episode and signature"),
        (lambda: Table(max_size=1, signature="unchecked", extras={}), "extras: does nothing"),
        (lambda: Config.model_validate([]), "must be a mapping of settings, not a list"),
        (lambda: Environment.from_specs(3), "expected an environment"),
        (
            lambda: Environment(observation=(), action=(), reward=specs.StringArray(())),
            "keep string[] in extras",
        ),
        (lambda: edited({"extras": {0: {"dtype": "bool"}}}), "extras[0]: a name must be a string"),
        (lambda: edited({"extras": {"x": 3}}), "extras.x: must be a leaf"),
        (lambda: edited({"environment": None}), "tables.rollouts: needs an `environment`"),
        (lambda: edited({"tables.t": {"signature": [], "max_size": 1}}), "holds no leaf"),
    ],
)
def test_a_mistake_in_python_raises_spec_error(build, message):
    with pytest.raises(SpecError) as error:
        build()
    assert message in str(error.value)
    assert "pydantic" not in str(error.value)


@pytest.mark.parametrize("ratio", [0.1, 1, 1.1, 3.3, 32])
def test_the_least_error_buffer_that_a_message_suggests_is_accepted(ratio):
    limit = RateLimit(min_size=1001, samples_per_insert=ratio, error_buffer=max(1, ratio))
    assert limit.limiter.has_ratio


def test_a_padded_start_needs_a_mask_and_a_row_to_follow_it():
    assert Sequence(length=4, period=1, pad_start=3).mask
    with pytest.raises(SpecError, match="pad_start: leaves no row for a step"):
        Sequence(length=4, period=1, pad_start=4)
    with pytest.raises(SpecError, match="mask: must be true beside pad_start"):
        Sequence(length=4, period=1, pad_start=1, mask=False)
