"""`list_versions` and `rollback`, which need no framework."""

import posixpath
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fmzoo.core import filesystem
from fmzoo.core.errors import InputError, format_option
from fmzoo.core.object_stores import is_remote
from fmzoo.core.tasks import get_task
from fmzoo.pipeline.run import REPORT_FILE
from fmzoo.serving import versions
from fmzoo.serving.metadata import CONFIG_FILE, SUMMARY_FILES, ModelMetadata
from fmzoo.serving.publishing import push_version
from fmzoo.serving.validation_result import ValidationResult
from fmzoo.serving.versions import GRAPH_FILE, SERVING_DIRECTORY, VERSIONS_DIRECTORY, Location

if TYPE_CHECKING:
    import pandas as pd

WEIGHTS_INDEX_FILE = "variables/variables.index"
COLUMNS = ["time", "model", "data", "rows", "metrics", "gate", "restored_from"]


def list_versions(out: Location) -> "pd.DataFrame":
    """Lists the versions in a run's output directory, or in a serving directory. Either may be in an object store.

    Returns:
        One row for each version, indexed by number and oldest first: the `time` of its push, its `model`, the files of
        its training `data` and their `rows`, its validation `metrics`, the result of its `gate`, and the version that
        a rollback `restored_from`. What a version does not record is missing. `gate` says if it is incomplete.

    Raises:
        InputError: If there is no version.
    """
    import pandas as pd

    serving_directory = _find_serving_directory(out)
    numbers = versions.list_versions(serving_directory)
    with ThreadPoolExecutor(filesystem.MAX_CONCURRENT_REQUESTS) as executor:
        records = list(executor.map(_read_record, (f"{serving_directory}/{number}" for number in numbers)))
    frame = pd.DataFrame(records, pd.Index(numbers, name="version"), COLUMNS)
    return frame.astype({"rows": "Int64", "restored_from": "Int64"}).assign(time=pd.to_datetime(frame.time, utc=True))


def rollback(out: Location, *, to: int | None = None) -> int:
    """Pushes a copy of an earlier version as the next one, which servers load and the next run's gate compares with.

    Nothing is deleted. A run's `fmzoo.yaml` and `report.html` become those of the restored version.

    Args:
        out: A run's output directory, or a serving directory. Either may be in an object store.
        to: The version to restore; by default, the one before the latest. If that is itself a copy, the one before its
            original, so that each further rollback goes further back.

    Returns:
        The number of the new version.

    Raises:
        InputError: If there is no such version, if it is corrupt, or if it is the latest.
    """
    serving_directory = _find_serving_directory(out)
    source_number = _select_version(serving_directory, to)
    source = f"{serving_directory}/{source_number}"
    if (record := _read_record(source)).keys() == {"gate"}:
        raise InputError(f"{source} is {record['gate']}; give another version in {format_option('to')}")
    if WEIGHTS_INDEX_FILE not in (names := filesystem.list_files(source)):
        raise InputError(f"{source} is corrupt: it has no weights; give another version in {format_option('to')}")
    run_directory = _find_run_directory(serving_directory)
    version = push_version({source: names}, serving_directory, run_directory, restored_from=source_number)
    number = int(posixpath.basename(version))
    if run_directory:
        names = filesystem.list_files(records := f"{run_directory}/{VERSIONS_DIRECTORY}/{source_number}")
        filesystem.copy_files(records, f"{run_directory}/{VERSIONS_DIRECTORY}/{number}", names)
        filesystem.copy_files(records, run_directory, {CONFIG_FILE, REPORT_FILE}.intersection(names))
    return number


def _find_serving_directory(out: Location) -> str:
    version = versions.find_version(out)
    if version == versions.normalize_location(out):
        raise InputError(f"{version} is one version; pass the output directory or the serving directory")
    return posixpath.dirname(version)


def _find_run_directory(serving_directory: str) -> str:
    """Returns the output directory of which `serving_directory` is a part, or ""."""
    path = serving_directory if is_remote(serving_directory) else str(Path(serving_directory).absolute())
    parent, name = posixpath.split(path)
    return parent if name == SERVING_DIRECTORY and filesystem.exists(f"{parent}/{VERSIONS_DIRECTORY}") else ""


def _select_version(serving_directory: str, requested_number: int | None) -> int:
    """Returns the number of the version that `rollback` restores."""
    numbers = versions.list_complete_versions(serving_directory)
    if requested_number is not None:
        if requested_number in numbers[:-1]:
            return requested_number
        cause = "is already the latest" if requested_number in numbers else "is missing or incomplete"
        raise InputError(f"version {requested_number} {cause} in {serving_directory}; see `fmzoo versions`")
    original_number = max(numbers, default=0)
    while source_number := _read_record(f"{serving_directory}/{original_number}").get("restored_from"):
        original_number = min(source_number, original_number - 1)  # A version that was copied by hand may name itself.
    if earlier_numbers := [number for number in numbers if number < original_number]:
        return earlier_numbers[-1]
    raise InputError(f"{serving_directory} has no version before version {original_number}; see `fmzoo versions`")


def _read_record(version: str) -> dict[str, Any]:
    """Returns a row of `list_versions`. That of a version which cannot be read has only the cause, as `gate`."""
    if not versions.is_complete_version(version):
        return {"gate": "incomplete"}
    with tempfile.TemporaryDirectory(prefix="fmzoo-") as directory:
        filesystem.copy_files(version, directory, SUMMARY_FILES.intersection(filesystem.list_files(version)))
        try:
            metadata = ModelMetadata(Path(directory))
            run, result, push = (
                metadata.read_run_record(),
                metadata.read_validation_result(),
                metadata.read_push_record(),
            )
            model_name = metadata.read_model_settings().get("name")
        except InputError:
            return {"gate": "corrupt, or from a later release"}
    main_metric = {get_task(metadata.schema.task).main_metric: result.record.value} if result else {}
    return {
        "time": push.time or filesystem.get_modification_time(f"{version}/{GRAPH_FILE}"),
        "model": model_name,
        "data": list(run.sources),
        "rows": run.row_count,
        "metrics": run.metrics or main_metric,  # Format 1 has only the latter.
        "gate": _describe_gate(result) if result else None,
        "restored_from": push.restored_from,
    }


def _describe_gate(result: ValidationResult) -> str:
    failed_rules = [check.rule for check in result.checks if not check.passed]
    return f"forced, though it failed: {'; '.join(failed_rules)}" if failed_rules else "passed"
