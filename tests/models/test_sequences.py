"""Models with a sequence field: which of them see its order, and that all ignore its padding."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import roc_auc_score

from fmzoo.core.config import ModelConfig, TrainingConfig
from fmzoo.core.registry import DEEP_DEFAULTS, MODEL_SPECS
from fmzoo.models import build_model
from fmzoo.models.contributions import build_contribution_model
from fmzoo.models.layers.sequences import RecencyPooling
from fmzoo.models.training.dataset import ShardedDataset
from fmzoo.models.training.distributed_step import DistributedStep
from fmzoo.models.training.fit import fit_model
from fmzoo.models.training.rows import Rows
from fmzoo.models.training.step import SparseStep

LENGTH, ITEM_COUNT = 6, 20
MODEL_NAMES = [name for name, spec in MODEL_SPECS.items() if not spec.learns_architecture]


def build_sequence_model(name, **arguments):
    keras.utils.set_random_seed(0)
    arguments |= {"rows": ITEM_COUNT, "fields": [LENGTH, 1], "sequences": [0], "user": [0], "item": [1], "candidate": 1}
    return build_model(
        ModelConfig(name), **{"task": "binary" if MODEL_SPECS[name].needs_labels else "retrieval"} | arguments
    )


def make_rows(row_count, seed):
    """Every history has the items 0 and 1. The label says which is more recent, and is wrong for a tenth."""
    rng = np.random.default_rng(seed)
    histories = np.c_[np.tile([0, 1], (row_count, 1)), rng.integers(2, ITEM_COUNT, size=(row_count, LENGTH - 2))]
    histories = rng.permuted(histories, axis=1)
    labels = ((histories == 0).argmax(axis=1) < (histories == 1).argmax(axis=1)) ^ (rng.random(row_count) < 0.1)
    indices = np.c_[histories, rng.integers(ITEM_COUNT, size=row_count)].astype("int32")
    return Rows(indices, np.tile(np.float32([*[1 / LENGTH] * LENGTH, 1]), (row_count, 1)), labels.astype("float32"))


@pytest.mark.parametrize(("name", "low", "high"), [("din", 0.85, 1), ("deepfm", 0.45, 0.55)])
def test_only_the_ordered_model_learns_a_label_that_only_the_order_tells(name, low, high):
    model, datasets = build_sequence_model(name), [ShardedDataset.from_rows(make_rows(4000, seed)) for seed in (0, 1)]
    fit_model(model, *datasets, TrainingConfig(prior_precision=2000, max_epochs=4), DEEP_DEFAULTS)
    test = make_rows(2000, 2)
    assert low < roc_auc_score(test.labels, model({"indices": test.indices, "values": test.values})[:, 0]) < high


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_every_model_uses_the_sequence_and_ignores_its_padding(name):
    model, rng = build_sequence_model(name), np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign(weight + rng.normal(scale=0.3, size=weight.shape))
    histories = [[1, 2, 3, 0, 0, 0], [1, 2, 3, 9, 8, 7], [3, 2, 1, 0, 0, 0], [1, 2, 4, 0, 0, 0]]
    inputs = {
        "indices": np.c_[histories, [5] * 4].astype("int32"),
        "values": np.float32([[1 / 3] * 3 + [0] * 3 + [1]] * 4),
    }
    original, padded, reversed_order, changed = logits = model.build_scorer()(inputs)["score"].numpy()[:, 0]
    assert padded == pytest.approx(original, abs=1e-5)
    assert changed != pytest.approx(original, abs=1e-4)
    assert (reversed_order != pytest.approx(original, abs=1e-4)) == (name in ("din", "twotower"))
    contributions = build_contribution_model(model)[1](model.build_embedder()(inputs))
    np.testing.assert_allclose(np.sum(contributions, axis=(1, 2)), logits, atol=1e-4)


@pytest.mark.parametrize("length", [1, 2, 7, 50, 1000])
def test_recency_segments_cover_the_sequence_and_start_with_single_items(length):
    widths = RecencyPooling.get_segment_widths(length)
    assert (sum(widths), set(widths[:4])) == (length, {1})
    assert len(widths) <= 17


def test_the_compiled_step_matches_the_cpu_step_with_a_sequence_and_several_labels():
    rows = make_rows(90, 0)
    rows = rows._replace(
        labels=np.c_[rows.labels, np.where(rows.labels, rows.indices[:, 0] / 9, np.nan)].astype("float32")
    )
    models = [build_sequence_model("din", task=["binary", "regression"]) for _ in range(2)]
    for model in models:
        model.embedding.table.assign(300 * model.embedding.table)
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    for step in (SparseStep(models[0], 0.01, False), DistributedStep(models[1], strategy, 0.01, False)):
        step.train(rows, np.full(5, 0.003))
        step.write_weights_to_model(rows)
    np.testing.assert_allclose(
        *(model({"indices": rows.indices, "values": rows.values}) for model in models), atol=2e-3
    )
