from dataclasses import replace

import keras
import numpy as np
import pytest

from fmzoo.core.config import TrainingConfig
from fmzoo.core.errors import Diverged
from fmzoo.core.registry import DEEP_DEFAULTS, SHALLOW_DEFAULTS
from fmzoo.models import FM, DeepFM
from fmzoo.models.training import dataset, search, trials
from fmzoo.models.training.dataset import ShardedDataset
from fmzoo.models.training.fit import fit_model
from fmzoo.models.training.rows import Rows


def make_parity_rows(row_count, seed, signal=2.0):
    """The true logit is `signal` if the two ids have the same parity, and otherwise `-signal`."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(30, size=(row_count, 2))
    labels = rng.logistic(size=row_count) < signal * np.where(ids[:, 0] % 2 == ids[:, 1] % 2, 1, -1)
    return Rows((ids + np.array([0, 30])).astype("int32"), np.ones(ids.shape, "float32"), labels.astype("float32"))


def fit_parity_model(directory, model_class=FM, signal=2.0, row_count=2000, defaults=None, **settings):
    """Returns the result, the trained model's log loss on the validation set, and the model."""
    keras.utils.set_random_seed(0)
    model, valid = model_class(rows=60, fields=[1, 1], dim=4), make_parity_rows(1000, 1, signal)
    result = fit_model(
        model,
        ShardedDataset.write_to_directory(directory / "train", iter([make_parity_rows(row_count, 0, signal)])),
        ShardedDataset.write_to_directory(directory / "valid", iter([valid])),
        TrainingConfig(**settings),
        defaults or (DEEP_DEFAULTS if model_class is DeepFM else SHALLOW_DEFAULTS),
    )
    probabilities = model({"indices": valid.indices, "values": valid.values}).numpy()[:, 0]
    return result, -np.mean(np.log(np.where(valid.labels, probabilities, 1 - probabilities))), model


def test_fit_restores_the_best_checkpoint(tmp_path):
    result, loss, _ = fit_parity_model(tmp_path, signal=0, l2=0.0)
    assert result.kept_epoch < len(result.losses)
    assert loss == pytest.approx(result.loss, abs=1e-5)
    assert loss < 1.005 * min(result.losses)


def test_explicit_epochs_all_run_and_the_final_weights_are_selected(tmp_path):
    result, loss, _ = fit_parity_model(tmp_path, signal=0, l2=0.0, epochs=6)
    assert len(result.losses) == 6
    assert min(result.losses) < result.losses[-1]
    assert loss == pytest.approx(result.losses[-1], abs=1e-5)


def test_search_recovers_from_a_too_small_initial_l2(tmp_path):
    defaults = replace(SHALLOW_DEFAULTS, prior_precision=0.05)
    result, tuned_loss, _ = fit_parity_model(tmp_path, row_count=400, defaults=defaults)
    _, untuned_loss, _ = fit_parity_model(tmp_path, row_count=400, l2=0.05 / 400, epochs=8)
    assert result.l2 > 0.05 / 400
    assert tuned_loss < untuned_loss - 0.02


def test_search_runs_on_a_sample_and_the_final_trial_on_all_rows(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(search, "MAX_SAMPLE_ROWS", 1000)
    monkeypatch.setattr(dataset, "SHARD_ROWS", 500)
    with caplog.at_level("INFO", trials.__name__):
        _, loss, _ = fit_parity_model(tmp_path, row_count=4000)
    *search_row_counts, final_row_count = (record.args[1] for record in caplog.records)
    assert set(search_row_counts) == {1000}
    assert final_row_count == 4000
    assert loss < 0.42  # The labels' conditional entropy is 0.365.


def test_one_long_list_does_not_reduce_the_epochs(monkeypatch):
    monkeypatch.setattr(search, "TARGET_SAMPLE_ENTRIES", 20_000)
    monkeypatch.setattr(search, "MIN_SAMPLE_ROWS", 0)
    monkeypatch.setattr(dataset, "SHARD_ROWS", 100)
    rows = make_parity_rows(2000, 0)
    long_row = Rows(np.ones((1, 300), "int32"), np.full((1, 300), 1 / 300, "float32"), rows.labels[:1])
    valid = ShardedDataset.from_rows(rows)
    train = ShardedDataset([*valid.shards, *ShardedDataset.from_rows(long_row).shards])
    result = fit_model(FM(rows=60, fields=[1, None]), train, valid, TrainingConfig(l2=1e-3), SHALLOW_DEFAULTS)
    assert len(result.losses) >= 8


def test_seed_determines_the_weights(tmp_path):
    weights, same_seed_weights, other_seed_weights = (
        fit_parity_model(tmp_path, DeepFM, l2=0.1, epochs=2, seed=seed)[2].get_weights() for seed in (1, 1, 2)
    )
    for actual, expected in zip(same_seed_weights, weights, strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert not np.array_equal(weights[0], other_seed_weights[0])


@pytest.mark.parametrize("model_class", [FM, DeepFM])
def test_divergence_at_an_explicit_learning_rate_raises(tmp_path, model_class):
    with pytest.raises(Diverged, match=r"learning_rate=.* 10000\b"):
        fit_parity_model(tmp_path, model_class, learning_rate=1e4)


def test_divergence_at_the_default_learning_rate_retries_at_a_lower_one():
    indices = np.int32(np.random.default_rng(0).integers(5, size=(2000, 3)) + np.array([0, 5, 10]))
    train = ShardedDataset.from_rows(
        Rows(indices, np.full(indices.shape, 1000, "float32"), np.float32(indices[:, 0] % 2))
    )

    def fit_at_rate(learning_rate):
        keras.utils.set_random_seed(0)
        config = TrainingConfig(l2=0, epochs=4, learning_rate=learning_rate)
        return fit_model(FM(rows=15, fields=[1] * 3, task="regression"), train, train, config, SHALLOW_DEFAULTS)

    with pytest.raises(Diverged):
        fit_at_rate(SHALLOW_DEFAULTS.learning_rate)
    assert fit_at_rate(None).loss < 0.05


@pytest.mark.parametrize("settings", [{}, {"epochs": 9}], ids=["searched", "epochs"])
def test_the_hyperparameters_repeat_a_search_on_a_sample(tmp_path, monkeypatch, settings):
    monkeypatch.setattr(dataset, "SHARD_ROWS", 100)
    monkeypatch.setattr(search, "MAX_SAMPLE_ROWS", 400)
    settings = settings | {"batch_size": 200}
    result, loss, _ = fit_parity_model(tmp_path, **settings)
    assert fit_parity_model(tmp_path, **settings, **result.hyperparameters)[1] == loss
