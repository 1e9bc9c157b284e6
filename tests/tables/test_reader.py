"""Reading files, directories and DataFrames as typed batches."""

import csv
import gc
import gzip
import io
import os
import tempfile
from datetime import timedelta, timezone

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from fmzoo.core.config import ReadingConfig, SideTable
from fmzoo.core.errors import InputError
from fmzoo.core.schema import FeatureSchema
from fmzoo.tables.reader import read_batches
from fmzoo.tables.sources import TableReader

SCHEMA = FeatureSchema("click", "binary", "yes", "no", {"item": "categorical", "price": "numeric"})
CLEAN_CSV = "item,price,click\n007,1.5,yes\n#DIV/0!,,no\n"
EXPECTED_COLUMNS = {"item": ["007", "#DIV/0!"], "price": [1.5, None], "click": [1, 0]}


def read_columns(source, schema=SCHEMA, *, include_label=True, **reading_options):
    table = TableReader(ReadingConfig(**reading_options)).open_concatenated(source)
    return pa.Table.from_batches(read_batches(table, schema, include_label=include_label)).to_pydict()


def make_gzip_csv(row_count):
    return gzip.compress((CLEAN_CSV + "".join(f"i{index},{index},no\n" for index in range(row_count))).encode())


@pytest.mark.parametrize(
    "content",
    [
        CLEAN_CSV,
        CLEAN_CSV.rstrip(),
        "\ufeff" + CLEAN_CSV,
        CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace("\n", "\r"),
        CLEAN_CSV.replace(",", "\t"),
        CLEAN_CSV.replace(",", "|"),
        CLEAN_CSV.replace(",", ";"),
        CLEAN_CSV.replace(",", ";").replace("1.5", "1,5"),
        "sep=;\n" + CLEAN_CSV.replace(",", ";"),
        "Clicks of May\n\n" + CLEAN_CSV,
        "Clicks, May 2024\n" + CLEAN_CSV,
        "Exported Monday, January 4, 2027\n\n" + CLEAN_CSV,
        "Clicks, May 2024\n" + CLEAN_CSV.replace(",", ";").replace("1.5", "1,5"),
        'item,size,price,click\r\n007,15" screen,1.5,yes\r\n#DIV/0!,"a\r\n\r\n""b",,no\r\n',
        "Clicks of May,,\r\n,,\r\n" + CLEAN_CSV.replace("\n", "\r\n"),
        "\n" + CLEAN_CSV.replace("\n", "\n\n"),
        CLEAN_CSV + ",,\n,,\n",
        CLEAN_CSV + "  \n,\n",
        CLEAN_CSV.replace("\n", "\r\n", 1),
        CLEAN_CSV.replace(",", "::"),
        " Item , PRICE,Click\n007, 1.5 , Yes\n#DIV/0!,NA,NO\n",
        'click,extra,price,item\nyes,"a, ""b""\nc",1.5,"007"\nno,,null,#DIV/0!\n',
        ",item,price,click,\n0,007,1.5,yes,\n1,#DIV/0!,NaN,no,\n",
    ],
)
def test_csv_dialects_parse_to_the_same_columns(write, content):
    assert read_columns(write(content)) == EXPECTED_COLUMNS


def test_gzip_parquet_and_dataframe_parse_like_csv(write, tmp_path):
    frame = pd.DataFrame(EXPECTED_COLUMNS | {"click": ["yes", "no"]})
    frame.to_parquet(tmp_path / "table.parquet")
    for source in (write(gzip.compress(CLEAN_CSV.encode()), "table.csv.gz"), frame, tmp_path / "table.parquet"):
        assert read_columns(source) == EXPECTED_COLUMNS


def test_file_path_is_not_parsed_as_glob_or_partition(write, tmp_path):
    (tmp_path / "click=9").mkdir()
    write(CLEAN_CSV.replace("007", "other"), "click=9/it's 1.csv")
    assert read_columns(write(CLEAN_CSV, "click=9/it's [1].csv")) == EXPECTED_COLUMNS


def test_dataframe_lists_are_joined_and_missing_values_are_null():
    frame = pd.DataFrame({"tags": [["a", "b"], [], None], "id": [5, np.nan, "x"]}, index=[9, 3, 1])
    schema = FeatureSchema("y", features={"tags": "multi", "id": "categorical"})
    assert read_columns(frame, schema, include_label=False) == {"id": ["5", None, "x"], "tags": ["a|b", None, None]}


