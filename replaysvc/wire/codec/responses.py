"""Sample responses to records, by the fast decoder where it applies, or else the general one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from google.protobuf.message import DecodeError

from replaysvc.errors import ReplayError
from replaysvc.specs.nests import Nest
from replaysvc.wire.codec import encode
from replaysvc.wire.codec.decode import Decoder, RawItem, StoredItem
from replaysvc.wire.codec.decode_fast import FastDecoder
from replaysvc.wire.generated.reverb_pb2 import SampleColumns, SampleResponse

# After the fast path fails, this many responses skip it: trying costs a second parse.
_RESPONSES_BETWEEN_TRIES = 4


class ResponseReader:
    """Reads the responses of one stream, in order."""

    def __init__(self, signature: Nest) -> None:
        self._decoder = Decoder(signature)
        self._fast = FastDecoder(self._decoder)
        self._skips_left = 0
        # Reverb splits a large sample over several entries, and even over responses.
        self._unfinished: list[SampleResponse.Entry] = []

    def read(self, response: bytes) -> Sequence[RawItem | ReplayError]:
        """Each sample that ends in this response, or the error that names it."""
        try:
            if self._skips_left or self._unfinished:
                self._skips_left = max(0, self._skips_left - 1)
            elif (records := self.read_fast(response)) is not None:
                return records
            else:
                self._skips_left = _RESPONSES_BETWEEN_TRIES
            return self.read_general(response)
        except DecodeError as error:
            raise ReplayError(f"a response of {len(response)} bytes is damaged: {error}") from None

    def restart(self) -> None:
        """Forgets a sample that a broken stream left unfinished."""
        self._unfinished = []

    def read_general(self, response: bytes) -> list[RawItem | ReplayError]:
        """Reads any writer's items. Raises DecodeError unless the whole response parses."""
        results: list[RawItem | ReplayError] = []
        for entry in SampleResponse.FromString(response).entries:
            self._unfinished.append(entry)
            if entry.end_of_sequence:
                info = self._unfinished[0].info
                chunks = {
                    chunk.chunk_key: chunk for each in self._unfinished for chunk in each.data
                }
                self._unfinished = []
                try:
                    stored = StoredItem(info.item, chunks, info.probability, info.table_size)
                    results.append(self._decoder.decode(stored))
                except ReplayError as error:
                    results.append(error)
        return results

    def read_fast(self, response: bytes) -> list[RawItem] | None:
        """Reads a response. None unless every sample is whole, and laid out as our adders do.

        One parse gathers each field of all the entries. Protobuf leaves zeros off the wire, so the
        fields line up only if their counts are equal.
        """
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
        keys, probabilities, sizes, priorities, times_sampled = (field[:] for field in fields)
        return list(
            zip(keys, probabilities, sizes, priorities, times_sampled, columns, strict=True)
        )
