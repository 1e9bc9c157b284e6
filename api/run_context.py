"""Builds a `RunContext` from a call's options, its data and the last pushed version."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fmzoo import run_directory
from fmzoo.core.config import ModelConfig
from fmzoo.core.errors import InputError, format_option
from fmzoo.core.filesystem import download_to_temporary_path
from fmzoo.core.object_stores import get_scheme, is_remote, join_location
from fmzoo.core.schema import FeatureSchema
from fmzoo.core.tasks import TASKS, Task, get_task
from fmzoo.extras import require_pipeline_extra
from fmzoo.garbage_collection import reduce_garbage_collection
from fmzoo.logs import redirect_logs
from fmzoo.options import build_config, get_side_frames, to_string_list
from fmzoo.pipeline import compatibility
from fmzoo.pipeline.beam_options import resolve_beam_args, validate_worker_access
from fmzoo.pipeline.config import Config
from fmzoo.pipeline.run import RunContext
from fmzoo.serving.metadata import ModelMetadata
from fmzoo.serving.publishing import validate_writable
from fmzoo.serving.versions import SERVING_DIRECTORY, find_latest_version, normalize_location
from fmzoo.summaries import describe_columns, describe_encodings
from fmzoo.tables.inference import expand_struct_names, infer_schema
from fmzoo.tables.shards import sample_remote_sources
from fmzoo.tables.sources import (
    Source,
    Sources,
    TableReader,
    is_path,
    list_file_slices,
    to_absolute_path,
    to_source_list,
)
from fmzoo.tables.table import Table


def resolve_run_context(
    data: Sources, options: Mapping[str, Any], previous_version: str | None, *, use_default_model: bool = False
) -> RunContext:
    """Completes and validates the configuration. It writes nothing, and for local files imports no framework.

    Args:
        data: The training files, directories or DataFrames.
        options: The keywords of `fmzoo.train`.
        previous_version: The last pushed version, if any. Unless `reset` is set, the run inherits its settings, and
            the schema must be compatible with its schema.
        use_default_model: Whether the task's default replaces any other model, for a call that chooses its own.

    Returns:
        A context without directories.

    Raises:
        InputError: If the data or an option is invalid, or is incompatible with `previous_version`.
    """
    warm_start, reset, force = (bool(options.get(name)) for name in ("warm_start", "reset", "force"))
    if warm_start and reset:
        raise InputError(
            f"{format_option('warm_start', True)} continues from the last model, and "
            f"{format_option('reset', True)} ignores it; choose one"
        )
    keep_versions = options.get("keep_versions")
    if keep_versions is not None and not (type(keep_versions) is int and keep_versions > 0):
        raise InputError(f"{format_option('keep_versions')} must be a positive integer, not {keep_versions!r}")
    train_files, valid_files = to_source_list(data), to_source_list(options.get("valid"))
    side_frames = get_side_frames(options)
    beam_args = resolve_beam_args(to_string_list(options.get("beam_args")))
    pipeline_root = to_absolute_path(options["pipeline_root"]) if options.get("pipeline_root") else None
    with ExitStack() as stack:
        version_path = stack.enter_context(download_to_temporary_path(previous_version)) if previous_version else None
        previous = ModelMetadata(version_path) if version_path and not reset else None
        config = _build_initial_config(options, previous)
        (train_sources, fraction), (valid_sources, _) = map(sample_remote_sources, (train_files, valid_files))
        if previous and not (config.reading.join or side_frames):
            config = _add_previous_joins(config, previous, train_sources)

        reader = TableReader(config.reading, side_frames)
        train_tables = reader.open_tables(train_sources)
        valid_tables = reader.open_tables(valid_sources) if valid_sources else []
        _validate_distinct_files(train_tables, valid_tables)
        declared_schema, train_tables[0] = _build_declared_schema(config, train_tables[0], previous, previous_version)
        if previous and warm_start and previous.schema.other_labels:  # Its logits are conditional on its parents.
            parents = dict.fromkeys(previous.schema.label_names, ()) | previous.schema.label_parents
            declared_schema = replace(declared_schema, label_parents=parents | declared_schema.label_parents)
        # Moving a column to another group would change the previous version's signatures.
        extend_groups = not (previous and previous.schema.item)
        inference = infer_schema(train_tables, valid_tables, declared_schema, extend_groups=extend_groups)
        reading_notes = reader.describe_joins(must_match=True)
        if fraction < 1:
            reading_notes.append(f"The feature types are inferred from {fraction:.1%} of the remote data")

        task = get_task(inference.schema.task)
        model = ModelConfig(task.default_model) if use_default_model else _build_model_config(options, previous, task)
        config = _finalize_config(config, model, inference.schema, previous if warm_start else None)
        if previous and warm_start:
            compatibility.validate_warm_start(previous, config)
        elif previous:
            compatibility.validate_schema_compatibility(previous.schema, config.data, str(previous_version))
        changes = _list_changes(config, previous, version_path)
    return RunContext(
        config,
        train_files,
        valid_files,
        side_frames,
        warm_start=warm_start,
        reset=reset,
        force=force,
        keep_versions=keep_versions,
        beam_args=beam_args,
        pipeline_root=pipeline_root,
        notes=inference.notes | describe_encodings(config.data),
        reading_notes=reading_notes,
        changes=changes,
    )


@contextmanager
def open_run_context(
    data: Sources,
    out: str | os.PathLike[str],
    options: Mapping[str, Any],
    *,
    output_uri: str | None = None,
    use_previous_version: bool = True,
    use_default_model: bool = False,
) -> Iterator[RunContext]:
    """Resolves the context of a local run, prints its schema, and yields it while holding the lock on `out`.

    Inside the block, the frameworks' logs go to the run's log file.

    Args:
        data: The training files, directories or DataFrames.
        out: The output directory, which is created only once the input is known to be valid.
        options: The keywords of `fmzoo.train`.
        output_uri: Where the results go instead of `out`, if that is in an object store.
        use_previous_version: Whether to inherit from, and stay compatible with, the last pushed version.
        use_default_model: As for `resolve_run_context`.

    Raises:
        InputError: If `out`, the data or an option is invalid.
        OSError: If the disk fills up, or `out` is deleted, during the run.
    """
    output_directory = run_directory.resolve_local_output(out)
    validate_output_locations(data, options, output_uri or output_directory)
    default_directory = join_location(output_uri or output_directory, SERVING_DIRECTORY)
    serving_directory = normalize_location(options.get("serving_folder") or default_directory)
    for location in filter(None, [output_uri, options.get("serving_folder"), options.get("pipeline_root")]):
        validate_writable(normalize_location(location))

    def find_version() -> str | None:
        return find_latest_version(serving_directory) if use_previous_version else None

    context = resolve_run_context(
        data, options, previous_version := find_version(), use_default_model=use_default_model
    )
    work_directory = run_directory.create_work_directory(output_directory)
    with (
        run_directory.translate_storage_errors(output_directory, work_directory),
        run_directory.lock_work_directory(work_directory),
    ):
        if (latest_version := find_version()) != previous_version:  # Another run pushed before this one got the lock.
            context = resolve_run_context(data, options, latest_version, use_default_model=use_default_model)
        print_schema(context)
        if sys.stderr.isatty():
            print("Loading TFX", end="\r", file=sys.stderr, flush=True)
        run_directory.clear_scratch_directory(work_directory)
        context = replace(context, serving_directory=serving_directory, output_uri=output_uri)
        context = resolve_input_files(context, run_directory.FrameStore(work_directory))
        with (
            redirect_logs(
                run_directory.create_log_file(output_directory, work_directory), verbose=bool(options.get("verbose"))
            ),
            require_pipeline_extra(),
            reduce_garbage_collection(),
        ):
            yield replace(context, output_directory=output_directory, work_directory=work_directory)


def validate_output_locations(data: Sources, options: Mapping[str, Any], out: Path | str) -> None:
    """Raises an `InputError` if a call would write into a directory that it reads as data."""
    sources = [*to_source_list(data), *to_source_list(options.get("valid")), *to_source_list(options.get("join"))]
    outputs = {"out": out} | {name: options.get(name) for name in ("serving_folder", "pipeline_root")}
    run_directory.validate_outputs_outside_data(outputs, sources)


def resolve_input_files(context: RunContext, frame_store: run_directory.FrameStore | None = None) -> RunContext:
    """Returns `context` with an absolute path for each input, because the pipeline reads only files.

    A DataFrame is saved in `frame_store`. Without one, it raises an `InputError`.
    """

    def resolve_path(source: Source) -> str:
        if is_path(source):
            return to_absolute_path(source)
        if frame_store is None:
            raise InputError("a compiled pipeline reads files; save the DataFrame as one")
        return frame_store.save_frame(source)

    context = replace(
        context,
        side_frames=list(map(resolve_path, context.side_frames)),
        train_files=list(map(resolve_path, context.train_files)),
        valid_files=list(map(resolve_path, context.valid_files)),
    )
    if frame_store:
        frame_store.delete_unused_files(context.input_files)
    validate_worker_access(context.beam_args, context.pipeline_root, context.input_files)
    locations = [*context.input_files, context.serving_directory, context.output_uri, context.pipeline_root]
    if "gs" not in map(get_scheme, locations):
        os.environ.setdefault("NO_GCE_CHECK", "true")  # Otherwise Google's client probes for a cloud machine.
    return context


def print_schema(context: RunContext) -> None:
    """Prints the joins and each column's feature type to stderr."""
    columns = describe_columns(context.config.data, context.notes)
    print(*context.reading_notes, columns, sep="\n", file=sys.stderr, flush=True)


