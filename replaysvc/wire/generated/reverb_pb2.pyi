from replaysvc.wire.generated import tensors_pb2 as _tensors_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Chunk(_message.Message):
    __slots__ = ("chunk_key", "sequence_range", "delta_encoded", "data", "data_tensors_len", "data_uncompressed_size")
    class Range(_message.Message):
        __slots__ = ("episode_id", "start", "end")
        EPISODE_ID_FIELD_NUMBER: _ClassVar[int]
        START_FIELD_NUMBER: _ClassVar[int]
        END_FIELD_NUMBER: _ClassVar[int]
        episode_id: int
        start: int
        end: int
        def __init__(self, episode_id: _Optional[int] = ..., start: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...
    class Data(_message.Message):
        __slots__ = ("tensors",)
        TENSORS_FIELD_NUMBER: _ClassVar[int]
        tensors: _containers.RepeatedCompositeFieldContainer[_tensors_pb2.Tensor]
        def __init__(self, tensors: _Optional[_Iterable[_Union[_tensors_pb2.Tensor, _Mapping]]] = ...) -> None: ...
    CHUNK_KEY_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_RANGE_FIELD_NUMBER: _ClassVar[int]
    DELTA_ENCODED_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    DATA_TENSORS_LEN_FIELD_NUMBER: _ClassVar[int]
    DATA_UNCOMPRESSED_SIZE_FIELD_NUMBER: _ClassVar[int]
    chunk_key: int
    sequence_range: Chunk.Range
    delta_encoded: bool
    data: Chunk.Data
    data_tensors_len: int
    data_uncompressed_size: int
    def __init__(self, chunk_key: _Optional[int] = ..., sequence_range: _Optional[_Union[Chunk.Range, _Mapping]] = ..., delta_encoded: bool = ..., data: _Optional[_Union[Chunk.Data, _Mapping]] = ..., data_tensors_len: _Optional[int] = ..., data_uncompressed_size: _Optional[int] = ...) -> None: ...

class Trajectory(_message.Message):
    __slots__ = ("columns",)
    class Slice(_message.Message):
        __slots__ = ("chunk_key", "offset", "length", "index")
        CHUNK_KEY_FIELD_NUMBER: _ClassVar[int]
        OFFSET_FIELD_NUMBER: _ClassVar[int]
        LENGTH_FIELD_NUMBER: _ClassVar[int]
        INDEX_FIELD_NUMBER: _ClassVar[int]
        chunk_key: int
        offset: int
        length: int
        index: int
        def __init__(self, chunk_key: _Optional[int] = ..., offset: _Optional[int] = ..., length: _Optional[int] = ..., index: _Optional[int] = ...) -> None: ...
    class Column(_message.Message):
        __slots__ = ("chunk_slices", "squeeze")
        CHUNK_SLICES_FIELD_NUMBER: _ClassVar[int]
        SQUEEZE_FIELD_NUMBER: _ClassVar[int]
        chunk_slices: _containers.RepeatedCompositeFieldContainer[Trajectory.Slice]
        squeeze: bool
        def __init__(self, chunk_slices: _Optional[_Iterable[_Union[Trajectory.Slice, _Mapping]]] = ..., squeeze: bool = ...) -> None: ...
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedCompositeFieldContainer[Trajectory.Column]
    def __init__(self, columns: _Optional[_Iterable[_Union[Trajectory.Column, _Mapping]]] = ...) -> None: ...

class Item(_message.Message):
    __slots__ = ("key", "table", "priority", "times_sampled", "inserted_at", "flat_trajectory")
    class Timestamp(_message.Message):
        __slots__ = ("seconds", "nanos")
        SECONDS_FIELD_NUMBER: _ClassVar[int]
        NANOS_FIELD_NUMBER: _ClassVar[int]
        seconds: int
        nanos: int
        def __init__(self, seconds: _Optional[int] = ..., nanos: _Optional[int] = ...) -> None: ...
    KEY_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    TIMES_SAMPLED_FIELD_NUMBER: _ClassVar[int]
    INSERTED_AT_FIELD_NUMBER: _ClassVar[int]
    FLAT_TRAJECTORY_FIELD_NUMBER: _ClassVar[int]
    key: int
    table: str
    priority: float
    times_sampled: int
    inserted_at: Item.Timestamp
    flat_trajectory: Trajectory
    def __init__(self, key: _Optional[int] = ..., table: _Optional[str] = ..., priority: _Optional[float] = ..., times_sampled: _Optional[int] = ..., inserted_at: _Optional[_Union[Item.Timestamp, _Mapping]] = ..., flat_trajectory: _Optional[_Union[Trajectory, _Mapping]] = ...) -> None: ...

class InsertRequest(_message.Message):
    __slots__ = ("chunks", "items", "keep_chunk_keys")
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    KEEP_CHUNK_KEYS_FIELD_NUMBER: _ClassVar[int]
    chunks: _containers.RepeatedCompositeFieldContainer[Chunk]
    items: _containers.RepeatedCompositeFieldContainer[Item]
    keep_chunk_keys: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, chunks: _Optional[_Iterable[_Union[Chunk, _Mapping]]] = ..., items: _Optional[_Iterable[_Union[Item, _Mapping]]] = ..., keep_chunk_keys: _Optional[_Iterable[int]] = ...) -> None: ...

