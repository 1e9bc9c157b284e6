"""Tests of the wrappers around private Keras names. They run on any back end."""

import re
import runpy
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from keras import ops

from fmzoo.models import MLP, keras_compat
from fmzoo.models.keras_compat import find_layers, get_source_call, override_batch_norm_moments


def test_find_layers_includes_nested_layers():
    model = keras.Sequential([keras.Input((3,)), MLP([4, 5]), keras.layers.Dense(2)])
    assert sorted(layer.units for layer in find_layers(model, keras.layers.Dense)) == [1, 2, 4, 5]


def test_get_source_call_distinguishes_the_calls_of_a_shared_layer():
    layer, inputs = keras.layers.Dense(2), [keras.Input((3,)), keras.Input((3,))]
    for expected_input, output in [(tensor, layer(tensor)) for tensor in inputs]:
        source_layer, [source_input] = get_source_call(output)
        assert source_layer is layer
        assert source_input is expected_input


def test_batch_norm_moments_are_overridden_only_inside_the_context():
    layer, inputs = keras.layers.BatchNormalization(epsilon=0), np.array([[1.0], [3.0]], "float32")

    def compute_moments(patched_layer, inputs, mask):
        assert patched_layer is layer
        return ops.zeros((1,)), ops.full((1,), 4.0)

    with override_batch_norm_moments([layer], compute_moments):
        np.testing.assert_allclose(ops.convert_to_numpy(layer(inputs, training=True)), [[0.5], [1.5]], rtol=1e-5)
    np.testing.assert_allclose(ops.convert_to_numpy(layer(inputs, training=True)), [[-1], [1]], rtol=1e-5)


def assert_import_fails(name):
    with pytest.raises(ImportError, match=f"{re.escape(name)}.*{re.escape(keras.__version__)}"):
        runpy.run_path(keras_compat.__file__)


@pytest.mark.parametrize(
    ("layer_class", "name"), [(keras.Layer, "_flatten_layers"), (keras.layers.BatchNormalization, "_moments")]
)
def test_import_fails_without_a_private_method(layer_class, name, monkeypatch):
    monkeypatch.delattr(layer_class, name)
    assert_import_fails(name)


def test_import_fails_if_the_parameters_of_moments_change(monkeypatch):
    monkeypatch.setattr(keras.layers.BatchNormalization, "_moments", lambda self, inputs: None)
    assert_import_fails("_moments(inputs, mask)")


@pytest.mark.parametrize(
    ("tensor", "name"),
    [
        (SimpleNamespace(), "_keras_history"),
        (SimpleNamespace(_keras_history=(object(), 0, 0)), "_inbound_nodes"),
        (SimpleNamespace(_keras_history=(SimpleNamespace(_inbound_nodes=[object()]), 0, 0)), "input_tensors"),
    ],
)
def test_import_fails_without_a_private_graph_attribute(tensor, name, monkeypatch):
    monkeypatch.setattr(keras, "Input", lambda *args, **kwargs: tensor)
    assert_import_fails(name)
