import keras
import numpy as np
import pytest

from fmzoo.models import FM, DeepFM
from fmzoo.models.training.arrays import fit_arrays

IDS = np.random.default_rng(0).integers(10, size=(1000, 2)) + np.array([0, 10])
PARITY = IDS.sum(axis=1) % 2


def test_fit_arrays_holds_out_a_tenth_and_fits_integer_ids():
    model = FM(rows=20, fields=2, dim=2)
    result = fit_arrays(model, IDS, PARITY, l2=1e-4)
    assert result.state.row_count == 900
    np.testing.assert_array_equal(model(IDS).numpy()[:, 0] > 0.5, PARITY)


def test_fit_arrays_uses_an_explicit_weighted_validation_set():
    model, weights = FM(rows=20, fields=[1, 1], dim=2, task="regression"), np.arange(1000) % 3
    result = fit_arrays(model, IDS, PARITY, valid=(IDS, 3 * PARITY, weights), l2=0.0, epochs=1)
    errors = model({"indices": IDS, "values": np.ones(IDS.shape)}).numpy()[:, 0] - 3 * PARITY
    assert result.state.row_count == 1000
    assert result.loss == pytest.approx(np.average(errors**2, weights=weights) / 2 / PARITY.var(), rel=1e-4)


@pytest.mark.parametrize(
    "ids, labels, message",
    [
        (IDS + 0.5, PARITY, r"`ids`.*\(rows, 2\).*float64"),
        (IDS[:, :1], PARITY, r"`ids`.*int64.*\(1000, 1\)"),
        (IDS + 1, PARITY, r"`ids`.* 0 .* 19\b.* 20\b"),
        (IDS + 2**32, PARITY, r"`ids`.* 0 .* 19\b"),
        (IDS, PARITY[1:], "`labels`.*1000.*999"),
        (IDS, 2 * PARITY - 1, "`labels`.*0 or 1.*-1"),
    ],
)
def test_fit_arrays_rejects_invalid_arrays(ids, labels, message):
    with pytest.raises(ValueError, match=message):
        fit_arrays(FM(rows=20, fields=2), ids, labels)


@pytest.mark.parametrize("model_class", [FM, DeepFM])
def test_default_learning_rate_converges_with_a_thousand_fields(model_class):
    ids = np.random.default_rng(0).integers(4, size=(3000, 1000))
    keras.utils.set_random_seed(0)
    result = fit_arrays(model_class(rows=[4] * 1000), ids, ids[:, 0] % 2, epochs=3, l2=0.01)
    assert result.loss < 0.65
