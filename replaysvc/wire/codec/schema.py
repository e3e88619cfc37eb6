"""Dtypes, shapes, signatures and table settings, as Reverb's messages."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

from replaysvc.config.model import Table
from replaysvc.config.sampling import Prioritized, Selector
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.specs.samples import named_tuple_class
from replaysvc.wire.generated import reverb_pb2
from replaysvc.wire.generated.tensors_pb2 import Shape, Structure

# TensorFlow's DataType numbers.
_CODES = {
    **{"float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int16": 5, "int8": 6, "string": 7},
    **{"complex64": 8, "int64": 9, "bool": 10, "bfloat16": 14, "uint16": 17, "complex128": 18},
    **{"float16": 19, "uint32": 22, "uint64": 23},
}
_NAMES = {code: name for name, code in _CODES.items()}


def dtype_code(dtype: np.dtype[Any]) -> int:
    return _CODES[nests.dtype_name(dtype)]


def dtype_of(code: int) -> np.dtype[Any]:
    if code not in _NAMES:
        raise SpecError(f"TensorFlow's dtype number {code} is not supported")
    return nests.dtype_named(_NAMES[code])


def encode_shape(shape: Iterable[int | None]) -> Shape:
    return Shape(dim=[Shape.Dim(size=-1 if size is None else size) for size in shape])


def encode_signature(nest: Nest, name: str = "") -> Structure:
    signature = Structure()
    if isinstance(nest, Leaf):
        spec = signature.tensor_spec_value
        spec.name, spec.dtype = name, dtype_code(nest.dtype)
        spec.shape.CopyFrom(encode_shape(nest.shape))
        return signature
    parts = {
        str(key): encode_signature(child, f"{name}/{key}" if name else str(key))
        for key, child in nests.children(nest) or ()
    }
    if isinstance(nest, Mapping):
        signature.dict_value.CopyFrom(Structure.Dict(fields=parts))
    elif nests.is_named_tuple(nest):
        signature.named_tuple_value.name = type(nest).__name__
        for key, part in parts.items():
            signature.named_tuple_value.values.add(key=key, value=part)
    else:
        sequence = signature.list_value if isinstance(nest, list) else signature.tuple_value
        sequence.CopyFrom(Structure.Sequence(values=parts.values()))
    return signature


def decode_signature(signature: Structure) -> Nest:
    kind = signature.WhichOneof("kind")
    if kind is None:
        raise SpecError("the signature holds something other than tensor specs")
    value = getattr(signature, kind)
    if kind == "none_value":
        return ()
    if kind == "dict_value":
        return {key: decode_signature(value.fields[key]) for key in sorted(value.fields)}
    if kind == "named_tuple_value":
        cls = named_tuple_class(value.name, tuple(field.key for field in value.values))
        return cls(*(decode_signature(field.value) for field in value.values))
    if kind in ("list_value", "tuple_value"):
        parts = [decode_signature(part) for part in value.values]
        return parts if kind == "list_value" else tuple(parts)
    if value.shape.unknown_rank:
        raise SpecError(f"the signature gives {value.name!r} a shape of unknown rank")
    shape = tuple(None if dim.size < 0 else dim.size for dim in value.shape.dim)
    return Leaf(shape, dtype_of(value.dtype))


_MessageT = TypeVar("_MessageT", bound=Message)


def parse(kind: type[_MessageT], content: bytes) -> _MessageT | None:
    """The message, or None if the bytes hold something else."""
    try:
        return kind.FromString(content)
    except DecodeError:
        return None


def encode_table(name: str, table: Table) -> reverb_pb2.TableCheckpoint:
    """Reverb's checkpoint record for the table while it is empty."""
    spec, limiter = table.stored_signature, table.limiter
    return reverb_pb2.TableCheckpoint(
        table_name=name,
        sampler=_encode_selector(table.effective_sampler),
        remover=_encode_selector(table.remover),
        max_size=table.max_size,
        max_times_sampled=table.effective_max_times_sampled,
        rate_limiter=reverb_pb2.TableCheckpoint.Limiter(
            min_size_to_sample=limiter.min_size,
            samples_per_insert=limiter.samples_per_insert,
            min_diff=limiter.min_diff,
            max_diff=limiter.max_diff,
        ),
        signature=None if spec is None else encode_signature(spec),
    )


def _encode_selector(selector: Selector) -> reverb_pb2.Selector:
    message = reverb_pb2.Selector()
    if isinstance(selector, Prioritized):
        message.prioritized.priority_exponent = selector.prioritized
    elif selector in ("min_heap", "max_heap"):
        message.heap.min_heap = selector == "min_heap"
    else:
        setattr(message, selector, True)
    return message
