"""Asks a server to save a checkpoint, and waits for the result."""

from __future__ import annotations

import contextlib

from replaysvc.errors import ReplayError
from replaysvc.wire.control.requests import ask_supervisor
from replaysvc.wire.generated.control_pb2 import Request
from replaysvc.wire.generated.reverb_pb2 import CheckpointResponse
from replaysvc.wire.rpc import retry
from replaysvc.wire.rpc.channel import Unreachable, parse_answer
from replaysvc.wire.rpc.connection import Connection
from replaysvc.wire.rpc.retry import Wait, WaitReason
from replaysvc.wire.rpc.tasks import Task


def save_checkpoint(connection: Connection, timeout: float | None) -> str:
    """Returns the checkpoint's path on the server."""
    wait = Wait(f"no checkpoint from {connection.address}", timeout)
    reply = ask_supervisor(connection, Request(checkpoint=Request.Checkpoint()), wait)
    if reply is None:
        with contextlib.closing(connection.another()) as own:
            return _save_on_stock_server(own, wait)
    if reply.error:
        raise ReplayError(f"{connection.address} saved no checkpoint: {reply.error}")
    return reply.result


def _save_on_stock_server(connection: Connection, wait: Wait) -> str:
    save = Task(lambda: connection.attempt(lambda channel: channel.call("Checkpoint", b"", None)))
    probe: Task[object] | None = None
    while not save.wait(min(1.0, max(0.5, wait.remaining))):
        is_alive = probe is None or probe.is_done
        wait.check_deadline(WaitReason("it is saving", True) if is_alive else retry.NO_ANSWER_YET)
        if is_alive:  # a save is silent, so only other calls show that its link still works
            probe = Task(lambda: connection.fetch_info(retry.UNREACHABLE_SECONDS))
    try:
        return parse_answer(CheckpointResponse, save.result()).checkpoint_path
    except Unreachable as error:
        # Not repeated: saves that overlap on a stock server can leave nothing.
        wait.check_deadline(retry.unreachable(error))
        raise ReplayError(f"{connection.address} saved no checkpoint: {error}") from None
