"""Reads libFM and libSVM text, `label id:value ...`, and libFFM text, `label field:id:value ...`."""

import re
from collections.abc import Sequence
from dataclasses import replace

from fmzoo.core.normalization import NUMBER, SPARSE_COMMENT, SPARSE_ENTRIES
from fmzoo.core.schema import SPARSE_TYPES, FeatureType
from fmzoo.tables.formats.dialect import Dialect
from fmzoo.tables.formats.text import TextFile
from fmzoo.tables.table import Table

LABEL_COLUMN = "label"
FEATURES_COLUMN = "features"


def detect_sparse_type(head_lines: Sequence[str]) -> FeatureType | None:
    """Returns the sparse feature type of the first line that has more than a label, or None if it has no such type."""
    token_lists = (re.sub(SPARSE_COMMENT, "", line).split() for line in head_lines)
    entry_lists = (tokens[1:] if re.fullmatch(NUMBER, tokens[0]) else tokens for tokens in token_lists if tokens)
    if not (entries := next(filter(None, entry_lists), None)):
        return None
    for sparse_type in SPARSE_TYPES:
        if all(entry[0].isdigit() and re.fullmatch(SPARSE_ENTRIES[sparse_type], entry) for entry in entries):
            return sparse_type
    return None


def open_libfm(text_file: TextFile, sparse_type: FeatureType) -> Table:
    """Returns a table of two columns: the label, which is NULL if a line has none, and the rest of the line."""
    line_table = text_file.create_table(["line"], Dialect("\x1f", 1, 0, is_quoted=False))
    label_pattern = r"'^[^\s:]+(\s+|$)'"
    line_sql = f"trim(regexp_replace(c0, '{SPARSE_COMMENT}', '', 'g'), ' ' || chr(9))"
    relation_sql = f"""(SELECT nullif(trim(regexp_extract(line, {label_pattern}), ' ' || chr(9)), '') AS c0,
        nullif(regexp_replace(line, {label_pattern}, ''), '') AS c1
        FROM (SELECT {line_sql} AS line FROM {line_table.relation_sql})
        WHERE line <> '')"""
    return replace(
        line_table,
        header=[LABEL_COLUMN, FEATURES_COLUMN],
        relation_sql=relation_sql,
        feature_types={FEATURES_COLUMN: sparse_type},
    )
