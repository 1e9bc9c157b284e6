"""Writes figures and tables into `docs/benchmarks.md`."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from results import Results

PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"
TIMES = "\N{MULTIPLICATION SIGN}"


def format_number(value: float, digits: int = 0, unit: str = "") -> str:
    """Formats a measurement, or returns an empty string for NaN."""
    return "" if math.isnan(value) else f"{value:,.{digits}f}{unit}"


def format_metric(value: float) -> str:
    """Formats a metric with four decimals and no leading zero."""
    return format_number(value, 4).removeprefix("0")


def format_ratio(value: float) -> str:
    """Formats a ratio of speeds with a multiplication sign."""
    return format_number(value, 2 if value < 2 else 1, TIMES)


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns a Markdown table."""
    lines = [f"| {' | '.join(values)} |" for values in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def rewrite_section(section: str, table: str, results: Results) -> None:
    """Replaces what stands between the section's two markers."""
    opening, closing = f"<!-- {section} -->", f"<!-- /{section} -->"
    text = f"{opening}\n{table}\n\n{_describe_runs(results)}\n{closing}"
    PAGE.write_text(re.sub(f"(?s){opening}.*{closing}", lambda _: text, PAGE.read_text("utf-8")), "utf-8")


def _describe_runs(results: Results) -> str:
    counts, cpus = (sorted({job[key] for job in results.jobs.values()}) for key in ("runs", "cpu"))
    if not counts:
        return "Not run."
    runs = "One run each" if counts == [1] else f"Medians of {' or '.join(map(str, counts))} runs"
    return f"{runs}, on the {' and the '.join(cpus)} CPU."
