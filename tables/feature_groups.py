"""Determines the user's and the item's keys and columns, and validates the events of a retrieval task."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from fmzoo.core.errors import InputError, format_list, format_option, quote_value
from fmzoo.core.schema import CONTEXT, Column, FeatureSchema
from fmzoo.tables.column_names import has_id_name
from fmzoo.tables.joins import build_key_sql
from fmzoo.tables.table import Database, Table, build_union_sql, connect_database

MAX_SAMPLE_ROWS = 200_000
MIN_DEPENDENCE = 0.9  # In the sense of `_compute_agreement`.
MIN_PAIRS = 20


def add_side_columns(table: Table, schema: FeatureSchema) -> FeatureSchema:
    """Returns `schema` with each joined column of `table` in the group, `user` or `item`, that has its join key."""
    inputs, groups = {column.name for column in schema.columns}, {}
    for option, names in {"user": schema.user, "item": schema.item}.items():
        members = set(names)
        for name, key in table.source_keys.items():  # In the order of the joins, since a key may be a joined column.
            if members.issuperset(key) and name in schema.features and name not in (*schema.user, *schema.item):
                members.add(name)
        groups[option] = names if members >= inputs else tuple(sorted(members))  # Some column must be outside.
    return replace(schema, user=groups["user"], item=groups["item"])


def resolve_feature_groups(schema: FeatureSchema) -> FeatureSchema:
    """Restricts `user` and `item` to the model's inputs, and validates that they are disjoint proper subsets."""
    inputs = [column.name for column in schema.columns]
    user, item = (tuple(name for name in names if name in inputs) for names in (schema.user, schema.item))
    retired_items = [name for name in schema.item if name in schema.retired]  # The `rank` signature still takes them.
    for option, declared_names, input_names in [("user", schema.user, user), ("item", schema.item, item)]:
        if declared_names and ({*schema.label_names} & {*declared_names} or not 0 < len(input_names) < len(inputs)):
            raise InputError(
                f"{format_option(option)} must name some of the columns that the model uses, not all, and not the label"
            )
    for name in set(user) & set(item):
        raise InputError(
            f"{quote_value(name)} is named in both {format_option('user')} and {format_option('item')}; choose one"
        )
    return replace(schema, user=user, item=tuple(sorted([*item, *retired_items])))


def refine_keys(table: Table, schema: FeatureSchema) -> FeatureSchema:
    """Returns a labelled `schema` in which each key is a column of ids that identifies its group, or None.

    The order of a group's columns need not start with its id, and format 1 stored them sorted. So a column that
    determines the key and has more values, as a movie does its genre, replaces it.
    """

    def choose_key(key: str | None, group: Sequence[str]) -> str | None:
        names = [
            name
            for name in group
            if schema.features.get(name) == "categorical"
            or (schema.features.get(name) == "whole" and (name == key or has_id_name(name)))
        ]
        if len(names) < 2:
            return next(iter(names), None)
        with _connect_to_sample(table, names) as database:
            counts_sql = ", ".join(f"count(DISTINCT {table.get_column_sql(name)})" for name in names)
            counts = dict(zip(names, database.execute(f"SELECT {counts_sql} FROM head").fetchall()[0], strict=True))
            if key in names:
                names = [key] + [
                    name
                    for name in names
                    if counts[name] > counts[key]
                    and _compute_agreement(database, "head", *map(table.get_column_sql, (name, key))) >= MIN_DEPENDENCE
                ]
        return max(names, key=counts.__getitem__)

    user_key, item_key = choose_key(schema.user_key, schema.user), choose_key(schema.item_key, schema.item)
    return replace(schema, user_key=user_key, item_key=item_key)


