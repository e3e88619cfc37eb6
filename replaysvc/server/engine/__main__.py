"""The engine's side of its talk with the supervisor: one line of JSON for another.

    the plan  ->  {}  once the checkpoint is loaded; the port is still closed
    "open"    ->  {}  once it is serving
    "save"    ->  {}  once Reverb has written a checkpoint
    "seal"    ->  {}  once no client can reach it any more

Any answer may be {"error": text} instead. The supervisor ends the engine by killing it.
"""

from __future__ import annotations

import json
import os
import sys
from typing import Any

from replaysvc.server.engine import native, network, process
from replaysvc.wire.generated.reverb_pb2 import TableCheckpoint

_CONNECT_SECONDS = 60


def main() -> None:
    answers = open(os.dup(sys.stdout.fileno()), "w")  # noqa: SIM115
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def answer(**fields: str) -> None:
        print(json.dumps(fields), file=answers, flush=True)

    def wait_for_open() -> None:
        answer()
        _receive()

    plan = _receive()
    process.set_up(plan["supervisor_pid"])
    reverb = native.load_reverb()
    # Reverb hands a raw pointer to any local sampler whose process id is its own, even one in
    # another container. `sched_yield` returns 0, the id of no process.
    native.redirect(reverb, "getpid", native.libc.sched_yield)
    listener = network.Listener(reverb, plan["port"], plan["loopback"], wait_for_open)
    tables = [_build_table(reverb, bytes.fromhex(record)) for record in plan["tables"]]
    checkpointer = reverb.create_default_checkpointer(plan["saves"], "", plan["restore"])
    try:
        _server = reverb.Server(tables, plan["port"], checkpointer)
    except Exception as error:
        answer(error=str(listener.error or error))
        os._exit(1)
    client = reverb.Client(f"127.0.0.1:{plan['port']}")
    answer()

    while True:
        command = _receive()
        try:
            if command == "seal":
                client.ServerInfo(_CONNECT_SECONDS)  # there is no connecting afterwards
                listener.cut_clients_off()
            else:
                client.Checkpoint()
        except Exception as error:
            answer(error=str(error))
        else:
            answer()


def _receive() -> Any:
    line = sys.stdin.readline()
    if not line:
        os._exit(1)
    return json.loads(line)


def _build_table(reverb: Any, record: bytes) -> Any:
    table = TableCheckpoint.FromString(record)
    limiter = table.rate_limiter
    return reverb.Table(
        name=table.table_name,
        sampler=reverb.selector_from_proto(table.sampler.SerializeToString()),
        remover=reverb.selector_from_proto(table.remover.SerializeToString()),
        max_size=table.max_size,
        max_times_sampled=table.max_times_sampled,
        rate_limiter=reverb.RateLimiter(
            samples_per_insert=limiter.samples_per_insert,
            min_size_to_sample=limiter.min_size_to_sample,
            min_diff=limiter.min_diff,
            max_diff=limiter.max_diff,
        ),
        extensions=[],
        signature=table.signature.SerializeToString() if table.HasField("signature") else None,
    )


if __name__ == "__main__":
    main()
