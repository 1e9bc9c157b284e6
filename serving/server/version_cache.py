"""Loads versions, and remembers each outcome so that polling does not repeat the work."""

import gc
import logging
from collections.abc import Iterable
from typing import NamedTuple

from fmzoo.core import filesystem
from fmzoo.core.object_stores import is_remote
from fmzoo.serving import signature_names
from fmzoo.serving.server.served_model import ServedModel
from fmzoo.serving.versions import GRAPH_FILE

logger = logging.getLogger(__name__)


class CacheEntry(NamedTuple):
    """The last attempt to load a directory.

    Attributes:
        file_states: The state of its files before the attempt.
        model: The last one that loaded from it, if any. It outlives the deletion or corruption of its files.
        error_message: Why the attempt failed, or "".
    """

    file_states: dict[str, filesystem.FileState]
    model: ServedModel | None
    error_message: str = ""


class VersionCache:
    """Holds a `CacheEntry` for each version's directory that is in use."""

    def __init__(self) -> None:
        self._entries: dict[str, CacheEntry] = {}
        self._requested_directories: set[str] = set()
        self._has_garbage = False

    def load_version(self, directory: str) -> CacheEntry:
        """Returns the entry of `directory`, which is loaded if it is new or its files have changed.

        A loaded version in an object store is assumed not to change, since each listing is a billed request.

        Raises:
            OSError, InputError: If the files cannot be listed or downloaded. That outcome is not cached.
        """
        self._requested_directories.add(directory)
        entry = self._entries.get(directory)
        if entry and entry.model and is_remote(directory):
            return entry
        file_states = filesystem.list_file_states(directory)
        if entry is None or entry.file_states != file_states:
            model, error_message = None, f"{directory} does not exist or is incomplete: it has no {GRAPH_FILE}"
            if GRAPH_FILE in file_states:
                model, error_message = _load_model(directory)
            previous_model = entry.model if entry else None
            self._has_garbage |= bool(model and previous_model)
            self._entries[directory] = CacheEntry(file_states, model or previous_model, error_message)
        return self._entries[directory]

    def evict_unused_entries(self, served_directories: Iterable[str]) -> None:
        """Frees the entries that are not in `served_directories`, and were not requested since the last call."""
        for directory in self._entries.keys() - self._requested_directories - set(served_directories):
            if self._entries.pop(directory).model:
                logger.info("Unloaded %s", directory)
                self._has_garbage = True
        if self._has_garbage:
            gc.collect()  # A graph has reference cycles, which hold its embedding table until then.
        self._requested_directories, self._has_garbage = set(), False


def _load_model(directory: str) -> tuple[ServedModel | None, str]:
    """Returns the warmed-up model in `directory` and "", or None and the error message."""
    with filesystem.download_to_temporary_path(directory) as path:
        try:
            model = ServedModel(path, warm_up_signatures=[signature_names.DEFAULT, signature_names.RANK])
        except Exception as error:  # No content of a version may stop the server.
            return None, str(error).replace(str(path), directory)
    logger.info("Loaded %s", directory)
    return model, ""
