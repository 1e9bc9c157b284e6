"""Computes the statistics from which a column's feature type is inferred."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import mode

from fmzoo.core.errors import InputError, format_option, quote_value
from fmzoo.core.normalization import NUMBER, VECTOR_SYNTAX
from fmzoo.core.schema import LIST_SEPARATOR, MAX_VECTOR_LENGTH
from fmzoo.tables import dates
from fmzoo.tables.casts import build_is_missing_sql, build_vector_length_sql
from fmzoo.tables.number_formats import THOUSANDS_COMMAS, build_numeric_sql
from fmzoo.tables.table import HEAD_ROW_COUNT, Table, build_union_sql, connect_database, quote_literal

MAX_COLUMNS_PER_QUERY = 100  # DuckDB's planning time is quadratic in the number of columns.
OTHER_SEPARATORS = "^;, "
VECTOR_SAMPLE_SIZE = 1000

INTEGER = r"-?\d+(\.0*)?"
NUMERIC_CODE = r"[+-]?0\d+|\+\d{7,}"  # Zero-padded, or a telephone number.
NUMBER_WITH_COMMAS = r"[+-]?(\d{1,3}(,\d{3})+(\.\d+)?|(\d+|\d{1,3}(\.\d{3})+),\d+)"
MEASUREMENT = rf"\d+\.\d+\pZ?{dates.LETTER}{{1,3}}"
NUMBER_WITH_UNIT = r"-?(\p{Sc}\pZ?[\d.,]+|[\d.,]+\pZ?[\p{Sc}%]|" + MEASUREMENT + r"|\d{1,3}([\pZ']\d{3})+([.,]\d+)?)"
CARET_LIST = r"[\w-]+(\^[\w-]+)+"
ID_LIST = r"\d+(, ?\d+){2,}"
ALPHANUMERIC_CODE = r"[A-Za-z]{1,2}-?\d[\w.-]*|\d+[ACDEFHJNP-Z]|\d{4,}[A-Z]{1,2}"  # V51 or 401A, but not 12K.
# A vector is a list of numbers, delimited or as Python prints it, that also matches `FLOAT_ITEM`.
VECTOR_ITEM = rf"({NUMBER}|(?i:nan|[+-]?inf))"
VECTOR_ITEMS = rf"\s*{VECTOR_ITEM}(([|,;]\s*|\s+){VECTOR_ITEM})+\s*"
BARE_VECTOR = rf"{VECTOR_ITEM}(\|{VECTOR_ITEM})+|-?\d*\.\d+(([,;]\s*|\s+){VECTOR_ITEM}){{2,}}"
VECTOR = rf"{BARE_VECTOR}|\[{VECTOR_ITEMS}\]|\({VECTOR_ITEMS}\)|\{{{VECTOR_ITEMS}\}}"
FLOAT_ITEM = r"\.\d*[1-9]|\d[eE]-|^[01]\.0(\|[01]\.0){2,}$"  # Or a one-hot vector.
AFTER_MIDNIGHT = r"[ T:](0?[1-9]|[1-9]\d):\d\d|[ T:]00?(:00)?:(0[1-9]|[1-5]\d)"


@dataclass
class ColumnStatistics:
    """A column's value type counts over all rows, and the distribution of its head: the first `HEAD_ROW_COUNT` rows.

    Attributes:
        name: The column's name.
        type_counts: The number of rows of each value type that `_build_value_type_sql` returns.
        extremes: Minimum and maximum values, collected until there are two. A constant column has one.
        singleton_fraction: The fraction of the head's non-null rows whose value occurs once.
        is_sorted: Whether the head's numbers are in nearly ascending or descending order.
        distinct_number_count: The number of distinct numeric values in the head.
        distinct_text_count: The number of its other distinct values, without the missing tokens.
        median: The median of its distinct numbers.
        version_example: A value such as 1.10 in the head, if 1.1 occurs too and no value is like 1.05.
    """

    name: str
    type_counts: Counter[str] = field(default_factory=Counter)
    extremes: set[str] = field(default_factory=set)
    singleton_fraction: float = 0
    is_sorted: bool = False
    distinct_number_count: int = 0
    distinct_text_count: int = 0
    median: float | None = None
    version_example: str | None = None

    @property
    def present_count(self) -> int:
        """The number of rows that are neither null nor a missing token."""
        return self.type_counts.total() - self.type_counts["null"] - self.type_counts["missing"]

    @property
    def number_count(self) -> int:
        """The number of rows that parse as a number."""
        return self.type_counts["integer"] + self.type_counts["code"] + self.type_counts["float"]


def compute_column_statistics(tables: Sequence[Table], names: Sequence[str]) -> list[ColumnStatistics]:
    """Returns the statistics of each of the columns `names` over all `tables`. The head is that of the first table."""
    if not names:
        return []
    statistics = [ColumnStatistics(name) for name in names]
    head_counts = _analyze_head(tables[0], statistics)
    if head_counts[0].total() < HEAD_ROW_COUNT:  # The head is the entire first table, which then needs no second scan.
        for column, type_counts in zip(statistics, head_counts, strict=True):
            column.type_counts += type_counts
        tables = tables[1:]
    if tables:
        is_mostly_text = list(map(_is_mostly_text, head_counts))
        for start in range(0, len(statistics), MAX_COLUMNS_PER_QUERY):
            chunk = slice(start, start + MAX_COLUMNS_PER_QUERY)
            _update_type_counts_and_extremes(tables, statistics[chunk], is_mostly_text[chunk])
    return statistics


def detect_list_separator(tables: Sequence[Table], name: str) -> str:
    """Returns the separator of the list column `name`: `LIST_SEPARATOR`, or the first of `OTHER_SEPARATORS` in it.

    Commas count as punctuation if spaces separate words in over twice as many rows, as in titles.
    """
    union_sql = build_union_sql(tables, lambda table: [table.get_column_sql(name)])
    patterns = {separator: re.escape(separator) for separator in LIST_SEPARATOR + OTHER_SEPARATORS}
    patterns[" "] = r"[^, ] +\S"
    counts_sql = ", ".join(f"count(*) FILTER (regexp_matches(c0, '{pattern}'))" for pattern in patterns.values())
    with connect_database(tables) as database:
        [row] = database.execute(f"SELECT {counts_sql} FROM {union_sql}").fetchall()
    counts = dict(zip(patterns, row, strict=True))
    if counts[" "] > 2 * counts[","]:
        counts[","] = 0
    return next((separator for separator, count in counts.items() if count), LIST_SEPARATOR)


def detect_vector_length(tables: Sequence[Table], name: str) -> int:
    """Returns the most frequent length among the first `VECTOR_SAMPLE_SIZE` vectors of the column `name`.

    Raises:
        InputError: If the column has no vector, or the length exceeds `MAX_VECTOR_LENGTH`.
    """
    union_sql = build_union_sql(tables, lambda table: [table.get_column_sql(name)])
    with connect_database(tables) as database:
        rows = database.execute(f"""SELECT {build_vector_length_sql("c0")} FROM (
            FROM {union_sql} WHERE regexp_full_match(c0, '{VECTOR_SYNTAX}') LIMIT {VECTOR_SAMPLE_SIZE})""").fetchall()
    location, hint = f"{tables[0].name}, column {quote_value(name)}", f"or name it in {format_option('ignore')}"
    if not rows:
        raise InputError(f"{location} has no vector of finite numbers, such as 0.5|-1.25|3; correct its values, {hint}")
    if (length := mode(length for (length,) in rows)) > MAX_VECTOR_LENGTH:
        raise InputError(f"{location} has vectors of {length:,} numbers; keep at most {MAX_VECTOR_LENGTH:,}, {hint}")
    return length


def _is_mostly_text(type_counts: Counter[str]) -> bool:
    """Returns whether over half of the values are text or alphanumeric, and none is a caret-separated list."""
    return type_counts["text"] + type_counts["alphanumeric"] > type_counts.total() / 2 and not type_counts["caret list"]


def _build_value_type_sql(text: str, numeric_text: str, is_mostly_text: bool = False) -> str:
    """Returns SQL that classifies the value `text`. `numeric_text` is that value with a decimal point."""
    number = f"TRY_CAST({numeric_text} AS DOUBLE)"
    is_list = f"contains({text}, '{LIST_SEPARATOR}')"

    def build_match_sql(pattern: str, value: str = numeric_text) -> str:
        return rf"regexp_full_match({value}, {quote_literal(rf'[[:space:]]*({pattern})[[:space:]]*')})"

    if is_mostly_text:  # Only nulls and lists can still change the feature type, and they need no regex.
        return f"CASE WHEN {text} IS NULL THEN 'null' WHEN {is_list} THEN 'list' ELSE 'text' END"
    return rf"""CASE
        WHEN {text} IS NULL THEN 'null'
        WHEN TRY_CAST({text} AS INTEGER)::VARCHAR = {text} THEN 'integer'
        WHEN {build_match_sql(NUMBER + "|[+-]?(?i:inf(inity)?)")} THEN CASE
            WHEN {build_match_sql(NUMERIC_CODE)} OR (abs({number}) >= 2 ** 53 AND {build_match_sql(INTEGER)})
                THEN 'code'
            WHEN {number} = round({number}) AND abs({number}) < 2 ** 53 THEN 'integer'
            ELSE 'float' END
        WHEN {build_match_sql(VECTOR, text)} AND regexp_matches({text}, '{FLOAT_ITEM}') THEN 'vector'
        WHEN {is_list} THEN 'list'
        WHEN {build_match_sql(ID_LIST, text)} AND NOT regexp_full_match({text}, '{THOUSANDS_COMMAS}') THEN 'id list'
        WHEN contains({text}, '^') AND {build_match_sql(CARET_LIST)} THEN 'caret list'
        WHEN {build_is_missing_sql(text)} THEN 'missing'
        WHEN {build_match_sql(dates.ANY_DATE, text)} THEN
            CASE WHEN regexp_matches({text}, '{AFTER_MIDNIGHT}') THEN 'datetime' ELSE 'date' END
        WHEN {build_match_sql(dates.CLOCK_TIME, text)} THEN
            CASE WHEN regexp_matches({text}, '^\s*([01]?\d|2[0-3]):[0-5]') THEN 'time of day' ELSE 'text' END
        WHEN {build_match_sql(NUMBER_WITH_COMMAS)} THEN 'with commas'
        WHEN {build_match_sql(NUMBER_WITH_UNIT)} THEN 'with unit'
        WHEN {build_match_sql(ALPHANUMERIC_CODE, text)} THEN 'alphanumeric'
        ELSE 'text' END"""


def _update_type_counts_and_extremes(
    tables: Sequence[Table], statistics: Sequence[ColumnStatistics], is_mostly_text: Sequence[bool]
) -> None:
    """Adds all rows of `tables` to each column's `type_counts` and `extremes`."""

    def list_values_sql(table: Table) -> list[str]:
        getters = (table.get_column_sql, table.get_numeric_sql)
        return [get_sql(column.name) for column in statistics for get_sql in getters]

    def build_summary_sql(index: int) -> str:
        """Returns the aggregate of column `index`: its type histogram, and its extremes unless two are known."""
        text, numeric_text = f"c{2 * index}", f"c{2 * index + 1}"
        extremes = f"min({text}), max({text})" if len(statistics[index].extremes) < 2 else "NULL"
        return f"(histogram({_build_value_type_sql(text, numeric_text, is_mostly_text[index])}), {extremes})"

    union_sql = build_union_sql(tables, list_values_sql)
    summaries_sql = ", ".join(map(build_summary_sql, range(len(statistics))))
    with connect_database(tables) as database:
        [summaries] = database.execute(f"SELECT {summaries_sql} FROM {union_sql}").fetchall()
    for column, (type_counts, *extremes) in zip(statistics, summaries, strict=True):
        column.type_counts.update(type_counts)
        column.extremes.update(filter(None, extremes))


