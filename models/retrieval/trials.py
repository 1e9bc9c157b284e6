"""`RetrievalTrials`: training runs of the two-tower model, of which the best on the validation events is retained."""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import keras
import numpy as np
from tqdm import tqdm

from fmzoo.core.config import ModelConfig
from fmzoo.core.schema import CONTEXT, ITEM
from fmzoo.models import TwoTower, build_model
from fmzoo.models.layers import FieldEmbedding
from fmzoo.models.retrieval.catalog import EncodedCatalog
from fmzoo.models.retrieval.examples import ExampleBuilder
from fmzoo.models.retrieval.initialization import compute_spectral_embeddings
from fmzoo.models.retrieval.loss import GROUP_SIZE, compute_sampled_softmax_loss
from fmzoo.models.retrieval.validation import RankingValidator
from fmzoo.models.training.dataset import ShardedDataset
from fmzoo.models.training.distributed_step import DistributedStep
from fmzoo.models.training.fit import build_warm_start_state
from fmzoo.models.training.hardware import find_strategy
from fmzoo.models.training.rows import Rows
from fmzoo.models.training.schedule import choose_batch_size, interpolate_schedule
from fmzoo.models.training.state import OptimizerSlots, OptimizerState
from fmzoo.models.training.step import SparseStep
from fmzoo.models.training.trainer import TrainingInputs
from fmzoo.models.training.trials import DIVERGENCE_THRESHOLD, PROGRESS_BAR_FORMAT, InitialState, check_divergence

SEARCH_CUTOFF = 50  # NDCG is less noisy at this cutoff than at the reported one.
SEARCH_METRIC = f"ndcg@{SEARCH_CUTOFF}"
CHUNK_ROWS = 2**16  # Histories are sampled for this many rows at a time.
# A user with this many items has half the learning rate for their id. One with few would only memorize them.
HALF_RATE_HISTORY_LENGTH = 100
SEQUENCE_DROPOUT = 0.2

log = logging.getLogger(__name__)


class Hyperparameters(NamedTuple):
    """What the search chooses."""

    dim: int
    temperature: float
    epochs: int

    def __str__(self) -> str:
        return f"dim {self.dim}, temperature {self.temperature:.2g}, {self.epochs} epoch{'s' * (self.epochs > 1)}"


class RetrievalTrial(NamedTuple):
    """A finished run: its `SEARCH_METRIC` on the validation events, and each epoch's loss and duration."""

    hyperparameters: Hyperparameters
    row_count: int
    metric: float
    train_losses: list[float]
    epoch_seconds: list[float]


class Checkpoint(NamedTuple):
    """A trial's embedding table, whose users' rows include any pooled history, its slots and its other weights."""

    trial: RetrievalTrial
    table: np.ndarray
    slots: OptimizerSlots
    head_weights: list[np.ndarray]


