"""RLDS datasets that TFDS wrote, and what TFDS reads of ours."""

import collections
import shutil

import dm_env
import numpy as np
import pytest
import tree

from replaysvc import ReplayError, SpecError
from replaysvc.formats import Report, export_dataset, import_dataset, starter_file
from tests.formats.stored import assert_same, joined, transitions
from tests.harness import cli

tfds = pytest.importorskip("tensorflow_datasets")
rlds = pytest.importorskip("replaysvc.formats.rlds")
features = tfds.features

FLAGS = dict.fromkeys(("is_first", "is_last", "is_terminal"), np.bool_)
PLAIN = FLAGS | {
    "observation": features.Tensor(shape=(2,), dtype=np.float32),
    "action": np.int64,
    "reward": np.float32,
    "discount": np.float32,
}
ROBOT = PLAIN | {
    "observation": {
        "image": features.Image(shape=(24, 32, 3), encoding_format="png"),
        "joints": features.Tensor(shape=(2,), dtype=np.float64, encoding="zlib"),
    },
    "language_instruction": features.Text(),
}
TABLE = {
    "environment": {
        "observation": {"shape": [2], "dtype": "float32"},
        "action": {"dtype": "int64"},
    },
    "tables": {"demos": {"steps": {}, "max_size": 1000}},
}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """A builder would look for its dataset in TFDS's bucket."""
    monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)


