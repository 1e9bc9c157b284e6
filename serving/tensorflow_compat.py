"""Every use of a private TensorFlow name. Importing this module fails if the installed TensorFlow lacks one."""

import pkgutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

# How a checkpoint names the elements of a list such as `root.weights`, which `export_saved_model` sets.
WEIGHT_CHECKPOINT_KEY = "{attribute}/{index}/.ATTRIBUTES/VARIABLE_VALUE"


def _import_private_name(name: str) -> Any:
    """Resolves `name`, written `module:attribute`, or raises an `ImportError` with the TensorFlow version."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"fmzoo requires the private name {name}, which TensorFlow {tf.__version__} does not have; "
            "install a TensorFlow version that fmzoo supports"
        ) from error


_sanitize_arg_name: Callable[[str], str] = _import_private_name(
    "tensorflow.core.function.polymorphism.function_type:sanitize_arg_name"
)
# `InitializerResource` overrides these hooks. If one were renamed, its override would silently never run.
_import_private_name("tensorflow:saved_model.experimental.TrackableResource._create_resource")
_import_private_name("tensorflow:saved_model.experimental.TrackableResource._initialize")


def sanitize_argument_name(name: str) -> str:
    """Returns the Python parameter name that `tf.function` derives from the input name `name`."""
    return _sanitize_arg_name(name)


def read_saved_weights(saved_model_directory: Path, count: int, attribute: str = "weights") -> Iterator[np.ndarray]:
    """Yields the first `count` weights of an exported model, one at a time, from its list `attribute`."""
    checkpoint = tf.train.load_checkpoint(str(saved_model_directory / "variables" / "variables"))
    for index in range(count):
        yield checkpoint.get_tensor(WEIGHT_CHECKPOINT_KEY.format(attribute=attribute, index=index))


class InitializerResource(tf.saved_model.experimental.TrackableResource):
    """A resource without state, whose `build_initializer` operation runs whenever a SavedModel that tracks it loads.

    Args:
        shared_name: A name that no other resource in the SavedModel has.
    """

    def __init__(self, shared_name: str) -> None:
        super().__init__()
        self.shared_name = shared_name

    def build_initializer(self) -> tf.Operation:
        """Returns the operation that the loader runs."""
        raise NotImplementedError

    def _create_resource(self) -> tf.Tensor:
        # A loader runs the initializers of resources only, so this needs a handle, which nothing uses.
        return tf.raw_ops.HashTableV2(key_dtype=tf.int64, value_dtype=tf.int64, shared_name=self.shared_name)

    def _initialize(self) -> tf.Operation:
        return self.build_initializer()
