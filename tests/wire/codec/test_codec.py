"""The fast encoder and decoder against the general ones, and the decoder against damage."""

import tracemalloc

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from replaysvc import ReplayError
from replaysvc.specs.nests import DTYPE_NAMES, Leaf, dtype_named
from replaysvc.wire.codec import encode, encode_fast, schema
from replaysvc.wire.codec.keys import Keys, counts_of, mixed_keys
from replaysvc.wire.codec.responses import ResponseReader
from replaysvc.wire.generated.reverb_pb2 import InsertRequest, SampleResponse


@st.composite
def blocks(draw):
    """Items of random bytes, and their signature."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    sizes = np.array(draw(st.lists(st.integers(1, 8), min_size=1, max_size=4)))
    count, columns, signature = sizes.sum(), [], []
    for _ in range(draw(st.integers(1, 4))):
        dtype = dtype_named(draw(st.sampled_from(DTYPE_NAMES)))
        rows = draw(st.integers(0, 5))  # 0: squeezed
        shape = (count, rows or 1, *draw(st.lists(st.integers(0, 6), max_size=2)))
        raw = rng.bytes(int(np.prod(shape)) * dtype.itemsize)
        columns.append(encode.Inline(np.frombuffer(raw, dtype).reshape(shape), not rows))
        signature.append(Leaf(tuple(map(int, shape[1:] if rows else shape[2:])), dtype))
    keys = Keys()
    ids = keys.many(len(sizes)), keys.many(len(sizes))
    table = draw(st.text(min_size=1, max_size=200))
    items = encode.Items(table, keys.many(count), rng.random(count) + 1, columns, sizes, *ids)
    return items, tuple(signature)


def response_to(items, **options):
    """What Reverb sends for one sample of each item."""
    request = InsertRequest.FromString(encode.encode_items(items, **options))
    chunks = {chunk.chunk_key: chunk for chunk in request.chunks}
    response = SampleResponse()
    for item in request.items:
        item.times_sampled = 1
        chunk = chunks[item.flat_trajectory.columns[0].chunk_slices[0].chunk_key]
        info = SampleResponse.Info(item=item, probability=0.25, table_size=4)
        response.entries.add(info=info, data=[chunk], end_of_sequence=True)
    return response


def plain(records):
    return [
        record if isinstance(record, ReplayError) else (*record[:5], *map(bytes, record[5]))
        for record in records
    ]


@st.composite
def inline_responses(draw):
    items, signature = draw(blocks())
    return response_to(items).SerializeToString(), signature


@st.composite
def shared_responses(draw):
    """Windows on compressed chunks, many of them equally long: bytes, signature and values."""
    rng, keys = np.random.default_rng(draw(st.integers(0, 2**32))), Keys()
    rows, window = draw(st.integers(1, 4)), draw(st.integers(1, 6))
    width, colours = draw(st.sampled_from([3, 40, 1500])), draw(st.sampled_from([1, 2, 256]))
    values, chunk_keys = rng.integers(colours, size=(8, rows, width), dtype=np.uint8), keys.many(8)
    chunks = [
        InsertRequest.FromString(encode.encode_chunk(key, 1, part)).chunks[0]
        for key, part in zip(chunk_keys.tolist(), values, strict=True)
    ]
    response, windows = SampleResponse(), []
    for start in rng.integers(8 * rows - window + 1, size=5).tolist():
        entry = response.entries.add(end_of_sequence=True)
        item, entry.info.probability, entry.info.table_size = entry.info.item, 0.25, 4
        item.key, item.priority, item.times_sampled = keys.one(), 1, 1
        column = item.flat_trajectory.columns.add()
        for index in range(start // rows, (start + window - 1) // rows + 1):
            first, last = max(0, start - index * rows), min(rows, start + window - index * rows)
            key = chunks[index].chunk_key
            column.chunk_slices.add(chunk_key=key, offset=first, length=last - first)
            entry.data.append(chunks[index])
        windows.append(values.reshape(-1, width)[start : start + window].tobytes())
    return response.SerializeToString(), Leaf((window, width), values.dtype), windows


REFUSED = repr(None)


def outcomes(records):
    """Each record's values, or REFUSED if it is refused, at once or when it is expanded."""
    results = []
    for record in records:
        try:
            results.append(None if isinstance(record, ReplayError) else plain([record])[0])
        except ReplayError:
            results.append(None)
    return list(map(repr, results))  # so that a NaN equals itself


def assert_encoders_agree(items):
    fast = InsertRequest.FromString(b"".join(encode_fast.encode_items(items)))
    general = InsertRequest.FromString(encode.encode_items(items))
    assert list(fast.items) == list(general.items)
    order = items.chunk_keys.tolist()
    assert sorted(fast.chunks, key=lambda x: order.index(x.chunk_key)) == list(general.chunks)


