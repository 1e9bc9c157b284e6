"""Common files are either parsed correctly, or rejected with an error that names the ambiguity or the format."""

import bz2
import io
import json
import lzma
import os
from datetime import time, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fmzoo.core.config import ReadingConfig, SideTable
from fmzoo.core.errors import InputError
from fmzoo.core.schema import FeatureSchema
from fmzoo.tables.inference import expand_struct_names, infer_schema
from fmzoo.tables.reader import read_batches
from fmzoo.tables.sources import FileSlice, TableReader

ROW_COUNT = 120
RNG = np.random.default_rng(0)


def make_frame(values):
    """Returns a frame in which the feature `x` cycles through `values`, with a second feature and a label."""
    return pd.DataFrame({"x": (list(values) * ROW_COUNT)[:ROW_COUNT], "g": list("abc") * 40, "y": [0, 1] * 60})


def read_columns(source, x_type=None, **reading_settings):
    """Returns the inferred schema and each column's typed values. `x_type` is the declared feature type of `x`."""
    reader = TableReader(ReadingConfig(**reading_settings))
    tables = reader.open_tables(source)
    declared_schema = FeatureSchema("y", features={"x": x_type} if x_type else {}, split="random")
    schema = infer_schema(tables, [], expand_struct_names(tables[0], declared_schema)).schema
    batches = read_batches(reader.open_concatenated(source), schema, include_label=False)
    return schema, pa.Table.from_batches(batches).to_pydict()


@pytest.fixture
def write_column(write):
    """A function that writes `make_frame(values)` as a semicolon-separated file."""
    return lambda values: write(make_frame(values).to_csv(index=False, sep=";"))


THOUSANDS = ["950", "1.200", "15.300"]
ID_PAIRS = [f"{first},{second}" for first, second in RNG.integers(1, 16, (60, 2))]


@pytest.mark.parametrize(
    ("values", "options", "expected_type", "expected_values"),
    [
        ([*map(str, range(400, 440)), "250.01", "V51", "V52"], {}, "categorical", ["400", "401"]),
        (["E849.7", "E11", *np.arange(100, 120, 0.25).astype(str)], {}, "categorical", ["E849.7", "E11"]),
        (THOUSANDS, {"decimal": "comma"}, "whole", [950, 1200, 15300]),
        (THOUSANDS, {"decimal": "point"}, "numeric", [950, 1.2, 15.3]),
        (["1.200.000,5", "7,25"], {"decimal": "comma"}, "numeric", [1200000.5, 7.25]),
        (["1,200,000.5", "7.25"], {"decimal": "point"}, "numeric", [1200000.5, 7.25]),
        (["1.200", "0.5"], {}, "numeric", [1.2, 0.5]),
        (["14,3", "12,75", "3,05"], {}, "numeric", [14.3, 12.75, 3.05]),
        (["14,3", "7", "1,2,14"], {}, "multi", ["14,3", "7"]),
        (ID_PAIRS, {"x_type": "multi"}, "multi", ID_PAIRS[:2]),
        (["1.5", "1.50", "2.05"], {}, "numeric", [1.5, 1.5, 2.05]),
        (["24/03/12", "24/03/28"], {"date_order": "ymd"}, "date", ["2024-03-12 00:00:00", "2024-03-28 00:00:00"]),
        (["99/03/12", "01/03/28"], {}, "date", ["1999-03-12 00:00:00", "2001-03-28 00:00:00"]),
        (["25/12/24", "03/01/24"], {}, "date", ["2024-12-25 00:00:00", "2024-01-03 00:00:00"]),
        ([f"{day}/01/{day % 20:02}" for day in range(13, 32)] + ["01/02/13"], {}, "date", ["2013-01-13 00:00:00"]),
        (["Wed Oct 10 20:19:24 +0000 2018", "Mon Oct  1 01:00:00 2018"], {}, "datetime", ["2018-10-10 20:19:24"]),
        (["2024-03-11 24:00:00", "2024-03-11 13:00"], {}, "datetime", ["2024-03-12 00:00:00"]),
        (["(33.75, 48.5]", "(48.5, 60.0]"], {}, "categorical", ["(33.75, 48.5]"]),
        (["401.9|250.01", "401.9", "V51|486"], {}, "multi", ["401.9|250.01"]),
        (["12/25/1955", "01/02/2055"], {}, "date", ["1955-12-25 00:00:00", "2055-01-02 00:00:00"]),
        (["[10/Oct/2000:13:55:36 -0700]", "11/Oct/2000:00:00:01 -0700"], {}, "datetime", ["2000-10-10 13:55:36"]),
        (["Tue, 3 Oct 2000 13:55:36 GMT", "4 Oct 2000 01:00 +0000 (UTC)"], {}, "datetime", ["2000-10-03 13:55:36"]),
        (["2024-03-04T00:00:00+09:00", "2024-03-05T00:00:00+09:00"], {}, "date", ["2024-03-04 00:00:00"]),
        (["0 days 00:01:30", "2 days 00:00:00.5", "-1 days +23:59:59"], {}, "numeric", [90, 172800.5, -1]),
    ],
)
def test_column_is_parsed_correctly(write_column, values, options, expected_type, expected_values):
    schema, columns = read_columns(write_column(values), **options)
    assert schema.features["x"] == expected_type
    assert columns["x"][: len(expected_values)] == expected_values


