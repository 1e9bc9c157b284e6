"""Parses the dtypes and shapes of a gRPC Predict request's tensors, and defers decoding their values to the graph.

Creating a Python object for each value would take half as long as running the model.
"""

import math
import re
from typing import Any

import tensorflow as tf
from google.protobuf import message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from tensorflow.core.framework.tensor_pb2 import TensorProto

from fmzoo.core.errors import format_list, quote_value
from fmzoo.serving.server.request_record import Inputs, RequestError
from fmzoo.serving.server.service import MAX_REQUEST_BYTES, validate_input_names, validate_input_shapes
from fmzoo.serving.tensors import SerializedTensor, get_shape

# Wire-compatible with `PredictRequest`, but its `ModelSpec` and its tensors stay bytes.
MESSAGE_DESCRIPTORS: Any = [
    {
        "name": "Request",
        "field": [
            {"number": 1, "name": "model_spec", "type": "TYPE_BYTES"},
            {"number": 2, "name": "inputs", "type": "TYPE_MESSAGE", "type_name": "Input", "label": "LABEL_REPEATED"},
            {"number": 3, "name": "output_filter", "type": "TYPE_STRING", "label": "LABEL_REPEATED"},
        ],
    },
    {
        "name": "Input",
        "field": [
            {"number": 1, "name": "name", "type": "TYPE_STRING"},
            {"number": 2, "name": "tensor", "type": "TYPE_BYTES"},
        ],
    },
]
FILE_DESCRIPTOR = FileDescriptorProto(
    name="fmzoo/requests.proto", package="fmzoo", syntax="proto3", message_type=MESSAGE_DESCRIPTORS
)
LazyPredictRequest: Any = message_factory.GetMessages([FILE_DESCRIPTOR])["fmzoo.Request"]

# How protobuf starts a serialized `TensorProto`: the field `dtype`, and then the tag and the length of `tensor_shape`.
CANONICAL_PREFIX = re.compile(rb"\x08[\x00-\x7f]\x12[\x00-\x7f]")
VALUE_FIELD_TAGS = {b"\x2a", b"\x32", b"\x42"}  # Those of `float_val`, `double_val` and `string_val`.


def parse_inputs(request: Any, signature_def: Any, *, defer_decoding: bool) -> Inputs:
    """Validates a `LazyPredictRequest` against `signature_def`, and returns its inputs by name.

    With `defer_decoding`, an input whose values the graph can decode is a `SerializedTensor`. Any other is an array.

    Raises:
        RequestError: If a name, dtype or shape does not match the signature, or the request is too large.
    """
    contents = {entry.name: entry.tensor for entry in request.inputs}
    validate_input_names(contents, signature_def)
    if unknown_outputs := set(request.output_filter) - set(signature_def.outputs):
        raise RequestError(f"The signature has no output {format_list(unknown_outputs)}.")
    headers = {
        name: header for name, content in contents.items() if defer_decoding and (header := _extract_header(content))
    }
    tensors = {name: TensorProto.FromString(headers.get(name, content)) for name, content in contents.items()}
    for name, tensor in tensors.items():
        if tensor.dtype != (expected_dtype := signature_def.inputs[name].dtype):
            raise RequestError(f"The input {quote_value(name)} must be {tf.as_dtype(expected_dtype).name}.")
    shapes = {name: get_shape(tensor) for name, tensor in tensors.items()}
    validate_input_shapes(shapes, signature_def)
    # A tensor's last value is repeated to fill its shape, so a small request can expand to a huge one.
    repeated_bytes = sum(
        len(tensor.string_val[-1]) * (math.prod(shapes[name]) - len(tensor.string_val))
        for name, tensor in tensors.items()
        if name not in headers and tensor.string_val
    )
    if repeated_bytes > MAX_REQUEST_BYTES:
        raise RequestError(f"A request's repeated values may expand to at most {MAX_REQUEST_BYTES:,} bytes.")
    try:
        return {
            name: SerializedTensor(contents[name], shapes[name]) if name in headers else tf.make_ndarray(tensor)
            for name, tensor in tensors.items()
        }
    except ValueError:
        raise RequestError("An input's number of values does not match its shape.") from None


def _extract_header(content: bytes) -> bytes | None:
    """Returns the bytes of a serialized tensor's dtype and shape, if values that the graph can decode follow them."""
    end = 4 + content[3] if CANONICAL_PREFIX.match(content) else len(content)
    return content[:end] if content[end : end + 1] in VALUE_FIELD_TAGS else None
