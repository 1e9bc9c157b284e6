"""The one file layer. Each function takes local paths and URIs, and raises the errors of `open_filesystem`.

A store that fails never looks like a missing file, as it does to fsspec's `isdir` and `walk`.
"""

import io
import os
import posixpath
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fmzoo.core.errors import InputError, StorageError
from fmzoo.core.object_stores import get_scheme, is_remote, open_filesystem

if TYPE_CHECKING:
    import pyarrow.parquet as pq

MAX_CONCURRENT_REQUESTS = 16
BLOCK_BYTES = 2**23


class FileState(NamedTuple):
    """A file's size in bytes, and a revision that changes whenever its content does."""

    size: int
    revision: str


class _RemoteFile(io.RawIOBase):
    """A read-only file, of which each read requests exactly its byte range."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        with open_filesystem(uri) as (filesystem, path):
            self.file = filesystem.open(path, "rb", cache_type="none")

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> Any:
        with open_filesystem(self.uri):
            return self.file.read(size)

    def seek(self, offset: int, whence: int = 0) -> int:
        return self.file.seek(offset, whence)


def open_file(uri: str) -> Any:
    """Opens a file for reading bytes, without downloading it."""
    return _RemoteFile(uri) if is_remote(uri) else Path(uri).open("rb")


def open_parquet_file(uri: str) -> "pq.ParquetFile":
    """Opens the Parquet file at `uri` without downloading it."""
    import pyarrow.parquet as pq

    return pq.ParquetFile(open_file(uri) if is_remote(uri) else uri)


def get_file_info(uri: str) -> dict[str, Any] | None:
    """Returns fsspec's description of a file or a directory, with its `type` and `size`, or None if there is none."""
    with open_filesystem(uri) as (filesystem, path), suppress(FileNotFoundError, NotADirectoryError):
        return filesystem.info(path)
    return None


def exists(uri: str) -> bool:
    """Returns whether `uri` is a file or a directory."""
    return get_file_info(uri) is not None


def is_directory(uri: str) -> bool:
    """Returns whether `uri` is a directory or, in a bucket, the prefix of some object."""
    return (get_file_info(uri) or {}).get("type") == "directory"


def get_modification_time(uri: str) -> datetime:
    """Returns when a file was last written, with a time zone."""
    with open_filesystem(uri) as (filesystem, path):
        return filesystem.modified(path)


def list_names(directory: str, *, directories_only: bool = False) -> list[str]:
    """Returns the sorted names of the entries of `directory`; none if it does not exist."""
    with open_filesystem(directory) as (filesystem, root), suppress(FileNotFoundError, NotADirectoryError):
        entries = filesystem.ls(root, detail=True)
        paths = (entry["name"] for entry in entries if not directories_only or _is_directory_entry(entry))
        return sorted({posixpath.relpath(path, root) for path in paths} - {"."})
    return []


def list_file_states(uri: str) -> dict[str, FileState]:
    """Returns the state of each file at any depth under `uri`, by sorted relative path. That of a file is "."."""
    with open_filesystem(uri) as (filesystem, root), suppress(FileNotFoundError):
        if "file" in filesystem.protocol:
            return _list_local_file_states(root)
        return {
            posixpath.relpath(path, root): FileState(info["size"], info.get("ETag") or info["etag"])
            for path, info in sorted(filesystem.find(root, detail=True).items())
            if not path.endswith("/")  # Some clients store an empty object for each directory.
        }
    return {}


def list_files(directory: str) -> list[str]:
    """Returns the sorted relative paths of the files at any depth under `directory`."""
    return list(list_file_states(directory))


def read_bytes(*path: str) -> bytes | None:
    """Returns the content of the file at the joined `path`, or None if there is no such file."""
    with open_filesystem(posixpath.join(*path)) as (filesystem, file), suppress(FileNotFoundError):
        return filesystem.cat_file(file)
    return None


