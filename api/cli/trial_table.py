"""Formats the result of `fmzoo tune`."""

import math
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

from fmzoo.core.tasks import get_metric

if TYPE_CHECKING:
    from fmzoo.tuning import TuningResult

LISTED_TRIAL_COUNT = 5


def describe_trials(result: "TuningResult") -> str:
    """Returns a table of the best trials and of the first one, which is the baseline."""
    numbers = list(dict.fromkeys([*result.trials.index[:LISTED_TRIAL_COUNT], 1]))
    trials = result.trials.loc[numbers].drop(columns="seconds").dropna(axis="columns", how="all")
    headings = [get_metric(name).title if name in result.metrics else name for name in trials.columns]
    rows = [
        [number, *(_format_value(value, ".4f" if name in result.metrics else "g") for name, value in trial.items())]
        for number, trial in trials.iterrows()
    ]
    return tabulate([["trial", *headings], *rows], tablefmt="plain", disable_numparse=True)


def _format_value(value: Any, number_format: str) -> str:
    """Formats a metric or an option. NaN marks an option that the trial's model lacks, or a diverged trial."""
    if isinstance(value, list):
        return ",".join(map(str, value))
    if isinstance(value, float):
        return "-" if math.isnan(value) else format(value, number_format)
    return str(value)
