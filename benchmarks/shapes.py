"""The sizes of the models whose training speed is compared, for us and for the peers alike."""

import numpy as np

FIELDS, DIM, HIDDEN, BATCH = 39, 16, [400, 400, 400], 4096
DEPTH, MAPS, GATE_UNITS, HEADS, FFM_DIM = 2, 16, 32, 4, 2
HISTORY_LENGTH, ATTENTION_UNITS = 50, 16
LABEL_COUNT, EXPERTS, EXPERT_GATE_UNITS, TOWER_UNITS = 3, 4, 16, 32
IDS_PER_FIELD = 1_000_000 // FIELDS


def generate_batches(steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Encoded ids with a long tail, and labels, for timing a step alone."""
    rng = np.random.default_rng(0)
    ids = (IDS_PER_FIELD ** rng.random((BATCH * steps, FIELDS))).astype(np.int32) - 1
    return ids, (rng.random(len(ids)) < 0.25).astype(np.float32)


def generate_histories(steps: int) -> np.ndarray:
    """For each row of `generate_batches`, from 1 to `HISTORY_LENGTH` ids of its first field, padded with 0."""
    rng, shape = np.random.default_rng(1), (BATCH * steps, HISTORY_LENGTH)
    is_item = np.arange(HISTORY_LENGTH) <= rng.integers(HISTORY_LENGTH, size=(shape[0], 1))
    return (IDS_PER_FIELD ** rng.random(shape)).astype(np.int32) * is_item
