"""The training function of the two-tower model: a search over its temperature, its dimension and the epochs."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import keras

from fmzoo.core.config import ModelConfig
from fmzoo.core.fit_report import FitReport
from fmzoo.models.retrieval.trials import SEARCH_METRIC, Hyperparameters, RetrievalTrial, RetrievalTrials
from fmzoo.models.training.hardware import find_strategy, is_chief
from fmzoo.models.training.regularization import L2Regularization
from fmzoo.models.training.search import run_line_search
from fmzoo.models.training.state import OptimizerState
from fmzoo.models.training.tensorboard import write_curves
from fmzoo.models.training.trainer import FitResult, TrainingInputs, WarmStart

INITIAL_DIM, INITIAL_TEMPERATURE, INITIAL_EPOCHS = 64, 0.125, 6
TEMPERATURE_FACTOR, MAX_TEMPERATURE_STEPS, MAX_DOUBLINGS = math.sqrt(2), 4, 2
MIN_STEPS = 200  # A small log needs more epochs to have this many.
TRIAL_EXAMPLES = 1_000_000  # Rows times epochs, in a trial that compares temperatures or dimensions.
MAX_EXAMPLES = 8_000_000  # The epochs are not doubled beyond this many.
MAX_TABLE_ELEMENTS = 2**27  # The dimension is not doubled beyond this size of the table.
SEQUENCE_COST = 2.5  # An example with a sequence counts as this many toward the limits on examples.
MAX_SEQUENCE_DIM = 128  # The search goes no higher, since a sequence's cost is proportional to the dimension.
MIN_IMPROVEMENT = 0.003  # A fraction of the metric.


def train_by_sampled_softmax(
    config: ModelConfig, inputs: TrainingInputs, warm_start: WarmStart | None, log_dir: str | None
) -> FitResult:
    """The `Trainer` of the two-tower model. The users' rows of the result include their training history.

    Raises:
        Diverged: If the loss diverges.
    """
    assert inputs.catalog
    runner, row_count = RetrievalTrials(config, inputs, inputs.catalog), len(inputs.train)
    if warm_start:
        state = warm_start(model := runner.build_model(config.dim))
        runner.run_warm_trial(model, state)
        row_count = max(row_count, state.row_count)
    else:
        _search_hyperparameters(runner)
    assert runner.best_checkpoint
    trial, table, slots, head_weights = runner.best_checkpoint
    report = _build_report(trial, runner, is_warm_start=bool(warm_start))
    model = runner.build_model(trial.hyperparameters.dim)
    model.embedding.table.assign(table)
    keras.Model(model.embedding.output, model.score.output).set_weights(head_weights)
    if log_dir and is_chief():
        write_curves({"train": trial.train_losses}, log_dir)
    regularization = L2Regularization(inputs.training.l2 or 0.0)
    return FitResult(model, report, OptimizerState(slots, regularization, trial.hyperparameters.epochs, row_count))


def _search_hyperparameters(runner: RetrievalTrials) -> None:
    """Runs a line search for each hyperparameter that is not configured, and at least one trial on all rows."""
    inputs, training = runner.inputs, runner.inputs.training
    has_sequences = bool(inputs.schema.layout.sequences)
    trial_examples, max_examples = (
        round(count / (SEQUENCE_COST if has_sequences else 1)) for count in (TRIAL_EXAMPLES, MAX_EXAMPLES)
    )
    max_elements = (
        min(MAX_TABLE_ELEMENTS, MAX_SEQUENCE_DIM * inputs.vocabulary_size) if has_sequences else MAX_TABLE_ELEMENTS
    )
    train, sample = inputs.train, inputs.train.sample_shards(trial_examples)
    # A larger log needs fewer epochs.
    epochs = training.epochs or max(
        math.ceil(INITIAL_EPOCHS * math.sqrt(len(sample) / len(train))),
        math.ceil(MIN_STEPS / math.ceil(len(train) / runner.batch_size)),
    )
    trial_epochs = min(epochs, round(trial_examples / len(sample)))

    @cache
    def compute_cost(candidate: Hyperparameters, is_sample: bool) -> float:
        return 1 / (runner.run_cold_trial(candidate, sample if is_sample else train).metric + 1e-9)

    def search_line(
        get_candidate: Callable[[int], Hyperparameters], max_steps: int, directions: Sequence[int], *, use_sample: bool
    ) -> Hyperparameters:
        def compute_step_cost(step: int) -> float:
            return compute_cost(get_candidate(step), use_sample and sample is not train)

        max_steps *= bool(runner.validator.event_count)
        return get_candidate(run_line_search(compute_step_cost, max_steps, MIN_IMPROVEMENT, directions))

    def count_doublings(size: int, limit: int) -> int:
        return min(max(limit // size, 1).bit_length() - 1, MAX_DOUBLINGS)

    best = Hyperparameters(runner.config.dim or INITIAL_DIM, training.temperature or INITIAL_TEMPERATURE, trial_epochs)
    best = search_line(
        lambda step: best._replace(temperature=best.temperature * TEMPERATURE_FACTOR**step),
        0 if training.temperature else MAX_TEMPERATURE_STEPS,
        (-1, 1),
        use_sample=True,
    )
    best = search_line(
        lambda step: best._replace(dim=int(best.dim * 2**step)),
        0 if runner.config.dim else count_doublings(best.dim * inputs.vocabulary_size, max_elements),
        (1, -1),
        use_sample=True,
    )
    best = search_line(
        lambda step: best._replace(epochs=math.ceil(epochs * 2**step)),
        0 if training.epochs else count_doublings(epochs * len(train), max_examples),
        (1, -1),
        use_sample=False,
    )
    if training.epochs and training.epochs != trial_epochs:
        runner.best_checkpoint = None
    compute_cost(best, False)


def _build_report(trial: RetrievalTrial, runner: RetrievalTrials, *, is_warm_start: bool) -> FitReport:
    """Summarizes the chosen `trial`, and lists all of the search's."""
    strategy = find_strategy()
    replica_count = strategy.num_replicas_in_sync if strategy else 1
    summary = {
        "rows": trial.row_count,
        "warm_start": is_warm_start,
        **trial.hyperparameters._asdict(),
        "batch_size": runner.batch_size,
        "train_losses": trial.train_losses,
        "epoch_seconds": trial.epoch_seconds,
        "replicas": replica_count,
        "trials": [
            {**other.hyperparameters._asdict(), "rows": other.row_count, SEARCH_METRIC: other.metric}
            for other in runner.trials
        ],
    }
    description_parts = [
        str(trial.hyperparameters),
        *[f"the best of {len(runner.trials)} trials"] * (len(runner.trials) > 1),
        *["from the last model"] * is_warm_start,
        *[f"on {replica_count} devices"] * (replica_count > 1),
    ]
    return FitReport(
        summary,
        ", ".join(description_parts),
        "epoch",
        {"training": trial.train_losses},
        hyperparameters=trial.hyperparameters._asdict(),
    )
