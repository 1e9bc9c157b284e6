"""The training step for GPUs, TPUs and several workers: static shapes, XLA, and synchronous data parallelism."""

import threading
from collections.abc import Callable
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from fmzoo.models.base import FieldModel
from fmzoo.models.keras_compat import override_batch_norm_moments
from fmzoo.models.layers import FieldEmbedding
from fmzoo.models.training.hardware import has_fast_bfloat16
from fmzoo.models.training.layer_optimizations import find_batch_norm_layers
from fmzoo.models.training.optimizer import TableRows
from fmzoo.models.training.rows import Rows
from fmzoo.models.training.state import OptimizerSlots
from fmzoo.models.training.step import BatchLoss, FieldTensors, SparseStep

SEEDS_PER_STEP = 16  # How many times a layer may draw random numbers in one step without reusing a seed.


class DistributedStep(SparseStep):
    """Computes the same weights as `SparseStep`, whose other arguments it takes, on the devices of `strategy`.

    Each replica holds all weights and receives the entire batch. It computes the gradients of its slice, and then
    applies those of all slices. No table rows are transferred, so every worker must receive the same examples.

    Args:
        model: Built outside the strategy's scope. It stays an ordinary float32 model.
    """

    def __init__(
        self,
        model: FieldModel,
        strategy: tf.distribute.Strategy,
        l2: float | np.ndarray = 0.0,
        bfloat16: bool | None = None,
        embedding: FieldEmbedding | None = None,
        batch_loss: BatchLoss | None = None,
    ) -> None:
        self.strategy, self.replica_count = strategy, strategy.num_replicas_in_sync
        self._mirrors: list[tuple[keras.Variable, tf.Variable]] = []  # Each of the head's variables, and its copy.
        self._replica_local = threading.local()  # Each replica is traced in a separate thread.
        self._loops_by_shape: dict[tuple[int, ...], Callable] = {}
        device_type = tf.DeviceSpec.from_string(strategy.extended.worker_devices[0]).device_type
        # A TPU adds in a fixed order, and has no float64.
        self._sum_segments = tf.math.unsorted_segment_sum if device_type == "TPU" else sum_segments_exactly
        bfloat16 = has_fast_bfloat16(device_type) if bfloat16 is None else bfloat16
        super().__init__(model, l2, bfloat16, embedding, batch_loss)
        compile_with_xla = partial(tf.function, jit_compile=True, autograph=False)
        self._compiled_pooling = compile_with_xla(self._pool_fields)
        self._compiled_update = compile_with_xla(self._update_weights)
        # Synchronized batch normalization needs an all-reduce during the pass, which a compiled function cannot await.
        synchronizes_batch_norm = self.replica_count > 1 and find_batch_norm_layers(self.head)
        self._forward_backward = (
            self._run_forward_backward if synchronizes_batch_norm else compile_with_xla(self._run_forward_backward)
        )

    def reset_state(
        self,
        l2: float | np.ndarray,
        slots: OptimizerSlots | None = None,
        learning_rate_multipliers: float | np.ndarray = 1.0,
    ) -> None:
        """Resets the state as `SparseStep` does, and gives every replica the first worker's weights."""
        super().reset_state(l2, slots, learning_rate_multipliers)
        for variable, mirror in self._mirrors:
            mirror.assign(tf.cast(variable.value, mirror.dtype))
        if self.replica_count > len(self._get_local_tables()):
            self._broadcast_weights()

    def recompute_batch_norm_statistics(self, rows: Rows) -> None:
        """Copies the replicas' dense weights to the model, and then recomputes the statistics on `rows`."""
        for weight, mirror in zip(self.head.trainable_weights, self.dense_weights, strict=True):
            weight.assign(mirror.numpy())
        super().recompute_batch_norm_statistics(rows)

    def average_over_workers(self, value: float) -> float:
        """Returns the mean `value`. Workers that differed by rounding could choose different trials, and deadlock."""
        return float(self._average_over_replicas(tf.constant(value)))

    @tf.function(autograph=False)  # `TPUStrategy.run` rejects an eager call.
    def _average_over_replicas(self, value: tf.Tensor) -> tf.Tensor:
        return self.strategy.reduce("MEAN", self.strategy.run(tf.identity, (value,)), axis=None)

    def _prepare_dense_weights(self) -> list[tf.Variable]:
        """Mirrors the head's variables on every replica, and returns the mirrors of the trainable ones."""
        # The non-trainable variables include random layers' seeds, whose mirrors are int64 as `step_count` is.
        variables = [*self.head.trainable_variables, *self.head.non_trainable_variables]
        self._mirrors = [
            (variable, self._create_variable(variable.shape, tf.int64 if variable.dtype == "int32" else variable.dtype))
            for variable in variables
        ]
        return [mirror for _, mirror in self._mirrors[: len(self.head.trainable_variables)]]

    def _create_variable(self, shape: tuple[int, ...], dtype: tf.DType = tf.float32) -> tf.Variable:
        """Returns a new variable of zeros, of which each replica updates its local copy."""
        with self.strategy.scope():
            return tf.Variable(
                partial(tf.zeros, shape, dtype),
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
            )

    def _get_local_tables(self) -> tuple[tf.Variable, ...]:
        return self.strategy.experimental_local_results(self.packed_table)

    @tf.function(autograph=False)
    def _broadcast_weights(self) -> None:
        """Copies the first replica's weights to all others, because workers may have initialized theirs differently."""

        def copy_from_first_replica() -> None:
            context = tf.distribute.get_replica_context()
            is_first = tf.cast(context.replica_id_in_sync_group == 0, tf.float32)
            for variable in [self.packed_table, *self.dense_weights]:
                variable.assign(context.all_reduce("SUM", is_first * variable))

        self.strategy.run(copy_from_first_replica)

    def _train_batches(self, rows: Rows, boundaries: np.ndarray, learning_rates: np.ndarray) -> float:
        """Pads the batches, and trains on them with the loop that is traced for their shape."""
        batches = self._pad_batches(rows, boundaries)
        shape = batches[0].shape[1:]
        if shape not in self._loops_by_shape:
            specs = [tf.TensorSpec((None, *array.shape[1:]), array.dtype) for array in (learning_rates, *batches)]
            self._loops_by_shape[shape] = tf.function(self._run_padded_loop, input_signature=specs, autograph=False)
        return float(self._loops_by_shape[shape](learning_rates, *batches))

    def _pad_batches(self, rows: Rows, boundaries: np.ndarray) -> list[np.ndarray]:
        """Returns the indices, values, labels, loss weights and example mask, as `(batches, replicas, examples, ...)`.

        XLA compiles each shape separately, so the sizes are rounded up to a few values. The padding repeats a batch's
        examples with a weight of 0, and a row's last index with a value of 0.
        """
        batch_sizes = np.diff(boundaries)[:, None]
        replica_batch_size = _round_up(-(-int(batch_sizes.max()) // self.replica_count), significant_bits=4)
        positions = np.arange(self.replica_count * replica_batch_size)
        row_indices, example_mask = boundaries[:-1, None] + positions % batch_sizes, positions < batch_sizes
        indices, values, labels, loss_weights = (array[row_indices] for array in rows.arrays)
        padding = [(0, 0), (0, 0), (0, self._count_padding_entries(indices.shape[-1]))]
        arrays = (
            np.pad(indices.astype(np.int32), padding, mode="edge"),
            np.pad(values, padding),
            labels,
            (example_mask * loss_weights).astype(np.float32),
            example_mask.astype(np.float32),
        )
        leading_shape = len(batch_sizes), self.replica_count, replica_batch_size
        return [array.reshape(*leading_shape, *array.shape[2:]) for array in arrays]

    def _count_padding_entries(self, row_width: int) -> int:
        """Returns the number of entries that pad a row's lists to a length that is a power of two."""
        if not (list_length := self.layout.compute_list_length(row_width)):
            return 0
        return self.layout.compute_row_width(_round_up(list_length, significant_bits=1)) - row_width

    def _run_padded_loop(self, learning_rates: tf.Tensor, *batches: tf.Tensor) -> tf.Tensor:
        """Runs one step on each batch of `_pad_batches`, and returns the mean loss."""

        def run_step(index: tf.Tensor, total_loss: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            arguments = learning_rates[index], *(array[index] for array in batches)
            replica_losses = self.strategy.run(self._run_replica_step, arguments)
            return index + 1, total_loss + self.strategy.reduce("SUM", replica_losses, axis=None)

        with (
            self._use_mixed_precision(),
            override_batch_norm_moments(find_batch_norm_layers(self.head), self._compute_batch_moments),
        ):
            batch_count, total_loss = tf.while_loop(
                lambda index, _: index < tf.size(learning_rates), run_step, (0, 0.0), parallel_iterations=1
            )
        return total_loss / tf.cast(batch_count, tf.float32)

    def _run_replica_step(self, learning_rate: tf.Tensor, *batch: tf.Tensor) -> tf.Tensor:
        """Computes this replica's gradients, applies those of all replicas, and returns this replica's loss."""
        context = tf.distribute.get_replica_context()
        replica_id = tf.cast(context.replica_id_in_sync_group, tf.int32)
        indices, values, labels, loss_weights, example_mask = (array[replica_id] for array in batch)
        fields = self._compiled_pooling(indices, values)
        loss, field_gradients, dense_gradients = self._forward_backward(
            fields, labels, loss_weights, example_mask, replica_id
        )
        field_gradients = tf.concat(field_gradients, axis=1)
        if self.replica_count > 1:
            field_gradients = context.all_gather(field_gradients, axis=0)
            dense_gradients = context.all_reduce("SUM", dense_gradients)
        self._compiled_update(batch[0], batch[1], field_gradients, dense_gradients, learning_rate)
        return loss

    def _gather_table_rows(self, indices: tf.Tensor) -> TableRows:
        return TableRows.from_packed(
            tf.raw_ops.ResourceGather(resource=self.packed_table.handle, indices=indices, dtype="float32")
        )

    def _pool_fields(self, indices: tf.Tensor, values: tf.Tensor) -> FieldTensors:
        """Looks up the entries' table rows, and sum-pools them by field."""
        table_rows = self._gather_table_rows(tf.reshape(indices, [-1]))
        segment_ids = tf.reshape(self._compute_segment_ids(*indices.shape), [-1])
        parameters = tf.concat([table_rows.linear_weights.values, table_rows.embeddings.values], axis=1)
        entries = parameters * tf.reshape(values, (-1, 1))
        fields = self._sum_segments(entries, segment_ids, indices.shape[0] * self.field_count)
        return fields[:, :1], fields[:, 1:]

    def _run_forward_backward(
        self,
        fields: FieldTensors,
        labels: tf.Tensor,
        loss_weights: tf.Tensor,
        example_mask: tf.Tensor,
        replica_id: tf.Tensor,
    ) -> tuple[tf.Tensor, FieldTensors, list[tf.Tensor]]:
        """Returns the head's loss and gradients on this replica's mirrors, with new seeds for each replica and step."""
        self._replica_local.example_mask = example_mask
        weight_ids = {id(weight) for weight in self.head.weights}  # The head's other variables are seeds.
        seed_offset = tf.stack([tf.cast(replica_id, tf.int64), SEEDS_PER_STEP * self.step_count])
        state = [
            tf.cast(
                tf.convert_to_tensor(mirror) if id(variable) in weight_ids else mirror + seed_offset, variable.dtype
            )
            for variable, mirror in self._mirrors
        ]
        with keras.StatelessScope(zip([variable for variable, _ in self._mirrors], state, strict=True)):
            return self._compute_gradients(fields, state[: len(self.dense_weights)], labels, loss_weights)

    def _update_weights(
        self,
        indices: tf.Tensor,
        values: tf.Tensor,
        field_gradients: tf.Tensor,
        dense_gradients: list[tf.Tensor],
        learning_rate: tf.Tensor,
    ) -> None:
        """Backpropagates the field gradients of all replicas to the table rows, and applies the optimizer."""
        replica_count, replica_batch_size, row_width = indices.shape
        indices = tf.reshape(indices, [-1])
        segment_ids = tf.reshape(self._compute_segment_ids(replica_count * replica_batch_size, row_width), [-1])
        entry_gradients = tf.gather(field_gradients, segment_ids) * tf.reshape(values, (-1, 1))
        # `tf.unique` has no static shape. Instead all entries of an id get its total gradient, and write the same row.
        entry_count = indices.shape[0]
        first_entries = tf.gather(
            tf.math.unsorted_segment_min(tf.range(entry_count), indices, self.embedding.rows), indices
        )
        gradients = tf.gather(self._sum_segments(entry_gradients, first_entries, entry_count), first_entries)
        table_rows = self._gather_table_rows(indices)
        self._apply_gradients(indices, table_rows, [gradients[:, :1], gradients[:, 1:]], dense_gradients, learning_rate)

    def _compute_batch_moments(self, layer: keras.Layer, inputs: tf.Tensor, mask: None) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the mean and the variance over all replicas, without the padding. Keras can do either, not both."""
        rank = inputs.shape.rank
        axes = [axis for axis in range(rank) if axis != layer.axis % rank]
        example_mask = tf.reshape(self._replica_local.example_mask, [-1] + [1] * (rank - 1)) * tf.ones_like(inputs)

        def compute_masked_mean(values: tf.Tensor) -> tf.Tensor:
            sums = tf.stack(
                [tf.reduce_sum(terms, axes, keepdims=True) for terms in (values * example_mask, example_mask)]
            )
            if self.replica_count > 1:
                sums = tf.distribute.get_replica_context().all_reduce("SUM", sums)
            return sums[0] / sums[1]

        mean = compute_masked_mean(inputs)
        return tf.reshape(mean, [-1]), tf.reshape(compute_masked_mean(tf.square(inputs - mean)), [-1])


def sum_segments_exactly(values: tf.Tensor, segment_ids: tf.Tensor, segment_count: int) -> tf.Tensor:
    """Returns `unsorted_segment_sum` of a float32 matrix, bit for bit the same in any order of its rows.

    A GPU adds in an arbitrary order, so its rounding would differ between runs and between replicas. XLA's own
    deterministic scatter is a sequential loop. Here each value is rounded to a multiple of a unit, of which any sum is
    an integer that float64 holds exactly. For a million rows, the unit is 2**-32 of the column's largest magnitude.
    """
    values = tf.cast(values, tf.float64)
    largest = tf.maximum(tf.reduce_max(tf.abs(values), axis=0), float(np.finfo(np.float32).tiny))
    unit = largest * (values.shape[0] / 2**52)
    return tf.cast(tf.math.unsorted_segment_sum(tf.round(values / unit), segment_ids, segment_count) * unit, tf.float32)


def _round_up(number: int, significant_bits: int) -> int:
    """Rounds `number` up to the next integer that has only zeros after its leading `significant_bits`."""
    unit = 2 ** max(number.bit_length() - significant_bits, 0)
    return -(-number // unit) * unit
