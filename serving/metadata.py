"""The stored formats: the only reader and writer of a version's metadata, and the serializer of `fmzoo.yaml`.

Every key is spelled out, here or in the declaration of its setting, so that renaming an attribute changes no file. A
change to what is stored needs a new `FORMAT` and a migration. `tests/integration/test_released_formats.py` also pins
the vocabulary's keys, the split hashes and the order of the weights. Imports no framework.
"""

import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from itertools import chain
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np
import yaml

from fmzoo.core.config import GateConfig, ModelConfig, ReadingConfig, SideTable, TrainingConfig
from fmzoo.core.errors import InputError, format_option, quote_value
from fmzoo.core.options import list_settings
from fmzoo.core.schema import FeatureSchema
from fmzoo.serving.validation_result import Check, MetricEstimate, ValidationResult

if TYPE_CHECKING:
    from fmzoo.models.training.state import OptimizerState
    from fmzoo.tables.table import Table

FORMAT = 2

CONFIG_FILE = "fmzoo.yaml"
SCHEMA_FILE = "assets.extra/fmzoo.json"
TERMS_FILE = "assets.extra/fmzoo_terms.json"
MODEL_FILE = "assets.extra/history/model.json"
OPTIMIZER_FILE = "assets.extra/history/optimizer.npz"
BUCKET_BOUNDARIES_FILE = "assets.extra/history/edges.npy"
VECTOR_MOMENTS_FILE = "assets.extra/history/vector_moments.json"
LAST_TIME_FILE = "assets.extra/history/last_time.json"
SPLIT_HASHES_FILE = "assets.extra/history/rows.npy"
PROFILE_FILE = "assets.extra/history/profile.json"
VALIDATION_RESULT_FILE = "assets.extra/history/verdict.json"
RUN_FILE = "assets.extra/history/run.json"
HELD_OUT_SCORES_FILE = "assets.extra/history/held_out_scores.npz"
PUSH_FILE = "assets.extra/history/push.json"
TABLES_DIRECTORY = "assets.extra/tables"  # `fmzoo.tables.catalog` reads it.
# The Evaluator writes these, and the Pusher adds them to the version.
EVALUATION_FILES = [PROFILE_FILE, VALIDATION_RESULT_FILE, RUN_FILE, HELD_OUT_SCORES_FILE]
# These small files say what a version is, and how it was trained and pushed.
SUMMARY_FILES = {SCHEMA_FILE, MODEL_FILE, VALIDATION_RESULT_FILE, RUN_FILE, PUSH_FILE}

Json = dict[str, Any]
PredictionRanges = dict[str, tuple[float, float]]  # By label, the rating scale to which its prediction is clipped.


@dataclass(frozen=True)
class RunRecord:
    """What a run stores for the next one, for `predict` and for `list_versions`.

    Attributes:
        joins: Its side tables.
        accepted_leaks: The columns that leak the label, and that the option `force` has accepted.
        oov_counts: For each column, how many validation rows had an out-of-vocabulary value.
        oov_row_count: The number of validation rows.
        sources: The files and directories of its training data.
        row_count: The number of their rows.
        metrics: Its validation metrics.
    """

    joins: tuple[SideTable, ...] = ()
    accepted_leaks: tuple[str, ...] = ()
    oov_counts: dict[str, int] = field(default_factory=dict)
    oov_row_count: int = 0
    sources: tuple[str, ...] = ()
    row_count: int | None = None
    metrics: Json = field(default_factory=dict)


class PushRecord(NamedTuple):
    """When a version was pushed and, after a rollback, the number of the version that it is a copy of."""

    time: datetime | None = None
    restored_from: int | None = None


