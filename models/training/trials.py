"""Trials: training runs from the same initial weights, of which the best checkpoint is retained."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from fmzoo.core.config import TrainingConfig
from fmzoo.core.errors import Diverged, format_option
from fmzoo.models.training.cooccurrence import CooccurrenceFeatures
from fmzoo.models.training.dataset import ShardedDataset
from fmzoo.models.training.feature_statistics import FeatureStatistics
from fmzoo.models.training.regularization import L2Regularization
from fmzoo.models.training.rows import Rows
from fmzoo.models.training.schedule import choose_batch_size, compute_learning_rates
from fmzoo.models.training.state import OptimizerSlots, OptimizerState
from fmzoo.models.training.step import SparseStep

DIVERGENCE_THRESHOLD = 100  # A constant prediction has a training loss below 1.
RETRY_COUNT, RETRY_RATE_FACTOR = 3, 0.25

PROGRESS_BAR_FORMAT = "{desc:17}{bar:20} {elapsed}<{remaining}{postfix}"

Augment = Callable[[Rows, np.random.Generator], None]  # Modifies training rows in place.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrialResult:
    """The hyperparameters and the learning curves of one training run.

    Attributes:
        penalty: The L2 regularization, including the coefficients that were learned.
        batch_size: The number of examples in a step, over all devices.
        losses: The validation loss after each epoch.
        kept_epoch: The epoch, counted from 1, whose weights were selected.
        train_losses: The mean training loss during each epoch.
        epoch_seconds: The duration of each epoch, without its validation.
        replicas: The number of devices that shared each batch.
        state: The optimizer state after `kept_epoch`. Pass it as `resume` to warm-start.
        hyperparameters: The `TrainingConfig` settings that repeat the run without a search.
    """

    penalty: L2Regularization
    batch_size: int
    losses: list[float] = field(default_factory=list)
    kept_epoch: int = 0
    train_losses: list[float] = field(default_factory=list)
    epoch_seconds: list[float] = field(default_factory=list, compare=False)
    replicas: int = 1
    state: OptimizerState | None = field(default=None, repr=False, compare=False)
    hyperparameters: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def l2(self) -> float:
        """The base L2 coefficient of the embeddings."""
        return self.penalty.l2

    @property
    def loss(self) -> float:
        """The validation loss after `kept_epoch`."""
        return self.losses[self.kept_epoch - 1]

    def to_summary(self) -> dict[str, Any]:
        """Returns this trial's entries of `Run.fit`, in JSON types. The keys are public and stored."""
        return {
            "l2": self.l2,
            "by_use": self.penalty.is_frequency_weighted,
            "learned": len(set(self.penalty.linear)) > 1,
            "batch_size": self.batch_size,
            "losses": self.losses,
            "kept_epoch": self.kept_epoch,
            "train_losses": self.train_losses,
            "epoch_seconds": self.epoch_seconds,
            "replicas": self.replicas,
        }


class BestCheckpoint(NamedTuple):
    """The embedding table, the optimizer's slots and the other weights after `trial.kept_epoch`."""

    trial: TrialResult
    table: np.ndarray
    slots: OptimizerSlots
    head_weights: list[np.ndarray]


class InitialState(NamedTuple):
    """The optimizer's settings at the start of every trial.

    Attributes:
        peak_learning_rate: The peak of the schedule.
        learning_rate_multipliers: Of the embeddings and the linear weights: `(2,)` or `(vocabulary_size, 2)`.
        slots: Those of a warm start, or None for a cold start.
    """

    peak_learning_rate: float
    learning_rate_multipliers: np.ndarray
    slots: OptimizerSlots | None = None


