"""N-step returns."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def n_step_returns(
    rewards: NDArray[Any],
    discounts: NDArray[Any],
    agent_discount: NDArray[Any],
    lengths: NDArray[np.int64],
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The reward and the discount of transitions over m = `lengths` steps each.

        reward   = r[0] + g d[0] r[1] + ... + g^(m-1) d[0]...d[m-2] r[m-1]
        discount = g^(m-1) d[0]...d[m-1]

    `rewards` and `discounts` are floats shaped [steps, transitions, ...], and their trailing
    dimensions broadcast with those of g. Steps past a transition's length must be finite.
    """
    count = len(lengths)
    discount_shape = np.broadcast_shapes(discounts.shape[2:], agent_discount.shape)
    shape = np.broadcast_shapes(rewards.shape[2:], discount_shape)

    def aligned(values: NDArray[Any], leading: int) -> NDArray[Any]:
        ones = (1,) * (len(shape) + leading - values.ndim)
        return values.reshape(values.shape[:leading] + ones + values.shape[leading:])

    rewards, discounts, lengths = aligned(rewards, 2), aligned(discounts, 2), aligned(lengths, 1)
    total = rewards[0] + np.zeros((count, *shape), np.result_type(rewards, discounts))
    weight = discounts[0] * np.ones_like(agent_discount)
    for step in range(1, len(rewards)):
        is_inside = step < lengths
        reach = weight * agent_discount
        total += rewards[step] * reach * is_inside
        weight = np.where(is_inside, reach * discounts[step], weight)
    return total, weight.reshape(count, *discount_shape)
