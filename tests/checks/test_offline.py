"""Checkpoints as data, and `replaysvc inspect`."""

import json
import shutil
import tracemalloc
from pathlib import Path

import dm_env
import numpy as np
import pytest
import tree

import replaysvc
from replaysvc import ReplayError, SpecError
from replaysvc.checkpoints import reading, tfrecords
from replaysvc.datasets.offline.saved import open_checkpoint
from replaysvc.testing import assert_matches
from replaysvc.wire.generated.reverb_pb2 import Chunk
from tests.checks.tables import CONFIG, FILLED, LENGTHS, ROWS

REWARDS = np.concatenate([np.arange(1, length + 1) for length in LENGTHS])


@pytest.fixture(scope="module")
def saved(filled):
    with open_checkpoint(filled.folder) as saved:
        yield saved


@pytest.fixture
def copy(saved, tmp_path):
    return Path(shutil.copytree(saved.path, tmp_path / "copy"))


def joined(batches):
    return tree.map_structure(lambda *parts: np.concatenate(parts), *batches)


def test_a_pass_gives_each_item_once_oldest_first(saved):
    batches = list(saved.batches("transitions", 8))
    assert [len(batch.info.key) for batch in batches] == [8, 8, 4]
    info, data = joined(batches)
    np.testing.assert_array_equal(data.reward, REWARDS)
    np.testing.assert_array_equal(info.priority, REWARDS)
    np.testing.assert_array_equal(data.next_observation["frames"][0], [[101, 102, 103]] * 2)
    assert len(list(saved.batches("transitions", 8, drop_remainder=True))) == 2
    assert list(saved.batches("copied_transitions", 8)) == []


def test_a_seed_shuffles_the_same_items(saved):
    def keys(seed):
        return joined(saved.batches("transitions", 3, seed=seed)).info.key.tolist()

    assert keys(None) != keys(0) == keys(0) != keys(1)
    assert sorted(keys(0)) == sorted(set(keys(None)))


@pytest.mark.parametrize("table", FILLED)
def test_batches_have_the_live_tables_types(saved, table):
    assert_matches(next(saved.batches(table, 2)), CONFIG, table, 2)


def test_a_dataset_is_finite_and_repeats(saved):
    dataset = saved.dataset("transitions", 8, seed=1)
    expected = joined(saved.batches("transitions", 8, seed=1))
    for _ in range(2):
        tree.map_structure(
            np.testing.assert_array_equal, joined(dataset.as_numpy_iterator()), expected
        )
    assert dataset.element_spec.data.reward.shape.as_list() == [None]
    whole = saved.dataset("episodes", 3, drop_remainder=True, pad_to=12, mask=True)
    assert_matches(whole, CONFIG, "episodes", 3, pad_to=12, mask=True)
    assert len(list(whole)) == 1


def test_filtered_items_fill_whole_batches_and_a_live_table(saved, filled):
    batches = list(saved.batches("transitions", 3, where=lambda sample: sample.data.discount == 0))
    assert [batch.data.reward.tolist() for batch in batches] == [[3, 6, 2], [9]]
    for batch in batches:
        filled.replay.insert("copied_transitions", batch.data, batch.info.priority)
    with filled.replay.batches("copied_transitions", 200) as live:
        info, data = next(live)
    assert set(data.reward) == set(info.priority) == set(LENGTHS)


def test_copied_episodes_keep_their_lengths(saved, filled):
    with pytest.raises(SpecError, match="item 0 ends in zeros, which may be padding"):
        filled.replay.insert("copied_episodes", next(saved.batches("episodes", 4)).data)
    for batch in saved.batches("episodes", 4, mask=True):
        filled.replay.insert("copied_episodes", batch.data)
    with filled.replay.batches("copied_episodes", 1) as live:
        assert [next(live).data.reward.shape[1] - 1 for _ in LENGTHS] == list(LENGTHS)


@pytest.mark.parametrize("table", ["sequences", "truncated", "episodes"])
def test_statistics_count_steps_and_leave_out_padding(saved, table):
    statistics, counts = saved.statistics(table), np.arange(100, 100 + ROWS)
    count = statistics.observation["count"]
    np.testing.assert_allclose(count.mean, [counts.mean(), -counts.mean()])
    np.testing.assert_allclose(count.deviation, [counts.std()] * 2)
    assert (count.minimum[0], count.maximum[0], count.count[0]) == (100, counts[-1], ROWS)
    assert statistics.extras["state"].mean.shape == (4,)
    assert statistics.extras["state"].minimum.tolist() == [0.5] * 4
    np.testing.assert_allclose(statistics.reward.mean, REWARDS.mean())


def test_padding_that_no_mask_shows_is_never_passed_off_as_steps(run, tmp_path):
    tables = {"padded": {"sequence": {"length": 4, "period": 4}, "max_size": 9}}
    number = {"dtype": "float32"}
    config = replaysvc.Config(environment={"observation": number, "action": number}, tables=tables)
    with (
        replaysvc.serve(config, data_dir=tmp_path / "data") as server,
        replaysvc.connect(server.address) as replay,
        replay.adder("padded") as adder,
    ):
        adder.add_first(dm_env.restart(5.0))
        adder.add(1.0, dm_env.termination(1.0, 5.0))
    with open_checkpoint("data") as saved, pytest.raises(SpecError, match="no `mask: true`"):
        saved.statistics("padded")
    result = run("inspect", "data")
    assert (result.status, "these figures include padding" in result.out) == (0, True)


