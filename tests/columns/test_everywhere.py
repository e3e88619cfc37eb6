"""Text, lists and JPEG together, in every kind of table and view, and through every reader."""

import numpy as np
import pytest
import tree

import replaysvc
from replaysvc import Ragged, adders, datasets, testing, views
from tests.columns import story
from tests.columns.story import assert_true_to_numbers
from tests.harness import running_server

KINDS = {
    "steps": {"steps": {}},
    "n_step": {"n_step": {"steps": 2, "discount": 0.5}},
    "padded": {"sequence": {"length": 4, "period": 3, "mask": True}},
    "truncated": {"sequence": {"length": 4, "period": 4, "end_of_episode": "truncate"}},
    "continued": {"sequence": {"length": 5, "period": 2, "end_of_episode": "continue"}},
    "once": {"sequence": {"length": 3, "period": 2, "first_row_only": ["number", "words"]}},
    "episodes": {"episode": {"max_length": 20}},
}
TABLES = {
    f"{prefix}{name}": {**kind, "max_size": 1000}
    for name, kind in KINDS.items()
    for prefix in ("", "other_")
}
CONFIG = replaysvc.Config(environment=story.ENVIRONMENT, extras=story.EXTRAS, tables=TABLES)
VIEWS = [
    views.NStep(3, 0.9),
    views.Window(4),
    views.Window(3, "continue"),
    views.Window(4, "skip", first_row_only=["observation"]),
]
READINGS = [(name, None) for name in KINDS]
READINGS += [(name, view) for name in ("steps", "episodes") for view in VIEWS]
EPISODES = {1: 7, 101: 1, 201: 12}  # by first row, the steps


@pytest.fixture(scope="module")
def replay(tmp_path_factory):
    with running_server(CONFIG, data_dir=tmp_path_factory.mktemp("data")) as server:
        replay = replaysvc.connect(server.address, 30)
        with replay.adder(list(KINDS)) as adder:
            for first, steps in EPISODES.items():
                story.play(adder, first, steps)
        yield replay


@pytest.fixture(scope="module")
def saved(replay):
    with replaysvc.open_checkpoint(replay.checkpoint()) as saved:
        yield saved


def first_data(batches):
    with batches:
        return next(batches).data


@pytest.mark.parametrize(("table", "view"), READINGS)
def test_live_saved_and_fake_batches(replay, saved, table, view):
    for pad_lists in (False, True):
        options = {"view": view, "pad_lists": pad_lists}
        live = first_data(replay.batches(table, 16, **options))
        stored = [sample.data for sample in saved.batches(table, 2, **options)]
        for data in (live, *stored):
            assert_true_to_numbers(data)
            values, lengths = data.observation["tokens"]
            assert values.shape[-1] == (8 if pad_lists else lengths.max())
        fake = next(testing.fake_batches(CONFIG, table, 16, **options)).data
        for data in (live, fake):
            testing.assert_matches(data, CONFIG, table, 16, **options)
        assert story.unpadded(*fake.action["points"]) and story.unpadded(*fake.extras["words"])


def test_a_pass_gives_every_step_and_filters_lists(saved):
    samples = saved.batches("steps", 3, seed=1, where=lambda x: x.data.action["number"] % 2 == 1)
    batches = [sample.data for sample in samples]
    for data in batches:
        assert_true_to_numbers(data)
    odd = [n for first, steps in EPISODES.items() for n in range(first, first + steps, 2)]
    assert sorted(n for data in batches for n in data.action["number"]) == odd


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_a_vector_adder(replay, mode):
    tables = [f"other_{name}" for name in KINDS]
    for table in tables:
        replay.clear(table)
    rows, ended = np.array([1, 301, 601]), np.zeros(3, bool)
    with replay.vector_adder(tables, 3, autoreset_mode=mode) as adder:
        adder.add_first(story.together([story.observation(n) for n in rows.tolist()]))
        for _ in range(14):
            actions, extras = (
                story.together(list(map(make, rows.tolist())))
                for make in (story.action, story.extras)
            )
            resets = ended & (mode == "next_step")
            for env in np.flatnonzero(resets):  # this action is ignored
                actions["say"][env] = actions["points"][env] = None
            rows, ended = rows + 1, (rows % 7 == 5) & ~resets
            info = {"final_obs": list(map(story.observation, rows.tolist()))}
            rows = rows + ended * (mode == "same_step")
            observations = story.together(list(map(story.observation, rows.tolist())))
            adder.add(actions, observations, np.ones(3), ended, [False] * 3, info, extras=extras)
    for table in tables:
        assert_true_to_numbers(first_data(replay.batches(table, 16)))
    data = first_data(replay.batches("other_steps", 64))
    assert np.array_equal(data.next_observation["number"], data.observation["number"] + 1)


