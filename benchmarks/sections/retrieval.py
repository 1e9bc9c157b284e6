"""Positive events alone: accuracy and training time against `implicit`'s ALS and EASE."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from event_sets import EVENT_SETS, TOP, read_events, score_test_users
from jobs import Directories, Job, Measurements
from ours import time_command
from page import format_metric, format_number, format_table
from processes import call_in_subprocess, call_peer
from results import Results

import fmzoo

PEERS = {"ALS": "evaluate_als", "ALS, tuned": "evaluate_tuned_als", "EASE": "evaluate_ease"}
TOOLS = ["fmzoo", "fmzoo, two epochs", *PEERS]
KEYS = {"user": "user", "item": "item"}
TWO_EPOCHS = {"epochs": 2, "dim": 128, "temperature": 0.088}  # No search, at the temperature that it chooses.
LARGE_SET = "gowalla"  # EASE would invert a matrix of 41,000 by 41,000.


def iterate_jobs(directories: Directories) -> Iterator[Job]:
    for name in EVENT_SETS:
        yield Job(name, "fmzoo", call_in_subprocess, run_default_command, directories, name)
        if name == LARGE_SET:
            yield Job(name, "fmzoo, two epochs", call_in_subprocess, run_trainer, directories, name, **TWO_EPOCHS)
        for tool, function in PEERS.items():
            if (name, tool) != (LARGE_SET, "EASE"):
                yield Job(name, tool, call_peer, f"collaborative.{function}", directories.data, name)


def run_default_command(directories: Directories, name: str) -> Measurements:
    """Times `fmzoo train`, scores the model, and checks `evaluate` against that and against `implicit`'s NDCG."""
    data, out = directories.data, directories.create_empty_directory()
    measurements = time_command("train", data / name / "train.csv.gz", out=out, **KEYS)
    measurements |= score_model(out, data, name)
    if name != LARGE_SET:
        model, user_count = fmzoo.load(out), read_events(data, name)[0].shape[0]
        metrics = model.evaluate(data / name / "test.csv.gz", top=TOP)
        lists = model.recommend(np.arange(user_count), top=TOP)["item"].to_numpy(int).reshape(-1, TOP)
        expected = measurements["recall"], call_peer("collaborative.compute_ndcg_of_lists", data, name, lists)
        np.testing.assert_allclose([metrics[f"recall@{TOP}"], metrics[f"ndcg@{TOP}"]], expected, atol=1e-4)
    return measurements


def run_trainer(directories: Directories, name: str, **options: Any) -> Measurements:
    """Returns the time of the Trainer alone, with its encoding and its export, and the test metrics."""
    out = directories.create_empty_directory()
    run = fmzoo.train(directories.data / name / "train.csv.gz", out=out, **KEYS, **options)
    return {"seconds": run.seconds["Trainer"]} | score_model(out, directories.data, name)


def score_model(out: Path, data: Path, name: str) -> Measurements:
    """Scores the exported towers' vectors as a peer's factors. An item outside the catalog ranks last."""
    fmzoo.load(out).write_tower_vectors(out)
    matrices = []
    for key, count in zip(KEYS, read_events(data, name)[0].shape, strict=True):
        frame = pd.read_parquet(out / f"{key}s.parquet")
        matrices.append(np.zeros((count, len(frame.vector[0])), np.float32))
        matrices[-1][:, -2] = -1e3 if key == "item" else 1  # The item's offset, and what multiplies it.
        matrices[-1][frame[key].astype(int)] = np.stack(frame.vector)
    return score_test_users(lambda users: matrices[0][users] @ matrices[1].T, data, name)


def format_results(results: Results) -> str:
    columns = [
        ("lastfm", "recall"),
        ("gowalla", "recall"),
        ("ml-1m-implicit", "recall"),
        ("ml-1m-implicit", "hit_rate"),
    ]
    header = [
        "",
        "lastfm",
        "gowalla",
        "ml-1m-implicit",
        "its sampled HR@10",
        *(f"seconds, {name}" for name in EVENT_SETS),
    ]
    rows = [
        [
            tool,
            *(format_metric(results(name, tool, key)) for name, key in columns),
            *(format_number(results(name, tool), 1) for name in EVENT_SETS),
        ]
        for tool in TOOLS
    ]
    return format_table(header, rows)
