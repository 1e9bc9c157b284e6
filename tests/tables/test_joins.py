"""Joining side tables to the main table."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from fmzoo.core.config import ReadingConfig, SideTable
from fmzoo.core.errors import InputError, use_flag_names
from fmzoo.core.schema import FeatureSchema
from fmzoo.tables.reader import read_batches
from fmzoo.tables.sources import TableReader, open_side_table

RATINGS = pd.DataFrame({"user": [1, 2], "movie": [7, 8]})


def read_joined_frame(reader, main_frame, **features):
    [table] = reader.open_tables(main_frame)
    return pa.Table.from_batches(
        read_batches(table, FeatureSchema("y", features=features), include_label=False)
    ).to_pandas()


def test_join_preserves_rows_and_counts_unmatched_ones():
    rng = np.random.default_rng(0)
    ratings = pd.DataFrame({"user": rng.integers(1000, size=300_000), "movie": rng.integers(50, size=300_000)})
    users = pd.DataFrame({"USER": np.arange(900.0), "age": rng.integers(80, size=900)})
    movies = pd.DataFrame({"year": rng.integers(1950, 2000, 50), "movie": range(50)})
    reader = TableReader(frames=[users, movies])
    expected = ratings.merge(users, how="left", left_on="user", right_on="USER").merge(movies, how="left")
    actual = read_joined_frame(reader, ratings, age="whole", user="whole", year="whole")
    np.testing.assert_array_equal(actual, expected[["age", "user", "year"]])
    assert f"'USER': {(ratings.user >= 900).sum():,} of 300,000" in reader.describe_joins()[0]


def test_columns_encoding_key_and_decimal_mark_are_per_side_table(write):
    movies = SideTable(str(write("7::Léon\n".encode("latin-1"), "movies.dat")), ("movie", "title"), "latin-1")
    views = SideTable(str(write("user;movie;progress\n1,0;7;0,5\n1;8;0,25\n", "views.csv")), key=("user", "movie"))
    reader = TableReader(ReadingConfig(join=(movies, views)))
    actual = read_joined_frame(reader, RATINGS, progress="numeric", title="categorical")
    assert actual.iloc[0].tolist() == [0.5, "Léon"]
    assert actual.iloc[1].isna().all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("user,age\n1,20\n1.0,30\n", "side.csv has 2 rows.*'user' '1'"),
        ("id,age\n1,20\n", "side.csv .*no column.*'id', 'age'"),
        ("user,movie,age\n1,7,20\n", "'user', 'movie'.*`key`.*config="),
        ("user,age\n1,20\n2\n", "side.csv, line 3: fewer"),
        ("user,age\n1,20\n2,old\n", "row 2, column 'age' from .*side.csv: 'old'"),
        ("user,age\nu1,20\n", "no row .*'user'.*side.csv"),
    ],
)
def test_invalid_side_table_is_rejected(write, content, message):
    with pytest.raises(InputError, match=message):
        reader = TableReader(ReadingConfig(join=(SideTable(str(write(content, "side.csv"))),)))
        read_joined_frame(reader, RATINGS, age="whole")
        reader.describe_joins(must_match=True)


@pytest.mark.parametrize(("interface", "option"), [(nullcontext, "config="), (use_flag_names, "--config")])
@pytest.mark.parametrize("columns", [(), ("a", "b", "c")])
def test_side_table_error_refers_to_the_configuration_file(write, interface, option, columns):
    path = write("1,1\n2,3\n", "columns=2.csv")
    with interface(), pytest.raises(InputError, match=f"`columns`.*{option}") as error:
        open_side_table(SideTable(str(path), columns), ReadingConfig())
    assert str(path) in str(error.value)
