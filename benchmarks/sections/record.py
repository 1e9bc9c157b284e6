"""Each model's AUC on frappe, and that of the best on validation over several seeds."""

import statistics
from collections.abc import Iterator

from jobs import Directories, Job
from page import format_metric, format_table
from processes import call_in_subprocess
from public_sets import BINARY
from results import Results
from sections.accuracy import train_and_test

from fmzoo.core.registry import LABELLED_MODELS, MODEL_SPECS

TIMED = False
SEEDS = [0, 1, 2]


def iterate_jobs(directories: Directories) -> Iterator[Job]:
    def create_job(model: str, seed: int) -> Job:
        options = {"model": model, "seed": seed, "target_statistics": False} | (
            {"user": "user", "item": "item"} if MODEL_SPECS[model].requires_user_item_fields else {}
        )
        return Job(
            f"seed{seed}",
            model,
            call_in_subprocess,
            train_and_test,
            BINARY["frappe"],
            directories.data,
            directories.create_empty_directory(),
            **options,
        )

    yield from (create_job(model, SEEDS[0]) for model in LABELLED_MODELS)
    yield from (create_job(select_best_model(Results("record")), seed) for seed in SEEDS[1:])


def select_best_model(results: Results) -> str:
    return max(LABELLED_MODELS, key=lambda model: auc if (auc := results("seed0", model, "valid_auc")) > 0 else 0)


def format_results(results: Results) -> str:
    aucs = {model: [results(f"seed{seed}", model, "auc") for seed in SEEDS] for model in LABELLED_MODELS}
    rows = [
        [model, *map(format_metric, [results("seed0", model, "valid_auc"), *seed_aucs, statistics.fmean(seed_aucs)])]
        for model, seed_aucs in aucs.items()
    ]
    return format_table(["AUC", "validation", *(f"test, seed {seed}" for seed in SEEDS), "mean"], rows)
