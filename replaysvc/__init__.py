"""Experience replay for reinforcement learning, on Reverb."""

from replaysvc.errors import ReplayError, ReplayTimeout, SpecError

__all__ = ["ReplayError", "ReplayTimeout", "SpecError"]
