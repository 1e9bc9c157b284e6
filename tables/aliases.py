"""Finds columns that are one-to-one with another, such as an item's id, its title and its catalog code.

With an embedding for each, their pairwise terms act as an almost unregularized bias, which overfits rare ids.
"""

from collections.abc import Sequence

import numpy as np

from fmzoo.tables.table import Table, build_union_sql, connect_database

MAX_SAMPLE_ROWS, MAX_SAMPLE_VALUES, SCREENING_ROWS = 200_000, 1_000_000, 500
MIN_DISTINCT_VALUES = MIN_REPEATED_ROWS = 100  # Fewer values are frequent enough not to overfit.
MIN_AGREEMENT = 0.97  # In the sample. A few items share a title.
MIN_DEPENDENCE = 0.995  # The fraction of all rows in which the key determines the alias.


def find_aliases(tables: Sequence[Table], names: Sequence[str]) -> dict[str, str]:
    """Maps each alias among `names` to the first of `names` that it is one-to-one with."""
    if not (candidates := _find_candidates(tables[0], names)):
        return {}
    columns = list({*candidates, *candidates.values()})
    with connect_database(tables) as database:
        union_sql = build_union_sql(tables, lambda table: map(table.get_column_sql, columns))
        database.execute(f"CREATE TABLE counts AS SELECT *, count(*) AS row_count FROM {union_sql} GROUP BY ALL")

        def compute_dependence(alias: str, key: str) -> float:
            """Returns the fraction of all rows that have their key's most frequent alias."""
            alias_sql, key_sql = (f"c{columns.index(name)}" for name in (alias, key))
            [(fraction,)] = database.execute(f"""SELECT sum(mode_count) / sum(key_count) FROM (
                SELECT max(pair_count) AS mode_count, sum(pair_count) AS key_count FROM (
                    SELECT {key_sql} AS key, sum(row_count) AS pair_count FROM counts WHERE {alias_sql} IS NOT NULL
                    GROUP BY {key_sql}, {alias_sql})
                GROUP BY key)""").fetchall()
            return fraction

        return {alias: key for alias, key in candidates.items() if compute_dependence(alias, key) >= MIN_DEPENDENCE}


def _find_candidates(table: Table, names: Sequence[str]) -> dict[str, str]:
    """Maps each column that is an alias in the first rows of `table` to its key."""
    if len(names) < 2:
        return {}
    first_occurrences = {
        name: indices for name, indices in _read_first_occurrences(table, names).items() if _has_enough_values(indices)
    }
    candidates, aliases = list(first_occurrences), dict[str, str]()
    if len(candidates) < 2:
        return {}
    # Screening all pairs on the last rows, which are the most likely to be repeats, keeps a wide table fast.
    matrix = np.stack(list(first_occurrences.values()))
    tails, row_indices = matrix[:, -SCREENING_ROWS:], np.arange(matrix.shape[1])[-SCREENING_ROWS:]
    for index, key in enumerate(candidates):
        is_repeat = (tails[index] >= 0) & (tails[index] != row_indices)
        matches = ((tails == tails[index]) & is_repeat).sum(axis=1) >= ((tails >= 0) & is_repeat).sum(axis=1) / 2
        for alias in (candidates[match_index] for match_index in np.flatnonzero(matches) if match_index > index):
            if not aliases.keys() & {key, alias} and _is_alias(first_occurrences[key], first_occurrences[alias]):
                aliases[alias] = key
    return aliases


def _read_first_occurrences(table: Table, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Returns, for each column and sampled row, the index of the first row with its value, or -1 if it is missing."""
    row_count = min(MAX_SAMPLE_ROWS, MAX_SAMPLE_VALUES // len(names))
    select_sql = ", ".join(
        f"hash({table.get_column_sql(name)}), {table.get_column_sql(name)} IS NULL" for name in names
    )
    with connect_database([table]) as database:
        result = database.execute(f"SELECT {select_sql} FROM {table.relation_sql} LIMIT {row_count}")
        arrays = list(result.fetchnumpy().values())
    first_occurrences = {}
    for name, hashes, is_missing in zip(names, arrays[::2], arrays[1::2], strict=True):
        _, first_indices, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        first_occurrences[name] = np.where(is_missing, -1, first_indices[inverse])
    return first_occurrences


def _has_enough_values(first_occurrences: np.ndarray) -> bool:
    """Returns whether a column has enough distinct values to overfit, and enough repeats to compare."""
    distinct_count = np.sum(first_occurrences == np.arange(len(first_occurrences)))
    return (
        distinct_count >= MIN_DISTINCT_VALUES and np.sum(first_occurrences >= 0) - distinct_count >= MIN_REPEATED_ROWS
    )


def _is_alias(key: np.ndarray, alias: np.ndarray) -> bool:
    """Returns whether two columns, given as first occurrences, repeat in the same rows wherever `alias` is present."""
    is_present = alias >= 0
    key, alias, row_indices = key[is_present], alias[is_present], np.flatnonzero(is_present)
    is_repeat = (key != row_indices) | (alias != row_indices)
    has_as_many_values = len(np.unique(alias)) >= MIN_AGREEMENT * len(np.unique(key))
    return has_as_many_values and np.mean(key[is_repeat] == alias[is_repeat]) >= MIN_AGREEMENT
