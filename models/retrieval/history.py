"""A user's history in the user tower: the weighted mean of the id embeddings of their items.

The export has no pooling step. It is added to the user's row of the embedding table instead, and can be subtracted
again from the same weights. `weights` is always `(users, items)`, and `item_vectors` has a row for each item.
"""

import numpy as np
from scipy.sparse import csr_array


def sample_history(
    weights: csr_array,
    users: np.ndarray,
    items: np.ndarray,
    event_weights: np.ndarray | None,
    size: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Draws, for each event, a systematic sample of its user's items. A history of at most `size` items is exact.

    Args:
        weights: The histories.
        users: Each event's row of `weights`.
        items: Each event's column of `weights`.
        event_weights: What each event adds to its entry of `weights`, which is subtracted. With None the event's
            item is left out altogether.
        size: The number of items to draw.
        rng: Chooses where each sample starts.

    Returns:
        The sampled item indices and their pooling weights, each `(events, size)`. A row of the latter sums to 1, or
        to 0 if the user has no other event.
    """
    starts = weights.indptr[users][:, None]
    lengths = weights.indptr[users + 1][:, None] - starts
    strides = np.maximum(lengths / size, 1)
    offsets = ((np.arange(size) + rng.random((len(users), 1))) * strides).astype(starts.dtype)
    positions = np.minimum(starts + offsets, weights.nnz - 1)
    sampled_items, values = weights.indices[positions], weights.data[positions] * (offsets < lengths)
    remainders = 0 if event_weights is None else values - event_weights[:, None]
    # The threshold absorbs the rounding of the weights.
    values = np.where(sampled_items == items[:, None], remainders * (remainders > 1e-4 * values), values)
    totals = values.sum(axis=1, keepdims=True)
    return sampled_items, (values / np.where(totals > 0, totals, 1)).astype(np.float32)


def pool_history(weights: csr_array, item_vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each user's weighted mean of `item_vectors`, and a column that marks the users with any weight."""
    totals = weights.sum(axis=1).reshape(-1, 1)
    return weights @ item_vectors / np.where(totals > 0, totals, 1), totals > 0
