"""Builds SQL that parses dates and times in the common formats, and detects the order of day, month and year.

The Transform graph parses only ISO 8601, to which the reader converts with this SQL. Each `text` argument is a SQL
expression of type VARCHAR.
"""

from itertools import product
from typing import NamedTuple
from weakref import WeakKeyDictionary

from fmzoo.core.normalization import (
    ISO_TIME,
    ISO_TIME_WITHOUT_ZONE,
    LOCAL_ZONE,
    NO_ZONE,
    TIME_OF_DAY,
    UTC_NAMES,
    UTC_OFFSET,
    ZONE,
    parse_utc_offset,
    remove_groups,
)
from fmzoo.core.schema import DateOrder
from fmzoo.tables.table import HEAD_ROW_COUNT, Table, connect_database

CLOCK_TIME = r"\d\d?:\d\d(:\d\d(\.\d+)?)?( ?(?i:[ap]m))?"
NUMERIC_DATE = r"\d\d?/\d\d?/\d\d(\d\d)?|\d\d?[-.]\d\d?[-.]\d{4}|([0-2]\d|3[01])\.(0\d|1[0-2])\.\d\d"
LETTER = r"[^[:punct:]\s\d]"  # Each \pL takes a millisecond to compile, for each column of each file.
MONTH_NAME_DATE = rf"\d\d?[-/ ]{LETTER}{{3,9}}[-/ ]\d\d(\d\d)?|{LETTER}{{3,9}} \d\d?,? \d{{4}}"
WEEKDAY = r"(?i:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*),? "
CALENDAR_DATE = remove_groups(rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?|{NUMERIC_DATE}|{MONTH_NAME_DATE}")
ZONE_SUFFIX = rf" ?({ZONE})(?: \(\w+\))?"
# With Apache's brackets and colon, the weekday and the comment of RFC 2822, and XML Schema's zone after a date.
# The groups are the date and the time of day.
DATE_AND_TIME = (
    rf"\[?(?:{WEEKDAY})?({CALENDAR_DATE})(?:(?:,? |[:T])({CLOCK_TIME})(?:{ZONE_SUFFIX})?|Z|[+-]\d\d:\d\d)?\]?"
)
# As `ctime` and Twitter write it. The groups are the month, the day, the time of day and the year.
CTIME = (
    rf"(?:{WEEKDAY})?({LETTER}{{3}}) +(\d\d?) ({remove_groups(CLOCK_TIME)})(?: (?:{remove_groups(ZONE)}))? (\d{{4}})"
)
ANY_DATE = f"{ISO_TIME}|{DATE_AND_TIME}|{CTIME}"
UNIX_SECONDS, UNIX_MILLISECONDS = r"\d{9,10}(\.\d*)?", r"\d{12,13}"

# `strptime` formats for text whose dashes, dots and spaces are replaced by slashes. `%y` comes first, because `%Y`
# would parse 17 as the year 17.
CLOCK_FORMATS = ["%H:%M", "%H:%M:%S", "%H:%M:%S/%f", "%I:%M/%p", "%I:%M%p", "%I:%M:%S/%p", "%I:%M:%S%p"]
DATE_FORMATS = {
    "dmy": ["%d/%m/%y", "%d/%m/%Y"],
    "mdy": ["%m/%d/%y", "%m/%d/%Y"],
    "ymd": ["%y/%m/%d"],
    "unambiguous": ["%Y/%m/%d", "%d/%b/%y", "%d/%b/%Y", "%d/%B/%Y", "%b/%d/%Y", "%B/%d/%Y"],
}
# `%y` reads 00 to 68 as 20xx. From 40 on, that is as likely a birth date in 19xx.
AMBIGUOUS_YEARS = "2040 AND 2068"
MIN_DAYS_TO_REJECT_DEFAULT = 20  # With fewer distinct third numbers, the default order is accepted.
UNKNOWN_OFFSET = 10_000  # The sentinel offset of a time zone abbreviation.


class NumericDate(NamedTuple):
    """The three numbers of a date such as 25/12/24, in the order written."""

    first: int
    second: int
    third: int
    has_dots: bool


_numeric_date_cache: WeakKeyDictionary[Table, dict[str, list[NumericDate]]] = WeakKeyDictionary()


def build_timestamp_sql(text: str, order: DateOrder | None, time_zone: str = LOCAL_ZONE) -> str:
    """Returns SQL that parses `text` as a TIMESTAMP in `time_zone`.

    The result is NULL if `text` is not a date, is ambiguous, or cannot be converted.

    Args:
        text: The value to parse.
        order: The order of a date such as 01/02/24, or None if it is unknown.
        time_zone: The UTC offset to convert to; `LOCAL_ZONE` to ignore offsets; or `NO_ZONE` to reject all but UTC.
    """
    non_iso_time = _build_let_sql(
        build_local_time_sql(text, order), f"if({build_ambiguous_year_sql('x', text)}, NULL, x)"
    )
    local_time = f"if(regexp_full_match({text}, '{ISO_TIME}'), {_build_iso_parse_sql(text)}, {non_iso_time})"
    if time_zone == LOCAL_ZONE:
        return local_time
    offset = build_utc_offset_sql(text)
    if time_zone == NO_ZONE:
        return f"if(coalesce({offset}, 0) = 0, {local_time}, NULL)"
    shift = f"if(x = {UNKNOWN_OFFSET}, NULL, coalesce({parse_utc_offset(time_zone)} - x, 0))"
    return f"({local_time} + to_minutes({_build_let_sql(offset, shift)}))"


def build_local_time_sql(text: str, order: DateOrder | None) -> str:
    """Returns SQL that parses `text` in any supported format, with numeric dates in `order`, and ignores its zone."""
    day_first, month_first = (_build_parse_sql("x", DATE_FORMATS[name]) for name in ("dmy", "mdy"))
    numeric_date = (
        _build_parse_sql("x", DATE_FORMATS[order]) if order else f"if({day_first} = {month_first}, {day_first}, NULL)"
    )
    day_first_text = rf"regexp_replace(trim({text}), '^{CTIME}$', '\2 \1 \4 \3')"
    undecorated = rf"trim(regexp_replace({day_first_text}, '^{DATE_AND_TIME}$', '\1 \2'))"
    # Matching is several times cheaper than capturing groups.
    without_zone = f"if(regexp_full_match({text}, '({CALENDAR_DATE})( {CLOCK_TIME})?'), {text}, {undecorated})"
    parsed = rf"""CASE
        WHEN regexp_full_match(x, '{ISO_TIME}') THEN {_build_iso_parse_sql("x")}
        WHEN regexp_full_match(x, '\d{{4}}-\d\d-\d\d 24:00(:00)?') THEN TRY_CAST(x AS TIMESTAMP)
        WHEN regexp_matches(x, '^({NUMERIC_DATE})') THEN {numeric_date}
        WHEN regexp_full_match(x, '{DATE_AND_TIME}') THEN {_build_parse_sql("x", DATE_FORMATS["unambiguous"])}
        WHEN regexp_full_match(x, '\d{{8}}') THEN try_strptime(x, '%Y%m%d')
        WHEN regexp_full_match(x, '{UNIX_SECONDS}') THEN epoch_ms((x::DOUBLE * 1000)::BIGINT)
        WHEN regexp_full_match(x, '{UNIX_MILLISECONDS}') THEN epoch_ms(x::BIGINT) END"""
    return _build_let_sql(without_zone, parsed)


def build_ambiguous_year_sql(timestamp: str, text: str) -> str:
    """Returns SQL for whether `timestamp`, parsed from `text`, has a two-digit year that may be 19xx or 20xx."""
    has_century = rf"contains({text}, year({timestamp})::VARCHAR) OR regexp_matches({text}, '\d{{9}}')"
    return f"(year({timestamp}) BETWEEN {AMBIGUOUS_YEARS} AND NOT ({has_century}))"


def build_utc_offset_sql(text: str) -> str:
    """Returns SQL for the UTC offset of `text` in minutes: NULL if absent, `UNKNOWN_OFFSET` if an abbreviation."""
    sign, hours, minutes = (f"regexp_extract(x, '{UTC_OFFSET}', {group})" for group in (1, 2, 3))
    offset = f"""CASE WHEN regexp_full_match(x, '{UTC_NAMES}') THEN 0
        WHEN regexp_full_match(x, '{UTC_OFFSET}')
            THEN ({sign} || '1')::INT * (60 * {hours}::INT + ('0' || {minutes})::INT)
        ELSE {UNKNOWN_OFFSET} END"""
    is_unix_time = f"regexp_full_match(trim({text}), '{UNIX_SECONDS}|{UNIX_MILLISECONDS}')"
    pattern = rf"\d:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?(?i:[ap]m))?{ZONE_SUFFIX}(?: \d{{4}})?\]?\s*$"
    zone = f"regexp_extract({text}, '{pattern}', 1)"
    zone_offset = _build_let_sql(zone, offset)
    return f"CASE WHEN regexp_matches({text}, '{pattern}') THEN {zone_offset} WHEN {is_unix_time} THEN 0 END"


def build_time_of_day_sql(text: str) -> str:
    """Returns SQL that parses the time of day in `text` as a TIMESTAMP, which is NULL if there is none."""
    hour_and_minute = rf"regexp_replace(trim({text}), '^{TIME_OF_DAY}$', '\1:\2')"
    with_seconds = f"try_strptime({_build_slash_separated_sql(text)}, {CLOCK_FORMATS})"
    return f"coalesce({with_seconds}, try_strptime({hour_and_minute}, '%H:%M'))"


def detect_date_order(table: Table, name: str, default: DateOrder | None = None) -> DateOrder | None:
    """Returns the order of day, month and year in the column `name`, or None if it is ambiguous.

    The `date_order` option takes precedence, then the order that a date such as 25/12/2024 implies, then `default`.
    """
    if table.date_order:
        return table.date_order
    dates = _read_numeric_dates(table, name)
    day_first_count = sum(12 < date.first <= 31 or date.has_dots for date in dates)
    month_first_count = sum(12 < date.second <= 31 for date in dates)
    detected_order: DateOrder | None = (
        "mdy" if month_first_count > day_first_count else "dmy" if day_first_count else default
    )
    if not dates or not all(date.second <= 12 and 1 <= date.third <= 31 for date in dates):
        return detected_order
    # The year may come first too. Of the two outer numbers, the year is the one with fewer distinct values.
    if default == "ymd" or any(date.first > 31 for date in dates):
        return "ymd"
    first_count, third_count = len({date.first for date in dates}), len({date.third for date in dates})
    if default:
        is_year_last = not day_first_count or third_count < max(2 * first_count, MIN_DAYS_TO_REJECT_DEFAULT)
    else:  # A last number that is always 01 is more likely the first of each month than the year 2001.
        is_year_last = len(dates) == 1 or (first_count > third_count and any(date.third > 1 for date in dates))
    return detected_order if is_year_last else None


def _read_numeric_dates(table: Table, name: str) -> list[NumericDate]:
    """Returns the column's distinct numeric dates, or none if its first `HEAD_ROW_COUNT` values have none."""
    dates_by_column, text = _numeric_date_cache.setdefault(table, {}), table.get_column_sql(name)
    if name not in dates_by_column:
        is_numeric_date = rf"regexp_matches({text}, '^\s*({NUMERIC_DATE})')"
        with connect_database([table]) as database:
            [(has_numeric_dates,)] = database.execute(f"""SELECT bool_or({is_numeric_date})
                FROM (SELECT {text} FROM {table.relation_sql}
                    WHERE {text} IS NOT NULL LIMIT {HEAD_ROW_COUNT})""").fetchall()
            parts = rf"regexp_extract({text}, '(\d+)(\D)(\d+)\D(\d+)', ['first', 'separator', 'second', 'third'])"
            query = f"SELECT DISTINCT * FROM (SELECT unnest({parts}) FROM {table.relation_sql} WHERE {is_numeric_date})"
            rows = database.execute(query).fetchall() if has_numeric_dates else []
        dates_by_column[name] = [
            NumericDate(int(first), int(second), int(third), separator == ".")
            for first, separator, second, third in rows
        ]
    return dates_by_column[name]


def _build_iso_parse_sql(text: str) -> str:
    """Returns SQL that parses ISO 8601 text and ignores its zone."""
    return f"TRY_CAST(replace(regexp_extract({text}, '{ISO_TIME_WITHOUT_ZONE}'), ',', '.') AS TIMESTAMP)"


def _build_parse_sql(text: str, date_formats: list[str]) -> str:
    """Returns SQL that parses `text` with one of `date_formats` and an optional time of day."""
    time_formats = ["", *(f"/{clock_format}" for clock_format in CLOCK_FORMATS)]
    formats = [date_format + time_format for time_format, date_format in product(time_formats, date_formats)]
    return f"try_strptime({_build_slash_separated_sql(text)}, {formats})"


def _build_slash_separated_sql(text: str) -> str:
    return f"translate(trim({text}), '-. ,', '///')"


def _build_let_sql(value: str, expression: str) -> str:
    """Returns SQL for `expression` with `x` bound to `value`, since DuckDB would recompute a repeated subexpression."""
    return f"list_transform([{value}], lambda x: {expression})[1]"
