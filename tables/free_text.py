"""Finds the columns of free text, whose words are more informative than their entire values."""

from collections.abc import Sequence

from fmzoo.tables.table import Table, build_head_values_sql, build_union_sql, connect_database

SCREENING_ROWS = 1000
# Three words, not all of them numbers, or six characters of a script that has no spaces.
PHRASE = r"\pL{2}\S*\s+\S+\s+\S|\S\s+\S*\pL{2}\S*\s+\S|[\p{Han}\p{Hiragana}\p{Katakana}]{6}"
MIN_PHRASE_FRACTION = MIN_SINGLETON_FRACTION = 0.5


def find_text_columns(tables: Sequence[Table], names: Sequence[str]) -> list[str]:
    """Returns those of the string columns `names` in which most values are phrases that occur only once.

    As categories they would be out of vocabulary. A value that recurs, such as a category's name or a title beside its
    item's id, is learned better as a whole: its words would add interactions that overfit.
    """
    if not names:
        return []
    with connect_database(tables) as database:
        phrase_columns = database.execute(f"""
            SELECT column_index FROM {build_head_values_sql(tables[0], names, SCREENING_ROWS)} GROUP BY column_index
            HAVING avg(regexp_matches(value, '{PHRASE}')::INT) > {MIN_PHRASE_FRACTION}
            ORDER BY column_index""").fetchall()

        def compute_singleton_fraction(name: str) -> float:
            union_sql = build_union_sql(tables, lambda table: [table.get_column_sql(name)])
            [(fraction,)] = database.execute(f"""SELECT count(*) FILTER (row_count = 1) / sum(row_count) FROM (
                SELECT count(*) AS row_count FROM {union_sql} WHERE c0 IS NOT NULL GROUP BY hash(c0))""").fetchall()
            return fraction

        candidates = [names[index] for (index,) in phrase_columns]
        return [name for name in candidates if compute_singleton_fraction(name) > MIN_SINGLETON_FRACTION]
