"""What the server records about a request, and the error with which it rejects one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from grpc import StatusCode

from fmzoo.serving.server.served_model import ServedModel

REQUEST_LABELS = ("model", "version", "signature", "method", "protocol")

Arrays = dict[str, np.ndarray]
Inputs = Mapping[str, Any]  # Arrays or `SerializedTensor`s.


class RequestError(Exception):
    """A failed request. The client receives `message`, with the gRPC status `code` or its HTTP equivalent."""

    def __init__(self, message: str, code: StatusCode = StatusCode.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.code = code


class SignatureRun(NamedTuple):
    """A successful run of a signature."""

    model: ServedModel
    signature_name: str
    inputs: Inputs
    outputs: Arrays


@dataclass
class RequestRecord:
    """Filled in while a request is handled. A name is set only once the server has found it, so none is arbitrary.

    Attributes:
        protocol: "grpc" or "rest".
        method: The name of the gRPC method, or of the one that a REST endpoint corresponds to.
        model: The model's name.
        version: The version's number.
        signature: The signature's name; in MultiInference, that of the last task.
        size_bytes: The size of the request's message or body.
        runs: The signatures that ran.
    """

    protocol: str
    method: str
    model: str = ""
    version: str = ""
    signature: str = ""
    size_bytes: int = 0
    runs: list[SignatureRun] = field(default_factory=list)

    @property
    def labels(self) -> dict[str, str]:
        """The names that identify the request in metrics and in the log."""
        return {name: getattr(self, name) for name in REQUEST_LABELS}
