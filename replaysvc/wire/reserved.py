"""The tables that a server has beside those of replay.yaml. None ever makes a writer wait."""

from __future__ import annotations

from replaysvc.config.model import Config, Table
from replaysvc.wire.rpc import messages
from replaysvc.wire.weight_tables import NEWEST_ONLY, WeightsTables

# When it is full, a new message pushes out the oldest.
_INBOX = Table(
    signature=messages.MESSAGE_SIGNATURE, max_size=4096, sampler="fifo", max_times_sampled=1
)
_FOR_STEPS = {
    # The queue has no real size limit, since writers limit what they leave in it.
    messages.STEPS_TABLE: _INBOX.model_copy(update={"max_size": 1 << 30}),
    messages.LOG_STATE_TABLE: Table(signature=messages.MESSAGE_SIGNATURE, max_size=1),
    # Mailboxes have no signature, since every client fetches every table's signature.
    **dict.fromkeys(
        messages.MAILBOXES, _INBOX.model_copy(update={"signature": "unchecked", "max_size": 2})
    ),
}


def item_tables(config: Config) -> dict[str, Table]:
    """The tables of replay.yaml that Reverb holds: all but the step tables."""
    return {name: table for name, table in config.tables.items() if not table.steps}


def stored_tables(config: Config) -> dict[str, Table]:
    """The tables that a checkpoint keeps: the item tables, and published weights."""
    weights = map(WeightsTables, config.weights)
    return {
        **item_tables(config),
        **{name: NEWEST_ONLY for x in weights for name in (x.body, x.head)},
    }


def reserved_tables(config: Config) -> dict[str, Table]:
    weights = map(WeightsTables, config.weights)
    return {
        **{name: NEWEST_ONLY for x in weights for name in (x.body, x.head, x.claim)},
        messages.STATUS_TABLE: Table(signature=messages.MESSAGE_SIGNATURE, max_size=1),
        messages.REQUEST_TABLE: _INBOX,
        # Separate from the requests, which many actors' reports would otherwise push out.
        messages.MESSAGE_TABLE: _INBOX,
        messages.ANSWER_TABLE: Table(signature=messages.MESSAGE_SIGNATURE, max_size=8),
        **(_FOR_STEPS if any(table.steps for table in config.tables.values()) else {}),
    }
