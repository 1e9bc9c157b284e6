import keras
import numpy as np
import pytest
import tensorflow as tf

from fmzoo.models import FM, DeepFM
from fmzoo.models.keras_compat import find_layers
from fmzoo.models.training.optimizer import RMSPROP_DECAY, RMSPROP_EPSILON
from fmzoo.models.training.rows import Rows
from fmzoo.models.training.step import SparseStep

VOCABULARY_SIZE, BATCH_SIZE = 60, 8
L2 = np.linspace([0.01, 0.2], [0.1, 0.03], VOCABULARY_SIZE)
MULTIPLIERS = np.linspace([0.5, 2], [1.5, 1], VOCABULARY_SIZE)
LEARNING_RATES = np.linspace(0.02, 0.005, 12)
COLUMN_GROUPS = [0, 0, 0, 1]  # Three embedding columns, and the linear weight.


def make_rows():
    """The batches are so small that most table rows skip some steps. The final table row is never used."""
    rng = np.random.default_rng(0)
    indices = rng.integers(VOCABULARY_SIZE - 1, size=(BATCH_SIZE * len(LEARNING_RATES), 5)).astype("int32")
    values, labels = rng.random(indices.shape, "float32"), rng.integers(2, size=len(indices)).astype("float32")
    return Rows(indices, values, labels, 2 * rng.random(len(indices), "float32"))


def build_model(model_class, task):
    keras.utils.set_random_seed(0)
    settings = {"hidden": [4]} if model_class is DeepFM else {}
    model = model_class(rows=VOCABULARY_SIZE, fields=[1, 2, None], dim=3, task=task, **settings)
    model.embedding.table.assign(np.random.default_rng(1).normal(scale=0.3, size=(VOCABULARY_SIZE, 4)))
    return model


def train_reference(model, rows):
    """Applies lazy RMSprop densely in NumPy, with gradients through the Keras model, and Keras's Adam for the rest."""
    table = model.embedding.table
    dense_weights = [weight for weight in model.trainable_weights if weight is not table]
    adam = keras.optimizers.Adam()
    moment, last_update_step = np.zeros((VOCABULARY_SIZE, 1)), np.zeros((VOCABULARY_SIZE, 1))
    for step, learning_rate in enumerate(LEARNING_RATES, 1):
        indices, values, labels, weights = rows.take(slice((step - 1) * BATCH_SIZE, step * BATCH_SIZE))
        with tf.GradientTape() as tape:
            predictions = model({"indices": indices, "values": values}, training=True)[:, 0]
            log_loss = -labels * tf.math.log(predictions) - (1 - labels) * tf.math.log(1 - predictions)
            loss = tf.reduce_mean(weights * (log_loss if model.task == "binary" else (predictions - labels) ** 2 / 2))
        table_gradient, dense_gradients = tape.gradient(loss, [table, dense_weights])
        is_used = np.isin(np.arange(VOCABULARY_SIZE), indices)[:, None]
        l2_gradient = L2[:, COLUMN_GROUPS] * (step - last_update_step) * table.numpy()
        gradient = tf.convert_to_tensor(table_gradient).numpy() + l2_gradient
        square = np.column_stack([np.mean(gradient[:, :-1] ** 2, axis=1), gradient[:, -1] ** 2])[:, COLUMN_GROUPS]
        new_moment = np.where(last_update_step > 0, RMSPROP_DECAY * moment + (1 - RMSPROP_DECAY) * square, square)
        moment = np.where(is_used, new_moment, moment)
        update = learning_rate * MULTIPLIERS[:, COLUMN_GROUPS] * gradient / np.sqrt(moment + RMSPROP_EPSILON)
        table.assign(table.numpy() - np.where(is_used, update, 0))
        last_update_step = np.where(is_used, step, last_update_step)
        adam.learning_rate = learning_rate
        adam.apply(dense_gradients, dense_weights)


@pytest.mark.parametrize("task", ["binary", "regression"])
@pytest.mark.parametrize("model_class", [FM, DeepFM])
def test_sparse_step_matches_a_dense_reference(model_class, task):
    model, reference, rows = build_model(model_class, task), build_model(model_class, task), make_rows()
    initial_table = model.embedding.table.numpy()
    step = SparseStep(model, bfloat16=False)
    step.reset_state(1.0, learning_rate_multipliers=MULTIPLIERS)
    step.set_l2(L2)
    step.train(rows, LEARNING_RATES)
    step.write_weights_to_model(rows)
    train_reference(reference, rows)
    for actual, expected in zip(model.trainable_weights, reference.trainable_weights, strict=True):
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), atol=2e-5)
    np.testing.assert_array_equal(step.read_linear_weights(), model.embedding.table.numpy()[:, -1])
    row_changes = np.abs(model.embedding.table.numpy() - initial_table).max(axis=1)
    assert row_changes[-1] == 0
    assert np.median(row_changes) > 0.01


def test_recomputed_batch_norm_statistics_make_inference_match_training_mode():
    model, rows = build_model(DeepFM, "regression"), make_rows()
    step = SparseStep(model, L2, bfloat16=False)
    step.train(rows, LEARNING_RATES)
    step.write_weights_to_model(rows)
    inputs = {"indices": rows.indices, "values": rows.values}
    np.testing.assert_allclose(model(inputs), model(inputs, training=True), atol=1e-5)


def test_bfloat16_approximates_float32_and_leaves_the_model_in_float32():
    rows, losses = make_rows(), []
    for bfloat16 in (False, True):
        model = build_model(DeepFM, "binary")
        losses.append(SparseStep(model, L2, bfloat16).train(rows, LEARNING_RATES))
        assert {layer.compute_dtype for layer in find_layers(model, keras.Layer)} == {"float32"}
    assert losses[1] != losses[0]
    assert losses[1] == pytest.approx(losses[0], rel=0.01)
