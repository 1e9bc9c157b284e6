"""What a run inherits from the last pushed version, and the checks that keep that version's clients working.

Imports no framework.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fmzoo.core.config import ModelConfig, ReadingConfig, SideTable
from fmzoo.core.errors import InputError, format_list, format_option, quote_value
from fmzoo.core.schema import FeatureSchema, FeatureType
from fmzoo.pipeline.config import Config
from fmzoo.serving.metadata import ModelMetadata
from fmzoo.tables.labels import resolve_label_names
from fmzoo.tables.sources import open_side_table
from fmzoo.tables.table import Table

LABEL_SETTING_TITLES = {"label": "label", "task": "task", "positive": "positive label", "negative": "negative label"}
RETRIEVAL_SETTING_TITLES = {"task": "task", "user_key": "user key", "item_key": "item key"}


def merge_previous_schema(
    schema: FeatureSchema, previous_schema: FeatureSchema, table: Table, version: str
) -> tuple[FeatureSchema, Table]:
    """Fills in the settings that `schema` leaves out from `previous_schema`.

    An input column that `schema` ignores is retired: the model no longer uses it, and its signatures still accept it.

    Args:
        schema: The user's settings, before inference.
        previous_schema: That of the last pushed version.
        table: The first training table.
        version: The path of that version, for error messages.

    Returns:
        The merged schema, and `table` with its columns renamed to match the case of `previous_schema`.

    Raises:
        InputError: If `table` lacks a column that the previous version needs, or the label is another column.
    """
    ignored_names = {name.casefold() for name, feature_type in schema.features.items() if feature_type == "ignore"}
    retired = previous_schema.retired | {
        column.name: column.feature_type
        for column in previous_schema.table_columns
        if column.name.casefold() in ignored_names
    }
    overrides_split = schema.time is not None or schema.split == "random"
    inherited_weight = previous_schema.weight if schema.weight is None else None
    inherited_time = None if overrides_split else previous_schema.time
    input_names = [column.name for column in previous_schema.table_columns if column.name not in retired]
    label_names = previous_schema.label_names if previous_schema.has_labels else []
    _require_previous_columns(table, [*label_names, *input_names], inherited_weight, inherited_time, version)

    previous_names = [*previous_schema.label_names, *previous_schema.features]
    table = table.rename_columns({match: name for name in previous_names if (match := table.match_column_name(name))})
    if not previous_schema.has_labels and not schema.label and table.match_column_name(previous_schema.label):
        schema = replace(schema, label=previous_schema.label)
    if (new_labels := resolve_label_names(table, schema)) and new_labels != previous_schema.label_names:
        other_labels: dict[str, tuple[str, ...]] = dict.fromkeys(new_labels[1:], ())
        relabeled_schema = FeatureSchema(new_labels[0], previous_schema.task, other_labels=other_labels)
        validate_schema_compatibility(previous_schema, relabeled_schema, version)

    weight = inherited_weight if schema.weight is None else schema.weight
    absent_names = [name for name in [*previous_schema.features, *retired] if not table.match_column_name(name)]
    features: dict[str, FeatureType] = {
        name: previous_schema.features.get(name, "ignore")
        for name in table.columns
        if name not in (*previous_schema.label_names, *new_labels)
    }
    features |= {
        table.require_column(name): feature_type
        for name, feature_type in schema.features.items()
        if name not in absent_names
    }
    if weight:
        features[table.require_column(weight)] = "ignore"
    inherited_group = table.match_column_name(previous_schema.group or "")
    is_same_task = schema.task in (None, previous_schema.task)
    merged_schema = replace(
        schema,
        task=schema.task or previous_schema.task,
        positive=schema.positive or (previous_schema.positive if is_same_task else None),
        classes=schema.classes or (previous_schema.classes if is_same_task else ()),
        other_labels=schema.other_labels or (previous_schema.other_labels if new_labels else {}),
        features=features,
        item=_inherit_group(schema.item, previous_schema.item, previous_schema, table),
        user=_inherit_group(schema.user, previous_schema.user, previous_schema, table),
        item_key=schema.item_key or (None if schema.item else previous_schema.item_key),
        user_key=schema.user_key or (None if schema.user else previous_schema.user_key),
        group=inherited_group if schema.group is None else schema.group,
        include_seen=previous_schema.include_seen if schema.include_seen is None else schema.include_seen,
        weights_only=previous_schema.weights_only if schema.weights_only is None else schema.weights_only,
        weight=weight,
        time=schema.time if overrides_split else inherited_time,
        split=schema.split or (None if overrides_split else previous_schema.split),
        history=previous_schema.history if schema.history is None else schema.history,
        sequence_lengths=previous_schema.sequence_lengths | schema.sequence_lengths,
        separators=previous_schema.separators | schema.separators,
        slots=previous_schema.slots | schema.slots,
        vector_lengths=previous_schema.vector_lengths | schema.vector_lengths,
        date_order=schema.date_order or previous_schema.date_order,
        time_zones=previous_schema.time_zones | schema.time_zones,
        ids=schema.ids or previous_schema.ids,
        retired=retired,
    )
    return merged_schema, table


def select_previous_joins(previous: ModelMetadata, table: Table, reading: ReadingConfig) -> tuple[SideTable, ...]:
    """Returns the side tables of the version `previous`, except those whose columns `table` already has.

    An unreadable side table raises an `InputError`.
    """
    if all(table.match_column_name(column.name) for column in previous.schema.table_columns):
        return ()

    def is_needed(side_table: SideTable) -> bool:
        try:
            names = open_side_table(side_table, reading).columns
        except InputError as error:
            raise InputError(
                f"{error}. The last model joined that table; {format_option('join')} names another"
            ) from None
        return not all(map(table.match_column_name, names))

    return tuple(filter(is_needed, previous.read_run_record().joins))


def validate_schema_compatibility(previous_schema: FeatureSchema, schema: FeatureSchema, version: str) -> None:
    """Raises an `InputError` if a model with `schema` would break the clients of `version`."""
    if breaking_change := next(_find_breaking_changes(previous_schema, schema), None):
        raise InputError(f"the last model ({version}) has {breaking_change}; keep that, {_format_reset_hint()}")


def validate_warm_start(previous: ModelMetadata, config: Config) -> None:
    """Raises an `InputError` unless the model of `config` can take the weights and optimizer state of `previous`."""
    previous_schema, schema = previous.schema, config.data
    subject, hint = f"the last model ({previous.directory})", f"leave out {format_option('warm_start', True)}"
    validate_schema_compatibility(previous_schema, schema, str(previous.directory))
    if not previous.has_optimizer_state:
        raise InputError(f"{subject} has no optimizer state to continue from; {hint}")
    if previous_schema.weights_only and not previous_schema.has_labels:
        raise InputError(f"{subject} has only weights, and so no histories to continue from; {hint}")
    for name in schema.retired.keys() - previous_schema.retired.keys():
        raise InputError(f"{subject} was trained on {quote_value(name)}; keep that column, or {hint}")
    previous_model = Config.parse({"data": schema, "model": previous.read_model_settings()}).model
    if config.model.target_statistics is False and previous.read_feature_selection():
        raise InputError(
            f"{subject} has target statistics; leave out {format_option('target_statistics', False)}, or {hint}"
        )
    if (previous_model.name, previous_model.settings) != (config.model.name, config.model.settings):
        settings = _format_model_settings(previous_model)
        raise InputError(f"{subject} is {previous_model.name} with {settings}; keep that, or {hint}")
    if previous_schema.buckets != schema.buckets:
        raise InputError(f"{subject} has buckets {previous_schema.buckets}, not {schema.buckets}; keep that, or {hint}")
    if (previous_schema.fields, previous_schema.user) != (schema.fields, schema.user):
        raise InputError(
            f"{subject} has another {format_option('user')}, {format_option('item')}, {format_option('history')} or "
            f"slots; keep them, or {hint}"
        )
    if previous_schema.task_arguments != schema.task_arguments:
        raise InputError(f"{subject} has other label_parents; leave them out, or {hint}")
    if previous_schema.layout != schema.layout:
        raise InputError(f"{subject} has sequences of another length; keep that, or {hint}")


def describe_column_changes(previous_schema: FeatureSchema, schema: FeatureSchema) -> list[str]:
    """Returns a warning for each unused column that only one of the two schemas has."""
    removed_names = [
        name for name in previous_schema.features if name not in schema.features and name not in schema.retired
    ]
    added_names = [name for name in schema.features if name not in previous_schema.features and name != schema.weight]
    return [f"{quote_value(name)} vanished" for name in removed_names] + [
        f"{quote_value(name)} is new, and left out until a run with {format_option('reset', True)}"
        for name in added_names
    ]


def describe_config_changes(previous: ModelMetadata, config: Config) -> Iterator[str]:
    """Yields one line for each inheritable setting in which `config` differs from the version `previous`."""
    previous_model = Config.parse({"data": previous.schema, "model": previous.read_model_settings()}).model
    previous_settings = _describe_settings(
        previous.schema, previous_model.fill_defaults(), previous.read_run_record().joins
    )
    for name, value in _describe_settings(config.data, config.model, config.reading.join).items():
        if value != previous_settings[name]:
            yield f"{name}: {value}, where version {previous.directory.name} had {previous_settings[name]}"
    for name in sorted(config.data.retired.keys() - previous.schema.retired.keys()):
        yield f"{quote_value(name)} is now ignored; requests may still have it"


def _inherit_group(
    names: tuple[str, ...], previous_names: tuple[str, ...], previous_schema: FeatureSchema, table: Table
) -> tuple[str, ...]:
    """Returns the columns `names` of `user` or `item`, with those that inference added to the previous version's."""
    if not names:
        return previous_names
    declared_names = set(map(table.match_column_name, names))
    added_names = [
        name
        for name in previous_names
        if name not in declared_names and (name in table.source_tables or not previous_schema.has_labels)
    ]
    return (*names, *added_names)