class ModelMetadata:
    """Reads the metadata of a version of any released format.

    A version that another Pusher published lacks `EVALUATION_FILES`, and their readers then return empty values.

    Attributes:
        directory: The version's directory.
        format: The format in which it was written.
        schema: Its label and columns, migrated to `FORMAT`.
        prediction_ranges: The rating scale of each label that has one.

    Raises:
        InputError: If a file is corrupt, or was written by a later release.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        stored = self._read_json(SCHEMA_FILE)
        if not stored:
            raise self._build_read_error(SCHEMA_FILE)
        self.format = stored.get("format")
        stored = _migrate_schema(stored, directory)
        self.schema = _deserialize_schema(stored)
        self.prediction_ranges: PredictionRanges = _convert_lists(stored["prediction_ranges"])

    def validate_durations(self, table: "Table") -> None:
        """Raises an `InputError` if an input column of `table` holds durations, and the version is of format 1.

        Format 1 read durations as text or in ticks, and not in seconds.
        """
        if self.format != 1:
            return
        input_names = {table.match_column_name(column.name) for column in self.schema.columns}
        for name in input_names.intersection(table.duration_columns):
            raise InputError(
                f"{table.name}, column {quote_value(name)} holds durations, which {self.directory} learned in another "
                "unit; convert them to text (DataFrame) or to integers (Parquet), "
                f"or train with {format_option('reset', True)}"
            )

    def read_terms(self) -> tuple[list[str], list[int]]:
        """Returns the names of the `explain` signature's terms, and the source field of each vector of `vectors`."""
        stored = self._read_json(TERMS_FILE)
        return stored["terms"], stored["owners"]

    def read_feature_selection(self) -> Json | None:
        """Returns the configuration of the model's `FeatureSelection`, if it has target statistics."""
        return self._read_json(TERMS_FILE).get("selection")

    def read_model_settings(self) -> Json:
        """Returns the model's name and settings, as the section `model` of a configuration."""
        return {key: value for key, value in self._read_json(MODEL_FILE).items() if value or value is False}

    def read_bucket_boundaries(self) -> np.ndarray:
        """Returns the bucket boundaries of the numeric fields, which a warm start reuses."""
        return np.load(self.directory / BUCKET_BOUNDARIES_FILE)

    def read_vector_moments(self) -> dict[str, np.ndarray]:
        """Returns the `TransformGraph.vector_moments` of the version, which a warm start reuses."""
        return {name: np.array(moments) for name, moments in self._read_json(VECTOR_MOMENTS_FILE).items()}

    def read_last_time(self) -> float | None:
        """Returns the time of the latest training row, if the version may have target statistics and has times."""
        return self._read_json(LAST_TIME_FILE).get("last_time")

    def read_split_hashes(self) -> np.ndarray:
        """Returns the stored split hashes of the rows on which the version was trained, or an empty array."""
        path = self.directory / SPLIT_HASHES_FILE
        return np.load(path) if path.exists() else np.empty(0)

    def read_held_out_scores(self, label_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the sorted split hashes of the rows of the refit, and their scores for a label from before it."""
        if not (path := self.directory / HELD_OUT_SCORES_FILE).exists():
            return np.empty(0), np.empty(0)
        with np.load(path) as stored:
            return stored[f"arr_{2 * label_index}"], stored[f"arr_{2 * label_index + 1}"]

    def read_profile(self) -> Json:
        """Returns the column statistics against which the next run detects drift."""
        return self._read_json(PROFILE_FILE)

    def read_validation_result(self) -> ValidationResult | None:
        """Returns the result of the version's gate."""
        stored = self._read_json(VALIDATION_RESULT_FILE)
        return deserialize_validation_result(stored) if stored else None

    def read_metric_estimate(self, label_index: int = 0) -> MetricEstimate:
        """Returns a label's main metric on the version's validation rows."""
        result = self.read_validation_result()
        return [result.record, *result.other_records][label_index] if result else MetricEstimate()

    def read_push_record(self) -> PushRecord:
        """Returns the record of the version's push, which is empty in format 1 unless it is a restored copy."""
        stored = self._read_json(PUSH_FILE)
        return PushRecord(datetime.fromisoformat(stored["time"]), stored["restored_from"]) if stored else PushRecord()

    def read_run_record(self) -> RunRecord:
        """Returns the record of the run that trained the version."""
        stored = _migrate_run_record(self.directory) if self.format == 1 else self._read_json(RUN_FILE)
        return _deserialize_run_record(stored) if stored else RunRecord()

    @property
    def has_optimizer_state(self) -> bool:
        """Whether training stored a state from which a warm start can continue."""
        return (self.directory / OPTIMIZER_FILE).exists()

    def read_optimizer_state(self) -> "OptimizerState":
        """Returns the stored optimizer state, which imports Keras."""
        with (self.directory / OPTIMIZER_FILE).open("rb") as file:
            return load_optimizer_state(file)

    def _read_json(self, name: str) -> Json:
        """Returns the JSON object in the version's file `name`, or an empty one if there is no such file."""
        try:
            stored = json.loads((self.directory / name).read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError):
            raise self._build_read_error(name) from None
        if not isinstance(stored, dict):
            raise self._build_read_error(name)
        return stored

    def _build_read_error(self, name: str) -> InputError:
        return InputError(f"{self.directory} has no readable {name}; copy the entire model directory")


def write_export_metadata(
    directory: Path,
    schema_json: str,
    term_names: list[str],
    source_field_indices: tuple[int, ...],
    selection: Json | None,
) -> None:
    """Writes `schema_json`, from `format_schema`, and what `read_terms` and `read_feature_selection` return."""
    _write_file(directory / SCHEMA_FILE, schema_json)
    terms = {"terms": term_names, "owners": source_field_indices, "selection": selection}
    _write_file(directory / TERMS_FILE, json.dumps(terms))


def write_training_metadata(
    directory: Path,
    model: ModelConfig,
    bucket_boundaries: np.ndarray,
    split_hashes: np.ndarray,
    optimizer_state: "OptimizerState | None",
) -> None:
    """Writes what the next run needs for a warm start and for the gate, to the version in `directory`."""
    _write_file(directory / MODEL_FILE, json.dumps(_serialize_section(model)))
    np.save(directory / BUCKET_BOUNDARIES_FILE, bucket_boundaries)
    np.save(directory / SPLIT_HASHES_FILE, split_hashes)
    if optimizer_state:
        with (directory / OPTIMIZER_FILE).open("wb") as file:
            save_optimizer_state(optimizer_state, file)


def write_vector_moments(directory: Path, vector_moments: Mapping[str, np.ndarray]) -> None:
    """Writes what `ModelMetadata.read_vector_moments` returns to the version in `directory`, if it has vectors."""
    if vector_moments:
        stored = {name: moments.tolist() for name, moments in vector_moments.items()}
        _write_file(directory / VECTOR_MOMENTS_FILE, json.dumps(stored))


def write_last_time(directory: Path, last_time: float | None) -> None:
    """Writes what `ModelMetadata.read_last_time` returns to the version in `directory`."""
    if last_time is not None:
        _write_file(directory / LAST_TIME_FILE, json.dumps({"last_time": last_time}))


def format_evaluation_files(
    profile: Json,
    result: ValidationResult,
    run_record: RunRecord,
    held_out_scores: Sequence[tuple[np.ndarray, np.ndarray]],
) -> dict[str, bytes]:
    """Returns the content of each of `EVALUATION_FILES`, by its path in a version."""
    contents = {
        PROFILE_FILE: profile,
        VALIDATION_RESULT_FILE: _serialize_validation_result(result),
        RUN_FILE: _serialize_run_record(run_record),
    }
    np.savez(scores_file := io.BytesIO(), *chain(*held_out_scores))
    files = {name: json.dumps(content).encode() for name, content in contents.items()}
    return files | {HELD_OUT_SCORES_FILE: scores_file.getvalue()}


def format_push_record(restored_from: int | None) -> str:
    """Returns the content of `PUSH_FILE` for a push that happens now."""
    return json.dumps({"time": datetime.now(timezone.utc).isoformat(), "restored_from": restored_from})


def format_schema(schema: FeatureSchema, prediction_ranges: PredictionRanges) -> str:
    """Returns the content of `SCHEMA_FILE`, which is also the output of the `declaration` signature."""
    stored = {"format": FORMAT, **_serialize_section(schema), "prediction_ranges": prediction_ranges}
    return json.dumps(stored, indent=2)


def parse_schema(schema_json: str | bytes, source: object) -> FeatureSchema:
    """Parses the result of `format_schema` in any released format.

    Raises:
        InputError: If a later release wrote it. `source` names the model in the message.
    """
    return _deserialize_schema(_migrate_schema(json.loads(schema_json), source))


def serialize_config(
    data: FeatureSchema, reading: ReadingConfig, model: ModelConfig, training: TrainingConfig, gate: GateConfig
) -> dict[str, Json]:
    """Returns the sections of `CONFIG_FILE`. They need no migration: format 2 only adds keys to those of format 1."""
    return {
        "data": _serialize_section(data),
        "reading": _serialize_section(reading) | {"join": list(map(_serialize_side_table, reading.join))},
        "model": _serialize_section(model),
        "training": _serialize_section(training),
        "gate": _serialize_section(gate),
    }


def deserialize_validation_result(stored: Json) -> ValidationResult:
    """Converts the JSON object in `VALIDATION_RESULT_FILE` to a `ValidationResult`."""
    record, *other_records = (
        MetricEstimate(estimate["value"], estimate["error"], estimate["chance"], estimate["strength"])
        for estimate in [stored["record"], *stored.get("other_records", [])]
    )
    return ValidationResult(
        stored["passed"],
        record,
        [Check(check["rule"], check["metric"], check["measured"], check["required"]) for check in stored["checks"]],
        stored["remarks"],
        other_records,
    )


def save_optimizer_state(state: "OptimizerState", file: IO[bytes]) -> None:
    """Writes `state` to `file` in the format of `OPTIMIZER_FILE`, whose arrays and scalars are stored by position."""
    slots, regularization = state.slots, state.penalty
    scalars = np.array(
        [slots.steps, regularization.l2, regularization.is_frequency_weighted, state.epochs, state.row_count], float
    )
    np.savez(file, scalars, slots.moments, slots.steps_since_update, *slots.adam, linear=regularization.linear)


def load_optimizer_state(file: IO[bytes]) -> "OptimizerState":
    """Reads what `save_optimizer_state` wrote to `file`."""
    # Importing these loads Keras.
    from fmzoo.models.training.regularization import L2Regularization
    from fmzoo.models.training.state import OptimizerSlots, OptimizerState

    with np.load(file, allow_pickle=False) as stored:
        scalars, moments, steps_since_update, *adam = (stored[f"arr_{index}"] for index in range(len(stored) - 1))
        linear_coefficients = tuple(map(float, stored["linear"]))
    step_count, l2, is_frequency_weighted, epochs, row_count = scalars.tolist()
    slots = OptimizerSlots(moments, steps_since_update, adam, int(step_count))
    regularization = L2Regularization(l2, bool(is_frequency_weighted), linear_coefficients)
    return OptimizerState(slots, regularization, int(epochs), int(row_count))


def _migrate_schema(stored: Json, source: object) -> Json:
    """Upgrades the content of `SCHEMA_FILE` to `FORMAT`."""
    if stored.get("format") == 1:
        # Its graph keeps each time's written hour, uses every integer's magnitude, and does not clip.
        stored = stored | {"format": 2, "split": None, "decimal": None, "time_zones": {}, "prediction_ranges": {}}
        stored |= {"classes": [], "other_labels": {}, "label_parents": {}}
        stored |= {"ids": [], "aliases": {}, "retired": {}, "vector_lengths": {}, "sequence_lengths": {}}
        stored |= dict.fromkeys(["user_key", "item_key", "group", "include_seen", "weights_only", "history"])
    if stored.get("format") != FORMAT:
        raise InputError(f"{source} was written by a newer fmzoo; upgrade to read it")
    return stored


def _migrate_run_record(directory: Path) -> Json:
    """Builds the content of `RUN_FILE` for a version of format 1, whose joins are only in the run's `CONFIG_FILE`."""
    try:
        stored_joins = yaml.safe_load((directory.parent.parent / CONFIG_FILE).read_bytes())["reading"]["join"]
        return _serialize_run_record(RunRecord(joins=tuple(map(_deserialize_side_table, stored_joins))))
    except (OSError, yaml.YAMLError, KeyError, TypeError):  # It has no joins, or the user has moved or edited the file.
        return {}


def _serialize_section(section: Any) -> Json:
    """Returns the settings of a configuration dataclass by their declared keys, in the order of its fields."""
    return {setting.key: getattr(section, setting.attribute) for setting in list_settings(section)}


def _deserialize_schema(stored: Json) -> FeatureSchema:
    return FeatureSchema(
        **{setting.attribute: _convert_lists(stored[setting.key]) for setting in list_settings(FeatureSchema)}
    )


def _convert_lists(value: Any) -> Any:
    """Returns the JSON `value` with a tuple in place of each list."""
    if isinstance(value, dict):
        return {key: _convert_lists(item) for key, item in value.items()}
    return tuple(value) if isinstance(value, list) else value


def _serialize_side_table(side_table: SideTable) -> Json:
    return {key: value for key, value in _serialize_section(side_table).items() if value}


def _deserialize_side_table(stored: Mapping[str, Any]) -> SideTable:
    columns, key = (tuple(stored.get(name, ())) for name in ("columns", "key"))
    return SideTable(file=stored["file"], columns=columns, encoding=stored.get("encoding"), key=key)


def _serialize_run_record(run_record: RunRecord) -> Json:
    return {
        "joins": list(map(_serialize_side_table, run_record.joins)),
        "accepted_leaks": run_record.accepted_leaks,
        "oov_counts": run_record.oov_counts,
        "oov_row_count": run_record.oov_row_count,
        "sources": run_record.sources,
        "row_count": run_record.row_count,
        "metrics": run_record.metrics,
    }


def _deserialize_run_record(stored: Json) -> RunRecord:
    return RunRecord(
        tuple(map(_deserialize_side_table, stored["joins"])),
        tuple(stored["accepted_leaks"]),
        stored["oov_counts"],
        stored["oov_row_count"],
        tuple(stored["sources"]),
        stored["row_count"],
        stored["metrics"],
    )


def _serialize_validation_result(result: ValidationResult) -> Json:
    record, *other_records = (
        {"value": estimate.value, "error": estimate.error, "chance": estimate.chance, "strength": estimate.z_score}
        for estimate in [result.record, *result.other_records]
    )
    return {
        "passed": result.passed,
        "record": record,
        "other_records": other_records,
        "checks": [
            {"rule": check.rule, "metric": check.metric, "measured": check.measured, "required": check.required}
            for check in result.checks
        ],
        "remarks": result.remarks,
    }


def _write_file(path: Path, content: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content, encoding="utf-8")
