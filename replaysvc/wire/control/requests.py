"""Asks a supervisor to do something. Its reply is short, and comes in the status."""

from __future__ import annotations

import secrets

from replaysvc.wire.generated.control_pb2 import Reply, Request
from replaysvc.wire.rpc import retry
from replaysvc.wire.rpc.connection import Connection, call_with_retries
from replaysvc.wire.rpc.retry import Wait, WaitReason
from replaysvc.wire.rpc.server_info import ServerInfo


def ask_supervisor(connection: Connection, request: Request, wait: Wait) -> Reply | None:
    """Gives the request an id. Returns None from a stock Reverb server, which has no supervisor."""
    request.id = secrets.randbits(64)
    asked_engine = None

    def fetch_and_ask() -> ServerInfo:
        nonlocal asked_engine
        server = connection.fetch_info(fresh_status=True)
        # An engine that has restarted never got the request.
        if server.status and asked_engine != server.identity:
            connection.post(request)
            asked_engine = server.identity
        return server

    for _ in retry.polling(shortest=0.004):
        if not (status := call_with_retries(fetch_and_ask, wait, [connection]).status):
            break
        for reply in status.replies:
            if reply.id == request.id:
                return reply
        is_saving = status.checkpoints.saving_since > 0
        wait.check_deadline(WaitReason("it is saving", True) if is_saving else retry.NO_ANSWER_YET)
    return None
