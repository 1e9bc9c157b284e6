"""The one definition of how ids, vectors and times are normalized, as RE2 patterns. Imports no framework.

DuckDB and TensorFlow both use RE2, so the reader, the join, the split hash and the graph all render these.
"""

import re

WHITESPACE = r"[\s\v\x{85}\x{a0}\x{1680}\x{2000}-\x{200b}\x{2028}\x{2029}\x{202f}\x{205f}\x{2060}\x{3000}\x{feff}]"

# Applied in order, they undo what tools do to an id: whitespace around it, `5.0` for `5`, and `TRUE` for `true`.
ID_REWRITES = {
    f"^{WHITESPACE}+": "",
    f"{WHITESPACE}+$": "",
    r"^(-?\d+)\.0+$": r"\1",
    "^(?:True|TRUE)$": "true",
    "^(?:False|FALSE)$": "false",
}
# Few ids need a rewrite, and one search for these costs far less than applying them all.
UNNORMALIZED_ID = "|".join(ID_REWRITES)
MAYBE_UNNORMALIZED = "|".join(pattern.strip("^$") for pattern in ID_REWRITES)  # Anywhere in several joined ids.

NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
# `#` starts a comment, and `qid` is SVMlight's query id, so neither is a feature.
SPARSE_COMMENT = r"#.*|\bqid:\d+"
SPARSE_ENTRIES = {"libfm": rf"[^\s:]+:{NUMBER}", "libffm": rf"\d+:[^\s:]+:{NUMBER}"}

# A vector is split at any run of these. The brackets are those of JSON, NumPy, a tuple and PostgreSQL.
VECTOR_DELIMITERS = " \t\n\r|,;[](){}"
VECTOR_START, VECTOR_END = r"[ \t\n\r|\[({]*", r"[ \t\n\r|\])}]*"
# One vector has one kind of separator, so that decimal commas, as in `0,5|1,5`, are not taken for separators.
VECTOR_SEPARATORS = (r"[ \t\n\r|]+", r"[ \t\n\r]*,[ \t\n\r]*", r"[ \t\n\r]*;[ \t\n\r]*")
VECTOR_SYNTAX = f"{VECTOR_START}{NUMBER}({'|'.join(f'({sep}{NUMBER})*' for sep in VECTOR_SEPARATORS)}){VECTOR_END}"
MISSING_VECTOR = f"{VECTOR_START}((?i:nan)({'|'.join(VECTOR_SEPARATORS)})?)*{VECTOR_END}"  # No element, or only NaN.
# TensorFlow parses no number of 32 characters, and the square of 1e200 overflows in the variance.
OVERSIZED_NUMBER = r"[\d.eE+-]{32}|[eE]\+?\d{3}"

# The groups are the hour and the minute.
TIME_OF_DAY = r"([01]?\d|2[0-3]):([0-5]\d)(?::[0-5]\d(?:[.,]\d+)?)?"
UTC_NAMES = "Z|UTC?|GMT"
# The groups are the sign, the hours and the minutes.
UTC_OFFSET = r"(?:UTC|GMT)?([+-])([01]\d|2[0-3])(?::?([0-5]\d))?"
ZONE_ABBREVIATION = "[A-Z]{2,4}T"  # Such as CST, which has several meanings and so no known offset.
ZONE = f"{UTC_NAMES}|{UTC_OFFSET}|{ZONE_ABBREVIATION}"
DATE = r"(\d{4})-(1[0-2]|0?[1-9])-(3[01]|[12]\d|0?[1-9])"
ISO_TIME_WITHOUT_ZONE = rf"{DATE}(?:[ T]{TIME_OF_DAY})?"
# The groups are the year, month, day, hour and minute, the zone, and those of `UTC_OFFSET`.
ISO_TIME = rf"{DATE}(?:[ T]{TIME_OF_DAY}(?: ?({ZONE}))?)?"

# Ticks per second. A Unix time has the first unit in which it lies before the year 5000.
UNIX_TIME_UNITS, MAX_UNIX_SECONDS = (1, 10**3, 10**6, 10**9), 1e11

# A column's time zone is a UTC offset such as `+09:00`, to which every time is converted, or one of these:
LOCAL_ZONE = "local"  # The training rows mix offsets, so each time keeps its local hour.
NO_ZONE = "none"  # The training rows have no offset, so a time in any zone but UTC is ambiguous and is rejected.


def build_normalized_id_sql(text: str) -> str:
    """Returns SQL for the normalized id in the SQL expression `text`, which is empty if the id is missing."""
    normalized = text
    for pattern, replacement in ID_REWRITES.items():
        normalized = f"regexp_replace({normalized}, '{pattern}', '{replacement}')"
    return f"if(regexp_matches({text}, '{UNNORMALIZED_ID}'), {normalized}, {text})"


def parse_utc_offset(time_zone: str) -> int | None:
    """Returns the minutes east of UTC, or None if `time_zone` is not an offset."""
    match = re.fullmatch(UTC_OFFSET, time_zone)
    return int(f"{match[1]}1") * (60 * int(match[2]) + int(match[3] or 0)) if match else None


def format_utc_offset(minutes: int) -> str:
    """Formats minutes east of UTC as an offset such as `+09:00`."""
    return f"{'-' if minutes < 0 else '+'}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}"


def remove_groups(pattern: str) -> str:
    """Returns the same regular expression without capturing groups."""
    return re.sub(r"(?<!\\)\((?!\?)", "(?:", pattern)
