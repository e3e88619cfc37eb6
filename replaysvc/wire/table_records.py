"""A declared table as the message from which Reverb builds it."""

from __future__ import annotations

from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from replaysvc.specs import items
from replaysvc.specs.model import Prioritized, Selector, Table
from replaysvc.wire import control, signatures
from replaysvc.wire.generated import reverb_pb2

_MessageT = TypeVar("_MessageT", bound=Message)
_MAX_WAITING_REQUESTS = 4096


def parse(kind: type[_MessageT], content: bytes) -> _MessageT | None:
    """The message, or None if the bytes hold something else."""
    try:
        return kind.FromString(content)
    except DecodeError:
        return None


def encode_table(name: str, table: Table) -> reverb_pb2.TableCheckpoint:
    """The table while it is empty."""
    spec, limiter = items.item_spec(table), table.limiter
    return reverb_pb2.TableCheckpoint(
        table_name=name,
        sampler=_encode_selector(table.effective_sampler),
        remover=_encode_selector(table.remover),
        max_size=table.max_size,
        max_times_sampled=table.effective_max_times_sampled,
        rate_limiter=reverb_pb2.TableCheckpoint.Limiter(
            min_size_to_sample=limiter.min_size,
            samples_per_insert=limiter.samples_per_insert,
            min_diff=limiter.min_diff,
            max_diff=limiter.max_diff,
        ),
        signature=None if spec is None else signatures.encode_signature(items.stored_spec(spec)),
    )


def reserved_tables() -> list[reverb_pb2.TableCheckpoint]:
    """The two tables of `control`. Neither ever makes a writer wait."""
    status = Table(signature=control.MESSAGE_SIGNATURE, max_size=1)
    requests = Table(
        signature=control.MESSAGE_SIGNATURE,
        max_size=_MAX_WAITING_REQUESTS,
        sampler="fifo",
        max_times_sampled=1,
    )
    return [
        encode_table(control.STATUS_TABLE, status),
        encode_table(control.REQUEST_TABLE, requests),
    ]


def _encode_selector(selector: Selector) -> reverb_pb2.Selector:
    message = reverb_pb2.Selector()
    if isinstance(selector, Prioritized):
        message.prioritized.priority_exponent = selector.prioritized
    elif selector in ("min_heap", "max_heap"):
        message.heap.min_heap = selector == "min_heap"
    else:
        setattr(message, selector, True)
    return message
