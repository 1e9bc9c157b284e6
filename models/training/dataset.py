"""`ShardedDataset`: encoded rows in memory or on disk, read back through a shuffle buffer of bounded size."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fmzoo.models.training.rows import NO_POSITIVE_WEIGHT_MESSAGE, Rows

SHARD_ROWS = 4096
SHUFFLE_BUFFER_ENTRIES = 2**22


class Shard(NamedTuple):
    """At most `SHARD_ROWS` rows in memory, in a file or from a function, with the sizes that precede loading them."""

    source: Rows | Path | Callable[[], Rows]
    row_count: int
    row_width: int
    total_weight: float

    @classmethod
    def from_rows(cls, rows: Rows) -> "Shard":
        """Returns an in-memory shard of `rows`."""
        return cls(rows, len(rows.labels), rows.indices.shape[1], rows.weights_or_ones.sum(dtype=float))

    def write_to_file(self, path: Path) -> "Shard":
        """Writes the rows to `path`, and returns a shard that reads them from there."""
        with path.open("wb") as file:
            for array in self.load().arrays:
                np.save(file, array)
        return self._replace(source=path)

    def load(self) -> Rows:
        """Returns the rows, with their original sample weights."""
        if isinstance(self.source, Rows):
            return self.source
        if callable(self.source):
            return self.source()
        with self.source.open("rb") as file:
            return Rows(*(np.load(file) for _ in Rows._fields))


class ShardedDataset:
    """Encoded rows in small shards, which need not fit in memory together.

    A shuffle buffer draws its shards from the entire dataset, so a sorted file trains well. Rows of weight 0 are
    dropped, and the others are returned with weights whose mean over the dataset is 1.

    Raises:
        ValueError: If `shards` is empty, because no row has a positive weight.
    """

    def __init__(self, shards: Sequence[Shard]) -> None:
        if not shards:
            raise ValueError(NO_POSITIVE_WEIGHT_MESSAGE)
        self.shards = shards
        self.entry_count = sum(shard.row_count * shard.row_width for shard in shards)
        self.mean_weight = sum(shard.total_weight for shard in shards) / len(self)

    @classmethod
    def from_rows(cls, rows: Rows) -> "ShardedDataset":
        """Returns an in-memory dataset of `rows`."""
        return cls(list(_split_into_shards([rows])))

    @classmethod
    def write_to_directory(cls, directory: Path, batches: Iterable[Rows]) -> "ShardedDataset":
        """Writes `batches` to `directory`, one file for each shard, and returns the dataset that reads them."""
        directory.mkdir(parents=True, exist_ok=True)
        shards = _split_into_shards(batches)
        return cls([shard.write_to_file(directory / f"{index}.npy") for index, shard in enumerate(shards)])

    def map_shards(self, function: Callable[[Rows], Rows]) -> "ShardedDataset":
        """Returns the dataset with `function` applied to each shard. Overwrites this dataset's files."""
        mapped = ((Shard.from_rows(function(shard.load())), shard.source) for shard in self.shards)
        return ShardedDataset(
            [shard.write_to_file(source) if isinstance(source, Path) else shard for shard, source in mapped]
        )

    def __len__(self) -> int:
        return sum(shard.row_count for shard in self.shards)

    def sample_shards(self, row_count: int) -> "ShardedDataset":
        """Returns evenly spaced shards with about `row_count` rows, or this dataset itself if it has no more."""
        if len(self) <= row_count:
            return self
        shard_count = max(1, len(self.shards) * row_count // len(self))
        shard_indices = np.linspace(0, len(self.shards) - 1, shard_count, dtype=int)
        return ShardedDataset([self.shards[index] for index in shard_indices])

    def load(self) -> Rows:
        """Returns all rows in memory."""
        return self._load_shards(self.shards)

    def iterate_shuffle_buffers(
        self, rng: np.random.Generator | None = None, extra_entry_count: int = 0
    ) -> Iterator[Rows]:
        """Yields every row once, in buffers of about `SHUFFLE_BUFFER_ENTRIES` entries at most.

        Args:
            rng: Shuffles the shards, and the rows of each buffer. If None, the rows keep their order.
            extra_entry_count: The entries that the caller will add to each row, which count toward the limit.
        """
        order = np.arange(len(self.shards)) if rng is None else rng.permutation(len(self.shards))
        padded_entry_count = len(self) * (max(shard.row_width for shard in self.shards) + extra_entry_count)
        buffer_count = min(len(order), -(-padded_entry_count // SHUFFLE_BUFFER_ENTRIES))
        for shard_indices in np.array_split(order, buffer_count):
            rows = self._load_shards(self.shards[index] for index in shard_indices)
            yield rows if rng is None else rows.take(rng.permutation(len(rows.labels)))

    def _load_shards(self, shards: Iterable[Shard]) -> Rows:
        """Concatenates `shards`, and normalizes their weights by the dataset's mean."""
        return Rows.concatenate([shard.load() for shard in shards]).divide_weights(self.mean_weight)


def _split_into_shards(batches: Iterable[Rows]) -> Iterator[Shard]:
    """Yields in-memory shards of the rows that have a positive weight."""
    for batch in map(Rows.drop_zero_weight_rows, batches):
        for start in range(0, len(batch.labels), SHARD_ROWS):
            yield Shard.from_rows(batch.take(slice(start, start + SHARD_ROWS)))
