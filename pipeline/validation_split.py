"""`ValidationSplit`: scores the validation rows with the candidate and with the last pushed model, for either task."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from tfx.types.standard_artifacts import Examples

from fmzoo.analysis import curves, data_validation
from fmzoo.analysis.metrics import ScoredExamples, compute_metrics
from fmzoo.analysis.oov import OovCounter
from fmzoo.analysis.scoring import EventRanker, collect_scored_examples
from fmzoo.core.errors import Diverged, format_option
from fmzoo.core.ranking import sample_users
from fmzoo.core.schema import FeatureSchema
from fmzoo.core.tasks import DEFAULT_TOP, get_task
from fmzoo.models.retrieval.validation import MAX_SEQUENCE_EVENTS
from fmzoo.pipeline.examples import EVAL, TRAIN, read_split
from fmzoo.serving.saved_model import SavedModel
from fmzoo.tables.batching import combine_batches, select_labelled_rows
from fmzoo.tables.catalog import Catalog
from fmzoo.tables.keys import format_keys
from fmzoo.tables.split_hash import SPLIT_HASH

MAX_SAMPLE_ROWS = 100_000  # The validation rows held in memory, for sliced metrics and leakage detection.
MIN_RANKED_EVENTS, MAX_RANKED_SCORES = 2000, 2**31  # The latter is for events times items.


class ValidationSplit(ABC):
    """The validation rows of positive weight that have the one label of `schema`, scored by `candidate`.

    Attributes:
        scored: The candidate's scores.
        split_hashes: The split hash of each row of `scored`.
        sample: The first `MAX_SAMPLE_ROWS` of them.
        oov_counter: The candidate's out-of-vocabulary values.
        warnings: Findings about the split itself.

    Raises:
        Diverged: If a score is not finite.
    """

    scored: ScoredExamples
    split_hashes: np.ndarray
    sample: pd.DataFrame

    def __init__(self, candidate: SavedModel, examples: Examples, catalog: Catalog, schema: FeatureSchema) -> None:
        self.examples, self.catalog, self.schema = examples, catalog, schema
        self.task, self.oov_counter, self.warnings = get_task(self.schema.task), OovCounter(self.schema), list[str]()
        self._score_candidate(candidate)

    @abstractmethod
    def score_model(self, model: SavedModel) -> np.ndarray:
        """Returns another model's scores for the rows of `scored`."""

    @abstractmethod
    def compute_findings(self, scored: ScoredExamples, *, is_candidate: bool) -> dict[str, Any]:
        """Returns the "metrics" of `scored`, and the curves of the report."""

    def detect_leaks(self) -> dict[str, float]:
        """Returns the columns that leak the label, as `detect_label_leakage` does."""
        return {}

    def mark_known_keys(self, rows: pd.DataFrame) -> dict[str, np.ndarray]:
        """Returns, for the user's key and the item's, a mask of those `rows` whose key has training rows."""
        if not self.catalog.has_seen_items:
            return {}
        catalog, seen = self.catalog, self.catalog.seen_items
        indices_and_weights = [
            (seen.users, seen.trained_weights.sum(axis=1)),
            (catalog.item_index, catalog.item_weights),
        ]
        return {
            name: np.append(weights > 0, False)[index.find_indices(pa.array(rows[name], self._get_key_type(name)))]
            for name, (index, weights) in zip(self.schema.key_names, indices_and_weights, strict=True)
        }

    @abstractmethod
    def _score_candidate(self, candidate: SavedModel) -> None:
        """Sets `scored`, `split_hashes` and `sample`."""

    def _get_key_type(self, name: str) -> pa.DataType:
        return pa.type_for_alias(self.schema.get_column(name).serving_dtype)

    def _read_batches(self) -> Iterator[pa.RecordBatch]:
        batches = read_split(self.examples, EVAL, self.schema)
        return (select_labelled_rows(batch, self.schema) for batch in batches)

    def _predict_batch(self, candidate: SavedModel, batch: pa.RecordBatch) -> dict[str, np.ndarray]:
        """Returns the candidate's outputs, which must be finite, and counts its out-of-vocabulary values."""
        self.oov_counter.add_batch(batch, outputs := candidate.predict(batch))
        if not np.isfinite(candidate.select_scores(outputs, self.schema)).all():
            raise Diverged("the exported model gives scores that are not finite; lower the learning rate")
        return outputs


