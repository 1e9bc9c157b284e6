import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

from fmzoo.core import ranking
from fmzoo.core.ranking import build_product_scorer, compute_query_metric, rank_events, sample_users


def compute_metrics_by_loop(ordered_items, relevant, k):
    hits = [item in relevant for item in ordered_items]
    ideal = sum(1 / np.log2(rank + 2) for rank in range(min(k, len(relevant))))
    return {
        f"recall@{k}": sum(hits[:k]) / len(relevant),
        f"ndcg@{k}": sum(hit / np.log2(rank + 2) for rank, hit in enumerate(hits[:k])) / ideal,
        "mrr": 1 / (hits.index(True) + 1) if any(hits) else 0,
    }


@pytest.mark.parametrize("has_ties", [False, True])
@given(seed=st.integers(0, 1000), item_count=st.integers(2, 60), k=st.integers(1, 70))
def test_the_metrics_equal_those_of_sorted_lists(has_ties, seed, item_count, k):
    rng, query_count = np.random.default_rng(seed), 3 * ranking.MIN_BLOCK_QUERIES + 1
    queries, items = rng.normal(size=(query_count, 3)), rng.normal(size=(item_count, 3))
    if has_ties:
        queries, items = queries.round(), items.round()
    is_seen, users = rng.random((9, item_count)) < 0.3, rng.integers(9, size=query_count)
    # Each query has an unseen item, or else only the item -1, which is not in the catalog.
    relevant = [{*rng.choice([-1, *np.flatnonzero(~is_seen[user])], 3)} for user in users]
    event_queries, event_items = rng.permutation([(q, item) for q, row in enumerate(relevant) for item in row]).T
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranking, "BLOCK_SCORES", 1)
        result = rank_events(
            build_product_scorer(queries, items), csr_array(is_seen), users, event_queries, event_items, k
        )

    lists = [
        [item for item in np.argsort(-scores, kind="stable") if not is_seen[user, item]]
        for scores, user in zip(queries @ items.T, users, strict=True)
    ]
    expected = [compute_metrics_by_loop(*arguments, k) for arguments in zip(lists, relevant, strict=True)]
    for name in expected[0].keys() - ({"mrr"} if has_ties else set()):
        actual = compute_query_metric(name, result.ranks, event_queries)
        np.testing.assert_allclose(actual, [metrics[name] for metrics in expected])
    assert result.coverage == len({item for row in lists for item in row[:k]}) / item_count


def test_a_sample_keeps_or_drops_all_events_of_a_user():
    users = np.random.default_rng(0).integers(1000, size=10_000)
    is_sampled = sample_users(users, 2000)
    assert is_sampled.sum() == pytest.approx(2000, rel=0.2)
    assert not set(users[is_sampled]) & set(users[~is_sampled])
    assert sample_users(users, len(users)).all()
