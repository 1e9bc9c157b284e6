"""The four public workflows: `train`, `compare`, `compile` and `interactions`."""

import gc
import json
import os
import posixpath
import re
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fmzoo.core.config import ModelConfig, validate_training_options
from fmzoo.core.errors import Diverged, InputError, format_option, quote_value
from fmzoo.core.object_stores import is_remote, validate_uri
from fmzoo.core.options import Scope
from fmzoo.core.registry import MODEL_SPECS, find_model_spec
from fmzoo.core.tasks import get_metric, get_task
from fmzoo.extras import require_pipeline_extra
from fmzoo.garbage_collection import reduce_garbage_collection
from fmzoo.logs import redirect_logs
from fmzoo.option_registry import accept_options
from fmzoo.options import Names, build_config, to_string_list
from fmzoo.pipeline.run import Run
from fmzoo.run_context import (
    find_incompatibility,
    open_run_context,
    print_schema,
    resolve_input_files,
    resolve_run_context,
    select_task_model,
    validate_output_locations,
)
from fmzoo.run_directory import get_cache_directory, resolve_local_output
from fmzoo.serving.versions import SERVING_DIRECTORY, Location, find_latest_version, list_versions, normalize_location
from fmzoo.tables.sources import Sources, to_absolute_path

if TYPE_CHECKING:
    import pandas as pd

    from fmzoo.pipeline.encoded_dataset import EncodedDataset

BEST_CONFIG_FILE = "best.yaml"
INTERACTIONS_RESULTS_FILE = "interactions.json"
INTERACTIONS_REPORT_FILE = "interactions.html"


@accept_options(Scope.TRAIN)
def train(data: Sources, *, out: str | os.PathLike[str], **options: Any) -> Run:
    """Trains and evaluates a model, and pushes it to `out/serving` as a new version if it passes the gate.

    The task and each column's feature type are inferred, and validation rows are held out, unless the options specify
    them. If `out` already has a version, the run inherits its settings, and the new model must be no worse than it.
    The global random generators of Python, NumPy and Keras are seeded.

    Args:
        data: A file, a directory or a DataFrame, or a list of them.
        out: A directory for the versions, `report.html`, `fmzoo.yaml` and `train.log`. It may be in an object store.
        **options: The flags of `fmzoo train` as keywords, such as `label="click"` or `join=[users, movies]`.

    Returns:
        The metrics and the paths of the results. A model that fails the gate raises nothing: check `Run.pushed`. Of
        several workers only the chief evaluates and pushes, and the others return with `Run.is_chief` False.

    Raises:
        InputError: If the data or an option is invalid, or is incompatible with the last pushed version.
        Diverged: If the loss diverges. Nothing is pushed then.
        OSError: If the disk fills up, `out` is deleted or an object store fails during the run.
        TypeError: If a keyword is not an option.

    Example:
        ```python
        run = fmzoo.train("ratings.csv", label="rating", model="fm", out="runs/ratings")
        predictions = fmzoo.load(run.saved_model).predict("test.csv")
        ```
    """
    output_uri = normalize_location(out) if is_remote(out) else None
    local_out = get_cache_directory(output_uri) if output_uri else out
    with open_run_context(data, local_out, options, output_uri=output_uri) as context:
        validate_training_options(context.config.model, context.config.training)
        from fmzoo.pipeline.local_runner import run_locally

        run = run_locally(context)
        if run.is_chief and not run.pushed:
            has_version = list_versions(run.serving_directory)
            consequence = "and the served one stays as it was" if has_version else "so there is none to serve"
            print(f"fmzoo: the model was not pushed, {consequence}", file=sys.stderr)
    return run


