"""A state that is kept for the first row only, and is as wide as its window is long."""

import pickle

import dm_env
import numpy as np
import pytest
import tree

import replaysvc
from replaysvc import datasets, testing
from tests.harness import running_server
from tests.model import leaf

ROWS, BATCH = 4, 4
KIND = {"length": ROWS, "period": 1, "pad_start": 1, "first_row_only": ["state"]}
CONFIG = {
    "environment": {"observation": leaf(), "action": leaf(dtype="int32")},
    "extras": {"state": leaf(ROWS), "log_prob": leaf()},
    "tables": {
        "padded": {"sequence": KIND, "max_size": 99},
        "other": {"sequence": KIND, "max_size": 99},
        "open": {"sequence": {**KIND, "end_of_episode": "truncate"}, "max_size": 99},
        "copies": {"sequence": KIND, "max_size": 99},
    },
}
MIXTURE = {"padded": 0.5, "other": 0.5}
READS = [
    ("padded", {}),
    ("open", {}),
    ("open", {"pad_to": ROWS}),
    (MIXTURE, {}),
    ("padded", {"extras": ["state"]}),
]


@pytest.fixture(scope="module")
def replay(tmp_path_factory):
    """The state of the step from observation n is n, n + 1, n + 2 and n + 3."""
    with (
        running_server(CONFIG, data_dir=tmp_path_factory.mktemp("data")) as server,
        replaysvc.connect(server.address, 60) as client,
    ):
        with client.adder(["padded", "other", "open"]) as adder:
            adder.add_first(dm_env.restart(1))
            for n in range(1, 9):
                make = dm_env.termination if n == 8 else dm_env.transition
                adder.add(1, make(1.0, n + 1), {"state": n + np.arange(ROWS), "log_prob": -1})
        yield client


def helpers(data):
    """The state, and the shapes of what else each helper keeps of the extras."""
    state, burn_in, rest = datasets.split_burn_in(data, 1, "state")
    made = (
        datasets.one_step_transitions(data),
        datasets.sarsa_transitions(data),
        datasets.n_step_transitions(data, 2, 0.5),
        datasets.one_step_transitions(rest),
    )
    assert not any("state" in each.extras for each in (burn_in, rest, *(x for x, _ in made)))
    return state, data.observation


def check(result):
    state, observations = map(np.asarray, result)
    first = np.where(observations[:, 0], observations[:, 0], observations[:, 1])
    np.testing.assert_array_equal(state, first[:, None] + np.arange(ROWS))


@pytest.mark.parametrize(("table", "options"), READS)
def test_numpy(replay, table, options):
    with replay.batches(table, BATCH, **options) as batches:
        data = next(batches).data
    for copy in (data, pickle.loads(pickle.dumps(data)), tree.map_structure(np.copy, data)):
        check(helpers(copy))


def test_peek_checkpoints_and_insert(replay):
    check(helpers(replay.peek("padded", BATCH)))
    with replaysvc.open_checkpoint(replay.checkpoint()) as saved:
        data = next(saved.batches("padded", BATCH, extras=["state", "log_prob"], seed=0)).data
        check(helpers(data))
        check(helpers(next(iter(saved.dataset("open", BATCH))).data))
        assert saved.statistics("padded").extras["state"].minimum.tolist() == [1, 2, 3, 4]
    replay.insert("copies", data)
    with replay.batches("copies", BATCH) as batches:
        check(helpers(next(batches).data))


def test_fakes():
    data = next(testing.fake_batches(CONFIG, "padded", 64)).data
    assert np.array_equal(helpers(data)[0], data.extras["state"])
    # A padded start comes before an episode's first row, and an action follows each burn-in.
    assert np.array_equal(data.start_of_episode[:, 1], ~data.extras["mask"][:, 0])
    assert 0 < data.start_of_episode.sum() == data.start_of_episode[:, 1].sum() < 64
    assert datasets.valid_transitions(data)[:, 1].all()
    data = next(iter(testing.fake_dataset(CONFIG, "padded", BATCH))).data
    assert np.array_equal(helpers(data)[0], data.extras["state"])


def test_tensorflow(replay):
    import tensorflow as tf

    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    make = datasets.make_reverb_dataset
    sources = [
        *(replay.dataset(table, BATCH, **options) for table, options in READS),
        replay.dataset("padded", BATCH, device="CPU:0"),
        replay.distributed_dataset(strategy, "padded", BATCH),
        make(replay, BATCH, 2, MIXTURE, extras=["state"]),
        make(replay, BATCH, table="open", postprocess=lambda sample: sample),
        make(replay, table="padded").batch(BATCH),
    ]
    for dataset in sources:
        check(helpers(next(iter(dataset)).data))
    for dataset in (sources[1], sources[6], sources[7]):  # tracing takes long
        check(tf.function(lambda it: helpers(next(it).data), autograph=False)(iter(dataset)))
    data = next(iter(sources[0])).data
    check(tf.function(helpers, jit_compile=True)(data))
    check(helpers(tf.function(lambda same: same)(data)))
    check(strategy.run(helpers, (data,)))
    check(helpers(next(sources[0].as_numpy_iterator()).data))
    check(next(iter(sources[0].map(lambda sample: helpers(sample.data)))))


def test_jax(replay):
    import jax

    with replay.jax_batches(MIXTURE, BATCH) as batches:
        data = next(batches).data
    check(jax.jit(helpers)(data))
    check(helpers(jax.jit(lambda same: same)(data)))


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_data_loader(replay, workers):
    torch = pytest.importorskip("torch")

    options = {"num_workers": 1, "multiprocessing_context": "spawn"} if workers else {}
    dataset = replay.torch_dataset("padded", BATCH)
    check(helpers(next(iter(torch.utils.data.DataLoader(dataset, None, **options))).data))
