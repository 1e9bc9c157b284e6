"""Fits the Transform graph through our ExampleGen and Transform, and looks at what it gives."""

import os
from collections import defaultdict
from datetime import date, datetime, timezone

import apache_beam as beam
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from tfx.types import standard_artifacts

from fmzoo.core.schema import BUCKET_COUNT, Column, FeatureSchema
from fmzoo.pipeline.components import Transform
from fmzoo.pipeline.config import Config
from fmzoo.transform.graph import TransformGraph
from fmzoo.transform.time_ops import extract_time_parts
from pipeline_support import run_example_gen
from serving_support import to_serving_tensors
from support import run_python

FEATURE_TYPES = {"code": "categorical", "twin": "categorical", "id": "whole", "size": "numeric", "void": "numeric"}
SCHEMA = FeatureSchema("y", "regression", features=FEATURE_TYPES | {"genres": "multi", "tags": "multi"})
FIELDS = {field.name: field for field in SCHEMA.fields}
CODES = ["007", "07", "7", "two\nlines", "tab\there", "true", "日本"]
ROWS = 21_000
MISSING_VALUES = {"code": "", "twin": "", "id": np.nan, "size": np.nan, "void": np.nan, "genres": "", "tags": ""}


def fit_graph(frame, schema, directory):
    graph, path = standard_artifacts.TransformGraph(), directory / "table.csv"
    graph.uri = str(directory / "graph")
    frame.to_csv(path, index=False)
    # With validation rows of its own, ExampleGen holds none out.
    frame[:1].assign(y=-1 if schema.task == "regression" else 1 - frame.y[0]).to_csv(
        validation_path := directory / "valid.csv", index=False
    )
    examples, _ = run_example_gen(directory, schema, [path], [validation_path])
    Transform.test_call(
        examples, graph, Config(data=schema).model_dump_json(), beam_pipeline=beam.Pipeline("FnApiRunner")
    )
    return TransformGraph(directory / "graph", schema)


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    frame = pd.DataFrame(
        {
            "code": [*np.resize(CODES, ROWS - 1), "once"],
            "twin": np.resize(CODES, ROWS),
            "id": 2**53 - 1 - np.arange(ROWS) % 5,
            "size": np.arange(ROWS) * (np.arange(ROWS) >= ROWS / 2) * np.resize([1, 1, np.nan], ROWS),
            "void": np.nan,
            "genres": np.resize(["drama|comedy", "drama", "", "war"], ROWS),
            "tags": "new|sale",
            "y": 1,
        }
    )
    return fit_graph(frame, SCHEMA, tmp_path_factory.mktemp("transform"))


def encode_values(graph, name, *inputs):
    """Each cell's part of the one-hot vector, as a dictionary from row to value."""
    encoded = graph(to_serving_tensors(pd.DataFrame(MISSING_VALUES | {name: list(inputs)}), SCHEMA))
    field_slice = SCHEMA.get_field_slice(FIELDS[name])
    vectors = [defaultdict(float) for _ in inputs]
    for vector, indices, values in zip(vectors, encoded["indices"].numpy(), encoded["values"].numpy(), strict=True):
        assert 0 <= indices.min() <= indices.max() < graph.vocabulary_size
        for index, value in zip(indices[field_slice], values[field_slice], strict=True):
            if value:
                vector[index] += value
    return vectors


def test_each_value_of_each_field_has_a_separate_embedding(graph):
    rows = [row for name in ("code", "twin") for [row] in encode_values(graph, name, *CODES)]
    assert len(set(rows)) == 2 * len(CODES)
    assert min(rows) >= SCHEMA.first_vocabulary_index


def test_missing_rare_and_new_values_take_the_reserved_rows(graph):
    for name, field in FIELDS.items():
        assert encode_values(graph, name, MISSING_VALUES[name]) == [{field.missing_index: 1}]
    assert encode_values(graph, "code", "once", "new") == [{FIELDS["code"].oov_index: 1}] * 2
    assert encode_values(graph, "genres", "|", " | ") == [{FIELDS["genres"].missing_index: 1}] * 2


def test_what_tools_do_to_an_id_is_undone(graph):
    assert encode_values(graph, "code", " 7 ", "7.0", "TRUE", " ") == encode_values(graph, "code", "7", "7", "true", "")


