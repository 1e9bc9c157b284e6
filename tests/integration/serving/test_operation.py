"""`fmzoo serve` as a process: under load, through pushes, and at its end."""

import http.client
import json
import queue
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tensorflow_serving.apis import get_model_status_pb2

import fmzoo
from fmzoo.core import filesystem
from fmzoo.demo import click_log
from fmzoo.serving import publishing
from fmzoo.serving.server import Ports, serve
from serving_support import (
    build_predict_request,
    open_channel,
    open_stub,
    select_samples,
    send_rest_request,
    sum_metric,
    to_serving_tensors,
    wait_until,
    write_model_config,
)
from support import ROOT

STATUS_KEY = "model_version_status"


def push_version(version, serving_directory):
    return Path(publishing.push_version({str(version): filesystem.list_files(str(version))}, str(serving_directory)))


@pytest.fixture(scope="module")
def serving_directory(regression, tmp_path_factory):
    return push_version(regression.saved_model, tmp_path_factory.mktemp("serving")).parent


@pytest.fixture(scope="module")
def server_process(serving_directory):
    """`fmzoo serve` and its ports. The last test that uses it terminates it."""
    config_file = write_model_config(serving_directory, stable=1, canary=1)
    command = [sys.executable, "-m", "fmzoo", "serve", "--model-config-file", config_file]
    with subprocess.Popen([*command, "--port", "0", "--rest-port", "0"], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, Ports(*map(int, re.findall(r"127\.0\.0\.1:(\d+)", process.stderr.readline())))
        finally:
            process.kill()


@pytest.fixture(scope="module")
def frame(prices):
    return prices[:20].astype({"kind": int}).drop(columns="price")


@pytest.mark.slow
def test_no_request_fails_through_pushes_a_rollback_and_label_changes_and_all_are_counted(
    server_process, serving_directory, regression, frame, tmp_path
):
    (process, ports), model = server_process, fmzoo.load(regression.out)
    expected, tensors = model.predict(frame), to_serving_tensors(frame, model.declaration)
    stop_event, memory_pages, labels = threading.Event(), [], ["", "stable", "canary", ""]
    versions_by_label = {label: set() for label in labels}

    def run_client(protocol, label):
        """Returns its number of responses by protocol, code and version. A REST response has no version."""
        counts, request = Counter(), build_predict_request(tensors)
        request.model_spec.version_label, path = label, f"/labels/{label}:predict" if label else ":predict"
        with open_stub(ports.grpc) as stub:
            while not stop_event.wait(0.05):
                if protocol == "grpc":
                    response = stub.Predict(request, timeout=60)
                    predictions, version = response.outputs["prediction"].float_val, response.model_spec.version.value
                    versions_by_label[label].add(version)
                else:
                    _, body = send_rest_request(ports, path, {"inputs": frame.to_dict("list")})
                    predictions, version = body["outputs"]["prediction"], None
                np.testing.assert_allclose(predictions, expected, rtol=1e-6)
                counts[protocol, "OK", version] += 1
                if counts.total() % 20 == 0:
                    assert send_rest_request(ports, path, b'{"inputs": [')[0] == 400
                    with pytest.raises(grpc.RpcError):
                        stub.Predict(build_predict_request({"town": ["a"]}, "absent"))
                    counts.update([("rest", "INVALID_ARGUMENT", None), ("grpc", "FAILED_PRECONDITION", None)])
        return counts

    def wait_for_responses(label, version):
        wait_until(lambda: version in versions_by_label[label] or any(client.done() for client in clients))

    corrupt_version = shutil.copytree(regression.saved_model, tmp_path / "corrupt")
    (corrupt_version / "saved_model.pb").write_bytes(b"not a model")
    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(run_client, protocol, label) for protocol in ("grpc", "rest") for label in labels]
        try:
            for version in range(2, 6):
                push_version(regression.saved_model, serving_directory)
                wait_for_responses("", version)
                memory_pages.append(int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]))
            write_model_config(serving_directory, stable=1, canary=5)
            wait_for_responses("canary", 5)
            push_version(corrupt_version, serving_directory)
            wait_until(lambda: send_rest_request(ports, "")[1][STATUS_KEY][0]["state"] == "END")
            fmzoo.rollback(serving_directory, to=1)
            wait_for_responses("", 7)
            write_model_config(serving_directory, "specific { versions: 7 }", stable=7, canary=7)
            for label in ("stable", "canary"):
                wait_for_responses(label, 7)
        finally:
            stop_event.set()
        client_counts = sum((client.result() for client in clients), Counter())
    print(f"responses: {client_counts}; resident pages after each push: {memory_pages}")
    assert versions_by_label["stable"] == {1, 7}
    assert versions_by_label["canary"] == {1, 5, 7}
    assert [entry["version"] for entry in send_rest_request(ports, "")[1][STATUS_KEY]] == ["7"]
    assert memory_pages[-1] < 1.1 * max(memory_pages[:2])

    server_counts = Counter()
    for sample in select_samples(ports, "fmzoo_requests_total", method="Predict"):
        protocol, code, version = (sample.labels[name] for name in ("protocol", "code", "version"))
        server_counts[protocol, code, int(version) if (protocol, code) == ("grpc", "OK") else None] += sample.value
    assert server_counts == client_counts
    success_count = sum(count for (_, code, _), count in client_counts.items() if code == "OK")
    assert sum_metric(ports, "fmzoo_request_duration_seconds_count", method="Predict") == success_count
    assert sum_metric(ports, "fmzoo_prediction_count") == success_count * len(frame)


