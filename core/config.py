"""The sections of a configuration, other than the schema. Each field declares its stored key, flag and keyword."""

# ruff: noqa: RUF009  (`declare_option` and `declare_setting` return a `dataclasses.field`.)

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, replace
from typing import Any, Literal

from fmzoo.core.errors import InputError, format_option, quote_value
from fmzoo.core.options import (
    GENERAL_GROUP,
    MODEL_GROUP,
    READING_GROUP,
    RETRAINING_GROUP,
    TRAINING_GROUP,
    declare_option,
    declare_setting,
    validate_range,
    validate_ranges,
)
from fmzoo.core.registry import MODEL_SPECS, ModelSpec, find_model_spec
from fmzoo.core.schema import DateOrder, DecimalMark, FeatureSchema

MAX_HIDDEN_UNITS, MAX_DEPTH, MAX_EXPERTS = 8192, 6, 32
ALTERNATIVE_OPTIONS = [("l2", "prior_precision"), ("epochs", "max_epochs")]
MIN_TEMPERATURE = 0.02  # The exponential of a cosine over a lower one could overflow float32.


@dataclass(frozen=True)
class ModelConfig:
    """The model to build, and its architecture. A setting that is None takes the model's default.

    Raises:
        ValueError: If there is no such model, the model has no such setting, or a setting is out of range.
    """

    name: str = declare_option(
        "name",
        MODEL_GROUP,
        f"{', '.join(MODEL_SPECS)}, or module:function (default deepfm, or twotower without a label)",
        default="deepfm",
        name="model",
        metavar="NAME",
    )
    dim: int | None = declare_option("dim", MODEL_GROUP, "the embedding dimension", metavar="K")
    hidden: tuple[int, ...] | None = declare_option(
        "hidden", MODEL_GROUP, "the widths of the hidden layers", metavar="400,400"
    )
    depth: int | None = declare_option(
        "depth", MODEL_GROUP, "the number of cross layers of xdeepfm and dcnv2", minimum=1, maximum=MAX_DEPTH
    )
    experts: int | None = declare_option(
        "experts", MODEL_GROUP, "the number of experts of mmoe", minimum=1, maximum=MAX_EXPERTS
    )
    selector: Literal["shortlist", "greedy"] | None = declare_option(
        "selector", MODEL_GROUP, "how gbfm chooses pairs: shortlist (default) or greedy", metavar="NAME"
    )
    target_statistics: bool | None = declare_option(
        "target_statistics",
        MODEL_GROUP,
        "give a deep model label statistics of columns and crosses (default: if validation improves)",
    )

    def __post_init__(self) -> None:
        if self.target_statistics and not self.spec.accepts_target_statistics:
            raise ValueError(f"the model {self.name!r} has no setting 'target_statistics'; leave it out")
        for setting in self.settings.keys() - self.spec.settings.keys():
            raise ValueError(f"the model {self.name!r} has no setting {setting!r}; leave it out")
        validate_range("dim", self.dim, 1, self.spec.max_dim)
        validate_ranges(self)
        if self.hidden == ():
            raise ValueError("hidden must give the width of at least one layer")
        for units in self.hidden or ():
            validate_range("each width in hidden", units, 1, MAX_HIDDEN_UNITS)

    @property
    def spec(self) -> ModelSpec:
        """The model's class, defaults and limits."""
        if spec := find_model_spec(self.name):
            return spec
        raise ValueError(
            f"there is no model {self.name!r}; choose from {', '.join(MODEL_SPECS)}, or name a module:function"
        )

    @property
    def settings(self) -> dict[str, Any]:
        """The keyword arguments for the model's class, including its defaults."""
        values = {key: value for key, value in vars(self).items() if key not in ("name", "target_statistics")}
        return self.spec.settings | {key: value for key, value in values.items() if value is not None}

    def fill_defaults(self) -> "ModelConfig":
        """Returns a copy in which the model's defaults replace None."""
        return replace(self, **self.settings)


