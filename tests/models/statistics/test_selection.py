import numpy as np
import pytest

from fmzoo.core.tasks import BINARY, REGRESSION
from fmzoo.models.statistics import selection
from fmzoo.models.statistics.selection import select_features
from statistics_support import build_categorical_schema, build_store

ROW_COUNT, CARDINALITIES = 10_000, [6, 6, 6, 30, 500, 3000, 8]


def make_codes(rng):
    return rng.integers(CARDINALITIES, size=(ROW_COUNT, len(CARDINALITIES)))


def select_from_arrays(directory, codes, labels, task=BINARY, **columns):
    result = select_features(
        build_store(directory, codes, labels, **columns), build_categorical_schema(codes.shape[1], task.name)
    )
    return result.crosses if result else []


def draw_labels(rng, logits):
    return rng.random(len(logits)) < 1 / (1 + np.exp(-logits))


@pytest.mark.parametrize("seed", range(3))
def test_random_labels_select_nothing(tmp_path, seed):
    rng = np.random.default_rng(seed)
    assert select_from_arrays(tmp_path, make_codes(rng), rng.random(ROW_COUNT) < 0.3) == []


def test_copies_of_rows_with_random_labels_select_nothing(tmp_path):
    rng = np.random.default_rng(0)
    rows = rng.integers(ROW_COUNT // 3, size=ROW_COUNT)
    labels, hashes = rng.integers(2, size=ROW_COUNT)[rows], rng.random(ROW_COUNT)[rows]
    assert select_from_arrays(tmp_path, make_codes(rng)[rows], labels, hashes=hashes) == []


@pytest.mark.parametrize("task", [BINARY, REGRESSION], ids=["binary", "regression"])
def test_a_planted_triple_without_an_informative_pair_is_the_first_cross(tmp_path, task):
    codes = make_codes(rng := np.random.default_rng(0))
    effects = (codes[:, [0, 2, 6]].sum(axis=1) % 2) - 0.5
    labels = draw_labels(rng, 2 * effects) if task is BINARY else 1e6 + 1e3 * (effects + rng.normal(size=ROW_COUNT))
    assert next(cross for cross in select_from_arrays(tmp_path, codes, labels, task) if len(cross) > 1) == (0, 2, 6)


def test_informative_columns_come_before_the_crosses(tmp_path):
    codes = make_codes(rng := np.random.default_rng(0))
    logits = rng.normal(size=500)[codes[:, 4]] + rng.normal(size=6)[codes[:, 0]]
    assert select_from_arrays(tmp_path, codes, draw_labels(rng, logits))[:2] == [(4,), (0,)]


def test_a_cross_with_the_day_is_selected_only_under_a_random_split(tmp_path):
    codes = make_codes(rng := np.random.default_rng(0))
    days = codes[:, 3]
    labels = draw_labels(rng, rng.normal(size=(30, 6))[days, codes[:, 0]])
    assert (0, 3) in select_from_arrays(tmp_path / "random", codes, labels)
    assert not [
        cross for cross in select_from_arrays(tmp_path / "time", codes, labels, times=days) if {0, 3} <= {*cross}
    ]


def test_a_day_that_fills_the_sample_is_scored_against_earlier_days(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "MAX_SAMPLE_ROWS", ROW_COUNT // 2)
    codes = make_codes(rng := np.random.default_rng(0))
    labels = draw_labels(rng, 2 * rng.normal(size=30)[codes[:, 3]])
    assert (3,) in select_from_arrays(tmp_path, codes, labels, times=np.arange(ROW_COUNT) >= ROW_COUNT // 2)


@pytest.mark.parametrize(("informative_count", "is_pruned"), [(5, True), (40, False)])
def test_a_wide_table_is_pruned_if_most_columns_are_noise_and_keeps_its_keys(tmp_path, informative_count, is_pruned):
    codes = (rng := np.random.default_rng(0)).integers(8, size=(ROW_COUNT, 60))
    labels = draw_labels(rng, 0.6 * (codes[:, :informative_count] % 2 - 0.5).sum(axis=1))
    schema = build_categorical_schema(60, user=("c059",), user_key="c059")
    field_indices = select_features(build_store(tmp_path, codes, labels), schema).field_indices
    assert {*range(informative_count), 59} <= set(field_indices)
    assert len(field_indices) < 20 if is_pruned else len(field_indices) == 60


@pytest.mark.parametrize(("max_field_count", "cross_count"), [(8, 4), (7, 0)])
def test_the_statistics_fit_a_models_limit_on_fields(tmp_path, max_field_count, cross_count):
    codes = make_codes(rng := np.random.default_rng(0))
    store = build_store(tmp_path, codes, draw_labels(rng, (codes % 2 - 0.5).sum(axis=1)))
    result = select_features(store, build_categorical_schema(7), range(1, max_field_count + 1))
    assert (len(result.crosses) if result else 0) == cross_count


def test_a_pruned_table_keeps_the_members_of_a_pair_that_are_uninformative_alone(tmp_path):
    codes = (rng := np.random.default_rng(0)).integers(2, size=(ROW_COUNT, 45))
    codes[:, 30:] = 0  # All columns that vary are then among those that are crossed.
    store = build_store(tmp_path, codes, draw_labels(rng, 2 * (codes[:, 3] ^ codes[:, 17]) - 1))
    result = select_features(store, build_categorical_schema(45))
    assert (result.crosses, result.field_indices) == ([(3, 17)], [3, 17])
