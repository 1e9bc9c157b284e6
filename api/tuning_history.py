"""`tuning.json`: the finished trials of a search, and the fingerprint of the data and options that they belong to."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fmzoo.analysis.tuning import Search, Trial
from fmzoo.core import filesystem
from fmzoo.core.errors import InputError, format_option
from fmzoo.pipeline.run import RunContext
from fmzoo.serving.metadata import serialize_config
from fmzoo.tables.sources import list_file_slices

HISTORY_FILE = "tuning.json"
TRIAL_KEYS = ("offsets", "options", "metrics", "seconds")  # Stored, in the order of `Trial`'s fields.

Fingerprint = dict[str, Any]  # In JSON types, by the name that an error message gives each part.


def compute_fingerprint(context: RunContext, search: Search) -> Fingerprint:
    """Returns everything on which the trials' metrics depend. Files count by content, so they may be moved."""
    config = context.pipeline_config
    sections = serialize_config(
        config.data, replace(config.reading, join=()), config.model, config.training, config.gate
    )
    fingerprint = {
        "the version of fmzoo": version("fmzoo"),
        "the training data": _hash_sources(context.train_files),
        "the validation data": _hash_sources(context.valid_files),
        "a side table": [[_hash_sources([table.file]), table.columns, table.key] for table in config.reading.join],
        "the list of models or their settings": search.initial_options,
    }
    for section in ("data", "reading", "training"):
        fingerprint |= {f"the setting {section}.{key}": value for key, value in sections[section].items()}
    return json.loads(json.dumps(fingerprint))


def read_trials(path: Path, fingerprint: Fingerprint) -> list[Trial]:
    """Returns the trials in the file `path`, or none if it does not exist.

    Raises:
        InputError: If the file is corrupt, or was written with another `fingerprint`.
    """
    if not path.exists():
        return []
    hint = f"give {format_option('restart', True)} to discard its trials, or choose another {format_option('out')}"
    try:
        content = json.loads(path.read_bytes())
        changes = [name for name, value in fingerprint.items() if content["fingerprint"].get(name) != value]
        trials = [Trial(*(trial[key] for key in TRIAL_KEYS)) for trial in content["trials"]]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"{path} is corrupt; {hint}") from None
    if changes:
        raise InputError(f"{path} cannot be resumed, because {changes[0]} has changed; {hint}")
    return trials


def write_trials(path: Path, fingerprint: Fingerprint, trials: Sequence[Trial]) -> None:
    """Replaces the file `path`."""
    content = {"fingerprint": fingerprint, "trials": [dict(zip(TRIAL_KEYS, trial, strict=True)) for trial in trials]}
    write_atomically(path, json.dumps(content, indent=1))


def write_atomically(path: Path, text: str) -> None:
    """Writes `text` through a temporary file, so that an interrupted process leaves the previous content."""
    temporary_path = path.with_name(f".{path.name}.tmp")
    temporary_path.write_text(text, encoding="utf-8")
    temporary_path.replace(path)


def _hash_sources(sources: Sequence[Any]) -> str:
    """Returns a digest of the content of all files of `sources`, which may be directories or remote."""
    digest = hashlib.sha256()
    for file_slice in (file_slice for source in sources for file_slice in list_file_slices(source)):
        digest.update(repr(file_slice.partition).encode())  # Its directories' names are column values.
        with filesystem.open_file(file_slice.path) as file:
            while block := file.read(filesystem.BLOCK_BYTES):
                digest.update(block)
    return digest.hexdigest()
