"""What is large goes with its last user, with no help from the cycle collector."""

import gc
import logging
import tracemalloc
import weakref

import dm_env
import numpy as np
import pytest

import replaysvc
from replaysvc import ReplayTimeout, SpecError
from replaysvc.config import limits
from tests.harness import eventually, running_server
from tests.model import drain, leaf, queue

IMAGE = (84, 84, 3)
SEQUENCES = {"sequence": {"length": 16, "period": 8}, "max_size": 20}
TEXT = leaf(dtype="string")
CHAT = {"environment": {"observation": TEXT, "action": {"say": leaf(2, dtype="string")}}}
CONFIG = {
    "environment": {"observation": leaf(*IMAGE, dtype="uint8"), "action": leaf(dtype="int32")},
    "weights": ["policy"],
    "tables": {
        "sequences": SEQUENCES,
        "copies": SEQUENCES,
        "full": queue(1, n_step={"steps": 3, "discount": 1}),
        "long_chat": queue(sequence={"length": 80, "period": 80}, **CHAT),
        "kept_chat": {"sequence": {"length": 80, "period": 80}, "max_size": 9, **CHAT},
        "chat": queue(sequence={"length": 3, "period": 3, "mask": True}, **CHAT),
        "chat_episodes": queue(episode={"max_length": 99}, **CHAT),
    },
}
RANDOM = np.random.default_rng(0)


def images(*batch):
    return RANDOM.integers(255, size=(*batch, *IMAGE), dtype=np.uint8)


def play(adder):
    adder.add_first(dm_env.restart(images()))
    for _ in range(100):
        adder.add(0, dm_env.transition(0.0, images()))


@pytest.fixture(scope="module")
def replay(tmp_path_factory):
    with (
        running_server(CONFIG, data_dir=tmp_path_factory.mktemp("data")) as server,
        replaysvc.connect(server.address, 30) as client,
    ):
        close_an_adder(client)
        yield client


@pytest.fixture
def no_collector():
    gc.disable()
    logging.disable()  # pytest keeps each record, with any error and its frames
    yield
    logging.disable(logging.NOTSET)
    gc.enable()


def close_an_adder(replay):
    with replay.adder("sequences") as adder:
        play(adder)


def drop_an_adder(replay):
    play(
        replay.adder("sequences", priority=replaysvc.adders.BlockPriority(lambda x: x.reward[:, 0]))
    )


def refuse_a_vector_step(replay):
    with replay.vector_adder("sequences", 8) as adder:
        adder.add_first(images(8))
        with pytest.raises(SpecError):
            adder.add([0.5] * 8, images(8), *[[0] * 8] * 3)


def give_up_on_a_full_queue(replay):
    with pytest.raises(ReplayTimeout), replay.adder("full", max_in_flight_items=999) as adder:
        play(adder)
        adder.flush(0.1)


def close_an_iterator(replay):
    with replay.batches("sequences", 8) as batches:
        next(batches)


def drop_an_iterator_and_insert(replay):
    replay.insert("copies", next(replay.batches("sequences", 8)).data)


def drop_a_client(replay):
    client = replaysvc.connect(replay.server_address)
    client.weights("policy").publish({"layer": np.zeros(1 << 18)})
    client.weights("policy").latest()
    close_an_adder(client)


@pytest.mark.parametrize(
    "use",
    [
        close_an_adder,
        drop_an_adder,
        refuse_a_vector_step,
        give_up_on_a_full_queue,
        close_an_iterator,
        drop_an_iterator_and_insert,
        drop_a_client,
    ],
)
def test_megabytes_go_with_their_last_user(replay, use, no_collector):
    tracemalloc.start()
    try:
        use(replay)
        assert tracemalloc.get_traced_memory()[1] > 2e6
        eventually(lambda: tracemalloc.get_traced_memory()[0] < 0.7e6, "the memory to go", 20)
    finally:
        tracemalloc.stop()


def test_a_checkpoints_temporary_file_goes_with_its_last_user(replay, no_collector):
    saved = replaysvc.open_checkpoint(replay.checkpoint())
    batches, file = saved.batches("sequences", 1), weakref.ref(saved._spool._bytes)
    del saved
    assert next(batches).data.observation.shape == (1, 16, *IMAGE)
    del batches
    assert file() is None


def test_a_sequence_of_80_texts_of_16_mib_is_refused_at_add(replay):
    text = bytes(limits.MAX_TEXT_BYTES)
    with replay.adder("long_chat") as adder:
        adder.add_first(dm_env.restart(text))
        with pytest.raises(SpecError, match="65 rows hold 1,090,519,040 bytes of text"):
            for _ in range(80):
                adder.add({"say": ["", ""]}, dm_env.transition(0.0, text))
        assert adder.stats().steps == 63
        adder.reset()
        adder.add_first(dm_env.restart("hello"))
        adder.add({"say": ["a", "b"]}, dm_env.termination(0.0, "bye"))
    (sample,) = drain(replay, "long_chat")
    assert sample.data.observation[:3].tolist() == [b"hello", b"bye", b""]


def test_closing_does_not_try_to_store_the_rows_before_a_refused_text(replay, monkeypatch, caplog):
    monkeypatch.setattr(limits, "MAX_ITEM_BYTES", 1000)
    with pytest.raises(SpecError, match="bytes of text"), replay.adder("kept_chat") as adder:
        adder.add_first(dm_env.restart(""))
        for _ in range(80):
            adder.add({"say": ["", ""]}, dm_env.transition(0.0, "o" * 100))
    assert adder.stats().items_sent == 0
    assert "closed before its last steps made an item" in caplog.text


@pytest.mark.parametrize(("table", "most_steps"), [("chat", 30), ("chat_episodes", 4)])
def test_the_limit_on_text_is_for_one_item_of_one_environment(
    replay, table, most_steps, monkeypatch
):
    monkeypatch.setattr(limits, "MAX_ITEM_BYTES", 1000)
    actions, texts, no = {"say": [["a" * 50] * 2] * 3}, ["o" * 100] * 3, [False] * 3
    with replay.vector_adder(table, 3) as adder:
        adder.add_first(texts)
        for _ in range(most_steps):
            adder.add(actions, texts, no, no, no)
        with pytest.raises(SpecError, match="the limit for an item is 1 GiB"):
            adder.add(actions, ["", "o" * 401, ""], no, no, no)
        adder.add({"say": [["", ""]] * 3}, ["end"] * 3, no, [True] * 3, no)
    ends = [b"end" in sample.data.observation for sample in drain(replay, table)]
    assert sum(ends) == 3