def test_integers_stay_exact_and_an_unknown_one_keeps_its_size(graph):
    exact = {max(vector) for vector in encode_values(graph, "id", *(2**53 - 1 - np.arange(5)))}
    assert len(exact) == 5
    assert min(exact) >= SCHEMA.first_vocabulary_index
    for vector in encode_values(graph, "id", 12, 0.5, np.inf):
        assert vector[FIELDS["id"].oov_index] == 1
        assert sum(vector.values()) == 2


def test_a_list_shares_one_unit_among_its_items(graph):
    [drama], [comedy] = encode_values(graph, "genres", "drama", "comedy")
    pair, long = encode_values(graph, "genres", "drama| comedy|", "|".join(["drama", *"abcdefg"]))
    assert pair == {drama: 0.5, comedy: 0.5}
    assert long == {drama: 1 / 8, FIELDS["genres"].oov_index: 7 / 8}
    with pytest.raises(tf.errors.InvalidArgumentError, match="over 1000 items"):
        encode_values(graph, "genres", "|".join("a" * 1001))


@given(st.lists(st.floats(allow_nan=False, width=32) | st.floats(0, ROWS, width=32), min_size=2, max_size=8))
def test_a_number_is_one_unit_whose_index_grows_with_it(graph, numbers):
    vectors = encode_values(graph, "size", *sorted(numbers))
    assert [sum(vector.values()) for vector in vectors] == pytest.approx([1] * len(numbers))
    assert np.all(np.diff([sum(row * value for row, value in vector.items()) for vector in vectors]) > -1e-4)


def test_the_buckets_are_quantiles_of_the_values_that_are_not_missing(graph):
    lowest, middle, highest = (
        sum(row * value for row, value in vector.items())
        for vector in encode_values(graph, "size", 0, 0.75 * ROWS, ROWS)
    )
    assert highest - lowest == pytest.approx(BUCKET_COUNT / 2, abs=1)
    assert highest - middle == pytest.approx(BUCKET_COUNT / 4, abs=0.2)


@pytest.mark.parametrize("feature_type", ["categorical", "whole", "numeric", "multi"])
def test_a_table_of_one_feature_type_with_no_repeated_value(tmp_path, feature_type):
    frame, schema = (
        pd.DataFrame({"x": [1, 2, 3], "y": 1}),
        FeatureSchema("y", "regression", features={"x": feature_type}),
    )
    graph = fit_graph(frame, schema, tmp_path)
    frame = frame.astype(str) if feature_type in ("categorical", "multi") else frame
    assert graph(to_serving_tensors(frame, schema))["values"].numpy().sum() == (6 if feature_type == "whole" else 3)


def test_variants_count_together_and_a_times_parts_keep_their_indices_among_the_columns(tmp_path):
    features = {"a": "categorical", "at": "date", "b": "categorical", "n": "whole"}
    schema = FeatureSchema("y", "regression", features=features)
    frame = pd.DataFrame({"a": ["5", "5.0"], "at": "1970-01-03", "b": ["TRUE", "true"], "n": -4, "y": 1})
    graph = fit_graph(frame, schema, tmp_path)
    for indices in graph(to_serving_tensors(frame, schema))["indices"].numpy():
        rows = [indices[schema.get_field_slice(field)][0] for field in schema.fields]
        expected = {"a": "5", "at (weekday)": "saturday", "b": "true", "at (day)": "2", "n": "-4"}
        assert list(graph.describe_indices(rows).values()) == list(expected.items())


@pytest.mark.parametrize(
    "task, rows, bucket_count", [("regression", 100, 4), ("regression", 4000, 16), ("binary", 4000, 8)]
)
def test_few_rows_share_few_buckets(tmp_path, task, rows, bucket_count):
    frame = pd.DataFrame({"x": np.arange(rows) / 7, "y": np.arange(rows) % 2})
    schema = FeatureSchema("y", task, *(["1", "0"] if task == "binary" else []), features={"x": "numeric"})
    assert (
        len(np.unique(fit_graph(frame, schema, tmp_path)(to_serving_tensors(frame, schema))["indices"]))
        == bucket_count + 1
    )


