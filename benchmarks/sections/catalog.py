"""Retrieval at scale: one `recommend` call on a million items against NumPy, and memory as the events grow."""

import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import ours
import pandas as pd
import pyarrow.parquet as pq
from jobs import Directories, Job, Measurements
from page import format_number, format_ratio, format_table
from processes import call_in_subprocess, time_call
from results import Results

import fmzoo
from fmzoo.serving.signature_names import MAX_LIST_ITEMS

ITEM_COUNT, CALL_COUNT = 1_000_000, 50
EVENT_COUNTS = [1_000_000, 8_000_000]
OPTIONS = {"user": "user", "item": "item", "dim": 64, "temperature": 0.125, "epochs": 1, "force": True}


def iterate_jobs(directories: Directories) -> Iterator[Job]:
    yield Job("million items", "fmzoo", call_in_subprocess, time_one_call, directories.create_empty_directory())
    for count in EVENT_COUNTS:
        yield Job(f"{count} events", "fmzoo", measure_memory, count, directories.create_empty_directory())


def time_one_call(out: Path) -> Measurements:
    """Alternates the signature and NumPy on the same vectors, for one user, and checks that they agree."""
    rng = np.random.default_rng(0)
    events = pd.DataFrame({"user": rng.integers(50_000, size=ITEM_COUNT), "item": rng.permutation(ITEM_COUNT)})
    model = fmzoo.load(fmzoo.train(events, out=out / "run", **OPTIONS).out)
    model.write_tower_vectors(out)
    users, items = (pq.read_table(out / f"{name}.parquet") for name in ("users", "items"))
    vectors = items["vector"].combine_chunks().flatten().to_numpy().reshape(len(items), -1)
    item_vectors, offsets = vectors[:, :-2].copy(), vectors[:, -2].copy()
    query, request = np.float32(users["vector"][0].as_py()), {"user": np.array([users["user"][0].as_py()], object)}
    seen = np.flatnonzero(
        np.isin(items["item"].to_numpy().astype(int), events["item"][events.user == int(request["user"][0])])
    )

    def recommend_with_numpy() -> np.ndarray:
        scores = item_vectors @ query[:-2] + offsets
        scores[seen] = -np.inf
        return -np.sort(-scores[np.argpartition(scores, -MAX_LIST_ITEMS)[-MAX_LIST_ITEMS:]]) + query[-1]

    def recommend_with_signature() -> np.ndarray:
        return model.saved_model.run(request, "recommend")["scores"][0]

    np.testing.assert_allclose(recommend_with_signature(), recommend_with_numpy(), atol=1e-4)
    calls = {"seconds": recommend_with_signature, "numpy_seconds": recommend_with_numpy}
    # In runs of many calls, since NumPy's threads busy-wait for a while after each.
    times = {name: [] for name in calls}
    for _ in range(3):
        for name, call in calls.items():
            times[name] += [time_call(call) for _ in range(CALL_COUNT)]
    return {name: statistics.median(values) for name, values in times.items()}


def measure_memory(event_count: int, out: Path) -> Measurements:
    """Trains on events among the same 500,000 pairs, so that the table and the seen items have one size."""
    rng = np.random.default_rng(0)
    pairs = pd.DataFrame({"user": rng.integers(20_000, size=500_000), "item": rng.integers(10_000, size=500_000)})
    pairs.sample(event_count, replace=True, random_state=0).to_parquet(out / "events.parquet", index=False)
    return {"megabytes": call_in_subprocess(ours.train, out / "events.parquet", out=out / "run", **OPTIONS).megabytes}


def format_results(results: Results) -> str:
    seconds = [results("million items", "fmzoo", key) for key in ("seconds", "numpy_seconds")]
    row = [*(format_number(1000 * value, 1) for value in seconds), format_ratio(seconds[1] / seconds[0])]
    row += [format_number(results(f"{count} events", "fmzoo", "megabytes")) for count in EVENT_COUNTS]
    return format_table(
        ["`recommend`, ms", "NumPy, ms", "speed", *(f"MB, {count:,} events" for count in EVENT_COUNTS)], [row]
    )
