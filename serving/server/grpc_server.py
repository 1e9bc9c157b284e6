"""The gRPC server: its port, timeouts, health service and shutdown."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from fmzoo.serving.server.grpc_api import METHODS_BY_SERVICE, Method
from fmzoo.serving.server.request_record import RequestError
from fmzoo.serving.server.service import MAX_REQUEST_BYTES, ServiceFactory
from fmzoo.serving.server.timeouts import DRAIN_POLL_SECONDS, Timeouts

MIN_GRACE_SECONDS = 1.0  # For a call that was accepted just before the deadline.


class HealthServicer(health.HealthServicer):
    """gRPC's standard health service, whose Watch streams can be ended. They would otherwise delay the shutdown."""

    def __init__(self) -> None:
        super().__init__()
        self._watch_callbacks: set[Callable[[Any], None]] = set()

    def Watch(self, request: Any, context: grpc.ServicerContext, send_response_callback: Any = None) -> Any:
        """Streams the status of `request.service`."""
        self._watch_callbacks.add(send_response_callback)
        context.add_callback(lambda: self._watch_callbacks.discard(send_response_callback))
        return super().Watch(request, context, send_response_callback)

    def end_watches(self) -> None:
        """Ends each open Watch stream."""
        for send_response in self._watch_callbacks.copy():
            send_response(None)


class GrpcServer:
    """Serves TF Serving's services, with the health service and reflection. The handlers run on `executor`."""

    def __init__(self, open_service: ServiceFactory, executor: ThreadPoolExecutor, timeouts: Timeouts) -> None:
        self._open_service, self._timeouts = open_service, timeouts
        self._in_flight_calls: set[grpc.ServicerContext] = set()
        # By default gRPC lets two servers share a port, and each then receives half of the requests.
        options = [("grpc.max_receive_message_length", MAX_REQUEST_BYTES), ("grpc.so_reuseport", 0)]
        self._server, self.health = grpc.server(executor, options=options), HealthServicer()
        for service_name, methods in METHODS_BY_SERVICE.items():
            handlers = {name: self._build_handler(name, method) for name, method in methods.items()}
            self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service_name, handlers)])
            for name in (service_name, service_name.rpartition(".")[2]):  # TF Serving omits the package.
                self.health.set(name, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self.health, self._server)
        for module_name in ("prediction_service_pb2", "model_service_pb2"):
            # Reflection needs their descriptors. Under newer protobuf they register those, and then raise this.
            with suppress(AttributeError):
                import_module(f"tensorflow_serving.apis.{module_name}")
        service_names = [*METHODS_BY_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(service_names, self._server)

    def start_serving(self, host: str, port: int) -> int:
        """Starts listening, and returns the bound port. Raises `OSError` if it cannot be bound."""
        try:
            port = self._server.add_insecure_port(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
        except RuntimeError as error:
            raise OSError(error) from None
        self._server.start()
        return port

    def stop_serving(self, deadline: float) -> None:
        """Waits until `deadline`, a `time.monotonic` value, for the calls in flight to finish, and stops."""
        calls = self._in_flight_calls.copy()
        # A server that is stopping refuses new calls, so it could not answer health checks during this wait.
        while calls & self._in_flight_calls and time.monotonic() < deadline:
            time.sleep(DRAIN_POLL_SECONDS)
        stopped_event = self._server.stop(max(deadline - time.monotonic(), MIN_GRACE_SECONDS))
        self.health.end_watches()
        stopped_event.wait()

    def _build_handler(self, name: str, method: Method) -> grpc.RpcMethodHandler:
        """Wraps `method` with the request's deserialization, and with status codes for errors."""

        def handle_request(messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
            self._in_flight_calls.add(context)
            try:
                with self._open_service("grpc", name) as service:
                    content = self._receive_message(messages, context)
                    service.record.size_bytes = len(content)
                    try:
                        return method.handle(service, method.request_class.FromString(content)).SerializeToString()
                    except DecodeError:
                        raise RequestError("The request is not a valid message.") from None
            except RequestError as error:
                return context.abort(error.code, str(error))
            finally:
                self._in_flight_calls.discard(context)

        # It has the same wire format as a unary handler, in which gRPC would wait for the message without a timeout.
        return grpc.stream_unary_rpc_method_handler(handle_request)

    def _receive_message(self, messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        """Returns the call's only message. The call is cancelled if that does not arrive within the timeout."""
        self._timeouts.start_timer(context, context.cancel)
        try:
            return next(messages)
        except (grpc.RpcError, StopIteration):  # gRPC itself ends a call whose message is too large.
            raise RequestError("The call ended before its message arrived.", grpc.StatusCode.CANCELLED) from None
        finally:
            self._timeouts.cancel_timer(context)
