"""Schema inference: feature types, the task and the positive class, and the errors for invalid data."""

import numpy as np
import pandas as pd
import pytest

from fmzoo.core.errors import InputError
from fmzoo.core.schema import FeatureSchema
from fmzoo.tables.inference import infer_schema
from fmzoo.tables.sources import open_table
from fmzoo.tables.table import MAX_COLUMNS

ROW_COUNT = 120
RNG = np.random.default_rng(0)


def make_frame(x=("a", "b"), y=("0", "1"), row_count=ROW_COUNT):
    """Returns a frame in which the feature `x` and the label `y` cycle through their values."""
    columns = {"other": ["p", "q", "r"], "x": x, "y": y}
    return pd.DataFrame({name: np.resize(np.array(values, object), row_count) for name, values in columns.items()})


def infer_from_sources(*sources, valid_frames=(), **settings):
    train_tables, valid_tables = list(map(open_table, sources)), list(map(open_table, valid_frames))
    return infer_schema(train_tables, valid_tables, FeatureSchema("y", **settings))


def infer_from_values(x=("a", "b"), y=("0", "1"), row_count=ROW_COUNT, **settings):
    return infer_from_sources(make_frame(x, y, row_count), **settings)


@pytest.mark.parametrize(
    ("values", "expected_type"),
    [
        (["a", "b", None], "categorical"),
        (["a", "b", ""], "categorical"),
        (["NA", "US", "DE"], "categorical"),
        (["1", "2", "-3", None], "whole"),
        (["1.0", "2.0", "NA", "n/a", "?", "NULL", " "], "whole"),
        (["1.5", "2", "1e3", "-inf", "nan"], "numeric"),
        (["007", "7", "12"], "categorical"),
        (["+4915112", "+4915113"], "categorical"),
        (["9007199254740990", "9007199254740991"], "whole"),
        (["9007199254740992", "9007199254740993"], "categorical"),
        (["12_3", "1_23"], "categorical"),
        (["68fd1e64", "80e26c9b", "12345678", "1234e567"], "categorical"),
        (["1", "2", "3", "4+"], "categorical"),
        (["a|b", "c", None], "multi"),
        (["1|2", "3"], "multi"),
        (["17^20", "3"], "multi"),
        (["Heat, The", "Up"], "categorical"),
        (["2024-01-31", "2024-02-01 00:00:00", "NaT"], "date"),
        (["31/01/2024", "01/02/2024"], "date"),
        (["01-Jan-1995", "4-Feb-1971"], "date"),
        (["2024-01-31T10:00:00Z", "2024-02-01"], "datetime"),
        (["9:30", "17:05"], "clock"),
        (["1.2.10", "1.3.11"], "categorical"),
        (["978300760", "978302109"], "whole"),
        (["same"], "ignore"),
        ([None], "ignore"),
        (["sale", None], "categorical"),
        ([f"r{i}" for i in range(ROW_COUNT)], "ignore"),
        (range(ROW_COUNT), "ignore"),
        ([*range(ROW_COUNT - 2), 5, None], "ignore"),
        (["+12", "-7", "0"], "whole"),
        (["1.000000007e+09", "1.000000008e+09"], "whole"),
        ([*(10**9 + np.arange(ROW_COUNT - 1) % 9), 0.5], "whole"),
        ([*(f"{i:05}" for i in range(0, 30_000, 1000)), "T8H1N"], "categorical"),
        (["10%", "20%"], "categorical"),
        (RNG.permutation(ROW_COUNT) + 5000, "ignore"),
        (np.sort(RNG.choice(10**9, ROW_COUNT, replace=False)), "whole"),
        (RNG.choice(10**6, ROW_COUNT, replace=False), "whole"),
        (RNG.random(ROW_COUNT), "numeric"),
    ],
)
def test_feature_type_is_the_same_for_a_dataframe_and_its_csv(values, expected_type, write):
    frame = make_frame(list(values))
    assert infer_from_sources(frame).schema.features["x"] == expected_type
    assert infer_from_sources(write(frame.to_csv(index=False))).schema.features["x"] == expected_type


def test_code_after_the_head_makes_integers_categorical():
    values = [*map(str, np.arange(49_999) % 9), "007"]
    assert infer_from_values(values, row_count=len(values)).schema.features["x"] == "categorical"


