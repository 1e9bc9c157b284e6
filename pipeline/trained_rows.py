"""Tracks the rows that a version was trained on, so that the gate can exclude them from its comparison."""

from dataclasses import dataclass

import numpy as np

MAX_TRACKED_HASHES = 1_000_000


@dataclass(frozen=True)
class TrainedRows:
    """A bottom-k sketch of a model's training rows: their `MAX_TRACKED_HASHES` lowest split hashes, sorted."""

    split_hashes: np.ndarray

    @property
    def max_tracked_hash(self) -> float:
        """The split hash above which it is unknown whether a row was trained on."""
        return self.split_hashes[-1] if len(self.split_hashes) == MAX_TRACKED_HASHES else 1.0

    def add_hashes(self, hashes: np.ndarray) -> "TrainedRows":
        """Returns the sketch of the union with the rows that have `hashes`."""
        new_hashes = np.unique(hashes[(hashes <= self.max_tracked_hash) & ~self.contains_hashes(hashes)])
        merged_hashes = np.insert(self.split_hashes, np.searchsorted(self.split_hashes, new_hashes), new_hashes)
        return TrainedRows(merged_hashes[:MAX_TRACKED_HASHES])

    def compute_overlap(self, other: "TrainedRows") -> float:
        """Returns the fraction of the rows of the smaller of two sets that are in both."""
        limit = min(self.max_tracked_hash, other.max_tracked_hash)
        hashes, other_hashes = (rows.split_hashes[rows.split_hashes <= limit] for rows in (self, other))
        return float(other.contains_hashes(hashes).sum() / max(min(len(hashes), len(other_hashes)), 1))

    def contains_hashes(self, hashes: np.ndarray) -> np.ndarray:
        """Returns a mask of the `hashes` that are in the sketch."""
        return np.searchsorted(self.split_hashes, hashes, "right") > np.searchsorted(self.split_hashes, hashes)


def compute_unseen_mask(hashes: np.ndarray, baseline_rows: TrainedRows, candidate_rows: TrainedRows) -> np.ndarray:
    """Returns a mask of the validation rows that do not favor the baseline model over the candidate.

    Args:
        hashes: The validation rows' split hashes.
        baseline_rows: The baseline's training rows. These are excluded, unless they are in `candidate_rows` too.
        candidate_rows: The training rows of this run.
    """
    is_tracked = hashes <= min(baseline_rows.max_tracked_hash, candidate_rows.max_tracked_hash)
    is_leaked = is_tracked & baseline_rows.contains_hashes(hashes) & ~candidate_rows.contains_hashes(hashes)
    # The tracked rows are a uniform sample. If almost none of them leaked, the untracked rows can be used too.
    return ~is_leaked if is_leaked.sum() <= is_tracked.sum() / 1000 else is_tracked & ~is_leaked
