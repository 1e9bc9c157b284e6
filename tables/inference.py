"""Schema inference: completes a `FeatureSchema` from the data, and validates every value before any training."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from fmzoo.core.errors import InputError, format_option, quote_value
from fmzoo.core.normalization import LOCAL_ZONE, NO_ZONE, format_utc_offset
from fmzoo.core.schema import MAX_LIST_LENGTH, SPARSE_TYPES, Column, FeatureSchema, FeatureType
from fmzoo.core.tasks import get_task
from fmzoo.tables import dates
from fmzoo.tables.aliases import find_aliases
from fmzoo.tables.casts import Cast, build_feature_cast, build_key_casts, build_label_casts, build_slot_count_sql
from fmzoo.tables.column_names import has_id_name, has_quantity_name
from fmzoo.tables.column_statistics import detect_list_separator, detect_vector_length
from fmzoo.tables.feature_groups import (
    add_dependent_columns,
    add_side_columns,
    refine_keys,
    resolve_feature_groups,
    validate_events,
)
from fmzoo.tables.feature_types import infer_feature_types
from fmzoo.tables.free_text import find_text_columns
from fmzoo.tables.labels import infer_labels, resolve_label_names
from fmzoo.tables.reader import validate_columns
from fmzoo.tables.sequences import add_history, infer_sequence_length, validate_sequence_settings
from fmzoo.tables.table import HEAD_ROW_COUNT, Table, build_head_values_sql, build_union_sql, connect_database
from fmzoo.tables.time_order import choose_time_column

MIN_ROWS = 10
MIN_AUTO_INCREMENT_VALUES = 200
SLOT_HEADROOM_FACTOR = 1.5  # If rows differ in length, a future row may be longer than any so far.


@dataclass(frozen=True)
class InferenceResult:
    """A complete schema, and notes for the user, by column name, that explain the inferred choices."""

    schema: FeatureSchema
    notes: dict[str, str]


def infer_schema(
    train_tables: Sequence[Table],
    valid_tables: Sequence[Table],
    declared_schema: FeatureSchema,
    *,
    extend_groups: bool = True,
) -> InferenceResult:
    """Infers every setting that `declared_schema` leaves out, and validates the tables against the result.

    Args:
        train_tables: The training data. The first table determines the columns and the case of their names.
        valid_tables: The validation data. If there is none, the column for a time split is inferred too.
        declared_schema: The label, and any settings that take precedence over inference.
        extend_groups: Whether columns that describe the user or the item are added to `user` and `item`.

    Raises:
        InputError: If a column is missing or ambiguous, a value is invalid, or the data is insufficient for training.
    """
    key_columns = [
        train_tables[0].match_column_name(names[0])
        for names in (declared_schema.user, declared_schema.item)
        if names and not any(map(has_id_name, names))
    ]
    schema = replace(
        declared_schema,
        user_key=declared_schema.user_key or next(iter(declared_schema.user), None),
        item_key=declared_schema.item_key or next(iter(declared_schema.item), None),
    )
    label_names, header = resolve_label_names(train_tables[0], schema), train_tables[0].columns
    schema = resolve_column_names(train_tables[0], replace(schema, label=next(iter(label_names), "")))
    if len(train_tables) > 1:
        train_tables = [table for table in train_tables if _count_rows([table], limit=1)] or train_tables[:1]
    schema, notes = infer_labels(train_tables, schema, label_names)
    declared_types: dict[str, FeatureType] = {**train_tables[0].feature_types, **schema.features}
    if schema.weight:
        declared_types[schema.weight], notes[schema.weight] = "ignore", "the weight"
    if not schema.has_labels:
        _validate_retrieval_settings(schema)
        declared_types |= dict.fromkeys(schema.key_names, "categorical")
        notes |= dict(zip(schema.key_names, ("the user's key", "the item's key"), strict=True))

    if has_sequences := schema.history or "sequence" in schema.features.values():
        validate_sequence_settings(train_tables[0], schema)
        declared_types[str(schema.item_key)] = "categorical"  # A sequence's items are text, and share its vocabulary.
    schema = replace(schema, history=None)  # No table has that column.

    names = [name for name in header if name not in label_names]
    inferred = infer_feature_types(train_tables, [name for name in names if name not in declared_types], schema.time)
    notes |= {name: note for name, (_, note) in inferred.items()}
    features = {name: declared_types.get(name) or inferred[name][0] for name in names}
    retired = {
        name: former_type for name, former_type in schema.retired.items() if features.get(name, "ignore") == "ignore"
    }
    schema = replace(schema, features=features, retired=retired)
    schema = add_side_columns(train_tables[0], schema) if extend_groups else schema
    text_names = find_text_columns(train_tables, _list_text_candidates(train_tables[0], schema, inferred))
    notes |= dict.fromkeys(text_names, "most values occur once, so their words are used")
    schema = resolve_feature_groups(replace(schema, features=features | dict.fromkeys(text_names, "text")))
    schema = _infer_value_formats(train_tables, valid_tables, schema)

    _validate_training_data(train_tables, schema, declared_types)
    if schema.has_labels:
        refined = refine_keys(train_tables[0], schema)
        schema = replace(refined, item_key=schema.item_key) if has_sequences else refined
    else:
        validate_events(train_tables, schema)
        schema = add_dependent_columns(train_tables[0], schema) if extend_groups else schema
    schema = replace(schema, time_zones=_infer_time_zones(train_tables, schema))
    id_columns = [name for name in inferred if name in key_columns]
    schema = _infer_ids_and_aliases(train_tables, schema, id_columns, schema.item_key if has_sequences else None)
    if valid_tables:
        _validate_validation_data(valid_tables, schema)
    else:
        schema = choose_time_column(train_tables, schema)
    return InferenceResult(add_history([*train_tables, *valid_tables], schema, declared_schema.history), notes)


def expand_struct_names(table: Table, schema: FeatureSchema) -> FeatureSchema:
    """Returns `schema` with the feature type of each struct column of `table` applied to the struct's members."""
    features: dict[str, FeatureType] = {}
    for name, feature_type in schema.features.items():
        members = [column for column in table.columns if column.startswith(f"{name}.")]
        is_struct = members and not table.match_column_name(name)
        features |= dict.fromkeys(members if is_struct else [name], feature_type)
    return replace(schema, features=features)