@pytest.mark.parametrize(
    ("values", "error_pattern"),
    [
        (THOUSANDS, "row 2, column 'x': '1.200' .*ambiguous.*decimal='comma'"),
        (["12", "1.200.000"], "'1.200.000' .*ambiguous"),
        (ID_PAIRS, "comma.*ambiguous.*multi="),
        (["1.1", "1.9", "1.10", "2.0"], "column 'x' .* 1.1 .* 1.10 .*numeric=.*categorical="),
        (["3.2", "3.20", "3.21"], "column 'x' .* 3.2 .* 3.20 .*numeric=.*categorical="),
        (["24/03/12", "24/03/13", "24/04/01"], "'24/03/12' .*ambiguous.*date_order=.*dmy.*mdy.*ymd"),
        (["19/02/01", "19/03/01", "20/01/01"], "ambiguous.*date_order="),
        ([f"{first},{second}" for first, second in RNG.integers(1, 5000, (120, 2))], "comma.*ambiguous"),
        (["23.12.30", "23.12.31", "24.01.01"], "ambiguous.*date_order="),
        (["12/25/75", "12/25/55"], "row 2, column 'x': '12/25/55' .*two-digit year"),
        (["4-Mar-61", "5-Mar-88"], "'4-Mar-61' .*two-digit year"),
    ],
)
def test_ambiguous_column_is_rejected(write_column, values, error_pattern):
    with pytest.raises(InputError, match=error_pattern):
        read_columns(write_column(values))


def test_ambiguous_label_is_rejected(write):
    with pytest.raises(InputError, match=r"column 'y': '1\.200' .*ambiguous"):
        read_columns(write(make_frame("ab").assign(y=THOUSANDS * 40).to_csv(index=False, sep=";")))


def test_stored_date_order_disambiguates_a_small_table():
    frame = pd.DataFrame({"x": ["15/12/23", "15/01/24"]})
    schema = FeatureSchema("y", features={"x": "date"}, date_order="dmy")
    [batch] = read_batches(TableReader().open_concatenated(frame), schema, include_label=False)
    assert batch["x"].to_pylist() == ["2023-12-15 00:00:00", "2024-01-15 00:00:00"]


def test_date_order_is_detected_for_each_file(write):
    paths = [
        write(make_frame([date, "02/03/2024"]).to_csv(index=False), f"{date[:2]}.csv")
        for date in ("25/12/2024", "12/25/2024")
    ]
    schema = infer_schema(TableReader().open_tables(paths), [], FeatureSchema("y")).schema
    batches = [
        batch
        for table in TableReader().open_tables(paths)
        for batch in read_batches(table, schema, include_label=False)
    ]
    assert [batch["x"][1].as_py()[:10] for batch in batches] == ["2024-03-02", "2024-02-03"]


def test_error_in_merged_files_names_the_invalid_file(write, tmp_path):
    for index in range(30):
        write(make_frame([1.5, "oops" if index == 20 else 2.5]).to_csv(index=False), f"{index:02}.csv")
    assert len(TableReader().open_tables(tmp_path)) == 1
    with pytest.raises(InputError, match=r"20\.csv, row 2, column 'x': 'oops'"):
        read_columns(tmp_path, x_type="numeric")
    write("x,g,y\n1,a,0\n2,b\n", "20.csv")
    with pytest.raises(InputError, match=r"20\.csv, line 3: fewer .* 3"):
        read_columns(tmp_path)


def test_ignoring_a_struct_ignores_all_its_members():
    schema, _ = read_columns(make_frame([{"a": 1, "b": "p"}, {"a": 2, "b": "q"}]), x_type="ignore")
    assert [column.name for column in schema.columns] == ["g"]


def test_version_column_preserves_trailing_zeros(write):
    frame = make_frame(["1.1", "1.10", "1.2"]).rename(columns={"x": "app_version"})
    assert read_columns(write(frame.to_csv(index=False)))[1]["app_version"][:2] == ["1.1", "1.10"]


@pytest.mark.parametrize("as_parquet", [False, True])
def test_durations_times_of_day_and_structs_are_converted(write, as_parquet):
    frame = make_frame([timedelta(seconds=90.5), timedelta(days=2)]).assign(
        alarm=[time(7, 30), time(23, 5, 9)] * 60,
        address=[{"city": "Oslo", "geo": {"lat": 59.9}}, None, {"city": "Rome", "geo": {"lat": 41.9}}] * 40,
    )
    schema, columns = read_columns(write(frame.to_parquet(), "table.parquet") if as_parquet else frame)
    actual = {name: (feature_type, columns[name][:2]) for name, feature_type, _ in schema.columns if name != "g"}
    assert actual == {
        "x": ("numeric", [90.5, 172800]),
        "alarm": ("clock", ["07:30:00", "23:05:09"]),
        "address.city": ("categorical", ["Oslo", None]),
        "address.geo.lat": ("numeric", [59.9, None]),
    }


