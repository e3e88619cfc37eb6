from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class LogState(_message.Message):
    __slots__ = ("synced", "error", "tables", "refusals")
    class TablesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: LogCounts
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[LogCounts, _Mapping]] = ...) -> None: ...
    class Refusal(_message.Message):
        __slots__ = ("writer", "cause")
        WRITER_FIELD_NUMBER: _ClassVar[int]
        CAUSE_FIELD_NUMBER: _ClassVar[int]
        writer: int
        cause: str
        def __init__(self, writer: _Optional[int] = ..., cause: _Optional[str] = ...) -> None: ...
    SYNCED_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    REFUSALS_FIELD_NUMBER: _ClassVar[int]
    synced: int
    error: str
    tables: _containers.MessageMap[str, LogCounts]
    refusals: _containers.RepeatedCompositeFieldContainer[LogState.Refusal]
    def __init__(self, synced: _Optional[int] = ..., error: _Optional[str] = ..., tables: _Optional[_Mapping[str, LogCounts]] = ..., refusals: _Optional[_Iterable[_Union[LogState.Refusal, _Mapping]]] = ...) -> None: ...

class LogCounts(_message.Message):
    __slots__ = ("size", "inserts", "samples", "episodes", "writers", "learners")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    INSERTS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    WRITERS_FIELD_NUMBER: _ClassVar[int]
    LEARNERS_FIELD_NUMBER: _ClassVar[int]
    size: int
    inserts: int
    samples: int
    episodes: int
    writers: int
    learners: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, size: _Optional[int] = ..., inserts: _Optional[int] = ..., samples: _Optional[int] = ..., episodes: _Optional[int] = ..., writers: _Optional[int] = ..., learners: _Optional[_Iterable[int]] = ...) -> None: ...

class Cursor(_message.Message):
    __slots__ = ("log", "epoch", "index", "inserts")
    LOG_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    INSERTS_FIELD_NUMBER: _ClassVar[int]
    log: int
    epoch: int
    index: int
    inserts: int
    def __init__(self, log: _Optional[int] = ..., epoch: _Optional[int] = ..., index: _Optional[int] = ..., inserts: _Optional[int] = ...) -> None: ...

class Follow(_message.Message):
    __slots__ = ("table", "follower", "process", "cursor", "most_steps", "rank", "world", "samples")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    FOLLOWER_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    MOST_STEPS_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    table: str
    follower: int
    process: int
    cursor: Cursor
    most_steps: int
    rank: int
    world: int
    samples: int
    def __init__(self, table: _Optional[str] = ..., follower: _Optional[int] = ..., process: _Optional[int] = ..., cursor: _Optional[_Union[Cursor, _Mapping]] = ..., most_steps: _Optional[int] = ..., rank: _Optional[int] = ..., world: _Optional[int] = ..., samples: _Optional[int] = ...) -> None: ...

class FollowerState(_message.Message):
    __slots__ = ("lease", "deliveries", "samples", "wanted", "sync", "is_closed")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    DELIVERIES_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    SYNC_FIELD_NUMBER: _ClassVar[int]
    IS_CLOSED_FIELD_NUMBER: _ClassVar[int]
    lease: int
    deliveries: int
    samples: int
    wanted: int
    sync: int
    is_closed: bool
    def __init__(self, lease: _Optional[int] = ..., deliveries: _Optional[int] = ..., samples: _Optional[int] = ..., wanted: _Optional[int] = ..., sync: _Optional[int] = ..., is_closed: bool = ...) -> None: ...

class Delivery(_message.Message):
    __slots__ = ("lease", "records", "cursor", "was_cleared", "oldest", "missed", "counts", "samples", "allowed", "sync")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    WAS_CLEARED_FIELD_NUMBER: _ClassVar[int]
    OLDEST_FIELD_NUMBER: _ClassVar[int]
    MISSED_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_FIELD_NUMBER: _ClassVar[int]
    SYNC_FIELD_NUMBER: _ClassVar[int]
    lease: int
    records: bytes
    cursor: Cursor
    was_cleared: bool
    oldest: int
    missed: int
    counts: LogCounts
    samples: int
    allowed: int
    sync: int
    def __init__(self, lease: _Optional[int] = ..., records: _Optional[bytes] = ..., cursor: _Optional[_Union[Cursor, _Mapping]] = ..., was_cleared: bool = ..., oldest: _Optional[int] = ..., missed: _Optional[int] = ..., counts: _Optional[_Union[LogCounts, _Mapping]] = ..., samples: _Optional[int] = ..., allowed: _Optional[int] = ..., sync: _Optional[int] = ...) -> None: ...
