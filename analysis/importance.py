"""Permutation importance: how much the main metric degrades when one column's values are shuffled."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from fmzoo.analysis.metrics import ScoredExamples, compute_metric_with_influence
from fmzoo.core.schema import Column, FeatureSchema
from fmzoo.core.tasks import get_metric, get_task
from fmzoo.serving import signature_names
from fmzoo.tables.batching import THREAD_COUNT, combine_batches, get_labels, select_labelled_rows, to_arrays

if TYPE_CHECKING:
    from fmzoo.serving.saved_model import SavedModel

Scorer = Callable[[Mapping[str, np.ndarray]], np.ndarray]  # From each column's values to the scores of the metrics.

MIN_ROWS, MAX_REPEATS = 100, 5
BATCH_VALUES = 2**16  # Rows times columns in a call of the model. The activations of more rows leave the CPU cache.
SCREENING_VALUES, MIN_SCREENING_ROWS, MAX_SCREENING_ROWS = 2**21, 8, 128  # The rows are for each column.
MAX_SAMPLE_VALUES = 2**22  # Rows times columns, in the sample from which the scored rows are selected.


class Budget(NamedTuple):
    """Limits on the total that is scored: the `rows`, and the `values`, which are rows times the model's inputs.

    Of a table with more than `columns`, only as many are measured: those to which the scores are most sensitive.
    """

    rows: int
    values: int
    columns: int | None = None


DEFAULT_BUDGET, REPORT_BUDGET = Budget(2**20, 2**26), Budget(2**15, 3_000_000, 20)


class ColumnImportance(NamedTuple):
    """The drop in the AUC, or the rise in the RMSE, when `column` is shuffled."""

    column: str
    importance: float
    standard_error: float


class Importances(NamedTuple):
    """The result of `compute_importances`.

    Attributes:
        metric: The name of the task's main metric.
        value: That metric on the scored rows, before any permutation.
        row_count: The number of those rows.
        repeat_count: The number of permutations of each column.
        input_count: The number of columns that the model reads.
        columns: The most important first. An alias is left out, since the model reads only its key.
    """

    metric: str
    value: float
    row_count: int
    repeat_count: int
    input_count: int
    columns: list[ColumnImportance]


def compute_importances(
    score_rows: Scorer,
    batches: Iterable[pa.RecordBatch],
    schema: FeatureSchema,
    *,
    budget: Budget = DEFAULT_BUDGET,
    max_rows: int | None = None,
    repeat_count: int | None = None,
    seed: int = 0,
) -> Importances | None:
    """Shuffles each column in turn, on a random sample of `batches`.

    Args:
        score_rows: The model. It is called from several threads.
        batches: Labelled rows, with any weight column of `schema`. Rows of weight 0 are left out.
        schema: It has one label. Rows that lack it are left out.
        budget: Determines the defaults of the next two. It is spent on rows first, which reduce the error more.
        max_rows: The maximum number of rows to score.
        repeat_count: The number of permutations of each column.
        seed: Of the sample and the permutations.

    Returns:
        None if the metric is undefined: without rows, or with one class.
    """
    task, rng = get_task(schema.task), np.random.default_rng(seed)
    metric, columns = task.main_metric, [column for column in schema.columns if column.name not in schema.aliases]
    input_count, measured_count = len(columns), min(len(columns), budget.columns or len(columns))
    column_row_count = min(budget.rows, budget.values // input_count) // measured_count
    max_rows = max_rows or max(column_row_count // (repeat_count or 1), MIN_ROWS)
    weighted_batches = (select_labelled_rows(batch, schema) for batch in batches)
    sample = sample_rows(weighted_batches, max(max_rows, MAX_SAMPLE_VALUES // input_count), rng)
    if sample is None:
        return None
    order = _interleave_classes(get_labels(sample, schema)) if task.is_binary else np.arange(len(sample))
    row_indices = order[:max_rows]
    rows = sample.take(row_indices)
    inputs = to_arrays(rows, schema.columns)
    examples = ScoredExamples.from_batch(rows, score_rows(inputs).astype(float), schema)
    value, influences = compute_metric_with_influence(metric, examples)
    if math.isnan(value):
        return None
    repeat_count = repeat_count or int(np.clip(column_row_count // len(rows), 1, MAX_REPEATS))
    # The new values come from the whole sample, whose classes have their true proportions.
    source_indices = np.stack([rng.permutation(len(sample))[: len(rows)] for _ in range(repeat_count)])

    def measure_column(column: Column) -> ColumnImportance:
        changes, influence_changes = [], []
        for indices in source_indices:
            scores = score_rows(inputs | _take_column(sample, column, indices))
            new_value, new_influences = compute_metric_with_influence(metric, examples._replace(scores=scores))
            changes.append(get_metric(metric).direction * (value - new_value))
            influence_changes.append(new_influences - influences)
        error = _estimate_standard_error(np.stack(influence_changes) / repeat_count, row_indices, source_indices)
        return ColumnImportance(column.name, float(np.mean(changes)), error)

    if measured_count < input_count:
        sensitivities = _compute_sensitivities(score_rows, sample, schema.columns, row_indices, source_indices[0])
        columns = sorted(columns, key=lambda column: -sensitivities[column.index])[:measured_count]
    with ThreadPoolExecutor(THREAD_COUNT) as executor:  # Feeding a graph keeps only one core busy.
        results = executor.map(measure_column, columns)
        progress_bar = tqdm(results, "importance", len(columns), leave=False, unit=" columns", delay=1, disable=None)
        ranking = sorted(progress_bar, key=lambda result: -result.importance)
    return Importances(metric, value, len(rows), repeat_count, input_count, ranking)


def compute_report_importances(
    model: "SavedModel", batches: Iterable[pa.RecordBatch], schema: FeatureSchema
) -> dict[str, Any] | None:
    """Returns the fields of `Importances` within `REPORT_BUDGET`, or None in retrieval and for too many columns."""
    if not schema.has_labels or MIN_SCREENING_ROWS * len(schema.columns) ** 2 > SCREENING_VALUES:
        return None
    importances = compute_importances(build_scorer(model, schema), batches, schema, budget=REPORT_BUDGET)
    return importances._asdict() if importances else None


def build_scorer(model: "SavedModel", schema: FeatureSchema) -> Scorer:
    """Returns the `Scorer` of `model` for `schema.label`. It takes arrays, so that each column is converted once."""
    batch_size = math.ceil(BATCH_VALUES / len(model.schema.columns))
    # Loading has already run this signature. Another one's first run would take half a second.
    signature_name = (
        signature_names.DIAGNOSE if signature_names.DIAGNOSE in model.signatures else signature_names.DEFAULT
    )

    def score_rows(inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        slices = (
            {name: values[start : start + batch_size] for name, values in inputs.items()}
            for start in range(0, len(next(iter(inputs.values()))), batch_size)
        )
        return np.concatenate(
            [model.select_scores(model.run(arrays, signature_name), schema) for arrays in slices], dtype=float
        )

    return score_rows


def sample_rows(batches: Iterable[pa.RecordBatch], size: int, rng: np.random.Generator) -> pa.RecordBatch | None:
    """Returns a uniform sample of at most `size` rows in random order, or None if there are no rows.

    It is a reservoir of the rows with the lowest random keys, and holds about twice `size` rows at most.
    """
    candidates, keys, threshold = list[pa.RecordBatch](), np.empty(0), 1.0

    def select_lowest_keys() -> tuple[pa.RecordBatch, np.ndarray]:
        indices = np.argsort(keys)[:size]
        return combine_batches(candidates).take(indices), keys[indices]

    for batch in batches:
        batch_keys = rng.random(len(batch))
        candidates.append(batch.filter(batch_keys < threshold))
        keys = np.append(keys, batch_keys[batch_keys < threshold])
        if len(keys) > 2 * size:
            reservoir, keys = select_lowest_keys()
            candidates, threshold = [reservoir], keys[-1]
    return select_lowest_keys()[0] if len(keys) else None


def _take_column(sample: pa.RecordBatch, column: Column, indices: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the model's input `column` for the rows `indices` of `sample`."""
    return to_arrays(pa.record_batch([sample[column.name].take(indices)], [column.name]), [column])


