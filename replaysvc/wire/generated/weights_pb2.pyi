from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class WeightsHead(_message.Message):
    __slots__ = ("version", "bytes", "claim")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    version: int
    bytes: int
    claim: int
    def __init__(self, version: _Optional[int] = ..., bytes: _Optional[int] = ..., claim: _Optional[int] = ...) -> None: ...
