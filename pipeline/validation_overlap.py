"""Removes the duplicates of training rows from a user-supplied or time-based validation split."""

import posixpath
from collections.abc import Iterator

import numpy as np
from tfx.types.standard_artifacts import Examples

from fmzoo.core import filesystem
from fmzoo.core.errors import InputError
from fmzoo.core.schema import FeatureSchema
from fmzoo.pipeline.examples import EVAL, TRAIN, get_split_uri, list_split_row_groups, open_parquet_writer
from fmzoo.tables.duplicates import find_leaked_rows
from fmzoo.tables.split_hash import IS_COPY, ROW_HASH

REMOVED_ROW_COUNT = "removed_validation_row_count"  # A property of the Examples artifact.
MAX_REMOVED_FRACTION = 0.9


def remove_training_copies(examples: Examples, schema: FeatureSchema, source_name: str, hint: str) -> None:
    """Rewrites the validation split without duplicates of training rows, and counts them in `REMOVED_ROW_COUNT`.

    Raises:
        InputError: If they exceed `MAX_REMOVED_FRACTION` of the split. The message has `source_name` and `hint`.
    """
    hashes = np.concatenate([hashes for hashes, _ in _read_hashes(examples, EVAL)])
    is_leaked = find_leaked_rows(hashes, (hashes[~is_copy] for hashes, is_copy in _read_hashes(examples, TRAIN)))
    if is_leaked.mean() > MAX_REMOVED_FRACTION:
        raise InputError(
            f"{source_name}: {is_leaked.sum():,} of {len(is_leaked):,} validation rows are duplicates of training "
            f"rows; {hint}"
        )
    examples.set_int_custom_property(REMOVED_ROW_COUNT, int(is_leaked.sum()))
    if not is_leaked.any():
        return
    directory, row_groups, start = get_split_uri(examples, EVAL), list_split_row_groups(examples, EVAL), 0
    old_names = filesystem.list_files(directory)
    with open_parquet_writer(directory, "deduplicated") as write_batch:
        for batch in (batch for row_group in row_groups for batch in row_group.read_batches(schema)):
            write_batch(batch.filter(~is_leaked[start : start + len(batch)]))
            start += len(batch)
    for name in old_names:
        filesystem.delete_path(posixpath.join(directory, name))


def _read_hashes(examples: Examples, split: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each row group's `ROW_HASH` and `IS_COPY` columns."""
    for row_group in list_split_row_groups(examples, split):
        [batch] = row_group.read_columns([ROW_HASH, IS_COPY])
        yield batch[ROW_HASH].to_numpy(), batch[IS_COPY].to_numpy(zero_copy_only=False)
