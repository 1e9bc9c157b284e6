"""Seconds for one step of GBFM, pair selection included, against one DeepFM epoch on the same rows; and peak memory."""

import itertools
import statistics
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from jobs import Directories, Job, Measurements
from page import format_number, format_table
from processes import call_in_subprocess, read_peak_megabytes, time_call
from results import Results

if TYPE_CHECKING:
    from fmzoo.models.training.rows import Rows

SIZES, STEPS = [100_000, 1_000_000], 4
# Criteo's shape as the pipeline encodes it: 26 ids with 10 to 100,000 values, and 13 integers.
ID_SIZES, COUNT_SIZE, BOUNDARY_COUNT = np.logspace(1, 5, 26).astype(int), 1000, 33
WIDTHS = [1] * len(ID_SIZES) + [3] * 13


def generate_rows(rows: int, seed: int) -> tuple["Rows", int]:
    """Rows whose label depends on four pairs, of small and of large fields. Also the one-hot vector's length."""
    from fmzoo.models.training.rows import Rows

    rng = np.random.default_rng(seed)
    indices, values = np.empty((rows, sum(WIDTHS)), np.int32), np.ones((rows, sum(WIDTHS)), np.float32)
    column = start = 0
    for size, width in zip([*ID_SIZES, *[COUNT_SIZE] * 13], WIDTHS, strict=True):
        ids = (size ** rng.random(rows)).astype(int)
        indices[:, column] = start + ids
        if width == 3:
            fraction, lower = np.modf(np.log(ids) / np.log(size) * (BOUNDARY_COUNT - 1))
            indices[:, column + 1 : column + 3] = start + size + lower[:, None] + [0, 1]
            values[:, column + 1 : column + 3] = np.stack([1 - fraction, fraction], axis=1)
        column, start = column + width, start + size + BOUNDARY_COUNT
    logits = sum(2 * np.sin(indices[:, p]) * np.sin(indices[:, q]) for p, q in [(0, 5), (3, 25), (12, 26), (29, 32)])
    return Rows(indices, values, (rng.logistic(size=rows) < logits - 1).astype(np.float32)), int(start)


def iterate_jobs(directories: Directories) -> Iterator[Job]:
    for rows in SIZES:
        for name, function in {"step": time_step, "epoch": time_epoch, "memory": measure_memory}.items():
            yield Job(str(rows), name, call_in_subprocess, function, rows)


def time_step(rows: int) -> Measurements:
    """Returns the mean seconds of a boosting step."""
    from fmzoo.core.config import TrainingConfig
    from fmzoo.core.layout import FieldLayout
    from fmzoo.core.tasks import BINARY
    from fmzoo.models.gbfm.boosting import Booster
    from fmzoo.models.gbfm.selectors import select_shortlist

    (train, _), (valid, _) = generate_rows(rows, 0), generate_rows(rows // 10, 1)
    steps = Booster(train, valid, FieldLayout(WIDTHS), BINARY, 8, TrainingConfig()).iterate_steps(select_shortlist)
    # The first step also traces the graphs.
    return {"seconds": statistics.fmean(step.seconds for step in itertools.islice(steps, 1, 1 + STEPS))}


def time_epoch(rows: int) -> Measurements:
    """Returns the seconds of one DeepFM epoch."""
    from fmzoo.models import DeepFM
    from fmzoo.models.training.schedule import choose_batch_size
    from fmzoo.models.training.step import SparseStep

    (train, size), (valid, _) = generate_rows(rows, 0), generate_rows(rows // 10, 1)
    deepfm = SparseStep(DeepFM(rows=size, fields=WIDTHS), l2=0.01)
    deepfm.train(valid, np.full(10, 1e-3))  # Tracing is not timed.
    return {"seconds": time_call(deepfm.train, train, np.full(rows // choose_batch_size(rows), 1e-3))}


def measure_memory(rows: int) -> Measurements:
    """Returns the peak memory of a complete `fit_gbfm`."""
    from fmzoo.models.gbfm.boosting import fit_gbfm

    (train, size), (valid, _) = generate_rows(rows, 0), generate_rows(rows // 10, 1)
    fit_gbfm(train, valid, rows=size, fields=WIDTHS)
    return {"megabytes": read_peak_megabytes()}


def format_results(results: Results) -> str:
    rows = [
        [
            f"{size:,}",
            *(format_number(results(str(size), function), 1) for function in ("step", "epoch")),
            format_number(results(str(size), "memory", "megabytes")),
        ]
        for size in SIZES
    ]
    return format_table(["rows", "GBFM's step, s", "DeepFM's epoch, s", "a whole fit's peak MB"], rows)
