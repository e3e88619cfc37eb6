"""A replay buffer for Stable-Baselines3, which the extra `sb3` installs."""

from replaysvc.sb3.buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]
