"""Keeps the interpreter alive until TensorFlow's threads have left our Python code.

Python ends any thread that wants the GIL once it has begun to shut down, and a tf.data iterator
then waits for that thread for ever.
"""

from __future__ import annotations

import atexit
import sys
import threading
import time

from replaysvc import lifecycle

_MOST_SECONDS = 5.0
_LOOK_SECONDS = 0.02
# A thread is briefly in no Python frame between a callback's error and TensorFlow's report of it.
_QUIET_LOOKS = 3

_callers: set[int] = set()


def note_caller() -> None:
    _callers.add(threading.get_ident())


def _is_called() -> bool:
    # A thread that Python did not start is listed, if at all, as a dummy.
    own = {t.ident for t in threading.enumerate() if not isinstance(t, threading._DummyThread)}
    return not (_callers - own).isdisjoint(sys._current_frames())


@atexit.register
def _see_callers_out() -> None:
    if not _callers:
        return
    lifecycle.shut_down_all()  # ends their waits
    deadline, quiet = time.monotonic() + _MOST_SECONDS, 0
    while quiet < _QUIET_LOOKS and time.monotonic() < deadline:
        time.sleep(_LOOK_SECONDS)
        quiet = 0 if _is_called() else quiet + 1
