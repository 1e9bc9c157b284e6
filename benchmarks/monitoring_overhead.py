"""Prints the server's gRPC latency with and without its monitoring.

Usage: python benchmarks/monitoring_overhead.py MODEL FILE
"""

import multiprocessing
import sys
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from processes import time_call
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from fmzoo.serving.metadata import ModelMetadata
from fmzoo.serving.server import Monitor, serve
from fmzoo.serving.server.request_record import RequestRecord
from fmzoo.serving.tensors import to_proto
from fmzoo.serving.versions import find_version
from fmzoo.tables.batching import to_arrays
from fmzoo.tables.reader import read_batches
from fmzoo.tables.sources import open_table

BATCH_SIZES, ROUND_COUNT, CALLS_PER_ROUND = [1, 1000], 20, 100


def run_server(model: str, is_monitored: bool, port_queue: Any) -> None:
    """Serves `model` until the process is terminated."""
    if not is_monitored:
        Monitor.track_request = lambda _, *names: nullcontext(RequestRecord(*names))
    with serve(model) as ports:
        port_queue.put(ports.grpc)
        time.sleep(3600)


def start_server(model: str, is_monitored: bool) -> Any:
    """Starts a server in a process that ends with this one, and returns its stub."""
    context = multiprocessing.get_context("spawn")
    port_queue = context.Queue()
    context.Process(target=run_server, args=(model, is_monitored, port_queue), daemon=True).start()
    return prediction_service_pb2_grpc.PredictionServiceStub(grpc.insecure_channel(f"127.0.0.1:{port_queue.get()}"))


def main(model: str, file: str) -> None:
    schema = ModelMetadata(Path(find_version(model))).schema
    columns = to_arrays(next(read_batches(open_table(file), schema, include_label=False)), schema.columns)
    stubs = [start_server(model, is_monitored) for is_monitored in (False, True)]
    for batch_size in BATCH_SIZES:
        inputs = {name: to_proto(np.resize(values, batch_size)) for name, values in columns.items()}
        request = predict_pb2.PredictRequest(model_spec={"name": "fmzoo"}, inputs=inputs)
        # The servers alternate, to share the noise. The first rounds warm up.
        seconds = [
            [[time_call(partial(stub.Predict, request)) for _ in range(CALLS_PER_ROUND)] for stub in stubs]
            for _ in range(ROUND_COUNT + 3)
        ]
        for name, milliseconds in zip(["without", "with"], 1000 * np.swapaxes(seconds[3:], 0, 1), strict=True):
            median, p99 = np.percentile(milliseconds, [50, 99])
            print(f"batch {batch_size}, {name} monitoring: median {median:.2f} ms, 99th percentile {p99:.2f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
