"""`SavedModel`: loads one exported version, and runs its signatures."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import saved_model_pb2

from fmzoo.core.errors import InputError
from fmzoo.core.schema import FeatureSchema
from fmzoo.core.tasks import get_task
from fmzoo.serving import format_1, signature_names
from fmzoo.serving.metadata import ModelMetadata
from fmzoo.serving.tensors import get_request_shape, make_missing_input, make_missing_inputs
from fmzoo.tables.batching import concatenate_outputs, map_batches_in_parallel, to_arrays

SCORING_BATCH_SIZE = 4096  # The activations of a batch of this size fit in the CPU cache.


class SavedModel:
    """An exported version, loaded as TF Serving loads it: into a session, whose tensors the signatures name.

    Args:
        directory: The version's directory.
        warm_up_signatures: The signatures to run once now, since a first run is slow. By default, that of `predict`.

    Attributes:
        version: The number in the directory's name, or 1 if its name is not a number.
        signatures: Each signature's `SignatureDef`, by name.

    Raises:
        InputError: If a file is missing or corrupt, or was written by a later release.
    """

    def __init__(self, directory: Path, warm_up_signatures: Sequence[str] | None = None) -> None:
        self.directory = directory
        self.version = int(directory.name) if directory.name.isdecimal() else 1
        self.metadata = ModelMetadata(directory)
        self.schema = self.metadata.schema
        self._session = tf.compat.v1.Session(graph=tf.Graph())
        try:
            self.signatures = _read_signature_defs(directory)
            with self._session.graph.as_default():
                with tf.name_scope("inputs"):
                    input_map = self._build_input_map()
                tf.compat.v1.saved_model.load(
                    self._session, [tf.saved_model.SERVING], str(directory), input_map=input_map
                )
            format_1.validate_vocabulary_size(self.metadata)
            self._predict_signature_name = (
                signature_names.DIAGNOSE if signature_names.DIAGNOSE in self.signatures else signature_names.DEFAULT
            )
            for name in self.signatures.keys() & (warm_up_signatures or [self._predict_signature_name]):
                self.run(make_missing_inputs(self.signatures[name]), name)
        except (OSError, RuntimeError, ValueError, DecodeError, tf.errors.OpError) as error:
            raise InputError(
                f"{directory} is corrupt: it is damaged or incomplete; copy the entire model directory"
            ) from error

    def run(self, inputs: Mapping[str, Any], signature_name: str = signature_names.DEFAULT) -> dict[str, np.ndarray]:
        """Runs a signature on `inputs`, arrays by name, and returns its outputs. An omitted input is all missing."""
        signature_def, shape = self.signatures[signature_name], get_request_shape(inputs)
        omitted_names = set(signature_def.inputs) - set(inputs)
        inputs = {name: make_missing_input(signature_def.inputs[name], shape) for name in omitted_names} | dict(inputs)
        feeds = self._build_feeds({signature_def.inputs[name].name: values for name, values in inputs.items()})
        return self._session.run({name: tensor.name for name, tensor in signature_def.outputs.items()}, feeds)

    def run_in_batches(
        self, batch: pa.RecordBatch, signature_name: str = signature_names.DEFAULT, batch_size: int = SCORING_BATCH_SIZE
    ) -> Iterator[dict[str, np.ndarray]]:
        """Yields a signature's outputs for each slice of `batch_size` rows of `batch`."""
        starts = range(0, len(batch), batch_size)
        return (self._run_record_batch(batch.slice(start, batch_size), signature_name) for start in starts)

    def predict(self, batch: pa.RecordBatch) -> dict[str, np.ndarray]:
        """Returns the predictions and the scores for `batch`, and `unknown` if the version has `diagnose`."""
        run_slice = partial(self._run_record_batch, signature_name=self._predict_signature_name)
        slice_outputs = map_batches_in_parallel(run_slice, batch, SCORING_BATCH_SIZE)
        return {
            name: concatenate_outputs([outputs[name] for outputs in slice_outputs])
            for name in self.signatures[self._predict_signature_name].outputs
        }

    def select_scores(self, outputs: Mapping[str, np.ndarray], schema: FeatureSchema) -> np.ndarray:
        """Returns the one of `outputs` that the metrics of `schema.label` take: the logits, or a clipped prediction."""
        return outputs[self.schema.get_output_key(get_task(schema.task).metric_input, schema.label)]

    def run_tower(self, batch: pa.RecordBatch, signature_name: str) -> np.ndarray:
        """Returns a tower's vectors for `batch`, after `append_offsets`: a user's times an item's is the logit."""
        outputs = list(self.run_in_batches(batch, signature_name))
        offsets, vectors = (np.concatenate([output[key] for output in outputs]) for key in ("offset", "vector"))
        return append_offsets(vectors, offsets, is_query=signature_name == signature_names.QUERY_TOWER)

    def _run_record_batch(self, batch: pa.RecordBatch, signature_name: str) -> dict[str, np.ndarray]:
        # The previous version may be scored on rows that lack a column which the new one ignores.
        available_names = set(self.signatures[signature_name].inputs) & set(batch.schema.names)
        columns = [column for column in self.schema.columns if column.name in available_names]
        return self.run(to_arrays(batch, columns), signature_name)

    def _build_input_map(self) -> dict[str, tf.Tensor]:
        """Returns the tensors that replace the graph's placeholders, by placeholder name. A hook for subclasses."""
        return {}

    def _build_feeds(self, inputs: Mapping[str, Any]) -> Mapping[Any, Any]:
        """Returns the session's `feed_dict` for `inputs`, keyed by placeholder name. A hook for subclasses."""
        return inputs


def append_offsets(vectors: np.ndarray, offsets: np.ndarray, *, is_query: bool) -> np.ndarray:
    """Returns `[vector, 1, offset]` for each row of the context's tower, or `[vector, offset, 1]` for the item's."""
    ones = np.ones_like(offsets)
    return np.column_stack([vectors, *((ones, offsets) if is_query else (offsets, ones))])


def _read_signature_defs(directory: Path) -> dict[str, Any]:
    """Returns copies of the `SignatureDef`s in `saved_model.pb`, so that the rest of the graph can be freed."""
    [meta_graph] = saved_model_pb2.SavedModel.FromString((directory / "saved_model.pb").read_bytes()).meta_graphs
    return {name: copy.deepcopy(signature_def) for name, signature_def in meta_graph.signature_def.items()}
