from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ItemColumns(_message.Message):
    __slots__ = ("key", "table", "priority_bits", "times_sampled")
    KEY_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_BITS_FIELD_NUMBER: _ClassVar[int]
    TIMES_SAMPLED_FIELD_NUMBER: _ClassVar[int]
    key: _containers.RepeatedScalarFieldContainer[int]
    table: _containers.RepeatedScalarFieldContainer[str]
    priority_bits: _containers.RepeatedScalarFieldContainer[int]
    times_sampled: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, key: _Optional[_Iterable[int]] = ..., table: _Optional[_Iterable[str]] = ..., priority_bits: _Optional[_Iterable[int]] = ..., times_sampled: _Optional[_Iterable[int]] = ...) -> None: ...

class ItemChunks(_message.Message):
    __slots__ = ("flat_trajectory",)
    class Slices(_message.Message):
        __slots__ = ("chunk_key", "offset", "length", "index")
        CHUNK_KEY_FIELD_NUMBER: _ClassVar[int]
        OFFSET_FIELD_NUMBER: _ClassVar[int]
        LENGTH_FIELD_NUMBER: _ClassVar[int]
        INDEX_FIELD_NUMBER: _ClassVar[int]
        chunk_key: _containers.RepeatedScalarFieldContainer[int]
        offset: int
        length: int
        index: int
        def __init__(self, chunk_key: _Optional[_Iterable[int]] = ..., offset: _Optional[int] = ..., length: _Optional[int] = ..., index: _Optional[int] = ...) -> None: ...
    class Columns(_message.Message):
        __slots__ = ("chunk_slices", "squeeze")
        CHUNK_SLICES_FIELD_NUMBER: _ClassVar[int]
        SQUEEZE_FIELD_NUMBER: _ClassVar[int]
        chunk_slices: ItemChunks.Slices
        squeeze: bool
        def __init__(self, chunk_slices: _Optional[_Union[ItemChunks.Slices, _Mapping]] = ..., squeeze: bool = ...) -> None: ...
    class Trajectories(_message.Message):
        __slots__ = ("columns",)
        COLUMNS_FIELD_NUMBER: _ClassVar[int]
        columns: ItemChunks.Columns
        def __init__(self, columns: _Optional[_Union[ItemChunks.Columns, _Mapping]] = ...) -> None: ...
    FLAT_TRAJECTORY_FIELD_NUMBER: _ClassVar[int]
    flat_trajectory: ItemChunks.Trajectories
    def __init__(self, flat_trajectory: _Optional[_Union[ItemChunks.Trajectories, _Mapping]] = ...) -> None: ...
