"""Runs the pipeline on this machine, and collects its results from ML Metadata.

Each function takes a context from `open_run_context`, which holds the lock on its directories.
"""

import copy
import json
import logging
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ml_metadata.proto import Execution
from tfx.dsl.compiler import compiler, constants
from tfx.orchestration import metadata
from tfx.orchestration.local.local_dag_runner import LocalDagRunner
from tfx.orchestration.portable.runtime_parameter_utils import substitute_runtime_parameter
from tfx.proto.orchestration import pipeline_pb2
from tfx.types import Artifact, artifact_utils
from tqdm import tqdm

from fmzoo.core import filesystem
from fmzoo.core.errors import InputError, StorageError
from fmzoo.core.fit_report import FitReport
from fmzoo.core.object_stores import join_location
from fmzoo.models.training.hardware import find_strategy, is_chief
from fmzoo.pipeline.cache import compute_cache_keys, delete_stale_artifacts, delete_stale_runs
from fmzoo.pipeline.components.reporter import read_results
from fmzoo.pipeline.components.trainer import KERAS_FILE, TENSORBOARD_DIRECTORY
from fmzoo.pipeline.encoded_dataset import EncodedDataset, encode_examples
from fmzoo.pipeline.factory import create_pipeline
from fmzoo.pipeline.remote_artifacts import register_s3_filesystem
from fmzoo.pipeline.run import REPORT_FILE, SCRATCH_DIRECTORY, Run, RunContext
from fmzoo.serving.metadata import CONFIG_FILE
from fmzoo.serving.validation_result import MetricEstimate, ValidationResult
from fmzoo.serving.versions import VERSIONS_DIRECTORY
from fmzoo.transform.graph import TransformGraph

Durations = dict[str, float | None]  # In seconds, by component; None for a cache hit.

WORKER_COMPONENTS = ("ExampleGen", "Transform")  # Beam's workers open the artifacts of these alone.
PROGRESS_FORMAT = "{desc:17}{bar:20} {n}/{total} steps, {elapsed}"

logger = logging.getLogger(__name__)


def run_locally(context: RunContext) -> Run:
    """Runs all components and returns the result. A worker that is not the chief stops after the Trainer."""
    out = context.results_directory
    artifacts, durations = _run_pipeline(context, final_component="Reporter" if is_chief() else "Trainer")
    build_run = partial(
        Run,
        config=context.config,
        out=out,
        serving_directory=join_location(context.serving_directory),
        seconds=durations,
        notes=context.notes,
        changes=context.changes,
        is_held_out=not context.valid_files,
    )
    if not is_chief():
        return build_run(
            version=None,
            metrics={},
            verdict=ValidationResult(False, MetricEstimate()),
            warnings=[],
            fit_report=FitReport(summary={}, description="", iteration_name="", learning_curves={}),
            keras_file=None,
            is_chief=False,
        )
    results = read_results(*(artifacts[name] for name in ("model_run", "evaluation", "blessing", "pushed_model")))
    filesystem.copy_files(artifacts["report"].uri, str(out), [REPORT_FILE])
    keras_directory: Path | str = artifacts["model"].uri
    if results.version:
        keras_directory = join_location(out, VERSIONS_DIRECTORY, str(results.version))
        _copy_version_files(artifacts, str(keras_directory))
        for directory in (keras_directory, out):
            filesystem.write_file(context.config.to_yaml(), str(directory), CONFIG_FILE)
    return build_run(
        version=results.version,
        metrics=results.findings["metrics"],
        verdict=results.validation_result,
        warnings=results.findings["warnings"],
        fit_report=results.fit_report,
        keras_file=join_location(keras_directory, KERAS_FILE),
    )


@contextmanager
def encode_locally(context: RunContext) -> Iterator[EncodedDataset]:
    """Runs the components up to Transform, and yields the encoded splits for training several models on them."""
    _, work_directory = context.get_directories()
    artifacts, _ = _run_pipeline(context, final_component="Transform")
    with filesystem.download_to_temporary_path(artifacts["transform_graph"].uri) as graph_directory:
        transform = TransformGraph(graph_directory, context.config.data)
        scratch_directory = work_directory / SCRATCH_DIRECTORY
        with encode_examples(artifacts["examples"], transform, context.config.training, scratch_directory) as dataset:
            yield dataset


def _copy_version_files(artifacts: dict[str, Artifact], version_directory: str) -> None:
    """Copies the Keras model, the report and the TensorBoard logs out of the artifacts, which later runs delete."""
    filesystem.copy_files(artifacts["model"].uri, version_directory, [KERAS_FILE])
    filesystem.copy_files(artifacts["report"].uri, version_directory, [REPORT_FILE])
    tensorboard_logs = f"{artifacts['model_run'].uri}/{TENSORBOARD_DIRECTORY}"
    filesystem.copy_files(tensorboard_logs, f"{version_directory}/{TENSORBOARD_DIRECTORY}")


