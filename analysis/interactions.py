"""Compares the pairs of fields that GBFM selects with the most important interactions of an FM."""

from typing import Any

import numpy as np

from fmzoo.analysis.metrics import compute_metrics
from fmzoo.analysis.pair_importance import FieldPairs, ValuePair, rank_field_pairs, rank_value_pairs
from fmzoo.core.tasks import LabelledTask
from fmzoo.models import FieldModel
from fmzoo.models.gbfm.boosting import BoostingResult, BoostingStep, describe_steps
from fmzoo.models.training.dataset import SHUFFLE_BUFFER_ENTRIES
from fmzoo.models.training.rows import Rows
from fmzoo.transform.graph import TransformGraph

VALUE_PAIR_COUNT = 15
MAX_CONSECUTIVE_K = 10  # The curves have every k up to this. Beyond it, `top_k` has log-spaced ones.
LOG_SPACED_K_COUNT = 15
RANDOM_ORDER_COUNT = 5


def analyze_interactions(
    fm: FieldModel,
    shortlist: BoostingResult,
    greedy: BoostingResult,
    train: Rows,
    valid: Rows,
    transform: TransformGraph,
    seed: int,
) -> dict[str, Any]:
    """Ranks the FM's interactions, and compares them with the pairs that each GBFM selector chose.

    Args:
        fm: The trained FM.
        shortlist: GBFM, trained with the shortlist selector. Its key in the results is "gbfm".
        greedy: GBFM, trained with the paper's greedy selector.
        train: The encoded rows on which all three were trained.
        valid: The encoded validation rows.
        transform: The graph that encoded them, which gives the names of fields and values.
        seed: For the row samples and the random orders of pairs.

    Returns:
        The content of `interactions.json`.
    """
    task, rng = fm.objective.tasks[0], np.random.default_rng(seed)
    field_names = [field.name for field in transform.schema.fields]
    field_pairs = rank_field_pairs(fm, train, valid, rng)
    models = {"fm": fm, "gbfm": shortlist.model, "greedy": greedy.model}
    all_steps = {"gbfm": shortlist.steps, "greedy": greedy.steps}
    accepted_steps = {selector: [step for step in steps if step.kept] for selector, steps in all_steps.items()}
    return {
        "label": transform.schema.label,
        "columns": field_names,
        "metrics": {
            name: compute_metrics(task, valid.labels, _compute_scores(model, valid), valid.weights)
            for name, model in models.items()
        },
        **{selector: describe_steps(steps, field_names) for selector, steps in accepted_steps.items()},
        "steps": {selector: describe_steps(steps, field_names) for selector, steps in all_steps.items()},
        "fm": _describe_field_pairs(field_pairs, field_names),
        "values": _describe_value_pairs(rank_value_pairs(fm, train, VALUE_PAIR_COUNT), transform),
        "top_k": _compute_top_k_curve(field_pairs, task, rng),
        "overlap": _compute_overlap_curve(field_pairs, accepted_steps),
    }


def _compute_scores(model: FieldModel, rows: Rows) -> np.ndarray:
    """Scores `rows` in batches, to bound the memory of the activations."""
    batch_size = max(SHUFFLE_BUFFER_ENTRIES // 64 // rows.indices.shape[1], 1)
    batches = (rows.take(slice(start, start + batch_size)) for start in range(0, len(rows.labels), batch_size))
    scorer = model.build_scorer()
    return np.hstack([scorer({"indices": batch.indices, "values": batch.values})["score"][:, 0] for batch in batches])


def _describe_field_pairs(field_pairs: FieldPairs, field_names: list[str]) -> list[dict[str, Any]]:
    """Returns each pair's fraction of the total variance, without ("share") and with ("plain_share") main effects."""
    fractions, raw_fractions = (
        variances / (variances.sum() or 1) for variances in (field_pairs.variances, field_pairs.raw_variances)
    )
    return [
        {"pair": [field_names[index] for index in pair], "share": float(fraction), "plain_share": float(raw_fraction)}
        for pair, fraction, raw_fraction in zip(field_pairs.pairs, fractions, raw_fractions, strict=True)
    ]


def _describe_value_pairs(value_pairs: list[ValuePair], transform: TransformGraph) -> list[dict[str, Any]]:
    """Returns `value_pairs` with field names and values in place of embedding rows."""
    descriptions = transform.describe_indices([row for pair in value_pairs for row in pair.embedding_rows])
    return [
        {
            "pair": [descriptions[row][0] for row in pair.embedding_rows],
            "values": [descriptions[row][1] for row in pair.embedding_rows],
            "product": pair.dot_product,
            "rows": pair.cooccurrence_count,
        }
        for pair in value_pairs
    ]


def _compute_top_k_curve(
    field_pairs: FieldPairs, task: LabelledTask, rng: np.random.Generator
) -> list[dict[str, float]]:
    """Returns the FM's main metric with only its top k interactions, and the mean with k random ones."""
    pair_count = len(field_pairs.pairs)
    log_spaced_k = np.geomspace(1, pair_count, LOG_SPACED_K_COUNT).round().astype(int).tolist()
    k_values = sorted({*range(min(pair_count, MAX_CONSECUTIVE_K) + 1), *log_spaced_k})

    def evaluate_order(order: np.ndarray) -> list[float]:
        return [
            compute_metrics(task, field_pairs.labels, scores, field_pairs.weights)[task.main_metric]
            for scores in field_pairs.compute_cumulative_scores(order)[k_values]
        ]

    random_curve = np.mean([evaluate_order(rng.permutation(pair_count)) for _ in range(RANDOM_ORDER_COUNT)], axis=0)
    points = zip(k_values, evaluate_order(np.arange(pair_count)), random_curve.tolist(), strict=True)
    return [{"k": k, "top": top_metric, "random": random_metric} for k, top_metric, random_metric in points]


def _compute_overlap_curve(
    field_pairs: FieldPairs, accepted_steps: dict[str, list[BoostingStep]]
) -> list[dict[str, float]]:
    """Counts the FM's top k pairs among each selector's first k distinct pairs, and the count expected by chance."""
    ranked_pairs = field_pairs.pairs
    selected_pairs = {
        selector: list(dict.fromkeys(step.pair for step in steps)) for selector, steps in accepted_steps.items()
    }
    return [
        {"k": k, "chance": k * k / len(ranked_pairs)}
        | {selector: len(set(ranked_pairs[:k]) & set(pairs[:k])) for selector, pairs in selected_pairs.items()}
        for k in range(1, min(MAX_CONSECUTIVE_K, len(ranked_pairs)) + 1)
    ]