def test_dataframe_types_are_not_inferred_from_a_sample():
    price = pd.Series([1] * 1999 + [2.7], dtype=object)
    frame = pd.DataFrame({"price": price, "item": pd.cut(price.astype(float), [0, 2, 4])})
    frame["extra"] = pd.period_range("2020", periods=2000)
    columns = read_columns(frame, include_label=False)
    assert columns["price"][-1] == 2.7
    assert columns["item"][-1] == "(2, 4]"


def test_corrupt_parquet_file_is_rejected(write):
    with pytest.raises(InputError, match=r"table\.parquet"):
        read_columns(write(CLEAN_CSV, "table.parquet"))


def test_single_column_file_keeps_lists_and_empty_rows(write):
    schema = FeatureSchema("y", features={"tags": "multi"})
    assert read_columns(write('tags\na|b\n""\nc|d\n'), schema, include_label=False) == {"tags": ["a|b", None, "c|d"]}


FIELD_STRATEGY = st.text("ab7 ,;|\"'\\#\né", min_size=1, max_size=6).filter(lambda field: field.strip(" ,;|\n"))


@given(
    rows=st.lists(st.tuples(FIELD_STRATEGY, FIELD_STRATEGY), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t|"),
    line_ending=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    preamble=st.sampled_from(["", "\n", "My export\n\n", "sep={}\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "cp1252", "utf-16"]),
    compress=st.sampled_from([bytes, gzip.compress]),
)
@settings(max_examples=150)
def test_arbitrary_fields_round_trip(
    tmp_path_factory, rows, separator, line_ending, quoting, preamble, encoding, compress
):
    content = io.StringIO()
    content.write(preamble.format(separator))
    csv.writer(content, delimiter=separator, lineterminator=line_ending, quoting=quoting).writerows([("a", "b"), *rows])
    path = tmp_path_factory.mktemp("random") / "table.csv"
    path.write_bytes(compress(content.getvalue().encode(encoding)))
    reading_options = {} if encoding.startswith("utf-8") else {"encoding": encoding}
    schema = FeatureSchema("y", features={"a": "categorical", "b": "categorical"})
    try:
        columns = read_columns(path, schema, include_label=False, **reading_options)
    except InputError as error:
        # A multi-line field that contains the separator can be indistinguishable from rows after a stray quote.
        is_ambiguous = any("\n" in field and separator in field for row in rows for field in row)
        if is_ambiguous and "quote" in str(error):
            reject()
        raise
    assert list(zip(columns["a"], columns["b"], strict=True)) == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\n \n", "is empty"),
        (CLEAN_CSV.replace("price", "prize"), "'price'.*did you mean 'prize'"),
        ("item,price,price,click\na,1,2,yes\n", "2 columns.*'price'"),
        (CLEAN_CSV + "a,1,yes,4\n", "line 4: more .* 3;"),
        (CLEAN_CSV + "a,1\n", "line 4: fewer"),
        (CLEAN_CSV + '"a,1,yes\nb,2,no\n', "quote.*not closed"),
        (CLEAN_CSV + "a,cheap,yes\n", "row 3, column 'price': 'cheap'.*number"),
        (CLEAN_CSV + "a,1,maybe\n", "row 3, column 'click': 'maybe'.*'yes'.*'no'"),
        (CLEAN_CSV + "a,1,\n", "row 3, column 'click': an empty value.*'yes'.*'no'"),
        (CLEAN_CSV + "a,1,yes\n" * 200_000 + "a,cheap,yes\n", "row 200003, column 'price'"),
        (CLEAN_CSV + "a,1,yes\n" * 200_000 + "a,1\n", "line 200004: fewer"),
        ("item;price;click\na;1,5;yes\nb;77.516;no\n", "row 2, column 'price': '77.516'.*ambiguous"),
        ("item;price;click\na;850;yes\nb;1,790;no\n", "row 2, column 'price': '1,790' is not a.*number"),
        (CLEAN_CSV.replace("007", "é").encode("latin-1"), "not UTF-8"),
        ((CLEAN_CSV + "a,1,yes\n" * 9000 + "é,1,no\n").encode("latin-1"), "UTF-8.*encoding="),
        (CLEAN_CSV.encode("utf-16"), "UTF-8.*encoding="),
        (CLEAN_CSV.encode("utf-16-le"), "UTF-8.*encoding="),
        (b"PK\x03\x04\x14", "xlsx"),
        ("007,1.5,yes\n", "header.*columns="),
        (CLEAN_CSV + "a" * 2_000_001 + ",1,no\n", "line 4: .*2,000,000 bytes"),
        (",".join(f"c{index}" for index in range(1001)), "1,001 columns.*1,000"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "bytes",
)
def test_malformed_file_raises_one_line_error(write, content, message):
    with pytest.raises(InputError, match=message) as error:
        read_columns(write(content))
    assert "table.csv" in str(error.value)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("length_fraction", [0.2, 0.6, 0.999])
def test_truncated_gzip_file_is_rejected(write, length_fraction):
    content = make_gzip_csv(20_000)
    with pytest.raises(InputError, match=r"table\.csv\.gz .*truncated gzip"):
        read_columns(write(content[: int(len(content) * length_fraction)], "table.csv.gz"))


def test_list_length_is_limited():
    schema = FeatureSchema("y", features={"tags": "multi"})
    longest_lists = {"tags": ["|".join("a" * 1000)]}
    assert read_columns(pd.DataFrame(longest_lists), schema, include_label=False) == longest_lists
    with pytest.raises(InputError, match=r"'tags'.*1,000"):
        read_columns(pd.DataFrame({"tags": ["|".join("a" * 1001)]}), schema, include_label=False)


@pytest.mark.parametrize("preamble", ["", "|1x3 Cross validator\n", "item,price,click\n"])
def test_columns_option_names_a_file_without_header(write, preamble):
    content = preamble + CLEAN_CSV.partition("\n")[2].replace("yes", " yes.")
    assert read_columns(write(content), columns=("item", "price", "click")) == EXPECTED_COLUMNS
    with pytest.raises(InputError, match=r"3 columns.*columns=.* 4"):
        read_columns(write(content), columns=("a", "b", "c", "d"))


def test_regular_file_is_read_without_a_temporary_copy(write, monkeypatch):
    monkeypatch.delattr(tempfile, "mkstemp")
    content = ("\ufeffClicks\r\n\r\n" + CLEAN_CSV.replace("\n", "\r\n") + ",,\r\n").encode()
    for variant in (content, gzip.compress(content), "\ufeff" + CLEAN_CSV):
        assert read_columns(write(variant)) == EXPECTED_COLUMNS
    with pytest.raises(InputError, match="truncated gzip"):
        read_columns(write(make_gzip_csv(50_000)[:-20]))


@pytest.mark.parametrize("suffix", ["", "a,1,no\n"])
def test_overlong_line_after_the_head_is_rejected(write, suffix):
    with pytest.raises(InputError, match=r"line 5004: .*2,000,000 bytes"):
        read_columns(write(CLEAN_CSV + "a,1,yes\n" * 5000 + "a" * 20_000_000 + ",1,no\n" + suffix))


def test_directory_is_read_in_path_order_with_partition_columns(tmp_path):
    frame = pd.DataFrame(EXPECTED_COLUMNS | {"click": ["yes", "no"]})
    frame.to_parquet(tmp_path / "log", partition_cols=["click"])
    (tmp_path / "log" / "_SUCCESS").touch()
    assert read_columns(tmp_path / "log") == {name: column[::-1] for name, column in EXPECTED_COLUMNS.items()}


def test_hidden_files_in_current_directory_are_skipped(write, tmp_path, monkeypatch):
    (tmp_path / ".checkpoints").mkdir()
    for name in ("table.csv", ".old.csv", ".checkpoints/table.csv"):
        write(CLEAN_CSV, name)
    monkeypatch.chdir(tmp_path)
    assert read_columns(".") == EXPECTED_COLUMNS


def test_reading_directory_leaks_no_descriptors_or_temporary_files(write, tmp_path, monkeypatch):
    for directory in ("log", "copies"):
        (tmp_path / directory).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "copies"))
    for index in range(30):
        write(CLEAN_CSV + "  \n" * (index % 3 > 0), f"log/{index}.csv")
    table, descriptor_count = TableReader().open_concatenated(tmp_path / "log"), len(os.listdir("/proc/self/fd"))
    assert sum(map(len, read_batches(table, SCHEMA, include_label=True))) == 60
    assert len(os.listdir("/proc/self/fd")) < descriptor_count + 10
    assert len(os.listdir(tmp_path / "copies")) == 20
    del table
    gc.collect()
    assert not os.listdir(tmp_path / "copies")


def test_open_entities_recognizes_side_table_by_unnormalized_path(write, tmp_path):
    side_table = SideTable(str(write("1,Toy\n")), columns=("movie", "title"))
    unnormalized_path = tmp_path / ".." / tmp_path.name / "table.csv"
    assert TableReader(ReadingConfig(join=(side_table,))).open_entities(unnormalized_path).columns == ["movie", "title"]


def test_symlinked_subdirectory_is_read_and_empty_file_is_skipped(write, tmp_path):
    for directory in ("log", "target"):
        (tmp_path / directory).mkdir()
    write(CLEAN_CSV, "target/a.csv")
    write("", "log/empty.csv")
    (tmp_path / "log" / "day=2").symlink_to(tmp_path / "target")
    assert read_columns(tmp_path / "log") == EXPECTED_COLUMNS


@pytest.mark.parametrize("time_zone", ["America/New_York", timezone(timedelta(hours=-5))])
def test_timezone_aware_timestamp_keeps_local_time_in_every_format(write, time_zone):
    frame = pd.DataFrame({"at": pd.to_datetime(["2024-01-07 19:14"]).tz_localize(time_zone)})
    for source in (frame, write(frame.to_csv(index=False)), write(frame.to_parquet(), "table.parquet")):
        assert read_columns(source, FeatureSchema("y", features={"at": "datetime"}), include_label=False) == {
            "at": ["2024-01-07 19:14:00"]
        }


def test_integer_id_with_decimal_comma_is_normalized(write):
    assert read_columns(write("item;price;click\n5,0;1,5;yes\n"))["item"] == ["5"]


def test_utf8_file_declared_as_another_encoding_is_rejected(write):
    with pytest.raises(InputError, match=r"is UTF-8.*latin-1"):
        read_columns(write(CLEAN_CSV.replace("007", "Zürich")), encoding="latin-1")


def test_parquet_bytes_that_are_not_utf8_are_rejected(write):
    with pytest.raises(InputError, match="not UTF-8"):
        read_columns(write(pd.DataFrame({"item": [b"\xff"], "price": 1, "click": "no"}).to_parquet(), "table.parquet"))


def test_recbole_header_and_sequences_are_parsed(write):
    schema = FeatureSchema("y", features={"item": "categorical", "class": "multi"})
    columns = read_columns(write('item:token\tclass:token_seq\n"A\tWar Drama\n'), schema, include_label=False)
    assert columns == {"class": ["War|Drama"], "item": ['"A']}


def test_libfm_lines_are_parsed_and_validated(write):
    schema = FeatureSchema("label", "binary", "1", "-1", {"features": "libfm"}, slots={"features": 2})
    columns = read_columns(write("# a comment\n+1 qid:3 4:0.5 9:1e-3 # first\r\n\n-1\n"), schema)
    assert [line and line.split() for line in columns["features"]] == [["4:0.5", "9:1e-3"], None]
    assert columns["label"] == [1, 0]
    assert read_columns(write("4:1 5:2\n"), schema, include_label=False) == {"features": ["4:1 5:2"]}
    for line in ("1 4:x", "1 4", "1 1:1 2:1 3:1"):
        with pytest.raises(InputError, match=r"row 2, column 'features'.* 2 entries"):
            read_columns(write(f"1 4:1\n{line}\n"), schema)


@pytest.mark.parametrize(
    ("text", "date_order"),
    [
        ("2024-03-04T15:06:00.5+02:00", None),
        ("2024/3/4 3:06 PM", None),
        ("04.03.2024 15:06", None),
        ("04.03.24 15:06", None),
        ("2024-03-04 15:06:00 EST", None),
        ("4-Mar-2024 15:06:00", None),
        ("March 4, 2024, 3:06 pm", None),
        ("4/3/24 15:06", "dmy"),
        ("03/04/2024 03:06:00 PM", "mdy"),
        ("1709564760", None),
    ],
)
def test_date_formats_parse_to_the_same_timestamp(text, date_order):
    frame, schema = pd.DataFrame({"at": [text, "NA"]}), FeatureSchema("y", features={"at": "datetime"})
    assert read_columns(frame, schema, include_label=False, date_order=date_order) == {
        "at": ["2024-03-04 15:06:00", None]
    }


def test_detected_date_order_overrides_that_of_the_schema():
    schema = FeatureSchema("y", features={"at": "date"}, date_order="dmy")
    assert read_columns(pd.DataFrame({"at": ["03/04/2024"]}), schema, include_label=False)["at"] == [
        "2024-04-03 00:00:00"
    ]
    assert (
        read_columns(pd.DataFrame({"at": ["03/04/2024", "12/25/2024"]}), schema, include_label=False)["at"][0]
        == "2024-03-04 00:00:00"
    )
