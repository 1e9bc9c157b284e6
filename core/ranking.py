"""Exact ranking of a catalog, and the metrics of the ranks. Both the hyperparameter search and evaluation use it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array

BLOCK_SCORES, MIN_BLOCK_QUERIES = 2**22, 32  # With fewer queries, a product is bound by reading the item vectors.


class Ranking(NamedTuple):
    """The result of `rank_events`.

    Attributes:
        ranks: Each event's position in its query's list, from 0, or infinity if its item is not in the catalog.
        coverage: The fraction of the catalog that is in the top k of some query.
    """

    ranks: np.ndarray
    coverage: float


def build_product_scorer(
    query_vectors: np.ndarray, item_vectors: np.ndarray, excluded: "csr_array | None" = None
) -> Callable[[slice], np.ndarray]:
    """Returns the `score_queries` of `rank_events` for the dot products of those rows.

    The stored entries of `excluded`, `(queries, items)`, get the score minus infinity.
    """

    def score_queries(queries: slice) -> np.ndarray:
        scores = query_vectors[queries] @ item_vectors.T
        if excluded is not None:
            exclude_entries(scores, excluded[queries.start : queries.start + len(scores)])
        return scores

    return score_queries


def rank_events(
    score_queries: Callable[[slice], np.ndarray],
    excluded: "csr_array",
    query_users: np.ndarray,
    queries: np.ndarray,
    items: np.ndarray,
    k: int,
) -> Ranking:
    """Ranks the whole catalog for each query, and finds the rank of each event's item.

    In the top `k`, a tie goes to the lower item index, as in a served list. Below it, an item ranks after its ties.

    Args:
        score_queries: Returns a new array of scores `(queries, items)` for a slice of the queries.
        excluded: `(users, items)`. Its stored entries are left out of the user's lists.
        query_users: Each query's row of `excluded`.
        queries: Each event's query index.
        items: Each event's item index, or -1 if it is not in the catalog.
        k: The cutoff of the metrics that will be computed.
    """
    item_count = excluded.shape[1]
    ranks, is_recommended = np.full(len(items), np.inf), np.zeros(item_count, bool)
    events = np.flatnonzero(items >= 0)
    events = events[np.argsort(queries[events], kind="stable")]
    event_queries, block_size = queries[events], max(BLOCK_SCORES // item_count, MIN_BLOCK_QUERIES)
    for start in range(0, len(query_users), block_size):
        block = slice(start, start + block_size)
        scores = score_queries(block)
        exclude_entries(scores, excluded[query_users[block]])
        block_events = events[slice(*np.searchsorted(event_queries, [block.start, block.stop]))]
        rows, columns = queries[block_events] - start, items[block_events]
        # Faster than gathering a copy of each event's row.
        block_ranks = np.array(
            [
                np.count_nonzero(scores[row] >= scores[row, column]) - 1
                for row, column in zip(rows, columns, strict=True)
            ]
        )
        top_rows, top_ranks, top_columns = select_top_k(scores, min(k, item_count))
        is_recommended[top_columns] = True
        top_lists = np.full((len(scores), min(k, item_count)), -1)
        top_lists[top_rows, top_ranks] = top_columns
        hit_events, hit_ranks = np.nonzero(top_lists[rows] == columns[:, None])
        ranks[block_events] = np.maximum(block_ranks, k)
        ranks[block_events[hit_events]] = hit_ranks
    return Ranking(ranks, float(is_recommended.mean()))


def exclude_entries(scores: np.ndarray, excluded: "csr_array") -> None:
    """Sets `scores` to minus infinity, in place, at each stored entry of `excluded`, even one of value 0."""
    scores[np.repeat(np.arange(len(scores)), np.diff(excluded.indptr)), excluded.indices] = -np.inf


def select_top_k(scores: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the row index, the rank from 0 and the column index of each row's `k` highest finite `scores`."""
    row_count, column_count = scores.shape
    # At least k scores reach the k-th largest group maximum, and the maxima are far fewer to partition.
    group_count = min(column_count, 16 * k)
    group_maxima = scores[:, : column_count // group_count * group_count].reshape(row_count, -1, group_count).max(1)
    thresholds = np.partition(group_maxima, -k, axis=1)[:, -k, None]
    is_candidate = scores >= np.maximum(thresholds, np.finfo(scores.dtype).min)
    row_indices, column_indices = np.divmod(np.flatnonzero(is_candidate), column_count)
    order = np.lexsort((-scores[row_indices, column_indices], row_indices))
    ranks = np.arange(len(row_indices)) - np.searchsorted(row_indices, row_indices)
    is_selected = ranks < k
    return row_indices[is_selected], ranks[is_selected], column_indices[order][is_selected]


def compute_query_metric(metric: str, ranks: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Returns "recall@K", "ndcg@K" or "mrr" for each query.

    Args:
        metric: The metric's name, with its cutoff.
        ranks: The rank of each relevant item, from 0.
        queries: The query of each. They are numbered from 0, and each has at least one relevant item.
    """
    name, _, cutoff = metric.partition("@")
    relevant_counts = np.bincount(queries)
    if name == "mrr":
        best_ranks = np.full(len(relevant_counts), np.inf)
        np.minimum.at(best_ranks, queries, ranks)
        return 1 / (best_ranks + 1)
    is_hit = ranks < int(cutoff)
    if name == "recall":
        return np.bincount(queries, is_hit) / relevant_counts
    ideal_lengths = np.minimum(relevant_counts, int(cutoff))
    ideal_gains = np.cumsum(compute_discounts(np.arange(ideal_lengths.max())))[ideal_lengths - 1]
    return np.bincount(queries, is_hit * compute_discounts(ranks)) / ideal_gains


def compute_discounts(ranks: np.ndarray) -> np.ndarray:
    """Returns NDCG's discount for `ranks`, which count from 0."""
    return 1 / np.log2(ranks + 2)


def sample_users(users: np.ndarray, max_events: int) -> np.ndarray:
    """Returns a mask of the events of a seeded random sample of `users` that has about `max_events` events."""
    _, user_indices = np.unique(users, return_inverse=True)
    is_sampled = np.random.default_rng(0).random(len(users)) * len(users) < max_events
    return is_sampled[user_indices]
