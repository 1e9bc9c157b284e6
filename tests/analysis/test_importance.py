from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.inspection import permutation_importance
from sklearn.linear_model import LinearRegression, LogisticRegression

from fmzoo.analysis.importance import (
    REPORT_BUDGET,
    SCREENING_VALUES,
    Budget,
    compute_importances,
    compute_report_importances,
    sample_rows,
)
from fmzoo.core.schema import FeatureSchema

COEFFICIENTS = {"a": 2.0, "b": -1.0, "c": 0.0}


def make_schema(task, names=COEFFICIENTS, **settings):
    return FeatureSchema("y", task, features=dict.fromkeys(names, "numeric"), **settings)


def make_frame(task, row_count, seed=0, coefficients=COEFFICIENTS, bias=0.0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, len(coefficients))), columns=list(coefficients))
    labels = frame @ pd.Series(coefficients) + bias + rng.logistic(size=row_count)
    return frame.assign(y=(labels > 0).astype(float) if task == "binary" else labels)


def build_linear_scorer(coefficients=COEFFICIENTS):
    return lambda inputs: sum(value * inputs[name].astype(float) for name, value in coefficients.items() if value)


def to_batches(frame):
    return pa.Table.from_pandas(frame, preserve_index=False).to_batches(700)


def index_by_column(result):
    return pd.DataFrame(result.columns).set_index("column")


@pytest.mark.parametrize(
    ("task", "estimator", "scoring"),
    [("binary", LogisticRegression(), "roc_auc"), ("regression", LinearRegression(), "neg_root_mean_squared_error")],
)
def test_weighted_importances_match_scikit_learn(task, estimator, scoring):
    frame = make_frame(task, 3000)
    frame["w"], features = np.exp(frame.b), frame[list(COEFFICIENTS)]
    estimator.fit(features, frame.y)
    expected, unweighted = (
        permutation_importance(
            estimator, features, frame.y, scoring=scoring, n_repeats=10, random_state=0, sample_weight=weights
        ).importances_mean
        for weights in (frame.w, None)
    )
    scorer = build_linear_scorer(dict(zip(COEFFICIENTS, estimator.coef_.ravel(), strict=True)))
    result = compute_importances(
        lambda inputs: scorer(inputs) + estimator.intercept_,
        to_batches(frame),
        make_schema(task, weight="w"),
        repeat_count=40,
    )
    assert [column.column for column in result.columns] == ["a", "b", "c"]
    actual = index_by_column(result).importance.to_numpy()
    np.testing.assert_allclose(actual, expected, rtol=0.06, atol=1e-3)
    assert not np.allclose(actual, unweighted, rtol=0.06, atol=1e-3)


@pytest.mark.parametrize(
    ("task", "options"), [("regression", {"repeat_count": 4}), ("binary", {"repeat_count": 1, "max_rows": 200})]
)
def test_standard_error_is_the_deviation_between_independent_data_sets(task, options):
    coefficients = {"a": 4.0, "b": -1.0}
    scorer, schema = build_linear_scorer(coefficients), make_schema(task, coefficients)
    results = pd.DataFrame(
        column
        for seed in range(120)
        for batches in [to_batches(make_frame(task, 500, seed, coefficients))]
        for column in compute_importances(scorer, batches, schema, seed=seed, **options).columns
    ).groupby("column")
    np.testing.assert_allclose(results.standard_error.mean(), results.importance.std(), rtol=0.2)


@given(st.sampled_from(["binary", "regression"]), st.integers(0, 2**16), st.integers(1, 2))
def test_unused_column_has_no_importance_and_rows_of_weight_zero_have_no_effect(task, seed, repeat_count):
    frame = make_frame(task, 200, seed).assign(w=1.0)
    padded = pd.concat([frame, frame.assign(a=1e6, w=0.0)])
    results = [
        compute_importances(
            build_linear_scorer(), to_batches(rows), make_schema(task, weight="w"), repeat_count=repeat_count, seed=seed
        )
        for rows in (frame, padded)
    ]
    assert results[0] == results[1]
    assert index_by_column(results[0]).loc["c"].tolist() == [0, 0]


def test_small_sample_of_a_rare_class_estimates_the_importance_on_all_rows():
    arguments = build_linear_scorer(), to_batches(make_frame("binary", 30_000, bias=-7)), make_schema("binary")
    expected, actual = (index_by_column(compute_importances(*arguments, max_rows=rows)) for rows in (30_000, 400))
    assert abs(actual.importance.a - expected.importance.a) < 3 * actual.standard_error.a < 0.08


def test_alias_is_not_measured():
    schema = make_schema("regression", aliases={"c": "a"})
    result = compute_importances(build_linear_scorer(), to_batches(make_frame("regression", 200)), schema)
    assert [column.column for column in result.columns] == ["a", "b"]


@pytest.mark.parametrize("row_count", [0, 50])
def test_undefined_metric_gives_none(row_count):
    batches = to_batches(make_frame("binary", row_count).assign(y=1.0))
    assert compute_importances(build_linear_scorer(), batches, make_schema("binary")) is None


def test_report_budget_bounds_the_scored_values_and_finds_the_used_columns_of_a_wide_table():
    coefficients = {f"c{index}": float(index % 50 == 7) for index in range(230)}
    scorer, row_counts = build_linear_scorer(coefficients), []

    def score_and_count(inputs):
        row_counts.append(len(inputs["c0"]))
        return scorer(inputs)

    batches, schema = to_batches(make_frame("binary", 3000, 0, coefficients)), make_schema("binary", coefficients)
    result = compute_importances(score_and_count, batches, schema, budget=REPORT_BUDGET)
    assert (result.input_count, len(result.columns)) == (230, REPORT_BUDGET.columns)
    assert {column.column for column in result.columns[:5]} == {name for name in coefficients if coefficients[name]}
    assert 230 * sum(row_counts) < 1.1 * (REPORT_BUDGET.values + SCREENING_VALUES)


@pytest.mark.parametrize(("row_count", "expected"), [(150, (150, 5)), (500, (500, 2)), (4000, (1000, 1))])
def test_budget_is_spent_on_rows_before_repeats(row_count, expected):
    batches, schema = to_batches(make_frame("regression", row_count)), make_schema("regression")
    result = compute_importances(build_linear_scorer(), batches, schema, budget=Budget(3000, 10**6))
    assert (result.row_count, result.repeat_count) == expected


def test_report_has_no_importances_in_retrieval_or_for_too_many_columns():
    schemas = [replace(make_schema("retrieval"), label=""), make_schema("binary", map(str, range(600)))]
    assert [compute_report_importances(None, [], schema) for schema in schemas] == [None, None]


@given(st.lists(st.integers(0, 60), max_size=8), st.integers(1, 50), st.integers(0, 2**16))
def test_reservoir_has_the_rows_with_the_lowest_random_keys(batch_sizes, size, seed):
    batches = [pa.record_batch([ids], ["id"]) for ids in np.split(np.arange(sum(batch_sizes)), np.cumsum(batch_sizes))]
    sample = sample_rows(batches, size, np.random.default_rng(seed))
    expected = np.argsort(np.random.default_rng(seed).random(sum(batch_sizes)))[:size]
    assert ([] if sample is None else sample["id"].to_pylist()) == expected.tolist()