@accept_options(Scope.DATA)
def compare(data: Sources, *, out: str | os.PathLike[str], models: Names = (), **options: Any) -> "pd.DataFrame":
    """Trains several models with their default settings on the same split, and ranks them. Pushes nothing.

    Args:
        data: A file, a directory or a DataFrame, or a list of them.
        out: A local directory. `out/best.yaml` is written as the `config` with which `train` fits the best model.
        models: The models' names; by default, every model of the zoo that accepts the columns.
        **options: The options of `train` that describe the data, such as `label="click"`.

    Returns:
        One row for each model, indexed by name and best first: its validation metrics, its training time in
        `seconds`, its size in `megabytes`, and the `milliseconds` to score 1,000 encoded rows. A model whose loss
        diverges is left out. In retrieval, `popularity` has a row too.

    Raises:
        InputError: If the data or an option is invalid, or one of `models` does not accept the columns.
        Diverged: If every model diverges.
        TypeError: If a keyword is not an option.
    """
    requested_models = [build_config({"model": name}).model for name in to_string_list(models)]
    with open_run_context(data, out, options, use_default_model=True) as context:
        config, (output_directory, _) = context.config, context.get_directories()
        task = get_task(config.data.task)
        requested_models = [select_task_model(model, task) for model in requested_models]
        for model in requested_models:
            if message := find_incompatibility(model, config.data):
                raise InputError(message)
        import pandas as pd

        from fmzoo.analysis.comparison import benchmark_popularity
        from fmzoo.pipeline.local_runner import encode_locally

        candidates = requested_models or [
            model for model in map(ModelConfig, MODEL_SPECS) if not find_incompatibility(model, config.data)
        ]
        with encode_locally(context) as dataset:
            results = {model.name: result for model in candidates if (result := _train_and_benchmark(model, dataset))}
            baselines = {} if task.has_labels else {task.chance_name: benchmark_popularity(dataset.inputs)}
        if not results:
            raise Diverged("every model diverged; look for extreme values in the data")
        metric = task.main_metric
        ranking = (
            pd.DataFrame(results | baselines)
            .T.sort_values(metric, ascending=get_metric(metric).direction < 0, kind="stable")
            .rename_axis("model")
        )
        best_config = config.model_copy(update={"model": ModelConfig(find_best_model(ranking)).fill_defaults()})
        (output_directory / BEST_CONFIG_FILE).write_text(best_config.to_yaml(), encoding="utf-8")
    return ranking.drop(columns="rows")


@accept_options(Scope.TRAIN)
def compile(
    data: Sources,
    *,
    out: str | os.PathLike[str],
    image: str = "fmzoo",
    accelerator: str | None = None,
    s3_endpoint: str | None = None,
    s3_secret: str | None = None,
    **options: Any,
) -> Path:
    """Writes the pipeline that `train` would run as a file for Kubeflow Pipelines and Vertex AI.

    The schema is inferred now, and is fixed in the file. The file is meant for recurring runs, so `reset` and `force`
    apply only until a new version has been pushed.

    Args:
        data: A file or a directory that the cluster can read, or a list of them.
        out: A `.yaml` file, or a directory for `pipeline.yaml`.
        image: The container image of every component, built from fmzoo's Dockerfile.
        accelerator: The Trainer's accelerator, as `TYPE` or `TYPE:COUNT`.
        s3_endpoint: The URL of the S3 server, as the pods reach it. By default, AWS or Kubeflow's own store.
        s3_secret: A Kubernetes secret with the keys `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`, for the steps.
        **options: The options of `train`. `pipeline_root` is required: a `minio://`, `s3://` or `gs://` URI.
            By default, `serving_folder` is `serving` under it.

    Returns:
        The path of the file.

    Raises:
        InputError: If an input is a DataFrame, or if the data or an option is invalid or is incompatible with the last
            pushed version.
        TypeError: If a keyword is not an option.
    """
    path = resolve_local_output(out)
    path = path if path.suffix in (".yaml", ".yml") else path / "pipeline.yaml"
    if options.get("config") and to_absolute_path(options["config"]) == to_absolute_path(path):
        raise InputError(f"{path} is the configuration; choose another {format_option('out')}")
    trainer_accelerator = _parse_accelerator(accelerator) if accelerator else None
    if not options.get("pipeline_root"):
        raise InputError(f"a compiled pipeline needs {format_option('pipeline_root')}, such as s3://bucket/fmzoo")
    pipeline_root = _validate_cluster_uri("pipeline_root", options["pipeline_root"])
    serving_directory = _validate_cluster_uri(
        "serving_folder", options.get("serving_folder") or posixpath.join(pipeline_root, SERVING_DIRECTORY)
    )
    validate_output_locations(data, options, path)
    if s3_endpoint and not re.fullmatch(r"https?://[^@?\s]+", s3_endpoint):
        raise InputError(f"{format_option('s3_endpoint')} must be like http://minio.example:9000, without credentials")
    with require_pipeline_extra():
        previous_version = find_latest_version(serving_directory)
        context = resolve_run_context(data, options, previous_version)
    validate_training_options(context.config.model, context.config.training)
    print_schema(context)
    context = resolve_input_files(replace(context, serving_directory=serving_directory))
    with redirect_logs(verbose=bool(options.get("verbose"))), require_pipeline_extra(), reduce_garbage_collection():
        from fmzoo.pipeline.kubeflow import Cluster, compile_pipeline

        path.parent.mkdir(parents=True, exist_ok=True)
        cluster = Cluster(image, pipeline_root, trainer_accelerator, s3_endpoint, s3_secret)
        compile_pipeline(context, cluster, path, int(posixpath.basename(previous_version or "0")))
    return path


