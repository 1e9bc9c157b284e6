"""Computes the mean and the standard deviation of each position of a vector column on Beam."""

from collections.abc import Iterable, Sequence
from functools import reduce

import apache_beam as beam
import numpy as np
import tensorflow as tf
import tensorflow_transform as tft

Accumulator = tuple[int, np.ndarray, np.ndarray]  # The count, the mean, and the sum of squared deviations from it.


def compute_moments(vectors: tf.Tensor) -> tf.Tensor:
    """Adds the analyzer of each position's mean and standard deviation, `(2, length)`. It ignores vectors of NaN."""
    length = vectors.shape[1]
    combiner = beam.CombineGlobally(MomentsCombiner(length))
    [moments] = tft.experimental.ptransform_analyzer([vectors], combiner, [tf.float64], [[2, length]])
    return moments


class MomentsCombiner(beam.CombineFn):
    """Merges the batches' moments by Chan's formula, which stays accurate for a mean far larger than the deviation."""

    def __init__(self, length: int) -> None:
        self.length = length

    def create_accumulator(self) -> Accumulator:
        return 0, np.zeros(self.length), np.zeros(self.length)

    def add_input(self, accumulator: Accumulator, batch: Sequence[np.ndarray]) -> Accumulator:
        vectors = batch[0][~np.isnan(batch[0][:, 0])]
        if not (count := len(vectors)):
            return accumulator
        return _merge_moments(accumulator, (count, vectors.mean(axis=0), count * vectors.var(axis=0)))

    def merge_accumulators(self, accumulators: Iterable[Accumulator]) -> Accumulator:
        return reduce(_merge_moments, accumulators)

    def extract_output(self, accumulator: Accumulator) -> np.ndarray:
        count, mean, squares = accumulator
        return np.stack([mean, np.sqrt(squares / max(count, 1))])


def _merge_moments(first: Accumulator, second: Accumulator) -> Accumulator:
    (first_count, first_mean, first_squares), (second_count, second_mean, second_squares) = first, second
    count, difference = first_count + second_count, second_mean - first_mean
    shift = difference * (second_count / max(count, 1))
    return count, first_mean + shift, first_squares + second_squares + first_count * shift * difference
