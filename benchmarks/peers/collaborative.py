"""`implicit`'s ALS, with its defaults and tuned on validation rows, EASE, and `implicit`'s ranking metrics."""

import time
from pathlib import Path
from typing import Any

import numpy as np
from event_sets import TOP, Scorer, compute_recall, read_events, score_test_users
from implicit.als import AlternatingLeastSquares
from implicit.evaluation import ranking_metrics_at_k
from jobs import Measurements
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

# A coordinate search starts from the first value of each.
ALS_GRID = {"regularization": [30, 100], "alpha": [10, 3, 30], "factors": [64, 128, 256]}
EASE_PENALTIES = [30, 100, 300, 1000]
VALIDATION_FRACTION, MAX_VALIDATION_EVENTS = 0.1, 10_000


def evaluate_als(data: Path, name: str, **settings: Any) -> Measurements:
    """Fits ALS to all training events, and returns the fit's time and the test metrics."""
    train, start_time = read_events(data, name)[0], time.perf_counter()
    scorer = _fit_als(train, **settings)
    return {"seconds": time.perf_counter() - start_time} | score_test_users(scorer, data, name) | settings


def evaluate_tuned_als(data: Path, name: str) -> Measurements:
    """As `evaluate_als`, with the settings of `ALS_GRID` that validation rows choose. The search is not timed."""
    train, valid = _hold_out_events(read_events(data, name)[0])
    best, best_recall = {key: values[0] for key, values in ALS_GRID.items()}, -1.0
    for change in [{}, *({key: value} for key, values in ALS_GRID.items() for value in values[1:])]:
        if (recall := compute_recall(_fit_als(train, **best | change), train, valid)) > best_recall:
            best, best_recall = best | change, recall
    return evaluate_als(data, name, **best)


def evaluate_ease(data: Path, name: str) -> Measurements:
    """Fits EASE (Steck, 2019) with the penalty that validation rows choose, and returns the test metrics."""
    events = read_events(data, name)[0]
    train, valid = _hold_out_events(events)
    penalty = max(EASE_PENALTIES, key=lambda penalty: compute_recall(_fit_ease(train, penalty), train, valid))
    start_time = time.perf_counter()
    scorer = _fit_ease(events, penalty)
    return {"seconds": time.perf_counter() - start_time} | score_test_users(scorer, data, name)


def compute_ndcg_of_lists(data: Path, name: str, lists: np.ndarray) -> float:
    """Returns `implicit`'s test NDCG for `lists`, which has the top items of each user id."""

    class StoredLists:
        def recommend(self, users: np.ndarray, *_: Any, **__: Any) -> tuple[np.ndarray, None]:
            return lists[users].astype(np.int32), None

    return ranking_metrics_at_k(StoredLists(), *read_events(data, name), K=TOP, show_progress=False)["ndcg"]


def _hold_out_events(events: csr_matrix) -> tuple[csr_matrix, csr_matrix]:
    fraction = min(VALIDATION_FRACTION, MAX_VALIDATION_EVENTS / events.nnz)
    valid = events.copy()
    valid.data *= np.random.default_rng(0).random(events.nnz) < fraction
    valid.eliminate_zeros()
    return events - valid, valid


def _fit_als(events: csr_matrix, **settings: Any) -> Scorer:
    with threadpool_limits(1, "blas"):  # As `implicit` asks, since it has threads of its own.
        model = AlternatingLeastSquares(random_state=0, **settings)
        model.fit(events, show_progress=False)
    return lambda users: model.user_factors[users] @ model.item_factors.T


def _fit_ease(events: csr_matrix, penalty: float) -> Scorer:
    precision = np.linalg.inv((events.T @ events).toarray() + penalty * np.eye(events.shape[1], dtype=np.float32))
    weights = -precision / np.diag(precision)
    np.fill_diagonal(weights, 0)
    return lambda users: events[users] @ weights
