"""TF Serving's REST endpoints, as translations between JSON and the calls of a `Service`."""

import base64
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from google.protobuf.json_format import MessageToDict
from tensorflow_serving.apis import input_pb2
from tensorflow_serving.apis.model_pb2 import ModelSpec

from fmzoo.core.errors import quote_value
from fmzoo.serving.server.request_record import Arrays, RequestError
from fmzoo.serving.server.service import Service, validate_input_names, validate_input_shapes
from fmzoo.serving.tensors import get_numpy_dtype

MODEL_ROUTES = [
    r"/v1/models/{name:[^/:]+}" + suffix for suffix in ("", r"/versions/{version:\d{1,18}}", r"/labels/{label:[^/:]+}")
]
FEATURE_LIST_FIELDS = {bytes: "bytes_list", int: "int64_list", float: "float_list"}

Json = dict[str, Any]


class Endpoint(NamedTuple):
    """A REST endpoint.

    Attributes:
        suffix: What follows one of `MODEL_ROUTES` in its URL.
        method_name: The name of the corresponding gRPC method.
        handle: Returns the response for the spec and the body.
        has_body: Whether it is a POST request, and not a GET request.
    """

    suffix: str
    method_name: str
    handle: Callable[[Service, ModelSpec, Json], Json]
    has_body: bool = True


def call_endpoint(endpoint: Endpoint, service: Service, path_parameters: Mapping[str, str], content: bytes) -> str:
    """Returns the JSON response of `endpoint` for the route's `path_parameters` and the request's body, `content`."""
    body = _parse_body(content) if endpoint.has_body else {}
    return json.dumps(endpoint.handle(service, _build_model_spec(path_parameters, body), body), default=bytes.decode)


def _handle_status(service: Service, spec: ModelSpec, _: Json) -> Json:
    return _to_json(service.get_model_status(spec))


def _handle_metadata(service: Service, spec: ModelSpec, _: Json) -> Json:
    response = _to_json(service.get_model_metadata(spec))
    del response["metadata"]["signature_def"]["@type"]
    return response


def _handle_predict(service: Service, spec: ModelSpec, body: Json) -> Json:
    """Responds in the request's format: rows for `instances`, and columns for `inputs`."""
    is_row_format = "instances" in body
    if is_row_format == ("inputs" in body):
        raise RequestError("The request must have either 'instances' or 'inputs'.")

    def parse_inputs(signature_def: Any) -> Arrays:
        inputs = _transpose_instances(body["instances"]) if is_row_format else body["inputs"]
        columns = inputs if isinstance(inputs, dict) else {min(signature_def.inputs): inputs}
        if not is_row_format:  # TF Serving ignores an extra column in this format alone.
            columns = {name: values for name, values in columns.items() if name in signature_def.inputs}
        validate_input_names(columns, signature_def)
        arrays = {
            name: _to_array(name, values, get_numpy_dtype(signature_def.inputs[name]))
            for name, values in columns.items()
        }
        validate_input_shapes({name: array.shape for name, array in arrays.items()}, signature_def)
        return arrays

    outputs = {name: array.tolist() for name, array in service.predict(spec, parse_inputs)[1].items()}
    if len(outputs) == 1:  # As in TF Serving, a single output is not named.
        return {"predictions" if is_row_format else "outputs": outputs.popitem()[1]}
    if not is_row_format:
        return {"outputs": outputs}
    return {"predictions": [dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)]}


def _handle_classify(service: Service, spec: ModelSpec, body: Json) -> Json:
    _, outputs = service.run_on_examples(spec, tf.saved_model.CLASSIFY_METHOD_NAME, _parse_examples(body))
    return {"results": np.stack([outputs["classes"], outputs["scores"].astype(object)], axis=-1).tolist()}


def _handle_regress(service: Service, spec: ModelSpec, body: Json) -> Json:
    _, outputs = service.run_on_examples(spec, tf.saved_model.REGRESS_METHOD_NAME, _parse_examples(body))
    return {"results": outputs["outputs"].tolist()}


