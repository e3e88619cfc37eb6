"""Ends calls whose connection has gone silent. A deadline would also end those that are slow."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator

from replaysvc.wire.rpc.channel import Channel
from replaysvc.wire.rpc.retry import ATTEMPT_SECONDS
from replaysvc.wire.rpc.tasks import start_thread
from replaysvc.wire.rpc.traffic import TrafficWatch

_TICK_SECONDS = 0.2
# More than a handshake and a small call take.
_TRANSFER_BYTES = 2048

# For each call in progress: its channel, and the seconds of silence that it puts up with.
_calls: dict[TrafficWatch, tuple[Channel, float]] = {}


@contextlib.contextmanager
def watching(channel: Channel, silent_seconds: float) -> Iterator[None]:
    """Closes the channel if no byte moves on it for this long."""
    _start()
    progress = TrafficWatch(channel.traffic)
    try:
        _calls[progress] = channel, silent_seconds
        yield
    finally:
        _calls.pop(progress, None)


def is_transferring(channel: Channel) -> bool:
    """Whether a call on the channel is still waiting although data is moving."""
    return any(
        own is channel
        and progress.bytes_moved > _TRANSFER_BYTES
        and progress.silent_seconds < ATTEMPT_SECONDS
        for progress, (own, _) in _calls.copy().items()
    )


@functools.cache
def _start() -> None:
    start_thread(_run)


def _run() -> None:
    while True:
        time.sleep(_TICK_SECONDS)
        _close_silent_channels()


def _close_silent_channels() -> None:
    for progress, (channel, limit) in _calls.copy().items():
        progress.update()
        if progress.silent_seconds > limit and progress in _calls:
            channel.went_silent = True
            channel.close()
