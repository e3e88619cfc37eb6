"""A stand-in server for the time between two engines, which refuses inserts of bad priorities.

A stock writer resends whatever was not acknowledged, so the item that killed one engine's table
would kill the next one's too. Only an error that it does not retry makes it stop.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

import grpc

from replaysvc.wire.generated.reverb_pb2 import InsertRequest

_MAX_CALLS = 1024
_OPTIONS = (("grpc.max_receive_message_length", -1), ("grpc.so_reuseport", 0))


@contextlib.contextmanager
def refusing_bad_priorities(
    address: str, tables: Collection[str], on_refusal: Callable[[str, str], None]
) -> Iterator[None]:
    """Serves `address`, storing nothing. `on_refusal` gets a writer's address and its error."""

    def insert(requests: Iterator[bytes], context: Any) -> None:
        for request in requests:
            for item in InsertRequest.FromString(request).items:
                if item.table in tables and not item.priority >= 0:
                    problem = f"table {item.table!r} cannot take the priority {item.priority}"
                    on_refusal(context.peer(), problem)
                    context.abort(grpc.StatusCode.INVALID_ARGUMENT, problem)
        answer_unavailable(requests, context)

    def answer_unavailable(_: Iterator[bytes], context: Any) -> None:
        time.sleep(0.1)  # stock clients retry without a pause
        context.abort(grpc.StatusCode.UNAVAILABLE, "the server is repairing a table")

    class Router(grpc.GenericRpcHandler):  # type: ignore[misc]
        def service(self, call: Any) -> Any:
            is_insert = call.method.endswith("/InsertStream")
            return grpc.stream_stream_rpc_method_handler(
                insert if is_insert else answer_unavailable
            )

    with concurrent.futures.ThreadPoolExecutor(_MAX_CALLS) as threads:
        server = grpc.server(threads, [Router()], options=_OPTIONS)
        server.add_insecure_port(address)
        server.start()
        try:
            yield
        finally:
            server.stop(grace=0.25).wait()
