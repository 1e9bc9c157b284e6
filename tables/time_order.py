"""Finds the time column by which a log is sorted, so that its latest rows can be held out for validation."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from fmzoo.core.errors import InputError, format_list, format_option
from fmzoo.core.schema import FeatureSchema
from fmzoo.tables import dates
from fmzoo.tables.casts import Cast, build_time_cast
from fmzoo.tables.column_names import has_attribute_date_name, has_id_name, has_period_name
from fmzoo.tables.feature_types import is_unix_time
from fmzoo.tables.reader import READ_BATCH_SIZE, raise_first_invalid_value
from fmzoo.tables.table import Table, build_head_values_sql, connect_database

DATE_TYPES = ("date", "datetime", "timestamp")
MAX_MISSING_FRACTION = 0.1  # Rows without a time go to the training split.
SCREENING_ROWS, SAMPLES_PER_BATCH, PAIR_COUNT = 100, 512, 20_000
# Of the pairs of rows with different times. Late events, and shuffling within a day, make a few pairs discordant.
MIN_CONCORDANT_FRACTION = 0.9
MIN_UNTIED_FRACTION = 0.1


def choose_time_column(tables: Sequence[Table], schema: FeatureSchema) -> FeatureSchema:
    """Validates `schema.time`, or returns `schema` with it set if `tables` are in time order or `split` is "time".

    Raises:
        InputError: If too many rows lack a time in `schema.time`, or `split` is "time" and the column is ambiguous or
            absent.
    """
    if schema.time:
        _validate_time_column(tables, schema.time, schema)
        return schema
    if schema.split == "random":
        return schema
    samples = _sample_times(tables, _find_time_columns(tables, schema), schema)
    candidates = [name for name, times in samples.items() if _is_nearly_sorted(times)]
    if schema.split == "time" and not candidates:
        if len(samples) != 1:
            problem = f"has the time columns {format_list(samples)}" if samples else "has no time column"
            raise InputError(
                f"{format_option('split', 'time')} needs one column, but {tables[0].name} {problem}; "
                f"name it in {format_option('time')}"
            )
        candidates = list(samples)
    return replace(schema, time=max(candidates, key=lambda name: len(np.unique(samples[name])), default=None))


def _validate_time_column(tables: Sequence[Table], name: str, schema: FeatureSchema) -> None:
    """Reports the first row without a time, if such rows reach `MAX_MISSING_FRACTION`."""
    if _sample_times(tables, [name], schema):
        return
    message = (
        f"is not a time; {format_option('time')} needs a date or a number in {1 - MAX_MISSING_FRACTION:.0%} of the rows"
    )
    for table in tables:
        value_sql = build_time_cast(table, name, schema).value_sql
        raise_first_invalid_value(table, [Cast(name, value_sql, f"{value_sql} IS NULL", message)])


def _sample_times(tables: Sequence[Table], names: Sequence[str], schema: FeatureSchema) -> dict[str, np.ndarray]:
    """Returns a sample, in row order, of each of the columns `names` that has a time in nearly all rows."""
    if not names:
        return {}
    rng, samples = np.random.default_rng(0), []
    with connect_database(tables) as database:
        for table in tables:
            # Parsing a date costs several times as much as reading it, so the sample is drawn first.
            texts = database.sql(f"SELECT {', '.join(map(table.get_column_sql, names))} FROM {table.relation_sql}")
            reader = texts.to_arrow_reader(READ_BATCH_SIZE)
            batches = [batch.filter(rng.random(len(batch)) * len(batch) < SAMPLES_PER_BATCH) for batch in reader]
            sampled_rows = pa.Table.from_batches(batches, reader.schema).to_pandas().astype("string")
            database.register("sampled_rows", sampled_rows)
            times_sql = ", ".join(build_time_cast(table, name, schema).value_sql for name in names)
            columns = database.sql(f"SELECT {times_sql} FROM sampled_rows").to_arrow_table().columns
            samples.append(np.stack([column.to_numpy() for column in columns]))
    return {
        name: times[~np.isnan(times)]
        for name, times in zip(names, np.hstack(samples), strict=True)
        if np.isnan(times).mean() < MAX_MISSING_FRACTION
    }


def _find_time_columns(tables: Sequence[Table], schema: FeatureSchema) -> list[str]:
    """Returns the main table's columns whose first values are times, including ignored ones, which still sort rows."""
    first_table = tables[0]
    names = [
        name
        for name in schema.features
        if name not in first_table.source_tables
        and not has_attribute_date_name(name)
        and all(table.match_column_name(name) for table in tables)
    ]
    if not names:
        return []
    with connect_database([first_table]) as database:
        summaries = database.execute(f"""
            SELECT column_index, avg(regexp_full_match(trim(value), '{dates.ANY_DATE}')::INT),
                median(TRY_CAST(value AS DOUBLE))
            FROM {build_head_values_sql(first_table, names, SCREENING_ROWS)}
            WHERE value IS NOT NULL GROUP BY column_index ORDER BY column_index""").fetchall()
    return [
        names[index]
        for index, date_fraction, median in summaries
        if date_fraction > 0.5 or schema.features[names[index]] in DATE_TYPES or _is_numeric_time(names[index], median)
    ]


def _is_numeric_time(name: str, median: float | None) -> bool:
    """Returns whether a numeric column holds periods, Unix times or YYYYMMDD dates, unlike `dwell_time`."""
    if median is None:
        return False
    is_date_number = is_unix_time(median) or (1.97e7 < median < 2.1e7 and 100 < median % 10_000 < 1232)
    return has_period_name(name) or (is_date_number and not has_id_name(name))


def _is_nearly_sorted(times: np.ndarray) -> bool:
    """Returns whether `times` ascend or descend, by the fraction of concordant pairs (Goodman and Kruskal's gamma)."""
    lower_indices, upper_indices = np.sort(np.random.default_rng(0).integers(len(times), size=(2, PAIR_COUNT)), axis=0)
    ascending_count = np.sum(times[lower_indices] < times[upper_indices])
    descending_count = np.sum(times[lower_indices] > times[upper_indices])
    untied_count = ascending_count + descending_count
    return (
        untied_count >= MIN_UNTIED_FRACTION * PAIR_COUNT
        and max(ascending_count, descending_count) >= MIN_CONCORDANT_FRACTION * untied_count
    )
