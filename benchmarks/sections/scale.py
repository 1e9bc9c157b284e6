"""Time and peak memory of one epoch of DeepFM through the pipeline, as the rows grow and the vocabulary does not."""

import time
from collections.abc import Iterator

import ours
from click_log import ClickLog
from jobs import Directories, Job, Measurements
from page import format_number, format_table
from processes import call_in_subprocess
from results import Results

SIZES, STEPS = [1_000_000, 10_000_000], ["ExampleGen", "Transform", "Trainer"]


def iterate_jobs(directories: Directories) -> Iterator[Job]:
    for rows in SIZES:
        yield Job(str(rows), "fmzoo", measure_run, rows, directories)


def measure_run(rows: int, directories: Directories) -> Measurements:
    """Returns the seconds of a run and of its main steps, and its peak memory."""
    log, start = ClickLog().write_csv(directories.scratch, rows), time.perf_counter()
    run = call_in_subprocess(ours.train, log, out=directories.create_empty_directory(), **ours.ONE_EPOCH)
    steps = {step: run.seconds[step] for step in STEPS}
    return {"seconds": time.perf_counter() - start, **steps, "megabytes": run.megabytes}


def format_results(results: Results) -> str:
    measurements = ["seconds", *STEPS, "megabytes"]
    rows = [[f"{size:,}", *(format_number(results(str(size), "fmzoo", key)) for key in measurements)] for size in SIZES]
    return format_table(["rows", "seconds", *STEPS, "peak MB"], rows)
