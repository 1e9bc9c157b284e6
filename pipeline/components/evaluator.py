"""Evaluator: scores the validation split with the candidate model and the last pushed one, and applies the gate.

TFX's standard executor cannot read Parquet. The metrics are also written in its format, for TFMA.
"""

import json
import posixpath
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import pandas as pd
import tensorflow as tf
from tensorflow_metadata.proto.v0.statistics_pb2 import DatasetFeatureStatisticsList
from tensorflow_model_analysis.proto import metrics_for_slice_pb2
from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types.standard_artifacts import Examples, ExampleStatistics, Model, ModelBlessing, ModelEvaluation

from fmzoo.analysis import data_validation
from fmzoo.analysis.example_lists import list_example_recommendations
from fmzoo.analysis.metrics import combine_label_metrics
from fmzoo.analysis.oov import OovCounter
from fmzoo.core import filesystem
from fmzoo.pipeline.compatibility import describe_column_changes, validate_schema_compatibility
from fmzoo.pipeline.config import Config
from fmzoo.pipeline.examples import SIDE_TABLE_WARNINGS, TRAIN, count_catalog_rows, get_split_uri
from fmzoo.pipeline.label_evaluation import ModelEvaluator
from fmzoo.pipeline.validation_overlap import REMOVED_ROW_COUNT
from fmzoo.serving.metadata import RunRecord, format_evaluation_files
from fmzoo.serving.saved_model import SavedModel
from fmzoo.serving.validation_result import ValidationResult
from fmzoo.serving.versions import find_latest_version

FINDINGS_FILE = "findings.json"
MAX_LISTED_OOV_VALUES = 5


@component
def Evaluator(
    examples: InputArtifact[Examples],
    model: InputArtifact[Model],
    statistics: InputArtifact[ExampleStatistics],
    evaluation: OutputArtifact[ModelEvaluation],
    blessing: OutputArtifact[ModelBlessing],
    config: Parameter[str],
    compare_with: Parameter[str] = "",
    force: Parameter[int] = 0,
    stamp: Parameter[str] = "",
    reset: Parameter[int] = 0,
    replacing: Parameter[int] = -1,
    sources: Parameter[str] = "[]",
) -> None:
    """Computes the validation metrics, checks the data for drift and label leakage, and blesses the model or not.

    Args:
        examples: The splits `train` and `eval`.
        model: The candidate, from the Trainer.
        statistics: StatisticsGen's output, for drift detection.
        evaluation: It gets the metrics, the curves and the warnings.
        blessing: It gets the gate's result, and the metadata files that the Pusher adds to the version.
        config: A `Config` as JSON, with the sections `data`, `reading` and `gate`.
        compare_with: A serving directory, whose latest version is the baseline. Kubeflow has no Resolver to find it.
        force: 1 to bless the model even if it fails the gate.
        stamp: A cache key. A new value makes TFX run the component again.
        reset: 1 to skip the comparison with the baseline.
        replacing: A version number, or 0 for no version: `force` and `reset` apply only while it is the latest. With
            -1 they always apply.
        sources: The files and directories of the training data as JSON, which the version records.

    Raises:
        Diverged: If a score is not finite.
        InputError: If the baseline's schema is incompatible.
    """
    parsed_config = Config.model_validate_json(config)
    schema, reading = parsed_config.data, parsed_config.reading
    baseline_version = find_latest_version(compare_with) if compare_with else None
    if replacing not in (-1, int(posixpath.basename(baseline_version or "0"))):
        force = reset = 0
    profile = _read_training_profile(statistics)
    with ExitStack() as stack:
        evaluator = ModelEvaluator(stack.enter_context(filesystem.download_to_temporary_path(model.uri)), examples)
        pushed_model, warnings, accepted_leaks = None, [], set[str]()
        if baseline_version and not reset:
            pushed_model = SavedModel(stack.enter_context(filesystem.download_to_temporary_path(baseline_version)))
            validate_schema_compatibility(pushed_model.schema, schema, baseline_version)
            warnings = describe_column_changes(pushed_model.schema, schema)
            if baseline_profile := pushed_model.metadata.read_profile():
                warnings += data_validation.detect_drift(baseline_profile, profile, schema)
            accepted_leaks = set(pushed_model.metadata.read_run_record().accepted_leaks)
        labels = {
            name: evaluator.evaluate_label(index, pushed_model, parsed_config.gate, accepted_leaks, force=bool(force))
            for index, name in enumerate(schema.label_names)
        }
        recommendations = list_example_recommendations(evaluator.export, evaluator.catalog)

    split, leaks = labels[schema.label].split, dict.fromkeys(name for label in labels.values() for name in label.leaks)
    warnings += [*split.warnings, *json.loads(examples.get_string_custom_property(SIDE_TABLE_WARNINGS) or "[]")]
    warnings += [
        data_validation.describe_leak(name, is_accepted=bool(force) or name in accepted_leaks) for name in leaks
    ]
    if removed_count := examples.get_int_custom_property(REMOVED_ROW_COUNT):
        warnings.append(f"{removed_count:,} validation rows are duplicates of training rows, and were left out")
    validation_result = ValidationResult.from_labels({name: label.result for name, label in labels.items()})

    findings: dict[str, Any] = {
        "metrics": combine_label_metrics({name: label.findings["metrics"] for name, label in labels.items()}),
        "labels": {name: label.findings for name, label in labels.items()},
        "recommendations": recommendations,
        "warnings": warnings,
        "anomalies": _count_anomalies(split.oov_counter, split.sample),
        "blank": {name: column["blank"] for name, column in profile["columns"].items()},
    }
    filesystem.write_file(json.dumps(findings), evaluation.uri, FINDINGS_FILE)
    _write_tfma_metrics(findings["metrics"], evaluation.uri)
    run_record = RunRecord(
        joins=tuple(replace(table, encoding=table.encoding or reading.encoding) for table in reading.join),
        accepted_leaks=tuple(sorted({*accepted_leaks, *(leaks if len(schema.columns) > 1 else ())})),
        oov_counts=split.oov_counter.counts,
        oov_row_count=split.oov_counter.row_count,
        sources=tuple(json.loads(sources)),
        row_count=count_catalog_rows(examples),
        metrics=findings["metrics"],
    )
    held_out_scores = [label.held_out_scores for label in labels.values()]
    for name, content in format_evaluation_files(profile, validation_result, run_record, held_out_scores).items():
        filesystem.write_file(content, blessing.uri, name)
    filesystem.write_file("", blessing.uri, "BLESSED" if validation_result.passed else "NOT_BLESSED")
    blessing.set_int_custom_property("blessed", int(validation_result.passed))


