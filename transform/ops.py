"""The graph operations that tokenize, hash and bucketize raw values."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from fmzoo.core.normalization import ID_REWRITES, SPARSE_COMMENT, SPARSE_ENTRIES, UNNORMALIZED_ID
from fmzoo.core.schema import BUCKET_COUNT, LIST_SEPARATOR, MAX_LIST_LENGTH, Field

# The tokens of an integer field for any number that is not an exact integer, and for NaN.
NON_INTEGER_ID, MISSING_ID = 2**62, 2**62 + 1


class SparseFeatures(NamedTuple):
    """Entries of the one-hot vector: embedding rows and their values, each `(batch, fields, width)`."""

    indices: tf.Tensor
    values: tf.Tensor


class Tokens(NamedTuple):
    """The values to look up in the vocabulary, flattened over rows and fields.

    Attributes:
        values: Strings or int64, `(tokens,)`.
        field_indices: The index of each token's field.
        needs_normalization: Whether `values` are strings that `normalize_ids` has not yet processed.
        is_counted: Whether they count toward the vocabulary.
    """

    values: tf.Tensor
    field_indices: tf.Tensor
    needs_normalization: bool = False
    is_counted: bool = True

    @classmethod
    def from_block(cls, block: tf.Tensor, fields: Sequence[Field]) -> "Tokens":
        """Flattens `block`, which has strings or float64 and the shape `(batch, len(fields))`."""
        field_indices = tf.tile([field.index for field in fields], tf.shape(block)[:1])
        values = tf.reshape(block, [-1])
        if values.dtype == tf.string:
            return cls(values, field_indices, needs_normalization=True)
        is_integer = tf.equal(values, tf.round(values)) & (tf.abs(values) < 2.0**53)
        integers = tf.cast(tf.where(is_integer, values, tf.constant(NON_INTEGER_ID, tf.float64)), tf.int64)
        return cls(tf.where(tf.math.is_nan(values), tf.constant(MISSING_ID, tf.int64), integers), field_indices)

    def gather_normalized(self, positions: tf.Tensor) -> "Tokens":
        """Returns the tokens at `positions`, normalized. Select few: that costs ten times as much as hashing."""
        values = tf.gather(self.values, positions)
        values = normalize_ids(values) if self.needs_normalization else values
        return Tokens(values, tf.gather(self.field_indices, positions))

    def compute_keys(self, salts: tf.Tensor) -> tf.Tensor:
        """Returns each token's int64 vocabulary key: its hash XOR its field's entry in `salts`.

        An integer is not hashed, but used as it is.
        """
        hashes = hash_strings(self.values) if self.values.dtype == tf.string else self.values
        return tf.bitwise.bitwise_xor(hashes, tf.gather(salts, self.field_indices))

    @property
    def is_missing(self) -> tf.Tensor:
        """The mask of the tokens that represent a missing value."""
        return tf.equal(self.values, "" if self.values.dtype == tf.string else MISSING_ID)

    @property
    def strings(self) -> tf.Tensor:
        """The tokens as the vocabulary file shows them: "" if missing, and "other" for `NON_INTEGER_ID`."""
        if self.values.dtype == tf.string:
            return self.values
        return tf.where(
            self.values >= NON_INTEGER_ID, tf.where(self.is_missing, "", "other"), tf.strings.as_string(self.values)
        )


def hash_strings(strings: Any) -> tf.Tensor:
    """Returns FarmHash fingerprints in int64. Stored vocabularies and split hashes depend on them."""
    return tf.strings.to_hash_bucket_fast(strings, 2**63 - 1)


def build_assertion(condition: tf.Tensor, message: str) -> tf.Operation:
    """Returns an operation that fails with `message` unless every element of `condition` is true."""
    return tf.raw_ops.Assert(condition=tf.reduce_all(condition), data=[message])


def assert_condition(condition: tf.Tensor, message: str, result: tf.Tensor) -> tf.Tensor:
    """Returns `result`, with a control dependency on an assertion that every element of `condition` is true.

    A failure raises `tf.errors.InvalidArgumentError` with `message`, which a server reports as INVALID_ARGUMENT.
    """
    with tf.control_dependencies([build_assertion(condition, message)]):
        return tf.identity(result)


def normalize_ids(strings: tf.Tensor) -> tf.Tensor:
    """Applies `ID_REWRITES` to `strings`. For speed, only the few that match `UNNORMALIZED_ID` are rewritten."""
    positions = tf.where(tf.strings.regex_full_match(strings, f"(?s).*(?:{UNNORMALIZED_ID}).*"))
    normalized = tf.gather_nd(strings, positions)
    for pattern, replacement in ID_REWRITES.items():
        normalized = tf.strings.regex_replace(normalized, pattern, replacement, replace_global=False)
    return tf.tensor_scatter_nd_update(strings, positions, normalized)


def split_lists(strings: tf.Tensor) -> tf.RaggedTensor:
    """Splits each of `strings` at `LIST_SEPARATOR` into normalized, non-empty items.

    A list without any gets one empty item, which maps to its field's missing-value row. The graph asserts that no
    list exceeds `MAX_LIST_LENGTH`.
    """
    lists = tf.strings.split(strings, LIST_SEPARATOR)
    is_within_limit = lists.row_lengths() <= MAX_LIST_LENGTH
    items = normalize_ids(assert_condition(is_within_limit, f"A list has over {MAX_LIST_LENGTH} items.", lists.values))
    list_ids = lists.value_rowids()
    is_nonempty = tf.not_equal(items, "")
    nonempty_counts = tf.math.unsorted_segment_sum(tf.cast(is_nonempty, tf.int64), list_ids, lists.nrows())
    is_first = tf.equal(tf.range(tf.size(list_ids, tf.int64)), tf.gather(lists.row_starts(), list_ids))
    is_retained = is_nonempty | (is_first & tf.equal(tf.gather(nonempty_counts, list_ids), 0))
    items, list_ids = (tf.gather(tensor, tf.where(is_retained)[:, 0]) for tensor in (items, list_ids))
    # From row ids, because deriving them from lengths allocates the row count times the longest list's length.
    return tf.RaggedTensor.from_value_rowids(items, list_ids, lists.nrows(), validate=False)


def normalize_list_separator(strings: tf.Tensor, separator: str) -> tf.Tensor:
    """Replaces `separator` with `LIST_SEPARATOR`."""
    if separator == LIST_SEPARATOR:
        return strings
    return tf.strings.regex_replace(strings, re.escape(separator), LIST_SEPARATOR)


def split_sequences(strings: tf.Tensor, length: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the last `length` non-empty items of each of `strings`, unnormalized, and their coordinates.

    An item's coordinates are its row and its position, which is 0 for the last. The graph asserts that no sequence
    exceeds `MAX_LIST_LENGTH`.
    """
    coordinates, items, shape = tf.raw_ops.StringSplit(input=strings, delimiter=LIST_SEPARATOR, skip_empty=True)
    items = assert_condition(shape[1] <= MAX_LIST_LENGTH, f"A list has over {MAX_LIST_LENGTH} items.", items)
    rows = coordinates[:, 0]
    lengths = tf.math.unsorted_segment_sum(tf.ones_like(rows), rows, shape[0])
    positions = tf.gather(lengths, rows) - 1 - coordinates[:, 1]
    retained = tf.where(positions < length)[:, 0]
    return tf.gather(items, retained), tf.stack([tf.gather(rows, retained), tf.gather(positions, retained)], axis=1)


