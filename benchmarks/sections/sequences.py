"""The next item of each user, from their ordered history and from the same log without its order."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from jobs import Directories, Job, Measurements
from ours import time_command
from page import format_metric, format_number, format_table
from processes import call_in_subprocess
from results import Results

import fmzoo

TIMED = False
SETS, TOP = ["beauty", "ml-1m-sequences"], 10
KEYS = {"user": "user", "item": "item"}
TOOLS = {"ordered": {"time": "position", "history": 50}, "unordered": {"ignore": "position", "split": "random"}}


def iterate_jobs(directories: Directories) -> Iterator[Job]:
    for name in SETS:
        for tool, options in TOOLS.items():
            yield Job(name, tool, call_in_subprocess, train_and_test, directories, name, **options)


def train_and_test(directories: Directories, name: str, **options: Any) -> Measurements:
    """Times `fmzoo train`, scores the lists that `recommend` gives for the test users, and checks `evaluate`."""
    out, test_file = directories.create_empty_directory(), directories.data / name / "test.csv.gz"
    measurements = time_command("train", directories.data / name / "train.csv.gz", out=out, **KEYS, **options)
    model, test = fmzoo.load(out), pd.read_csv(test_file)
    ranks = model.recommend(test.drop(columns="item"), top=TOP).astype({"item": int}).merge(test)["rank"]
    hit_rate, ndcg = len(ranks) / len(test), (1 / np.log2(ranks + 1)).sum() / len(test)
    metrics = model.evaluate(test_file, top=TOP)
    np.testing.assert_allclose([metrics[f"recall@{TOP}"], metrics[f"ndcg@{TOP}"]], [hit_rate, ndcg], atol=5e-4)
    return measurements | {"hit_rate": hit_rate, "ndcg": ndcg}


def format_results(results: Results) -> str:
    rows = [
        [
            name,
            tool,
            *(format_metric(results(name, tool, key)) for key in ("hit_rate", "ndcg")),
            format_number(results(name, tool)),
        ]
        for name in SETS
        for tool in TOOLS
        if (name, tool) in results.jobs
    ]
    return format_table(["", "history", f"HR@{TOP}", f"NDCG@{TOP}", "seconds"], rows)
