"""`EncodedDataset`: the examples after the Transform graph, on which any model of the zoo can be trained."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tfx.types.standard_artifacts import Examples

from fmzoo.core.config import ModelConfig, TrainingConfig, apply_hyperparameters
from fmzoo.core.errors import Diverged, InputError
from fmzoo.core.tasks import get_task
from fmzoo.models import FieldModel
from fmzoo.models.retrieval.catalog import EncodedCatalog
from fmzoo.models.statistics.store import ROW_HASH, TIME, CodeStore, Name, build_target_columns
from fmzoo.models.training.dataset import SHARD_ROWS, ShardedDataset
from fmzoo.models.training.rows import Rows
from fmzoo.models.training.state import OptimizerState
from fmzoo.models.training.token_dropout import ReservedTokenDropout
from fmzoo.models.training.trainer import FitResult, Trainer, TrainingInputs
from fmzoo.pipeline import warm_start
from fmzoo.pipeline.catalog import CATALOG_DIRECTORY, build_catalog, encode_catalog
from fmzoo.pipeline.examples import EVAL, IS_HELD_OUT, TRAIN, read_split
from fmzoo.pipeline.trained_rows import TrainedRows
from fmzoo.pipeline.value_scales import ValueScales
from fmzoo.serving.metadata import TABLES_DIRECTORY, ModelMetadata, PredictionRanges
from fmzoo.tables.batching import get_targets, get_weights, map_batches_in_parallel, to_arrays
from fmzoo.tables.catalog import Catalog
from fmzoo.tables.catalog_writer import PreviousCatalog
from fmzoo.tables.split_hash import NEGATED_TIMESTAMP, SPLIT_HASH
from fmzoo.transform.graph import TransformGraph
from fmzoo.transform.restricted_graph import RestrictedGraph

MAX_RATING = 100
MAX_REFIT_LOSS_RATIO = 1.02
# The fractions of the rows that a warm start's version may have counted, and that may precede its latest row, for its
# counts to carry over. The second allows for events that are logged late.
MAX_COUNTED_OVERLAP, MAX_LATE_ARRIVAL_FRACTION = 0.001, 0.05


class EncodedDataset:
    """The training and validation splits, encoded once and stored as shards in `cache_directory`.

    `warm_start_version` is the local directory of a pushed version that training continues from. Target statistics
    need `stores_codes`.

    Attributes:
        transform: The graph that encoded them.
        validation_transform: The graph for a model that has learned only the training rows.
        schema: The graphs' schema.
        split_rows: The split hashes of each split.
        value_scales: The scales by which the stored values have been divided.
        catalog: The side tables, the items and the seen items, in files under `cache_directory`.
        inputs: The splits and the hyperparameters, as a training function takes them.

    Raises:
        InputError: If a split cannot be used for training.
    """

    def __init__(
        self,
        examples: Examples,
        transform: TransformGraph,
        training: TrainingConfig,
        cache_directory: Path,
        warm_start_version: Path | None = None,
        stores_codes: bool = True,
    ) -> None:
        self.examples, self.cache_directory, self.warm_start_version = examples, cache_directory, warm_start_version
        self.transform, self.schema = transform, transform.schema
        self.split_rows = dict.fromkeys((TRAIN, EVAL), TrainedRows(np.empty(0)))
        # The lowest and highest values of each numeric label, in each batch.
        self._label_limits = {
            schema.label: set[float]()
            for schema in self.schema.label_schemas
            if get_task(schema.task).has_numeric_labels
        }
        codes = CodeStore(cache_directory / "codes") if stores_codes and self.schema.has_labels else None
        train, self._unrestricted_valid = (
            self._write_shards(split, self._encode_split(split, codes)) for split in (TRAIN, EVAL)
        )
        self.value_scales = ValueScales(self.schema, train, transform.vocabulary_size)
        train, self._unrestricted_valid = map(self._scale_values, (train, self._unrestricted_valid))
        self.validation_transform, valid = transform, self._unrestricted_valid
        if self.schema.time and self.schema.has_labels and examples.get_int_custom_property(IS_HELD_OUT):
            self.validation_transform = RestrictedGraph(transform, self._mark_trained_rows(train))
            batches = read_split(examples, EVAL, self.schema)
            encoded = (rows for batch in batches for rows, _ in _encode_batch(batch, self.validation_transform))
            valid = self._scale_values(self._write_shards("restricted", encoded))
        self.catalog = self._build_catalog(is_refit=False)
        self.inputs = TrainingInputs(
            self.schema,
            transform.vocabulary_size,
            train,
            valid,
            training,
            ReservedTokenDropout(self.schema, train),
            self._encode_catalog(self.catalog),
            codes,
        )

    @property
    def prediction_ranges(self) -> PredictionRanges:
        """The minimum and maximum of each label for which they are small round numbers, as on a rating scale."""
        ranges = {name: (min(limits), max(limits)) for name, limits in self._label_limits.items() if limits}
        return {
            name: limits
            for name, limits in ranges.items()
            if all(abs(limit) <= MAX_RATING and limit == round(limit, 1) for limit in limits)
        }

    def find_last_training_time(self) -> float | None:
        """Returns the time of the latest training row, or None if no codes with times are stored."""
        return max((float(times.max()) for times in self._iterate_training_times()), default=None)

    def train_model(self, config: ModelConfig, *, log_dir: str | None = None) -> FitResult:
        """Trains the model of `config`, and writes TensorBoard logs to any `log_dir`.

        Until `value_scales.fold_into`, the model takes scaled values.
        """
        return self._train_on_inputs(config, self.inputs, log_dir)

    def refit_model(self, config: ModelConfig, validated: FitResult) -> tuple[FitResult, Catalog] | None:
        """Trains on both splits with the hyperparameters that `validated` chose.

        Returns:
            The result and its catalog, or None if it diverges, or fits the validation rows worse than `validated`.
        """
        config, training = apply_hyperparameters(config, self.inputs.training, validated.report.hyperparameters)
        if epochs := validated.report.selected_iteration:  # There are no rows left for early stopping.
            training = replace(training, epochs=epochs, max_epochs=None)
        catalog, valid = self._build_catalog(is_refit=True), self._unrestricted_valid
        train = ShardedDataset([*self.inputs.train.shards, *valid.shards])
        inputs = replace(
            self.inputs,
            train=train,
            valid=valid,
            training=training,
            augment=ReservedTokenDropout(self.schema, train),
            catalog=self._encode_catalog(catalog),
            selection=validated.model.selection,
        )
        try:
            result = self._train_on_inputs(config, inputs, None)
        except Diverged:
            return None
        # Unlike the export's scores, this loss has out-of-fold statistics, which cannot hide a poor fit.
        if (
            self.schema.has_labels
            and result.report.validation_loss > MAX_REFIT_LOSS_RATIO * validated.report.validation_loss
        ):
            return None
        if result.optimizer_state and validated.optimizer_state:  # A warm start stops early within this schedule.
            result = result._replace(
                optimizer_state=replace(result.optimizer_state, epochs=validated.optimizer_state.epochs)
            )
        return result, catalog

    def _train_on_inputs(self, config: ModelConfig, inputs: TrainingInputs, log_dir: str | None) -> FitResult:
        trainer: Trainer = config.spec.import_trainer()
        if not (version := self.warm_start_version):
            return trainer(config, inputs, None, log_dir)
        if config.settings.get("dim", 0) is None:  # The previous run's search chose it.
            config = replace(config, dim=warm_start.read_embedding_dim(version))
        inputs = replace(
            inputs,
            selection=warm_start.read_feature_selection(version),
            previous_statistics=warm_start.read_target_statistics(version),
            adds_previous_counts=self._has_only_new_rows(version),
        )
        return trainer(config, inputs, self._restore_weights, log_dir)

    def _restore_weights(self, model: FieldModel) -> OptimizerState:
        """The `WarmStart` from `warm_start_version`. In retrieval, it takes the histories out of the users' rows."""
        version = self.warm_start_version
        assert version
        state = warm_start.restore_warm_start_weights(version, model, self.transform, self.value_scales.scales)
        if catalog := self._encode_catalog(Catalog(version / TABLES_DIRECTORY, self.schema)):
            catalog.subtract_history(table := model.embedding.table.numpy())
            model.embedding.table.assign(table)
        return state

    @cached_property
    def _previous_overlaps(self) -> dict[str, float]:
        """The fraction of each split's rows that `warm_start_version` has trained on."""
        assert self.warm_start_version
        previous_rows = TrainedRows(ModelMetadata(self.warm_start_version).read_split_hashes())
        return {split: rows.compute_overlap(previous_rows) for split, rows in self.split_rows.items()}

    def _has_only_new_rows(self, version: Path) -> bool:
        """Whether the counts of `version` hold neither these rows' own labels nor later ones.

        The times also reveal a counted row whose split hash has changed, because a column was recomputed.
        """
        if max(self._previous_overlaps.values()) > MAX_COUNTED_OVERLAP:
            return False
        if (last_time := ModelMetadata(version).read_last_time()) is None:
            return True
        late_arrival_count = sum(np.count_nonzero(times < last_time) for times in self._iterate_training_times())
        return bool(late_arrival_count <= MAX_LATE_ARRIVAL_FRACTION * len(self.inputs.train))

    def _iterate_training_times(self) -> Iterator[np.ndarray]:
        if (codes := self.inputs.codes) and codes.has_times:
            yield from (times for [times] in codes.take_first(len(self.inputs.train)).iterate_chunks(TIME))

    def _build_catalog(self, *, is_refit: bool) -> Catalog:
        previous = None
        if version := self.warm_start_version:
            previous = PreviousCatalog(version / TABLES_DIRECTORY, self._previous_overlaps[TRAIN])
        directory = self.cache_directory / ("refit_" * is_refit + CATALOG_DIRECTORY)
        return build_catalog(self.examples, self.schema, directory, previous, is_refit=is_refit)

    def _encode_catalog(self, catalog: Catalog) -> EncodedCatalog | None:
        return None if self.schema.has_labels else encode_catalog(catalog, self.transform, self.value_scales.scales)

    def _mark_trained_rows(self, train: ShardedDataset) -> np.ndarray:
        """Returns a mask of the embedding rows that `train` uses, or that `warm_start_version` has trained."""
        is_trained = np.zeros(self.transform.vocabulary_size, bool)
        if version := self.warm_start_version:
            source_indices, _ = warm_start.match_embedding_rows(version, self.transform)
            is_trained = (
                ModelMetadata(version).read_optimizer_state().take_rows(source_indices).slots.moments.any(axis=1)
            )
        for rows in train.iterate_shuffle_buffers():
            is_trained[rows.indices[rows.values != 0]] = True
        return is_trained

    def _scale_values(self, dataset: ShardedDataset) -> ShardedDataset:
        return dataset if self.value_scales.is_identity else dataset.map_shards(self.value_scales.divide_values)

    def _write_shards(self, name: str, batches: Iterator[Rows]) -> ShardedDataset:
        try:
            return ShardedDataset.write_to_directory(self.cache_directory / name, batches)
        except ValueError as error:
            raise InputError(str(error)) from error

    def _encode_split(self, split: str, store: CodeStore | None) -> Iterator[Rows]:
        """Yields the shards of `split`, records its label range and split hashes, and appends it to any `store`."""
        for batch in read_split(self.examples, split, self.schema):
            self.split_rows[split] = self.split_rows[split].add_hashes(batch[SPLIT_HASH].to_numpy())
            for name, limits in self._label_limits.items():
                limits.update({*pc.min_max(batch[name]).as_py().values()} - {None})
            shards, codes = zip(*_encode_batch(batch, self.transform), strict=True)
            yield from shards
            if store:
                weights = np.concatenate([rows.weights_or_ones for rows in shards])
                columns: dict[Name, np.ndarray] = dict(enumerate(np.concatenate(codes).T))
                columns |= build_target_columns(np.concatenate([rows.labels for rows in shards]), weights)
                columns[ROW_HASH] = batch[SPLIT_HASH].to_numpy()
                if NEGATED_TIMESTAMP in batch.schema.names:
                    columns[TIME] = -batch[NEGATED_TIMESTAMP].to_numpy()
                elif store.has_times:  # The rows of a validation file count as the latest.
                    columns[TIME] = np.full(len(batch), np.finfo(float).max)
                store.append_rows({name: values[weights > 0] for name, values in columns.items()})


