"""`Catalog`: the items that a model can recommend and each user's seen items, as files beside the side tables."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fmzoo.core.schema import HISTORY_COLUMN, ITEM, LIST_SEPARATOR, FeatureSchema
from fmzoo.tables.batching import combine_batches, update_columns
from fmzoo.tables.casts import build_feature_cast
from fmzoo.tables.keys import KeyIndex, format_keys
from fmzoo.tables.reader import build_select_sql, connect_with_validation
from fmzoo.tables.sources import TableReader
from fmzoo.tables.stored_side_tables import list_stored_side_tables
from fmzoo.tables.table import Table, connect_database, quote_path

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# A row for each item, most popular first: its key as text, its columns from the main table, `TRAINED_WEIGHT`, and
# for a labelled task `LABEL_SUM`, which is weighted.
ITEMS_FILE = "items.parquet"
# A row for each pair that has an event: `user` and `item`, their keys, and its `weight` and `trained_weight`.
SEEN_FILE = "seen.parquet"
# A row for each of a user's last events, if the model has a history: `user`, `item` and `time`.
HISTORIES_FILE = "histories.parquet"
TRAINED_WEIGHT, LABEL_SUM = "__fmzoo_trained_weight__", "__fmzoo_label_sum__"


class SeenItems(NamedTuple):
    """The events of each user and item.

    Attributes:
        users: The users' keys.
        weights: `(users, items)`: the total weight of each pair's events. A pair of weight 0 has no entry.
        trained_weights: The same without the held-out events.
    """

    users: KeyIndex
    weights: "csr_array"
    trained_weights: "csr_array"


class Catalog:
    """Reads a model's stored tables, each on first use.

    Args:
        directory: Their directory. It does not exist for a version of format 1, or one with only weights.
        schema: The model's schema.
        reader: Joins the items to their side tables; by default, to the stored ones.

    Attributes:
        side_tables: The stored side tables.
    """

    def __init__(self, directory: Path, schema: FeatureSchema, reader: TableReader | None = None) -> None:
        self.directory, self.schema = directory, schema
        self.side_tables = list_stored_side_tables(directory)
        self._reader = reader or TableReader(stored_side_tables=self.side_tables)

    @property
    def has_items(self) -> bool:
        return (self.directory / ITEMS_FILE).exists()

    @property
    def has_seen_items(self) -> bool:
        return (self.directory / SEEN_FILE).exists()

    @property
    def joined_columns(self) -> frozenset[str]:
        """The names of the columns that come from the side tables."""
        return frozenset(name for side_table in self.side_tables for name in side_table.columns)

    def open_items(self) -> Table:
        """Opens the items, with their side tables joined."""
        return self._reader.open_entities(self.directory / ITEMS_FILE)

    @cached_property
    def items(self) -> pa.RecordBatch:
        """The model's item columns, with a row for each item."""
        table, columns = self.open_items(), self.schema.get_group_columns(ITEM)
        casts = [build_feature_cast(table, column, self.schema) for column in columns]
        with connect_with_validation(table, casts) as database:
            rows = database.sql(build_select_sql(table, casts)).to_arrow_table()
        return combine_batches(rows.rename_columns([column.name for column in columns]))

    @cached_property
    def item_index(self) -> KeyIndex:
        """The key of each of `items`."""
        return KeyIndex(format_keys(self.items[self.schema.item_key]))

    @cached_property
    def item_weights(self) -> np.ndarray:
        """The total weight of each item's training rows, which is its popularity."""
        return self._read_item_statistic(TRAINED_WEIGHT)

    @cached_property
    def item_means(self) -> np.ndarray:
        """Each item's mean label in training, and then the overall mean, which an item without rows has too."""
        label_sums, weights = self._read_item_statistic(LABEL_SUM), self.item_weights
        means = np.full(len(weights) + 1, label_sums.sum() / (weights.sum() or 1))
        np.divide(label_sums, weights, out=means[:-1], where=weights > 0)
        return means

    @cached_property
    def seen_items(self) -> SeenItems:
        """The users, sorted by key, and their events."""
        from scipy.sparse import csr_array  # Importing SciPy would slow down every `predict`.

        seen_sql = f"read_parquet({quote_path(self.directory / SEEN_FILE)}, hive_partitioning=false)"
        with connect_database() as database:
            users = (
                database.sql(f"SELECT DISTINCT user FROM {seen_sql} ORDER BY 1").to_arrow_table()[0].combine_chunks()
            )
            for name, keys in {"users": users, "items": self.item_index.keys}.items():
                database.register(
                    name, pa.table({"key": keys, "index": np.arange(len(keys), dtype=np.int32)}).to_pandas()
                )
            pairs = database.execute(f"""SELECT users.index AS user, items.index AS item, weight, trained_weight
                FROM {seen_sql} JOIN users ON user = users.key JOIN items ON item = items.key""").fetchnumpy()
        coordinates, shape = (pairs["user"], pairs["item"]), (len(users), len(self.item_index))
        matrices = [csr_array((pairs[name], coordinates), shape) for name in ("weight", "trained_weight")]
        for matrix in matrices:
            matrix.eliminate_zeros()
        return SeenItems(KeyIndex(users), *matrices)

    @cached_property
    def histories(self) -> tuple[KeyIndex, pa.Array]:
        """The users who have a stored history, and each one's as text, with the oldest item first."""
        with connect_database() as database:
            events = database.sql(f"""SELECT user, item
                FROM read_parquet({quote_path(self.directory / HISTORIES_FILE)}, hive_partitioning=false)
                ORDER BY user, time, item""").to_arrow_table()
        users, items = (values.combine_chunks() for values in events.columns)
        users = users.dictionary_encode()
        offsets = np.searchsorted(users.indices.to_numpy(), np.arange(len(users.dictionary) + 1)).astype(np.int32)
        return KeyIndex(users.dictionary), pc.binary_join(pa.ListArray.from_arrays(offsets, items), LIST_SEPARATOR)

    def fill_histories(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Returns `rows` with each user's stored history, if they have one, in place of a missing one."""
        users, texts = self.histories
        indices = users.find_indices(rows[self.schema.user_key])
        histories = pc.coalesce(rows[HISTORY_COLUMN], texts.take(pa.array(indices, mask=indices < 0)))
        return update_columns(rows, {HISTORY_COLUMN: histories})

    def mark_history_items(self, rows: pa.RecordBatch) -> "csr_array":
        """Returns `(rows, items + 1)`, with an entry for each item of a history that `rows` have.

        The last column, whose index -1 is that of an item outside the catalog, is empty.
        """
        from scipy.sparse import csr_array

        histories = rows[HISTORY_COLUMN] if self.schema.history else pa.nulls(len(rows), pa.string())
        lists = pc.split_pattern(histories, LIST_SEPARATOR)
        keys = lists.flatten().dictionary_encode()
        items = self.item_index.find_indices(keys.dictionary)[keys.indices.to_numpy()]
        coordinates = pc.list_parent_indices(lists).to_numpy()[items >= 0], items[items >= 0]
        return csr_array((np.ones(len(coordinates[0]), bool), coordinates), (len(rows), len(self.item_index) + 1))

    def _read_item_statistic(self, name: str) -> np.ndarray:
        return pq.read_table(self.directory / ITEMS_FILE, columns=[name])[name].to_numpy()
