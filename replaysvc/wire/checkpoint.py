"""Asks a server to save a checkpoint, and waits for the result."""

from __future__ import annotations

import secrets
import time

from replaysvc.errors import ReplayError
from replaysvc.wire.generated.control_pb2 import Request
from replaysvc.wire.generated.reverb_pb2 import CheckpointResponse
from replaysvc.wire.rpc import control, retry
from replaysvc.wire.rpc.channel import Unreachable
from replaysvc.wire.rpc.connection import Connection, ServerInfo, call_with_retries
from replaysvc.wire.rpc.retry import Wait, WaitReason


def save_checkpoint(connection: Connection, timeout: float | None) -> str:
    """Returns the checkpoint's path on the server."""
    wait = Wait(f"no checkpoint from {connection.address}", timeout)
    request = Request(id=secrets.randbits(64), checkpoint=Request.Checkpoint())
    message, asked = request.SerializeToString(), None

    def look_and_ask() -> ServerInfo:
        nonlocal asked
        view = connection.fetch_info(wait.attempt_seconds, fresh_status=True)
        # An engine that has restarted never got the request.
        if view.status and asked != view.identity:
            seconds = wait.attempt_seconds
            connection.attempt(lambda c: control.post(c, control.REQUEST_TABLE, message, seconds))
            asked = view.identity
        return view

    while status := call_with_retries(look_and_ask, wait).status:
        for reply in status.replies:
            if reply.id == request.id and reply.error:
                raise ReplayError(f"{connection.address} saved no checkpoint: {reply.error}")
            if reply.id == request.id:
                return reply.result
        is_saving = status.checkpoints.saving_since > 0
        wait.check_deadline(WaitReason("it is saving", True) if is_saving else retry.NO_ANSWER_YET)
        time.sleep(retry.RETRY_SECONDS / 2)
    return _save_on_stock_server(connection, wait, timeout)


def _save_on_stock_server(connection: Connection, wait: Wait, timeout: float | None) -> str:
    try:
        response = connection.attempt(lambda channel: channel.call("Checkpoint", b"", timeout))
    except Unreachable as error:
        # Not repeated: saves that overlap on a stock server can leave nothing.
        wait.check_deadline(retry.unreachable(error))
        raise ReplayError(f"{connection.address} saved no checkpoint: {error}") from None
    return CheckpointResponse.FromString(response).checkpoint_path
