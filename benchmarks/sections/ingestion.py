"""From 1 GB of CSV to typed and split Parquet, against DuckDB's bare conversion."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

import duckdb
from click_log import ClickLog
from jobs import Directories, Job, Measurements
from page import format_number, format_table
from processes import call_in_subprocess, read_peak_megabytes, time_call
from results import Results

ROWS = 4_000_000
TITLES = {
    "bare": "DuckDB's bare conversion to Parquet",
    "example_gen": "ExampleGen: typed, split and sampled",
    "inference": "schema inference before that",
}


def iterate_jobs(directories: Directories) -> Iterator[Job]:
    log = ClickLog().write_csv(directories.scratch, ROWS)
    functions = {"inference": measure_inference, "bare": convert_with_duckdb, "example_gen": measure_example_gen}
    for name, function in functions.items():
        yield Job("csv", name, call_in_subprocess, function, log, directories.create_empty_directory())


def convert_with_duckdb(log: Path, out: Path) -> Measurements:
    return _measure_cost(duckdb.execute, f"COPY (FROM read_csv('{log}')) TO '{out}/bare.parquet'")


def measure_inference(log: Path, out: Path) -> Measurements:
    from fmzoo.run_context import resolve_run_context

    return _measure_cost(resolve_run_context, log, {"label": "label"}, None)


def measure_example_gen(log: Path, out: Path) -> Measurements:
    import apache_beam as beam
    from tfx.types.standard_artifacts import Examples

    from fmzoo.pipeline.components import ExampleGen

    examples, sample = Examples(), Examples()
    examples.uri, sample.uri = f"{out}/examples", f"{out}/sample"
    arguments = call_in_subprocess(infer_config_json, log), json.dumps({"train": [str(log)], "eval": []}), ""
    return _measure_cost(ExampleGen.test_call, examples, sample, *arguments, beam.Pipeline("FnApiRunner"))


def infer_config_json(log: Path) -> str:
    from fmzoo.run_context import resolve_run_context

    return resolve_run_context(log, {"label": "label"}, None).config.model_dump_json()


def _measure_cost(function: Callable[..., object], *arguments: object) -> Measurements:
    return {
        "imports": read_peak_megabytes(),
        "seconds": time_call(function, *arguments),
        "megabytes": read_peak_megabytes(),
    }


def format_results(results: Results) -> str:
    rows = [
        [
            title,
            format_number(results("csv", function), 1),
            *(format_number(results("csv", function, part)) for part in ("megabytes", "imports")),
        ]
        for function, title in TITLES.items()
    ]
    return format_table(["", "seconds", "peak MB", "of which imports"], rows)
