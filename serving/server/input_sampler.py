"""Counts the missing and the out-of-vocabulary (OOV) values in a sample of the requests, on a background thread."""

import logging
import math
import threading
import time
import weakref
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from prometheus_client import CollectorRegistry, Counter
from tensorflow.core.framework.tensor_pb2 import TensorProto

from fmzoo.core.schema import LIST_SEPARATOR, Column
from fmzoo.serving import signature_names
from fmzoo.serving.server.request_record import Arrays, Inputs, RequestRecord
from fmzoo.serving.server.served_model import ServedModel
from fmzoo.serving.tensors import SerializedTensor, get_request_shape

MAX_QUEUED_REQUESTS, MAX_QUEUED_BYTES = 100, 16 * 2**20
MAX_SAMPLED_ROWS = 256  # Of one request.
DUTY_CYCLE = 0.02  # The fraction of the time in which the thread works, while there are requests in the queue.
MAX_PAUSE_SECONDS = 1.0  # A version's first run of `diagnose` is slow, and would otherwise cause a long pause.
POLL_INTERVAL_SECONDS = 0.1
EXAMPLE_SIGNATURES = (signature_names.EXAMPLES, signature_names.CLASSIFY, signature_names.REGRESS)

logger = logging.getLogger(__name__)


class QueuedRequest(NamedTuple):
    """A request's inputs. Its reference to the model is weak, so that the queue keeps no unloaded version in memory."""

    model_name: str
    model: "weakref.ref[ServedModel]"
    signature_name: str
    inputs: Inputs
    size_bytes: int


class InputSampler:
    """Inspects as many requests as `DUTY_CYCLE` allows, and skips those that arrive while its queue is full.

    Attributes:
        counters: Those of the inspected values, of the missing ones and of the OOV ones, in `registry`.
    """

    def __init__(self, registry: CollectorRegistry) -> None:
        descriptions = {
            "fmzoo_sampled_values": "The input values that were inspected.",
            "fmzoo_missing_values": "The inspected values that were missing.",
            "fmzoo_oov_values": "The inspected values that were out of vocabulary.",
        }
        self.counters = [
            Counter(name, description, ["model", "version", "column"], registry=registry)
            for name, description in descriptions.items()
        ]
        self._queue = deque[QueuedRequest]()

    def offer_request(self, record: RequestRecord) -> None:
        """Queues the inputs of a successful request, unless it has none or the queue is full."""
        if not record.runs or len(self._queue) >= MAX_QUEUED_REQUESTS:
            return
        model, signature_name, inputs, _ = record.runs[0]
        queued_bytes = sum(request.size_bytes for request in self._queue.copy())
        if signature_name != signature_names.SCHEMA and queued_bytes < MAX_QUEUED_BYTES:
            self._queue.append(
                QueuedRequest(record.model, weakref.ref(model), signature_name, inputs, record.size_bytes)
            )

    def poll_queue(self, stop_event: threading.Event) -> None:
        """Inspects the queued requests until `stop_event` is set."""
        pause_seconds = 0.0
        while not stop_event.wait(pause_seconds if self._queue else POLL_INTERVAL_SECONDS):
            if self._queue:
                start_time = time.perf_counter()
                try:
                    self._inspect_request(self._queue.popleft())
                except Exception as error:  # Such as a column that the request's own signature did not evaluate.
                    logger.debug("A request was not inspected: %s", type(error).__name__)
                pause_seconds = min((time.perf_counter() - start_time) * (1 / DUTY_CYCLE - 1), MAX_PAUSE_SECONDS)

    def _inspect_request(self, request: QueuedRequest) -> None:
        if (model := request.model()) is None:
            return
        inputs = _sample_rows(request.inputs)
        if request.signature_name in EXAMPLE_SIGNATURES:
            [serialized_examples] = inputs.values()
            inputs = _parse_examples(serialized_examples, model.schema.table_columns)
        columns = {column.name: inputs[column.name] for column in model.schema.columns if column.name in inputs}
        oov_counts = _count_oov_values(model, columns)
        sampled_counter, missing_counter, oov_counter = self.counters
        for name, values in columns.items():
            labels = request.model_name, model.version, name
            is_missing = ~values.astype(bool) if values.dtype.hasobject else np.isnan(values)
            sampled_counter.labels(*labels).inc(len(values))
            missing_counter.labels(*labels).inc(int(is_missing.sum()))
            if name in oov_counts:
                oov_counter.labels(*labels).inc(oov_counts[name])


def _sample_rows(inputs: Inputs) -> Arrays:
    """Returns up to `MAX_SAMPLED_ROWS` random rows of `inputs`. In `rank`, each candidate is a row."""
    shape = get_request_shape(inputs)
    row_count = math.prod(shape)
    indices = np.random.default_rng().choice(row_count, min(row_count, MAX_SAMPLED_ROWS), replace=False)
    coordinates = np.unravel_index(indices, shape)
    return {name: _decode_tensor(values)[coordinates[: len(values.shape)]] for name, values in inputs.items()}


def _decode_tensor(values: Any) -> np.ndarray:
    return tf.make_ndarray(TensorProto.FromString(values.content)) if isinstance(values, SerializedTensor) else values


def _parse_examples(serialized_examples: np.ndarray, columns: list[Column]) -> Arrays:
    """Converts serialized `tf.Example`s to the inputs of `serving_default`."""

    def read_value(feature: Any, column: Column) -> Any:
        numbers = [*feature.float_list.value, *feature.int64_list.value]
        if column.serving_dtype != "string":
            return numbers[0] if numbers else np.nan
        return LIST_SEPARATOR.encode().join(feature.bytes_list.value or [b"%r" % number for number in numbers])

    rows = [tf.train.Example.FromString(tf.compat.as_bytes(row)).features.feature for row in serialized_examples]
    return {
        column.name: np.array(
            [read_value(row[column.name], column) for row in rows], tf.as_dtype(column.serving_dtype).as_numpy_dtype
        )
        for column in columns
    }


def _count_oov_values(model: ServedModel, columns: Arrays) -> dict[str, int]:
    """Returns the number of rows with an OOV value by column. Format 1 has no `diagnose`, and so no counts."""
    if not columns or signature_names.DIAGNOSE not in model.signatures:
        return {}
    is_oov = model.run(columns, signature_names.DIAGNOSE)["unknown"] > 0
    return {name: int(is_oov[:, indices].any(axis=1).sum()) for name, indices in model.schema.oov_field_indices.items()}
