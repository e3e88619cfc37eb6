"""The supervisor as the child of a program that called `serve`."""

from __future__ import annotations

import json
import os
import sys
import threading
import time

from replaysvc.config.model import Config
from replaysvc.errors import ReplayError
from replaysvc.server import events, supervisor
from replaysvc.server.settings import Settings


def main() -> None:
    stop = supervisor.Stop()
    plan = json.loads(sys.stdin.readline())
    threading.Thread(
        target=_stop_when_parent_ends, args=(plan["parent_pid"], stop), daemon=True
    ).start()
    events.write_to_stderr(as_json=True)
    try:
        supervisor.run(Config.model_validate(plan["config"]), Settings(**plan["settings"]), stop)
    except ReplayError as error:
        events.failure(error)
        sys.exit(1)


def _stop_when_parent_ends(parent_pid: int, stop: supervisor.Stop) -> None:
    # Polls, because a pipe would stay open in the parent's forks, and PR_SET_PDEATHSIG fires when
    # the thread that started this process ends.
    while os.getppid() == parent_pid:
        time.sleep(0.1)
    stop.request()


if __name__ == "__main__":
    main()
