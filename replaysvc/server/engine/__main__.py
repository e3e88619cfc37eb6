"""Carries out the supervisor's commands. Each is a line of JSON on stdin, answered on stdout.

    the plan  ->  {}  once the checkpoint is loaded; the port is still closed
    "open"    ->  {}  once it is serving
    "save"    ->  {}  once Reverb has written a checkpoint
    "seal"    ->  {}  once no client can reach it any more

An answer is {"error": text} if the command failed, or {"fatal": text} if no engine of this build
can work. While serving, the engine also prints {"open_files": {...}} every second, unasked.
The supervisor ends the engine by killing it.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from typing import Any, NoReturn

from . import LOADED_LINE, PROTOCOL_VERSION, admission, native, network, process

_CONNECT_SECONDS = 60


class _Pipes:
    """The pipes to the supervisor. Whatever else is printed goes to stderr, which is the log."""

    def __init__(self) -> None:
        self._out = open(os.dup(sys.stdout.fileno()), "w")  # noqa: SIM115
        self._lock = threading.Lock()
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def send(self, **fields: object) -> None:
        with self._lock:
            print(json.dumps(fields), file=self._out, flush=True)

    def exit_with(self, **fields: str) -> NoReturn:
        self.send(**fields)
        os._exit(1)

    def receive(self) -> Any:
        line = sys.stdin.readline()
        if not line:
            os._exit(1)
        return json.loads(line)

    def wait_for(self, *commands: str) -> str:
        while (command := self.receive()) not in commands:
            self.send(error=f"unknown command {command!r}: expected {' or '.join(commands)}")
        return str(command)


def main() -> None:
    pipes = _Pipes()
    plan = pipes.receive()
    if plan.get("protocol") != PROTOCOL_VERSION:
        pipes.exit_with(
            fatal=f"it speaks protocol {PROTOCOL_VERSION}, and the supervisor "
            f"{plan.get('protocol')}. If replaysvc was upgraded meanwhile, start the server again"
        )
    process.set_up(plan["supervisor_pid"])
    reverb = native.load_reverb(plan["reverb_library"], plan["tensorflow_library"])

    def wait_for_open() -> None:
        print(LOADED_LINE, file=sys.stderr, flush=True)
        pipes.send()
        pipes.wait_for("open")

    # Reverb hands a raw pointer to any local sampler whose process id is its own, even one in
    # another container. `sched_yield` returns 0, the id of no process.
    native.redirect(reverb, "getpid", native.libc.sched_yield)
    native.save_without_compressing(plan["tensorflow_library"])
    listener = network.Listener(reverb, plan["port"], plan["loopback"], wait_for_open)
    gate = admission.Gate(reverb, plan["port"], plan["private_socket"])
    tables = [_build_table(reverb, table) for table in plan["tables"]]
    restore = plan["restore"] and os.fsencode(plan["restore"])
    checkpointer = reverb.create_default_checkpointer(plan["saves"], "", restore)
    try:
        _server = reverb.Server(tables, plan["port"], checkpointer)
    except Exception as error:
        pipes.exit_with(error=str(listener.error or error))
    if not listener.is_bound:
        pipes.exit_with(
            fatal="this build of dm-reverb bypasses the hook on bind(), "
            "so it would listen on every network interface"
        )
    client = reverb.Client(f"unix-abstract:{plan['private_socket']}")
    pipes.send()
    threading.Thread(target=_report_open_files, args=(gate, pipes), daemon=True).start()

    while True:
        command = pipes.wait_for("save", "seal")
        try:
            if command == "seal":
                client.ServerInfo(_CONNECT_SECONDS)  # connects, which is impossible afterwards
                listener.cut_clients_off()
            else:
                os.chdir(plan["folder"])  # it may have been deleted and made again
                client.Checkpoint()
        except Exception as error:
            pipes.send(error=str(error))
        else:
            pipes.send()


def _report_open_files(gate: admission.Gate, pipes: _Pipes) -> None:
    while True:
        pipes.send(open_files=gate.usage())
        time.sleep(1)


def _build_table(reverb: Any, table: dict[str, Any]) -> Any:
    """Selectors and the signature are serialized protocol buffers, in hex."""
    return reverb.Table(
        name=table["name"],
        sampler=reverb.selector_from_proto(bytes.fromhex(table["sampler"])),
        remover=reverb.selector_from_proto(bytes.fromhex(table["remover"])),
        max_size=table["max_size"],
        max_times_sampled=table["max_times_sampled"],
        rate_limiter=reverb.RateLimiter(**table["rate_limiter"]),
        extensions=[],
        signature=None if table["signature"] is None else bytes.fromhex(table["signature"]),
    )


if __name__ == "__main__":
    main()
