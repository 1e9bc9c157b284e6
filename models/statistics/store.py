"""`CodeStore`: the rows' codes and labels on disk, by column, so that a cross reads only its members."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

CHUNK_ROWS = 2**20
MAX_TARGETS = 8  # Any further labels or classes get no statistics.
# The columns other than the codes, whose names are their indices. `ROW_HASH` holds the split hashes.
LABEL, WEIGHT, ROW_HASH, TIME = "label", "weight", "row_hash", "time"

Name = int | str


@dataclass
class CodeStore:
    """Arrays of one length, each in a file in `directory`.

    Each target, which is a label or a class, has its own `LABEL` and `WEIGHT`. Those names refer to `target`'s.
    """

    directory: Path
    row_count: int = 0
    dtypes: dict[Name, np.dtype] = field(default_factory=dict)
    target: int = 0

    @property
    def has_times(self) -> bool:
        """Whether the rows are split by time, so that none may see a later one's label."""
        return TIME in self.dtypes

    def append_rows(self, columns: Mapping[Name, np.ndarray]) -> None:
        """Appends to each of `columns`, which must be the same in every call."""
        self.directory.mkdir(parents=True, exist_ok=True)
        for name, values in columns.items():
            self.dtypes[name] = values.dtype
            with (self.directory / str(name)).open("ab") as file:
                file.write(values.tobytes())
        self.row_count += len(values)

    def write_column(self, name: Name, chunks: Iterable[np.ndarray]) -> None:
        """Creates or replaces the column `name`."""
        with (self.directory / str(name)).open("wb") as file:
            for chunk in chunks:
                self.dtypes[name] = np.dtype((chunk.dtype, chunk.shape[1:]))
                file.write(chunk.tobytes())

    def take_first(self, row_count: int) -> "CodeStore":
        """Returns a view of the first `row_count` rows."""
        return replace(self, row_count=row_count)

    def select_target(self, target: int) -> "CodeStore":
        """Returns a view with the labels and the weights of `target`."""
        return replace(self, target=target)

    def read_rows(self, name: Name, start: int, row_count: int) -> np.ndarray:
        """Returns `row_count` values of the column `name`, from the row `start`."""
        name = _get_target_column(name, self.target)
        dtype = self.dtypes[name]
        return np.fromfile(self.directory / str(name), dtype, row_count, offset=start * dtype.itemsize)

    def iterate_chunks(self, *names: Name) -> Iterator[list[np.ndarray]]:
        """Yields the columns `names`, at most `CHUNK_ROWS` rows at a time."""
        for start in range(0, self.row_count, CHUNK_ROWS):
            yield [self.read_rows(name, start, min(CHUNK_ROWS, self.row_count - start)) for name in names]

    def find_lowest_rows(self, name: Name, row_count: int, key: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Returns the indices of the `row_count` rows with the lowest finite `key` of the column `name`."""
        indices, lowest_values = np.empty(0, int), np.empty(0)
        for chunk_index, [values] in enumerate(self.iterate_chunks(name)):
            indices = np.append(indices, chunk_index * CHUNK_ROWS + np.arange(len(values)))
            lowest_values = np.append(lowest_values, key(values))
            order = np.argsort(lowest_values, kind="stable")[:row_count]
            indices, lowest_values = indices[order], lowest_values[order]
        return indices[lowest_values < np.inf]

    def take_rows(self, name: Name, indices: np.ndarray) -> np.ndarray:
        """Returns the values of the column `name` at the sorted `indices`."""
        chunk_indices, offsets = np.divmod(indices, CHUNK_ROWS)
        chunks = enumerate(self.iterate_chunks(name))
        return np.concatenate([values[offsets[chunk_indices == index]] for index, [values] in chunks])


def build_target_columns(targets: np.ndarray, weights: np.ndarray) -> dict[Name, np.ndarray]:
    """Returns the `LABEL` and the `WEIGHT` of each column of `targets`. A missing label has the weight 0."""
    return {
        _get_target_column(name, target): values
        for target, labels in enumerate(targets.reshape(len(targets), -1).T[:MAX_TARGETS])
        for name, values in {LABEL: np.nan_to_num(labels), WEIGHT: weights * ~np.isnan(labels)}.items()
    }


def _get_target_column(name: Name, target: int) -> Name:
    return f"{name}_{target}" if target and name in (LABEL, WEIGHT) else name
