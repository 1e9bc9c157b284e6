"""`SignatureCaller`: the methods that a `Client` and a loaded model share, each of which calls one signature."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Union

import numpy as np
import pyarrow as pa

from fmzoo.core.errors import InputError, format_option, quote_value
from fmzoo.core.schema import CONTEXT, HISTORY_COLUMN, ITEM, LIST_SEPARATOR, Column, FeatureSchema
from fmzoo.core.tasks import DEFAULT_TOP
from fmzoo.serving import signature_names
from fmzoo.serving.signature_names import MAX_LIST_ITEMS, RANKED_LABEL_INPUT
from fmzoo.tables.batching import concatenate_outputs, to_arrays
from fmzoo.tables.casts import Cast, build_feature_cast
from fmzoo.tables.reader import read_cast_batches, validate_columns
from fmzoo.tables.sources import Sources, TableReader, is_path
from fmzoo.tables.table import Table

if TYPE_CHECKING:
    import pandas as pd

Arrays = Mapping[str, np.ndarray]
Predictions = Union[np.ndarray, "pd.DataFrame"]  # As `collect_predictions` returns them.
Keys = Sources | Sequence[Any]  # A table, or the keys alone.

TARGET_REQUEST_BYTES = 2**20  # The target size of a request, well under the default limit of gRPC proxies, 4 MiB.
LIST_BATCH_SIZE = 256  # Each row of a request for lists scores the whole catalog.
TILE_SIZE = 4096  # The pairs in one call of `rank`.
SOURCE_KEY = "__fmzoo_source_key__"  # In a batch: the key before normalization.
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".gz")


class SignatureCaller(ABC):
    """Reads tables into requests, and formats the responses.

    Each method takes a DataFrame or files. Where it needs only a key, it also takes a list or an array of keys. It
    raises an `InputError` if a column is missing, a value is invalid, or the model lacks the signature.
    """

    def predict_by_key(self, data: Sources) -> Predictions:
        """Returns the result of `predict` for `data`, which needs no column of the model's side tables."""
        has_signature = self._list_inputs(signature_names.PREDICT_BY_KEY) is not None
        return self._predict_rows(data, signature_names.PREDICT_BY_KEY if has_signature else signature_names.DEFAULT)

    def rank(self, users: Keys, items: Keys, *, label: str | None = None) -> np.ndarray:
        """Returns the prediction for each of `users` with each of `items`, with the shape `(users, items)`.

        With several labels it is that of `label`, by default the first.
        """
        schema = self._get_schema()
        output_key = schema.get_output_key("prediction", find_ranked_label(schema, label))
        self._require_inputs(signature_names.RANK, f"train with {format_option('item')}")
        user_arrays, item_arrays = (
            _read_arrays(self._open_table(to_table_source(source, key), columns, schema), columns, schema)
            for source, key, group in [(users, schema.user_key, CONTEXT), (items, schema.item_key, ITEM)]
            for columns in [schema.get_group_columns(group)]
        )
        return rank_in_tiles(
            lambda inputs: self._run_signature(inputs, signature_names.RANK)[output_key], user_arrays, item_arrays
        )

    def recommend_from_history(self, histories: Keys, *, top: int = DEFAULT_TOP) -> "pd.DataFrame":
        """Returns the `top` items for users whom a retrieval model has not seen, from their items.

        Args:
            histories: A list of item keys for one user, or a list of such lists or of joined strings. Or a
                table with any context columns and the column `history`, whose keys are joined by `|`.
            top: The number of items for each history, up to 100.

        Returns:
            A row for each recommendation: `history`, `rank`, the item's key and `prediction`.
        """
        if _is_key_list(histories):
            lists: Any = histories
            is_nested = any(np.ndim(keys) or LIST_SEPARATOR in str(keys) for keys in lists)
            histories = [LIST_SEPARATOR.join(map(str, np.ravel(keys))) for keys in (lists if is_nested else [lists])]
        return self._collect_lists(signature_names.RECOMMEND_FROM_HISTORY, histories, top)

    def similar(self, items: Keys, *, top: int = DEFAULT_TOP) -> "pd.DataFrame":
        """Returns, for each of `items`, the `top` other items that are nearest in a retrieval model, up to 100.

        Returns:
            A row for each neighbor: the item's key, `rank`, the neighbor's as `similar_<key>`, and the cosine as
            `prediction`. An item that is not in the catalog has no rows.
        """
        return self._collect_lists(signature_names.SIMILAR, items, top)

    @abstractmethod
    def _get_schema(self) -> FeatureSchema:
        """Returns the schema of the version that would run a request now."""

    @abstractmethod
    def _list_inputs(self, signature_name: str) -> list[str] | None:
        """Returns the names of the signature's inputs, or None if the model has no such signature."""

    @abstractmethod
    def _run_signature(self, inputs: Arrays, signature_name: str) -> Arrays:
        """Runs the signature. `inputs` may omit those that have a default."""

    @abstractmethod
    def _open_table(self, data: Sources, columns: Sequence[Column], schema: FeatureSchema) -> Table:
        """Opens `data`, from which `columns` will be read."""

    def _report_missing_columns(self, names: Sequence[str]) -> None:  # noqa: B027
        """A hook for the context columns that a request for lists omits."""

    def _predict_rows(self, data: Sources, signature_name: str) -> Predictions:
        """Returns the predictions of a pointwise signature for each row of `data`, in requests of bounded size."""
        schema, predictions = self._get_schema(), []
        columns = schema.columns
        if signature_name != signature_names.DEFAULT:
            columns = [schema.get_column(name) for name in self._list_inputs(signature_name) or ()]
        table = self._open_table(data, columns, schema)
        columns = [
            column for column in columns if column.name not in schema.retired or table.match_column_name(column.name)
        ]
        for batch in read_cast_batches(table, [build_feature_cast(table, column, schema) for column in columns]):
            rows_per_request = math.ceil(len(batch) / (1 + batch.nbytes // TARGET_REQUEST_BYTES))
            for start in range(0, len(batch), rows_per_request):
                inputs = to_arrays(batch.slice(start, rows_per_request), columns)
                predictions.append(self._run_signature(inputs, signature_name))
        return collect_predictions(predictions, schema)

    def _require_inputs(self, signature_name: str, hint: str) -> list[str]:
        """Returns `_list_inputs`, or raises an `InputError` that ends with `hint` if there is no such signature."""
        if (names := self._list_inputs(signature_name)) is None:
            raise InputError(f"the model has no signature {quote_value(signature_name)}; {hint}")
        return names

    def _collect_lists(self, signature_name: str, source: Keys, top: int, label: str | None = None) -> "pd.DataFrame":
        """Returns the lists as one DataFrame. Keys from a DataFrame or a list keep their type, so that they join."""
        table, results = self._call_list_signature(signature_name, source, top, label=label)
        tables, source_rows = zip(*results, strict=True)
        frame = pa.concat_tables(tables).to_pandas()
        if table.frame is not None:
            keys = table.frame.iloc[:, table.header.index(frame.columns[0])]
            frame.isetitem(0, keys.array.take(np.concatenate(source_rows)))
        return frame

    def _call_list_signature(
        self, signature_name: str, source: Keys, top: int, reader: TableReader | None = None, label: str | None = None
    ) -> tuple[Table, Iterator[tuple[pa.Table, np.ndarray]]]:
        """Opens and validates `source`. Returns it, and the results, each with the index in it of every row's query.

        The first result is empty, so that there is a header even without rows. `reader` replaces the default one.
        """
        if not 1 <= top <= MAX_LIST_ITEMS:
            raise InputError(f"{format_option('top')} must be at least 1 and at most {MAX_LIST_ITEMS}, not {top}")
        schema, is_by_user = self._get_schema(), signature_name == signature_names.RECOMMEND
        label = find_ranked_label(schema, label)
        hint = (
            f"train {'' if is_by_user else 'without a label, '}with {format_option('user')} and {format_option('item')}"
        )
        names = self._require_inputs(signature_name, f"{hint}, and without {format_option('weights_only', True)}")
        key, item_header = schema.get_column(schema.user_key), str(schema.item_key)
        if signature_name == signature_names.SIMILAR:
            key, item_header = schema.get_column(schema.item_key), f"similar_{schema.item_key}"
        elif not is_by_user:
            key = Column(HISTORY_COLUMN, "multi", -1)
        source = to_table_source(source, key.name)
        table = reader.open_concatenated(source) if reader else self._open_table(source, [key], schema)
        label_inputs = {RANKED_LABEL_INPUT: label.encode()} if schema.other_labels else {}
        context_names = [name for name in names if name not in (key.name, *schema.retired, *label_inputs)]
        columns = [key, *(schema.get_column(name) for name in context_names if table.match_column_name(name))]
        self._report_missing_columns(
            [name for name in context_names if not (table.match_column_name(name) or schema.is_built_history(name))]
        )
        casts = [Cast(SOURCE_KEY, table.get_column_sql(key.name))]
        casts += [build_feature_cast(table, column, schema) for column in columns]
        if any(cast.error_message for cast in casts):
            validate_columns(table, casts)
        header = [table.require_column(key.name), "rank", item_header, "prediction"]

        def iterate_results() -> Iterator[tuple[pa.Table, np.ndarray]]:
            types, row_count = [pa.string(), pa.int64(), pa.string(), pa.float32()], 0
            yield pa.table([pa.array([], column_type) for column_type in types], header), np.empty(0, int)
            for batch in read_cast_batches(table, casts, LIST_BATCH_SIZE):
                inputs = {name: np.full(len(batch), value, object) for name, value in label_inputs.items()}
                outputs = self._run_signature(to_arrays(batch, columns) | inputs, signature_name)
                items, scores = outputs["items"][:, :top], outputs["scores"][:, :top]
                rows, ranks = np.nonzero(items != b"")
                arrays = [
                    batch[SOURCE_KEY].take(rows),
                    ranks + 1,
                    pa.array(items[rows, ranks], pa.string()),
                    scores[rows, ranks],
                ]
                yield pa.table(arrays, header), row_count + rows
                row_count += len(batch)

        return table, iterate_results()


def collect_predictions(batches: Iterable[Arrays], schema: FeatureSchema) -> Predictions:
    """Joins a signature's outputs: as an array `(rows,)`, or with several labels or classes as a DataFrame."""
    selections = [[outputs[key] for key in schema.prediction_keys] for outputs in batches]
    columns = {
        key: concatenate_outputs([arrays[index] for arrays in selections])
        for index, key in enumerate(schema.prediction_keys)
    }
    if not schema.output_names:
        return columns["prediction"]
    if schema.classes:
        columns["prediction"] = pa.array(columns["prediction"].astype(object), pa.string())
    return pa.table(columns).to_pandas()


def find_ranked_label(schema: FeatureSchema, label: str | None) -> str:
    """Returns `schema.find_label(label)`, or raises an `InputError` in a multiclass task."""
    if schema.classes:
        raise InputError(
            "a multiclass model has no one score to rank by; sort the probabilities of `predict`, or train with "
            "a binary or numeric label"
        )
    return schema.find_label(label)


def rank_in_tiles(run_rank: Callable[[Arrays], np.ndarray], user_arrays: Arrays, item_arrays: Arrays) -> np.ndarray:
    """Returns `(users, items)`, from calls of `run_rank` with the inputs of `rank` for at most `TILE_SIZE` pairs."""
    user_count, item_count = (len(next(iter(arrays.values()))) for arrays in (user_arrays, item_arrays))
    items_per_tile = int(np.clip(item_count, 1, TILE_SIZE))
    users_per_tile, scores = TILE_SIZE // items_per_tile, np.empty((user_count, item_count), np.float32)
    for user_start in range(0, user_count, users_per_tile):
        user_slice = slice(user_start, user_start + users_per_tile)
        for item_start in range(0, item_count, items_per_tile):
            item_slice = slice(item_start, item_start + items_per_tile)
            tile = scores[user_slice, item_slice]
            inputs = {name: values[user_slice] for name, values in user_arrays.items()}
            inputs |= {name: np.tile(values[item_slice], (len(tile), 1)) for name, values in item_arrays.items()}
            tile[:] = run_rank(inputs)
    return scores


def to_table_source(source: Keys, key: str | None) -> Sources:
    """Returns a DataFrame with the column `key` if `source` is a list or an array of keys, and otherwise `source`."""
    if not (key and _is_key_list(source)):
        return source
    import pandas as pd

    return pd.DataFrame({key: source})


def _is_table(source: Any) -> bool:
    """Whether `source` is a DataFrame, or a path that exists or has a table's suffix."""
    if is_path(source):
        return os.access(source, os.F_OK) or str(source).endswith(TABLE_SUFFIXES)
    return hasattr(source, "columns")


def _is_key_list(source: Any) -> bool:
    """Whether `source` is an array, or a list of something other than tables."""
    if isinstance(source, (list, tuple)):
        return not source or not all(map(_is_table, source))
    return hasattr(source, "ndim") and not hasattr(source, "columns")


def _read_arrays(table: Table, columns: Sequence[Column], schema: FeatureSchema) -> dict[str, np.ndarray]:
    """Returns all values of `columns`, in their serving dtypes."""
    casts = [build_feature_cast(table, column, schema) for column in columns]
    batches = [to_arrays(batch, columns) for batch in read_cast_batches(table, casts)]
    return {column.name: concatenate_outputs([arrays[column.name] for arrays in batches]) for column in columns}
