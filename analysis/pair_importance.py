"""Ranks a trained FM's interactions: pairs of fields by variance, and pairs of values by dot product."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from fmzoo.models import FieldModel
from fmzoo.models.gbfm.fields import FieldData, split_fields
from fmzoo.models.gbfm.selectors import Pair
from fmzoo.models.training.rows import Rows

MAX_TRAIN_ROWS, MAX_VALID_ROWS = 100_000, 20_000
MAX_CANDIDATE_EMBEDDINGS = 4000  # For pairs of values. Each field gets an equal part.
BACKFITTING_ITERATIONS = 5


class ValuePair(NamedTuple):
    """Two values of different fields.

    Attributes:
        embedding_rows: Their indices in the embedding table.
        dot_product: The dot product of their embeddings.
        cooccurrence_count: The number of training rows that have both.
    """

    embedding_rows: tuple[int, int]
    dot_product: float
    cooccurrence_count: int


@dataclass(frozen=True)
class FieldPairs:
    """An FM's pairs of fields, ranked by the variance of their pure interactions.

    A pure interaction is a pair's term minus its main effects: the two fields' per-category means, which linear
    weights could represent.

    Attributes:
        pairs: The field indices of each pair, by descending `variances`.
        variances: The weighted variance of each pure interaction over the training rows.
        raw_variances: The same for each term with its main effects.
        interactions: The pure interactions on the validation rows, `(pairs, rows)`, on the scale of the score.
        scores: The FM's scores on those rows.
        labels: Their labels.
        weights: Their sample weights.
    """

    pairs: list[Pair]
    variances: np.ndarray
    raw_variances: np.ndarray
    interactions: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    weights: np.ndarray

    def compute_cumulative_scores(self, order: np.ndarray) -> np.ndarray:
        """Returns the scores with only the first 0, 1, 2, ... interactions of `order`, `(pairs + 1, rows)`."""
        partial_sums = np.cumsum(self.interactions[order], axis=0)
        return self.scores - partial_sums[-1] + np.vstack([np.zeros_like(self.scores), partial_sums])


def rank_field_pairs(model: FieldModel, train: Rows, valid: Rows, rng: np.random.Generator) -> FieldPairs:
    """Ranks the pairs of fields of the FM `model`, on samples that `rng` draws from `train` and `valid`."""
    train = train.take(rng.permutation(len(train.labels))[:MAX_TRAIN_ROWS])
    valid = valid.take(rng.permutation(len(valid.labels))[:MAX_VALID_ROWS])
    train_count, weights = len(train.labels), train.weights_or_ones
    table, scale = model.embedding.table.numpy(), float(model.score.scale)
    # These cover the training rows, and then the validation rows. An embedding ends with its linear weight.
    fields = split_fields([train, valid], model.layout)
    embeddings = [_pool_embeddings(table, field) for field in fields]
    category_codes = [field.get_primary_codes(slice(None)) for field in fields]

    pairs = list(combinations(range(len(fields)), 2))
    variances, raw_variances = np.empty(len(pairs)), np.empty(len(pairs))
    interactions = np.empty((len(pairs), len(valid.labels)), np.float32)
    term_sum = np.sum([field_embeddings[train_count:, -1] for field_embeddings in embeddings], axis=0)
    for index, (first, second) in enumerate(pairs):
        term = np.einsum("nk,nk->n", embeddings[first][:, :-1], embeddings[second][:, :-1])
        interaction = scale * _subtract_main_effects(term, [category_codes[first], category_codes[second]], weights)
        variances[index] = np.cov(interaction[:train_count], aweights=weights, ddof=0)
        raw_variances[index] = np.cov(scale * term[:train_count], aweights=weights, ddof=0)
        interactions[index] = interaction[train_count:]
        term_sum = term_sum + term[train_count:]
    order = np.argsort(-variances, kind="stable")
    return FieldPairs(
        pairs=[pairs[index] for index in order],
        variances=variances[order],
        raw_variances=raw_variances[order],
        interactions=interactions[order],
        scores=float(model.score.center) + scale * (float(model.score.bias) + term_sum),
        labels=valid.labels,
        weights=valid.weights_or_ones,
    )


def rank_value_pairs(model: FieldModel, train: Rows, pair_count: int) -> list[ValuePair]:
    """Returns the `pair_count` pairs of values in `train` with the largest absolute dot products in the FM `model`.

    A large dot product needs large norms, so only each field's embeddings with the largest norms are candidates.
    """
    fields = split_fields([train], model.layout)
    embeddings = model.embedding.table.numpy()[:, :-1]
    norms, count_per_field = np.linalg.norm(embeddings, axis=1), MAX_CANDIDATE_EMBEDDINGS // len(fields)
    rows_by_field = [
        field.embedding_rows[np.argsort(-norms[field.embedding_rows])[:count_per_field]] for field in fields
    ]
    # A candidate is an index into these two arrays.
    embedding_rows = np.concatenate(rows_by_field)
    field_indices = np.repeat(np.arange(len(fields)), [len(rows) for rows in rows_by_field])
    first_candidates, second_candidates = np.nonzero(field_indices[:, None] < field_indices)
    dot_products = (embeddings[embedding_rows] @ embeddings[embedding_rows].T)[first_candidates, second_candidates]

    def mark_occurrences(candidate: int) -> np.ndarray:
        entries = model.layout.get_slice(field_indices[candidate])
        return ((train.indices[:, entries] == embedding_rows[candidate]) & (train.values[:, entries] != 0)).any(axis=1)

    value_pairs = []
    for index in np.argsort(-np.abs(dot_products), kind="stable")[:pair_count]:
        first, second = first_candidates[index], second_candidates[index]
        pair_rows = int(embedding_rows[first]), int(embedding_rows[second])
        cooccurrence_count = int((mark_occurrences(first) & mark_occurrences(second)).sum())
        value_pairs.append(ValuePair(pair_rows, float(dot_products[index]), cooccurrence_count))
    return value_pairs


def _pool_embeddings(table: np.ndarray, field: FieldData) -> np.ndarray:
    """Returns the sum-pooled embedding of `field` in each row, computed once for each unique value."""
    unique_embeddings = (table[field.embedding_rows][field.category_codes] * field.values[..., None]).sum(axis=1)
    return unique_embeddings[field.unique_value_index]


def _subtract_main_effects(term: np.ndarray, category_codes: Sequence[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """Removes each field's per-category means from `term` by backfitting, on the leading rows that have `weights`."""
    train_count = len(weights)
    category_weights = [
        np.maximum(np.bincount(codes[:train_count], weights, codes.max() + 1), 1e-30) for codes in category_codes
    ]
    for _ in range(BACKFITTING_ITERATIONS):
        for codes, total_weights in zip(category_codes, category_weights, strict=True):
            means = np.bincount(codes[:train_count], weights * term[:train_count], len(total_weights)) / total_weights
            term = term - means[codes]
    return term
