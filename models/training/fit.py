"""`fit_model`: training by gradient descent, from a cold start or a warm start."""

from dataclasses import replace
from functools import partial

import numpy as np
import tensorflow as tf

from fmzoo.core.config import TrainingConfig
from fmzoo.core.registry import TrainingDefaults
from fmzoo.models.base import FieldModel
from fmzoo.models.layers.score import MultiScore
from fmzoo.models.training.cooccurrence import CooccurrenceFeatures
from fmzoo.models.training.dataset import ShardedDataset
from fmzoo.models.training.distributed_step import DistributedStep
from fmzoo.models.training.feature_statistics import FeatureStatistics
from fmzoo.models.training.hardware import is_chief
from fmzoo.models.training.layer_optimizations import find_batch_norm_layers
from fmzoo.models.training.regularization import L2Regularization
from fmzoo.models.training.search import search_hyperparameters
from fmzoo.models.training.state import OptimizerState
from fmzoo.models.training.step import SparseStep
from fmzoo.models.training.tensorboard import write_curves
from fmzoo.models.training.trials import Augment, InitialState, TrialResult, TrialRunner

LINEAR_LEARNING_RATE = 0.02
# Factors on a warm start's learning rate. At the full rate, the model drifts away from the embeddings of absent ids.
# Batch normalization keeps the embeddings small, so a deep model drifts sooner.
WARM_START_RATE_FACTOR, DEEP_WARM_START_RATE_FACTOR = 0.1, 0.02
NEW_ROW_LEARNING_RATE_MULTIPLIER = 10


def fit_model(
    model: FieldModel,
    train: ShardedDataset,
    valid: ShardedDataset,
    config: TrainingConfig,
    defaults: TrainingDefaults,
    augment: Augment | None = None,
    *,
    resume: OptimizerState | None = None,
    log_dir: str | None = None,
    strategy: tf.distribute.Strategy | None = None,
) -> TrialResult:
    """Trains `model` in place on `train`, and leaves it with the best checkpoint by the loss on `valid`.

    Args:
        config: The fixed hyperparameters. The others are searched for, starting from `defaults`.
        augment: Modifies each shuffle buffer of training rows in place.
        resume: The `state` of a previous result. Training continues from it and from the model's current weights,
            with no search, and at a fraction of the learning rate for the weights that are already trained.
        log_dir: The directory for the best trial's TensorBoard curves. Only the chief worker writes them.
        strategy: The devices, as from `find_strategy`; None is the CPU. Build the model outside its scope, and
            give every worker the same rows and settings.

    Returns:
        The best trial, with its optimizer state.

    Raises:
        Diverged: If the loss diverges.
        ValueError: If `resume` belongs to a model of another shape.
    """
    statistics = FeatureStatistics.from_dataset(train, model.layout, model.embedding.rows)
    learns_regularization = config.l2 is None and (not resume or resume.penalty.linear)
    cooccurrence = (
        CooccurrenceFeatures.from_dataset(train, statistics, model.layout, defaults.cooccurrence_scale)
        if learns_regularization and model.embedding.dim and not model.layout.sequences
        else CooccurrenceFeatures(model.layout)
    )
    # A step updates all fields of an example at once, so with hundreds of fields the default rates diverge.
    rate, linear_rate = np.minimum([defaults.learning_rate, LINEAR_LEARNING_RATE], 1 / model.layout.field_count)
    initial_state = InitialState(config.learning_rate or float(rate), np.array([1, linear_rate / rate]))
    if resume:
        initial_state = build_warm_start_state(initial_state, resume, model, len(train), cooccurrence.entry_count)
        # The weights also reflect the previous examples, so a smaller dataset gets no stronger regularization.
        statistics = statistics.scale_to_row_count(max(len(train), resume.row_count))
    else:
        _initialize_output_layer(model, statistics)
    build_step = partial(DistributedStep, strategy=strategy) if strategy else SparseStep
    runner = TrialRunner(
        build_step(model, embedding=cooccurrence.extend_embedding(model.embedding)),
        config,
        initial_state,
        augment,
        cooccurrence,
    )
    if resume:
        regularization = (
            resume.penalty.scale_to_more_rows(statistics.row_count / resume.row_count)
            if config.l2 is None
            else L2Regularization(config.l2)
        )
        runner.run_trial(train, statistics, valid, regularization, config.epochs or config.max_epochs or resume.epochs)
        hyperparameters = {}
    else:
        hyperparameters = search_hyperparameters(runner, train, statistics, valid, defaults)

    assert runner.best_checkpoint
    trial, table, slots, head_weights = runner.best_checkpoint
    runner.step.head.set_weights(head_weights)
    del runner  # Frees the packed table.
    model.embedding.table.assign(cooccurrence.merge_into_embeddings(table))
    slots = slots._replace(
        moments=slots.moments[: statistics.vocabulary_size],
        steps_since_update=slots.steps_since_update[: statistics.vocabulary_size],
    )
    if log_dir and is_chief():
        write_curves({"train": trial.train_losses, "validation": trial.losses}, log_dir)
    state = OptimizerState(slots, trial.penalty, len(trial.losses), statistics.row_count)
    return replace(trial, state=state, hyperparameters=hyperparameters)


def build_warm_start_state(
    cold_start: InitialState, state: OptimizerState, model: FieldModel, row_count: int, extra_table_rows: int
) -> InitialState:
    """Restores the slots of `state` for a table with `extra_table_rows`, and lowers the rate of trained weights."""
    state.slots.validate_table_rows(model.embedding.rows)
    rate_factor = DEEP_WARM_START_RATE_FACTOR if find_batch_norm_layers(model) else WARM_START_RATE_FACTOR
    # The more the new examples outnumber the previous ones, the less there is to preserve.
    rate_factor = min(rate_factor * max(row_count / state.row_count, 1), 1)
    is_trained = state.slots.moments.any(axis=1)
    multipliers = np.where(is_trained, 1, min(NEW_ROW_LEARNING_RATE_MULTIPLIER, 1 / rate_factor))
    return InitialState(
        cold_start.peak_learning_rate * rate_factor,
        cold_start.learning_rate_multipliers * np.r_[multipliers, [1] * extra_table_rows][:, None],
        state.take_rows(np.r_[: len(multipliers), [-1] * extra_table_rows].astype(int)).slots,
    )


def _initialize_output_layer(model: FieldModel, statistics: FeatureStatistics) -> None:
    """Starts the model at the best constant prediction, and sets the labels' scales and weights."""
    centers, scales = model.objective.compute_output_scaling(statistics.label_means, statistics.label_variances)
    model.score.center.assign(centers.reshape(model.score.center.shape))
    model.score.scale.assign(scales.reshape(model.score.scale.shape))
    if isinstance(model.score, MultiScore):
        model.score.label_weights.assign(model.objective.compute_label_weights(statistics.label_variances))
