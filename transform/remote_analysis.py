"""Runs the analyzers of `preprocessing_fn` on Beam workers that share only an object store.

TensorFlow Transform passes SavedModels between its workers through TensorFlow's file layer, which cannot open `s3://`.
This job applies the same combiners to the same tensors without a SavedModel, and `preprocessing_fn` takes its results.
"""

import io
from collections.abc import Sequence
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import tensorflow as tf
from tfx_bsl.tfxio.tensor_adapter import TensorAdapter, TensorAdapterConfig

from fmzoo.core import filesystem
from fmzoo.core.schema import BUCKET_COUNT, FeatureSchema
from fmzoo.core.tasks import get_task
from fmzoo.transform import vocabulary
from fmzoo.transform.bucket_analyzer import BoundaryCombiner
from fmzoo.transform.moments_analyzer import MomentsCombiner
from fmzoo.transform.preprocessing import FeatureGroupEncoder, WarmStartEncoding
from fmzoo.transform.vocabulary_analyzer import TokenCountCombiner, count_tokens, write_vocabulary

# The analyzers' names. That of a vector column's moments is its `Column.key`.
TOKENS, NUMBERS = "tokens", "numbers"
ARRAYS_FILE = "arrays.npz"


class RemoteAnalysis(beam.PTransform):
    """Analyzes a collection of record batches, and stores the results for `read_encoding`.

    Args:
        schema: A complete schema.
        adapter_config: It converts a batch to the inputs of `preprocessing_fn`.
        directory: The URI under which the results are stored.
        warm_start: The state to start from, or None. The workers must be able to read its vocabulary.
    """

    def __init__(
        self,
        schema: FeatureSchema,
        adapter_config: TensorAdapterConfig,
        directory: str,
        warm_start: WarmStartEncoding | None,
    ) -> None:
        super().__init__()
        self.schema, self.adapter_config, self.directory = schema, adapter_config, directory
        self.warm_start = warm_start

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        combiners = _build_combiners(self.schema)
        previous_path = self.warm_start.vocabulary_path if self.warm_start else None
        return (
            batches
            | beam.Map(_compute_analyzer_inputs, list(combiners), self.schema, self.adapter_config)
            | beam.CombineGlobally(beam.combiners.TupleCombineFn(*combiners.values())).without_defaults()
            | beam.Map(_write_results, list(combiners), self.schema, self.directory, previous_path)
        )

    def read_encoding(self) -> WarmStartEncoding:
        """Returns the state from which `preprocessing_fn`, given no further rows, builds the graph of these rows."""
        arrays = np.load(io.BytesIO(filesystem.read_bytes(self.directory, ARRAYS_FILE) or b""))
        boundaries = arrays.get(NUMBERS, np.empty((0, BUCKET_COUNT + 1)))
        moments = {field.name: arrays[field.column.key] for field in self.schema.vector_indices}
        if self.warm_start:
            boundaries, moments = self.warm_start.bucket_boundaries, moments | dict(self.warm_start.vector_moments)
        return WarmStartEncoding(f"{self.directory}/{vocabulary.FILE_NAME}", boundaries, moments)


def _build_combiners(schema: FeatureSchema) -> dict[str, beam.CombineFn]:
    """Returns the combiner of each analyzer that `schema` needs, by name."""
    combiners: dict[str, beam.CombineFn] = {
        field.column.key: MomentsCombiner(len(indices)) for field, indices in schema.vector_indices.items()
    }
    if field_count := len(schema.select_fields("whole", "numeric")):
        combiners[NUMBERS] = BoundaryCombiner(field_count, get_task(schema.task).sample_size_factor)
    if len(schema.select_fields("numeric", "vector")) < len(schema.fields):
        combiners[TOKENS] = TokenCountCombiner(schema)
    return combiners


def _compute_analyzer_inputs(
    batch: pa.RecordBatch, names: Sequence[str], schema: FeatureSchema, adapter_config: TensorAdapterConfig
) -> tuple[list[np.ndarray], ...]:
    """Returns the inputs of each of the analyzers `names`."""
    blocks = TensorAdapter(adapter_config).ToBatchTensors(batch)
    encoders = [FeatureGroupEncoder(blocks, group, schema) for group in schema.feature_groups]
    inputs = {
        field.column.key: [encoder.parse_vectors(field)]
        for encoder in encoders
        for field in encoder.select_fields("vector")
    }
    if NUMBERS in names:
        numbers = [encoder.stack_numbers() for encoder in encoders if encoder.select_fields("whole", "numeric")]
        inputs[NUMBERS] = [tf.cast(tf.concat(numbers, 0), tf.float32)]
    if TOKENS in names:
        inputs[TOKENS] = count_tokens(
            [tokens for encoder in encoders for tokens in encoder.token_sets.values()], schema
        )
    return tuple([tensor.numpy() for tensor in inputs[name]] for name in names)


def _write_results(
    results: Sequence[Any], names: Sequence[str], schema: FeatureSchema, directory: str, previous_path: str | None
) -> None:
    results_by_name = dict(zip(names, results, strict=True))
    if TOKENS in names:
        write_vocabulary(results_by_name.pop(TOKENS), directory, schema, previous_path)
    np.savez(file := io.BytesIO(), **results_by_name)
    filesystem.write_file(file.getvalue(), directory, ARRAYS_FILE)
