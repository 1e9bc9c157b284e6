"""Counts out-of-vocabulary (OOV) values, and detects columns whose OOV rate is far above that in validation."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from fmzoo.core.errors import format_list, quote_value
from fmzoo.core.schema import FeatureSchema
from fmzoo.serving.metadata import RunRecord

MIN_EXCESS_RATE = 0.05  # Above twice the validation rate, or above the midpoint between that rate and 1 if lower.
MAX_P_VALUE = 0.01
MAX_SAMPLED_ROWS = 1000  # The examples in a warning come from this many of a column's first OOV rows.


class OovCounter:
    """Counts the rows with an out-of-vocabulary value in each column of `FeatureSchema.oov_field_indices`.

    Attributes:
        row_count: The number of rows that were added.
        counts: For each column, the number of rows with an OOV value.
        values: For each column, the frequency of each value in its first `MAX_SAMPLED_ROWS` OOV rows.
    """

    def __init__(self, schema: FeatureSchema) -> None:
        self._field_indices = schema.oov_field_indices
        self.row_count = 0
        self.counts = dict.fromkeys(self._field_indices, 0)
        self.values = {name: Counter[str]() for name in self._field_indices}

    def add_batch(self, batch: pa.RecordBatch, outputs: Mapping[str, np.ndarray]) -> None:
        """Counts the OOV values of `batch`, which the SavedModel's `outputs` for it mark (except in format 1)."""
        if "unknown" not in outputs or not len(batch):
            return
        self.row_count += len(batch)
        is_oov = np.ascontiguousarray((outputs["unknown"] > 0).T)
        for name, field_indices in self._field_indices.items():
            row_indices = np.flatnonzero(is_oov[field_indices].any(axis=0))
            sampled_indices = row_indices[: max(MAX_SAMPLED_ROWS - self.counts[name], 0)]
            if len(sampled_indices):
                values = batch[name].take(sampled_indices).to_pylist()
                self.values[name].update(f"{value:.16g}" if isinstance(value, float) else value for value in values)
            self.counts[name] += len(row_indices)

    def describe_excess_rates(self, run_record: RunRecord) -> Iterator[str]:
        """Yields a warning for each column whose OOV rate is far, and significantly, above that in `run_record`."""
        for name, validation_count in run_record.oov_counts.items():
            rate = self.counts[name] / (self.row_count or 1)
            expected_rate = (validation_count + 1) / (run_record.oov_row_count + 2)  # Laplace smoothing.
            is_far_above = rate > min(2 * expected_rate, (1 + expected_rate) / 2) + MIN_EXCESS_RATE
            if is_far_above and _compute_tail_bound(rate, expected_rate, self.row_count) < MAX_P_VALUE:
                yield (
                    f"{quote_value(name)} is out of vocabulary in {rate:.0%} of the rows, against "
                    f"{validation_count / run_record.oov_row_count:.0%} in validation; the model does not know "
                    f"{format_list((value for value, _ in self.values[name].most_common()), 3)}"
                )


def _compute_tail_bound(rate: float, expected_rate: float, row_count: int) -> float:
    """Returns the Chernoff bound on the probability of at least `rate` in `row_count` Bernoulli trials."""
    kl_divergence = sum(p * math.log(p / q) for p, q in [(rate, expected_rate), (1 - rate, 1 - expected_rate)] if p)
    return math.exp(-row_count * kl_divergence)