def test_id_that_repeats_only_after_the_head_is_not_a_row_id():
    values = [f"u{index % 25_000}" for index in range(50_000)]
    assert infer_from_values(values, row_count=len(values)).schema.features["x"] == "categorical"


@pytest.mark.parametrize(
    ("name", "distinct_count", "settings", "expected_type"),
    [
        ("timestamp", ROW_COUNT, {}, "timestamp"),
        ("createdAt", ROW_COUNT, {}, "timestamp"),
        ("x", ROW_COUNT, {"time": "x"}, "timestamp"),
        ("candidate_id", ROW_COUNT, {}, "whole"),
        ("timestamp", 9, {}, "whole"),
    ],
)
def test_unix_time_is_detected_by_column_name_or_time_option(name, distinct_count, settings, expected_type):
    seconds = 978_300_760 + np.random.default_rng(0).choice(10**7, distinct_count, replace=False)
    frame = make_frame(seconds).rename(columns={"x": name})
    assert infer_from_sources(frame, **settings).schema.features[name] == expected_type


def test_empty_table_does_not_change_the_result():
    assert infer_from_sources(make_frame(row_count=0), make_frame()) == infer_from_sources(make_frame())


@pytest.mark.parametrize(
    ("values_by_table", "expected_type"),
    [
        ([["1", "2"], ["1"], ["007"]], "categorical"),
        ([["same"], ["same"]], "ignore"),
        ([["same"], ["same"], ["other"]], "categorical"),
    ],
)
def test_feature_type_is_inferred_from_all_tables(values_by_table, expected_type):
    assert infer_from_sources(*map(make_frame, values_by_table)).schema.features["x"] == expected_type


def test_separator_is_inferred_from_all_tables():
    frames = make_frame(["Science Fiction", "War"]), make_frame(["Science Fiction|War"])
    assert infer_from_sources(*frames).schema.separators == {"x": "|"}


def test_minimum_row_count_applies_to_the_sum_over_tables():
    assert infer_from_sources(make_frame(row_count=5), make_frame(row_count=5)).schema.task == "binary"
    with pytest.raises(InputError, match=r"9 rows.* 10"):
        infer_from_sources(make_frame(row_count=5), make_frame(row_count=4))


def test_weight_column_is_not_a_feature():
    assert [column.name for column in infer_from_values(["1", "2"], weight="x").schema.columns] == ["other"]


def test_separator_of_a_declared_list_is_inferred():
    assert infer_from_values(["a; b", "c"], features={"x": "multi"}).schema.separators == {"x": ";"}


def test_declared_type_overrides_inference_case_insensitively():
    assert infer_from_values(["1", "2"], features={"X": "numeric"}).schema.features["x"] == "numeric"


@pytest.mark.parametrize(
    ("labels", "expected_positive", "is_chosen_by_frequency"),
    [
        (["1", "1", "0"], "1", False),
        (["1.0", "+1", "-1"], "1", False),
        (["True", "true", "FALSE"], "true", False),
        (["Yes", "yes", "no"], "yes", False),
        (["stay", "stay", "churn"], "churn", True),
        (["none", "none", "click"], "click", True),
        (["2", "2", "1"], "2", False),
        (["0.9", "0.9", "0.1"], "0.9", False),
        (["-5", "-5", "-20"], "-5", False),
        (["spam", "spam", "not spam"], "spam", False),
        (["Fraud", "Fraud", "non-fraud"], "fraud", False),
        (["active", "active", "inactive"], "active", False),
        (["liked", "liked", "disliked"], "liked", False),
    ],
)
def test_positive_class_is_inferred(labels, expected_positive, is_chosen_by_frequency):
    result = infer_from_values(y=labels)
    assert result.schema.task == "binary"
    assert result.schema.positive == expected_positive
    assert ("rarer" in result.notes["y"]) == is_chosen_by_frequency


def test_three_numeric_labels_imply_regression():
    assert infer_from_values(y=["1", "2", "3"]).schema.task == "regression"


def test_declared_task_overrides_inference():
    assert infer_from_values(task="regression").schema.task == "regression"


