"""A model that cannot do a task says so, and names one that can."""

from dataclasses import replace

import pytest

from fmzoo.core.config import ModelConfig
from fmzoo.core.registry import MODEL_SPECS
from fmzoo.core.schema import FeatureSchema
from fmzoo.run_context import find_incompatibility

BASE = FeatureSchema("y", "binary", features=dict.fromkeys("ui", "categorical"), user=("u",), item=("i",), item_key="i")
DEEP_MODELS = {"deepfm", "ncf", "xdeepfm", "dcnv2", "finalmlp"}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, MODEL_SPECS.keys() - {"din", "mmoe", "twotower"}),
        ({"history": 5}, MODEL_SPECS.keys() - {"gbfm", "mmoe", "twotower"}),
        ({"other_labels": {"z": ()}}, DEEP_MODELS | {"mmoe"}),
        ({"task": "multiclass", "classes": ("a", "b", "c")}, DEEP_MODELS),
        ({"task": "multiclass", "classes": ("a", "b", "c"), "history": 5}, DEEP_MODELS | {"din"}),
        ({"task": "retrieval", "history": 5}, {"twotower"}),
    ],
)
def test_each_refusal_names_a_model_that_accepts_the_task(changes, expected):
    messages = {name: find_incompatibility(ModelConfig(name), replace(BASE, **changes)) for name in MODEL_SPECS}
    assert {name for name, message in messages.items() if not message} == expected
    for message in filter(None, messages.values()):
        assert expected & set(message.split())