def _run_pipeline(context: RunContext, final_component: str) -> tuple[dict[str, Artifact], Durations]:
    """Runs the components up to `final_component`. Returns their artifacts by output name, and their durations."""
    find_strategy()  # Workers must join their cluster before TensorFlow computes anything.
    output_directory, pipeline_root = (directory.absolute() for directory in context.get_directories())
    connection_config = metadata.sqlite_metadata_connection_config(str(pipeline_root / "metadata.sqlite"))
    pipeline = create_pipeline(
        **context.pipeline_arguments,
        stamps=compute_cache_keys(context),
        run_directory=context.output_uri or str(output_directory),
        pipeline_root=str(pipeline_root),
        metadata_connection_config=connection_config,
        enable_cache=True,
    )
    compiled_pipeline, run_id = compiler.Compiler().compile(pipeline), uuid.uuid4().hex
    substitute_runtime_parameter(compiled_pipeline, {constants.PIPELINE_RUN_ID_PARAMETER_NAME: run_id})
    # Each run has a directory, because the runs of two output directories repeat each other's execution ids.
    worker_root = context.pipeline_root and f"{context.pipeline_root}/{run_id}"
    register_s3_filesystem()
    with metadata.Metadata(connection_config) as connection:
        try:
            durations = _run_components(compiled_pipeline, final_component, connection.store, worker_root)
        finally:
            if context.pipeline_root:
                delete_stale_runs(connection.store, context.pipeline_root)
            delete_stale_artifacts(connection.store, pipeline_root)
        return _read_artifacts(connection.store, run_id), durations


def _run_components(
    pipeline: pipeline_pb2.Pipeline, final_component: str, store: metadata.mlmd.MetadataStore, worker_root: str | None
) -> Durations:
    """Passes TFX's runner one component at a time, because it reports no progress itself.

    Any `worker_root` replaces the pipeline's root for `WORKER_COMPONENTS`.
    """
    names = [node.pipeline_node.node_info.id for node in pipeline.nodes]
    names, durations = names[: names.index(final_component) + 1], Durations()
    with tqdm(names, bar_format=PROGRESS_FORMAT, leave=False, disable=None, mininterval=0) as progress_bar:
        for name, node in zip(progress_bar, pipeline.nodes, strict=False):
            progress_bar.set_description_str(name)
            if "seconds" in (parameters := node.pipeline_node.parameters.parameters):  # The Reporter's.
                parameters["seconds"].field_value.string_value = json.dumps(durations)
            single_node_pipeline, start_time = copy.deepcopy(pipeline), time.perf_counter()
            del single_node_pipeline.nodes[:]
            single_node_pipeline.nodes.append(node)
            if worker_root and name in WORKER_COMPONENTS:
                single_node_pipeline.runtime_spec.pipeline_root.field_value.string_value = worker_root
            logger.info("%s starts", name)
            with _unwrap_beam_errors():
                LocalDagRunner().run_with_ir(single_node_pipeline)
            [execution] = store.get_executions(metadata.mlmd.ListOptions(1, metadata.mlmd.OrderByField.ID, False))
            seconds = time.perf_counter() - start_time
            durations[name] = None if execution.last_known_state == Execution.CACHED else seconds
            logger.info("%s took %.1f s", name, seconds)
    return durations


@contextmanager
def _unwrap_beam_errors() -> Iterator[None]:
    """Raises a Beam worker's `InputError` or `StorageError` as itself. Another process reports only its traceback."""
    try:
        yield
    except Exception as error:
        for error_type in (InputError, StorageError):
            text = f"{type(error).__name__}: {error}"
            if match := re.search(rf"(?m)\b{error_type.__name__}: (.*?)( \[while running .*)?$", text):
                raise error_type(match[1]) from error
        raise


def _read_artifacts(store: metadata.mlmd.MetadataStore, run_id: str) -> dict[str, Artifact]:
    """Returns a run's artifacts by output name."""
    run = store.get_context_by_type_and_name(constants.PIPELINE_RUN_CONTEXT_TYPE_NAME, run_id)
    types_by_id = {artifact_type.id: artifact_type for artifact_type in store.get_artifact_types()}
    return {
        Path(artifact.uri).parent.name: artifact_utils.deserialize_artifact(types_by_id[artifact.type_id], artifact)
        for artifact in store.get_artifacts_by_context(run.id)
    }
