"""A substitute for TF Serving: gRPC, REST and Prometheus metrics in one process."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import NamedTuple

from fmzoo.core.errors import InputError, format_option
from fmzoo.serving.server.grpc_server import GrpcServer
from fmzoo.serving.server.model_config import build_model_config, read_model_configs
from fmzoo.serving.server.monitor import Monitor
from fmzoo.serving.server.rest_server import RestServer
from fmzoo.serving.server.service import Service
from fmzoo.serving.server.timeouts import Timeouts
from fmzoo.serving.server.watcher import ModelWatcher
from fmzoo.serving.versions import Location

WORKER_COUNT = 8
SHUTDOWN_GRACE_SECONDS = 30


class Ports(NamedTuple):
    """The ports on which a server listens."""

    grpc: int
    rest: int


@contextmanager
def serve(
    model: Location | None = None,
    *,
    model_config_file: Location | None = None,
    name: str = "fmzoo",
    host: str = "127.0.0.1",
    port: int = 0,
    rest_port: int = 0,
) -> Iterator[Ports]:
    """Serves models on background threads during the `with` block, and drains the requests in flight on exit.

    Args:
        model: The path or the URI of an output or serving directory, which is polled for new versions, or of a version.
        model_config_file: In place of `model` and `name`, that of TF Serving's model configuration. It is polled.
        name: The model name that requests must give.
        host: The address to listen on.
        port: The gRPC port, or 0 for any free one.
        rest_port: The REST port, or 0 for any free one.

    Yields:
        The bound ports.

    Raises:
        InputError: If the configuration is invalid, a model has no version that loads, or a port cannot be bound.
    """
    watcher = _build_watcher(model, model_config_file, name)
    monitor, timeouts = Monitor(watcher), Timeouts()

    @contextmanager
    def open_service(protocol: str, method: str) -> Iterator[Service]:
        with monitor.track_request(protocol, method) as record:
            yield Service(watcher.models, record)

    with ExitStack() as stack:
        for poll in (watcher.poll_models, monitor.poll_state, monitor.sampler.poll_queue):
            stack.enter_context(_run_poller(poll))
        executor = stack.enter_context(ThreadPoolExecutor(WORKER_COUNT))
        grpc_server = GrpcServer(open_service, executor, timeouts)
        rest_server = RestServer(open_service, executor, timeouts, monitor.registry)
        get_deadline = cache(lambda: time.monotonic() + SHUTDOWN_GRACE_SECONDS)  # It is set once, for both servers.
        stack.callback(lambda: grpc_server.stop_serving(get_deadline()))
        port = _start_server(grpc_server, host, port, "port")
        stack.callback(lambda: rest_server.stop_serving(get_deadline()))
        rest_port = _start_server(rest_server, host, rest_port, "rest_port")
        stack.enter_context(_run_poller(timeouts.poll_timers))
        stack.callback(grpc_server.health.enter_graceful_shutdown)
        yield Ports(port, rest_port)


def _build_watcher(model: Location | None, model_config_file: Location | None, name: str) -> ModelWatcher:
    if model is not None and model_config_file is None:
        config = build_model_config(name, model)
        return ModelWatcher(lambda: [config])
    if model is None and model_config_file is not None:
        return ModelWatcher(partial(read_model_configs, model_config_file))
    raise InputError(f"pass either a model or {format_option('model_config_file')}, and not both")


def _start_server(server: GrpcServer | RestServer, host: str, port: int, port_option: str) -> int:
    """Starts `server`, and returns its bound port."""
    try:
        return server.start_serving(host, port)
    except OSError:
        raise InputError(
            f"cannot listen on {host}:{port}; choose another {format_option(port_option)} or {format_option('host')}"
        ) from None


@contextmanager
def _run_poller(poll: Callable[[threading.Event], None]) -> Iterator[None]:
    """Runs `poll` on a thread, and on exit sets its event. A thread that waits for an object store is abandoned."""
    stop_event = threading.Event()
    thread = threading.Thread(target=poll, args=[stop_event], daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join(SHUTDOWN_GRACE_SECONDS)
