import io
import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from fmzoo.analysis.metrics import compute_metrics
from fmzoo.core.config import TrainingConfig
from fmzoo.core.registry import DEEP_DEFAULTS, SHALLOW_DEFAULTS
from fmzoo.core.tasks import BINARY
from fmzoo.models import FM, DeepFM
from fmzoo.models.training.dataset import ShardedDataset
from fmzoo.models.training.fit import fit_model
from fmzoo.models.training.regularization import L2Regularization
from fmzoo.models.training.rows import Rows
from fmzoo.models.training.state import OptimizerSlots, OptimizerState
from fmzoo.models.training.step import SparseStep
from fmzoo.serving.metadata import load_optimizer_state, save_optimizer_state

USER_COUNT, ITEM_COUNT = 90, 20
VOCABULARY_SIZE = USER_COUNT + ITEM_COUNT
FIRST_DAY_USERS, SECOND_DAY_USERS, ABSENT_USERS, NEW_USERS = range(60), range(30, 90), range(30), range(60, 90)


def make_clicks(users, row_count, seed=0):
    rng, true_embeddings = np.random.default_rng(seed), np.random.default_rng(0).normal(size=(VOCABULARY_SIZE, 2))
    ids = np.column_stack([rng.choice(users, row_count), USER_COUNT + rng.integers(ITEM_COUNT, size=row_count)])
    labels = rng.logistic(size=row_count) < 3 * true_embeddings[ids].prod(axis=1).sum(axis=1)
    return Rows(ids.astype("int32"), np.ones(ids.shape, "float32"), labels.astype("float32"))


def make_datasets(users, train_row_count):
    splits = make_clicks(users, train_row_count, seed=1), make_clicks(users, 1000, seed=2)
    return [ShardedDataset.from_rows(rows) for rows in splits]


def compute_auc(model, users):
    rows = make_clicks(users, 3000, seed=9)
    predictions = model({"indices": rows.indices, "values": rows.values}).numpy()[:, 0]
    return compute_metrics(BINARY, rows.labels, predictions)["auc"]


def build_model(model_class):
    keras.utils.set_random_seed(0)
    return model_class(
        rows=VOCABULARY_SIZE, fields=[1, 1], dim=4, **({"hidden": [16]} if model_class is DeepFM else {})
    )


def save_and_load(state):
    file = io.BytesIO()
    save_optimizer_state(state, file)
    return load_optimizer_state(io.BytesIO(file.getvalue()))


def test_resumed_training_equals_uninterrupted_training(tmp_path):
    model, rows, learning_rates = build_model(DeepFM), make_clicks(FIRST_DAY_USERS, 200), np.full(20, 0.01)
    original_step = SparseStep(model, 0.01)
    for _ in range(2):
        original_step.train(rows, learning_rates)
    original_step.write_weights_to_model(rows)
    model.save(tmp_path / "model.keras")
    slots = original_step.take_snapshot()[1]
    state = save_and_load(OptimizerState(slots, L2Regularization(0.01), epochs=2, row_count=200))

    loaded_model = keras.saving.load_model(tmp_path / "model.keras")
    resumed_step = SparseStep(loaded_model)
    resumed_step.reset_state(state.penalty.l2, state.slots)
    for step in (original_step, resumed_step):
        step.train(rows, learning_rates)
        step.write_weights_to_model(rows)
    for actual, expected in zip(loaded_model.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6, rtol=0)
    assert resumed_step.take_snapshot()[1].steps == 60


def test_take_rows_reorders_the_slots_and_zeroes_new_rows():
    adam_moments = [np.float32([value]) for value in range(12)]
    slots = OptimizerSlots(np.float32([[1, 2], [3, 4]]), np.int32([5, 6]), adam_moments, 2**40)
    regularization = L2Regularization(1e-7, True, (0.5, 2))
    state = save_and_load(OptimizerState(slots, regularization, 4, 100).take_rows(np.array([1, -1, 0])))
    assert state.slots.moments.tolist() == [[3, 4], [0, 0], [1, 2]]
    assert state.slots.steps_since_update.tolist() == [6, 0, 5]
    assert np.ravel(state.slots.adam).tolist() == list(range(12))
    assert state.slots.steps == 2**40
    assert (state.penalty, state.epochs, state.row_count) == (regularization, 4, 100)


