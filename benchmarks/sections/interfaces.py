"""The time of everything that a user calls. Needs no peers, so it runs on either TFX version."""

import json
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from importlib.metadata import version
from pathlib import Path
from typing import Any

import ours
from click_log import ClickLog
from jobs import Directories, Job, Measurements
from page import format_number, format_table
from processes import call_in_subprocess, time_call
from results import Results

import fmzoo
from fmzoo.core.registry import LABELLED_MODELS, MODEL_SPECS

TFX_VERSIONS = {"A": "1.16", "B": "1.21"}  # By their keys in results.json.
ENVIRONMENT = "A" if version("tfx").startswith(TFX_VERSIONS["A"]) else "B"
SMALL, LARGE, USERS = 1000, 1_000_000, 100
NARROW, WIDE = ClickLog(counts=3, ids=7), ClickLog(counts=50, ids=150)
COMMANDS = ["train", "predict", "evaluate", "explain", "embeddings", "recommend", "compare", "interactions", "compile"]
MODEL_COMMANDS = COMMANDS[1:6]
ONE_EPOCH = "training: {epochs: 1, l2: 1e-5}"


@dataclass(frozen=True)
class Case:
    """A generated log of some shape and length."""

    log: ClickLog
    rows: int

    def supports_model(self, model: str) -> bool:
        """Whether the model accepts this many fields."""
        return (fields := MODEL_SPECS[model].field_counts) is None or self.log.counts + self.log.ids in fields

    def build_options(self, directories: Directories) -> dict[str, Any]:
        """Returns the options of a training call. `compare` and `interactions` take epochs only from a file."""
        (config := directories.create_empty_directory() / "fmzoo.yaml").write_text(
            ONE_EPOCH if self.rows == LARGE else ""
        )
        return {"label": "label", "config": str(config), "out": directories.create_empty_directory()}

    def build_calls(self, directories: Directories, model: Path) -> dict[str, tuple[list[Path], dict[str, Any]]]:
        """Returns each command's files and options. The first command pushes `model` for the others."""
        log, users, items = (self.log.write_csv(directories.scratch, rows) for rows in (self.rows, USERS, SMALL))
        item, user = f"C{self.log.ids - 1}", f"C{self.log.ids - 2}"
        calls = {
            "train": ([log], self.build_options(directories) | {"force": True, "item": item, "out": model}),
            **{name: ([log], {}) for name in ("predict", "evaluate", "explain")},
            "embeddings": ([], {"field": item}),
            "recommend": ([], {"users": users, "items": items, "keys": [user, item]}),
            "compare": ([log], self.build_options(directories) | {"models": ["fm", "deepfm"]}),
            "compile": (
                [log],
                self.build_options(directories) | {"pipeline_root": directories.create_empty_directory().as_uri()},
            ),
        }
        return calls | (
            {"interactions": ([log], self.build_options(directories))} if self.supports_model("gbfm") else {}
        )


CASES = {"narrow": Case(NARROW, SMALL), "wide": Case(WIDE, SMALL), "million": Case(NARROW, LARGE)}


def iterate_jobs(directories: Directories) -> Iterator[Job]:
    for name, case in CASES.items():
        yield Job(name, f"commands-{ENVIRONMENT}", time_commands, case, directories)
        yield Job(name, f"python-{ENVIRONMENT}", call_in_subprocess, time_python_api, case, directories)
        yield Job(name, f"models-{ENVIRONMENT}", call_in_subprocess, time_trainers, case, directories)


def time_commands(case: Case, directories: Directories) -> Measurements:
    """Returns the seconds of each command, each in a new process."""
    model, measurements = directories.create_empty_directory(), {}
    for name, (files, options) in case.build_calls(directories, model).items():
        measurements[name] = ours.time_command(name, *[model] * (name in MODEL_COMMANDS), *files, **options)["seconds"]
    return measurements | {"serve": time_first_response(model, case.log)}


def time_first_response(model: Path, log: ClickLog) -> float:
    """Returns the seconds from starting the server to its first response."""
    row = {f"I{i}": [1] for i in range(log.counts)} | {f"C{i}": ["x"] for i in range(log.ids)}
    start = time.perf_counter()
    with ours.serve(model) as (_, rest), closing(HTTPConnection(rest)) as connection:
        ours.post_request(connection, json.dumps({"inputs": row}))
        return time.perf_counter() - start


def time_python_api(case: Case, directories: Directories) -> Measurements:
    """Returns the seconds of each Python call, in a process that has trained once."""
    _warm_up(directories)
    model, measurements, loaded = directories.create_empty_directory(), {}, None
    for name, (files, options) in case.build_calls(directories, model).items():
        if name in MODEL_COMMANDS and not loaded:
            start, loaded = time.perf_counter(), fmzoo.load(model)
            measurements["load"] = time.perf_counter() - start
        measurements[name] = time_call(getattr(loaded if name in MODEL_COMMANDS else fmzoo, name), *files, **options)
    return measurements


def time_trainers(case: Case, directories: Directories) -> Measurements:
    """Returns each model's Trainer seconds. They share a run directory, so that earlier steps are cached."""
    _warm_up(directories)
    log, options, measurements = case.log.write_csv(directories.scratch, case.rows), case.build_options(directories), {}
    for model in sorted(
        filter(case.supports_model, LABELLED_MODELS), key=lambda model: MODEL_SPECS[model].requires_user_item_fields
    ):
        user_item_options = {"user": "C0", "item": "C1"} if MODEL_SPECS[model].requires_user_item_fields else {}
        measurements[model] = fmzoo.train(
            log, model=model, reset=True, force=True, **user_item_options, **options
        ).seconds["Trainer"]
    return measurements


def _warm_up(directories: Directories) -> None:
    fmzoo.train(
        NARROW.write_csv(directories.scratch, USERS), out=directories.create_empty_directory(), **ours.ONE_EPOCH
    )


def format_results(results: Results) -> str:
    lines = [
        *((f"`fmzoo {name}`", "commands", name) for name in [*COMMANDS, "serve"]),
        *((f"`{name}()`", "python", name) for name in ["load", *COMMANDS]),
        *((f"Trainer, `{name}`", "models", name) for name in LABELLED_MODELS),
    ]
    columns = [(case, environment) for case in CASES for environment in TFX_VERSIONS]
    rows = [
        [
            title,
            *(
                format_number(results(case, f"{interface}-{environment}", name), 2 if interface == "python" else 1)
                for case, environment in columns
            ),
        ]
        for title, interface, name in lines
    ]
    return format_table(
        ["seconds", *(f"{case}, TFX {TFX_VERSIONS[environment]}" for case, environment in columns)], rows
    )
