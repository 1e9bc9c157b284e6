"""Adds versions to a serving directory, and deletes old ones. Imports no framework.

TF Serving tries only the highest number, from its first file on. A local version therefore appears by one rename. An
object store cannot rename, so there `MODEL_CONFIG_FILE` names the latest complete version.
"""

import errno
import fcntl
import json
import os
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from fmzoo.core import filesystem
from fmzoo.core.errors import InputError
from fmzoo.core.object_stores import is_remote
from fmzoo.serving.metadata import PUSH_FILE, format_push_record
from fmzoo.serving.versions import (
    GRAPH_FILE,
    LAST_VERSION_FILE,
    SERVING_DIRECTORY,
    VERSIONS_DIRECTORY,
    find_latest_version,
    list_complete_versions,
    list_versions,
    parse_version_numbers,
)

# Servers ignore the entries of a serving directory whose names are not numbers.
STAGING_PREFIX = ".fmzoo-pushing-"
CLAIMS_DIRECTORY = ".fmzoo-claims"  # In an object store: an empty object for each number that a push has taken.
MODEL_CONFIG_FILE = "models.config"
MODEL_CONFIG_TEMPLATE = """model_config_list {{
  config {{
    name: "fmzoo"
    base_path: {base_path}
    model_platform: "tensorflow"
    model_version_policy {{ specific {{ versions: {version} }} }}
  }}
}}
"""

Contents = Mapping[str, Sequence[str]]  # For each source directory, the relative paths of the files to copy.


def validate_writable(uri: str) -> None:
    """Raises an `InputError` or a `StorageError` if files cannot be created under `uri`."""
    probe = posixpath.join(uri, f"{STAGING_PREFIX}{uuid.uuid4().hex}")
    try:
        filesystem.write_file("", probe)
    except FileNotFoundError:
        raise InputError(f"the bucket of {uri} does not exist; create it") from None
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"{uri} cannot be written: {error.strerror}") from None
    filesystem.delete_path(probe)


def push_version(
    contents: Contents, serving_directory: str, run_directory: str = "", *, restored_from: int | None = None
) -> str:
    """Creates the next version in `serving_directory`, and returns its path. Concurrent calls get different numbers.

    Args:
        contents: The version's files.
        serving_directory: A local path or a URI.
        run_directory: Where the highest number is stored, if anywhere, so that a deleted version's is not reused.
        restored_from: The number of the version that this one is a copy of.
    """
    first_number = max([0, *_list_used_numbers(run_directory), *list_versions(serving_directory)]) + 1
    push = _push_to_object_store if is_remote(serving_directory) else _push_to_local_directory
    version = push(contents, format_push_record(restored_from), serving_directory, first_number)
    if run_directory:
        filesystem.write_file(posixpath.basename(version), run_directory, LAST_VERSION_FILE)
    return version


def prune_versions(serving_directory: str, run_directory: str, keep_count: int) -> None:
    """Deletes all that is older than the latest `keep_count` complete versions, also from any `run_directory`."""
    # TF Serving unloads a deleted version, even before it reads the new configuration.
    if is_remote(serving_directory):
        keep_count = max(keep_count, 2)
    oldest_retained_number = list_complete_versions(serving_directory)[-keep_count:][0]
    for number in (number for number in list_versions(serving_directory) if number < oldest_retained_number):
        if not Path(version := f"{serving_directory}/{number}").is_symlink():  # A link's target stays.
            filesystem.delete_path(f"{version}/{GRAPH_FILE}")  # Nothing loads it from here on.
        filesystem.delete_path(version)
        # The run's own serving directory may be another one, with another version of that number.
        if run_directory and not filesystem.exists(f"{run_directory}/{SERVING_DIRECTORY}/{number}"):
            filesystem.delete_path(f"{run_directory}/{VERSIONS_DIRECTORY}/{number}")


@contextmanager
def _open_staging_directory(serving_directory: Path) -> Iterator[str]:
    """Yields a temporary directory. If no other push is in progress, it first deletes those of killed ones."""
    serving_directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(serving_directory, os.O_RDONLY))
        with suppress(OSError):  # Another push has the shared lock, or the file system has no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for directory in list(serving_directory.glob(f"{STAGING_PREFIX}*")):
                shutil.rmtree(directory, ignore_errors=True)
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield stack.enter_context(tempfile.TemporaryDirectory(dir=serving_directory, prefix=STAGING_PREFIX))


def _push_to_local_directory(contents: Contents, push_record: str, serving_directory: str, first_number: int) -> str:
    with _open_staging_directory(Path(serving_directory)) as staging_directory:
        staged_version = Path(staging_directory, "model")
        _stage_version(contents, push_record, str(staged_version))
        for path in staged_version.rglob("*"):  # Otherwise a power failure could leave a version of empty files.
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        numbers = count(first_number)
        while True:
            try:
                return str(staged_version.rename(Path(serving_directory, str(next(numbers)))))
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):  # The number is taken.
                    raise


def _push_to_object_store(contents: Contents, push_record: str, serving_directory: str, first_number: int) -> str:
    """Uploads beside the versions, so that the new one is incomplete only during a copy within the store."""
    staged_version = posixpath.join(serving_directory, f"{STAGING_PREFIX}{uuid.uuid4().hex}")
    try:
        _stage_version(contents, push_record, staged_version)
        version = posixpath.join(serving_directory, str(_claim_number(serving_directory, first_number)))
        filesystem.copy_files(staged_version, version, set(filesystem.list_files(staged_version)) - {GRAPH_FILE})
        filesystem.copy_files(staged_version, version, [GRAPH_FILE])
        _write_model_config(serving_directory)
    finally:
        with suppress(OSError):  # It would hide the first error.
            filesystem.delete_path(staged_version)
    return version


def _stage_version(contents: Contents, push_record: str, directory: str) -> None:
    for source, names in contents.items():
        filesystem.copy_files(source, directory, names)
    filesystem.write_file(push_record, directory, PUSH_FILE)


def _claim_number(serving_directory: str, first_number: int) -> int:
    """Returns a number, from `first_number` on, that is above all claimed ones and that no other call gets."""
    directory = posixpath.join(serving_directory, CLAIMS_DIRECTORY)
    start = max([first_number - 1, *parse_version_numbers(filesystem.list_names(directory))]) + 1
    return next(number for number in count(start) if filesystem.create_object(f"{directory}/{number}"))


def _write_model_config(serving_directory: str) -> None:
    """Points `MODEL_CONFIG_FILE` at the latest complete version, again if a concurrent push completes meanwhile."""
    base_path = json.dumps(serving_directory.replace("minio://", "s3://", 1), ensure_ascii=False)
    written_version = None
    while (version := find_latest_version(serving_directory)) and version != written_version:
        content = MODEL_CONFIG_TEMPLATE.format(base_path=base_path, version=posixpath.basename(version))
        filesystem.write_file(content, serving_directory, MODEL_CONFIG_FILE)
        written_version = version


def _list_used_numbers(run_directory: str) -> list[int]:
    """Returns numbers that earlier pushes had. Format 1 has no `LAST_VERSION_FILE`, only `VERSIONS_DIRECTORY`."""
    if not run_directory:
        return []
    last_number = (filesystem.read_bytes(run_directory, LAST_VERSION_FILE) or b"").decode(errors="replace").strip()
    return [*parse_version_numbers([last_number]), *list_versions(posixpath.join(run_directory, VERSIONS_DIRECTORY))]
