import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from fmzoo.core.config import ModelConfig, TrainingConfig
from fmzoo.models.layers.statistics import FeatureSelection
from fmzoo.models.statistics.trainer import train_with_target_statistics
from fmzoo.models.training.dataset import ShardedDataset
from fmzoo.models.training.rows import Rows
from fmzoo.models.training.token_dropout import ReservedTokenDropout
from fmzoo.models.training.trainer import TrainingInputs
from statistics_support import build_categorical_schema, build_store

CARDINALITIES, TRAINING_ROW_COUNT, ROW_COUNT = np.array([4, 50, 2000, 5000]), 8000, 12_000


def train_on_noise(directory, config, selection=None):
    """Returns the result, and its AUC on the validation rows."""
    rng, schema = np.random.default_rng(0), build_categorical_schema(4, user=("c000",), item=("c003",))
    codes = rng.integers(CARDINALITIES, size=(ROW_COUNT, 4)).astype("int32")
    offsets = schema.first_vocabulary_index + CARDINALITIES.cumsum() - CARDINALITIES
    indices, labels = (codes + offsets).astype("int32"), rng.integers(2, size=ROW_COUNT)
    rows = Rows(indices, np.ones(codes.shape, "float32"), labels.astype("float32"))
    train, valid = (
        ShardedDataset.from_rows(rows.take(slice(TRAINING_ROW_COUNT))),
        rows.take(slice(TRAINING_ROW_COUNT, None)),
    )
    inputs = TrainingInputs(
        schema,
        int(offsets[-1] + CARDINALITIES[-1]),
        train,
        ShardedDataset.from_rows(valid),
        TrainingConfig(prior_precision=60_000, epochs=2),
        ReservedTokenDropout(schema, train),
        codes=build_store(directory, codes, labels),
        selection=selection,
    )
    result = train_with_target_statistics(config, inputs, None, None)
    predictions = result.model({"indices": valid.indices, "values": valid.values, "codes": codes[TRAINING_ROW_COUNT:]})
    assert log_loss(valid.labels, predictions[:, 0]) == pytest.approx(result.report.validation_loss, abs=1e-5)
    return result, roc_auc_score(valid.labels, predictions[:, 0])


def test_random_labels_get_no_statistics(tmp_path):
    result, auc = train_on_noise(tmp_path, ModelConfig(dim=4, hidden=(8,)))
    assert (result.model.statistics, result.report.summary["statistics"]) == (None, [])
    assert auc == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    ("name", "crosses_per_field", "field_indices"), [("deepfm", 4, range(4)), ("finalmlp", 1, [1, 3])]
)
def test_forced_statistics_of_random_labels_leak_into_neither_split(tmp_path, name, crosses_per_field, field_indices):
    config = ModelConfig(name, dim=4, hidden=(8,), target_statistics=True)
    selection = FeatureSelection([(2,), (3,), (0, 3), (1, 2), (1, 2, 3)], crosses_per_field, list(field_indices))
    result, auc = train_on_noise(tmp_path, config, selection)
    assert len(result.model.statistics.crosses) == 5
    assert min(result.report.summary["train_losses"]) > np.log(2) - 0.03
    assert auc == pytest.approx(0.5, abs=0.03)
