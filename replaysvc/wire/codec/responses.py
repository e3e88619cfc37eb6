"""Sample responses to records, by a fast path where the data allows and else the general one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from google.protobuf.message import DecodeError

from replaysvc.errors import ReplayError
from replaysvc.specs.nests import Nest
from replaysvc.wire.codec import encode
from replaysvc.wire.codec.decode import Decoder, Record, StoredItem
from replaysvc.wire.codec.decode_fast import FastDecoder
from replaysvc.wire.generated.reverb_pb2 import SampleColumns, SampleResponse

# After the fast path fails, this many responses skip it: trying costs a second parse.
_RESPONSES_BETWEEN_TRIES = 4


class ResponseReader:
    """Reads the responses of one stream, in order."""

    def __init__(self, signature: Nest) -> None:
        self._decoder = Decoder(signature)
        self._fast = FastDecoder(self._decoder)
        self._skips = 0
        self._parts: list[SampleResponse.Entry] = []

    def read(self, response: bytes) -> Sequence[Record | ReplayError]:
        """Each sample that ends in this response, or the error that names it."""
        try:
            if self._skips or self._parts:
                self._skips = max(0, self._skips - 1)
            elif (records := self.read_fast(response)) is not None:
                return records
            else:
                self._skips = _RESPONSES_BETWEEN_TRIES
            return self.read_general(response)
        except DecodeError as error:
            raise ReplayError(f"a response of {len(response)} bytes is damaged: {error}") from None

    def restart(self) -> None:
        """Forgets a sample that a broken stream left unfinished."""
        self._parts = []

    def read_general(self, response: bytes) -> list[Record | ReplayError]:
        results: list[Record | ReplayError] = []
        for entry in SampleResponse.FromString(response).entries:
            self._parts.append(entry)
            if entry.end_of_sequence:
                info = self._parts[0].info
                chunks = {chunk.chunk_key: chunk for part in self._parts for chunk in part.data}
                self._parts = []
                try:
                    stored = StoredItem(info.item, chunks, info.probability, info.table_size)
                    results.append(self._decoder.decode(stored))
                except ReplayError as error:
                    results.append(error)
        return results

    def read_fast(self, response: bytes) -> list[Record] | None:
        """None unless every sample is whole, and laid out as our adders do."""
        entries = SampleColumns.FromString(response).entries
        info, item, chunks = entries.info, entries.info.item, entries.data
        fields = (item.key, info.probability, info.table_size, item.priority, item.times_sampled)
        counts = {len(field) for field in (*fields, item.flat_trajectory, entries.end_of_sequence)}
        if len(counts) > 1 or len(chunks.chunk_key) != len(chunks.data) or chunks.delta_encoded:
            return None
        if not all(entries.end_of_sequence[:]):
            return None
        varints = encode.long_varints(np.array(chunks.chunk_key[:], np.uint64))
        parts = item.flat_trajectory[:], varints.view("V10").ravel().tolist(), chunks.data[:]
        columns = self._fast.inline_items(*parts) if counts == {len(varints)} else None
        columns = columns or self._fast.shared_items(*parts)
        if columns is None:
            return None
        keys, probabilities, sizes, priorities, uses = (field[:] for field in fields)
        return list(zip(keys, probabilities, sizes, priorities, uses, columns, strict=True))
