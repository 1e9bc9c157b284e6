"""`create_pipeline`, which connects the components without running them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow_data_validation as tfdv
from tfx.components import ExampleValidator, SchemaGen, StatisticsGen
from tfx.dsl.components.base.executor_spec import BeamExecutorSpec
from tfx.orchestration.pipeline import Pipeline

from fmzoo.core.object_stores import validate_uri
from fmzoo.core.tasks import get_task
from fmzoo.pipeline.beam_options import LOCAL_RUNNER_ARG, has_remote_workers, resolve_beam_args
from fmzoo.pipeline.components import Evaluator, ExampleGen, Pusher, Reporter, Trainer, Transform
from fmzoo.pipeline.config import Config
from fmzoo.pipeline.examples import EVAL, TRAIN
from fmzoo.pipeline.remote_artifacts import SampleStatisticsExecutor


def create_pipeline(
    config: Config,
    *,
    serving_folder: str,
    train_files: Sequence[str] = (),
    valid_files: Sequence[str] = (),
    example_gen: Any = None,
    warm_start: bool = False,
    reset: bool = False,
    force: bool = False,
    replacing: int | None = None,
    keep_versions: int | None = None,
    beam_args: Sequence[str] = (),
    stamps: Mapping[str, str] | None = None,
    run_directory: str | None = None,
    pipeline_name: str = "fmzoo",
    **options: Any,
) -> Pipeline:
    """Returns the TFX pipeline from ExampleGen to Pusher and Reporter, for any orchestrator.

    Args:
        config: It must declare the task, both classes of a binary label, and the feature type of each column to use.
        serving_folder: The directory to which versions are pushed, and in which the previous version is found.
        train_files: The files and directories of the training data.
        valid_files: Those of the validation data. Without any, validation rows are held out of `train_files`.
        example_gen: A component that replaces the files. Its `examples` hold `tf.Example` records in the splits
            `train` and `eval`.
        warm_start: Whether training continues from the previous version.
        reset: Whether to skip the comparison with the previous version.
        force: Whether to push the model even if it fails the gate.
        replacing: If set, `reset` and `force` apply only while this version number is the latest; 0 means no version.
        keep_versions: If set, a push deletes all but the latest `keep_versions` versions.
        beam_args: Beam's command-line options. Unless they name a runner, the local one is used.
        stamps: Cache keys for `enable_cache`: by component name, a string that changes when the files that it reads do.
        run_directory: Where the highest version number is stored; by default `pipeline_root`, and for "" nowhere.
        pipeline_name: The pipeline's name in ML Metadata.
        **options: Further arguments of TFX's `Pipeline`, such as `pipeline_root`.

    Raises:
        ValueError: If `config` is incomplete.
        InputError: If a path has an unsupported URI scheme, or `beam_args` hold a credential.
    """
    schema = config.data
    has_label_values = schema.task and (not get_task(schema.task).is_binary or (schema.positive and schema.negative))
    if not (has_label_values and schema.columns):
        raise ValueError("`config.data` must give the task, the features, and a binary label's positive and negative")
    if get_task(schema.task).is_multiclass != bool(schema.classes):
        raise ValueError("`config.data` must give the `classes` of a multiclass task, and of no other")
    if not schema.has_labels and len(schema.key_names) < 2:
        raise ValueError("`config.data` must give the `user_key` and the `item_key` of a retrieval task")
    if schema.layout.sequences and schema.features.get(str(schema.item_key)) != "categorical":
        raise ValueError("`config.data` must give a categorical `item_key`, whose vocabulary the sequences share")
    if schema.history and not (schema.user_key and schema.time and example_gen is None):
        raise ValueError("`history` needs the `user_key` and the `time` in `config.data`, and no `example_gen`")
    for uri in [serving_folder, options.get("pipeline_root"), *train_files, *valid_files]:
        validate_uri(uri)
    cache_keys = stamps or {}
    if example_gen is None:
        sources = _serialize_parameter({TRAIN: list(train_files), EVAL: list(valid_files)})
        example_gen = ExampleGen(
            config=_serialize_sections(config, "reading"),
            sources=sources,
            stamp=cache_keys.get("ExampleGen", ""),
            warm_start_from=serving_folder if warm_start and schema.history else "",
        )
    examples = example_gen.outputs["examples"]
    # Sketches, because exact top-k counts would pass every value through Python.
    stats_options = tfdv.StatsOptions(
        experimental_use_sketch_based_topk_uniques=True,
        num_rank_histogram_buckets=100,
        # Each bucket costs 100 loop iterations.
        num_quantiles_histogram_buckets=20 if len(schema.columns) <= 100 else 10,
    )
    statistics_gen = StatisticsGen(examples=example_gen.outputs.get("sample", examples), stats_options=stats_options)
    if "sample" in example_gen.outputs:  # It is too small to be worth a cluster's job.
        statistics_gen.executor_spec = BeamExecutorSpec(SampleStatisticsExecutor)
        statistics_gen.with_beam_pipeline_args([LOCAL_RUNNER_ARG] if has_remote_workers(beam_args) else [])
    statistics = statistics_gen.outputs["statistics"]
    schema_gen = SchemaGen(statistics=statistics, infer_feature_shape=False, exclude_splits=[EVAL])
    validator = ExampleValidator(statistics=statistics, schema=schema_gen.outputs["schema"], exclude_splits=[TRAIN])
    transform = Transform(
        examples=examples,
        schema=schema_gen.outputs["schema"],
        config=_serialize_sections(config, "model") if warm_start else _serialize_sections(config),
        warm_start_from=serving_folder if warm_start else "",
        stamp=cache_keys.get("Transform", ""),
    )
    trainer = Trainer(
        examples=examples,
        transform_graph=transform.outputs["transform_graph"],
        config=_serialize_sections(config, "model", "training"),
        stamp=cache_keys.get("Trainer", ""),
    )
    evaluator = Evaluator(
        examples=examples,
        model=trainer.outputs["model"],
        statistics=statistics,
        config=_serialize_sections(config, "reading", "gate"),
        compare_with=serving_folder,
        reset=int(reset),
        force=int(force),
        replacing=-1 if replacing is None else replacing,
        sources=_serialize_parameter(list(train_files)),
        stamp=cache_keys.get("Evaluator", ""),
    )
    pusher = Pusher(
        model=trainer.outputs["model"],
        model_blessing=evaluator.outputs["blessing"],
        serving_folder=serving_folder,
        run_directory=str(options.get("pipeline_root") or "") if run_directory is None else run_directory,
        keep_versions=keep_versions or 0,
    )
    reporter = Reporter(
        model_run=trainer.outputs["model_run"],
        evaluation=evaluator.outputs["evaluation"],
        blessing=evaluator.outputs["blessing"],
        pushed_model=pusher.outputs["pushed_model"],
        anomalies=validator.outputs["anomalies"],
        config=_serialize_sections(config, "model"),
        seconds="{}",
    )
    components = [example_gen, statistics_gen, schema_gen, validator, transform, trainer, evaluator, pusher, reporter]
    options = {"beam_pipeline_args": resolve_beam_args(beam_args)} | options
    return Pipeline(pipeline_name=pipeline_name, components=components, **options)


def _serialize_sections(config: Config, *sections: str) -> str:
    """Returns `data` and `sections` as JSON. A change to another section then keeps the component's cache valid."""
    return _serialize_parameter(config.model_dump(mode="json", include={"data", *sections}))


def _serialize_parameter(value: Any) -> str:
    """Returns `value` as JSON. Escapes "{{", which only a user's string can hold, as Kubeflow would expand it."""
    return json.dumps(value).replace("{{", "\\u007b\\u007b")
