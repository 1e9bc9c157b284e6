"""Decomposes a model's logit into the additive contributions of its fields and pairs of fields."""

import keras
import numpy as np
from keras import ops

from fmzoo.models.base import FieldModel
from fmzoo.models.keras_compat import get_source_call
from fmzoo.models.layers.base import PairLayer
from fmzoo.models.layers.score import MultiScore
from fmzoo.models.layers.shapes import Tensor

# The index of one field, the indices of two fields, "bias" or "network".
Term = tuple[int, ...] | str


def build_contribution_model(model: FieldModel) -> tuple[list[Term], keras.Model]:
    """Builds a model that computes each term's contribution to the logits of `model`.

    Returns:
        The terms: "bias", the fields, the pairs, and "network" for anything that does not decompose further. And a
        model from `model.field_tensors` to their contributions `(batch, terms, outputs)`. With those of
        `compute_cross_contributions` they sum to the logits, before any is made conditional on its parents.
    """
    column_terms, column_values, coefficients = list[Term](), [], iter(_list_coefficients(model))
    for tensor in keras.tree.flatten(model.score.input):
        if len(tensor.shape) == 3:
            tensor_terms, columns = list[Term](["network"]), ops.sum(tensor, axis=1, keepdims=True)
        else:
            tensor_terms, columns = _split_into_terms(tensor, model, next(coefficients))
        column_terms += tensor_terms
        column_values.append(columns)
    values = ops.concatenate(column_values, axis=1)
    terms = sorted(set(column_terms), key=lambda term: (3, term) if isinstance(term, str) else (len(term), term))
    if terms != column_terms:  # A field may have several blocks of the table, and a model several networks.
        term_indices = {term: index for index, term in enumerate(terms)}
        values = _sum_columns(values, [term_indices[term] for term in column_terms], len(terms))
    bias, center, scale = map(ops.convert_to_numpy, (model.score.bias, model.score.center, model.score.scale))
    constant = ops.zeros_like(values[:, :1]) + (center + scale * bias)
    return ["bias", *terms], keras.Model(model.field_tensors, ops.concatenate([constant, values * scale], axis=1))


def compute_cross_contributions(model: FieldModel, codes: Tensor) -> Tensor:
    """Returns the linear term of each cross of `model.statistics`, `(batch, crosses, outputs)`."""
    assert model.statistics
    assert model.selection
    _, cross_count, feature_count = (features := model.statistics(codes)).shape
    weights = model.embedding.get_feature_rows()[: cross_count * feature_count, -1]
    linear_terms = ops.sum(features * ops.reshape(weights, (cross_count, feature_count)), axis=2, keepdims=True)
    if isinstance(model.score, MultiScore):  # The linear weights are its first term.
        linear_terms *= ops.take(
            model.score.kernel, np.arange(cross_count) // model.selection.crosses_per_field, axis=0
        )
    return linear_terms * model.score.scale


def _list_coefficients(model: FieldModel) -> list[np.ndarray]:
    """Returns, for each `(batch, n)` input of the score layer, its columns' coefficients `(n, outputs)`."""
    if isinstance(model.score, MultiScore):
        return model.score.split_kernel()
    return [np.ones((tensor.shape[1], 1), np.float32) for tensor in keras.tree.flatten(model.score.input)]


def _split_into_terms(tensor: Tensor, model: FieldModel, coefficients: np.ndarray) -> tuple[list[Term], Tensor]:
    """Returns the terms in one input `tensor` of the score layer, and their values `(batch, terms, outputs)`."""
    source_fields = model.source_field_indices
    if tensor is model.field_tensors[0]:
        # `compute_cross_contributions` has the linear weights of the statistics' fields, which come first.
        start = model.statistics_field_count
        return [(field,) for field in source_fields[start:]], ops.expand_dims(tensor[:, start:], 2) * coefficients[
            start:
        ]
    layer, layer_inputs = get_source_call(tensor)
    if isinstance(layer, PairLayer):
        vectors, *mask = layer_inputs
        field_count = len(source_fields)
        # If the layer takes a subset of the fields, its field indices differ from the model's.
        if vectors.shape[1] == field_count and not mask:
            pairs = layer.list_pairs(field_count)
            pair_terms = keras.layers.Lambda(
                layer.compute_pair_terms, output_shape=(len(pairs),), arguments={"field_count": field_count}
            )
            field_pairs = [tuple(sorted((source_fields[p], source_fields[q]))) for p, q in pairs]
            # A field of statistics mixes several crosses, so its pairs have no name.
            terms: list[Term] = [pair if max(pair) < model.layout.field_count else "network" for pair in field_pairs]
            return terms, ops.expand_dims(pair_terms(vectors), 2) * coefficients
    return ["network"], ops.sum(ops.expand_dims(tensor, 2) * coefficients, axis=1, keepdims=True)


def _sum_columns(values: Tensor, segment_ids: list[int], segment_count: int) -> Tensor:
    """Sums the columns of `values` that have the same segment id, giving `(batch, segment_count, outputs)`."""

    def sum_segments(values: Tensor) -> Tensor:
        sums = ops.segment_sum(ops.swapaxes(values, 0, 1), np.array(segment_ids, np.int32), segment_count)
        return ops.swapaxes(sums, 0, 1)

    return keras.layers.Lambda(sum_segments, output_shape=(segment_count, values.shape[2]))(values)