def test_statistics_normalize_the_data(saved):
    observations = joined(saved.batches("transitions", 20)).data.observation
    for key, field in saved.statistics("transitions").observation.items():
        normal = field.normalize(observations[key])
        np.testing.assert_allclose(normal.mean(0), 0, atol=1e-5)
        np.testing.assert_allclose(normal.std(0), 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda saved: saved.batches("transition", 1), "did you mean 'transitions'"),
        (lambda saved: saved.batches("transitions", 0), "batch_size is 0"),
        (lambda saved: saved.dataset("transitions", 1, seed=-1), "seed is -1"),
        (lambda saved: saved.statistics("copied_nothing"), "no signature and no items"),
        (lambda saved: next(saved.batches("queue", 2, where=lambda _: True)), r"expected bool\[2]"),
    ],
)
def test_mistakes_are_named(saved, call, message):
    with pytest.raises(SpecError, match=message):
        call(saved)


def test_progress_is_reported_and_a_closed_checkpoint_says_so(copy):
    done = {}
    with open_checkpoint(copy, progress=done.__setitem__) as saved:
        shutil.rmtree(copy)  # as a server prunes an old generation
        assert len(list(saved.batches("queue", 8))) == 3
    assert done == dict.fromkeys([*reading.DATA_FILES, "queue"], 1.0)
    with pytest.raises(ReplayError, match="is closed"):
        next(saved.batches("queue", 8))


def test_a_checkpoint_is_not_held_in_memory(copy):
    (copy / reading.MANIFEST).unlink()
    frames = list(reading.Checkpoint(copy).frames(reading.CHUNKS))
    large = Chunk(chunk_key=1, data={"tensors": [{"tensor_content": bytes(100_000)}]})
    frames += [tfrecords.Frames.of([large.SerializeToString()])] * 500
    tfrecords.write_frames(copy / reading.CHUNKS, frames)
    tracemalloc.start()
    try:
        with open_checkpoint(copy) as saved:
            assert len(next(saved.batches("transitions", 20, seed=0)).info.key) == 20
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_inspect_shows_what_was_added(run, filled):
    result = run("inspect", filled.folder, "--json")
    tables = json.loads(result.out)["tables"]
    assert result.status == 0
    assert [tables[name]["items"] for name in FILLED] == [20, 7, 7, 4, 20]
    assert {tables[name]["episodes"] for name in FILLED} == {len(LENGTHS)}
    assert tables["transitions"]["bytes"] > 20 * 44
    assert tables["transitions"]["fields"]["reward"] == {
        "type": "float32[]",
        "minimum": 1,
        "maximum": 9,
        "mean": pytest.approx(REWARDS.mean()),
        "deviation": pytest.approx(REWARDS.std()),
        "nans": 0,
        "infinities": 0,
    }
    histogram = tables["transitions"]["priorities"]
    assert histogram["counts"] == np.histogram(REWARDS, histogram["edges"])[0].tolist()
    assert tables["queue"]["priorities"] == {"edges": [1, 1], "counts": [20], "not_finite": 0}
    lines = [" ".join(line.split()) for line in run("inspect", filled.folder).out.splitlines()]
    assert "reward float32[] 1 9 3.75 2.385 0 0" in lines


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("name", reading.DATA_FILES)
@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_a_damaged_file_is_named(run, copy, has_manifest, name, damage):
    content = bytearray((copy / name).read_bytes())
    content[len(content) // 2] ^= damage == "flip"
    (copy / name).write_bytes(content[:-9] if damage == "cut" else content)
    if damage == "remove":
        (copy / name).unlink()
    if not has_manifest:
        (copy / reading.MANIFEST).unlink()
    result = run("inspect", copy)
    assert (result.status, result.out) == (1, "")
    assert f"{copy / name} " in result.err


def test_a_whole_file_that_lacks_chunks_is_named(run, copy):
    (copy / reading.MANIFEST).unlink()
    tfrecords.write_frames(copy / reading.CHUNKS, [])
    assert "chunks.tfrecord lacks chunks" in run("inspect", copy).err


@pytest.mark.reverb
def test_a_stock_checkpoint_reads_with_or_without_a_signature(run, stock):
    with open_checkpoint(stock.folder) as saved:
        [typed], [untyped] = saved.batches("typed", 5), saved.batches("untyped", 5)
    assert typed.data["name"].tolist() == [b"item %d" % number for number in range(5)]
    assert untyped.data[0][:, :, 0].tolist() == [[0, 0], [0, 1], [1, 2], [2, 3], [3, 4]]
    result = run("inspect", stock.folder, "--json")
    tables = json.loads(result.out)["tables"]
    field = tables["typed"]["fields"]["['x']"]
    assert (field["mean"], field["nans"]) == (2, 5)
    assert "expected int8[3]" in tables["misfits"]["problem"]
    assert result.status == 1
