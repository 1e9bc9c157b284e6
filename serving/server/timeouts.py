"""Timeouts for stalled clients, which would otherwise hold a worker thread or a socket indefinitely."""

import threading
import time
from collections.abc import Callable, Hashable

TIMEOUT_SECONDS = 30.0  # For a client to send its request, and to read its response.
POLL_INTERVAL_SECONDS = 1.0
DRAIN_POLL_SECONDS = 0.02


class Timeouts:
    """A set of timers that share one polling thread. Each `threading.Timer` would need a separate thread."""

    def __init__(self) -> None:
        self._timers: dict[Hashable, tuple[float, Callable[[], object]]] = {}

    def start_timer(self, key: Hashable, callback: Callable[[], object]) -> None:
        """Schedules `callback` to run after `TIMEOUT_SECONDS`, and replaces any timer of `key`."""
        self._timers[key] = time.monotonic() + TIMEOUT_SECONDS, callback

    def cancel_timer(self, key: Hashable) -> None:
        """Cancels the timer of `key`, if it has one."""
        self._timers.pop(key, None)

    def poll_timers(self, stop_event: threading.Event) -> None:
        """Runs the callbacks of expired timers until `stop_event` is set."""
        while not stop_event.wait(POLL_INTERVAL_SECONDS):
            for key, (deadline, callback) in self._timers.copy().items():
                if deadline < time.monotonic():
                    self.cancel_timer(key)
                    callback()