def select_task_model(model: ModelConfig, task: Task) -> ModelConfig:
    """Returns `model`, or for an FM in retrieval its two-tower form."""
    return replace(model, name=task.default_model) if model.name == "fm" and not task.has_labels else model


def find_incompatibility(model: ModelConfig, schema: FeatureSchema) -> str | None:
    """Returns an error message if `model` cannot be trained on the columns of `schema`, and otherwise None."""
    if model.spec.needs_labels != schema.has_labels:
        hint = f"the model for this task is {get_task(schema.task).default_model}"
        return f"{model.name} {'needs a' if model.spec.needs_labels else 'takes no'} label; {hint}"
    if schema.output_names and not model.spec.accepts_several_outputs:
        return (
            f"{model.name} has one output, so it cannot predict several {'classes' if schema.classes else 'labels'}; "
            f"choose a deep model, such as deepfm{'' if schema.classes else ' or mmoe'}"
        )
    if model.spec.needs_several_labels and not schema.other_labels:
        return f"{model.name} needs several columns in {format_option('label')}; for one, choose deepfm"
    if model.spec.needs_sequence and not schema.layout.sequences:
        return (
            f"{model.name} needs {format_option('history')} or {format_option('sequence')}; without one, choose deepfm"
        )
    if model.spec.learns_architecture and schema.layout.sequences:
        return f"{model.name} has no item embeddings that a sequence could share; choose fm or din"
    field_count, valid_counts = len(schema.fields), model.spec.field_counts
    if valid_counts and field_count not in valid_counts:
        hint = (
            "add one, or ignore fewer" if field_count < valid_counts[0] else f"name some in {format_option('ignore')}"
        )
        return f"{model.name} takes {valid_counts[0]} to {valid_counts[-1]} columns, not {field_count}; {hint}"
    if model.spec.requires_user_item_fields and not (schema.user and schema.item):
        return (
            f"{model.name} needs the user's and the item's columns; "
            f"name them in {format_option('user')} and {format_option('item')}"
        )
    if model.spec.learns_architecture and "libfm" in schema.features.values():
        return (
            f"{model.name} chooses pairs of columns, and libFM text has none; choose another {format_option('model')}"
        )
    return None


