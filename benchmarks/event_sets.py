"""The public sets of positive events, and one way to score any tool's lists for their test users."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from jobs import Measurements
from scipy.sparse import csr_matrix

EVENT_SETS = ["lastfm", "gowalla", "ml-1m-implicit"]
TOP, SAMPLED_TOP, BLOCK_USERS = 20, 10, 1000

Scorer = Callable[[np.ndarray], np.ndarray]  # Maps user ids to their scores for all item ids.


def read_events(data: Path, name: str) -> tuple[csr_matrix, csr_matrix]:
    """Returns the training and the test events as matrices of one shape. The sets number their ids from 0."""
    frames = [pd.read_csv(data / name / f"{split}.csv.gz") for split in ("train", "test")]
    shape = tuple(pd.concat(frames)[["user", "item"]].max() + 1)
    train, test = (csr_matrix((np.ones(len(frame), np.float32), (frame.user, frame.item)), shape) for frame in frames)
    return train, test


def list_top_items(score_users: Scorer, seen: csr_matrix, users: np.ndarray) -> np.ndarray:
    """Returns the `TOP` best unseen items of each of `users`, best first."""
    lists = []
    for block in np.array_split(users, len(users) // BLOCK_USERS + 1):
        scores = score_users(block)
        scores[seen[block].nonzero()] = -np.inf
        items = np.argpartition(scores, -TOP, axis=1)[:, -TOP:]
        lists.append(np.take_along_axis(items, np.argsort(-np.take_along_axis(scores, items, 1), axis=1), 1))
    return np.concatenate(lists)


def compute_recall(score_users: Scorer, seen: csr_matrix, relevant: csr_matrix) -> float:
    """Returns the mean recall at `TOP`, over the users who have `relevant` items."""
    users = np.flatnonzero(relevant.getnnz(axis=1))
    hits = relevant[users[:, None], list_top_items(score_users, seen, users)]
    return float(np.mean(hits.getnnz(axis=1) / relevant.getnnz(axis=1)[users]))


def score_test_users(score_users: Scorer, data: Path, name: str) -> Measurements:
    """Returns the test recall, and where the set has sampled negatives, the hit rate among those."""
    measurements = {"recall": compute_recall(score_users, *read_events(data, name))}
    if (path := data / name / "test_negatives.csv.gz").exists():
        frame = pd.read_csv(path)
        items = np.c_[frame["item"], frame.negatives.str.split(expand=True).astype(int)]
        scores = np.take_along_axis(score_users(frame.user.to_numpy()), items, 1)
        measurements["hit_rate"] = float(np.mean((scores[:, 1:] >= scores[:, :1]).sum(axis=1) < SAMPLED_TOP))
    return measurements
