"""The output layers, which sum a model's terms into its logits."""

from collections.abc import Sequence
from graphlib import TopologicalSorter
from typing import Any

import keras
import numpy as np
from keras import ops

from fmzoo.models.layers.shapes import Shape, Tensor, apply_mask


@keras.saving.register_keras_serializable(package="fmzoo")
class Score(keras.Layer):
    """Sums all columns of its inputs and a bias into a logit: `center + scale * (bias + sum(terms))`.

    Maps a `(batch, n)` tensor, or a list of them, to `(batch, 1)`. Masked columns count as zeros.

    `center` and `scale` are non-trainable weights, initialized to 0 and 1. Setting them to the label's mean and
    standard deviation lets one learning rate suit labels of any magnitude.

    Example:
        >>> float(Score()([keras.ops.array([[1.0, 2.0]]), keras.ops.array([[4.0]])])[0, 0])
        7.0
    """

    def build(self, input_shape: Any) -> None:
        if any(len(shape) != 2 for shape in _to_shape_list(input_shape)):
            raise ValueError(f"Score expects terms of shape (batch, n), but received {input_shape}.")
        self.bias = self.add_weight(name="bias", shape=(), initializer="zeros")
        self.center = self.add_weight(name="center", shape=(), initializer="zeros", trainable=False)
        self.scale = self.add_weight(name="scale", shape=(), initializer="ones", trainable=False)

    def call(self, terms: Tensor | Sequence[Tensor], mask: Any = None) -> Tensor:
        terms = keras.tree.flatten(terms)
        if mask is not None:
            terms = list(map(apply_mask, terms, keras.tree.flatten(mask)))
        total = ops.sum(ops.concatenate(terms, axis=1), axis=1, keepdims=True)
        return self.center + self.scale * (self.bias + total)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> None:
        return None

    def compute_output_shape(self, input_shape: Any) -> Shape:
        return (_to_shape_list(input_shape)[0][0], 1)


@keras.saving.register_keras_serializable(package="fmzoo")
class MultiScore(keras.Layer):
    """Combines a list of terms into several logits, `(batch, outputs)`, each with its own `Score` weights.

    Each column of a `(batch, n)` term enters every logit, with a learned coefficient that starts at 1. A
    `(batch, n, outputs)` term has separate values for each.

    An output with parents is conditional on them, as in ESMM (Ma et al., 2018): its probability is the sigmoid of its
    own sum, times the lowest of their probabilities.

    Args:
        outputs: The number of logits.
        parents: For each output, the indices of its parents; or empty. They must not form a cycle.

    Attributes:
        label_weights: Each output's factor in the loss of `fit_model`. A warm start inherits them with the model.
    """

    def __init__(self, outputs: int, parents: Sequence[Sequence[int]] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.output_count, self.parents = outputs, [list(indices) for indices in parents]
        order = TopologicalSorter(dict(enumerate(parents))).static_order()
        self.conditional_outputs = [index for index in order if parents[index]]

    def build(self, input_shape: Sequence[Shape]) -> None:
        shape = (self.output_count,)
        self.column_counts = [term[1] or 0 for term in input_shape if len(term) == 2]
        self.kernel = self.add_weight(name="kernel", shape=(sum(self.column_counts), *shape), initializer="ones")
        self.bias = self.add_weight(name="bias", shape=shape, initializer="zeros")
        self.center = self.add_weight(name="center", shape=shape, initializer="zeros", trainable=False)
        self.scale = self.add_weight(name="scale", shape=shape, initializer="ones", trainable=False)
        self.label_weights = self.add_weight(name="label_weights", shape=shape, initializer="ones", trainable=False)

    def call(self, terms: Sequence[Tensor]) -> Tensor:
        total = ops.matmul(ops.concatenate([term for term in terms if len(term.shape) == 2], axis=1), self.kernel)
        total += sum(ops.sum(term, axis=1) for term in terms if len(term.shape) == 3)
        logits = self.center + self.scale * (self.bias + total)
        if not self.conditional_outputs:
            return logits
        columns = list(ops.unstack(logits, self.output_count, axis=1))  # A tuple on PyTorch.
        for index in self.conditional_outputs:
            parent_logit = ops.min(ops.stack([columns[parent] for parent in self.parents[index]]), axis=0)
            # The logit of the product of the two sigmoids.
            exponents = ops.stack([columns[index], parent_logit, columns[index] + parent_logit])
            columns[index] = -ops.logsumexp(-exponents, axis=0)
        return ops.stack(columns, axis=1)

    def split_kernel(self) -> list[np.ndarray]:
        """Returns the coefficients `(n, outputs)` of each `(batch, n)` term."""
        return np.split(ops.convert_to_numpy(self.kernel), np.cumsum(self.column_counts)[:-1])

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        return (input_shape[0][0], self.output_count)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"outputs": self.output_count, "parents": self.parents}


def expand_output_axis(term: Tensor) -> Tensor:
    """Returns a `(batch, outputs)` term in the shape in which a score layer adds one column to each logit."""
    return term if term.shape[1] == 1 else ops.expand_dims(term, 1)


def _to_shape_list(shapes: Any) -> Sequence[Shape]:
    return shapes if shapes and keras.tree.is_nested(shapes[0]) else [shapes]
