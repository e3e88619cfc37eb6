"""Our .proto files against the descriptors in the dm-reverb and TensorFlow wheels."""

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf.descriptor import FieldDescriptor as Field
from reverb.cc import schema_pb2
from reverb.cc.checkpointing import checkpoint_pb2
from tensorflow.core.framework import tensor_shape_pb2

from replaysvc.specs import nests
from replaysvc.wire.codec import schema
from replaysvc.wire.generated import reverb_pb2, tensors_pb2

pytestmark = pytest.mark.reverb

PAIRS = [
    (reverb_pb2.Chunk, schema_pb2.ChunkData),
    (reverb_pb2.Item, schema_pb2.PrioritizedItem),
    (reverb_pb2.SampleResponse.Info, schema_pb2.SampleInfo),
    (reverb_pb2.MutateRequest.Update, schema_pb2.KeyWithPriority),
    (reverb_pb2.TableInfo, schema_pb2.TableInfo),
    (reverb_pb2.ServerInfoResponse.Id, schema_pb2.Uint128),
    (reverb_pb2.TableCheckpoint, checkpoint_pb2.PriorityTableCheckpoint),
    (tensors_pb2.Shape, tensor_shape_pb2.TensorShapeProto),
]
# The same on the wire.
READ_AS = {Field.TYPE_ENUM: Field.TYPE_INT32, Field.TYPE_MESSAGE: Field.TYPE_BYTES}


def compare(ours, theirs, seen, merged=False):
    """Each field of ours is theirs. In a `merged` message a single field may be repeated."""
    if (ours, theirs) in seen:
        return
    seen.add((ours, theirs))
    for field in ours.fields:
        other = theirs.fields_by_number[field.number]
        assert field.name == other.name, field.full_name
        assert field.type in (other.type, READ_AS.get(other.type)), field.full_name
        assert merged or field.label == other.label, field.full_name
        assert bool(field.containing_oneof) == bool(other.containing_oneof), field.full_name
        if field.message_type:
            compare(field.message_type, other.message_type, seen, merged)


@pytest.mark.parametrize(("ours", "theirs"), PAIRS, ids=lambda cls: cls.__name__)
def test_fields_match(ours, theirs):
    compare(ours.DESCRIPTOR, theirs.DESCRIPTOR, set())


def test_columns_match():
    columns = reverb_pb2.SampleColumns
    compare(columns.Infos.DESCRIPTOR, schema_pb2.SampleInfo.DESCRIPTOR, set(), merged=True)
    compare(columns.Chunks.DESCRIPTOR, schema_pb2.ChunkData.DESCRIPTOR, set(), merged=True)


def test_only_requests_and_responses_go_unchecked():
    """The wheels have no descriptors for those. Every test with a server exercises them."""
    seen = set()
    for ours, theirs in PAIRS:
        compare(ours.DESCRIPTOR, theirs.DESCRIPTOR, seen)
    declared = {*reverb_pb2.DESCRIPTOR.message_types_by_name}
    declared |= {*tensors_pb2.DESCRIPTOR.message_types_by_name}
    unchecked = declared - {ours.name for ours, _ in seen} - {"SampleColumns"}
    assert [name for name in unchecked if not name.endswith(("Request", "Response"))] == []


@pytest.mark.parametrize("name", [*nests.DTYPE_NAMES, "string"])
def test_dtype_numbers_are_tensorflows(name):
    number = tf.as_dtype(name).as_datatype_enum
    assert schema.dtype_code(nests.dtype_named(name)) == number
    assert schema.dtype_of(number) == np.dtype(tf.as_dtype(name).as_numpy_dtype)
