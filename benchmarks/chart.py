"""Draws `docs/benchmarks.svg` from the stored results: wins to the right of a line, and losses to its left."""

import math
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from page import PAGE, format_metric, format_ratio
from public_sets import BINARY, RATINGS
from results import CPUS, Results
from sections import frappe, pipeline, predict, training
from sections.accuracy import compute_seed_mean

WIN_COLOR, LOSS_COLOR, NOTE_COLOR = "#0969da", "#d1570a", "#59636e"
STYLE: dict[Any, Any] = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "fmzoo"}


class Bar(NamedTuple):
    subject: str
    peer: str
    lead: float  # Negative for a loss.
    text: str


def list_speed_bars() -> list[Bar]:
    rates, to_auc, scoring, startup = map(Results, ["training", "frappe", "predict", "startup"])
    speeds = [
        *(
            (
                f"{name} training",
                peer,
                min(training.compute_speedup(rates, f"{name.lower()}-{cpu}", peer) for cpu in CPUS),
            )
            for name in ("DeepFM", "FM")
            for peer in training.PEERS
        ),
        (f"frappe, to AUC {frappe.TARGET}", "FuxiCTR", frappe.compute_speedup(to_auc, "seconds_to_target")),
        ("frappe, whole run", "FuxiCTR", frappe.compute_speedup(to_auc, "seconds")),
        ("file to pushed model", "stock TFX", pipeline.compute_speedup(Results("pipeline"), "search")),
        ("the same, 1,000 rows", "TFX's import", startup("small", "import") / startup("small", "fmzoo")),
        ("predict from a file", "bare signature", predict.compute_speedup(scoring, "seconds")),
    ]
    return [Bar(subject, peer, math.log(speed), format_ratio(speed)) for subject, peer, speed in speeds]


def list_accuracy_bars() -> list[Bar]:
    results, bars = Results("accuracy"), []
    for name in BINARY:
        ours = compute_seed_mean(results, name, "deepfm", "auc")
        for peer, tools in [("LightGBM", ["LightGBM", "LightGBM+stop"]), ("CatBoost", ["CatBoost"])]:
            theirs = max(results(name, tool, "auc") for tool in tools)
            bars.append(
                Bar(f"{name} AUC", peer, ours / theirs - 1, f"{format_metric(ours)} vs {format_metric(theirs)}")
            )
    for name in RATINGS:
        ours, theirs = results(name, "fm", "rmse"), results(name, "myFM", "rmse")
        bars.append(Bar(f"{name} RMSE", "myFM", 1 - ours / theirs, f"{format_metric(ours)} vs {format_metric(theirs)}"))
    return bars


def draw_panel(axes: Axes, title: str, note: str, bars: list[Bar]) -> None:
    """Draws the bars that have a measurement, each with its text on the opposite side of the axis."""
    bars = [bar for bar in bars if not math.isnan(bar.lead)]
    colors = [WIN_COLOR if bar.lead >= 0 else LOSS_COLOR for bar in bars]
    axes.barh([f"{bar.subject} vs {bar.peer}" for bar in bars], [bar.lead for bar in bars], 0.7, color=colors)
    for index, bar in enumerate(bars):
        offset, alignment = (-4, "right") if bar.lead >= 0 else (4, "left")
        axes.annotate(bar.text, (0, index), (offset, 0), textcoords="offset points", ha=alignment, va="center")
    limit = max((abs(bar.lead) for bar in bars), default=0) or 1
    axes.set(xlim=(-limit, limit), xticks=[], frame_on=False)
    axes.axvline(0, color=NOTE_COLOR, linewidth=0.8)
    axes.invert_yaxis()
    axes.tick_params(left=False)
    axes.set_title(title, fontweight="bold")
    axes.set_xlabel(note, color=NOTE_COLOR)


def draw_chart() -> None:
    """Writes the chart beside the benchmarks page."""
    with matplotlib.rc_context(STYLE):
        figure = Figure((10.5, 3.8), layout="constrained")
        speed, accuracy = figure.subplots(1, 2)
        draw_panel(speed, "fmzoo's speed", "Log scale. Blue is faster, orange slower.", list_speed_bars())
        draw_panel(
            accuracy, "fmzoo's accuracy, untuned", "DeepFM's AUC, FM's RMSE. Blue is better.", list_accuracy_bars()
        )
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})
