import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fmzoo.core.config import TrainingConfig
from fmzoo.core.layout import FieldLayout
from fmzoo.core.registry import DEEP_DEFAULTS, SHALLOW_DEFAULTS
from fmzoo.models import DeepFM, Linear
from fmzoo.models.training.dataset import ShardedDataset
from fmzoo.models.training.feature_statistics import FeatureStatistics
from fmzoo.models.training.fit import fit_model
from fmzoo.models.training.regularization import MAX_PRECISION, L2Regularization
from fmzoo.models.training.rows import Rows

IDS_PER_FIELD, TRAIN_ROWS = 400, 12_000
STANDARD_DEVIATIONS = np.array([1.0, 0.3, 0.0])  # Of the true weights of each field.


def make_linear_dataset(row_count, seed, task):
    true_weights = np.random.default_rng(0).normal(size=3 * IDS_PER_FIELD) * STANDARD_DEVIATIONS.repeat(IDS_PER_FIELD)
    rng = np.random.default_rng(seed)
    ids = rng.integers(IDS_PER_FIELD, size=(row_count, 3)) + IDS_PER_FIELD * np.arange(3)
    logits = true_weights[ids].sum(axis=1)
    labels = rng.logistic(size=row_count) < logits if task == "binary" else logits + rng.normal(size=row_count)
    return ShardedDataset.from_rows(Rows(ids.astype("int32"), np.ones(ids.shape, "float32"), labels.astype("float32")))


def fit_linear_dataset(model_class, defaults, task, **settings):
    keras.utils.set_random_seed(0)
    model = model_class(rows=3 * IDS_PER_FIELD, fields=[1, 1, 1], task=task)
    train, valid = make_linear_dataset(TRAIN_ROWS, 1, task), make_linear_dataset(4000, 2, task)
    return fit_model(model, train, valid, TrainingConfig(**settings), defaults)


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_empirical_bayes_recovers_each_fields_prior_precision(task):
    result = fit_linear_dataset(Linear, SHALLOW_DEFAULTS, task, epochs=24)
    precisions = TRAIN_ROWS * np.array(result.penalty.linear[::2])
    # With a noise variance of 1, the true precision is the inverse of the weights' variance for either task.
    assert 0.5 < precisions[0] * STANDARD_DEVIATIONS[0] ** 2 < 2
    assert 0.5 < precisions[1] * STANDARD_DEVIATIONS[1] ** 2 < 2
    assert precisions[2] > 60


@pytest.mark.slow
def test_learned_regularization_beats_uniform_l2():
    uniform_losses = [
        fit_linear_dataset(DeepFM, DEEP_DEFAULTS, "binary", l2=l2, epochs=8).loss for l2 in (1e-4, 1e-2, 1.0)
    ]
    assert fit_linear_dataset(DeepFM, DEEP_DEFAULTS, "binary", epochs=8).loss < min(uniform_losses) - 0.003


def test_buckets_have_a_separate_prior_group_and_padding_has_none():
    indices = np.int32([[1, 2, 4, 5, 7, 8, 9, 10, 11, 0], [1, 3, 5, 6, 7, 8, 9, 10, 0, 0]])
    dataset = ShardedDataset.from_rows(Rows(indices, np.float32(indices > 0), np.float32([0, 1])))
    statistics = FeatureStatistics.from_dataset(dataset, FieldLayout([1, 3, 2, None, None]), 13)
    assert statistics.groups.tolist() == [-1, 0, 2, 2, 3, 3, 3, 5, 5, 6, 8, 6, -1]
    assert np.flatnonzero(statistics.is_bucket).tolist() == [4, 5, 6, 7, 8]


@given(
    seed=st.integers(0, 99),
    is_frequency_weighted=st.booleans(),
    weight_scale=st.sampled_from([0, 1e-20, 1, 1e6]),
    noise_variance=st.floats(0, 100),
)
def test_coefficients_stay_positive_and_bounded(seed, is_frequency_weighted, weight_scale, noise_variance):
    rng = np.random.default_rng(seed)
    groups = rng.integers(-1, 4, size=20)
    statistics = FeatureStatistics(rng.exponential(50, 20) * (groups >= 0), groups, 100, 0, 1)
    regularization = L2Regularization(1, is_frequency_weighted, (0.2,) * 6)
    for _ in range(40):
        weights = weight_scale * rng.normal(size=20)
        regularization = regularization.update_empirical_bayes_priors(statistics, weights, 0.25, noise_variance)
    assert min(regularization.linear) >= 1 / MAX_PRECISION / statistics.row_count
    assert max(regularization.linear) <= MAX_PRECISION / statistics.row_count
    coefficients = regularization.compute_row_coefficients(statistics).astype("float32")
    assert np.isfinite(coefficients).all()
    assert (coefficients > 0).all()
