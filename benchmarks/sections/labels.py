"""Kuairand: one model for its three labels against a model for each, and what a history adds."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from jobs import Directories, Job, Measurements
from page import format_metric, format_number, format_table
from processes import call_in_subprocess
from public_sets import BINARY, score_predictions
from results import Results

import fmzoo

TIMED = False
DATA_SET, LABELS = BINARY["kuairand"], ["long_view", "is_click", "is_like"]
JOINT_MODELS = ["deepfm", "mmoe"]
HISTORY = {"history": 50, "user": "user_id", "item": "video_id", "time": "time_ms"}


def iterate_jobs(directories: Directories) -> Iterator[Job]:
    def build_job(case: str, tool: str, labels: list[str], **options: Any) -> Job:
        out = directories.create_empty_directory()
        return Job(case, tool, call_in_subprocess, train_and_test, directories.data, out, labels, **options)

    yield from (build_job("separate", label, [label]) for label in LABELS)
    yield from (build_job("joint", model, LABELS, model=model) for model in JOINT_MODELS)
    yield from (build_job("history", model, LABELS[:1], model=model, **HISTORY) for model in ("deepfm", "din"))


def train_and_test(data: Path, out: Path, labels: list[str], **options: Any) -> Measurements:
    """Returns each label's validation AUC and its test AUC and GAUC, and the seconds from the imports on."""
    side_tables, ignored = [DATA_SET.get_file(data, name) for name in DATA_SET.side_tables], {*LABELS} - {*labels}
    start_time = time.perf_counter()
    run = fmzoo.train(
        DATA_SET.get_file(data, "train"), label=labels, join=side_tables, ignore=sorted(ignored), out=out, **options
    )
    measurements = {"seconds": time.perf_counter() - start_time}
    predictions = fmzoo.load(out).predict(DATA_SET.get_file(data, "test"))
    for label in labels:
        test, values = replace(DATA_SET, label=label, ignored=()).read(data, "test")
        scores = predictions[f"prediction_{label}"].to_numpy() if len(labels) > 1 else predictions
        metrics = score_predictions(values, scores, test[DATA_SET.group])
        measurements |= {f"{name} {label}": metrics[name] for name in ("auc", "gauc")}
        measurements[f"valid_auc {label}"] = run.metrics.get("labels", {label: run.metrics})[label]["auc"]
    return measurements


def format_results(results: Results) -> str:
    separate_seconds = sum(results("separate", label) for label in LABELS)
    rows = [
        [
            "three deepfm",
            *(format_metric(results("separate", label, f"auc {label}")) for label in LABELS),
            format_number(separate_seconds),
            "",
        ]
    ]
    rows += [
        [
            f"one {model}",
            *(format_metric(results("joint", model, f"auc {label}")) for label in LABELS),
            format_number(results("joint", model)),
            format_number(100 * results("joint", model) / separate_seconds, unit="%"),
        ]
        for model in JOINT_MODELS
    ]
    jobs = {
        "deepfm": ("separate", LABELS[0]),
        "deepfm, with a history": ("history", "deepfm"),
        "din": ("history", "din"),
    }
    history_rows = [
        [
            title,
            *(format_metric(results(*job, f"{name} {LABELS[0]}")) for name in ("valid_auc", "auc", "gauc")),
            format_number(results(*job)),
        ]
        for title, job in jobs.items()
    ]
    return "\n\n".join(
        [
            format_table(["test AUC", *LABELS, "seconds", "of the three's"], rows),
            format_table([LABELS[0], "validation AUC", "test AUC", "test GAUC", "seconds"], history_rows),
        ]
    )
