"""Renders `report.html`, the self-contained report of a training run."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from fmzoo.analysis.reports.html import BLUE, GREY, ORANGE, render_as_svg, render_template, truncate_label
from fmzoo.core.fit_report import FitReport
from fmzoo.core.schema import FeatureSchema
from fmzoo.core.tasks import get_metric, get_task
from fmzoo.serving.validation_result import ValidationResult

Findings = Mapping[str, Any]

PLOT_SIZE = 4.6, 3.4


def render_training_report(
    schema: FeatureSchema,
    model_name: str,
    *,
    version: int | None,
    validation_result: ValidationResult,
    fit_report: FitReport,
    findings: Findings,
    anomalies: Sequence[str],
    durations: Mapping[str, float | None],
) -> str:
    """Returns the report's HTML.

    Args:
        schema: The run's schema.
        model_name: The value of the `model` option.
        version: The number of the pushed version, or None if the model was not pushed.
        validation_result: The gate's checks and remarks.
        fit_report: The learning curves and the number of training rows.
        findings: The Evaluator's warnings and, under "labels", each `LabelEvaluation.findings`.
        anomalies: Descriptions of the ExampleValidator's anomalies.
        durations: Each component's duration, or None where a cached result was reused.
    """
    return render_template(
        "report.html",
        schema=schema,
        model_name=model_name,
        version=version,
        validation_result=validation_result,
        fit_summary=fit_report.summary,
        findings=findings,
        labels=[
            _prepare_label(label_schema, findings["labels"][label_schema.label])
            for label_schema in schema.label_schemas
        ],
        anomalies=anomalies,
        durations=durations,
        learning_plot=_plot_learning_curves(fit_report),
    )


def _prepare_label(label_schema: FeatureSchema, findings: Findings) -> dict[str, Any]:
    """Returns one label's `findings`, with its `schema`, its plots and the titles of its metrics."""
    task, plots = get_task(label_schema.task), {}
    if task.has_labels:
        plots["Calibration"] = _plot_calibration_curves(findings, task.is_multiclass)
    if task.is_binary:
        plots["ROC curve"] = _plot_roc_curves(findings)
    return {
        **findings,
        "schema": label_schema,
        "plots": plots,
        "importance_plot": findings.get("importance") and _plot_importances(findings["importance"]),
        "metric_titles": {
            name: get_metric(name).title for name in findings["metrics"] if name not in ("rows", "baseline")
        },
    }


@render_as_svg(*PLOT_SIZE)
def _plot_learning_curves(axes: Axes, fit_report: FitReport) -> None:
    for name, losses in fit_report.learning_curves.items():
        axes.plot(range(1, len(losses) + 1), losses, "o-", color=GREY if name == "training" else BLUE, label=name)
    if fit_report.selected_iteration:
        axes.axvline(fit_report.selected_iteration, color=ORANGE, linestyle="--", label="selected")
    axes.set(xlabel=fit_report.iteration_name, ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend()


@render_as_svg(*PLOT_SIZE)
def _plot_roc_curves(axes: Axes, findings: Findings) -> None:
    _draw_model_curves(axes, findings, "roc", "-")
    axes.set(xlabel="false positive rate", ylabel="true positive rate")


@render_as_svg(*PLOT_SIZE)
def _plot_calibration_curves(axes: Axes, findings: Findings, is_multiclass: bool) -> None:
    _draw_model_curves(axes, findings, "calibration", "o-")
    names = ("probability of the predicted class", "accuracy") if is_multiclass else ("mean prediction", "mean label")
    axes.set(xlabel=f"{names[0]}, by decile", ylabel=names[1])


def _plot_importances(importances: Findings) -> str:
    """Plots the "columns" in `compute_report_importances`'s result, with two standard errors."""
    names, values, errors = zip(*importances["columns"], strict=True)
    metric, column_count = get_metric(importances["metric"]), importances["input_count"]

    @render_as_svg(7, 0.9 + 0.24 * len(names))
    def plot_bars(axes: Axes) -> None:
        axes.barh(range(len(names)), values, 0.7, xerr=[2 * error for error in errors], color=BLUE, ecolor=ORANGE)
        axes.axvline(0, color=GREY, linewidth=1)
        axes.set_yticks(range(len(names)), [truncate_label(name, 32) for name in names])
        axes.set(
            xlabel=f"{'drop' if metric.direction > 0 else 'rise'} in {metric.title} when the column is shuffled",
            ylabel=f"{len(names)} of {column_count:,} columns" if len(names) < column_count else "",
            ylim=(len(names) - 0.4, -0.6),
            axisbelow=True,
        )
        axes.yaxis.grid(False)

    return plot_bars()


def _draw_model_curves(axes: Axes, findings: Findings, curve_name: str, line_style: str) -> None:
    """Draws the curve `curve_name` of the baseline and of the candidate, and the diagonal."""
    if baseline := findings["last"]:
        axes.plot(*baseline[curve_name], line_style, color=ORANGE, label=f"version {baseline['version']}")
    x_values, y_values = findings[curve_name]
    axes.plot(x_values, y_values, line_style, color=BLUE, label="this model")
    limits = [min(x_values, default=0), max(x_values, default=0)]
    axes.plot(limits, limits, "--", color=GREY, linewidth=1)
    axes.legend()
