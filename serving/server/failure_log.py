"""The rate-limited log of failed requests."""

import logging
import threading
from collections.abc import Mapping

MAX_LINES_PER_INTERVAL = 10

logger = logging.getLogger(__name__)


class FailureLog:
    """Logs the first `MAX_LINES_PER_INTERVAL` failures of each interval, and then the number of the others."""

    def __init__(self) -> None:
        self._lock, self._failure_count = threading.Lock(), 0

    def add_failure(self, fields: Mapping[str, str]) -> None:
        """Logs those of `fields` that are not empty, unless the limit is reached. They must hold no client's value."""
        with self._lock:
            self._failure_count += 1
            if self._failure_count > MAX_LINES_PER_INTERVAL:
                return
        logger.warning("Request failed: %s", " ".join(f"{name}={value}" for name, value in fields.items() if value))

    def end_interval(self) -> None:
        """Logs the number of suppressed failures, if there are any, and starts the next interval."""
        with self._lock:
            suppressed_count, self._failure_count = self._failure_count - MAX_LINES_PER_INTERVAL, 0
        if suppressed_count > 0:
            logger.warning("Failed requests that were not logged: %d", suppressed_count)