def _compute_sensitivities(
    score_rows: Scorer,
    sample: pa.RecordBatch,
    columns: Sequence[Column],
    row_indices: np.ndarray,
    source_indices: np.ndarray,
) -> np.ndarray:
    """Returns, for each column, the mean squared change in the score when it takes the values of `source_indices`.

    Without the labels' noise a few rows suffice, so all columns share one batch, with a block of rows for each.
    """
    row_count = np.clip(SCREENING_VALUES // len(columns) ** 2, MIN_SCREENING_ROWS, MAX_SCREENING_ROWS)
    inputs = dict[str, np.ndarray]()
    for block_index, column in enumerate(columns):
        indices = np.tile(row_indices[:row_count], (len(columns) + 1, 1))  # The last block stays unchanged.
        indices[block_index] = source_indices[:row_count]
        inputs |= _take_column(sample, column, indices.ravel())
    scores = score_rows(inputs).reshape(len(columns) + 1, -1)
    return np.mean((scores[:-1] - scores[-1]) ** 2, axis=1)


def _interleave_classes(labels: np.ndarray) -> np.ndarray:
    """Returns an order of the rows in which the classes alternate while both last.

    The AUC does not depend on the classes' proportions, and its error is lowest when they are equal.
    """
    index_in_class = np.where(labels == 1, np.cumsum(labels == 1), np.cumsum(labels != 1))
    return np.argsort(index_in_class, kind="stable")


def _estimate_standard_error(terms: np.ndarray, row_indices: np.ndarray, source_indices: np.ndarray) -> float:
    """Returns the standard error of a sum of centered `terms`, whose shape is `(repeats, rows)`.

    A term depends on two rows of the sample: the one that is scored, and the source of its new value. Terms that share
    a row are correlated, so this is the dyadic-robust estimator. Its lower bound is the variance without that
    correlation, since it could be negative.
    """
    indices = np.append(np.broadcast_to(row_indices, terms.shape), source_indices)
    row_totals, independent_variance = np.bincount(indices, np.append(terms, terms)), np.sum(terms**2)
    return math.sqrt(max(np.sum(row_totals**2) - independent_variance, independent_variance))
