"""One function `run_<command>` for each command. It takes the parsed flags, and may return an exit status."""

import json
import logging
import shlex
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from fmzoo import demo, version_history, workflows
from fmzoo.cli import EXIT_NOT_PUSHED, EXIT_SUCCESS
from fmzoo.cli.csv_output import write_csv
from fmzoo.cli.trial_table import describe_trials
from fmzoo.core.errors import escape_unprintable
from fmzoo.logs import redirect_logs
from fmzoo.model import Model
from fmzoo.serving.versions import find_version
from fmzoo.summaries import describe_baseline, describe_comparison, describe_metrics, describe_run, describe_versions

SIGNAL_POLL_SECONDS = 0.5


def run_train(**options: Any) -> int:
    """Trains a model and prints the run's summary. A worker that is not the chief prints none, and succeeds."""
    run = workflows.train(**options)
    if not run.is_chief:
        return EXIT_SUCCESS
    print(describe_run(run))
    return EXIT_SUCCESS if run.pushed else EXIT_NOT_PUSHED


def run_compare(**options: Any) -> None:
    """Prints the table of models, and the command that pushes the best one."""
    comparison = workflows.compare(**options)
    print(describe_comparison(comparison))
    print(f"\nTo push {workflows.find_best_model(comparison)}:\n{_format_push_command(options)}")


def run_tune(**options: Any) -> None:
    """Prints the best trials, and the command that pushes the best one."""
    from fmzoo.tuning import tune  # No other command needs Optuna.

    try:
        result = tune(**options)
    except KeyboardInterrupt:
        print("The finished trials are saved. To resume, repeat the command without --restart.", file=sys.stderr)
        raise
    print(describe_trials(result))
    print(f"\nTo push trial {result.trials.index[0]} of {len(result.trials)}:\n{_format_push_command(options)}")


def run_compile(**options: Any) -> None:
    """Compiles the pipeline for Kubeflow, and prints the file's path."""
    print(workflows.compile(**options))


def run_interactions(**options: Any) -> None:
    """Analyzes the feature interactions, and prints their summary and the report's path."""
    results = workflows.interactions(**options)
    from fmzoo.analysis.reports.interactions_report import summarize_results

    for line in summarize_results(results).values():
        print(escape_unprintable(line))
    print(f"Page: {Path(options['out'], workflows.INTERACTIONS_REPORT_FILE)}")


def run_versions(out: str, as_json: bool) -> None:
    """Prints the versions, oldest first."""
    versions = version_history.list_versions(out)
    print(
        versions.reset_index().to_json(orient="records", date_format="iso") if as_json else describe_versions(versions)
    )


def run_rollback(out: str, to: int | None) -> None:
    """Restores a version, and prints the new one."""
    number = version_history.rollback(out, to=to)
    print(describe_versions(version_history.list_versions(out).loc[[number]]))


def run_demo(out: str | None, verbose: bool) -> None:
    """Trains on generated clicks and plays, and queries the served models."""
    demo.train_and_query(out, verbose)


def run_predict(model: str, files: list[str], verbose: bool, **reading: Any) -> None:
    """Writes the predictions as CSV. All rows are scored first, so that an invalid one leaves no partial output."""
    with _reserve_stdout(verbose) as stdout:
        predictions = Model(model, verbose=verbose).predict(files, **reading)
        write_csv([pa.table({"prediction": predictions} if predictions.ndim == 1 else predictions)], stdout)


def run_recommend(model: str, verbose: bool, **options: Any) -> None:
    """Writes the top items for each user as CSV."""
    with _reserve_stdout(verbose) as stdout:
        write_csv(Model(model, verbose=verbose).iterate_recommendations(**options), stdout)


def run_similar(model: str, items: str, top: int, verbose: bool, **reading: Any) -> None:
    """Writes the `top` nearest items to each item as CSV."""
    with _reserve_stdout(verbose) as stdout:
        write_csv(Model(model, verbose=verbose).iterate_similar_items(items, top=top, **reading), stdout)


def run_explain(model: str, files: list[str], verbose: bool, **reading: Any) -> None:
    """Writes the terms of each row's logit as CSV."""
    with _reserve_stdout(verbose) as stdout:
        write_csv(Model(model, verbose=verbose).iterate_explanations(files, **reading), stdout)


def run_embeddings(model: str, field: str | None, towers: str, verbose: bool) -> None:
    """Writes the embeddings of the column `field` as CSV, or else the towers' vectors to the directory `towers`."""
    with _reserve_stdout(verbose) as stdout:
        if field is None:
            Model(model, verbose=verbose).write_tower_vectors(towers)
        else:
            write_csv([Model(model, verbose=verbose).read_embeddings(field)], stdout)


def run_evaluate(model: str, files: list[str], as_json: bool, verbose: bool, **options: Any) -> None:
    """Prints the metrics and any baseline's, as lines or as JSON, in which an undefined metric is null."""
    with redirect_logs(verbose=verbose):
        loaded_model = Model(model, verbose=verbose)
        metrics = loaded_model.evaluate(files, **options)
    if as_json:
        print(json.dumps(json.loads(json.dumps(metrics), parse_constant=lambda _: None)))
    else:
        print(*describe_metrics(metrics), *describe_baseline(metrics, loaded_model.declaration), sep="\n")


def run_importance(model: str, files: list[str], verbose: bool, **options: Any) -> None:
    """Writes each column's permutation importance and its standard error as CSV."""
    with _reserve_stdout(verbose) as stdout:
        importances = Model(model, verbose=verbose).importance(files, **options)
        write_csv(
            [pa.Table.from_pandas(importances.astype({"importance": "float32", "standard_error": "float32"}))], stdout
        )


def run_serve(model: str | None, model_config_file: str | None, host: str, verbose: bool, **options: Any) -> None:
    """Serves the models until the process receives SIGINT or SIGTERM."""
    if model is not None:
        find_version(model)  # Rejects a wrong path before TensorFlow is imported.
    stop_event = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop_event.set())
    with redirect_logs(verbose=verbose):
        from fmzoo.serving import server

        with server.serve(model, model_config_file=model_config_file, host=host, **options) as ports:
            subject = model_config_file or repr(options["name"])
            print(
                f"Serving {subject}: gRPC on {host}:{ports.grpc}, REST on {host}:{ports.rest}",
                file=sys.stderr,
                flush=True,
            )
            if not verbose:
                for logger_name in ("fmzoo.serving", "aiohttp", "grpc"):
                    logging.getLogger(logger_name).addHandler(logging.StreamHandler(sys.stderr))
            # A signal that is delivered to another thread does not interrupt a wait.
            while not stop_event.wait(SIGNAL_POLL_SECONDS):
                pass


def _format_push_command(options: Mapping[str, Any]) -> str:
    """Returns the shell command that trains on the files in `options` with the best configuration."""
    output_directory = Path(options["out"])
    command = ["fmzoo", "train", *options["data"]]
    command += [argument for path in options["valid"] for argument in ("--valid", path)]
    command += ["--config", str(output_directory / workflows.BEST_CONFIG_FILE), "--out", str(output_directory)]
    return shlex.join(command)


@contextmanager
def _reserve_stdout(verbose: bool) -> Iterator[BinaryIO]:
    """Yields the original stdout, while the frameworks' output is redirected away from it."""
    stdout = sys.stdout.buffer
    with redirect_logs(verbose=verbose):
        yield stdout
