"""Trainer: encodes the examples once, trains the model on them from disk, and exports it."""

import json
import posixpath
import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types import standard_artifacts
from tfx.types.standard_artifacts import Examples, Model, ModelRun
from tfx.utils import path_utils

from fmzoo.core import filesystem
from fmzoo.models.training.hardware import find_strategy, is_chief
from fmzoo.pipeline import warm_start
from fmzoo.pipeline.catalog import CATALOG_DIRECTORY
from fmzoo.pipeline.config import Config
from fmzoo.pipeline.encoded_dataset import EncodedDataset, encode_examples
from fmzoo.pipeline.examples import EVAL, IS_HELD_OUT, TRAIN
from fmzoo.pipeline.label_evaluation import TRAINED_ROWS_FILE, VALIDATED_MODEL_DIRECTORY
from fmzoo.pipeline.trained_rows import TrainedRows
from fmzoo.serving.export import export_saved_model
from fmzoo.serving.metadata import (
    ModelMetadata,
    PredictionRanges,
    write_last_time,
    write_training_metadata,
    write_vector_moments,
)
from fmzoo.serving.signature_names import CANDIDATE_TOWER, DIAGNOSE, QUERY_TOWER
from fmzoo.transform.graph import TransformGraph

KERAS_FILE = "model.keras"
FIT_FILE, TENSORBOARD_DIRECTORY = "fit.json", "tensorboard"
# Those that the Evaluator calls, by whether the task has labels.
VALIDATION_SIGNATURES = {True: [DIAGNOSE], False: [DIAGNOSE, QUERY_TOWER, CANDIDATE_TOWER]}
MIN_REFIT_FRACTION = 0.05


@component
def Trainer(
    examples: InputArtifact[Examples],
    transform_graph: InputArtifact[standard_artifacts.TransformGraph],
    model: OutputArtifact[Model],
    model_run: OutputArtifact[ModelRun],
    config: Parameter[str],
    stamp: Parameter[str] = "",
) -> None:
    """Trains and exports the model, with a warm start if Transform made one. Of several workers, only the chief writes.

    Args:
        examples: The splits `train` and `eval`.
        transform_graph: Transform's output.
        model: It gets the SavedModel, the Keras model, the catalog and the training rows' split hashes. After a
            refit, it also gets the SavedModel from before.
        model_run: It gets the fit report and the TensorBoard logs.
        config: A `Config` as JSON, with the sections `data`, `model` and `training`.
        stamp: A cache key. A new value makes TFX run the component again.
    """
    parsed_config = Config.model_validate_json(config)
    find_strategy()
    with ExitStack() as stack:
        graph_directory = stack.enter_context(filesystem.download_to_temporary_path(transform_graph.uri))
        transform = TransformGraph(graph_directory, parsed_config.data)
        version_uri = warm_start.read_warm_start_version(graph_directory)
        local_version = stack.enter_context(filesystem.download_to_temporary_path(version_uri)) if version_uri else None
        log_uri = model_run.uri if is_chief() else stack.enter_context(tempfile.TemporaryDirectory())
        log_directory = stack.enter_context(filesystem.upload_on_exit(log_uri))
        model_config = parsed_config.model
        stores_codes = model_config.spec.accepts_target_statistics and model_config.target_statistics is not False
        dataset = stack.enter_context(
            encode_examples(examples, transform, parsed_config.training, log_directory, local_version, stores_codes)
        )
        validated = dataset.train_model(model_config, log_dir=posixpath.join(log_directory, TENSORBOARD_DIRECTORY))
        should_refit = _should_refit(parsed_config, dataset)
        refit = dataset.refit_model(model_config, validated) if should_refit else None
        result, catalog = refit or (validated, dataset.catalog)
        if not is_chief():
            return
        model_directory = stack.enter_context(filesystem.upload_on_exit(model.uri))
        export_directory = Path(path_utils.serving_model_dir(str(model_directory)))
        trained_rows, prediction_ranges = _merge_training_history(dataset, local_version)
        refit_line = "rejected, since it fits the validation rows worse"
        dataset.value_scales.fold_into(validated.model)
        if refit:
            dataset.value_scales.fold_into(result.model)
            export_saved_model(
                validated.model,
                dataset.validation_transform,
                model_directory / VALIDATED_MODEL_DIRECTORY,
                prediction_ranges,
                selected_signatures=VALIDATION_SIGNATURES[parsed_config.data.has_labels],
            )
            trained_rows = trained_rows.add_hashes(dataset.split_rows[EVAL].split_hashes)
            refit_line = f"trained again on all {result.report.summary['rows']:,} rows; the metrics are from before"
        export_saved_model(
            result.model,
            transform if refit else dataset.validation_transform,
            export_directory,
            prediction_ranges,
            None if parsed_config.data.weights_only else catalog,
        )
        if dataset.catalog.directory.exists():
            shutil.copytree(dataset.catalog.directory, model_directory / CATALOG_DIRECTORY)
        write_training_metadata(
            export_directory,
            model_config.fill_defaults(),
            transform.bucket_boundaries,
            trained_rows.split_hashes,
            result.optimizer_state,
        )
        write_vector_moments(export_directory, transform.vector_moments)
        write_last_time(export_directory, dataset.find_last_training_time())
        np.save(model_directory / TRAINED_ROWS_FILE, dataset.split_rows[TRAIN].split_hashes)
        (model_directory / warm_start.WARM_START_FILE).write_text(json.dumps(version_uri))
        result.model.save(model_directory / KERAS_FILE)
        report = replace(
            validated.report,
            summary=validated.report.summary | {"refit": bool(refit)},
            details=validated.report.details | {"Refit": [refit_line] * should_refit},
        )
        (log_directory / FIT_FILE).write_text(json.dumps(asdict(report)))


def _should_refit(config: Config, dataset: EncodedDataset) -> bool:
    """By default, whether the rows held out of the training files are the newest, or are enough to matter."""
    if config.training.refit is not None:
        return config.training.refit
    is_large_holdout = len(dataset.inputs.valid) >= MIN_REFIT_FRACTION * len(dataset.inputs.train)
    return (
        bool(dataset.examples.get_int_custom_property(IS_HELD_OUT))
        and not config.model.spec.learns_architecture
        # A random split holds the same rows out again, and the next warm start could not validate on them.
        and (bool(config.data.time) or (is_large_holdout and not dataset.warm_start_version))
    )


def _merge_training_history(
    dataset: EncodedDataset, warm_start_version: Path | None
) -> tuple[TrainedRows, PredictionRanges]:
    """Returns the split hashes and the rating scales of all training rows, including those of `warm_start_version`."""
    trained_rows, prediction_ranges = dataset.split_rows[TRAIN], dataset.prediction_ranges
    if warm_start_version:
        metadata = ModelMetadata(warm_start_version)
        trained_rows = trained_rows.add_hashes(metadata.read_split_hashes())
        for label in prediction_ranges.keys() & metadata.prediction_ranges.keys():
            # A small increment may lack the ends of the scale.
            limits = [*prediction_ranges[label], *metadata.prediction_ranges[label]]
            prediction_ranges[label] = min(limits), max(limits)
    return trained_rows, prediction_ranges
