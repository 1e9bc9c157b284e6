"""Test metrics on the public sets, each tool with its defaults."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jobs import Directories, Job, Measurements
from page import format_metric, format_number, format_ratio, format_table
from processes import call_in_subprocess, call_peer
from public_sets import BINARY, RATINGS, PublicSet, score_predictions
from results import Results

import fmzoo

TIMED = False
BINARY_TOOLS, RATING_TOOLS = ["deepfm", "LightGBM", "LightGBM+stop", "CatBoost"], ["fm", "myFM"]
TIMED_SETS = ["flights", "kuairand"]
SEEDS = {"deepfm": 0, "deepfm-1": 1, "deepfm-2": 2}
PEERS = {
    "LightGBM": "trees.evaluate_lightgbm",
    "LightGBM+stop": "trees.evaluate_lightgbm_early_stopping",
    "CatBoost": "trees.evaluate_catboost",
    "myFM": "bayesian_fm.evaluate_myfm",
}


def iterate_jobs(directories: Directories) -> Iterator[Job]:
    for sets, tools in [(BINARY, [*SEEDS, *BINARY_TOOLS[1:]]), (RATINGS, RATING_TOOLS)]:
        for name, data_set in sets.items():
            for tool in tools:
                if tool in PEERS:
                    yield Job(name, tool, call_peer, PEERS[tool], data_set, directories.data)
                else:
                    yield Job(
                        name,
                        tool,
                        call_in_subprocess,
                        train_and_test,
                        data_set,
                        directories.data,
                        directories.create_empty_directory(),
                        model=tool.partition("-")[0],
                        seed=SEEDS.get(tool, 0),
                    )


def train_and_test(data_set: PublicSet, data: Path, out: Path, **options: Any) -> Measurements:
    """Trains fmzoo with `options`, and returns its validation and test metrics, and the seconds from its imports on."""
    side_tables = [data_set.get_file(data, side_table) for side_table in data_set.side_tables]
    if data_set.get_file(data, "valid").exists():
        options["valid"] = data_set.get_file(data, "valid")
    ignored = list(data_set.ignored)
    start_time = time.perf_counter()
    run = fmzoo.train(
        data_set.get_file(data, "train"), label=data_set.label, join=side_tables, ignore=ignored, out=out, **options
    )
    seconds, (test, labels) = time.perf_counter() - start_time, data_set.read(data, "test")
    validation = {f"valid_{name}": run.metrics[name] for name in run.metrics.keys() & {"auc", "rmse"}}
    predictions = fmzoo.load(out).predict(data_set.get_file(data, "test"), join=side_tables)
    return score_predictions(labels, predictions, test.get(data_set.group)) | validation | {"seconds": seconds}


def compute_seed_mean(results: Results, name: str, tool: str, metric: str) -> float:
    """Returns the mean over the seeds that have been run. A peer has one."""
    tools = [seed_tool for seed_tool in SEEDS if (name, seed_tool) in results.jobs] if tool in SEEDS else []
    return statistics.mean(results(name, seed_tool, metric) for seed_tool in tools or [tool])


def format_results(results: Results) -> str:
    cases = [(name, name, "auc") for name in BINARY]
    cases += [(f"{name}, GAUC", name, "gauc") for name, data_set in BINARY.items() if data_set.group]
    binary = [
        [
            title,
            *(format_metric(compute_seed_mean(results, name, tool, metric)) for tool in BINARY_TOOLS),
            str(sum((name, tool) in results.jobs for tool in SEEDS)),
        ]
        for title, name, metric in cases
    ]
    costs = [
        [
            name,
            *(format_number(results(name, tool)) for tool in ("deepfm", "CatBoost")),
            format_ratio(results(name, "CatBoost") / results(name, "deepfm")),
            *(format_number(results(name, "deepfm", key), 3) for key in ("calibration", "sampling_error")),
        ]
        for name in TIMED_SETS
    ]
    ratings = [
        [
            name,
            *(format_metric(results(name, tool, "rmse")) for tool in RATING_TOOLS),
            format_number(results(name, "fm", "rmse") / results(name, "myFM", "rmse"), 3),
        ]
        for name in RATINGS
    ]
    return "\n\n".join(
        [
            format_table(["test AUC", *BINARY_TOOLS, "deepfm's seeds"], binary),
            format_table(
                ["seed 0", "`fmzoo.train`, s", "CatBoost's training, s", "speed", "calibration", "sampling error"],
                costs,
            ),
            format_table(["test RMSE", *RATING_TOOLS, "fm / myFM"], ratings),
        ]
    )
