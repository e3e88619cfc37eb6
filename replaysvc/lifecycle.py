"""What belongs to the process as a whole: forks, and the flush at exit."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar

from replaysvc.errors import ReplayError

# How long an exit, or an adder that is garbage collected, waits for a server that takes nothing.
EXIT_SECONDS = 10.0

_Member = TypeVar("_Member")


class Registry(Generic[_Member]):
    """A weak set that any thread may add to or iterate over, with no lock."""

    def __init__(self) -> None:
        self._references: set[weakref.ref[_Member]] = set()

    def add(self, member: _Member) -> None:
        self._references.add(weakref.ref(member, self._references.discard))

    def __iter__(self) -> Iterator[_Member]:
        members = (reference() for reference in self._references.copy())
        return (member for member in members if member is not None)


class Closable(Protocol):
    def shut_down(self, timeout: float) -> None:
        """Finishes within the time, logs whatever is lost, and never raises."""


channels: Registry[object] = Registry()
_closables: Registry[Closable] = Registry()
_has_connected = _is_forked = _is_exiting = False
_hooked_process: int | None = None


def note_channel(channel: object) -> None:
    """Called before gRPC is used. From then on, a forked child cannot use it."""
    global _has_connected
    refuse_after_fork()
    # gRPC's own fork handlers write to stderr, stall the parent and at times abort the child.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    _has_connected = True
    channels.add(channel)


def is_forked() -> bool:
    return _is_forked


def refuse_after_fork() -> None:
    if _is_forked:
        raise ReplayError(
            "this process was forked after replaysvc had connected, and gRPC does not survive a "
            "fork. Start it with multiprocessing.get_context('spawn'), or fork before first use."
        )


def _after_fork_in_child() -> None:
    global _is_forked
    _is_forked = _has_connected
    for channel in channels:
        # Leaked on purpose: finalising it here, even at exit, would shut the parent's socket.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(channel))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)


def shut_down_at_exit(member: Closable) -> None:
    global _hooked_process
    _closables.add(member)
    if _hooked_process == os.getpid():
        return
    atexit.register(shut_down_all)
    # A process that multiprocessing forked skips atexit, and runs these finalizers instead.
    if util := sys.modules.get("multiprocessing.util"):
        if util.is_exiting():
            _shut_down_after_threads()
        else:
            util.Finalize(None, _shut_down_after_threads, exitpriority=100)
    _hooked_process = os.getpid()


def is_exiting() -> bool:
    return _is_exiting


def shut_down_all() -> None:
    global _is_exiting
    if not _is_forked:
        _is_exiting = True
        deadline = time.monotonic() + EXIT_SECONDS
        for member in _closables:
            member.shut_down(max(0.25, deadline - time.monotonic()))


def _shut_down_after_threads() -> None:
    """Multiprocessing finalises when the target returns, while its threads may still be adding."""

    def running() -> list[threading.Thread]:
        own = (threading.main_thread(), waiter)
        return [t for t in threading.enumerate() if t.is_alive() and not t.daemon and t not in own]

    def wait_and_shut_down() -> None:
        threading.main_thread().join()
        while threads := running():
            threads[0].join()
        shut_down_all()

    waiter = threading.Thread(target=wait_and_shut_down, name="replaysvc-exit", daemon=False)
    if running():
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting, so atexit will run
            waiter.start()
    else:
        shut_down_all()