@given(blocks())
def test_the_fast_encoder_equals_the_general_one(block):
    assert_encoders_agree(block[0])


@given(st.integers(0, 2**32), st.integers(1, 200), st.integers(1, 4))
def test_the_encoders_agree_on_items_of_a_few_lengths(seed, shortest, variety):
    rng, keys = np.random.default_rng(seed), Keys()
    rows = rng.integers(256, size=(40, shortest + variety, 3), dtype=np.uint8)
    columns = [
        encode.Inline(rows, False, shortest + rng.integers(variety, size=40)),
        encode.Inline(rng.integers(99, size=(40, 1)), True),
    ]
    chunks = np.ones(40, int), keys.many(40), keys.many(40)
    items = encode.Items("t", keys.many(40), rng.random(40), columns, *chunks)
    assert len(encode_fast.encode_items(items)) > 1
    assert_encoders_agree(items)


@given(blocks(), st.integers(0, 2**32), st.sampled_from([8, 128, 300]), st.integers(1, 3))
def test_the_encoders_agree_on_items_that_share_chunks(block, seed, longest, shared_columns):
    (few, _), rng, keys = block, np.random.default_rng(seed), Keys()
    sizes = np.tile(few.chunk_sizes, 24)
    columns = [c._replace(values=np.concatenate([c.values] * 24)) for c in few.columns]
    columns = columns[: rng.integers(len(columns) + 1)]
    for _ in range(shared_columns):
        slices = [
            [(keys.one(), *rng.integers(longest, size=2).tolist()) for _ in range(count)]
            for count in rng.integers(1, 4, sizes.sum())
        ]
        columns.insert(rng.integers(len(columns) + 1), encode.Shared(slices, rng.random() < 0.5))
    chunks = sizes, keys.many(len(sizes)), keys.many(len(sizes))
    assert_encoders_agree(
        encode.Items("t", keys.many(sizes.sum()), rng.random(sizes.sum()), columns, *chunks)
    )


@given(blocks())
def test_both_decoders_return_what_was_encoded(block):
    items, signature = block
    expected = [
        (int(key), 0.25, 4, priority, 1, *(column.values[i].tobytes() for column in items.columns))
        for i, (key, priority) in enumerate(zip(items.keys, items.priorities, strict=True))
    ]
    reader, response = ResponseReader(signature), response_to(items).SerializeToString()
    assert plain(reader.read_general(response)) == plain(reader.read(response)) == expected
    if any(leaf.nbytes for leaf in signature):
        assert plain(reader.read_fast(response)) == expected
    for options in ({"delta": True}, {"compress": True}):
        assert plain(reader.read(response_to(items, **options).SerializeToString())) == expected


@given(shared_responses())
def test_both_decoders_cut_windows_from_compressed_chunks(case):
    response, signature, windows = case
    reader = ResponseReader(signature)
    for read in (reader.read_general, reader.read_fast, reader.read_fast):
        assert [record[5] for record in plain(read(response))] == windows


def assert_refuses_less_but_invents_nothing(fast, general, sent):
    """The one way in which the decoders may differ, and why it is safe.

    The general decoder may refuse sound items because of damage near them: the next two tests show
    how. The fast one may return those, but only exactly as they were sent, once each and in order.
    It loses none that the general decoder returns. `general` is None if that refused everything.
    """
    assert fast == [item for item in sent if item in fast]
    if general is not None:
        assert REFUSED in general
        assert all(found in (own, REFUSED) for own, found in zip(fast, general, strict=True))


def read_generally(response, signature):
    try:
        return outcomes(ResponseReader(signature).read_general(response))
    except DecodeError:
        return None


def three_items():
    keys, values = Keys(), np.arange(12, dtype=np.float32).reshape(3, 1, 4)
    chunks = np.ones(3, int), keys.many(3), keys.many(3)
    items = encode.Items("name", keys.many(3), np.ones(3), [encode.Inline(values, True)], *chunks)
    return response_to(items), Leaf((4,), values.dtype)


def test_damage_to_a_field_that_no_sample_uses_stops_only_the_general_decoder():
    response, signature = three_items()
    sound = response.SerializeToString()
    damaged = sound.replace(b"name", b"\xffame", 1)  # a table's name that is not UTF-8
    assert read_generally(damaged, signature) is None
    fast = outcomes(ResponseReader(signature).read_fast(damaged))
    assert fast == read_generally(sound, signature)


