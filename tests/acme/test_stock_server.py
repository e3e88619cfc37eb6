"""Our clients against a stock Reverb server, with data that Acme and Reverb's writers wrote."""

import functools
import itertools
import pathlib

import numpy as np
import pytest
import reverb
import tensorflow as tf
import tree
from acme.adders import reverb as acme_adders
from acme.datasets import make_reverb_dataset as acme_dataset

import replaysvc
from replaysvc.datasets import make_reverb_dataset
from tests.acme import stock
from tests.acme.stock import EXTRAS, SPEC, assert_same, unbatched
from tests.acme_setup import acme_client

pytestmark = pytest.mark.reverb

TABLE = "priority_table"
CLIENTS = [str, replaysvc.connect, reverb.Client]
PLAYED = stock.episodes([7, 2, 5], extras=EXTRAS)
TRUNCATE = {"end_of_episode_behavior": acme_adders.EndBehavior.TRUNCATE}
# An adder of Acme's, its arguments, and those of its signature.
WRITERS = {
    "transitions": (acme_adders.NStepTransitionAdder, {"n_step": 3, "discount": 0.5}, ()),
    "padded": (acme_adders.SequenceAdder, {"sequence_length": 4, "period": 2}, (4,)),
    "truncated": (acme_adders.SequenceAdder, {"sequence_length": 4, "period": 3, **TRUNCATE}, ()),
    "episodes": (acme_adders.EpisodeAdder, {"max_sequence_length": 9}, ()),
}


def padded(items):
    """Flat items as flat columns, with zeros up to the longest."""

    def column(rows):
        shape = np.max([row.shape for row in rows], axis=0).astype(int)
        out = np.full((len(rows), *shape), b"" if rows[0].dtype == object else 0, rows[0].dtype)
        for index, row in enumerate(rows):
            out[(index, *map(slice, row.shape), ...)] = row
        return out

    return [column([np.asarray(row) for row in rows]) for rows in zip(*items, strict=True)]


def read_batches(address, size, expect=None):
    with replaysvc.connect(address, timeout=30) as replay:
        batches = replay.batches(TABLE, size, expect=expect)
        try:
            return next(batches)
        finally:
            batches.close()


def read_dataset(address, size):
    return next(make_reverb_dataset(address, size).as_numpy_iterator())


def read_postprocessed(address, size):
    dataset = make_reverb_dataset(address, size, postprocess=lambda sample: sample)
    return next(dataset.as_numpy_iterator())


READERS = [read_batches, read_dataset, read_postprocessed]


def assert_reads_like_reverb(read, signature, write):
    """`write(address, table)` fills two queues; we read one, and Reverb's client the other."""
    with stock.stock_server(stock.queue(TABLE, signature), stock.queue("copy")) as address:
        write(address, TABLE)
        write(address, "copy")
        priorities, items = zip(*stock.drain(address, "copy"), strict=True)
        sample = read(address, len(items))
    assert_same(tree.flatten(sample.data), padded(items))
    assert_same(sample.info.priority, np.array(priorities))
    if signature is not None:
        tree.assert_same_structure(sample.data, signature)


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("kind", WRITERS)
def test_reads_what_acme_wrote(kind, read):
    cls, arguments, length = WRITERS[kind]

    def write(address, table):
        fns = {table: lambda item: float(np.sum(item.reward))}
        stock.play(cls(acme_client(address), **arguments, priority_fns=fns), PLAYED)

    assert_reads_like_reverb(read, cls.signature(SPEC, EXTRAS, *length), write)


def test_reads_a_table_without_a_signature_given_a_spec():
    def write(address, table):
        adder = acme_adders.NStepTransitionAdder(
            acme_client(address), 2, 0.5, priority_fns={table: None}
        )
        stock.play(adder, PLAYED)

    expect = acme_adders.NStepTransitionAdder.signature(SPEC, EXTRAS)
    assert_reads_like_reverb(functools.partial(read_batches, expect=expect), None, write)


@pytest.mark.parametrize("read", READERS)
def test_a_table_without_a_signature_is_named_as_the_cause(read):
    with (
        stock.stock_server(stock.queue(TABLE)) as address,
        pytest.raises(replaysvc.SpecError, match="'priority_table' has no signature"),
    ):
        read(address, 1)


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("chunk_length", [1, 3])
def test_reads_strings_and_columns_of_different_lengths(read, chunk_length):
    signature = {
        "count": tf.TensorSpec((None, 2), tf.int64),
        "half": tf.TensorSpec((2,), tf.float16),
        "name": tf.TensorSpec((), tf.string),
        "words": tf.TensorSpec((None, 2), tf.string),
    }

    def write(address, table):
        with reverb.Client(address).trajectory_writer(6) as writer:
            for t in range(6):
                step = {
                    "count": np.array([t, -t]),
                    "half": np.array(t / 2, np.float16),
                    "name": f"step {t}",
                    "words": np.array([b"", "é\0".encode() * 70 * t + b"."], object),
                }
                if t == 0:
                    for key in step:
                        writer.configure(
                            (key,), num_keep_alive_refs=6, max_chunk_length=chunk_length
                        )
                writer.append(step)
                if t:
                    rows = {"count": slice(None), "half": slice(-2, None), "name": -1}
                    rows["words"] = slice(None, None, 2)
                    writer.create_item(table, t, {k: writer.history[k][i] for k, i in rows.items()})

    assert_reads_like_reverb(read, signature, write)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16", "int32", "int64", "float32"])