def write_file(content: str | bytes, *path: str) -> None:
    """Writes `content` to the file at the joined `path`, and creates its parent directories."""
    with open_filesystem(posixpath.join(*path)) as (filesystem, file):
        filesystem.pipe_file(file, content.encode() if isinstance(content, str) else content)


def create_object(uri: str) -> bool:
    """Creates an empty object, and returns False if it exists. Of several concurrent calls, one returns True."""
    try:
        with open_filesystem(uri) as (filesystem, path):
            filesystem.pipe_file(path, b"", mode="create")
    except (FileExistsError, StorageError):  # The stores report a failed precondition in different ways.
        if exists(uri):
            return False
        raise
    return True


def copy_file(source: str, target: str) -> None:
    """Copies a file, and creates the parent directories of `target`. Within one store, no data is transferred."""
    if get_scheme(source) == get_scheme(target):
        with open_filesystem(source) as (_, source_path), open_filesystem(target) as (filesystem, target_path):
            filesystem.cp_file(source_path, target_path)
    elif not is_remote(source):
        with open_filesystem(target) as (filesystem, target_path):
            filesystem.put_file(source, target_path)
    elif is_remote(target):
        with download_to_temporary_path(source) as path:
            copy_file(str(path), target)
    else:
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        with open_file(source) as source_file, Path(target).open("wb") as target_file:
            shutil.copyfileobj(source_file, target_file, BLOCK_BYTES)


def copy_files(source: str, target: str, names: Iterable[str] | None = None) -> None:
    """Copies the files with the relative paths `names`, or all, from the directory `source` to that of `target`."""
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as executor:
        names = list_files(source) if names is None else names
        list(executor.map(lambda name: copy_file(posixpath.join(source, name), posixpath.join(target, name)), names))


def delete_path(uri: str) -> None:
    """Deletes a file, or a directory with its content, if it exists."""
    with open_filesystem(uri) as (filesystem, root), suppress(FileNotFoundError):
        if "file" in filesystem.protocol:
            filesystem.rm(root, recursive=True)
            return
        with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as executor:  # `rm` would expand `root` as a glob.
            list(executor.map(filesystem.rm_file, filesystem.find(root)))


@contextmanager
def download_to_temporary_path(uri: str) -> Iterator[Path]:
    """Yields `uri` if it is local, and otherwise a temporary copy of that file or directory with the same name.

    Raises:
        InputError: If a remote `uri` does not exist.
    """
    if not is_remote(uri):
        yield Path(uri)
        return
    with tempfile.TemporaryDirectory(prefix="fmzoo-") as temporary_directory:
        local_path = Path(temporary_directory, posixpath.basename(uri.rstrip("/")))
        if is_directory(uri):
            copy_files(uri, str(local_path))
        elif exists(uri):
            copy_file(uri, str(local_path))
        else:
            raise InputError(f"{uri} does not exist")
        yield local_path


@contextmanager
def upload_on_exit(uri: str) -> Iterator[Path]:
    """Yields a local directory to write to: `uri` itself, or a temporary one that is uploaded to `uri` on success."""
    if not is_remote(uri):
        Path(uri).mkdir(parents=True, exist_ok=True)
        yield Path(uri)
        return
    with tempfile.TemporaryDirectory(prefix="fmzoo-") as temporary_directory:
        yield Path(temporary_directory)
        copy_files(temporary_directory, uri)


def _is_directory_entry(info: dict[str, Any]) -> bool:
    """Returns whether an entry of `ls`, which does not follow symbolic links, is a directory or a link to one."""
    return is_directory(info["name"]) if info.get("islink") else info["type"] == "directory"


def _list_local_file_states(root: str) -> dict[str, FileState]:
    """Follows symbolic links, unlike fsspec's `find`."""
    paths = [root, *(f"{parent}/{name}" for parent, _, names in os.walk(root, followlinks=True) for name in names)]
    statuses = {posixpath.relpath(path, root): Path(path).stat() for path in sorted(paths) if Path(path).is_file()}
    return {
        # A program can set a file's mtime back, but not its ctime.
        name: FileState(status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}")
        for name, status in statuses.items()
    }
