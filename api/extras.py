"""Reports what to install when the `pipeline` extra is missing."""

from collections.abc import Iterator
from contextlib import contextmanager


class MissingExtraError(ImportError):
    """A package of the `pipeline` extra is not installed."""


@contextmanager
def require_pipeline_extra() -> Iterator[None]:
    """Converts a `ModuleNotFoundError` in its block to a `MissingExtraError` that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"this needs the pipeline extra ({error.name} is missing); "
            "in fmzoo's checkout, run: uv pip install '.[pipeline]'"
        ) from error
