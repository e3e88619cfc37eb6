"""After Ctrl-C anywhere, each step is stored once or not at all, and the adder works."""

import contextlib

import dm_env
import numpy as np
import pytest

import replaysvc
from replaysvc.adders import BlockPriority
from tests.interrupts import Interrupter
from tests.model import ONE_STEP, leaf, queue

# Python ignores an interrupt that falls into a finalizer, such as one of gRPC's.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

WIDTHS = {"small": 2, "large": 8192}
KINDS = {"transitions": ONE_STEP, "episodes": {"episode": {"max_length": 1000}}}
TABLES = {
    f"{size}_{kind}": queue(
        **settings,
        environment={"observation": leaf(width, dtype="int64"), "action": leaf(dtype="int64")},
    )
    for size, width in WIDTHS.items()
    for kind, settings in KINDS.items()
}
PRIORITIES = {
    "constant": None,
    "each": lambda item: 1 + item.action,
    "block": BlockPriority(lambda block: 1 + block.action),
}
CONFIG = {"tables": TABLES}


def everything(replay, table):
    with replay.batches(table, replay.tables()[table].size) as batches:
        return next(batches)


def start(adder, interrupter, observation):
    if not interrupter.survives(adder.add_first, dm_env.restart(observation)):
        interrupter.survives(adder.reset)
        adder.reset()
        adder.add_first(dm_env.restart(observation))


def add(adder, interrupter, *step):
    """Repeats an interrupted call if its step was not recorded, as `stats` tells."""
    before = adder.stats().steps
    if not interrupter.survives(adder.add, *step) and adder.stats().steps == before:
        adder.add(*step)


@pytest.mark.parametrize("priority", PRIORITIES)
@pytest.mark.parametrize(("size", "steps"), [("small", 2500), ("large", 300)])
def test_transitions_are_stored_once(replay, size, steps, priority):
    table, width = f"{size}_transitions", WIDTHS[size]
    adder = replay.adder(table, priority=PRIORITIES[priority], max_in_flight_items=64)
    with Interrupter(steps, within=0.002) as interrupter:
        start(adder, interrupter, np.full(width, 0))
        for n in range(steps):
            add(adder, interrupter, n, dm_env.transition(0, np.full(width, n + 1)))
            if n % 37 == 0:
                interrupter.survives(adder.flush)
        interrupter.survives(adder.close)
    adder.close()
    info, data = everything(replay, table)
    assert interrupter.count > 50
    assert data.action.tolist() == list(range(steps))
    assert (data.observation == data.action[:, None]).all()
    assert (data.next_observation == data.observation + 1).all()
    assert (info.priority == 1 + data.action * (priority != "constant")).all()
    assert (adder.stats().items_acknowledged, adder.stats().items_dropped) == (steps, 0)


@pytest.mark.parametrize("seed", range(4))
def test_an_interrupt_while_the_ring_grows_spoils_no_later_episode(replay, seed):
    def observation(number):
        return np.full(8192, number)

    with replay.adder("large_episodes") as adder, Interrupter(seed, within=0.002) as interrupter:
        for _ in range(3):
            start(adder, interrupter, observation(-1))
            for _ in range(400):
                interrupter.survives(adder.add, -1, dm_env.transition(0, observation(-1)))
            adder.reset()
        start(adder, interrupter, observation(1))
        for n in range(1, 600):
            make = dm_env.termination if n == 599 else dm_env.transition
            add(adder, interrupter, n, make(0, observation(n + 1)))
    data = everything(replay, "large_episodes").data
    assert interrupter.count > 20
    assert data.action.tolist() == [[*range(1, 600), 0]]
    assert (data.observation[0] == np.arange(1, 601)[:, None]).all()


@pytest.mark.parametrize("seed", range(8))
def test_an_interrupt_that_leaves_the_with_block_stores_what_was_recorded(replay, seed):
    def act():
        adder.add_first(dm_env.restart([0, 0]))
        for n in range(10**6):
            adder.add(n, dm_env.transition(0, np.full(2, n + 1)))

    with (
        contextlib.suppress(InterruptedError),
        replay.adder("small_transitions", max_in_flight_items=2048) as adder,
        Interrupter(seed, within=0.2) as interrupter,
    ):
        adder.add_first(dm_env.restart([-1, -1]))
        adder.add(-1, dm_env.termination(0, [0, 0]))
        assert not interrupter.survives(act)
        raise InterruptedError
    actions = everything(replay, "small_transitions").data.action
    assert actions.tolist() == list(range(-1, adder.stats().steps - 1))


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_a_vector_step_is_recorded_for_every_environment_or_for_none(replay, mode):
    rng, now, expected = np.random.default_rng(0), np.arange(4) * 10**6, []
    has_ended, never = np.zeros((2, 4), bool)

    def rows(numbers):
        return np.stack([numbers, numbers], axis=1)

    adder = replay.vector_adder("small_transitions", 4, autoreset_mode=mode)
    adder.add_first(rows(now))
    with Interrupter(0, within=0.002) as interrupter:
        for _ in range(500):
            is_resetting = has_ended & (mode == "next_step")
            has_ended = (rng.random(4) < 0.1) & ~is_resetting & (np.arange(4) > 0)
            expected += now[~is_resetting].tolist()
            after = now + 1 + (has_ended & (mode == "same_step"))
            info = {"final_obs": rows(now + 1)}
            add(adder, interrupter, now, rows(after), np.zeros(4), has_ended, never, info)
            now = after
    adder.close()
    data = everything(replay, "small_transitions").data
    assert interrupter.count > 50
    assert data.action.tolist() == data.observation[:, 0].tolist() == expected
    assert (data.next_observation == data.observation + 1).all()


def test_an_interrupted_insert_stores_each_item_once_at_most(replay):
    def batch(first):
        numbers = np.arange(first, first + 50)
        rows = np.stack([numbers, numbers], axis=1)
        return replaysvc.Transition(rows, numbers, np.zeros(50), np.ones(50), rows + 1)

    with Interrupter(0, within=0.1) as interrupter:
        done = [
            first
            for first in range(0, 3000, 50)
            if interrupter.survives(replay.insert, "small_transitions", batch(first))
        ]
    replay.insert("small_transitions", batch(3000))
    data = everything(replay, "small_transitions").data
    assert interrupter.count > 10
    assert len(set(data.action)) == len(data.action)
    assert {first + n for first in [*done, 3000] for n in range(50)} <= set(data.action)
    assert (data.observation == data.action[:, None]).all()


@pytest.mark.parametrize("read_ahead", [0, 2])
@pytest.mark.parametrize("size", WIDTHS)
def test_an_interrupted_next_loses_no_batch_of_a_queue(replay, size, read_ahead):
    table, numbers = f"{size}_transitions", np.arange(600)
    rows = numbers[:, None].repeat(WIDTHS[size], axis=1)
    replay.insert(table, replaysvc.Transition(rows, numbers, 0 * numbers, 0 * numbers, rows))
    samples = []
    with (
        replay.batches(table, 3, read_ahead=read_ahead) as batches,
        Interrupter(read_ahead, within=0.002) as interrupter,
    ):
        while len(samples) < 200:
            # `extend` keeps the batch with no Python in between, where the test would lose it.
            interrupter.survives(samples.extend, map(next, [batches]))
    assert interrupter.count > 20
    assert np.concatenate([data.observation[:, -1] for _, data in samples]).tolist() == [*numbers]
