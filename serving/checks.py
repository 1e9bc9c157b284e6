"""The checks that are part of the SavedModel's graph, so that they also run under TF Serving."""

from collections.abc import Mapping
from pathlib import Path

import tensorflow as tf

from fmzoo.serving.signature_names import MAX_REQUEST_ROWS
from fmzoo.serving.tensorflow_compat import InitializerResource
from fmzoo.transform.ops import build_assertion


class AssetCheck(InitializerResource):
    """Makes loading fail if the asset's fingerprint differs from that of the file `path` at export time.

    Attributes:
        asset: The file as an asset. The object that tracks the check must track it too, as a resource tracks nothing.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path.name}_check")
        self.asset = tf.saved_model.Asset(str(path))
        self._expected_fingerprint, self._file_name = self._compute_fingerprint().numpy(), path.name

    def build_initializer(self) -> tf.Operation:
        """Returns the assertion that the asset is unchanged."""
        is_intact = self._compute_fingerprint() == self._expected_fingerprint
        return build_assertion(is_intact, f"assets/{self._file_name} is corrupt.")

    def _compute_fingerprint(self) -> tf.Tensor:
        return tf.fingerprint(tf.io.read_file(self.asset)[None])


def assert_input_shapes(inputs: Mapping[str, tf.Tensor], max_rows: int = MAX_REQUEST_ROWS) -> dict[str, tf.Tensor]:
    """Returns `inputs`, with a control dependency on assertions about their shapes.

    Each must be `(batch,)` or `(batch, n)`, with the same `batch` and `n`, and `batch * n` must not exceed `max_rows`.
    """
    tensors = list(inputs.values())
    shapes, ranks = [tf.shape(tensor, tf.int64) for tensor in tensors], [tensor.shape.rank for tensor in tensors]
    request_shape = shapes[ranks.index(max(ranks))]
    expected_sizes = tf.gather(request_shape, [axis for rank in ranks for axis in range(rank)])
    conditions = {
        "The inputs must have the same number of rows, and of candidates.": tf.concat(shapes, 0) == expected_sizes,
        f"A request may have at most {max_rows:,} rows.": tf.reduce_prod(tf.maximum(request_shape, 1)) <= max_rows,
    }
    assertions = [build_assertion(condition, message) for message, condition in conditions.items()]
    with tf.control_dependencies(assertions):
        return dict(zip(inputs, tf.identity_n(tensors), strict=True))
