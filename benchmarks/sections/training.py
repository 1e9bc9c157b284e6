"""Rows a second of a training pass through the pipeline, against FuxiCTR and a PyTorch loop."""

import statistics
from collections.abc import Iterator
from pathlib import Path

import ours
from click_log import ClickLog
from jobs import Directories, Job, Measurements
from page import format_number, format_ratio, format_table
from processes import call_in_subprocess, call_peer
from results import CPU, CPUS, Results
from shapes import BATCH, DIM, FIELDS, HIDDEN

# At this length, about 949,000 of the ids occur twice, and so get a row of the table.
LOG, ROWS, VALID_ROWS, EPOCHS = ClickLog(counts=0, ids=FIELDS, max_cardinality=450_000), 120 * BATCH, 10_000, 3
MODELS = {"deepfm": {"hidden": HIDDEN, "l2": 1e-3}, "fm": {"l2": 1e-5}}
PEERS = {"FuxiCTR": "fuxi.time_epoch", "PyTorch": "torch_loop.time_epoch"}


def iterate_jobs(directories: Directories) -> Iterator[Job]:
    log, valid = (
        LOG.write_csv(directories.scratch, ROWS),
        LOG.write_csv(directories.scratch, VALID_ROWS, first_row=ROWS),
    )
    for model in MODELS:
        yield Job(
            f"{model}-{CPU}", "fmzoo", measure_throughput, model, log, valid, directories.create_empty_directory()
        )
        for peer, function in PEERS.items():
            yield Job(f"{model}-{CPU}", peer, call_peer, function, model, log)


def measure_throughput(model: str, log: Path, valid: Path, out: Path) -> Measurements:
    """Returns the training rows a second of `fmzoo.train`, after its first epoch."""
    options = (
        ours.CLICKS
        | ours.PLAIN_MODEL
        | MODELS[model]
        | {"model": model, "dim": DIM, "batch_size": BATCH, "epochs": EPOCHS}
    )
    fit = call_in_subprocess(ours.train, log, valid=valid, out=out, **options).fit
    # The first pass also traces the graph.
    return {"rows_per_second": fit["rows"] / statistics.mean(fit["epoch_seconds"][1:])}


def compute_speedup(results: Results, case: str, peer: str) -> float:
    return results(case, "fmzoo", "rows_per_second") / results(case, peer, "rows_per_second")


def format_results(results: Results) -> str:
    rows = [
        [
            model,
            cpu,
            *(format_number(results(f"{model}-{cpu}", tool, "rows_per_second")) for tool in [*PEERS, "fmzoo"]),
            *(format_ratio(compute_speedup(results, f"{model}-{cpu}", peer)) for peer in PEERS),
        ]
        for model in MODELS
        for cpu in CPUS
    ]
    return format_table(["rows a second", "CPU", *PEERS, "fmzoo", *(f"against {peer}" for peer in PEERS)], rows)
