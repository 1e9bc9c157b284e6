"""Formats the text that a run prints: the table of columns, the metrics, and the summary."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

from fmzoo.core.config import ReadingConfig
from fmzoo.core.errors import escape_unprintable, format_option, quote_value
from fmzoo.core.object_stores import join_location
from fmzoo.core.schema import HISTORY_COLUMN, FeatureSchema
from fmzoo.core.tasks import get_metric, get_task
from fmzoo.option_registry import FEATURE_TYPE_OPTIONS
from fmzoo.pipeline.run import Run
from fmzoo.serving.metadata import CONFIG_FILE
from fmzoo.serving.versions import SERVING_DIRECTORY

if TYPE_CHECKING:
    import pandas as pd

HEADING_WIDTH = 12
# The heading and the number format of each column of `fmzoo.compare`'s table that is not a metric.
COST_COLUMNS = {
    "seconds": ("training s", ".1f"),
    "megabytes": ("MB", ".2f"),
    "milliseconds": ("ms/1000 rows", ".2f"),
}


def describe_columns(schema: FeatureSchema, notes: Mapping[str, str]) -> str:
    """Returns a table of the label and the features, each with its type and its entry in `notes`."""
    column_types = {
        label_schema.label: f"{label_schema.task} label" for label_schema in schema.label_schemas if label_schema.label
    } | schema.features
    column_types |= {HISTORY_COLUMN: "sequence"} if schema.history else {}
    rows = [(escape_unprintable(name), column_type, notes.get(name, "")) for name, column_type in column_types.items()]
    table = tabulate([("column", "type", ""), *rows], tablefmt="plain", disable_numparse=True)
    *type_options, final_option = (format_option(option.name) for option in FEATURE_TYPE_OPTIONS.values())
    return f"{table}\nCorrect a type with {', '.join(type_options)} or {final_option}.\n"


def describe_encodings(schema: FeatureSchema) -> dict[str, str]:
    """Returns a note for each column whose feature type does not fully determine its encoding."""
    notes = dict.fromkeys(schema.ids, "an id, so the magnitude of a new one is not used")
    notes |= {name: f"split at {separator!r}" for name, separator in schema.separators.items()}
    notes |= {name: f"{length} numbers, projected into one field" for name, length in schema.vector_lengths.items()}
    notes |= {
        name: f"its last {length} items, split at {schema.separators.get(name)!r}"
        for name, length in schema.sequence_lengths.items()
    }
    if schema.history:
        notes[HISTORY_COLUMN] = f"the user's last {schema.history} {'positive ' * get_task(schema.task).is_binary}items"
    if not schema.has_labels:
        notes |= {
            name: f"describes the {group}"
            for group in ("user", "item")
            for name in getattr(schema, group)
            if name not in schema.key_names
        }
    return notes | {
        name: f"an alias of {quote_value(key)}, whose embeddings serve both" for name, key in schema.aliases.items()
    }


def describe_metrics(metrics: Mapping[str, Any]) -> list[str]:
    """Returns a line such as "AUC 0.8000, log loss 0.5000 on 1,000 rows", or one for each of several labels."""
    if "labels" in metrics:
        return [
            f"{escape_unprintable(name)}: {describe_metrics(values)[0]}" for name, values in metrics["labels"].items()
        ]
    return [f"{_format_metric_values(metrics)} on {metrics['rows']:,} rows"]


def describe_baseline(metrics: Mapping[str, Any], schema: FeatureSchema) -> list[str]:
    """Returns a line with the baseline's ranking metrics, if `metrics` have any."""
    name = "the item's mean label" if schema.has_labels else "popularity"
    return [f"{_format_metric_values(metrics['baseline'])} for {name}"] if "baseline" in metrics else []


def describe_comparison(comparison: "pd.DataFrame") -> str:
    """Returns the result of `fmzoo.compare` as a table, with a row for each model."""
    columns = (COST_COLUMNS.get(name) or (get_metric(name).title, ".4f") for name in comparison.columns)
    headings, number_formats = zip(*columns, strict=True)
    rows = [[model, *map(format, values, number_formats)] for model, *values in comparison.itertuples()]
    alignments = ["left", *["right"] * len(headings)]
    return tabulate([["", *headings], *rows], tablefmt="plain", colalign=alignments, disable_numparse=True)


