"""The metrics page as Prometheus's parser reads it, and the log of failed requests."""

import gc
import shutil
from collections import Counter
from contextlib import suppress

import grpc
import numpy as np
import pytest
from tensorflow_serving.apis import classification_pb2

from fmzoo.serving.server import failure_log, input_sampler, monitor, serve, service
from fmzoo.serving.server.served_model import ServedModel
from serving_support import (
    build_predict_request,
    build_tf_examples,
    open_stub,
    read_metrics,
    select_samples,
    send_rest_request,
    sum_metric,
    to_serving_tensors,
    wait_until,
    write_model_config,
)
from support import make_click_frame

SECRET = "alice@example.com"


@pytest.fixture(scope="module")
def serving_directory(clicks, regression, tmp_path_factory):
    directory = tmp_path_factory.mktemp("serving")
    for version, run in enumerate([regression, clicks], start=1):
        shutil.copytree(run.saved_model, directory / str(version))
    return directory


@pytest.fixture(scope="module")
def server_ports(serving_directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(input_sampler, "DUTY_CYCLE", 1)
        patch.setattr(monitor, "POLL_INTERVAL_SECONDS", 0.2)
        with serve(model_config_file=write_model_config(serving_directory, prices=1)) as ports:
            yield ports


@pytest.fixture(scope="module")
def server_stub(server_ports):
    with open_stub(server_ports.grpc) as stub:
        yield stub


@pytest.fixture(scope="module")
def frame():
    frame = make_click_frame(40, seed=1).drop(columns=["row", "site", "click"])
    frame.loc[::4, ["item", "genres"]] = ["zzz", "jazz|drama"]
    frame.loc[1::5, ["User ID", "code"]] = [42, ""]
    return frame


def count_by_label(ports, metric_name, label_name, **labels):
    counts = Counter()
    for sample in select_samples(ports, metric_name, **labels):
        counts[sample.labels[label_name]] += sample.value
    return counts


def assert_histogram_equals(ports, predictions, **labels):
    buckets = count_by_label(ports, "fmzoo_prediction_bucket", "le", **labels)
    assert buckets == {bound: np.sum(np.float64(predictions) <= float(bound)) for bound in buckets}
    assert buckets["+Inf"] == len(predictions)
    assert sum_metric(ports, "fmzoo_prediction_sum", **labels) == pytest.approx(sum(predictions))
    return buckets


@pytest.mark.parametrize("signature", ["serving_default", "rank", "classify"])
def test_the_predictions_and_the_missing_and_oov_values_are_counted(server_ports, server_stub, model, frame, signature):
    def count_values():
        names = ("fmzoo_sampled_values_total", "fmzoo_missing_values_total", "fmzoo_oov_values_total")
        return [count_by_label(server_ports, name, "column", version="2") for name in names]

    rows, initial_counts = frame, count_values()
    tensors = to_serving_tensors(frame, model.declaration)
    if signature == "classify":
        examples = {"example_list": {"examples": build_tf_examples(frame, model.declaration)}}
        spec = {"name": "fmzoo", "signature_name": signature}
        result = server_stub.Classify(classification_pb2.ClassificationRequest(model_spec=spec, input=examples)).result
        predictions = [row.classes[1].score for row in result.classifications]
    else:
        if signature == "rank":
            tensors["item"] = [["a", "zzz", ""]] * len(frame)
            rows = frame.drop(columns="item").merge(frame[:3].assign(item=["a", "zzz", ""])["item"], how="cross")
        predictions = server_stub.Predict(build_predict_request(tensors, signature)).outputs["prediction"].float_val
    buckets = assert_histogram_equals(server_ports, predictions, signature=signature, output="prediction", version="2")
    assert len(set(buckets.values())) > 5

    is_oov = {"item": rows["item"] == "zzz", "genres": rows["genres"] == "jazz|drama", "User ID": rows["User ID"] == 42}
    expected_counts = [
        Counter(dict.fromkeys(rows, len(rows))),
        +Counter((rows.isna() | (rows == "")).sum().to_dict()),
        Counter({name: mask.sum() for name, mask in is_oov.items()}),
    ]
    wait_until(lambda: [new - old for new, old in zip(count_values(), initial_counts, strict=True)] == expected_counts)


def test_a_large_request_is_sampled_but_all_of_its_predictions_are_counted(server_ports, prices):
    rows = prices[:1000].astype({"kind": int}).drop(columns="price")
    rows.loc[500:, "town"] = np.nan
    _, body = send_rest_request(server_ports, "/labels/prices:predict", {"inputs": rows.to_dict("list")})
    buckets = assert_histogram_equals(server_ports, body["outputs"]["prediction"], version="1")
    assert any(0 < count < 1000 for count in buckets.values())
    wait_until(lambda: sum_metric(server_ports, "fmzoo_missing_values_total", column="town"))
    assert sum_metric(server_ports, "fmzoo_sampled_values_total", column="town") == input_sampler.MAX_SAMPLED_ROWS
    rate = sum_metric(server_ports, "fmzoo_missing_values_total", column="town") / input_sampler.MAX_SAMPLED_ROWS
    assert rate == pytest.approx(0.5, abs=0.2)


def test_failures_are_counted_and_logged_without_anything_that_the_client_sent(
    server_ports, server_stub, frame, monkeypatch, caplog
):
    def raise_error(*_):
        raise KeyError(SECRET)

    monkeypatch.setattr(failure_log, "MAX_LINES_PER_INTERVAL", 100)
    row = frame.to_dict("records")[0]
    for path, body in [
        (SECRET, None),
        (f"/{SECRET}", None),
        (f"/labels/{SECRET}:predict", {}),
        ("/versions/987654/metadata", None),
        (":predict", {"signature_name": SECRET, "instances": [row]}),
        (":predict", {"instances": [row | {SECRET: 1}]}),
    ]:
        assert send_rest_request(server_ports, path, body)[0] in (400, 404)
    with suppress(grpc.RpcError):
        server_stub.Predict(build_predict_request({}, SECRET))
    monkeypatch.setattr(service, "_build_version_error", raise_error)
    assert send_rest_request(server_ports, "/versions/987654")[0] == 500

    lines = [line for line in caplog.messages if line.startswith("Request failed")]
    assert len(lines) == 8
    assert lines[5] == (
        "Request failed: code=INVALID_ARGUMENT model=fmzoo version=2 signature=serving_default method=Predict "
        "protocol=rest"
    )
    assert "cause=KeyError at test_monitoring.py" in lines[-1]
    exposed_text = caplog.text + str([sample.labels for sample in read_metrics(server_ports)])
    assert not any(text in exposed_text for text in (SECRET, "987654"))
    counts = count_by_label(server_ports, "fmzoo_requests_total", "code")
    del counts["OK"]
    assert counts == {"NOT_FOUND": 3, "INVALID_ARGUMENT": 2, "FAILED_PRECONDITION": 2, "INTERNAL": 1}


def test_the_log_reports_the_number_of_suppressed_failures(caplog):
    log = failure_log.FailureLog()
    for failure_count in (25, 0, 1):
        for _ in range(failure_count):
            log.add_failure({"code": "NOT_FOUND", "model": ""})
        log.end_interval()
    line = "Request failed: code=NOT_FOUND"
    assert caplog.messages == [*[line] * 10, "Failed requests that were not logged: 15", line]


def test_an_unloaded_version_is_freed_and_its_series_expire(server_ports, serving_directory, monkeypatch):
    def list_versions():
        return {sample.labels.get("version") for sample in read_metrics(server_ports)} - {None, ""}

    for version in (1, 2):
        assert send_rest_request(server_ports, f"/versions/{version}/metadata")[0] == 200
    assert sum_metric(server_ports, "fmzoo_label_version", label="prices") == 1
    write_model_config(serving_directory)
    wait_until(lambda: count_by_label(server_ports, "fmzoo_version_loaded", "version") == {"2": 1})
    assert list_versions() == {"1", "2"}
    wait_until(lambda: serving_directory / "1" not in [x.directory for x in gc.get_objects() if type(x) is ServedModel])
    monkeypatch.setattr(monitor, "RETENTION_SECONDS", 0)
    wait_until(lambda: list_versions() == {"2"})
    assert sum_metric(server_ports, "fmzoo_requests_total", version="2", method="GetModelMetadata") == 1
