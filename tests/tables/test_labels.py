"""Inference and reading of several labels, and of several classes."""

import numpy as np
import pandas as pd
import pytest

from fmzoo.core.errors import InputError
from fmzoo.core.schema import FeatureSchema
from fmzoo.options import build_config
from fmzoo.tables.batching import get_targets
from fmzoo.tables.inference import infer_schema
from fmzoo.tables.reader import read_batches
from fmzoo.tables.sources import open_table

ROW_COUNT = 600
DRAWS = np.random.default_rng(0).random((3, ROW_COUNT))


def infer_labels(columns, label=None, **options):
    table = open_table(
        pd.DataFrame(
            {"x": np.resize(["a", "b"], ROW_COUNT)}
            | {name: np.resize(values, ROW_COUNT) for name, values in columns.items()}
        )
    )
    schema = infer_schema([table], [], build_config({"label": label or list(columns), **options}).data).schema
    return schema, get_targets(next(read_batches(table, schema, include_label=True)), schema)


def test_labels_may_be_mixed_and_missing_and_are_no_inputs():
    columns = {"Click": ["yes", "no", ""], "a, b": ["2.5", "NA", "4", "nan", "1"], "spam": ["ham", "spam", "spam"]}
    schema, targets = infer_labels(columns, 'click, "a, b",SPAM')
    assert schema.label_names == list(columns)
    assert schema.other_labels == {"a, b": (), "spam": ("spam", "ham")}
    assert list(schema.features) == ["x"]
    np.testing.assert_array_equal(targets[:4], [[1, 2.5, 1], [0, np.nan, 0], [np.nan, 4, 0], [1, np.nan, 1]])


def test_a_column_whose_name_has_a_comma_is_one_label():
    assert infer_labels({"a,b": [0, 1], "a": [0, 1, 1], "b": [0, 0, 1]}, "a,b")[0].label_names == ["a,b"]


def test_positive_applies_to_each_label_that_has_the_value():
    columns = {"c": [0, 1], "a": ["p", "p", "q"], "b": ["q", "p", "p", "p"]}
    with pytest.raises(InputError, match="no binary label has the value 'r'"):
        infer_labels(columns, positive="r")
    schema, _ = infer_labels(columns, positive="p")
    assert [label_schema.positive for label_schema in schema.label_schemas] == ["1", "p", "p"]


def test_a_configuration_file_repeats_the_labels_and_the_option_replaces_them(tmp_path):
    columns = {"click": DRAWS[0] < 0.6, "buy": DRAWS[0] < 0.2, "rating": [1, 2, 3]}
    schema, _ = infer_labels(columns)
    (path := tmp_path / "fmzoo.yaml").write_text(build_config({}).model_copy(update={"data": schema}).to_yaml())
    assert infer_labels(columns, "click", config=path)[0].label_names == ["click"]
    assert infer_labels(columns, "buy,rating", config=path)[0].label_names == ["buy", "rating"]
    assert build_config({"config": path}).data == infer_labels(columns, config=path)[0] == schema


def test_declared_parents_replace_one_labels_inferred_ones(write):
    columns = {"click": DRAWS[0] < 0.7, "cart": DRAWS[0] < 0.4, "like": DRAWS[1] < 0.2, "rating": [1, 2, 3]}

    def infer_parents(declared):
        return infer_labels(columns, config=write(f"data: {{label_parents: {declared}}}"))[0].label_parents

    assert infer_parents("{like: [click]}") == {"cart": ("click",), "like": ("click",)}
    assert infer_parents("{cart: []}") == {"cart": ()}
    for declared, message in [
        ("{click: [cart]}", "has the cycle"),
        ("{like: [rating]}", "'rating', which is not a binary"),
    ]:
        with pytest.raises(InputError, match=message):
            infer_parents(declared)


def test_a_validation_file_needs_each_label():
    frame = pd.DataFrame({"x": ["a", "b"] * 10, "y": [0, 1] * 10, "z": np.arange(20.0)})
    with pytest.raises(InputError, match="has no rows for 'z'"):
        infer_schema([open_table(frame)], [open_table(frame.assign(z=np.nan))], FeatureSchema("y,z"))


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (
            {"buy": DRAWS[0] < 0.2, "click": DRAWS[0] < 0.7, "cart": DRAWS[0] < 0.4},
            {"cart": ("click",), "buy": ("click", "cart")},
        ),
        ({"click": DRAWS[0] < 0.5, "like": DRAWS[1] < 0.2}, {}),
        ({"click": DRAWS[0] < 0.5, "copy": DRAWS[0] < 0.5}, {"copy": ("click",)}),
        ({"click": DRAWS[0] < 0.5, "buy": (DRAWS[0] < 0.2) | (DRAWS[0] == DRAWS[0].max())}, {}),
        ({"click": DRAWS[0] < 0.9, "buy": DRAWS[0] < 0.02}, {}),
        ({"click": DRAWS[0] < 0.5, "buy": np.where(DRAWS[0] < 0.5, DRAWS[1] < 0.3, np.nan)}, {}),
    ],
    ids=["a funnel", "independent", "equal", "one counterexample", "too few rows to tell", "missing without a click"],
)
def test_a_label_is_conditional_only_on_clear_evidence(columns, expected):
    assert infer_labels(columns)[0].label_parents == expected


@pytest.mark.parametrize(
    ("values", "options", "classes", "indices"),
    [
        (["Drama", "comedy", "Drama", " DRAMA", "none"], {}, ("comedy", "Drama", "none"), [1, 0, 1, 1, 2]),
        (["10", "2", "2", "2.0", "1"], {"task": "multiclass"}, ("1", "2", "10"), [2, 1, 1, 1, 0]),
        (["it's", "b", "c"], {}, ("b", "c", "it's"), [2, 0, 1, 2, 0]),
    ],
)
def test_classes_are_sorted_and_keep_their_most_frequent_spelling(values, options, classes, indices):
    schema, targets = infer_labels({"y": values}, **options)
    assert (schema.task, schema.classes, targets[:5].argmax(axis=1).tolist()) == ("multiclass", classes, indices)


def test_a_hundred_classes_are_accepted():
    assert len(infer_labels({"y": [f"c{index}" for index in range(100)]})[0].classes) == 100


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"y": [f"c{index}" for index in range(101)]}, "more than 100 classes"),
        ({"y": ["ham", "spam"] * 299 + ["ham", "Total"]}, "a binary label has two values.*task='multiclass'"),
        ({"y": ["yes", "no", "NA"]}, "row 3, column 'y': 'NA' is not a valid label"),
        ({"y": ["a", "b", "c", ""]}, "row 4, column 'y': an empty value is not a valid label"),
        ({"y": [0, 1], "z": ["a", "b", "c"]}, "each of several labels must be binary or numeric"),
        ({"y": [0, 1], "z": [""]}, "'z': every label is missing"),
        ({"y": [0, 1], "z": ["1.5", "2", "", "7"] * 149 + ["many"]}, "column 'z': 'many' is not a finite number"),
        ({"y": [0, 1], "z": ["0", "1", "NA"] * 199 + ["2"]}, "row 598, column 'z': '2' is neither"),
    ],
)
def test_an_invalid_label_is_named(columns, message):
    with pytest.raises(InputError, match=message):
        infer_labels(columns)


def test_a_label_cannot_be_declared_an_input():
    with pytest.raises(InputError, match="'z' is the label, and cannot also be a feature"):
        FeatureSchema("y", other_labels={"z": ()}, features={"z": "numeric"})
