"""Latency of `fmzoo serve`, its throughput against the bare signature, and ranking against tiled rows."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np
import ours
from click_log import ClickLog
from jobs import Directories, Job, Measurements
from page import format_number, format_ratio, format_table
from processes import call_in_subprocess, time_call
from results import Results

import fmzoo

MODELS, INTERFACES, BATCHES = ["fm", "deepfm"], ["bare", "gRPC", "REST"], [1, 100, 1000]
ITEM = ["I0", "I1", "I2", "C0", "C5", "C10", "C15", "C20", "C25"]
TRAINING_ROWS, CALLS, CLIENTS = 30_000, 300, 2
Call = Callable[[], Any]
Columns = dict[str, np.ndarray]


def iterate_jobs(directories: Directories) -> Iterator[Job]:
    log, requests = (ClickLog().write_csv(directories.scratch, rows) for rows in (TRAINING_ROWS, BATCHES[-1]))
    for model in MODELS:
        yield Job(
            model,
            "fmzoo",
            call_in_subprocess,
            train_and_serve,
            model,
            log,
            requests,
            directories.create_empty_directory(),
        )


def train_and_serve(name: str, log: Path, requests: Path, out: Path) -> Measurements:
    """Trains the model `name`, serves it, and returns its latencies and speed ratios."""
    import grpc
    from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

    from fmzoo.serving.tensors import to_proto
    from fmzoo.tables.batching import to_arrays
    from fmzoo.tables.reader import read_batches
    from fmzoo.tables.sources import open_table

    def build_grpc_call(inputs: Columns, signature: str = "") -> Call:
        tensors = {column: to_proto(array) for column, array in inputs.items()}
        spec = {"name": "fmzoo", "signature_name": signature}
        return partial(stub.Predict, predict_pb2.PredictRequest(model_spec=spec, inputs=tensors))

    fmzoo.train(log, model=name, item=ITEM, out=out, **ours.ONE_EPOCH)
    model, measurements = fmzoo.load(out), {}
    [rows] = read_batches(open_table(requests), model.declaration, include_label=False)
    columns = to_arrays(rows, model.declaration.columns)
    with ours.serve(out) as (grpc_address, rest_address):
        stub = prediction_service_pb2_grpc.PredictionServiceStub(grpc.insecure_channel(grpc_address))
        post = partial(ours.post_request, HTTPConnection(rest_address))
        for batch in BATCHES:
            inputs = {column: array[:batch] for column, array in columns.items()}
            body = json.dumps(
                {"inputs": {key: values.tolist() for key, values in inputs.items()}}, default=bytes.decode
            )
            calls = [partial(model.saved_model.run, inputs), build_grpc_call(inputs), partial(post, body)]
            for interface, (median, p99) in zip(INTERFACES, measure_latencies(calls), strict=True):
                measurements |= {f"{interface} {batch}": median, f"{interface} {batch} p99": p99}
        return measurements | {
            "throughput": measure_throughput_ratio(*calls[:2]),
            "ranking": measure_ranking_speedup(columns, build_grpc_call),
        }


def measure_latencies(calls: list[Call]) -> list[list[float]]:
    """Returns each call's median and 99th percentile in milliseconds. The calls alternate, to share the noise."""
    times = [[time_call(function) for function in calls] for _ in range(CALLS + 5)]
    return (1000 * np.percentile(times[5:], [50, 99], axis=0).T).tolist()


def measure_throughput_ratio(bare: Call, served: Call) -> float:
    """Returns the server's throughput over the bare signature's, with `CLIENTS` threads."""
    with ThreadPoolExecutor(CLIENTS) as pool:

        def send_burst(function: Call) -> None:
            list(pool.map(lambda _: function(), range(100)))

        return float(np.median([time_call(send_burst, bare) / time_call(send_burst, served) for _ in range(5)]))


def measure_ranking_speedup(columns: Columns, build_grpc_call: Callable[..., Call]) -> float:
    """Returns the speed of `rank` over that of `serving_default` on tiled rows."""
    tiled = build_grpc_call(
        {key: values if key in ITEM else values[:1].repeat(len(values)) for key, values in columns.items()}
    )
    ranked = build_grpc_call(
        {key: values[None] if key in ITEM else values[:1] for key, values in columns.items()}, "rank"
    )
    np.testing.assert_allclose(*(function().outputs["prediction"].float_val for function in (tiled, ranked)), atol=1e-5)
    (slow, _), (fast, _) = measure_latencies([tiled, ranked])
    return slow / fast


def format_results(results: Results) -> str:
    def format_latency(interface: str, batch: int) -> str:
        return " / ".join(
            format_number(results("deepfm", "fmzoo", f"{interface} {batch}{tail}"), 1) for tail in ("", " p99")
        )

    latencies = [[f"{batch:,}", *(format_latency(interface, batch) for interface in INTERFACES)] for batch in BATCHES]
    ratios = [
        [name, *(format_ratio(results(name, "fmzoo", key)) for key in ("throughput", "ranking"))] for name in MODELS
    ]
    return "\n\n".join(
        [
            format_table(["DeepFM's batch", *INTERFACES], latencies),
            format_table(["speed", "gRPC against bare", "`rank` against tiled rows"], ratios),
        ]
    )
