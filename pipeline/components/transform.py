"""Transform: fits the `preprocessing_fn` to the training split with TensorFlow Transform on Beam.

TFX's standard executor takes its input types from the TFX schema, which has no float64, and integer ids need that.
"""

import json
import math
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import tensorflow_transform.beam as tft_beam
from tensorflow_metadata.proto.v0.schema_pb2 import TensorRepresentation
from tfx.dsl.component.experimental.annotations import (
    BeamComponentParameter,
    InputArtifact,
    OutputArtifact,
    Parameter,
)
from tfx.dsl.component.experimental.decorators import component
from tfx.types.standard_artifacts import Examples, Schema, TransformGraph
from tfx_bsl.tfxio.tensor_adapter import TensorAdapterConfig

from fmzoo.core import filesystem
from fmzoo.core.object_stores import is_remote
from fmzoo.core.schema import Column, FeatureSchema
from fmzoo.pipeline import warm_start
from fmzoo.pipeline.beam_options import LOCAL_RUNNER_ARG
from fmzoo.pipeline.config import Config
from fmzoo.pipeline.examples import TRAIN, RowGroupRef, list_catalog_splits, list_split_row_groups
from fmzoo.serving.versions import find_latest_version
from fmzoo.transform.graph import group_columns_into_blocks
from fmzoo.transform.preprocessing import preprocessing_fn
from fmzoo.transform.remote_analysis import RemoteAnalysis

SCRATCH_DIRECTORY = ".scratch"


@component(use_beam=True)
def Transform(
    examples: InputArtifact[Examples],
    transform_graph: OutputArtifact[TransformGraph],
    config: Parameter[str],
    schema: InputArtifact[Schema] = None,
    warm_start_from: Parameter[str] = "",
    stamp: Parameter[str] = "",
    beam_pipeline: BeamComponentParameter[beam.Pipeline] = None,
) -> None:
    """Computes the vocabulary and the bucket boundaries, and writes the graph that encodes raw columns.

    Args:
        examples: Only the split `train` is read, except in retrieval and under a time split, where the held-out rows
            have ids that the export needs.
        transform_graph: The output artifact. If it has a URI, and not a path, the workers need no shared disk.
        config: A `Config` as JSON, with the section `data`, and `model` for a warm start.
        schema: Only recorded for lineage. The types come from `config`, so that a missing value changes none.
        warm_start_from: A serving directory, whose latest version's vocabulary and bucket boundaries are inherited.
        stamp: A cache key. A new value makes TFX run the component again.
        beam_pipeline: TFX supplies it.
    """
    parsed_config = Config.model_validate_json(config)
    feature_schema, scratch_uri = parsed_config.data, f"{transform_graph.uri}/{SCRATCH_DIRECTORY}"
    version = find_latest_version(warm_start_from) if warm_start_from else None
    encoding = warm_start.read_warm_start_encoding(version, parsed_config) if version else None
    if encoding and encoding.vocabulary_path:  # The workers may not reach the serving directory.
        filesystem.copy_file(encoding.vocabulary_path, vocabulary_path := f"{scratch_uri}/previous_vocabulary")
        encoding = encoding._replace(vocabulary_path=vocabulary_path)
    splits = list_catalog_splits(examples) if feature_schema.time or not feature_schema.has_labels else [TRAIN]
    row_groups = [row_group for split in splits for row_group in list_split_row_groups(examples, split)]
    adapter_config = _build_tensor_adapter_config(feature_schema)
    if is_remote(transform_graph.uri):
        analysis = RemoteAnalysis(feature_schema, adapter_config, scratch_uri, encoding)
        with beam_pipeline as pipeline:
            _read_row_groups(pipeline, row_groups, feature_schema) | analysis
        # TensorFlow Transform then only writes the graph, in this process.
        beam_pipeline, row_groups, encoding = beam.Pipeline(argv=[LOCAL_RUNNER_ARG]), [], analysis.read_encoding()
    with filesystem.upload_on_exit(transform_graph.uri) as directory:
        temporary_directory = str(directory / SCRATCH_DIRECTORY)
        with beam_pipeline as pipeline, tft_beam.Context(temp_dir=temporary_directory, force_tf_compat_v1=False):
            (
                (_read_row_groups(pipeline, row_groups, feature_schema), adapter_config)
                | tft_beam.AnalyzeDataset(partial(preprocessing_fn, schema=feature_schema, warm_start=encoding))
                | tft_beam.WriteTransformFn(str(directory))
            )
        filesystem.delete_path(temporary_directory)
    filesystem.delete_path(scratch_uri)
    filesystem.write_file(json.dumps(version), transform_graph.uri, warm_start.WARM_START_FILE)


