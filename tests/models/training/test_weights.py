import keras
import numpy as np
import pytest

from fmzoo.core.config import TrainingConfig
from fmzoo.core.registry import SHALLOW_DEFAULTS
from fmzoo.models import FM, DeepFM, Linear
from fmzoo.models.gbfm.boosting import fit_gbfm
from fmzoo.models.training.dataset import ShardedDataset
from fmzoo.models.training.feature_statistics import FeatureStatistics
from fmzoo.models.training.fit import fit_model
from fmzoo.models.training.rows import Rows
from fmzoo.models.training.step import SparseStep

MODEL_ARGUMENTS = {"rows": 12, "fields": [1, 1], "dim": 2}


def make_rows(ids, labels, weights):
    return Rows(np.int32(ids), np.ones(np.shape(ids), "float32"), np.float32(labels), np.float32(weights))


def predict_rows(model, rows):
    return model({"indices": rows.indices, "values": rows.values}).numpy()[:, 0]


def train_model(directory, model_class, rows, task="binary", l2=0.0):
    keras.utils.set_random_seed(0)
    if model_class == "gbfm":
        return fit_gbfm(rows, rows, **MODEL_ARGUMENTS, task=task).model
    model, dataset = (
        model_class(**MODEL_ARGUMENTS, task=task),
        ShardedDataset.write_to_directory(directory, iter([rows])),
    )
    fit_model(model, dataset, dataset, TrainingConfig(l2=l2, epochs=8), SHALLOW_DEFAULTS)
    return model


def test_validation_loss_and_frequencies_are_weighted(tmp_path):
    model = Linear(rows=3, fields=[1], task="regression")
    model.embedding.table.assign(np.sqrt(2 * np.array([[0.2], [0.4], [0.9]])))
    dataset = ShardedDataset.write_to_directory(tmp_path, iter([make_rows([[0], [1], [2]], [0, 0, 0], [1, 3, 0])]))
    assert SparseStep(model).compute_mean_loss(dataset.iterate_shuffle_buffers()) == pytest.approx(0.35)
    assert FeatureStatistics.from_dataset(dataset, model.layout, 3).frequencies.tolist() == [0.5, 1.5, 0]


@pytest.mark.parametrize("positive_weight, expected", [(1, 0.1), (9, 0.5)])
def test_prediction_is_the_weighted_positive_rate(tmp_path, positive_weight, expected):
    labels = np.arange(100) < 10
    rows = make_rows([[0, 6]] * 100, labels, np.where(labels, positive_weight, 1))
    assert predict_rows(train_model(tmp_path, FM, rows), rows) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("model_class", [DeepFM, "gbfm"])
def test_fit_follows_the_weights_but_ignores_their_scale_and_zero_weight_rows(tmp_path, model_class):
    rng = np.random.default_rng(0)
    ids, is_upweighted = rng.integers(5, size=(1000, 2)), rng.random(1000) < 0.3
    parity = np.where(ids[:, 0] % 2 == ids[:, 1] % 2, 1, -1)
    rows = make_rows(ids + np.array([0, 6]), np.where(is_upweighted, parity, -parity), np.where(is_upweighted, 21, 1))
    equivalent_rows = Rows.concatenate([make_rows([[5, 11], [0, 6]], [50, 50], [0, 0]), rows.divide_weights(1e-3)])
    predictions, equivalent_predictions = (
        predict_rows(train_model(tmp_path, model_class, train, "regression", 1e-4), equivalent_rows)
        for train in (rows, equivalent_rows)
    )
    np.testing.assert_allclose(predictions, equivalent_predictions, atol=1e-5)
    assert np.mean(predictions[2:] * parity) == pytest.approx(0.8, abs=0.1)


@pytest.mark.parametrize(
    "weights, message", [([0, 0], "weight.* above 0"), ([1, -1], "`weights`.* -1"), ([1, np.nan], "`weights`.* nan")]
)
@pytest.mark.parametrize("model_class", [FM, "gbfm"])
def test_invalid_weights_are_rejected(tmp_path, model_class, weights, message):
    with pytest.raises(ValueError, match=message):
        train_model(tmp_path, model_class, make_rows([[0, 6], [1, 7]], [0, 1], weights))
