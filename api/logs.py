"""Redirects the frameworks' output to a log file, while the caller's log handlers keep working."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO

STDERR_DESCRIPTOR = 2
LOG_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"
# The packages, and top-level loggers, whose records are not the caller's. "py" is that of captured warnings.
FRAMEWORKS = frozenset(
    {
        *("absl", "aiohttp", "apache_beam", "fmzoo", "grpc", "h5py", "keras", "kfp", "matplotlib", "ml_metadata", "py"),
        *("tensorboard", "tensorflow", "tensorflow_data_validation", "tensorflow_model_analysis"),
        *("tensorflow_transform", "tf_keras", "tfx", "tfx_bsl"),
    }
)


@contextmanager
def redirect_logs(path: Path | str = os.devnull, *, verbose: bool = False) -> Iterator[None]:
    """Appends the frameworks' log records, all warnings, stdout and native code's stderr to the file `path`.

    The caller's root handlers stay attached, and get every other record. `sys.stderr` still reaches the terminal, for
    progress bars. With `verbose`, the records go to both the file and `sys.stderr`, and the other output to stderr.
    """
    with Path(path).open("a", buffering=1, encoding="utf-8") as log_file, ExitStack() as stack:
        stack.enter_context(_route_framework_records([log_file, sys.stderr] if verbose else [log_file]))
        stack.enter_context(_capture_warnings())
        stack.enter_context(redirect_stdout(sys.stderr if verbose else log_file))
        if not verbose:
            stack.enter_context(_redirect_native_stderr(log_file.fileno()))
        stack.enter_context(_remove_framework_handlers_on_exit())
        yield


@contextmanager
def _route_framework_records(streams: list[TextIO]) -> Iterator[None]:
    """Sends the frameworks' records to `streams`, and withholds them from the existing root handlers."""

    # A new function for each call, so that a nested call does not remove the filter of the outer one.
    def is_caller_record(record: logging.LogRecord) -> bool:
        return not _is_framework_record(record)

    root_logger, fmzoo_logger = logging.getLogger(), logging.getLogger("fmzoo")
    caller_handlers = list(root_logger.handlers)
    with ExitStack() as stack:
        for handler in caller_handlers:
            handler.addFilter(is_caller_record)
            stack.callback(handler.removeFilter, is_caller_record)
        # With a handler on the root logger, the frameworks' calls of `logging.basicConfig` have no effect.
        for handler in map(logging.StreamHandler, streams):
            handler.setFormatter(logging.Formatter(LOG_FORMAT))
            if caller_handlers:  # Otherwise the other records would be lost.
                handler.addFilter(_is_framework_record)
            root_logger.addHandler(handler)
            stack.callback(root_logger.removeHandler, handler)
        stack.callback(fmzoo_logger.setLevel, fmzoo_logger.level)
        fmzoo_logger.setLevel(logging.INFO)
        stack.callback(setattr, logging, "raiseExceptions", logging.raiseExceptions)
        logging.raiseExceptions = False  # Otherwise a full disk prints a traceback for each record.
        yield


def _is_framework_record(record: logging.LogRecord) -> bool:
    """Whether one of `FRAMEWORKS` logged `record`, to a named logger or, as Beam does, to the root logger."""
    if record.name != "root":
        return _is_framework_name(record.name)
    directories = [directory for name in FRAMEWORKS for directory in getattr(sys.modules.get(name), "__path__", ())]
    return record.pathname.startswith(tuple(directory + os.sep for directory in directories))


def _is_framework_name(dotted_name: str) -> bool:
    return dotted_name.partition(".")[0] in FRAMEWORKS


@contextmanager
def _capture_warnings() -> Iterator[None]:
    """Enables `logging.captureWarnings` in its block, and leaves it enabled if it already was."""
    original_function = warnings.showwarning
    logging.captureWarnings(True)
    was_enabled = warnings.showwarning is original_function
    try:
        yield
    finally:
        logging.captureWarnings(was_enabled)


@contextmanager
def _remove_framework_handlers_on_exit() -> Iterator[None]:
    """Removes the root handlers added in its block that are of a framework's class, or that write to the console."""
    root_logger = logging.getLogger()
    original_handlers = list(root_logger.handlers)
    try:
        yield
    finally:
        for handler in [handler for handler in root_logger.handlers if handler not in original_handlers]:
            is_console_handler = getattr(handler, "stream", None) in (sys.stdout, sys.stderr)
            if is_console_handler or _is_framework_name(type(handler).__module__):
                root_logger.removeHandler(handler)


@contextmanager
def _redirect_native_stderr(descriptor: int) -> Iterator[None]:
    """Points file descriptor 2 at `descriptor`, and moves `sys.stderr` and the caller's handlers to the original."""
    sys.stderr.flush()
    with (
        os.fdopen(os.dup(STDERR_DESCRIPTOR), "w", buffering=1, errors="backslashreplace") as terminal,
        ExitStack() as stack,
    ):
        if _is_native_stderr(sys.stderr):  # In a notebook it is not.
            stack.enter_context(redirect_stderr(terminal))
        for handler in _find_caller_stderr_handlers():
            stack.callback(handler.setStream, handler.stream)
            handler.setStream(terminal)
        os.dup2(descriptor, STDERR_DESCRIPTOR)
        try:
            yield
        finally:
            os.dup2(terminal.fileno(), STDERR_DESCRIPTOR)


def _find_caller_stderr_handlers() -> set[logging.StreamHandler]:
    """Returns the handlers that hold a stream on file descriptor 2, except those of the frameworks' loggers."""
    named_loggers = logging.root.manager.loggerDict.copy()
    loggers = [logging.root, *(logger for name, logger in named_loggers.items() if not _is_framework_name(name))]
    return {
        handler
        for logger in loggers
        for handler in getattr(logger, "handlers", ())  # A `logging.PlaceHolder` has none.
        # `vars` skips a handler whose `stream` is a property, which follows `sys.stderr`.
        if isinstance(handler, logging.StreamHandler) and _is_native_stderr(vars(handler).get("stream"))
    }


def _is_native_stderr(stream: Any) -> bool:
    try:
        return stream.fileno() == STDERR_DESCRIPTOR
    except (AttributeError, OSError, ValueError):
        return False
