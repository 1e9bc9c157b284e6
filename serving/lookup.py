"""Looks up rows by key inside the SavedModel, with standard operations on variables."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import tensorflow as tf

from fmzoo.core.schema import HISTORY_COLUMN, TIME_PARTS, Column, FeatureSchema
from fmzoo.tables.batching import combine_batches, to_arrays
from fmzoo.tables.catalog import Catalog
from fmzoo.tables.stored_side_tables import StoredSideTable
from fmzoo.transform.ops import hash_strings, normalize_ids
from fmzoo.transform.vocabulary import FIBONACCI_HASH_MULTIPLIER

# Applied in order, they give the ISO 8601 spellings of one time the same text.
TIME_REWRITES = {"T": " ", r"(\d\d:\d\d):00$": r"\1", " 00:00$": ""}


class KeyLookup(tf.Module):
    """Finds rows by binary search among their keys' 64-bit hashes. Unlike a hash table, it needs no initialization.

    Args:
        columns: The key's columns.
        keys: Their values by name, each `(rows,)` in its serving dtype. A key with a missing value is never found.
    """

    def __init__(self, columns: Sequence[Column], keys: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self._hash_keys = lambda values: _hash_keys(columns, values)
        hashes = self._hash_keys(keys).numpy()
        is_present = [values != b"" if values.dtype.hasobject else ~np.isnan(values) for values in keys.values()]
        rows = np.flatnonzero(np.all(is_present, axis=0))
        rows = rows[np.argsort(hashes[rows], kind="stable")]
        self.row_count = len(hashes)
        self.hashes = create_variable(np.append(hashes[rows], np.iinfo(np.int64).max))
        self.rows = create_variable(np.append(rows, self.row_count).astype(np.int32))

    @classmethod
    def from_text(cls, column: Column, keys: pa.Array) -> "KeyLookup":
        """Returns the lookup of one `column`, whose `keys` are text as `format_keys` gives it."""
        batch = pa.record_batch([keys.cast(pa.type_for_alias(column.serving_dtype))], [column.name])
        return cls([column], to_arrays(batch, [column]))

    def find_rows(self, keys: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """Returns the row of each of `keys`, or `row_count` for one that is not found."""
        hashes, sorted_hashes = self._hash_keys(keys), self.hashes.read_value()
        positions = tf.searchsorted(sorted_hashes, hashes)
        return tf.where(tf.gather(sorted_hashes, positions) == hashes, tf.gather(self.rows, positions), self.row_count)


class SideTableLookup(tf.Module):
    """A side table whose columns are variables. A key that it lacks gets missing values, as in a left join."""

    def __init__(self, side_table: StoredSideTable, schema: FeatureSchema) -> None:
        super().__init__()
        rows = side_table.read_rows(schema)
        key_columns, columns = (list(map(schema.get_column, names)) for names in (side_table.key, side_table.columns))
        self.key_lookup = KeyLookup(key_columns, to_arrays(combine_batches(rows), key_columns))
        missing_row = pa.table([pa.nulls(1, field.type) for field in rows.schema], rows.schema)
        arrays = to_arrays(combine_batches(pa.concat_tables([rows, missing_row])), columns)
        self.values = [create_variable(values) for values in arrays.values()]

    def look_up_values(self, keys: Mapping[str, tf.Tensor]) -> list[tf.Tensor]:
        """Returns each of the table's `columns` for `keys`."""
        rows = self.key_lookup.find_rows(keys)
        return [tf.gather(values, rows) for values in self.values]


class HistoryLookup(tf.Module):
    """Each user's stored history, as text."""

    def __init__(self, catalog: Catalog) -> None:
        super().__init__()
        users, histories = catalog.histories
        self.user_lookup = KeyLookup.from_text(catalog.schema.get_column(catalog.schema.user_key), users.keys)
        self.histories = create_variable(
            np.append(histories.cast(pa.binary()).to_numpy(False), np.array([b""], object))
        )

    def fill_histories(self, columns: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Returns `columns` with the user's stored history in place of each missing one."""
        stored, sent = tf.gather(self.histories, self.user_lookup.find_rows(columns)), columns[HISTORY_COLUMN]
        return {**columns, HISTORY_COLUMN: tf.where(tf.equal(sent, ""), stored, sent)}


def create_variable(values: np.ndarray) -> tf.Variable:
    """Returns `values` as a variable, since a constant would count toward the graph's limit of 2 GB."""
    return tf.Variable(values, trainable=False, dtype=tf.string if values.dtype.hasobject else None)


def _hash_keys(columns: Sequence[Column], keys: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """Returns one int64 hash for each row of the key `columns`, from their normalized values."""
    hashes = tf.constant(0, tf.int64)
    for column in columns:
        values = tf.convert_to_tensor(keys[column.name], column.serving_dtype)
        if values.dtype == tf.string:
            values = normalize_ids(values)
            for pattern, replacement in TIME_REWRITES.items() if column.feature_type in TIME_PARTS else ():
                values = tf.strings.regex_replace(values, pattern, replacement)
        else:
            values = tf.strings.as_string(tf.cast(values, tf.float64), precision=16, scientific=True)
        hashes = hashes * FIBONACCI_HASH_MULTIPLIER + hash_strings(values)
    return hashes