def resolve_column_names(table: Table, schema: FeatureSchema) -> FeatureSchema:
    """Returns `schema` with each column name, other than a label's, as the header of `table` has it. Reads no rows.

    Raises:
        InputError: If `table` lacks a column that `schema` names and that is not retired.
    """

    def resolve_name(name: str) -> str:
        return name if name in schema.retired and not table.match_column_name(name) else table.require_column(name)

    names = {
        key: resolve_name(name) if (name := getattr(schema, key)) else None
        for key in ("weight", "time", "group", "user_key", "item_key")
    }
    lists = {key: tuple(sorted({*map(resolve_name, getattr(schema, key))})) for key in ("user", "item", "ids")}
    mappings = {
        key: {resolve_name(name): value for name, value in getattr(schema, key).items()}
        for key in ("features", "separators", "slots", "sequence_lengths", "vector_lengths", "time_zones")
    }
    return replace(schema, **names, **lists, **mappings)  # type: ignore[arg-type]


def _count_rows(tables: Sequence[Table], limit: int) -> int:
    """Counts the rows up to `limit`. If there are several `tables`, none may be empty."""
    tables = tables[:limit]
    with connect_database(tables) as database:
        return len(database.execute(f"FROM {build_union_sql(tables, lambda _: ['1'])} LIMIT {limit}").fetchall())


def _validate_retrieval_settings(schema: FeatureSchema) -> None:
    """Raises an `InputError` for a setting that contradicts the retrieval task."""
    if schema.group:
        raise InputError(f"{format_option('group')} needs a label; retrieval's metrics are computed for each user")
    for name in schema.key_names:
        if name == schema.weight or schema.features.get(name, "categorical") != "categorical":
            raise InputError(f"{quote_value(name)} is a key, so it must be categorical; remove its other setting")


def _list_text_candidates(table: Table, schema: FeatureSchema, inferred_names: Collection[str]) -> list[str]:
    """Returns those of `inferred_names` that may be free text, which no key is."""
    keys = {*schema.key_names, *table.join_keys, schema.group, schema.time}
    names = [name for name in inferred_names if schema.features[name] in ("categorical", "ignore") and name not in keys]
    # As context in retrieval, a text such as a review would reveal the item to predict.
    return names if schema.has_labels else [name for name in names if name in (*schema.user, *schema.item)]


