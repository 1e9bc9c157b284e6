"""The server, as TF Serving's official stubs and plain HTTP see it."""

import base64
import http.client
from unittest.mock import Mock

import grpc
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    inference_pb2,
    model_service_pb2_grpc,
    prediction_log_pb2,
    regression_pb2,
)

import fmzoo
from fmzoo.serving import Client, server, signature_caller
from fmzoo.serving.server import serve
from fmzoo.serving.server.service import MAX_REQUEST_BYTES
from fmzoo.serving.tensors import to_proto
from serving_support import (
    build_predict_request,
    build_tf_examples,
    open_channel,
    open_stub,
    send_rest_request,
    to_serving_tensors,
)
from support import make_click_frame

Code = grpc.StatusCode
CLASSIFY_TASK = "fmzoo", "classify", "classify"  # The model, the signature and the method.


@pytest.fixture(scope="module")
def frame():
    frame = make_click_frame(30, seed=1).drop(columns=["row", "site", "click"])
    frame.loc[::3, ["User ID", "item", "genres", "prix (€)"]] = [42, "zzz", "jazz|drama", 0.96]
    frame.loc[1::4, ["User ID", "prix (€)", "age"]] = np.nan
    return frame


@pytest.fixture
def request_of_three(model):
    return build_predict_request(to_serving_tensors(make_click_frame(3), model.declaration))


def capture_rpc_error(call, request):
    with pytest.raises(grpc.RpcError) as error:
        call(request)
    return error.value.code(), error.value.details()


def test_the_response_has_a_score_and_its_sigmoid(stub, request_of_three):
    response = stub.Predict(request_of_three)
    score, prediction = (tf.make_ndarray(response.outputs[name]) for name in ("score", "prediction"))
    assert score.shape == (3,)
    assert response.model_spec.version.value == 1
    np.testing.assert_allclose(prediction, 1 / (1 + np.exp(-score)), atol=1e-6)


def test_an_empty_batch_gets_an_empty_response(stub, model):
    response = stub.Predict(build_predict_request(to_serving_tensors(make_click_frame(0), model.declaration)))
    assert tf.make_ndarray(response.outputs["prediction"]).shape == (0,)


def test_plain_json_in_rows_or_columns_and_serialized_examples_get_predicts_numbers(ports, stub, model, frame):
    examples = [example.SerializeToString() for example in build_tf_examples(frame, model.declaration)]
    encoded = [{"b64": base64.b64encode(example).decode()} for example in examples]
    by_example = build_predict_request({"examples": examples}, signature="predict_examples")
    _, by_row = send_rest_request(ports, ":predict", {"instances": frame.to_dict("records")})
    _, by_column = send_rest_request(ports, "/versions/1:predict", {"inputs": frame.assign(extra=None).to_dict("list")})
    _, by_base64 = send_rest_request(ports, ":predict", {"signature_name": "predict_examples", "inputs": encoded})
    for response in (
        [row["prediction"] for row in by_row["predictions"]],
        by_column["outputs"]["prediction"],
        by_base64["outputs"]["prediction"],
        stub.Predict(by_example).outputs["prediction"].float_val,
    ):
        np.testing.assert_allclose(response, model.predict(frame), atol=1e-5)


def test_classify_returns_both_classes_probabilities(ports, stub, model, frame):
    request = classification_pb2.ClassificationRequest(
        model_spec={"name": "fmzoo", "signature_name": "classify"},
        input={"example_list": {"examples": build_tf_examples(frame, model.declaration)}},
    )
    rows = [
        {entry.label: entry.score for entry in row.classes} for row in stub.Classify(request).result.classifications
    ]
    expected = model.predict(frame)
    np.testing.assert_allclose(pd.DataFrame(rows)[["no", "yes"]], np.c_[1 - expected, expected], atol=1e-5)

    rows = [{"item": "a", "genres": ["drama", "war"], "User ID": True}, {"item": "b", "unused": [False, 2]}]
    _, body = send_rest_request(
        ports, ":classify", {"signature_name": "classify", "context": {"age": 30}, "examples": rows}
    )
    same = pd.DataFrame(dict.fromkeys(frame) | {"age": 30, "item": ["a", "b"], "genres": ["drama|war", ""]})
    same["User ID"] = [1, np.nan]
    np.testing.assert_allclose([dict(row)["yes"] for row in body["results"]], model.predict(same), atol=1e-5)


