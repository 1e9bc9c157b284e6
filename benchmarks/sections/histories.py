"""Time and peak memory of building histories, as the events and the users grow tenfold."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from jobs import Directories, Job, Measurements
from page import format_number, format_ratio, format_table
from processes import call_in_subprocess, read_peak_megabytes
from results import Results

SIZES, LENGTH, ITEM_COUNT, EVENTS_PER_USER = [2_000_000, 20_000_000], 50, 100_000, 100


def iterate_jobs(directories: Directories) -> Iterator[Job]:
    for size in SIZES:
        yield Job(str(size), "fmzoo", call_in_subprocess, measure_histories, size, directories.create_empty_directory())


def measure_histories(event_count: int, directory: Path) -> Measurements:
    """Indexes events in random order, and formats each one's history. Generating them is timed too."""
    from fmzoo.core.schema import FeatureSchema
    from fmzoo.tables.histories import HistoryIndex
    from fmzoo.tables.reader import READ_BATCH_SIZE

    rng, schema = (
        np.random.default_rng(0),
        FeatureSchema(task="retrieval", user_key="user", item_key="item", history=LENGTH),
    )
    sizes = {start: min(READ_BATCH_SIZE, event_count - start) for start in range(0, event_count, READ_BATCH_SIZE)}

    def generate_batch(size: int) -> pa.RecordBatch:
        keys = [
            pa.array(rng.integers(count, size=size)).cast(pa.string())
            for count in (event_count // EVENTS_PER_USER, ITEM_COUNT)
        ]
        return pa.record_batch([*keys, pa.array(rng.random(size))], ["user", "item", "time"])

    start_time = time.perf_counter()
    index = HistoryIndex(map(generate_batch, sizes.values()), schema, directory, directory / "latest")
    for start, size in sizes.items():
        index.read_histories(start, size)
    return {"seconds": time.perf_counter() - start_time, "megabytes": read_peak_megabytes()}


def format_results(results: Results) -> str:
    rows = [
        [
            f"{size:,}",
            format_number(results(str(size), "fmzoo"), 1),
            format_ratio(results(str(size), "fmzoo") / results(str(SIZES[0]), "fmzoo")),
            format_number(results(str(size), "fmzoo", "megabytes")),
        ]
        for size in SIZES
    ]
    return format_table(["events", "seconds", "as long", "peak MB"], rows)
