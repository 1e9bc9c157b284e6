"""`RankingValidator`: ranks the catalog for the encoded validation events, without an export."""

import numpy as np
from scipy.sparse import csr_array, vstack

from fmzoo.core.ranking import build_product_scorer, compute_query_metric, rank_events, sample_users
from fmzoo.models import TwoTower
from fmzoo.models.retrieval.catalog import EncodedCatalog
from fmzoo.models.training.dataset import ShardedDataset
from fmzoo.models.training.rows import Rows

MIN_EVENTS, MAX_EVENTS, MAX_SCORES = 2000, 100_000, 2**29  # The last is for events times items.
MAX_SEQUENCE_EVENTS = 20_000


class RankingValidator:
    """Scores a sample of the validation events whose size bounds the cost of ranking the catalog.

    Attributes:
        event_count: The number of events in the sample, without repeats, and without seen items unless they count.
    """

    def __init__(self, catalog: EncodedCatalog, valid: ShardedDataset) -> None:
        self.catalog, schema = catalog, catalog.schema
        user_count, item_count = catalog.trained_weights.shape
        # The last row is for an unknown user.
        self.excluded = csr_array(vstack([catalog.trained_weights, csr_array((1, item_count))]))
        if schema.include_seen:
            self.excluded = csr_array((user_count + 1, item_count))
        rows = valid.sample_shards(MAX_EVENTS).load()
        users, items = catalog.find_events(rows)
        is_seen = (self.excluded[users, items] != 0) | (self._find_recent_items(rows) == items[:, None]).any(axis=1)
        max_events = max(MAX_SCORES // item_count, MIN_EVENTS)
        if schema.layout.sequences:  # Each event is a query.
            users, max_events = np.arange(len(users)), min(max_events, MAX_SEQUENCE_EVENTS)
        rows = rows.take(((items < 0) | ~is_seen) & sample_users(users, max_events))
        users, items = catalog.find_events(rows)

        is_context = np.ones(rows.indices.shape[1], bool)
        for field_index in schema.get_field_indices(schema.item):
            is_context[schema.layout.get_slice(field_index)] = False
        contexts = np.hstack([rows.indices[:, is_context], rows.values[:, is_context].view(np.int32)])
        _, query_rows, queries = np.unique(contexts, axis=0, return_index=True, return_inverse=True)
        self.query_rows, self.query_users = rows.take(query_rows), users[query_rows]
        _, events = np.unique(queries.ravel() * (item_count + 1) + items + 1, return_index=True)
        self.queries, self.items, self.event_count = queries.ravel()[events], items[events], len(events)
        self.event_weights = rows.weights_or_ones[events]

    def compute_ranks(self, model: TwoTower, table: np.ndarray, k: int) -> np.ndarray:
        """Returns each event's rank under `model` with the embedding `table`, to which the history has been added."""

        def run_tower(rows: Rows, field_indices: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
            segment_layout, source_indices = model.layout.split_sequences(model.pooling_class.get_segment_widths)
            slices = [
                segment_layout.get_slice(index)
                for index, source in enumerate(source_indices)
                if source in field_indices
            ]
            if not (model.pooling and (layout := model.layout.select_fields(field_indices)).sequences):
                sums = _sum_entries(rows, slices, table)
                return np.asarray(model.pool_tower(sums[:, None, :-1])), sums[:, -1]
            sums = np.stack([_sum_entries(rows, [part], table) for part in slices], axis=1)
            weights, vectors = model.pooling.pool_fields(sums[..., -1], sums[..., :-1], layout)
            return np.asarray(model.pool_tower(vectors)), np.sum(weights, axis=1)

        query_vectors, _ = run_tower(self.query_rows, model.towers[0])
        query_vectors = np.pad(query_vectors, [(0, 0), (0, 1)], constant_values=1)
        return self._rank_events(query_vectors, np.column_stack(run_tower(self.catalog.items, model.towers[1])), k)

    def compute_popularity_ranks(self, k: int) -> np.ndarray:
        """Returns each event's rank in the catalog's order, which is by popularity."""
        item_scores = -np.arange(self.excluded.shape[1], dtype=np.float32)[:, None]
        return self._rank_events(np.ones((len(self.query_users), 1), np.float32), item_scores, k)

    def compute_metric(self, metric: str, ranks: np.ndarray) -> float:
        """Returns the weighted mean of `metric` over the queries, or NaN if there are none."""
        if not self.event_count:
            return np.nan
        query_weights = np.bincount(self.queries, self.event_weights) / np.bincount(self.queries)
        return float(np.average(compute_query_metric(metric, ranks, self.queries), weights=query_weights))

    def _rank_events(self, query_vectors: np.ndarray, item_vectors: np.ndarray, k: int) -> np.ndarray:
        recent_items = self._find_recent_items(self.query_rows)
        coordinates = np.nonzero(recent_items >= 0)[0], recent_items[recent_items >= 0]
        recent = csr_array((np.ones(len(coordinates[0]), bool), coordinates), (len(recent_items), len(item_vectors)))
        scorer = build_product_scorer(query_vectors, item_vectors, recent)
        return rank_events(scorer, self.excluded, self.query_users, self.queries, self.items, k).ranks

    def _find_recent_items(self, rows: Rows) -> np.ndarray:
        """Returns the items of each row's history that count as seen. It may have held-out events."""
        return self.catalog.find_history_items(rows)[:, : 0 if self.catalog.schema.include_seen else None]


def _sum_entries(rows: Rows, slices: list[slice], table: np.ndarray) -> np.ndarray:
    """Returns each row's weighted sum of the `table` rows of its entries in `slices`."""
    indices, values = (np.hstack([array[:, part] for part in slices]) for array in (rows.indices, rows.values))
    row_starts = indices.shape[1] * np.arange(len(indices) + 1)
    return csr_array((values.ravel(), indices.ravel(), row_starts), (len(indices), len(table))) @ table
