"""`replaysvc.testing`, `expect=` and the pytest fixture."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
import tree
from dm_env import specs
from hypothesis import given, settings

from replaysvc import SpecError
from replaysvc.config.loading import dump
from replaysvc.config.model import Config
from replaysvc.specs import nests
from replaysvc.testing import assert_matches, fake_batches, fake_dataset
from tests.checks.environments import FILE
from tests.checks.tables import CONFIG
from tests.config.samples import edited, nest_documents

CASES = [
    ("transitions", {}),
    ("sequences", {}),
    ("truncated", {"mask": True}),
    ("episodes", {}),
    ("episodes", {"pad_to": 12, "mask": True}),
]


@pytest.mark.parametrize(("table", "options"), CASES)
def test_fakes_have_the_types_of_the_real_thing(filled, table, options):
    with filled.replay.batches(table, 3, **options) as batches:
        real, fake = next(batches), next(fake_batches(CONFIG, table, 3, **options))
    tree.assert_same_structure(real, fake)
    real_dataset = filled.replay.dataset(table, 3, **options)
    dataset = fake_dataset(CONFIG, table, 3, **options)
    assert dataset.element_spec == real_dataset.element_spec
    for data in (real, fake, fake.data, real_dataset, dataset.map(lambda sample: sample.data)):
        assert_matches(data, CONFIG, table, 3, **options)
    tree.map_structure(np.testing.assert_array_equal, next(dataset.as_numpy_iterator()), fake)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(nest_documents)
def test_any_nest_can_be_faked(nest):
    config = edited({"environment.observation": nest})
    for table in config.tables:
        assert_matches(next(fake_batches(config, table, 2)), config, table, 2)


def test_fakes_follow_their_seed():
    def rewards(seed):
        batches = itertools.islice(fake_batches(CONFIG, "transitions", 2, seed=seed), 2)
        return [batch.data.reward.tolist() for batch in batches]

    assert rewards(0) == rewards(0) != rewards(1)
    assert rewards(0)[0] != rewards(0)[1]


@pytest.mark.parametrize(
    "leaf",
    [
        {"dtype": "float32", "shape": 2, "minimum": [0.1, -np.inf], "maximum": [0.1, -5]},
        {"dtype": "float32", "minimum": -3.4e38, "maximum": 3.4e38},
        {"dtype": "float16", "minimum": 100},
        {"dtype": "int8", "minimum": 125},
        {"dtype": "int32", "shape": 2, "maximum": [-7, np.inf]},
        {"dtype": "int64", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"dtype": "uint64", "minimum": 2**64 - 2},
        {"dtype": "bool", "minimum": 1},
    ],
    ids=lambda leaf: leaf["dtype"],
)
def test_fakes_keep_within_bounds(leaf):
    config = edited({"environment.action": leaf})
    data = next(fake_batches(config, "transitions", 200)).data
    as_stored = data.action.dtype.type if data.action.dtype.kind == "f" else np.array
    assert np.all(np.isfinite(data.action))
    assert "minimum" not in leaf or np.all(data.action >= as_stored(leaf["minimum"]))
    assert "maximum" not in leaf or np.all(data.action <= as_stored(leaf["maximum"]))
    assert 0 <= data.discount.min() < data.discount.max() <= 1


def test_fake_masks_tell_of_short_items():
    data = next(fake_batches(CONFIG, "sequences", 100)).data
    lengths = data.extras["mask"].sum(1, keepdims=True)
    assert set(lengths.flat) == {1, 2, 3, 4}
    np.testing.assert_array_equal(data.extras["mask"], np.arange(4) < lengths)
    np.testing.assert_array_equal(data.extras["is_last"].any(1), lengths[:, 0] < 4)
    assert not data.start_of_episode[:, 1:].any()


def test_a_table_with_a_signature_can_be_faked():
    signature = {"words": {"shape": [None], "dtype": "string"}}
    config = Config(tables={"t": {"signature": signature, "max_size": 1}})
    batch = next(fake_batches(config, "t", 2))
    assert_matches(batch, config, "t", 2)
    assert isinstance(batch.data["words"][1, 0], bytes)


def test_a_failed_assertion_lists_every_difference():
    data = next(fake_batches(CONFIG, "transitions", 3)).data
    wrong = data._replace(reward=data.reward.astype(float), action=data.action[:2], extras={})
    with pytest.raises(AssertionError) as error:
        assert_matches(wrong, CONFIG, "transitions", 3)
    assert str(error.value).splitlines() == [
        "the batch does not match table 'transitions' in batches of 3:",
        "  action is int32[2], expected int32[3]",
        "  reward is float64[3], expected float32[3]",
        "  extras['state'] is absent, expected float32[3, 4]",
    ]
    rebatched = fake_dataset(CONFIG, "transitions", 3).unbatch().batch(3)
    with pytest.raises(AssertionError, match=r"data.reward is float32\[\?], expected float32\[3]"):
        assert_matches(rebatched, CONFIG, "transitions", 3)


def test_a_learner_that_expects_another_spec_is_told_as_it_opens(filled, tmp_path):
    table, path = CONFIG.tables["transitions"], tmp_path / "replay.yaml"
    path.write_text(dump(CONFIG))
    spec = nests.map_leaves(lambda x: specs.Array(x.shape, x.dtype), table.item_spec)
    for expect in (CONFIG, path, str(path), table, spec):
        filled.replay.batches("transitions", 2, expect=expect).close()
    path.write_text(dump(CONFIG).replace("int32", "int64"))
    for open_data in (filled.replay.batches, filled.replay.dataset):
        for expect in (path, spec._replace(action=specs.Array((), np.int64))):
            with pytest.raises(SpecError, match=r"action is int32\[], expected int64\[]"):
                open_data("transitions", 2, expect=expect)


def test_the_fixture_gives_each_test_empty_tables_and_no_weights(tmp_path):
    text = FILE.replace(", frame_stack_axis: 0", "")
    (tmp_path / "replay.yaml").write_text(f"{text}\nweights: [policy]\n")
    (tmp_path / "test_user.py").write_text("""
import pytest
import replaysvc
from replaysvc import testing

addresses = set()

@pytest.mark.parametrize("run", [1, 2])
def test_inserting(replay_server, replay_config, run):
    addresses.add(replay_server.address)
    batch = next(testing.fake_batches(replay_config, "transitions", 5))
    with replaysvc.connect(replay_server.address) as replay:
        replay.insert("transitions", batch.data)
        assert replay.tables()["transitions"].size == 5
    assert len(addresses) == 1

@pytest.mark.parametrize("run", [1, 2])
def test_publishing(replay_server, run):
    with replaysvc.connect(replay_server) as replay:
        assert replay.weights("policy").publish({"bias": 1.0}) == 1
""")
    command = [sys.executable, "-m", "pytest", "-p", "replaysvc.checks.pytest_plugin"]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "4 passed" in done.stdout, done.stdout + done.stderr
