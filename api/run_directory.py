"""Creates and locks a local run's output directory, and stores the run's DataFrames there."""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from pathlib import Path, PurePath
from typing import Any

from fmzoo.core.errors import InputError, format_option
from fmzoo.core.object_stores import is_remote, validate_uri
from fmzoo.logs import redirect_logs
from fmzoo.pipeline.run import SCRATCH_DIRECTORY, WORK_DIRECTORY
from fmzoo.tables.formats.columnar import open_frame, write_parquet
from fmzoo.tables.sources import Source, is_path

LOG_FILE, LOCK_FILE, FRAMES_DIRECTORY = "train.log", "fmzoo.lock", "fmzoo-frames"
MIN_FREE_BYTES = 2**20


class FrameStore:
    """Saves DataFrames as Parquet files that are named by their content hash, so that TFX's cache recognizes them."""

    def __init__(self, work_directory: Path) -> None:
        self.directory = (work_directory / FRAMES_DIRECTORY).absolute()

    def save_frame(self, frame: Any) -> str:
        """Returns the path of the file with the content of `frame`. An existing file is not rewritten."""
        self.directory.mkdir(exist_ok=True)
        write_parquet(open_frame(frame), temporary_path := self.directory / "draft")
        path = self.directory / f"{hashlib.sha256(temporary_path.read_bytes()).hexdigest()[:32]}.parquet"
        if not path.exists():
            temporary_path.rename(path)
        return str(path)

    def delete_unused_files(self, input_files: Iterable[str]) -> None:
        """Deletes all files but `input_files`, which may include a side table inherited from a previous run."""
        for path in {*self.directory.glob("*")} - {*map(Path, input_files)}:
            path.unlink()


def resolve_local_output(out: str | os.PathLike[str]) -> Path:
    """Returns `out` with `~` expanded, or raises an `InputError` if it is remote."""
    validate_uri(out)
    if is_remote(out):
        raise InputError(
            f"{out} is remote, and only `train` writes to an object store; give a local {format_option('out')}"
        )
    return Path(out).expanduser()


def validate_outputs_outside_data(outputs: Mapping[str, Any], sources: Iterable[Source]) -> None:
    """Raises an `InputError` if one of `outputs`, which are paths or URIs by option name, is inside a source."""

    def resolve_location(location: Any) -> PurePath:
        validate_uri(location)
        is_uri = is_remote(location)
        return PurePath(location.replace("minio://", "s3://", 1)) if is_uri else Path(location).expanduser().resolve()

    for source, (option, output) in product(filter(is_path, sources), outputs.items()):
        is_directory = is_remote(source) or Path(source).expanduser().is_dir()
        if output and is_directory and resolve_location(output).is_relative_to(resolve_location(source)):
            raise InputError(
                f"{output} lies in {source}, whose files are all read as data; choose another {format_option(option)}"
            )


def get_cache_directory(output_uri: str) -> Path:
    """Returns the local directory of the artifacts, the lock and the log of the runs whose results go to a bucket."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return cache_home / "fmzoo" / hashlib.sha256(output_uri.encode()).hexdigest()[:16]


def create_work_directory(output_directory: Path) -> Path:
    """Creates and returns this process's pipeline root inside `output_directory`.

    Raises:
        InputError: If the path has a glob character, or cannot be written.
    """
    work_directory = output_directory / _get_work_directory_name()
    if set("*?[") & set(str(output_directory.absolute())):
        raise InputError(
            f"TFX would read {output_directory.absolute()} as a pattern; "
            f"choose an {format_option('out')} without * ? or ["
        )
    try:
        work_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{output_directory} cannot be written: {error.strerror}; choose another {format_option('out')}"
        ) from None
    return work_directory


def clear_scratch_directory(work_directory: Path) -> None:
    """Leaves an empty directory for temporary files in `work_directory`, whatever a killed run wrote there."""
    shutil.rmtree(work_directory / SCRATCH_DIRECTORY, ignore_errors=True)
    (work_directory / SCRATCH_DIRECTORY).mkdir()


def create_log_file(output_directory: Path, work_directory: Path) -> Path:
    """Creates or truncates this process's log file, and returns its path. Only the chief's is in `output_directory`."""
    is_chief = work_directory == output_directory / WORK_DIRECTORY
    path = (output_directory if is_chief else work_directory) / LOG_FILE
    path.write_text("")
    return path


@contextmanager
def lock_work_directory(work_directory: Path) -> Iterator[None]:
    """Holds an exclusive lock, so that concurrent runs are serialized and each is compared with its predecessor.

    The operating system releases the lock of a killed process.
    """
    with (work_directory / LOCK_FILE).open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Waiting for another run in {work_directory.parent}", file=sys.stderr, flush=True)
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextmanager
def translate_storage_errors(output_directory: Path, work_directory: Path) -> Iterator[None]:
    """Raises an `OSError` for a full disk or a deleted directory, which each framework reports with another type."""
    try:
        yield
    except Exception as error:
        if not (work_directory / LOCK_FILE).exists():
            raise OSError(f"{output_directory} was deleted during the run; run it again") from error
        directories = [output_directory, Path(tempfile.gettempdir())]
        fullest = min(directories, key=lambda directory: shutil.disk_usage(directory).free)
        is_reported = any(
            text in str(error) for text in (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "disk is full")
        )
        if is_reported or (shutil.disk_usage(fullest).free < MIN_FREE_BYTES and not isinstance(error, InputError)):
            raise OSError(f"no space is left on the disk of {fullest}; free some, and run it again") from error
        raise


def _get_work_directory_name() -> str:
    """Workers may share the output directory, so each one but the chief gets a subdirectory."""
    if "TF_CONFIG" not in os.environ:
        return WORK_DIRECTORY
    with redirect_logs():
        from fmzoo.models.training.hardware import is_chief

    if is_chief():
        return WORK_DIRECTORY
    worker_index = int(json.loads(os.environ["TF_CONFIG"])["task"].get("index", 0))
    return f"{WORK_DIRECTORY}/worker-{worker_index}"
