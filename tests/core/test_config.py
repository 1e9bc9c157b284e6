import math

import pytest

from fmzoo.core.config import (
    GateConfig,
    ModelConfig,
    ReadingConfig,
    SideTable,
    TrainingConfig,
    validate_training_options,
)
from fmzoo.core.errors import InputError


def test_fill_defaults_keeps_explicit_settings():
    assert ModelConfig("dcnv2", dim=4).fill_defaults() == ModelConfig("dcnv2", dim=4, hidden=(128, 128), depth=2)


@pytest.mark.parametrize(
    ("section_type", "settings", "pattern"),
    [
        (ModelConfig, {"name": "xfm"}, "'xfm'"),
        (ModelConfig, {"name": "fm", "depth": 2}, "'fm'.*'depth'"),
        (ModelConfig, {"name": "ffm", "dim": 17}, "dim.*16.*17"),
        (ModelConfig, {"name": "dcnv2", "depth": 7}, "depth.*6.*7"),
        (ModelConfig, {"hidden": ()}, "hidden"),
        (ModelConfig, {"hidden": (8, 0)}, "hidden.*8192.*0"),
        (ModelConfig, {"name": "fm", "target_statistics": True}, "'fm'.*target_statistics"),
        (TrainingConfig, {"epochs": 2, "max_epochs": 3}, "epochs.*max_epochs"),
        (TrainingConfig, {"l2": -1}, "l2.*-1"),
        (TrainingConfig, {"epochs": 0}, "epochs.*1.*0"),
        (TrainingConfig, {"batch_size": 1}, "batch_size.*2.*1"),
        (TrainingConfig, {"learning_rate": 0}, "learning_rate.*0"),
        (TrainingConfig, {"seed": 2**32}, f"seed.*{2**32}"),
        (GateConfig, {"min_auc": 70}, "min_auc.*70"),
        (GateConfig, {"max_rmse": math.inf}, "max_rmse.*inf"),
        (ReadingConfig, {"encoding": "latin-99"}, "'latin-99'"),
        (SideTable, {"file": "items.csv", "encoding": "latin-99"}, "'latin-99'"),
    ],
)
def test_section_rejects_invalid_setting(section_type, settings, pattern):
    with pytest.raises(ValueError, match=pattern):
        section_type(**settings)


@pytest.mark.parametrize(
    ("name", "option"), [("gbfm", "refit"), ("gbfm", "prior_precision"), ("twotower", "max_epochs")]
)
def test_a_model_rejects_a_training_option_that_it_lacks(name, option):
    validate_training_options(ModelConfig("fm"), TrainingConfig(**{option: 1}))
    with pytest.raises(InputError, match=f"'{name}'.*{option}"):
        validate_training_options(ModelConfig(name), TrainingConfig(**{option: 1}))
