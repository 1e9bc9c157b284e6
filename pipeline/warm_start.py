"""Warm start: maps a pushed version's weights and optimizer state onto this run's vocabulary."""

import json
from pathlib import Path

import numpy as np

from fmzoo.core import filesystem
from fmzoo.core.objective import Objective
from fmzoo.models import FieldModel
from fmzoo.models.layers.statistics import FeatureSelection, TargetStatistics
from fmzoo.models.training.state import OptimizerState
from fmzoo.pipeline.compatibility import validate_warm_start
from fmzoo.pipeline.config import Config
from fmzoo.serving.metadata import ModelMetadata
from fmzoo.serving.tensorflow_compat import read_saved_weights
from fmzoo.transform import vocabulary
from fmzoo.transform.graph import TransformGraph
from fmzoo.transform.preprocessing import WarmStartEncoding

# In the artifacts of Transform and Trainer: the path of the version that they continue from, or null.
WARM_START_FILE = "warm_start.json"
VOCABULARY_ASSET = f"assets/{vocabulary.FILE_NAME}"


def read_warm_start_encoding(version: str, config: Config) -> WarmStartEncoding:
    """Returns the vocabulary and bucket boundaries of `version`, if `config` passes `validate_warm_start`."""
    with filesystem.download_to_temporary_path(version) as directory:
        validate_warm_start(metadata := ModelMetadata(directory), config)
        vocabulary_path = f"{version}/{VOCABULARY_ASSET}" if (directory / VOCABULARY_ASSET).exists() else None
        return WarmStartEncoding(vocabulary_path, metadata.read_bucket_boundaries(), metadata.read_vector_moments())


def read_warm_start_version(directory: Path) -> str | None:
    """Returns the version that the artifact in `directory` continues from, or None for a cold start."""
    return json.loads((directory / WARM_START_FILE).read_text()) if (directory / WARM_START_FILE).exists() else None


def read_embedding_dim(version: Path) -> int:
    """Returns the dimension of a version whose first weight is its embedding table, as in a two-tower model."""
    return next(read_saved_weights(version, 1)).shape[1] - 1


def read_feature_selection(version: Path) -> FeatureSelection | None:
    """Returns the crosses and the fields of `version`, if it has target statistics."""
    config = ModelMetadata(version).read_feature_selection()
    return FeatureSelection.from_config(config) if config else None


def read_target_statistics(version: Path) -> TargetStatistics | None:
    """Returns the layer of target statistics of `version`, if it has one."""
    if not (selection := read_feature_selection(version)):
        return None
    keys = next(read_saved_weights(version, 1, "statistics"))
    layer = selection.build_layer(len(keys), Objective.from_task(**ModelMetadata(version).schema.task_arguments))
    layer.set_weights(list(read_saved_weights(version, len(layer.weights), "statistics")))
    return layer


def match_embedding_rows(version: Path, transform: TransformGraph) -> tuple[np.ndarray, int]:
    """Returns each embedding row's index in `version`, or -1 for a new token, and that version's vocabulary size."""
    previous_keys, new_keys = (
        vocabulary.parse_vocabulary(vocabulary.read_vocabulary_file(path))["key"].to_numpy()
        for path in (version / VOCABULARY_ASSET, transform.vocabulary_path)
    )
    # The reserved rows, the buckets and the vocabulary's header keep their indices.
    first_token_index = transform.vocabulary_size - len(new_keys)
    source_indices = np.concatenate([np.arange(first_token_index), np.full(len(new_keys), -1)])
    _, previous_lines, new_lines = np.intersect1d(previous_keys, new_keys, assume_unique=True, return_indices=True)
    source_indices[first_token_index + new_lines] = first_token_index + previous_lines
    return source_indices, first_token_index + len(previous_keys)


def restore_warm_start_weights(
    version: Path, model: FieldModel, transform: TransformGraph, scales: np.ndarray
) -> OptimizerState:
    """Loads the weights of `version` into `model`, and returns the optimizer state with its rows in the new order.

    Args:
        version: The local directory of a pushed version.
        model: It has the same architecture. An embedding is matched by its token's key, and that of a new token keeps
            its initial value.
        transform: The graph with this run's vocabulary.
        scales: `ValueScales.scales`. Training divides the values by them, so restored embeddings are multiplied.
    """
    source_indices, previous_size = match_embedding_rows(version, transform)
    feature_count = model.embedding.rows - transform.vocabulary_size  # The rows of the target statistics.
    source_indices = np.append(source_indices, previous_size + np.arange(feature_count))
    scales = np.pad(scales, (0, feature_count), constant_values=1)
    for weight, value in zip(model.weights, read_saved_weights(version, len(model.weights)), strict=True):
        if weight is model.embedding.table:
            value = np.where(source_indices[:, None] < 0, weight, value[source_indices] * scales[:, None])
        weight.assign(value)
    return ModelMetadata(version).read_optimizer_state().take_rows(source_indices)
