from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from scipy.special import logsumexp

from fmzoo.models import TwoTower
from fmzoo.models.contributions import build_contribution_model
from fmzoo.models.retrieval import loss
from fmzoo.models.retrieval.history import pool_history, sample_history
from fmzoo.models.retrieval.initialization import compute_spectral_embeddings
from fmzoo.models.training.distributed_step import DistributedStep
from fmzoo.models.training.rows import Rows
from fmzoo.models.training.step import SparseStep
from small_models import ITEM, ROWS, USER, WIDTHS, make_inputs

TEMPERATURE = 0.2


def build_model():
    keras.utils.set_random_seed(0)
    model = TwoTower(rows=ROWS, fields=WIDTHS, user=USER, item=ITEM, dim=5)
    model.embedding.table.assign(100 * model.embedding.table)
    model.score.scale.assign(1 / TEMPERATURE)
    return model


def compute_loss_by_loop(weights, vectors, log_counts, loss_weights, group_size):
    queries, items = (vectors[:, tower].sum(axis=1) for tower in (USER, ITEM))
    cosines = queries @ items.T / np.outer(*np.linalg.norm([queries, items], axis=2))
    logits = (cosines + weights[:, ITEM].sum(axis=1)) / TEMPERATURE - log_counts
    groups = np.arange(len(logits)) // group_size
    return sum(
        weight * (logsumexp(logits[row, (groups == groups[row]) & (loss_weights > 0)]) - logits[row, row])
        for row, weight in enumerate(loss_weights)
        if weight
    )


def test_the_model_is_a_cosine_plus_linear_weights_and_survives_saving(tmp_path):
    model, inputs = build_model(), make_inputs()
    weights, vectors = map(np.asarray, model.build_embedder()(inputs))
    user, item = (vectors[:, tower].sum(axis=1) for tower in (USER, ITEM))
    cosines = (user * item).sum(axis=1) / np.linalg.norm([user, item], axis=2).prod(axis=0)
    expected = (cosines + weights.sum(axis=1)) / TEMPERATURE
    model.save(tmp_path / "model.keras")
    np.testing.assert_allclose(keras.saving.load_model(tmp_path / "model.keras")(inputs)[:, 0], expected, atol=1e-5)
    np.testing.assert_allclose(
        np.sum(build_contribution_model(model)[1]((weights, vectors)), axis=(1, 2)), expected, atol=1e-5
    )


@pytest.mark.parametrize(("row_count", "group_size"), [(3, 3), (8, 4), (11, 4)])
def test_the_loss_and_its_gradient_equal_a_softmax_over_each_group(row_count, group_size, monkeypatch):
    monkeypatch.setattr(loss, "GROUP_SIZE", 4)
    rng = np.random.default_rng(0)
    fields = [0.1 * rng.normal(size=(row_count, 4)), rng.normal(size=(row_count, 4, 5))]
    log_counts, loss_weights = rng.uniform(0, 5, row_count), rng.random(row_count) * (np.arange(row_count) < 7)
    tensors = [tf.constant(array, tf.float32) for array in (*fields, log_counts, loss_weights)]
    with tf.GradientTape() as tape:
        tape.watch(tensors[:2])
        actual = loss.compute_sampled_softmax_loss(build_model(), *tensors)
    directions = [rng.normal(size=array.shape) for array in fields]

    def compute_expected(step):
        moved = [array + step * direction for array, direction in zip(fields, directions, strict=True)]
        return compute_loss_by_loop(*moved, log_counts, loss_weights, group_size)

    assert float(actual) == pytest.approx(compute_expected(0), rel=1e-4)
    slope = sum(
        np.sum(gradient * direction)
        for gradient, direction in zip(tape.gradient(actual, tensors[:2]), directions, strict=True)
    )
    assert slope == pytest.approx((compute_expected(1e-5) - compute_expected(-1e-5)) / 2e-5, rel=1e-3)


def test_the_accelerators_step_gives_the_weights_of_the_cpus():
    rows = Rows(*make_inputs(42).values(), np.random.default_rng(0).random(42, np.float32))
    tables = []
    for build_step in (SparseStep, partial(DistributedStep, strategy=tf.distribute.MirroredStrategy(["CPU:0"]))):
        model = build_model()
        step = build_step(model, batch_loss=partial(loss.compute_sampled_softmax_loss, model))
        step.train(rows, np.full(2, 0.01))  # The accelerator pads each batch of 21 rows.
        tables.append(step.take_snapshot()[0])
    np.testing.assert_allclose(*tables, atol=1e-5)
    assert np.abs(tables[0] - model.embedding.table).max() > 0.01


@given(seed=st.integers(0, 1000), size=st.integers(1, 12), counts_repeats=st.booleans())
def test_a_sampled_history_is_the_users_other_events(seed, size, counts_repeats):
    rng = np.random.default_rng(seed)
    counts = rng.poisson(0.6, (20, 12)).astype(np.float32)
    users, items = np.nonzero(counts)
    event_weights = np.ones(len(users)) if counts_repeats else None
    sampled_items, values = sample_history(csr_array(counts), users, items, event_weights, size, rng)
    for user, item, row_items, row_values in zip(users, items, sampled_items, values, strict=True):
        expected, actual = counts[user].copy(), np.bincount(row_items, row_values, 12)
        expected[item] = expected[item] - 1 if counts_repeats else 0
        if np.count_nonzero(counts[user]) > size:
            expected *= actual > 0
        np.testing.assert_allclose(actual, expected / (expected.sum() or 1), atol=1e-6)


def test_a_pooled_history_is_a_weighted_mean():
    pooled, has_history = pool_history(csr_array([[3.0, 1], [0, 0]]), np.array([[4.0], [8]]))
    assert (pooled.tolist(), has_history.tolist()) == ([[5], [0]], [[True], [False]])


def test_the_spectral_embeddings_separate_two_communities():
    rng, communities = np.random.default_rng(0), np.arange(40) % 2
    is_seen = rng.random((200, 40)) < np.where(np.arange(200)[:, None] % 2 == communities, 0.5, 0.01)
    vectors = compute_spectral_embeddings(csr_array(np.c_[is_seen, np.zeros(200)]), 2, rng)
    cosines = vectors[:40] @ vectors[0] / (vectors[0] @ vectors[0])
    assert cosines[communities == 0].min() > 0.9 > 0.4 > cosines[communities == 1].max()
    assert not vectors[40].any()
