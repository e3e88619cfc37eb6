"""Gymnasium environments as a source of experience. Gymnasium itself is imported on use."""

from replaysvc.gym.spaces import spec_from_space

__all__ = ["spec_from_space"]
