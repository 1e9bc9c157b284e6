"""The interface of a `ModelSpec`'s training function, and its implementation by gradient descent."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import keras
import numpy as np

from fmzoo.core.config import ModelConfig, TrainingConfig
from fmzoo.core.errors import InputError
from fmzoo.core.fit_report import FitReport
from fmzoo.core.registry import TrainingDefaults
from fmzoo.core.schema import FeatureSchema
from fmzoo.models.base import FieldModel
from fmzoo.models.builder import build_model
from fmzoo.models.layers.statistics import FeatureSelection, TargetStatistics
from fmzoo.models.statistics.store import CodeStore
from fmzoo.models.training.dataset import ShardedDataset
from fmzoo.models.training.fit import fit_model
from fmzoo.models.training.hardware import find_strategy
from fmzoo.models.training.rows import Rows
from fmzoo.models.training.state import OptimizerState
from fmzoo.models.training.token_dropout import ReservedTokenDropout
from fmzoo.models.training.trials import TrialResult

if TYPE_CHECKING:
    from fmzoo.models.retrieval.catalog import EncodedCatalog

WarmStart = Callable[[FieldModel], OptimizerState]  # Restores a model's weights, and returns its optimizer state.


@dataclass(frozen=True)
class TrainingInputs:
    """The encoded splits, and what every model needs to know about them.

    Attributes:
        vocabulary_size: The length of the one-hot vector.
        augment: Modifies a batch of training rows in place.
        catalog: The items and the users' histories, in retrieval.
        codes: Those of the rows of both splits, in order, for target statistics. In a refit, `train` has all rows.
        selection: The crosses and the fields of a model with statistics, if they need not be selected.
        previous_statistics: Those of the version that a warm start continues from.
        adds_previous_counts: Whether their counts carry over.
        applied_selection: The selection whose layout both splits' rows have, in place of the schema's.
    """

    schema: FeatureSchema
    vocabulary_size: int
    train: ShardedDataset
    valid: ShardedDataset
    training: TrainingConfig
    augment: ReservedTokenDropout
    catalog: "EncodedCatalog | None" = None
    codes: CodeStore | None = None
    selection: FeatureSelection | None = None
    previous_statistics: TargetStatistics | None = None
    adds_previous_counts: bool = True
    applied_selection: FeatureSelection | None = None

    @property
    def model_arguments(self) -> dict[str, Any]:
        """The `FieldModel` arguments that follow from the data."""
        selection = self.applied_selection
        layout = selection.build_layout(self.schema.layout) if selection else self.schema.layout
        arguments = {
            "rows": self.vocabulary_size + (selection.feature_count if selection else 0),
            "fields": layout.widths,
        }
        return arguments | self.schema.task_arguments | ({"sequences": layout.sequences} if layout.sequences else {})

    def get_field_indices(self, column_names: tuple[str, ...]) -> list[int]:
        """Returns the indices in the rows' layout of those columns' fields."""
        indices, selection = self.schema.get_field_indices(column_names), self.applied_selection
        if not selection:
            return list(indices)
        return [position for index, position in selection.field_positions.items() if index in indices]

    @cached_property
    def loaded_splits(self) -> tuple[Rows, Rows]:
        """The augmented training rows and the validation rows, in memory."""
        train, valid = self.train.load(), self.valid.load()
        self.augment(train, np.random.default_rng(self.training.seed))
        return train, valid


class FitResult(NamedTuple):
    """A trained model, the report on its training, and the optimizer state if it can be warm-started."""

    model: FieldModel
    report: FitReport
    optimizer_state: OptimizerState | None = None


class Trainer(Protocol):
    """A `ModelSpec`'s training function: trains the model of `config` on `inputs`. `log_dir` is for TensorBoard."""

    def __call__(
        self, config: ModelConfig, inputs: TrainingInputs, warm_start: WarmStart | None, log_dir: str | None
    ) -> FitResult: ...


def train_by_gradient_descent(
    config: ModelConfig,
    inputs: TrainingInputs,
    warm_start: WarmStart | None,
    log_dir: str | None,
    defaults: TrainingDefaults | None = None,
) -> FitResult:
    """A `Trainer` that builds the model, and trains it on the available devices. `defaults` replace the model's.

    Raises:
        InputError: If the model cannot be built for these fields.
        Diverged: If the loss diverges.
    """
    keras.utils.set_random_seed(inputs.training.seed)
    try:
        model = build_model(
            config,
            **inputs.model_arguments,
            user=inputs.get_field_indices(inputs.schema.user_columns),
            item=inputs.get_field_indices(inputs.schema.item),
            candidate=next(iter(inputs.get_field_indices((str(inputs.schema.item_key),))), None),
        )
    except ValueError as error:
        raise InputError(str(error)) from error
    trial = fit_model(
        model,
        inputs.train,
        inputs.valid,
        inputs.training,
        defaults or config.spec.training_defaults,
        inputs.augment,
        resume=warm_start(model) if warm_start else None,
        log_dir=log_dir,
        strategy=find_strategy(),
    )
    return FitResult(model, _build_report(trial, len(inputs.train), is_warm_start=bool(warm_start)), trial.state)


def _build_report(trial: TrialResult, row_count: int, *, is_warm_start: bool) -> FitReport:
    """Summarizes `trial`, which trained on `row_count` examples."""
    summary = {"rows": row_count, "warm_start": is_warm_start, **trial.to_summary()}
    description_parts = [
        "regularization learned for each field" if summary["learned"] else f"l2 {trial.l2:.2g}",
        f"epoch {trial.kept_epoch} of {len(trial.losses)}",
        *["from the last model"] * is_warm_start,
        *[f"on {trial.replicas} devices"] * (trial.replicas > 1),
    ]
    curves = {"training": trial.train_losses, "validation": trial.losses}
    return FitReport(
        summary, ", ".join(description_parts), "epoch", curves, trial.kept_epoch, hyperparameters=trial.hyperparameters
    )