@pytest.mark.parametrize("table", list(KINDS)[1:])
def test_insert_takes_back_what_was_read(replay, saved, table):
    replay.clear(f"other_{table}")
    is_open = table in ("truncated", "episodes")
    (sample,) = saved.batches(table, 1000, mask=is_open)
    replay.insert(f"other_{table}", sample.data)
    data = first_data(replay.batches(f"other_{table}", 32, mask=is_open))
    assert_true_to_numbers(data)
    if is_open:
        assert np.array_equal(data.extras["mask"], data.observation["number"] > 0)


def test_tables_mix(replay):
    assert_true_to_numbers(first_data(replay.batches({"steps": 1, "n_step": 1}, 2)))


def test_priority_functions_get_decoded_items(replay):
    items, blocks = [], []
    priority = {
        "other_n_step": lambda item: items.append(item) or 1,
        "other_episodes": adders.BlockPriority(lambda block: blocks.append(block) or [1]),
    }
    with replay.adder(list(priority), priority=priority) as adder:
        story.play(adder, 1, 3)
    assert (len(items), len(blocks)) == (4, 1)
    for data in items + blocks:
        assert_true_to_numbers(data)


def test_statistics_count_the_entries_of_lists(saved):
    rows = [n for first, steps in EPISODES.items() for n in range(first, first + steps + 1)]
    tokens = [token for n in rows for token in story.observation(n)["tokens"]]
    found = saved.statistics("episodes")
    assert found.observation["tokens"].count == len(tokens)
    assert found.observation["tokens"].mean == pytest.approx(np.mean(tokens))
    assert found.action["points"].minimum.tolist() == [1, 1, 1]
    assert found.observation["camera"].mean.shape == (story.HEIGHT, story.WIDTH, 3)
    assert found.observation["mission"] is found.extras["words"] is None


def as_numpy(data):
    def array(node):
        if isinstance(node, list):
            return np.array(node, object)
        return np.asarray(node) if hasattr(node, "shape") else None

    return tree.traverse(array, data)


def first_of(framework, replay, table, **options):
    pytest.importorskip(framework)
    reader = {"tensorflow": "dataset", "jax": "jax_batches", "torch": "torch_dataset"}[framework]
    return next(iter(getattr(replay, reader)(table, 8, **options))).data


@pytest.mark.parametrize("framework", ["tensorflow", "jax", "torch"])
def test_each_framework_reads_and_inserts(replay, framework):
    for table in ("steps", "n_step", "padded"):
        data = first_of(framework, replay, table, pad_lists=table == "n_step")
        tokens = data.observation["tokens"]
        assert isinstance(tokens, Ragged) and not isinstance(tokens.values, np.ndarray)
        assert_true_to_numbers(as_numpy(data))
    replay.clear("other_padded")
    replay.insert("other_padded", data)
    assert_true_to_numbers(first_data(replay.batches("other_padded", 8)))


@pytest.mark.parametrize("framework", ["tensorflow", "jax", "torch"])
def test_transitions_are_made_of_such_sequences(replay, framework):
    sequences = first_of(framework, replay, "truncated")
    made, valid = as_numpy(datasets.n_step_transitions(sequences, 2, 0.5))
    assert np.array_equal(
        valid, made.action["number"] * np.asarray(sequences.observation["number"])[:, 1:] > 0
    )
    assert_true_to_numbers(made)


def test_tf_data_has_static_shapes_on_request(replay, saved):
    tf = pytest.importorskip("tensorflow")
    for source in (replay, saved):
        loose = source.dataset("steps", 4).element_spec.data.action
        static = source.dataset("steps", 4, pad_lists=True)
        assert loose["say"].dtype == tf.string
        assert loose["points"].values.shape[1:].as_list() == [2, None, 3]
        assert static.element_spec.data.action["points"].values.shape[1:].as_list() == [2, 4, 3]
        assert_true_to_numbers(as_numpy(next(iter(static)).data))
    fake = testing.fake_dataset(CONFIG, "episodes", 4)
    assert fake.element_spec == replay.dataset("episodes", 4).element_spec
    testing.assert_matches(next(iter(fake)), CONFIG, "episodes", 4)


@pytest.mark.parametrize("table", ["n_step", "episodes"])
def test_acmes_dataset_gives_single_items_unpadded(replay, table):
    pytest.importorskip("tensorflow")
    for sample in datasets.make_reverb_dataset(replay, table=table).take(6):
        data = as_numpy(sample.data)
        assert_true_to_numbers(data)
        values, lengths = data.observation["tokens"]
        assert data.observation["number"].all() and values.shape[-1] == lengths.max()
    batched = datasets.make_reverb_dataset(replay, 4, table=table, postprocess=lambda x: x)
    assert_true_to_numbers(as_numpy(next(iter(batched)).data))
