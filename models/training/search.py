"""The hyperparameter search: line searches over the L2 coefficient and the number of epochs, by validation loss."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from fmzoo.core.registry import TrainingDefaults
from fmzoo.models.training.dataset import ShardedDataset
from fmzoo.models.training.feature_statistics import FeatureStatistics
from fmzoo.models.training.regularization import INITIAL_LINEAR_PRECISION, L2Regularization
from fmzoo.models.training.trials import TrialResult, TrialRunner

MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS, TARGET_SAMPLE_ENTRIES = 40_000, 300_000, 10_000_000
MAX_EPOCHS, MAX_L2_STEPS = 32, 7
# A final trial of fewer epochs starts from the sample's priors. It has fewer only if the sample is a smaller fraction.
MIN_EPOCHS_TO_LEARN_PRIORS, MIN_FRACTION_TO_LEARN_PRIORS = 4, 0.2
MIN_RELATIVE_IMPROVEMENT, MIN_IMPROVEMENT_TO_DOUBLE_EPOCHS = 0.001, 0.005  # Fractions of the loss.


def search_hyperparameters(
    runner: TrialRunner,
    train: ShardedDataset,
    statistics: FeatureStatistics,
    valid: ShardedDataset,
    defaults: TrainingDefaults,
) -> dict[str, Any]:
    """Tunes the L2 coefficient and the epochs, where `runner.config` leaves them open, on a bounded sample of `train`.

    Afterwards, `runner.best_checkpoint` is from a trial on all of `train`, whose statistics are `statistics`.

    Returns:
        The `TrainingConfig` settings that give that trial without a search.
    """
    config, model = runner.config, runner.step.model
    sample_fraction = min(TARGET_SAMPLE_ENTRIES / train.entry_count, 1)
    sample_size = min(
        max(round(sample_fraction * len(train)), MIN_SAMPLE_ROWS), defaults.max_sample_rows or MAX_SAMPLE_ROWS
    )
    sample = train.sample_shards(sample_size)
    validation_sample = valid if sample is train else valid.sample_shards(sample_size)
    row_count_ratio = len(train) / len(sample)
    trials: dict[tuple[float, int], TrialResult] = {}

    @cache
    def get_sample_statistics() -> FeatureStatistics:
        if sample is train:
            return statistics
        return FeatureStatistics.from_dataset(sample, model.layout, statistics.vocabulary_size)

    def initialize_regularization(precision: float) -> L2Regularization:
        """Returns the regularization for the sample. With `config.l2`, `precision` has no effect."""
        if config.l2 is not None:
            return L2Regularization(config.l2 * row_count_ratio)
        linear = (INITIAL_LINEAR_PRECISION / len(sample),) * 2 * model.layout.field_count
        return L2Regularization(precision / len(sample), defaults.is_frequency_weighted, linear)

    def run_trial(precision: float, epochs: int) -> TrialResult:
        """Returns the cached trial on the sample."""
        if (precision, epochs) not in trials:
            trials[precision, epochs] = runner.run_trial(
                sample, get_sample_statistics(), validation_sample, initialize_regularization(precision), epochs
            )
        return trials[precision, epochs]

    fixed_epochs = config.epochs or config.max_epochs
    # The final trial may take its priors from a sample's trial, which must be the same when `max_epochs` repeats it.
    initial_epochs = config.epochs or (sample is train and config.max_epochs) or defaults.epochs
    precision = defaults.prior_precision if config.prior_precision is None else config.prior_precision
    if config.l2 is None and config.prior_precision is None and model.embedding.dim:
        precision = _search_precision(lambda candidate: run_trial(candidate, initial_epochs).loss, defaults)
    epochs = fixed_epochs or initial_epochs * 2 ** run_line_search(
        lambda doublings: run_trial(precision, initial_epochs * 2**doublings).loss,
        round(math.log2(MAX_EPOCHS / initial_epochs)),
        MIN_IMPROVEMENT_TO_DOUBLE_EPOCHS,
        directions=[1],
    )
    if sample is train:
        run_trial(precision, epochs)
    if runner.best_checkpoint:
        best_losses = runner.best_checkpoint.trial.losses
        best_keys = (key for key, trial in trials.items() if trial.losses is best_losses)
        precision, best_epochs = next(best_keys, (precision, epochs))  # The best trial may have diverged later.
        epochs = best_epochs if sample is train else epochs
    if sample is not train:
        # A larger dataset needs fewer epochs.
        min_epochs = MIN_EPOCHS_TO_LEARN_PRIORS if sample_fraction >= MIN_FRACTION_TO_LEARN_PRIORS else 1
        epochs = fixed_epochs or max(math.ceil(epochs * math.sqrt(sample_fraction)), min_epochs)
        regularization = initialize_regularization(precision)
        if config.l2 is None and epochs < MIN_EPOCHS_TO_LEARN_PRIORS:
            regularization = run_trial(precision, initial_epochs).penalty
        regularization = regularization.scale_to_more_rows(row_count_ratio)
        # Every frequency is higher on all rows, which would make frequency-weighted regularization too strong.
        if regularization.is_frequency_weighted:
            regularization = regularization._replace(l2=regularization.l2 / row_count_ratio**0.5)
        runner.best_checkpoint = None
        runner.run_trial(train, statistics, valid, regularization, epochs)
    return ({"prior_precision": precision} if config.l2 is None else {}) | (
        {} if config.epochs else {"max_epochs": epochs}
    )


def _search_precision(compute_loss: Callable[[float], float], defaults: TrainingDefaults) -> float:
    """Returns the prior precision that a line search on a logarithmic grid finds."""

    def search_grid(start: float, factor: float, max_steps: int) -> float:
        def get_precision(exponent: int) -> float:
            return round_precision(start * factor**exponent)

        return get_precision(run_line_search(lambda exponent: compute_loss(get_precision(exponent)), max_steps))

    if defaults.is_frequency_weighted:  # The loss has a sharp minimum, so the grid is finer.
        return search_grid(search_grid(defaults.prior_precision, 2, MAX_L2_STEPS), math.sqrt(2), 1)
    return search_grid(defaults.prior_precision, 3, MAX_L2_STEPS)


def round_precision(precision: float) -> float:
    """Rounds to three significant digits, so that a user can type it."""
    return float(f"{precision:.3g}")


def run_line_search(
    compute_loss: Callable[[int], float],
    max_steps: int,
    min_improvement: float = MIN_RELATIVE_IMPROVEMENT,
    directions: Sequence[int] = (-1, 1),
) -> int:
    """Returns the integer at which a greedy descent from 0 stops.

    Args:
        compute_loss: The objective. It is called repeatedly with the same integer, so it should be cached.
        max_steps: The maximum number of steps.
        min_improvement: The fraction of the loss that each step must remove.
        directions: The steps to try, in order. The search follows the first one that improves the loss.
    """

    def is_improvement(position: int, next_position: int) -> bool:
        return compute_loss(position) * (1 - min_improvement) > compute_loss(next_position)

    for direction in directions:
        position = 0
        while abs(position) < max_steps and is_improvement(position, position + direction):
            position += direction
        if position:
            return position
    return 0
