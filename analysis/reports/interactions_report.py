"""Renders `interactions.html`: plots and text summaries of the results of `analyze_interactions`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter, ScalarFormatter

from fmzoo.analysis.reports.html import BLUE, GREY, ORANGE, render_as_svg, render_template, truncate_label
from fmzoo.core.tasks import METRICS

Results = Mapping[str, Any]  # The content of `interactions.json`.

SELECTOR_STYLES = {"gbfm": ("shortlist", BLUE), "greedy": ("paper's greedy", ORANGE)}  # The legend label and color.
MAX_HEAT_MAP_FIELDS = 24
MIN_RELATIVE_GAIN = 0.001  # A smaller improvement of the main metric by all pairs together is not reported.


def render_interactions_report(results: Results) -> str:
    """Returns the report's HTML for `results`."""
    plots = {
        "heat_map": _plot_variance_heat_map(results),
        "variance_by_rank": _plot_variance_by_rank(results),
        "metric_by_k": _plot_metric_by_k(results),
        "overlap": _plot_overlap(results),
        "validation_loss": _plot_validation_loss(results),
        "estimated_vs_actual_gain": _plot_estimated_vs_actual_gain(results),
    }
    return render_template(
        "interactions.html",
        label=results["label"],
        field_pairs=results["fm"],
        value_pairs=results["values"],
        shortlist_steps=results["gbfm"],
        plots=plots,
        summaries=summarize_results(results),
    )


def summarize_results(results: Results) -> dict[str, str]:
    """Returns a short text summary of `results` for each section of the report, in the order for printing."""
    return {
        "metrics": _summarize_metrics(results),
        "variance": _summarize_variance(results),
        "top_k": _summarize_top_k(results),
        "overlap": _summarize_overlap(results),
        "value_pairs": _summarize_value_pairs(results),
        "greedy_gain": _summarize_greedy_gain(results),
    }


def _summarize_metrics(results: Results) -> str:
    """Compares the three models' main metric and number of pairs."""
    metric = _get_main_metric(results)
    values = {name: f"{metrics[metric]:.4f}" for name, metrics in results["metrics"].items()}
    return (
        f"Validation {METRICS[metric].title}: {values['fm']} for the FM with all {len(results['fm'])} pairs, "
        f"{values['gbfm']} for GBFM with {_count_selected_pairs(results, 'gbfm')} of them, and {values['greedy']} "
        f"for GBFM under the paper's selector with {_count_selected_pairs(results, 'greedy')}."
    )


def _summarize_variance(results: Results) -> str:
    """States how much of the FM's interaction variance its top pairs have."""
    field_pairs = results["fm"]
    top_pairs = field_pairs[:3]
    return (
        f"The FM's strongest pair is {' × '.join(field_pairs[0]['pair'])}. "  # noqa: RUF001
        f"Its top {len(top_pairs)} of {len(field_pairs)} pairs account for "
        f"{sum(pair['share'] for pair in top_pairs):.0%} of the interaction variance."
    )


def _summarize_top_k(results: Results) -> str:
    """States how many of the FM's top pairs give 90% of the gain of all its pairs."""
    metric, curve = METRICS[_get_main_metric(results)], results["top_k"]
    without_pairs, with_all_pairs = curve[0]["top"], curve[-1]["top"]
    gain = with_all_pairs - without_pairs
    if gain * metric.direction > MIN_RELATIVE_GAIN * abs(without_pairs):
        sufficient_k = next(point["k"] for point in curve if (point["top"] - without_pairs) / gain >= 0.9)
        return (
            f"With no pairs the FM's {metric.title} is {without_pairs:.4f}, and with all of them "
            f"{with_all_pairs:.4f}. The top {sufficient_k} account for 90% of that gain."
        )
    return "The FM's pairs give no clear gain on the validation rows, so their ranking is not informative."


def _summarize_overlap(results: Results) -> str:
    """States how many of the FM's top pairs, at most 5, each selector found."""
    overlap = results["overlap"][:5][-1]
    k = overlap["k"]

    def describe_selector(selector: str) -> str:
        pair_count = min(k, _count_selected_pairs(results, selector))
        if not pair_count:
            return "kept no pair"
        return (
            f"found {overlap[selector]} in {pair_count} selection{'s' * (pair_count != 1)} "
            f"({k * pair_count / len(results['fm']):.1f} expected by chance)"
        )

    return (
        f"Of the FM's top {k} pairs, the shortlist {describe_selector('gbfm')}, and the paper's selector "
        f"{describe_selector('greedy')}."
    )


def _summarize_value_pairs(results: Results) -> str:
    """States how often the values with the largest dot products co-occur."""
    counts = [pair["rows"] for pair in results["values"]]
    return (
        f"The {len(counts)} largest dot products belong to pairs of values that co-occur in a median of "
        f"{np.median(counts):,.0f} training rows, and {counts.count(0)} of them never co-occur."
    )


def _summarize_greedy_gain(results: Results) -> str:
    """Compares the greedy function's estimated gain with the actual gain of the shortlist's accepted steps."""
    steps = results["gbfm"]
    if not steps:
        step_count = sum(map(len, results["steps"].values()))
        return (
            f"The plots show all {step_count} steps that the two selectors tried. The shortlist kept none of its "
            "steps, since none clearly reduced the validation loss, so the greedy function cannot be evaluated here."
        )
    gain_ratio = sum(step["greedy_gain"] for step in steps) / sum(step["train_gain"] for step in steps)
    conclusion = "It is a good estimate here."
    if not 0.5 <= gain_ratio <= 2:
        conclusion = f"It {'underestimates' if gain_ratio < 1 else 'overestimates'} the gain of a full fit."
    return (
        f"For the pairs of the {len(steps)} steps that the shortlist kept, the greedy function estimated "
        f"{gain_ratio:.0%} of the actual reduction in training loss. {conclusion}"
    )


