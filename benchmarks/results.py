"""The measured figures, kept in `results.json` with one line for each `section/case/tool`."""

import fcntl
import json
import math
import statistics
from pathlib import Path

from jobs import Measurements

FILE = Path(__file__).with_name("results.json")
CPUS = ["bfloat16", "float32"]  # The shortest numbers that a CPU multiplies itself.
CPU = "bfloat16" if "bf16" in Path("/proc/cpuinfo").read_text() else "float32"


class Results:
    """One section's stored figures."""

    def __init__(self, section: str) -> None:
        with FILE.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            stored = json.load(file)
        self.jobs = {tuple(key.split("/")[1:]): job for key, job in stored.items() if key.startswith(f"{section}/")}

    def __call__(self, case: str, tool: str, key: str = "seconds") -> float:
        """NaN where nothing was measured, so that a ratio of it is NaN too."""
        return self.jobs.get((case, tool), {}).get(key, math.nan)


def store_medians(key: str, runs: list[Measurements]) -> None:
    """Keeps each figure's median. The lock lets another process store its own meanwhile."""
    names = dict.fromkeys(name for run in runs for name in run)
    medians = {name: float(f"{statistics.median(run[name] for run in runs if name in run):.6g}") for name in names}
    with FILE.open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        stored = json.load(file) | {key: medians | {"runs": len(runs), "cpu": CPU}}
        lines = ",\n".join(f"{json.dumps(job)}: {json.dumps(stored[job])}" for job in sorted(stored))
        file.seek(0)
        file.write(f"{{\n{lines}\n}}\n")
        file.truncate()
