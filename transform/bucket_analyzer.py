"""Computes the quantile bucket boundaries of numeric fields on Beam.

The fields share one analyzer, because each additional analyzer adds to every run's startup time.
"""

import math
from collections.abc import Iterable, Sequence

import apache_beam as beam
import numpy as np
import pyarrow as pa
import tensorflow as tf
import tensorflow_transform as tft
from tfx_bsl.sketches import QuantilesSketch

from fmzoo.core.schema import BUCKET_COUNT
from fmzoo.core.tasks import Task

MIN_BUCKET_COUNT = 4
SKETCH_RANK_ERROR, SKETCH_MAX_ROWS = 0.002, 2**32

Accumulator = tuple[list[QuantilesSketch], np.ndarray]  # Each field's sketch, and its count of finite values.


def compute_bucket_boundaries(numbers: tf.Tensor, task: Task) -> tf.Tensor:
    """Adds an analyzer that computes each field's bucket boundaries over the entire dataset.

    Args:
        numbers: `(fields, batch)`. Values that are not finite are ignored.
        task: Its `sample_size_factor` determines how many distinct boundaries the data can support.

    Returns:
        `(fields, BUCKET_COUNT + 1)` in float64, ascending from the minimum to the maximum. Boundaries may repeat.
    """
    field_count = numbers.shape[0]
    combiner = beam.CombineGlobally(BoundaryCombiner(field_count, task.sample_size_factor))
    [boundaries] = tft.experimental.ptransform_analyzer(
        [tf.cast(numbers, tf.float32)], combiner, [tf.float32], [[field_count, BUCKET_COUNT + 1]]
    )
    return tf.cast(boundaries, tf.float64)


class BoundaryCombiner(beam.CombineFn):
    """Accumulates a quantile sketch for each field, and outputs its bucket boundaries."""

    def __init__(self, field_count: int, sample_size_factor: float) -> None:
        self.field_count, self.sample_size_factor = field_count, sample_size_factor

    def create_accumulator(self) -> Accumulator:
        sketches = [QuantilesSketch(SKETCH_RANK_ERROR, SKETCH_MAX_ROWS, 1) for _ in range(self.field_count)]
        return sketches, np.zeros(self.field_count)

    def add_input(self, accumulator: Accumulator, batch: Sequence[np.ndarray]) -> Accumulator:
        sketches, counts = accumulator
        finite_masks = np.isfinite(batch[0])
        for sketch, numbers, is_finite in zip(sketches, batch[0], finite_masks, strict=True):
            sketch.AddValues(pa.array(numbers[is_finite]))
        return sketches, counts + finite_masks.sum(axis=1)

    def merge_accumulators(self, accumulators: Iterable[Accumulator]) -> Accumulator:
        (sketches, counts), *other_accumulators = accumulators
        for other_sketches, other_counts in other_accumulators:
            counts = counts + other_counts
            for sketch, other_sketch in zip(sketches, other_sketches, strict=True):
                sketch.Merge(other_sketch)
        return sketches, counts

    def extract_output(self, accumulator: Accumulator) -> np.ndarray:
        boundaries = [
            _select_boundaries(sketch, self.sample_size_factor * count)
            for sketch, count in zip(*accumulator, strict=True)
        ]
        return np.array(boundaries, np.float32)


def _select_boundaries(sketch: QuantilesSketch, effective_sample_size: float) -> np.ndarray:
    """Returns `BUCKET_COUNT + 1` quantiles, merged into about `effective_sample_size ** (1 / 3)` buckets."""
    if not effective_sample_size:
        return np.zeros(BUCKET_COUNT + 1)
    # Each distinct boundary has an embedding to learn, so with few rows adjacent boundaries are merged.
    bucket_count = int(np.clip(2 ** round(math.log2(effective_sample_size) / 3), MIN_BUCKET_COUNT, BUCKET_COUNT))
    quantiles = sketch.GetQuantiles(BUCKET_COUNT).flatten().to_numpy()
    distinct_quantiles = np.unique(quantiles)  # Otherwise a field that is mostly 0 would have most boundaries at 0.
    boundaries = distinct_quantiles[np.linspace(0, len(distinct_quantiles) - 1, bucket_count + 1).round().astype(int)]
    return boundaries[np.searchsorted(boundaries, quantiles, side="right") - 1]
