"""Builds each row's history, which is its user's last items from strictly earlier times, in bounded memory.

An external sort orders the events by user, time and item. A row's history is then a range of that order, so only its
end and its length are stored. A history depends only on its user's rows, so a log can be partitioned by user.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fmzoo.core.errors import InputError, format_option, quote_value
from fmzoo.core.schema import EMPTY_HISTORY, LIST_SEPARATOR, FeatureSchema
from fmzoo.core.tasks import get_task
from fmzoo.tables.batching import get_labels, get_weights
from fmzoo.tables.keys import format_keys
from fmzoo.tables.reader import READ_BATCH_SIZE
from fmzoo.tables.split_hash import MISSING_TIME, NEGATED_TIMESTAMP
from fmzoo.tables.table import Database, connect_database, quote_literal, quote_path

MAX_BLOCK_ITEMS = 2**21  # Rows times the history's length, in one block of text.
# A row that is not an event has no item.
EVENT_SCHEMA = pa.schema({"user": pa.string(), "item": pa.string(), "time": pa.float64()})
ROW_SCHEMA = EVENT_SCHEMA.insert(0, pa.field("row", pa.int64()))  # With each row's index among all rows.


class HistoryIndex:
    """The history of every row of `batches`.

    Args:
        batches: Rows with the columns of `EVENT_SCHEMA`.
        schema: It has `history` and both keys.
        directory: An empty directory for its scratch files, which must outlive it.
        latest_file: It gets each user's last events, as the columns `user`, `item` and `time`.
        previous_batches: The latest events of a run to continue. An event that is in `batches` too counts once.

    Raises:
        InputError: If an event's item has `LIST_SEPARATOR` in its key.
    """

    def __init__(
        self,
        batches: Iterable[pa.RecordBatch],
        schema: FeatureSchema,
        directory: Path,
        latest_file: Path,
        previous_batches: Iterable[pa.RecordBatch] = (),
    ) -> None:
        self.length = schema.history or 0
        row_count = _write_rows(batches, directory / "rows.parquet")
        previous_file = directory / "previous.parquet"
        has_previous_events = _write_rows(previous_batches, previous_file) > 0
        # The last element takes the writes for the previous run's events, whose `row` is -1.
        self._ends = np.memmap(directory / "ends", np.int64, "w+", shape=row_count + 1)
        self._lengths = np.memmap(directory / "lengths", np.int16, "w+", shape=row_count + 1)
        with connect_database() as database, (directory / "events").open("wb") as event_file:
            _create_row_view(database, directory / "rows.parquet", previous_file if has_previous_events else None)
            self._item_keys = _create_item_table(database, schema)
            for item_indices in self._index_sorted_rows(database):
                event_file.write(item_indices.tobytes())
            event_file.write(bytes(4))  # An empty file cannot be mapped.
            database.execute(f"""COPY (
                SELECT user, item, time FROM rows WHERE item IS NOT NULL
                QUALIFY row_number() OVER (PARTITION BY user ORDER BY time DESC, item DESC) <= {self.length}
            ) TO {quote_literal(str(latest_file))} (FORMAT parquet)""")
        self._event_items = np.memmap(directory / "events", np.int32, "r")

    def read_histories(self, start: int, row_count: int) -> pa.Array:
        """Returns the histories of `row_count` rows from the index `start`, as text with the oldest item first."""
        block_size, end = MAX_BLOCK_ITEMS // self.length, start + row_count
        blocks = (slice(first, min(first + block_size, end)) for first in range(start, end, block_size))
        histories = [self._format_histories(self._ends[block], self._lengths[block]) for block in blocks]
        return pa.concat_arrays(histories or [pa.array([], pa.string())])

    def _format_histories(self, ends: np.ndarray, lengths: np.ndarray) -> pa.Array:
        offsets = np.append(0, np.cumsum(lengths))
        item_indices = self._event_items[np.arange(offsets[-1]) + np.repeat(ends - offsets[1:], lengths)]
        lists = pa.ListArray.from_arrays(offsets.astype(np.int32), self._item_keys.take(item_indices))
        return pc.if_else(pa.array(lengths > 0), pc.binary_join(lists, LIST_SEPARATOR), EMPTY_HISTORY)

    def _index_sorted_rows(self, database: Database) -> Iterator[np.ndarray]:
        """Sets each row's end and length, and yields the events' item indices in their sorted order."""
        query = """SELECT row, user, time, coalesce(item_index, -1) AS item_index
            FROM rows LEFT JOIN items USING (item) ORDER BY user, time, item_index"""
        # The previous row's keys, and the number of events before its user, before its time, and up to itself.
        last_user, last_time, user_start, time_start, event_count = pa.array([""]), np.nan, 0, 0, 0
        for batch in database.sql(query).to_arrow_reader(READ_BATCH_SIZE):
            users, (rows, times, items) = (
                batch["user"],
                (batch[name].to_numpy() for name in ("row", "time", "item_index")),
            )
            is_new_user = pc.not_equal(users, pa.concat_arrays([last_user, users[:-1]])).to_numpy(zero_copy_only=False)
            is_new_time, is_event = is_new_user | (times != np.append(last_time, times[:-1])), items >= 0
            preceding_counts = event_count + np.cumsum(is_event) - is_event
            user_starts = np.maximum.accumulate(np.where(is_new_user, preceding_counts, user_start))
            ends = np.maximum.accumulate(np.where(is_new_time, preceding_counts, time_start))
            self._ends[rows], self._lengths[rows] = ends, np.minimum(ends - user_starts, self.length)
            last_user, last_time, user_start, time_start = users[-1:], times[-1], user_starts[-1], ends[-1]
            event_count += is_event.sum()
            yield items[is_event]


def select_event_columns(batch: pa.RecordBatch, schema: FeatureSchema, *, has_events: bool) -> pa.RecordBatch:
    """Converts typed rows with `NEGATED_TIMESTAMP` to `EVENT_SCHEMA`. Without `has_events`, none is an event."""
    users, items = (format_keys(batch[name]) for name in schema.key_names)
    times, is_event = -batch[NEGATED_TIMESTAMP].to_numpy(), (get_weights(batch, schema) > 0) & has_events
    if get_task(schema.task).is_binary:
        is_event &= get_labels(batch, schema) == 1
    return pa.RecordBatch.from_arrays([users, pc.if_else(is_event, items, None), times], schema=EVENT_SCHEMA)


def _write_rows(batches: Iterable[pa.RecordBatch], path: Path) -> int:
    """Writes the rows that have a user and a time to `path`, in `ROW_SCHEMA`, and returns the number of all rows."""
    row_count = 0
    with pq.ParquetWriter(path, ROW_SCHEMA) as writer:
        for batch in batches:
            columns = [row_count + np.arange(len(batch)), *(batch[name] for name in EVENT_SCHEMA.names)]
            has_user_and_time = pc.and_(batch["user"].is_valid(), pc.greater(batch["time"], MISSING_TIME))
            writer.write_batch(pa.record_batch(columns, schema=ROW_SCHEMA).filter(has_user_and_time))
            row_count += len(batch)
    return row_count


def _create_row_view(database: Database, path: Path, previous_file: Path | None) -> None:
    """Creates the view `rows`: those in `path`, and the events of `previous_file` that it lacks."""
    rows_sql = f"read_parquet({quote_path(path)}, hive_partitioning=false)"
    query = f"SELECT * FROM {rows_sql}"
    if previous_file:
        query += f""" UNION ALL SELECT -1, user, item, time
            FROM read_parquet({quote_path(previous_file)}, hive_partitioning=false) AS previous
            ANTI JOIN {rows_sql} AS current USING (user, item, time)"""
    database.execute(f"CREATE VIEW rows AS {query}")


def _create_item_table(database: Database, schema: FeatureSchema) -> pa.Array:
    """Creates the table `items`, which numbers the events' sorted keys as `item_index`, and returns those keys."""
    database.execute("""CREATE TABLE items AS SELECT item, (row_number() OVER (ORDER BY item) - 1)::INT AS item_index
        FROM (SELECT DISTINCT item FROM rows WHERE item IS NOT NULL)""")
    keys = database.sql("SELECT item FROM items ORDER BY item_index").to_arrow_table()[0].combine_chunks()
    for key in keys.filter(pc.match_substring(keys, LIST_SEPARATOR))[:1].to_pylist():
        raise InputError(
            f"column {quote_value(str(schema.item_key))}: {quote_value(key)} contains {LIST_SEPARATOR!r}, which "
            f"separates the items of a history; change that key, or leave out {format_option('history')}"
        )
    return keys
