"""The clients of `python -m benchmarks.chaos --journal`, and the accounting of what they wrote.

Every kind of table is written on two shards. Nothing may be missing, twice on a shard or out of
order, but for what the contract names: an item that an adder took to the other shard may be on
both, a queue's item may be read again, and one on its way to the learner may be lost.
"""

from __future__ import annotations

import collections
import itertools
import logging
import time

import dm_env
import numpy as np

import replaysvc
from tests.harness import PATIENCE, numbers

ACTORS = 2
NUMBERS_AN_ACTOR = 10**9
EPISODE_STEPS, SEQUENCE_STEPS, BATCH = 20, 4, 4
_ENVIRONMENT = {
    "observation": {"shape": [], "dtype": "int64"},
    "action": {"shape": [], "dtype": "int64"},
}
_LARGE = {"environment": _ENVIRONMENT, "max_size": 1_000_000}
_ONE_STEP = {**_LARGE, "n_step": {"steps": 1, "discount": 1}}
# A step's action is its number, from 1. These tables keep every step.
KEEPING = {
    "steps": {**_LARGE, "steps": {}},
    "transitions": _ONE_STEP,
    "sequences": {**_LARGE, "sequence": {"length": SEQUENCE_STEPS, "period": SEQUENCE_STEPS}},
    "episodes": {**_LARGE, "episode": {"max_length": EPISODE_STEPS + 1}},
}
EVICTING = {
    "replay": {**_ONE_STEP, "max_size": 200, "sampler": {"prioritized": 0.6}},
    "paced": {
        **_ONE_STEP,
        "max_size": 200,
        "rate_limit": {"min_size": 1, "samples_per_insert": 1, "error_buffer": 50},
    },
}
ADDED = {**KEEPING, **EVICTING, "queue": {**_ONE_STEP, "max_size": 64, "queue": True}}
CONFIG = {
    "tables": {**ADDED, "inserted": numbers(1_000_000), "cleared": numbers(1_000_000)},
    "weights": ["policy"],
}


def act(addresses, beat, done, index):
    """Flushes once an episode, so that most faults find steps that are not synced."""
    replay = replaysvc.connect(addresses, PATIENCE)
    adders = {name: replay.adder(name, shard=index, max_delay=0.02) for name in ADDED}
    number = index * NUMBERS_AN_ACTOR
    while not done.is_set():
        for adder in adders.values():
            adder.add_first(dm_env.restart(number))
        for left in reversed(range(EPISODE_STEPS)):
            number += 1
            for adder in adders.values():
                adder.add(number, (dm_env.transition if left else dm_env.termination)(0.0, number))
            time.sleep(0.03)
        adders["transitions"].flush()
        beat()
    for adder in adders.values():
        adder.close()
    return number, {name: adder.stats() for name, adder in adders.items()}


def curate(addresses, beat, done):
    """Inserts, deletes, clears and publishes. Returns what must be there at the end."""
    replay = replaysvc.connect(addresses, PATIENCE)
    policy, inserted, uncleared, version = replay.weights("policy"), set(), set(), 0
    for number in itertools.count():
        if done.is_set():
            return inserted, uncleared, version, number - 1
        if number % 50 == 49:
            replay.clear("cleared")
            uncleared.clear()
        for table, values in (("inserted", inserted), ("cleared", uncleared)):
            replay.insert(table, np.array([number]))
            values.add(number)
        if number % 5 == 4:
            with replay.batches("inserted", 1, read_ahead=0) as batches:
                sample = next(batches)
            replay.delete("inserted", sample.info.key)
            inserted.remove(sample.data.item())  # fails for one that has come back
        version = policy.publish(np.array(number))
        beat()
        time.sleep(0.3)


def consume(addresses, beat, done, table):
    """Reads a table whose limiter would otherwise stop the actors."""
    replay, seen = replaysvc.connect(addresses, 10), []
    with replay.batches(table, 1 if table == "queue" else BATCH, read_ahead=0) as batches:
        while not done.is_set():
            try:
                sample = next(batches)
            except replaysvc.ReplayTimeout:
                continue
            seen += zip(sample.data.action.tolist(), sample.info.key.tolist(), strict=True)
            beat()
            time.sleep(0.012)  # about the actors' pace, so that the queue is often full
        return seen if table == "queue" else None, batches.items_maybe_lost


