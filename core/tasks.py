"""`Task`: everything that depends on the type of the label, and the metrics that tasks report."""

import math
from abc import ABC, abstractmethod
from typing import Any, Literal, NamedTuple

TaskName = Literal["binary", "regression", "multiclass", "retrieval"]
Array = Any  # A NumPy array or a framework's tensor.
Ops = Any  # A namespace of element-wise functions for those, such as `tf.math`.

MIN_PROBABILITY = 1e-7
DEFAULT_TOP = 10  # The length of a list of recommendations, and the cutoff of the ranking metrics.


class Metric(NamedTuple):
    """A validation metric.

    Attributes:
        title: Its name in summaries and reports.
        direction: 1 if a higher value is better, and -1 if a lower one is.
        seed_noise: The relative difference between two random seeds, however many rows measure it.
    """

    title: str
    direction: int
    seed_noise: float


METRICS = {
    "auc": Metric("AUC", 1, 0.001),
    "log_loss": Metric("log loss", -1, 0.005),
    "accuracy": Metric("accuracy", 1, 0.005),
    "rmse": Metric("RMSE", -1, 0.002),
    "mae": Metric("MAE", -1, 0.002),
    "gauc": Metric("GAUC", 1, 0.002),
    "ndcg": Metric("NDCG", 1, 0.01),
    "recall": Metric("recall", 1, 0.01),
    "mrr": Metric("MRR", 1, 0.01),
    "coverage": Metric("coverage", 1, 0.01),
}


def get_metric(name: str) -> Metric:
    """Returns the metric `name`: a key of `METRICS`, or one with a cutoff, such as "recall@10"."""
    key, separator, cutoff = name.partition("@")
    return METRICS[key]._replace(title=METRICS[key].title + separator + cutoff)


class Task(ABC):
    """What a model predicts: its link function, its metrics, and the baseline that it must beat.

    A logit is a model's output before the link function. All arrays have the shape `(rows,)`.

    Attributes:
        name: The value of the `task` option.
        has_labels: Whether each row has a label. Otherwise each row is a positive event, and the catalog is ranked.
        is_binary: Whether labels are parsed as the schema's `positive` and `negative`.
        is_multiclass: Whether they are parsed as the schema's `classes`. A row then has a logit for each class.
        default_model: The model to train if none is named.
        activation: The Keras name of the inverse link function.
        metrics: Names that `get_metric` accepts. The first is the main metric.
        gated_metrics: Those in which a model must not be worse than the last pushed one.
        threshold_option: The option that sets a limit on the main metric.
        chance_name: What the gate calls the baseline that needs no model.
        min_validation_rows: The number of validation rows that the gate's checks need.
        metric_input: The SavedModel output from which the metrics are computed.
        sample_size_factor: The information in one label, relative to that in a real number.
    """

    name: TaskName
    has_labels = True
    is_binary = is_multiclass = False
    default_model = "deepfm"
    activation: str
    metrics: tuple[str, ...]
    gated_metrics: tuple[str, ...]
    threshold_option: str
    chance_name = "chance"
    min_validation_rows = 200
    metric_input: str
    sample_size_factor: float

    @property
    def main_metric(self) -> str:
        return self.metrics[0]

    @property
    def has_classes(self) -> bool:
        return self.is_binary or self.is_multiclass

    @property
    def has_numeric_labels(self) -> bool:
        return self.has_labels and not self.has_classes

    @abstractmethod
    def compute_predictions(self, logits: Array, ops: Ops) -> Array:
        """Applies the inverse link function."""


class LabelledTask(Task):
    """A task in which each row has one logit and one label, and so a loss that does not depend on other rows.

    Attributes:
        label_domain: The valid encoded labels, for error messages.
    """

    label_domain: str

    @abstractmethod
    def mark_valid_labels(self, labels: Array) -> Array:
        """Returns a mask of the encoded labels that are in `label_domain`."""

    @abstractmethod
    def compute_losses(self, logits: Array, labels: Array, weights: Array, ops: Ops) -> Array:
        """Returns each row's weighted loss."""

    @abstractmethod
    def compute_derivatives(self, logits: Array, labels: Array, weights: Array, ops: Ops) -> tuple[Array, Array]:
        """Returns the gradient and the Hessian of each row's weighted loss with respect to its logit."""

    @abstractmethod
    def compute_logits(self, means: Array, ops: Ops) -> Array:
        """Applies the link function to mean labels."""

    @abstractmethod
    def compute_baseline_logit(self, label_mean: float) -> float:
        """Returns the logit of the best constant prediction."""

    @abstractmethod
    def compute_label_scaling(self, label_mean: float, label_variance: float) -> tuple[float, float]:
        """Returns the center and the scale that standardize the labels for training."""

    @abstractmethod
    def estimate_hessian_and_noise(self, label_variance: float, mean_loss: float) -> tuple[float, float]:
        """Returns, for empirical Bayes, a typical row's Hessian and the noise variance that the loss leaves out."""


