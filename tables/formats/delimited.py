"""Reads CSV, TSV and other delimited text, and detects the separator and the header from the first lines."""

import csv
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from fmzoo.core.errors import InputError, format_option
from fmzoo.core.schema import LIST_SEPARATOR, DecimalMark
from fmzoo.tables.formats.dialect import NUMERIC_FIELD, Dialect
from fmzoo.tables.formats.text import TextFile
from fmzoo.tables.number_formats import detect_number_formats
from fmzoo.tables.table import MAX_LINE_BYTES, Table, connect_database

SEPARATORS = [",", ";", "\t", "::", "|"]
MAX_TITLE_ROWS = 20
# A date with a number from 13 to 39 in its first position (day first), and one with it in its second (month first).
DATE_ORDER_PATTERNS = [r"(?<![-/\d])(1[3-9]|[23]\d)[-/]\d\d?[-/]\d", r"(?<![-/\d])\d\d?[-/](1[3-9]|[23]\d)[-/]\d"]
RECBOLE_HEADER_FIELD = re.compile(r"(?P<name>.+):(token|float)(?P<sequence>_seq)?")


class CsvRow(NamedTuple):
    """A parsed row: its stripped fields, the number of its last line, and how many lines it spans."""

    fields: list[str]
    last_line_number: int
    line_count: int

    @property
    def first_line_number(self) -> int:
        return self.last_line_number - self.line_count + 1

    @property
    def nonempty_field_count(self) -> int:
        return sum(map(bool, self.fields))

    @property
    def has_numbers(self) -> bool:
        return any(re.fullmatch(r"[+-]?[\d.,]+", field) for field in self.fields)


class CsvLayout(NamedTuple):
    """A candidate parse of a file's first lines. `skipped_line_count` lines precede the data, which is `rows`."""

    separator: str
    header: list[str]
    skipped_line_count: int
    rows: list[CsvRow]

    @property
    def regular_row_fraction(self) -> float:
        """The fraction of rows as wide as the header, rounded so that a few ragged rows don't change the separator."""
        if not self.rows:
            return 1
        return round(sum(len(row.fields) == len(self.header) for row in self.rows) / len(self.rows), 1)

    @property
    def score(self) -> tuple[float, bool, int, int]:
        """A sort key that is highest for the most plausible layout."""
        is_first_row_regular = all(len(row.fields) == len(self.header) for row in self.rows[:1])
        return self.regular_row_fraction, is_first_row_regular, -self.skipped_line_count, len(self.header)


def open_delimited(text_file: TextFile, columns: Sequence[str], decimal: DecimalMark | None) -> Table:
    """Opens delimited text as a table, without its title lines and separator-only lines.

    Args:
        text_file: The file.
        columns: The column names of a file without a header; otherwise empty.
        decimal: The declared decimal mark, or None to infer it.

    Raises:
        InputError: If the file is empty or cannot be parsed, or `columns` does not match its number of columns.
    """
    rows_by_separator = _parse_head_lines(text_file)
    layout = _detect_layout_with_header(rows_by_separator)
    format_error = _describe_space_separated(text_file) if len(layout.header) == 1 else None
    if format_error and len(columns) > 1:
        raise InputError(format_error)
    # The file has a header after all if most of its names are in `columns`.
    common_names = {name.casefold() for name in columns} & {name.casefold() for name in layout.header}
    if columns and len(common_names) <= len(layout.header) / 2:
        layout = _detect_layout_without_header(text_file, rows_by_separator, list(columns))

    recbole_matches = [RECBOLE_HEADER_FIELD.fullmatch(name) for name in layout.header]
    is_recbole = all(recbole_matches)
    header = [match["name"] for match in recbole_matches if match] if is_recbole else layout.header
    vector_names = [name for name in header if f"{name}:float_seq" in layout.header]
    # MovieLens and RecBole use no quoting, so a movie's title may begin with a quote.
    is_quoted = not is_recbole and layout.separator != "::"
    regular_rows = [row.fields for row in layout.rows if len(row.fields) == len(header)]
    head_columns = list(zip(*regular_rows, strict=True)) or [()] * len(header)
    numeric_indices = tuple(
        index for index, values in enumerate(head_columns) if any(values) and all(map(NUMERIC_FIELD.fullmatch, values))
    )
    dialect = Dialect(layout.separator, len(header), layout.skipped_line_count, is_quoted, numeric_indices)
    table = text_file.create_table(header, dialect)
    columns_sql = ", ".join(
        f"replace(c{index}, ' ', '{LIST_SEPARATOR}') AS c{index}" if match and match["sequence"] else f"c{index}"
        for index, match in enumerate(recbole_matches)
    )

    def get_unfiltered_relation() -> str | None:
        """Returns the relation that includes separator-only lines, or None if the file has no such line."""
        view_name = table.get_unfiltered_relation()
        return view_name and f"(SELECT {columns_sql} FROM {view_name})"

    head_text = "".join(text_file.head_lines)
    return replace(
        table,
        # Spreadsheets export their empty rows as separator-only lines.
        relation_sql=f"(SELECT {columns_sql} FROM {table.relation_sql} WHERE {_build_is_nonempty_row_sql(table)})",
        number_formats=detect_number_formats(dict(zip(header, head_columns, strict=True)), layout.separator, decimal),
        feature_types=dict.fromkeys(vector_names, "vector"),
        format_error=format_error,
        date_order_hints=tuple(bool(re.search(pattern, head_text)) for pattern in DATE_ORDER_PATTERNS),
        get_unfiltered_relation=get_unfiltered_relation,
    )


