"""The boosting loop of GBFM: selects a pair of fields, fits its term and adds it, until early stopping."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tqdm import tqdm

from fmzoo.core.config import TrainingConfig
from fmzoo.core.layout import FieldLayout, Widths
from fmzoo.core.tasks import LabelledTask, TaskName, get_labelled_task
from fmzoo.models.gbfm.fields import split_fields
from fmzoo.models.gbfm.model import GBFM
from fmzoo.models.gbfm.refit import refit_model
from fmzoo.models.gbfm.selectors import SELECTORS, GradientSample, Pair, Selector, compute_greedy_gain
from fmzoo.models.gbfm.solver import FieldDesignMatrix, TermFitter, compute_term
from fmzoo.models.training.rows import Rows
from fmzoo.models.training.search import MIN_RELATIVE_IMPROVEMENT, run_line_search

MAX_SAMPLE_ROWS = 250_000
SHRINKAGE = 0.3
INITIAL_L2, MIN_L2, MAX_L2 = 16.0, 1.0, 256.0
MIN_LINEAR_L2 = 8.0  # Linear weights that overfit rare ids hide the interactions of those ids.
LINEAR_SWEEP_COUNT = 6
EARLY_STOPPING_ROUNDS, MAX_STEPS = 3, 60
# The standard errors by which steps must lower the validation loss, since the best of several fits gains by chance.
MIN_Z_SCORE = 3.0


class Term(NamedTuple):
    """A pair of fields, their tables and its L2 coefficient. A table row is an embedding and a linear weight."""

    pair: Pair
    tables: tuple[tf.Tensor, tf.Tensor]
    l2: float


@dataclass(frozen=True)
class BoostingStep:
    """One step of boosting. Losses and gains are weighted means, for regression on standardized labels.

    Attributes:
        pair: The indices of the selected fields.
        l2: The L2 coefficient of its term, on the summed loss.
        loss: The validation loss after the step.
        gain: The reduction in validation loss.
        train_gain: The reduction in training loss.
        greedy_gain: The reduction that the paper's greedy function estimated for the pair.
        seconds: The duration of the step.
        kept: Whether its term is in the final model.
    """

    pair: Pair
    l2: float
    loss: float
    gain: float
    train_gain: float
    greedy_gain: float
    seconds: float
    kept: bool = False


def describe_steps(steps: Sequence[BoostingStep], names: Sequence[str]) -> list[dict[str, Any]]:
    """Returns `steps` as JSON-serializable dictionaries, with field `names` in place of field indices."""
    return [asdict(step) | {"pair": [names[field] for field in step.pair]} for step in steps]


@dataclass(frozen=True)
class BoostingResult:
    """The result of `fit_gbfm`.

    Attributes:
        model: The fitted model.
        steps: Every step, including those that validation rejected or early stopping dropped.
        refitted: Whether the model has the weights of the joint refit (GBFM-Opt).
    """

    model: GBFM
    steps: list[BoostingStep]
    refitted: bool


def fit_gbfm(
    train: Rows,
    valid: Rows,
    *,
    rows: int,
    fields: Widths,
    task: TaskName = "binary",
    dim: int = 8,
    selector: str = "shortlist",
    training: TrainingConfig | None = None,
) -> BoostingResult:
    """Fits a GBFM by boosting from a linear model, and refits all terms jointly if that lowers the validation loss.

    Args:
        train: The training rows. Each field must use a disjoint range of indices.
        valid: The validation rows, for pair selection, the L2 line search and early stopping.
        rows: The size of the index range that all fields share.
        fields: Each field's width, as in `FieldEmbedding`.
        task: The type of the label, as in `FieldModel`.
        dim: The rank of each term.
        selector: How pairs are proposed: "shortlist", or the paper's "greedy".
        training: The random seed, a fixed L2 coefficient, and the refit's epochs, batch size and learning rate.

    Returns:
        The model and the history of its steps.

    Raises:
        ValueError: If two fields use the same index, or the row weights of a split are invalid or all 0.
    """
    training = training or TrainingConfig()
    train, valid = train.normalize_weights(), valid.normalize_weights()
    booster = Booster(train, valid, FieldLayout(fields), get_labelled_task(task), dim, training)
    steps = run_boosting(booster, SELECTORS[selector])
    model = booster.build_model(rows)
    l2 = np.mean([term.l2 for term in booster.terms] or [0]) / len(train.labels)
    return BoostingResult(model, steps, bool(booster.terms) and refit_model(model, train, valid, float(l2), training))


def run_boosting(booster: "Booster", selector: Selector) -> list[BoostingStep]:
    """Runs `booster` with `selector` until early stopping, and returns all steps.

    It stops when the last `EARLY_STOPPING_ROUNDS` steps together bring no significant improvement, or after
    `MAX_STEPS`. It removes the terms after the last significant improvement from `booster`.
    """
    steps: list[BoostingStep] = []
    best_step_count, best_term_count, best_losses = 0, 0, booster.compute_validation_losses()
    with tqdm(
        booster.iterate_steps(selector), desc="boosting", unit=" steps", leave=False, disable=None
    ) as progress_bar:
        for step in progress_bar:
            steps.append(step)
            progress_bar.set_postfix_str(f"validation loss {step.loss:.4f}")
            losses = booster.compute_validation_losses()
            gains = best_losses - losses
            is_significant = gains.mean() > MIN_Z_SCORE * gains.std() / math.sqrt(len(gains))
            if is_significant and gains.mean() >= MIN_RELATIVE_IMPROVEMENT * step.loss:
                best_step_count, best_term_count, best_losses = len(steps), len(booster.terms), losses
            if len(steps) - best_step_count == EARLY_STOPPING_ROUNDS or len(steps) == MAX_STEPS:
                break
    del booster.terms[best_term_count:]
    return [replace(step, kept=index < best_step_count and step.gain > 0) for index, step in enumerate(steps)]


class Booster:
    """The state of boosting: all rows in memory, training rows first, and their logits under the current terms.

    The constructor fits the linear model from which boosting starts.

    Args:
        train: The training rows, whose weights must have a mean of 1.
        valid: The validation rows, likewise.
        layout: The fields of the rows.
        task: Defines the loss.
        rank: The rank of each term.
        training: The random seed, and optionally a fixed L2 coefficient.
    """

    center: float
    scale: float
    logits: tf.Tensor

    def __init__(
        self, train: Rows, valid: Rows, layout: FieldLayout, task: LabelledTask, rank: int, training: TrainingConfig
    ) -> None:
        self.layout, self.task, self.rank = layout, task, rank
        self.train_count = len(train.labels)
        self.train_indices = np.arange(self.train_count)
        self.valid_indices = self.train_count + np.arange(len(valid.labels))
        self.fields = split_fields([train, valid], layout)
        self.fitter = TermFitter(task, rank)
        self.rng = np.random.default_rng(training.seed)
        self.fixed_l2 = None if training.l2 is None else max(training.l2 * self.train_count, 1e-3)

        labels = np.concatenate([train.labels, valid.labels]).astype(float)
        _, mean, variance = train.compute_label_moments()
        self.center, self.scale = task.compute_label_scaling(mean, variance)
        self.labels = tf.constant((labels - self.center) / self.scale, tf.float32)
        self.row_weights = tf.concat([train.weights_or_ones, valid.weights_or_ones], axis=0)
        self.terms: list[Term] = []
        self._fit_linear_model(task.compute_baseline_logit((mean - self.center) / self.scale))

    def iterate_steps(self, selector: Selector) -> Iterator[BoostingStep]:
        """Yields boosting steps until `selector` proposes no pair.

        A step adds its term if that lowers the validation loss, and otherwise excludes its pair from later steps.
        """
        excluded_pairs: set[Pair] = set()
        while True:
            start_time = time.perf_counter()
            sample_indices = self.rng.permutation(self.train_count)[:MAX_SAMPLE_ROWS]
            g, h = self.task.compute_derivatives(*self._gather_loss_inputs(sample_indices), ops=tf.math)
            sample = GradientSample(tf.stack([field.get_primary_codes(sample_indices) for field in self.fields]), g, h)
            candidates = selector(sample, excluded_pairs)
            if not candidates:
                return
            term = self._fit_best_term(candidates, sample_indices)

            previous_train_loss, previous_loss = self._compute_mean_losses(self.logits)
            logits = self.logits + self._evaluate_term(term, slice(None))
            train_loss, loss = self._compute_mean_losses(logits)
            if loss < previous_loss:
                self.logits = logits
                self.terms.append(term)
            else:
                excluded_pairs.add(term.pair)
            yield BoostingStep(
                term.pair,
                term.l2,
                loss=min(loss, previous_loss),
                gain=previous_loss - loss,
                train_gain=previous_train_loss - train_loss,
                greedy_gain=compute_greedy_gain(sample, term.pair) / 2 / len(sample_indices),
                seconds=time.perf_counter() - start_time,
            )

    def compute_validation_losses(self) -> np.ndarray:
        """Returns the weighted loss of each validation row."""
        losses = self.task.compute_losses(*self._gather_loss_inputs(self.valid_indices), ops=tf.math)
        return losses.numpy().astype(float)

    def build_model(self, rows: int) -> GBFM:
        """Returns a `GBFM` over `rows` input indices, with the linear weights and the current terms."""
        sizes = [field.category_count for field in self.fields]
        pairs = [term.pair for term in self.terms]
        model = GBFM(rows=rows, fields=self.layout.widths, sizes=sizes, pairs=pairs, dim=self.rank, task=self.task.name)
        category_codes = np.full(rows, -1, np.int32)
        for field in self.fields:
            category_codes[field.embedding_rows] = np.arange(field.category_count)
        model.index_remapper.levels.assign(category_codes)

        copies, block_offsets = model.index_remapper.copies, model.index_remapper.block_offsets
        table = np.zeros((block_offsets[-1], self.rank + 1), np.float32)
        blocks = np.split(table, block_offsets[1:-1])  # Views of `table`.
        for block_indices, term in zip(model.pair_outputs, self.terms, strict=True):
            for block_index, term_table in zip(block_indices, term.tables, strict=True):
                blocks[block_index][:] = term_table
        for field_index, weights in enumerate(self.linear_weights):
            blocks[copies.index(field_index)][:, -1:] += weights.numpy()
        model.embedding.table.assign(table)
        for weight, value in zip(model.score.weights, (self.bias, self.center, self.scale), strict=True):
            weight.assign(value)
        return model

    def _fit_best_term(self, candidates: Sequence[Pair], sample_indices: np.ndarray) -> Term:
        """Fits each candidate on the sample, tunes the L2 of the best on validation, and fits it on all rows."""
        default_l2 = self.fixed_l2 or (self.terms[-1].l2 if self.terms else INITIAL_L2)
        l2_by_pair = {term.pair: term.l2 for term in self.terms}
        logits, labels, row_weights = self._gather_loss_inputs(self.valid_indices)

        @cache
        def run_trial(pair: Pair, l2: float) -> tuple[float, Term]:
            """Fits the term of `pair` on the sample. Returns the validation loss with that term, and the term."""
            term = self._fit_term(pair, l2, sample_indices)
            trial_logits = logits + self._evaluate_term(term, self.valid_indices)
            return _compute_mean(self.task.compute_losses(trial_logits, labels, row_weights, tf.math)), term

        pair = min(candidates, key=lambda pair: run_trial(pair, l2_by_pair.get(pair, default_l2))[0])
        l2 = self._tune_l2(l2_by_pair.get(pair, default_l2), MIN_L2, lambda l2: run_trial(pair, l2)[0])
        if len(sample_indices) == self.train_count:
            return run_trial(pair, l2)[1]
        return self._fit_term(pair, l2, self.train_indices)

    def _fit_term(self, pair: Pair, l2: float, row_indices: np.ndarray) -> Term:
        """Fits the term of `pair` on the rows `row_indices`, and applies shrinkage."""
        larger, smaller = sorted(pair, key=lambda field: -self.fields[field].category_count)
        p, q = (FieldDesignMatrix.from_field(self.fields[field], row_indices) for field in (larger, smaller))
        category_counts = self.fields[larger].category_count, self.fields[smaller].category_count
        initial_tables = self.fitter.initialize_tables(category_counts, self.rng)
        u, v = self.fitter.fit_pair(p, q, initial_tables, *self._gather_loss_inputs(row_indices), l2)
        shrinkage = [math.sqrt(SHRINKAGE)] * self.rank + [SHRINKAGE]
        u, v = u * shrinkage, v * shrinkage
        return Term(pair, (u, v) if larger == pair[0] else (v, u), l2)

    def _fit_linear_model(self, initial_bias: float) -> None:
        """Fits the bias and the linear weights by Newton steps on one field at a time, and sets the logits."""
        train_designs = [FieldDesignMatrix.from_field(field, self.train_indices) for field in self.fields]
        valid_designs = [FieldDesignMatrix.from_field(field, self.valid_indices) for field in self.fields]
        targets = self.labels[: self.train_count], self.row_weights[: self.train_count]
        valid_targets = self.labels[self.train_count :], self.row_weights[self.train_count :]

        @cache
        def run_trial(l2: float) -> tuple[float, float, list[tf.Tensor], tf.Tensor]:
            """Fits the linear model with `l2`. Returns its validation loss, bias, weights and logits."""
            bias, logits = initial_bias, tf.fill([self.train_count], initial_bias)
            weights = [tf.zeros((field.category_count, 1)) for field in self.fields]
            for _ in range(LINEAR_SWEEP_COUNT):
                for index, design in enumerate(train_designs):
                    weights[index], logits = self.fitter.update_linear_weights(
                        design, weights[index], logits, *targets, l2
                    )
                g, h = self.task.compute_derivatives(logits, *targets, tf.math)
                bias_update = -_compute_mean(g) / _compute_mean(h)
                bias, logits = bias + bias_update, logits + bias_update
            valid_logits = bias + tf.add_n(
                [design.look_up_rows(table)[:, 0] for design, table in zip(valid_designs, weights, strict=True)]
            )
            loss = _compute_mean(self.task.compute_losses(valid_logits, *valid_targets, ops=tf.math))
            return loss, bias, weights, tf.concat([logits, valid_logits], axis=0)

        l2 = self._tune_l2(INITIAL_L2, MIN_LINEAR_L2, lambda l2: run_trial(l2)[0])
        _, self.bias, self.linear_weights, self.logits = run_trial(l2)

    def _tune_l2(self, initial_l2: float, min_l2: float, compute_loss: Callable[[float], float]) -> float:
        """Returns the fixed L2 coefficient, or else the result of a line search by factors of 2 from `initial_l2`."""
        if self.fixed_l2:
            return self.fixed_l2

        def compute_l2(exponent: int) -> float:
            return float(np.clip(initial_l2 * 2.0**exponent, min_l2, MAX_L2))

        max_steps, min_improvement = 8, MIN_RELATIVE_IMPROVEMENT / 20
        best_exponent = run_line_search(lambda exponent: compute_loss(compute_l2(exponent)), max_steps, min_improvement)
        return compute_l2(best_exponent)

    def _evaluate_term(self, term: Term, row_indices: np.ndarray | slice) -> tf.Tensor:
        """Returns what `term` adds to the logit of each of the rows `row_indices`."""
        p, q = (FieldDesignMatrix.from_field(self.fields[field], row_indices) for field in term.pair)
        return compute_term(p, q, *term.tables)

    def _gather_loss_inputs(self, row_indices: np.ndarray) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns the logits, labels and weights of the rows `row_indices`."""
        logits, labels = tf.gather(self.logits, row_indices), tf.gather(self.labels, row_indices)
        return logits, labels, tf.gather(self.row_weights, row_indices)

    def _compute_mean_losses(self, logits: tf.Tensor) -> tuple[float, float]:
        """Returns the training loss and the validation loss, given the `logits` of all rows."""
        losses = self.task.compute_losses(logits, self.labels, self.row_weights, ops=tf.math)
        return _compute_mean(losses[: self.train_count]), _compute_mean(losses[self.train_count :])


def _compute_mean(values: tf.Tensor) -> float:
    """Returns the mean, accumulated in float64."""
    return float(values.numpy().mean(dtype=float))