def build_multi_inference_request(tasks, examples):
    return inference_pb2.MultiInferenceRequest(
        tasks=[
            {"model_spec": {"name": name, "signature_name": signature}, "method_name": f"tensorflow/serving/{method}"}
            for name, signature, method in tasks
        ],
        input={"example_list": {"examples": examples}},
    )


def test_multi_inference_returns_a_result_for_each_task(stub, model, frame):
    examples = build_tf_examples(frame, model.declaration)
    [result] = stub.MultiInference(build_multi_inference_request([CLASSIFY_TASK], examples)).results
    assert (result.model_spec.signature_name, result.model_spec.version.value) == ("classify", 1)
    scores = [row.classes[1].score for row in result.classification_result.classifications]
    np.testing.assert_allclose(scores, model.predict(frame), atol=1e-5)


@pytest.mark.parametrize(
    ("tasks", "code", "message"),
    [
        ([], Code.INVALID_ARGUMENT, "at least one task"),
        ([CLASSIFY_TASK, CLASSIFY_TASK], Code.INVALID_ARGUMENT, "different signature"),
        ([CLASSIFY_TASK, ("other", "regress", "regress")], Code.INVALID_ARGUMENT, "same model"),
        ([CLASSIFY_TASK, ("fmzoo", "regress", "regress")], Code.INVALID_ARGUMENT, "no signature 'regress'"),
        ([("fmzoo", "classify", "regress")], Code.INVALID_ARGUMENT, "whose method is"),
        ([("fmzoo", "predict_examples", "predict")], Code.UNIMPLEMENTED, "serving/predict"),
        ([("other", "classify", "classify")], Code.NOT_FOUND, "'fmzoo'"),
    ],
)
def test_a_bad_multi_inference_request_gets_tf_servings_status(stub, tasks, code, message):
    actual, details = capture_rpc_error(stub.MultiInference, build_multi_inference_request(tasks, [{}]))
    assert actual == code
    assert message in details


def test_regress_returns_the_predictions(regression, prices):
    model, rows = fmzoo.load(regression.out), prices[:5].astype({"kind": int}).drop(columns="price")
    request = regression_pb2.RegressionRequest(
        model_spec={"name": "fmzoo", "signature_name": "regress"},
        input={"example_list": {"examples": build_tf_examples(rows, model.declaration)}},
    )
    with serve(regression.out) as ports, open_stub(ports.grpc) as stub:
        over_grpc = [row.value for row in stub.Regress(request).result.regressions]
        tasks, examples = [("fmzoo", "regress", "regress")], request.input.example_list.examples
        [result] = stub.MultiInference(build_multi_inference_request(tasks, examples)).results
        assert [row.value for row in result.regression_result.regressions] == over_grpc
        _, body = send_rest_request(
            ports, ":regress", {"signature_name": "regress", "examples": rows.to_dict("records")}
        )
        _, lone = send_rest_request(ports, ":predict", {"signature_name": "regress", "instances": [""]})
    np.testing.assert_allclose([over_grpc, body["results"]], [model.predict(rows)] * 2, rtol=1e-6)
    assert [type(value) for value in lone["predictions"]] == [float]


