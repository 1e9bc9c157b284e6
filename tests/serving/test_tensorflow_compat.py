"""The private TensorFlow names behave as the export and the warm start expect."""

import runpy
import sys

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.function.polymorphism import function_type

from fmzoo.serving import tensorflow_compat
from fmzoo.serving.tensorflow_compat import InitializerResource, read_saved_weights, sanitize_argument_name


def test_read_saved_weights_yields_weights_in_order(tmp_path):
    expected = [np.full((2, index + 1), index, np.float32) for index in range(12)]  # "10" sorts before "2".
    root = tf.Module()
    root.weights = [tf.Variable(weight) for weight in expected]
    tf.saved_model.save(root, str(tmp_path))

    np.testing.assert_equal(list(read_saved_weights(tmp_path, len(expected))), expected)


def test_sanitize_argument_name_replaces_invalid_characters():
    assert sanitize_argument_name("user id") == "user_id"


def test_initializer_runs_on_load(tmp_path):
    class FailingResource(InitializerResource):
        def build_initializer(self):
            return tf.raw_ops.Assert(condition=False, data=["initializer ran"])

    root = tf.Module()
    root.resource = FailingResource("failing")
    tf.saved_model.save(root, str(tmp_path))

    with pytest.raises(tf.errors.InvalidArgumentError, match="initializer ran"):
        tf.saved_model.load(str(tmp_path))


def assert_import_reports(missing_name):
    with pytest.raises(ImportError, match=missing_name) as error:
        runpy.run_path(tensorflow_compat.__file__)
    assert tf.__version__ in str(error.value)


def test_import_reports_missing_function(monkeypatch):
    monkeypatch.delattr(function_type, "sanitize_arg_name")
    assert_import_reports("sanitize_arg_name")


def test_import_reports_missing_module(monkeypatch):
    monkeypatch.setitem(sys.modules, function_type.__name__, None)
    assert_import_reports(function_type.__name__)


@pytest.mark.parametrize("hook", ["_create_resource", "_initialize"])
def test_import_reports_missing_resource_hook(monkeypatch, hook):
    for base_class in tf.saved_model.experimental.TrackableResource.__mro__:
        if hook in vars(base_class):
            monkeypatch.delattr(base_class, hook)
    assert_import_reports(hook)
