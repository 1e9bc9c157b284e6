"""The SavedModel's signatures, as functions from raw columns to outputs. Every input and output is batch-first."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from fmzoo.core.schema import CONTEXT, HISTORY_COLUMN, ITEM, LIST_SEPARATOR, Column, FeatureSchema
from fmzoo.core.tasks import get_task
from fmzoo.models import FieldModel
from fmzoo.serving import signature_names
from fmzoo.serving.embedding import Embedder, Embeddings
from fmzoo.serving.explainer import Explainer
from fmzoo.serving.lookup import HistoryLookup
from fmzoo.serving.metadata import PredictionRanges, format_schema
from fmzoo.serving.outputs import build_outputs
from fmzoo.transform.graph import EncodedGroup, TransformGraph

Tensors = Mapping[str, tf.Tensor]

MISSING_INT64 = np.iinfo(np.int64).min  # The default of an int64 feature that a `tf.Example` lacks.


class Signature(NamedTuple):
    """A signature before it is traced.

    Attributes:
        function: Maps the inputs to the outputs, both by name.
        inputs: The spec of each input.
        method_name: The TF Serving method that may call it.
        max_rows: The limit on a request's rows, or on its rows times its candidates.
        unused_inputs: The inputs of retired columns, which are accepted but not passed to `function`.
        optional_inputs: Those that a request may omit, which makes them missing in every row.
    """

    function: Callable[[Tensors], Tensors]
    inputs: dict[str, tf.TensorSpec]
    method_name: str = tf.saved_model.PREDICT_METHOD_NAME
    max_rows: int = signature_names.MAX_REQUEST_ROWS
    unused_inputs: frozenset[str] = frozenset()
    optional_inputs: frozenset[str] = frozenset()


class SignatureBuilder:
    """Builds the signatures of `model` and its Transform graph.

    Args:
        model: The trained model.
        transform: The graph that encoded its training data.
        prediction_ranges: The limits to which predictions are clipped.
        histories: The users' stored histories, if the export has any.

    Attributes:
        explainer: None if the model has too many terms for `explain`.
        schema_json: The output of the signature `declaration`.
    """

    def __init__(
        self,
        model: FieldModel,
        transform: TransformGraph,
        prediction_ranges: PredictionRanges,
        histories: HistoryLookup | None = None,
    ) -> None:
        self.model, self.transform, self.schema, self.histories = model, transform, transform.schema, histories
        self.prediction_ranges, self.schema_json = prediction_ranges, format_schema(self.schema, prediction_ranges)
        self.embedder = Embedder(model, self.schema)
        # Each is a `tf.function`, so that the signatures share one trace of it.
        self._look_up_fields = tf.function(self.embedder.look_up_fields, autograph=False)
        self._apply_head = tf.function(keras.Model(model.field_tensors, model.score.output), autograph=False)
        self._predict_serialized = tf.function(self._parse_and_predict, autograph=False)
        pair_count = len(self.schema.fields) ** 2 * model.score.output.shape[1]
        self.explainer = (
            Explainer(model, self.schema) if pair_count <= signature_names.MAX_EXPLAINED_FIELDS**2 else None
        )

    def build_signatures(self) -> dict[str, Signature]:
        """Returns every signature that the model supports, by name."""
        strings = tf.TensorSpec([None], tf.string)
        build_pointwise = partial(self._build_column_signature, ranks={CONTEXT: 1, ITEM: 1})
        signatures = {
            signature_names.DEFAULT: build_pointwise(self.predict),
            signature_names.EXAMPLES: Signature(self.predict_examples, {"examples": strings}),
            signature_names.FIELD_EMBEDDINGS: build_pointwise(self.compute_field_embeddings),
            signature_names.DIAGNOSE: build_pointwise(self.predict_with_oov_mask),
            signature_names.SCHEMA: Signature(self.get_schema_json, {"inputs": strings}),
        }
        # Each takes the first label of its kind.
        for label_schema in reversed(self.schema.label_schemas):
            name, function, method_name = (
                (signature_names.CLASSIFY, self.classify, tf.saved_model.CLASSIFY_METHOD_NAME)
                if get_task(label_schema.task).has_classes
                else (signature_names.REGRESS, self.regress, tf.saved_model.REGRESS_METHOD_NAME)
            )
            signatures[name] = Signature(partial(function, label_schema=label_schema), {"inputs": strings}, method_name)
        if self.explainer:
            max_rows = signature_names.MAX_RESPONSE_VALUES // len(self.explainer.term_names)
            signatures[signature_names.EXPLAIN] = build_pointwise(self.explain)._replace(
                max_rows=min(max_rows, signature_names.MAX_REQUEST_ROWS)
            )
        if self.schema.item:
            signatures[signature_names.RANK] = self._build_column_signature(self.rank, {CONTEXT: 1, ITEM: 2})
            if self.model.is_two_tower_decomposable:
                for name, group in ((signature_names.QUERY_TOWER, CONTEXT), (signature_names.CANDIDATE_TOWER, ITEM)):
                    signatures[name] = self._build_column_signature(partial(self.run_tower, group=group), {group: 1})
        return signatures

    def encode_groups(self, columns: Tensors) -> dict[str, EncodedGroup]:
        """Runs the Transform graph, with the user's stored history in place of a missing one."""
        if self.histories and HISTORY_COLUMN in columns:
            columns = self.histories.fill_histories(columns)
        return self.transform.encode_groups(columns)

    def predict(self, columns: Tensors) -> Tensors:
        """Returns the result of `build_outputs`, such as `prediction` and `score`, each `(batch,)`."""
        return self.build_outputs(self._compute_logits(self._look_up_fields(self.encode_groups(columns))))

    def predict_examples(self, inputs: Tensors) -> Tensors:
        """Returns the outputs of `predict` for the serialized `tf.Example`s in `examples`."""
        return self._predict_serialized(inputs["examples"])

    def classify(self, inputs: Tensors, label_schema: FeatureSchema) -> Tensors:
        """Returns all `classes` and their probabilities, `scores`, each `(batch, classes)`, for serialized examples."""
        outputs = self._predict_serialized(inputs["inputs"])
        if classes := label_schema.classes:
            probabilities = [outputs[key] for key in self.schema.prediction_keys[1:]]
        else:
            positive = outputs[self.schema.get_output_key("prediction", label_schema.label)]
            classes, probabilities = (str(label_schema.negative), str(label_schema.positive)), [1 - positive, positive]
        return {"classes": tf.tile([classes], (tf.size(probabilities[0]), 1)), "scores": tf.stack(probabilities, 1)}

    def regress(self, inputs: Tensors, label_schema: FeatureSchema) -> Tensors:
        """Returns the predictions for serialized examples as `outputs`."""
        key = self.schema.get_output_key("prediction", label_schema.label)
        return {"outputs": self._predict_serialized(inputs["inputs"])[key]}

    def explain(self, columns: Tensors) -> Tensors:
        """Returns the logit, `score`, or a column for each of several; and its `contributions`, `(batch, terms)`."""
        assert self.explainer
        embeddings = self._look_up_fields(groups := self.encode_groups(columns))
        logits = self._compute_logits(embeddings)
        return {
            "score": logits if self.schema.output_names else logits[:, 0],
            "contributions": self.explainer.compute_contributions(groups, embeddings, logits),
        }

    def compute_field_embeddings(self, columns: Tensors) -> Tensors:
        """Returns the fields' linear `weights`, `(batch, fields)`, and embedding `vectors`, `(batch, fields, dim)`."""
        weights, vectors = self._look_up_fields(self.encode_groups(columns))
        start = self.model.statistics_field_count
        return {"weights": weights[:, start:], "vectors": vectors[:, start:]}

    def predict_with_oov_mask(self, columns: Tensors) -> Tensors:
        """Returns the outputs of `predict`, and `unknown`, `(batch, fields)`: 1 for an out-of-vocabulary value."""
        groups, schema = self.encode_groups(columns), self.schema
        fixed_fields = [field for field in schema.fields if not field.is_list]
        indices = tf.concat([encoded.fixed["indices"] for encoded in groups.values()], axis=1)
        first_entries = tf.constant([schema.get_field_slice(field).start for field in fixed_fields], tf.int32)
        oov_indices = tf.constant([field.oov_index for field in fixed_fields], tf.int32)
        masks = [tf.cast(tf.gather(indices, first_entries, axis=1) == oov_indices, tf.float32)]
        for group, encoded in groups.items():
            if encoded.lists:
                list_oov_indices = [field.oov_index for field in schema.feature_groups[group] if field.is_list]
                masks.append(encoded.lists.mark_reserved_indices(list_oov_indices))
        outputs = self.build_outputs(self._compute_logits(self._look_up_fields(groups)))
        return {**outputs, "unknown": tf.concat(masks, axis=1)}

    def get_schema_json(self, inputs: Tensors) -> Tensors:
        """Returns `schema_json` for each row. A client has no files, and a dtype does not identify a date."""
        return {"declaration": tf.fill(tf.shape(inputs["inputs"]), self.schema_json)}

    def rank(self, columns: Tensors) -> Tensors:
        """Returns the outputs of `predict` as `(batch, n)`, for n candidates of each context."""
        return self.build_outputs(self.compute_candidate_logits(columns))

    def compute_candidate_logits(self, columns: Tensors) -> tf.Tensor:
        """Returns `(batch, n, outputs)` for the inputs of `rank`. Each context is encoded once."""
        item_columns = {column.name: columns[column.name] for column in self.schema.get_group_columns(ITEM)}
        shape = tf.shape(next(iter(item_columns.values())))
        flat_item_columns = {name: tf.reshape(values, [-1]) for name, values in item_columns.items()}
        groups = self.encode_groups({**columns, **flat_item_columns})
        if self.model.is_two_tower_decomposable:
            context, item = (self._run_encoded_tower(groups[group], group) for group in (CONTEXT, ITEM))
            item_vectors = tf.reshape(item["vector"], (shape[0], shape[1], self.model.embedding.dim))
            dot_products = tf.reduce_sum(item_vectors * context["vector"][:, None], axis=-1)
            return (context["offset"][:, None] + tf.reshape(item["offset"], shape) + dot_products)[..., None]
        embeddings = self.embedder.look_up_fields(groups, context_rows=tf.repeat(tf.range(shape[0]), shape[1]))
        return tf.reshape(self._compute_logits(embeddings), (shape[0], shape[1], self.model.score.output.shape[1]))

    def run_tower(self, columns: Tensors, group: str) -> Tensors:
        """Returns the bias, `offset`, and the embedding, `vector`, of the feature group `group`.

        The logit is the context's offset, plus the item's, plus the dot product of their vectors.
        """
        return self._run_encoded_tower(self.encode_groups(columns)[group], group)

    def compute_tower_outputs(self, embeddings: Embeddings, group: str) -> Tensors:
        """Returns the outputs of `run_tower`. The context's include the global bias and the dot product's scale."""
        weights, vectors = embeddings
        terms, vector, score_layer = (
            self.model.terms(weights, vectors),
            self.model.pool_tower(vectors),
            self.model.score,
        )
        if group == CONTEXT:
            return {"offset": score_layer(terms)[:, 0], "vector": vector * score_layer.scale}
        return {"offset": tf.reduce_sum(tf.concat(terms, axis=1), axis=1) * score_layer.scale, "vector": vector}

    def build_outputs(self, logits: tf.Tensor) -> Tensors:
        """Returns the named outputs for `logits`, whose last axis is the model's outputs."""
        return build_outputs(logits, self.schema, self.prediction_ranges)

    def _build_column_signature(self, function: Callable[[Tensors], Tensors], ranks: Mapping[str, int]) -> Signature:
        """Returns a signature that takes the columns of the feature groups in `ranks`, as tensors of those ranks."""
        retired_columns = [Column(name, feature_type, -1) for name, feature_type in self.schema.retired.items()]
        specs = {
            column.name: tf.TensorSpec([None] * rank, column.serving_dtype)
            for column in [*self.schema.columns, *retired_columns]
            if (rank := ranks.get(ITEM if column.name in self.schema.item else CONTEXT))
        }
        unused_inputs = frozenset(specs.keys() & self.schema.retired.keys())
        optional_inputs = frozenset(filter(self.schema.is_built_history, specs))
        return Signature(function, specs, unused_inputs=unused_inputs, optional_inputs=optional_inputs)

    def _parse_and_predict(self, examples: tf.Tensor) -> Tensors:
        return self.predict(self._parse_examples(examples))

    def _parse_examples(self, examples: tf.Tensor) -> Tensors:
        """Converts serialized `tf.Example`s to columns. An absent feature becomes a missing value."""
        features_by_dtype = {
            "string": tf.io.FixedLenFeature((), tf.string, ""),
            "float64": tf.io.FixedLenFeature((), tf.int64, MISSING_INT64),  # `tf.Example` has no float64.
            "float32": tf.io.FixedLenFeature((), tf.float32, np.nan),
        }
        list_features = dict.fromkeys(["multi", "sequence"], tf.io.RaggedFeature(tf.string))
        list_features["vector"] = tf.io.RaggedFeature(tf.float32)
        features = {
            column.name: list_features.get(column.feature_type, features_by_dtype[column.serving_dtype])
            for column in self.schema.columns
        }
        columns = tf.io.parse_example(examples, features)
        for name in [name for name, values in columns.items() if isinstance(values, tf.RaggedTensor)]:
            items = columns[name]
            if items.dtype == tf.float32:
                items = tf.strings.as_string(items, precision=8, scientific=True)
            columns[name] = tf.strings.reduce_join(items, axis=1, separator=LIST_SEPARATOR)
        if integer_names := [name for name, values in columns.items() if values.dtype == tf.int64]:
            values = tf.stack([columns[name] for name in integer_names])
            numbers = tf.where(values == MISSING_INT64, tf.constant(np.nan, tf.float64), tf.cast(values, tf.float64))
            columns.update(zip(integer_names, tf.unstack(numbers), strict=True))
        return columns

    def _run_encoded_tower(self, encoded: EncodedGroup, group: str) -> Tensors:
        return self.compute_tower_outputs(self.embedder.look_up_group(group, encoded), group)

    def _compute_logits(self, embeddings: Embeddings) -> tf.Tensor:
        return self._apply_head(tuple(embeddings))
