"""Splits sources into shards of similar sizes, without reading their rows."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fmzoo.core import filesystem
from fmzoo.core.errors import InputError
from fmzoo.core.object_stores import is_remote
from fmzoo.tables.sources import FileSlice, Source, deduplicate_slices, list_file_slices

SHARD_BYTES = 2**26
MAX_SAMPLED_SHARDS = 16


class Shard(NamedTuple):
    """Several small files, one large file, or some row groups of a large Parquet file, and their estimated bytes."""

    file_slices: list[FileSlice]
    size: float


def build_shards(sources: Iterable[str]) -> list[Shard]:
    """Packs the files of `sources`, in order, into shards of about `SHARD_BYTES`."""
    shards: list[Shard] = []
    files = deduplicate_slices([file for source in sources for file in list_file_slices(source)])
    with ThreadPoolExecutor(filesystem.MAX_CONCURRENT_REQUESTS) as executor:
        for shard in chain.from_iterable(executor.map(_split_file, files)):
            if shards and shards[-1].size + shard.size <= SHARD_BYTES:
                previous = shards.pop()
                shard = Shard(previous.file_slices + shard.file_slices, previous.size + shard.size)
            shards.append(shard)
    return shards


def sample_remote_sources(sources: Sequence[Source]) -> tuple[list[Source | FileSlice], float]:
    """Limits the remote ones of `sources` to `MAX_SAMPLED_SHARDS` evenly spaced shards, with the first and the last.

    Returns:
        The sources to read, and their fraction of the remote bytes.
    """
    shards = build_shards(str(source) for source in sources if is_remote(source))
    if len(shards) <= MAX_SAMPLED_SHARDS:
        return list(sources), 1
    sample = [shards[round(index)] for index in np.linspace(0, len(shards) - 1, MAX_SAMPLED_SHARDS)]
    file_slices = [file_slice for shard in sample for file_slice in shard.file_slices]
    fraction = sum(shard.size for shard in sample) / sum(shard.size for shard in shards)
    return [*file_slices, *(source for source in sources if not is_remote(source))], fraction


def _split_file(file: FileSlice) -> list[Shard]:
    """Only a large Parquet file is split, between row groups."""
    if not (info := filesystem.get_file_info(file.path)):
        raise InputError(f"{file.path} does not exist; give the path of a table")
    if info["size"] <= SHARD_BYTES or not file.path.lower().endswith(".parquet"):
        return [Shard([file], max(info["size"], 1))]
    try:
        metadata = filesystem.open_parquet_file(file.path).metadata
    except pa.ArrowInvalid as error:
        raise InputError(f"{file.path}: {error}") from None
    shards, start, end = [], 0, 0
    for index in range(metadata.num_row_groups):
        end += metadata.row_group(index).num_rows
        slice_size = info["size"] * (end - start) / metadata.num_rows
        if slice_size > SHARD_BYTES or end == metadata.num_rows > start:
            shards.append(Shard([file._replace(rows=range(start, end))], slice_size))
            start = end
    return shards
