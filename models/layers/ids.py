"""Rejects ids that are not integers, which a cast would silently truncate."""

from typing import Any

import keras
import numpy as np
from keras import ops

from fmzoo.models.layers.shapes import Tensor


def validate_integer_ids(ids: Any) -> None:
    """Raises a ValueError if a list, array, DataFrame or eager tensor of `ids` has a non-integer value.

    Datasets and traced tensors are skipped, because their values are not available yet.
    """
    if not (isinstance(ids, list) or hasattr(ids, "shape")):  # A dataset, which must not be consumed here.
        return
    try:
        values = ops.convert_to_numpy(ids) if ops.is_tensor(ids) else np.asarray(ids)
    except (NotImplementedError, RuntimeError, TypeError, ValueError):  # A traced tensor; each back end differs.
        return
    if values.dtype.kind == "f" and (fractions := values[values != np.round(values)]).size:
        raise ValueError(
            f"Expected integer ids, but received {fractions[0]:g}. Bucketize a numeric column, "
            "or pass it as the value of an entry (`values`)."
        )


def mask_fractional_ids(ids: Tensor, outputs: Tensor) -> Tensor:
    """Returns `outputs` with NaN in each row where `ids` has a non-integer, since compiled functions cannot raise."""
    if not keras.backend.is_float_dtype(ids.dtype):
        return outputs
    is_integer = ops.all(ops.equal(ids, ops.round(ids)), axis=1)
    return ops.where(ops.reshape(is_integer, (-1,) + (1,) * (len(outputs.shape) - 1)), outputs, float("nan"))
