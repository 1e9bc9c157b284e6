"""Schema inference for events without labels, and the files of the catalog."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fmzoo.core.errors import InputError
from fmzoo.core.normalization import build_normalized_id_sql
from fmzoo.core.schema import FeatureSchema
from fmzoo.tables.catalog import Catalog
from fmzoo.tables.catalog_writer import PreviousCatalog, write_catalog
from fmzoo.tables.inference import infer_schema
from fmzoo.tables.keys import format_keys
from fmzoo.tables.reader import read_batches
from fmzoo.tables.sources import TableReader
from fmzoo.tables.stored_side_tables import write_side_tables
from fmzoo.tables.table import connect_database

RNG = np.random.default_rng(0)
EVENTS = pd.DataFrame({"who": RNG.integers(30, size=300), "what": RNG.integers(20, size=300)})
TRACKS = pd.DataFrame({"what": range(25), "artist": [f"a{number % 5}" for number in range(25)]})
ARTISTS = pd.DataFrame({"artist": [f"a{number}" for number in range(5)], "fee": [0.5, 1.5, 2.5, 3.5, 4.5]})


def infer_event_schema(events=EVENTS, side_tables=(), **settings):
    declared = FeatureSchema(**{"user": ("who",), "item": ("what",)} | settings)
    return infer_schema(TableReader(frames=side_tables).open_tables(events), [], declared).schema


def test_events_without_a_label_or_with_one_value_are_retrieval_with_categorical_keys():
    for schema in (infer_event_schema(), infer_event_schema(EVENTS.assign(played="Yes"), label="played")):
        assert (schema.task, schema.key_names) == ("retrieval", ["who", "what"])
        assert schema.features == {"who": "categorical", "what": "categorical"}


def test_a_side_tables_columns_join_the_group_of_its_key():
    users = pd.DataFrame({"who": range(30), "age": np.arange(30) % 4})
    for schema in (
        infer_event_schema(side_tables=[TRACKS, ARTISTS, users]),
        infer_event_schema(EVENTS.assign(y=np.arange(300) % 2), [TRACKS, ARTISTS, users], label="y"),
    ):
        assert (schema.user, schema.item) == (("age", "who"), ("artist", "fee", "what"))


def test_a_column_that_reveals_the_item_describes_the_item():
    events = EVENTS.merge(TRACKS, how="left").assign(
        artist=lambda rows: rows.artist.mask(rows.index % 10 == 0).mask(rows.index == 7, "a typo"),
        sku=lambda rows: rows.what.astype(str) + RNG.choice(["-s", "-m"], 300),
        price=lambda rows: rows.what + RNG.random(300),
        age=EVENTS.who % 4,
        device=RNG.choice(["a", "b"], 300),
        seconds=RNG.random(300),
        is_first=np.arange(300) < 2,
    )
    assert infer_event_schema(events).item == ("artist", "price", "sku", "what")


@pytest.mark.parametrize("item", [("artist", "track"), ("tags", "artist", "track"), ("track", "plays", "artist")])
def test_a_labelled_models_key_is_the_column_that_identifies_the_item(item):
    rows = EVENTS.merge(TRACKS).rename(columns={"what": "track"})
    rows = rows.assign(y=np.arange(300) % 2, tags=np.resize(["a|b", "c"], 300), plays=RNG.integers(99, size=300))
    assert infer_event_schema(rows, label="y", item=item).key_names == ["who", "track"]


def test_side_columns_stay_context_if_there_is_no_other():
    rows = EVENTS[["what"]].assign(y=np.arange(300) % 2)
    assert infer_event_schema(rows, [TRACKS], label="y", user=()).item == ("what",)


@pytest.mark.parametrize(
    ("events", "settings", "message"),
    [
        (EVENTS, {"user": ()}, "no label is named.*user= and item="),
        (EVENTS, {"user": ("whoo",)}, "no column 'whoo'"),
        (EVENTS.assign(who=EVENTS.who.mask(EVENTS.index == 7)), {}, "row 8, column 'who': an empty value is not a key"),
        (EVENTS.assign(what=EVENTS.what.mask(EVENTS.index == 2, " ").astype(str)), {}, "row 3, column 'what'"),
        (EVENTS.assign(what=5), {}, "only one item"),
        (EVENTS.assign(who=range(300)), {}, "every user has a single event and no features"),
        (EVENTS.assign(y=0), {"label": "y"}, "every label is '0'"),
        (EVENTS.assign(y=np.arange(300) % 2), {"label": "y", "task": "retrieval"}, "positive events alone"),
        (EVENTS, {"task": "binary"}, "no label is named"),
        (EVENTS, {"features": {"what": "ignore"}}, "'what' is a key"),
        (EVENTS, {"group": "who"}, "group= needs a label"),
    ],
)
def test_invalid_events_are_rejected(events, settings, message):
    with pytest.raises(InputError, match=message):
        infer_event_schema(events, **settings)


def test_users_with_single_events_are_accepted_with_features():
    assert infer_event_schema(EVENTS.assign(who=range(300), age=EVENTS.who % 4)).user_key == "who"


@given(st.lists(st.text(" \t\xa0.05-TRUEtrue", max_size=6), min_size=1))
def test_keys_are_normalized_as_in_sql(keys):
    with connect_database() as database:
        query = f"SELECT nullif({build_normalized_id_sql('key')}, '') FROM unnest(?::VARCHAR[]) AS keys(key)"
        expected = [key for (key,) in database.execute(query, [keys]).fetchall()]
    assert format_keys(pa.array(keys)).to_pylist() == expected


def test_numeric_keys_are_exact():
    assert format_keys(pa.array([5.0, 2.0**53, 0.5, None])).to_pylist() == ["5", str(2**53), "0.5", None]


@pytest.mark.parametrize(("start", "overlap"), [(100, 0), (0, 1)], ids=["increment", "cumulative"])
def test_the_catalog_has_every_item_and_pair_of_this_run_and_the_previous_one(start, overlap, tmp_path):
    events = EVENTS.assign(weight=np.arange(300) % 3, y=np.arange(300) % 2, price=np.arange(300) + 0.5)
    artists = pd.concat([ARTISTS, pd.DataFrame({"artist": ["unplayed"], "fee": ["free"]})])
    reader = TableReader(frames=[TRACKS, artists])
    [table] = reader.open_tables(events)
    schema = infer_event_schema(
        events, [TRACKS, artists], label="y", weight="weight", item=("what", "price"), item_key="what"
    )
    [batch] = read_batches(table, schema, include_label=True)
    for name, batches, previous in [
        ("first", [(batch[:100], True)], None),
        ("second", [(batch[start:250], True), (batch[250:], False)], PreviousCatalog(tmp_path / "first", overlap)),
    ]:
        (tmp_path / name).mkdir()
        [warning] = write_side_tables(reader.list_joins(), schema, tmp_path / name)
        write_catalog(tmp_path / name, schema, lambda batches=batches: batches, previous)
    assert "'fee' is not a valid numeric value in 1 rows" in warning

    catalog, trained = Catalog(tmp_path / "second", schema), events[:250]
    items = catalog.items.to_pandas().astype({"what": int}).set_index("what")
    expected = TRACKS.merge(ARTISTS).set_index("what").assign(price=events.groupby("what").price.last())
    pd.testing.assert_frame_equal(items, expected.loc[items.index], check_like=True)
    assert len(items) == len(TRACKS)
    popularity = trained.groupby("what").weight.sum()
    assert (
        catalog.item_weights.tolist()
        == popularity.reindex(items.index, fill_value=0).tolist()
        == sorted(catalog.item_weights)[::-1]
    )
    means = (trained.y * trained.weight).groupby(trained.what).sum() / popularity
    np.testing.assert_allclose(
        catalog.item_means[:-1], means.reindex(items.index).fillna(np.average(trained.y, weights=trained.weight))
    )
    users = list(map(int, catalog.seen_items.users.keys.to_pylist()))
    for matrix, rows in [(catalog.seen_items.weights, events), (catalog.seen_items.trained_weights, trained)]:
        totals = rows.pivot_table("weight", "who", "what", "sum").reindex(index=users, columns=items.index)
        np.testing.assert_array_equal(matrix.toarray(), totals.fillna(0))
