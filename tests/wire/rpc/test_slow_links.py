"""A link that makes progress finishes, a cut one is noticed, and a queue loses nothing."""

import concurrent.futures
import contextlib
import itertools
import socket
import struct
import threading
import time

import dm_env
import numpy as np
import pytest

import replaysvc
from replaysvc import ReplayTimeout
from replaysvc.wire.rpc import retry
from tests.harness import NUMBER, PATIENCE, eventually, numbers, running_server
from tests.relay import Relay, port_of

MB = 1_000_000
SCREEN = (84, 84, 4)


def blobs(size, **settings):
    signature = {"number": NUMBER, "blob": {"shape": [size], "dtype": "uint8"}}
    return {"signature": signature, "max_size": 1000, **settings}


TABLES = {
    "large": blobs(4 * MB, queue=True),
    "medium": blobs(100_000, queue=True),
    "numbers": numbers(sampler={"prioritized": 1}),
    "steps": {
        "n_step": {"steps": 1, "discount": 1},
        "environment": {"observation": NUMBER, "action": NUMBER},
        "max_size": 100_000,
    },
    "screens": {
        "n_step": {"steps": 1, "discount": 1},
        "environment": {"observation": {"shape": list(SCREEN), "dtype": "uint8"}, "action": NUMBER},
        "max_size": 1000,
    },
}
CONFIG = {"tables": TABLES}


@pytest.fixture
def direct(address):
    with replaysvc.connect(address, PATIENCE) as client:
        yield client
        for name in TABLES:
            client.clear(name)


@pytest.fixture
def relay(address, direct):
    with Relay(port_of(address), rate=MB) as relay:
        yield relay


@pytest.fixture
def short_default_wait(monkeypatch):
    """So that a transfer outlasts the wait for an unreachable server."""
    monkeypatch.setattr(retry, "UNREACHABLE_SECONDS", 3.0)


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def items(table, count):
    size = TABLES[table]["signature"]["blob"]["shape"][0]
    return {"number": np.arange(count), "blob": noise(count, size)}


@pytest.mark.parametrize(
    "table, count, rate, learners, options",
    [
        ("large", 7, 12.5 * MB, 1, {"read_ahead": 8}),
        ("large", 8, 12.5 * MB, 2, {}),
        ("medium", 100, 5 * MB, 3, {"read_ahead": 40}),
    ],
)
def test_a_queue_loses_nothing(direct, relay, table, count, rate, learners, options):
    direct.insert(table, items(table, count))
    relay.rate, seen = rate, []

    def learn(_):
        deadline = time.monotonic() + PATIENCE / 2
        with replaysvc.connect(relay.address, 1).batches(table, 1, **options) as batches:
            while len(seen) < count and time.monotonic() < deadline:
                with contextlib.suppress(ReplayTimeout):
                    seen.extend(next(batches).data["number"].tolist())
            return batches.items_maybe_lost

    with concurrent.futures.ThreadPoolExecutor(learners) as threads:
        assert not any(list(threads.map(learn, range(learners))))
    assert sorted(seen) == list(range(count))


def test_a_large_batch_arrives(direct, relay, short_default_wait):
    direct.insert("large", sent := items("large", 2))
    with replaysvc.connect(relay.address).batches("large", 2) as batches:
        assert np.array_equal(next(batches).data["blob"], sent["blob"])
        assert batches.items_maybe_lost == 0


def test_a_timeout_says_that_the_link_is_slow_and_the_batch_still_comes(direct, relay):
    direct.insert("large", items("large", 1))
    with replaysvc.connect(relay.address, 2).batches("large", 1) as batches:
        with pytest.raises(ReplayTimeout, match="the link is slow"):
            next(batches)
        relay.rate = None
        assert next(batches).data["number"].tolist() == [0]


def test_an_adder_sends_each_image_once(direct, relay):
    with replaysvc.connect(relay.address).adder("screens") as adder:
        first, *others = noise(201, *SCREEN)
        adder.add_first(dm_env.restart(first))
        for screen in others:
            adder.add(0, dm_env.transition(0.0, screen))
        with pytest.raises(ReplayTimeout, match="slow"):
            adder.flush(timeout=2)
    assert adder.stats().items_resent == 0
    assert direct.tables()["screens"].inserts == 200


