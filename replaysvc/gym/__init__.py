"""Gymnasium environments as a source of experience. Gymnasium itself is imported on use."""

from replaysvc.gym.recording import autoreset_mode, record
from replaysvc.specs.spaces import spec_from_space

__all__ = ["autoreset_mode", "record", "spec_from_space"]
