"""Clients of the server, built without fmzoo's reader or client."""

import http.client
import json
import time
from contextlib import closing, contextmanager
from pathlib import Path

import grpc
import tensorflow as tf
from prometheus_client.parser import text_string_to_metric_families
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from fmzoo.core import filesystem


def to_serving_tensors(frame, schema):
    """The frame as a client would send it, built without the reader."""
    return {
        column.name: tf.constant(frame[column.name].fillna("").tolist(), tf.string)
        if column.serving_dtype == "string"
        else tf.constant(frame[column.name].to_numpy(column.serving_dtype))
        for column in schema.columns
    }


def build_predict_request(tensors, signature=""):
    request = predict_pb2.PredictRequest(model_spec={"name": "fmzoo", "signature_name": signature})
    for column, tensor in tensors.items():
        request.inputs[column].CopyFrom(tf.make_tensor_proto(tensor))
    return request


def build_example(features):
    return tf.train.Example(features={"feature": {name: tf.train.Feature(**value) for name, value in features.items()}})


def build_tf_examples(frame, schema):
    def build_feature(value, feature_type):
        if feature_type in ("categorical", "multi"):
            return {"bytes_list": {"value": [value.encode()]}}
        return (
            {"int64_list": {"value": [int(value)]}} if feature_type == "whole" else {"float_list": {"value": [value]}}
        )

    feature_types = schema.features
    return [
        build_example({name: build_feature(value, feature_types[name]) for name, value in row.dropna().items()})
        for _, row in frame.iterrows()
    ]


def open_channel(port):
    return grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])


@contextmanager
def open_stub(port):
    with open_channel(port) as channel:
        yield prediction_service_pb2_grpc.PredictionServiceStub(channel)


def send_http_request(ports, path, content=None):
    with closing(http.client.HTTPConnection("127.0.0.1", ports.rest, timeout=60)) as connection:
        connection.request("GET" if content is None else "POST", path, content)
        response = connection.getresponse()
        return response.status, response.read().decode()


def send_rest_request(ports, path, body=None):
    """The status and the JSON of a request about the model `fmzoo`."""
    content = body if body is None or isinstance(body, bytes) else json.dumps(body)
    status, text = send_http_request(ports, f"/v1/models/fmzoo{path}", content)
    return status, json.loads(text)


def read_metrics(ports):
    """The samples of the metrics page, as Prometheus's parser reads them."""
    _, page = send_http_request(ports, "/monitoring/prometheus/metrics")
    return [sample for family in text_string_to_metric_families(page) for sample in family.samples]


def select_samples(ports, name, **labels):
    return [sample for sample in read_metrics(ports) if sample.name == name and labels.items() <= sample.labels.items()]


def sum_metric(ports, name, **labels):
    return sum(sample.value for sample in select_samples(ports, name, **labels))


def format_model_config(name, base_path, policy="", **labels):
    entries = " ".join(f'version_labels {{ key: "{label}" value: {version} }}' for label, version in labels.items())
    return f"""config {{
        name: "{name}" base_path: "{base_path}" model_platform: "tensorflow"
        model_version_policy {{ {policy} }} {entries}
    }}"""


def write_model_config(base_path, policy="", **labels):
    """Writes the configuration of the model `fmzoo` into `base_path`, and returns the file's path or URI."""
    config_file = base_path / "models.config" if isinstance(base_path, Path) else f"{base_path}/models.config"
    content = f"model_config_list {{ {format_model_config('fmzoo', base_path, policy, **labels)} }}"
    filesystem.write_file(content, str(config_file))
    return config_file


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never became true"
        time.sleep(0.1)
