"""A model that is defined by a user's function."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import keras

from fmzoo.models.base import FieldModel
from fmzoo.models.layers.shapes import Tensor


@keras.saving.register_keras_serializable(package="fmzoo")
class CustomModel(FieldModel):
    """A model whose terms a user-defined function computes.

    `logit = w0 + sum(function(weights, vectors))`. Import the function's module before loading a saved model.

    Args:
        function: The import path `package.module:function` of a callable that maps the linear weights
            `(batch, fields)` and the embeddings `(batch, fields, dim)` to a list of `(batch, n)` terms.
        **kwargs: The arguments of `FieldModel`.
    """

    @staticmethod
    def terms(weights: Tensor, vectors: Tensor, function: str = "") -> list[Tensor]:
        terms = keras.tree.flatten(import_function(function)(weights, vectors))
        if not terms or not all(isinstance(term, keras.KerasTensor) and term.ndim == 2 for term in terms):
            shapes = [getattr(term, "shape", term) for term in terms]
            raise ValueError(f"{function} must return a list of tensors of shape (batch, n), but returned {shapes}")
        return terms

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "CustomModel":
        """Rebuilds a saved model, or raises a ValueError if the module of its function is not imported yet."""
        # Importing a module executes code, which an untrusted file must not be able to trigger.
        module, _, _ = config["function"].partition(":")
        if module not in sys.modules:
            raise ValueError(f"the model is defined by {config['function']}; import {module} before loading it")
        return cls(**config)


def import_function(name: str) -> Callable[[Tensor, Tensor], Any]:
    """Imports the function `name`, given as `package.module:function`. Raises a ValueError if it is missing."""
    module, _, attribute = name.partition(":")
    try:
        function = getattr(importlib.import_module(module), attribute, None)
    except ImportError as error:
        raise ValueError(f"the model {name!r} cannot be imported: {error}; install it or set PYTHONPATH") from error
    if not callable(function):
        raise ValueError(f"the module {module!r} has no function {attribute!r}; correct the model's name")
    return function
