from replaysvc.wire.generated import steps_pb2 as _steps_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ClientMessage(_message.Message):
    __slots__ = ("adders", "readers", "copies", "question", "follower")
    ADDERS_FIELD_NUMBER: _ClassVar[int]
    READERS_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    QUESTION_FIELD_NUMBER: _ClassVar[int]
    FOLLOWER_FIELD_NUMBER: _ClassVar[int]
    adders: _containers.RepeatedCompositeFieldContainer[Report]
    readers: _containers.RepeatedCompositeFieldContainer[Report]
    copies: _containers.RepeatedCompositeFieldContainer[Copy]
    question: Question
    follower: _steps_pb2.FollowerState
    def __init__(self, adders: _Optional[_Iterable[_Union[Report, _Mapping]]] = ..., readers: _Optional[_Iterable[_Union[Report, _Mapping]]] = ..., copies: _Optional[_Iterable[_Union[Copy, _Mapping]]] = ..., question: _Optional[_Union[Question, _Mapping]] = ..., follower: _Optional[_Union[_steps_pb2.FollowerState, _Mapping]] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("id", "name", "tables", "count", "per_second", "seconds", "idle_seconds", "waiting_share", "is_closed", "delivered", "actor_id", "episodes", "total_return", "recent_episodes", "mean_return", "mean_length", "policy_version", "is_failover", "batch_size", "steps_behind", "wait_reason", "age_seconds", "is_missing")
    class Counts(_message.Message):
        __slots__ = ("count", "episodes", "total_return", "seconds")
        COUNT_FIELD_NUMBER: _ClassVar[int]
        EPISODES_FIELD_NUMBER: _ClassVar[int]
        TOTAL_RETURN_FIELD_NUMBER: _ClassVar[int]
        SECONDS_FIELD_NUMBER: _ClassVar[int]
        count: int
        episodes: int
        total_return: float
        seconds: float
        def __init__(self, count: _Optional[int] = ..., episodes: _Optional[int] = ..., total_return: _Optional[float] = ..., seconds: _Optional[float] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WAITING_SHARE_FIELD_NUMBER: _ClassVar[int]
    IS_CLOSED_FIELD_NUMBER: _ClassVar[int]
    DELIVERED_FIELD_NUMBER: _ClassVar[int]
    ACTOR_ID_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_RETURN_FIELD_NUMBER: _ClassVar[int]
    RECENT_EPISODES_FIELD_NUMBER: _ClassVar[int]
    MEAN_RETURN_FIELD_NUMBER: _ClassVar[int]
    MEAN_LENGTH_FIELD_NUMBER: _ClassVar[int]
    POLICY_VERSION_FIELD_NUMBER: _ClassVar[int]
    IS_FAILOVER_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    STEPS_BEHIND_FIELD_NUMBER: _ClassVar[int]
    WAIT_REASON_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    IS_MISSING_FIELD_NUMBER: _ClassVar[int]
    id: int
    name: str
    tables: _containers.RepeatedScalarFieldContainer[str]
    count: int
    per_second: float
    seconds: float
    idle_seconds: float
    waiting_share: float
    is_closed: bool
    delivered: Report.Counts
    actor_id: int
    episodes: int
    total_return: float
    recent_episodes: int
    mean_return: float
    mean_length: float
    policy_version: int
    is_failover: bool
    batch_size: int
    steps_behind: int
    wait_reason: str
    age_seconds: float
    is_missing: bool
    def __init__(self, id: _Optional[int] = ..., name: _Optional[str] = ..., tables: _Optional[_Iterable[str]] = ..., count: _Optional[int] = ..., per_second: _Optional[float] = ..., seconds: _Optional[float] = ..., idle_seconds: _Optional[float] = ..., waiting_share: _Optional[float] = ..., is_closed: bool = ..., delivered: _Optional[_Union[Report.Counts, _Mapping]] = ..., actor_id: _Optional[int] = ..., episodes: _Optional[int] = ..., total_return: _Optional[float] = ..., recent_episodes: _Optional[int] = ..., mean_return: _Optional[float] = ..., mean_length: _Optional[float] = ..., policy_version: _Optional[int] = ..., is_failover: bool = ..., batch_size: _Optional[int] = ..., steps_behind: _Optional[int] = ..., wait_reason: _Optional[str] = ..., age_seconds: _Optional[float] = ..., is_missing: bool = ...) -> None: ...

class Copy(_message.Message):
    __slots__ = ("table", "request", "items", "oversize_bytes", "age_seconds")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    OVERSIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    table: str
    request: bytes
    items: int
    oversize_bytes: int
    age_seconds: float
    def __init__(self, table: _Optional[str] = ..., request: _Optional[bytes] = ..., items: _Optional[int] = ..., oversize_bytes: _Optional[int] = ..., age_seconds: _Optional[float] = ...) -> None: ...

class Question(_message.Message):
    __slots__ = ("id", "table", "items", "follow")
    ID_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    FOLLOW_FIELD_NUMBER: _ClassVar[int]
    id: int
    table: str
    items: int
    follow: _steps_pb2.Follow
    def __init__(self, id: _Optional[int] = ..., table: _Optional[str] = ..., items: _Optional[int] = ..., follow: _Optional[_Union[_steps_pb2.Follow, _Mapping]] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("id", "adders", "readers", "copies", "records", "oldest", "mailbox", "error")
    ID_FIELD_NUMBER: _ClassVar[int]
    ADDERS_FIELD_NUMBER: _ClassVar[int]
    READERS_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    OLDEST_FIELD_NUMBER: _ClassVar[int]
    MAILBOX_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    id: int
    adders: _containers.RepeatedCompositeFieldContainer[Report]
    readers: _containers.RepeatedCompositeFieldContainer[Report]
    copies: _containers.RepeatedCompositeFieldContainer[Copy]
    records: bytes
    oldest: int
    mailbox: str
    error: str
    def __init__(self, id: _Optional[int] = ..., adders: _Optional[_Iterable[_Union[Report, _Mapping]]] = ..., readers: _Optional[_Iterable[_Union[Report, _Mapping]]] = ..., copies: _Optional[_Iterable[_Union[Copy, _Mapping]]] = ..., records: _Optional[bytes] = ..., oldest: _Optional[int] = ..., mailbox: _Optional[str] = ..., error: _Optional[str] = ...) -> None: ...
