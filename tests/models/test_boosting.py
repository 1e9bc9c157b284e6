"""Tests of GBFM boosting on synthetic data with known interactions."""

from itertools import accumulate

import keras
import numpy as np
import pytest
import tensorflow as tf

from fmzoo.analysis.metrics import compute_metrics
from fmzoo.core.config import TrainingConfig
from fmzoo.core.layout import FieldLayout
from fmzoo.core.registry import SHALLOW_DEFAULTS
from fmzoo.core.tasks import BINARY
from fmzoo.models import FM
from fmzoo.models.gbfm import boosting
from fmzoo.models.gbfm.boosting import fit_gbfm
from fmzoo.models.gbfm.fields import split_fields
from fmzoo.models.gbfm.solver import FieldDesignMatrix, TermFitter, compute_term
from fmzoo.models.training.dataset import ShardedDataset
from fmzoo.models.training.fit import fit_model
from fmzoo.models.training.rows import Rows

VOCABULARY_SIZES = [2, 3, 5, 8, 12, 20, 40, 80, 150, 300, 1000, 3000]
MODEL_ARGUMENTS = {"rows": sum(VOCABULARY_SIZES), "fields": [1] * len(VOCABULARY_SIZES)}


def make_interaction_splits(seed, pair_count=4, counts=(24_000, 4000, 8000), main_effects=0.3, field_count=11):
    """Returns one split for each of `counts`, and the pairs of fields whose interactions generate the labels."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(VOCABULARY_SIZES, size=(sum(counts), len(VOCABULARY_SIZES)))
    true_pairs = {
        tuple(sorted(pair)) for pair in rng.permutation(field_count)[: 2 * pair_count].reshape(-1, 2).tolist()
    }

    def draw_embeddings(field, rank):
        table = rng.normal(size=(VOCABULARY_SIZES[field], rank))
        return ((table - table.mean(axis=0)) / table.std(axis=0))[ids[:, field]]

    logits = sum(main_effects * draw_embeddings(field, 1)[:, 0] for field in range(len(VOCABULARY_SIZES)))
    for p, q in sorted(true_pairs):
        term = (draw_embeddings(p, 2) * draw_embeddings(q, 2)).sum(axis=1)
        logits += 1.2 * term / term.std()
    labels = (rng.logistic(size=len(ids)) < logits).astype("float32")
    rows = Rows((ids + np.cumsum([0, *VOCABULARY_SIZES[:-1]])).astype("int32"), np.ones(ids.shape, "float32"), labels)
    ends = list(accumulate(counts))
    return [rows.take(slice(end - count, end)) for count, end in zip(counts, ends, strict=True)], true_pairs


def compute_logits(model, rows):
    return model.build_scorer()({"indices": rows.indices, "values": rows.values})["score"].numpy()[:, 0]


def get_first_pairs(boosted, count):
    return set(list(dict.fromkeys(step.pair for step in boosted.steps if step.kept))[:count])


@pytest.mark.slow
def test_true_pairs_are_selected_first_and_gbfm_beats_fm(tmp_path):
    recovered_count, auc_gains = 0, []
    for seed in range(10):
        (train, valid, test), true_pairs = make_interaction_splits(seed)
        boosted = fit_gbfm(train, valid, **MODEL_ARGUMENTS)
        recovered_count += get_first_pairs(boosted, 4) == true_pairs
        if seed >= 3:  # The FM's search takes longer than boosting.
            continue
        keras.utils.set_random_seed(0)
        fm = FM(**MODEL_ARGUMENTS)
        datasets = (
            ShardedDataset.write_to_directory(tmp_path / str(i), iter([rows])) for i, rows in enumerate((train, valid))
        )
        fit_model(fm, *datasets, TrainingConfig(), SHALLOW_DEFAULTS)
        gbfm_auc, fm_auc = (
            compute_metrics(BINARY, test.labels, compute_logits(model, test))["auc"] for model in (boosted.model, fm)
        )
        auc_gains.append(gbfm_auc - fm_auc)
    print(f"recovered in {recovered_count} of 10 seeds; test AUC over the FM's: {np.round(auc_gains, 4)}")
    assert recovered_count >= 9
    assert min(auc_gains) >= 0


@pytest.mark.parametrize("main_effects", [0, 0.3])
@pytest.mark.parametrize("counts", [(300, 30), (2000, 200), (10_000, 1000)])
def test_no_pair_is_selected_without_interactions(counts, main_effects):
    (train, valid), _ = make_interaction_splits(0, pair_count=0, counts=counts, main_effects=main_effects)
    boosted = fit_gbfm(train, valid, **MODEL_ARGUMENTS)
    assert len(boosted.steps) == 3
    assert not get_first_pairs(boosted, 1)
    assert not boosted.model.pair_outputs


@pytest.mark.slow
def test_subsampled_boosting_finds_the_pair_and_is_deterministic(monkeypatch):
    monkeypatch.setattr(boosting, "MAX_SAMPLE_ROWS", 4000)
    (train, valid), true_pairs = make_interaction_splits(0, pair_count=1, counts=(8000, 2000), field_count=6)
    first, second = (fit_gbfm(train, valid, **MODEL_ARGUMENTS) for _ in range(2))
    assert get_first_pairs(first, 1) == true_pairs
    assert np.array_equal(compute_logits(first.model, valid), compute_logits(second.model, valid))


def make_mixed_field_rows(count, seed):
    """Returns rows of an id, a number between two buckets and a list, labeled by number times list mean."""
    rng = np.random.default_rng(seed)
    x, items, lengths = rng.random(count) * 7, rng.integers(6, size=(count, 3)), rng.integers(1, 4, count)
    fraction, weights = x % 1, (np.arange(3) < lengths[:, None]) / lengths[:, None]
    indices = np.column_stack([rng.integers(5, size=count), 5 + x // 1, 6 + x // 1, (13 + items) * (weights > 0)])
    values = np.column_stack([np.ones(count), 1 - fraction, fraction, weights])
    labels = 1000 + 50 * ((x - 3.5) * ((items - 2.5) * weights).sum(axis=1) + 0.3 * rng.normal(size=count))
    return Rows(indices.astype("int32"), values.astype("float32"), labels.astype("float32"))


@pytest.mark.parametrize("selector", ["shortlist", "greedy"])
@pytest.mark.parametrize("learning_rate", [None, 100.0])
def test_the_model_has_the_loss_that_boosting_reports_unless_the_refit_lowers_it(selector, learning_rate):
    train, valid, training = (
        make_mixed_field_rows(3000, 0),
        make_mixed_field_rows(600, 1),
        TrainingConfig(learning_rate=learning_rate),
    )
    model_arguments = {"rows": 19, "fields": [1, 2, None], "task": "regression"}
    boosted = fit_gbfm(train, valid, **model_arguments, dim=2, selector=selector, training=training)
    loss = np.mean((compute_logits(boosted.model, valid) - valid.labels) ** 2) / 2 / train.labels.var()
    reported = [step.loss for step in boosted.steps if step.kept][-1]
    assert loss < reported if boosted.refitted else loss == pytest.approx(reported, rel=1e-3)
    assert not (learning_rate and boosted.refitted)
    assert (1, 2) in get_first_pairs(boosted, 3)
    assert loss < 0.01


def test_alternating_steps_converge_to_a_stationary_point_of_the_regularized_loss():
    rows, fitter = make_mixed_field_rows(300, 0), TermFitter(BINARY, 2)
    _, number, items = split_fields([rows], FieldLayout([1, 2, None]))
    designs = [FieldDesignMatrix.from_field(field, slice(None)) for field in (number, items)]
    labels, offsets = tf.cast(rows.labels > 1000, tf.float32), tf.fill([300], 0.2)
    weights = np.linspace(0.1, 1.9, 300, dtype="float32")
    tables = fitter.initialize_tables((number.category_count, items.category_count), np.random.default_rng(0))
    for _ in range(30):
        tables = fitter.fit_pair(*designs, tables, offsets, labels, weights, 1.0)
    x = np.zeros((300, 19), "float32")
    np.add.at(x, (np.arange(300)[:, None], rows.indices), rows.values)
    with tf.GradientTape() as tape:
        tape.watch(tables)
        u, v = x[:, number.embedding_rows] @ tables[0], x[:, items.embedding_rows] @ tables[1]
        term = tf.reduce_sum(u[:, :-1] * v[:, :-1], axis=1) + u[:, -1] + v[:, -1]
        losses = tf.nn.sigmoid_cross_entropy_with_logits(labels, offsets + term)
        objective = tf.reduce_sum(weights * losses) + sum(map(tf.nn.l2_loss, tables))
    np.testing.assert_allclose(compute_term(*designs, *tables), term, atol=1e-4)
    assert np.std(term) > 1
    assert max(np.abs(gradient).max() for gradient in tape.gradient(objective, tables)) < 0.01


def test_fields_that_share_indices_are_rejected():
    rows = Rows(np.array([[0, 0], [1, 1]], "int32"), np.ones((2, 2), "float32"), np.array([0, 1], "float32"))
    with pytest.raises(ValueError, match=r"`indices`.* 0"):
        fit_gbfm(rows, rows, rows=2, fields=[1, 1])
