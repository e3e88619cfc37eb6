"""Work on a thread of its own, where Ctrl-C cannot reach it.

gRPC takes locks in Python code, so an interrupt inside it can leave one held for good.
"""

from __future__ import annotations

import _thread
from collections.abc import Callable
from typing import Generic, TypeVar

from replaysvc.notifier import Notifier

_Result = TypeVar("_Result")


def start_thread(function: Callable[[], object]) -> None:
    """Starts a daemon in one step. `threading.Thread.start` waits on an Event."""
    _thread.start_new_thread(function, ())


class Task(Generic[_Result]):
    """Starts at once, and runs to its end whether or not anyone waits for it."""

    _result: _Result

    def __init__(self, function: Callable[[], _Result]) -> None:
        self.is_done = False
        self._errors: list[BaseException] = []  # at most one
        self._finished = Notifier()
        try:
            start_thread(lambda: self._run(function))
        except RuntimeError:  # Python 3.12 starts no thread in an atexit handler
            self._run(function)

    def wait(self, seconds: float) -> bool:
        """Whether it ended within the time."""
        return self._finished.wait_for(lambda: self.is_done, seconds)

    def result(self) -> _Result:
        """What the function returned or raised. Call it once, when the task is done."""
        if self._errors:
            raise self._errors.pop()  # if kept, it would hold the callers' frames in a cycle
        return self._result

    def _run(self, function: Callable[[], _Result]) -> None:
        try:
            self._result = function()
        except BaseException as error:
            self._errors.append(error)
        self.is_done = True
        self._finished.notify()
        del self  # an error's traceback holds this frame
