"""The public exceptions, and the formatting of values and options in messages."""

import shlex
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import islice

MAX_QUOTED_LENGTH = 60

_is_command_line = threading.Event()  # Not a context variable, which Beam's threads would not inherit.


class InputError(ValueError):
    """Invalid data or options. The message is one line that names the cause and the fix."""


class StorageError(OSError):
    """A request to an object store failed. The message is one line that names the URI and the cause."""


class Diverged(RuntimeError):
    """The training loss became too large or not finite."""


def escape_unprintable(name: str) -> str:
    """Returns `name`, or its `repr` if it has control characters."""
    return name if name.isprintable() else repr(name)


def quote_value(value: object) -> str:
    """Formats a user's value for a message: quoted, truncated, on one line and without control characters."""
    text = str(value)
    return repr(text if len(text) <= MAX_QUOTED_LENGTH else text[: MAX_QUOTED_LENGTH - 3] + "...")


def format_list(values: Iterable[object], limit: int = 12) -> str:
    """Joins the first `limit` quoted values with commas, and marks any further ones with an ellipsis."""
    quoted_values = [quote_value(value) for value in islice(values, limit + 1)]
    return ", ".join(quoted_values[:limit]) + (", ..." if len(quoted_values) > limit else "")


def suggest_closest_name(name: str, names: Iterable[str]) -> str:
    """Returns "did you mean ...? " for the one of `names` that resembles `name`, or "" if none does."""
    names_by_casefold = {candidate.casefold(): candidate for candidate in names}
    matches = get_close_matches(name.casefold(), names_by_casefold, n=1)
    return f"did you mean {quote_value(names_by_casefold[matches[0]])}? " if matches else ""


def format_option(name: str, value: object = None) -> str:
    """Spells an option as the caller would type it: a flag under `use_flag_names`, and otherwise a keyword.

    Example:
        >>> format_option("date_order"), format_option("date_order", "dmy"), format_option("force", True)
        ('date_order=', "date_order='dmy'", 'force=True')
        >>> with use_flag_names():
        ...     format_option("date_order"), format_option("date_order", "dmy"), format_option("force", True)
        ('--date-order', '--date-order dmy', '--force')
    """
    if not _is_command_line.is_set():
        return f"{name}={'' if value is None else repr(value)}"
    flag = ("--no-" if value is False else "--") + name.replace("_", "-")
    return flag if value is None or isinstance(value, bool) else f"{flag} {shlex.quote(str(value))}"


@contextmanager
def use_flag_names() -> Iterator[None]:
    """Makes `format_option` return command-line flags, on all threads."""
    _is_command_line.set()
    try:
        yield
    finally:
        _is_command_line.clear()
