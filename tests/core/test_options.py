import math
from dataclasses import dataclass

import pydantic
import pytest

from fmzoo.core.options import TRAINING_GROUP, declare_option, declare_setting, list_settings, validate_ranges


@dataclass(frozen=True)
class Section:
    rate: float | None = declare_option("dropout", TRAINING_GROUP, "help", name="dropout_rate", minimum=0, maximum=1)
    counts: dict[str, int] = declare_setting("stored_counts", dict)  # noqa: RUF009


def test_settings_have_their_key_attribute_and_type():
    settings = [(setting.key, setting.attribute, setting.value_type) for setting in list_settings(Section)]
    assert settings == [("dropout", "rate", float), ("stored_counts", "counts", dict[str, int])]


def test_only_a_declared_option_has_a_keyword():
    rate, counts = list_settings(Section)
    assert (rate.option.name, rate.option.value_type) == ("dropout_rate", float)
    assert counts.option is None


def test_default_dictionary_is_not_shared():
    assert Section().counts is not Section().counts


def test_section_is_parsed_by_key_and_not_by_attribute():
    assert pydantic.TypeAdapter(Section).validate_python({"dropout": "0.5"}) == Section(rate=0.5)


@pytest.mark.parametrize("rate", [None, 0, 1])
def test_validate_ranges_accepts_none_and_the_bounds(rate):
    validate_ranges(Section(rate))


@pytest.mark.parametrize("rate", [-0.1, 1.5, math.nan, math.inf])
def test_validate_ranges_names_the_key_and_the_value(rate):
    with pytest.raises(ValueError, match=f"dropout .*0 and 1.*{rate}"):
        validate_ranges(Section(rate))
