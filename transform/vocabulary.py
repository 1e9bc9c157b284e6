"""The vocabulary that all fields share: its token counts, its size limit and its file format.

A count table has the columns of `COUNT_TABLE_SCHEMA`. The file has a header, and then one tab-separated line for each
embedding row. A line with an empty token is a hash bucket, which the values beyond the size limit share.
"""

import hashlib
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fmzoo.core.schema import FeatureSchema, Field

FILE_NAME = "vocabulary"
MIN_COUNT = 2  # Rarer values map to their field's out-of-vocabulary row, and so train it.
HEADER_LINE = b"0\tfield\tcount\ttoken\n"  # TensorFlow cannot load a lookup table from an empty file.
ESCAPES = {"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"}
SORT_KEYS = [("field", "ascending"), ("count", "descending"), ("token", "ascending"), ("key", "ascending")]
FIBONACCI_HASH_MULTIPLIER = -0x61C8864680B583EB

COUNT_TABLE_SCHEMA = pa.schema(
    {"key": pa.int64(), "field": pa.int32(), "count": pa.int64(), "token": pa.large_binary()}
)
INTEGER_COLUMNS = ("key", "field", "count")


def compute_field_salt(field: Field) -> int:
    """Returns the salt that separates the keys of `field` from those of others. It is stable across runs."""
    return int.from_bytes(hashlib.sha256(field.name.encode()).digest()[:7], "big")


def compute_hash_bucket_keys(keys: Any, salts: Any, bucket_count: int) -> Any:
    """Returns the key of each token's hash bucket, from arrays or tensors of the tokens' `keys` and `salts`."""
    return ~(salts + keys % bucket_count)


def build_count_table(columns: Sequence[np.ndarray]) -> pa.Table:
    """Builds a count table from `columns` of keys, field indices, counts and tokens, and escapes the tokens."""
    table = pa.Table.from_arrays(list(columns), schema=COUNT_TABLE_SCHEMA)
    tokens = table["token"]
    for character, escape in ESCAPES.items():
        tokens = pc.replace_substring(tokens, character, escape)
    return table.set_column(3, "token", tokens)


def merge_counts(count_tables: Iterable[pa.Table]) -> pa.Table:
    """Returns a count table with one row for each key in `count_tables`, and the sum of its counts."""
    table = pa.concat_tables([COUNT_TABLE_SCHEMA.empty_table(), *count_tables])
    _, first_rows, group_ids = np.unique(table["key"].to_numpy(), return_index=True, return_inverse=True)
    counts = np.bincount(group_ids, table["count"].to_numpy()).astype(np.int64)
    return table.take(first_rows).set_column(2, "count", pa.array(counts))


def mark_most_frequent(count_table: pa.Table, limit: int) -> np.ndarray:
    """Returns a mask of the `limit` rows with the highest counts."""
    mask = np.full(len(count_table), len(count_table) <= limit)
    if len(count_table) > limit:
        # Ties are broken by a hash of the key, so that no field wins all of them.
        tie_breakers = count_table["key"].to_numpy() * FIBONACCI_HASH_MULTIPLIER
        mask[np.lexsort((tie_breakers, -count_table["count"].to_numpy()))[:limit]] = True
    return mask


def serialize_vocabulary(count_table: pa.Table, schema: FeatureSchema) -> bytes:
    """Applies the size limit of `schema`, and returns the file's content, sorted by field and descending count."""
    table = _apply_size_limit(count_table, schema).sort_by(SORT_KEYS)
    integer_columns = [table[name].cast(pa.large_string()).cast(pa.large_binary()) for name in INTEGER_COLUMNS]
    lines = pc.binary_join_element_wise(*integer_columns, table["token"], pa.scalar(b"\t", pa.large_binary()))
    return HEADER_LINE + b"\n".join([*lines.to_numpy(), b""])


def parse_vocabulary(content: bytes) -> pa.Table:
    """Returns the count table in a vocabulary file's `content`, without the header. The tokens stay escaped."""
    if len(content) <= len(HEADER_LINE):
        return COUNT_TABLE_SCHEMA.empty_table()
    return pyarrow.csv.read_csv(
        io.BytesIO(content),
        pyarrow.csv.ReadOptions(column_names=COUNT_TABLE_SCHEMA.names, skip_rows=1, block_size=2**23),
        pyarrow.csv.ParseOptions(delimiter="\t", quote_char=False),
        pyarrow.csv.ConvertOptions(column_types=COUNT_TABLE_SCHEMA),
    )


def read_vocabulary_file(path: Path) -> bytes:
    """Returns the content of `path`, or no bytes if it does not exist, as for a model of only `numeric` fields."""
    return path.read_bytes() if path.exists() else b""


def count_lines(path: Path) -> int:
    """Returns the number of lines of the vocabulary file `path`. Each has an embedding row, the header too."""
    return read_vocabulary_file(path).count(b"\n")


def read_tokens(path: Path, field_index: int) -> list[str]:
    """Returns a field's unescaped tokens in the vocabulary file `path`, most frequent first, without hash buckets."""
    characters_by_escape = {escape: character for character, escape in ESCAPES.items()}
    table = parse_vocabulary(read_vocabulary_file(path))
    tokens = table.filter(pc.equal(table["field"], field_index))["token"].to_pylist()
    return [re.sub(r"\\.", lambda match: characters_by_escape[match[0]], token.decode()) for token in tokens if token]


def _apply_size_limit(count_table: pa.Table, schema: FeatureSchema) -> pa.Table:
    """Retains the `schema.vocabulary` most frequent tokens, and adds the counts of the overflow to hash buckets."""
    is_bucket = pc.equal(pc.binary_length(count_table["token"]), 0)
    bucket_table, token_table = count_table.filter(is_bucket), count_table.filter(pc.invert(is_bucket))
    keys, field_indices, counts = (token_table[name].to_numpy() for name in INTEGER_COLUMNS)
    is_frequent = counts >= MIN_COUNT
    is_retained = is_frequent & mark_most_frequent(token_table, schema.vocabulary)
    if not schema.has_labels:  # Retrieval stores each user's history in their row, and needs a row for each item.
        is_retained |= np.isin(field_indices, schema.get_field_indices(tuple(schema.key_names)))
    # A field that loses a frequent token to the limit, or already has buckets, hashes all that it does not retain,
    # the singletons too.
    hashed_fields = np.union1d(field_indices[~is_retained & is_frequent], bucket_table["field"].to_numpy())
    is_hashed = ~is_retained & np.isin(field_indices, hashed_fields)
    salts = np.array([compute_field_salt(field) for field in schema.fields])[field_indices[is_hashed]]
    bucket_keys = compute_hash_bucket_keys(keys[is_hashed], salts, schema.buckets)
    empty_tokens = np.full(len(salts), b"", object)
    overflow_table = build_count_table([bucket_keys, field_indices[is_hashed], counts[is_hashed], empty_tokens])
    return pa.concat_tables([token_table.filter(is_retained), merge_counts([bucket_table, overflow_table])])
