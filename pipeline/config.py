"""`Config`: a run's validated configuration, and its form as `fmzoo.yaml`. Imports no framework."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import pydantic
import yaml

from fmzoo.core import filesystem
from fmzoo.core.config import SECTION_TYPES, GateConfig, ModelConfig, ReadingConfig, TrainingConfig
from fmzoo.core.errors import InputError, StorageError
from fmzoo.core.schema import FeatureSchema
from fmzoo.serving.metadata import FORMAT, serialize_config

SECTIONS = tuple(SECTION_TYPES)
YAML_NULLS = ("", "null", "~")


class Config(pydantic.BaseModel):
    """A run's configuration. Each package receives only the section that it needs.

    Attributes:
        format: The version of the stored format.
        data: The label and the columns' feature types.
        reading: How to read the input files.
        model: The model and its architecture.
        training: The training hyperparameters.
        gate: The thresholds that a model must meet to be pushed.
    """

    # A setting's alias is its stored key.
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", serialize_by_alias=True)

    format: Annotated[int, pydantic.Field(ge=1, le=FORMAT)] = FORMAT
    data: FeatureSchema
    reading: ReadingConfig = ReadingConfig()
    model: ModelConfig = ModelConfig()
    training: TrainingConfig = TrainingConfig()
    gate: GateConfig = GateConfig()

    @classmethod
    def parse(cls, sections: Mapping[str, Any]) -> "Config":
        """Validates `sections`, which have the keys of `fmzoo.yaml`, and converts text to each setting's type.

        Raises:
            InputError: For the first key that is unknown, missing or invalid.
        """
        try:
            return cls.model_validate(sections)
        except pydantic.ValidationError as error:
            raise InputError(_describe_error(error.errors()[0])) from None

    def to_yaml(self) -> str:
        """Returns the content of `fmzoo.yaml`, without the settings and sections that are empty."""
        stored: dict[str, Any] = {"format": FORMAT}
        for name, section in serialize_config(self.data, self.reading, self.model, self.training, self.gate).items():
            if settings := {key: value for key, value in section.items() if value not in (None, (), [], {})}:
                stored[name] = settings
        # Through JSON, so that equal tuples do not become YAML anchors.
        return yaml.safe_dump(json.loads(json.dumps(stored)), sort_keys=False, allow_unicode=True)


def read_sections(path: str) -> dict[str, Any]:
    """Returns the sections of the configuration file `path`, which may be partial and are not yet validated.

    Raises:
        InputError: If the file cannot be read, is not YAML, or is not a mapping of mappings.
    """
    try:
        # Every scalar is read as text, or a column named `no` and the label `007` would change type.
        with filesystem.open_file(path) as file:
            sections = yaml.load(file.read(), yaml.BaseLoader) or {}
    except StorageError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or 'No such file'}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(sections, dict) or not all(isinstance(sections.get(name, {}), dict) for name in SECTIONS):
        raise InputError(f"{path} must have the sections {', '.join(SECTIONS)}, each a mapping of keys to values")
    for name in SECTIONS:
        if name != "data":  # There, "null" may be a column's name or a label.
            sections[name] = {key: value for key, value in sections.get(name, {}).items() if value not in YAML_NULLS}
    return sections


def _describe_error(error: Mapping[str, Any]) -> str:
    """Returns a one-line message for one of pydantic's validation errors."""
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"the configuration has an unknown key {key!r}; correct or remove it"
    return f"{key}: {error['msg'].replace('Input should', 'must')}, not {error['input']!r}"