def _read_training_profile(statistics: ExampleStatistics) -> dict[str, Any]:
    """Returns the summary of the training split's statistics, which a version stores for drift detection."""
    content = filesystem.read_bytes(get_split_uri(statistics, TRAIN), "FeatureStats.pb")
    return data_validation.summarize_statistics(DatasetFeatureStatisticsList.FromString(content).datasets[0])


def _count_anomalies(oov_counter: OovCounter, sample: pd.DataFrame) -> dict[str, Any]:
    """Counts each column's out-of-vocabulary values in the validation split, and its missing values in `sample`."""
    return {
        "oov_row_count": oov_counter.row_count,
        "oov_counts": oov_counter.counts,
        "oov_values": {name: values.most_common(MAX_LISTED_OOV_VALUES) for name, values in oov_counter.values.items()},
        "missing_row_count": len(sample),
        "missing_counts": sample.isna().sum().to_dict(),
    }


def _write_tfma_metrics(metrics: dict[str, Any], directory: str) -> None:
    """Writes `metrics` as the overall slice, in the format of TensorFlow Model Analysis."""
    overall_slice = metrics_for_slice_pb2.MetricsForSlice(slice_key={})
    [flat_metrics] = pd.json_normalize(metrics, sep="/").to_dict("records")
    for name, value in flat_metrics.items():
        overall_slice.metric_keys_and_values.add(key={"name": name}, value={"double_value": {"value": value}})
    with (
        filesystem.upload_on_exit(directory) as local_directory,
        tf.io.TFRecordWriter(str(local_directory / "metrics-00000-of-00001.tfrecord")) as writer,
    ):
        writer.write(overall_slice.SerializeToString())