def test_the_remains_of_an_entry_spoil_the_next_item_only_for_the_general_decoder():
    """It takes an entry that does not end a sample for the start of the next one."""
    response, signature = three_items()
    sent = read_generally(response.SerializeToString(), signature)
    response.entries[0].Clear()
    damaged = response.SerializeToString()
    assert read_generally(damaged, signature) == [REFUSED, sent[2]]
    assert outcomes(ResponseReader(signature).read_fast(damaged)) == sent[1:]


@settings(max_examples=400)
@given(inline_responses() | shared_responses(), st.data())
def test_on_damaged_bytes_the_fast_decoder_gives_the_same_or_what_was_sent(case, data):
    sound, signature, *_ = case
    reader = ResponseReader(signature)
    sent = outcomes(reader.read(sound))  # which also gives it plans to misapply
    damaged = bytearray(sound)
    damaged[data.draw(st.integers(0, len(sound) - 1))] ^= data.draw(st.integers(1, 255))
    damaged = bytes(damaged[: data.draw(st.just(len(sound)) | st.integers(0, len(sound)))])
    general = read_generally(damaged, signature)
    try:
        fast = outcomes(reader.read(damaged))
    except ReplayError as error:
        assert "damaged" in str(error)
        return
    if fast != general:
        assert_refuses_less_but_invents_nothing(fast, general, sent)


def shape(*sizes):
    return schema.encode_shape(sizes).SerializeToString()


def tensor(entry):
    return entry.data[0].data.tensors[0]


def part(entry):
    return entry.info.item.flat_trajectory.columns[0].chunk_slices[0]


def claim_a_terabyte(entry):
    tensor(entry).tensor_shape = shape(2**38, 4)
    tensor(entry).tensor_content = encode.varint(2**32 - 1) + b"\0\0"


DAMAGES = {
    "cut short": lambda e: setattr(tensor(e), "tensor_content", tensor(e).tensor_content[:-1]),
    "no content": lambda e: setattr(tensor(e), "tensor_content", b""),
    "more rows": lambda e: setattr(tensor(e), "tensor_shape", shape(3, 4)),
    "other shape": lambda e: setattr(tensor(e), "tensor_shape", shape(2, 2, 2)),
    "open shape": lambda e: setattr(tensor(e), "tensor_shape", shape(None, 4)),
    "other dtype": lambda e: setattr(tensor(e), "dtype", 3),
    "unknown dtype": lambda e: setattr(tensor(e), "dtype", 99),
    "strings": lambda e: setattr(tensor(e), "dtype", 7),
    "huge": claim_a_terabyte,
    "offset": lambda e: setattr(part(e), "offset", 2),
    "negative offset": lambda e: setattr(part(e), "offset", -1),
    "length": lambda e: setattr(part(e), "length", 2),
    "index": lambda e: setattr(part(e), "index", 1),
    "other chunk": lambda e: setattr(part(e), "chunk_key", 5),
    "no chunk": lambda e: e.ClearField("data"),
    "no columns": lambda e: e.info.item.ClearField("flat_trajectory"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_item_is_named_and_spares_the_others(damage):
    keys, values = Keys(), np.arange(8, dtype=np.float32).reshape(2, 1, 4)
    ids = np.array([2]), keys.many(1), keys.many(1)
    items = encode.Items("t", keys.many(2), np.ones(2), [encode.Inline(values, True)], *ids)
    reader, response = ResponseReader(Leaf((4,), values.dtype)), response_to(items)
    reader.read(response.SerializeToString())
    DAMAGES[damage](response.entries[0])
    tracemalloc.start()
    error, sound = reader.read(response.SerializeToString())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert f"item {items.keys[0]} of 't'" in str(error)
    assert bytes(sound[5][0]) == values[1].tobytes()
    assert peak < 10**7


@given(st.lists(st.integers(0, 2**63 - 1), min_size=1))
def test_a_key_has_ten_bytes_and_gives_its_count_back(counts):
    keys = mixed_keys(np.array(counts, np.uint64))
    assert {len(encode.varint(key)) for key in keys.tolist()} == {10}
    assert counts_of(keys).tolist() == counts


def test_the_keys_of_saved_segments_keep_their_meaning():
    keys = np.array([0x9E3779B9617D05AC, 0x8DDE6E5FDF416B1F, 0xFD739FD2E276DFD2], np.uint64)
    assert counts_of(keys).tolist() == [1, 64, 1 << 46]


@pytest.mark.parametrize("shift", [0, 6, 46], ids=["items", "segments", "environments"])
def test_keys_spread_over_a_hash_table_that_does_not_hash_them(shift):
    """Abseil's takes its slot from the bits above the lowest seven."""
    keys = mixed_keys(np.arange(4096, dtype=np.uint64) << np.uint64(shift))
    slots = (keys >> np.uint64(7)).astype(np.int64) % 8192
    assert np.bincount(slots).max() < 8
