"""What a section of the benchmark is made of."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Measurements = dict[str, float]


class Job:
    """One tool's measurement of one case. `measure` gets the arguments that follow it."""

    def __init__(
        self, case: str, tool: str, measure: Callable[..., Measurements], *arguments: Any, **keywords: Any
    ) -> None:
        self.case, self.tool = case, tool
        self.run = lambda: measure(*arguments, **keywords)


@dataclass(frozen=True)
class Directories:
    """Where the public data sets are, and where jobs may write."""

    data: Path
    scratch: Path

    def create_empty_directory(self) -> Path:
        """Returns a new directory, so that the pipeline's cache is empty."""
        return Path(tempfile.mkdtemp(dir=self.scratch))
