"""Built histories against a brute-force version, and the settings that they need."""

from itertools import chain

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fmzoo.core.errors import InputError
from fmzoo.core.schema import FeatureSchema
from fmzoo.tables import histories, history_partitions
from fmzoo.tables.catalog import HISTORIES_FILE, Catalog
from fmzoo.tables.inference import infer_schema
from fmzoo.tables.sources import open_table
from fmzoo.tables.split_hash import MISSING_TIME, NEGATED_TIMESTAMP

KEYS = {"user": ("user",), "item": ("item",), "user_key": "user", "item_key": "item"}


def make_events(seed, row_count=90):
    """Few times, so that many are tied. Some rows lack a user, an item or a time."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "user": rng.choice(["a", "b", "ab", "7", None], row_count),
            "item": rng.choice(["x", "y", "z", "10", "9", None], row_count),
            "time": rng.choice([*range(-2, 9), np.nan], row_count),
            "y": rng.integers(2, size=row_count).astype(float),
            "weight": rng.choice([0.0, 1, 1, 2], row_count),
        }
    )


def build_histories(frames, schema, directory, previous_file=None, partition_count=3):
    """Returns the histories of each row of `frames`, which are files of several batches, and writes the latest ones."""

    def to_batch(frame, has_events):
        columns = {name: pa.array(frame[name], pa.string() if name in KEYS else None) for name in frame}
        columns[NEGATED_TIMESTAMP] = pa.array(-frame.time.fillna(MISSING_TIME))
        return histories.select_event_columns(pa.RecordBatch.from_pydict(columns), schema, has_events=has_events)

    partitions, names = [directory / str(index) for index in range(partition_count)], list(map(str, range(len(frames))))
    for name, (frame, has_events) in zip(names, frames, strict=True):
        batches = (to_batch(frame[start : start + 25], has_events) for start in range(0, len(frame), 25))
        history_partitions.write_partitions(batches, [partition / name for partition in partitions])
    previous_batches = pq.read_table(previous_file).to_batches() if previous_file else []
    history_partitions.write_partitions(previous_batches, [partition / "previous" for partition in partitions])
    for partition in partitions:
        paths = {partition / name: partition / "histories" / name for name in names}
        batches, previous_batches = map(history_partitions.read_partition, (paths, [partition / "previous"]))
        index = histories.HistoryIndex(batches, schema, partition, partition / "latest", previous_batches)
        history_partitions.write_partition_histories(index, paths)
    history_partitions.merge_latest_events(directory.glob("*/latest"), directory / HISTORIES_FILE)
    arrays = (history_partitions.join_histories(directory.glob(f"*/histories/{name}")) for name in names)
    return pa.chunked_array(chain.from_iterable(arrays)).to_pylist()


def compute_history(events, user, time, schema):
    preceding_events = [
        (event.time, event.item)
        for event in events.itertuples()
        if user and event.user == user and event.item and event.time < time and event.weight > 0
        if event.y or schema.task != "binary"
    ]
    return "|".join(item for _, item in sorted(preceding_events)[-schema.history :]) or "|"


@settings(max_examples=12)
@given(st.integers(0, 1000), st.sampled_from(["binary", "regression", "retrieval"]), st.sampled_from([1, 3, 50]))
def test_histories_equal_a_loop_over_all_files(tmp_path_factory, seed, task, length):
    schema, events = FeatureSchema("y", task, **KEYS, weight="weight", history=length), make_events(seed)
    train, directory = events[:70], tmp_path_factory.mktemp("histories")
    with pytest.MonkeyPatch.context() as patch:  # Users and ties then span batches.
        patch.setattr(histories, "READ_BATCH_SIZE", 7)
        patch.setattr(histories, "MAX_BLOCK_ITEMS", 100)
        frames = [(train[:30], True), (train[30:], True), (events[70:], False)]
        actual = build_histories(frames, schema, directory, partition_count=1 + seed % 7)
    assert actual == [compute_history(train, row.user, row.time, schema) for row in events.itertuples()]
    users, latest = Catalog(directory, schema).histories
    expected = {user: compute_history(train, user, np.inf, schema) for user in train.user}
    assert dict(zip(users.keys.to_pylist(), latest.to_pylist(), strict=True)) == {
        user: history for user, history in expected.items() if history != "|"
    }


@pytest.mark.parametrize("first_time", [5, 3, -9], ids=["later events", "overlapping events", "a cumulative file"])
def test_a_second_run_continues_the_stored_histories(tmp_path_factory, first_time):
    schema, events = FeatureSchema("y", "binary", **KEYS, history=3), make_events(0, 200).assign(weight=1.0)
    first, second = (tmp_path_factory.mktemp(name) for name in ("first", "second"))
    build_histories([(events[events.time < 5], True)], schema, first)
    new_rows = events[events.time >= first_time]
    actual = build_histories([(new_rows, True)], schema, second, first / HISTORIES_FILE, partition_count=2)
    for row, history in zip(new_rows.itertuples(), actual, strict=True):
        assert row.time < 5 or history == compute_history(events, row.user, row.time, schema)


def test_a_log_without_events_gives_empty_histories(tmp_path):
    schema = FeatureSchema("y", "binary", **KEYS, history=3)
    assert set(build_histories([(make_events(0).assign(y=0.0), True)], schema, tmp_path)) == {"|"}
    assert not len(Catalog(tmp_path, schema).histories[0])


def test_a_key_with_the_separator_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"'a\|b' contains"):
        build_histories(
            [(make_events(0).assign(item="a|b"), True)], FeatureSchema("y", "binary", **KEYS, history=3), tmp_path
        )


FRAME = make_events(0).dropna().drop(columns="weight").assign(item=lambda frame: frame.index % 5, seen="1,2,3")


def test_a_sequence_gets_its_length_and_a_categorical_item_key():
    schema = infer_schema(
        [open_table(FRAME)], [], FeatureSchema("y", item=("item",), features={"seen": "sequence"})
    ).schema
    assert (schema.features["item"], schema.separators, schema.sequence_lengths) == (
        "categorical",
        {"seen": ","},
        {"seen": 3},
    )


def test_the_item_key_is_never_the_alias_of_another_id():
    items = np.arange(4000) % 300
    frame = pd.DataFrame(
        {
            "product_id": items + 5000,
            "item": items,
            "user": items % 7,
            "time": range(4000),
            "y": np.arange(4000) % 11 % 2,
        }
    )
    schema = FeatureSchema("y", **KEYS, time="time", history=5, ids=("product_id",))
    assert infer_schema([open_table(frame)], [], schema).schema.aliases == {"product_id": "item"}


@pytest.mark.parametrize(
    ("columns", "changes", "message"),
    [
        ({}, {"time": None}, "history= needs the order of the events; name its column in time="),
        ({}, {"user": (), "user_key": None}, "history= needs user= and item="),
        ({}, {"features": {"item": "whole"}}, "the item's key 'item' to be categorical"),
        ({}, {"weights_only": True}, "name it in sequence="),
        ({"History": "a"}, {}, "builds the column 'History', which .* already has"),
        ({}, {"history": 1001}, "history must be between 0 and 1000"),
        (
            {},
            {"history": None, "item": (), "item_key": None, "features": {"seen": "sequence"}},
            "sequence= needs item=",
        ),
    ],
)
def test_invalid_settings_name_the_fix(columns, changes, message):
    with pytest.raises(ValueError, match=message):
        infer_schema(
            [open_table(FRAME.assign(**columns))],
            [],
            FeatureSchema("y", **KEYS | {"time": "time", "history": 5} | changes),
        )
