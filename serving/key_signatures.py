"""The signatures that take keys, and find the side tables' rows, the catalog and the seen items in the SavedModel."""

from collections.abc import Callable, Collection

import numpy as np
import pyarrow as pa
import tensorflow as tf

from fmzoo.core.errors import format_list
from fmzoo.core.ranking import BLOCK_SCORES, MIN_BLOCK_QUERIES
from fmzoo.core.schema import CONTEXT, HISTORY_COLUMN, ITEM, Column
from fmzoo.serving import signature_names
from fmzoo.serving.lookup import KeyLookup, SideTableLookup, create_variable
from fmzoo.serving.outputs import compute_predictions
from fmzoo.serving.saved_model import SCORING_BATCH_SIZE
from fmzoo.serving.signatures import Signature, SignatureBuilder, Tensors
from fmzoo.tables.batching import to_arrays
from fmzoo.tables.catalog import Catalog
from fmzoo.transform.ops import assert_condition, split_lists

ENCODING_BATCH_SIZE = 2**16
PADDING_SCORE = float(np.finfo(np.float32).min)  # JSON has no infinity.

Scorer = Callable[[tf.Tensor], tf.Tensor]  # Maps indices of a request's rows to scores `(rows, items)`.


class KeySignatureBuilder:
    """Builds `predict_by_key` and the signatures that list items, from the pointwise `builder` and `catalog`.

    Attributes:
        state: Holds their variables, which the export must track.
    """

    def __init__(self, builder: SignatureBuilder, catalog: Catalog) -> None:
        self.builder, self.catalog, self.schema = builder, catalog, builder.schema
        self.side_tables = [side_table for side_table in catalog.side_tables if side_table.columns]
        self.state = tf.Module()
        self.state.side_tables = [SideTableLookup(side_table, self.schema) for side_table in self.side_tables]
        # The sequence that takes the input of `recommend_from_history`.
        sequence_names = [field.name for field in self.schema.select_fields("sequence")]
        self.sequence_name = HISTORY_COLUMN if HISTORY_COLUMN in sequence_names else next(iter(sequence_names), None)
        if catalog.has_seen_items:
            self._create_item_variables()
            self._create_user_variables()

    def build_signatures(self) -> dict[str, Signature]:
        """Returns every such signature that the model supports, by name."""
        schema, signatures = self.schema, {}
        retired_columns = [Column(name, feature_type, -1) for name, feature_type in schema.retired.items()]
        key_columns = [schema.get_column(name) for side_table in self.side_tables for name in side_table.key]
        main_columns = {
            column.name: column
            for column in [*retired_columns, *schema.columns, *key_columns]
            if column.name not in self.catalog.joined_columns
        }

        def build_signature(function: Callable[[Tensors], Tensors], columns: Collection[Column]) -> Signature:
            specs = {column.name: tf.TensorSpec([None], column.serving_dtype) for column in columns}
            unused_inputs = specs.keys() & schema.retired.keys() - {column.name for column in key_columns}
            optional_inputs = frozenset(filter(schema.is_built_history, specs))
            return Signature(function, specs, unused_inputs=frozenset(unused_inputs), optional_inputs=optional_inputs)

        def build_list_signature(
            function: Callable[[Tensors], Tensors], key: Column, context: list[Column]
        ) -> Signature:
            signature = build_signature(function, [key, *context])
            optional_inputs = frozenset(column.name for column in context) - signature.unused_inputs
            return signature._replace(max_rows=signature_names.MAX_LIST_REQUESTS, optional_inputs=optional_inputs)

        if self.side_tables or self.catalog.has_seen_items:
            signatures[signature_names.PREDICT_BY_KEY] = build_signature(self.predict_by_key, main_columns.values())
        if self.catalog.has_seen_items and not schema.classes:
            user_key, item_key = map(schema.get_column, schema.key_names)
            context = [column for name, column in main_columns.items() if name not in (*schema.item, user_key.name)]
            context += [Column(signature_names.RANKED_LABEL_INPUT, "categorical", -1)] * bool(schema.other_labels)
            signatures[signature_names.RECOMMEND] = build_list_signature(self.recommend, user_key, context)
            if not schema.has_labels:
                signatures[signature_names.RECOMMEND_FROM_HISTORY] = build_list_signature(
                    self.recommend_from_history,
                    Column(HISTORY_COLUMN, "multi", -1),
                    [column for column in context if column.name not in (HISTORY_COLUMN, self.sequence_name)],
                )
                signatures[signature_names.SIMILAR] = build_list_signature(self.list_similar_items, item_key, [])
        return signatures

    def predict_by_key(self, inputs: Tensors) -> Tensors:
        """Returns the outputs of `serving_default` for the main table's columns."""
        return self.builder.predict(self._join_side_tables(inputs))

    def recommend(self, inputs: Tensors) -> Tensors:
        """Returns each user's best `items` and their predictions, `scores`, each `(batch, k)`."""
        context, seen = self._build_context(inputs), None
        if not self.schema.include_seen:
            users = self.state.user_lookup.find_rows(inputs)
            positions = tf.ragged.range(*(tf.gather(self.state.seen_starts, rows) for rows in (users, users + 1)))
            seen = positions.with_values(tf.gather(self.state.seen_items, positions.values))
            if self.schema.history:
                seen = tf.concat([seen, self._find_history_items(inputs)], axis=1)
        if self.builder.model.is_two_tower_decomposable:
            return self._list_by_product(self.builder.run_tower(context, CONTEXT), seen)
        labels = self._find_ranked_labels(inputs)
        items, logits = self._select_top_items(
            lambda rows: tf.gather(self._rank_catalog(context, rows), labels[rows[0]], axis=2),
            inputs,
            seen,
            block_size=1,
        )
        predictions = [
            compute_predictions(logits, label_schema, self.builder.prediction_ranges)
            for label_schema in self.schema.label_schemas
        ]
        return self._format_lists(items, logits, tf.gather(tf.stack(predictions, axis=1), labels, batch_dims=1))

    def recommend_from_history(self, inputs: Tensors) -> Tensors:
        """Returns the outputs of `recommend` for a user who has only the items in `history`, and no id."""
        history = self._find_history_items(inputs)
        context = self._build_context(
            {name: inputs[name] for name in inputs.keys() - {HISTORY_COLUMN}}, history.nrows()
        )
        if self.sequence_name:
            query = self.builder.run_tower(context | {self.sequence_name: inputs[HISTORY_COLUMN]}, CONTEXT)
        else:
            query = self._run_pooled_tower(context, history)
        return self._list_by_product(query, None if self.schema.include_seen else history)

    def list_similar_items(self, inputs: Tensors) -> Tensors:
        """Returns the other `items` whose vectors have the highest cosine, `scores`. An unknown item has none."""
        indices, item_count = self.state.item_lookup.find_rows(inputs), len(self.catalog.items)
        item_vectors = self.state.item_vectors.read_value()
        queries = tf.gather(item_vectors, tf.minimum(indices, item_count - 1))
        items, cosines = self._select_top_items(
            lambda rows: tf.matmul(tf.gather(queries, rows), item_vectors, transpose_b=True),
            inputs,
            tf.RaggedTensor.from_value_rowids(indices, tf.range(tf.size(indices)), tf.size(indices), validate=False),
        )
        return self._format_lists(items, tf.where(indices[:, None] < item_count, cosines, -np.inf), cosines)

    def _create_item_variables(self) -> None:
        """Stores the items' keys, and their tower's outputs or, for another model, their raw columns."""
        state, builder, columns = self.state, self.builder, self.schema.get_group_columns(ITEM)
        arrays = to_arrays(self.catalog.items, columns)
        state.item_keys = create_variable(self.catalog.item_index.keys.cast(pa.binary()).to_numpy(False))
        key_column = self.schema.get_column(self.schema.item_key)
        if self.schema.history or not self.schema.has_labels:
            state.item_lookup = KeyLookup([key_column], {key_column.name: arrays[key_column.name]})
        if not builder.model.is_two_tower_decomposable:
            state.item_columns = [create_variable(values) for values in arrays.values()]
            return
        outputs, key_rows = [], []
        key_position = self.schema.feature_groups[ITEM].index(self.schema.get_key_field(key_column.name))
        for start in range(0, len(self.catalog.items), ENCODING_BATCH_SIZE):
            batch = {name: values[start : start + ENCODING_BATCH_SIZE] for name, values in arrays.items()}
            encoded = builder.transform.encode_groups(batch)[ITEM]
            outputs.append(builder.compute_tower_outputs(builder.embedder.look_up_group(ITEM, encoded), ITEM))
            key_rows.append(encoded.fixed["indices"][:, key_position])
        state.item_offsets, state.item_vectors = (
            create_variable(np.concatenate([output[name] for output in outputs])) for name in ("offset", "vector")
        )
        if not self.schema.has_labels:
            history_rows = np.where(self.catalog.item_weights > 0, np.concatenate(key_rows), -1)
            state.history_rows = create_variable(np.append(history_rows, -1).astype(np.int32))

    def _create_user_variables(self) -> None:
        """Stores each user's seen items in compressed sparse rows, with an empty last row for an unknown user."""
        if self.schema.include_seen:
            return
        seen, column = self.catalog.seen_items, self.schema.get_column(self.schema.user_key)
        self.state.user_lookup = KeyLookup.from_text(column, seen.users.keys)
        self.state.seen_starts = create_variable(np.append(seen.weights.indptr, seen.weights.nnz).astype(np.int64))
        self.state.seen_items = create_variable(seen.weights.indices.astype(np.int32))

    def _join_side_tables(self, inputs: Tensors) -> dict[str, tf.Tensor]:
        """Returns `inputs` with the columns of each side table whose key they have."""
        columns = dict(inputs)
        for side_table, lookup in zip(self.side_tables, self.state.side_tables, strict=True):
            if columns.keys() >= set(side_table.key):
                columns.update(zip(side_table.columns, lookup.look_up_values(columns), strict=True))
        return columns

    def _build_context(self, inputs: Tensors, row_count: tf.Tensor | None = None) -> dict[str, tf.Tensor]:
        """Returns all context columns. One that is neither in `inputs` nor joined to them is missing."""
        columns = self._join_side_tables(inputs)
        shape = tf.shape(next(iter(inputs.values()))) if row_count is None else row_count[None]
        return {
            column.name: columns[column.name]
            if column.name in columns
            else tf.fill(shape, tf.constant("" if column.serving_dtype == "string" else np.nan, column.serving_dtype))
            for column in self.schema.get_group_columns(CONTEXT)
        }

    def _run_pooled_tower(self, context: Tensors, history: tf.RaggedTensor) -> Tensors:
        """Returns the context tower's outputs, with the mean embedding of the items `history` as the user's."""
        # An item without training events has no embedding, and so has the row -1, as an unknown one does.
        table_rows, table = tf.gather(self.state.history_rows, history.values), self.builder.model.embedding.table.value
        coordinates = tf.stack([history.value_rowids(), tf.cast(table_rows, tf.int64)], axis=1)
        coordinates = tf.boolean_mask(coordinates, table_rows >= 0)
        matrix = tf.SparseTensor(coordinates, tf.ones(tf.shape(coordinates)[:1]), [history.nrows(), table.shape[0]])
        counts = tf.math.unsorted_segment_sum(matrix.values, coordinates[:, 0], history.nrows())[:, None]
        pooled = tf.math.divide_no_nan(tf.sparse.sparse_dense_matmul(matrix, table)[:, :-1], counts)

        weights, vectors = self.builder.embedder.look_up_group(
            CONTEXT, self.builder.transform.encode_groups(context)[CONTEXT]
        )
        is_user_field = [[field.column.name == self.schema.user_key] for field in self.schema.feature_groups[CONTEXT]]
        vectors = tf.where(tf.constant(is_user_field) & (counts[:, None] > 0), pooled[:, None], vectors)
        return self.builder.compute_tower_outputs((weights, vectors), CONTEXT)

    def _find_history_items(self, inputs: Tensors) -> tf.RaggedTensor:
        """Returns the index of each item in the request's `history`, which is past the catalog for an unknown one."""
        keys = split_lists(inputs[HISTORY_COLUMN])
        return keys.with_values(self.state.item_lookup.find_rows({self.schema.item_key: keys.values}))

    def _find_ranked_labels(self, inputs: Tensors) -> tf.Tensor:
        """Returns, for each row, the index of the label to rank by. That is the first, unless the request names one."""
        if not self.schema.other_labels:
            return tf.zeros(tf.shape(inputs[str(self.schema.user_key)]), tf.int32)
        is_match = tf.equal(inputs[signature_names.RANKED_LABEL_INPUT][:, None], ["", *self.schema.label_names])
        message = (
            f"The input {signature_names.RANKED_LABEL_INPUT} must be one of {format_list(self.schema.label_names, 16)}."
        )
        positions = tf.argmax(tf.cast(is_match, tf.int32), axis=1, output_type=tf.int32)
        return assert_condition(tf.reduce_any(is_match, axis=1), message, tf.maximum(positions - 1, 0))

    def _list_by_product(self, query: Tensors, excluded: tf.RaggedTensor | None) -> Tensors:
        """Returns the lists for the context tower's outputs `query`."""

        def score_catalog(rows: tf.Tensor) -> tf.Tensor:
            products = tf.matmul(tf.gather(query["vector"], rows), self.state.item_vectors, transpose_b=True)
            return products + self.state.item_offsets

        items, logits = self._select_top_items(score_catalog, query, excluded)
        predictions = compute_predictions(
            logits + query["offset"][:, None], self.schema, self.builder.prediction_ranges
        )
        return self._format_lists(items, logits, predictions)

    def _rank_catalog(self, context: Tensors, rows: tf.Tensor) -> tf.Tensor:
        """Returns the logits `(1, items, labels)` of the one row of `context` in `rows`, in tiles of bounded size."""
        item_count, names = len(self.catalog.items), self.catalog.items.schema.names
        tile_count = -(-item_count // SCORING_BATCH_SIZE)
        tile_size = -(-item_count // tile_count)
        query = {name: tf.gather(values, rows) for name, values in context.items()}

        def rank_tile(start: tf.Tensor) -> tf.Tensor:
            items = tf.minimum(start + tf.range(tile_size), item_count - 1)[None]
            candidates = {
                name: tf.gather(values, items) for name, values in zip(names, self.state.item_columns, strict=True)
            }
            return self.builder.compute_candidate_logits(query | candidates)

        starts = tile_size * tf.range(tile_count)
        logits = tf.map_fn(rank_tile, starts, parallel_iterations=1, fn_output_signature=tf.float32)
        return tf.reshape(logits, (1, -1, len(self.schema.label_names)))[:, :item_count]

    def _select_top_items(
        self, score_catalog: Scorer, inputs: Tensors, excluded: tf.RaggedTensor | None, block_size: int | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the indices and the scores of the best items, each `(batch, k)`, for blocks of rows in turn.

        Args:
            score_catalog: Scores one block.
            inputs: Any tensors with the request's number of rows.
            excluded: Each row's item indices to score as minus infinity. An index past the catalog is skipped.
            block_size: The number of rows in a block; by default, as many as give `BLOCK_SCORES`.
        """
        item_count, row_count = len(self.catalog.items), tf.shape(next(iter(inputs.values())))[0]
        k = min(signature_names.MAX_LIST_ITEMS, item_count)
        block_size = block_size or max(BLOCK_SCORES // item_count, MIN_BLOCK_QUERIES)

        def append_block(start: tf.Tensor, items: tf.Tensor, top_scores: tf.Tensor) -> tuple[tf.Tensor, ...]:
            end = tf.minimum(start + block_size, row_count)
            scores = score_catalog(tf.range(start, end))
            if excluded is not None:
                rows, columns = tf.cast(excluded.value_rowids(), tf.int32), excluded.values
                is_in_block = (rows >= start) & (rows < end) & (columns < item_count)
                coordinates = tf.boolean_mask(tf.stack([rows - start, columns], axis=1), is_in_block)
                scores = tf.tensor_scatter_nd_update(scores, coordinates, tf.fill(tf.shape(coordinates)[:1], -np.inf))
            block_scores, block_items = tf.math.top_k(scores, k)
            return end, tf.concat([items, block_items], axis=0), tf.concat([top_scores, block_scores], axis=0)

        _, items, scores = tf.while_loop(
            lambda start, *_: start < row_count,
            append_block,
            (0, tf.zeros((0, k), tf.int32), tf.zeros((0, k))),
            shape_invariants=(tf.TensorShape([]), tf.TensorShape([None, k]), tf.TensorShape([None, k])),
            parallel_iterations=1,
        )
        return items, scores

    def _format_lists(self, items: tf.Tensor, logits: tf.Tensor, predictions: tf.Tensor) -> Tensors:
        """Returns the keys of `items` and their `predictions`, with padding where a logit is minus infinity."""
        is_item = logits > -np.inf
        return {
            "items": tf.where(is_item, tf.gather(self.state.item_keys, items), ""),
            "scores": tf.where(is_item, predictions, PADDING_SCORE),
        }