@pytest.mark.slow
def test_after_sigterm_the_server_is_not_serving_and_finishes_the_requests_that_are_arriving(server_process, frame):
    (process, ports), body = server_process, json.dumps({"inputs": frame.to_dict("list")}).encode()
    messages, response_class = queue.Queue(), health_pb2.HealthCheckResponse
    with (
        open_channel(ports.grpc) as channel,
        closing(http.client.HTTPConnection("127.0.0.1", ports.rest)) as connection,
    ):
        health = health_pb2_grpc.HealthStub(channel)

        def check_health(service):
            return health.Check(health_pb2.HealthCheckRequest(service=service), timeout=60).status

        call = channel.stream_unary("/tensorflow.serving.ModelService/GetModelStatus").future(iter(messages.get, None))
        connection.request("POST", "/v1/models/fmzoo:predict", body[:100], {"Content-Length": len(body)})
        updates = health.Watch(health_pb2.HealthCheckRequest(), timeout=120)
        assert next(updates).status == check_health("PredictionService") == response_class.SERVING
        assert send_rest_request(ports, ":guess", {})[0] == 404  # By now the server has read what was sent.
        process.send_signal(signal.SIGTERM)
        assert next(updates).status == response_class.NOT_SERVING
        time.sleep(0.5)
        connection.send(body[100:])
        assert len(json.load(connection.getresponse())["outputs"]["score"]) == len(frame)
        time.sleep(0.5)
        assert check_health("") == check_health("tensorflow.serving.ModelService") == response_class.NOT_SERVING
        messages.put(get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "fmzoo"}).SerializeToString())
        messages.put(None)
        assert get_model_status_pb2.GetModelStatusResponse.FromString(call.result(60)).model_version_status
        assert list(updates) == []
    log = process.communicate(timeout=60)[1]
    assert process.returncode == 0
    assert re.search("Request failed: code=NOT_FOUND protocol=rest|were not logged", log)
    assert "Traceback" not in log


def test_a_version_in_a_bucket_is_served_once_it_is_complete(regression, frame, bucket):
    source = str(regression.saved_model)
    filesystem.copy_files(
        source, f"{bucket}/1", [name for name in filesystem.list_files(source) if "variables" not in name]
    )
    with pytest.raises(fmzoo.InputError, match=f"{bucket}/1 is corrupt"), serve(bucket):
        pass
    filesystem.copy_files(source, f"{bucket}/1")
    with serve(bucket.replace("s3://", "minio://")) as ports:
        _, body = send_rest_request(ports, "/versions/1:predict", {"inputs": frame.to_dict("list")})
    np.testing.assert_allclose(body["outputs"]["prediction"], fmzoo.load(regression.out).predict(frame), rtol=1e-6)


@pytest.fixture(scope="module")
def demo_ports(tmp_path_factory):
    out = tmp_path_factory.mktemp("demo")
    fmzoo.train(
        click_log(2000),
        label="click",
        item=["item", "tags", "price"],
        l2=1,
        epochs=2,
        target_statistics=False,
        refit=False,
        out=out,
    )
    with serve(out) as ports:
        yield ports


EXAMPLES = re.findall(
    r"```(?:sh|python)\n((?:curl|grpcurl|import grpc|import pandas).*?)```",
    (ROOT / "docs" / "serving.md").read_text(),
    re.S,
)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda text: "-".join(text.split()[:2]))
def test_the_docs_examples_run_as_typed(demo_ports, example):
    program = example.split()[0]
    if program != "import" and not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    example = example.replace(":8500", f":{demo_ports.grpc}").replace(":8501", f":{demo_ports.rest}")
    shell = sys.executable if program == "import" else "bash"
    result = subprocess.run([shell, "-c", example], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "error" not in result.stdout
    assert re.search(r"0\.\d{4}", result.stdout)
