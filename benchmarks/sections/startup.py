"""The default command on a small file, against importing TFX and doing nothing."""

from collections.abc import Iterator

import ours
from click_log import ClickLog
from jobs import Directories, Job
from page import format_number, format_ratio, format_table
from processes import run_python, time_call
from results import Results

ROWS = 1000


def iterate_jobs(directories: Directories) -> Iterator[Job]:
    log = ClickLog().write_csv(directories.scratch, ROWS)
    yield Job(
        "small", "fmzoo", ours.time_command, "train", log, out=directories.create_empty_directory(), **ours.CLICKS
    )
    yield Job("small", "import", lambda: {"seconds": time_call(run_python, "-c", "from tfx import v1")})


def format_results(results: Results) -> str:
    importing, training = results("small", "import"), results("small", "fmzoo")
    row = ["seconds", format_number(importing, 1), format_number(training, 1), format_ratio(training / importing)]
    return format_table(["", "`from tfx import v1`", "`fmzoo train`", "as long"], [row])
