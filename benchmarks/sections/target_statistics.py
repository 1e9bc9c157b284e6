"""What target statistics cost: a server's latency at batch 1,000, and the peak memory of training."""

import statistics
from collections.abc import Iterator
from pathlib import Path

import ours
from click_log import ClickLog
from jobs import Directories, Job, Measurements
from page import format_number, format_ratio, format_table
from processes import call_in_subprocess, time_call
from public_sets import BINARY
from results import Results

import fmzoo

SERVED_SETS, BATCH_SIZE, CALL_COUNT = ["flights", "criteo-sample"], 1000, 100
LOG, SIZES = ClickLog(counts=2, ids=6), [1_000_000, 10_000_000]
VARIANTS = {"without": False, "with": True}


def iterate_jobs(directories: Directories) -> Iterator[Job]:
    for name in SERVED_SETS:
        yield Job(
            name,
            "serving",
            call_in_subprocess,
            measure_latency,
            name,
            directories.data,
            directories.create_empty_directory(),
        )
    for row_count in SIZES:
        yield Job(str(row_count), "memory", measure_memory, row_count, directories)


def measure_latency(name: str, data: Path, out: Path) -> Measurements:
    """Returns the median milliseconds of each variant's Predict call over gRPC, in alternating calls."""
    import grpc
    from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

    from fmzoo.serving.server import serve
    from fmzoo.serving.tensors import to_proto

    data_set = BINARY[name]
    for variant, has_statistics in VARIANTS.items():
        options = ours.ONE_EPOCH | {"label": data_set.label, "target_statistics": has_statistics}
        run = fmzoo.train(data_set.get_file(data, "train"), out=out / variant, **options)
    rows, request = (
        data_set.read(data, "test")[0][:BATCH_SIZE],
        predict_pb2.PredictRequest(model_spec={"name": "fmzoo"}),
    )
    for column in run.config.data.columns:
        values = rows[column.name]
        array = (
            values.fillna("").to_numpy(bytes).astype(object)
            if column.serving_dtype == "string"
            else values.to_numpy(column.serving_dtype)
        )
        request.inputs[column.name].CopyFrom(to_proto(array))
    with serve(out / "without") as first_ports, serve(out / "with") as second_ports:
        channels = [grpc.insecure_channel(f"127.0.0.1:{ports.grpc}") for ports in (first_ports, second_ports)]
        stubs = list(map(prediction_service_pb2_grpc.PredictionServiceStub, channels))
        seconds = [[time_call(stub.Predict, request) for stub in stubs] for _ in range(CALL_COUNT)]
    medians = (1000 * statistics.median(calls) for calls in zip(*seconds, strict=True))
    return dict(zip(VARIANTS, medians, strict=True)) | {"statistics": len(run.fit["statistics"])}


def measure_memory(row_count: int, directories: Directories) -> Measurements:
    """Returns the peak memory of a one-epoch run with statistics."""
    log, options = LOG.write_csv(directories.scratch, row_count), ours.ONE_EPOCH | {"target_statistics": True}
    run = call_in_subprocess(ours.train, log, out=directories.create_empty_directory(), **options)
    return {"megabytes": run.megabytes, "statistics": len(run.fit["statistics"])}


def format_results(results: Results) -> str:
    latencies = [
        [
            name,
            format_number(results(name, "serving", "statistics")),
            *(format_number(results(name, "serving", variant), 1) for variant in VARIANTS),
            format_ratio(results(name, "serving", "with") / results(name, "serving", "without")),
        ]
        for name in SERVED_SETS
    ]
    memory = [
        [f"{size:,}", *(format_number(results(str(size), "memory", key)) for key in ("statistics", "megabytes"))]
        for size in SIZES
    ]
    return "\n\n".join(
        [
            format_table(["ms for 1,000 rows", "statistics", *VARIANTS, "as long"], latencies),
            format_table(["rows", "statistics", "peak MB"], memory),
        ]
    )
