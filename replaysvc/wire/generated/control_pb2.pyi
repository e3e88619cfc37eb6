from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Status(_message.Message):
    __slots__ = ("version", "config_json", "published_at", "started_at", "restored_from", "restored_everything", "max_priorities", "replies")
    class MaxPrioritiesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CONFIG_JSON_FIELD_NUMBER: _ClassVar[int]
    PUBLISHED_AT_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_FIELD_NUMBER: _ClassVar[int]
    RESTORED_FROM_FIELD_NUMBER: _ClassVar[int]
    RESTORED_EVERYTHING_FIELD_NUMBER: _ClassVar[int]
    MAX_PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    version: int
    config_json: str
    published_at: float
    started_at: float
    restored_from: float
    restored_everything: bool
    max_priorities: _containers.ScalarMap[str, float]
    replies: _containers.RepeatedCompositeFieldContainer[Reply]
    def __init__(self, version: _Optional[int] = ..., config_json: _Optional[str] = ..., published_at: _Optional[float] = ..., started_at: _Optional[float] = ..., restored_from: _Optional[float] = ..., restored_everything: bool = ..., max_priorities: _Optional[_Mapping[str, float]] = ..., replies: _Optional[_Iterable[_Union[Reply, _Mapping]]] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("id", "checkpoint", "max_priority")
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
    id: int
    checkpoint: Request.Checkpoint
    max_priority: Request.MaxPriority
    def __init__(self, id: _Optional[int] = ..., checkpoint: _Optional[_Union[Request.Checkpoint, _Mapping]] = ..., max_priority: _Optional[_Union[Request.MaxPriority, _Mapping]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("id", "result", "error")
    ID_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    id: int
    result: str
    error: str
    def __init__(self, id: _Optional[int] = ..., result: _Optional[str] = ..., error: _Optional[str] = ...) -> None: ...
