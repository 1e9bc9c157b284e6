"""TF Serving's methods and request validation, independent of the transport, which is gRPC or REST."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf
from grpc import StatusCode
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2, input_pb2
from tensorflow_serving.apis.model_pb2 import ModelSpec

from fmzoo.core.errors import InputError, format_list, quote_value
from fmzoo.serving import format_1, signature_names
from fmzoo.serving.server.request_record import Arrays, Inputs, RequestError, RequestRecord, SignatureRun
from fmzoo.serving.server.served_model import ServedModel
from fmzoo.serving.server.watcher import ModelVersions
from fmzoo.serving.signature_names import MAX_REQUEST_ROWS
from fmzoo.serving.tensors import DecodingRequired, SerializedTensor, get_shape

MAX_REQUEST_BYTES = 64 * 2**20


class Service:
    """Runs one request on `models`, by name, and describes it in `record`.

    A `spec` is TF Serving's `ModelSpec` message. A resolved one names the version and the signature that ran. Every
    method raises `RequestError` for an invalid request.
    """

    def __init__(self, models: Mapping[str, ModelVersions], record: RequestRecord) -> None:
        self.models, self.record = models, record

    def predict(self, spec: ModelSpec, parse_inputs: Callable[[Any], Inputs]) -> tuple[ModelSpec, Arrays]:
        """Runs a signature, and returns the resolved spec and the outputs.

        Args:
            spec: The requested model, version and signature.
            parse_inputs: Given that signature's `SignatureDef`, validates the request and returns its inputs.

        Raises:
            DecodingRequired: If the call must be repeated with inputs that are all arrays.
        """
        model, resolved_spec = self._resolve_spec(spec, StatusCode.FAILED_PRECONDITION)
        signature_name = resolved_spec.signature_name
        return resolved_spec, self._run_signature(model, signature_name, parse_inputs(model.signatures[signature_name]))

    def run_on_examples(
        self, spec: ModelSpec, method_name: str, request_input: input_pb2.Input
    ) -> tuple[ModelSpec, Arrays]:
        """Runs Classify or Regress, by `method_name`, on `request_input`. Returns the resolved spec and the outputs."""
        model, resolved_spec = self._resolve_spec(spec, StatusCode.INVALID_ARGUMENT)
        signature_def = model.signatures[resolved_spec.signature_name]
        if signature_def.method_name != method_name:
            valid_names = [name for name, other in model.signatures.items() if other.method_name == method_name]
            raise RequestError(
                f"Expected a signature whose method is {method_name}; "
                f"the model has {format_list(valid_names) or 'none'}."
            )
        context = request_input.example_list_with_context.context.SerializeToString()
        examples = [*request_input.example_list.examples, *request_input.example_list_with_context.examples]
        if not examples:
            raise RequestError("Input is empty.")
        if len(context) * len(examples) > MAX_REQUEST_BYTES:
            raise RequestError(f"With their context, the examples may have at most {MAX_REQUEST_BYTES:,} bytes.")
        # The concatenation of two serialized messages parses as their merge.
        serialized = np.array([context + example.SerializeToString() for example in examples], object)
        validate_input_shapes({"inputs": serialized.shape}, signature_def)
        return resolved_spec, self._run_signature(model, resolved_spec.signature_name, {"inputs": serialized})

    def get_model_metadata(self, spec: ModelSpec) -> get_model_metadata_pb2.GetModelMetadataResponse:
        """Returns all the `SignatureDef`s of the version that `spec` names."""
        model = self._resolve_version(spec)
        resolved_spec = ModelSpec(name=spec.name, version={"value": model.version})
        response = get_model_metadata_pb2.GetModelMetadataResponse(model_spec=resolved_spec)
        response.metadata["signature_def"].Pack(get_model_metadata_pb2.SignatureDefMap(signature_def=model.signatures))
        return response

    def get_model_status(self, spec: ModelSpec) -> get_model_status_pb2.GetModelStatusResponse:
        """Returns the state of the version number in `spec`, or of all. As in TF Serving, a label is ignored."""
        versions = self._resolve_model(spec)
        states: dict[int, dict[str, Any]] = {
            version: {"state": "END", "status": {"error_code": "UNKNOWN", "error_message": message}}
            for version, message in versions.failures.items()
        }
        states |= {version: {"state": "AVAILABLE", "status": {}} for version in versions.loaded}
        requested_versions = [spec.version.value] if spec.HasField("version") else sorted(states, reverse=True)
        if requested_versions[0] not in states:
            raise _build_version_error(versions)
        statuses = [{"version": version, **states[version]} for version in requested_versions]
        return get_model_status_pb2.GetModelStatusResponse(model_version_status=statuses)

    def _resolve_model(self, spec: ModelSpec) -> ModelVersions:
        if not spec.name:
            raise RequestError("Missing model name.")
        if spec.name not in self.models:
            message = f"Servable not found: this server has the models {format_list(self.models)}."
            raise RequestError(message, StatusCode.NOT_FOUND)
        self.record.model = spec.name
        return self.models[spec.name]

    def _resolve_version(self, spec: ModelSpec) -> ServedModel:
        """Returns the version that `spec` names by number or by label, or else the latest loaded one."""
        versions = self._resolve_model(spec)
        version = spec.version.value if spec.HasField("version") else max(versions.loaded)
        if spec.version_label:
            if spec.version_label not in versions.config.labels:
                raise RequestError(f"Unrecognized servable version label: {quote_value(spec.version_label)}.")
            version = versions.config.labels[spec.version_label]
        if version not in versions.loaded:
            raise _build_version_error(versions)
        self.record.version = str(version)
        return versions.loaded[version]

    def _resolve_spec(self, spec: ModelSpec, unknown_signature_code: StatusCode) -> tuple[ServedModel, ModelSpec]:
        """Returns the version that `spec` names, and the resolved spec."""
        model, signature_name = self._resolve_version(spec), spec.signature_name or signature_names.DEFAULT
        if signature_name not in model.signatures or signature_name.startswith("__"):
            raise RequestError(f"The model has no signature {quote_value(signature_name)}.", unknown_signature_code)
        self.record.signature = signature_name
        return model, ModelSpec(name=spec.name, version={"value": model.version}, signature_name=signature_name)

    def _run_signature(self, model: ServedModel, signature_name: str, inputs: Inputs) -> Arrays:
        """Runs the model and records the run. The model's rejection of `inputs` becomes a `RequestError`."""
        try:
            format_1.validate_request_size(model.metadata, signature_name, inputs)
            outputs = model.run(inputs, signature_name)
        except InputError as error:
            raise RequestError(str(error)) from None
        except (tf.errors.InvalidArgumentError, tf.errors.DataLossError) as error:
            if any(isinstance(values, SerializedTensor) for values in inputs.values()):
                raise DecodingRequired from None
            # The last lines give the cause, and the others its location in the graph.
            lines = [line.strip() for line in error.message.splitlines() if line.strip() and "[[" not in line]
            raise RequestError(" ".join(lines[-2:])[-500:]) from None
        self.record.runs.append(SignatureRun(model, signature_name, inputs, outputs))
        return outputs