def test_an_insert_finishes(direct, relay, short_default_wait, caplog):
    replaysvc.connect(relay.address).insert("large", items("large", 2))
    assert direct.tables()["large"].inserts == 2
    assert not caplog.text


def test_a_large_priority_update_finishes(direct, relay, short_default_wait):
    direct.insert("numbers", np.arange(1))
    with direct.batches("numbers", 1, read_ahead=0) as batches:
        keys = np.append(np.arange(250_000, dtype=np.uint64), next(batches).info.key)
        with replaysvc.connect(relay.address) as replay:
            replay.update_priorities("numbers", keys, np.full(len(keys), 3.0))
            with pytest.raises(ReplayTimeout, match="the link is slow"):
                replay.flush(timeout=1.5)
        assert next(batches).info.priority.tolist() == [3]


def test_a_status_that_takes_longer_than_an_attempt_is_read():
    tables = {f"table_{index}": numbers() for index in range(100)}
    with running_server({"tables": tables}) as server, Relay(port_of(server.address)) as relay:
        relay.rate = 12_000
        assert set(replaysvc.connect(relay.address).tables()) == set(tables)


def test_a_cut_in_the_middle_of_a_transfer_is_noticed_and_counted(direct, relay):
    direct.insert("large", items("large", 2))
    with replaysvc.connect(relay.address, 1).batches("large", 1) as batches:

        def next_or_reason():
            try:
                return str(next(batches).data["number"])
            except ReplayTimeout as error:
                return str(error)

        eventually(lambda: "slow" in next_or_reason())
        relay.cut()
        eventually(lambda: "unreachable" in next_or_reason())
        relay.rate = None
        relay.mend()
        eventually(lambda: next_or_reason() == "[1]")
        assert batches.items_maybe_lost == 1


def test_a_cut_is_noticed_while_an_actor_keeps_adding(direct, relay):
    relay.rate, numbers = None, itertools.count()
    with replaysvc.connect(relay.address, PATIENCE).adder("steps") as adder:
        adder.add_first(dm_env.restart(0))

        def acknowledged_after_more_steps():
            for number in itertools.islice(numbers, 5):
                adder.add(0, dm_env.transition(0.0, number))
            return adder.stats().items_acknowledged

        eventually(acknowledged_after_more_steps)
        adder.flush()
        relay.cut()
        before = acknowledged_after_more_steps()
        with pytest.raises(ReplayTimeout, match="has not answered"):
            adder.flush(timeout=0.5)
        relay.mend()
        eventually(lambda: acknowledged_after_more_steps() > before, seconds=25)
    assert direct.tables()["steps"].inserts == adder.stats().steps


class Resolver:
    """A DNS server on loopback that knows one name, `replay.test`, as 127.0.0.1."""

    def __init__(self, delay):
        self.questions = 0
        self._delay = delay
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 0))
        self.prefix = f"dns://127.0.0.1:{self._socket.getsockname()[1]}/"
        threading.Thread(target=self._serve, daemon=True).start()

    def close(self):
        self._socket.close()

    def _serve(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Timer(self._delay, self._answer, self._socket.recvfrom(512)).start()

    def _answer(self, query, client):
        question = query[12 : query.index(0, 12) + 5]
        is_known, is_ipv4 = b"\x06replay\x04test\0" in question.lower(), question[-3] == 1
        self.questions += is_ipv4
        record = b"\xc0\x0c" + struct.pack("!HHIH4B", 1, 1, 0, 4, 127, 0, 0, 1)
        answers = is_known and is_ipv4
        header = query[:2] + struct.pack("!5H", 0x8180 if is_known else 0x8183, 1, answers, 0, 0)
        with contextlib.suppress(OSError):
            self._socket.sendto(header + question + record * answers, client)


def test_a_name_that_is_slow_to_resolve_connects(address, direct):
    with contextlib.closing(Resolver(delay=2.2)) as resolver:
        replay = replaysvc.connect(f"{resolver.prefix}replay.test.:{port_of(address)}", 20)
        replay.insert("numbers", np.arange(1))
    assert direct.tables()["numbers"].size == 1


def test_an_unknown_name_is_asked_for_ever_less_often():
    with contextlib.closing(Resolver(delay=0)) as resolver:
        with pytest.raises(ReplayTimeout, match=r"unknown\.test"):
            replaysvc.connect(f"{resolver.prefix}unknown.test.:1", 3).tables()
        assert 2 <= resolver.questions <= 20  # ten a second would make 30
