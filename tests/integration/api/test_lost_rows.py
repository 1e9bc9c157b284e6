"""Every row of the input is read once, and gets one prediction."""

import csv
import gzip
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fmzoo
from fmzoo.pipeline.components import example_gen
from fmzoo.serving import Client
from fmzoo.tables.sources import TableReader
from fmzoo.tables.table import connect_database
from support import make_click_frame

INPUTS = ["User ID", "item", "code", "genres", "prix (€)", "age", "spend"]
ROWS = make_click_frame(10)[INPUTS]


def count_rows(*sources):
    tables = TableReader().open_tables(sources)
    with connect_database(tables) as database:
        return sum(database.execute(f"SELECT count(*) FROM {table.relation_sql}").fetchone()[0] for table in tables)


def format_unquoted(frame, separator):
    return frame.to_csv(index=False, sep=separator, quoting=csv.QUOTE_NONE, quotechar="\0")


def add_notes(notes):
    return ROWS.assign(note=[notes.get(index, "plain") for index in range(len(ROWS))])


STRAY_QUOTES = [{1: '"Big Apple', 7: 'screen 15"'}, {3: '"a', 4: 'b"'}, {2: '"never closed'}, {9: '"last line'}]


@pytest.mark.parametrize("notes", [*STRAY_QUOTES, {0: '"Weird Al" Yankovic', 5: '"quoted"'}])
@pytest.mark.parametrize("encode", [str.encode, lambda text: gzip.compress(text.replace("\n", "\r\n").encode())])
def test_a_tsv_file_that_quotes_nothing_keeps_its_rows(model, write, notes, encode):
    path = write(encode(format_unquoted(add_notes(notes), "\t")))
    np.testing.assert_array_equal(model.predict(path), model.predict(ROWS))


@pytest.mark.parametrize("notes", STRAY_QUOTES)
def test_a_stray_quote_in_a_csv_file_is_rejected_with_its_line(model, write, notes):
    with pytest.raises(fmzoo.InputError, match=f"line {min(notes) + 2}: a quote is not closed"):
        model.predict(write(format_unquoted(add_notes(notes), ",")))


def test_numbers_tell_swallowed_rows_from_a_text_with_separators(write):
    assert count_rows(write('id\tname\n1\tplain\n2\t"Weird\n3\t12"\n4\tplain\n')) == 4
    reviews = 'id,stars,text\n1,5,fine\n2,4,"Good, cheap\nFast, small, red"\n3,1,"two\nlines"\n'
    assert count_rows(write(reviews)) == 3
    with pytest.raises(fmzoo.InputError, match="line 7: a quote is not closed"):
        count_rows(write(reviews + '4,2,"Weird\n5,3,12"\n'))


def test_stray_quotes_far_down_a_large_file_lose_no_rows(write):
    lines = ["a\t1\tplain\n"] * 300_000
    lines[200_000], lines[250_000] = 'a\t1\t"open\n', 'a\t1\tclosed"\n'
    assert count_rows(write("x\ty\tnote\n" + "".join(lines))) == 300_000


def test_a_blank_row_gets_a_prediction_unless_it_is_a_spreadsheets_empty_row(model, ports, write):
    frame = ROWS.astype(object)
    frame.iloc[[0, 4]] = None
    text = frame.to_csv(index=False)
    np.testing.assert_array_equal(model.predict(write(text + ",,,,,,\n" * 2)), model.predict(frame))
    with Client(f"127.0.0.1:{ports.grpc}") as client:
        assert len(client.predict(write(text))) == len(model.explain(write(text))) == 10
    for name in ("click", "row"):
        filled_elsewhere = frame.assign(**{name: frame["item"].where(frame["item"].isna(), "yes")})
        assert len(model.predict(write(filled_elsewhere.to_csv(index=False)))) == 8


texts = st.none() | st.text("ab\"' ,;\t\n#", max_size=5)
numbers = st.none() | st.integers(0, 99)
rows = st.tuples(numbers, texts, texts, texts, numbers, numbers, numbers) | st.just((None,) * len(INPUTS))


@given(
    rows=st.lists(rows, max_size=6),
    separator=st.sampled_from(",;\t"),
    line_end=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
@settings(max_examples=80)
def test_predict_returns_one_prediction_for_each_row(model, tmp_path_factory, rows, separator, line_end, quoting):
    rows = [*rows, (1, "a", "7", "drama", 2, 30, 5)]  # At the end of a file, a blank row is a spreadsheet's.
    content, directory = io.StringIO(), tmp_path_factory.mktemp("rows")
    csv.writer(content, delimiter=separator, lineterminator=line_end, quoting=quoting).writerows([INPUTS, *rows])
    (directory / "rows.csv").write_bytes(content.getvalue().encode())
    frame = pd.DataFrame(rows, columns=INPUTS)
    frame.to_parquet(directory / "rows.parquet")
    expected = model.predict(frame)
    assert len(expected) == len(rows)
    for name in ("rows.csv", "rows.parquet"):
        np.testing.assert_array_equal(model.predict(directory / name), expected)


def test_a_directory_gives_each_file_once_and_no_backup(write, tmp_path):
    for name in ("day=1", "day=2"):
        (tmp_path / name).mkdir()
        write("x,y\na,1\nb,0\n", f"{name}/a.csv")
    for name in ("a.csv~", "a.csv.bak", "#a.csv#", "~$a.csv"):
        write("x,y\na,1\n", f"day=1/{name}")
    for link, target in {"current": "day=2", "day=1/b.csv": "day=1/a.csv", "day=2/loop": "."}.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert count_rows(tmp_path) == count_rows(tmp_path, tmp_path / "day=1" / "a.csv") == 4
    [shard] = example_gen.build_input_shards("train", [str(tmp_path), str(tmp_path / "current")])
    assert [part.partition for part in shard.file_slices] == [{"day": "1"}, {"day": "2"}]