def restore_empty_rows(table: Table, input_columns: Collection[str]) -> Table:
    """Makes each separator-only line a row whose inputs are all missing, so that predictions stay aligned.

    Such a line is instead dropped as a spreadsheet's empty row if it is at the end of the file, or if a column that
    is not in `input_columns`, such as the label or a row id, has a value in all other rows.
    """
    if not (unfiltered_sql := table.get_unfiltered_relation()):
        return table
    input_names = set(map(table.match_column_name, input_columns))
    value_counts_sql = [f"count(c{index})" for index, name in enumerate(table.header) if name not in input_names]
    aggregates_sql = ", ".join(["max(row)", "count(*)", *value_counts_sql])
    numbered_sql = f"(SELECT *, row_number() OVER () AS row FROM {unfiltered_sql})"
    with connect_database([table]) as database:
        query = f"SELECT {aggregates_sql} FROM {numbered_sql} WHERE {_build_is_nonempty_row_sql(table)}"
        [(last_row_number, row_count, *value_counts)] = database.execute(query).fetchall()
    if not row_count or row_count in value_counts:
        return table
    return replace(table, relation_sql=f"(SELECT * EXCLUDE (row) FROM {numbered_sql} WHERE row <= {last_row_number})")


def _build_is_nonempty_row_sql(table: Table) -> str:
    """Returns SQL for whether a row has any value. It is always true for a table of one column."""
    sql_names = [f"c{index}" for index in range(len(table.header))]
    return f"coalesce({', '.join(sql_names)}) IS NOT NULL" if len(sql_names) > 1 else "true"


def _describe_space_separated(text_file: TextFile) -> str | None:
    """Returns an error message if all the first lines have the same number of words, and at least two."""
    word_counts = {len(line.split()) for line in text_file.head_lines if line.strip()}
    if len(word_counts) > 1 or max(word_counts) < 2:
        return None
    return f"{text_file.path} is space-separated text, which is not supported; save it with commas or tabs"


def _parse_head_lines(text_file: TextFile) -> dict[str, list[CsvRow]]:
    """Parses the file's first lines with each of `SEPARATORS`."""
    csv.field_size_limit(max(csv.field_size_limit(), 20 * MAX_LINE_BYTES))
    try:
        rows_by_separator = {separator: _parse_rows(text_file.head_lines, separator) for separator in SEPARATORS}
    except csv.Error as error:
        raise InputError(f"{text_file.path} is not a CSV file ({error}); look for an unclosed quote") from None
    if not rows_by_separator[","]:
        raise InputError(f"{text_file.path} is empty; it needs a header line and rows")
    return rows_by_separator