def _build_initial_config(options: Mapping[str, Any], previous: ModelMetadata | None) -> Config:
    """Returns the settings that are known before any data is read, with the previous model and decimal mark."""
    config = build_config(options, previous.read_model_settings() if previous else None)
    if options.get("warm_start") and config.model.spec.learns_architecture:
        raise InputError(
            f"{config.model.name} chooses its pairs in every run, so it has no weights to continue from; "
            f"leave out {format_option('warm_start', True)}"
        )
    decimal = config.reading.decimal or config.data.decimal or (previous.schema.decimal if previous else None)
    return config.model_copy(update={"reading": replace(config.reading, decimal=decimal)})


def _add_previous_joins(config: Config, previous: ModelMetadata, train_sources: list[Source]) -> Config:
    """Returns `config` with those side tables of the version `previous` that the training data still needs."""
    if not previous.read_run_record().joins:
        return config
    sources = train_sources[:1]
    if sources and is_remote(sources[0]):  # Only the column names matter.
        sources = [list_file_slices(str(sources[0]))[0]._replace(rows=range(1))]
    first_table = TableReader(config.reading).open_tables(sources)[0]
    joins = compatibility.select_previous_joins(previous, first_table, config.reading)
    return config.model_copy(update={"reading": replace(config.reading, join=joins)})