@pytest.mark.parametrize("zone", ["Asia/Kolkata", "America/St_Johns", "UTC"])
def test_utc_offset_is_the_same_in_every_format(write, zone):
    frame = make_frame(pd.to_datetime(["2024-01-07 19:14", "2024-01-08 03:00"]).tz_localize(zone))
    for source in (frame, write(frame.to_csv(index=False)), write(frame.to_parquet(), "table.parquet")):
        schema, columns = read_columns(source)
        assert schema.time_zones == {"x": frame.x[0].isoformat()[-6:]}
        assert columns["x"][0] == "2024-01-07 19:14:00"


def test_list_of_integral_floats_is_a_list_of_ids():
    assert read_columns(make_frame([[1.0, 2.0], [3.0]]))[0].features["x"] == "multi"


def serialize_feather(frame):
    frame.to_feather(buffer := io.BytesIO())
    return buffer.getvalue()


FRAME = make_frame(["secret", "other"])
CSV = FRAME.to_csv(index=False).encode()


@pytest.mark.parametrize(
    ("content", "format_name"),
    [
        (pa.compress(CSV, "zstd", asbytes=True), "zstd"),
        (bz2.compress(CSV), "bz2"),
        (lzma.compress(CSV), "xz"),
        (pa.compress(CSV, "lz4", asbytes=True), "LZ4"),
        (serialize_feather(FRAME), "Feather"),
        (b"PK\x03\x04\x14\x00", "xlsx"),
        (FRAME.to_json(orient="records"), "a JSON array"),
        (json.dumps(FRAME.to_dict("records"), indent=2), "a JSON array"),
        (FRAME.to_json(orient="records", lines=True), "JSON Lines"),
        (FRAME.to_csv(index=False, sep=" "), "space-separated"),
        (FRAME.to_string(index=False), "space-separated"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_unsupported_format_error_names_the_format_but_not_the_data(write, content, format_name):
    with pytest.raises(InputError, match=f"{format_name}.*not supported") as error:
        read_columns(write(content))
    assert "secret" not in str(error.value)


def test_standard_input_and_pipes_are_rejected(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in ("-", "/dev/stdin", tmp_path / "pipe"):
        with pytest.raises(InputError, match="standard input or a pipe"):
            read_columns(path)


def test_join_keys_with_different_names_are_rejected_with_a_hint(write):
    main_path, side_path = write(CSV), write("id,size\nsecret,1\nother,2\n", "side.csv")
    with pytest.raises(InputError, match=r"side\.csv.*'id', 'size'.*rename"):
        read_columns(main_path, join=(SideTable(str(side_path)),))
    with pytest.raises(InputError, match=r"side\.csv:x=id.*not supported.*rename"):
        read_columns(main_path, join=(SideTable(f"{side_path}:x=id"),))


@pytest.fixture
def side_path(write):
    return str(write("id,size,color\nsecret,1,red\nother,2,blue\n", "side.csv"))


@pytest.mark.parametrize("key", [(), ("x",)])
def test_side_table_columns_replace_its_header(write, side_path, key):
    _, columns = read_columns(write(CSV), join=(SideTable(side_path, columns=("x", "size", "color"), key=key),))
    assert columns["size"][:2] == [1, 2]


@pytest.mark.parametrize("names", [("size", "color"), ("size", "x", "color")])
def test_incomplete_or_reordered_side_table_columns_are_rejected(write, side_path, names):
    with pytest.raises(InputError, match=r"side\.csv.*'id', 'size', 'color'.*`columns`"):
        read_columns(write(CSV), join=(SideTable(side_path, columns=names),))


@pytest.mark.parametrize(
    ("values", "separator"),
    [
        (["Toy Story", "Big Fish", "Birds, The", "Le Mans", "Up"], " "),
        (["Science Fiction, War", "War, Drama", "Film Noir"], ","),
        (["Science Fiction;War", "Film Noir", "Film Noir", "Film Noir"], ";"),
    ],
)
def test_declared_list_is_split_at_the_detected_separator(values, separator):
    schema, _ = read_columns(make_frame(values), x_type="multi")
    assert schema.separators == {"x": separator}


@pytest.mark.parametrize("name", ["file_row_number", "FILE_ROW_NUMBER", "plain"])
def test_parquet_slice_selects_its_rows_regardless_of_column_names(tmp_path, name):
    frame = make_frame(range(ROW_COUNT)).assign(**{name: 7})
    pq.write_table(pa.Table.from_pandas(frame), path := tmp_path / "table.parquet", row_group_size=20)
    schema, _ = read_columns(path, x_type="numeric")
    [batch] = read_batches(
        TableReader().open_slices([FileSlice(str(path), rows=range(40, 80))])[0], schema, include_label=False
    )
    assert batch["x"].to_pylist() == list(range(40, 80))
