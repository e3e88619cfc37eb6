"""Real SIGINTs at seeded random moments."""

import random
import signal


class Interrupter:
    """`survives(call)` runs a call with a Ctrl-C due within `within` seconds of its start."""

    def __init__(self, seed, within):
        self._random, self._within = random.Random(seed), within
        self._is_armed = False
        self.count = 0

    def __enter__(self):
        self._handlers = (
            signal.signal(signal.SIGALRM, self._on_alarm),
            signal.signal(signal.SIGINT, signal.default_int_handler),
        )
        self._timer = signal.setitimer(signal.ITIMER_REAL, 0)  # pytest-timeout's
        return self

    def __exit__(self, *exception):
        signal.signal(signal.SIGALRM, self._handlers[0])
        signal.signal(signal.SIGINT, self._handlers[1])
        signal.setitimer(signal.ITIMER_REAL, *self._timer)

    def survives(self, call, *arguments, **keywords):
        """False if the call was interrupted."""
        try:
            try:
                self._is_armed = True
                # Even on a log scale, so that short calls are hit as often as long ones.
                signal.setitimer(signal.ITIMER_REAL, self._within / 300 ** self._random.random())
                call(*arguments, **keywords)
            finally:
                self._is_armed = False
        except KeyboardInterrupt:
            self.count += 1
            return False
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        return True

    def _on_alarm(self, *_):
        if self._is_armed:
            self._is_armed = False
            signal.raise_signal(signal.SIGINT)
