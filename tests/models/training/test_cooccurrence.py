import keras
import numpy as np
import pytest
import tensorflow as tf

from fmzoo.core.config import TrainingConfig
from fmzoo.core.layout import FieldLayout
from fmzoo.core.registry import DEEP_DEFAULTS, SHALLOW_DEFAULTS
from fmzoo.models import FM, DeepFM
from fmzoo.models.training import cooccurrence
from fmzoo.models.training.cooccurrence import FEATURE_COUNT, CooccurrenceFeatures
from fmzoo.models.training.dataset import ShardedDataset
from fmzoo.models.training.feature_statistics import FeatureStatistics
from fmzoo.models.training.fit import fit_model
from fmzoo.models.training.rows import Rows

USER_COUNT, MOVIE_COUNT, GENRE_COUNT = 1000, 200, 4
WIDTHS, VOCABULARY_SIZE = [1, 1, 3, 1, None], USER_COUNT + 2 * MOVIE_COUNT + 10


def make_ratings(row_count, seed=0):
    """The fields are a title, its movie, a user with two buckets, a device and a list. Each user prefers one genre."""
    rng = np.random.default_rng(seed)
    users, movies = rng.integers(USER_COUNT, size=row_count), rng.integers(MOVIE_COUNT, size=row_count)
    movies = np.where(rng.random(row_count) < 0.6, movies // GENRE_COUNT * GENRE_COUNT + users % GENRE_COUNT, movies)
    other_ids = USER_COUNT + 2 * MOVIE_COUNT + rng.integers(2, size=(row_count, 5)) + 2 * np.arange(5)
    indices = np.column_stack([USER_COUNT + MOVIE_COUNT + movies, USER_COUNT + movies, users, other_ids])
    labels = (users % GENRE_COUNT == movies % GENRE_COUNT) + rng.normal(scale=0.7, size=row_count)
    return Rows(indices.astype("int32"), np.ones(indices.shape, "float32"), labels.astype("float32"))


def compute_features(rows):
    dataset, layout = ShardedDataset.from_rows(rows), FieldLayout(WIDTHS)
    statistics = FeatureStatistics.from_dataset(dataset, layout, VOCABULARY_SIZE)
    return CooccurrenceFeatures.from_dataset(dataset, statistics, layout)


def test_features_span_the_leading_singular_vectors_of_the_cooccurrence_matrix():
    rows = make_ratings(20_000)
    result, matrix = compute_features(rows), np.zeros((USER_COUNT, MOVIE_COUNT))
    assert result.field_indices in [(0, 2), (1, 2)]
    np.add.at(matrix, (rows.indices[:, 2], rows.indices[:, 1] - USER_COUNT), 1)
    matrix[matrix > 0] = 1 + np.log(matrix[matrix > 0])
    user_degrees, movie_degrees = (sums + sums.mean() for sums in (matrix.sum(axis=1)[:, None], matrix.sum(axis=0)))
    expected = np.linalg.svd(matrix / np.sqrt(user_degrees * movie_degrees))[0][:, :GENRE_COUNT] / user_degrees**0.25
    basis = np.column_stack([result.features[1][:USER_COUNT], np.ones(USER_COUNT)])
    np.testing.assert_allclose(basis @ np.linalg.lstsq(basis, expected, rcond=None)[0], expected, atol=2e-4)


def test_one_to_one_fields_get_no_features():
    rows = make_ratings(8000)
    rows.indices[:, 2] = 0
    assert compute_features(rows).field_indices == ()


@pytest.mark.parametrize("column", [2, 5])
def test_fields_that_share_ids_get_no_features(column):
    rows = make_ratings(20_000)
    rows.indices[:, 0] = USER_COUNT + MOVIE_COUNT
    rows.indices[::50, column] = rows.indices[1::50, 1]
    assert compute_features(rows).field_indices == ()


def test_isolated_id_pairs_dominate_no_feature():
    rows = make_ratings(20_000)
    rows.indices[:, 0] = USER_COUNT + MOVIE_COUNT
    rows.indices[:, 1:3] = np.maximum(rows.indices[:, 1:3], [USER_COUNT + 10, 10])
    rows.indices[:100, 1:3] = np.arange(100)[:, None] % 10 + [USER_COUNT, 0]
    assert compute_features(rows).features[1][20:USER_COUNT].std(axis=0).min() > 0.45


def test_merged_table_gives_the_outputs_of_the_extended_embedding():
    rows, embedding = make_ratings(8000), FM(rows=VOCABULARY_SIZE, fields=WIDTHS).embedding
    rows.values[:] = np.random.default_rng(0).random(rows.values.shape)
    features = compute_features(rows)
    extended = features.extend_embedding(embedding)
    assert extended.rows == VOCABULARY_SIZE + 2 * FEATURE_COUNT
    np.testing.assert_allclose(
        features.merge_into_embeddings(extended.table.numpy()), embedding.table.numpy(), atol=1e-7
    )

    extended.table.assign(np.random.default_rng(1).normal(size=extended.table.shape))
    embedding.table.assign(features.merge_into_embeddings(extended.table.numpy()))
    for actual, expected in zip(embedding(*rows[:2]), extended(*features.append_features(rows)[:2]), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    "model_class, defaults, is_distributed",
    [(FM, SHALLOW_DEFAULTS, False), (DeepFM, DEEP_DEFAULTS, False), (FM, SHALLOW_DEFAULTS, True)],
)
def test_features_reduce_the_merged_models_error_on_sparse_ratings(model_class, defaults, is_distributed, monkeypatch):
    train, valid = make_ratings(8000), make_ratings(4000, seed=1)

    def measure_squared_error():
        keras.utils.set_random_seed(0)
        model = model_class(rows=VOCABULARY_SIZE, fields=WIDTHS, task="regression")
        strategy = tf.distribute.MirroredStrategy(["CPU:0"]) if is_distributed else None
        datasets = ShardedDataset.from_rows(train), ShardedDataset.from_rows(valid)
        result = fit_model(model, *datasets, TrainingConfig(epochs=4), defaults, strategy=strategy)
        assert len(result.state.slots.steps_since_update) == VOCABULARY_SIZE
        predictions = model({"indices": valid.indices, "values": valid.values}).numpy()[:, 0]
        error = np.mean((predictions - valid.labels) ** 2)
        assert error / train.labels.var() / 2 == pytest.approx(result.loss, rel=1e-3)
        return error

    error_with_features = measure_squared_error()
    monkeypatch.setattr(cooccurrence, "MIN_ID_COUNT", VOCABULARY_SIZE)
    assert error_with_features < 0.95 * measure_squared_error()


def test_repeated_warm_starts_preserve_the_improvement():
    keras.utils.set_random_seed(0)
    model, config = FM(rows=VOCABULARY_SIZE, fields=WIDTHS, task="regression"), TrainingConfig(epochs=8)
    datasets = [ShardedDataset.from_rows(make_ratings(8000, seed)) for seed in (0, 1)]
    cold_start = result = fit_model(model, *datasets, config, SHALLOW_DEFAULTS)
    for _ in range(3):
        result = fit_model(model, *datasets, config, SHALLOW_DEFAULTS, resume=result.state)
    assert result.loss < 1.02 * cold_start.loss