def test_reads_delta_encoded_chunks(dtype):
    steps = np.random.default_rng(0).integers(-(2**62), 2**62, (8, 3, 2)).astype(dtype)
    with stock.stock_server(stock.queue(TABLE)) as address:
        with reverb.Client(address).writer(4, delta_encoded=True, chunk_length=4) as writer:
            for t, step in enumerate(steps):
                writer.append([step, step[0, 0]])
                if t >= 2:
                    writer.create_item(TABLE, 3, 1.0)
        expect = (tf.TensorSpec((3, 3, 2), dtype), tf.TensorSpec((3,), dtype))
        grid, point = read_batches(address, 6, expect).data
    windows = np.stack([steps[t : t + 3] for t in range(6)])
    assert_same([grid, point], [windows, windows[:, :, 0, 0]])


@pytest.fixture
def transitions(tmp_path):
    """The address of a prioritized table that Acme filled with 14 transitions."""
    signature = acme_adders.NStepTransitionAdder.signature(SPEC, EXTRAS)
    with stock.stock_server(stock.prioritized(TABLE, signature), folder=tmp_path) as address:
        stock.play(acme_adders.NStepTransitionAdder(acme_client(address), 1, 0.5), PLAYED)
        yield address


def priorities(address, table=TABLE):
    samples = reverb.Client(address).sample(table, 600, emit_timesteps=False)
    return {sample.info.key: sample.info.priority for sample in samples}


@pytest.mark.parametrize(("client", "batch_size"), list(zip(CLIENTS, [None, 4, 1], strict=True)))
def test_dataset_has_acmes_element_spec(transitions, client, batch_size):
    ours = make_reverb_dataset(client(transitions), batch_size, 2)
    theirs = acme_dataset(transitions, batch_size, 2, num_parallel_calls=1)
    tf.nest.assert_same_structure(ours.element_spec, theirs.element_spec)
    assert tree.flatten(ours.element_spec) == tree.flatten(theirs.element_spec)
    for sample in itertools.islice(ours.as_numpy_iterator(), 2):
        assert set(np.ravel(sample.info.key).tolist()) <= set(priorities(transitions))


def test_updates_priorities_as_reverbs_clients_do(transitions):
    first, second, third, fourth, *_ = expected = priorities(transitions)
    with replaysvc.connect(transitions) as replay:
        replay.mutate_priorities(TABLE, {np.uint64(first): np.float32(2)}, deletes=[second])
        replay.update_priorities(TABLE, np.array([third], np.uint64), [3.0])

        @tf.function
        def in_graph(keys, values):
            replay.update_priorities(table=TABLE, keys=keys, priorities=values)

        in_graph(tf.constant([fourth], tf.uint64), tf.constant([4.0], tf.float64))
    del expected[second]
    assert priorities(transitions) == {**expected, first: 2, third: 3, fourth: 4}


def test_checkpoint_is_one_that_reverb_restores(transitions, tmp_path):
    with replaysvc.connect(transitions) as replay:
        replay.update_priorities(TABLE, list(priorities(transitions))[:1], [2.0])
        path = pathlib.Path(replay.checkpoint())
    assert path.parent == tmp_path
    with stock.stock_server(stock.prioritized(TABLE), folder=tmp_path) as restored:
        assert sorted(priorities(restored).values()) == [1.0] * 13 + [2.0]


def test_table_info_is_what_reverb_reports(transitions):
    assert len(unbatched(read_batches(transitions, 3))) == 3
    ours, theirs = (
        replaysvc.connect(transitions).tables()[TABLE],
        reverb.Client(transitions).server_info()[TABLE],
    )
    assert (ours.size, ours.max_size, ours.episodes) == (14, theirs.max_size, theirs.num_episodes)


def test_mixes_tables_by_weight():
    signature = tf.TensorSpec((), tf.int64)
    tables = [stock.prioritized(name, signature) for name in ("zero", "one", "unused")]
    with stock.stock_server(*tables) as address:
        with reverb.Client(address).trajectory_writer(1) as writer:
            for value, table in enumerate(["zero", "one"]):
                writer.append([value])
                writer.create_item(table, 1.0, writer.history[0][-1])
        dataset = make_reverb_dataset(address, 400, table={"zero": 1, "one": 3, "unused": 0})
        assert next(dataset.as_numpy_iterator()).data.mean() == pytest.approx(0.75, abs=0.12)
