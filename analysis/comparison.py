"""Measures a trained model's validation metrics, size and latency, for `fmzoo compare` and `fmzoo tune`."""

import statistics
import timeit
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from fmzoo.analysis.metrics import ScoredExamples, compute_metrics
from fmzoo.core.codes import list_code_columns
from fmzoo.core.tasks import DEFAULT_TOP, RETRIEVAL, get_task
from fmzoo.models import FieldModel, TwoTower
from fmzoo.models.retrieval.validation import RankingValidator
from fmzoo.models.training.rows import Rows
from fmzoo.models.training.trainer import TrainingInputs
from fmzoo.serving.metadata import PredictionRanges

Features = dict[str, np.ndarray]  # A model's inputs, by name.

LATENCY_BATCH_SIZE, LATENCY_REPEAT_COUNT = 1000, 15


def benchmark_model(
    model: FieldModel, inputs: TrainingInputs, prediction_ranges: PredictionRanges, seconds: float
) -> dict[str, float]:
    """Evaluates `model`, and measures its cost.

    Args:
        model: A trained model.
        inputs: Its encoded splits.
        prediction_ranges: The rating scales to which serving clips the predictions.
        seconds: The training time, which is copied to the result.

    Returns:
        The result of `compute_metrics`, with "seconds", "megabytes" (the size of the float32 weights) and
        "milliseconds" (the median time to score `LATENCY_BATCH_SIZE` rows).
    """
    compute_scores, (rows, features) = _build_score_function(model), next(_load_validation_shards(model, inputs))
    timed_features = {name: array[np.arange(LATENCY_BATCH_SIZE) % len(rows.labels)] for name, array in features.items()}
    latencies = timeit.repeat(lambda: compute_scores(timed_features), number=1, repeat=LATENCY_REPEAT_COUNT)
    return compute_validation_metrics(model, inputs, prediction_ranges) | {
        "seconds": seconds,
        "megabytes": 4 * model.count_params() / 1e6,
        "milliseconds": 1000 * statistics.median(latencies),
    }


def compute_validation_metrics(
    model: FieldModel, inputs: TrainingInputs, prediction_ranges: PredictionRanges
) -> dict[str, float]:
    """Returns the first label's metrics on `inputs.valid`, and the number of "rows". See `benchmark_model`."""
    if isinstance(model, TwoTower) and inputs.catalog:
        validator = RankingValidator(inputs.catalog, inputs.valid)
        return _compute_ranking_metrics(
            validator, validator.compute_ranks(model, model.embedding.table.numpy(), DEFAULT_TOP)
        )
    compute_scores, schema, batches = _build_score_function(model), inputs.schema, []
    for rows, features in _load_validation_shards(model, inputs):
        targets, scores = rows.labels.reshape(len(rows.labels), -1), compute_scores(features).numpy()
        labels, scores = (targets.argmax(axis=1), scores) if schema.classes else (targets[:, 0], scores[:, 0])
        batches.append(ScoredExamples(labels, scores, rows.weights_or_ones).take(~np.isnan(labels)))
    examples = ScoredExamples.concatenate(batches)
    if prediction_range := prediction_ranges.get(schema.label):
        examples = examples._replace(scores=examples.scores.clip(*prediction_range))
    return compute_metrics(get_task(schema.task), *examples)


def benchmark_popularity(inputs: TrainingInputs) -> dict[str, float]:
    """Returns the row of `benchmark_model` for retrieval's baseline, which has no cost."""
    assert inputs.catalog
    validator = RankingValidator(inputs.catalog, inputs.valid)
    metrics = _compute_ranking_metrics(validator, validator.compute_popularity_ranks(DEFAULT_TOP))
    return metrics | dict.fromkeys(["seconds", "megabytes", "milliseconds"], 0.0)


def _load_validation_shards(model: FieldModel, inputs: TrainingInputs) -> Iterator[tuple[Rows, Features]]:
    """Yields each shard's rows, and the inputs of `model` for them, which for target statistics include the codes."""
    start = len(inputs.train)  # In `inputs.codes`, the validation rows follow the training rows.
    for shard in inputs.valid.shards:
        rows = shard.load()
        features = {"indices": rows.indices, "values": rows.values}
        if model.statistics and inputs.codes:
            columns = range(len(list_code_columns(inputs.schema)))
            features["codes"] = np.column_stack(
                [inputs.codes.read_rows(index, start, shard.row_count) for index in columns]
            )
        yield rows, features
        start += shard.row_count


def _build_score_function(model: FieldModel) -> Callable[[Features], tf.Tensor]:
    """Returns a graph function from encoded rows to their logits."""
    scorer = model.build_scorer()

    @tf.function(reduce_retracing=True, autograph=False)
    def compute_scores(features: Features) -> tf.Tensor:
        return scorer(features)["score"]

    return compute_scores


def _compute_ranking_metrics(validator: RankingValidator, ranks: np.ndarray) -> dict[str, float]:
    return {name: validator.compute_metric(name, ranks) for name in RETRIEVAL.metrics} | {"rows": len(ranks)}
