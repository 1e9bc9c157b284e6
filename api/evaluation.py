"""Measures a pushed version on held-out rows, for `Model.evaluate` and `Model.importance`."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from fmzoo.analysis.importance import build_scorer, compute_importances
from fmzoo.analysis.metrics import combine_label_metrics, compute_metrics
from fmzoo.core.errors import InputError, format_option, quote_value
from fmzoo.core.schema import FeatureSchema
from fmzoo.core.tasks import get_metric, get_task
from fmzoo.model_version import ModelVersion, read_tables
from fmzoo.option_validation import validate_minimum
from fmzoo.options import build_reading_config, get_side_frames
from fmzoo.tables.batching import combine_batches
from fmzoo.tables.catalog import Catalog
from fmzoo.tables.sources import Sources
from fmzoo.tables.table import Table


def evaluate_model(
    version: ModelVersion,
    data: Sources,
    top: int,
    group: str | None,
    include_seen: bool | None,
    reading: Mapping[str, Any],
) -> dict[str, Any]:
    """Returns the result of `Model.evaluate`."""
    validate_minimum("top", top, 1)
    tables, catalog = version.open_tables(data, reading, is_labelled=True), _open_catalog(version, reading)
    schema = _build_evaluation_schema(version, tables[0], group, include_seen)
    if not (schema.has_labels or catalog.has_seen_items):
        raise version.build_missing_catalog_error("it has no catalog to rank")
    batches, saved_model = read_tables(tables, schema, is_labelled=True), version.saved_model
    from fmzoo.analysis.scoring import EventRanker, collect_scored_examples

    if schema.has_labels:
        examples = collect_scored_examples(saved_model, version.score_batches(batches), schema, catalog)
        if any(len(label_examples.labels) for label_examples in examples.values()):
            return combine_label_metrics(
                {
                    label_schema.label: compute_metrics(
                        get_task(label_schema.task), *examples[label_schema.label], top=top
                    )
                    for label_schema in schema.label_schemas
                }
            )
    elif events := list(batches):
        ranker = EventRanker(combine_batches(events), schema, catalog, is_validation=False)
        if not len(ranker.event_indices):
            raise InputError(
                f"{tables[0].name} has no event with a positive weight and an item that its user has not seen; "
                f"evaluate on other events, or give {format_option('include_seen', True)}"
            )
        return ranker.rank_events(saved_model, top).compute_metrics(top)
    raise InputError(f"{tables[0].name} has a header but no rows; give a file with data in it")


def measure_importance(
    version: ModelVersion,
    data: Sources,
    label: str | None,
    rows: int | None,
    repeats: int | None,
    seed: int,
    reading: Mapping[str, Any],
) -> pa.Table:
    """Returns the result of `Model.importance` as an Arrow table, and says on stderr what it was measured on."""
    for name, value, minimum in [("rows", rows, 2), ("repeats", repeats, 1), ("seed", seed, 0)]:
        validate_minimum(name, value, minimum)
    if not version.schema.has_labels:
        raise InputError(
            f"{version.path} is a retrieval model, and permutation importance needs a label; to measure a column, "
            f"train with it in {format_option('ignore')} and compare the metrics"
        )
    tables = version.open_tables(data, reading, is_labelled=True)
    schema = replace(_drop_absent_weight(version.schema, tables[0]), group=None)
    batches = read_tables(tables, schema, is_labelled=True)
    if schema.history:  # Or a history would follow its user's key when that is shuffled.
        batches = map(version.catalog.fill_histories, batches)
    schema = schema.label_schemas[schema.label_names.index(schema.find_label(label))]
    score_rows = build_scorer(version.saved_model, schema)
    result = compute_importances(score_rows, batches, schema, max_rows=rows, repeat_count=repeats, seed=seed)
    metric = get_metric(get_task(schema.task).main_metric)
    if result is None:
        expected = "rows of both classes" if get_task(schema.task).is_binary else "rows"
        raise InputError(f"the {metric.title} of {tables[0].name} is undefined; give {expected} with a positive weight")
    print(
        f"{metric.title} {result.value:.4f} on {result.row_count:,} rows. A column's importance is the "
        f"{'drop' if metric.direction > 0 else 'rise'} in it when the column is shuffled.",
        file=sys.stderr,
    )
    records = []
    for column in result.columns:
        records.append(column._asdict())
        for alias in (alias for alias, key in schema.aliases.items() if key == column.column):
            print(
                f"{quote_value(alias)} is an alias of {quote_value(column.column)}, and shares its importance",
                file=sys.stderr,
            )
            records.append(column._replace(column=alias)._asdict())
    return pa.Table.from_pylist(records)


def _open_catalog(version: ModelVersion, options: Mapping[str, Any]) -> Catalog:
    """Returns the stored catalog. In retrieval, its items are joined to any side tables in `options`."""
    if version.schema.has_labels or not (get_side_frames(options) or build_reading_config(options).join):
        return version.catalog
    return Catalog(version.catalog.directory, version.schema, version.create_reader(options))


def _drop_absent_weight(schema: FeatureSchema, table: Table) -> FeatureSchema:
    """Returns `schema` without its weight column if `table` lacks it."""
    if not schema.weight or table.match_column_name(schema.weight):
        return schema
    print(f"There is no column {quote_value(schema.weight)}, so all rows have equal weight", file=sys.stderr)
    return replace(schema, weight=None)


def _build_evaluation_schema(
    version: ModelVersion, table: Table, group: str | None, include_seen: bool | None
) -> FeatureSchema:
    """Returns the schema with those options, and without a weight or a group column that `table` lacks."""
    schema = _drop_absent_weight(version.schema, table)
    if group and not schema.has_labels:
        raise InputError(f"{format_option('group')} needs a label; retrieval's metrics are computed for each user")
    if schema.group and not group and not table.match_column_name(schema.group):
        print(f"There is no column {quote_value(schema.group)} to group the rows by", file=sys.stderr)
        schema = replace(schema, group=None)
    return replace(schema, group=group or schema.group, include_seen=version.resolve_include_seen(include_seen))