class InsertResponse(_message.Message):
    __slots__ = ("keys",)
    KEYS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, keys: _Optional[_Iterable[int]] = ...) -> None: ...

class SampleRequest(_message.Message):
    __slots__ = ("table", "num_samples", "rate_limiter_timeout")
    class Timeout(_message.Message):
        __slots__ = ("milliseconds",)
        MILLISECONDS_FIELD_NUMBER: _ClassVar[int]
        milliseconds: int
        def __init__(self, milliseconds: _Optional[int] = ...) -> None: ...
    TABLE_FIELD_NUMBER: _ClassVar[int]
    NUM_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    RATE_LIMITER_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    table: str
    num_samples: int
    rate_limiter_timeout: SampleRequest.Timeout
    def __init__(self, table: _Optional[str] = ..., num_samples: _Optional[int] = ..., rate_limiter_timeout: _Optional[_Union[SampleRequest.Timeout, _Mapping]] = ...) -> None: ...

class SampleResponse(_message.Message):
    __slots__ = ("entries",)
    class Info(_message.Message):
        __slots__ = ("item", "probability", "table_size")
        ITEM_FIELD_NUMBER: _ClassVar[int]
        PROBABILITY_FIELD_NUMBER: _ClassVar[int]
        TABLE_SIZE_FIELD_NUMBER: _ClassVar[int]
        item: Item
        probability: float
        table_size: int
        def __init__(self, item: _Optional[_Union[Item, _Mapping]] = ..., probability: _Optional[float] = ..., table_size: _Optional[int] = ...) -> None: ...
    class Entry(_message.Message):
        __slots__ = ("info", "data", "end_of_sequence")
        INFO_FIELD_NUMBER: _ClassVar[int]
        DATA_FIELD_NUMBER: _ClassVar[int]
        END_OF_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
        info: SampleResponse.Info
        data: _containers.RepeatedCompositeFieldContainer[Chunk]
        end_of_sequence: bool
        def __init__(self, info: _Optional[_Union[SampleResponse.Info, _Mapping]] = ..., data: _Optional[_Iterable[_Union[Chunk, _Mapping]]] = ..., end_of_sequence: bool = ...) -> None: ...
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[SampleResponse.Entry]
    def __init__(self, entries: _Optional[_Iterable[_Union[SampleResponse.Entry, _Mapping]]] = ...) -> None: ...

