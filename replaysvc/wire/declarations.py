"""How a server publishes replay.yaml, so that a client works on each table that it understands."""

from __future__ import annotations

import functools
import json
from typing import Any

from replaysvc.config.model import RESERVED_PREFIX, Config, Table
from replaysvc.errors import SpecError
from replaysvc.wire.generated.control_pb2 import Status

# Clients of release 0.1 read `config_json` whole, and refuse the server for any key but these.
_TABLE_KEYS_OF_0_1 = {
    "n_step": {"steps", "discount", "short_starts"},
    "sequence": {"length", "period", "end_of_episode", "mask", "first_row_only"},
    "episode": {"max_length", "mask"},
    "rate_limit": {"min_size", "samples_per_insert", "error_buffer"},
    **dict.fromkeys(("max_size", "sampler", "remover", "queue", "max_times_sampled")),
    **dict.fromkeys(("signature", "environment", "extras")),
}
_LEAF_KEYS_OF_0_1 = {"shape", "dtype", "minimum", "maximum", "frame_stack_axis"}
# They also refuse a configuration with no table.
_PLACEHOLDER = {RESERVED_PREFIX.lstrip("_"): {"signature": "unchecked", "max_size": 1}}


def publish(tables: dict[str, Any], status: Status) -> None:
    """Takes the `tables` of `Config.to_document`, in which each table stands alone."""
    for name, table in tables.items():
        status.declarations[name] = json.dumps(table)
    old = {name: table for name, table in tables.items() if _is_readable_by_0_1(table)}
    status.config_json = json.dumps({"version": 1, "tables": old or _PLACEHOLDER})


def read(status: Status) -> dict[str, Table | SpecError]:
    """Each table's declaration, or why this client cannot use that table."""
    texts = dict(status.declarations) or _split(status.config_json)
    return {name: _parse(name, text) for name, text in texts.items()}


def _is_readable_by_0_1(table: dict[str, Any]) -> bool:
    return all(
        key in _TABLE_KEYS_OF_0_1
        and _has_old_leaves(value, takes_strings=key == "signature")
        and ((known := _TABLE_KEYS_OF_0_1[key]) is None or known >= set(value))
        for key, value in table.items()
    )


def _has_old_leaves(document: Any, takes_strings: bool) -> bool:
    if isinstance(document, dict) and isinstance(dtype := document.get("dtype"), str):
        # Outside a signature, an open size comes with the key `max_length`.
        return set(document) <= _LEAF_KEYS_OF_0_1 and (takes_strings or dtype != "string")
    if not isinstance(document, dict | list):
        return True
    parts = document.values() if isinstance(document, dict) else document
    return all(_has_old_leaves(part, takes_strings) for part in parts)


@functools.lru_cache(maxsize=16)
def _split(config_json: str) -> dict[str, str]:
    """A server of release 0.1 publishes only the whole configuration."""
    try:
        return {
            name: json.dumps(table) for name, table in json.loads(config_json)["tables"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise SpecError("the server's status does not hold a configuration") from None


@functools.lru_cache(maxsize=4096)
def _parse(name: str, text: str) -> Table | SpecError:
    try:
        table = json.loads(text)
        document = {"tables": {name: table}, "weights": table.get("origin")}
        return Config.model_validate(document).tables[name]
    except (ValueError, AttributeError, RecursionError) as error:
        return SpecError(f"table {name!r} needs a newer replaysvc than this one: {error}")
