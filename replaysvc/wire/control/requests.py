"""Requests to a server's supervisor that wait for its reply."""

from __future__ import annotations

import secrets
import time

from replaysvc.wire.generated.control_pb2 import Reply, Request
from replaysvc.wire.rpc import retry
from replaysvc.wire.rpc.connection import Connection, ServerInfo, call_with_retries
from replaysvc.wire.rpc.retry import Wait, WaitReason

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.004, 0.05


def ask_supervisor(connection: Connection, request: Request, wait: Wait) -> Reply | None:
    """Gives the request an id. Returns None from a stock Reverb server, which has no supervisor."""
    request.id = secrets.randbits(64)
    asked_engine, pause = None, _FIRST_PAUSE_SECONDS

    def fetch_and_ask() -> ServerInfo:
        nonlocal asked_engine
        server = connection.fetch_info(fresh_status=True)
        # An engine that has restarted never got the request.
        if server.status and asked_engine != server.identity:
            connection.post(request)
            asked_engine = server.identity
        return server

    while status := call_with_retries(fetch_and_ask, wait, [connection]).status:
        for reply in status.replies:
            if reply.id == request.id:
                return reply
        is_saving = status.checkpoints.saving_since > 0
        wait.check_deadline(WaitReason("it is saving", True) if is_saving else retry.NO_ANSWER_YET)
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
    return None
