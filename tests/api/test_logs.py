import logging
import logging.handlers
import os
import sys
import threading
import warnings

import pytest
from absl import logging as absl_logging

from fmzoo.logs import redirect_logs
from support import run_python


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "train.log"


@pytest.fixture
def caller_handler():
    handler = logging.handlers.BufferingHandler(capacity=100)
    logging.root.addHandler(handler)
    yield handler
    logging.root.removeHandler(handler)


def get_messages(handler):
    return [record.getMessage() for record in handler.buffer]


@pytest.mark.parametrize("logger_name", ["application", None])
def test_caller_handler_gets_caller_records_during_the_call(caller_handler, log_path, logger_name):
    with redirect_logs(log_path):
        thread = threading.Thread(target=lambda: logging.getLogger(logger_name).warning("caller record"))
        thread.start()
        thread.join()
        assert caller_handler in logging.root.handlers
    assert get_messages(caller_handler) == ["caller record"]
    assert log_path.read_text() == ""


@pytest.mark.parametrize("logger_name", ["absl", "apache_beam.runners", "fmzoo.pipeline", "tensorflow"])
def test_framework_records_go_only_to_the_file(caller_handler, log_path, logger_name):
    with redirect_logs(log_path):
        logging.getLogger(logger_name).error("framework record")
    assert get_messages(caller_handler) == []
    assert "framework record" in log_path.read_text()


def test_framework_record_on_the_root_logger_goes_only_to_the_file(caller_handler, log_path):
    record = logging.makeLogRecord(
        {"name": "root", "levelno": logging.ERROR, "pathname": absl_logging.__file__, "msg": "framework record"}
    )
    with redirect_logs(log_path):
        logging.root.handle(record)
    assert get_messages(caller_handler) == []
    assert "framework record" in log_path.read_text()


@pytest.mark.parametrize("verbose", [False, True])
def test_logging_state_is_restored_after_an_error(caller_handler, log_path, verbose):
    def get_state():
        fmzoo_level, filters = logging.getLogger("fmzoo").level, list(caller_handler.filters)
        return list(logging.root.handlers), filters, fmzoo_level, logging.raiseExceptions, sys.stdout, sys.stderr

    expected = get_state()
    with pytest.raises(KeyError), redirect_logs(log_path, verbose=verbose):
        raise KeyError
    assert get_state() == expected


def test_outer_call_keeps_routing_after_a_nested_call(caller_handler, log_path):
    with redirect_logs(log_path):
        with redirect_logs():
            logging.getLogger("tfx").error("inner record")
        logging.getLogger("tfx").error("outer record")
    assert get_messages(caller_handler) == []
    assert [line.split(": ")[-1] for line in log_path.read_text().splitlines()] == ["outer record"]


@pytest.mark.parametrize("is_capturing", [False, True])
def test_warning_capture_ends_as_it_began(log_path, is_capturing):
    logging.captureWarnings(is_capturing)
    try:
        expected = warnings.showwarning
        with redirect_logs(log_path):
            warnings.warn("framework warning", stacklevel=1)
        assert warnings.showwarning is expected
    finally:
        logging.captureWarnings(False)
    assert "framework warning" in log_path.read_text()


def test_framework_handlers_are_removed_and_a_new_caller_handler_stays(log_path):
    original_handlers, new_handler = list(logging.root.handlers), logging.NullHandler()
    with redirect_logs(log_path):
        for handler in (absl_logging.get_absl_handler(), logging.StreamHandler(), new_handler):
            logging.root.addHandler(handler)
    actual_handlers = list(logging.root.handlers)
    logging.root.removeHandler(new_handler)
    assert actual_handlers == [*original_handlers, new_handler]


def test_verbose_also_shows_framework_records(log_path, capfd):
    with redirect_logs(log_path, verbose=True):
        logging.getLogger("fmzoo").info("framework record")
    assert capfd.readouterr().err.count("framework record") == 1
    assert "framework record" in log_path.read_text()


SCRIPT = """
import logging, os, sys
from fmzoo.logs import redirect_logs
{setup}
with redirect_logs(sys.argv[1]):
    logging.basicConfig()
    logging.getLogger("application").warning("caller record")
    logging.getLogger("tfx").warning("framework record")
    os.write(2, b"native output")
    print("framework output")
    print("progress", file=sys.stderr)
logging.getLogger("application").warning("later record")
print(len(logging.root.handlers))
"""


@pytest.mark.parametrize(
    ("setup", "expected_stderr", "expected_handler_count"),
    [
        ("logging.basicConfig(format='%(message)s')", ["caller record", "progress", "later record"], 1),
        ("", ["progress", "later record"], 0),
    ],
    ids=["stderr handler", "no handler"],
)
def test_terminal_shows_only_caller_output(log_path, setup, expected_stderr, expected_handler_count):
    result = run_python("-c", SCRIPT.format(setup=setup), os.fspath(log_path))
    assert result.stderr.splitlines() == expected_stderr
    assert int(result.stdout) == expected_handler_count
    for text in ("framework record", "native output", "framework output"):
        assert text in log_path.read_text()
