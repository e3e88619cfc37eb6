"""Takes entries out of a reserved queue, for a thread that writes them to the disk."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator

from replaysvc.server.engine_handle import Engine
from replaysvc.wire.rpc import messages
from replaysvc.wire.rpc.channel import Channel

# Past this many responses, entries wait in the engine. One holds about 1 MiB, or a single entry.
_WAITING_RESPONSES = 8
# With no entries, or after a write that failed, the writing thread gets another turn this soon.
IDLE_SECONDS = 0.5


class Inbox:
    def __init__(self, engine: Engine) -> None:
        self.channel, self.stop = Channel(engine.private_address), threading.Event()
        self.responses: queue.Queue[list[bytes]] = queue.Queue(_WAITING_RESPONSES)

    def take(self, most_bytes: int) -> list[bytes]:
        """All the entries that wait, so that they can share a sync. Waits a while for the first."""
        entries: list[bytes] = []
        size = 0
        with contextlib.suppress(queue.Empty):
            while size < most_bytes and (more := self.responses.get(not entries, IDLE_SECONDS)):
                entries += more
                size += sum(map(len, more))
        return entries


@contextlib.contextmanager
def draining(engine: Engine, table: str, *jobs: Callable[[Inbox], None]) -> Iterator[None]:
    """Drains `table` into an inbox, and runs each job on a thread until `Inbox.stop` is set."""
    inbox = Inbox(engine)

    def receive(inbox: Inbox) -> None:
        for entries in messages.drain(inbox.channel, table):
            inbox.responses.put([content for _, content in entries])

    def run(job: Callable[[Inbox], None]) -> None:
        try:
            job(inbox)
        except Exception as error:
            # Nearly always the engine has died, and then the supervisor stops this first.
            if not inbox.stop.wait(1):
                engine.fault = engine.fault or f"the reader of {table!r} failed: {error!r}"

    threads = [threading.Thread(target=run, args=(x,), daemon=True) for x in (receive, *jobs)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        inbox.stop.set()
        inbox.channel.close()
        with contextlib.suppress(queue.Full):
            inbox.responses.put_nowait([])
        for thread in threads[1:]:
            thread.join()
        while threads[0].is_alive():
            with contextlib.suppress(queue.Empty):
                inbox.responses.get(timeout=0.01)