def describe_versions(versions: "pd.DataFrame") -> str:
    """Returns the result of `fmzoo.list_versions` as a table."""
    rows = []
    for number, record in versions.iterrows():
        values = record.dropna()
        metrics = values.get("metrics", {})
        sources = ", ".join(map(escape_unprintable, values.get("data", [])))
        rows.append(
            [
                f"{number}" + (f" (restores {values['restored_from']})" if "restored_from" in values else ""),
                f"{values['time']:%Y-%m-%d %H:%M}" if "time" in values else "",
                escape_unprintable(values.get("model", "")),
                f"{values['rows']:,} rows of {sources}" if "rows" in values else sources,
                "\n".join(describe_metrics(metrics)) if "rows" in metrics else _format_metric_values(metrics),
                escape_unprintable(values.get("gate", "")),
            ]
        )
    headings = ["version", "pushed (UTC)", "model", "data", "validation", "gate"]
    return tabulate(rows, headings, tablefmt="plain", disable_numparse=True)


def describe_run(run: Run, *, show_paths: bool = True) -> str:
    """Returns the summary of `run`. Without `show_paths`, it omits the output files and the commands that use them."""
    is_in_out = run.serving_directory == join_location(run.out, SERVING_DIRECTORY)
    schema, model = run.config.data, shlex.quote(str(run.out if is_in_out else run.serving_directory))
    recommend_arguments = "--users FILE --items FILE" if schema.weights_only else "--users FILE"
    command, arguments = ("predict", "FILE") if schema.has_labels else ("recommend", recommend_arguments)
    checks = [check for check in run.verdict.checks if run.verdict.passed or not check.passed]
    next_commands = [
        f"fmzoo {command} {model} {arguments}{_format_config_flag(run)}",
        f"fmzoo serve {model}",
    ]
    lines_by_heading = {
        "Trained": [f"{run.config.model.name} on {run.fit['rows']:,} rows; {run.fit_report.description}"],
        **run.fit_report.details,
        "Repeat": [_format_hyperparameters(run.fit_report.hyperparameters)] * bool(run.fit_report.hyperparameters),
        "Label": [f"{escape_unprintable(name)}: {run.notes[name]}" for name in schema.label_names if name],
        "Changed": run.changes,
        "Validation": [
            *(line + _describe_validation_rows(run) for line in describe_metrics(run.metrics)),
            *describe_baseline(run.metrics, schema),
        ],
        "Data": run.warnings,
        "Gate" if run.pushed else "Not pushed": [*map(str, checks), *run.verdict.remarks],
        "Model": [str(run.saved_model)] if show_paths and run.pushed else [],
        "Report": [str(run.report)] if show_paths else [],
        "Next": next_commands if show_paths and run.pushed else [],
    }
    return "\n".join(
        f"{'' if index else heading:{HEADING_WIDTH}}{line}"
        for heading, lines in lines_by_heading.items()
        for index, line in enumerate(lines)
    )


def _format_hyperparameters(hyperparameters: Mapping[str, Any]) -> str:
    return " ".join(format_option(name, value) for name, value in hyperparameters.items())


def _format_metric_values(metrics: Mapping[str, Any]) -> str:
    names = [name for name in metrics if name not in ("rows", "baseline")]
    return ", ".join(f"{get_metric(name).title} {metrics[name]:.4f}" for name in names)


def _describe_validation_rows(run: Run) -> str:
    """Returns the clauses that name the time column of the split and the weight column, where there are such."""
    schema = run.config.data
    time_clause = f", the latest by {quote_value(schema.time)}" if schema.time and run.is_held_out else ""
    return time_clause + (f", weighted by {quote_value(schema.weight)}" if schema.weight else "")


def _format_config_flag(run: Run) -> str:
    """Returns the `--config` that `fmzoo predict` needs to read files as the run did, or "" if it needs none."""
    reading = run.config.reading if run.config.data.weights_only else replace(run.config.reading, join=())
    return "" if reading == ReadingConfig() else f" --config {shlex.quote(str(join_location(run.out, CONFIG_FILE)))}"
