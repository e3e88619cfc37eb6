"""The fast paths for large and shared columns, on what a real server sends."""

import queue

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

import replaysvc
from replaysvc import ReplayError, SpecError
from replaysvc.datasets.item_tables.batching import Batcher
from replaysvc.wire.codec.responses import ResponseReader
from replaysvc.wire.generated.reverb_pb2 import SampleRequest, SampleResponse
from replaysvc.wire.rpc.connection import Connection
from replaysvc.wire.rpc.stream import Stream
from tests import model
from tests.harness import running_server
from tests.model import Episode, leaf

LARGE, FRAME = 1200, 600
OBSERVATIONS = {
    "large": (leaf(LARGE), {"size": LARGE}),
    "stacked": (leaf(4, 2, FRAME, dtype="uint8", frame_stack_axis=0), {"size": FRAME, "frames": 4}),
}
KINDS = {
    "transitions": {"n_step": {"steps": 3, "discount": 0.9}},
    "sequences": {"sequence": {"length": 6, "period": 3, "mask": True}},
    "episodes": {"episode": {"max_length": 20}},
}
TABLES = {
    f"{name}_{kind}": {
        **settings,
        "environment": {"observation": observation, "action": leaf(dtype="int32")},
        "max_size": 1000,
    }
    for name, (observation, _) in OBSERVATIONS.items()
    for kind, settings in KINDS.items()
}
EXTRAS = {"state": leaf(2)}


@pytest.fixture(scope="module")
def replay():
    config = {"extras": EXTRAS, "tables": TABLES}
    with running_server(config) as server, replaysvc.connect(server.address, 30) as client:
        rng = np.random.default_rng(0)
        for table in TABLES:
            with client.adder(table) as adder:
                for actions in (1, 5, 13):
                    Episode(rng, actions, **OBSERVATIONS[table.split("_")[0]][1]).play(adder)
        client.address = server.address
        yield client


@pytest.fixture(scope="module")
def responses(replay):
    """For each table, responses of whole samples as the server sent them."""
    found = {}
    for table in TABLES:
        inbox = queue.SimpleQueue()
        stream = Stream(Connection(replay.address), "SampleStream", inbox.put)
        found[table] = []
        for _ in range(20):
            stream.send(SampleRequest(table=table, num_samples=3).SerializeToString())
            response = SampleResponse()
            while sum(entry.end_of_sequence for entry in response.entries) < 3:
                response.MergeFromString(inbox.get(timeout=30))
            found[table].append(response.SerializeToString())
        stream.close()
    return found


def batcher_of(replay, table):
    return Batcher(replay.tables()[table].spec)


def plain(records):
    """Records as comparable values. Damage counts the same wherever it comes to light."""

    def values(record):
        try:
            return "damaged" if isinstance(record, ReplayError) else [*map(bytes, record[5])]
        except ReplayError:
            return "damaged"

    return [(v := values(record), v == "damaged" or repr(record[:5])) for record in records]


@pytest.mark.parametrize("table", TABLES)
def test_plans_give_what_the_general_decoder_gives(replay, responses, table):
    reader = ResponseReader(batcher_of(replay, table).signature)
    for response in responses[table]:
        assert plain(reader.read_fast(response)) == plain(reader.read_general(response))


@settings(max_examples=500)
@given(st.sampled_from(list(TABLES)), st.randoms(use_true_random=True))
def test_on_damaged_bytes_plans_never_differ(replay, responses, table, random):
    signature, sound = batcher_of(replay, table).signature, random.choice(responses[table])
    reader = ResponseReader(signature)
    originals = plain(reader.read(sound))  # so that it has plans to misapply
    # Most bytes are pixels, so the damage is aimed near the start of an item or of a chunk.
    entry = random.choice(SampleResponse.FromString(sound).entries)
    part = random.choice([entry.info, *entry.data]).SerializeToString()
    damaged = bytearray(sound)
    damaged[sound.index(part) + random.randrange(min(len(part), 400))] ^= random.randint(1, 255)
    try:
        records = reader.read(bytes(damaged))
    except ReplayError as error:
        assert "damaged" in str(error)
        return
    try:
        expected = plain(ResponseReader(signature).read_general(bytes(damaged)))
    except DecodeError:  # in a field that the fast path has no use for
        expected = originals[: len(records)]
    assert plain(records) == expected


def test_damage_that_shows_only_on_expanding_names_its_item(replay, responses):
    batcher = batcher_of(replay, "large_transitions")
    response = SampleResponse.FromString(responses["large_transitions"][0])
    entry = response.entries[1]
    tensors = (tensor for chunk in entry.data for tensor in chunk.data.tensors)
    largest = max(tensors, key=lambda tensor: len(tensor.tensor_content))
    largest.tensor_content = largest.tensor_content[:-9]
    records = ResponseReader(batcher.signature).read(response.SerializeToString())
    with pytest.raises(ReplayError, match=f"item {entry.info.item.key} .* damaged"):
        batcher.assemble(records)


@pytest.mark.parametrize("table", TABLES)
def test_memory_is_used_again_only_once_no_array_is_on_it(replay, table):
    # Large enough for several threads to fill.
    with replay.batches(table, 128) as batches:
        views = [next(batches).data.observation[5:, 1] for _ in range(3)]
        copies = [view.copy() for view in views]
        for _ in range(30):
            next(batches)
    assert all(map(np.array_equal, views, copies))


@pytest.mark.parametrize("table", TABLES)
def test_a_large_batch_holds_the_same_items_as_batches_of_one(replay, responses, table):
    batcher = batcher_of(replay, table)
    reader = ResponseReader(batcher.signature)
    records = [record for response in responses[table] * 4 for record in reader.read(response)]
    for row, record in zip(batcher.assemble(records).data.observation, records, strict=True):
        (alone,) = batcher.assemble([record]).data.observation
        assert np.array_equal(row[: len(alone)], alone) and not row[len(alone) :].any()


def test_an_item_that_spoils_a_batch_takes_no_other_with_it():
    table = model.queue(signature={"rows": leaf(None, dtype="int64")})
    with running_server({"tables": {"open": table}}) as server:
        replay = replaysvc.connect(server.address, 30)
        for rows in ([1], [2, 2, 2], [3, 3], [4], [5]):
            replay.insert("open", {"rows": np.array([rows])})
        with replay.batches("open", 2, pad_to=2) as batches:
            with pytest.raises(SpecError, match="3 rows, but pad_to is 2"):
                next(batches)
            rest = [next(batches).data["rows"].tolist() for _ in range(2)]
    assert rest == [[[1, 0], [3, 3]], [[4, 0], [5, 0]]]


def test_a_block_that_several_threads_compress_comes_back_whole():
    environment = {"observation": leaf(30_000), "action": leaf(dtype="int32")}
    table = model.queue(**KINDS["episodes"], environment=environment, extras=EXTRAS)
    episode = Episode(np.random.default_rng(0), 19, size=30_000)
    with running_server({"tables": {"episodes": table}}) as server:
        replay = replaysvc.connect(server.address, 30)
        with replay.adder("episodes") as adder:
            episode.play(adder)
        found = [sample.data for sample in model.drain(replay, "episodes")]
    model.assert_same_items(found, [model.stack(episode.rows(mask=False))])
