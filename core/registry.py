"""`ModelSpec` and the registry of models. It names classes and functions by import path, and so loads no framework."""

from dataclasses import dataclass, field
from functools import partial
from pkgutil import resolve_name
from typing import Any


@dataclass(frozen=True)
class TrainingDefaults:
    """The hyperparameters from which the search starts.

    Attributes:
        learning_rate: The peak of the schedule.
        prior_precision: The first L2 coefficient to try, times the number of training rows.
        is_frequency_weighted: Whether an embedding's L2 coefficient grows with its id's frequency.
        epochs: The first number of epochs to try.
        max_sample_rows: The limit on the sample that the search runs on, in place of its default.
        cooccurrence_scale: The standard deviation of an id's co-occurrence features.
    """

    learning_rate: float
    prior_precision: float
    is_frequency_weighted: bool = False
    epochs: int = 8
    max_sample_rows: int | None = None
    cooccurrence_scale: float = 0.25


# The search starts low: above some coefficient all embeddings collapse to zero, and the loss becomes flat.
# The projection of the co-occurrence features is in every row, so weighting by frequency needs larger features.
SHALLOW_DEFAULTS = TrainingDefaults(
    learning_rate=0.02, prior_precision=4, is_frequency_weighted=True, cooccurrence_scale=1
)
# Batch normalization rescales the embeddings, so a deep model needs a far larger coefficient.
DEEP_DEFAULTS = TrainingDefaults(learning_rate=0.003, prior_precision=20_000)
# Target statistics leave the embeddings less to learn, and the loss is flat around the best coefficient.
STATISTICS_DEFAULTS = TrainingDefaults(learning_rate=0.003, prior_precision=60_000, epochs=4, max_sample_rows=50_000)


@dataclass(frozen=True)
class ModelSpec:
    """One model of the zoo: its class, defaults, limits and training function.

    Attributes:
        class_path: Its `FieldModel` subclass, as `module:Class` below `fmzoo.models`.
        settings: The `ModelConfig` settings that it has, with their defaults. Training chooses one that is None.
        training_defaults: For gradient descent.
        field_counts: The numbers of fields that it accepts, or None for any.
        max_dim: The largest embedding dimension that it accepts.
        requires_user_item_fields: Whether it needs the options `user` and `item`.
        needs_labels: Whether it is for the tasks with labels, or for retrieval.
        needs_sequence: Whether it needs a history or a sequence column.
        needs_several_labels: Whether it needs more than one label.
        accepts_several_outputs: Whether it can have a logit for each of several labels or classes.
        accepts_target_statistics: Whether training may add fields of target statistics, which its formula lacks.
        learns_architecture: Whether training chooses its layers. Such a model cannot be built untrained or be
            warm-started. Its fields must be columns with ids of their own, unlike libFM text and sequences.
        trainer_path: Its training function, as `module:function` below `fmzoo.models`. See
            `fmzoo.models.training.trainer.Trainer`.
    """

    class_path: str
    settings: dict[str, Any] = field(default_factory=dict)
    training_defaults: TrainingDefaults = SHALLOW_DEFAULTS
    field_counts: range | None = None
    max_dim: int = 1024
    requires_user_item_fields: bool = False
    needs_labels: bool = True
    needs_sequence: bool = False
    needs_several_labels: bool = False
    accepts_several_outputs: bool = False
    accepts_target_statistics: bool = False
    learns_architecture: bool = False
    trainer_path: str = "training.trainer:train_by_gradient_descent"

    def import_class(self) -> Any:
        """Imports the model's class, which loads Keras and registers the class for `keras.saving.load_model`."""
        return resolve_name(f"fmzoo.models.{self.class_path}")

    def import_trainer(self) -> Any:
        """Imports the model's training function, which loads TensorFlow."""
        return resolve_name(f"fmzoo.models.{self.trainer_path}")


MLP_SETTINGS = {"dim": 16, "hidden": (128, 128)}
DeepModelSpec = partial(
    ModelSpec,
    training_defaults=DEEP_DEFAULTS,
    accepts_several_outputs=True,
    accepts_target_statistics=True,
    trainer_path="statistics.trainer:train_with_target_statistics",
)

# A model has limits where its cost is quadratic in the number of fields or in `dim`.
MODEL_SPECS = {
    "linear": ModelSpec("linear:Linear"),
    "fm": ModelSpec("fm:FM", {"dim": 16}),
    "deepfm": DeepModelSpec("deepfm:DeepFM", MLP_SETTINGS),
    "gbfm": ModelSpec(
        "gbfm.model:GBFM",
        {"dim": 8, "selector": "shortlist"},
        field_counts=range(2, 101),
        max_dim=32,
        learns_architecture=True,
        trainer_path="gbfm.trainer:train_by_boosting",
    ),
    "mf": ModelSpec("mf:MF", {"dim": 16}, requires_user_item_fields=True),
    "ncf": ModelSpec(
        "ncf:NCF", {"dim": 16, "hidden": (64, 32)}, requires_user_item_fields=True, accepts_several_outputs=True
    ),
    "fwfm": ModelSpec("fwfm:FwFM", {"dim": 16}, field_counts=range(2, 1001)),
    "ffm": ModelSpec("ffm:FFM", {"dim": 4}, field_counts=range(2, 65), max_dim=16),
    "xdeepfm": DeepModelSpec("xdeepfm:XDeepFM", MLP_SETTINGS | {"depth": 2}, field_counts=range(1, 101), max_dim=32),
    "dcnv2": DeepModelSpec("dcnv2:DCNv2", MLP_SETTINGS | {"depth": 2}, field_counts=range(1, 129), max_dim=32),
    "finalmlp": DeepModelSpec("finalmlp:FinalMLP", MLP_SETTINGS),
    "din": DeepModelSpec("din:DIN", MLP_SETTINGS, needs_sequence=True),
    "mmoe": DeepModelSpec("mmoe:MMoE", {"dim": 16, "hidden": (64, 64), "experts": 4}, needs_several_labels=True),
    "twotower": ModelSpec(
        "twotower:TwoTower",
        {"dim": None},
        TrainingDefaults(learning_rate=0.012, prior_precision=0),
        requires_user_item_fields=True,
        needs_labels=False,
        trainer_path="retrieval.trainer:train_by_sampled_softmax",
    ),
}
# Those that need only one label.
LABELLED_MODELS = [
    name
    for name, spec in MODEL_SPECS.items()
    if spec.needs_labels and not (spec.needs_sequence or spec.needs_several_labels)
]
# A user's function may be shallow or deep, so its search starts between the two.
CUSTOM_SPEC = ModelSpec("custom:CustomModel", {"dim": 16}, TrainingDefaults(learning_rate=0.005, prior_precision=100))


def find_model_spec(name: str) -> ModelSpec | None:
    """Returns the spec of a registered name or of a `package.module:function`, which is not imported; else None."""
    module, _, function = name.partition(":")
    is_function = all(part.isidentifier() for part in [*module.split("."), function])
    return CUSTOM_SPEC if is_function else MODEL_SPECS.get(name)