class SampleColumns(_message.Message):
    __slots__ = ("entries",)
    class Items(_message.Message):
        __slots__ = ("key", "priority", "times_sampled", "flat_trajectory")
        KEY_FIELD_NUMBER: _ClassVar[int]
        PRIORITY_FIELD_NUMBER: _ClassVar[int]
        TIMES_SAMPLED_FIELD_NUMBER: _ClassVar[int]
        FLAT_TRAJECTORY_FIELD_NUMBER: _ClassVar[int]
        key: _containers.RepeatedScalarFieldContainer[int]
        priority: _containers.RepeatedScalarFieldContainer[float]
        times_sampled: _containers.RepeatedScalarFieldContainer[int]
        flat_trajectory: _containers.RepeatedScalarFieldContainer[bytes]
        def __init__(self, key: _Optional[_Iterable[int]] = ..., priority: _Optional[_Iterable[float]] = ..., times_sampled: _Optional[_Iterable[int]] = ..., flat_trajectory: _Optional[_Iterable[bytes]] = ...) -> None: ...
    class Infos(_message.Message):
        __slots__ = ("item", "probability", "table_size")
        ITEM_FIELD_NUMBER: _ClassVar[int]
        PROBABILITY_FIELD_NUMBER: _ClassVar[int]
        TABLE_SIZE_FIELD_NUMBER: _ClassVar[int]
        item: SampleColumns.Items
        probability: _containers.RepeatedScalarFieldContainer[float]
        table_size: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, item: _Optional[_Union[SampleColumns.Items, _Mapping]] = ..., probability: _Optional[_Iterable[float]] = ..., table_size: _Optional[_Iterable[int]] = ...) -> None: ...
    class Chunks(_message.Message):
        __slots__ = ("chunk_key", "delta_encoded", "data")
        CHUNK_KEY_FIELD_NUMBER: _ClassVar[int]
        DELTA_ENCODED_FIELD_NUMBER: _ClassVar[int]
        DATA_FIELD_NUMBER: _ClassVar[int]
        chunk_key: _containers.RepeatedScalarFieldContainer[int]
        delta_encoded: _containers.RepeatedScalarFieldContainer[bool]
        data: _containers.RepeatedScalarFieldContainer[bytes]
        def __init__(self, chunk_key: _Optional[_Iterable[int]] = ..., delta_encoded: _Optional[_Iterable[bool]] = ..., data: _Optional[_Iterable[bytes]] = ...) -> None: ...
    class Entries(_message.Message):
        __slots__ = ("info", "data", "end_of_sequence")
        INFO_FIELD_NUMBER: _ClassVar[int]
        DATA_FIELD_NUMBER: _ClassVar[int]
        END_OF_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
        info: SampleColumns.Infos
        data: SampleColumns.Chunks
        end_of_sequence: _containers.RepeatedScalarFieldContainer[bool]
        def __init__(self, info: _Optional[_Union[SampleColumns.Infos, _Mapping]] = ..., data: _Optional[_Union[SampleColumns.Chunks, _Mapping]] = ..., end_of_sequence: _Optional[_Iterable[bool]] = ...) -> None: ...
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    entries: SampleColumns.Entries
    def __init__(self, entries: _Optional[_Union[SampleColumns.Entries, _Mapping]] = ...) -> None: ...

class MutateRequest(_message.Message):
    __slots__ = ("table", "updates", "delete_keys")
    class Update(_message.Message):
        __slots__ = ("key", "priority")
        KEY_FIELD_NUMBER: _ClassVar[int]
        PRIORITY_FIELD_NUMBER: _ClassVar[int]
        key: int
        priority: float
        def __init__(self, key: _Optional[int] = ..., priority: _Optional[float] = ...) -> None: ...
    TABLE_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    DELETE_KEYS_FIELD_NUMBER: _ClassVar[int]
    table: str
    updates: _containers.RepeatedCompositeFieldContainer[MutateRequest.Update]
    delete_keys: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, table: _Optional[str] = ..., updates: _Optional[_Iterable[_Union[MutateRequest.Update, _Mapping]]] = ..., delete_keys: _Optional[_Iterable[int]] = ...) -> None: ...

