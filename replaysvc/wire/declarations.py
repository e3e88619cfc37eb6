"""How a server publishes replay.yaml, so that a client works on each table that it understands."""

from __future__ import annotations

import functools
import importlib.metadata
import json
from typing import Any

from replaysvc.config.model import Config, Table
from replaysvc.errors import SpecError
from replaysvc.wire.generated.control_pb2 import Status

# How step tables are written and read. A client that knows another way refuses them.
_STEP_PROTOCOL = {"log": 1}


@functools.cache
def release() -> str:
    return importlib.metadata.version("replaysvc")


def publish(tables: dict[str, Any], status: Status) -> None:
    """Writes the declarations into `status`. `tables` is that part of `Config.to_document`."""
    status.release = release()
    for name, table in tables.items():
        own = {**table, "steps": _STEP_PROTOCOL} if "steps" in table else table
        status.declarations[name] = json.dumps(own)


def read(status: Status) -> dict[str, Table | SpecError]:
    """Each table's declaration, or why this client cannot use that table."""
    server = status.release or "0.2"
    return {name: _parse(name, text, server) for name, text in status.declarations.items()}


def mismatch(server: str) -> str:
    return f"the server is replaysvc {server}, and this client is {release()}: upgrade the older"


@functools.lru_cache(maxsize=4096)
def _parse(name: str, text: str, server: str) -> Table | SpecError:
    try:
        table = json.loads(text)
        if "steps" in table:
            if table["steps"] != _STEP_PROTOCOL:
                raise SpecError("the two keep step tables in different ways")
            table["steps"] = {}
        document = {"tables": {name: table}, "weights": table.get("origin")}
        return Config.model_validate(document).tables[name]
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        return SpecError(f"table {name!r} cannot be used ({error}): {mismatch(server)}")
