"""Wall time from a CSV file to a pushed DeepFM, one epoch: ours against TFX's stock components."""

from collections.abc import Iterator
from pathlib import Path

import ours
from click_log import ClickLog
from jobs import Directories, Job, Measurements
from page import format_number, format_ratio, format_table
from processes import run_python, time_call
from results import Results

ROWS = 200_000
RUNS = {
    "stock components": ("l2", "stock"),
    "fmzoo, given `--l2`": ("l2", "fmzoo"),
    "fmzoo, searching for the L2 coefficient": ("search", "fmzoo"),
}


def iterate_jobs(directories: Directories) -> Iterator[Job]:
    log = ClickLog().write_csv(directories.scratch, ROWS)
    yield Job(
        "l2", "fmzoo", ours.time_command, "train", log, out=directories.create_empty_directory(), **ours.ONE_EPOCH
    )
    yield Job(
        "search",
        "fmzoo",
        ours.time_command,
        "train",
        log,
        out=directories.create_empty_directory(),
        epochs=1,
        **ours.CLICKS | ours.PLAIN_MODEL,
    )
    yield Job("l2", "stock", time_stock_pipeline, log, directories.create_empty_directory())


def time_stock_pipeline(log: Path, out: Path) -> Measurements:
    seconds = time_call(run_python, Path(__file__).parents[1] / "stock_pipeline.py", log.parent, out)
    if not any(out.glob("serving/*/saved_model.pb")):
        raise RuntimeError("the stock pipeline pushed no model")
    return {"seconds": seconds}


def compute_speedup(results: Results, case: str, tool: str = "fmzoo") -> float:
    return results("l2", "stock") / results(case, tool)


def format_results(results: Results) -> str:
    rows = [
        [name, format_number(results(*job), 1), format_ratio(compute_speedup(results, *job))]
        for name, job in RUNS.items()
    ]
    return format_table(["", "seconds", "speed"], rows)
