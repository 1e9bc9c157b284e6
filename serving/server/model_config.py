"""Which versions of which models to serve: from TF Serving's model configuration file, or from one directory."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from google.protobuf import text_format
from tensorflow_serving.config import model_server_config_pb2

from fmzoo.core import filesystem
from fmzoo.core.errors import InputError, quote_value
from fmzoo.core.object_stores import is_remote
from fmzoo.serving.versions import Location, find_version, list_versions, normalize_location


@dataclass(frozen=True)
class ModelConfig:
    """One model's entry of the configuration.

    Attributes:
        name: The model's name in requests.
        base_path: The path or the URI of its serving directory.
        specific_versions: The names of the versions' directories to serve. If there are none, the latest are served.
        max_versions: How many versions to serve, or None for all.
        labels: The version number of each label.
    """

    name: str
    base_path: str
    specific_versions: tuple[str, ...] = ()
    max_versions: int | None = 1
    labels: Mapping[str, int] = field(default_factory=dict)

    def get_directory(self, version: int | str) -> str:
        """Returns the path or the URI of `version`."""
        return posixpath.join(self.base_path, str(version))

    def list_candidate_directories(self) -> list[str]:
        """Returns the directories of the versions that the policy allows, latest first."""
        return list(map(self.get_directory, self.specific_versions or list_versions(self.base_path)[::-1]))


def build_model_config(name: str, model: Location) -> ModelConfig:
    """Returns the configuration that serves `model`: a version, or the latest of an output or serving directory."""
    directory = find_version(model)
    base_path, version = posixpath.split(directory)
    return ModelConfig(name, base_path, (version,) if directory == normalize_location(model) else ())


def read_model_configs(config_file: Location) -> list[ModelConfig]:
    """Reads a `ModelServerConfig` in protobuf's text format.

    Raises:
        InputError: If `config_file` does not exist or is invalid.
    """
    content = filesystem.read_bytes(path := normalize_location(config_file))
    if content is None:
        raise InputError(f"{path} does not exist")
    try:
        server_config = text_format.Parse(content.decode(), model_server_config_pb2.ModelServerConfig())
        configs = list(map(_convert_entry, server_config.model_config_list.config))
        if not configs or len({config.name for config in configs}) < len(configs):
            raise ValueError("model_config_list must have at least one config, and each name only once")
    except (text_format.ParseError, ValueError) as error:
        raise InputError(f"{path} is not a valid model configuration: {error}") from None
    return configs


def _convert_entry(entry: Any) -> ModelConfig:
    """Converts TF Serving's `ModelConfig` message, or raises `ValueError`."""
    policy, subject = entry.model_version_policy, f"the model {quote_value(entry.name)}"
    versions = sorted(set(policy.specific.versions), reverse=True)
    if not entry.name:
        raise ValueError("each config needs a name")
    if not (is_remote(entry.base_path) or posixpath.isabs(entry.base_path)):
        raise ValueError(f"the base_path of {subject} must be an absolute path or a URI")
    if entry.model_platform != "tensorflow" and entry.model_type != model_server_config_pb2.TENSORFLOW:
        raise ValueError(f'{subject} needs model_platform: "tensorflow"')
    if policy.HasField("specific") and not (versions and set(entry.version_labels.values()) <= set(versions)):
        raise ValueError(f"the specific policy of {subject} must have a version, and each one that has a label")
    max_versions = None if versions or policy.HasField("all") else policy.latest.num_versions or 1
    base_path = normalize_location(entry.base_path)
    return ModelConfig(entry.name, base_path, tuple(map(str, versions)), max_versions, dict(entry.version_labels))
