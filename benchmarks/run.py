"""Runs sections of the benchmark, and publishes each one's figures as soon as it ends.

`accuracy` names a whole section. `accuracy:CatBoost` or `accuracy:adult:CatBoost` names its jobs of that case or tool.
"""

import argparse
import sys
import tempfile
import traceback
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import chart
import page
from jobs import Directories
from results import Results, store_medians

# Each is a module of `sections`, with `iterate_jobs`, `format_results`, and `TIMED = False` if one run is enough.
SECTIONS = [
    *["training", "frappe", "pipeline", "startup", "predict", "interfaces", "accuracy", "record"],
    *["zoo", "ingestion", "scale", "boosting", "serving", "recommend", "retrieval", "catalog", "target_statistics"],
    *["sequences", "labels", "histories", "din_mmoe"],
]


def measure_section(name: str, selection: set[str], data: Path, repeats: int) -> bool:
    """Runs a section's jobs, and returns whether all succeeded.

    The jobs alternate, so that noise affects all alike. One that fails keeps its stored measurements.
    """
    section, runs, failed = import_module(f"sections.{name}"), defaultdict(list), False
    with tempfile.TemporaryDirectory() as scratch:
        for _ in range(repeats if getattr(section, "TIMED", True) else 1):
            for job in section.iterate_jobs(Directories(data, Path(scratch))):
                if not selection <= {job.case, job.tool}:
                    continue
                key = f"{name}/{job.case}/{job.tool}"
                try:
                    runs[key].append(job.run())
                    store_medians(key, runs[key])
                    print(key, *(f"{metric}={value:.4g}" for metric, value in runs[key][-1].items()), flush=True)
                except Exception:
                    failed = True
                    print(f"{key} failed:\n{traceback.format_exc()}", file=sys.stderr)
    return bool(runs) and not failed


def publish_results() -> None:
    """Regenerates the tables and the chart from the stored measurements."""
    for name in SECTIONS:
        results = Results(name)
        page.rewrite_section(name, import_module(f"sections.{name}").format_results(results), results)
    chart.draw_chart()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", default=SECTIONS, help=f"from {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="the public sets' directory")
    parser.add_argument("--repeats", type=int, default=3, help="0 only redraws the tables and the chart")
    flags = parser.parse_args()
    for unknown in {choice.split(":")[0] for choice in flags.only} - {*SECTIONS}:
        parser.error(f"there is no section {unknown!r}; choose from {', '.join(SECTIONS)}")
    if not flags.repeats:
        return publish_results()
    failures = []
    for choice in flags.only:
        name, *selection = choice.split(":")
        if not measure_section(name, set(selection), flags.data.absolute(), flags.repeats):
            failures.append(choice)
        publish_results()
    if failures:
        sys.exit(f"These failed, or name no job: {' '.join(failures)}")


if __name__ == "__main__":
    main()