def mask_unknown_items(indices: tf.Tensor, field: Field, first_vocabulary_index: int) -> SparseFeatures:
    """Returns the entries of a sequence with the embedding rows `indices`, whose last axis is the position.

    An item outside the vocabulary keeps its position, and has the value 0 as padding does. The other values sum to 1.
    """
    is_known = indices >= first_vocabulary_index
    values = tf.cast(is_known, tf.float32)
    values /= tf.maximum(tf.reduce_sum(values, axis=-1, keepdims=True), 1)
    return SparseFeatures(tf.where(is_known, indices, field.missing_index), values)


def parse_sparse_rows(rows: tf.Tensor, slot_count: int, is_libffm: bool) -> tuple[tf.RaggedTensor, tf.Tensor]:
    """Parses lines of libFM or libFFM text, and assigns each entry to a slot. The graph asserts that they are valid.

    Args:
        rows: Strings `(batch,)` of whitespace-separated entries.
        slot_count: The column's number of fields.
        is_libffm: Whether an entry is `field:id:value`, whose slot is `field`, or `id:value`, whose slot is its
            position in the row.

    Returns:
        The ids, `(batch * slot_count, None)`, and their values, flat and in the same order.
    """
    entry_pattern = SPARSE_ENTRIES["libffm" if is_libffm else "libfm"]
    entry_syntax = "field:id:value" if is_libffm else "id:value"
    is_valid = tf.strings.regex_full_match(rows, rf"\s*({entry_pattern}(\s+|$))*")
    is_valid &= ~tf.strings.regex_full_match(rows, f"(?s).*(?:{SPARSE_COMMENT}).*")
    entries = tf.strings.split(assert_condition(is_valid, f"An entry is not {entry_syntax}.", rows))
    is_within_limit = entries.row_lengths() <= MAX_LIST_LENGTH
    flat_entries = assert_condition(is_within_limit, f"A row has over {MAX_LIST_LENGTH} entries.", entries.values)
    components = tf.unstack(tf.reshape(tf.strings.split(flat_entries, ":").values, (-1, 2 + is_libffm)), axis=1)
    ids, value_strings = components[-2:]

    row_indices = entries.value_rowids()
    positions = tf.range(tf.size(row_indices, tf.int64)) - tf.gather(entries.row_starts(), row_indices)
    slots = tf.strings.to_number(components[0], tf.int64) if is_libffm else positions
    is_in_range = (slots >= 0) & (slots < slot_count)
    slots = assert_condition(is_in_range, f"A row needs more than the model's {slot_count} slots.", slots)
    list_ids = row_indices * slot_count + slots

    order, values = tf.argsort(list_ids, stable=True), tf.strings.to_number(value_strings)
    values = assert_condition(tf.math.is_finite(values), "An entry's value is not finite.", values)
    id_lists = tf.RaggedTensor.from_value_rowids(
        tf.gather(ids, order), tf.gather(list_ids, order), entries.nrows() * slot_count, validate=False
    )
    return id_lists, tf.gather(values, order)


