"""The tables that a server has beside those of replay.yaml. None ever makes a writer wait."""

from __future__ import annotations

from replaysvc.config.model import Config, Table
from replaysvc.wire.rpc import control

_MAX_WAITING_REQUESTS = 4096


def reserved_tables(config: Config) -> dict[str, Table]:
    return {
        control.STATUS_TABLE: Table(signature=control.MESSAGE_SIGNATURE, max_size=1),
        control.REQUEST_TABLE: Table(
            signature=control.MESSAGE_SIGNATURE,
            max_size=_MAX_WAITING_REQUESTS,
            sampler="fifo",
            max_times_sampled=1,
        ),
    }
