"""The optimizer state: what a warm start needs in addition to the model's weights."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fmzoo.models.training.regularization import L2Regularization


class OptimizerSlots(NamedTuple):
    """The optimizer's accumulators.

    Attributes:
        moments: RMSprop's second moments of each table row's embedding and linear weight, `(vocabulary_size, 2)`;
            0 for a row that was never updated.
        steps_since_update: For each table row, `(vocabulary_size,)`.
        adam: Adam's first and second moments of each dense weight, interleaved.
        steps: The total number of training steps.
    """

    moments: np.ndarray
    steps_since_update: np.ndarray
    adam: list[np.ndarray]
    steps: int

    def validate_table_rows(self, vocabulary_size: int) -> None:
        """Raises ValueError unless the slots are for a table of `vocabulary_size` rows."""
        if len(self.steps_since_update) != vocabulary_size:
            raise ValueError(
                f"Expected an optimizer state for {vocabulary_size} table rows, but received one for "
                f"{len(self.steps_since_update)}. Resume from a state of the same model."
            )

    def validate_adam_shapes(self, expected_shapes: list[tuple[int, ...]]) -> None:
        """Raises ValueError unless Adam's moments have `expected_shapes`."""
        if (shapes := [moment.shape for moment in self.adam]) != expected_shapes:
            raise ValueError(
                f"Expected an optimizer state for dense weights of shapes {expected_shapes[::2]}, but received one "
                f"for {shapes[::2]}. Resume from a state of a model with the same fields and layers."
            )


@dataclass(frozen=True, eq=False)
class OptimizerState:
    """The optimizer's slots, with the regularization and the epochs that were chosen for `row_count` examples."""

    slots: OptimizerSlots
    penalty: L2Regularization
    epochs: int
    row_count: int

    def take_rows(self, source_indices: np.ndarray) -> "OptimizerState":
        """Returns the state for a table whose row i was row `source_indices[i]`, or is new where that is -1."""
        moments, steps_since_update = self.slots.moments[source_indices], self.slots.steps_since_update[source_indices]
        is_new = np.less(source_indices, 0)
        moments[is_new], steps_since_update[is_new] = 0, 0
        return replace(self, slots=self.slots._replace(moments=moments, steps_since_update=steps_since_update))