def test_declared_positive_class_is_normalized():
    assert infer_from_values(y=["Yes", "No"], positive="NO").schema.positive == "no"


@pytest.mark.parametrize(
    ("arguments", "error_pattern"),
    [
        ({"y": ["1"]}, "column 'y': every .*'1'"),
        ({"y": ["0", "1", None]}, "row 3, column 'y': .*empty.* label"),
        ({"y": ["1", "NA"]}, "row 2, column 'y': 'NA' .* label"),
        ({"y": ["1", "2", "3", "good"]}, "row 4, column 'y': 'good' .*finite"),
        ({"y": ["1", "2", "inf"]}, "row 3, column 'y': 'inf' .*finite"),
        ({"y": ["-1", "0", "1"], "task": "binary"}, "column 'y': .*'-1', '0', '1'"),
        ({"y": ["cat", "dog", "fox"], "task": "binary"}, "column 'y': .*'cat', 'dog', 'fox'"),
        ({"y": ["yes", "no"], "task": "regression"}, "'yes' .*finite"),
        ({"y": ["1"] + ["0"] * ROW_COUNT}, "column 'y': .*one row.*'1'"),
        ({"positive": "2"}, "column 'y': .*'2'.*positive="),
        (
            {"x": [*map(str, range(40)), "forty"]},
            "row 41, column 'x': 'forty' .*number.*categorical=",
        ),
        ({"y": ["0", "1"] * 59 + ["1", "11"]}, "row 120, column 'y': '11' .*'1'.*'0'"),
        ({"x": [f"${i}.50" for i in range(40)]}, r"'\$0.50' .*number"),
        ({"x": [f"{i}.5 kg" for i in range(40)]}, "'0.5 kg' .*number"),
        ({"x": [f"{i} 500" for i in range(1, 40)]}, "'1 500' .*number"),
        ({"x": [*np.arange(20) / 7, *["soon"] * 6]}, "'soon' .*number"),
        ({"x": [f"{i}.5 kg" for i in range(25)], "row_count": 25}, "'0.5 kg' .*number"),
        ({"x": ["1.200,50", "13.400,00"]}, "'1.200,50' .*number"),
        ({"y": ["0", "1"] * 15 + ["15"], "row_count": 31}, "row 31, column 'y': '15' .*'1'.*'0'"),
        ({"x": ["950", "1,200"]}, "row 2, column 'x': '1,200' .*number"),
        ({"features": {"x": "numeric"}}, "row 1, column 'x': 'a' .*number"),
        ({"features": {"othre": "ignore"}}, "'othre'; did you mean 'other'"),
        ({"features": {"x": "ignore", "other": "ignore"}}, "no feature.*categorical=.*numeric="),
        ({"x": ["01/02/2024", "02/01/2024"]}, "row 1, column 'x': .*date_order="),
        ({"x": ["13/02/2024", "02/13/2024"]}, "row 2, column 'x': '02/13/2024' .*dmy"),
        ({"x": ["2024-01-01"] * 20 + ["2024-02-30"]}, "row 21, column 'x': '2024-02-30' .*date"),
        ({"x": ["1", "-1"], "weight": "x"}, "row 2, column 'x': '-1' .*weight"),
        ({"x": ["0"], "weight": "x"}, "column 'x': .*weight.* 0"),
        ({"x": ["1", None], "time": "x"}, "row 2, column 'x': .*empty.*time="),
        ({"weight": "Y"}, "'y' .*label.*weight"),
        ({"row_count": 0}, "no rows"),
        ({"row_count": 6}, "6 rows.* 10"),
        ({"valid_frames": [make_frame(y=["1"])]}, "one class.*valid="),
        ({"valid_frames": [make_frame(y=["0", "2"])]}, "'2' .*'1'.*'0'"),
    ],
)
def test_invalid_input_is_rejected(arguments, error_pattern):
    with pytest.raises(InputError, match=error_pattern):
        infer_from_values(**arguments)


def test_widest_table_fits_in_the_memory_limit(write):
    frame = pd.DataFrame(np.random.default_rng(0).integers(2, size=(30, MAX_COLUMNS))).rename(columns={0: "y"})
    schema = infer_from_sources(write(frame.to_csv(index=False))).schema
    assert len(schema.fields) == MAX_COLUMNS - 1