class TrialRunner:
    """Runs trials with one `step`. It never writes to the model's table, which holds the initial embeddings.

    Attributes:
        best_checkpoint: That of the lowest validation loss so far. If `config.epochs` is set, only each trial's
            final epoch is a candidate.
    """

    def __init__(
        self,
        step: SparseStep,
        config: TrainingConfig,
        initial_state: InitialState,
        augment: Augment | None,
        cooccurrence: CooccurrenceFeatures,
    ) -> None:
        self.step, self.config, self.augment, self.cooccurrence = step, config, augment, cooccurrence
        self.peak_learning_rate, self.learning_rate_multipliers, self.initial_slots = initial_state
        self.objective = step.model.objective
        self.initial_head_weights = step.head.get_weights()
        self.best_checkpoint: BestCheckpoint | None = None

    def run_trial(
        self,
        train: ShardedDataset,
        statistics: FeatureStatistics,
        valid: ShardedDataset,
        regularization: L2Regularization,
        epochs: int,
    ) -> TrialResult:
        """Trains for `epochs` from the initial weights, validates after each, and updates `best_checkpoint`.

        A trial that diverges at a default learning rate is retried at a lower one, which later trials also use.

        Raises:
            Diverged: If the loss diverges at `config.learning_rate`, or in every retry.
        """
        for _ in range(0 if self.config.learning_rate else RETRY_COUNT):
            try:
                return self._run_epochs(train, statistics, valid, regularization, epochs)
            except Diverged as error:
                log.info("%s", error)
                self.peak_learning_rate *= RETRY_RATE_FACTOR
        return self._run_epochs(train, statistics, valid, regularization, epochs)

    def _run_epochs(
        self,
        train: ShardedDataset,
        statistics: FeatureStatistics,
        valid: ShardedDataset,
        regularization: L2Regularization,
        epochs: int,
    ) -> TrialResult:
        """Resets the step, trains for `epochs` epochs, updates the best checkpoint, and returns each epoch's losses.

        Without a warm start, it re-estimates `regularization.linear`, if any, between epochs.
        """
        batch_size = self.config.batch_size or choose_batch_size(len(train))
        steps_per_epoch = math.ceil(len(train) / batch_size)
        statistics = self.cooccurrence.extend_statistics(statistics)
        self._reset_step(statistics, regularization, steps_per_epoch)
        rng = np.random.default_rng(self.config.seed)
        schedule = compute_learning_rates(epochs * steps_per_epoch, self.peak_learning_rate).reshape(epochs, -1)
        trial = TrialResult(regularization, batch_size, replicas=self.step.replica_count)
        trial_name = f"l2 {regularization.l2:.2g}"
        with tqdm(
            total=epochs * len(train), desc=trial_name, bar_format=PROGRESS_BAR_FORMAT, leave=False, disable=None
        ) as progress_bar:
            for epoch, learning_rates in enumerate(schedule, 1):
                start_time = time.perf_counter()
                if epoch > 1 and regularization.linear and not self.initial_slots:
                    trial = self._update_regularization(trial, statistics)
                trial.train_losses.append(self._run_epoch(train, learning_rates, rng, progress_bar))
                trial.epoch_seconds.append(time.perf_counter() - start_time)
                trial.losses.append(self._compute_validation_loss(valid))
                check_divergence(trial.losses[-1], math.inf, self.peak_learning_rate)
                progress_bar.set_postfix_str(f"epoch {epoch}/{epochs}, loss {trial.losses[-1]:.4f}")
                if self.config.epochs in (None, epoch):
                    # The tolerance is the fraction of the loss that one validation example can change.
                    self._update_best_checkpoint(replace(trial, kept_epoch=epoch), 1 / (1 + len(valid)))
        log.info("%s on %d rows: validation losses %s", trial_name, len(train), np.round(trial.losses, 5))
        return replace(trial, kept_epoch=self.config.epochs or int(np.argmin(trial.losses)) + 1)

    def _reset_step(
        self, statistics: FeatureStatistics, regularization: L2Regularization, steps_per_epoch: int
    ) -> None:
        """Restores the initial weights and slots, and sets each table row's L2 coefficients and learning rates."""
        self.step.head.set_weights(self.initial_head_weights)
        # An id of this dataset is updated at least once an epoch. After a longer absence, its accumulated weight decay
        # would erase its embedding.
        slots = self.initial_slots and self.initial_slots._replace(
            steps_since_update=np.minimum(self.initial_slots.steps_since_update, steps_per_epoch)
        )
        self.step.reset_state(
            regularization.compute_row_coefficients(statistics),
            slots,
            self.learning_rate_multipliers * statistics.learning_rate_multipliers[:, None],
        )

    def _update_regularization(self, trial: TrialResult, statistics: FeatureStatistics) -> TrialResult:
        """Applies one empirical Bayes update to the step, and returns `trial` with the new regularization."""
        hessian, noise = self.objective.estimate_hessian_and_noise(statistics.label_variances, trial.train_losses[-1])
        regularization = trial.penalty.update_empirical_bayes_priors(
            statistics, self.step.read_linear_weights(), hessian, noise
        )
        self.step.set_l2(regularization.compute_row_coefficients(statistics))
        return replace(trial, penalty=regularization)

    def _update_best_checkpoint(self, candidate: TrialResult, relative_tolerance: float) -> None:
        """Within `relative_tolerance`, prefers the later epoch of one trial, and the earlier of two trials."""
        if self.best_checkpoint:
            best_trial = self.best_checkpoint.trial
            is_same_trial = candidate.losses is best_trial.losses
            threshold = best_trial.loss * (1 + (relative_tolerance if is_same_trial else -relative_tolerance))
            if not candidate.loss < threshold:
                return
        self.best_checkpoint = None  # Frees its table before the next one is allocated.
        self.best_checkpoint = BestCheckpoint(candidate, *self.step.take_snapshot(), self.step.head.get_weights())

    def _run_epoch(
        self, dataset: ShardedDataset, learning_rates: np.ndarray, rng: np.random.Generator, progress_bar: tqdm
    ) -> float:
        """Trains on every row once, with about one step for each learning rate, and returns the mean loss."""
        processed_rows, total_loss = 0, 0.0
        steps_per_row, label_scale = (
            len(learning_rates) / len(dataset),
            self.step.model.score.scale.numpy().astype(float),
        )
        for rows in dataset.iterate_shuffle_buffers(rng, self.cooccurrence.entry_count):
            if self.augment:
                self.augment(rows, rng)
            rows = self.cooccurrence.append_features(rows)
            start_step = int(processed_rows * steps_per_row)
            processed_rows += len(rows.labels)
            end_step = max(round(processed_rows * steps_per_row), start_step + 1)
            loss = self.step.train(rows, learning_rates[start_step:end_step])
            # A buffer with an outlier among its labels has a high loss under any model.
            threshold = DIVERGENCE_THRESHOLD * np.max(rows.compute_label_moments()[2] / label_scale**2, initial=1)
            check_divergence(loss / rows.weights_or_ones.mean(), threshold, self.peak_learning_rate)
            total_loss += loss * len(rows.labels)
            progress_bar.update(len(rows.labels))
        self.step.recompute_batch_norm_statistics(rows)
        return total_loss / processed_rows

    def _compute_validation_loss(self, valid: ShardedDataset) -> float:
        buffers = valid.iterate_shuffle_buffers(extra_entry_count=self.cooccurrence.entry_count)
        return self.step.compute_mean_loss(map(self.cooccurrence.append_features, buffers))


def check_divergence(loss: float, threshold: float, peak_learning_rate: float) -> None:
    """Raises `Diverged` if `loss` is NaN or at least `threshold`."""
    if not loss < threshold:
        raise Diverged(
            f"training diverged to a loss of {loss:.3g}; "
            f"set {format_option('learning_rate')} to less than {peak_learning_rate:g}"
        )
