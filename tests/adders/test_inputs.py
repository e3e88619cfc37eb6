"""Values as environments really give them, and one rule for adders and `insert`."""

from collections.abc import Mapping

import dm_env
import numpy as np
import pytest

from replaysvc import SpecError, Transition
from tests.model import ONE_STEP, drain, leaf, queue

CONFIG = {
    "environment": {"observation": {"a": leaf(2), "b": leaf()}, "action": leaf(dtype="int32")},
    "tables": {"t": queue(**ONE_STEP)},
}


class RowsWhenIterated(Mapping):
    """As TensorDict is: a mapping whose `iter` and `len` go over its batch dimension."""

    def __init__(self, **arrays):
        self._arrays = arrays

    def __getitem__(self, key):
        return self._arrays[key]

    def keys(self):
        return self._arrays.keys()

    def __iter__(self):
        raise TypeError("iteration over a 0-d tensordict")

    def __len__(self):
        return 0


def test_a_tensordict_is_taken_by_its_keys(replay):
    with replay.adder("t") as adder:
        adder.add_first(dm_env.restart(RowsWhenIterated(b=1, a=[2, 3])))
        with pytest.raises(SpecError, match="lacks 'b' and has the undeclared key 'c'"):
            adder.add(0, dm_env.transition(0, RowsWhenIterated(c=4, a=[5, 6])))
        adder.add(0, dm_env.transition(0, RowsWhenIterated(b=4, a=[5, 6])))
    ((_, data),) = drain(replay, "t")
    assert (data.observation["a"].tolist(), data.next_observation["b"]) == ([2, 3], 4)


def test_a_bare_observation_is_told_to_be_a_time_step(replay):
    with replay.adder("t") as adder:
        with pytest.raises(
            SpecError, match=r"add_first got a ndarray, expected a dm_env\.TimeStep"
        ):
            adder.add_first(np.zeros(2))
        with pytest.raises(SpecError, match=r"add got a tuple, expected a dm_env\.TimeStep"):
            adder.add(0, (np.zeros(2), 0.0, False, False, {}))


@pytest.mark.parametrize("strict", [False, True])
def test_the_values_of_a_step_that_only_resets_may_be_anything(replay, strict):
    seen, never = {"a": np.zeros((2, 2)), "b": np.zeros(2)}, [False, False]
    with replay.vector_adder("t", 2, strict=strict) as adder:
        adder.add_first(seen)
        adder.add([1, 2], seen, [1.0, 2.0], [True, False], never)
        with pytest.raises(SpecError, match=r"reward holds nan at \[1\]"):
            adder.add([0, 3], seen, [0.0, np.nan], never, never)
        adder.add([np.nan, 3], seen, [np.nan, 3.0], never, never, discounts=[np.inf, 1])
    assert [(data.action, data.reward) for _, data in drain(replay, "t")] == [
        (1, 1),
        (2, 2),
        (3, 3),
    ]


def items(**changes):
    seen = {"a": [[1, 2], [3, 4]], "b": [5, 6]}
    return Transition(seen, [7, 8], [0.5, 1.5], [1, 0], seen)._replace(**changes)


def test_insert_takes_lists_and_the_largest_priority(replay):
    replay.update_priorities("t", [1], [9.0])
    replay.flush()
    replay.insert("t", items(), "max")
    found = [(data.observation["a"].tolist(), info.priority) for info, data in drain(replay, "t")]
    assert found == [([1, 2], 9), ([3, 4], 9)]


@pytest.mark.parametrize("field", ["reward", "discount"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_insert_refuses_the_rewards_and_discounts_that_adders_refuse(replay, field, bad):
    with pytest.raises(SpecError, match=rf"{field} holds {bad} at \[1\], which is not finite"):
        replay.insert("t", items(**{field: [0, bad]}))
    assert replay.tables()["t"].size == 0
