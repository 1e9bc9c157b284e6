import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fmzoo.core.objective import Objective
from fmzoo.core.tasks import BINARY, REGRESSION
from fmzoo.models import DeepFM
from fmzoo.models.layers.statistics import FeatureSelection
from fmzoo.models.statistics import counting, store
from fmzoo.models.statistics.counting import FOLD
from statistics_support import build_store

CROSSES, ROW_COUNT, TRAINING_ROW_COUNT = [(0,), (1, 2), (0, 1, 2, 3)], 90, 70


def count_crosses(rows, training_row_count, crosses, task, *arguments, **options):
    selection = FeatureSelection(crosses, 1, [])
    return counting.count_labels(rows, training_row_count, selection, Objective((task,)), *arguments, **options)


def make_rows(seed, task):
    rng = np.random.default_rng(seed)
    codes = rng.integers(-(2**31), 2**31, 4)[rng.integers([4, 3, 2, 2], size=(ROW_COUNT, 4))]
    labels = rng.integers(2, size=ROW_COUNT) if task is BINARY else rng.normal(50, 10, ROW_COUNT).astype("float32")
    return codes, labels, rng.uniform(0.5, 2, ROW_COUNT), rng.integers(8, size=ROW_COUNT)


def compute_expected_features(is_visible, labels, weights, task):
    """The documented formula, for one row that sees the training rows of `is_visible`."""
    labels, weights = labels[:TRAINING_ROW_COUNT], weights[:TRAINING_ROW_COUNT] / weights[:TRAINING_ROW_COUNT].mean()
    mean = np.average(labels, weights=weights)
    count, total = weights[is_visible].sum(), (weights * labels)[is_visible].sum()
    means = np.array([(total + prior * mean) / (count + prior) for prior in (2, 20)])
    deviation = np.sqrt(np.average((labels - mean) ** 2, weights=weights))
    logits = np.log(means / (1 - means)) if task is BINARY else (means - mean) / deviation
    return np.array([*logits, np.log(1 + count) / 2, 1 / (1 + count)])


@given(st.integers(0, 10**6), st.sampled_from([BINARY, REGRESSION]), st.booleans())
def test_features_equal_a_loop_over_the_visible_rows(tmp_path_factory, seed, task, is_time_split):
    codes, labels, weights, times = make_rows(seed, task)
    rows = build_store(
        tmp_path_factory.mktemp("codes"), codes, labels, weights=weights, times=times if is_time_split else None
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "CHUNK_ROWS", 50)
        statistics = count_crosses(rows, TRAINING_ROW_COUNT, CROSSES, task)

    folds, expected = rows.read_rows(FOLD, 0, TRAINING_ROW_COUNT), np.empty((ROW_COUNT, len(CROSSES), 4))
    for row, index in np.ndindex(expected.shape[:2]):
        is_visible = (codes[:TRAINING_ROW_COUNT] == codes[row])[:, CROSSES[index]].all(axis=1)
        if row < TRAINING_ROW_COUNT:
            is_visible &= folds < folds[row] if is_time_split else folds != folds[row]
            assert not is_time_split or (times[:TRAINING_ROW_COUNT][is_visible] < times[row]).all()
        expected[row, index] = compute_expected_features(is_visible, labels, weights, task)
    expected -= expected[:TRAINING_ROW_COUNT].mean(axis=0)
    np.testing.assert_allclose(statistics.read_features(0, ROW_COUNT), expected, atol=1e-4)
    served_features = statistics.layer(codes[TRAINING_ROW_COUNT:].astype("int32"))
    np.testing.assert_allclose(served_features, expected[TRAINING_ROW_COUNT:], atol=1e-4)


def test_copies_of_a_row_do_not_see_each_other(tmp_path):
    rng = np.random.default_rng(0)
    ids = np.repeat(np.arange(200), 3)
    rows = build_store(tmp_path, ids[:, None], rng.integers(2, size=200)[ids], hashes=rng.random(200)[ids])
    np.testing.assert_allclose(count_crosses(rows, 600, [(0,)], BINARY).read_features(0, 600), 0, atol=1e-6)