class ResetRequest(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: str
    def __init__(self, table: _Optional[str] = ...) -> None: ...

class CheckpointResponse(_message.Message):
    __slots__ = ("checkpoint_path",)
    CHECKPOINT_PATH_FIELD_NUMBER: _ClassVar[int]
    checkpoint_path: str
    def __init__(self, checkpoint_path: _Optional[str] = ...) -> None: ...

class Selector(_message.Message):
    __slots__ = ("fifo", "uniform", "prioritized", "heap", "lifo", "is_deterministic")
    class Prioritized(_message.Message):
        __slots__ = ("priority_exponent",)
        PRIORITY_EXPONENT_FIELD_NUMBER: _ClassVar[int]
        priority_exponent: float
        def __init__(self, priority_exponent: _Optional[float] = ...) -> None: ...
    class Heap(_message.Message):
        __slots__ = ("min_heap",)
        MIN_HEAP_FIELD_NUMBER: _ClassVar[int]
        min_heap: bool
        def __init__(self, min_heap: bool = ...) -> None: ...
    FIFO_FIELD_NUMBER: _ClassVar[int]
    UNIFORM_FIELD_NUMBER: _ClassVar[int]
    PRIORITIZED_FIELD_NUMBER: _ClassVar[int]
    HEAP_FIELD_NUMBER: _ClassVar[int]
    LIFO_FIELD_NUMBER: _ClassVar[int]
    IS_DETERMINISTIC_FIELD_NUMBER: _ClassVar[int]
    fifo: bool
    uniform: bool
    prioritized: Selector.Prioritized
    heap: Selector.Heap
    lifo: bool
    is_deterministic: bool
    def __init__(self, fifo: bool = ..., uniform: bool = ..., prioritized: _Optional[_Union[Selector.Prioritized, _Mapping]] = ..., heap: _Optional[_Union[Selector.Heap, _Mapping]] = ..., lifo: bool = ..., is_deterministic: bool = ...) -> None: ...

class TableInfo(_message.Message):
    __slots__ = ("sampler_options", "remover_options", "max_size", "max_times_sampled", "rate_limiter_info", "signature", "current_size", "name", "num_episodes", "num_deleted_episodes", "num_unique_samples", "table_worker_time")
    class Limiter(_message.Message):
        __slots__ = ("samples_per_insert", "min_diff", "max_diff", "min_size_to_sample", "insert_stats", "sample_stats")
        class Calls(_message.Message):
            __slots__ = ("completed",)
            COMPLETED_FIELD_NUMBER: _ClassVar[int]
            completed: int
            def __init__(self, completed: _Optional[int] = ...) -> None: ...
        SAMPLES_PER_INSERT_FIELD_NUMBER: _ClassVar[int]
        MIN_DIFF_FIELD_NUMBER: _ClassVar[int]
        MAX_DIFF_FIELD_NUMBER: _ClassVar[int]
        MIN_SIZE_TO_SAMPLE_FIELD_NUMBER: _ClassVar[int]
        INSERT_STATS_FIELD_NUMBER: _ClassVar[int]
        SAMPLE_STATS_FIELD_NUMBER: _ClassVar[int]
        samples_per_insert: float
        min_diff: float
        max_diff: float
        min_size_to_sample: int
        insert_stats: TableInfo.Limiter.Calls
        sample_stats: TableInfo.Limiter.Calls
        def __init__(self, samples_per_insert: _Optional[float] = ..., min_diff: _Optional[float] = ..., max_diff: _Optional[float] = ..., min_size_to_sample: _Optional[int] = ..., insert_stats: _Optional[_Union[TableInfo.Limiter.Calls, _Mapping]] = ..., sample_stats: _Optional[_Union[TableInfo.Limiter.Calls, _Mapping]] = ...) -> None: ...
    class WorkerTime(_message.Message):
        __slots__ = ("running_ms", "sampling_ms", "inserting_ms", "sleeping_ms", "waiting_for_sampling_ms", "waiting_for_inserts_ms")
        RUNNING_MS_FIELD_NUMBER: _ClassVar[int]
        SAMPLING_MS_FIELD_NUMBER: _ClassVar[int]
        INSERTING_MS_FIELD_NUMBER: _ClassVar[int]
        SLEEPING_MS_FIELD_NUMBER: _ClassVar[int]
        WAITING_FOR_SAMPLING_MS_FIELD_NUMBER: _ClassVar[int]
        WAITING_FOR_INSERTS_MS_FIELD_NUMBER: _ClassVar[int]
        running_ms: int
        sampling_ms: int
        inserting_ms: int
        sleeping_ms: int
        waiting_for_sampling_ms: int
        waiting_for_inserts_ms: int
        def __init__(self, running_ms: _Optional[int] = ..., sampling_ms: _Optional[int] = ..., inserting_ms: _Optional[int] = ..., sleeping_ms: _Optional[int] = ..., waiting_for_sampling_ms: _Optional[int] = ..., waiting_for_inserts_ms: _Optional[int] = ...) -> None: ...
    SAMPLER_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    REMOVER_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    MAX_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_TIMES_SAMPLED_FIELD_NUMBER: _ClassVar[int]
    RATE_LIMITER_INFO_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    CURRENT_SIZE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    NUM_EPISODES_FIELD_NUMBER: _ClassVar[int]
    NUM_DELETED_EPISODES_FIELD_NUMBER: _ClassVar[int]
    NUM_UNIQUE_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    TABLE_WORKER_TIME_FIELD_NUMBER: _ClassVar[int]
    sampler_options: Selector
    remover_options: Selector
    max_size: int
    max_times_sampled: int
    rate_limiter_info: TableInfo.Limiter
    signature: _tensors_pb2.Structure
    current_size: int
    name: str
    num_episodes: int
    num_deleted_episodes: int
    num_unique_samples: int
    table_worker_time: TableInfo.WorkerTime
    def __init__(self, sampler_options: _Optional[_Union[Selector, _Mapping]] = ..., remover_options: _Optional[_Union[Selector, _Mapping]] = ..., max_size: _Optional[int] = ..., max_times_sampled: _Optional[int] = ..., rate_limiter_info: _Optional[_Union[TableInfo.Limiter, _Mapping]] = ..., signature: _Optional[_Union[_tensors_pb2.Structure, _Mapping]] = ..., current_size: _Optional[int] = ..., name: _Optional[str] = ..., num_episodes: _Optional[int] = ..., num_deleted_episodes: _Optional[int] = ..., num_unique_samples: _Optional[int] = ..., table_worker_time: _Optional[_Union[TableInfo.WorkerTime, _Mapping]] = ...) -> None: ...

class ServerInfoResponse(_message.Message):
    __slots__ = ("tables_state_id", "table_info")
    class Id(_message.Message):
        __slots__ = ("high", "low")
        HIGH_FIELD_NUMBER: _ClassVar[int]
        LOW_FIELD_NUMBER: _ClassVar[int]
        high: int
        low: int
        def __init__(self, high: _Optional[int] = ..., low: _Optional[int] = ...) -> None: ...
    TABLES_STATE_ID_FIELD_NUMBER: _ClassVar[int]
    TABLE_INFO_FIELD_NUMBER: _ClassVar[int]
    tables_state_id: ServerInfoResponse.Id
    table_info: _containers.RepeatedCompositeFieldContainer[TableInfo]
    def __init__(self, tables_state_id: _Optional[_Union[ServerInfoResponse.Id, _Mapping]] = ..., table_info: _Optional[_Iterable[_Union[TableInfo, _Mapping]]] = ...) -> None: ...

class TableCheckpoint(_message.Message):
    __slots__ = ("table_name", "deprecated_items", "rate_limiter", "sampler", "remover", "max_size", "max_times_sampled", "num_deleted_episodes", "signature", "num_unique_samples")
    class Limiter(_message.Message):
        __slots__ = ("samples_per_insert", "min_diff", "max_diff", "min_size_to_sample", "sample_count", "insert_count", "delete_count")
        SAMPLES_PER_INSERT_FIELD_NUMBER: _ClassVar[int]
        MIN_DIFF_FIELD_NUMBER: _ClassVar[int]
        MAX_DIFF_FIELD_NUMBER: _ClassVar[int]
        MIN_SIZE_TO_SAMPLE_FIELD_NUMBER: _ClassVar[int]
        SAMPLE_COUNT_FIELD_NUMBER: _ClassVar[int]
        INSERT_COUNT_FIELD_NUMBER: _ClassVar[int]
        DELETE_COUNT_FIELD_NUMBER: _ClassVar[int]
        samples_per_insert: float
        min_diff: float
        max_diff: float
        min_size_to_sample: int
        sample_count: int
        insert_count: int
        delete_count: int
        def __init__(self, samples_per_insert: _Optional[float] = ..., min_diff: _Optional[float] = ..., max_diff: _Optional[float] = ..., min_size_to_sample: _Optional[int] = ..., sample_count: _Optional[int] = ..., insert_count: _Optional[int] = ..., delete_count: _Optional[int] = ...) -> None: ...
    TABLE_NAME_FIELD_NUMBER: _ClassVar[int]
    DEPRECATED_ITEMS_FIELD_NUMBER: _ClassVar[int]
    RATE_LIMITER_FIELD_NUMBER: _ClassVar[int]
    SAMPLER_FIELD_NUMBER: _ClassVar[int]
    REMOVER_FIELD_NUMBER: _ClassVar[int]
    MAX_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_TIMES_SAMPLED_FIELD_NUMBER: _ClassVar[int]
    NUM_DELETED_EPISODES_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    NUM_UNIQUE_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    table_name: str
    deprecated_items: _containers.RepeatedCompositeFieldContainer[Item]
    rate_limiter: TableCheckpoint.Limiter
    sampler: Selector
    remover: Selector
    max_size: int
    max_times_sampled: int
    num_deleted_episodes: int
    signature: _tensors_pb2.Structure
    num_unique_samples: int
    def __init__(self, table_name: _Optional[str] = ..., deprecated_items: _Optional[_Iterable[_Union[Item, _Mapping]]] = ..., rate_limiter: _Optional[_Union[TableCheckpoint.Limiter, _Mapping]] = ..., sampler: _Optional[_Union[Selector, _Mapping]] = ..., remover: _Optional[_Union[Selector, _Mapping]] = ..., max_size: _Optional[int] = ..., max_times_sampled: _Optional[int] = ..., num_deleted_episodes: _Optional[int] = ..., signature: _Optional[_Union[_tensors_pb2.Structure, _Mapping]] = ..., num_unique_samples: _Optional[int] = ...) -> None: ...
