"""Records each request in the Prometheus metrics, and in the log if it fails."""

import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from grpc import StatusCode
from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily

from fmzoo.serving.server.failure_log import FailureLog
from fmzoo.serving.server.input_sampler import InputSampler
from fmzoo.serving.server.prediction_histograms import PredictionHistograms
from fmzoo.serving.server.request_record import REQUEST_LABELS, RequestError, RequestRecord
from fmzoo.serving.server.watcher import ModelWatcher

POLL_INTERVAL_SECONDS = 10.0  # It is also the interval of the `FailureLog`.
RETENTION_SECONDS = 600.0  # Of an unloaded version's series, so that Prometheus scrapes their final values.
LATENCY_BOUNDS_SECONDS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10)


class Monitor:
    """The metrics of the models in `watcher`.

    Attributes:
        registry: Holds the metrics. It is not the global one, so a process can run several servers.
        sampler: Inspects the requests' inputs, once a thread runs its `poll_queue`.
    """

    def __init__(self, watcher: ModelWatcher) -> None:
        self._watcher, self.registry = watcher, CollectorRegistry()
        self._requests = Counter(
            "fmzoo_requests", "The requests, by gRPC status code.", [*REQUEST_LABELS, "code"], registry=self.registry
        )
        self._latency = Histogram(
            "fmzoo_request_duration_seconds",
            "The latency of the successful requests.",
            REQUEST_LABELS,
            registry=self.registry,
            buckets=LATENCY_BOUNDS_SECONDS,
        )
        self._predictions, self.sampler = PredictionHistograms(), InputSampler(self.registry)
        self._failure_log = FailureLog()
        self._last_use_times: dict[tuple[str, str], float] = {}  # By the labels `model` and `version`.
        self.registry.register(self._predictions)
        self.registry.register(self)

    @contextmanager
    def track_request(self, protocol: str, method: str) -> Iterator[RequestRecord]:
        """Yields the record of a request that the `with` block handles, and counts it on exit.

        Raises:
            RequestError: That of the block, or one with the code INTERNAL in place of another exception.
        """
        record, start_time = RequestRecord(protocol, method), time.perf_counter()
        try:
            yield record
        except RequestError as error:
            self._add_failure(record, error.code)
            raise
        except Exception as error:
            # The transports would log the exception's message, which may quote the request.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
            self._add_failure(record, StatusCode.INTERNAL, cause)
            raise RequestError(f"Internal error: {cause}.", StatusCode.INTERNAL) from None
        self._count_request(record, StatusCode.OK)
        for run in record.runs:
            self._predictions.add_run(record.model, run)
        self.sampler.offer_request(record)
        self._latency.labels(*record.labels.values()).observe(time.perf_counter() - start_time)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yields the metrics that describe the watcher's current state."""
        versions = GaugeMetricFamily("fmzoo_version_loaded", "1 for each loaded version.", labels=["model", "version"])
        labels = GaugeMetricFamily("fmzoo_label_version", "The version of each label.", labels=["model", "label"])
        for name, model in self._watcher.models.items():
            for version in model.loaded:
                versions.add_metric([name, str(version)], 1)
            for label, version in model.config.labels.items():
                labels.add_metric([name, label], version)
        yield from (versions, labels)
        description = "The current problems with the configuration, the storage or a version."
        yield GaugeMetricFamily("fmzoo_update_errors", description, len(self._watcher.warnings))

    def poll_state(self, stop_event: threading.Event) -> None:
        """Ends the log's interval and removes expired series every `POLL_INTERVAL_SECONDS`, until `stop_event`."""
        while not stop_event.wait(POLL_INTERVAL_SECONDS):
            self._failure_log.end_interval()
            self._remove_expired_series()
        self._failure_log.end_interval()

    def _count_request(self, record: RequestRecord, code: StatusCode) -> None:
        self._last_use_times[record.model, record.version] = time.monotonic()
        self._requests.labels(*record.labels.values(), code.name).inc()

    def _add_failure(self, record: RequestRecord, code: StatusCode, cause: str = "") -> None:
        self._count_request(record, code)
        self._failure_log.add_failure({"code": code.name, **record.labels, "cause": cause})

    def _remove_expired_series(self) -> None:
        """Removes the series of each version or model that has not been served for `RETENTION_SECONDS`."""
        now, models = time.monotonic(), self._watcher.models
        for (name, version), last_use_time in self._last_use_times.copy().items():
            if not name or (name in models and (not version or int(version) in models[name].loaded)):
                self._last_use_times[name, version] = now
            elif now - last_use_time > RETENTION_SECONDS:
                del self._last_use_times[name, version]
                self._predictions.remove_version(name, version)
                for metric in (self._requests, self._latency, *self.sampler.counters):
                    metric.remove_by_labels({"model": name, "version": version})
