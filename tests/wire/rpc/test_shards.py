"""One client over three real servers."""

import contextlib

import dm_env
import numpy as np
import pytest

import replaysvc
from tests.harness import eventually, running_server
from tests.model import NUMBERED, ONE_STEP, fill, queue, step_to
from tests.relay import Relay, port_of


def config(**odd):
    tables = {
        "items": {**ONE_STEP, "max_size": 10_000, "sampler": {"prioritized": 1}},
        "queue": queue(100, **ONE_STEP),
        "odd": {**ONE_STEP, "max_size": 10, **odd},
    }
    return {"environment": NUMBERED, "tables": tables}


@pytest.fixture(scope="module")
def addresses():
    with contextlib.ExitStack() as stack:
        configs = config(), config(), config(sampler="lifo")
        yield [stack.enter_context(running_server(one)).address for one in configs]


@pytest.fixture
def replay(addresses):
    with replaysvc.connect(addresses, 30) as client:
        yield client
        client.clear("items")


@pytest.fixture
def shards(addresses):
    return [replaysvc.connect(address, 30) for address in addresses]


def sizes(shards):
    return [shard.tables()["items"].size for shard in shards]


def fill_unevenly(shards):
    for index, (shard, size) in enumerate(zip(shards, (10, 30, 60), strict=True)):
        fill(shard, "items", range(1000 * index, 1000 * index + size))


def test_adders_are_spread(replay, shards):
    for _ in range(6):
        fill(replay, "items", range(5))
    assert sizes(shards) == [10, 10, 10]
    assert replay.tables()["items"].size == 30


def test_samples_follow_sizes_and_updates_reach_the_owner(replay, shards):
    fill_unevenly(shards)
    with replay.batches("items", 50) as batches:
        batch = next(batches)
    assert np.bincount(batch.data.observation // 1000).tolist() == [5, 15, 30]
    np.testing.assert_allclose(batch.info.probability, 1 / 100)
    assert set(batch.info.table_size) == {100}
    replay.update_priorities("items", batch.info.key, 2.0 + batch.data.observation // 1000)
    replay.flush()
    largest = [next(shard.batches("items", 500)).info.priority.max() for shard in shards]
    assert largest == [2, 3, 4]


def test_sharded_queues_give_each_item_once(replay, shards):
    for shard, numbers in zip(shards, (range(1), range(1, 8), range(8, 40)), strict=True):
        fill(shard, "queue", numbers)
    seen = []
    for _ in range(4):
        with replay.batches("queue", 10) as batches:
            seen += next(batches).data.observation.tolist()
    assert sorted(seen) == list(range(40))


def test_a_lost_shard_is_reported_and_rejoins(addresses, replay, shards, caplog):
    fill_unevenly(shards)
    link = Relay(port_of(addresses[2]))
    client = replaysvc.connect([*addresses[:2], link.address], 30)

    def owners():
        return set((next(batches).data.observation // 1000).tolist())

    def sizes_after_an_item():
        adder.add(*step_to(0))
        adder.flush()
        return sizes(shards)

    with client.batches("items", 40) as batches, client.adder("items", shard=2) as adder:
        adder.add_first(dm_env.restart(0))
        assert owners() == {0, 1, 2}
        link.close()
        eventually(lambda: owners() == {0, 1})
        eventually(lambda: f"shard {link.address} is unreachable" in caplog.text)
        assert sizes_after_an_item() == [11, 30, 60]
        client.update_priorities("items", next(batches).info.key, np.ones(40))
        client.flush()
        link.reopen()
        eventually(lambda: owners() == {0, 1, 2})
        eventually(lambda: sizes_after_an_item()[2] > 60)
    assert f"shard {link.address} is back" in caplog.text
    assert sum(sizes(shards)) == 100 + adder.stats().steps
    client.close()
    link.close()


def test_delete_close_and_checkpoint_do_not_pass_over_a_lost_shard(addresses, replay, shards):
    fill(shards[1], "items", range(2))
    keys = np.unique(next(shards[1].batches("items", 200)).info.key)
    with Relay(port_of(addresses[1])) as link:
        client = replaysvc.connect([addresses[0], link.address], 0.5)
        client.update_priorities("items", keys, [2, 2])
        client.flush(timeout=30)
        link.close()
        for call in (
            lambda: client.delete("items", keys[:1]),
            lambda: client.mutate_priorities("items", deletes=keys[1:]),
            client.checkpoint,
            client.close,
        ):
            with pytest.raises(replaysvc.ReplayTimeout, match=f"{link.address} .* unreachable"):
                call()
        link.reopen()
        eventually(lambda: sizes(shards)[1] == 0)


def test_a_lost_shard_drops_updates_that_pile_up_and_keeps_deletions(
    addresses, replay, shards, caplog
):
    fill(shards[1], "items", range(1))
    keys = next(shards[1].batches("items", 1)).info.key
    with Relay(port_of(addresses[1])) as link:
        link.close()
        client = replaysvc.connect([addresses[0], link.address], 2)
        with pytest.raises(replaysvc.ReplayTimeout):
            client.delete("items", keys)
        for _ in range(21):
            client.update_priorities("items", np.arange(100_000), np.ones(100_000))
        assert f"priority updates for {link.address} were dropped" in caplog.text
        link.reopen()
        eventually(lambda: sizes(shards)[1] == 0)
        client.flush(timeout=30)


def test_a_silent_shard_does_not_hold_up_the_others(addresses, replay):
    with Relay(port_of(addresses[0])) as link:
        link.cut()
        client = replaysvc.connect([link.address, addresses[1]], 3)
        assert client.tables()["items"].max_size == 10_000


def test_shards_with_different_declarations_are_refused(replay):
    for use in (lambda: replay.adder("odd"), lambda: replay.batches("odd", 1)):
        with pytest.raises(replaysvc.SpecError, match="declared with another sampler"):
            use()
