from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class WeightsHead(_message.Message):
    __slots__ = ("version", "bytes", "claim", "epoch", "continues", "last_lost", "body_version", "stamped")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    CONTINUES_FIELD_NUMBER: _ClassVar[int]
    LAST_LOST_FIELD_NUMBER: _ClassVar[int]
    BODY_VERSION_FIELD_NUMBER: _ClassVar[int]
    STAMPED_FIELD_NUMBER: _ClassVar[int]
    version: int
    bytes: int
    claim: int
    epoch: float
    continues: int
    last_lost: int
    body_version: int
    stamped: WeightsHead
    def __init__(self, version: _Optional[int] = ..., bytes: _Optional[int] = ..., claim: _Optional[int] = ..., epoch: _Optional[float] = ..., continues: _Optional[int] = ..., last_lost: _Optional[int] = ..., body_version: _Optional[int] = ..., stamped: _Optional[_Union[WeightsHead, _Mapping]] = ...) -> None: ...
