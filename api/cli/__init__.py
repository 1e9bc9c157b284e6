"""The command line's entry points and exit statuses. Imports no framework, so that `--help` is instant."""

import gc
import os
import signal
import sys
from collections.abc import Sequence

from fmzoo.cli.flags import build_parser
from fmzoo.core.errors import Diverged, InputError, use_flag_names
from fmzoo.extras import MissingExtraError, require_pipeline_extra
from fmzoo.garbage_collection import GC_THRESHOLDS

EXIT_SUCCESS, EXIT_FAILURE, EXIT_BAD_INPUT, EXIT_NOT_PUSHED = 0, 1, 2, 3


def run() -> int:
    """Calls `main` with process-wide settings that suit a process that does nothing else."""
    # TensorFlow always imports a Keras, and the legacy one does not import matplotlib, scikit-learn and IPython.
    os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
    gc.set_threshold(*GC_THRESHOLDS)
    try:
        return main()
    finally:
        gc.freeze()  # Otherwise interpreter shutdown spends a second or two collecting the frameworks' objects.


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv` and returns its exit status. An expected error becomes one line on stderr."""
    try:
        flags = vars(build_parser().parse_args(argv))
        with use_flag_names(), require_pipeline_extra():
            from fmzoo.cli import commands

            exit_status = getattr(commands, f"run_{flags.pop('command')}")(**flags)
        sys.stdout.flush()
    except InputError as error:
        return _report_failure(error, EXIT_BAD_INPUT)
    except BrokenPipeError:  # The reader, such as `head`, has closed stdout.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (Diverged, MissingExtraError, OSError) as error:
        return _report_failure(error, EXIT_FAILURE)
    except KeyboardInterrupt:
        return _report_failure("interrupted", 128 + signal.SIGINT)
    return exit_status or EXIT_SUCCESS


def _report_failure(cause: object, exit_status: int) -> int:
    """Prints `cause` on stderr, and returns `exit_status`."""
    print(f"fmzoo: {cause}", file=sys.stderr)
    return exit_status
