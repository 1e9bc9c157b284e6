"""The result of model validation (the gate), which each version stores. Imports no framework."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fmzoo.core.errors import quote_value
from fmzoo.core.tasks import Metric, get_metric

# What a check can measure besides a model's metrics, and the format specs that differ from the default.
DATA_METRICS = {
    "rows": Metric("validation rows", 1, 0),
    "explained_variance": Metric("explained variance", -1, 0),
}
NUMBER_FORMATS = {"rows": ",.0f", "explained_variance": ".1%"}


@dataclass(frozen=True)
class Check:
    """The comparison of one measurement with its threshold.

    Attributes:
        rule: A description of the requirement.
        metric: A key of `DATA_METRICS`, or a name that `get_metric` accepts.
        measured: The metric's value.
        required: The threshold: a minimum if a higher value is better, and otherwise a maximum.
    """

    rule: str
    metric: str
    measured: float
    required: float

    @property
    def passed(self) -> bool:
        """Whether `measured` is at least as good as `required`."""
        direction = self._definition.direction
        return direction * self.measured >= direction * self.required

    def __str__(self) -> str:
        metric, number_format = self._definition, NUMBER_FORMATS.get(self.metric, ".4f")
        measured, required = format(self.measured, number_format), format(self.required, number_format)
        bound = "at least" if metric.direction > 0 else "at most"
        return f"{self.rule}: {metric.title} {measured}, {bound} {required} required"

    @property
    def _definition(self) -> Metric:
        return DATA_METRICS.get(self.metric) or get_metric(self.metric)


@dataclass(frozen=True)
class MetricEstimate:
    """A model's main metric on its validation rows.

    Attributes:
        value: The metric's value.
        error: Its standard error.
        chance: The metric of the best constant prediction or, in retrieval, of popularity.
        z_score: The z-score of the improvement over `chance`, or 0 if that is not significant.
    """

    value: float = math.nan
    error: float = math.nan
    chance: float = math.nan
    z_score: float = 0

    def compute_z_score(self, other: "MetricEstimate") -> float:
        """Returns `value` minus that of `other`, in standard errors, for estimates from independent rows."""
        return (self.value - other.value) / (math.hypot(self.error, other.error) or 1e-6)


@dataclass(frozen=True)
class ValidationResult:
    """The decision whether to push a model, with its reasons.

    Attributes:
        passed: Whether the model is pushed: it passed validation, or the run was forced.
        record: The model's main metric, against which the next version is checked.
        checks: The checks that were run.
        remarks: Warnings and notes for the run's summary.
        other_records: The `record` of each label after the first.
    """

    passed: bool
    record: MetricEstimate
    checks: list[Check] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    other_records: list[MetricEstimate] = field(default_factory=list)

    @classmethod
    def from_labels(cls, results: Mapping[str, "ValidationResult"]) -> "ValidationResult":
        """Combines the `results` by label, all of which must pass. With several, each reason names its label."""
        first, *others = results.values()
        if not others:
            return first
        return cls(
            all(result.passed for result in results.values()),
            first.record,
            [
                replace(check, rule=f"for {quote_value(label)}, {check.rule}")
                for label, result in results.items()
                for check in result.checks
            ],
            [f"for {quote_value(label)}, {remark}" for label, result in results.items() for remark in result.remarks],
            [result.record for result in others],
        )