def _get_main_metric(results: Results) -> str:
    return next(iter(results["metrics"]["fm"]))


def _count_selected_pairs(results: Results, selector: str) -> int:
    """Counts the distinct pairs of the selector's accepted steps."""
    return len({tuple(step["pair"]) for step in results[selector]})


def _extract_columns(records: Sequence[Mapping[str, Any]], *keys: str) -> list[list[Any]]:
    """Returns, for each of `keys`, its value in each of `records`."""
    return [[record[key] for record in records] for key in keys]


@render_as_svg(6.4, 5.4)
def _plot_variance_heat_map(axes: Axes, results: Results) -> None:
    """Plots the variance fraction of each pair of the top fields, and marks the pairs that the shortlist selected."""
    ranked_names = list(dict.fromkeys(name for pair in results["fm"] for name in pair["pair"]))
    indices = {name: index for index, name in enumerate(ranked_names[:MAX_HEAT_MAP_FIELDS])}
    fractions = np.full((len(indices), len(indices)), np.nan)
    for pair in results["fm"]:
        if indices.keys() >= set(pair["pair"]):
            first, second = (indices[name] for name in pair["pair"])
            fractions[first, second] = fractions[second, first] = pair["share"]
    mesh = axes.pcolormesh(fractions, cmap="Blues", vmin=0, edgecolors="white", linewidth=1)
    axes.figure.colorbar(mesh, format=PercentFormatter(1, 0), label="fraction of the interaction variance", shrink=0.8)
    marker_positions = [
        [indices[name] + 0.5 for name in step["pair"]]
        for step in results["gbfm"]
        if indices.keys() >= set(step["pair"])
    ]
    if marker_positions:
        x, y = np.vstack([marker_positions, np.fliplr(marker_positions)]).T
        axes.scatter(x, y, color=ORANGE, s=22, label="selected by GBFM")
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1))
    ticks, labels = np.arange(len(indices)) + 0.5, [truncate_label(name) for name in indices]
    axes.set_xticks(ticks, labels, rotation=45, ha="right")
    axes.set_yticks(ticks, labels)
    axes.invert_yaxis()
    axes.grid(False)


@render_as_svg()
def _plot_variance_by_rank(axes: Axes, results: Results) -> None:
    fractions, raw_fractions = _extract_columns(results["fm"], "share", "plain_share")
    ranks = np.arange(1, len(fractions) + 1)
    axes.plot(ranks, fractions, "o-", color=BLUE, label="without main effects")
    axes.plot(ranks, sorted(raw_fractions, reverse=True), "o-", color=GREY, label="with main effects")
    axes.set(xscale="log", xlabel="rank of the pair", ylabel="fraction of the variance")
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.legend()


@render_as_svg()
def _plot_metric_by_k(axes: Axes, results: Results) -> None:
    """Plots the FM's validation metric with only its top k pairs, and with k random pairs."""
    k_values, top_metrics, random_metrics = _extract_columns(results["top_k"], "k", "top", "random")
    axes.plot(k_values, top_metrics, "o-", color=BLUE, label="the top k pairs")
    axes.plot(k_values, random_metrics, "o-", color=GREY, label="k random pairs")
    axes.set_xscale("symlog", linthresh=10, linscale=2)
    axes.set_xticks([tick for tick in (0, 2, 4, 6, 8, 10, 30, 100, 1000) if tick <= k_values[-1]])
    axes.xaxis.set_major_formatter(ScalarFormatter())
    metric_title = METRICS[_get_main_metric(results)].title
    axes.set(xlim=(-0.3, k_values[-1] * 1.1), xlabel="number of pairs, k", ylabel=f"validation {metric_title}")
    axes.legend()


@render_as_svg()
def _plot_overlap(axes: Axes, results: Results) -> None:
    """Plots how many of the FM's top k pairs are among each selector's first k."""
    for key, (label, color) in (SELECTOR_STYLES | {"chance": ("k random pairs", GREY)}).items():
        axes.plot(*_extract_columns(results["overlap"], "k", key), "o-", color=color, label=label)
    axes.set(xlabel="k", ylabel="the FM's top k among the first k selected")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()


@render_as_svg()
def _plot_validation_loss(axes: Axes, results: Results) -> None:
    """Plots each selector's validation loss before boosting and after each step."""
    for selector, (label, color) in SELECTOR_STYLES.items():
        losses, gains, is_accepted = _extract_columns(results["steps"][selector], "loss", "gain", "kept")
        initial_loss = losses[0] + max(gains[0], 0)
        axes.plot([initial_loss, *losses], "o-", color=color, label=label, markerfacecolor="white")
        axes.plot(np.flatnonzero(is_accepted) + 1, np.array(losses)[is_accepted], "o", color=color)
    axes.set(xlabel="step (hollow: dropped)", ylabel="validation loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()


@render_as_svg()
def _plot_estimated_vs_actual_gain(axes: Axes, results: Results) -> None:
    """Plots each step's reduction in training loss against the greedy function's estimate of it."""
    for selector, (label, color) in SELECTOR_STYLES.items():
        estimated_gains, actual_gains = _extract_columns(results["steps"][selector], "greedy_gain", "train_gain")
        axes.plot(estimated_gains, actual_gains, "o", color=color, label=label)
    axes.set(xscale="log", yscale="log", xlabel="the pair's greedy gain", ylabel="reduction in training loss")
    limits = min(axes.get_xlim()[0], axes.get_ylim()[0]), max(axes.get_xlim()[1], axes.get_ylim()[1])
    axes.plot(limits, limits, "--", color=GREY, label="equal")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    axes.legend()
