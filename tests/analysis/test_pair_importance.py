from itertools import combinations

import numpy as np
import pytest

from fmzoo.analysis.pair_importance import rank_field_pairs, rank_value_pairs
from fmzoo.models import FM
from fmzoo.models.training.rows import Rows


@pytest.fixture
def rows():
    """Four fields of four values. Field 3 is a copy of field 0, as a zip code is a function of the user."""
    ids = np.random.default_rng(0).integers(4, size=(3000, 3))
    ids = np.column_stack([ids, ids[:, 0]]) + np.arange(0, 16, 4)
    return Rows(ids.astype("int32"), np.ones(ids.shape, "float32"), np.zeros(3000, "float32"))


@pytest.fixture
def fm():
    model = FM(rows=16, fields=[1] * 4, dim=3, task="regression")
    model.embedding.table.assign(np.random.default_rng(1).normal(size=(16, 4)) * np.repeat([3, 1, 1, 3], 4)[:, None])
    model.score.center.assign(5)
    model.score.scale.assign(2)
    return model


def compute_additive_residuals(indices, targets):
    """Returns the residuals of a least-squares regression of `targets` on the one-hot encoding of `indices`."""
    design_matrix = np.eye(16)[indices].sum(axis=1)
    return targets - design_matrix @ np.linalg.lstsq(design_matrix, targets, rcond=None)[0]


def test_pair_variance_is_the_residual_variance_of_a_regression_on_its_two_fields(fm, rows):
    repeats = rows.indices[:, 0] * (rows.indices[:, 1] % 2) + 1
    ranking = rank_field_pairs(fm, rows._replace(weights=np.float32(repeats)), rows, np.random.default_rng(0))
    indices = rows.indices.repeat(repeats, axis=0)
    embeddings = fm.embedding.table.numpy()[indices, :-1]
    for pair, variance, raw_variance in zip(ranking.pairs, ranking.variances, ranking.raw_variances, strict=True):
        term = 2 * embeddings[:, pair].prod(axis=1).sum(axis=1)
        assert variance == pytest.approx(compute_additive_residuals(indices[:, pair], term).var(), abs=1e-3, rel=1e-4)
        assert raw_variance == pytest.approx(term.var(), abs=1e-3, rel=1e-4)
    assert ranking.pairs[-1] == (0, 3)
    assert ranking.raw_variances[-1] > ranking.raw_variances.min()


def test_cumulative_scores_range_from_an_additive_model_to_the_full_fm(fm, rows):
    ranking = rank_field_pairs(fm, rows, rows._replace(labels=np.arange(3000)), np.random.default_rng(0))
    additive_scores, *_, full_scores = ranking.compute_cumulative_scores(np.arange(6))
    row_indices = ranking.labels
    expected_scores = fm({"indices": rows.indices, "values": rows.values}).numpy()[row_indices, 0]
    np.testing.assert_allclose(full_scores, expected_scores, atol=1e-3)
    np.testing.assert_allclose(compute_additive_residuals(rows.indices[row_indices], additive_scores), 0, atol=1e-3)


def test_value_pairs_are_ranked_by_absolute_dot_product_with_cooccurrence_counts(fm, rows):
    embeddings = fm.embedding.table.numpy()[:, :-1]
    pairs = [(i, j) for i, j in combinations(range(16), 2) if i // 4 != j // 4]
    pairs.sort(key=lambda pair: -abs(embeddings[pair[0]] @ embeddings[pair[1]]))
    expected = [((i, j), sum(i in row and j in row for row in rows.indices.tolist())) for i, j in pairs[:10]]
    assert [(pair.embedding_rows, pair.cooccurrence_count) for pair in rank_value_pairs(fm, rows, 10)] == expected
