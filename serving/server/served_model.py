"""`ServedModel`: a `SavedModel` whose graph also decodes the tensors of a gRPC request."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from fmzoo.serving.saved_model import SavedModel
from fmzoo.serving.tensors import VALUE_FIELDS, SerializedTensor, get_numpy_dtype, get_request_shape, get_shape


class ServedModel(SavedModel):
    """Accepts each input as an array, or as a `SerializedTensor` that lists every value in its typed value field."""

    def _build_input_map(self) -> dict[str, tf.Tensor]:
        """Replaces each input with the concatenation of a decoded and a plain placeholder, of which one is fed."""
        build_placeholder = tf.compat.v1.placeholder_with_default
        self._shape_placeholder = tf.compat.v1.placeholder(tf.int32, [None])
        shapes_by_rank = {rank: self._shape_placeholder[:rank] for rank in (1, 2)}
        self._serialized_placeholders, self._array_placeholders, input_map = {}, {}, {}
        for signature_def in self.signatures.values():
            for tensor_info in signature_def.inputs.values():
                name, dtype = tensor_info.name, tensor_info.dtype
                serialized = self._serialized_placeholders[name] = build_placeholder(b"", [])
                array = self._array_placeholders[name] = build_placeholder(tf.constant([], dtype), [None])
                field_name = VALUE_FIELDS[get_numpy_dtype(tensor_info).name]
                count, [decoded] = tf.io.decode_proto(serialized, "tensorflow.TensorProto", [field_name], [dtype])
                # For an empty field the decoder returns one default value, which `count` excludes.
                values = tf.concat([tf.slice(decoded, [0], count), array], 0)
                input_map[name] = tf.reshape(values, shapes_by_rank[len(get_shape(tensor_info))])
        return input_map

    def _build_feeds(self, inputs: Mapping[str, Any]) -> dict[Any, Any]:
        feeds: dict[Any, Any] = {self._shape_placeholder: get_request_shape(inputs)}
        for name, values in inputs.items():
            if isinstance(values, SerializedTensor):
                feeds[self._serialized_placeholders[name]] = np.array(values.content, object)
            else:
                feeds[self._array_placeholders[name]] = values.ravel()
        return feeds