class BinaryTask(LabelledTask):
    """Binary classification with the logit link and the log loss."""

    name = "binary"
    is_binary = True
    label_domain = "0 or 1"
    activation = "sigmoid"
    metrics = gated_metrics = ("auc", "log_loss")
    threshold_option = "min_auc"
    metric_input = "score"
    sample_size_factor = 1 / 8

    def mark_valid_labels(self, labels: Array) -> Array:
        return (labels == 0) | (labels == 1)

    def compute_predictions(self, logits: Array, ops: Ops) -> Array:
        return ops.sigmoid(logits)

    def compute_losses(self, logits: Array, labels: Array, weights: Array, ops: Ops) -> Array:
        return weights * (ops.softplus(logits) - labels * logits)

    def compute_derivatives(self, logits: Array, labels: Array, weights: Array, ops: Ops) -> tuple[Array, Array]:
        probabilities = ops.sigmoid(logits)
        errors = probabilities - labels
        # The Hessian vanishes at a confident error, where a Newton step would overshoot, so it has a lower bound.
        return weights * errors, weights * ops.maximum(probabilities * (1 - probabilities), ops.abs(errors) / 4)

    def compute_logits(self, means: Array, ops: Ops) -> Array:
        return ops.log(ops.maximum(means, MIN_PROBABILITY) / ops.maximum(1 - means, MIN_PROBABILITY))

    def compute_baseline_logit(self, label_mean: float) -> float:
        # Finite even if the weights leave only one class.
        return math.log(max(label_mean, MIN_PROBABILITY) / max(1 - label_mean, MIN_PROBABILITY))

    def compute_label_scaling(self, label_mean: float, label_variance: float) -> tuple[float, float]:
        return 0.0, 1.0

    def estimate_hessian_and_noise(self, label_variance: float, mean_loss: float) -> tuple[float, float]:
        return label_variance, 1.0


class RegressionTask(LabelledTask):
    """Regression with the identity link and half the squared error."""

    name = "regression"
    label_domain = "finite"
    activation = "linear"
    metrics = ("rmse", "mae")
    gated_metrics = ("rmse",)
    threshold_option = "max_rmse"
    metric_input = "prediction"  # It is clipped to a rating scale, and `score` is not.
    sample_size_factor = 1

    def mark_valid_labels(self, labels: Array) -> Array:
        return abs(labels) < math.inf

    def compute_predictions(self, logits: Array, ops: Ops) -> Array:
        return logits

    def compute_losses(self, logits: Array, labels: Array, weights: Array, ops: Ops) -> Array:
        return weights * ops.square(logits - labels) / 2

    def compute_derivatives(self, logits: Array, labels: Array, weights: Array, ops: Ops) -> tuple[Array, Array]:
        return weights * (logits - labels), weights

    def compute_logits(self, means: Array, ops: Ops) -> Array:
        return means

    def compute_baseline_logit(self, label_mean: float) -> float:
        return float(label_mean)

    def compute_label_scaling(self, label_mean: float, label_variance: float) -> tuple[float, float]:
        return label_mean, math.sqrt(label_variance) or 1.0

    def estimate_hessian_and_noise(self, label_variance: float, mean_loss: float) -> tuple[float, float]:
        return 1.0, 2 * mean_loss


class MulticlassTask(Task):
    """Classification into one of several classes, with the softmax link. Its logits are `(rows, classes)`."""

    name = "multiclass"
    is_multiclass = True
    activation = "softmax"
    metrics = gated_metrics = ("log_loss", "accuracy")
    threshold_option = "max_log_loss"
    metric_input = "score"
    sample_size_factor = BinaryTask.sample_size_factor

    def compute_predictions(self, logits: Array, ops: Ops) -> Array:
        return ops.softmax(logits)


class RetrievalTask(Task):
    """Ranking the catalog for a user, learned from positive events alone by sampled softmax."""

    name = "retrieval"
    has_labels = False
    default_model = "twotower"
    activation = "linear"
    metrics = (f"ndcg@{DEFAULT_TOP}", f"recall@{DEFAULT_TOP}", "mrr")
    gated_metrics = metrics[:2]
    threshold_option = "min_ndcg"
    chance_name = "popularity"
    min_validation_rows = 50  # A rank in a catalog is more informative than a label.
    metric_input = "score"
    sample_size_factor = BinaryTask.sample_size_factor

    def compute_predictions(self, logits: Array, ops: Ops) -> Array:
        return logits


BINARY, REGRESSION, MULTICLASS, RETRIEVAL = BinaryTask(), RegressionTask(), MulticlassTask(), RetrievalTask()
TASKS: dict[str, Task] = {task.name: task for task in (BINARY, REGRESSION, MULTICLASS, RETRIEVAL)}


def get_task(name: str | None) -> Task:
    """Returns the task of that name.

    Raises:
        ValueError: If there is none. The task of a schema is None until inference has completed it.
    """
    if name not in TASKS:
        raise ValueError(f"Expected `task` to be one of {list(TASKS)}, but received {name!r}.")
    return TASKS[str(name)]


def get_labelled_task(name: str | None) -> LabelledTask:
    """Returns the task of that name, or raises a `ValueError` unless it is a `LabelledTask`."""
    if not isinstance(task := get_task(name), LabelledTask):
        raise ValueError(
            f"Expected a `task` with labels and one logit, but received {name!r}. Train it with `fmzoo.train`."
        )
    return task
