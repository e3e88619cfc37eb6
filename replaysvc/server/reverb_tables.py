"""`reverb.Table` objects, as Acme's builders make them, turned into a configuration."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from replaysvc.config.model import Config, Table
from replaysvc.config.sampling import Limiter, RateLimit
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.messages import Faults, FieldError
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.wire.tables import decode_selector

_UNBOUNDED = sys.float_info.max


def config_from_tables(tables: Iterable[Any]) -> Config:
    """The configuration that serves these `reverb.Table`s. `dump_config` makes it a replay.yaml.

    Settings and signatures carry over. Items do not, and the objects stay apart from the server:
    ask a client, not `table.can_sample`.
    """
    if not isinstance(tables, Iterable) or isinstance(tables, str | Mapping):
        raise SpecError(f"expected a list of reverb.Table objects, not a {type(tables).__name__}")
    converted: dict[str, Table] = {}
    faults = Faults()
    for index, table in enumerate(tables):
        info = getattr(table, "info", None)
        if info is None or not hasattr(info, "rate_limiter_info"):
            faults.add(f"expected a reverb.Table, not a {type(table).__name__}", "tables", index)
            continue
        with faults.under("tables", info.name):
            if info.name in converted:
                raise FieldError("two tables have this name: rename one")
            _require_no_extensions(table)
            converted[info.name] = _table(info)
    faults.raise_any()
    return Config(tables=converted)


def _require_no_extensions(table: Any) -> None:
    # `info` does not list them.
    if extensions := getattr(table, "_extensions", ()):
        names = ", ".join(type(extension).__name__ for extension in extensions)
        message = f"{names} cannot follow the table into the server's process: remove it"
        raise FieldError(message, ("extensions",))


def _table(info: Any) -> Table:
    if info.current_size:
        raise FieldError(
            f"holds {info.current_size} item(s), which would be left behind: pass a fresh table"
        )
    signature = "unchecked" if info.signature is None else _signature(info.signature)
    shared: dict[str, Any] = {"signature": signature, "max_size": info.max_size}
    sampler, remover = map(decode_selector, (info.sampler_options, info.remover_options))
    uses, limiter = max(0, info.max_times_sampled), _limiter(info.rate_limiter_info)
    queue = Table(**shared, queue=True)
    if (sampler, remover, uses, limiter) == ("fifo", "fifo", 1, queue.limiter):
        return queue
    return Table(
        **shared,
        sampler=sampler,
        remover=remover,
        max_times_sampled=uses,
        rate_limit=_rate_limit(limiter),
    )


def _limiter(info: Any) -> Limiter:
    low, high = max(info.min_diff, -_UNBOUNDED), min(info.max_diff, _UNBOUNDED)
    return Limiter(info.min_size_to_sample, info.samples_per_insert, low, high)


def _rate_limit(limiter: Limiter) -> Any:
    """The shortest entry that gives exactly this limiter."""
    min_size, ratio, low, high = limiter
    if not limiter.has_ratio:
        return None if min_size == 1 else RateLimit(min_size=min_size)
    centre, buffer = ratio * min_size, high / 2 - low / 2
    is_centred = (centre - buffer, centre + buffer) == (low, high)
    return {
        "min_size": min_size,
        "samples_per_insert": ratio,
        "error_buffer": buffer if is_centred else (low, high),
    }


def _signature(specs: Any) -> Nest:
    leaves = []
    for label, spec in nests.labelled_leaves(specs, "signature"):
        if spec.shape.rank is None:
            raise FieldError(f"{label} has an unknown rank: give it a shape, with None where open")
        if spec.dtype.name not in (*nests.DTYPE_NAMES, "string"):
            raise FieldError(f"{label} is {spec.dtype.name}, which replaysvc does not store")
        leaves.append(Leaf(tuple(spec.shape.as_list()), nests.dtype_named(spec.dtype.name)))
    return nests.builder(specs)(leaves)
