"""The training step for the CPU, which reads and writes only the table rows that a batch uses."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from fmzoo.core.layout import FieldLayout
from fmzoo.models.base import FieldModel
from fmzoo.models.layers import FieldEmbedding
from fmzoo.models.layers.score import MultiScore
from fmzoo.models.training.hardware import has_fast_bfloat16
from fmzoo.models.training.layer_optimizations import find_batch_norm_layers, use_bfloat16, use_fused_batch_norm
from fmzoo.models.training.optimizer import (
    L2_COLUMNS,
    LAST_UPDATE_COLUMN,
    LINEAR_WEIGHT_COLUMN,
    MOMENT_COLUMNS,
    MULTIPLIER_COLUMNS,
    PARAMETER_COLUMNS,
    SCALAR_COLUMN_COUNT,
    TableRows,
    apply_adam,
    stack_columns,
)
from fmzoo.models.training.rows import Rows
from fmzoo.models.training.state import OptimizerSlots

EVALUATION_BATCH_SIZE = 8192
BLOCK_ELEMENTS = 2**20

INT_MATRIX = tf.TensorSpec((None, None), tf.int32)
FLOAT_MATRIX = tf.TensorSpec((None, None), tf.float32)
INT_VECTOR = tf.TensorSpec((None,), tf.int32)
FLOAT_VECTOR = tf.TensorSpec((None,), tf.float32)
LABELS = tf.TensorSpec(None, tf.float32)  # A vector, or a matrix with several outputs.

# The pooled linear weights `(batch * fields, 1)` and embeddings `(batch * fields, dim)`, or their gradients.
FieldTensors = tuple[tf.Tensor, tf.Tensor]
# Maps the linear weights `(batch, fields)`, embeddings `(batch, fields, dim)`, labels and loss weights to the loss.
BatchLoss = Callable[[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]


class UniqueIds(NamedTuple):
    """A batch's distinct ids.

    Attributes:
        ids: Shape `(unique_ids,)`.
        coordinates: For each entry, its row of `FieldTensors` and its index in `ids`: shape `(batch * entries, 2)`.
    """

    ids: tf.Tensor
    coordinates: tf.Tensor


class SparseStep:
    """Trains a `FieldModel` with the optimizer of `optimizer.py`, on a packed copy of its embedding table.

    Args:
        model: It has the trained weights after `write_weights_to_model`.
        l2: One L2 coefficient, or those of each table row's embedding and linear weight, `(vocabulary_size, 2)`.
        bfloat16: Whether the dense layers compute in bfloat16. If None, they do where the CPU supports it.
        embedding: A layer with the same fields, to train in place of `model.embedding`.
        batch_loss: A training loss in which examples interact, in place of the loss of the model's task.

    Attributes:
        head: The part of the model from the embedding layer's outputs to the logit.
    """

    replica_count = 1

    def __init__(
        self,
        model: FieldModel,
        l2: float | np.ndarray = 0.0,
        bfloat16: bool | None = None,
        embedding: FieldEmbedding | None = None,
        batch_loss: BatchLoss | None = None,
    ) -> None:
        self.model, self.batch_loss = model, batch_loss or self._compute_task_loss
        self.bfloat16 = has_fast_bfloat16() if bfloat16 is None else bfloat16
        self.embedding = embedding or model.embedding
        self.field_count = model.embedding.output[0].shape[1]
        self.layout = self.embedding.layout or FieldLayout.from_field_count(self.field_count)
        self.head = keras.Model(model.embedding.output, model.score.output)
        self.dense_weights = self._prepare_dense_weights()
        self.adam_moments = [[self._create_variable(weight.shape) for _ in range(2)] for weight in self.dense_weights]
        self.packed_table = self._create_variable((self.embedding.rows, self.embedding.dim + SCALAR_COLUMN_COUNT))
        # Each reset counts from 0 again, because the packed table's float32 is exact only up to 2**24.
        # Both are int64: TensorFlow keeps an int32 variable on the host, where XLA on a GPU cannot read it.
        self.step_count = self._create_variable((), tf.int64)
        self.initial_step_count = self._create_variable((), tf.int64)
        self.reset_state(l2)

    def reset_state(
        self,
        l2: float | np.ndarray,
        slots: OptimizerSlots | None = None,
        learning_rate_multipliers: float | np.ndarray = 1.0,
    ) -> None:
        """Restarts training from the model's current weights.

        Args:
            l2: The L2 coefficients, broadcast to `(vocabulary_size, 2)`.
            slots: The optimizer's slots, or None for zeros.
            learning_rate_multipliers: Broadcast as `l2` is.

        Raises:
            ValueError: If `slots` belongs to a model of another shape.
        """
        vocabulary_size, adam_moments = self.embedding.rows, tf.nest.flatten(self.adam_moments)
        adam_shapes = [tuple(moment.shape) for moment in adam_moments]
        if slots is None:
            adam_zeros = [np.zeros(shape) for shape in adam_shapes]
            slots = OptimizerSlots(np.zeros((vocabulary_size, 2)), np.zeros(vocabulary_size), adam_zeros, 0)
        slots.validate_table_rows(vocabulary_size)
        slots.validate_adam_shapes(adam_shapes)
        l2 = np.broadcast_to(l2, (vocabulary_size, 2))
        multipliers = np.broadcast_to(learning_rate_multipliers, (vocabulary_size, 2))
        for block in self._list_blocks():
            packed = np.empty((block.stop - block.start, self.packed_table.shape[1]), np.float32)
            packed[:, PARAMETER_COLUMNS] = self.embedding.table.value[block]
            packed[:, MOMENT_COLUMNS] = slots.moments[block]
            packed[:, LAST_UPDATE_COLUMN] = -slots.steps_since_update[block]
            packed[:, MULTIPLIER_COLUMNS] = multipliers[block]
            packed[:, L2_COLUMNS] = l2[block]
            self._write_block(block, packed)
        for variable, value in zip(adam_moments, slots.adam, strict=True):
            variable.assign(value)
        self.step_count.assign(0)
        self.initial_step_count.assign(slots.steps)

    def set_l2(self, l2: np.ndarray) -> None:
        """Replaces the L2 coefficients with `l2`, of shape `(vocabulary_size, 2)`, and keeps all other state."""
        for block in self._list_blocks():
            packed = self._read_block(block)
            packed[:, L2_COLUMNS] = l2[block]
            self._write_block(block, packed)

    def read_linear_weights(self) -> np.ndarray:
        """Returns the current linear weight of each table row."""
        return np.concatenate(
            [self._read_block(block)[:, LINEAR_WEIGHT_COLUMN].copy() for block in self._list_blocks()]
        )

    def train(self, rows: Rows, learning_rates: np.ndarray) -> float:
        """Splits `rows` into one equal batch for each of `learning_rates`, trains on each, and returns the mean loss.

        The sample weights are not normalized here: `ShardedDataset` or `Rows.normalize_weights` gives them a mean of 1.
        """
        boundaries = np.arange(len(learning_rates) + 1) * len(rows.labels) // len(learning_rates)
        batch_sizes = np.diff(boundaries)
        loss_weights = rows.weights_or_ones / np.repeat(batch_sizes.astype(np.float32), batch_sizes)
        return self._train_batches(
            rows._replace(weights=loss_weights), boundaries.astype(np.int32), learning_rates.astype(np.float32)
        )

    def recompute_batch_norm_statistics(self, rows: Rows) -> None:
        """Updates all of the model but its table, with batch normalization statistics from one batch of `rows`."""
        # Moving averages lag behind the weights, and a short run ends before they converge.
        layers = find_batch_norm_layers(self.head)
        averages = [(layer, average) for layer in layers for average in (layer.moving_mean, layer.moving_variance)]
        for _, average in averages:
            average.assign(tf.zeros_like(average))
        if layers:
            self._update_moving_averages(rows.indices[:EVALUATION_BATCH_SIZE], rows.values[:EVALUATION_BATCH_SIZE])
        for layer, average in averages:
            average.assign(average / (1 - layer.momentum))

    def write_weights_to_model(self, rows: Rows) -> None:
        """Writes all trained weights to the model, with batch normalization statistics from one batch of `rows`."""
        self.recompute_batch_norm_statistics(rows)
        self.embedding.table.assign(self.take_snapshot()[0])

    def take_snapshot(self) -> tuple[np.ndarray, OptimizerSlots]:
        """Returns copies of the current embedding table, and of the slots with which `reset_state` resumes from it."""
        table, step_count = np.empty(self.embedding.table.shape, np.float32), int(self.step_count.numpy())
        moments, steps_since_update = np.empty((len(table), 2), np.float32), np.empty(len(table), np.int32)
        for block in self._list_blocks():
            packed = self._read_block(block)
            table[block], moments[block] = packed[:, PARAMETER_COLUMNS], packed[:, MOMENT_COLUMNS]
            steps_since_update[block] = step_count - packed[:, LAST_UPDATE_COLUMN]
        adam_moments = [moment.numpy() for moment in tf.nest.flatten(self.adam_moments)]
        total_step_count = step_count + int(self.initial_step_count.numpy())
        return table, OptimizerSlots(moments, steps_since_update, adam_moments, total_step_count)

    def compute_mean_loss(self, buffers: Iterable[Rows]) -> float:
        """Returns the weighted mean loss on `buffers`. After training, call `recompute_batch_norm_statistics` first."""
        total_loss, total_weight = 0.0, 0.0
        for rows in buffers:
            total_weight += rows.weights_or_ones.sum(dtype=float)
            for start in range(0, len(rows.labels), EVALUATION_BATCH_SIZE):
                batch = rows.take(slice(start, start + EVALUATION_BATCH_SIZE))
                total_loss += self._evaluate_batch(*batch.arrays).numpy().sum(dtype=float)
        return self.average_over_workers(float(total_loss / total_weight))

    def average_over_workers(self, value: float) -> float:
        """Returns a validation figure on which all workers agree."""
        return value

    def _prepare_dense_weights(self) -> list[tf.Variable]:
        """Returns the variables that Adam updates."""
        return [weight.value for weight in self.head.trainable_weights]

    def _create_variable(self, shape: tuple[int, ...], dtype: tf.DType = tf.float32) -> tf.Variable:
        """Returns a new variable of zeros."""
        return tf.Variable(tf.zeros(shape, dtype))

    def _get_local_tables(self) -> tuple[tf.Variable, ...]:
        """Returns the packed table on each of this process's devices."""
        return (self.packed_table,)

    def _list_blocks(self) -> list[slice]:
        """Returns consecutive slices of the table's rows. Reading or writing all rows at once would copy the table."""
        row_count, block_rows = self.packed_table.shape[0], BLOCK_ELEMENTS // self.packed_table.shape[1]
        return [slice(start, min(start + block_rows, row_count)) for start in range(0, row_count, block_rows)]

    def _read_block(self, block: slice) -> np.ndarray:
        return tf.gather(self._get_local_tables()[0], np.r_[block]).numpy()

    def _write_block(self, block: slice, packed: np.ndarray) -> None:
        for table in self._get_local_tables():
            table.scatter_update(tf.IndexedSlices(tf.constant(packed), np.r_[block]))

    def _train_batches(self, rows: Rows, boundaries: np.ndarray, learning_rates: np.ndarray) -> float:
        """Trains on the batches between `boundaries`. The weights of `rows` are already divided by the batch sizes."""
        return float(self._run_training_loop(*rows.arrays, boundaries, learning_rates))

    @tf.function(input_signature=[INT_MATRIX, FLOAT_MATRIX], autograph=False)
    def _update_moving_averages(self, indices: tf.Tensor, values: tf.Tensor) -> None:
        """Runs a forward pass in training mode, for its effect on the batch normalization layers."""
        self._compute_logits(self._look_up_fields(self._find_unique_ids(indices), values)[-1], training=True)

    @tf.function(input_signature=[INT_MATRIX, FLOAT_MATRIX, LABELS, FLOAT_VECTOR], autograph=False)
    def _evaluate_batch(
        self, indices: tf.Tensor, values: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor
    ) -> tf.Tensor:
        """Returns each example's weighted loss in inference mode."""
        fields = self._look_up_fields(self._find_unique_ids(indices), values)[-1]
        return self._compute_losses(self._compute_logits(fields, training=False), labels, weights)

    @tf.function(
        input_signature=[INT_MATRIX, FLOAT_MATRIX, LABELS, FLOAT_VECTOR, INT_VECTOR, FLOAT_VECTOR],
        autograph=False,
    )
    def _run_training_loop(
        self,
        indices: tf.Tensor,
        values: tf.Tensor,
        labels: tf.Tensor,
        loss_weights: tf.Tensor,
        boundaries: tf.Tensor,
        learning_rates: tf.Tensor,
    ) -> tf.Tensor:
        """Runs all steps in one graph, and returns their mean loss."""
        batch_count = tf.size(learning_rates)

        def get_batch(array: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
            return array[boundaries[index] : boundaries[index + 1]]

        def run_step(
            index: tf.Tensor, total_loss: tf.Tensor, unique_ids: UniqueIds
        ) -> tuple[tf.Tensor, tf.Tensor, UniqueIds]:
            """Trains on batch `index`. Returns the next index, the running loss and the next batch's unique ids."""
            table_rows, pooling_matrix, fields = self._look_up_fields(unique_ids, get_batch(values, index))
            loss, field_gradients, dense_gradients = self._compute_gradients(
                fields, self.dense_weights, get_batch(labels, index), get_batch(loss_weights, index)
            )
            table_gradients = [
                tf.sparse.sparse_dense_matmul(pooling_matrix, gradient, adjoint_a=True) for gradient in field_gradients
            ]
            self._apply_gradients(unique_ids.ids, table_rows, table_gradients, dense_gradients, learning_rates[index])
            # The next batch's ids do not depend on the weights, so another core deduplicates them concurrently.
            return (
                index + 1,
                total_loss + loss,
                self._find_unique_ids(get_batch(indices, tf.minimum(index + 1, batch_count - 1))),
            )

        with self._use_mixed_precision(), use_fused_batch_norm(self.head):
            loop_variables = 0, 0.0, self._find_unique_ids(get_batch(indices, 0))
            _, total_loss, _ = tf.while_loop(
                lambda index, *_: index < batch_count, run_step, loop_variables, parallel_iterations=1
            )
        return total_loss / tf.cast(batch_count, tf.float32)

    def _find_unique_ids(self, indices: tf.Tensor) -> UniqueIds:
        ids, positions = tf.unique(tf.reshape(indices, [-1]), tf.int64)
        segment_ids = self._compute_segment_ids(*tf.unstack(tf.shape(indices)))
        return UniqueIds(ids, stack_columns(tf.cast(segment_ids, tf.int64), positions))

    def _look_up_fields(
        self, unique_ids: UniqueIds, values: tf.Tensor
    ) -> tuple[TableRows, tf.SparseTensor, FieldTensors]:
        """Returns the batch's table rows, its sparse pooling matrix `(batch * fields, unique_ids)`, and their product.

        The product equals the output of `FieldEmbedding`, but materializes no embedding for each entry.
        """
        table_rows = TableRows.from_packed(tf.gather(self._get_local_tables()[0], unique_ids.ids))
        shape = tf.cast([tf.shape(values)[0] * self.field_count, tf.size(unique_ids.ids)], tf.int64)
        pooling_matrix = tf.SparseTensor(unique_ids.coordinates, tf.reshape(values, [-1]), shape)
        linear_weights = tf.sparse.sparse_dense_matmul(pooling_matrix, table_rows.linear_weights.values)
        embeddings = tf.sparse.sparse_dense_matmul(pooling_matrix, table_rows.embeddings.values)
        return table_rows, pooling_matrix, (linear_weights, embeddings)

    def _compute_segment_ids(self, batch_size: int | tf.Tensor, row_width: int | tf.Tensor) -> tf.Tensor:
        """Returns the row of `FieldTensors` into which each entry is pooled, with shape `(batch_size, row_width)`."""
        layout, field_indices = self.layout, np.array(self.layout.fixed_segment_ids, np.int32)
        if layout.list_count:
            list_field_indices = layout.compute_list_segment_ids(tf.range(row_width - layout.fixed_width))
            field_indices = tf.concat([field_indices, list_field_indices], 0)
        return tf.range(batch_size)[:, None] * self.field_count + field_indices

    def _unflatten_fields(self, fields: FieldTensors) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns `fields` in the shapes of the embedding layer's outputs."""
        linear_weights = tf.reshape(fields[0], (-1, self.field_count))
        embeddings = tf.reshape(fields[1], (tf.shape(linear_weights)[0], self.field_count, self.embedding.dim))
        return linear_weights, embeddings

    def _compute_logits(self, fields: FieldTensors, training: bool) -> tf.Tensor:
        return self.head(self._unflatten_fields(fields), training=training)

    def _compute_task_loss(
        self, linear_weights: tf.Tensor, embeddings: tf.Tensor, labels: tf.Tensor, loss_weights: tf.Tensor
    ) -> tf.Tensor:
        """The default `BatchLoss`: the sum of the examples' weighted losses."""
        logits = self.head((linear_weights, embeddings), training=True)
        return tf.reduce_sum(self._compute_losses(logits, labels, loss_weights))

    def _compute_losses(self, logits: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        """Returns each example's weighted loss, on standardized labels."""
        scale = self.model.score.scale  # 1, unless this is a regression.
        targets = tf.reshape(labels, (-1, logits.shape[1]))
        label_weights = self.model.score.label_weights if isinstance(self.model.score, MultiScore) else 1.0
        return self.model.objective.compute_losses(logits / scale, targets / scale, weights, keras.ops, label_weights)

    def _compute_gradients(
        self, fields: FieldTensors, dense_weights: list[tf.Tensor], labels: tf.Tensor, loss_weights: tf.Tensor
    ) -> tuple[tf.Tensor, FieldTensors, list[tf.Tensor]]:
        """Returns the weighted sum of the losses, and its gradients with respect to `fields` and `dense_weights`."""
        with tf.GradientTape() as tape:
            tape.watch([fields, dense_weights])
            loss = self.batch_loss(*self._unflatten_fields(fields), labels, loss_weights)
        field_gradients, dense_gradients = tape.gradient(loss, [fields, dense_weights], unconnected_gradients="zero")
        return loss, field_gradients, [tf.convert_to_tensor(gradient) for gradient in dense_gradients]

    def _apply_gradients(
        self,
        ids: tf.Tensor,
        table_rows: TableRows,
        table_gradients: list[tf.Tensor],
        dense_gradients: list[tf.Tensor],
        learning_rate: tf.Tensor,
    ) -> None:
        """Applies RMSprop to `table_rows`, which are the table's rows at `ids`, and Adam to the dense weights."""
        step = tf.cast(self.step_count.assign_add(1), tf.float32)
        updated_rows = table_rows.apply_gradients(table_gradients[0], table_gradients[1], learning_rate, step)
        tf.raw_ops.ResourceScatterUpdate(
            resource=self.packed_table.handle, indices=ids, updates=updated_rows.to_packed()
        )
        adam_step = step + tf.cast(self.initial_step_count, tf.float32)
        apply_adam(self.dense_weights, self.adam_moments, dense_gradients, learning_rate, adam_step)

    def _use_mixed_precision(self) -> AbstractContextManager[None]:
        return use_bfloat16(self.head) if self.bfloat16 else nullcontext()
