"""Type aliases for Keras tensors and shapes, masking, and validation of the layers' arguments."""

from collections.abc import Iterable
from typing import Any

import keras
from keras import ops

Tensor = Any
Shape = tuple[int | None, ...]

RMS_EPSILON = 1e-12


def apply_mask(inputs: Tensor, mask: Tensor | None) -> Tensor:
    """Returns `inputs` with zeros where `mask`, which covers their leading axes, is false."""
    if mask is None:
        return inputs
    is_unmasked = ops.cast(mask, "bool")
    while len(is_unmasked.shape) < len(inputs.shape):
        is_unmasked = ops.expand_dims(is_unmasked, -1)
    return ops.where(is_unmasked, inputs, ops.zeros_like(inputs))


def normalize_rms(vectors: Tensor) -> Tensor:
    """Scales `vectors` to a root mean square of 1 along their last axis. Zeros stay zeros."""
    return vectors * compute_inverse_root(ops.mean(ops.square(vectors), axis=-1, keepdims=True))


def compute_inverse_root(mean_squares: Tensor) -> Tensor:
    """Returns `1 / sqrt(mean_squares)`, or 0 where they are 0. The epsilon would underflow in half precision."""
    inverse_roots = ops.rsqrt(ops.cast(mean_squares, "float32") + RMS_EPSILON)
    return ops.cast(ops.where(mean_squares > 0, inverse_roots, 0), mean_squares.dtype)


def validate_field_vectors(layer: keras.Layer, shape: Shape, *, is_static: bool = True) -> None:
    """Raises a ValueError unless `shape` is `(batch, fields, dim)`, and sets `layer.input_spec` for later calls.

    If `is_static`, `fields` and `dim` must be known and the same in every call. Otherwise only the rank is checked.
    """
    expectation = f"{type(layer).__name__} expects field embeddings of shape (batch, fields, dim)"
    if len(shape) != 3 or keras.tree.is_nested(shape[0]):
        raise ValueError(f"{expectation}, but received {tuple(shape)}.")
    if is_static and None in shape[1:]:
        raise ValueError(f"{expectation} with static `fields` and `dim`, but received {tuple(shape)}.")
    layer.input_spec = keras.InputSpec(ndim=3, axes={1: shape[1], 2: shape[2]} if is_static else None)


def validate_feature_shape(layer: keras.Layer, shape: Shape) -> None:
    """Raises a ValueError unless `shape` is `(batch, ...)` with static sizes, and sets `layer.input_spec` to it."""
    if len(shape) < 2 or keras.tree.is_nested(shape[0]) or None in shape[1:]:
        raise ValueError(
            f"{type(layer).__name__} expects a shape (batch, ...) with static sizes, but received {tuple(shape)}."
        )
    layer.input_spec = keras.InputSpec(ndim=len(shape), axes=dict(enumerate(shape[1:], 1)))


def validate_field_indices(layer: keras.Layer, indices: Iterable[int], shape: Shape) -> None:
    """Raises a ValueError if one of `indices` is outside the field axis of `shape`."""
    for index in indices:
        if index not in range(shape[1] or 0):
            raise ValueError(
                f"{type(layer).__name__} expects field indices in [0, {shape[1]}) for an input of shape "
                f"{tuple(shape)}, but received {index}."
            )


def validate_positive(name: str, *numbers: int) -> None:
    """Raises a ValueError that names the parameter `name` if one of `numbers` is below 1."""
    if any(number < 1 for number in numbers):
        raise ValueError(f"`{name}` must be at least 1, but received {min(numbers)}.")
