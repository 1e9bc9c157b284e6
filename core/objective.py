"""`Objective`: the loss and the link function of a model with one label, several labels or several classes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fmzoo.core.tasks import BINARY, MIN_PROBABILITY, MULTICLASS, Array, LabelledTask, Ops, get_labelled_task, get_task

MAX_LABEL_WEIGHT = 8


@dataclass(frozen=True)
class Objective:
    """What a model's outputs predict. Logits and targets are `(rows, outputs)`.

    A target is a label, which is NaN where one of several is missing, or the indicator of a class.

    Attributes:
        tasks: The task of each output. That of a class is binary.
        is_softmax: Whether the outputs are the classes of one label.
        parents: For each output, those that must be positive for it to be; or empty.
    """

    tasks: tuple[LabelledTask, ...]
    is_softmax: bool = False
    parents: Sequence[Sequence[int]] = ()

    @classmethod
    def from_task(
        cls, task: str | Sequence[str] | None, classes: int | None = None, parents: Sequence[Sequence[int]] = ()
    ) -> "Objective":
        """Takes the `FieldModel` arguments of those names, and raises a `ValueError` if they do not agree."""
        names = [task] if task is None or isinstance(task, str) else task
        is_softmax = len(names) == 1 and get_task(names[0]).is_multiclass
        if is_softmax != (classes is not None) or (classes is not None and classes < 2):
            raise ValueError(
                f"Expected `classes` to be at least 2 with `task={MULTICLASS.name!r}`, and None with any other, but "
                f"received classes={classes} and task={task!r}."
            )
        tasks = (BINARY,) * classes if classes else tuple(map(get_labelled_task, names))
        binary_outputs = {index for index, output_task in enumerate(tasks) if output_task.is_binary and not is_softmax}
        linked_outputs = {index for child, indices in enumerate(parents) if indices for index in (child, *indices)}
        if len(parents) not in (0, len(tasks)) or not linked_outputs <= binary_outputs:
            raise ValueError(f"Expected `parents` to list binary labels for each of {task!r}, but received {parents}.")
        return cls(tasks, is_softmax, parents)

    @property
    def output_count(self) -> int:
        return len(self.tasks)

    def compute_losses(
        self, logits: Array, targets: Array, weights: Array, ops: Ops, label_weights: Array = 1.0
    ) -> Array:
        """Returns each row's weighted loss. `ops` is `keras.ops`.

        With several labels, it is the sum over those that are not missing, each times its entry of `label_weights`.
        """
        if self.is_softmax:
            return -weights * ops.sum(targets * ops.log_softmax(logits), axis=1)
        if self.output_count == 1:
            return self.tasks[0].compute_losses(logits[:, 0], targets[:, 0], weights, ops)
        is_present = ops.cast(ops.isfinite(targets), "float32")
        targets, weights = ops.where(is_present > 0, targets, 0.0), weights[:, None] * is_present * label_weights
        losses = [
            task.compute_losses(logits, targets, weights * [float(other is task) for other in self.tasks], ops)
            for task in dict.fromkeys(self.tasks)
        ]
        return ops.sum(sum(losses), axis=1)

    def compute_output_scaling(self, means: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each output's logit for the best constant prediction, and the scale of its targets."""
        if self.is_softmax:
            return np.log(np.maximum(means, MIN_PROBABILITY)), np.ones(len(means))
        parent_means = [min(means[list(indices)], default=1) for indices in self.parents] or 1
        conditional_means = means / np.maximum(parent_means, MIN_PROBABILITY)
        moments = list(zip(self.tasks, conditional_means, variances, strict=True))
        return (
            np.array([task.compute_baseline_logit(mean) for task, mean, _ in moments]),
            np.array([task.compute_label_scaling(mean, variance)[1] for task, mean, variance in moments]),
        )

    def compute_label_weights(self, variances: np.ndarray) -> np.ndarray:
        """Returns weights that give all binary labels' gradients one magnitude, so that a rare one is learned."""
        deviations = np.sqrt(variances) * [task.is_binary and not self.is_softmax for task in self.tasks]
        weights = np.divide(deviations.max(), deviations, out=np.ones(len(deviations)), where=deviations > 0)
        return np.minimum(weights, MAX_LABEL_WEIGHT)

    def estimate_hessian_and_noise(self, variances: np.ndarray, mean_loss: float) -> tuple[float, float]:
        """Returns the result of the tasks' method of that name, for a weight that all outputs share."""
        hessians, noises = np.transpose(
            [
                task.estimate_hessian_and_noise(variance, mean_loss / self.output_count)
                for task, variance in zip(self.tasks, variances, strict=True)
            ]
        )
        return hessians.sum(), noises.mean()