def test_a_number_that_is_mostly_0_keeps_the_boundaries_of_its_tail(tmp_path):
    amounts = np.r_[np.zeros(9000), np.random.default_rng(0).lognormal(2, 2, 1000)]
    schema = FeatureSchema("y", "binary", "1", "0", features={"x": "numeric"})
    boundaries = np.unique(
        fit_graph(pd.DataFrame({"x": amounts, "y": np.arange(10_000) % 2}), schema, tmp_path).bucket_boundaries
    )
    assert np.histogram(amounts[9000:], boundaries)[0].max() < 400


def test_values_past_the_cap_are_hashed_alike_in_every_process(tmp_path):
    ids = [*map(str, range(10_000)), "user-42"]
    schema = FeatureSchema("y", "regression", features={"id": "categorical"}, vocabulary=1, buckets=4)
    graph = fit_graph(pd.DataFrame({"id": ids * 2 + ["common"] * 3, "y": 1}), schema, tmp_path)
    common, missing, *rows = graph({"id": ["common", "", *ids]})["indices"].numpy()[:, 0]
    shared, counts = np.unique(rows, return_counts=True)
    assert len(shared) == 4
    assert counts.min() > 2300
    assert missing == 0
    assert common not in shared
    assert schema.first_vocabulary_index < shared.min() <= shared.max() < graph.vocabulary_size
    script = f"""import tensorflow as tf
saved = tf.saved_model.load({str(tmp_path / "graph" / "transform_fn")!r})
print(int(saved.transform_fn({{"context_categorical": tf.constant([["user-42"]])}})["context_indices"][0, 0]))"""
    assert run_python("-c", script, env=os.environ | {"PYTHONHASHSEED": "7"}).stdout.split() == [str(rows[-1])]


@given(
    st.lists(st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1)), min_size=1, max_size=5), st.sampled_from(" T")
)
def test_a_time_gives_its_day_weekday_and_hour(times, separator):
    seconds = np.array([time.replace(tzinfo=timezone.utc).timestamp() // 1 for time in times])
    inputs = {"datetime": [time.isoformat(separator) for time in times], "timestamp": seconds}
    for feature_type, column in inputs.items():
        parts = extract_time_parts(tf.constant(column), Column("at", feature_type, 0))
        assert parts["day"].numpy().tolist() == [(time.date() - date(1970, 1, 1)).days for time in times]
        assert parts["weekday"].numpy().tolist() == [f"{time:%A}".lower().encode() for time in times]
        assert parts["hour"].numpy().tolist() == [time.hour for time in times]


def test_an_empty_time_is_missing_and_another_form_is_rejected():
    parts = extract_time_parts(tf.constant(["", "2024-02-29"]), Column("at", "date", 0))
    assert parts["weekday"].numpy().tolist() == [b"", b"thursday"]
    assert np.isnan(parts["day"][0])
    assert extract_time_parts(tf.constant([1.7e12], tf.float64), Column("at", "timestamp", 0))["day"] == 19675
    assert extract_time_parts(tf.constant(["07:30"]), Column("at", "clock", 0))["hour"] == 7
    with pytest.raises(tf.errors.InvalidArgumentError, match="input at must be like"):
        extract_time_parts(tf.constant(["02/03/2024"]), Column("at", "date", 0))


def test_libffm_entries_go_to_their_fields_with_their_values(tmp_path):
    features = {"line": "libffm", "tags": "multi"}
    schema = FeatureSchema("y", "regression", features=features, slots={"line": 3}, separators={"tags": "^"})
    frame = pd.DataFrame({"line": ["2:7:0.5 0:7:2 2:8:-1", ""] * 2, "tags": "a^b", "y": 1})
    graph = fit_graph(frame, schema, tmp_path)
    indices, values, _ = (part.numpy() for part in graph(to_serving_tensors(frame[:2], schema)).values())
    actual = {
        field.name: [(graph.describe_indices([row])[row][1], value) for row, value in entries if value]
        for field in schema.fields
        for field_slice in [schema.get_field_slice(field)]
        for entries in [zip(indices[0, field_slice], values[0, field_slice], strict=True)]
    }
    expected = {"line (0)": [("7", 2)], "line (1)": [], "line (2)": [("7", 0.5), ("8", -1)]}
    assert actual == expected | {"tags": [("a", 0.5), ("b", 0.5)]}
    assert values[1].sum() == 1
    for line in ("3:7:1", "7:1", "0:7:x", "0:7:nan"):
        with pytest.raises(tf.errors.InvalidArgumentError):
            graph({"line": [line], "tags": [""]})
