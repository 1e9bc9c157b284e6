"""TF Serving's gRPC methods, as translations between their messages and the calls of a `Service`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf
from grpc import StatusCode
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    inference_pb2,
    predict_pb2,
    regression_pb2,
)
from tensorflow_serving.apis.model_pb2 import ModelSpec

from fmzoo.core.errors import quote_value
from fmzoo.serving import signature_names
from fmzoo.serving.server.predict_request import LazyPredictRequest, parse_inputs
from fmzoo.serving.server.request_record import RequestError
from fmzoo.serving.server.service import Service
from fmzoo.serving.tensors import DecodingRequired, to_proto


class Method(NamedTuple):
    """A gRPC method: the function that returns its response, and the class of its request."""

    handle: Callable[[Service, Any], Any]
    request_class: Any


def _handle_predict(service: Service, request: Any) -> Any:
    """The graph decodes the tensors; if that is not enough, the call is retried with arrays."""
    spec = ModelSpec.FromString(request.model_spec)
    try:
        resolved_spec, outputs = service.predict(spec, partial(parse_inputs, request, defer_decoding=True))
    except DecodingRequired:
        resolved_spec, outputs = service.predict(spec, partial(parse_inputs, request, defer_decoding=False))
    tensors = {name: to_proto(outputs[name]) for name in request.output_filter or outputs}
    return predict_pb2.PredictResponse(model_spec=resolved_spec, outputs=tensors)


def _handle_classify(service: Service, request: Any) -> Any:
    resolved_spec, outputs = service.run_on_examples(
        request.model_spec, tf.saved_model.CLASSIFY_METHOD_NAME, request.input
    )
    results = []
    for labels, scores in zip(outputs["classes"], outputs["scores"].tolist(), strict=True):
        classes = [{"label": label.decode(), "score": score} for label, score in zip(labels, scores, strict=True)]
        results.append({"classes": classes})
    return classification_pb2.ClassificationResponse(model_spec=resolved_spec, result={"classifications": results})


def _handle_regress(service: Service, request: Any) -> Any:
    resolved_spec, outputs = service.run_on_examples(
        request.model_spec, tf.saved_model.REGRESS_METHOD_NAME, request.input
    )
    results = [{"value": value} for value in outputs["outputs"].tolist()]
    return regression_pb2.RegressionResponse(model_spec=resolved_spec, result={"regressions": results})


def _handle_multi_inference(service: Service, request: Any) -> Any:
    """Runs each task as a Classify or a Regress request. As in TF Serving, the first task selects the version."""
    specs = [task.model_spec for task in request.tasks]
    if len({spec.name for spec in specs}) != 1:
        raise RequestError("The request must have at least one task, and all must name the same model.")
    if len({spec.signature_name or signature_names.DEFAULT for spec in specs}) < len(specs):
        raise RequestError("Each task must name a different signature.")
    response = inference_pb2.MultiInferenceResponse()
    for task in request.tasks:
        if task.method_name not in TASK_METHODS:
            raise RequestError(
                f"A task cannot have the method {quote_value(task.method_name)}.", StatusCode.UNIMPLEMENTED
            )
        method, result_field = TASK_METHODS[task.method_name]
        task_request = method.request_class(model_spec=specs[0], input=request.input)
        task_request.model_spec.signature_name = task.model_spec.signature_name
        task_response = method.handle(service, task_request)
        response.results.add(model_spec=task_response.model_spec, **{result_field: task_response.result})
    return response


def _handle_metadata(service: Service, request: Any) -> Any:
    if set(request.metadata_field) != {"signature_def"}:
        raise RequestError("The request must ask for the metadata field 'signature_def', and no other.")
    return service.get_model_metadata(request.model_spec)


def _handle_status(service: Service, request: Any) -> Any:
    return service.get_model_status(request.model_spec)


CLASSIFY = Method(_handle_classify, classification_pb2.ClassificationRequest)
REGRESS = Method(_handle_regress, regression_pb2.RegressionRequest)
# For each `method_name` of a MultiInference task, its method and its field of `InferenceResult`.
TASK_METHODS = {
    tf.saved_model.CLASSIFY_METHOD_NAME: (CLASSIFY, "classification_result"),
    tf.saved_model.REGRESS_METHOD_NAME: (REGRESS, "regression_result"),
}
METHODS_BY_SERVICE = {
    "tensorflow.serving.PredictionService": {
        "Predict": Method(_handle_predict, LazyPredictRequest),
        "Classify": CLASSIFY,
        "Regress": REGRESS,
        "MultiInference": Method(_handle_multi_inference, inference_pb2.MultiInferenceRequest),
        "GetModelMetadata": Method(_handle_metadata, get_model_metadata_pb2.GetModelMetadataRequest),
    },
    "tensorflow.serving.ModelService": {
        "GetModelStatus": Method(_handle_status, get_model_status_pb2.GetModelStatusRequest),
    },
}
