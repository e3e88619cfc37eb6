"""Where the values lie in a chunk's bytes, told without parsing them.

Chunks of one type and one length differ only in their values. So one of them is parsed, and the
rest are recognised by their length and the bytes around the values.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from replaysvc.wire import decoding, encoding, templates
from replaysvc.wire.caches import remember
from replaysvc.wire.generated.reverb_pb2 import Chunk

# Compressed images come in a few thousand lengths.
_MAX_FORMS = 8192


class Form(NamedTuple):
    """A chunk of uncompressed tensors, or of one compressed tensor."""

    # Cuts out everything but the values, which must be as it was when the form was first seen.
    framing: Callable[[bytes], Hashable]
    expected_framing: Hashable
    # Equal for chunks that one plan can read.
    kind: Hashable
    # Where each tensor's values begin, after `skipped` bytes are dropped and the rest expanded.
    starts: Sequence[int]
    skipped: int = 0
    expanded_size: int = 0  # 0 unless compressed


class Forms:
    def __init__(self) -> None:
        self._by_length: dict[int, Form] = {}

    def of(self, chunks: list[bytes]) -> list[Form] | None:
        """None if one of the chunks is neither."""
        forms = []
        for data in chunks:
            form = self._by_length.get(len(data))
            if form is None or form.framing(data) != form.expected_framing:
                if (form := _parse(data)) is None:
                    return None
                remember(self._by_length, len(data), form, _MAX_FORMS)
            forms.append(form)
        return forms


def _parse(data: bytes) -> Form | None:
    parsed = Chunk.Data.FromString(data)
    parsed.DiscardUnknownFields()
    if not parsed.tensors or parsed.SerializeToString() != data:
        return None
    if len(parsed.tensors) == 1 and (size := decoding.expanded_size(tensor := parsed.tensors[0])):
        skipped = len(data) - len(tensor.tensor_content)
        header = operator.itemgetter(slice(skipped + len(encoding.varint(size))))
        return Form(header, header(data), (tensor.dtype, tensor.tensor_shape), (0,), skipped, size)
    sizes = [decoding.literal_size(tensor) for tensor in parsed.tensors]
    if None in sizes:
        return None
    values = templates.raw_places(parsed, [size or 0 for size in sizes])
    starts = [place.start for place in values]
    framing = operator.itemgetter(*map(slice, [0, *(place.stop for place in values[:-1])], starts))
    return Form(framing, framing(data), framing(data), starts)
