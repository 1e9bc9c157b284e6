"""`ModelEvaluator`: the gate's result and the report's findings for each label of a trained model."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tfx.types.standard_artifacts import Examples
from tfx.utils import path_utils

from fmzoo.analysis import curves, data_validation
from fmzoo.analysis.importance import compute_report_importances
from fmzoo.analysis.metrics import compute_metrics
from fmzoo.analysis.model_validation import BaselineModel, check_refit, select_reported_examples, validate_model
from fmzoo.core.config import GateConfig
from fmzoo.core.errors import InputError, format_option
from fmzoo.pipeline import warm_start
from fmzoo.pipeline.catalog import CATALOG_DIRECTORY
from fmzoo.pipeline.examples import EVAL, read_split
from fmzoo.pipeline.trained_rows import TrainedRows, compute_unseen_mask
from fmzoo.pipeline.validation_split import EventSplit, LabelledSplit, ValidationSplit
from fmzoo.serving.saved_model import SavedModel
from fmzoo.serving.validation_result import ValidationResult
from fmzoo.tables.catalog import Catalog

# In the Trainer's artifact: the training rows' split hashes, and after a refit the model from before it.
TRAINED_ROWS_FILE, VALIDATED_MODEL_DIRECTORY = "rows.npy", "validated"


class LabelEvaluation(NamedTuple):
    """The evaluation of one label.

    Attributes:
        split: Its validation rows.
        result: The gate's decision on it.
        findings: Its metrics, curves, slices and importances, with the baseline's under "last".
        leaks: The columns that leak it.
        held_out_scores: What `ModelMetadata.read_held_out_scores` returns for it.
    """

    split: ValidationSplit
    result: ValidationResult
    findings: dict[str, Any]
    leaks: list[str]
    held_out_scores: tuple[np.ndarray, np.ndarray]


class ModelEvaluator:
    """Evaluates the Trainer's artifact in `model_directory` on the validation split of `examples`.

    Attributes:
        export: The model to push.
        candidate: The model whose metrics count: after a refit, the one from before it, and otherwise `export`.
    """

    def __init__(self, model_directory: Path, examples: Examples) -> None:
        self.model_directory, self.examples = model_directory, examples
        self.export = SavedModel(Path(path_utils.serving_model_dir(str(model_directory))))
        self.is_refit = (model_directory / VALIDATED_MODEL_DIRECTORY).exists()
        self.candidate = SavedModel(model_directory / VALIDATED_MODEL_DIRECTORY) if self.is_refit else self.export
        self.catalog = Catalog(model_directory / CATALOG_DIRECTORY, self.export.schema)

    def evaluate_label(
        self,
        label_index: int,
        pushed_model: SavedModel | None,
        thresholds: GateConfig,
        accepted_leaks: Collection[str],
        *,
        force: bool,
    ) -> LabelEvaluation:
        """Measures one label, and applies the gate to it with any `pushed_model` as the baseline."""
        schema = self.export.schema.label_schemas[label_index]
        split = (LabelledSplit if schema.has_labels else EventSplit)(
            self.candidate, self.examples, self.catalog, schema
        )
        baseline = _score_baseline(pushed_model, split, self.model_directory, label_index) if pushed_model else None
        findings, leaks = _compute_findings(split, baseline), split.detect_leaks()
        findings["importance"] = compute_report_importances(
            self.candidate, read_split(self.examples, EVAL, schema), schema
        )
        checks = [
            data_validation.build_leak_check(name, explained_variance)
            for name, explained_variance in leaks.items()
            # Ignoring the only column would leave nothing to learn from.
            if name not in accepted_leaks and len(schema.columns) > 1
        ]
        if self.is_refit:
            checks += check_refit(split.task, split.scored, split.score_model(self.export))
        examples = split.scored.merge_duplicates(split.split_hashes)
        result = validate_model(split.task, examples, baseline, thresholds, force, checks)
        return LabelEvaluation(split, result, findings, list(leaks), self._collect_held_out_scores(split, baseline))

    def _collect_held_out_scores(
        self, split: ValidationSplit, baseline: BaselineModel | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the split hashes and the scores of the rows that `export` has learned, and `candidate` has not."""
        indices = np.argsort(split.split_hashes)[: None if self.is_refit else 0]
        if baseline and baseline.is_warm_start:
            indices = indices[baseline.unseen_mask[indices]]
        return split.split_hashes[indices], split.scored.scores[indices]


def _compute_findings(split: ValidationSplit, baseline: BaselineModel | None) -> dict[str, Any]:
    """Returns the metrics, curves and slices on the rows that the candidate has not seen, and the baseline's."""
    unseen, sample = select_reported_examples(split.task, split.scored, baseline), split.sample
    if baseline and unseen is not split.scored:
        sample = sample[baseline.unseen_mask[: len(sample)]]
    novelty_slices = curves.compute_novelty_slices(split.task, unseen, split.mark_known_keys(sample))
    slices = curves.compute_sliced_metrics(sample, unseen, split.schema)
    return split.compute_findings(unseen, is_candidate=True) | {
        "last": baseline and _compare_with_baseline(split, baseline),
        "slices": ({"new against known": novelty_slices} if novelty_slices else {}) | slices,
    }


def _score_baseline(
    baseline: SavedModel, split: ValidationSplit, model_directory: Path, label_index: int
) -> BaselineModel:
    """Scores `split` with the last pushed model. `model_directory` is the Trainer's artifact."""
    schema = split.schema
    try:
        scores = split.score_model(baseline)
    except tf.errors.InvalidArgumentError:
        raise InputError(
            f"the last model ({baseline.directory}) has too few slots for the new rows; "
            f"give {format_option('reset', True)}"
        ) from None
    candidate_rows = TrainedRows(np.load(model_directory / TRAINED_ROWS_FILE))
    baseline_rows = TrainedRows(baseline.metadata.read_split_hashes())
    unseen_mask = compute_unseen_mask(split.split_hashes, baseline_rows, candidate_rows)
    is_warm_start = bool(warm_start.read_warm_start_version(model_directory))
    if baseline.schema.include_seen == schema.include_seen:
        # The baseline learned its validation rows only in a refit, so its scores from before that are fair. A warm
        # start has inherited what it learned, so there they serve only if too few other rows are left.
        hashes, held_out_scores = baseline.metadata.read_held_out_scores(label_index)
        is_held_out = np.isin(split.split_hashes, hashes)
        if is_held_out.any():
            scores[is_held_out] = held_out_scores[np.searchsorted(hashes, split.split_hashes[is_held_out])]
        unseen_mask |= is_held_out & (not is_warm_start)
    return BaselineModel(
        baseline.version,
        scores,
        unseen_mask,
        baseline.metadata.read_metric_estimate(label_index),
        is_warm_start=is_warm_start,
        is_stored_metric_comparable=all(
            (getattr(baseline.schema, name) or None) == (getattr(schema, name) or None)
            for name in ("time", "retired", "include_seen")
        ),
    )


def _compare_with_baseline(split: ValidationSplit, baseline: BaselineModel) -> dict[str, Any]:
    """Returns the baseline's metrics and curves on its unseen rows, with the candidate's metrics there as "ours"."""
    scored = split.scored.take(baseline.unseen_mask)
    findings = split.compute_findings(scored._replace(scores=baseline.scores[baseline.unseen_mask]), is_candidate=False)
    return findings | {"version": baseline.version, "ours": compute_metrics(split.task, *scored)}
