"""`Client`: requests predictions and recommendations from TF Serving or `fmzoo serve`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import get_model_metadata_pb2, predict_pb2, prediction_service_pb2_grpc

from fmzoo.core.config import ReadingConfig
from fmzoo.core.schema import Column, FeatureSchema
from fmzoo.core.tasks import DEFAULT_TOP
from fmzoo.serving import signature_names
from fmzoo.serving.metadata import parse_schema
from fmzoo.serving.signature_caller import Arrays, Keys, Predictions, SignatureCaller
from fmzoo.serving.tensors import to_proto
from fmzoo.tables.sources import Sources, TableReader
from fmzoo.tables.table import Table

if TYPE_CHECKING:
    import pandas as pd


class Client(SignatureCaller):
    """A gRPC client that uses only TF Serving's protocol. As a context manager, it closes its channel on exit.

    Args:
        address: The server's host and gRPC port, such as "localhost:8500".
        name: The model's name on the server.
        timeout: The deadline of each request, in seconds.
        credentials: The channel credentials for a server that uses TLS.
    """

    def __init__(
        self,
        address: str,
        *,
        name: str = "fmzoo",
        timeout: float = 30,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        self.name, self.timeout = name, timeout
        # A proxy from the environment cannot reach this machine's loopback interface.
        options = [("grpc.enable_http_proxy", 0)] if address.startswith(("localhost:", "127.0.0.1:")) else []
        self._channel = (
            grpc.secure_channel(address, credentials, options)
            if credentials
            else grpc.insecure_channel(address, options)
        )
        self._stub = prediction_service_pb2_grpc.PredictionServiceStub(self._channel)

    def predict(self, data: Sources) -> Predictions:
        """Returns what `Model.predict` does for `data`, a DataFrame or files.

        A large table is split into several requests. Columns that the model does not use are not sent.

        Raises:
            InputError: If `data` lacks one of the model's columns, or has an invalid value.
            grpc.RpcError: If a request fails.
        """
        return self._predict_rows(data, signature_names.DEFAULT)

    def recommend(self, users: Keys, *, top: int = DEFAULT_TOP, label: str | None = None) -> "pd.DataFrame":
        """Returns the `top` items of the served catalog for each of `users`, up to 100.

        Args:
            users: A list of keys, or a table with the user's key and any context columns.
            top: The number of items for each user.
            label: The one of several labels to rank by; by default, the first.

        Returns:
            A row for each recommendation: the user's key, `rank`, the item's key and `prediction`.
        """
        return self._collect_lists(signature_names.RECOMMEND, users, top, label)

    def close(self) -> None:
        """Closes the gRPC channel."""
        self._channel.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _get_schema(self) -> FeatureSchema:
        """Requests the served version's schema. It is not cached, because a newer version may take other columns."""
        [schema_json] = self._run_signature({"inputs": np.array([b""], object)}, signature_names.SCHEMA)["declaration"]
        return parse_schema(schema_json, f"the model {self.name!r}")

    def _list_inputs(self, signature_name: str) -> list[str] | None:
        request = get_model_metadata_pb2.GetModelMetadataRequest(
            model_spec={"name": self.name}, metadata_field=["signature_def"]
        )
        signatures = get_model_metadata_pb2.SignatureDefMap()
        self._stub.GetModelMetadata(request, self.timeout).metadata["signature_def"].Unpack(signatures)
        signature_def = signatures.signature_def.get(signature_name)
        return sorted(signature_def.inputs) if signature_def else None

    def _run_signature(self, inputs: Arrays, signature_name: str) -> Arrays:
        request = predict_pb2.PredictRequest(
            model_spec={"name": self.name, "signature_name": signature_name},
            inputs={name: to_proto(array) for name, array in inputs.items()},
        )
        return {
            name: tf.make_ndarray(tensor) for name, tensor in self._stub.Predict(request, self.timeout).outputs.items()
        }

    def _open_table(self, data: Sources, columns: Sequence[Column], schema: FeatureSchema) -> Table:
        reader = TableReader(ReadingConfig(decimal=schema.decimal), input_columns=[column.name for column in columns])
        return reader.open_concatenated(data)
