"""`fit_arrays`: training from NumPy arrays of ids, in one call."""

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from fmzoo.core.config import TrainingConfig
from fmzoo.core.registry import DEEP_DEFAULTS, MODEL_SPECS, SHALLOW_DEFAULTS, TrainingDefaults
from fmzoo.models.base import FieldModel
from fmzoo.models.training.dataset import ShardedDataset
from fmzoo.models.training.fit import fit_model
from fmzoo.models.training.layer_optimizations import find_batch_norm_layers
from fmzoo.models.training.rows import Rows
from fmzoo.models.training.state import OptimizerState
from fmzoo.models.training.trials import TrialResult

VALIDATION_FRACTION = 0.1


def fit_arrays(
    model: FieldModel,
    ids: ArrayLike,
    labels: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    valid: tuple[ArrayLike, ...] | None = None,
    l2: float | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    seed: int = 0,
    resume: OptimizerState | None = None,
    strategy: tf.distribute.Strategy | None = None,
) -> TrialResult:
    """Trains `model` in place with sparse updates. Hyperparameters left as None are chosen from the data.

    Args:
        model: It needs no `compile`, and is an ordinary Keras model afterwards.
        ids: Integers of shape `(rows, columns)`, numbered as the model's input is.
        labels: Shape `(rows,)`: 0 or 1, or any finite numbers if the model's task is "regression".
        weights: Non-negative sample weights of shape `(rows,)`.
        valid: The validation set, as `(ids, labels)` or `(ids, labels, weights)`. If None, a random 10% of the rows
            is held out.
        l2: The L2 coefficient of the whole embedding table. If None, it is tuned for each field.
        epochs: Trains exactly this many epochs and keeps the last weights. If None, the number is tuned and the
            epoch with the lowest validation loss is kept.
        batch_size: If None, an epoch has about 100 steps.
        learning_rate: The peak of the schedule.
        seed: Seeds the validation split and the shuffling.
        resume: The `state` of a previous result for this model, from which to warm-start.
        strategy: The devices, as from `fmzoo.models.training.hardware.find_strategy`.

    Returns:
        The chosen hyperparameters, each epoch's losses and the optimizer state.

    Raises:
        ValueError: If an array's shape, dtype or values do not suit the model.
        Diverged: If the loss diverges.

    Example:
        >>> from fmzoo.models import FM
        >>> ids = np.random.default_rng(0).integers(10, size=(1000, 2)) + [0, 10]
        >>> model = FM(rows=20, fields=2)
        >>> fit_arrays(model, ids, ids.sum(axis=1) % 2).loss < 0.1
        True
    """
    config = TrainingConfig(l2=l2, epochs=epochs, batch_size=batch_size, learning_rate=learning_rate, seed=seed)
    rows = _encode_arrays(model, ids, labels, weights)
    # Shuffled even if `valid` is set, because the search samples entire shards.
    order = np.random.default_rng(seed).permutation(len(rows.labels))
    holdout_count = 0 if valid is not None else int(np.ceil(VALIDATION_FRACTION * len(order)))
    valid_rows = rows.take(order[:holdout_count]) if valid is None else _encode_arrays(model, *valid)
    datasets = ShardedDataset.from_rows(rows.take(order[holdout_count:])), ShardedDataset.from_rows(valid_rows)
    return fit_model(model, *datasets, config, _find_training_defaults(model), resume=resume, strategy=strategy)


def _encode_arrays(model: FieldModel, ids: ArrayLike, labels: ArrayLike, weights: ArrayLike | None = None) -> Rows:
    """Validates the arrays, and converts them to the entries that the model's embedding layer receives."""
    ids, labels = np.asarray(ids), np.asarray(labels, np.float32).ravel()
    weights = None if weights is None else np.asarray(weights, np.float32).ravel()
    _validate_arrays(model, ids, labels, weights)
    # Clipping keeps an id beyond int32 out of range, where a cast alone would wrap around.
    indices = ids.astype(np.int64).clip(-1, 2**31 - 1).astype(np.int32)
    inputs = (
        {"indices": indices, "values": np.ones(ids.shape, np.float32)} if isinstance(model.input, dict) else indices
    )
    # The model may remap the ids before its embedding layer.
    indices, *values = map(np.asarray, keras.tree.flatten(keras.Model(model.input, model.embedding.input)(inputs)))
    if (invalid_ids := indices[(indices < 0) | (indices >= model.embedding.rows)]).size:
        raise ValueError(f"Expected `ids` between 0 and {model.embedding.rows - 1}, but received {invalid_ids[0]}.")
    return Rows(indices, values[0] if values else np.ones(indices.shape, np.float32), labels, weights)


def _validate_arrays(model: FieldModel, ids: np.ndarray, labels: np.ndarray, weights: np.ndarray | None) -> None:
    """Raises ValueError for a wrong dtype or shape, or a label outside the task's domain."""
    row_width = model.layout.row_width
    if ids.dtype.kind not in "iu" or ids.ndim != 2 or row_width not in (None, ids.shape[1]):
        raise ValueError(
            f"Expected `ids` to be integers of shape (rows, {row_width or 'entries'}), "
            f"but received {ids.dtype} of shape {ids.shape}."
        )
    for name, array in {"labels": labels, "weights": weights}.items():
        if array is not None and len(array) != len(ids):
            raise ValueError(f"Expected `{name}` to have {len(ids)} rows, as `ids` has, but received {len(array)}.")
    task, *other_tasks = model.objective.tasks
    if other_tasks:
        raise ValueError(
            "Expected a `model` with one output. Train one with several with `fmzoo.train` or `model.fit`."
        )
    if (invalid_labels := labels[~task.mark_valid_labels(labels)]).size:
        raise ValueError(
            f"Expected the `labels` of a {task.name} model to be {task.label_domain}, but received {invalid_labels[0]}."
        )


def _find_training_defaults(model: FieldModel) -> TrainingDefaults:
    """Returns the defaults registered for the class. An unregistered model is deep if it has batch normalization."""
    for spec in MODEL_SPECS.values():
        if spec.import_class() is type(model):
            return spec.training_defaults
    return DEEP_DEFAULTS if find_batch_norm_layers(model) else SHALLOW_DEFAULTS