def test_previous_counts_add_up_to_those_of_all_rows(tmp_path):
    codes, labels, *_ = make_rows(0, BINARY)
    first, second, both = (
        build_store(tmp_path / str(index), codes[part], labels[part])
        for index, part in enumerate([slice(40), slice(40, None), slice(None)])
    )
    previous = count_crosses(first, 40, CROSSES, BINARY).layer
    layer, expected = (
        count_crosses(second, 50, CROSSES, BINARY, previous).layer,
        count_crosses(both, 90, CROSSES, BINARY).layer,
    )

    def compute_positive_counts(layer):
        return layer.totals[:, 1] + layer.totals[:, 0] * layer.label_scaling[0, 0]

    np.testing.assert_array_equal(layer.keys, expected.keys)
    np.testing.assert_array_equal(layer.totals[:, 0], expected.totals[:, 0])
    np.testing.assert_allclose(compute_positive_counts(layer), compute_positive_counts(expected), atol=1e-4)
    np.testing.assert_array_equal(layer.feature_means, previous.feature_means)
    recounted = count_crosses(second, 50, CROSSES, BINARY, previous, adds_previous_counts=False).layer
    assert recounted.totals.numpy()[:, 0].sum() == 50 * len(CROSSES)


def test_the_size_limit_retains_the_most_frequent_keys(tmp_path, monkeypatch):
    monkeypatch.setattr(counting, "MAX_KEYS", 10)
    ids = np.repeat(np.arange(30), np.arange(1, 31))
    layer = count_crosses(build_store(tmp_path, ids[:, None], ids % 2), len(ids), [(0,)], BINARY).layer
    assert sorted(layer.totals.numpy()[:, 0]) == list(range(21, 31))


def test_a_model_with_statistics_reloads(tmp_path):
    codes, labels, *_ = make_rows(0, BINARY)
    layer = count_crosses(build_store(tmp_path / "codes", codes, labels), ROW_COUNT, CROSSES, BINARY).layer
    selection = {"crosses": CROSSES, "crosses_per_field": 2, "field_indices": [1, 2], "targets": []}
    model = DeepFM(rows=5, fields=[1, 1, None], statistics=selection | {"size": layer.size, "code_count": 4})
    model.statistics.set_weights(layer.get_weights())
    model.embedding.table.assign(np.random.default_rng(0).normal(size=model.embedding.table.shape) / 9)
    inputs = {
        "indices": np.ones((ROW_COUNT, 3), "int32"),
        "values": np.ones((ROW_COUNT, 3)),
        "codes": codes.astype("int32"),
    }
    model.save(tmp_path / "model.keras")
    expected = model(inputs)
    assert np.std(expected) > 0.01
    np.testing.assert_allclose(keras.saving.load_model(tmp_path / "model.keras")(inputs), expected, atol=1e-6)


def test_each_of_several_labels_is_counted_on_the_rows_that_have_it(tmp_path):
    (codes, clicks, *_), (_, ratings, *_) = make_rows(0, BINARY), make_rows(1, REGRESSION)
    has_rating, rows = np.arange(ROW_COUNT) % 3 > 0, build_store(tmp_path / "both", codes, clicks)
    targets = np.column_stack([clicks, np.where(has_rating, ratings, np.nan)]).astype("float32")
    for name, values in store.build_target_columns(targets, np.ones(ROW_COUNT, "float32")).items():
        rows.write_column(name, [values])
    selection = FeatureSelection([(0,), (0,)], 1, [], targets=(0, 1))
    layer = counting.count_labels(rows, ROW_COUNT, selection, Objective((BINARY, REGRESSION))).layer
    single_stores = [
        build_store(tmp_path / "clicks", codes, clicks),
        build_store(tmp_path / "ratings", codes[has_rating], ratings[has_rating]),
    ]
    for target, (task, single_store) in enumerate(zip((BINARY, REGRESSION), single_stores, strict=True)):
        expected = count_crosses(single_store, single_store.row_count, [(0,)], task).layer
        # The features' centers differ, since they are means over all rows.
        differences = layer(codes.astype("int32"))[:, target] - expected(codes.astype("int32"))[:, 0]
        np.testing.assert_allclose(np.std(differences, axis=0), 0, atol=1e-5)
