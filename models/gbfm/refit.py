"""GBFM-Opt: refits all terms jointly by gradient descent, with the training step of the other models."""

import math
from collections.abc import Iterator

import numpy as np

from fmzoo.core.config import TrainingConfig
from fmzoo.models.gbfm.model import GBFM
from fmzoo.models.training.dataset import SHUFFLE_BUFFER_ENTRIES
from fmzoo.models.training.rows import Rows
from fmzoo.models.training.schedule import choose_batch_size, compute_learning_rates
from fmzoo.models.training.step import SparseStep

EPOCHS, LEARNING_RATE = 2, 0.002


def refit_model(model: GBFM, train: Rows, valid: Rows, l2: float, training: TrainingConfig) -> bool:
    """Fine-tunes `model` on `train`, and restores its weights unless that lowers the loss on `valid`.

    `l2` is the L2 coefficient on the mean loss. `training` may set the epochs, batch size, learning rate and seed.

    Returns:
        Whether the model has the new weights.
    """
    step, boosted_weights = SparseStep(model, l2), model.get_weights()
    row_count, epochs = len(train.labels), training.epochs or EPOCHS
    batch_size = training.batch_size or choose_batch_size(row_count)
    remapped_width = model.index_remapper(train.indices[:1], train.values[:1])[0].shape[1]
    buffer_rows = SHUFFLE_BUFFER_ENTRIES // remapped_width

    def iterate_buffers(rows: Rows, order: np.ndarray) -> Iterator[Rows]:
        """Yields `rows` in `order`, in buffers of bounded size, with their indices remapped to table rows."""
        for row_indices in np.array_split(order, math.ceil(len(order) / buffer_rows)):
            buffer = rows.take(row_indices)
            indices, values = (output.numpy() for output in model.index_remapper(buffer.indices, buffer.values))
            yield buffer._replace(indices=indices, values=values)

    def compute_validation_loss() -> float:
        return step.compute_mean_loss(iterate_buffers(valid, np.arange(len(valid.labels))))

    boosted_loss, rng = compute_validation_loss(), np.random.default_rng(training.seed)
    steps_per_buffer = math.ceil(min(row_count, buffer_rows) / batch_size)
    step_count = epochs * math.ceil(row_count / buffer_rows) * steps_per_buffer
    learning_rates = compute_learning_rates(step_count, training.learning_rate or LEARNING_RATE)
    schedule = iter(learning_rates.reshape(-1, steps_per_buffer))
    for _ in range(epochs):
        for buffer in iterate_buffers(train, rng.permutation(row_count)):
            step.train(buffer, next(schedule))
    step.write_weights_to_model(buffer)
    is_improved = bool(compute_validation_loss() < boosted_loss)
    if not is_improved:
        model.set_weights(boosted_weights)
    return is_improved