ENDPOINTS = [
    Endpoint("", "GetModelStatus", _handle_status, has_body=False),
    Endpoint("/metadata", "GetModelMetadata", _handle_metadata, has_body=False),
    Endpoint(":predict", "Predict", _handle_predict),
    Endpoint(":classify", "Classify", _handle_classify),
    Endpoint(":regress", "Regress", _handle_regress),
]


def _parse_body(content: bytes) -> Json:
    """Parses a JSON object, in which each `{"b64": ...}` becomes bytes."""

    def decode_base64(value: Json) -> Any:
        is_base64 = value.keys() == {"b64"} and isinstance(value["b64"], str)
        return base64.b64decode(value["b64"], validate=True) if is_base64 else value

    try:
        body = json.loads(content, object_hook=decode_base64)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The request is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("The request must be a JSON object.")
    return body


def _build_model_spec(path_parameters: Mapping[str, str], body: Json) -> ModelSpec:
    """Combines the URL's model name and version with the body's `signature_name`."""
    version = {"value": int(path_parameters["version"])} if "version" in path_parameters else None
    try:
        return ModelSpec(
            name=path_parameters["name"],
            version=version,
            version_label=path_parameters.get("label"),
            signature_name=body.get("signature_name", ""),
        )
    except (TypeError, ValueError):
        raise RequestError("'signature_name' must be a string.") from None


def _transpose_instances(instances: Any) -> Any:
    """Converts a list of objects to columns by name. A list of other values, a single input, is returned unchanged."""
    if not isinstance(instances, list) or not instances:
        raise RequestError("'instances' must be a list with at least one row.")
    first_row = instances[0]
    if not isinstance(first_row, dict):
        return instances
    if not all(isinstance(row, dict) and row.keys() == first_row.keys() for row in instances):
        raise RequestError("Every instance must name the same inputs.")
    return {name: [row[name] for row in instances] for name in first_row}


def _to_array(name: str, values: Any, dtype: np.dtype) -> np.ndarray:
    """Converts the nested lists of the input `name` to an array, without coercing between strings and numbers."""
    allowed_types, type_description = ({str, bytes}, "strings") if dtype.hasobject else ({int, float}, "numbers")
    try:
        array = np.array(values, object)
        flat_values = array.ravel().tolist()
        if set(map(type, flat_values)) <= allowed_types:
            if not dtype.hasobject:
                return array.astype(dtype)
            "".join(value for value in flat_values if type(value) is str).encode()  # Fails on a lone surrogate.
            return array
    except (ValueError, OverflowError):
        pass
    raise RequestError(f"The input {quote_value(name)} must hold {type_description}, in lists of one length.")


def _parse_examples(body: Json) -> input_pb2.Input:
    """Converts the body's `examples`, and its optional `context`, to `tf.Example`s."""

    def build_feature(value: Any) -> tf.train.Feature:
        items = value if isinstance(value, list) else [value]
        items = [item.encode() if type(item) is str else int(item) if type(item) is bool else item for item in items]
        if not items:
            return tf.train.Feature()
        [item_type] = set(map(type, items))  # As in TF Serving, 2 is an integer even beside 1.5.
        return tf.train.Feature(**{FEATURE_LIST_FIELDS[item_type]: {"value": items}})

    def build_example(row: Json) -> Json:
        return {"features": {"feature": {name: build_feature(value) for name, value in row.items()}}}

    try:
        example_list = {
            "context": build_example(body.get("context", {})),
            "examples": [build_example(row) for row in body["examples"]],
        }
        return input_pb2.Input(example_list_with_context=example_list)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise RequestError(
            "'examples' must be a list of objects whose values are strings, numbers, Booleans or lists of one type."
        ) from None


def _to_json(message: Any) -> Json:
    # The second parameter, which prints the fields that have default values, has another name since protobuf 5.
    return MessageToDict(message, True, preserving_proto_field_name=True)
