"""Checks in Python for exports of format 1, whose graphs pad their lists and lack the checks of `checks.py`.

Each public function does nothing for a later format, whose graph has the check or does not need it.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from fmzoo.core.errors import InputError, quote_value
from fmzoo.core.schema import LIST_SEPARATOR, MAX_LIST_LENGTH, FeatureSchema
from fmzoo.serving import signature_names
from fmzoo.serving.metadata import ModelMetadata
from fmzoo.serving.tensors import DecodingRequired, SerializedTensor
from fmzoo.transform import vocabulary

MAX_PADDED_ENTRIES = 2**24


def validate_vocabulary_size(metadata: ModelMetadata) -> None:
    """Raises `ValueError` unless the version has a weight with a row for each line of its vocabulary file."""
    if metadata.format != 1:
        return
    line_count = vocabulary.count_lines(metadata.directory / "assets" / vocabulary.FILE_NAME)
    row_count = metadata.schema.first_vocabulary_index + line_count
    variables = tf.train.list_variables(str(metadata.directory / "variables" / "variables"))
    if [row_count] not in (shape[:1] for _, shape in variables):
        raise ValueError(f"expected a weight with {row_count} rows for a vocabulary of {line_count} lines")


def validate_request_size(metadata: ModelMetadata, signature_name: str, inputs: Mapping[str, Any]) -> None:
    """Rejects `inputs`, which are arrays or `SerializedTensor`s, if the signature would need too much memory for them.

    Raises:
        InputError: If the explanation or the padded lists would be too large.
        DecodingRequired: If that depends on the values of a `SerializedTensor`.
    """
    if metadata.format != 1:
        return
    row_count = next(iter(inputs.values())).shape[0]
    max_explained_rows = signature_names.MAX_RESPONSE_VALUES // len(metadata.schema.fields) ** 2
    if signature_name == signature_names.EXPLAIN and row_count > max_explained_rows:
        raise InputError(f"Explain at most {max_explained_rows:,} rows at a time.")
    _validate_padded_size(metadata.schema, inputs)


def _validate_padded_size(schema: FeatureSchema, inputs: Mapping[str, Any]) -> None:
    """Limits the size of the lists, which the graph pads to the longest, so that a small request can become huge."""
    list_count = schema.layout.list_count * max(math.prod(values.shape) for values in inputs.values())
    if list_count > MAX_PADDED_ENTRIES:
        raise InputError("With this many fields, send fewer rows at a time.")
    if list_count * MAX_LIST_LENGTH <= MAX_PADDED_ENTRIES:
        return
    for name, feature_type, _ in schema.columns:
        if feature_type not in ("multi", "libffm") or name not in inputs:
            continue
        if isinstance(inputs[name], SerializedTensor):
            raise DecodingRequired
        separator_pattern = f"[{LIST_SEPARATOR}{re.escape(schema.separators.get(name, ''))}]"
        pattern = r"\S+" if feature_type == "libffm" else separator_pattern
        lengths = pc.count_substring_regex(pa.array(inputs[name].ravel(), pa.binary()), pattern)
        if list_count * pc.max(lengths).as_py() > MAX_PADDED_ENTRIES:
            raise InputError(f"With lists as long as those in {quote_value(name)}, send fewer rows at a time.")