def _infer_value_formats(
    train_tables: Sequence[Table], valid_tables: Sequence[Table], schema: FeatureSchema
) -> FeatureSchema:
    """Returns `schema` with its `separators`, `date_order`, `slots`, `sequence_lengths` and `vector_lengths`."""
    separators, slots, date_order = dict(schema.separators), dict(schema.slots), None
    for name, feature_type, _ in schema.columns:
        if feature_type in ("multi", "sequence") and name not in separators:
            separators[name] = detect_list_separator(train_tables, name)
        elif feature_type in ("date", "datetime") and not date_order:
            orders = (dates.detect_date_order(table, name, schema.date_order) for table in train_tables)
            date_order = next(filter(None, orders), None)
        elif feature_type in SPARSE_TYPES:
            slots[name] = _infer_slot_count([*train_tables, *valid_tables], name, feature_type, slots.get(name, 0))
    vector_lengths = {
        name: schema.vector_lengths.get(name) or detect_vector_length(train_tables, name)
        for name, feature_type, _ in schema.columns
        if feature_type == "vector"
    }
    sequence_lengths = {
        name: schema.sequence_lengths.get(name) or infer_sequence_length(train_tables, name, separators[name])
        for name, feature_type, _ in schema.columns
        if feature_type == "sequence"
    }
    schema = replace(schema, separators=separators, slots=slots, date_order=date_order or schema.date_order)
    return replace(schema, sequence_lengths=sequence_lengths, vector_lengths=vector_lengths)


def _infer_slot_count(tables: Sequence[Table], name: str, feature_type: FeatureType, declared_count: int) -> int:
    """Returns `declared_count` if every row of the sparse column fits in it, and otherwise a count that suffices."""
    counts = set()
    for table in tables:
        count_sql = f"coalesce({build_slot_count_sql(table.get_column_sql(name), feature_type)}, 0)"
        [count_range] = validate_columns(table, [Cast(name, count_sql)])
        counts |= set(count_range) - {None}
    max_count = max(counts, default=0)
    if declared_count >= max(max_count, 1):
        return declared_count
    needs_headroom = feature_type == "libfm" and len(counts) > 1
    slot_count = math.ceil(SLOT_HEADROOM_FACTOR * max_count) if needs_headroom else max_count
    return max(1, min(slot_count, MAX_LIST_LENGTH))


def _infer_time_zones(tables: Sequence[Table], schema: FeatureSchema) -> dict[str, str]:
    """Returns each date column's zone: its rows' common UTC offset, `LOCAL_ZONE` if they differ, or `NO_ZONE`."""
    time_zones = dict(schema.time_zones)
    date_columns = [column.name for column in schema.columns if column.feature_type in ("date", "datetime")]
    names = [name for name in date_columns if name not in time_zones]
    if not names:
        return time_zones
    offsets_sql = build_union_sql(
        tables, lambda table: [dates.build_utc_offset_sql(table.get_column_sql(name)) for name in names]
    )
    with connect_database(tables) as database:
        [ranges] = database.execute(f"SELECT (min(COLUMNS(*)), max(COLUMNS(*))) FROM {offsets_sql}").fetchall()
    for name, (min_offset, max_offset) in zip(names, ranges, strict=True):
        is_mixed = min_offset != max_offset or min_offset == dates.UNKNOWN_OFFSET
        time_zones[name] = NO_ZONE if min_offset is None else LOCAL_ZONE if is_mixed else format_utc_offset(min_offset)
    return time_zones


def _infer_ids_and_aliases(
    tables: Sequence[Table], schema: FeatureSchema, key_columns: Sequence[str], sequence_key: str | None
) -> FeatureSchema:
    """Returns `schema` with `ids` set to its integer id columns, and with its `aliases`.

    `key_columns` count as ids, and come first in a set of aliases, after the `sequence_key` whose embeddings the
    sequences share.
    """
    features, known_ids = schema.features, {*key_columns, *tables[0].join_keys, *schema.ids}
    names = [name for name, feature_type in features.items() if feature_type in ("categorical", "whole")]
    ids = [name for name in names if name in known_ids or has_id_name(name)]
    other_integers = [name for name in names if features[name] == "whole" and name not in ids]
    ids += _find_auto_increment_columns(tables[0], other_integers)
    # The first of a set of aliases keeps its embeddings, so keys come first.
    names.sort(
        key=lambda name: (name != sequence_key, name not in known_ids, name in tables[0].source_tables, name not in ids)
    )
    integer_ids = tuple(sorted(name for name in ids if features[name] == "whole"))
    if schema.has_labels:
        return replace(schema, ids=integer_ids, aliases=find_aliases(tables, names))
    aliases = find_aliases(tables, sorted(names, key=lambda name: name not in schema.key_names))
    # Each tower needs its key, and cannot use the other's columns.
    aliases = {
        name: key
        for name, key in aliases.items()
        if name not in schema.key_names and (name in schema.item) == (key in schema.item)
    }
    return replace(schema, ids=integer_ids, aliases=aliases)


