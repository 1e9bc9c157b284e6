"""`FieldModel`, the base class of all models: the inputs, the embedding table and the output layers."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np

from fmzoo.core.layout import FieldLayout, Widths
from fmzoo.core.objective import Objective
from fmzoo.core.tasks import TaskName, get_task
from fmzoo.models.layers import CopyFields, FieldEmbedding, Score, TargetStatistics
from fmzoo.models.layers.embedding import get_vocabulary_sizes, map_ids_to_rows
from fmzoo.models.layers.ids import mask_fractional_ids, validate_integer_ids
from fmzoo.models.layers.score import MultiScore
from fmzoo.models.layers.sequences import SequencePooling
from fmzoo.models.layers.shapes import Tensor
from fmzoo.models.layers.statistics import FeatureSelection, StatisticsEmbedding


class FieldModel(keras.Model):
    """A functional Keras model from sparse features to a prediction of shape `(batch, 1)`, or `(batch, outputs)`.

    It embeds the fields, sums the outputs of `terms` and a bias into the logit, and applies the task's inverse link
    function. A subclass implements `terms`. Non-integer ids raise a ValueError, or in a compiled function give NaN.

    Args:
        rows: The vocabulary size of each column, if each column numbers its ids from 0. The model then takes ids of
            shape `(batch, columns)`, and needs no `fields`. Or a single number, the size of an index range that all
            fields share.
        fields: The number of fields, each with one id: the model then takes ids of shape `(batch, fields)`.
            Or each field's width, as in `FieldEmbedding`: it then takes a dictionary of `indices` and `values`,
            both `(batch, entries)`.
        dim: The embedding dimension.
        task: "binary" predicts the sigmoid of the logit, and "regression" the logit itself. A model whose `terms` takes
            `outputs` also accepts a list of those two, one for each label, and "multiclass", which predicts a softmax.
        classes: The number of classes of a multiclass task.
        parents: With several labels, the `parents` of `MultiScore`.
        sequences: The indices of the fields that are sequences. Their entries have the most recent item first, and
            values that are 1 / the number of items, or 0 for padding. `fields` must be widths.
        index_remapper: Maps the inputs to table rows, for a model that embeds a field more than once.
        statistics: The configuration of a `FeatureSelection`, the `size` of its `TargetStatistics` layer, and that
            layer's `code_count`. The model then also takes `codes`. `fields` must be widths.
        name: The Keras name of the model.
        trainable: Whether its weights are trainable.
        **settings: Passed to `terms`.

    Attributes:
        is_two_tower_decomposable: Whether the logit of two groups of fields equals the `terms` of each group plus
            the dot product of their `pool_tower`.
        accepts_user_item_fields: Whether the model has the settings `user` and `item`.
        pooling_class: The layer that reduces each sequence to one embedding.
        pooling_settings: The names of the settings that are passed to it, and not to `terms`.
        task: The name of the task, or those of the labels' tasks.
        layout: The `FieldLayout` of the inputs.
        selection: The `FeatureSelection` of a model with `statistics`, or else None.
        source_field_indices: The input field of each field that `terms` receives. The fields of
            target statistics are numbered after the input fields.

    Raises:
        ValueError: If `task` is unknown, or `rows` and `fields` do not match.
    """

    is_two_tower_decomposable = False
    accepts_user_item_fields = False
    pooling_class: type[SequencePooling] = SequencePooling
    pooling_settings: tuple[str, ...] = ()

    def __init__(
        self,
        *,
        rows: int | Sequence[int],
        fields: int | Widths | None = None,
        dim: int = 16,
        task: TaskName | Sequence[TaskName] = "binary",
        classes: int | None = None,
        parents: Sequence[Sequence[int]] = (),
        sequences: Sequence[int] = (),
        index_remapper: CopyFields | None = None,
        statistics: Mapping[str, Any] | None = None,
        name: str | None = None,
        trainable: bool = True,
        **settings: Any,
    ) -> None:
        has_labels = not isinstance(task, str) or get_task(task).has_labels
        objective = Objective.from_task(task, classes, parents) if has_labels else None
        vocabulary_sizes = get_vocabulary_sizes(rows)
        if vocabulary_sizes and fields in (None, len(vocabulary_sizes)):
            fields, row_count = len(vocabulary_sizes), sum(vocabulary_sizes) + 1
        elif not vocabulary_sizes and fields is not None:
            row_count = int(np.sum(rows))
        else:
            raise ValueError(
                "Expected `rows` to be one vocabulary size for each column, or a single number together with "
                f"`fields`, but received rows={rows} and fields={fields}."
            )
        config = {"rows": vocabulary_sizes or row_count, "fields": fields, "dim": dim, "task": task, **settings}
        optional_arguments = {"classes": classes, "parents": parents, "sequences": sequences}
        config |= {key: value for key, value in optional_arguments.items() if value}
        layout = FieldLayout([1] * fields if isinstance(fields, int) else fields, sequences)
        source_field_indices = [*(index_remapper.copies if index_remapper else range(layout.field_count))]
        selection = FeatureSelection.from_config(statistics) if statistics else None
        table_dim = dim * self.count_vectors_per_row(layout.field_count)
        if isinstance(fields, int):
            inputs = keras.Input((fields,), dtype="int32", name="indices")
            indices = map_ids_to_rows(inputs, vocabulary_sizes) if vocabulary_sizes else inputs
            weights, vectors = FieldEmbedding(row_count, table_dim, name="embedding")(indices)
        else:
            inputs = {
                "indices": keras.Input((layout.row_width,), dtype="int32", name="indices"),
                "values": keras.Input((layout.row_width,), name="values"),
            }
            segment_layout, segment_sources = layout.split_sequences(self.pooling_class.get_segment_widths)
            features, widths = [*inputs.values()], segment_layout.widths
            build_embedding: Callable[..., FieldEmbedding] = FieldEmbedding
            if index_remapper:
                features, row_count = index_remapper(*features), index_remapper.block_offsets[-1]
                widths = index_remapper.output_layout.widths
            elif statistics and selection and objective:
                config["statistics"] = statistics
                segments = [index for index, source in enumerate(segment_sources) if source in selection.field_indices]
                build_embedding = partial(StatisticsEmbedding, selection._replace(field_indices=segments).get_config())
                layer = selection.build_layer(statistics["size"], objective, name="statistics")
                inputs["codes"] = keras.Input((statistics["code_count"],), dtype="int32", name="codes")
                features.append(layer(inputs["codes"]))
                row_count += selection.feature_count
                added_indices = range(layout.field_count, layout.field_count + selection.statistics_field_count)
                source_field_indices = [*added_indices, *selection.field_indices]
            embedding = build_embedding(rows=row_count, dim=table_dim, widths=widths, name="embedding")
            weights, vectors = embedding(*features)
        pooling_settings = {key: settings.pop(key) for key in self.pooling_settings if key in settings}
        if sequences:
            pooled = selection.build_layout(layout) if selection else layout
            pooling = self.pooling_class(pooled.widths, pooled.sequences, **pooling_settings, name="pooling")
            weights, vectors = pooling(weights, vectors)
        if objective and objective.output_count > 1:
            settings["outputs"] = objective.output_count
        prediction = _build_prediction(self.terms(weights, vectors, **settings), objective)
        super().__init__(inputs=inputs, outputs=prediction, name=name, trainable=trainable)
        self.task = task
        self.layout = layout
        self.selection = selection
        self.source_field_indices = tuple(source_field_indices)
        self._constructor_arguments = config

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        # Keras casts the ids to int32 before any layer sees them.
        ids = _get_ids(inputs)
        if not hasattr(ids, "dtype") or keras.backend.is_float_dtype(ids.dtype):
            validate_integer_ids(ids)
        if isinstance(inputs, dict) and not self.statistics:  # The Transform graph returns codes for every model.
            inputs = {name: tensor for name, tensor in inputs.items() if name != "codes"}
        return super().__call__(inputs, *args, **kwargs)

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None, **kwargs: Any) -> Any:
        """Returns the predictions, with NaN for each row that has a non-integer id."""
        # The mask is not applied in `__call__`, which the JAX trainer bypasses.
        ids, outputs = _get_ids(inputs), super().call(inputs, training=training, mask=mask, **kwargs)
        return mask_fractional_ids(ids, outputs) if keras.ops.is_tensor(ids) else outputs

    # `fit`, `evaluate` and `predict` trace the model, after which the values of the ids are unavailable.
    def fit(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Runs `keras.Model.fit`, after raising a ValueError if `x` has a non-integer id."""
        validate_integer_ids(_get_ids(x))
        return super().fit(x, *args, **kwargs)

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Runs `keras.Model.evaluate`, after raising a ValueError if `x` has a non-integer id."""
        validate_integer_ids(_get_ids(x))
        return super().evaluate(x, *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs `keras.Model.predict`, after raising a ValueError if `x` has a non-integer id."""
        validate_integer_ids(_get_ids(x))
        return super().predict(x, *args, **kwargs)

    @staticmethod
    def count_vectors_per_row(field_count: int) -> int:
        """Returns how many embeddings of size `dim` each table row concatenates, given `field_count` fields."""
        return 1

    @staticmethod
    def terms(weights: Tensor, vectors: Tensor) -> list[Tensor]:
        """Returns the `(batch, n)` tensors whose columns are summed into the logit.

        With several logits it also receives their number as `outputs`, and returns the terms of `MultiScore`.

        Args:
            weights: The linear weights, `(batch, fields)`.
            vectors: The field embeddings, `(batch, fields, dim * count_vectors_per_row(fields))`.
        """
        raise NotImplementedError

    @staticmethod
    def pool_tower(vectors: Tensor) -> Tensor:
        """Returns a tower's vector `(batch, dim)` from its fields' embeddings, if `is_two_tower_decomposable`."""
        return keras.ops.sum(vectors, axis=1)

    @property
    def embedding(self) -> FieldEmbedding:
        """The layer that holds the embedding table."""
        return self.get_layer("embedding")

    @property
    def objective(self) -> Objective:
        """The loss of a model with labels. Raises a `ValueError` for another."""
        arguments = self._constructor_arguments
        return Objective.from_task(self.task, arguments.get("classes"), arguments.get("parents", ()))

    @property
    def pooling(self) -> SequencePooling | None:
        """The layer that reduces each sequence to one embedding, or None if the model has no sequence."""
        return self.get_layer("pooling") if self.layout.sequences else None

    @property
    def field_tensors(self) -> tuple[Tensor, Tensor]:
        """The symbolic linear weights and embeddings that `terms` receives."""
        return (self.pooling or self.embedding).output

    @property
    def index_remapper(self) -> CopyFields | None:
        """The layer that maps input indices to table rows, or None if the model has none."""
        return next((layer for layer in self.layers if isinstance(layer, CopyFields)), None)

    @property
    def statistics(self) -> TargetStatistics | None:
        """The layer that looks up the target statistics, or None if the model has none."""
        return next((layer for layer in self.layers if isinstance(layer, TargetStatistics)), None)

    @property
    def statistics_field_count(self) -> int:
        """The number of fields of target statistics, with which the outputs of `embedding` start."""
        return self.selection.statistics_field_count if self.selection else 0

    @property
    def network_weights(self) -> list[keras.Variable]:
        """All weights but those of `statistics`."""
        return [weight for layer in self.layers if layer is not self.statistics for weight in layer.weights]

    @property
    def score(self) -> Score | MultiScore:
        """The layer that sums the terms into the logit."""
        return self.get_layer("score")

    def build_embedder(self) -> keras.Model:
        """Returns a model with shared weights that maps the inputs to the linear weights and the field embeddings."""
        return keras.Model(self.input, self.field_tensors)

    def build_scorer(self) -> keras.Model:
        """Returns a model with shared weights and two outputs: `prediction`, and the logit as `score`."""
        return keras.Model(self.input, {"prediction": self.outputs[0], "score": self.score.output})

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "trainable": self.trainable, **self._constructor_arguments}


def _build_prediction(terms: list[Tensor], objective: Objective | None) -> Tensor:
    """Returns the model's output, `(batch, outputs)`, through a layer `score`. In retrieval there is no `objective`."""
    # Half precision would round away the differences between close logits.
    if not objective or objective.output_count == 1:
        activation = objective.tasks[0].activation if objective else "linear"
        logit = Score(name="score", dtype="float32")(terms)
        return keras.layers.Activation(activation, name="prediction", dtype="float32")(logit)
    logits = MultiScore(objective.output_count, objective.parents, name="score", dtype="float32")(terms)
    if objective.is_softmax:
        return keras.ops.softmax(logits)
    columns = keras.ops.unstack(logits, objective.output_count, axis=1)
    predictions = [
        task.compute_predictions(column, keras.ops) for task, column in zip(objective.tasks, columns, strict=True)
    ]
    return keras.ops.stack(predictions, axis=1)


def _get_ids(inputs: Any) -> Any:
    return inputs.get("indices") if isinstance(inputs, dict) else inputs
