import numpy as np
import pandas as pd
import pytest

from fmzoo.analysis.data_validation import describe_leak, detect_drift, detect_label_leakage
from fmzoo.core.errors import use_flag_names
from fmzoo.core.schema import FeatureSchema

RNG = np.random.default_rng(0)
CLICKS, NOISE = (RNG.random(3000) < 0.2).astype(float), RNG.random(3000)


def make_profile(filled=10_000, **distribution):
    column = {"filled": filled, "blank": 1 - filled / 10_000, "values": {}} | distribution
    return {"rows": 10_000, "columns": {"x": column}}


@pytest.mark.parametrize(
    ("labels", "values", "expected_leaks"),
    [
        (CLICKS, np.where(CLICKS, "sold", "open"), ["x"]),
        (CLICKS, np.where(CLICKS, NOISE, np.nan), ["x"]),
        (CLICKS, CLICKS + NOISE / 2, ["x"]),
        (NOISE, np.exp(NOISE), ["x"]),
        (CLICKS, CLICKS + 2 * NOISE, []),
        (CLICKS, np.arange(3000).astype(str), []),
        (CLICKS, (np.arange(3000) // 2).astype(str), []),
        (NOISE, NOISE + RNG.random(3000), []),
    ],
)
def test_column_that_determines_the_label_is_a_leak(labels, values, expected_leaks):
    feature_type = "numeric" if values.dtype == float else "categorical"
    schema = FeatureSchema("y", "binary" if labels is CLICKS else "regression", features={"x": feature_type})
    assert list(detect_label_leakage(pd.DataFrame({"x": values, "y": labels}), schema)) == expected_leaks


@pytest.mark.parametrize(("false_positive_rate", "expected_leaks"), [(0, ["x"]), (0.3, [])])
def test_list_item_that_determines_the_label_is_a_leak(false_positive_rate, expected_leaks):
    purchase_mask = (CLICKS == 1) | (false_positive_rate > NOISE)
    events = [f"e{index}|e{index % 7}" + "|purchase" * int(flag) for index, flag in enumerate(purchase_mask)]
    schema = FeatureSchema("y", "binary", features={"x": "multi"})
    assert list(detect_label_leakage(pd.DataFrame({"x": events, "y": CLICKS}), schema)) == expected_leaks


def test_leak_warning_names_options_as_the_caller_types_them():
    assert "force=True" in describe_leak("x", is_accepted=False)
    with use_flag_names():
        assert "--force" in describe_leak("x", is_accepted=False)


@pytest.mark.parametrize(
    ("feature_type", "previous", "current", "expected_percentage"),
    [
        ("numeric", {"quantiles": [1, 2, 3, 4]}, {"quantiles": [3, 4, 5, 6]}, "50%"),
        ("categorical", {"values": {"a": 0.9, "b": 0.1}}, {"values": {"a": 0.5, "b": 0.5}}, "40%"),
        ("categorical", {}, {"filled": 7000}, "30%"),
    ],
)
def test_drift_warning_gives_the_size_of_the_change(feature_type, previous, current, expected_percentage):
    schema = FeatureSchema("y", features={"x": feature_type})
    [warning] = detect_drift(make_profile(**previous), make_profile(**current), schema)
    assert expected_percentage in warning


@pytest.mark.parametrize(("feature_type", "quantiles"), [("numeric", [1, 2, 3, 4]), ("timestamp", [5, 6, 7, 8])])
def test_stable_columns_and_advancing_times_do_not_drift(feature_type, quantiles):
    schema = FeatureSchema("y", features={"x": feature_type})
    assert list(detect_drift(make_profile(quantiles=[1, 2, 3, 4]), make_profile(quantiles=quantiles), schema)) == []
