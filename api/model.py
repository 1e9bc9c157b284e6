"""`fmzoo.load` and `Model`: a pushed model that scores tables."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from fmzoo import evaluation, recommendations
from fmzoo.core.errors import InputError, format_list, format_option, quote_value, suggest_closest_name
from fmzoo.core.options import Scope
from fmzoo.core.schema import Column, FeatureSchema
from fmzoo.core.tasks import DEFAULT_TOP
from fmzoo.model_version import ModelVersion, read_tables, report_missing_columns, show_progress
from fmzoo.option_registry import accept_options
from fmzoo.serving import signature_names
from fmzoo.serving.signature_caller import Arrays, Keys, Predictions, SignatureCaller, collect_predictions
from fmzoo.tables.casts import build_casts
from fmzoo.tables.reader import validate_columns
from fmzoo.tables.sources import Sources, TableReader
from fmzoo.tables.table import Table

if TYPE_CHECKING:
    import pandas as pd

    from fmzoo.serving.saved_model import SavedModel


class Model(SignatureCaller):
    """One version of a pushed model, which `fmzoo.load` returns.

    A method that reads tables takes a file, a directory, a DataFrame or a list of them, and `train`'s reading options.
    It raises an `InputError` for a missing column or an invalid value.

    Args:
        path: As for `load`.
        verbose: Whether to show TensorFlow's logs while the SavedModel loads.

    Attributes:
        path: The version's directory.
        declaration: Its `FeatureSchema`: the label, the task and the columns' feature types.
    """

    def __init__(self, path: str | os.PathLike[str], *, verbose: bool = False) -> None:
        self._version = ModelVersion(path, verbose=verbose)
        self.path, self.declaration = self._version.path, self._version.schema

    @property
    def saved_model(self) -> "SavedModel":
        """The SavedModel, which is loaded on first use."""
        return self._version.saved_model

    @accept_options(Scope.READING)
    def predict(self, data: Sources, **reading: Any) -> Predictions:
        """Returns, for each row of `data` in order, the positive class's probability, a number or a retrieval score.

        `data` needs no label, and its extra columns are ignored. The result is an array of the shape `(rows,)`.
        With several labels it is a DataFrame with each `prediction_<label>`, and in a multiclass task one with the
        class as `prediction` and each `probability_<class>`.
        """
        batches = read_tables(self._version.open_tables(data, reading), self.declaration, is_labelled=False)
        return collect_predictions((outputs for _, outputs in self._version.score_batches(batches)), self.declaration)

    @accept_options(Scope.READING)
    def evaluate(
        self,
        data: Sources,
        *,
        top: int = DEFAULT_TOP,
        group: str | None = None,
        include_seen: bool | None = None,
        **reading: Any,
    ) -> dict[str, Any]:
        """Computes the metrics on the rows of `data`, weighted if it has the model's weight column.

        Args:
            data: Labelled rows, or for a retrieval model positive events.
            top: The cutoff K of the ranking metrics.
            group: The column within whose values labelled rows are ranked; by default, as in training.
            include_seen: Whether a retrieval model's lists have seen items; by default, as in training.

        Returns:
            The number of `rows`, and `auc` and `log_loss`, `rmse` and `mae`, or `log_loss` and `accuracy`. With one
            class only, `auc` is NaN. With several labels these are the first one's, and `labels` has each one's.
            With a group or a user's key, also `ndcg@K` and any `gauc`. In retrieval: `ndcg@K`, `recall@K`, `mrr` and
            `coverage@K`. `baseline` has the ranking metrics of the item's mean label, or of popularity.

        Raises:
            InputError: If `data` has no rows, or a retrieval model was exported without its catalog.
        """
        return evaluation.evaluate_model(self._version, data, top, group, include_seen, reading)

    @accept_options(Scope.READING)
    def importance(
        self,
        data: Sources,
        *,
        label: str | None = None,
        rows: int | None = None,
        repeats: int | None = None,
        seed: int = 0,
        **reading: Any,
    ) -> "pd.DataFrame":
        """Computes each column's permutation importance: how much the main metric degrades when it is shuffled.

        The metric is weighted if `data` has the model's weight column. Side tables are joined before the shuffling.

        Args:
            data: Labelled rows that the model was not trained on.
            label: The one of several labels to measure; by default, the first.
            rows: The size of the random sample to score; by default, it falls with the number of columns.
            repeats: The number of permutations of each column; by default 5, or fewer for a large sample.
            seed: The random seed of the sample and the permutations.

        Returns:
            A row for each input, the most important first: its name as `column`, the drop in the AUC or the rise in
            the loss as `importance`, and its `standard_error`. An alias has the figures of its key.

        Raises:
            InputError: If this is a retrieval model, or `data` has no rows or only one class.
        """
        return evaluation.measure_importance(self._version, data, label, rows, repeats, seed, reading).to_pandas()

    @accept_options(Scope.READING)
    def recommend(
        self,
        users: Keys,
        items: Keys | None = None,
        *,
        top: int = DEFAULT_TOP,
        exclude: Sources | None = None,
        keys: Sequence[str] = (),
        include_seen: bool | None = None,
        label: str | None = None,
        **reading: Any,
    ) -> "pd.DataFrame":
        """Ranks all items for each of `users`, and returns the best.

        Args:
            users: A list of keys, or a row for each user with the model's columns that do not describe an item.
            items: A list of keys, or a row for each item with the columns of `item`; by default, the model's catalog.
            top: The number of items for each user.
            exclude: User-item pairs to leave out, in addition to the seen items that the model holds.
            keys: The user's and the item's id column, if they are not the model's keys.
            include_seen: Whether to keep those seen items in the lists; by default, as in training.
            label: The one of several labels to rank by; by default, the first.

        Returns:
            A row for each recommendation: the user's key, `rank`, the item's key and `prediction`.

        Raises:
            InputError: If the model was trained without `item`, or `top` is below 1.
        """
        if recommendations.can_use_signature(self._version, items, top, exclude, keys, include_seen, reading):
            return self._collect_lists(signature_names.RECOMMEND, users, top, label)
        candidates = recommendations.open_candidates(self._version, users, items, exclude, keys, reading)
        frame = _concatenate_to_frame(
            recommendations.recommend_candidates(self._version, candidates, top, include_seen, label)
        )
        for key_index, entities in [(0, candidates.users), (2, candidates.items)]:
            if entities.table.frame is not None and entities.key not in entities.table.source_tables:
                frame.isetitem(key_index, entities.restore_key_dtype(frame.iloc[:, key_index]))
        return frame

    @accept_options(Scope.READING)
    def explain(self, data: Sources, **reading: Any) -> "pd.DataFrame":
        """Decomposes the logit of each row of `data` into additive terms.

        Returns:
            The logit as `score`, and its terms: `bias`, each column, each pair of columns, and any `network`.
            With several labels or classes there are such columns for each, whose names end with `_<its name>`.
        """
        return _concatenate_to_frame(self._explain_tables(self._version.open_tables(data, reading)))

    def embeddings(self, field: str) -> "pd.DataFrame":
        """Returns each `value` of the column `field` with its embedding.

        The column `kind` marks the rows for missing and out-of-vocabulary values.

        Raises:
            InputError: If `field` is not a categorical, integer or list column, or is an alias of another column.
        """
        return self.read_embeddings(field).to_pandas()

    def write_tower_vectors(self, directory: str | os.PathLike[str]) -> None:
        """Writes `users.parquet` and `items.parquet` to `directory`, each with the key and `vector`, for an index.

        The dot product of a user's vector and an item's is the logit. A user's context columns are missing in it.

        Raises:
            InputError: If the model has no two towers, or no catalog.
        """
        if not self._version.catalog.has_seen_items:
            raise self._version.build_missing_catalog_error("it has no users and items to list")
        self._require_inputs(signature_names.CANDIDATE_TOWER, f"train with {format_option('model', 'fm')}")
        recommendations.write_tower_vectors(self._version, directory)

    @accept_options(Scope.READING)
    def iterate_recommendations(
        self,
        users: Keys,
        items: Keys | None = None,
        *,
        top: int = DEFAULT_TOP,
        exclude: Sources | None = None,
        keys: Sequence[str] = (),
        include_seen: bool | None = None,
        label: str | None = None,
        **reading: Any,
    ) -> Iterator[pa.Table]:
        """Returns the rows of `recommend` as a stream of tables, in bounded memory. All values are validated first."""
        if recommendations.can_use_signature(self._version, items, top, exclude, keys, include_seen, reading):
            return show_progress(
                rows for rows, _ in self._call_list_signature(signature_names.RECOMMEND, users, top, label=label)[1]
            )
        return recommendations.recommend_candidates(
            self._version,
            recommendations.open_candidates(self._version, users, items, exclude, keys, reading),
            top,
            include_seen,
            label,
        )

    @accept_options(Scope.READING)
    def iterate_similar_items(self, items: Keys, *, top: int = DEFAULT_TOP, **reading: Any) -> Iterator[pa.Table]:
        """Returns the rows of `similar` as a stream of tables, in bounded memory."""
        reader = TableReader(replace(self._version.create_reader(reading).config, join=()))
        return show_progress(
            rows for rows, _ in self._call_list_signature(signature_names.SIMILAR, items, top, reader)[1]
        )

    @accept_options(Scope.READING)
    def iterate_explanations(self, data: Sources, **reading: Any) -> Iterator[pa.Table]:
        """Returns the rows of `explain` as a stream of tables, in bounded memory. All values are validated first."""
        tables = self._version.open_tables(data, reading)
        for table in tables:
            validate_columns(table, build_casts(table, self.declaration, include_label=False))
        return self._explain_tables(tables)

    def read_embeddings(self, column_name: str) -> pa.Table:
        """Returns the result of `embeddings` as an Arrow table."""
        vocabulary_fields = self.declaration.select_fields("categorical", "whole", "multi", "text")
        fields = {field.name: field for field in vocabulary_fields if not field.part}
        if column_name not in fields:
            raise InputError(
                f"the model has no column of ids {quote_value(column_name)}; "
                f"{suggest_closest_name(column_name, fields)}it has {format_list(fields)}"
            )
        if key := self.declaration.aliases.get(column_name):
            raise InputError(
                f"{quote_value(column_name)} is an alias of {quote_value(key)}, whose embeddings serve both; "
                "ask for those"
            )
        saved_model = self.saved_model
        from fmzoo.analysis.explanations import build_embedding_table

        return build_embedding_table(saved_model, fields[column_name])

    def _get_schema(self) -> FeatureSchema:
        return self.declaration

    def _list_inputs(self, signature_name: str) -> list[str] | None:
        signature_def = self.saved_model.signatures.get(signature_name)
        return sorted(signature_def.inputs) if signature_def else None

    def _run_signature(self, inputs: Arrays, signature_name: str) -> Arrays:
        return self.saved_model.run(inputs, signature_name)

    def _open_table(self, data: Sources, columns: Sequence[Column], schema: FeatureSchema) -> Table:
        return self._version.create_reader({}, [column.name for column in columns]).open_concatenated(data)

    def _report_missing_columns(self, names: Sequence[str]) -> None:
        report_missing_columns(names)

    def _explain_tables(self, tables: Sequence[Table]) -> Iterator[pa.Table]:
        batches, saved_model = read_tables(tables, self.declaration, is_labelled=False), self.saved_model
        from fmzoo.analysis.explanations import explain_batches

        return explain_batches(saved_model, batches)


def load(path: str | os.PathLike[str]) -> Model:
    """Loads a pushed model, without importing TFX or Beam.

    Args:
        path: A run's directory or its serving directory, for the newest version; or one version's directory.

    Raises:
        InputError: If `path` holds no pushed model, or the version is corrupt or was written by a later release.
    """
    model = Model(path)
    # Loads it now, so that a corrupt version fails here, and one that is deleted later still predicts.
    model.saved_model  # noqa: B018
    return model


def _concatenate_to_frame(tables: Iterable[pa.Table]) -> "pd.DataFrame":
    return pa.concat_tables(tables).to_pandas()