def create(folder, step, episodes, storage="tfrecord", holder=features.Dataset, **metadata):
    """As dataset authors do. `episodes` is a list, or one for each split."""
    splits = episodes if isinstance(episodes, dict) else {"train": episodes}

    class Robot(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            fields = features.FeaturesDict({"steps": holder(step), **metadata})
            return tfds.core.DatasetInfo(builder=self, features=fields, disable_shuffling=True)

        def _split_generators(self, _):
            return {name: self._generate_examples(each) for name, each in splits.items()}

        def _generate_examples(self, examples):
            return enumerate(examples)

    Robot(data_dir=folder, file_format=storage).download_and_prepare()
    return f"rlds:{folder}"


def episode(rows, is_terminal, /, **changes):
    """By the specification, and with a discount of 1 throughout."""
    t = np.arange(rows)
    is_last = t == rows - 1
    steps = {
        "observation": np.stack([t, -t], 1).astype(np.float32),
        "action": (t + 1) * ~is_last,
        "reward": ((t + 0.5) * ~is_last).astype(np.float32),
        "discount": np.ones(rows, np.float32),
        "is_first": t == 0,
        "is_last": is_last,
        "is_terminal": is_last & is_terminal,
    }
    return {"steps": {key: x for key, x in (steps | changes).items() if x is not None}}


def robot_episode(rows, is_terminal):
    rng = np.random.default_rng(rows)
    seen = {
        "image": rng.integers(0, 256, (rows, 24, 32, 3), np.uint8),
        "joints": rng.random((rows, 2)),
    }
    said = np.array([f"lift é {rows}".encode()] * rows, object)
    return episode(rows, is_terminal, observation=seen, language_instruction=said)


def read(folder):
    found = tfds.builder_from_directory(folder).as_dataset(split="train")
    return [next(each["steps"].batch(10_000).as_numpy_iterator()) for each in found]


@pytest.mark.parametrize("storage", ["tfrecord", "array_record", "parquet"])
def test_a_round_trip_is_exact(storage, serve, tmp_path, monkeypatch):
    monkeypatch.setattr(rlds, "_BLOCK_ROWS", 4)  # so that episodes end at each place in a block
    episodes = [robot_episode(rows, rows % 2 == 0) for rows in (2, 4, 5, 6, 71)]
    source = create(tmp_path / "in", ROBOT, episodes, storage)
    replay = serve(starter_file(source))
    assert import_dataset(source, replay, "demos") == Report(5, 83)
    held, steps = transitions(replay), [each["steps"] for each in episodes]
    expected = joined(steps, slice(-1))
    assert_same(held[:3], tuple(expected[key] for key in ("observation", "action", "reward")))
    assert_same(held.next_observation, joined(steps, slice(1, None))["observation"])
    assert_same(held.extras, {"language_instruction": expected["language_instruction"]})
    assert np.flatnonzero(held.discount == 0).tolist() == [0, 3, 12]

    assert export_dataset(replay.checkpoint(), f"rlds:{tmp_path}/a/b", "demos") == Report(5, 83)
    for ours, theirs in zip(read(tmp_path / "a/b"), steps, strict=True):
        for key in ("observation", "action", "reward", *FLAGS):
            assert_same(ours[key], theirs[key])
    replay.clear("demos")
    assert import_dataset(f"rlds:{tmp_path}/a/b", replay, "demos") == Report(5, 83)
    assert_same(transitions(replay), held)


def test_a_reward_on_the_last_step_is_kept_or_reported(serve, tmp_path):
    success = episode(3, True, action=np.array([1, 2, 3]), reward=np.float32([0, 0, 1]))
    failure = episode(2, False, action=np.array([4, 5]), reward=np.float32([0, 0]))
    source, replay = create(tmp_path, PLAIN, [failure, success]), serve(**TABLE)
    done = cli("import", source, replay.server_address, "--table", "demos")
    assert done.stdout == "Imported 2 episodes, 5 steps, into demos.\n"
    assert done.stderr.count("in 2 episodes the last row is taken as a step") == 1
    held = transitions(replay)
    assert (held.action.tolist(), held.reward.tolist()) == ([4, 5, 1, 2, 3], [0, 0, 0, 0, 1])
    assert held.discount.tolist() == [1, 1, 1, 1, 0]
    assert held.next_observation[:, 0].tolist() == [1, 1, 1, 2, 2]

    replay.clear("demos")
    report = import_dataset(source, replay, "demos", last_step="drop")
    assert report == Report(2, 3, notes=("1 reward dropped with episodes' last steps",))
    assert transitions(replay).discount.tolist() == [1, 1, 0]


def test_a_last_row_of_zeros_is_no_step_though_other_episodes_end_in_one(serve, tmp_path):
    """As D4RL is in TFDS."""
    timed_out = episode(3, False, action=np.array([7, 8, 9]), reward=np.float32([1, 1, 1]))
    unmarked = episode(2, True, is_last=np.zeros(2, bool))
    episodes = [episode(4, True), timed_out, episode(3, False), unmarked]
    replay = serve(**TABLE)
    report = import_dataset(create(tmp_path, PLAIN, episodes), replay, "demos")
    assert report.notes[0].startswith("in 1 episode the last row is taken as a step")
    held = transitions(replay)
    assert held.action.tolist() == [1, 2, 3, 7, 8, 9, 1, 2, 1]
    assert held.discount.tolist() == [1, 1, 0, 1, 1, 1, 1, 1, 0]


@pytest.mark.parametrize("holder", [features.Dataset, features.Sequence])
def test_images_of_open_size_and_some_that_are_damaged(holder, serve, tmp_path):
    sizes = [(5, 6), (5, 6), (9, 2), (3, 3), (3, 7), (4, 4)]
    images = [list(np.full((3, *size, 3), 10 + n, np.uint8)) for n, size in enumerate(sizes)]
    images[1][1], images[3], images[5] = b"no image", [b"no image"] * 3, [b"no image"] * 3
    step = PLAIN | {"observation": features.Image(shape=(None, None, 3))}
    episodes = [episode(3, True, observation=each) for each in images]
    source = create(tmp_path, step, episodes, holder=holder)
    replay = serve(text := starter_file(source))
    with pytest.raises(SpecError, match="episode 1: InvalidArgumentError"):
        import_dataset(source, replay, "demos")
    assert import_dataset(source, replay, "demos", skip_bad=True).bad_episodes == (1, 3, 5)
    held = transitions(replay).observation
    assert held["values"].shape == (6, 9, 7, 3)
    for values, (height, width, _), number in zip(
        held["values"], held["shape"], [0, 0, 2, 2, 4, 4], strict=True
    ):
        assert_same(values[:height, :width], images[number][0])
        assert values.sum() == images[number][0].sum()
    with pytest.raises(SpecError, match=r"shape \(9, 2, 3\), expected at most \(8, 7, 3\)"):
        import_dataset(source, serve(text.replace("[9, 7, 3]", "[8, 7, 3]")), "demos")


def test_odd_episodes_splits_and_metadata(serve, tmp_path):
    train = [
        episode(3, True),
        episode(9, True) | {"invalid": True},
        episode(1, False),
        episode(3, False, discount=np.float32([0.5, 0, 0]), reward=np.float32([1, 2, np.nan])),
        episode(2, False, is_last=np.zeros(2, bool), reward=np.float32([3, 4])),
    ]
    splits = {"train": train, "val": [episode(5, True)]}
    splits = {
        name: [{"invalid": False, "id": 7} | x for x in each] for name, each in splits.items()
    }
    source = create(tmp_path, PLAIN, splits, invalid=np.bool_, id=np.int64)
    replay = serve(**TABLE)
    report = import_dataset(source, replay, "demos", split="train")
    assert (report.episodes, report.steps) == (3, 6)
    assert [note[:36] for note in report.notes] == [
        "the episodes' own fields are left ou",
        "1 episode left out: invalid or empty",
        "in 1 episode the last row is taken a",
        "1 episode left out, with no step",
    ]
    held = transitions(replay)
    assert held.reward.tolist() == [0.5, 1.5, 1, 2, 3, 4]
    assert held.discount.tolist() == [1, 0, 0.5, 1, 1, 1]
    report = import_dataset(source, replay, "demos")
    assert (report.steps, "all the splits are read" in report.notes[0]) == (10, True)
    assert import_dataset(source, replay, "demos", split="train[:1]").steps == 2
    with pytest.raises(ReplayError, match="trian"):
        import_dataset(source, replay, "demos", split="trian")


def test_only_the_required_fields_and_some_of_open_size(serve, tmp_path):
    step = {key: PLAIN[key] for key in ("observation", "is_first", "is_last")}
    step |= {"tokens": features.Tensor(shape=(None,), dtype=np.int32, encoding="bytes")}
    step |= {"words": features.Sequence(np.int32), "image": features.Image()}
    lists = [np.arange(count, dtype=np.int32) for count in (1, 3, 2)]
    fields = {"tokens": lists, "words": lists, "image": np.ones((3, 5, 6, 3), np.uint8)}
    absent = dict.fromkeys(("action", "reward", "discount", "is_terminal"))
    source = create(tmp_path, step, [episode(3, False, **fields, **absent)])
    replay = serve(starter_file(source))
    assert import_dataset(source, replay, "demos").steps == 2
    held = transitions(replay)
    assert (held.reward.tolist(), held.discount.tolist(), held.action) == ([0, 0], [1, 1], ())
    assert_same(held.extras["image"], fields["image"][:2])
    for key in ("tokens", "words"):
        assert [x.tolist() for x in held.extras[key]] == [[[0, 0, 0], [0, 1, 2]], [1, 3]]


def test_every_dtype_and_nest_goes_out_and_comes_back(serve, tmp_path):
    Pair = collections.namedtuple("Pair", "z a")
    dtypes = ["bool", "int8", "uint16", "uint32", "uint64", "float16", "float64"]
    shapes = Pair((), (2, 300))
    seen = [Pair(*({"shape": list(x), "dtype": dtype} for x in shapes)) for dtype in dtypes]
    number = {"dtype": "float32"}
    environment = {"observation": seen, "action": {"shape": [2], "dtype": "string"}}
    environment |= {"reward": {"a": number, "b": number}}
    clash = TABLE["tables"]["demos"] | {"extras": {"is_first": number}}
    replay = serve(environment=environment, extras=number, tables=TABLE["tables"] | {"c": clash})

    def extreme(dtype):
        kind = np.dtype(dtype).kind
        return np.iinfo(dtype).max if kind in "iu" else True if kind == "b" else 1 / 3

    value = tuple(Pair(*(np.full(x, extreme(dtype), dtype) for x in shapes)) for dtype in dtypes)
    with replay.adder("demos") as adder:
        adder.add_first(dm_env.restart(tree.map_structure(np.zeros_like, value)))
        adder.add([b"\xff\0", b""], dm_env.truncation({"a": 1, "b": 2}, value, 0.5), 3.0)
    held, saved = transitions(replay), replay.checkpoint()
    export_dataset(saved, f"rlds:{tmp_path}/out", "demos")
    replay.clear("demos")
    assert import_dataset(f"rlds:{tmp_path}/out", replay, "demos") == Report(1, 1)
    assert_same(transitions(replay), held)
    with pytest.raises(SpecError, match=r"extras\['is_first'\] has the name of one of its own"):
        export_dataset(saved, f"rlds:{tmp_path}/clash", "c")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_bad_folders_and_files(tmp_path):
    with pytest.raises(SpecError, match=r"there is no dataset_info\.json"):
        starter_file(f"rlds:{tmp_path}/absent")
    create(tmp_path / "all", PLAIN, [episode(300, True)])
    (record,) = tmp_path.rglob("*.tfrecord*")
    record.write_bytes(record.read_bytes()[:-99])
    with pytest.raises(ReplayError, match=r"cannot read rlds:.*DataLossError"):
        starter_file(f"rlds:{tmp_path}/all/robot/1.0.0")
    shutil.copytree(record.parent, record.parent.with_name("2.0.0"))
    with pytest.raises(SpecError, match=r"several datasets: choose one of .*1\.0\.0.*2\.0\.0"):
        starter_file(f"rlds:{tmp_path}/all")
    with pytest.raises(SpecError, match="have no 'observation'"):
        starter_file(create(tmp_path / "flags", FLAGS, [{"steps": [dict.fromkeys(FLAGS, True)]}]))
