"""What text, lists and images may be given as, what is refused, and what is stored."""

import gc
import sys
import threading
import tracemalloc
from pathlib import Path

import dm_env
import numpy as np
import pytest
import simplejpeg
from hypothesis import given
from hypothesis import strategies as st

import replaysvc
from replaysvc import Ragged, SpecError, views
from replaysvc.config import limits
from tests.columns import story
from tests.harness import running_server
from tests.model import few_examples, leaf, queue

TEXT = leaf(dtype="string")
IMAGES = {
    "rgb": (16, 24, 3),
    "planar": (3, 16, 24),
    "grey": (16, 24),
    "one_channel": (16, 24, 1),
    "two_cameras": (2, 16, 24, 3),
    "grey_cameras": (4, 16, 24),
}
OPEN = leaf(None, dtype="int32")
SIGNATURES = {
    "text": {"name": TEXT, "words": leaf(None, 2, dtype="string")},
    "name": TEXT,
    "groups": {"response": leaf(2, None, dtype="int32", max_length=5), "reward": leaf(2)},
    "long": leaf(None, dtype="int32", max_length=100_000),
    "open": {"prompt": OPEN, "response": OPEN},
    "own_mask": {"tokens": OPEN, "mask": leaf(None, dtype="bool")},
    **{name: leaf(*shape, dtype="uint8", codec="jpeg") for name, shape in IMAGES.items()},
}
CAMERA = {"observation": leaf(64, 64, 3, dtype="uint8", codec={"jpeg": 80}), "action": leaf()}
GOALS = {key: leaf(None, dtype="int32", max_length=9) for key in ("achieved_goal", "desired_goal")}
TABLES = {
    **{name: queue(signature=signature) for name, signature in SIGNATURES.items()},
    "chat": {"steps": {}, "max_size": 1000, "environment": {"observation": TEXT, "action": TEXT}},
    "frames": {"steps": {}, "max_size": 1000, "environment": CAMERA},
    "frame_pairs": queue(n_step={"steps": 3, "discount": 1}, environment=CAMERA),
    "goals": {"steps": {}, "max_size": 99, "environment": {"observation": GOALS, "action": leaf()}},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_server({"tables": TABLES}, data_dir=tmp_path_factory.mktemp("data")) as server:
        yield server


@pytest.fixture
def replay(server):
    with replaysvc.connect(server.address, 30) as client:
        yield client


def round_trip(replay, table, items, **options):
    replay.clear(table)
    replay.insert(table, items)
    with replay.batches(table, replay.tables()[table].size, **options) as batches:
        return next(batches).data


@few_examples
@given(st.lists(st.text() | st.binary(max_size=300), min_size=1, max_size=20))
def test_any_text_comes_back_as_its_bytes(replay, names):
    assert round_trip(replay, "name", names).tolist() == story.as_bytes(names)


@pytest.mark.parametrize("dtype", [str, "S", object])
def test_text_may_come_in_arrays(replay, dtype):
    items = {"name": np.array(["a"], dtype), "words": np.array([[["b", ""], ["cd", "e"]]], dtype)}
    data = round_trip(replay, "text", items)
    assert (data["name"].tolist(), data["words"].tolist()) == (
        [b"a"],
        [[[b"b", b""], [b"cd", b"e"]]],
    )


tokens = st.lists(st.integers(-(2**31), 2**31 - 1), max_size=5)


@few_examples
@given(st.lists(st.lists(tokens, min_size=2, max_size=2), min_size=1, max_size=6), st.booleans())
def test_any_lists_come_back_and_go_in_again(replay, groups, pad_lists):
    data = {"response": groups, "reward": np.ones((len(groups), 2))}
    longest = max(len(each) for group in groups for each in group)
    for _ in range(2):
        data = round_trip(replay, "groups", data, pad_lists=pad_lists)
        assert story.unpadded(*data["response"]) == groups
        assert data["response"].values.shape == (len(groups), 2, 5 if pad_lists else longest)


def test_lists_may_come_from_any_framework(replay):
    tf, torch = pytest.importorskip("tensorflow"), pytest.importorskip("torch")
    lists = [[1, 2, 3], [4]]
    for group in (
        [np.array(each) for each in lists],
        np.array([np.array(each) for each in lists], object),
        [torch.tensor(each) for each in lists],
        torch.nested.nested_tensor(lists, layout=torch.jagged),
        tf.ragged.constant(lists),
        Ragged([[1, 2, 3, 9, 9, 9], [4, 9, 9, 9, 9, 9]], [3, 1]),
    ):
        data = round_trip(replay, "groups", {"response": [group], "reward": [[0, 0]]})
        assert story.unpadded(*data["response"]) == [lists]


def group(response):
    return {"response": [response], "reward": [[0, 0]]}


@pytest.mark.parametrize(
    ("table", "items", "message"),
    [
        ("name", [5], "is a int, expected str or bytes"),
        ("name", [None], "is None, expected str or bytes"),
        ("name", "one", "has a str where a list or an array is expected"),
        ("name", ["\ud800"], "is not valid text"),
        ("name", [b"x" * (limits.MAX_TEXT_BYTES + 1)], "the limit is 16 MiB"),
        ("text", {"name": ["a"], "words": [[["b"]]]}, "1 entries in dimension 2, expected 2"),
        (
            "groups",
            group([[1], [2] * 6]),
            r"\['response'\]\[0\]\[1\] has 6 entries, but max_length is 5",
        ),
        ("groups", group([[1]]), "1 entries in dimension 1, expected 2"),
        ("groups", group([1, 2]), "is one number, expected a list"),
        ("groups", group([[1.5], []]), "not a whole number"),
        ("groups", group([[2**31], []]), "overflows int32"),
        ("groups", group(["a", "b"]), "is a str, expected numbers"),
        ("groups", group(Ragged([[1], [2]], [1, 2])), "length 2, expected a count from 0 to 1"),
        ("groups", group(Ragged([[1], [2]], [1])), r"2 lists, but lengths of shape \(1,\)"),
        ("groups", {"response": [[[], []]], "reward": np.ones((2, 2))}, r"expected \(1, 2\)"),
        ("rgb", np.full((1, 16, 24, 3), 0.5), "not a whole number"),
        ("rgb", np.ones((1, 24, 16, 3), np.uint8), r"expected \(1, 16, 24, 3\)"),
        ("open", {"prompt": [[1, 2]], "response": [[1, 2]], "mask": [[0, 1]]}, "not show padding"),
        ("open", {"prompt": [[1, 2]], "response": [[1]], "mask": [[1, 1]]}, "mask has shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_value_is_named_and_nothing_is_written(replay, table, items, message):
    replay.clear(table)
    with pytest.raises(SpecError, match=message):
        replay.insert(table, items)
    assert replay.tables()[table].size == 0


def test_a_refused_step_changes_nothing(replay):
    replay.clear("chat")
    with replay.adder("chat") as adder:
        adder.add_first(dm_env.restart("hello"))
        with pytest.raises(SpecError, match="observation is a float, expected str or bytes"):
            adder.add("lost", dm_env.transition(0, 1.5))
        adder.add("kept", dm_env.termination(0, np.str_("bye")))
    with replay.batches("chat", 1) as batches:
        observation, action, _, _, after, _ = next(batches).data
    assert [*observation, *action, *after] == [b"hello", b"kept", b"bye"]


def test_an_adder_does_not_hoard_long_texts(server):
    gc.collect()  # a reader's copy of the table would count too
    replay = replaysvc.connect(server.address, 30)
    tracemalloc.start()
    try:
        with replay.adder("chat", max_in_flight_bytes=8 << 20) as adder:
            adder.add_first(dm_env.restart(""))
            for step in range(1500):
                adder.add("", dm_env.transition(0, b"%99999d" % step))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 100e6  # of the 150 MB that it was given
    with replay.batches("chat", 4) as batches:
        data = next(batches).data
    assert [int(x) + 1 for x in data.observation] == [int(x) for x in data.next_observation]
    replay.clear("chat")


def test_lists_are_stored_without_padding(replay):
    replay.insert("long", [np.arange(100_000), *[[1]] * 99])
    with replaysvc.open_checkpoint(replay.checkpoint()) as saved:
        assert 400_000 < saved.contents("long").stored_bytes < 420_000


def test_a_mask_that_fits_only_one_column_is_refused(replay):
    replay.clear("open")
    for response in ([1] * 2, [1] * 6):
        replay.insert("open", {"prompt": [[1] * 6], "response": [response]})
    with replay.batches("open", 1, mask=True) as batches:
        with pytest.raises(SpecError, match=r"\['prompt'\] of 6 rows and its \['response'\] of 2"):
            next(batches)
        assert next(batches).data["mask"].sum() == 6


def rows_of_each(replay, table, key):
    with replay.batches(table, 1) as batches:
        return [next(batches).data[key][0].tolist() for _ in range(replay.tables()[table].size)]


def test_insert_takes_the_padding_off_a_signature_tables_items(replay):
    replay.clear("open")
    for rows in ([7, 0], [], [1, 2, 3, 4]):
        replay.insert("open", {"prompt": [rows], "response": [rows]})
    with replay.batches("open", 3, mask=True) as batches:
        padded = next(batches).data
    replay.insert("open", padded)
    assert rows_of_each(replay, "open", "response") == [[7, 0], [], [1, 2, 3, 4]]


def test_a_signatures_own_mask_is_kept_and_says_nothing_of_lengths(replay):
    replay.clear("own_mask")
    items = {"tokens": [[5, 6, 7, 0], [5, 0, 0, 0]], "mask": [[0, 1, 0, 0], [1, 1, 0, 0]]}
    for batch in (items, {key: rows[:1] for key, rows in items.items()}):
        with pytest.raises(SpecError, match="item 0 ends in zeros, which may be padding"):
            replay.insert("own_mask", batch)
    replay.insert("own_mask", items, lengths=[4, 3])
    assert rows_of_each(replay, "own_mask", "tokens") == [[5, 6, 7, 0], [5, 0, 0]]
    replay.insert("own_mask", items, lengths=3)
    with replay.batches("own_mask", 2, mask=True) as batches:
        assert next(batches).data["mask"].tolist() == [[0, 1, 0], [1, 1, 0]]


TWO_ROWS = {"prompt": [[1, 2], [3, 4]], "response": [[5, 6], [7, 8]]}


@pytest.mark.parametrize(
    ("table", "items", "lengths", "message"),
    [
        ("open", {**TWO_ROWS, "response": [[5, 6], [7, 0]]}, None, "item 1 ends in zeros"),
        ("open", TWO_ROWS, [1, 3], "item 1 has a length of 3, expected 0 to 2"),
        ("open", TWO_ROWS, [1, 1.5], "lengths holds 1.5"),
        ("open", TWO_ROWS, [1, 1, 1], r"lengths has shape \(3,\), expected \(2,\)"),
        ("open", {**TWO_ROWS, "mask": [[1, 1], [1, 0]]}, 2, "mask of item 1 disagree"),
        ("open", {**TWO_ROWS, "prompt": [[1], [3]]}, 1, "one length cannot fit"),
        ("name", ["a"], 1, "these have a fixed one"),
    ],
)
def test_insert_knows_each_length_or_refuses(replay, table, items, lengths, message):
    replay.clear(table)
    with pytest.raises(SpecError, match=message):
        replay.insert(table, items, lengths=lengths)
    assert replay.tables()[table].size == 0


@pytest.mark.parametrize("table", IMAGES)
def test_an_image_of_any_layout_comes_back_nearly_the_same(replay, table):
    shape = (3, *IMAGES[table])
    steps = [3 if size > 4 else 20 for size in shape]
    images = np.tensordot(steps, np.indices(shape), 1).astype(np.uint8)
    images[0] = 0
    found = round_trip(replay, table, images)
    assert found.shape == shape and not found[0].any()
    assert np.abs(found.astype(int) - images).max() <= 5


def test_a_frame_is_encoded_once_and_decoded_only_if_delivered(replay, monkeypatch):
    calls = []

    def count(name):
        function = getattr(simplejpeg, name)
        monkeypatch.setattr(
            simplejpeg, name, lambda *a, **k: calls.append(name) or function(*a, **k)
        )

    count("encode_jpeg")
    count("decode_jpeg")
    with replay.adder(["frames", "frame_pairs"]) as adder:
        adder.add_first(dm_env.restart(np.full((64, 64, 3), 1, np.uint8)))
        for step in range(2, 101):
            adder.add(step - 1, dm_env.transition(0, np.full((64, 64, 3), step, np.uint8)))
    assert calls == ["encode_jpeg"] * 100
    view = views.Window(16, "skip", first_row_only=["observation"])
    with replay.batches("frames", 8, view=view, read_ahead=0) as batches:
        data = next(batches).data
    assert calls[100:] == ["decode_jpeg"] * 8
    assert np.abs(data.observation[:, 0, 0, 0] - data.action[:, 0]).max() <= 1


def write_raw(server, table, strings):
    """As another writer, which goes by the stored signature and not by the declaration."""
    import reverb

    with reverb.Client(server.address).trajectory_writer(1) as writer:
        for string in strings:
            writer.append(np.array(string, object))
            writer.create_item(table, 1, writer.history[-1])


def jpeg(height, width):
    return simplejpeg.encode_jpeg(np.full((height, width, 3), 99, np.uint8))


@pytest.mark.reverb
@pytest.mark.parametrize(
    ("table", "good", "bad", "message"),
    [
        ("rgb", jpeg(16, 24), jpeg(24, 16), "not a JPEG of the declared size: it is 24x16"),
        ("planar", jpeg(16, 24), jpeg(800, 800), "it is 800x800"),
        ("rgb", jpeg(16, 24), jpeg(16, 24)[:-9], "not a JPEG"),
        ("rgb", jpeg(16, 24), b"PNG", "not a JPEG"),
        ("long", b"c\0\0\0", b"abc", r"is not int32\[up to 100000\]"),
        ("long", b"c\0\0\0", b"abcd" * 100_001, r"is not int32\[up to 100000\]"),
    ],
    ids=range(6),
)
def test_a_wrong_stored_string_spoils_only_its_item(server, replay, table, good, bad, message):
    replay.clear(table)
    write_raw(server, table, [good, bad, good])
    with replay.batches(table, 2) as batches:
        with pytest.raises(SpecError, match=rf"item \d+ is left out: .*{message}"):
            next(batches)
        data = next(batches).data
    assert np.all(getattr(data, "values", data) == 99)


@pytest.mark.reverb
def test_stock_reverb_reads_our_text(server, replay):
    import reverb

    replay.clear("name")
    replay.insert("name", ["é" * 200, ""])
    samples = reverb.Client(server.address).sample("name", 2, emit_timesteps=False)
    assert [sample.data[0].item() for sample in samples] == ["é".encode() * 200, b""]


def test_threads_share_a_reader_of_images(replay):
    replay.clear("rgb")
    replay.insert("rgb", np.broadcast_to(np.arange(200)[:, None, None, None], (200, 16, 24, 3)))
    found = []
    with replay.batches("rgb", 10) as batches:
        take = lambda: found.extend([next(batches).data for _ in range(10)])  # noqa: E731
        threads = [threading.Thread(target=take) for _ in range(2)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
    assert np.abs(np.sort(np.concatenate(found)[:, 0, 0, 0]) - np.arange(200)).max() <= 1


def test_without_the_library_the_extra_is_named(replay, monkeypatch):
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    with pytest.raises(SpecError, match=r"pip install 'replaysvc\[jpeg\]'"):
        replay.batches("frames", 1)


def test_hindsight_relabels_lists(replay):
    def seen(t):
        return {"achieved_goal": [t] * t, "desired_goal": [-1]}

    with replay.adder("goals") as adder:
        adder.add_first(dm_env.restart(seen(0)))
        for t in range(1, 7):
            adder.add(0, dm_env.transition(0, seen(t)))
    view = views.Hindsight(lambda achieved, goal: goal.lengths - achieved.lengths, share=1)
    with replay.batches("goals", 64, view=view) as batches:
        data = next(batches).data
    goals, lengths = data.observation["desired_goal"]
    assert np.array_equal(goals[:, 0], lengths) and data.reward.max() > 0
    assert np.array_equal(data.reward, lengths - data.next_observation["achieved_goal"].lengths)


def test_a_list_of_bytes_is_not_scaled_as_an_image():
    from replaysvc.batches.images import map_images

    ones = np.ones((2, 4, 4), np.uint8)
    data = {"observation": {"image": ones, "bytes": Ragged(ones.copy(), np.full((2, 4), 4))}}
    scaled = map_images(lambda x: x / 2, replaysvc.ReplaySample((), data), np.uint8).data
    assert scaled["observation"]["image"].max() == 0.5
    assert scaled["observation"]["bytes"].values.dtype == np.uint8


def test_the_first_stored_format_still_opens():
    with replaysvc.open_checkpoint(Path(__file__).parent / "format_1") as saved:
        for table in ("steps", "episodes"):
            (sample,) = saved.batches(table, 10)
            story.assert_true_to_numbers(sample.data)
            assert sample.data.action["number"].sum() == 1 + 2 + 3