class _LazyBatch:
    """A proxy for the record batch of a row group, which is read on first use and is pickled without its data.

    Beam's local runner keeps every element between two stages in memory, which here would be the entire split.
    """

    def __init__(self, row_group_ref: RowGroupRef, schema: FeatureSchema) -> None:
        self.row_group_ref, self.feature_schema = row_group_ref, schema

    def __reduce__(self) -> tuple[type, tuple[RowGroupRef, FeatureSchema]]:
        return _LazyBatch, (self.row_group_ref, self.feature_schema)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch, name)

    def __len__(self) -> int:
        return len(self._batch)

    @cached_property
    def _batch(self) -> pa.RecordBatch:
        [batch] = self.row_group_ref.read_batches(self.feature_schema)
        return _pack_blocks(batch, self.feature_schema)


def _read_row_groups(pipeline: beam.Pipeline, row_groups: list[RowGroupRef], schema: FeatureSchema) -> beam.PCollection:
    return pipeline | beam.Create(row_groups) | beam.FlatMap(_read_packed_batches, schema)


def _read_packed_batches(row_group_ref: RowGroupRef, schema: FeatureSchema) -> Iterator[Any]:
    """Yields the packed batches of `row_group_ref`: lazily for Parquet, and eagerly for `tf.Example` records."""
    if row_group_ref.row_group is None:
        yield from (_pack_blocks(batch, schema) for batch in row_group_ref.read_batches(schema))
    else:
        yield _LazyBatch(row_group_ref, schema)


def _get_arrow_type(block: list[Column]) -> pa.DataType:
    return pa.large_binary() if block[0].serving_dtype == "string" else pa.type_for_alias(block[0].serving_dtype)


def _pack_blocks(batch: pa.RecordBatch, schema: FeatureSchema) -> pa.RecordBatch:
    """Packs each block of columns into one list column, with "" or NaN for a missing value."""

    def pack_block(block: list[Column]) -> pa.ListArray:
        arrow_type, row_count, width = _get_arrow_type(block), len(batch), len(block)
        values = pa.concat_arrays([batch[column.name].cast(arrow_type) for column in block])
        values = values.fill_null(b"" if block[0].serving_dtype == "string" else math.nan)
        row_major_indices = np.arange(len(values)).reshape(width, row_count).T.ravel()
        return pa.ListArray.from_arrays(
            np.arange(row_count + 1, dtype=np.int32) * width, values.take(row_major_indices)
        )

    return pa.RecordBatch.from_pydict(
        {key: pack_block(block) for key, block in group_columns_into_blocks(schema).items()}
    )


def _build_tensor_adapter_config(schema: FeatureSchema) -> TensorAdapterConfig:
    """Describes each block as a dense tensor of the shape `(rows, columns of the block)`."""
    blocks = group_columns_into_blocks(schema).items()
    return TensorAdapterConfig(
        pa.schema({key: pa.list_(_get_arrow_type(block)) for key, block in blocks}),
        {
            key: TensorRepresentation(dense_tensor={"column_name": key, "shape": {"dim": [{"size": len(block)}]}})
            for key, block in blocks
        },
    )
