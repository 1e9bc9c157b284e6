"""Scores a model's labelled rows, or ranks its catalog for events, as the examples that metrics are computed on."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array, vstack

from fmzoo.analysis.metrics import ScoredExamples, compute_metrics
from fmzoo.core.ranking import Ranking, build_product_scorer, rank_events
from fmzoo.core.schema import CONTEXT, FeatureSchema
from fmzoo.core.tasks import RETRIEVAL
from fmzoo.serving import signature_names
from fmzoo.serving.saved_model import SavedModel
from fmzoo.tables.batching import get_weights
from fmzoo.tables.casts import GROUP_COLUMN
from fmzoo.tables.catalog import Catalog
from fmzoo.tables.keys import format_keys


def collect_scored_examples(
    model: SavedModel,
    scored_batches: Iterable[tuple[pa.RecordBatch, Mapping[str, np.ndarray]]],
    schema: FeatureSchema,
    catalog: Catalog,
) -> dict[str, ScoredExamples]:
    """Joins labelled batches and the model's outputs for them, with their groups and their items' mean labels.

    Returns:
        For each label of `schema`, the rows that have it.
    """
    group_column = None if schema.classes else GROUP_COLUMN if schema.group else schema.user_key
    has_item_means = catalog.has_items and not model.schema.output_names
    batches, group_keys, item_means = [], [], [np.empty(0)]
    for batch, outputs in scored_batches:
        batches.append(
            [
                ScoredExamples.from_batch(batch, model.select_scores(outputs, label_schema), label_schema)
                for label_schema in schema.label_schemas
            ]
        )
        if group_column:
            group_keys.append(format_keys(batch[group_column]))
            if has_item_means:
                item_means.append(catalog.item_means[catalog.item_index.find_indices(batch[schema.item_key])])
    groups = pa.concat_arrays(group_keys).dictionary_encode().indices.fill_null(-1).to_numpy() if group_keys else None
    baseline_scores = np.concatenate(item_means) if group_keys and has_item_means else None
    examples_by_label = {}
    for index, label in enumerate(schema.label_names):
        examples = ScoredExamples.concatenate([label_batches[index] for label_batches in batches])
        examples = examples._replace(groups=groups, baseline_scores=baseline_scores)
        examples_by_label[label] = examples.take(~np.isnan(examples.labels)) if schema.other_labels else examples
    return examples_by_label


class RankedEvents(NamedTuple):
    """Events with their ranks under a model and under popularity, and the catalog coverage of both."""

    examples: ScoredExamples
    coverage: float
    baseline_coverage: float

    def compute_metrics(self, top: int) -> dict[str, Any]:
        """Returns the result of `compute_metrics`, with the coverages."""
        metrics = compute_metrics(RETRIEVAL, *self.examples, top=top)
        row_count, baseline = metrics.pop("rows"), metrics.pop("baseline") | {f"coverage@{top}": self.baseline_coverage}
        return metrics | {f"coverage@{top}": self.coverage, "rows": row_count, "baseline": baseline}


class EventRanker:
    """Ranks the whole catalog for each query, which is a distinct user and context among `events`.

    Args:
        events: Typed rows, with any weight column of `schema`.
        schema: With `include_seen`, seen items stay in the lists. Otherwise events with a seen item are left out.
        catalog: The items to rank, and the seen items.
        is_validation: Whether `events` may have been held out, so that only training events count as seen.

    Attributes:
        event_indices: The rows of `events` that are ranked. A query's repeats of an item count once.
    """

    def __init__(self, events: pa.RecordBatch, schema: FeatureSchema, catalog: Catalog, *, is_validation: bool) -> None:
        self.schema, self.catalog = schema, catalog
        seen = catalog.seen_items.trained_weights if is_validation else catalog.seen_items.weights
        seen = csr_array(seen.shape) if schema.include_seen else seen
        self.excluded = csr_array(vstack([seen, csr_array((1, seen.shape[1]))]))  # The last row is for a new user.
        users = catalog.seen_items.users.find_indices(events[schema.user_key])
        items, weights = catalog.item_index.find_indices(events[schema.item_key]), get_weights(events, schema)

        context = {column.name: events[column.name] for column in schema.get_group_columns(CONTEXT)}
        keys = pa.table(context | {name: format_keys(events[name]) for name in schema.key_names}).to_pandas()
        # The history of a validation event may have held-out events.
        recent_items = catalog.mark_history_items(events)
        recent_items = csr_array(recent_items.shape) if schema.include_seen else recent_items
        is_seen = (self.excluded[users, items] != 0) | (recent_items[np.arange(len(items)), items] != 0)
        is_relevant = (weights > 0) & ((items < 0) | ~is_seen)
        keys = keys[is_relevant].drop_duplicates().drop(columns=schema.item_key)
        self.event_indices = indices = keys.index.to_numpy()
        self.queries = keys.groupby(list(keys), sort=False, dropna=False).ngroup().to_numpy(int)
        query_indices = indices[np.unique(self.queries, return_index=True)[1]]
        self.query_rows, self.query_users = events.take(query_indices), users[query_indices]
        self.recent_items = recent_items[query_indices][:, :-1]
        self.items, self.weights = items[indices], weights[indices]

    def rank_events(self, model: SavedModel, top: int) -> RankedEvents:
        """Ranks the events by `model`, and by the catalog's order, which is popularity in training."""
        item_scores = -np.arange(len(self.catalog.items), dtype=np.float32)
        baseline = self._rank_by_product(np.ones((len(self.query_users), 1), np.float32), item_scores[:, None], top)
        ranking = self.rank_by_model(model, top)
        examples = ScoredExamples(np.ones(len(self.items)), ranking.ranks, self.weights, self.queries, baseline.ranks)
        return RankedEvents(examples, ranking.coverage, baseline.coverage)

    def rank_by_model(self, model: SavedModel, top: int) -> Ranking:
        """Returns the `Ranking` by `model`, which may have been trained with another catalog."""
        item_vectors = model.run_tower(self.catalog.items, signature_names.CANDIDATE_TOWER)
        if not len(self.query_rows):
            return self._rank_by_product(item_vectors[:0], item_vectors, top)
        query_vectors = model.run_tower(self.query_rows, signature_names.QUERY_TOWER)
        return self._rank_by_product(query_vectors, item_vectors, top)

    def _rank_by_product(self, query_vectors: np.ndarray, item_vectors: np.ndarray, top: int) -> Ranking:
        scorer = build_product_scorer(query_vectors, item_vectors, self.recent_items)
        return rank_events(scorer, self.excluded, self.query_users, self.queries, self.items, top)
