"""What every training function reports, so that summaries and pages need not know which model was trained."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class FitReport:
    """The outcome of training, in JSON types.

    Attributes:
        summary: The model-specific figures, which `Run.fit` returns.
        description: One line about the chosen hyperparameters.
        iteration_name: The unit of the learning curves' x axis, such as "epoch".
        learning_curves: The loss after each iteration, by "training" or "validation".
        selected_iteration: The iteration, counted from 1, whose weights the model has.
        details: Further lines for the run's summary, by heading.
        hyperparameters: The options of `fmzoo.train` that give the same model on the same data without a search.
    """

    summary: dict[str, Any]
    description: str
    iteration_name: str
    learning_curves: dict[str, list[float]]
    selected_iteration: int | None = None
    details: dict[str, list[str]] = field(default_factory=dict)
    hyperparameters: dict[str, Any] = field(default_factory=dict)

    @property
    def validation_loss(self) -> float:
        """The loss after `selected_iteration`, or else after the last."""
        return self.learning_curves["validation"][(self.selected_iteration or 0) - 1]
