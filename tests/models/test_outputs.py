"""Models with several labels or classes, and their objective, against formulas in NumPy."""

import keras
import numpy as np
import pytest
from scipy.special import expit, log_softmax

from fmzoo.core.config import ModelConfig, TrainingConfig
from fmzoo.core.objective import Objective
from fmzoo.core.registry import DEEP_DEFAULTS, MODEL_SPECS
from fmzoo.models import build_model
from fmzoo.models.contributions import build_contribution_model
from fmzoo.models.layers.score import MultiScore
from fmzoo.models.training.dataset import ShardedDataset
from fmzoo.models.training.fit import fit_model
from fmzoo.models.training.rows import Rows
from small_models import ITEM, ROWS, USER, WIDTHS, make_inputs

RNG = np.random.default_rng(0)
LOGITS, WEIGHTS = RNG.normal(size=(7, 3)).astype("float32"), RNG.random(7, "float32")
MODEL_NAMES = [name for name, spec in MODEL_SPECS.items() if spec.accepts_several_outputs and not spec.needs_sequence]


def compute_losses(objective, targets, *label_weights):
    return objective.compute_losses(
        *map(keras.ops.array, (LOGITS, np.float32(targets), WEIGHTS)), keras.ops, *label_weights
    )


def test_the_loss_sums_the_labels_that_a_row_has():
    targets = np.where(RNG.random((7, 3)) < 0.3, np.nan, RNG.integers(2, size=(7, 3)))
    losses = -np.log(np.where(targets == 1, expit(LOGITS), expit(-LOGITS)))
    losses[:, 1] = (LOGITS - targets)[:, 1] ** 2 / 2
    actual = compute_losses(Objective.from_task(["binary", "regression", "binary"]), targets, [1.0, 1.0, 3.0])
    losses[:, 2] *= 3
    np.testing.assert_allclose(actual, WEIGHTS * losses.sum(axis=1, where=~np.isnan(targets)), atol=1e-6)


def test_only_a_rarer_binary_label_is_weighted_up():
    variances = np.array([0.16, 0.01, 1e-6, 0, 1e9])
    assert Objective.from_task(["binary"] * 4 + ["regression"]).compute_label_weights(variances) == pytest.approx(
        [1, 4, 8, 1, 1]
    )
    assert Objective.from_task("multiclass", 3).compute_label_weights(variances[:3]).tolist() == [1, 1, 1]


def test_the_multiclass_loss_is_the_cross_entropy():
    labels = RNG.integers(3, size=7)
    actual = compute_losses(Objective.from_task("multiclass", 3), np.eye(3)[labels])
    np.testing.assert_allclose(actual, -WEIGHTS * log_softmax(LOGITS, axis=1)[range(7), labels], atol=1e-6)


def test_a_conditional_probability_is_multiplied_by_the_lowest_of_its_parents():
    layer, logits = MultiScore(4, parents=[[1, 2], [3], [], []]), np.float32(RNG.normal(size=(50, 4)) * [1, 5, 1, 40])
    actual = expit(layer([np.zeros((50, 1), "float32"), logits[:, None]]))
    expected = expit(logits)
    expected[:, 1] *= expected[:, 3]
    expected[:, 0] *= expected[:, 1:3].min(axis=1)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-30)


@pytest.mark.parametrize(
    "arguments",
    [("multiclass",), ("binary", 3), (["binary", "multiclass"],), (["binary", "regression"], None, [[], [0]])],
)
def test_contradictory_arguments_are_rejected(arguments):
    with pytest.raises(ValueError, match="Expected"):
        Objective.from_task(*arguments)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_each_output_is_distinct_and_is_the_sum_of_its_terms(name):
    model = build_model(ModelConfig(name), rows=ROWS, fields=WIDTHS, user=USER, item=ITEM, task="multiclass", classes=3)
    for weight in model.trainable_weights:
        if weight is not model.score.kernel:
            weight.assign(weight + RNG.normal(scale=0.1, size=weight.shape))
    outputs = model.build_scorer()(inputs := make_inputs())
    assert np.std(np.diff(outputs["score"]), axis=0).min() > 1e-3
    np.testing.assert_allclose(outputs["prediction"], np.exp(log_softmax(outputs["score"], axis=1)), atol=1e-6)
    model.score.kernel.assign(RNG.normal(size=model.score.kernel.shape))
    contributions = build_contribution_model(model)[1](model.build_embedder()(inputs))
    np.testing.assert_allclose(np.sum(contributions, axis=1), model.build_scorer()(inputs)["score"], atol=1e-4)


def test_mmoe_learns_labels_of_different_scales_with_missing_values():
    ids = RNG.integers(6, size=(4000, 2))
    expected = np.c_[ids.sum(axis=1) % 2, 1e6 + 1e4 * ids[:, 0]]
    rows = Rows(
        np.int32(ids + np.array([0, 6])),
        np.ones(ids.shape, "float32"),
        np.float32(np.where(RNG.random(ids.shape) < 0.4, np.nan, expected)),
    )
    keras.utils.set_random_seed(0)
    model = build_model(ModelConfig("mmoe", hidden=(16,), experts=2), rows=12, fields=2, task=["binary", "regression"])
    fit_model(model, *[ShardedDataset.from_rows(rows)] * 2, TrainingConfig(l2=0.001, epochs=4), DEEP_DEFAULTS)
    errors = np.abs(model(rows.indices) - expected)
    assert errors[:, 0].max() < 0.3
    assert errors[:, 1].mean() < 2000
