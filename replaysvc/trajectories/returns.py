"""N-step returns, for the arrays of any framework."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def n_step_returns(
    rewards: Sequence[Any],
    discounts: Sequence[Any],
    agent_discount: Any,
    is_inside: Sequence[Any],
    where: Callable[[Any, Any, Any], Any] = np.where,
) -> tuple[Any, Any]:
    """The reward and the discount of transitions over m steps, with g the agent's discount.

        reward   = r[0] + g d[0] r[1] + ... + g^(m-1) d[0]...d[m-2] r[m-1]
        discount = g^(m-1) d[0]...d[m-1]

    Each sequence has an array for each step k, shaped [transitions, ...], and all of them broadcast
    together. `is_inside[k]` is true where k < m. `where` is the framework's own.
    """
    reward, discount = rewards[0], discounts[0]
    for k in range(1, len(rewards)):
        weight = discount * agent_discount
        reward = where(is_inside[k], reward + weight * rewards[k], reward)
        discount = where(is_inside[k], weight * discounts[k], discount)
    return reward, discount
