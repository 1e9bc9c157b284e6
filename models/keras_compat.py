"""Every use of a private Keras name. Importing this module verifies that the installed Keras has them all."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import TypeVar

import keras

LayerT = TypeVar("LayerT", bound=keras.Layer)


def find_layers(model: keras.Layer, layer_class: type[LayerT]) -> list[LayerT]:
    """Returns the instances of `layer_class` among `model` and its sublayers at any depth."""
    return [layer for layer in model._flatten_layers() if isinstance(layer, layer_class)]


def get_source_call(tensor: keras.KerasTensor) -> tuple[keras.Operation, list[keras.KerasTensor]]:
    """Returns the layer or operation whose call produced the symbolic `tensor`, and that call's input tensors."""
    operation, node_index, _ = tensor._keras_history
    return operation, operation._inbound_nodes[node_index].input_tensors


@contextmanager
def patch_layer_method(layers: Iterable[keras.Layer], method: str, function: Callable) -> Iterator[None]:
    """Temporarily replaces the method named `method` of each of `layers` with `function(layer, ...)`."""
    with ExitStack() as stack:
        for layer in layers:
            setattr(layer, method, partial(function, layer))
            stack.callback(delattr, layer, method)
        yield


def override_batch_norm_moments(
    layers: Iterable[keras.layers.BatchNormalization], function: Callable
) -> AbstractContextManager[None]:
    """Returns a context in which `layers` get a batch's mean and variance from `function(layer, inputs, mask)`."""
    return patch_layer_method(layers, "_moments", function)


def _verify_private_names() -> None:
    """Raises an ImportError for the first private name that Keras lacks, so that none fails silently in training."""
    # An explicit name leaves Keras's counters for automatic layer names as they are.
    tensor = keras.Input((1,), name="keras_compat_input")
    _require_name(hasattr(keras.Layer, "_flatten_layers"), "Layer._flatten_layers")
    history: Sequence = getattr(tensor, "_keras_history", ())
    _require_name(len(history) == 3, "KerasTensor._keras_history")
    nodes = getattr(history[0], "_inbound_nodes", [])
    _require_name(bool(nodes), "Operation._inbound_nodes")
    _require_name(hasattr(nodes[0], "input_tensors"), "Node.input_tensors")
    method = getattr(keras.layers.BatchNormalization, "_moments", None)
    parameters = list(inspect.signature(method).parameters) if method else []
    _require_name(parameters == ["self", "inputs", "mask"], "BatchNormalization._moments(inputs, mask)")


def _require_name(is_present: bool, name: str) -> None:
    if not is_present:
        raise ImportError(
            f"fmzoo needs the private Keras name `{name}`, which Keras {keras.__version__} does not have. "
            "Upgrade fmzoo, or install an earlier Keras (3.12 or later)."
        )


_verify_private_names()
