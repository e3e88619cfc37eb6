"""Asks supervisors for what is too large for the status, which every client polls."""

from __future__ import annotations

import secrets
import time

from replaysvc.errors import ReplayError
from replaysvc.wire.generated.watching_pb2 import Answer, ClientMessage, Question
from replaysvc.wire.rpc import messages
from replaysvc.wire.rpc.channel import Channel, Unreachable
from replaysvc.wire.rpc.connection import Connection, call_with_retries
from replaysvc.wire.rpc.retry import Wait
from replaysvc.wire.rpc.shards import Shards

# Reverb cannot fetch an item by key, so an asker samples the few answers until it meets its own.
_DRAWS, _PAUSE_SECONDS = 40, 0.01


class NotKept(ReplayError):
    """The server takes no reports."""


def ask(shards: Shards, table: str = "", items: int = 0) -> list[Answer]:
    """From each shard that is up: its reports, or with a table its copies of that many items."""
    question = Question(id=secrets.randbits(63) + 1, table=table, items=min(items, 1 << 62))
    connections = {each.address: each.another() for each in shards.connections}
    servers = shards.fetch_info()

    def attempt() -> list[Answer]:
        nonlocal servers
        try:
            ours = (connections[server.address] for server in servers if server.status)
            return [ask_one(each, question) for each in ours]
        except Unreachable:
            servers = shards.fetch_info()
            raise

    wait = Wait(f"no answer from the supervisor at {shards.name}", shards.timeout)
    if answers := call_with_retries(attempt, wait, list(connections.values())):
        return answers
    raise NotKept(
        f"the server at {shards.name} is stock Reverb, which keeps no list of actors or learners "
        "and no copies of items: serve the tables with `replaysvc serve`"
    )


def ask_one(connection: Connection, question: Question) -> Answer:
    """Posts a question and polls for its answer, in one attempt. It closes the connection."""

    def exchange(channel: Channel) -> Answer:
        message = ClientMessage(question=question).SerializeToString()
        messages.post(channel, messages.MESSAGE_TABLE, message, None)
        for _ in range(_DRAWS):
            answer = messages.fetch(channel, messages.ANSWER_TABLE, Answer)
            if answer and answer.id == question.id:
                messages.remove(channel, messages.ANSWER_TABLE, [question.id], None)
                return answer
            time.sleep(_PAUSE_SECONDS)
        raise Unreachable("it is answering others")

    try:
        return connection.watched(exchange)
    finally:
        connection.close()
