"""The default batch size, and the learning rate schedule."""

import math

import numpy as np

WARMUP_FRACTION = 0.1


def choose_batch_size(row_count: int) -> int:
    """Returns the power of two, from 16 to 4096, that splits `row_count` examples into about 100 batches."""
    return int(np.clip(2 ** round(math.log2(row_count / 100)), 16, 4096))


def compute_learning_rates(step_count: int, peak: float) -> np.ndarray:
    """Returns the learning rate of each step: a linear warm-up to `peak`, then a linear decay to zero."""
    return interpolate_schedule((np.arange(step_count) + 0.5) / step_count, peak)


def interpolate_schedule(progress: np.ndarray, peak: float) -> np.ndarray:
    """Returns the learning rates at those fractions of the training run."""
    return peak * np.minimum(progress / WARMUP_FRACTION, (1 - progress) / (1 - WARMUP_FRACTION))
