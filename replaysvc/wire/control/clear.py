"""Empties an item table."""

from __future__ import annotations

import contextlib
import functools

from replaysvc.wire.control import journal, max_priority
from replaysvc.wire.control.requests import ask_supervisor
from replaysvc.wire.generated.control_pb2 import Request
from replaysvc.wire.generated.journal_pb2 import JournalEntry
from replaysvc.wire.generated.reverb_pb2 import ResetRequest
from replaysvc.wire.rpc.connection import Connection, call_with_retries
from replaysvc.wire.rpc.retry import Wait
from replaysvc.wire.rpc.shards import Shards


def clear_table(shards: Shards, name: str) -> None:
    shards.table(name)
    request = ResetRequest(table=name)

    def clear(connection: Connection) -> None:
        if not journal.submit(connection, JournalEntry(clear=request)):
            connection.change_table("Reset", request.SerializeToString())

    for connection in shards.connections:
        wait = Wait(f"no answer to clearing {name!r} from {connection.address}", shards.timeout)
        # Closed on the way out, so that a call that was given up cannot clear the table later.
        with contextlib.closing(connection.another()) as own:
            call_with_retries(functools.partial(clear, own), wait, [own])
        max_priority.forget(connection, name)
        ask_supervisor(connection, Request(cleared_table=name), wait)