def _analyze_head(table: Table, statistics: Sequence[ColumnStatistics]) -> list[Counter[str]]:
    """Sets each column's head statistics, and returns its type counts in the head. All columns share each query."""
    columns_sql = ", ".join(table.get_column_sql(column.name) for column in statistics)
    column_formats = [table.number_formats.get(table.require_column(column.name)) for column in statistics]
    format_branches = " ".join(
        f"WHEN {[column_format == number_format for column_format in column_formats]}[column_index + 1] "
        f"THEN {build_numeric_sql('value', number_format)}"
        for number_format in set(column_formats)
    )
    value_type_sql = _build_value_type_sql("value", "numeric_text")
    with connect_database([table]) as database:
        database.execute(f"CREATE TABLE head AS SELECT {columns_sql} FROM {table.relation_sql} LIMIT {HEAD_ROW_COUNT}")
        database.execute(f"""CREATE TABLE distinct_values AS
            SELECT *, TRY_CAST(numeric_text AS DOUBLE) AS number, {value_type_sql} AS value_type FROM (
                SELECT column_index, value, count(*) AS row_count, min(row_index) AS first_row_index,
                    CASE {format_branches} END AS numeric_text
                FROM (SELECT rowid AS row_index, unnest([{columns_sql}]) AS value,
                    unnest(range({len(statistics)})) AS column_index FROM head)
                GROUP BY column_index, value)""")
        summaries = database.execute(r"""
            SELECT column_index, [min(value), max(value)],
                count(*) FILTER (row_count = 1) / sum(row_count),
                abs(corr(number_rank, first_row_index)) > 0.99,
                count(number),
                count(*) FILTER (number IS NULL AND value_type <> 'missing'),
                median(number),
                if(bool_or(regexp_matches(value, '\.0\d')), NULL,
                    arg_min(value, split_part(value, '.', 2)) FILTER (has_shorter_version))
            FROM (SELECT *, rank() OVER (PARTITION BY column_index ORDER BY number) AS number_rank,
                    regexp_full_match(value, '\d+\.\d+0') AND (column_index, rtrim(value, '0')) IN (
                        SELECT (column_index, value) FROM distinct_values WHERE value_type = 'float'
                    ) AS has_shorter_version
                FROM distinct_values WHERE value_type <> 'null') GROUP BY column_index""").fetchall()
        counts = database.execute(
            "SELECT column_index, value_type, sum(row_count) FROM distinct_values GROUP BY ALL"
        ).fetchall()
    for index, extremes, *head_statistics in summaries:
        column = statistics[index]
        column.extremes.update(extremes)
        (
            column.singleton_fraction,
            column.is_sorted,
            column.distinct_number_count,
            column.distinct_text_count,
            column.median,
            column.version_example,
        ) = head_statistics
    head_counts = [Counter[str]() for _ in statistics]
    for index, value_type, count in counts:
        head_counts[index][value_type] = count
    return head_counts
