"""The HTTP server: its routes, port, timeouts and shutdown, and the metrics page."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from grpc import StatusCode
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from fmzoo.serving.server.request_record import RequestError
from fmzoo.serving.server.rest_api import ENDPOINTS, MODEL_ROUTES, Endpoint, call_endpoint
from fmzoo.serving.server.service import MAX_REQUEST_BYTES, ServiceFactory
from fmzoo.serving.server.timeouts import DRAIN_POLL_SECONDS, Timeouts

METRICS_ROUTE = "/monitoring/prometheus/metrics"
CLIENT_ERRORS = (ConnectionError, HttpProcessingError, web.RequestPayloadError)
HTTP_STATUSES = {StatusCode.NOT_FOUND: 404, StatusCode.RESOURCE_EXHAUSTED: 413, StatusCode.INTERNAL: 500}  # Else 400.

aiohttp_logger = logging.getLogger("aiohttp.server.fmzoo")
# aiohttp would log a traceback for a client that disconnects or sends invalid HTTP.
aiohttp_logger.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], CLIENT_ERRORS)))


class RestServer:
    """Serves the REST API and the metrics in `registry`. Its event loop has a thread, and the work runs on `executor`.

    A connection always has a timeout, except while its request is on `executor`. aiohttp has none for the headers, the
    body or the response.
    """

    def __init__(
        self,
        open_service: ServiceFactory,
        executor: ThreadPoolExecutor,
        timeouts: Timeouts,
        registry: CollectorRegistry,
    ) -> None:
        self._open_service, self._executor, self._timeouts, self._registry = open_service, executor, timeouts, registry
        self._in_flight_tasks: set[Any] = set()
        self._listener: asyncio.Server | None = None

        @web.middleware
        async def run_handler(request: web.Request, handler: Callable) -> web.StreamResponse:
            return await self._run_handler(request, handler)

        app = web.Application(client_max_size=MAX_REQUEST_BYTES, middlewares=[run_handler])
        app.router.add_get(METRICS_ROUTE, self._handle_metrics)
        for route in MODEL_ROUTES:
            for endpoint in ENDPOINTS:
                add_route = app.router.add_post if endpoint.has_body else app.router.add_get
                add_route(route + endpoint.suffix, partial(self._handle_endpoint, endpoint))
        self._runner = web.AppRunner(app, access_log=None, logger=aiohttp_logger, shutdown_timeout=5)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)

    def start_serving(self, host: str, port: int) -> int:
        """Starts listening, and returns the bound port. Raises `OSError` if it cannot be bound."""
        self._thread.start()
        self._run_coroutine(self._runner.setup())
        self._listener = self._run_coroutine(self._loop.create_server(self._accept_connection, host, port, backlog=128))
        return self._listener.sockets[0].getsockname()[1]

    def stop_serving(self, deadline: float) -> None:
        """Stops listening, waits until `deadline`, a `time.monotonic` value, for the requests in flight, and stops."""
        self._run_coroutine(self._drain_requests(deadline))
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _drain_requests(self, deadline: float) -> None:
        # `cleanup` alone would stop reading the requests that are still arriving.
        if self._listener:
            self._listener.close()
        while self._in_flight_tasks and time.monotonic() < deadline:
            await asyncio.sleep(DRAIN_POLL_SECONDS)
        await self._runner.cleanup()
        # A closed connection's task may still wait for the rest of a body that was rejected.
        remaining_tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in remaining_tasks:
            task.cancel()
        await asyncio.gather(*remaining_tasks, return_exceptions=True)

    async def _run_handler(self, request: web.Request, handler: Callable[..., Awaitable]) -> web.StreamResponse:
        """Records `request` as in flight while `handler` runs, and converts an error to JSON."""
        self._in_flight_tasks.add(task := asyncio.current_task())
        self._start_timeout(request.protocol)
        try:
            if route_error := request.match_info.http_exception:
                with self._open_service("rest", ""):
                    await _read_body(request)
                    is_not_found = isinstance(route_error, web.HTTPNotFound)
                    raise RequestError(
                        route_error.text or "", StatusCode.NOT_FOUND if is_not_found else StatusCode.INVALID_ARGUMENT
                    )
            return await handler(request)
        except RequestError as error:
            return web.json_response({"error": str(error)}, status=HTTP_STATUSES.get(error.code, 400))
        finally:
            self._in_flight_tasks.discard(task)
            self._start_timeout(request.protocol)

    async def _handle_endpoint(self, endpoint: Endpoint, request: web.Request) -> web.Response:
        with self._open_service("rest", endpoint.method_name) as service:
            content = await _read_body(request)
            service.record.size_bytes = len(content)
            text = await self._run_on_executor(request, call_endpoint, endpoint, service, request.match_info, content)
        return web.json_response(text=text)

    async def _handle_metrics(self, request: web.Request) -> web.Response:
        page = await self._run_on_executor(request, generate_latest, self._registry)
        return web.Response(body=page, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _run_on_executor(self, request: web.Request, function: Callable, *arguments: Any) -> Any:
        self._timeouts.cancel_timer(request.protocol)
        return await self._loop.run_in_executor(self._executor, function, *arguments)

    def _run_coroutine(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _accept_connection(self) -> web.RequestHandler:
        assert self._runner.server
        self._start_timeout(connection := self._runner.server())
        return connection

    def _start_timeout(self, connection: web.RequestHandler) -> None:
        def close_connection() -> None:
            if connection.transport:
                connection.transport.abort()

        self._timeouts.start_timer(connection, lambda: self._loop.call_soon_threadsafe(close_connection))


async def _read_body(request: web.Request) -> bytes:
    """Returns the body of `request`. One whose Content-Length exceeds the limit is rejected before it is sent."""
    try:
        if (request.content_length or 0) <= MAX_REQUEST_BYTES:
            return await request.read()
    except CLIENT_ERRORS:
        raise RequestError("The request's body did not arrive intact.", StatusCode.CANCELLED) from None
    except web.HTTPRequestEntityTooLarge:
        pass
    raise RequestError(f"A request may have at most {MAX_REQUEST_BYTES:,} bytes.", StatusCode.RESOURCE_EXHAUSTED)