def _encode_batch(batch: pa.RecordBatch, transform: TransformGraph) -> list[tuple[Rows, np.ndarray]]:
    """Returns the rows of `batch` and their codes, `SHARD_ROWS` at a time."""
    schema = transform.schema

    def encode_slice(rows: pa.RecordBatch) -> tuple[Rows, np.ndarray]:
        encoded = transform(to_arrays(rows, schema.columns))
        labels, weights = (get_values(rows, schema).astype(np.float32) for get_values in (get_targets, get_weights))
        return Rows(encoded["indices"].numpy(), encoded["values"].numpy(), labels, weights), encoded["codes"].numpy()

    return map_batches_in_parallel(encode_slice, batch, SHARD_ROWS)


@contextmanager
def encode_examples(
    examples: Examples,
    transform: TransformGraph,
    training: TrainingConfig,
    parent_directory: Path,
    warm_start_version: Path | None = None,
    stores_codes: bool = True,
) -> Iterator[EncodedDataset]:
    """Yields the encoded `examples`, whose shards are deleted on exit.

    They are stored under `parent_directory`, because the system's temporary directory is often in memory.
    """
    with tempfile.TemporaryDirectory(dir=parent_directory) as cache_directory:
        yield EncodedDataset(examples, transform, training, Path(cache_directory), warm_start_version, stores_codes)