def add_dependent_columns(table: Table, schema: FeatureSchema) -> FeatureSchema:
    """Returns `schema` with each context column in `item` that determines the item, or that the item determines.

    As context, such a column would reveal the item that retrieval is to predict.

    Raises:
        InputError: If a side table is joined on both an item's column and another one.
    """
    for column in schema.columns:
        key = table.source_keys.get(column.name, ())
        if 0 < len(set(key) & set(schema.item)) < len(key):
            raise InputError(
                f"{table.source_tables[column.name]} is joined on {format_list(key)}, so it describes neither a user "
                f"nor an item; retrieval cannot use it, so leave it out of {format_option('join')}"
            )
    columns = [
        column for column in schema.get_group_columns(CONTEXT) if column.name not in (*schema.user_columns, schema.time)
    ]
    if not columns:
        return schema
    user_sql, item_sql = map(table.get_column_sql, schema.key_names)

    def is_item_attribute(database: Database, column: Column) -> bool:
        value_sql = table.get_column_sql(column.name)
        # Repeats of one user and item would make a user's attribute look like an item's.
        rows_sql = f"(SELECT DISTINCT {user_sql}, {item_sql}, {value_sql} FROM head)"
        if _compute_agreement(database, rows_sql, user_sql, value_sql) >= MIN_DEPENDENCE:
            return False
        dependences = [
            _compute_agreement(database, rows_sql, item_sql, value_sql),
            _compute_agreement(database, rows_sql, value_sql, item_sql),
        ]
        if column.feature_type in ("whole", "numeric"):
            number_sql = f"TRY_CAST({table.get_numeric_sql(column.name)} AS DOUBLE)"
            dependences.append(_compute_rank_variance_ratio(database, rows_sql, item_sql, number_sql))
        return max(dependences) >= MIN_DEPENDENCE

    with _connect_to_sample(table, [*schema.key_names, *(column.name for column in columns)]) as database:
        names = [column.name for column in columns if is_item_attribute(database, column)]
    return replace(schema, item=tuple(sorted([*schema.item, *names])))


def validate_events(tables: Sequence[Table], schema: FeatureSchema) -> None:
    """Raises an `InputError` unless there are two items, and a user with two events or a context column."""
    union_sql = build_union_sql(
        tables, lambda table: [build_key_sql(table.get_id_sql(name)) for name in schema.key_names]
    )
    with connect_database(tables) as database:
        [(has_two_items, has_repeated_user)] = database.execute(
            f"SELECT min(c1) < max(c1), count(DISTINCT c0) < count(*) FROM {union_sql}"
        ).fetchall()
    user_key, item_key = map(quote_value, schema.key_names)
    if not has_two_items:
        raise InputError(f"{tables[0].name}, column {item_key} has only one item; retrieval needs at least two")
    if not has_repeated_user and len(schema.get_group_columns(CONTEXT)) == 1:
        raise InputError(
            f"{tables[0].name}, column {user_key}: every user has a single event and no features, so no model can be "
            f"personalized; give more events for each user, or add users' columns with {format_option('join')}"
        )


@contextmanager
def _connect_to_sample(table: Table, names: Sequence[str]) -> Iterator[Database]:
    """Opens a connection with the table `head`: the columns `names` of the first `MAX_SAMPLE_ROWS` rows."""
    columns_sql = ", ".join(map(table.get_column_sql, names))
    with connect_database([table]) as database:
        database.execute(f"CREATE TABLE head AS SELECT {columns_sql} FROM {table.relation_sql} LIMIT {MAX_SAMPLE_ROWS}")
        yield database


def _compute_agreement(database: Database, rows_sql: str, key_sql: str, value_sql: str) -> float:
    """Returns how often two rows with one key have one value: 0 for the rate of any two rows, and 1 for always.

    Rows that lack either are left out. With fewer than `MIN_PAIRS` such pairs the result is 0.
    """

    def count_pairs(grouping: str) -> float:
        [(count,)] = database.execute(f"""SELECT sum(n * (n - 1) / 2) FROM (SELECT count(*) AS n FROM {rows_sql}
            WHERE {key_sql} IS NOT NULL AND {value_sql} IS NOT NULL GROUP BY {grouping})""").fetchall()
        return count or 0

    if (key_pairs := count_pairs(key_sql)) < MIN_PAIRS:
        return 0
    chance = count_pairs(value_sql) / count_pairs("()")
    return (count_pairs(f"{key_sql}, {value_sql}") / key_pairs - chance) / (1 - chance or 1)


def _compute_rank_variance_ratio(database: Database, rows_sql: str, key_sql: str, number_sql: str) -> float:
    """Returns the fraction of the variance of a number's rank that the key explains, as for a price that drifts."""
    [(ratio,)] = database.execute(f"""
        WITH ranks AS (SELECT {key_sql} AS key, percent_rank() OVER (ORDER BY {number_sql}) AS rank FROM {rows_sql}
            WHERE {number_sql} IS NOT NULL)
        SELECT 1 - sum(variance * (n - 1)) / sum(n - 1) / nullif((SELECT var_samp(rank) FROM ranks), 0)
        FROM (SELECT var_samp(rank) AS variance, count(*) AS n FROM ranks GROUP BY key)
        HAVING sum(n - 1) >= {MIN_PAIRS}""").fetchall() or [(0,)]
    return ratio or 0