@accept_options(Scope.DATA)
def interactions(data: Sources, *, out: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
    """Analyzes which pairs of columns interact, by training an FM and GBFM with each selector on the same split.

    It pushes nothing, and ignores any version in `out`.

    Args:
        data: A file, a directory or a DataFrame, or a list of them.
        out: A local directory for the report `interactions.html` and the results `interactions.json`.
        **options: The options of `train` that describe the data, such as `label="click"`.

    Returns:
        The content of `interactions.json`.

    Raises:
        InputError: If the data or an option is invalid, or GBFM does not accept the columns.
        Diverged: If the loss diverges.
        TypeError: If a keyword is not an option.
    """
    with open_run_context(data, out, {**options, "model": "gbfm"}, use_previous_version=False) as context:
        from fmzoo.analysis.interactions import analyze_interactions
        from fmzoo.analysis.reports.interactions_report import render_interactions_report
        from fmzoo.models.gbfm.trainer import fit_boosted_model
        from fmzoo.pipeline.local_runner import encode_locally

        config, (output_directory, _) = context.config, context.get_directories()
        with encode_locally(context) as dataset:
            fm = dataset.train_model(ModelConfig("fm")).model
            shortlist, greedy = (
                fit_boosted_model(replace(config.model, selector=name), dataset.inputs)
                for name in ("shortlist", "greedy")
            )
            results = analyze_interactions(
                fm, shortlist, greedy, *dataset.inputs.loaded_splits, dataset.transform, config.training.seed
            )
        results_json = json.dumps(results, indent=1, ensure_ascii=False)
        (output_directory / INTERACTIONS_RESULTS_FILE).write_text(results_json, encoding="utf-8")
        (output_directory / INTERACTIONS_REPORT_FILE).write_text(render_interactions_report(results), encoding="utf-8")
    return results


def find_best_model(comparison: "pd.DataFrame") -> str:
    """Returns the first name in the result of `compare` that is a model's, and not the baseline's."""
    return next(filter(find_model_spec, comparison.index))


def _train_and_benchmark(config: ModelConfig, dataset: "EncodedDataset") -> dict[str, Any] | None:
    """Returns one model's row of `compare`, or None if its loss diverges."""
    from fmzoo.analysis.comparison import benchmark_model

    print(f"Training {config.name}", file=sys.stderr, flush=True)
    gc.collect()  # The previous model has reference cycles, which keep its embedding table in memory.
    start_time = time.perf_counter()
    try:
        model = dataset.train_model(config).model
    except Diverged as error:
        print(f"{config.name} is left out: {error}", file=sys.stderr)
        return None
    seconds = time.perf_counter() - start_time
    return benchmark_model(model, dataset.inputs, dataset.prediction_ranges, seconds=seconds)


def _validate_cluster_uri(option: str, location: Location) -> str:
    """Returns the URI `location` without a trailing slash, or raises an `InputError` if it is a local path."""
    validate_uri(location)
    if not is_remote(location):
        raise InputError(
            f"{format_option(option)} must be a minio://, s3:// or gs:// URI, because a cluster's steps share no disk; "
            f"got {quote_value(location)}"
        )
    return normalize_location(location)


def _parse_accelerator(accelerator: str) -> tuple[str, int]:
    """Returns the type and the count in `TYPE` or `TYPE:COUNT`."""
    accelerator_type, _, count = accelerator.partition(":")
    count = count or "1"
    if not (accelerator_type and count.isdecimal() and int(count)):
        raise InputError(
            f"{format_option('accelerator')} must be like NVIDIA_TESLA_T4 or nvidia.com/gpu:2, "
            f"not {quote_value(accelerator)}"
        )
    return accelerator_type, int(count)
