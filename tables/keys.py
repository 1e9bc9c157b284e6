"""The keys of users and items: their canonical text, and their lookup."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmzoo.core.normalization import ID_REWRITES, UNNORMALIZED_ID

MAX_EXACT_INTEGER = 2**53


def format_keys(values: pa.Array) -> pa.Array:
    """Returns a typed key column, of text or of float64, as normalized text. A missing key is null."""
    if pa.types.is_floating(values.type):
        numbers = values.to_numpy(zero_copy_only=False)
        is_integer = (numbers == numbers.round()) & (np.abs(numbers) <= MAX_EXACT_INTEGER)
        integers = pa.array(np.where(is_integer, numbers, 0).astype(np.int64)).cast(pa.string())
        return pc.if_else(is_integer, integers, values.cast(pa.string()))
    if pc.any(pc.match_substring_regex(values, UNNORMALIZED_ID)).as_py():
        for pattern, replacement in ID_REWRITES.items():
            values = pc.replace_substring_regex(values, pattern, replacement)
    return pc.if_else(pc.equal(values, ""), pa.scalar(None, values.type), values)


class KeyIndex:
    """Distinct keys, as `format_keys` gives them, with a hash table from each to its index."""

    def __init__(self, keys: pa.Array) -> None:
        self.keys = keys

    def __len__(self) -> int:
        return len(self.keys)

    def find_indices(self, values: pa.Array) -> np.ndarray:
        """Returns the index of each value of a typed key column, or -1 if it is missing or not among `keys`."""
        return self._index.get_indexer(format_keys(values).to_numpy(zero_copy_only=False))

    @cached_property
    def _index(self) -> Any:
        import pandas as pd  # Unlike `pc.index_in`, its index keeps the hash table between calls.

        return pd.Index(self.keys.to_numpy(zero_copy_only=False), dtype=object)
