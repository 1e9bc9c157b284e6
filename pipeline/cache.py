"""Computes the cache keys of a local run, and deletes the artifacts that no later run can reuse."""

import hashlib
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from ml_metadata.proto import Artifact
from tfx.dsl.compiler import constants

import fmzoo
from fmzoo.core import filesystem
from fmzoo.core.errors import StorageError
from fmzoo.core.object_stores import is_remote
from fmzoo.core.registry import MODEL_SPECS
from fmzoo.pipeline.run import RunContext
from fmzoo.serving.versions import GRAPH_FILE, find_latest_version
from fmzoo.tables.sources import list_file_slices

RETAINED_RUN_COUNT = 2
DELETION_SUFFIX = ".fmzoo-removing"


def compute_cache_keys(context: RunContext) -> dict[str, str]:
    """Returns the `stamps` of `create_pipeline`: by component, a key that changes when it has to run again.

    TFX's cache compares a component's parameters, and not the files or the code that it reads.
    """
    input_paths = [
        path
        for source in context.input_files
        # One listing describes all files of a remote source.
        for path in ([source] if is_remote(source) else [file_slice.path for file_slice in list_file_slices(source)])
    ]
    code_paths = sorted(map(str, Path(fmzoo.__file__).parent.rglob("*.py")))
    warm_start_version = find_latest_version(context.absolute_serving_directory) if context.warm_start else None
    # A user's model function may have changed, and a worker that skipped training would block the others.
    can_cache_model = context.config.model.name in MODEL_SPECS and "TF_CONFIG" not in os.environ
    version_paths = [f"{warm_start_version}/{GRAPH_FILE}"] if warm_start_version else []
    examples_key = _hash_file_states(input_paths + code_paths + version_paths * bool(context.config.data.history))
    return {
        "ExampleGen": examples_key + (context.pipeline_root or ""),  # The workers may not reach another root.
        "Transform": _hash_file_states(version_paths) if version_paths else "",
        "Trainer": "" if can_cache_model else uuid.uuid4().hex,
        "Evaluator": uuid.uuid4().hex,
    }


def delete_stale_artifacts(store: Any, pipeline_root: Path) -> None:
    """Deletes the artifacts that the last `RETAINED_RUN_COUNT` runs did not use, and what a killed run left behind.

    Args:
        store: The ML Metadata store. Only the directories of executions that it lists are deleted.
        pipeline_root: It holds each artifact in `<component>/<output>/<execution id>`.
    """
    retained_paths = {Path(uri).parts[-3:] for uri in _list_retained_uris(store)}
    component_names = {
        execution_type.id: execution_type.name.rpartition(".")[2] for execution_type in store.get_execution_types()
    }
    executions = {(component_names[execution.type_id], str(execution.id)) for execution in store.get_executions()}
    for component in {component for component, _ in executions}:
        for directory in [*pipeline_root.glob(f"{component}/*/*"), *pipeline_root.glob(f"{component}/.system/*/*")]:
            if (component, directory.name) in executions and directory.parts[-3:] not in retained_paths:
                # Renamed first, because the cache would mistake a partly deleted artifact for a complete one.
                shutil.rmtree(directory.rename(directory.with_suffix(DELETION_SUFFIX)), ignore_errors=True)
    for directory in list(pipeline_root.glob(f"*/*/*{DELETION_SUFFIX}")):
        shutil.rmtree(directory, ignore_errors=True)


def delete_stale_runs(store: Any, root: str) -> None:
    """Deletes the directories `root/<run id>` of the runs in `store` that have no retained artifact.

    If the object store fails, a later call deletes the rest.
    """
    run_ids = {run.name for run in store.get_contexts_by_type(constants.PIPELINE_RUN_CONTEXT_TYPE_NAME)}
    retained_run_ids = {Path(uri).parents[2].name for uri in _list_retained_uris(store)}
    with suppress(StorageError):
        for run_id in run_ids.intersection(filesystem.list_names(root)) - retained_run_ids:
            # Marked first, because the cache would mistake a partly deleted artifact for a complete one.
            artifacts = [artifact for artifact in store.get_artifacts() if f"/{run_id}/" in artifact.uri]
            for artifact in artifacts:
                artifact.state = Artifact.DELETED
            store.put_artifacts(artifacts)
            filesystem.delete_path(f"{root}/{run_id}")


def _list_retained_uris(store: Any) -> list[str]:
    """Returns the URIs of the artifacts that the last `RETAINED_RUN_COUNT` runs used."""
    runs = sorted(store.get_contexts_by_type(constants.PIPELINE_RUN_CONTEXT_TYPE_NAME), key=lambda run: run.id)
    return [artifact.uri for run in runs[-RETAINED_RUN_COUNT:] for artifact in store.get_artifacts_by_context(run.id)]


def _hash_file_states(paths: list[str]) -> str:
    return hashlib.sha256(repr([(path, filesystem.list_file_states(path)) for path in paths]).encode()).hexdigest()
