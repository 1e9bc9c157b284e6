"""`fmzoo predict` on a large file, against the bare signature on ready tensors."""

import time
from collections.abc import Iterator
from pathlib import Path

import ours
from click_log import ClickLog
from jobs import Directories, Job, Measurements
from page import format_number, format_ratio, format_table
from processes import call_in_subprocess, time_call
from results import Results

ROWS, TRAINING_ROWS = 1_000_000, 100_000
BATCHES, TRIAL_ROWS = [1024, 4096, 16_384], 32_768
MEASUREMENT_KEYS = {"with start-up": "seconds", "without": "scoring_seconds"}


def iterate_jobs(directories: Directories) -> Iterator[Job]:
    log, one_row, training = (ClickLog().write_csv(directories.scratch, rows) for rows in (ROWS, 1, TRAINING_ROWS))
    if not (model := directories.scratch / "model").exists():
        ours.time_command("train", training, out=model, **ours.ONE_EPOCH)
    yield Job("deepfm", "fmzoo", time_predict_command, model, log, one_row)
    yield Job("deepfm", "bare", call_in_subprocess, time_bare_signature, model / "serving/1", log)


def time_predict_command(model: Path, log: Path, one_row: Path) -> Measurements:
    """Times `fmzoo predict`. Its start-up is its time for one row."""
    total, start_up = (ours.time_command("predict", model, file)["seconds"] for file in (log, one_row))
    return {"seconds": total, "scoring_seconds": total - start_up}


def time_bare_signature(saved_model: Path, log: Path) -> Measurements:
    """Times the signature at its best batch size, without creating the tensors."""
    start = time.perf_counter()
    import tensorflow as tf

    model = tf.saved_model.load(str(saved_model))
    signature = model.signatures["serving_default"]
    specs = signature.structured_input_signature[1]
    signature(**{name: tf.zeros(1, spec.dtype) for name, spec in specs.items()})
    start_up = time.perf_counter() - start

    import pandas as pd

    frame = pd.read_csv(log).fillna({name: "" for name, spec in specs.items() if spec.dtype == tf.string})

    def time_scoring(rows: pd.DataFrame, batch: int) -> float:
        batches = (rows[first : first + batch] for first in range(0, len(rows), batch))
        tensor_batches = [
            {name: tf.constant(batch_rows[name], spec.dtype) for name, spec in specs.items()} for batch_rows in batches
        ]
        return time_call(lambda: [signature(**tensors) for tensors in tensor_batches])

    best = min(BATCHES, key=lambda batch: time_scoring(frame[:TRIAL_ROWS], batch))
    scoring = time_scoring(frame, best)
    return {"seconds": start_up + scoring, "scoring_seconds": scoring}


def compute_speedup(results: Results, key: str) -> float:
    return results("deepfm", "bare", key) / results("deepfm", "fmzoo", key)


def format_results(results: Results) -> str:
    rows = [
        [
            name,
            *(format_number(results("deepfm", tool, key), 1) for tool in ("bare", "fmzoo")),
            format_ratio(compute_speedup(results, key)),
        ]
        for name, key in MEASUREMENT_KEYS.items()
    ]
    return format_table(["seconds", "bare signature", "`fmzoo predict`", "speed"], rows)