class LabelledSplit(ValidationSplit):
    """Rows with labels, which are streamed."""

    def score_model(self, model: SavedModel) -> np.ndarray:
        scores = [
            model.select_scores(model.predict(batch), self.schema) for batch in self._read_batches() if len(batch)
        ]
        return np.concatenate(scores or [np.empty(0)], dtype=float)

    def compute_findings(self, scored: ScoredExamples, *, is_candidate: bool) -> dict[str, Any]:
        return {
            "metrics": compute_metrics(self.task, *scored),
            "calibration": curves.compute_calibration_curve(self.task, scored),
            "roc": curves.compute_roc_curve(scored) if self.task.is_binary else None,
        }

    def detect_leaks(self) -> dict[str, float]:
        """Looks in `sample` and the first training batch."""
        training_sample = next(read_split(self.examples, TRAIN, self.schema)).to_pandas()
        # Among duplicate rows, any high-cardinality column would seem to determine the label.
        unique_rows = pd.concat([self.sample, training_sample]).drop_duplicates(SPLIT_HASH)
        return data_validation.detect_label_leakage(unique_rows, self.schema)

    def _score_candidate(self, candidate: SavedModel) -> None:
        split_hashes, sample_batches = [], list[pa.RecordBatch]()

        def iterate_scored_batches() -> Iterator[tuple[pa.RecordBatch, dict[str, np.ndarray]]]:
            for batch in self._read_batches():
                split_hashes.append(batch[SPLIT_HASH].to_numpy())
                if sum(map(len, sample_batches)) < MAX_SAMPLE_ROWS:
                    sample_batches.append(batch)
                yield batch, self._predict_batch(candidate, batch)

        [self.scored] = collect_scored_examples(candidate, iterate_scored_batches(), self.schema, self.catalog).values()
        self.split_hashes = np.concatenate(split_hashes)
        self.sample = pa.Table.from_batches(sample_batches).slice(0, MAX_SAMPLE_ROWS).to_pandas()


class EventSplit(ValidationSplit):
    """Positive events, for which the whole catalog is ranked. With many of both, the users are sampled."""

    def score_model(self, model: SavedModel) -> np.ndarray:
        return self._ranker.rank_by_model(model, DEFAULT_TOP).ranks

    def compute_findings(self, scored: ScoredExamples, *, is_candidate: bool) -> dict[str, Any]:
        if is_candidate:
            return {"metrics": self._ranked._replace(examples=scored).compute_metrics(DEFAULT_TOP)}
        return {"metrics": compute_metrics(self.task, *scored)}

    def _score_candidate(self, candidate: SavedModel) -> None:
        events = combine_batches(list(self._read_batches()))
        max_events = int(np.clip(MAX_RANKED_SCORES // len(self.catalog.items), MIN_RANKED_EVENTS, MAX_SAMPLE_ROWS))
        users = format_keys(events[self.schema.user_key]).dictionary_encode().indices.to_numpy()
        if self.schema.layout.sequences:  # Each event is a query.
            users, max_events = np.arange(len(events)), min(max_events, MAX_SEQUENCE_EVENTS)
        events = events.filter(sample_users(users, max_events))
        self._predict_batch(candidate, events)
        self._ranker = EventRanker(events, self.schema, self.catalog, is_validation=True)
        self._ranked = self._ranker.rank_events(candidate, DEFAULT_TOP)
        ranked_events = events.take(self._ranker.event_indices)
        self.scored, self.split_hashes = self._ranked.examples, ranked_events[SPLIT_HASH].to_numpy()
        self.sample = ranked_events.to_pandas()
        if len(ranked_events) < len(events) / 2 and not self.schema.include_seen:
            self.warnings.append(
                f"{1 - len(ranked_events) / len(events):.0%} of the validation events repeat a user's item, and are "
                f"left out; to recommend repeats, give {format_option('include_seen', True)}"
            )
