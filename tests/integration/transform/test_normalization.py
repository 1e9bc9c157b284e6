"""The reader and the SavedModel must give a raw value the same encoding, or the graph must reject it."""

from dataclasses import replace
from datetime import datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fmzoo
from fmzoo.core.schema import FeatureSchema
from fmzoo.serving.server import serve
from fmzoo.tables.reader import read_batches
from fmzoo.tables.sources import TableReader, open_table
from fmzoo.tables.split_hash import ROW_HASH, read_batches_with_split_hash
from fmzoo.transform.ops import hash_strings, normalize_ids
from serving_support import send_rest_request

IDS = ["5", "-5", "05", "5.5", "true", "false", "a", "a b", "São Paulo"]
START = datetime(2024, 2, 25)
ZONES = {"berlin": "+01:00", "naive": "none", "mixed": "local"}
FEATURE_TYPES = {"id": "categorical", "tags": "multi", "count": "whole", "price": "numeric", "epoch": "timestamp"}
FEATURE_TYPES |= {"clock": "clock", "line": "libfm"} | dict.fromkeys(ZONES, "datetime")


def make_rows(row_count=1500):
    rng = np.random.default_rng(0)
    times = pd.Series(START + pd.to_timedelta(rng.integers(10 * 24 * 60, size=row_count), "min"))
    texts = times.dt.strftime("%Y-%m-%dT%H:%M:%S")
    return pd.DataFrame(
        {
            "id": rng.choice(IDS, row_count),
            "tags": [";".join(rng.choice(IDS, 2)) for _ in range(row_count)],
            "count": rng.integers(-5, 6, row_count),
            "price": rng.normal(size=row_count).round(3),
            "epoch": times.astype("int64") // 10**9,
            "clock": times.dt.strftime("%H:%M"),
            "line": [f"{first}:1 {second}:0.5" for first, second in rng.integers(3, size=(row_count, 2))],
            "berlin": texts + "+01:00",
            "naive": texts,
            "mixed": texts + rng.choice(["Z", "-05:00"], row_count),
            "y": times.dt.hour + rng.normal(0, 3, row_count),
        }
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("normalization")
    (directory / "roles.yaml").write_text(f"data: {{features: {FEATURE_TYPES}}}")
    options = {"label": "y", "model": "fm", "dim": 2, "l2": 1e-4, "epochs": 2, "force": True, "refit": False}
    return fmzoo.load(fmzoo.train(make_rows(), config=directory / "roles.yaml", out=directory / "run", **options).out)


def encode_directly(model, name, value):
    """None if the graph rejects the value."""
    [column] = (column for column in model.declaration.columns if column.name == name)
    with np.errstate(over="ignore"):
        values = np.array([value], object if column.serving_dtype == "string" else column.serving_dtype)
    try:
        return model.saved_model.run({name: values}, "vectors")["vectors"]
    except tf.errors.InvalidArgumentError:
        return None


def encode_through_reader(model, name, text):
    """The other columns are missing."""
    schema = replace(model.declaration, features={name: FEATURE_TYPES[name]})
    [batch] = read_batches(open_table(pd.DataFrame({name: [text]})), schema, include_label=False)
    return next(model.saved_model.run_in_batches(batch, "vectors"))["vectors"]


padding = st.text(" \t\n\u00a0\u2003\u200b\ufeff", max_size=2)
id_variants = st.sampled_from([*IDS, "5.0", "-5.00", "5.", "+5", "TRUE", "False", "tRUE", "", "NA", "new"])
raw_ids = st.tuples(padding, id_variants, padding).map("".join) | st.text("5.0a -", max_size=5)
raw_lists = st.lists(st.tuples(raw_ids, st.sampled_from(";|,")).map("".join), max_size=3).map("".join)
raw_entries = [
    "1:1",
    "2:0.5",
    "1.0:1",
    "0:-1e-2",
    "1:.5",
    "1:0x1",
    "1:",
    "qid:3",
    "#a:1",
    "1:1e50",
    "1:inf",
    "1",
    "1:1:1",
]
raw_lines = st.lists(st.tuples(st.sampled_from(raw_entries), st.sampled_from(" \t\v")).map("".join), max_size=3)
times = st.datetimes(START, START + timedelta(days=10))
zones = ["", "Z", " UTC", "GMT", " EST", "+09:00", "-0330", "+05:45", "-11", " +01:00", "GMT+02", "+24:00", "+9", "z"]
clock_formats = ["%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%H:%M:%S,%f", "%-H:%M", "%I:%M %p", "%I:%M:%S%p", "%H"]
clock_formats += ["%H:%M:99", "%H:99", "24:00", "%H:%M:60", "%H:%M:%S:%S", "%H:%M junk"]
day_formats = ["%Y-%m-%d", "%Y-%-m-%-d", "%Y-02-30", "2023-02-29", "0000-%m-%d", "%Y/%m/%d", "%a, %d %b %Y", "%Y%m%d"]
raw_clocks = st.builds(datetime.strftime, times, st.sampled_from(clock_formats))
clock_suffixes = st.tuples(st.sampled_from(" T"), raw_clocks, st.sampled_from(zones)).map("".join)
raw_days = st.builds(datetime.strftime, times, st.sampled_from(day_formats[:2]) | st.sampled_from(day_formats))
raw_times = st.tuples(st.sampled_from(["", " "]), raw_days, clock_suffixes | st.sampled_from(zones)).map("".join)
RAW_TEXTS = {"id": raw_ids, "tags": raw_lists, "line": raw_lines.map("".join), "clock": raw_clocks}
RAW_TEXTS |= dict.fromkeys(ZONES, raw_times)


@pytest.mark.parametrize("name", RAW_TEXTS)
@given(data=st.data())
@settings(max_examples=50)
def test_the_graph_reads_a_text_as_the_reader_does_or_rejects_it(model, name, data):
    text = data.draw(RAW_TEXTS[name])
    direct = encode_directly(model, name, text)
    if direct is None:
        assert name not in ("id", "tags")
    else:
        np.testing.assert_array_equal(direct, encode_through_reader(model, name, text))


@given(
    name=st.sampled_from(["count", "price", "epoch"]),
    number=st.integers(-6, 6).map(float) | st.floats() | times.map(datetime.timestamp),
    text_format=st.sampled_from(["{!r}", " {:.17e} ", "{:+.17g}"]),
)
@settings(max_examples=30)
def test_the_graph_reads_a_number_as_the_reader_reads_its_text(model, name, number, text_format):
    expected = encode_through_reader(model, name, text_format.format(number))
    np.testing.assert_array_equal(encode_directly(model, name, number), expected)


def test_the_time_zones_are_those_of_the_training_rows(model):
    assert model.declaration.time_zones == ZONES


@given(time=times, minutes=st.integers(-48, 56).map(lambda quarters: 15 * quarters))
def test_one_instant_has_one_encoding(model, time, minutes):
    instant = time.replace(tzinfo=timezone(timedelta(hours=1)))
    elsewhere, expected = (
        instant.astimezone(timezone(timedelta(minutes=minutes))),
        encode_directly(model, "berlin", str(time)),
    )
    np.testing.assert_array_equal(encode_directly(model, "berlin", elsewhere.isoformat()), expected)
    for text_format in ["[%d/%b/%Y:%H:%M:%S %z]", "%a, %d %b %Y %H:%M:%S %z", "%Y-%m-%d %I:%M %p %z"]:
        np.testing.assert_array_equal(encode_through_reader(model, "berlin", elsewhere.strftime(text_format)), expected)
    seconds = instant.timestamp() // 1
    np.testing.assert_array_equal(encode_through_reader(model, "berlin", f"{seconds:.0f}"), expected)
    assert len({encode_directly(model, "epoch", seconds * unit).tobytes() for unit in (1, 1e3, 1e6, 1e9)}) == 1


def test_the_server_gives_an_instant_one_score_or_a_400(model):
    def request_score(name, text):
        row = make_rows(1).drop(columns="y").to_dict("records")[0] | {name: text}
        status, body = send_rest_request(ports, ":predict", {"instances": [row]})
        return body["predictions"][0]["score"] if status == 200 else status

    with serve(model.path) as ports:
        scores = [request_score("berlin", text) for text in ("2024-03-01T14:49:00Z", "2024-03-01T23:49:00+09:00")]
        assert scores[0] == scores[1] != request_score("berlin", "2024-03-01T23:49:00Z")
        for text in ("2024-03-01 02:49:00 PM", "2024-02-31T14:99:00", "2024-02-30", "2024-03-01 14:49 CST"):
            assert request_score("berlin", text) == 400
        assert request_score("naive", "2024-03-01T14:49:00+09:00") == 400
        assert request_score("naive", "2024-03-01T14:49:00Z") == request_score("naive", "2024-03-01 14:49") != 400
        assert request_score("mixed", "2024-03-01T14:49:00+09:00") == request_score("mixed", "2024-03-01 14:49") != 400


@given(first=raw_ids, second=raw_ids)
@example(first="TRUE\u00a0", second="true")
@example(first="5.00", second="\t5")
@settings(max_examples=30)
def test_the_join_and_the_split_hash_agree_with_the_graph_on_which_ids_are_equal(first, second):
    normalized = normalize_ids(tf.constant([first, second])).numpy()
    rows, side_table = pd.DataFrame({"id": [first], "y": 1}), pd.DataFrame({"id": [second], "extra": "found"})
    [table] = TableReader(frames=[side_table]).open_tables(rows)
    [joined] = read_batches(table, FeatureSchema("y", features={"extra": "categorical"}), include_label=False)
    assert (joined["extra"].to_pylist() == ["found"]) == (normalized[0] == normalized[1] != b"")

    schema = FeatureSchema("y", "regression", features={"id": "categorical"})
    both = open_table(pd.DataFrame({"id": [first, second], "y": 1}))
    hashes = pa.Table.from_batches(read_batches_with_split_hash([both], schema, hash_strings))[ROW_HASH]
    # The hash also ignores the spaces inside an id, which only keeps such rows on one side.
    assert (hashes[0] == hashes[1]) == (normalized[0].replace(b" ", b"") == normalized[1].replace(b" ", b""))
