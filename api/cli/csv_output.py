"""Writes results as CSV, escaped against formula injection in spreadsheets."""

import csv
import io
from collections.abc import Iterable
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

FORMULA_PATTERN = r"^\s*[=+\-@]|^[\t\r]"
NUMBER_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def write_csv(tables: Iterable[pa.Table], file: BinaryIO) -> None:
    """Writes the column names of the first of `tables`, and then the rows of all of them, to `file`."""
    for index, table in enumerate(tables):
        if index == 0:
            header = io.StringIO()
            csv.writer(header).writerow(_escape_formulas(pa.array(table.column_names)).to_pylist())
            file.write(header.getvalue().removesuffix("\r\n").encode() + b"\n")
        columns = [_escape_formulas(column) if pa.types.is_string(column.type) else column for column in table.columns]
        options = pyarrow.csv.WriteOptions(include_header=False)
        pyarrow.csv.write_csv(pa.table(columns, table.column_names), file, options)


def _escape_formulas(values: pa.Array) -> pa.Array:
    """Prefixes an apostrophe to what a spreadsheet would evaluate. A number such as -5 stays, and still joins."""
    is_formula = pc.and_not(
        pc.match_substring_regex(values, FORMULA_PATTERN), pc.match_substring_regex(values, NUMBER_PATTERN)
    )
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", values, ""), values)
