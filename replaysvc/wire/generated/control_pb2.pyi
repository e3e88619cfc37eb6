from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Status(_message.Message):
    __slots__ = ("version", "release", "log_error", "published_at", "started_at", "restored_from", "max_priorities", "replies", "start", "last_loss", "checkpoints", "memory_bytes", "memory_limit_bytes", "crashes", "repairs", "inserts_blocked_since", "samples_blocked_since", "declarations", "losses", "cleared_at", "weights", "journal")
    class Start(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FIRST: _ClassVar[Status.Start]
        CLEAN: _ClassVar[Status.Start]
        UNCLEAN: _ClassVar[Status.Start]
    FIRST: Status.Start
    CLEAN: Status.Start
    UNCLEAN: Status.Start
    class MaxPrioritiesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class Loss(_message.Message):
        __slots__ = ("after", "until", "recovered", "unjournaled_items")
        AFTER_FIELD_NUMBER: _ClassVar[int]
        UNTIL_FIELD_NUMBER: _ClassVar[int]
        RECOVERED_FIELD_NUMBER: _ClassVar[int]
        UNJOURNALED_ITEMS_FIELD_NUMBER: _ClassVar[int]
        after: float
        until: float
        recovered: bool
        unjournaled_items: int
        def __init__(self, after: _Optional[float] = ..., until: _Optional[float] = ..., recovered: bool = ..., unjournaled_items: _Optional[int] = ...) -> None: ...
    class Checkpoints(_message.Message):
        __slots__ = ("every_seconds", "saving_since", "last_taken_at", "last_seconds", "last_bytes", "last_path", "saved", "failures", "last_error")
        EVERY_SECONDS_FIELD_NUMBER: _ClassVar[int]
        SAVING_SINCE_FIELD_NUMBER: _ClassVar[int]
        LAST_TAKEN_AT_FIELD_NUMBER: _ClassVar[int]
        LAST_SECONDS_FIELD_NUMBER: _ClassVar[int]
        LAST_BYTES_FIELD_NUMBER: _ClassVar[int]
        LAST_PATH_FIELD_NUMBER: _ClassVar[int]
        SAVED_FIELD_NUMBER: _ClassVar[int]
        FAILURES_FIELD_NUMBER: _ClassVar[int]
        LAST_ERROR_FIELD_NUMBER: _ClassVar[int]
        every_seconds: float
        saving_since: float
        last_taken_at: float
        last_seconds: float
        last_bytes: int
        last_path: str
        saved: int
        failures: int
        last_error: str
        def __init__(self, every_seconds: _Optional[float] = ..., saving_since: _Optional[float] = ..., last_taken_at: _Optional[float] = ..., last_seconds: _Optional[float] = ..., last_bytes: _Optional[int] = ..., last_path: _Optional[str] = ..., saved: _Optional[int] = ..., failures: _Optional[int] = ..., last_error: _Optional[str] = ...) -> None: ...
    class InsertsBlockedSinceEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class SamplesBlockedSinceEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class DeclarationsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class ClearedAtEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class Weights(_message.Message):
        __slots__ = ("version", "bytes", "published_at")
        VERSION_FIELD_NUMBER: _ClassVar[int]
        BYTES_FIELD_NUMBER: _ClassVar[int]
        PUBLISHED_AT_FIELD_NUMBER: _ClassVar[int]
        version: int
        bytes: int
        published_at: float
        def __init__(self, version: _Optional[int] = ..., bytes: _Optional[int] = ..., published_at: _Optional[float] = ...) -> None: ...
    class WeightsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Status.Weights
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Status.Weights, _Mapping]] = ...) -> None: ...
    class Journal(_message.Message):
        __slots__ = ("bytes", "max_bytes", "lag_seconds", "syncs", "last_sync_seconds", "error", "is_full")
        BYTES_FIELD_NUMBER: _ClassVar[int]
        MAX_BYTES_FIELD_NUMBER: _ClassVar[int]
        LAG_SECONDS_FIELD_NUMBER: _ClassVar[int]
        SYNCS_FIELD_NUMBER: _ClassVar[int]
        LAST_SYNC_SECONDS_FIELD_NUMBER: _ClassVar[int]
        ERROR_FIELD_NUMBER: _ClassVar[int]
        IS_FULL_FIELD_NUMBER: _ClassVar[int]
        bytes: int
        max_bytes: int
        lag_seconds: float
        syncs: int
        last_sync_seconds: float
        error: str
        is_full: bool
        def __init__(self, bytes: _Optional[int] = ..., max_bytes: _Optional[int] = ..., lag_seconds: _Optional[float] = ..., syncs: _Optional[int] = ..., last_sync_seconds: _Optional[float] = ..., error: _Optional[str] = ..., is_full: bool = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    LOG_ERROR_FIELD_NUMBER: _ClassVar[int]
    PUBLISHED_AT_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_FIELD_NUMBER: _ClassVar[int]
    RESTORED_FROM_FIELD_NUMBER: _ClassVar[int]
    MAX_PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    LAST_LOSS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    CRASHES_FIELD_NUMBER: _ClassVar[int]
    REPAIRS_FIELD_NUMBER: _ClassVar[int]
    INSERTS_BLOCKED_SINCE_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_BLOCKED_SINCE_FIELD_NUMBER: _ClassVar[int]
    DECLARATIONS_FIELD_NUMBER: _ClassVar[int]
    LOSSES_FIELD_NUMBER: _ClassVar[int]
    CLEARED_AT_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    JOURNAL_FIELD_NUMBER: _ClassVar[int]
    version: int
    release: str
    log_error: str
    published_at: float
    started_at: float
    restored_from: float
    max_priorities: _containers.ScalarMap[str, float]
    replies: _containers.RepeatedCompositeFieldContainer[Reply]
    start: Status.Start
    last_loss: Status.Loss
    checkpoints: Status.Checkpoints
    memory_bytes: int
    memory_limit_bytes: int
    crashes: int
    repairs: int
    inserts_blocked_since: _containers.ScalarMap[str, float]
    samples_blocked_since: _containers.ScalarMap[str, float]
    declarations: _containers.ScalarMap[str, str]
    losses: _containers.RepeatedCompositeFieldContainer[Status.Loss]
    cleared_at: _containers.ScalarMap[str, float]
    weights: _containers.MessageMap[str, Status.Weights]
    journal: Status.Journal
    def __init__(self, version: _Optional[int] = ..., release: _Optional[str] = ..., log_error: _Optional[str] = ..., published_at: _Optional[float] = ..., started_at: _Optional[float] = ..., restored_from: _Optional[float] = ..., max_priorities: _Optional[_Mapping[str, float]] = ..., replies: _Optional[_Iterable[_Union[Reply, _Mapping]]] = ..., start: _Optional[_Union[Status.Start, str]] = ..., last_loss: _Optional[_Union[Status.Loss, _Mapping]] = ..., checkpoints: _Optional[_Union[Status.Checkpoints, _Mapping]] = ..., memory_bytes: _Optional[int] = ..., memory_limit_bytes: _Optional[int] = ..., crashes: _Optional[int] = ..., repairs: _Optional[int] = ..., inserts_blocked_since: _Optional[_Mapping[str, float]] = ..., samples_blocked_since: _Optional[_Mapping[str, float]] = ..., declarations: _Optional[_Mapping[str, str]] = ..., losses: _Optional[_Iterable[_Union[Status.Loss, _Mapping]]] = ..., cleared_at: _Optional[_Mapping[str, float]] = ..., weights: _Optional[_Mapping[str, Status.Weights]] = ..., journal: _Optional[_Union[Status.Journal, _Mapping]] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("id", "checkpoint", "max_priority", "cleared_table")
    class Checkpoint(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    class MaxPriority(_message.Message):
        __slots__ = ("table", "priority")
        TABLE_FIELD_NUMBER: _ClassVar[int]
        PRIORITY_FIELD_NUMBER: _ClassVar[int]
        table: str
        priority: float
        def __init__(self, table: _Optional[str] = ..., priority: _Optional[float] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    MAX_PRIORITY_FIELD_NUMBER: _ClassVar[int]
    CLEARED_TABLE_FIELD_NUMBER: _ClassVar[int]
    id: int
    checkpoint: Request.Checkpoint
    max_priority: Request.MaxPriority
    cleared_table: str
    def __init__(self, id: _Optional[int] = ..., checkpoint: _Optional[_Union[Request.Checkpoint, _Mapping]] = ..., max_priority: _Optional[_Union[Request.MaxPriority, _Mapping]] = ..., cleared_table: _Optional[str] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("id", "result", "error")
    ID_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    id: int
    result: str
    error: str
    def __init__(self, id: _Optional[int] = ..., result: _Optional[str] = ..., error: _Optional[str] = ...) -> None: ...
