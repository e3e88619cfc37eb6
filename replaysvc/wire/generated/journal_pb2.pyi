from replaysvc.wire.generated import reverb_pb2 as _reverb_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class JournalEntry(_message.Message):
    __slots__ = ("items", "delete", "clear", "used_up", "writer", "sent_after", "parts", "parts_id")
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    DELETE_FIELD_NUMBER: _ClassVar[int]
    CLEAR_FIELD_NUMBER: _ClassVar[int]
    USED_UP_FIELD_NUMBER: _ClassVar[int]
    WRITER_FIELD_NUMBER: _ClassVar[int]
    SENT_AFTER_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    PARTS_ID_FIELD_NUMBER: _ClassVar[int]
    items: bytes
    delete: _reverb_pb2.MutateRequest
    clear: _reverb_pb2.ResetRequest
    used_up: _reverb_pb2.MutateRequest
    writer: int
    sent_after: int
    parts: int
    parts_id: int
    def __init__(self, items: _Optional[bytes] = ..., delete: _Optional[_Union[_reverb_pb2.MutateRequest, _Mapping]] = ..., clear: _Optional[_Union[_reverb_pb2.ResetRequest, _Mapping]] = ..., used_up: _Optional[_Union[_reverb_pb2.MutateRequest, _Mapping]] = ..., writer: _Optional[int] = ..., sent_after: _Optional[int] = ..., parts: _Optional[int] = ..., parts_id: _Optional[int] = ...) -> None: ...

class JournalHeader(_message.Message):
    __slots__ = ("declaration", "previous_bytes")
    DECLARATION_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_BYTES_FIELD_NUMBER: _ClassVar[int]
    declaration: str
    previous_bytes: int
    def __init__(self, declaration: _Optional[str] = ..., previous_bytes: _Optional[int] = ...) -> None: ...

class JournalCommit(_message.Message):
    __slots__ = ("time", "position", "entries", "tables")
    class Counts(_message.Message):
        __slots__ = ("size", "inserts", "reads")
        SIZE_FIELD_NUMBER: _ClassVar[int]
        INSERTS_FIELD_NUMBER: _ClassVar[int]
        READS_FIELD_NUMBER: _ClassVar[int]
        size: int
        inserts: int
        reads: int
        def __init__(self, size: _Optional[int] = ..., inserts: _Optional[int] = ..., reads: _Optional[int] = ...) -> None: ...
    class TablesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: JournalCommit.Counts
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[JournalCommit.Counts, _Mapping]] = ...) -> None: ...
    TIME_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    time: float
    position: int
    entries: _containers.RepeatedScalarFieldContainer[bytes]
    tables: _containers.MessageMap[str, JournalCommit.Counts]
    def __init__(self, time: _Optional[float] = ..., position: _Optional[int] = ..., entries: _Optional[_Iterable[bytes]] = ..., tables: _Optional[_Mapping[str, JournalCommit.Counts]] = ...) -> None: ...
