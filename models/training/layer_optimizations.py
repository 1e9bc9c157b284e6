"""Mixed precision and fused batch normalization, applied to a model's layers only while a training step is traced."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import keras
import tensorflow as tf

from fmzoo.models.keras_compat import find_layers, patch_layer_method
from fmzoo.models.layers import MLP


def find_batch_norm_layers(model: keras.Layer) -> list[keras.layers.BatchNormalization]:
    """Returns the batch normalization layers of `model`, at any depth."""
    return find_layers(model, keras.layers.BatchNormalization)


@contextmanager
def use_bfloat16(model: keras.Model) -> Iterator[None]:
    """Computes the `Dense` layers of several units, and each `MLP`'s activations, in bfloat16. Weights stay float32."""
    layers = [layer for layer in find_layers(model, keras.layers.Dense) if layer.units > 1]
    layers += [layer for mlp in find_layers(model, MLP) for layer in find_layers(mlp, keras.layers.Activation)]
    with ExitStack() as stack:
        for layer in layers:
            stack.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
            layer.dtype_policy = "mixed_bfloat16"
        yield


@contextmanager
def use_fused_batch_norm(model: keras.Model) -> Iterator[None]:
    """Runs each `MLP`'s batch normalization in one kernel instead of about twelve. Moving averages are not updated."""

    def call_fused(layer: keras.layers.BatchNormalization, inputs: tf.Tensor, **_: object) -> tf.Tensor:
        image = tf.reshape(inputs, (1, -1, 1, inputs.shape[1]))  # The kernel takes NHWC.
        outputs = tf.compat.v1.nn.fused_batch_norm(image, layer.gamma.value, layer.beta.value, epsilon=layer.epsilon)[0]
        return tf.reshape(outputs, (-1, inputs.shape[1]))

    layers = [layer for mlp in find_layers(model, MLP) for layer in find_batch_norm_layers(mlp) if layer.trainable]
    with patch_layer_method(layers, "call", call_fused):
        yield
