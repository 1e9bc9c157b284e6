"""Runs a command or a function in a fresh process, so that no measurement inherits another's imports or memory."""

import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

PEERS_PYTHON = Path(__file__).parents[1] / ".venv-peers/bin/python"
os.environ["NO_GCE_CHECK"] = "true"  # Or Google's client, which TFX imports, probes for a cloud machine.


def time_call(function: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    """Returns the wall time of one call, in seconds."""
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


def read_peak_megabytes() -> float:
    """Returns this process's peak resident memory. `getrusage` would count its parent's too."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def run_python(*arguments: object, interpreter: str | Path = sys.executable) -> None:
    """Runs a Python subprocess, and raises a RuntimeError with its stderr if it fails."""
    command = [str(word) for word in (interpreter, *arguments)]
    process = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, errors="replace")
    if process.returncode:
        raise RuntimeError(f"{' '.join(command)} ended with status {process.returncode}:\n{process.stderr[-3000:]}")


def call_in_subprocess(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Calls a module-level function in a new process, and returns its result."""
    return _call_with_interpreter(sys.executable, f"{function.__module__}.{function.__name__}", arguments, keywords)


def call_peer(function: str, *arguments: Any, **keywords: Any) -> Any:
    """Calls `module.function` of `peers` in the peers' environment, which alone can import it."""
    return _call_with_interpreter(PEERS_PYTHON, f"peers.{function}", arguments, keywords)


def _call_with_interpreter(interpreter: str | Path, function: str, arguments: tuple, keywords: dict[str, Any]) -> Any:
    """Passes the arguments and the result through one pickle file."""
    with tempfile.TemporaryDirectory() as directory:
        payload_path = Path(directory, "letter")
        payload_path.write_bytes(pickle.dumps((arguments, keywords)))
        run_python(__file__, function, payload_path, interpreter=interpreter)
        return pickle.loads(payload_path.read_bytes())


def _run_payload(function: str, payload_path: Path) -> None:
    """The subprocess's half of `_call_with_interpreter`."""
    module, _, name = function.rpartition(".")
    arguments, keywords = pickle.loads(payload_path.read_bytes())
    payload_path.write_bytes(pickle.dumps(getattr(import_module(module), name)(*arguments, **keywords)))


if __name__ == "__main__":
    _run_payload(sys.argv[1], Path(sys.argv[2]))