def _parse_rows(lines: Sequence[str], separator: str) -> list[CsvRow]:
    """Returns the nonempty rows of `lines`, without a spreadsheet's `sep=` line."""
    if separator == "::":  # The csv module takes only one character.
        lines, separator = [line.replace(separator, "\x1f").replace('"', "") for line in lines], "\x1f"
    reader = csv.reader(
        ("\n" if re.match('"?sep=', line) else line for line in lines), delimiter=separator, skipinitialspace=True
    )
    rows = (CsvRow(list(map(str.strip, fields)), reader.line_num, 1 + "".join(fields).count("\n")) for fields in reader)
    return [row for row in rows if any(row.fields)]


def _detect_layout_with_header(rows_by_separator: dict[str, list[CsvRow]]) -> CsvLayout:
    """Returns the layout with the highest score, or that of a single column if no separator yields a header."""
    layouts = []
    for separator, rows in rows_by_separator.items():
        if (header_index := _find_header_index(rows, separator)) is not None:
            header = rows[header_index]
            layouts.append(CsvLayout(separator, header.fields, header.last_line_number, rows[header_index + 1 :]))
    header, *data_rows = rows_by_separator[","]
    default_layout = CsvLayout(",", header.fields, header.last_line_number, data_rows)
    return max(layouts, key=lambda layout: layout.score, default=default_layout)


def _find_header_index(rows: Sequence[CsvRow], separator: str) -> int | None:
    """Returns the index of the first row of several fields after any title rows, or None if there is none."""
    first_rows = rows[:MAX_TITLE_ROWS]
    # A title has far fewer nonempty fields than a header.
    max_title_field_count = max((row.nonempty_field_count for row in first_rows), default=0) / 2
    for index, row in enumerate(first_rows):
        if row.nonempty_field_count > max_title_field_count and any(row.fields[1:]):
            # Under a one-word header, values with pipe characters are the lists of a single column.
            is_list_column = separator == LIST_SEPARATOR and index > 0 and len(rows[0].fields[0].split()) == 1
            if is_list_column:
                return None
            return index + 1 if _has_title_row(rows[index : index + 3]) else index
    return None


def _has_title_row(rows: Sequence[CsvRow]) -> bool:
    """Returns whether three rows are a title that contains separators, a header and a data row."""
    if len(rows) < 3:
        return False
    title, header, data_row = rows
    is_header = (
        len(header.fields) == len(data_row.fields) == len(set(header.fields))
        and not header.has_numbers
        and header.nonempty_field_count >= len(data_row.fields) - 1
    )
    is_title_detached = (
        header.first_line_number > title.last_line_number + 1
        and data_row.first_line_number == header.last_line_number + 1
        and data_row.has_numbers
    )
    return is_header and (len(title.fields) != len(header.fields) or is_title_detached)


def _detect_layout_without_header(
    text_file: TextFile, rows_by_separator: dict[str, list[CsvRow]], columns: list[str]
) -> CsvLayout:
    """Returns the layout whose rows best match `columns`. Leading rows of one field are titles."""
    layouts = []
    for separator, rows in rows_by_separator.items():
        if not rows:
            continue
        multi_field_indices = (index for index, row in enumerate(rows) if len(row.fields) > 1)
        title_count = next(multi_field_indices, 0) if len(columns) > 1 else 0
        skipped_line_count = rows[title_count - 1].last_line_number if title_count else 0
        layouts.append(CsvLayout(separator, columns, skipped_line_count, rows[title_count:]))
    best_layout = max(layouts, key=lambda layout: layout.score)
    if not best_layout.regular_row_fraction:
        column_count = max(len(layout.rows[0].fields) for layout in layouts)
        raise InputError(
            f"{text_file.path} has {column_count} columns, but {format_option('columns')} names {len(columns)}; "
            "name every column"
        )
    if not best_layout.skipped_line_count and text_file.head_lines[0].startswith("sep="):
        return best_layout._replace(skipped_line_count=1)
    return best_layout