def interpolate_buckets(
    numbers: tf.Tensor, boundaries: tf.Tensor, first_index: int, fields: Sequence[Field]
) -> SparseFeatures:
    """Encodes each number as a linear interpolation between the embedding rows of the two boundaries around it.

    Args:
        numbers: `(fields, batch)` in float64. They are clipped to the boundaries, and NaN is missing.
        boundaries: `(fields, BUCKET_COUNT + 1)`, ascending from the minimum to the maximum.
        first_index: The embedding row of the first field's first boundary.
        fields: The field of each row of `numbers`.

    Returns:
        Entries of shape `(batch, fields, 2)`.
    """
    is_missing = tf.transpose(tf.math.is_nan(numbers))[..., None]
    clipped = tf.where(tf.math.is_nan(numbers), tf.constant(0, tf.float64), numbers)
    clipped = tf.minimum(tf.maximum(clipped, boundaries[:, :1]), boundaries[:, -1:])
    # Of equal boundaries only the last is used, so that each distinct boundary has one embedding row.
    lower_indices = tf.searchsorted(boundaries, clipped, side="right") - 1
    canonical_indices = tf.searchsorted(boundaries, boundaries, side="right") - 1
    upper_indices = tf.gather(canonical_indices, tf.minimum(lower_indices + 1, BUCKET_COUNT), batch_dims=1)
    lower, upper = (tf.gather(boundaries, indices, batch_dims=1) for indices in (lower_indices, upper_indices))
    upper_weights = tf.cast(tf.transpose(tf.math.divide_no_nan(clipped - lower, upper - lower)), tf.float32)
    upper_weights = tf.ensure_shape(upper_weights, (None, len(fields)))

    offsets = first_index + (BUCKET_COUNT + 1) * tf.range(len(fields))
    indices = tf.stack([tf.transpose(lower_indices) + offsets, tf.transpose(upper_indices) + offsets], axis=-1)
    indices = tf.ensure_shape(indices, (None, len(fields), 2))
    # An integer field's id entry already encodes a missing value, so both of its bucket entries get the value 0.
    missing_values = [[float(field.encoding == "numeric"), 0.0] for field in fields]
    return SparseFeatures(
        tf.where(is_missing, [[field.missing_index] * 2 for field in fields], indices),
        tf.where(is_missing, missing_values, tf.stack([1 - upper_weights, upper_weights], axis=-1)),
    )
