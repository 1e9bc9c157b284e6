"""The distribution of the predictions, as Prometheus histograms."""

import threading
from collections.abc import Iterator

import numpy as np
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from fmzoo.core.schema import FeatureSchema
from fmzoo.core.tasks import get_task
from fmzoo.serving import signature_names
from fmzoo.serving.metadata import PredictionRanges
from fmzoo.serving.server.request_record import SignatureRun

LABEL_NAMES = ("model", "version", "signature", "output")
# The buckets' upper bounds. They do not depend on the weights, so that the histograms of two versions are comparable.
PROBABILITY_BOUNDS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
MAGNITUDES = [float(f"{mantissa}e{exponent}") for exponent in range(-2, 9) for mantissa in (1, 2, 5)]
UNBOUNDED_SCALE_BOUNDS = (*(-magnitude for magnitude in MAGNITUDES[::3][::-1]), 0, *MAGNITUDES)
RATING_BUCKET_COUNT = 20


class BatchHistogram:
    """A histogram that takes an array at a time. That of prometheus_client costs a Python call for each value."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = np.array([*bounds, np.inf])
        self.counts, self.total = np.zeros(len(self.bounds), np.int64), 0.0

    def add_values(self, values: np.ndarray) -> None:
        """Counts those of `values` that are finite and do not pad a list. One NaN would make the sum NaN forever."""
        values = values[np.abs(values) < np.finfo(np.float32).max]
        self.counts += np.bincount(self.bounds.searchsorted(values), minlength=len(self.bounds))
        self.total += float(values.sum(dtype=np.float64))

    def list_buckets(self) -> list[tuple[str, float]]:
        """Returns each bucket's upper bound and cumulative count."""
        return list(zip(map(floatToGoString, self.bounds), self.counts.cumsum().tolist(), strict=True))


class PredictionHistograms:
    """A Prometheus collector with a histogram for each combination of `LABEL_NAMES`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._histograms: dict[tuple[str, ...], BatchHistogram] = {}

    def add_run(self, model_name: str, run: SignatureRun) -> None:
        """Counts every prediction in `run.outputs`."""
        for output_name, values in _select_predictions(run).items():
            key = model_name, str(run.model.version), run.signature_name, output_name
            with self._lock:
                if key not in self._histograms:
                    bounds = _choose_bounds(run.model.schema, run.model.metadata.prediction_ranges, output_name)
                    self._histograms[key] = BatchHistogram(bounds)
                self._histograms[key].add_values(values)

    def remove_version(self, model_name: str, version: str) -> None:
        """Removes the histograms of a version."""
        with self._lock:
            self._histograms = {
                key: value for key, value in self._histograms.items() if key[:2] != (model_name, version)
            }

    def collect(self) -> Iterator[HistogramMetricFamily]:
        """Yields the metric `fmzoo_prediction`."""
        family = HistogramMetricFamily("fmzoo_prediction", "The predictions that were returned.", labels=LABEL_NAMES)
        with self._lock:
            for key, histogram in self._histograms.items():
                family.add_metric(key, histogram.list_buckets(), None)
                # `add_metric` would omit these two if a bucket is negative, which only OpenMetrics requires.
                for suffix, value in (("count", histogram.counts.sum()), ("sum", histogram.total)):
                    family.add_sample(f"{family.name}_{suffix}", dict(zip(LABEL_NAMES, key, strict=True)), value)
        yield family


def _select_predictions(run: SignatureRun) -> dict[str, np.ndarray]:
    """Returns the numeric predictions of `run`, under their names in `serving_default`, or a list's as "scores"."""
    schema, outputs = run.model.schema, run.outputs
    if run.signature_name in (signature_names.RECOMMEND, signature_names.RECOMMEND_FROM_HISTORY):
        return {"scores": outputs["scores"]}
    is_classify = run.signature_name == signature_names.CLASSIFY
    if is_classify and schema.classes:
        return dict(zip(schema.prediction_keys[1:], outputs["scores"].T, strict=True))
    if is_classify or run.signature_name == signature_names.REGRESS:
        label = next(other.label for other in schema.label_schemas if get_task(other.task).has_classes == is_classify)
        return {
            schema.get_output_key("prediction", label): outputs["scores"][:, 1] if is_classify else outputs["outputs"]
        }
    return {key: outputs[key] for key in schema.prediction_keys if key in outputs and not outputs[key].dtype.hasobject}


def _choose_bounds(schema: FeatureSchema, ranges: PredictionRanges, output_name: str) -> tuple[float, ...]:
    """Returns the buckets' upper bounds for the label that `output_name` predicts, which is by default the first."""
    schemas_by_output = {schema.get_output_key("prediction", other.label): other for other in schema.label_schemas}
    label_schema = schemas_by_output.get(output_name, schema)
    if get_task(label_schema.task).has_classes:
        return PROBABILITY_BOUNDS
    if label_schema.label in ranges:
        return tuple(np.unique(np.linspace(*ranges[label_schema.label], RATING_BUCKET_COUNT + 1).round(6)))
    return UNBOUNDED_SCALE_BOUNDS