# Given a request's protocol and method, opens its `Service`. The request is monitored until the context exits.
ServiceFactory = Callable[[str, str], AbstractContextManager[Service]]


def validate_input_names(inputs: Mapping[str, Any], signature_def: Any) -> None:
    """Raises `RequestError` if `inputs` lacks an input of `signature_def` that has no default, or has an extra one."""
    if missing_names := sorted(set(signature_def.inputs) - set(inputs) - set(signature_def.defaults)):
        raise RequestError(f"The request lacks the inputs {format_list(missing_names)}.")
    if extra_names := sorted(set(inputs) - set(signature_def.inputs)):
        raise RequestError(f"The model has no inputs {format_list(extra_names)}.")


def validate_input_shapes(shapes: Mapping[str, tuple[int, ...]], signature_def: Any) -> None:
    """Raises `RequestError` unless `shapes` have the ranks in `signature_def`, agree, and fit `MAX_REQUEST_ROWS`."""
    request_shape = max(shapes.values(), key=len)
    for name, shape in shapes.items():
        rank = len(get_shape(signature_def.inputs[name]))
        if len(shape) != rank or shape != request_shape[:rank]:
            expected = "(batch,)" if rank == 1 else "(batch, n)"
            raise RequestError(
                f"The input {quote_value(name)} must be {expected}, in the same shape as the others, not {shape}."
            )
    if min(request_shape) < 0 or max(*request_shape, math.prod(request_shape)) > MAX_REQUEST_ROWS:
        raise RequestError(f"A request may have at most {MAX_REQUEST_ROWS:,} rows.")


def _build_version_error(versions: ModelVersions) -> RequestError:
    numbers = ", ".join(map(str, sorted(versions.loaded)))
    message = f"Servable not found: this server has version {numbers} of the model {versions.config.name!r}."
    return RequestError(message, StatusCode.NOT_FOUND)
