"""The time to a good DeepFM on frappe, against FuxiCTR's with the BARS benchmark's settings."""

import time
from collections.abc import Iterator
from pathlib import Path

import ours
from jobs import Directories, Job, Measurements
from page import format_metric, format_number, format_ratio, format_table
from processes import call_in_subprocess, call_peer
from public_sets import BINARY
from results import Results

import fmzoo

TARGET_AUC, EPOCHS = 0.984, [3, 4, 6, 8, 12]
TARGET = str(TARGET_AUC).removeprefix("0")


def iterate_jobs(directories: Directories) -> Iterator[Job]:
    files = [BINARY["frappe"].get_file(directories.data, split) for split in ("train", "valid", "test")]
    yield Job("deepfm", "fmzoo", time_default_and_tuned_runs, *files, directories)
    yield Job("deepfm", "FuxiCTR", call_peer, "fuxi.time_frappe", files, TARGET_AUC)


def time_default_and_tuned_runs(train: Path, valid: Path, test: Path, directories: Directories) -> Measurements:
    """Times the plain model's default run, and then the run with the fewest epochs that reaches `TARGET_AUC`."""
    out, start = directories.create_empty_directory(), time.perf_counter()
    default = call_in_subprocess(ours.train, train, valid=valid, label="label", out=out, **ours.PLAIN_MODEL)
    measurements = {"seconds": time.perf_counter() - start, "auc": call_in_subprocess(evaluate_auc, out, test)}
    for epochs in EPOCHS:
        options = {"epochs": epochs, "l2": default.fit["l2"], "out": directories.create_empty_directory()}
        run = call_in_subprocess(ours.train, train, valid=valid, label="label", **ours.PLAIN_MODEL, **options)
        if run.metrics["auc"] >= TARGET_AUC:
            return measurements | {"seconds_to_target": run.seconds["Trainer"], "epochs_to_target": epochs}
    return measurements


def evaluate_auc(model: Path, test: Path) -> float:
    return float(fmzoo.load(model).evaluate(test)["auc"])


def compute_speedup(results: Results, key: str) -> float:
    """Returns FuxiCTR's time `key` over ours."""
    return results("deepfm", "FuxiCTR", key) / results("deepfm", "fmzoo", key)


def format_results(results: Results) -> str:
    rows = [
        [
            tool,
            format_number(results("deepfm", tool, "epochs_to_target")),
            format_number(results("deepfm", tool, "seconds_to_target"), 1),
            format_number(results("deepfm", tool), 1),
            format_metric(results("deepfm", tool, "auc")),
        ]
        for tool in ("FuxiCTR", "fmzoo")
    ]
    speeds = [
        "our speed",
        "",
        format_ratio(compute_speedup(results, "seconds_to_target")),
        format_ratio(compute_speedup(results, "seconds")),
        "",
    ]
    return format_table(
        ["", f"epochs to {TARGET}", f"seconds to {TARGET}", "whole run, s", "test AUC"], [*rows, speeds]
    )