def test_metadata_and_status(ports, stub):
    request = get_model_metadata_pb2.GetModelMetadataRequest(model_spec={"name": "fmzoo"})
    assert capture_rpc_error(stub.GetModelMetadata, request)[0] == Code.INVALID_ARGUMENT
    request.metadata_field.append("signature_def")
    signatures = get_model_metadata_pb2.SignatureDefMap()
    stub.GetModelMetadata(request).metadata["signature_def"].Unpack(signatures)
    assert signatures.signature_def["classify"].method_name == "tensorflow/serving/classify"
    _, body = send_rest_request(ports, "/metadata")
    assert body["model_spec"] == {"name": "fmzoo", "signature_name": "", "version": "1"}
    tensor_info = body["metadata"]["signature_def"]["signature_def"]["serving_default"]["inputs"]["User ID"]
    assert tensor_info["dtype"] == "DT_DOUBLE"
    assert tensor_info["tensor_shape"] == {"dim": [{"size": "-1", "name": ""}], "unknown_rank": False}

    with open_channel(ports.grpc) as channel:
        status = model_service_pb2_grpc.ModelServiceStub(channel).GetModelStatus
        [state] = status(get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "fmzoo"})).model_version_status
        unknown = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "other"})
        assert (state.version, state.state) == (1, state.AVAILABLE)
        assert capture_rpc_error(status, unknown)[0] == Code.NOT_FOUND
    available = {"version": "1", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    assert send_rest_request(ports, "") == (200, {"model_version_status": [available]})


def test_the_warm_up_requests_are_blank_and_succeed(clicks, stub):
    records = tf.data.TFRecordDataset(str(clicks.saved_model / "assets.extra" / "tf_serving_warmup_requests"))
    requests = [prediction_log_pb2.PredictionLog.FromString(entry.numpy()).predict_log.request for entry in records]
    assert [entry.model_spec.signature_name for entry in requests] == [
        "serving_default",
        "predict_examples",
        "rank",
    ]
    for request in requests:
        request.model_spec.name = "fmzoo"
        assert not any(text for tensor in request.inputs.values() for text in tensor.string_val)
        assert 0 < stub.Predict(request).outputs["prediction"].float_val[0] < 1


def test_a_tensor_in_any_of_its_forms_gets_the_same_response(stub, model, frame):
    rows = frame[:3].assign(item="a")
    request = build_predict_request(to_serving_tensors(rows, model.declaration))
    request.inputs["age"].CopyFrom(to_proto(rows.age.to_numpy(float)))
    for _ in range(3):  # A tensor may leave out repeats of its last value.
        np.testing.assert_allclose(
            stub.Predict(request).outputs["prediction"].float_val, model.predict(rows), atol=1e-5
        )
        request.inputs["item"].string_val.pop()
    request.inputs["item"].string_val.extend([b"a"] * 4)
    assert capture_rpc_error(stub.Predict, request)[0] == Code.INVALID_ARGUMENT


def replace_input(name, tensor):
    return lambda request: request.inputs[name].CopyFrom(tf.make_tensor_proto(tensor))


def set_huge_batch_size(request):
    for tensor in request.inputs.values():
        tensor.tensor_shape.dim[0].size = 10**9


@pytest.mark.parametrize(
    ("corrupt", "code", "message"),
    [
        (lambda request: setattr(request.model_spec, "name", "other"), Code.NOT_FOUND, "'fmzoo'"),
        (lambda request: setattr(request.model_spec.version, "value", 7), Code.NOT_FOUND, "version 1"),
        (lambda request: setattr(request.model_spec, "signature_name", "x"), Code.FAILED_PRECONDITION, "'x'"),
        (lambda request: request.inputs.pop("item"), Code.INVALID_ARGUMENT, "lacks the inputs 'item'"),
        (lambda request: request.output_filter.append("x"), Code.INVALID_ARGUMENT, "no output 'x'"),
        (replace_input("extra", ["a"] * 3), Code.INVALID_ARGUMENT, "no inputs 'extra'"),
        (replace_input("age", [1.0] * 3), Code.INVALID_ARGUMENT, "'age' must be float64"),
        (replace_input("item", ["a"]), Code.INVALID_ARGUMENT, "same shape"),
        (replace_input("genres", ["a|" * 1001] * 3), Code.INVALID_ARGUMENT, "over 1000 items"),
        (set_huge_batch_size, Code.INVALID_ARGUMENT, "at most 100,000 rows"),
        (replace_input("item", ["a" * (MAX_REQUEST_BYTES // 2)] * 3), Code.RESOURCE_EXHAUSTED, "larger than max"),
    ],
)
def test_a_bad_request_gets_tf_servings_status(stub, request_of_three, corrupt, code, message):
    corrupt(request_of_three)
    actual, details = capture_rpc_error(stub.Predict, request_of_three)
    assert actual == code
    assert message in details


@pytest.mark.parametrize("signature", ["absent", "serving_default", "classify"])
def test_regress_on_a_signature_that_is_not_for_it(stub, signature):
    request = regression_pb2.RegressionRequest(
        model_spec={"name": "fmzoo", "signature_name": signature}, input={"example_list": {"examples": [{}]}}
    )
    assert capture_rpc_error(stub.Regress, request)[0] == Code.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("path", "change", "status", "message"),
    [
        ("x:predict", lambda row: {"instances": [row]}, 404, "not found"),
        ("/versions/2:predict", lambda row: {"instances": [row]}, 404, "not found"),
        ("/labels/stable:predict", lambda row: {"instances": [row]}, 400, "version label"),
        (":guess", lambda row: {}, 404, "Not Found"),
        (":predict", lambda row: b"{", 400, "not valid JSON"),
        (":predict", lambda row: [row], 400, "JSON object"),
        (":predict", lambda row: {"instances": []}, 400, "at least one row"),
        (":predict", lambda row: {"instances": [row], "inputs": {}}, 400, "either"),
        (":predict", lambda row: {"instances": [row], "signature_name": "x"}, 400, "no signature 'x'"),
        (":predict", lambda row: {"instances": [row], "signature_name": 1}, 400, "must be a string"),
        (":predict", lambda row: {"instances": [row, {"item": "a"}]}, 400, "same inputs"),
        (":predict", lambda row: {"instances": [{"item": "a"}]}, 400, "lacks the inputs"),
        (":predict", lambda row: {"instances": [row | {"click": "no"}]}, 400, "no inputs 'click'"),
        (":predict", lambda row: {"instances": [row | {"age": "30"}]}, 400, "'age' must hold numbers"),
        (":predict", lambda row: {"instances": [row | {"age": None}]}, 400, "'age' must hold numbers"),
        (":predict", lambda row: {"instances": [row | {"code": 7}]}, 400, "'code' must hold strings"),
        (":predict", lambda row: {"instances": [row | {"code": "\ud800"}]}, 400, "'code' must hold strings"),
        (
            ":predict",
            lambda row: {"inputs": {k: [v] for k, v in row.items()} | {"age": [1, 2]}},
            400,
            "same shape",
        ),
        (":classify", lambda row: {"signature_name": "classify", "examples": [{"age": "old"}]}, 400, "age"),
        (
            ":classify",
            lambda row: {"signature_name": "classify", "examples": [{"age": None}]},
            400,
            "'examples'",
        ),
        (":classify", lambda row: {"signature_name": "classify", "examples": [{"x": [1.5, 2]}]}, 400, "one type"),
        (":classify", lambda row: {"examples": [{}]}, 400, "the model has 'classify'"),
    ],
)
def test_a_bad_rest_request_gets_an_error_in_json(ports, frame, path, change, status, message):
    actual, body = send_rest_request(ports, path, change(frame.to_dict("records")[0]))
    assert actual == status
    assert message in body["error"]


def test_an_oversized_rest_request_is_rejected_before_its_body_is_sent(ports):
    connection = http.client.HTTPConnection("127.0.0.1", ports.rest, timeout=30)
    connection.request("POST", "/v1/models/fmzoo:predict", headers={"Content-Length": MAX_REQUEST_BYTES + 1})
    assert connection.getresponse().status == 413
    connection.close()


@pytest.mark.parametrize("which", ["port", "rest_port"])
def test_a_port_in_use_is_rejected(clicks, ports, which, monkeypatch):
    monkeypatch.setattr(server, "ModelWatcher", Mock())  # Loading the model takes seconds.
    used_port = {which: ports.grpc if which == "port" else ports.rest}
    with pytest.raises(fmzoo.InputError, match="cannot listen"), serve(clicks.out, **used_port):
        pass


def test_the_client_converts_and_splits_a_frame(ports, model, monkeypatch):
    monkeypatch.setattr(signature_caller, "TARGET_REQUEST_BYTES", 5000)
    frame = make_click_frame(1000, seed=3).astype({"age": str, "code": "category"})
    with Client(f"127.0.0.1:{ports.grpc}") as client:
        np.testing.assert_allclose(client.predict(frame), model.predict(frame), atol=1e-5)
        assert client.predict(frame[:0]).shape == (0,)
        with pytest.raises(fmzoo.InputError, match="no column 'age'"):
            client.predict(frame.drop(columns="age"))
    with Client(f"127.0.0.1:{ports.grpc}", timeout=1e-6) as client:
        assert capture_rpc_error(client.predict, frame)[0] == Code.DEADLINE_EXCEEDED