def _validate_distinct_files(train_tables: Sequence[Table], valid_tables: Sequence[Table]) -> None:
    """Raises an `InputError` if a file is in both splits."""
    train_files, valid_files = (
        [member for table in tables for member in table.members or [table] if member.frame is None]
        for tables in (train_tables, valid_tables)
    )
    train_paths = {os.path.realpath(table.name) for table in train_files}
    for table in valid_files:
        if os.path.realpath(table.name) in train_paths:
            raise InputError(
                f"{table.name} is both a training file and {format_option('valid')}; "
                "validate on rows that training does not see"
            )


def _build_declared_schema(
    config: Config, table: Table, previous: ModelMetadata | None, previous_version: str | None
) -> tuple[FeatureSchema, Table]:
    """Returns the user's and the inherited settings, which inference starts from, and `table` renamed to match."""
    schema = replace(expand_struct_names(table, config.data), decimal=config.reading.decimal)
    if not previous:
        return schema, table
    previous.validate_durations(table)
    return compatibility.merge_previous_schema(schema, previous.schema, table, str(previous_version))


def _build_model_config(options: Mapping[str, Any], previous: ModelMetadata | None, task: Task) -> ModelConfig:
    """Returns the model that `options` name, or else the previous one, or else the default of `task`."""
    inherited_settings = previous.read_model_settings() if previous else {"name": task.default_model}
    return select_task_model(build_config(options, inherited_settings).model, task)


def _finalize_config(
    config: Config, model: ModelConfig, schema: FeatureSchema, warm_start_from: ModelMetadata | None
) -> Config:
    """Returns `config` with the inferred `schema` and the defaults of `model`, if it and the options suit `schema`."""
    if warm_start_from:  # Only the columns that had embeddings have weights to continue from.
        schema = replace(schema, aliases=warm_start_from.schema.aliases)
    config = config.model_copy(update={"data": schema, "model": model.fill_defaults()})
    if message := find_incompatibility(config.model, schema):
        raise InputError(message)
    task = get_task(schema.task)
    if task.has_labels and config.training.temperature:
        raise InputError(f"{format_option('temperature')} is for retrieval, and does not fit a {task.name} task")
    label_options = {get_task(label_schema.task).threshold_option for label_schema in schema.label_schemas}
    for option in {other_task.threshold_option for other_task in TASKS.values()} - label_options:
        if getattr(config.gate, option) is not None:
            raise InputError(
                f"{format_option(option)} does not fit a {task.name} task; "
                f"give {format_option(task.threshold_option)}, or another {format_option('task')}"
            )
    return config


def _list_changes(config: Config, previous: ModelMetadata | None, version_path: Path | None) -> list[str]:
    """Describes how `config` differs from the version at `version_path`, even under `reset` with no `previous`."""
    if version_path:
        with suppress(InputError):  # `reset` must work on a corrupt version.
            return list(compatibility.describe_config_changes(previous or ModelMetadata(version_path), config))
    return []
