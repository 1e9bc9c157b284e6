"""Locates pushed versions in an output directory, which may be in an object store. Imports no framework."""

import os
import posixpath
from collections.abc import Iterable
from pathlib import Path

from fmzoo.core import filesystem
from fmzoo.core.errors import InputError, format_option
from fmzoo.core.object_stores import is_remote

# The entries of an output directory.
SERVING_DIRECTORY = "serving"  # Each version's SavedModel.
VERSIONS_DIRECTORY = "versions"  # Each version's other files.
LAST_VERSION_FILE = "last-version"  # The highest version number ever assigned.

GRAPH_FILE = "saved_model.pb"  # A push writes it last, so a version that has it is complete.

Location = str | os.PathLike[str]


def list_versions(directory: Location) -> list[int]:
    """Returns the version numbers that TF Serving would see in `directory`, ascending; none if it does not exist."""
    return parse_version_numbers(filesystem.list_names(os.fspath(directory), directories_only=True))


def parse_version_numbers(names: Iterable[str]) -> list[int]:
    """Returns those of `names` that are decimal integers without leading zeros, ascending."""
    return sorted(int(name) for name in names if name.isascii() and name.isdigit() and name == str(int(name)))


def is_complete_version(directory: str) -> bool:
    """Returns whether `directory` has a SavedModel's graph."""
    return filesystem.exists(posixpath.join(directory, GRAPH_FILE))


def list_complete_versions(serving_directory: str) -> list[int]:
    """Returns those of `list_versions` that have a graph."""
    numbers = list_versions(serving_directory)
    return [number for number in numbers if is_complete_version(f"{serving_directory}/{number}")]


def find_latest_version(serving_directory: Location) -> str | None:
    """Returns the directory of the latest complete version in `serving_directory`, or None."""
    numbers = reversed(list_versions(serving_directory))
    return next(filter(is_complete_version, (posixpath.join(serving_directory, str(n)) for n in numbers)), None)


def find_version(model: Location) -> str:
    """Returns `model` if it is a version's directory, or the latest version in that output or serving directory.

    An incomplete version is returned only if there is no complete one.

    Raises:
        InputError: If there is no version.
    """
    path = normalize_location(model)
    if is_complete_version(path):
        return path
    for directory in (posixpath.join(path, SERVING_DIRECTORY), path):
        if numbers := list_versions(directory):
            return find_latest_version(directory) or posixpath.join(directory, str(numbers[-1]))
    cause = "holds no pushed model" if filesystem.exists(path) else "does not exist"
    raise InputError(f"{path} {cause}; pass the output directory ({format_option('out')}) of a training run")


def normalize_location(location: Location) -> str:
    """Returns a URI without its trailing slash, or a local path with `~` expanded."""
    return str(location).rstrip("/") if is_remote(location) else str(Path(location).expanduser())