class RetrievalTrials:
    """Runs trials on `inputs`. Consecutive trials of one dimension share a model, a step and the initial weights.

    Attributes:
        trials: The trials that have run, in order.
        best_checkpoint: That of the best trial on all training rows.
    """

    def __init__(self, config: ModelConfig, inputs: TrainingInputs, catalog: EncodedCatalog) -> None:
        self.config, self.inputs, self.catalog = config, inputs, catalog
        self.example_builder = ExampleBuilder(inputs, catalog)
        self.validator = RankingValidator(catalog, inputs.valid)
        self.batch_size = inputs.training.batch_size or max(choose_batch_size(len(inputs.train)), GROUP_SIZE)
        self.trials: list[RetrievalTrial] = []
        self.best_checkpoint: Checkpoint | None = None
        self._step: SparseStep | None = None
        self._initial_head_weights: list[np.ndarray] = []

    def build_model(self, dim: int | None) -> TwoTower:
        """Returns an untrained model, whose user tower has all context fields."""
        keras.utils.set_random_seed(self.inputs.training.seed)
        user, item = ([field.index for field in self.inputs.schema.feature_groups[group]] for group in (CONTEXT, ITEM))
        arguments = self.inputs.model_arguments
        if self.inputs.schema.layout.sequences:
            arguments["dropout"] = SEQUENCE_DROPOUT
        model = build_model(replace(self.config, dim=dim), **arguments, user=user, item=item)
        assert isinstance(model, TwoTower)
        return model

    def run_cold_trial(self, hyperparameters: Hyperparameters, train: ShardedDataset) -> RetrievalTrial:
        """Trains on `train`, which may be a sample of the training rows, from the spectral initialization."""
        if self._step is None or self._step.embedding.dim != hyperparameters.dim:
            self._step = None  # Frees its tables before the next ones are allocated.
            model, rng = self.build_model(hyperparameters.dim), np.random.default_rng(self.inputs.training.seed)
            table, is_trained = model.embedding.table.numpy(), self.catalog.is_trained_item
            embeddings = compute_spectral_embeddings(self.catalog.trained_weights, hyperparameters.dim, rng)
            table[self.catalog.item_rows[is_trained], :-1] += embeddings[is_trained]
            table[:, -1] = 0
            model.embedding.table.assign(table)
            self._step = self._build_step(model)
            self._initial_head_weights = self._step.head.get_weights()
        self._step.head.set_weights(self._initial_head_weights)
        return self._run_trial(self._step, hyperparameters, train, self._build_initial_state(hyperparameters))

    def run_warm_trial(self, model: TwoTower, state: OptimizerState) -> RetrievalTrial:
        """Continues from `model` and `state`, with their temperature and epochs unless others are configured."""
        training, train = self.inputs.training, self.inputs.train
        temperature = training.temperature or 1 / float(model.score.scale)
        hyperparameters = Hyperparameters(model.embedding.dim, temperature, training.epochs or state.epochs)
        initial_state = build_warm_start_state(self._build_initial_state(hyperparameters), state, model, len(train), 0)
        return self._run_trial(self._build_step(model), hyperparameters, train, initial_state)

    def _build_step(self, model: TwoTower) -> SparseStep:
        """Returns a step for the available devices, which reads the initial weights from the table of `model`."""
        layout, _ = self.example_builder.layout.split_sequences(model.pooling_class.get_segment_widths)
        embedding = FieldEmbedding(model.embedding.rows, model.embedding.dim, widths=layout.widths)
        embedding.table = model.embedding.table
        build_step = partial(DistributedStep, strategy=strategy) if (strategy := find_strategy()) else SparseStep
        return build_step(model, embedding=embedding, batch_loss=partial(compute_sampled_softmax_loss, model))

    def _build_initial_state(self, hyperparameters: Hyperparameters) -> InitialState:
        """Returns the learning rates of a cold start."""
        # The temperature divides the linear weights too, so their rate is multiplied by it.
        multipliers = np.tile(np.array([1, hyperparameters.temperature], np.float32), (self.inputs.vocabulary_size, 1))
        lengths = np.diff(self.catalog.trained_weights.indptr)
        multipliers[self.catalog.user_rows, 0] = lengths / (lengths + HALF_RATE_HISTORY_LENGTH)
        learning_rate = self.inputs.training.learning_rate or self.config.spec.training_defaults.learning_rate
        return InitialState(learning_rate, multipliers)

    def _run_trial(
        self, step: SparseStep, hyperparameters: Hyperparameters, train: ShardedDataset, initial_state: InitialState
    ) -> RetrievalTrial:
        """Trains from the weights of `step.model`, validates the result, and updates `trials` and the checkpoint."""
        model = step.model
        assert isinstance(model, TwoTower)
        model.score.scale.assign(1 / hyperparameters.temperature)
        step.reset_state(self.inputs.training.l2 or 0.0, initial_state.slots, initial_state.learning_rate_multipliers)
        losses, durations = self._run_epochs(step, train, hyperparameters, initial_state.peak_learning_rate)
        table, slots = step.take_snapshot()
        self.catalog.add_history(table)
        metric = self.validator.compute_metric(SEARCH_METRIC, self.validator.compute_ranks(model, table, SEARCH_CUTOFF))
        trial = RetrievalTrial(hyperparameters, len(train), step.average_over_workers(metric), losses, durations)
        log.info("%s on %d rows: validation %s %.5f", hyperparameters, len(train), SEARCH_METRIC, trial.metric)
        self.trials.append(trial)
        best = self.best_checkpoint
        if train is self.inputs.train and (best is None or trial.metric > best.trial.metric):
            self.best_checkpoint = Checkpoint(trial, table, slots, step.head.get_weights())
        return trial

    def _run_epochs(
        self, step: SparseStep, train: ShardedDataset, hyperparameters: Hyperparameters, peak_rate: float
    ) -> tuple[list[float], list[float]]:
        """Runs the whole schedule, and returns each epoch's mean loss and duration."""
        rng, losses, durations = np.random.default_rng(self.inputs.training.seed), [], []
        total_rows, processed_rows = hyperparameters.epochs * len(train), 0
        with tqdm(
            total=total_rows, desc=f"{hyperparameters} ", bar_format=PROGRESS_BAR_FORMAT, leave=False, disable=None
        ) as progress_bar:
            for _ in range(hyperparameters.epochs):
                start_time, total_loss = time.perf_counter(), 0.0
                for rows in self._iterate_chunks(train, rng):
                    row_count = len(rows.labels)
                    step_count = math.ceil(row_count / self.batch_size)
                    progress = (processed_rows + (np.arange(step_count) + 0.5) * row_count / step_count) / total_rows
                    loss = step.train(rows, interpolate_schedule(progress, peak_rate))
                    check_divergence(loss / rows.weights_or_ones.mean(), DIVERGENCE_THRESHOLD, peak_rate)
                    processed_rows, total_loss = processed_rows + row_count, total_loss + loss * row_count
                    progress_bar.update(row_count)
                losses.append(total_loss / len(train))
                durations.append(time.perf_counter() - start_time)
        step.recompute_batch_norm_statistics(rows)  # It also copies any replicas' dense weights to the model.
        return losses, durations

    def _iterate_chunks(self, train: ShardedDataset, rng: np.random.Generator) -> Iterator[Rows]:
        """Yields one epoch's shuffled examples. A shuffle buffer has no histories yet, and so holds more events."""
        for buffer in train.iterate_shuffle_buffers(rng):
            row_count = len(buffer.labels)
            chunk_size = math.ceil(row_count / math.ceil(row_count / max(CHUNK_ROWS, self.batch_size)))
            for start in range(0, row_count, chunk_size):
                yield self.example_builder.build_examples(buffer.take(slice(start, start + chunk_size)), rng)
