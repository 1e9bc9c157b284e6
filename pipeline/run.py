"""`RunContext`, the input of a pipeline run, and `Run`, its result. Imports no framework."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fmzoo.core.config import SideTable
from fmzoo.core.fit_report import FitReport
from fmzoo.core.object_stores import is_remote, join_location
from fmzoo.pipeline.config import Config
from fmzoo.serving.validation_result import ValidationResult
from fmzoo.tables.sources import Source

WORK_DIRECTORY, SCRATCH_DIRECTORY, REPORT_FILE = "pipeline", "fmzoo-scratch", "report.html"


@dataclass(frozen=True)
class RunContext:
    """Everything that is decided before the pipeline starts.

    `resolve_run_context` returns one without directories, whose inputs may be DataFrames. `open_run_context` adds the
    directories, and replaces each input with an absolute path.

    Attributes:
        config: The complete configuration, as saved in `fmzoo.yaml`.
        train_files: The training data.
        valid_files: The validation data; empty if validation rows are to be held out.
        side_frames: The side tables that were passed as DataFrames, which `config` does not list.
        warm_start: Whether training continues from the last pushed version.
        reset: Whether the run neither inherits from that version nor is compared with it.
        force: Whether the model is pushed even if it fails the gate.
        keep_versions: How many of the latest versions a push keeps, or None for all.
        beam_args: Beam's command-line options.
        pipeline_root: Where a local run stores the artifacts that Beam's workers use, if not in `work_directory`.
        notes: Schema inference's note on the label and on each column, by name.
        reading_notes: One line about each side table's join, and one if only a sample of remote data was read.
        changes: One line for each setting that differs from the last pushed version's.
        serving_directory: The path or URI to which versions are pushed.
        output_directory: Where the log and, unless there is an `output_uri`, the results are written.
        work_directory: TFX's pipeline root, which is inside `output_directory`.
        output_uri: Where the results are written, if that is in an object store.
    """

    config: Config
    train_files: Sequence[Source]
    valid_files: Sequence[Source] = ()
    side_frames: Sequence[Source] = ()
    warm_start: bool = False
    reset: bool = False
    force: bool = False
    keep_versions: int | None = None
    beam_args: Sequence[str] = ()
    pipeline_root: str | None = None
    notes: dict[str, str] = field(default_factory=dict)
    reading_notes: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    serving_directory: str = ""
    output_directory: Path | None = None
    work_directory: Path | None = None
    output_uri: str | None = None

    @property
    def pipeline_config(self) -> Config:
        """`config` with the files of `side_frames` among its side tables."""
        side_tables = (*self.config.reading.join, *(SideTable(str(path)) for path in self.side_frames))
        return self.config.model_copy(update={"reading": replace(self.config.reading, join=side_tables)})

    @property
    def input_files(self) -> list[str]:
        """The paths of the training data, the validation data and the side tables."""
        side_files = [side_table.file for side_table in self.pipeline_config.reading.join]
        return [*map(str, self.train_files), *map(str, self.valid_files), *side_files]

    @property
    def pipeline_arguments(self) -> dict[str, Any]:
        """The keyword arguments of `create_pipeline` that do not depend on the orchestrator."""
        return {
            "config": self.pipeline_config,
            "train_files": self.train_files,
            "valid_files": self.valid_files,
            "warm_start": self.warm_start,
            "reset": self.reset,
            "force": self.force,
            "keep_versions": self.keep_versions,
            "beam_args": self.beam_args,
            "serving_folder": self.absolute_serving_directory,
        }

    @property
    def absolute_serving_directory(self) -> str:
        """`serving_directory`, for any working directory. It keeps `..`, which may follow a symbolic link."""
        return (
            self.serving_directory
            if is_remote(self.serving_directory)
            else str(Path(self.serving_directory).absolute())
        )

    @property
    def results_directory(self) -> Path | str:
        """Where the report, the configuration and each version's other files are written."""
        return self.output_uri or self.get_directories()[0]

    def get_directories(self) -> tuple[Path, Path]:
        """Returns `output_directory` and `work_directory`, or raises a `ValueError` if they are not set."""
        if self.output_directory is None or self.work_directory is None:
            raise ValueError("Expected a `RunContext` with directories, but they are None. Use `open_run_context`.")
        return self.output_directory, self.work_directory


@dataclass(frozen=True)
class Run:
    """The result of `fmzoo.train`: a trained model, which was pushed if it passed the gate.

    Attributes:
        config: The complete configuration, as saved in `fmzoo.yaml`.
        out: The output directory. In an object store, it and the other locations are URIs, and not `Path`s.
        serving_directory: The directory of the versions.
        version: The number of the pushed version, or None.
        metrics: On the validation rows, as `Model.evaluate` returns them.
        verdict: The gate's `checks`, each with its `measured` and `required` value.
        warnings: The findings of data validation, such as drift and label leakage.
        fit_report: The learning curves and the chosen hyperparameters.
        keras_file: The Keras model, which takes encoded rows. None unless `is_chief`.
        seconds: Each component's duration, or None where a cached result was reused.
        notes: Schema inference's note on the label and on each column, by name.
        changes: How the weight, the split, the model and the joins differ from the last pushed version's.
        is_held_out: Whether the validation rows were held out of the data, and not passed as `valid`.
        is_chief: False on all but one worker of a multi-worker run. Such a worker only trains, so it pushes nothing,
            and its `metrics`, `verdict.checks`, `warnings` and `fit` are empty.
    """

    config: Config = field(repr=False)
    out: Path | str
    serving_directory: Path | str = field(repr=False)
    version: int | None
    metrics: dict[str, Any]
    verdict: ValidationResult = field(repr=False)
    warnings: list[str]
    fit_report: FitReport = field(repr=False)
    keras_file: Path | str | None = field(repr=False)
    seconds: dict[str, float | None] = field(repr=False)
    notes: dict[str, str] = field(default_factory=dict, repr=False)
    changes: list[str] = field(default_factory=list, repr=False)
    is_held_out: bool = field(default=True, repr=False)
    is_chief: bool = field(default=True, repr=False)

    @property
    def fit(self) -> dict[str, Any]:
        """The training `rows`, the `l2` and `batch_size` used, each epoch's validation `losses`, and the `kept_epoch`.

        For GBFM: `rows`, the boosting `steps` tried, and whether it was `refitted`. In retrieval: `rows`, the
        chosen `dim`, `temperature` and `epochs`, and all `trials`.
        """
        return self.fit_report.summary

    @property
    def pushed(self) -> bool:
        """Whether this process pushed the model as a new version."""
        return self.version is not None

    @property
    def saved_model(self) -> Path | str:
        """The directory of the pushed SavedModel. Raises a `LookupError` unless `pushed`."""
        if not self.is_chief:
            raise LookupError("this worker is not the chief, so it pushed no model; check `is_chief` first")
        if not self.pushed:
            raise LookupError(f"the model was not pushed; see {self.report}")
        return join_location(self.serving_directory, str(self.version))

    @property
    def report(self) -> Path | str:
        """The HTML report. Only the chief writes it, so on another worker it may not exist yet."""
        return join_location(self.out, REPORT_FILE)