def run_client(function, arguments, addresses, heartbeats, slot, done, results):
    logging.disable()

    def beat():
        heartbeats[slot] = time.time()

    results.put((slot, function(addresses, beat, done, *arguments)))


WRITERS = [*((act, (index,)) for index in range(ACTORS)), (curate, ())]
READERS = [(consume, (table,)) for table in ("queue", "paced")]


def _steps_in(checkpoint, table):
    """Each step's number and its item's key, oldest first."""
    found = []
    for sample in checkpoint.batches(table, 1024):
        data = sample.data if table in ("inserted", "cleared") else sample.data.action
        for key, values in zip(sample.info.key.tolist(), data, strict=True):
            is_single = values.ndim == 0  # otherwise zeros are padding, or an episode's last row
            found += [(value, key) for value in values.ravel().tolist() if value or is_single]
    return found


def _compare(table, shards, expected, may_repeat, may_lack=0):
    """`shards` holds lists of numbers and keys. Prints a line, and returns whether all is well."""
    keys = collections.defaultdict(list)
    for number, key in itertools.chain(*shards):
        keys[number].append(key)
    missing, extra = len(expected - keys.keys()), len(keys.keys() - expected)
    repeated = sum(len(each) - 1 for each in keys.values())
    rekeyed = sum(len(set(each)) > 1 for each in keys.values())
    print(
        f"{table}: {len(expected):,} written, {missing} missing (allowed: {may_lack}), {extra} "
        f"unexpected, {repeated} twice (allowed: {may_repeat}), {rekeyed} under another key"
    )
    is_few = may_repeat == "any" or repeated <= may_repeat
    return missing <= may_lack and is_few and not extra and not rekeyed


def _is_in_order(table, shards):
    """Also false if a shard has a step twice."""
    for shard, index in itertools.product(shards, range(ACTORS)):
        own = np.array([number for number, _ in shard if number // NUMBERS_AN_ACTOR == index])
        if disordered := int(np.sum(np.diff(own) <= 0)):
            print(f"{table}: {disordered} steps of actor {index} are repeated or out of order")
            return False
    return True


def account(servers, reports):
    """`reports` has what `WRITERS` and then `READERS` returned."""
    *actors, (inserted, uncleared, version, weights), (read, on_their_way), _ = reports
    stored = collections.defaultdict(list)
    for server in servers:
        with replaysvc.open_checkpoint(server.checkpoint().result) as checkpoint:
            for table in CONFIG["tables"]:
                stored[table].append(_steps_in(checkpoint, table))
    steps = {
        number
        for index, (last, _) in enumerate(actors)
        for number in range(index * NUMBERS_AN_ACTOR + 1, last + 1)
    }
    verdicts = []
    for table in KEEPING:
        resent = sum(stats[table].items_resent for _, stats in actors)
        size = {"sequences": SEQUENCE_STEPS, "episodes": EPISODE_STEPS}
        verdicts += [
            _compare(table, stored[table], steps, resent * size.get(table, 1)),
            _is_in_order(table, stored[table]),
        ]
    verdicts.append(_compare("queue", [read, *stored["queue"]], steps, "any", on_their_way))
    for table, expected in (("inserted", inserted), ("cleared", uncleared)):
        verdicts.append(_compare(table, stored[table], expected, len(expected)))
        verdicts += [len(set(shard)) == len(shard) for shard in stored[table]]
    for table, declared in EVICTING.items():
        sizes = [len(shard) for shard in stored[table]]
        print(f"{table}: the shards hold {sizes} of {declared['max_size']}")
        verdicts.append(max(sizes) <= declared["max_size"])
    # Not "replay", where a fault inserts copies with a bad priority.
    verdicts.append(_is_in_order("paced", stored["paced"]))
    with replaysvc.connect([server.address for server in servers], PATIENCE) as replay:
        latest = replay.weights("policy").latest()
    print(f"weights: version {latest[0]} is there, and {version} was the last published")
    reported = sum(each.items_maybe_lost for _, stats in actors for each in stats.values())
    print(f"adders reported {reported} items as maybe lost")
    return all(verdicts) and latest == (version, weights) and not reported
