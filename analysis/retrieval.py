"""Exact top-k retrieval: scores every candidate item for each user, and selects the best."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fmzoo.analysis.candidates import Candidates
from fmzoo.analysis.metrics import NUMPY_OPS
from fmzoo.core.ranking import BLOCK_SCORES, exclude_entries, select_top_k
from fmzoo.core.tasks import get_task
from fmzoo.serving import signature_names
from fmzoo.serving.saved_model import SCORING_BATCH_SIZE, SavedModel
from fmzoo.serving.signature_caller import rank_in_tiles
from fmzoo.tables.batching import to_arrays
from fmzoo.tables.catalog import Catalog

Scorer = Callable[[pa.RecordBatch], np.ndarray]  # Maps a batch of users to scores of shape `(users, items)`.


def recommend_items(
    model: SavedModel, candidates: Candidates, top: int, catalog: Catalog | None, label: str
) -> Iterator[pa.Table]:
    """Yields tables of the `top` items that `model` scores highest in `label` for each user of `candidates`.

    The columns are the user's key, `rank`, the item's key and `prediction`. Excluded pairs are skipped, as are
    the seen items of any `catalog`. Of tied items the one listed first wins. The first table is empty, so that there
    is a header even without users.
    """
    has_towers = signature_names.CANDIDATE_TOWER in model.signatures
    score_users = (
        _build_two_tower_scorer(model, candidates) if has_towers else _build_ranking_scorer(model, candidates, label)
    )
    exclude_seen_items = _build_seen_item_filter(catalog, candidates) if catalog else None
    header = [candidates.users.key, "rank", candidates.items.key, "prediction"]
    column_types = [pa.string(), pa.int64(), pa.string(), pa.float32()]
    yield pa.table([pa.array([], column_type) for column_type in column_types], header)

    task = get_task(model.schema.label_schemas[model.schema.label_names.index(label)].task)
    item_count = len(candidates.item_rows)
    batch_size = int(np.clip(BLOCK_SCORES // item_count, 1, SCORING_BATCH_SIZE))
    for users, user_keys, excluded_items in candidates.iterate_user_batches(batch_size):
        scores = score_users(users)
        scores[pc.list_parent_indices(excluded_items).to_numpy(), excluded_items.flatten().to_numpy()] = -np.inf
        if exclude_seen_items:
            exclude_seen_items(scores, users)
        user_indices, ranks, item_indices = select_top_k(scores, min(top, item_count))
        predictions = task.compute_predictions(scores[user_indices, item_indices], NUMPY_OPS)
        if prediction_range := model.metadata.prediction_ranges.get(label):
            predictions = predictions.clip(*prediction_range)
        columns = [user_keys.take(user_indices), ranks + 1, candidates.item_keys.take(item_indices), predictions]
        yield pa.table(columns, header)


def _build_two_tower_scorer(model: SavedModel, candidates: Candidates) -> Scorer:
    """Returns a scorer that is one matrix product."""
    item_matrix = model.run_tower(candidates.item_rows, signature_names.CANDIDATE_TOWER).T
    return lambda users: model.run_tower(users, signature_names.QUERY_TOWER) @ item_matrix


def _build_ranking_scorer(model: SavedModel, candidates: Candidates, label: str) -> Scorer:
    """Returns a scorer that runs the `rank` signature."""
    item_arrays = to_arrays(candidates.item_rows, candidates.items.columns)
    return lambda users: rank_in_tiles(
        lambda inputs: model.run(inputs, signature_names.RANK)[model.schema.get_output_key("score", label)],
        to_arrays(users, candidates.users.columns),
        item_arrays,
    )


def _build_seen_item_filter(catalog: Catalog, candidates: Candidates) -> Callable[[np.ndarray, pa.RecordBatch], None]:
    """Returns a function that sets the scores of a batch of users' seen items to minus infinity, in place."""
    schema, seen = catalog.schema, catalog.seen_items
    catalog_indices = catalog.item_index.find_indices(candidates.item_rows[schema.item_key])
    weights = seen.weights.copy()
    weights.resize(*np.add(weights.shape, 1))  # The index -1, of a new user or item, then has no entries.
    seen_candidates = weights[:, catalog_indices]

    def exclude_seen_items(scores: np.ndarray, users: pa.RecordBatch) -> None:
        exclude_entries(scores, seen_candidates[seen.users.find_indices(users[schema.user_key])])
        if schema.history:
            exclude_entries(scores, catalog.mark_history_items(users)[:, catalog_indices])

    return exclude_seen_items
