"""Builds the inputs of the target statistics from arrays."""

import numpy as np

from fmzoo.core.schema import FeatureSchema
from fmzoo.models.statistics.store import LABEL, ROW_HASH, TIME, WEIGHT, CodeStore


def build_store(directory, codes, labels, *, weights=None, hashes=None, times=None):
    row_count, store = len(labels), CodeStore(directory)
    columns = dict(enumerate(np.asarray(codes, np.int32).T)) | {
        LABEL: np.asarray(labels, np.float32),
        WEIGHT: np.ones(row_count, np.float32) if weights is None else np.asarray(weights, np.float32),
        ROW_HASH: np.random.default_rng(1).random(row_count) if hashes is None else hashes,
    }
    store.append_rows(columns | ({} if times is None else {TIME: np.asarray(times, float)}))
    return store


def build_categorical_schema(column_count, task="binary", **options):
    features = {f"c{index:03}": "categorical" for index in range(column_count)}
    return FeatureSchema(task=task, features=features, **options)