def _require_previous_columns(
    table: Table, required_names: list[str], inherited_weight: str | None, inherited_time: str | None, version: str
) -> None:
    """Raises an `InputError` for the first of those columns that `table` lacks, with the option that drops it."""
    hints = dict.fromkeys(required_names, _format_reset_hint())
    if inherited_weight:
        hints[inherited_weight] = f"or give {format_option('weight', '')}"
    if inherited_time:
        hints.setdefault(inherited_time, f"or give {format_option('split', 'random')}")
    for name, hint in hints.items():
        if not table.match_column_name(name):
            raise InputError(
                f"{table.name} has no column {quote_value(name)}, which the last model ({version}) needs; "
                f"restore it, {hint}"
            )


def _find_breaking_changes(previous_schema: FeatureSchema, schema: FeatureSchema) -> Iterator[str]:
    """Yields each difference that clients would notice, as a phrase that completes "the last model has"."""
    # The label of a retrieval task is constant, so it may be dropped.
    titles = LABEL_SETTING_TITLES if previous_schema.has_labels else RETRIEVAL_SETTING_TITLES
    if (previous_schema.other_labels or schema.other_labels) and previous_schema.label_names != schema.label_names:
        yield f"the labels {format_list(previous_schema.label_names)}, not {format_list(schema.label_names)}"
    for key, title in titles.items():
        if (expected := getattr(previous_schema, key)) != (received := getattr(schema, key)):
            yield f"the {title} {quote_value(expected)}, not {quote_value(received)}"
    if previous_schema.classes != schema.classes:
        yield f"the classes {format_list(previous_schema.classes)}"
    for name, classes in previous_schema.other_labels.items():
        if schema.other_labels.get(name) != classes:
            yield f"the label {quote_value(name)} with {format_list(classes) or 'numbers'} as its values"
    for name in sorted({*previous_schema.features, *schema.features}):
        expected, received = previous_schema.features.get(name, "ignore"), schema.features.get(name, "ignore")
        if expected != received and (received != "ignore" or name not in schema.retired):
            yield f"{quote_value(name)} as {expected}, not {received}"
    if previous_schema.item and {*previous_schema.item} - {*schema.retired} != {*schema.item} - {*schema.retired}:
        yield f"the item columns {', '.join(map(quote_value, previous_schema.item))}"
    if bool(previous_schema.history) != bool(schema.history):  # Some clients cannot omit an optional input.
        yield f"a history of {previous_schema.history} items" if previous_schema.history else "no history"
    # The two unions differ only if a column is in both schemas with different separators.
    if previous_schema.separators | schema.separators != schema.separators | previous_schema.separators:
        yield "other separators in its lists"
    for name, length in previous_schema.vector_lengths.items():
        if (received_length := schema.vector_lengths.get(name, length)) != length:
            yield f"vectors of {length} numbers in {quote_value(name)}, not {received_length}"


def _describe_settings(schema: FeatureSchema, model: ModelConfig, joins: tuple[SideTable, ...]) -> dict[str, str]:
    """Formats each inheritable setting, by its title."""
    model_settings = _format_model_settings(model)
    return {
        "weight": quote_value(schema.weight) if schema.weight else "none",
        "split": f"by time, {quote_value(schema.time)}" if schema.time else "random",
        "history": f"{schema.history} items" if schema.history else "none",
        "model": f"{model.name} ({model_settings})" if model_settings else model.name,
        "joins": format_list(Path(side_table.file).name for side_table in joins) or "none",
    }


def _format_model_settings(model: ModelConfig) -> str:
    return ", ".join(f"{key} {value or 'unset'}" for key, value in model.settings.items())


def _format_reset_hint() -> str:
    return f"or give {format_option('reset', True)} to start from scratch, and update the clients"
