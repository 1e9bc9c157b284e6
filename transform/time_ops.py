"""The graph operations that extract the day, weekday and hour from a date or a time."""

import numpy as np
import tensorflow as tf

from fmzoo.core.normalization import (
    ISO_TIME,
    LOCAL_ZONE,
    MAX_UNIX_SECONDS,
    NO_ZONE,
    TIME_OF_DAY,
    UNIX_TIME_UNITS,
    ZONE_ABBREVIATION,
    parse_utc_offset,
)
from fmzoo.core.schema import Column
from fmzoo.transform.ops import assert_condition

# Indexed by the days since 1970-01-01 modulo 7. Index 7 is the missing value.
WEEKDAYS = ["thursday", "friday", "saturday", "sunday", "monday", "tuesday", "wednesday", ""]
MONTH_LENGTHS = [0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31]  # Indexed by the month, from 1.


def extract_time_parts(values: tf.Tensor, column: Column, time_zone: str = LOCAL_ZONE) -> dict[str, tf.Tensor]:
    """Splits dates or times into the parts that become fields. The graph asserts that each string is valid.

    Args:
        values: `(batch,)`. Unix times in float64 for a `timestamp` column, and otherwise ISO 8601 strings.
        column: The column of `values`.
        time_zone: The column's entry in `FeatureSchema.time_zones`.

    Returns:
        `day` (since 1970-01-01) and `hour` in float64, and the name of the `weekday`. They are NaN and "" for a missing
        value.
    """
    if column.feature_type == "timestamp":
        hours = _convert_unix_times(values)
        is_missing = ~tf.math.is_finite(hours)
    else:
        is_missing = tf.strings.regex_full_match(values, " *")
        is_time_of_day = column.feature_type == "clock"
        pattern, example = (TIME_OF_DAY, "13:45") if is_time_of_day else (ISO_TIME, "1970-01-31 13:45:00")
        strings, pattern = tf.where(is_missing, example, values), f"^ *{pattern} *$"
        message = f"The input {column.name} must be like {example}."
        strings = assert_condition(tf.strings.regex_full_match(strings, pattern), message, strings)
        if is_time_of_day:
            hours = tf.strings.to_number(tf.strings.regex_replace(strings, pattern, r"\1"), tf.float64)
        else:
            hours = _parse_iso_times(strings, pattern, column.name, time_zone)
    hours = tf.where(is_missing, _to_float64(np.nan), hours)
    days = tf.floor(hours / 24)
    weekday_indices = tf.cast(tf.where(is_missing, _to_float64(7), days % 7), tf.int32)
    return {"day": days, "weekday": tf.gather(WEEKDAYS, weekday_indices), "hour": hours - 24 * days}


def _convert_unix_times(times: tf.Tensor) -> tf.Tensor:
    """Returns the hours since 1970, rounded down. Each time's unit is inferred from its magnitude."""
    units = np.array(UNIX_TIME_UNITS, float)
    unit_index = tf.reduce_sum(tf.cast(tf.abs(times)[:, None] >= MAX_UNIX_SECONDS * units[:-1], tf.int32), axis=1)
    return tf.floor(times / tf.gather(3600 * units, unit_index))


def _parse_iso_times(strings: tf.Tensor, pattern: str, column_name: str, time_zone: str) -> tf.Tensor:
    """Returns the hours since 1970 in `time_zone`. Each string matches `pattern`, which has `ISO_TIME`'s groups."""
    # RE2 reads one digit after a backslash, so `\71` turns the sign's group into +1, -1 or 1.
    components = tf.strings.split(tf.strings.regex_replace(strings, pattern, r"\1 \2 \3 0\4 0\5 \71 0\8 0\9"))
    numbers = tf.reshape(tf.strings.to_number(components.values, tf.float64), (-1, 8))
    year, month, day, hour, minute, sign, offset_hours, offset_minutes = tf.unstack(numbers, axis=1)
    hours = 24 * _count_days_since_epoch(year, month, day, column_name) + hour
    if time_zone == LOCAL_ZONE:
        return hours

    zones = tf.strings.regex_replace(strings, pattern, r"\6")
    utc_offset = sign * (60 * offset_hours + offset_minutes)
    is_unambiguous = tf.strings.regex_full_match(zones, "GMT") | ~tf.strings.regex_full_match(zones, ZONE_ABBREVIATION)
    if time_zone == NO_ZONE:
        message = f"The input {column_name} must have no time zone but UTC, since the training rows had none."
        return assert_condition(is_unambiguous & (utc_offset == 0), message, hours)
    message = f"The input {column_name} must give its time zone as a UTC offset, such as {time_zone}."
    hours = assert_condition(is_unambiguous, message, hours)
    shift_minutes = tf.where(zones == "", _to_float64(0), parse_utc_offset(time_zone) - utc_offset)
    return hours + tf.floor((minute + shift_minutes) / 60)


def _count_days_since_epoch(year: tf.Tensor, month: tf.Tensor, day: tf.Tensor, column_name: str) -> tf.Tensor:
    """Returns the days from 1970-01-01 to each Gregorian date, and asserts that the dates exist."""
    is_leap_february = (month == 2) & (year % 4 == 0) & ((year % 100 != 0) | (year % 400 == 0))
    month_length = tf.gather(_to_float64(MONTH_LENGTHS), tf.cast(month, tf.int32))
    month_length += tf.cast(is_leap_february, tf.float64)
    message = f"The input {column_name} has a date that does not exist."
    day = assert_condition((day <= month_length) & (year > 0), message, day)
    # In a year that begins in March, the leap day comes last, and the days before a month are linear in its index.
    year -= tf.cast(month < 3, tf.float64)
    return 365 * year + year // 4 - year // 100 + year // 400 + (153 * ((month + 9) % 12) + 2) // 5 + day - 719_469


def _to_float64(value: float | list[int]) -> tf.Tensor:
    return tf.constant(value, tf.float64)
