"""Cancels pending autoresets, which `reset` fails to do in some Gymnasium vector environments.

Under next-step, a member whose episode has just ended would be reset again by the first step after
`reset`. Nothing in that step's result tells it from a real one, so it would join two episodes.
"""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray


def cancel_autoresets(envs: Any, due: NDArray[np.bool_]) -> None:
    """Call this just before `reset`. It does no harm where Gymnasium cancels them itself.

    Args:
        envs: A vector environment without its wrappers.
        due: The members that `reset` will reset, and that also have an autoreset pending.
    """
    if isinstance(envs, gymnasium.vector.AsyncVectorEnv):
        if not envs.shared_memory and envs.autoreset_mode.name == "NEXT_STEP" and due.any():
            # Only a step clears a worker's flag. That step just resets, and ignores its action.
            succeeded = [True] * envs.num_envs
            for index in np.flatnonzero(due):
                envs.parent_pipes[index].send(("step", None))
            for index in np.flatnonzero(due):
                _, succeeded[index] = envs.parent_pipes[index].recv()
            envs._raise_if_errors(succeeded)
    elif hasattr(envs, "func_env") and hasattr(envs, "prev_done"):  # FunctionalJaxVectorEnv
        envs.prev_done = envs.prev_done & False