@pytest.mark.parametrize(
    "table_rows, message",
    [(3, rf"\b{VOCABULARY_SIZE}\b.* 3\b"), (VOCABULARY_SIZE, r"\[\(7,\)\]")],
    ids=["table", "dense"],
)
def test_state_of_another_model_is_rejected(table_rows, message):
    slots = OptimizerSlots(np.ones((table_rows, 2)), np.zeros(table_rows), [np.zeros(7)] * 2, 1)
    state = OptimizerState(slots, L2Regularization(1e-7, True, (0.5, 2)), 4, 100)
    with pytest.raises(ValueError, match=message):
        SparseStep(build_model(FM)).reset_state(0, slots)
    with pytest.raises(ValueError, match=message):
        fit_model(
            build_model(FM), *make_datasets(NEW_USERS, 50), TrainingConfig(l2=0.0), SHALLOW_DEFAULTS, resume=state
        )


@pytest.mark.parametrize("model_class, defaults, l2", [(FM, SHALLOW_DEFAULTS, 1e-3), (DeepFM, DEEP_DEFAULTS, 0.03)])
def test_warm_start_learns_new_ids_and_preserves_absent_ids(model_class, defaults, l2):
    model = build_model(model_class)
    cold_start = fit_model(model, *make_datasets(FIRST_DAY_USERS, 6000), TrainingConfig(l2=l2, epochs=8), defaults)
    table, center, absent_auc = (
        model.embedding.table.numpy(),
        float(model.score.center),
        compute_auc(model, ABSENT_USERS),
    )
    assert compute_auc(model, NEW_USERS) < 0.6
    assert absent_auc > 0.88

    state = save_and_load(cold_start.state)
    warm_start = fit_model(model, *make_datasets(SECOND_DAY_USERS, 5000), TrainingConfig(), defaults, resume=state)
    assert compute_auc(model, NEW_USERS) > 0.88
    assert compute_auc(model, ABSENT_USERS) > absent_auc - 0.01
    np.testing.assert_array_equal(model.embedding.table.numpy()[ABSENT_USERS], table[ABSENT_USERS])
    assert float(model.score.center) == center
    assert warm_start.l2 == pytest.approx(l2)
    assert warm_start.state.slots.steps > cold_start.state.slots.steps


def test_weight_decay_does_not_erase_an_id_after_a_long_absence():
    model, config = build_model(FM), TrainingConfig(l2=1e-3, epochs=3)
    state = fit_model(model, *make_datasets(FIRST_DAY_USERS, 3000), config, SHALLOW_DEFAULTS).state
    state.slots.steps_since_update[ABSENT_USERS] = 10**7
    initial_norm = np.linalg.norm(model.embedding.table.numpy()[ABSENT_USERS])
    datasets = make_datasets(FIRST_DAY_USERS, 6000)
    warm_start = fit_model(model, *datasets, TrainingConfig(epochs=3), SHALLOW_DEFAULTS, resume=state)
    assert np.linalg.norm(model.embedding.table.numpy()[ABSENT_USERS]) > 0.95 * initial_norm
    assert warm_start.state.slots.moments[ABSENT_USERS].max() < 10 * state.slots.moments.max()
    assert warm_start.l2 == pytest.approx(5e-4)


def test_learning_curves_are_in_the_summary_and_in_the_tensorboard_logs(tmp_path):
    datasets, config = make_datasets(FIRST_DAY_USERS, 500), TrainingConfig(l2=1e-3, epochs=3)
    result = fit_model(build_model(FM), *datasets, config, SHALLOW_DEFAULTS, log_dir=str(tmp_path))
    summary = json.loads(json.dumps(result.to_summary()))
    expected_keys = "l2 by_use learned batch_size losses kept_epoch train_losses epoch_seconds replicas"
    assert list(summary) == expected_keys.split()
    assert summary["replicas"] == 1
    assert summary["train_losses"][0] > summary["train_losses"][2]
    for run_name, key in [("train", "train_losses"), ("validation", "losses")]:
        records = tf.data.TFRecordDataset([str(path) for path in (tmp_path / run_name).iterdir()])
        events = map(tf.compat.v1.Event.FromString, records.as_numpy_iterator())
        points = {event.step: value for event in events for value in event.summary.value}
        assert [tf.make_ndarray(points[epoch].tensor) for epoch in (1, 2, 3)] == pytest.approx(summary[key])
        assert points[1].tag == "loss"
        assert points[1].metadata.plugin_data.plugin_name == "scalars"
