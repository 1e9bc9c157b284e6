"""fmzoo through its public interfaces: the command line and `fmzoo.train`."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from jobs import Measurements
from processes import read_peak_megabytes, run_python, time_call

import fmzoo

# For a generated log: any model is pushed, and a short run has one epoch and no hyperparameter search.
CLICKS = {"label": "label", "force": True}
PLAIN_MODEL = {"target_statistics": False, "refit": False}  # What the peers that train the same model do.
ONE_EPOCH = CLICKS | PLAIN_MODEL | {"epochs": 1, "l2": 0.001}


@dataclass(frozen=True)
class RunSummary:
    """The part of a `Run` that can leave its process, and that process's peak memory."""

    metrics: Measurements
    fit: dict[str, Any]
    seconds: Measurements
    megabytes: float


def train(data: Path, **options: Any) -> RunSummary:
    """Calls `fmzoo.train`, and returns a picklable summary."""
    run = fmzoo.train(data, **options)
    return RunSummary(run.metrics, run.fit, run.seconds, read_peak_megabytes())


def time_command(*arguments: object, **options: Any) -> Measurements:
    """Returns the wall time of `fmzoo ARGUMENTS`. The options are spelled as Python keywords."""
    flags = []
    for name, value in options.items():
        text = ",".join(map(str, value)) if isinstance(value, list) else value
        flag = f"--{'no-' * (value is False)}{name.replace('_', '-')}"
        flags.append(flag if isinstance(value, bool) else f"{flag}={text}")
    return {"seconds": time_call(run_python, "-m", "fmzoo", *arguments, *flags)}


@contextmanager
def serve(model: Path) -> Iterator[list[str]]:
    """Runs `fmzoo serve` in a subprocess, and yields its gRPC and REST addresses."""
    arguments = [sys.executable, "-m", "fmzoo", "serve", str(model), "--port=0", "--rest-port=0"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield re.findall(r"[\d.]+:\d+", next(line for line in server.stderr if line.startswith("Serving")))
        finally:
            server.terminate()


def post_request(connection: HTTPConnection, body: str) -> None:
    """Sends one REST Predict request, and raises a RuntimeError if it fails."""
    connection.request("POST", "/v1/models/fmzoo:predict", body)
    if b"outputs" not in (response := connection.getresponse().read()):
        raise RuntimeError(f"the server answered {response!r}")
