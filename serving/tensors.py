"""Conversions between NumPy arrays and the tensor messages of TF Serving's protocol."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto

# The field of a `TensorProto` that holds the values of each NumPy dtype.
VALUE_FIELDS = {"object": "string_val", "float32": "float_val", "float64": "double_val"}


class SerializedTensor(NamedTuple):
    """A serialized `TensorProto` whose shape has been parsed, and whose values the graph will decode."""

    content: bytes
    shape: tuple[int, ...]


class DecodingRequired(Exception):
    """The request must be retried with arrays in place of its `SerializedTensor`s.

    Either a check needs their values, or the graph failed on the values that it decoded.
    """


def get_numpy_dtype(tensor: Any) -> np.dtype:
    """Returns the dtype of a `TensorProto` or `TensorInfo`. That of strings is `object`."""
    return np.dtype(tf.as_dtype(tensor.dtype).as_numpy_dtype)


def get_shape(tensor: Any) -> tuple[int, ...]:
    """Returns the shape of a `TensorProto` or `TensorInfo`, with -1 for an unknown size."""
    return tuple(dim.size for dim in tensor.tensor_shape.dim)


def get_request_shape(inputs: Mapping[str, Any]) -> tuple[int, ...]:
    """Returns the shape of the one of `inputs` with the highest rank: `(batch,)`, or `(batch, n)` for ranking."""
    return max((values.shape for values in inputs.values()), key=len)


def to_proto(array: np.ndarray) -> TensorProto:
    """Converts `array`, with its values in the one of `VALUE_FIELDS` that TF Serving's clients read."""
    return TensorProto(
        dtype=tf.as_dtype(array.dtype).as_datatype_enum,
        tensor_shape={"dim": [{"size": size} for size in array.shape]},
        **{VALUE_FIELDS[array.dtype.name]: array.ravel().tolist()},
    )


def make_missing_inputs(signature_def: Any) -> dict[str, np.ndarray]:
    """Returns one row for the inputs of `signature_def`, in which every value is missing."""
    return {name: make_missing_input(tensor_info, (1, 1)) for name, tensor_info in signature_def.inputs.items()}


def make_missing_input(tensor_info: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Returns missing values for the signature input `tensor_info`, in `shape` truncated to the input's rank."""
    dtype = get_numpy_dtype(tensor_info)
    return np.full(shape[: len(get_shape(tensor_info))], b"" if dtype.hasobject else np.nan, dtype)
