"""The inference and the validation of vector columns and of free text."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from fmzoo.core.config import ReadingConfig, SideTable
from fmzoo.core.errors import InputError
from fmzoo.core.schema import MAX_VECTOR_LENGTH, FeatureSchema
from fmzoo.pipeline.compatibility import merge_previous_schema, validate_schema_compatibility
from fmzoo.tables.inference import infer_schema
from fmzoo.tables.reader import read_batches
from fmzoo.tables.sources import TableReader, open_table

ROW_COUNT = 600
VECTORS = np.random.default_rng(0).normal(size=(ROW_COUNT, 4)).round(4)
TITLES = [f"The red boat {index}" for index in range(ROW_COUNT)]


def make_frame(values, **columns):
    """Returns a frame in which `x` cycles through `values`, with a second feature and a label."""
    x = (list(values) * ROW_COUNT)[:ROW_COUNT]
    return pd.DataFrame({"x": x, "g": np.resize(list("abc"), ROW_COUNT), "y": np.arange(ROW_COUNT) % 2, **columns})


def infer_from_source(source, side_frames=(), joins=(), label="y", **settings):
    tables = TableReader(ReadingConfig(join=joins), side_frames).open_tables(source)
    return infer_schema(tables, [], FeatureSchema(label, split="random", **settings)).schema


def read_values(frame, schema):
    return pa.Table.from_batches(read_batches(open_table(frame), schema, include_label=False))["x"].to_pylist()


def test_vectors_are_inferred_in_every_format(write):
    lists = make_frame(VECTORS.tolist())
    sources = [
        lists,
        make_frame(VECTORS.astype(np.float32)),
        write(lists.to_parquet(), "table.parquet"),
        write(make_frame(map(json.dumps, VECTORS.tolist())).to_csv(index=False), "json.csv"),
        write(make_frame(map(str, VECTORS)).to_csv(index=False), "numpy.csv"),
        make_frame(["0.5 -1.25 3 4", "0.1 0.2 0.3 1e-3"]),
        make_frame(["0.0|1.0|0.0|0.0", "1.0|0.0|0.0|0.0"]),
    ]
    for source in sources:
        schema = infer_from_source(source)
        assert (schema.features["x"], schema.vector_lengths) == ("vector", {"x": 4})
    assert infer_from_source(lists, features={"x": "ignore"}).vector_lengths == {}


def test_float_seq_in_a_side_table_is_a_vector_even_if_it_holds_integers(write):
    side_table = write("g:token\tv:float_seq\ttags:token_seq\na\t1 0 0\t1 2\nb\t0 2 0\t3 4\n", "table.item")
    schema = infer_from_source(make_frame("pq"), joins=(SideTable(str(side_table)),))
    assert (schema.features["tags"], schema.vector_lengths) == ("multi", {"v": 3})


@pytest.mark.parametrize("missing_values", [[None, [], [np.nan] * 4], ["", "NA", "[]", "[nan, NaN, nan, nan]"]])
def test_missing_vectors_are_null(missing_values):
    frame = make_frame([*missing_values, [0.5, 1, 2, 3] if None in missing_values else "0.5|1|2|3"])
    schema = infer_from_source(frame, features={"x": "vector"})
    *actual_missing, present = read_values(frame, schema)[: len(missing_values) + 1]
    assert actual_missing == [None] * len(missing_values)
    assert list(map(float, present.split("|"))) == [0.5, 1, 2, 3]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("1.5|2", "does not have the 4 numbers"),
        ("1.5|2|3|4|5", "does not have the 4 numbers"),
        *((value, "is not a vector of finite numbers") for value in ["1.5|2|x|4", "1.5|nan|3|4", "1.5|inf|3|4"]),
        ("1.5|1e999|3|4", "is not a vector of finite numbers"),
        ("0,5|1,5", "is not a vector of finite numbers"),
    ],
)
def test_invalid_vector_is_reported_with_its_row(value, message):
    with pytest.raises(InputError, match=f"row 1, column 'x': .* {message}"):
        infer_from_source(make_frame([value, *["0.5|1|2|3"] * 9]))


def test_column_without_usable_vectors_is_rejected():
    with pytest.raises(InputError, match="column 'x' has no vector"):
        infer_from_source(make_frame("pq"), features={"x": "vector"})
    with pytest.raises(InputError, match="column 'x' has vectors of 4,097 numbers"):
        infer_from_source(make_frame(["1|" * MAX_VECTOR_LENGTH + "1"])[:10], features={"x": "vector"})


def test_retraining_keeps_the_vector_length():
    previous_schema = infer_from_source(make_frame(VECTORS))
    schema, table = merge_previous_schema(
        FeatureSchema("y"), previous_schema, open_table(make_frame(VECTORS[:, :3])), "1"
    )
    with pytest.raises(InputError, match="does not have the 4 numbers"):
        infer_schema([table], [], schema)
    with pytest.raises(InputError, match="has vectors of 4 numbers in 'x', not 3"):
        validate_schema_compatibility(previous_schema, infer_from_source(make_frame(VECTORS[:, :3])), "1")


@pytest.mark.parametrize(
    ("values", "expected_type"),
    [
        (TITLES, "text"),
        ([*TITLES[:500], *TITLES[:50], *[None] * 50], "text"),
        ([f"東京の赤い船{index}" for index in range(ROW_COUNT)], "text"),
        (["Home and garden tools", "Toys and board games"], "categorical"),
        (TITLES[:200], "categorical"),
        ([f"Ann Lee{index}" for index in range(ROW_COUNT)], "ignore"),
        ([f"ab-cd-ef-{index}" for index in range(ROW_COUNT)], "ignore"),
    ],
)
def test_only_phrases_that_rarely_recur_are_inferred_as_text(values, expected_type):
    assert infer_from_source(make_frame(values)).features["x"] == expected_type


def test_recurring_title_is_an_alias_of_its_id_unless_declared_as_text():
    frame = make_frame(TITLES[:150], movie_id=np.arange(ROW_COUNT) % 150)
    assert infer_from_source(frame).aliases == {"x": "movie_id"}
    schema = infer_from_source(frame, features={"x": "text"})
    assert (schema.features["x"], schema.aliases) == ("text", {})


def test_retrieval_infers_text_for_the_item_but_not_for_the_context():
    item_ids = np.minimum(np.arange(ROW_COUNT), 500)
    events = pd.DataFrame({"user": np.arange(ROW_COUNT) % 20, "item": item_ids, "review": TITLES})
    items = pd.DataFrame({"item": range(ROW_COUNT), "title": TITLES})
    schema = infer_from_source(events, [items], label="", user=("user",), item=("item",))
    assert (schema.features["review"], schema.features["title"], schema.item) == ("ignore", "text", ("item", "title"))
