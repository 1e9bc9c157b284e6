"""Clients that stall or disconnect cost the server nothing lasting, and leave no traceback."""

import socket
import threading

import grpc
import pytest

from fmzoo.serving.server import timeouts
from serving_support import open_channel, send_rest_request

HEADERS = b"POST /v1/models/fmzoo:predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\n"


@pytest.fixture(autouse=True)
def short_timeout(monkeypatch):
    monkeypatch.setattr(timeouts, "TIMEOUT_SECONDS", 0.5)


@pytest.mark.parametrize("sent", [b"", HEADERS[:20], HEADERS + b'{"inputs"'])
def test_a_stalled_rest_client_is_disconnected(ports, caplog, sent):
    with socket.create_connection(("127.0.0.1", ports.rest), timeout=30) as connection:
        connection.sendall(sent)
        assert connection.recv(1) == b""
    assert send_rest_request(ports, "")[0] == 200
    assert not any(record.exc_info for record in caplog.records)


@pytest.mark.parametrize("sent", [HEADERS + b"{", b"not HTTP\r\n\r\n"])
def test_a_client_that_disconnects_or_sends_garbage_leaves_no_traceback(ports, caplog, sent):
    with socket.create_connection(("127.0.0.1", ports.rest), timeout=30) as connection:
        connection.sendall(sent)
        assert send_rest_request(ports, "")[0] == 200  # By now the server has read what was sent.
    assert send_rest_request(ports, "")[0] == 200
    assert not any(record.exc_info for record in caplog.records)


def test_a_grpc_call_that_never_sends_its_message_is_cancelled(ports):
    finished = threading.Event()

    def wait_without_messages():
        finished.wait()
        yield from ()

    with open_channel(ports.grpc) as channel, pytest.raises(grpc.RpcError) as error:
        try:
            channel.stream_unary("/tensorflow.serving.PredictionService/Predict")(wait_without_messages(), timeout=30)
        finally:
            finished.set()
    assert error.value.code() == grpc.StatusCode.CANCELLED
