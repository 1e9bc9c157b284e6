"""GAUC and NDCG: how well a labelled model orders the rows within each group, such as one user's."""

import math

import numpy as np

from fmzoo.core.ranking import compute_discounts
from fmzoo.core.tasks import Task


def compute_group_metrics(
    task: Task, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray, groups: np.ndarray, top: int
) -> dict[str, float]:
    """Returns "gauc" if `task` has classes, and "ndcg@`top`". One that no group defines is NaN.

    Rows of weight 0, and rows whose group is -1, are left out.
    """
    is_included = (groups >= 0) & (weights > 0)
    order = np.flatnonzero(is_included)[np.lexsort((-scores[is_included], groups[is_included]))]
    labels, scores, weights = labels[order], scores[order], weights[order]
    _, groups = np.unique(groups[order], return_inverse=True)
    is_new_score = np.ones(len(order), bool)
    is_new_score[1:] = (groups[1:] != groups[:-1]) | (scores[1:] != scores[:-1])
    ties = np.cumsum(is_new_score) - 1
    metrics = {"gauc": _compute_gauc(labels, weights, groups, ties)} if task.is_binary else {}
    return metrics | {f"ndcg@{top}": _compute_ndcg(labels, weights, groups, ties, top)}


def _compute_gauc(labels: np.ndarray, weights: np.ndarray, groups: np.ndarray, ties: np.ndarray) -> float:
    """Returns the mean AUC of the groups that have both classes, weighted by their total weight (Zhou et al., 2018).

    The rows are sorted by group and descending score, and `ties` numbers the runs of equal scores.
    """
    positives, negatives = labels * weights, (1 - labels) * weights
    positive_totals, negative_totals = np.bincount(groups, positives), np.bincount(groups, negatives)
    tied_positives = np.bincount(ties, positives)
    positives_above = (np.cumsum(tied_positives) - tied_positives / 2)[ties]
    positives_above -= (np.cumsum(positive_totals) - positive_totals)[groups]
    concordant_pairs = np.bincount(groups, negatives * positives_above)
    return _average_ratios(concordant_pairs, positive_totals * negative_totals, positive_totals + negative_totals)


def _compute_ndcg(labels: np.ndarray, weights: np.ndarray, groups: np.ndarray, ties: np.ndarray, top: int) -> float:
    """Returns the mean NDCG of the groups of several rows, weighted by their mean weight.

    The arguments are those of `_compute_gauc`. A row's gain is its label, or 0 for a negative one. Tied rows share
    their gains equally.
    """
    gains, ranks = labels.clip(0), np.arange(len(groups)) - np.searchsorted(groups, groups)
    discounts, row_counts = compute_discounts(ranks) * (ranks < top), np.bincount(groups)
    actual = np.bincount(groups, (np.bincount(ties, gains) / np.bincount(ties))[ties] * discounts)
    ideal = np.bincount(groups, gains[np.lexsort((-gains, groups))] * discounts)
    return _average_ratios(actual, ideal * (row_counts > 1), np.bincount(groups, weights) / row_counts)


def _average_ratios(numerators: np.ndarray, denominators: np.ndarray, weights: np.ndarray) -> float:
    """Returns the weighted mean of the ratios whose denominator is positive, or NaN if there is none."""
    if not (is_defined := denominators > 0).any():
        return math.nan
    return float(np.average(numerators[is_defined] / denominators[is_defined], weights=weights[is_defined]))
