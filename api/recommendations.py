"""Opens the users and the items of `Model.recommend`, and ranks them or writes their vectors."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from fmzoo.analysis.candidates import Candidates
from fmzoo.core.config import ReadingConfig
from fmzoo.core.errors import InputError, format_option
from fmzoo.core.schema import CONTEXT
from fmzoo.model_version import ModelVersion, print_joins, report_missing_columns, show_progress
from fmzoo.option_validation import validate_minimum
from fmzoo.options import build_reading_config, get_side_frames
from fmzoo.serving import signature_names
from fmzoo.serving.signature_caller import Keys, find_ranked_label, to_table_source
from fmzoo.tables.casts import build_feature_cast
from fmzoo.tables.catalog import ITEMS_FILE
from fmzoo.tables.reader import read_cast_batches
from fmzoo.tables.sources import Sources, TableReader
from fmzoo.tables.table import Table


def can_use_signature(
    version: ModelVersion,
    items: Keys | None,
    top: int,
    exclude: Sources | None,
    keys: Sequence[str],
    include_seen: bool | None,
    reading: Mapping[str, Any],
) -> bool:
    """Whether the `recommend` signature gives these lists. It has the items' vectors, and so starts faster."""
    has_reading_options = get_side_frames(reading) or build_reading_config(reading) != ReadingConfig()
    return (
        version.catalog.has_seen_items
        and items is None
        and exclude is None
        and top <= signature_names.MAX_LIST_ITEMS
        and not (keys or has_reading_options)
        and version.resolve_include_seen(include_seen) == version.resolve_include_seen(None)
    )


def _open_users(version: ModelVersion, users: Keys, reader: TableReader) -> Table:
    """Opens `users`. Of a model with a user key, any other context column may be absent, and is then missing."""
    schema = version.schema
    table = reader.open_entities(to_table_source(users, schema.user_key))
    if not version.catalog.has_seen_items:
        return table
    table.require_column(str(schema.user_key))
    names = [column.name for column in schema.get_group_columns(CONTEXT) if not schema.is_built_history(column.name)]
    report_missing_columns([name for name in names if not table.match_column_name(name)])
    return table.add_missing_columns(names)


def open_candidates(
    version: ModelVersion,
    users: Keys,
    items: Keys | None,
    exclude: Sources | None,
    keys: Sequence[str],
    reading: Mapping[str, Any],
) -> Candidates:
    """Opens and validates the tables of `recommend`."""
    schema = version.schema
    if not schema.item:
        raise InputError(
            f"{version.path} was trained without {format_option('item')}; train with it naming the item's columns"
        )
    if items is None and not version.catalog.has_items:
        raise InputError(f"{version.path} holds no catalog; give the candidates in {format_option('items')}")
    reader = version.create_reader(reading)
    user_table = _open_users(version, users, reader)
    item_source = version.catalog.directory / ITEMS_FILE if items is None else to_table_source(items, schema.item_key)
    item_table = reader.open_entities(item_source)
    print_joins(reader)
    excluded_pairs = (
        None if exclude is None else TableReader(replace(reader.config, join=())).open_concatenated(exclude)
    )
    return Candidates(
        schema, user_table, item_table, excluded_pairs, keys, use_model_keys=items is None or not schema.has_labels
    )


def recommend_candidates(
    version: ModelVersion, candidates: Candidates, top: int, include_seen: bool | None, label: str | None
) -> Iterator[pa.Table]:
    """Returns the `top` items of `candidates` for each of its users, as a stream of tables."""
    validate_minimum("top", top, 1)
    label = find_ranked_label(version.schema, label)
    saved_model = version.saved_model  # Imports TensorFlow with its logs redirected, before the next line does.
    from fmzoo.analysis.retrieval import recommend_items

    excludes_seen = version.catalog.has_seen_items and not version.resolve_include_seen(include_seen)
    return show_progress(
        recommend_items(saved_model, candidates, top, version.catalog if excludes_seen else None, label)
    )


def write_tower_vectors(version: ModelVersion, directory: str | os.PathLike[str]) -> None:
    """Writes the files of `Model.write_tower_vectors`. `version` must have two towers and a catalog."""
    import pyarrow.parquet as pq

    from fmzoo.analysis.explanations import build_tower_table

    schema, (user_key, item_key) = version.schema, version.schema.key_names
    users = _open_users(
        version, pa.table({user_key: version.catalog.seen_items.users.keys}).to_pandas(), version.create_reader({})
    )
    user_casts = [build_feature_cast(users, column, schema) for column in schema.get_group_columns(CONTEXT)]
    towers = {
        "users": (read_cast_batches(users, user_casts), user_key, signature_names.QUERY_TOWER),
        "items": ([version.catalog.items], item_key, signature_names.CANDIDATE_TOWER),
    }
    (path := Path(directory).expanduser()).mkdir(parents=True, exist_ok=True)
    for name, arguments in towers.items():
        pq.write_table(build_tower_table(version.saved_model, *arguments), path / f"{name}.parquet")