def _find_auto_increment_columns(table: Table, names: Sequence[str]) -> list[str]:
    """Returns those of `names` whose first rows have nearly every integer from 1 to a large maximum."""
    if not names:
        return []
    values_sql = build_head_values_sql(table, names, HEAD_ROW_COUNT)
    with connect_database([table]) as database:
        rows = database.execute(f"""SELECT column_index
            FROM (SELECT column_index, TRY_CAST(value AS BIGINT) AS number FROM {values_sql})
            GROUP BY column_index HAVING min(number) >= 0
                AND count(DISTINCT number) >= greatest({MIN_AUTO_INCREMENT_VALUES}, 0.95 * max(number))""").fetchall()
    return [names[index] for (index,) in rows if not has_quantity_name(names[index])]


def _validate_training_data(tables: Sequence[Table], schema: FeatureSchema, declared_names: Collection[str]) -> None:
    """Requires an input column and `MIN_ROWS` rows, and validates the values that inference has not parsed."""
    if not schema.columns:
        raise InputError(
            f"{tables[0].name} has no feature column: all but the label are ignored, constant or different in every "
            f"row; add one, or name one in {format_option('categorical')} or {format_option('numeric')}"
        )
    # Inferring that a column is numeric has already parsed its values.
    unvalidated_columns = [
        column
        for column in schema.columns
        if column.name in declared_names or column.feature_type not in ("whole", "numeric")
    ]
    for table in tables:
        casts = _build_validation_casts(table, schema, unvalidated_columns)
        if len(casts) > 1 or not get_task(schema.task).is_binary:  # Counting classes has validated a binary label.
            _validate_values(table, schema, casts)
    if (row_count := _count_rows(tables, MIN_ROWS)) < MIN_ROWS:
        raise InputError(f"{tables[0].name} has only {row_count} rows; training needs at least {MIN_ROWS}")


def _validate_validation_data(tables: Sequence[Table], schema: FeatureSchema) -> None:
    """Validates all values of the validation split, and requires a row, or one of each class."""
    # The first casts are those of the labels or, in retrieval, that of the user's key, which shows that there are rows.
    ranges = [
        _validate_values(table, schema, _build_validation_casts(table, schema, schema.columns)) for table in tables
    ]
    for index, label_schema in enumerate(schema.label_schemas):
        values = {value for table_ranges in ranges for value in table_ranges[index]} - {None}
        if len(values) < (2 if get_task(label_schema.task).is_binary else 1):
            problem = "one class only" if values else "no rows"
            if schema.other_labels:
                problem += f" for {quote_value(label_schema.label)}"
            raise InputError(
                f"{tables[0].name} has {problem}; validate on other rows, or omit {format_option('valid')}"
            )


def _build_validation_casts(table: Table, schema: FeatureSchema, columns: Sequence[Column]) -> list[Cast]:
    """Returns the casts of any keys, label and weight, and of those `columns` whose values can be invalid."""
    for column in schema.columns:
        table.require_column(column.name)
    casts = [build_feature_cast(table, column, schema) for column in columns if column.feature_type != "categorical"]
    return build_key_casts(table, schema) + build_label_casts(table, schema) + casts


def _validate_values(table: Table, schema: FeatureSchema, casts: Sequence[Cast]) -> tuple:
    """Runs the `casts` of `_build_validation_casts` on all rows, and returns the range of each."""
    ranges = validate_columns(table, casts)
    if schema.weight and ranges[[cast.name for cast in casts].index(schema.weight)][1] == 0:  # The maximum weight.
        raise InputError(
            f"{table.name}, column {quote_value(schema.weight)}: every weight is 0; give some rows a positive weight"
        )
    return ranges
