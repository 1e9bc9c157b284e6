"""Builds any registered model on four small fields, and inputs for it."""

from functools import cache

import keras
import numpy as np

from fmzoo.core.config import ModelConfig
from fmzoo.models import GBFM, build_model

WIDTHS = [1, 1, 3, None]
SEGMENT_IDS = np.array([0, 1, 2, 2, 2, 3, 3])  # The field index of each entry.
VOCABULARY_SIZE, USER, ITEM = 4, [0, 2], [1, 3]
ROWS = VOCABULARY_SIZE * len(WIDTHS)


def make_inputs(row_count=8):
    rng = np.random.default_rng(0)
    indices = SEGMENT_IDS * VOCABULARY_SIZE + rng.integers(VOCABULARY_SIZE, size=(row_count, len(SEGMENT_IDS)))
    return {"indices": indices.astype("int32"), "values": rng.uniform(0.9, 1, indices.shape).astype("float32")}


def build_untrained_model(name, task="regression", user=USER):
    keras.utils.set_random_seed(0)
    if name != "gbfm":
        return build_model(ModelConfig(name), rows=ROWS, fields=WIDTHS, task=task, user=user, item=ITEM)
    model = GBFM(rows=ROWS, fields=WIDTHS, sizes=[VOCABULARY_SIZE] * 4, pairs=[(0, 3), (0, 3)], task=task)
    model.index_remapper.levels.assign(np.arange(ROWS) % VOCABULARY_SIZE)
    return model


@cache
def build_randomized_model(name):
    """Returns a regression model with perturbed weights. It is cached, so callers must not modify it."""
    model, rng = build_untrained_model(name), np.random.default_rng(1)
    for weight in [*model.trainable_weights, model.score.center, model.score.scale]:
        weight.assign(weight + rng.normal(scale=0.1, size=weight.shape))
    return model