@dataclass(frozen=True)
class TrainingConfig:
    """The training hyperparameters. One that is None is chosen from the data.

    Raises:
        ValueError: If one is out of range, or contradicts another.
    """

    l2: float | None = declare_option("l2", TRAINING_GROUP, "the L2 coefficient of the embedding table", minimum=0)
    prior_precision: float | None = declare_option(
        "prior_precision",
        TRAINING_GROUP,
        "the embeddings' L2 coefficient times the row count, from which each field's is learned",
        minimum=0,
    )
    epochs: int | None = declare_option(
        "epochs", TRAINING_GROUP, "train for exactly this many epochs, without early stopping", minimum=1
    )
    max_epochs: int | None = declare_option(
        "max_epochs", TRAINING_GROUP, "train for this many epochs, and use the weights of the best", minimum=1
    )
    batch_size: int | None = declare_option("batch_size", TRAINING_GROUP, "the number of rows in a step", minimum=2)
    learning_rate: float | None = declare_option("learning_rate", TRAINING_GROUP, "the peak of the schedule")
    temperature: float | None = declare_option(
        "temperature", TRAINING_GROUP, "the softmax temperature of retrieval", minimum=MIN_TEMPERATURE, maximum=10
    )
    refit: bool | None = declare_option(
        "refit", TRAINING_GROUP, "then train on the validation rows too (default: under a time split, or on few rows)"
    )
    seed: int = declare_option(
        "seed", GENERAL_GROUP, "the random seed (default 0)", default=0, minimum=0, maximum=2**32 - 1
    )

    def __post_init__(self) -> None:
        validate_ranges(self)
        for names in ALTERNATIVE_OPTIONS:
            if all(getattr(self, name) is not None for name in names):
                raise ValueError(f"{' and '.join(map(format_option, names))} are alternatives; give one of the two")
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise ValueError(f"learning_rate must be above 0, not {self.learning_rate}")


@dataclass(frozen=True)
class SideTable:
    """A table to join to the main table.

    Attributes:
        file: Its path.
        columns: Its column names, if it has no header.
        encoding: Its text encoding; by default, that of the main table.
        key: The columns to join on; by default, the one column that it shares with the main table.
    """

    file: str = declare_setting("file", MISSING)
    columns: tuple[str, ...] = declare_setting("columns", ())
    encoding: str | None = declare_setting("encoding")
    key: tuple[str, ...] = declare_setting("key", ())

    def __post_init__(self) -> None:
        _validate_encoding(self.encoding)


@dataclass(frozen=True)
class ReadingConfig:
    """How to read the input files, and the side tables to join to them.

    Raises:
        ValueError: If Python has no codec named `encoding`.
    """

    columns: tuple[str, ...] = declare_option(
        "columns", READING_GROUP, "the column names of a file without a header", default=()
    )
    encoding: str | None = declare_option(
        "encoding", READING_GROUP, "the text encoding, such as cp1252 (default UTF-8)", metavar="NAME"
    )
    date_order: DateOrder | None = declare_option("date_order", READING_GROUP, "how to read 01/02/24")
    decimal: DecimalMark | None = declare_option(
        "decimal", READING_GROUP, "the decimal mark of every text file; the other mark separates thousands"
    )
    join: tuple[SideTable, ...] = declare_option(
        "join", READING_GROUP, "a side table with a shared key", default=(), metavar="FILE", is_repeated=True
    )

    def __post_init__(self) -> None:
        _validate_encoding(self.encoding)


@dataclass(frozen=True)
class GateConfig:
    """Thresholds on the validation metric, in addition to the gate's default rules.

    Raises:
        ValueError: If one is out of the metric's range.
    """

    min_auc: float | None = declare_option(
        "min_auc", RETRAINING_GROUP, "push nothing below this validation AUC", minimum=0, maximum=1
    )
    max_rmse: float | None = declare_option(
        "max_rmse", RETRAINING_GROUP, "push nothing above this validation RMSE", minimum=0
    )
    max_log_loss: float | None = declare_option(
        "max_log_loss", RETRAINING_GROUP, "push no multiclass model above this validation log loss", minimum=0
    )
    min_ndcg: float | None = declare_option(
        "min_ndcg", RETRAINING_GROUP, "push no retrieval model below this validation NDCG@10", minimum=0, maximum=1
    )

    def __post_init__(self) -> None:
        validate_ranges(self)


# By their keys in `fmzoo.yaml`, in stored order.
SECTION_TYPES = {
    "data": FeatureSchema,
    "reading": ReadingConfig,
    "model": ModelConfig,
    "training": TrainingConfig,
    "gate": GateConfig,
}


def validate_training_options(model: ModelConfig, training: TrainingConfig) -> None:
    """Raises an `InputError` if `training` has an option that the training function of `model` lacks."""
    spec = model.spec
    names = ["prior_precision", "max_epochs"] * (spec.learns_architecture or not spec.needs_labels)
    for name in names + ["refit"] * spec.learns_architecture:
        if getattr(training, name):
            raise InputError(f"the model {model.name!r} has no option {format_option(name)}; leave it out")


def apply_hyperparameters(
    model: ModelConfig, training: TrainingConfig, hyperparameters: Mapping[str, Any]
) -> tuple[ModelConfig, TrainingConfig]:
    """Returns both sections with the values in `hyperparameters`, which are those of a `FitReport`."""
    model_values, training_values = (
        {name: value for name, value in hyperparameters.items() if hasattr(section, name)}
        for section in (model, training)
    )
    return replace(model, **model_values), replace(training, **training_values)


def _validate_encoding(name: str | None) -> None:
    try:
        "".encode(name or "utf-8")
    except LookupError:
        raise ValueError(f"there is no encoding {quote_value(name)}; try latin-1, cp1252 or utf-16") from None
